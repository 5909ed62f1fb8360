"""Several files or stores as one dataset, with its layout, episodes and fields."""

from __future__ import annotations

import collections
import copy
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints, Shape
from rlstats.datasets.description import (
    SHUFFLED,
    Description,
    Fact,
    Facts,
    Guess,
    Key,
    OpenQuestion,
    Question,
    commands_for,
    name_of,
)
from rlstats.datasets.views import ViewStore, is_view, stored
from rlstats.errors import RlstatsError, some, suggest
from rlstats.files.fingerprints import Fingerprint, stamp
from rlstats.files.location import Location
from rlstats.files.threads import WAITING_THREADS, thread_map
from rlstats.parallel.job import Job, share_of
from rlstats.storage.base import Array, Box, Store
from rlstats.storage.registry import ONE_FILE_KINDS, open_store


class Part(NamedTuple):
    """Arrays that share their rows: one episode, or a whole flat file."""

    name: str
    paths: tuple[str, ...]
    """Groups or arrays in the store."""
    cost: int = 0
    """The bytes that listing it reads, if that is more than its metadata."""


def listed_in_mask(store: Store, split: str) -> list[str]:
    """Return the names of a split's episodes from the group `mask`, where robomimic keeps them."""
    if split not in (own := store.members("mask")):
        remedy = (
            suggest(split, own) if own else "To draw the splits train and val at random, add --hold-out 0.1."
        )
        raise RlstatsError(f"{store.location} has no split {split!r}. {remedy}")
    listed = [
        name for array in store.arrays(f"mask/{split}") for name in store.read_whole(array).ravel().tolist()
    ]
    return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in listed]


def whole_store(store: Store) -> list[Part]:
    return [Part("", ("",))]


def path_within(part: str, path: str) -> str:
    return path[len(part) :].lstrip("/") or "data"


@dataclass(frozen=True, eq=False)
class Layout:
    name: str
    matches: Callable[[Store, list[str]], bool] = lambda store, names: False
    """Given the store and the names at its root. An inferred layout has no names to be known by."""
    parts: Callable[[Store], list[Part]] = whole_store
    field_name: Callable[[str, str], str] = path_within
    """From the name of a part and the path of an array."""
    rule: Callable[[Mapping[str, Array]], str] | None = None
    """Given a part's fields, the rule that splits it into episodes. Without one, each part is an episode."""
    boundary: str = ""
    """How to describe the episodes when there is no rule."""
    static: tuple[str, ...] = ()
    """Prefixes of the fields that are never per step, whatever their length."""
    role: Callable[[str], str | None] = lambda name: None
    """Given a field's name, its role in this layout, or None if the usual names decide."""
    inferred: bool = False
    """Whether it is recognized by its structure, and not by the names that one project uses."""
    stepped: bool = True
    """False if arrays need not have equal lengths."""
    strays: Callable[[Store], list[str]] = lambda store: []
    """The names of groups or files that lie among the episodes, but are not named like one."""
    split: Callable[[Store, str], list[str]] = listed_in_mask
    """The names of the parts in a split, without their container."""
    remarks: Callable[[Store], Iterable[str]] = lambda store: ()
    """Sentences for the user about episodes that are counted in an unexpected way."""
    owner: str = ""
    """The project whose writer defines the layout. That writer numbers episodes from 0."""
    holds_only_steps: bool = False
    """Whether that writer stores one row a step, and means terminations by its flags."""
    sidecar: Callable[[Location], Location] | None = None
    """Given a store, the file beside it that its owner keeps metadata in."""
    numbered_by: str | None = None
    """The field that holds the owner's number for each episode."""


CORE_ROLES = ("observation", "next_observation", "action", "reward")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def looks_encoded(first_row: bytes) -> bool:
    return first_row.startswith(_SIGNATURES)


