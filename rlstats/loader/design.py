"""From a request to the columns that must be cached, and the views of them that make up a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rlstats.aliases import Flags, Ints
from rlstats.datasets.cameras import COMPRESSED_KINDS
from rlstats.datasets.field import Field
from rlstats.describe.needs import require_rows, require_steps
from rlstats.errors import RlstatsError, UsageError
from rlstats.kernels.batches import GOAL_LINES, LAST, NEXT, SLOT, START
from rlstats.loader.columns import Column, ReturnsColumn, Slots, StoredColumn
from rlstats.loader.gathering import View
from rlstats.loader.normalizing import LateStep, Recipe, plan_normalization
from rlstats.loader.request import RETURNS, BatchRequest, choose_contents
from rlstats.loader.tables import PackedRows
from rlstats.parallel.job import Job
from rlstats.stats.bulk import BulkNormalizer
from rlstats.tuning import TUNING

# A wider row gets a table of its own, which loaders of any other keys and statistics share.
_WIDE_ROW_BYTES = 2048


class BatchDesign:
    def __init__(self, slots: Slots, request: BatchRequest) -> None:
        self._slots, self._request, dataset = slots, request, slots.dataset
        self.views: list[tuple[View, Column]] = []
        self.late: list[LateStep] = []
        self.summed: list[str] = []
        """The rewards that are gathered as a window of the n steps."""
        self.scalars: list[str] = []
        """The rewards that are stored as a column, and would not broadcast with the discounts as such."""
        self._columns: dict[tuple[str, bool], StoredColumn] = {}
        self.steps: Ints = slots.steps[slots.chosen]
        """Of each chosen episode."""
        twinned = {field.twin for field in dataset.fields.values()}
        # Of all observations, so that the keys do not decide which steps are drawn or how far they reach.
        stores_finals = all(f.extra_rows or f.name in twinned for f in dataset.with_role("observation"))
        self.has_final: Flags = np.full(len(slots), stores_finals)
        """Whether an episode's last step has all its next observations."""
        require_rows(dataset, [], None, Job(), were_named=bool(request.keys))
        require_steps(dataset, "which action belongs to which observation")
        fields, returns_of, windows = choose_contents(dataset, slots.steps, request)
        observations = [field for field in fields if field.role == "observation"]
        twins = {f.twin: f for f in dataset.fields.values() if request.n_step and f.twin}
        read = [
            *fields,
            *(twins[f.name] for f in observations if f.name in twins),
            *filter(None, [returns_of]),
        ]
        require_rows(dataset, read, slots.chosen, Job(), were_named=True)
        read = [StoredColumn(slots, f).field if f.kind in COMPRESSED_KINDS else f for f in read]
        self._normalizers, chunks, self.windows, targets = plan_normalization(dataset, read, windows, request)
        if request.n_step > 1 or (request.n_step and not (stores_finals and twins)):
            dataset.require_episodes("transitions" if request.n_step == 1 else "transitions of several steps")
        if self.windows or request.goals or returns_of:
            dataset.require_episodes("windows, goals and returns")
        self.recipe = None
        if request.stats is not None:
            self.recipe = Recipe(
                request.stats, request.formula, targets, request.pad == "zero", self.summed, {}
            )
        self._chunks = {one.action: one for one in chunks}
        for field in fields:
            self._add_field(field)
        if returns_of:
            if self.recipe and returns_of.name in self._normalizers:
                self.recipe.fields[RETURNS] = returns_of.name
            self.views.append(
                (
                    self._view(RETURNS, RETURNS),
                    ReturnsColumn(self._column(returns_of), self.steps, request.gamma),
                )
            )
        for field in observations if request.n_step else ():
            self._add_next(field, twins.get(field.name))
        for number, name in enumerate(request.goals):
            self._add_goal(name, GOAL_LINES + 4 * number, observations)

    def tables(self) -> list[PackedRows]:
        """Single rows are quickest from one table, and windows from a table each, in which they are runs."""
        columns = list(dict.fromkeys(column for _, column in self.views))
        apart = {
            column
            for view, column in self.views
            if (view.offsets and view.mask) or column.row_bytes > _WIDE_ROW_BYTES or column.backwards
        }
        # A next observation lies in the following slot, so put first it adjoins the rest of its step.
        order = {column: -column.row_bytes for column in columns} | {
            column: -math.inf for view, column in self.views if view.at == NEXT or view.ahead
        }
        packed = sorted((column for column in columns if column not in apart), key=order.__getitem__)
        groups = [packed, *([column] for column in columns if column in apart)]
        return [PackedRows(self._slots, group) for group in groups if group]

    def _add_field(self, field: Field) -> None:
        view, n_step = self._view(field.name, field.name), self._request.n_step
        if field.role == "reward" and n_step > 1:
            if view.offsets:
                raise UsageError(
                    f"with n_step={n_step}, {field.name} is the sum over those steps, and cannot be a window "
                    "too. Leave out one or the other."
                )
            offsets = tuple(range(min(n_step, int(self.steps.max()) or 1)))
            view = View(field.name, SLOT, offsets, SLOT, NEXT, -1, zero_pad=True, mask=False)
            self.summed.append(field.name)
        if field.role == "reward" and n_step and field.row_shape == (1,):
            self.scalars.append(field.name)
        self._add(view._replace(ahead=int(bool(field.twin))), field)

    def _add_next(self, field: Field, twin: Field | None) -> None:
        """The same window as the observation's, around the step that the transition arrives at."""
        if twin and twin.problem:
            raise RlstatsError(twin.problem)
        if field.extra_rows and not twin:
            self.has_final &= self._column(field).lengths > self.steps
        beyond = int(bool(twin or field.extra_rows))
        self._add(
            self._view(f"next_{field.name}", field.name)._replace(at=NEXT, beyond=beyond), twin or field
        )

    def _add_goal(self, name: str, lines: int, observations: Sequence[Field]) -> None:
        if not observations:
            raise RlstatsError(
                f"{self._slots.dataset.name}: the goal {name!r} is an observation, and the batch has none. "
                "Add one to keys, or name it, as in roles={'qpos': 'observation'}."
            )
        for field in observations:
            view = self._view(name if len(observations) == 1 else f"{name}/{field.name}", field.name)
            self._add(view._replace(at=lines + SLOT, low=lines + START, high=lines + LAST), field)

    def _view(self, name: str, like: str) -> View:
        return View(name, offsets=self.windows.get(like), zero_pad=self._request.pad == "zero")

    def _add(self, view: View, field: Field) -> None:
        column = self._column(field)
        self.views.append((view, column))
        if self.recipe and field.name in self._normalizers:
            self.recipe.fields[view.name] = field.name
        if field.name not in self._normalizers or self._is_prenormalized(field):
            return
        normalizer, chunks = self._normalizers[field.name], self._chunks.get(field.name)
        row_shape = ((len(view.offsets),) if chunks and view.offsets else ()) + column.row_shape
        zero_outside = view.mask_name if view.zero_pad else None
        step = LateStep(
            view.name, BulkNormalizer(normalizer, row_shape), zero_outside, chunks, bool(view.offsets)
        )
        self.late.append(step)
        if chunks and chunks.state:
            state = self._slots.dataset.field(chunks.state)
            self.views.append(
                (View(step.state_name, ahead=int(bool(state.twin))), self._column(state, raw=True))
            )

    def _is_prenormalized(self, field: Field) -> bool:
        """A reward always is, since sums are taken of normalized rewards."""
        if (
            field.name not in self._normalizers
            or field.name in self._chunks
            or field.kind in COMPRESSED_KINDS
        ):
            return False
        size = self._slots.table_slots.rows * field.row_bytes
        is_small = field.row_bytes <= _WIDE_ROW_BYTES and size <= TUNING.prenormalized_up_to_bytes
        return is_small or field.role == "reward"

    def _column(self, field: Field, raw: bool = False) -> StoredColumn:
        normalized = self._is_prenormalized(field) and not raw
        if (field.name, normalized) not in self._columns:
            normalizer = self._normalizers[field.name] if normalized else None
            shift = -1 if field.twin else 0
            opening = None
            if field.twin and self._request.n_step and min(self.windows.get(field.twin, (0,))) < 0:
                opening = StoredColumn(self._slots, self._slots.dataset.fields[field.twin], 0, normalizer)
            self._columns[field.name, normalized] = StoredColumn(
                self._slots, field, shift, normalizer, opening
            )
        return self._columns[field.name, normalized]
