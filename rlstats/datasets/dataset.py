"""Several files or stores as one dataset of episodes and fields."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cachetools
import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets import layouts
from rlstats.datasets.boundaries import parse_rule
from rlstats.datasets.fields import Field, build_fields
from rlstats.datasets.reading import Reading
from rlstats.datasets.survey import PartSurvey, Source, Survey, SurveyOptions, survey
from rlstats.errors import RlstatsError, some, suggest
from rlstats.files.fingerprints import stamp
from rlstats.files.location import Location
from rlstats.files.places import Paths, locate_datasets
from rlstats.parallel.job import Job, share_of
from rlstats.storage.base import Store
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

    def __len__(self) -> int:
        return len(self.length)


class Dataset:
    """A part is a set of arrays that share their rows: one episode's group, or a whole flat file.

    In the plain layout each file passes for one episode, and `has_episodes` is False.
    """

    def __init__(self, surveys: Sequence[Survey]) -> None:
        self.sources: list[Source] = [found.source for found in surveys]
        self.layout = layouts.named(self.sources[0].layout)
        self._stores: cachetools.LRUCache[int, Store] = cachetools.LRUCache(_OPEN_STORES)
        self._lock = threading.Lock()
        parts = [part for found in surveys for part in found.parts]
        self.part_names = [part.name for part in parts]
        self.part_sources: Ints = np.repeat(np.arange(len(surveys)), [len(found.parts) for found in surveys])
        self.part_steps: Ints = np.array([part.steps for part in parts], np.int64)
        self.episodes = _episodes(parts, self.part_steps)
        rules = sorted({part.rule for part in parts if part.rule})
        self.boundary = some(rules) or self.layout.boundary
        self.has_episodes = self.layout.stepped or bool(rules)
        self.fields: dict[str, Field] = build_fields(self.layout, parts, self.part_steps, self.store_of_part)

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
            store = self._stores.get(source)
        if store is None:
            store = open_store(self.sources[source].location, self.sources[source].kind)
            with self._lock:
                store = self._stores.setdefault(source, store)
        return store

    def store_of_part(self, part: int) -> Store:
        return self.store(int(self.part_sources[part]))

    def describe_episode(self, episode: int) -> str:
        name = self.part_names[self.episodes.part[episode]]
        return f"episode {episode}" + (f" ({name})" if name and name != f"episode {episode}" else "")

    def verify_unchanged(self, job: Job) -> None:
        """Call after reading: a file that is cut short or rewritten meanwhile can read as zeros, silently."""
        for index in share_of(np.ones(len(self.sources), np.int64), job.team.rank, job.team.size):
            source = self.sources[index]
            assert source.fingerprint
            try:
                groups = [self.store(index).files(), *([source.linked_files] if source.linked_files else [])]
                same = ":".join(map(stamp, groups)) == source.fingerprint.stamp
            except (OSError, RlstatsError):
                same = False
            if not same:
                raise RlstatsError(
                    f"{source.location} changed while it was being read. Run again when its writer is done."
                )
        job.team.barrier()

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


def as_paths(datasets: Paths) -> list[Any]:  # TRANSITIONAL: use places.locate_datasets
    return [location.local or location for location in locate_datasets(datasets)]


def open_dataset(
    datasets: Paths,
    job: Job | None = None,
    reading: Reading | None = None,
    *,
    fingerprints: bool = True,
) -> Dataset:
    """Every rank of the job must call this. Each gets the whole dataset."""
    reading = reading or Reading()
    if reading.layout:
        layouts.named(reading.layout)
    if reading.episode_ends:
        parse_rule(reading.episode_ends)
    with collector_paused():
        return assemble(survey(locate_datasets(datasets), SurveyOptions(reading, fingerprints), job or Job()))


def assemble(surveys: Sequence[Survey]) -> Dataset:
    first = surveys[0].source
    seen: dict[object, Location] = {}
    for source, parts, _ in surveys:
        if not any(part.arrays and (part.steps or source.layout == "plain") for part in parts):
            raise RlstatsError(
                f"{source.location} holds no episodes (read as the {source.layout} layout). Check the "
                "file, or name its layout with --layout."
            )
        if source.layout != first.layout:
            raise RlstatsError(
                f"{source.location} has the {source.layout} layout, but {first.location} has the "
                f"{first.layout} layout. Treat them separately, or read all in one way with --layout."
            )
        identity = source.fingerprint.stamp if source.fingerprint else source.location.resolved()
        earlier = seen.setdefault(identity, source.location)
        if earlier is not source.location and earlier.is_same(source.location):
            raise RlstatsError(
                f"{source.location} is {earlier} again, and would count twice. Name it once.",
            )
    return Dataset(surveys)


def _episodes(parts: Sequence[PartSurvey], steps: Ints) -> Episodes:
    counts = np.array([1 if part.ends is None else len(part.ends) for part in parts], np.int64)
    part = np.repeat(np.arange(len(parts)), counts)
    stop, finished = steps[part], np.ones(len(part), bool)
    for last, found in zip(np.cumsum(counts).tolist(), parts, strict=True):
        if found.ends is not None and len(found.ends):
            stop[last - len(found.ends) : last], finished[last - 1] = found.ends, found.finished
    start = np.where(np.diff(part, prepend=-1) > 0, 0, np.roll(stop, 1))
    return Episodes(part, start, stop - start, finished)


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
