"""Several files or stores as one dataset of episodes and fields."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets import layouts
from rlstats.datasets.arrangement import arranged
from rlstats.datasets.assumptions import Assumption
from rlstats.datasets.boundaries import parse_rule
from rlstats.datasets.casting import assumptions_about
from rlstats.datasets.field import Field
from rlstats.datasets.fields import build_fields
from rlstats.datasets.layouts.episode_axis import EPISODE_AXIS
from rlstats.datasets.layouts.rlds import BEFORE_LAST
from rlstats.datasets.layouts.step_files import STEP_FILES
from rlstats.datasets.reading import Reading
from rlstats.datasets.survey import PartSurvey, Source, Survey, SurveyOptions, survey
from rlstats.datasets.views import ViewStore, is_view
from rlstats.errors import RlstatsError, some, suggest
from rlstats.files.fingerprints import stamp
from rlstats.files.location import Location
from rlstats.files.places import Paths, locate_datasets
from rlstats.files.waiting import WAITING_THREADS, side_by_side
from rlstats.parallel.job import Job, share_of
from rlstats.selectors import matching_names
from rlstats.storage.base import Array, Store
from rlstats.storage.registry import open_store

_OPEN_STORES = 64


@dataclass(frozen=True, eq=False)
class Episodes:
    """One entry an episode, in the dataset's order."""

    part: Ints
    start: Ints
    """Its first row within the arrays of its part."""
    length: Ints
    """In steps."""
    finished: NDArray[np.bool_]
    numbers: Ints
    """What users call it: its owner's number where the layout has one, and else its position."""

    def __len__(self) -> int:
        return len(self.length)


class Dataset:
    """A part is a set of arrays that share their rows: one episode's group, or a whole flat file.

    In the plain layout each file passes for one episode, and `has_episodes` is False.
    """

    def __init__(self, surveys: Sequence[Survey], reading: Reading) -> None:
        roles = reading.roles
        self.sources: list[Source] = [found.source for found in surveys]
        self.layout = layouts.named(self.sources[0].layout, self.sources[0].guess.pattern)
        self._stores = collections.OrderedDict[int, Store]()
        self._lock = threading.Lock()
        self.is_distant = not all(source.location.is_local for source in self.sources)
        parts = [part for found in surveys for part in found.parts]
        self._has_views = self.layout in (EPISODE_AXIS, STEP_FILES) or reading.episode_ends == BEFORE_LAST
        self.part_names = [part.name for part in parts]
        self.part_sources: Ints = np.repeat(np.arange(len(surveys)), [len(found.parts) for found in surveys])
        self.part_steps: Ints = np.array([part.steps for part in parts], np.int64)
        self.episodes = _episodes(parts, self.part_steps)
        rules = sorted({part.rule for part in parts if part.rule})
        self.boundary = some(rules) or self.layout.boundary
        self.has_episodes = self.layout.stepped or bool(rules)
        self.part_episodes: Ints = np.bincount(self.episodes.part, minlength=len(parts))
        self.fields: dict[str, Field] = build_fields(
            self.layout, parts, self.part_episodes, roles, self.store_of_part
        )
        matching_names(self.fields, [pattern for pattern, _ in roles], self.name)
        if (
            self.layout.numbered_by in self.fields
            and len(parts) == 1
            and self.boundary == f"ids:{self.layout.numbered_by}"
        ):
            self.episodes = replace(
                self.episodes, numbers=self._owners_numbers(self.fields[str(self.layout.numbered_by)])
            )

    def _owners_numbers(self, field: Field) -> Ints:
        def numbers(rows: Ints) -> list[int]:
            return [int(self.store(0).read(field.arrays[0], row, row + 1).item()) for row in rows.tolist()]

        if numbers(self.episodes.start[[0, -1]]) == [0, len(self.episodes) - 1]:
            return self.episodes.numbers
        own = np.array(numbers(self.episodes.start))
        return own if np.all(np.diff(own, prepend=-1) > 0) else self.episodes.numbers

    @functools.cached_property
    def assumptions(self) -> list[Assumption]:
        """Each once, whichever file it is about."""
        about_files = [one for source in self.sources for one in source.guess.assumptions]
        return list(dict.fromkeys([*about_files, *assumptions_about(self.fields.values())]))

    def due_rows(self, field: Field) -> Ints:
        """For each of a per-step field's arrays."""
        return (self.part_steps + field.extra_rows * self.part_episodes)[field.parts]

    def stored_arrays(self, field: Field) -> Iterator[tuple[int, Array]]:
        """With the source of each. They differ from `field.arrays` where those are views."""
        for source, array in zip(self.part_sources[field.parts].tolist(), field.arrays, strict=True):
            yield from array.address.stored() if is_view(array) else [(source, array)]

    @property
    def name(self) -> str:
        """For messages."""
        return some([source.location for source in self.sources], 2)

    @property
    def steps(self) -> int:
        return int(self.part_steps.sum())

    def field(self, name: str) -> Field:
        if name not in self.fields:
            raise RlstatsError(f"{self.name} has no field {name!r}. {suggest(name, self.fields)}")
        return self.fields[name]

    def with_role(self, role: str) -> list[Field]:
        return [field for field in self.fields.values() if field.role == role]

    def store(self, source: int) -> Store:
        """Opened on demand. Only the latest few stay open, whatever the number of files."""
        with self._lock:
            if source in self._stores:
                self._stores.move_to_end(source)
                return self._stores[source]
        store = open_store(self.sources[source].location, self.sources[source].kind)
        with self._lock:
            if len(self._stores) >= _OPEN_STORES:
                self._stores.popitem(last=False)
            return self._stores.setdefault(source, store)

    def store_of_part(self, part: int) -> Store:
        """What reads the arrays of this part's fields."""
        source = int(self.part_sources[part])
        return ViewStore(self.store, source) if self._has_views else self.store(source)

    def describe_episode(self, episode: int) -> str:
        name = self.part_names[self.episodes.part[episode]]
        own = f"episode {self.episodes.numbers[episode]}"
        return own + (f" ({name})" if name and name != own else "")

    def verify_unchanged(self, job: Job) -> None:
        """Call after reading: a file that is cut short or rewritten meanwhile can read as zeros, silently."""
        for source in self.sources if self.is_distant else ():
            source.location.raise_failure()
            source.location.refresh()
        own = share_of(np.ones(len(self.sources), np.int64), job.team.rank, job.team.size)
        side_by_side(self._verify_source, own, WAITING_THREADS if self.is_distant else 1)
        job.team.barrier()

    def _verify_source(self, index: int) -> None:
        source = self.sources[index]
        assert source.fingerprint
        try:
            groups = [self.store(index).files(), *([source.linked_files] if source.linked_files else [])]
            same = ":".join(map(stamp, groups)) == source.fingerprint.stamp
        except (OSError, RlstatsError):
            source.location.raise_failure()
            same = False
        if not same:
            raise RlstatsError(
                f"{source.location} changed while it was being read. Run again when its writer is done."
            )

    def input_paths(self) -> list[Location]:
        """Everything that an output must not replace."""
        return [path for source in self.sources for path in (source.location, *source.linked_files)]

    def close(self) -> None:
        while self._stores:
            self._stores.popitem()[1].close()

    def __enter__(self) -> Dataset:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def open_dataset(
    datasets: Paths,
    job: Job | None = None,
    reading: Reading | None = None,
    *,
    fingerprints: bool = True,
) -> Dataset:
    """Every rank of the job must call this. Each gets the whole dataset."""
    reading = reading or Reading()
    if reading.layout or reading.episode_pattern:
        layouts.named(reading.layout or "numbered", reading.episode_pattern)
    if reading.episode_ends:
        parse_rule(reading.episode_ends)
    with collector_paused():
        return assemble(
            survey(locate_datasets(datasets), SurveyOptions(reading, fingerprints), job or Job()), reading
        )


