"""Several files or stores as one dataset of episodes and fields."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.assumptions import Assumption, Guess
from rlstats.datasets.field import Field
from rlstats.datasets.layout import Layout
from rlstats.datasets.views import ViewStore, is_view
from rlstats.errors import RlstatsError, some, suggest
from rlstats.files.fingerprints import Fingerprint, stamp
from rlstats.files.location import Location
from rlstats.files.waiting import WAITING_THREADS, side_by_side
from rlstats.parallel.job import Job, share_of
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


class Source(NamedTuple):
    """One file or store of a dataset."""

    location: Location
    argument: int
    """Which of the datasets that the user named it belongs to."""
    kind: str
    """Its row of the registry."""
    format: str
    layout: str
    fingerprint: Fingerprint | None
    linked_files: tuple[Location, ...] = ()
    strays: tuple[str, ...] = ()
    guess: Guess = Guess("")
    """What was inferred about it."""


@dataclass(eq=False)
class Dataset:
    """A part is a set of arrays that share their rows: one episode's group, or a whole flat file.

    In the plain layout each file passes for one episode, and `has_episodes` is False.
    """

    sources: list[Source]
    layout: Layout
    part_names: list[str]
    part_sources: Ints
    part_steps: Ints
    episodes: Episodes
    boundary: str
    has_episodes: bool
    has_views: bool

    def __post_init__(self) -> None:
        self.fields: dict[str, Field] = {}
        self.assumptions: list[Assumption] = []
        self.is_distant = not all(source.location.is_local for source in self.sources)
        self.part_episodes: Ints = np.bincount(self.episodes.part, minlength=len(self.part_names))
        self._stores = collections.OrderedDict[int, Store]()
        self._lock = threading.Lock()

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
        return ViewStore(self.store, source) if self.has_views else self.store(source)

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
