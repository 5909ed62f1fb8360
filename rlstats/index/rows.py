"""Which step of the dataset each row of an index is, and columns of numbers in that order."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.steps import StepReader
from rlstats.errors import RlstatsError, some
from rlstats.index.inputs import NumberFile
from rlstats.index.writer import BLOCK_MULTIPLE
from rlstats.parallel.job import Job
from rlstats.segments import Segments

NUMBERINGS = ("file", "d4rl")
# Blocks grow to hold a stored chunk, or each of them would decode it again.
_LEAST_BLOCK, _MOST_BLOCK = 1 << 18, 1 << 24


@dataclass(frozen=True, eq=False)
class Numbering(Segments):
    """The rows of each episode, which are its first steps."""

    selected: Flags

    def groups(self, groups: Ints, count: int) -> Segments:
        """The rows of each group, given each episode's group in ascending order."""
        return Segments(np.append(0, self.ends)[np.searchsorted(groups, np.arange(count), "right")])

    def barred(self, rows: range, window: int) -> Flags:
        """The rows that are not selected, or that start no whole window."""
        episodes, counts = self.touched(rows)
        admitted = np.where(self.selected[episodes], self.lengths[episodes] - window + 1, 0)
        here = np.clip(admitted - np.maximum(rows.start - self.starts[episodes], 0), 0, counts)
        return np.repeat(np.tile([False, True], len(counts)), np.stack([here, counts - here], 1).ravel())

    def blocks(self, chunk_rows: int = 1) -> list[range]:
        size = min(max(_LEAST_BLOCK, math.ceil(chunk_rows / BLOCK_MULTIPLE) * BLOCK_MULTIPLE), _MOST_BLOCK)
        return [range(start, min(start + size, self.rows)) for start in range(0, self.rows, size)]


def costs_of(blocks: list[range]) -> Ints:
    return np.array([8 * len(block) for block in blocks], np.int64)


def bytes_to_work_on(blocks: list[range]) -> int:
    return 64 * len(blocks[0])


class FieldColumn:
    """A field of one number a step."""

    def __init__(self, dataset: Dataset, field: Field, steps: Ints, numbering: Numbering) -> None:
        if not field.problem and (field.kind != "numeric" or math.prod(field.row_shape) != 1):
            raise RlstatsError(
                f"{dataset.name}: {field.name} has rows of {field.dtype} {field.row_shape}, not one number a "
                "step. Choose another field, or work the scores out yourself and pass file:scores.npy."
            )
        self._steps, self._numbering = StepReader.of(dataset, field, numbering.selected, steps), numbering
        self._is_stream = bool(
            numbering.selected.all() and np.array_equal(self._steps.lengths, numbering.lengths)
        )
        self.chunk_rows = max(array.spec.chunks[0] if array.spec.chunks else 1 for array in field.arrays)

    def read(self, rows: range) -> Floats:
        """Zero in episodes that are not selected, which are not read."""
        if self._is_stream:
            return self._steps.stream.read(rows.start, rows.stop).astype(np.float64).ravel()
        values, selected = np.zeros(len(rows)), self._numbering.spread(self._numbering.selected, rows)
        if selected.any():
            values[selected] = self._steps.read(
                *self._numbering.locate(np.flatnonzero(selected) + rows.start)
            ).ravel()
        return values

    def describe(self, row: int) -> str:
        return self._steps.stream.describe(int(self._steps.rows(*self._numbering.locate(np.array([row])))[0]))


class FileColumn:
    """An outside array of scores, in the index's numbering."""

    chunk_rows = 1

    def __init__(self, path: Path, numbering: Numbering, steps: Ints) -> None:
        self.file = NumberFile(path)
        if len(self.file) != numbering.rows:
            other = "--numbering file" if len(self.file) == steps.sum() else "--numbering d4rl"
            raise RlstatsError(
                f"{path} holds {len(self.file):,} scores, but the index has {numbering.rows:,} rows. Give "
                f"one for every row, selected or not, or see whether they follow {other}."
            )

    def read(self, rows: range) -> Floats:
        return self.file.read(rows.start, rows.stop).astype(np.float64, copy=False)

    def describe(self, row: int) -> str:
        return f"{self.file.path}: row {row}"


def qlearning_lengths(dataset: Dataset, job: Job) -> Ints:
    """D4RL's `qlearning_dataset` leaves out each row with a timeout, and the last row of the file."""
    names = [name for name, field in dataset.fields.items() if field.signal == "timeout" and field.per_step]
    if dataset.layout.name != "d4rl" or len(names) != 1:
        raise RlstatsError(
            f"{dataset.name}: --numbering d4rl needs the d4rl layout and one field of timeouts, since "
            "without that D4RL goes by a step limit that is not in the file. Add the field."
        )
    table = dataset.episodes
    every_step = Numbering(np.cumsum(table.length), np.ones(len(table), bool))
    column = FieldColumn(dataset, dataset.fields[names[0]], table.length, every_step)
    blocks = every_step.blocks(column.chunk_rows)

    def timeouts_in(block: int) -> Ints:
        return np.flatnonzero(column.read(blocks[block])) + blocks[block].start

    rows = np.concatenate(job.map("", costs_of(blocks), timeouts_in, bytes_each=bytes_to_work_on(blocks)))
    episodes = every_step.holding(rows)
    inside = rows[rows != every_step.ends[episodes] - 1]
    if len(inside):
        raise RlstatsError(
            f"{column.describe(int(inside[0]))} is a timeout inside an episode, which --numbering d4rl would "
            f"leave a gap in. Add {names[0]} to --episode-ends."
        )
    dropped = np.diff(table.part, append=-1) != 0
    dropped[episodes] = True
    lengths: Ints = np.maximum(table.length - dropped, 0)
    return lengths


def scored_field(dataset: Dataset, key: str | None, kind: str) -> Field:
    """The field that a scheme names, or else the rewards."""
    found = [dataset.field(key)] if key else dataset.with_role("reward")
    if len(found) != 1:
        cause = f"could have its rewards in {some(f.name for f in found)}" if found else "has no rewards"
        raise RlstatsError(
            f"{dataset.name} {cause}. Name the field, as in {kind}:KEY, or use another scheme."
        )
    return found[0]
