"""For each scheme, the passes over the data that it needs before it can give any block's priorities."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.selection import select_fields
from rlstats.datasets.steps import StepReader
from rlstats.describe.needs import require_rows
from rlstats.describe.notices import warn_about_storage
from rlstats.errors import RlstatsError, log
from rlstats.index.arrays import REAL, ArrayFile
from rlstats.index.rows import FieldColumn, FileColumn, Numbering, bytes_to_work_on, costs_of, scored_field
from rlstats.parallel.job import Job
from rlstats.sampling import schemes
from rlstats.sampling.schemes import Scheme
from rlstats.selectors import Patterns

R = TypeVar("R")
Column = FieldColumn | FileColumn
Priorities = Callable[[range, Flags], Floats]
"""A new array for a block of rows, given which are barred. Barred rows get any valid priority."""


@dataclass(frozen=True)
class IndexBuild:
    dataset: Dataset
    steps: Ints
    """Of each episode. The numbering may leave out the last."""
    numbering: Numbering
    window: int
    job: Job
    keys: Patterns
    exclude: Patterns
    skip_nonfinite: bool
    chunk_rows: int = 1
    """Of the field that is read."""

    def each_block(self, phase: str, work: Callable[[range, Flags], R]) -> list[R]:
        blocks = self.numbering.blocks(self.chunk_rows)

        def one(number: int) -> R:
            return work(blocks[number], self.numbering.barred(blocks[number], self.window))

        costs, size = costs_of(blocks), bytes_to_work_on(blocks)
        return self.job.map(phase, costs, one, bytes_each=size)


def column_for(scheme: Scheme, plan: IndexBuild) -> Column | None:
    """What a scheme reads for each row, if it does."""
    if scheme.file:
        return FileColumn(Path(scheme.file).expanduser(), plan.numbering, plan.steps)
    if scheme.kind in ("field", "rank", "reward"):
        return _field_column(scheme, plan)
    return None


def _field_column(scheme: Scheme, plan: IndexBuild) -> FieldColumn:
    field = scored_field(plan.dataset, scheme.key, scheme.kind)
    column = FieldColumn(plan.dataset, field, plan.steps, plan.numbering)
    _give_notices(plan, [field])
    return column


def _give_notices(plan: IndexBuild, fields: list[Field]) -> None:
    warn_about_storage(plan.dataset, fields)
    require_rows(plan.dataset, fields, np.flatnonzero(plan.numbering.selected), plan.job, were_named=True)


def prepare(scheme: Scheme, column: Column | None, plan: IndexBuild, scratch: Path) -> Priorities:
    if scheme.kind in schemes.BY_RETURN:
        by_episode = _by_return(scheme, plan)
        return lambda rows, _: plan.numbering.spread(by_episode, rows)
    if column is None:
        return lambda rows, _: np.ones(len(rows))
    if scheme.kind == "reward":
        return _by_reward(column, plan)
    if scheme.kind == "rank":
        return _by_rank(column, plan, scratch)
    return lambda rows, barred: _read(plan, column, rows, barred, signed=False)


def _read(plan: IndexBuild, column: Column, rows: range, barred: Flags, *, signed: bool = True) -> Floats:
    """Rows that are skipped are added to `barred`."""
    values = column.read(rows)
    if plan.skip_nonfinite:
        barred |= ~np.isfinite(values)
    values[barred] = 0
    lowest = -np.finfo(np.float64).max if signed else 0.0
    if not (values.min() >= lowest and values.max() < np.inf):
        at = int(np.argmin((values >= lowest) & (values < np.inf)))
        remedy = (
            "but a priority cannot be negative. Take absolute values of TD errors, shift advantages to start "
            "at 0, or use a scheme that takes any sign: rank:KEY, rank:file:PATH.npy or reward:KEY."
            if np.isfinite(values[at])
            else "which gives no priority. Replace it (a score of 0 is never drawn), pass over such rows "
            "with --nonfinite skip, or leave its episode out with --episodes."
        )
        raise RlstatsError(f"{column.describe(rows.start + at)} is {values[at]:g}, {remedy}")
    return values


def _by_reward(column: Column, plan: IndexBuild) -> Priorities:
    def extremes(rows: range, barred: Flags) -> tuple[float, float]:
        values = _read(plan, column, rows, barred)[~barred]
        return values.min(initial=np.inf), values.max(initial=-np.inf)

    lows, highs = zip(*plan.each_block("Reading rewards", extremes), strict=True)
    low, high = min(lows), max(highs)
    if low == high and plan.job.team.is_root:
        log.warning("every reward is %g, so the index is uniform", low)
    return lambda rows, barred: schemes.unit_range(
        np.where(barred, low, _read(plan, column, rows, barred)), low, high
    )


def _by_rank(column: Column, plan: IndexBuild, scratch: Path) -> Priorities:
    """The scores are sorted in a mapped file, so memory does not limit their number."""
    file = ArrayFile(scratch / "sorted.npy", REAL, plan.numbering.rows)

    def copy(rows: range, barred: Flags) -> None:
        # At the bottom, barred rows take no rank from the others.
        file.write(rows.start, np.where(barred, -np.inf, _read(plan, column, rows, barred)))

    def sort() -> None:
        pages, scores = file.map(mmap.ACCESS_WRITE)
        scores.sort()
        if plan.job.team.size > 1:
            pages.flush()

    plan.job.team.on_root(file.create)
    plan.each_block("Reading scores", copy)
    plan.job.team.on_root(sort)
    ascending = file.map(mmap.ACCESS_READ)[1]
    return lambda rows, barred: schemes.of_ranks(
        np.where(barred, -np.inf, _read(plan, column, rows, barred)), ascending
    )


def _by_return(scheme: Scheme, plan: IndexBuild) -> Floats:
    dataset, counted = plan.dataset, plan.numbering.selected & (plan.steps > 0)
    dataset.require_episodes("returns")
    returns = _returns(scheme, plan)[counted]
    observations = _first_observations(plan, counted) if scheme.kind == "aw" else None
    priorities = np.zeros(len(counted))
    priorities[counted] = plan.job.team.on_root(lambda: schemes.of_returns(scheme, returns, observations))
    return priorities


def _returns(scheme: Scheme, plan: IndexBuild) -> Floats:
    """Over every step, whatever the numbering and the window leave out."""
    every_step = Numbering(np.cumsum(plan.steps), plan.numbering.selected)
    whole = replace(plan, numbering=every_step, window=1)
    column = _field_column(scheme, whole)
    whole = replace(whole, chunk_rows=column.chunk_rows)

    def add_up(rows: range, barred: Flags) -> tuple[slice, Floats]:
        return every_step.sums(rows.start, _read(plan, column, rows, barred))

    returns = np.zeros(len(plan.steps))
    for episodes, sums in whole.each_block("Reading rewards", add_up):
        returns[episodes] += sums
    if not np.abs(returns).max() < 1e300:
        episode = plan.dataset.describe_episode(int(np.argmin(np.abs(returns) < 1e300)))
        raise RlstatsError(f"{plan.dataset.name}: the return of {episode} overflows. Check its rewards.")
    return returns


def _first_observations(plan: IndexBuild, counted: Flags) -> Floats:
    dataset = plan.dataset
    fields = select_fields(
        dataset, plan.keys, plan.exclude, lambda f: f.role == "observation" and f.kind == "numeric"
    )
    if not fields:
        raise RlstatsError(
            f"{dataset.name} has no observations that aw can use. Name them with -k, or use rw."
        )
    _give_notices(plan, fields)
    episodes = np.flatnonzero(counted)
    batches = np.array_split(episodes, -(-len(episodes) // 256))
    tables = []
    for field in fields:
        steps = StepReader.of(dataset, field, counted, plan.steps)

        def read(batch: int, steps: StepReader = steps) -> Floats:
            return steps.take(batches[batch], 0).reshape(len(batches[batch]), -1)

        costs = np.array([len(batch) * field.row_bytes for batch in batches], np.int64)
        parts = plan.job.map("Reading first observations", costs, read, bytes_each=steps.stream.bytes_to_read)
        tables.append(np.concatenate(parts, dtype=np.float64))
        finite = np.isfinite(tables[-1]).all(axis=1)
        if not finite.all():
            raise RlstatsError(
                f"{steps.stream.describe(int(steps.rows(episodes[~finite], 0)[0]))} is not finite, so aw "
                "cannot predict a return from it. Leave the episode out with --episodes, or the field with "
                "-k."
            )
    return np.concatenate(tables, axis=1)