@dataclass(frozen=True, eq=False)
class Field:
    name: str
    role: str
    """One of `CORE_ROLES`, or flag, info, or metadata (not per step)."""
    kind: str
    """numeric, image, encoded (compressed pictures as bytes), or other (no rows of numbers)."""
    row_shape: Shape
    dtype: np.dtype[Any]
    """In native byte order, and wide enough for all of its arrays."""
    arrays: Sequence[Array]
    parts: Ints
    """For each array, the number of its part."""
    lengths: Ints
    """For each array, its rows that are data."""
    final_rows: int = 0
    """1 if each episode stores its final observation too (T+1 rows for T steps)."""
    next_of: str | None = None
    """Of a next observation: the field whose statistics it takes."""
    problem: str | None = None
    """Why it cannot be read as one array: a whole message."""
    uneven: bool = False
    """Whether that is only because its rows differ in shape from file to file."""
    signal: str | None = None
    """What a flag marks: see `conventions.signal_of`."""
    remark: str | None = None
    """Why it has a role that its name alone would not give it."""
    channel_order: str = "rgb"
    """Of a camera: `bgr` if its frames, as stored or decoded, have red and blue swapped."""
    blank_rows: int = 0
    """1 if each episode stores a row that belongs to no step, as the action beside a final observation is."""
    offset: int = 0
    """1 if that row is the first, so that each step's value is stored one row late."""
    may_round: bool = False
    """Whether it is of floats, though some of its arrays hold 64-bit integers."""

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def per_step(self) -> bool:
        return self.role != "metadata"

    @property
    def is_uneven_metadata(self) -> bool:
        """Whether it only has another shape in each file, like ALOHA's `compress_len`, which is no fault."""
        return self.uneven and not self.per_step

    @property
    def optional(self) -> bool:
        """Whether the field is passed over: it is undamaged but unreadable, and training does not need it.

        Examples are a simulator's state whose width differs from task to task, and pickled `infos`.
        """
        pickled = self.arrays[0].spec.storage == "pickled"
        return (self.uneven or pickled) and self.role in ("info", "metadata")


# All datasets of a process share this many. A store may hold two descriptors, and macOS allows 256.
_OPEN_STORES, _STORES_LOCK = 64, threading.RLock()
_STORES_OF_ALL = weakref.WeakValueDictionary[int, collections.OrderedDict[int, Store]]()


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
    """What users call it: the number of its group, file or id where it has one, and else its position."""
    first_step: Ints
    """How many steps are trimmed from its start."""
    keeps_ending: Flags
    """Whether it ends as the untrimmed one does: nothing but rest, if anything, is gone from its end."""
    numbers_in_names: Ints | None = None
    """The numbers in the names of the groups or files, if those start above 0 and `numbers` do not."""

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
    said: Description = Description()
    """What is stated about it."""
    normalized: frozenset[str] = frozenset()
    """The fields that `apply` has normalized in it."""
    remarks: tuple[str, ...] = ()


