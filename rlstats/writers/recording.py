"""The records that the writers share: what is to be written, the layout that it is written in, and where."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Json, Shape
from rlstats.copying.changes import Change
from rlstats.copying.steps import Journal
from rlstats.datasets.description import Key
from rlstats.describe.purposes import Purpose
from rlstats.errors import RlstatsError
from rlstats.files.staging import Stage
from rlstats.formats.stats import Stats
from rlstats.parallel.job import Job
from rlstats.segments import Segments
from rlstats.stats.naming import Names
from rlstats.storage.writer import Compression
from rlstats.tuning import TUNING
from rlstats.writers.steps import FieldReader, KeptSteps, Read, row_bytes

# Finding a row takes memory too, however small the row is, so it counts as at least this.
_LEAST_ROW_BYTES = 512
ROOT = "/"
TASKS_ATTRIBUTE = "lerobot_tasks"
"""Outside LeRobot, this root attribute has the text of each value of the column `task_index`."""


@dataclass(frozen=True, eq=False)
class Column:
    """A per-step field of the copy, under its name there. Episodes and steps are counted as in the copy."""

    name: str
    role: str
    row_shape: Shape
    dtype: np.dtype[Any]
    read: Read
    kind: str = "numbers"
    """One of the kinds of a `FieldReader`."""
    final_rows: int = 0
    """1 if it has a row after each episode's last step."""
    reader_of: Callable[[int], FieldReader] | None = None
    """Given an episode, what reads the field that its rows come from. Computed columns have none."""
    next_of: str | None = None
    names: Names = None
    change: Change | None = None
    """How `apply` changes it."""
    made_from: str | None = None
    """The name of its field in the dataset, or those of several, joined by +."""

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.row_shape, self.dtype)

    @property
    def reader(self) -> FieldReader | None:
        return self.reader_of(0) if self.reader_of else None


@dataclass
class Extras:
    """What belongs to a dataset or an episode, and not to a step."""

    attributes: Json = dataclasses.field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = dataclasses.field(default_factory=dict)
    members: dict[str, Json] = dataclasses.field(default_factory=dict)
    """The attributes of columns, of the groups around them and of `ROOT`, by their names."""


@dataclass(eq=False)
class Recording:
    """Everything that goes into a copy. A target takes from the extras what its layout has a place for."""

    kept: KeptSteps
    keeps_layout: bool
    columns: dict[str, Column] = dataclasses.field(default_factory=dict)
    fps: float | None = None
    tasks: list[str] = dataclasses.field(default_factory=list)
    """The text of each value of the column `task_index`."""
    extras: Extras = dataclasses.field(default_factory=Extras)
    episode_extras: list[Extras] = dataclasses.field(default_factory=list)
    splits: dict[str, set[int]] = dataclasses.field(default_factory=dict)
    stated: dict[Key, Any] = dataclasses.field(default_factory=dict)
    """What the copy says about itself, so that no reader has to guess."""
    normalized: dict[str, Json] = dataclasses.field(default_factory=dict)
    added: dict[str, Json] = dataclasses.field(default_factory=dict)
    """These two become the `fields` and `added` of the copy's record."""
    clipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """How many values a clip has touched, by the name of their field in the dataset."""
    losses: list[str] = dataclasses.field(default_factory=list)
    """What the copy cannot hold, which the user has to allow."""
    notes: list[str] = dataclasses.field(default_factory=list)

    def add(self, column: Column) -> None:
        if other := self.columns.get(column.name):
            raise RlstatsError(
                f"the copy needs the name {column.name} for something else than {other.made_from}. Give "
                f"that field another, as in --rename {other.made_from}=NAME."
            )
        self.columns[column.name] = column

    def change(self, column: Column, /, **changes: Any) -> None:
        self.columns[column.name] = dataclasses.replace(column, **changes)

    def require(self, name: str, role: str, target: Target) -> Column:
        """Return a column that a target cannot do without, or say how to make one."""
        if name in self.columns:
            return self.columns[name]
        fitting = (c for c in self.columns.values() if (c.role, c.kind) == (role, "numbers"))
        fields = "+".join(str(column.made_from) for column in fitting)
        remedy = (
            f"Name it, or join several, as in --rename {fields}={name}."
            if fields
            else f"If a field holds it, pass --role FIELD={role}."
        )
        raise RlstatsError(
            f"{target.title} needs one field {name}, and it is not clear which that is. {remedy}"
        )

    def take_extras(self, episode: int | None = None) -> Extras:
        """Remove the dataset's or an episode's attributes and arrays, for a target with a place for them."""
        own = self.extras if episode is None else self.episode_extras[episode]
        taken, own.attributes, own.arrays = dataclasses.replace(own), {}, {}
        return taken

    def rows(self, column: Column, episodes: range | None = None) -> Segments:
        """Return the rows that some episodes, or all, have when they are laid end to end."""
        own = slice(episodes.start, episodes.stop) if episodes else slice(None)
        return Segments.of_lengths(self.kept.lengths[own] + column.final_rows)

    def read(self, column: Column, rows: range, episodes: range | None = None) -> NDArray[Any]:
        """Return some of those rows."""
        own, steps = self.rows(column, episodes).locate(np.arange(rows.start, rows.stop))
        return column.read(own + (episodes.start if episodes else 0), steps)

    def blocks(
        self, column: Column, episodes: range | None = None, starts: Ints | None = None, height: int = 1
    ) -> list[range]:
        """Cut those rows into blocks. With `starts`, each begins a multiple of `height` after one."""
        rows = self.rows(column, episodes)
        cuts = np.arange(
            0, rows.rows, max(1, TUNING.copy_block_bytes // max(column.row_bytes, _LEAST_ROW_BYTES))
        )
        if starts is not None:
            cuts -= (cuts - starts[starts.searchsorted(cuts, "right") - 1]) % height
        edges = np.union1d(cuts, rows.starts if column.reader and column.reader.is_ragged else [0]).tolist()
        return list(map(range, edges, [*edges[1:], rows.rows]))


class Work(NamedTuple):
    """Where and how a copy is written. Every rank has the same."""

    stage: Stage
    journal: Journal
    job: Job
    format: str
    compression: Compression | None
    lossless: bool
    measures_cameras: bool
    """Whether to decode even the videos that are only copied, for the sake of their statistics."""
    fit: Callable[..., Stats]
    """`rlstats.fit` on what has been written."""

    def require_space(self, needed: int) -> None:
        """Refuse early what the disk cannot hold. What a resumed run has written takes no more."""
        if not self.journal.is_resumed:
            self.job.team.on_root(lambda: self.stage.require_space(needed))


@dataclass(frozen=True)
class Target:
    """A layout that can be written."""

    title: str
    layout: str
    """The name that it is read by."""
    formats: Sequence[str]
    """The first is its owner's."""
    name_of: Callable[[Purpose], str]
    flags: tuple[str, str]
    """Its names for a step that terminates, and for one that is cut short."""
    adapt: Callable[[Recording], None]
    """Brings a recording into the layout's form, or says why it cannot."""
    write: Callable[[Recording, Work], None]
    needs_flags: bool = False
    """Whether it always has both flags, under exactly these names."""
    next_prefix: str | None = "next_"
    """What the names of next observations begin with, or None if observations have a final row instead."""
    is_folder: bool = False


Options = Mapping[str, Any]
