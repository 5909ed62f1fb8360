"""Batches of one design, from cached tables. It holds no open dataset, and no place in any sequence."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping

import numpy as np

from rlstats.aliases import Batch, Flags, Floats, Ints
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.files.places import Paths
from rlstats.kernels import batches
from rlstats.loader.columns import Column, Slots, digest_of
from rlstats.loader.design import BatchDesign
from rlstats.loader.endings import TerminalsColumn
from rlstats.loader.gathering import Gatherer, View
from rlstats.loader.nonfinite import allows_nonfinite, refuse_nonfinite
from rlstats.loader.picking import Reach, StepPicker
from rlstats.loader.request import DISCOUNTS, TERMINALS, BatchRequest
from rlstats.loader.tables import Cells, PackedRows, cached
from rlstats.parallel.job import Progress
from rlstats.segments import Segments
from rlstats.stats.bulk import aligned_empty
from rlstats.stats.normalizer import output_dtype
from rlstats.tuning import TUNING

_MOST_STREAMS = 3
_MOST_PROBES = 16


class BatchMaker:
    """`rows` numbers the steps of all episodes."""

    def __init__(
        self,
        slots: Slots,
        rows: Segments,
        paths: Paths,
        request: BatchRequest,
        drawn_by_index: bool,
        progress: Progress | None,
    ) -> None:
        dataset, design = slots.dataset, BatchDesign(slots, request)
        self._late, self._summed, self.recipe = design.late, design.summed, design.recipe
        self._name, self._rows, self._scalars = dataset.name, rows, design.scalars
        self._row_lines = {"rows": batches.ROW} | {
            f"{name}_rows": batches.GOAL_LINES + 4 * number for number, name in enumerate(request.goals)
        }
        self.names = _names(design, [*self._row_lines, *([TERMINALS, DISCOUNTS] if request.n_step else [])])
        ending = TerminalsColumn(slots) if request.n_step else None
        cells = cached(
            dataset, paths, design.tables() + ([PackedRows(slots, [ending])] if ending else []), progress
        )
        terminals = cells[ending].values if ending else np.zeros(1, bool)
        n_step = min(request.n_step, max(int(design.steps.max()), 1))
        reach = _reach(slots, design, terminals, request)
        self.picker = StepPicker(slots, rows, reach, terminals, list(request.goals.values()), n_step)
        if not self.picker.places:
            raise RlstatsError(
                f"no step of {dataset.name} can be drawn: its longest episode has {design.steps.max():,}, "
                "too few for these windows or for a next observation. Shorten the steps, or pass pad='edge'."
            )
        self._ready: dict[tuple[int, int, int, int], Batch] = {}
        self._powers = request.gamma ** np.arange(n_step + 1.0)
        views = [(view, cells[column]) for view, column in design.views]
        self._gather = Gatherer(views + (_outcomes(self._powers) if n_step else []), slots.rows)
        marks = [source.fingerprint for source in dataset.sources]
        data = digest_of([(mark.size, mark.digest) for mark in marks if mark])
        self.identity = {"episodes": self.picker.digest, "data": data}
        self._checked = self._suspects(design, cells, request)
        if self._checked and not drawn_by_index:
            self._probe(slots, design, cells)

    def _suspects(
        self, design: BatchDesign, cells: Mapping[Column, Cells], request: BatchRequest
    ) -> list[str]:
        """Return the arrays to check in each batch: those whose chosen episodes hold NaN or infinity."""
        names = [view.name for view, column in design.views if len(cells[column].nonfinite)]
        allowed = allows_nonfinite(request.nonfinite, request.stats)
        if names and allowed and not request.nonfinite:
            log.warning(
                "%s: NaN or infinity in %s is let through, since the statistics skipped such values",
                self._name,
                some([name.strip("\0") for name in names]),
            )
        return [] if allowed else names

    def _probe(self, slots: Slots, design: BatchDesign, cells: Mapping[Column, Cells]) -> None:
        """Draw some of the steps that hold such values, to stop now and not in the middle of training."""
        episodes, steps = np.concatenate([cells[column].nonfinite for _, column in design.views]).T
        episodes = slots.chosen[episodes]
        rows = (self._rows.starts[episodes] + steps)[steps < self._rows.lengths[episodes]]
        if len(rows := rows[self.picker.admits(rows)][:_MOST_PROBES]):
            self(len(rows), batches.GIVEN, 0, 0, rows)

    def _describe(self, row: int) -> str:
        episodes, steps = self._rows.locate(np.array([row]))
        return f"{self._name}: row {row} (step {steps[0]} of the episode at position {episodes[0]})"

    def share(self, rank: int, ranks: int) -> None:
        self.picker.share(rank, ranks)
        self._ready = {}

    def in_turn(self, n: int, mode: int, key: int, position: int, available: int) -> Batch:
        """The same as a call, for a caller that is likely to go on through the `available` draws from here.

        Small batches are made several at a time, since the interpreter's part would outlast the copying.
        """
        if batch := self._ready.pop((n, mode, key, position), None):
            return batch
        count = min(
            TUNING.batches_ahead_bytes // (n * (self._gather.row_bytes + 8 * self.picker.lines)),
            available // n,
        )
        if count < 2 or n % batches.CACHE_LINE:  # Each batch's arrays are to start a cache line.
            return self(n, mode, key, position)
        block = self(count * n, mode, key, position)
        parts = zip(*(values.reshape(count, n, *values.shape[1:]) for values in block.values()), strict=True)
        first, *later = (dict(zip(block, part, strict=True)) for part in parts)
        if len(self._ready) > _MOST_STREAMS * count:
            self._ready = {}
        self._ready |= {(n, mode, key, position + i * n): batch for i, batch in enumerate(later, 1)}
        return first

    def __call__(self, n: int, mode: int, key: int, position: int, rows: Ints | None = None) -> Batch:
        """As the kernel `pick` chooses them. Empty if one of the `rows` that are GIVEN cannot be drawn."""
        picks = np.empty(self.picker.lines * n, np.int64)
        if rows is not None:
            picks[:n] = rows
        if self.picker.pick(picks, n, mode, key, position) == batches.REFUSED:
            return {}
        batch = self._gather(picks, n)
        for name, line in self._row_lines.items():
            batch[name] = picks[line * n : (line + 1) * n].copy()
        if self._checked:
            refuse_nonfinite(batch, self._checked, lambda at: self._describe(batch["rows"][at]))
        for step in self._late:
            step(batch)
        for name in self._summed:
            window = batch[name]
            batch[name] = aligned_empty((n, *window.shape[2:]), output_dtype(window.dtype))
            batch[name][...] = np.einsum("bn...,n->b...", window.astype(np.float64), self._powers[:-1])
        for name in self._scalars:
            batch[name] = batch[name][..., 0]
        return batch


def _names(design: BatchDesign, added: list[str]) -> list[str]:
    hidden = {step.state_name for step in design.late}
    names = [
        name
        for view, _ in design.views
        for name in (view.name, view.mask_name)
        if name and name not in hidden
    ]
    if twice := [name for name, count in collections.Counter(names + added).items() if count > 1]:
        raise UsageError(
            f"a batch would have two arrays named {some(twice)}. Exclude the field, or rename the goal."
        )
    return names + added


def _reach(slots: Slots, design: BatchDesign, terminals: Flags, request: BatchRequest) -> Reach:
    steps = transitions = design.steps
    if request.n_step:
        is_known = design.has_final | terminals[slots.first_slots + np.maximum(steps - 1, 0)]
        transitions = np.maximum(steps - ~is_known, 0)
    offsets = [0, *itertools.chain(*design.windows.values())] if request.pad == "drop" else [0]
    return Reach(
        steps, transitions, np.full_like(steps, -min(offsets)), np.minimum(transitions, steps - max(offsets))
    )


def _outcomes(powers: Floats) -> list[tuple[View, Cells]]:
    """A table with a slot for each number of steps taken. Slot 0 stands for a termination."""
    terminals = np.arange(len(powers)) == 0
    tables = {TERMINALS: terminals, DISCOUNTS: np.where(terminals, 0, powers).astype(np.float32)}
    return [(View(name, batches.OUTCOME), Cells.over(table)) for name, table in tables.items()]
