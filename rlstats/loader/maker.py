"""Makes numbered batches from the cached tables. It holds no position in an epoch."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Batch, Floats, Ints
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.kernels import batches
from rlstats.loader.columns import Slots, TerminalsColumn, digest_of
from rlstats.loader.design import BatchDesign
from rlstats.loader.frames import Cameras
from rlstats.loader.gathering import Gatherer, StepPicker, View
from rlstats.loader.request import DISCOUNTS, TERMINALS, BatchRequest
from rlstats.loader.sequence import Pending
from rlstats.loader.tables import (
    ColumnData,
    Table,
    allows_nonfinite,
    cache_folder_of,
    cached,
    refuse_nonfinite,
)
from rlstats.parallel.job import Progress
from rlstats.sampling.sampler import Draws
from rlstats.stats.normalizer import aligned_empty, output_dtype
from rlstats.tuning import TUNING

# Batches that were made ahead are dropped once they are more than so many streams of draws would need.
_MOST_STREAMS = 3
_MOST_PROBES = 16


class BatchMaker:
    """Makes the batches of one request."""

    def __init__(
        self, slots: Slots, request: BatchRequest, drawn_by_index: bool, progress: Progress | None
    ) -> None:
        dataset, design = slots.dataset, BatchDesign(slots, request)
        self._late, self._summed, self.recipe = design.late, design.summed, design.normalization
        self.request, self.column_names, self.dataset_name = request, design.column_names, dataset.name
        self.allows_nonfinite = allows_nonfinite(request.nonfinite, request.stats)
        self._slots, self._scalars, folder = slots, design.scalars, cache_folder_of(dataset)
        self._row_lines = {"rows": batches.ROW} | {
            f"{name}_rows": batches.GOAL_LINES + 4 * number for number, name in enumerate(request.goals)
        }
        self.names = _names(design, [*self._row_lines, *([TERMINALS, DISCOUNTS] if request.n_step else [])])
        endings = [TerminalsColumn(slots)] if request.n_step else []
        data = cached(folder, design.tables() + [Table(slots, [one]) for one in endings], progress)
        terminals = data[endings[0]].values if endings else np.zeros(1, bool)
        offsets = itertools.chain(*design.windows.values())
        self.picker = StepPicker(slots, request, terminals, design.has_final, offsets)
        if not self.picker.places:
            raise RlstatsError(
                f"no step of {dataset.name} can be drawn: its longest episode has {design.steps.max():,}, "
                "too few for these windows or for a next observation. Shorten the steps, or pass pad='edge'."
            )
        self._ready: dict[tuple[int, int, int, int], Batch] = {}
        self._powers = request.gamma ** np.arange(self.picker.n_step + 1.0)
        views = [(view, data[column]) for view, column in design.views]
        if request.n_step:
            # These are looked up by the number of steps taken, where 0 stands for a termination.
            ended = np.arange(len(self._powers)) == 0
            outcomes = {TERMINALS: ended, DISCOUNTS: np.where(ended, 0, self._powers).astype(np.float32)}
            views += [(View(name, batches.OUTCOME), ColumnData.over(own)) for name, own in outcomes.items()]
        self._gather = Gatherer(views, slots.rows)
        marks = [(mark.size, mark.digest) for source in dataset.sources if (mark := source.fingerprint)]
        self.identity = {"episodes": self.picker.digest, "data": digest_of(marks)}
        self.cameras = Cameras(folder, slots, design.cameras) if design.cameras else None
        suspect = [view.name for view, own in views if len(own.nonfinite)]
        self._checked: list[str] = []
        """The arrays to check in each batch, since they may hold NaN or infinity."""
        if not self.allows_nonfinite:
            floats = [name for one, own in design.cameras.items() if one.dtype.kind == "f" for name in own]
            self._checked = suspect + floats
            if not drawn_by_index:
                episodes, steps = np.concatenate([own.nonfinite for _, own in views]).T
                self._probe(slots.first_rows[slots.chosen[episodes]] + steps)
        elif suspect and not request.nonfinite:
            names = some([name.strip("\0") for name in suspect])
            log.warning(
                "%s: NaN or infinity in %s is let through, as the fit skipped it", dataset.name, names
            )

    def _probe(self, rows: Ints) -> None:
        """Draw some of the rows that hold NaN or infinity, to stop now and not in the middle of training."""
        if len(rows := rows[self.picker.admits(rows)][:_MOST_PROBES]):
            self.begin(self.gathered(len(rows), batches.GIVEN, 0, 0, rows))()

    def _describe(self, row: int) -> str:
        (episode,), (step,) = self._slots.numbering.locate(np.array([row]))
        return f"{self.dataset_name}: row {row} (step {step} of the episode at position {episode})"

    def share(self, rank: int, ranks: int) -> None:
        self.picker.share(rank, ranks)
        self._ready = {}

    def in_turn(self, n: int, mode: int, key: int, position: int, available: int) -> Pending:
        """Begin a batch for a caller that is likely to go on through the `available` draws.

        Small batches are made several at a time, which spreads the interpreter's work and is 1.6x as fast.
        """
        if not (batch := self._ready.pop((n, mode, key, position), None)):
            batch_bytes = n * (self._gather.row_bytes + 8 * self.picker.lines)
            count = min(TUNING.batches_ahead_bytes // batch_bytes, available // n)
            if count < 2 or n % batches.CACHE_LINE:  # Each batch's arrays must start a cache line.
                return self.begin(self.gathered(n, mode, key, position))
            block = self.gathered(count * n, mode, key, position)
            block = block if self.cameras else self._finished(block)
            parts = zip(*(own.reshape(count, n, *own.shape[1:]) for own in block.values()), strict=True)
            batch, *later = (dict(zip(block, part, strict=True)) for part in parts)
            if len(self._ready) > _MOST_STREAMS * count:
                self._ready = {}
            self._ready |= {(n, mode, key, position + i * n): own for i, own in enumerate(later, 1)}
        return self.begin(batch) if self.cameras else lambda: batch

    def begin(self, batch: Batch) -> Pending:
        """Start to decode the frames of a gathered batch, and return the function that gives it finished."""
        finish = functools.partial(self._finished, batch)
        return self.cameras.begin(batch, finish) if self.cameras else finish

    def gathered(self, n: int, mode: int, key: int, position: int, rows: Ints | None = None) -> Batch:
        """Return `n` draws from `position` on. The batch is empty if a row that is GIVEN cannot be drawn."""
        picks = np.empty(self.picker.lines * n, np.int64)
        if rows is not None:
            picks[:n] = rows
        if self.picker.pick(picks, n, mode, key, position) == batches.REFUSED:
            return {}
        batch = self._gather(picks, n)
        for name, line in self._row_lines.items():
            batch[name] = picks[line * n : (line + 1) * n].copy()
        return batch

    def _finished(self, batch: Batch) -> Batch:
        for name in self._checked:
            refuse_nonfinite(name, batch[name], lambda at: self._describe(batch["rows"][at]))
        for step in self._late:
            step(batch)
        for name in self._summed:
            window = batch[name]
            batch[name] = aligned_empty((len(window), *window.shape[2:]), output_dtype(window.dtype))
            batch[name][...] = np.einsum("bn...,n->b...", window.astype(np.float64), self._powers[:-1])
        for name in self._scalars:
            batch[name] = batch[name][..., 0]
        return batch


def _names(design: BatchDesign, added: list[str]) -> list[str]:
    """Return the names of a batch's arrays, and refuse one that would stand for two."""
    names = [name for view, _ in design.views for name in (view.name, view.mask_name) if name] + added
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UsageError(
            f"a batch would have two arrays named {some(twice)}. Exclude the field, or rename the goal."
        )
    return [name for name in names if not name.startswith("\0")]


