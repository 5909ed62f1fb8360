"""Finds the dataset behind an index, and checks that it is the one that the index was built from."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from isal import isal_zlib

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Episodes
from rlstats.datasets.description import FINAL_OBSERVATION, STEP, Description
from rlstats.datasets.episode_choice import narrowed
from rlstats.datasets.steps import step_counts
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from rlstats.describe.saved import structure_of
from rlstats.describe.summary import notable_facts
from rlstats.errors import RlstatsError, log
from rlstats.files.location import Location
from rlstats.files.places import Paths, anonymously, locate_datasets
from rlstats.index.files import FileEntry, Header
from rlstats.index.folder import IndexFolder
from rlstats.loader.columns import Slots
from rlstats.parallel.job import Job
from rlstats.segments import Segments
from rlstats.selectors import format_ranges


@dataclass(frozen=True, eq=False)
class IndexedDataset:
    """What an index knows of its dataset, and where to look for it."""

    label: str
    header: Header
    ends: Ints
    paths: list[Location]

    @classmethod
    def of(cls, folder: IndexFolder, datasets: Paths | None) -> IndexedDataset:
        with anonymously(folder.header.reading.get("credentials") == "none"):
            named = locate_datasets(folder.dataset_paths() if datasets is None else datasets)
        paths = [location.absolute() for location in named]
        for path in paths if datasets is None else ():
            if path.local and not path.local.exists():
                raise RlstatsError(
                    f"{folder.label} was built from {path}, which is not there. Say where it is now, with "
                    "PriorityIndex.open(..., dataset=PATH)."
                )
        return cls(folder.label, folder.header, np.array(folder.episodes().ends), paths)

    def open(self) -> Dataset:
        """Open the dataset. It may have moved, but must be the one that the index was built from.

        Its episodes are trimmed as they were in the build.
        """
        remedy = "Use the dataset that it was built from, or build it again."
        try:
            dataset = open_dataset(self.paths, None, *self._descriptions())
        except RlstatsError as error:
            raise RlstatsError(
                f"{self.label} does not fit this dataset. {remedy} The cause: {error}"
            ) from None
        try:
            if cause := self._difference(dataset):
                raise RlstatsError(f"{self.label} was not built from {dataset.name}: {cause}. {remedy}")
        except BaseException:
            dataset.close()
            raise
        if not self.header.kept_steps:
            return dataset
        kept = np.array(self.header.kept_steps.replace(":", " ").split(), np.int64).reshape(-1, 4)
        episodes, first, stop, keeps_ending = kept.T
        return dataset.trimmed(episodes, first, stop, keeps_ending > 0)

    def open_by_row(self) -> Dataset:
        """Open the dataset with a step for each row of the index. An older one counts final rows too."""
        dataset = self.open()
        if (
            dataset.answer("last_row") != FINAL_OBSERVATION
            or self.steps(dataset.untrimmed).sum() >= self.ends[-1]
        ):
            return dataset
        dataset.close()
        return open_dataset(self.paths, None, Description({"last_row": STEP}).over(dataset.said))

    def _descriptions(self) -> tuple[Description, Description]:
        """Return the options of the build, and the answers for what the dataset does not state itself."""
        reading = self.header.reading
        if "stated" not in reading:
            return Description.from_record(reading), Description()
        options = Description.from_record(reading | {"layout": ""})
        return options, Description.of(description=json.loads(reading["stated"]))

    def _other_episodes(self, dataset: Dataset) -> str | None:
        """Say how the episodes differ, if they do. An earlier release may have misread the same bytes."""
        steps, lengths = self.steps(dataset), np.diff(self.ends, prepend=0)
        if len(steps) == len(lengths) and np.isin(steps - lengths, (0, int(self.is_qlearning))).all():
            shown = self.header.reading.get("shown")
            is_alike = not shown or json.loads(shown).get("fields") == structure_of(dataset).get("fields")
            return None if is_alike else "its rewards or actions are now described as lying on other rows"
        if "shown" in self.header.reading:
            return "its episodes have other lengths"
        corrected = "; ".join(notable_facts(dataset)) or "Its episodes have other lengths"
        has_final_rows = dataset.answer("last_row") == FINAL_OBSERVATION
        has_final_rows &= np.array_equal(steps + 1, lengths)
        has_same_rows = steps.sum() == lengths.sum() and {"episodes", "window"}.isdisjoint(self.header.scheme)
        if not has_final_rows and not has_same_rows:
            return f"an earlier release read it in a way that has since been corrected. {corrected}"
        log.warning(
            "%s was built by an earlier release, which read %s otherwise. %s. Its rows are still right, "
            "but its priorities follow the old reading, so build it again.",
            self.label,
            dataset.name,
            corrected,
        )
        return None

    def _difference(self, dataset: Dataset) -> str | None:
        """Say how this dataset differs from the recorded one, if it does."""
        found, recorded = sources_of(dataset), self.header.sources
        if len(found) != len(recorded):
            return f"it has {len(found):,} files or stores in place of {len(recorded):,}"
        for now, then in zip(found, recorded, strict=True):
            if (now.size, now.fingerprint) != (then.size, then.fingerprint):
                return f"the content of {now.name} is not that of {then.name} at the time of the build"
        if cause := self._other_episodes(dataset):
            return cause
        split, held = self.header.scheme.get("split"), self.header.split_episodes
        if held and episodes_of_split(dataset, split) != held:
            return f"its split {split} now holds other episodes"
        if all(now.stamp == then.stamp for now, then in zip(found, recorded, strict=True)):
            return None
        if not any(then.stamp for then in recorded):
            log.warning(
                "%s is an older index, which cannot show that the values of %s are as they were. If they may "
                "have been edited, build it again.",
                self.label,
                dataset.name,
            )
        # The files were copied, moved or written to, so only the values themselves can tell.
        due = self.header.checksums
        actual = checksums_of(dataset, due.keys() & dataset.fields.keys(), self._chosen(dataset), Job())
        edited = next((name for name in due if actual.get(name) != due[name]), None)
        return edited and f"the values of {edited} have changed since the build"

    def _chosen(self, dataset: Dataset) -> Ints | None:
        positions = self.header.scheme.get("episodes")
        return narrowed(dataset, {"episodes": positions and f"positions={positions}"})[1]

    def steps(self, dataset: Dataset) -> Ints:
        return step_counts(dataset, self.header.reading.get("rows_of"))

    def slots(self, dataset: Dataset) -> Slots:
        """Return the slots of the episodes that the index was built for."""
        stored = self.steps(dataset.untrimmed)
        numbering = Segments.of_lengths(stored) if stored.sum() == self.ends[-1] else Segments(self.ends)
        return Slots.of(dataset, self.steps(dataset), self._chosen(dataset), numbering)

    @property
    def is_qlearning(self) -> bool:
        return self.header.reading.get("numbering") == "d4rl"


def kept_steps_of(dataset: Dataset, kept: Episodes) -> str:
    """Return the header's `kept_steps`, given the episodes of a view of the dataset."""
    table = [np.arange(len(kept)), kept.first_step, kept.first_step + kept.length, kept.keeps_ending]
    rows = np.stack(table, axis=1)[kept.length < dataset.episodes.length]
    return " ".join(":".join(map(str, row)) for row in rows.tolist())