def assemble(surveys: Sequence[Survey], reading: Reading) -> Dataset:
    seen: dict[object, Location] = {}
    for source, parts, _ in surveys:
        if not any(part.arrays and (part.steps or source.layout == "plain") for part in parts):
            raise RlstatsError(
                f"{source.location} holds no episodes (read as the {source.layout} layout). Check the "
                "file, or name its layout with --layout."
            )
        identity = source.fingerprint.stamp if source.fingerprint else source.location.resolved()
        earlier = seen.setdefault(identity, source.location)
        if earlier is not source.location and earlier.is_same(source.location):
            raise RlstatsError(
                f"{source.location} is {earlier} again, and would count twice. Name it once.",
            )
    surveys = arranged(surveys, reading)
    first = surveys[0].source
    for source, _, _ in surveys:
        if source.layout != first.layout:
            raise RlstatsError(
                f"{source.location} has the {source.layout} layout, but {first.location} has the "
                f"{first.layout} layout. Treat them separately, or read all in one way with --layout."
            )
    return Dataset(surveys, reading)


def _episodes(parts: Sequence[PartSurvey], steps: Ints) -> Episodes:
    counts = np.array([1 if part.ends is None else len(part.ends) for part in parts], np.int64)
    part = np.repeat(np.arange(len(parts)), counts)
    stop, finished = steps[part], np.ones(len(part), bool)
    for last, found in zip(np.cumsum(counts).tolist(), parts, strict=True):
        if found.ends is not None and len(found.ends):
            stop[last - len(found.ends) : last], finished[last - 1] = found.ends, found.finished
    start = np.where(np.diff(part, prepend=-1) > 0, 0, np.roll(stop, 1))
    return Episodes(part, start, stop - start, finished, np.arange(len(part)))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A million new handles would set off one full collection after another, and none is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
