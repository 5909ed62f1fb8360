"""The dataset behind an index, and proof that it is the same one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.reading import Reading
from rlstats.datasets.selection import select_episodes
from rlstats.datasets.steps import as_mask, step_counts
from rlstats.describe.opening import open_dataset
from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.files.places import Paths, anonymously, locate_datasets
from rlstats.index.folder import IndexFolder
from rlstats.index.header import FileEntry, Header
from rlstats.loader.columns import Slots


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
        """Refuses any dataset but the one that the index was built from, wherever it has been moved."""
        reading, remedy = self.header.reading, "Use the dataset that it was built from, or build it again."
        try:
            dataset = open_dataset(self.paths, reading=Reading.from_record(reading))
        except RlstatsError as error:
            raise RlstatsError(
                f"{self.label} does not fit this dataset. {remedy} The cause: {error}"
            ) from None
        try:
            cause = self._difference(dataset)
            if cause:
                raise RlstatsError(f"{self.label} was not built from {dataset.name}: {cause}. {remedy}")
        except BaseException:
            dataset.close()
            raise
        return dataset

    def _difference(self, dataset: Dataset) -> str | None:
        found, recorded = sources_of(dataset), self.header.sources
        if len(found) != len(recorded):
            return f"it has {len(found):,} files or stores in place of {len(recorded):,}"
        for now, then in zip(found, recorded, strict=True):
            if (now.size, now.fingerprint) != (then.size, then.fingerprint):
                return f"the content of {now.name} is not that of {then.name} at the time of the build"
        steps, lengths = self.steps(dataset), np.diff(self.ends, prepend=0)
        if len(steps) != len(lengths) or not np.isin(steps - lengths, (0, int(self.is_qlearning))).all():
            return "its episodes have other lengths"
        return None

    def steps(self, dataset: Dataset) -> Ints:
        return step_counts(dataset, self.header.reading.get("rows_of"))

    def slots(self, dataset: Dataset) -> Slots:
        """Of the episodes that the index was built for."""
        steps, positions = self.steps(dataset), self.header.scheme.get("episodes")
        chosen = select_episodes(dataset, positions and f"positions={positions}")
        return Slots.of(dataset, steps, as_mask(chosen, len(steps)))

    @property
    def is_qlearning(self) -> bool:
        return self.header.reading.get("numbering") == "d4rl"


def sources_of(dataset: Dataset) -> tuple[FileEntry, ...]:
    marks = [(source.location.name, source.fingerprint) for source in dataset.sources]
    return tuple(FileEntry(name, mark.size, mark.digest) for name, mark in marks if mark)