@dataclass(eq=False)
class Dataset:
    """A part is a set of arrays that share their rows: one episode's group, or a whole flat file.

    Where no episodes are known, each file passes for one, and `has_episodes` is False.
    """

    arguments: Sequence[Location]
    """The datasets as the user named them."""
    said: Description
    """What the command itself stated. Each source adds its own description to that."""
    sources: list[Source]
    layout: Layout
    part_names: list[str]
    part_sources: Ints
    part_steps: Ints
    episodes: Episodes
    boundary: str
    has_views: bool
    facts: Facts

    def __post_init__(self) -> None:
        self.fields: dict[str, Field] = {}
        self.is_remote = not all(source.location.is_local for source in self.sources)
        self.is_in_many_files = len(self.sources) > 1 and not (self.is_remote or self.has_views)
        self.is_in_many_files &= all(source.kind in ONE_FILE_KINDS for source in self.sources)
        """Whether its arrays lie in several local files, at the addresses that they have."""
        self.part_episodes: Ints = np.bincount(self.episodes.part, minlength=len(self.part_names))
        self._stores = collections.OrderedDict[int, Store]()
        self._untrimmed: Dataset | None = None

    @property
    def untrimmed(self) -> Dataset:
        """The dataset that this is a view of, or else itself. Their episodes have the same positions."""
        return self._untrimmed or self

    def trimmed(self, episodes: Ints, first: Ints, stop: Ints, keeps_ending: Flags) -> Dataset:
        """Return a view in which these episodes have only the steps from `first` to `stop`.

        Only `episodes` differs, and so what streams hold. Fields and parts still describe what is stored, and
        the two share their open files. `Stream.pieces` and `Stream.locate` give the stored array and row.
        """
        table, view = self.untrimmed.episodes, copy.copy(self)
        skipped, lengths, endings = table.first_step.copy(), table.length.copy(), table.keeps_ending.copy()
        skipped[episodes], lengths[episodes], endings[episodes] = first, stop - first, keeps_ending
        if np.array_equal(lengths, table.length):
            return self.untrimmed
        view._untrimmed = self.untrimmed
        view.episodes = replace(
            table, start=table.start + skipped, length=lengths, first_step=skipped, keeps_ending=endings
        )
        return view

    def answer(self, key: Key) -> Any:
        """Return the answer of a fact, or None while it is open."""
        fact = self.facts.get(key)
        return fact.answer if isinstance(fact, Fact) else None

    @property
    def has_episodes(self) -> bool:
        return self.answer("episode_ends") not in (None, SHUFFLED)

    @property
    def has_steps(self) -> bool:
        """Whether it is known how many steps each episode has."""
        is_open = any(isinstance(one, Question) and one.spoils_rows for one in self.facts.values())
        return self.has_episodes and not is_open

    def described_apart(self) -> list[tuple[Description, Ints]]:
        """Return the episodes of each dataset that was named, with what is stated about them.

        Files that each hold a single episode belong together, however they were named.
        """
        owners = self.part_sources[self.episodes.part]
        arguments = np.array([source.argument for source in self.sources])
        sizes = np.bincount(arguments[owners], minlength=len(self.arguments))
        groups: dict[tuple[int, str], list[int]] = {}
        for number, source in enumerate(self.sources):
            argument = source.argument if sizes[source.argument] > 1 else -1
            groups.setdefault((argument, repr(source.said.answers)), []).append(number)
        found = [(self.sources[own[0]].said, np.flatnonzero(np.isin(owners, own))) for own in groups.values()]
        return [(said, episodes) for said, episodes in found if len(episodes)]

    def ask(self, question: Question, needed_for: str) -> OpenQuestion:
        commands = commands_for(question.all_choices(), self.arguments, self.said)
        return OpenQuestion(
            f"{self.name}: {question.doubt}. That matters for {needed_for}. Say which is right, once, with "
            "one of these (the likeliest first):\n" + "\n".join(f"  {command}" for command in commands)
        )

    def require(self, key: Key, needed_for: str) -> None:
        if isinstance(question := self.facts.get(key), Question):
            raise self.ask(question, needed_for)

    def require_steps(self, needed_for: str) -> None:
        """Stop unless it is known which rows belong to which step."""
        for key in self.facts:
            if name_of(key) in ("last_row", "offset"):
                self.require(key, needed_for)

    def require_episodes(self, needed_for: str) -> None:
        for key in ("layout", "episode_ends"):
            self.require(key, needed_for)
        if not self.has_episodes:
            raise RlstatsError(
                f"{self.name} holds shuffled transitions, so it has no episodes for {needed_for}. Single "
                "transitions are sound. For more, use the data as it was before shuffling."
            )

    def due_rows(self, field: Field) -> Ints:
        """Return how many rows each array of a per-step field should have."""
        return (self.part_steps + field.final_rows * self.part_episodes)[field.parts]

    def stored_arrays(self, field: Field) -> Iterator[tuple[int, Array]]:
        """Yield each stored array of a field with its source.

        These lie behind `field.arrays` if those are views.
        """
        for source, array in zip(self.part_sources[field.parts].tolist(), field.arrays, strict=True):
            yield from stored(source, array)

    @functools.cached_property
    def name(self) -> str:
        """What messages call it: its one file or store, or else what the user named."""
        return str(self.sources[0].location) if len(self.sources) == 1 else some(self.arguments, 2)

    @property
    def steps(self) -> int:
        trimmed = self.untrimmed.episodes.length - self.episodes.length
        return int(self.part_steps.sum() - trimmed.sum())

    def field(self, name: str) -> Field:
        if name not in self.fields:
            raise RlstatsError(f"{self.name} has no field {name!r}. {suggest(name, self.fields)}")
        return self.fields[name]

    def with_role(self, role: str) -> list[Field]:
        return [field for field in self.fields.values() if field.role == role]

    def store(self, source: int) -> Store:
        """Return a source's store. Only the latest few stay open, whatever the number of files."""
        with _STORES_LOCK:
            if source in self._stores:
                self._stores.move_to_end(source)
                return self._stores[source]
        store = open_store(self.sources[source].location, self.sources[source].kind)
        with _STORES_LOCK:
            _STORES_OF_ALL[id(self._stores)] = self._stores
            every = list(_STORES_OF_ALL.values())
            while sum(map(len, every)) >= _OPEN_STORES and len(fullest := max(every, key=len)) > 1:
                fullest.popitem(last=False)
            return self._stores.setdefault(source, store)

    def store_of_part(self, part: int) -> Store:
        """Return the store that reads the arrays of this part's fields."""
        source = int(self.part_sources[part])
        return ViewStore(self.store, source) if self.has_views else self.store(source)

    def episode_name(self, episode: int, *, with_file: bool = True) -> str:
        """Return the file and the group that hold an episode. Empty if one flat file holds them all."""
        part = self.episodes.part[episode]
        source, file = self.sources[self.part_sources[part]], ""
        if with_file and len(self.sources) > 1:
            below = source.location.path_below(self.arguments[0]) if len(self.arguments) == 1 else None
            file = below or str(source.location)
        return "/".join(filter(None, [file, self.part_names[part]]))

    def describe_episode(self, episode: int, *, with_file: bool = True) -> str:
        name = self.episode_name(episode, with_file=with_file)
        own = f"episode {self.episodes.numbers[episode]}"
        return own + (f" ({name})" if name and name != own else "")

    def is_no_data(self, field: Field, number: int, box: Box) -> Flags:
        """Return where a box of a stored array holds padding or a blank row, to broadcast to the box."""
        array, part = field.arrays[number], field.parts[number]
        rows = array.address.rows_of(box) if is_view(array) else np.arange(box[0].start, box[0].stop)
        is_blank = rows < 0
        if field.blank_rows:
            table = self.untrimmed.episodes
            first, stop = table.part.searchsorted([part, part + 1])
            starts = table.start[first:stop] + np.arange(stop - first)
            is_blank |= np.isin(rows, starts + (0 if field.offset else table.length[first:stop]))
        return is_blank.reshape(*rows.shape, *(1,) * (len(box) - rows.ndim))

    def verify_unchanged(self, job: Job) -> None:
        """Call after reading: a file that is cut short or rewritten meanwhile can read as zeros, silently."""
        for source in self.sources if self.is_remote else ():
            source.location.raise_transfer_failure()
            source.location.refresh()
        own = share_of(np.ones(len(self.sources), np.int64), job.team.rank, job.team.size)
        thread_map(self._verify_source, own, WAITING_THREADS if self.is_remote else 1)
        job.team.barrier()

    def _verify_source(self, index: int) -> None:
        source = self.sources[index]
        assert source.fingerprint
        try:
            files = [source.location] if source.kind in ONE_FILE_KINDS else self.store(index).files()
            groups = [files, *([source.linked_files] if source.linked_files else [])]
            same = ":".join(map(stamp, groups)) == source.fingerprint.stamp
        except (OSError, RlstatsError):
            source.location.raise_transfer_failure()
            same = False
        if not same:
            raise RlstatsError(
                f"{source.location} changed while it was being read. Run again when its writer is done."
            )

    def input_paths(self) -> list[Location]:
        """Return every file or folder that an output must not replace."""
        return [path for source in self.sources for path in (source.location, *source.linked_files)]

    def close(self) -> None:
        with _STORES_LOCK:
            stores = list(self._stores.values())
            self._stores.clear()
        for store in stores:
            store.close()

    def __enter__(self) -> Dataset:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