_MOST_DRAWS, _MOST_TRIES = 1 << 20, 24
DrawRows = Callable[[int, "CountedRandom", int], Draws]
"""Draws rows, given how many, the random numbers, and the batch's number in the schedule of beta."""


class CountedRandom(NamedTuple):
    """Stands in for a NumPy generator, which would take longer to seed than the batch takes to draw."""

    key: int
    batch: int

    def random(self, *, out: Floats) -> None:
        batches.uniforms(out, self.key, self.batch)


def prioritized_batch(maker: BatchMaker, draw: DrawRows, n: int, key: int, number: int) -> Pending:
    """Begin a batch of an index's draws. A step that the loader cannot serve is replaced by another draw."""
    draws = draw(n, CountedRandom(key, number), number)
    rows, weights, attempt = draws.rows, draws.weights, 0
    while not (batch := maker.gathered(n, batches.GIVEN, key ^ 1, number * n, rows)):
        refused = np.flatnonzero(~maker.picker.admits(rows))
        if attempt == _MOST_TRIES:
            raise RlstatsError(
                "the index draws hardly any step but those without a next observation or a whole window, "
                f"such as row {rows[refused[0]]}. Delete those rows from it, or build it with --window."
            )
        count = min(len(refused) + (8 << attempt), _MOST_DRAWS)
        more = draw(count, CountedRandom(key + 2 + attempt, number), number)
        good = np.flatnonzero(maker.picker.admits(more.rows))[: len(refused)]
        rows[refused[: len(good)]], weights[refused[: len(good)]] = more.rows[good], more.weights[good]
        attempt += 1
    batch["weights"] = weights.astype(np.float32)
    return maker.begin(batch)