def sources_of(dataset: Dataset) -> tuple[FileEntry, ...]:
    marks = [(source.location.name, source.fingerprint) for source in dataset.sources]
    return tuple(
        FileEntry(name, mark.size, mark.digest, mark.stamp * mark.sampled) for name, mark in marks if mark
    )


def episodes_of_split(dataset: Dataset, split: str | None) -> str:
    """Return the positions of a split's episodes as text, which is empty if there is no split."""
    _, chosen = narrowed(dataset, {"split": split})
    return "" if chosen is None else format_ranges(chosen)


def checksums_of(dataset: Dataset, names: Iterable[str], chosen: Ints | None, job: Job) -> dict[str, str]:
    """Return the CRC-32 of each field's values in the chosen episodes. Every rank must call this."""
    fields = [dataset.fields[name] for name in sorted(names)]
    return {f.name: _checksum(Stream(dataset, f, chosen if f.per_step else None), job) for f in fields}


def _checksum(stream: Stream, job: Job) -> str:
    def of_block(block: int) -> int:
        return isal_zlib.crc32(stream.read(*stream.cuts[block : block + 2].tolist()).data)

    total, sizes = 0, stream.costs
    parts = job.map("Taking checksums", sizes, of_block, bytes_each=int(sizes.max(initial=0)))
    for part, size in zip(parts, sizes.tolist(), strict=True):
        total = isal_zlib.crc32_combine(total, part, size)
    return f"{total:08x}"
