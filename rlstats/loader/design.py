"""Turns a request into the columns that must be cached, and the views of them that make up a batch.

A small field is cached normalized. A large one, or one whose statistics are of action chunks, is cached as it
is stored and normalized in each batch. A camera's view gathers the numbers of slots, whose frames follow.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Batch, Flags, Ints
from rlstats.datasets.cameras import has_random_access, is_read_by_frame
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.field_choice import (
    apply_verdict,
    fields_to_normalize,
    matched_to,
    normalized_fields,
    target_of,
)
from rlstats.datasets.names import column_names
from rlstats.datasets.steps import reward_field
from rlstats.derived.chunks import ActionChunks, ChunkOptions
from rlstats.describe.needs import require_rows
from rlstats.errors import RlstatsError, UsageError
from rlstats.formats.stats import Stats
from rlstats.kernels.batches import GOAL_LINES, LAST, NEXT, SLOT, START
from rlstats.loader.columns import Column, CounterColumn, ReturnsColumn, Slots, StoredColumn
from rlstats.loader.gathering import View
from rlstats.loader.request import COUNTERS, RETURNS, BatchRequest, choose_contents
from rlstats.loader.tables import Table
from rlstats.pairing import Target, derivation_of, is_for_rewards, normalizers_for, singled_out
from rlstats.parallel.job import Job
from rlstats.stats.normalizer import BulkNormalizer, Normalizer, output_dtype
from rlstats.storage.memory import MemoryLocation
from rlstats.tuning import TUNING

# A wider row gets a table of its own, which loaders of any other keys and statistics share.
_WIDE_ROW_BYTES = 2048


class Normalization(NamedTuple):
    """How a loader normalizes its batches, for a replay buffer that is mixed with it to follow."""

    stats: Stats
    formula: Mapping[str, Any]
    targets: list[Target]
    zero_pad: bool
    summed: list[str]
    """The rewards that are sums over several steps."""
    fields: dict[str, str]
    """The name of the target behind each normalized array of a batch."""


class BatchNormalizer(NamedTuple):
    """Normalizes one array of a gathered batch."""

    view: View
    normalize: BulkNormalizer
    chunks: ActionChunks | None

    def __call__(self, batch: Batch) -> None:
        name, mask = self.view.name, self.view.mask_name
        values, dtype = batch[name], output_dtype(batch[name].dtype)
        if self.chunks and self.chunks.state:
            windows = {self.chunks.action: values if self.view.offsets else values[:, None]}
            # A field that is relative to itself has offset 0 first in its own window.
            windows.setdefault(self.chunks.state, batch.pop(_state_name(name))[:, None])
            values = self.chunks(windows)[self.chunks.action].reshape(values.shape)
        batch[name] = self.normalize(values, dtype)
        if mask and self.view.zero_pad:
            batch[name][~batch[mask]] = 0


def _state_name(name: str) -> str:
    """Return a name that no field has, for the stored state that these actions are relative to."""
    return f"\0{name}"


def with_fields(dataset: Dataset, fields: Sequence[Field]) -> Dataset:
    """Return the dataset as if it had only these fields."""
    narrowed = copy.copy(dataset)
    narrowed.fields = {field.name: field for field in fields}
    return narrowed


def targets_among(
    dataset: Dataset, read: list[Field], stats: Stats, formula: Mapping[str, Any], keys: Sequence[str] = ()
) -> tuple[Stats, list[Target]]:
    """Return the statistics in the dataset's order of columns, and what `apply` would change of `read`."""
    if not (
        keys or singled_out(formula) or is_for_rewards(formula) or any(apply_verdict(f)[0] for f in read)
    ):
        raise RlstatsError(
            f"the batch has no floating-point observation for {stats.label}. Give a field its own preset, "
            "as in preset={'actions': 'minmax'}, or leave stats out."
        )
    fields = fields_to_normalize(with_fields(dataset, read), stats, formula, list(keys))
    marked = normalized_fields(dataset)
    return matched_to(dataset, stats, fields), [target_of(field, marked, in_batches=True) for field in fields]


class BatchDesign:
    """The views of a batch, each with the column that it is gathered from."""

    def __init__(self, slots: Slots, request: BatchRequest) -> None:
        self._slots, self._request, dataset = slots, request, slots.dataset
        self.views: list[tuple[View, Column]] = []
        self.cameras: dict[StoredColumn, list[str]] = {}
        """The cameras whose frames are decoded on demand, each with the arrays that show it."""
        self._is_in_memory = isinstance(dataset.sources[0].location, MemoryLocation)
        self._slot_numbers = CounterColumn(slots, "slots")
        self.late: list[BatchNormalizer] = []
        self.summed: list[str] = []
        """The rewards that are gathered as a window of the n steps."""
        self.scalars: list[str] = []
        """The rewards that are stored with an axis of one, which would not broadcast with the discounts."""
        self._columns: dict[tuple[str, bool], StoredColumn] = {}
        self._normalizers: dict[str, Normalizer] = {}
        self._chunks: dict[str, ActionChunks] = {}
        """The actions whose statistics are of deltas, or of each step of a chunk."""
        self.steps: Ints = slots.steps[slots.chosen]
        """The steps of each chosen episode."""
        stored_next = {field.next_of: field for field in dataset.fields.values() if field.next_of}
        # All observations count, so that the keys do not decide which steps are drawn or how far they reach.
        stores_finals = all(f.final_rows or f.name in stored_next for f in dataset.with_role("observation"))
        self.has_final: Flags = np.full(len(slots), stores_finals)
        """Whether an episode's last step has all its next observations."""
        require_rows(dataset, [], None, Job(), were_named=bool(request.keys))
        dataset.require_steps("which action belongs to which observation")
        fields, made, self.windows, self._sizes = choose_contents(dataset, slots.steps, request)
        remedy = f"For {RETURNS}, name it, as in roles={{'score': 'reward'}}."
        returns_of = reward_field(dataset, remedy) if RETURNS in made else None
        observations = [field for field in fields if field.role == "observation"]
        following = [stored_next.get(field.name) for field in observations if request.n_step]
        read = [field for field in (*fields, *following, returns_of) if field]
        # A camera's arrays are searched for lost chunks only when their frames are first needed.
        at_once = [replace(f, arrays=[], lengths=f.lengths[:0]) if self._is_on_demand(f) else f for f in read]
        require_rows(dataset, at_once, slots.chosen, Job(), were_named=True)
        read = [self._column(field).field if self._is_camera(field) else field for field in read]
        self.column_names = {field.name: column_names(dataset, field).names for field in read}
        """Looking them up also refuses datasets whose columns differ."""
        self.normalization = None if request.stats is None else self._plan_normalization(read, request.stats)
        if request.n_step > 1 or (request.n_step and not (stores_finals and stored_next)):
            dataset.require_episodes("transitions" if request.n_step == 1 else "transitions of several steps")
        if self.windows or request.goals or made:
            dataset.require_episodes("windows, goals, returns and timesteps")
        for field in fields:
            self._add_field(field)
        if returns_of:
            if self.normalization and returns_of.name in self._normalizers:
                self.normalization.fields[RETURNS] = returns_of.name
            returns = ReturnsColumn(self._column(returns_of), self.steps, request.gamma)
            self.views.append((self._view(RETURNS, RETURNS), returns))
        self.views += [
            (self._view(name, name), CounterColumn(slots, name)) for name in made if name in COUNTERS
        ]
        for field, stored in zip(observations, following, strict=False):
            self._add_next(field, stored)
        for number, name in enumerate(request.goals):
            self._add_goal(name, GOAL_LINES + 4 * number, observations)

    def tables(self) -> list[Table]:
        """Group the columns. Single rows are quickest from one table, and a window from its own table."""
        columns = list(dict.fromkeys(column for _, column in self.views))
        windowed = {column for view, column in self.views if view.mask_name}
        apart = [
            one for one in columns if one in windowed or one.row_bytes > _WIDE_ROW_BYTES or one.backwards
        ]
        # A next observation lies in the following slot, so as the first column it adjoins its step's row.
        ahead = {column for view, column in self.views if view.at == NEXT or view.ahead}
        packed = [column for column in columns if column not in apart]
        packed.sort(key=lambda column: (column not in ahead, -column.row_bytes))
        return [Table(self._slots, group) for group in (packed, *([one] for one in apart)) if group]

    def _plan_normalization(self, read: list[Field], stats: Stats) -> Normalization:
        dataset, request = self._slots.dataset, self._request
        options = ChunkOptions.from_record(stats.selection)
        matched, targets = targets_among(dataset, read, stats, request.formula)
        for number, (name, row_shape, *_) in enumerate(targets):
            derivation = derivation_of(matched, name)
            if not derivation or "transform" in derivation or not (options.delta_from or options.per_step):
                continue
            chunks = self._chunks[name] = ActionChunks.of(dataset, dataset.fields[name], options)
            if self.windows.get(name, tuple(chunks.offsets)) != tuple(chunks.offsets):
                raise RlstatsError(
                    f"{stats.label} describes chunks of {name} at the steps {chunks.offsets}. Ask for those, "
                    "or fit again with the --horizon and --stride that you want."
                )
            if options.horizon:
                self.windows[name] = tuple(chunks.offsets)
            shape = (chunks.horizon,) * options.per_step + row_shape
            targets[number] = targets[number]._replace(derivation=derivation, row_shape=shape)
        self._normalizers = normalizers_for(matched, targets, request.formula, dataset.name)
        return Normalization(stats, request.formula, targets, request.pad == "zero", self.summed, {})

    def _add_field(self, field: Field) -> None:
        view, n_step = self._view(field.name, field.name), self._request.n_step
        if field.role == "reward" and n_step > 1:
            if view.offsets:
                raise UsageError(
                    f"with n_step={n_step}, {field.name} is the sum over those steps, and cannot be a window "
                    "too. Leave out one or the other."
                )
            offsets = tuple(range(min(n_step, int(self.steps.max()))))
            view = View(field.name, SLOT, offsets, SLOT, NEXT, -1, zero_pad=True, mask=False)
            self.summed.append(field.name)
        if field.role == "reward" and n_step and field.row_shape == (1,):
            self.scalars.append(field.name)
        self._add(view._replace(ahead=int(bool(field.next_of))), field)

    def _add_next(self, field: Field, stored_next: Field | None) -> None:
        """Add the next observation, with the observation's window around the step that is arrived at."""
        if stored_next and stored_next.problem:
            raise RlstatsError(stored_next.problem)
        if not stored_next:
            self.has_final &= self._column(field).lengths > self.steps
        view = self._view(f"next_{field.name}", field.name)
        self._add(
            view._replace(at=NEXT, beyond=int(bool(stored_next or field.final_rows))), stored_next or field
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
        normalizer, chunks = self._normalizers.get(field.name), self._chunks.get(field.name)
        column = self._column(field)
        if self._is_on_demand(field):
            self.cameras.setdefault(column, []).append(view.name)
        self.views.append((view, self._slot_numbers if column in self.cameras else column))
        if self.normalization and normalizer:
            self.normalization.fields[view.name] = field.name
        if normalizer and not self._is_cached_normalized(field):
            row_shape = ((len(view.offsets),) if chunks and view.offsets else ()) + column.row_shape
            self.late.append(BatchNormalizer(view, BulkNormalizer(normalizer, row_shape), chunks))
        if chunks and chunks.state:
            state = self._slots.dataset.field(chunks.state)
            view = View(_state_name(view.name), ahead=int(bool(state.next_of)))
            self.views.append((view, self._column(state, raw=True)))

    def _is_on_demand(self, field: Field) -> bool:
        """Return whether frames are read as batches need them. Arrays in memory may change by then."""
        return self._is_camera(field) and has_random_access(field) and not self._is_in_memory

    def _is_camera(self, field: Field) -> bool:
        """Return whether a field is a camera. Tiny plain images are quicker as numbers in a table."""
        is_large_image = field.kind == "image" and field.row_bytes > _WIDE_ROW_BYTES
        return is_large_image or is_read_by_frame(field) or field.name in self._sizes

    def _is_cached_normalized(self, field: Field) -> bool:
        """Return whether a field is cached normalized. Rewards always are, since returns sum them so."""
        size = self._slots.table_slots.rows * field.row_bytes
        is_small = field.row_bytes <= _WIDE_ROW_BYTES and size <= TUNING.prenormalized_up_to_bytes
        is_plain = field.name not in self._chunks and not self._is_camera(field)
        return field.name in self._normalizers and is_plain and (is_small or field.role == "reward")

    def _column(self, field: Field, raw: bool = False) -> StoredColumn:
        key = field.name, self._is_cached_normalized(field) and not raw
        if key not in self._columns:
            normalizer, opening = self._normalizers[field.name] if key[1] else None, None
            how = self._is_on_demand(field), self._sizes.get(field.name)
            if field.next_of and self._request.n_step and min(self.windows.get(field.next_of, (0,))) < 0:
                first = self._slots.dataset.fields[field.next_of]
                opening = StoredColumn(self._slots, first, normalizer, False, None, *how)
            self._columns[key] = StoredColumn(
                self._slots, field, normalizer, bool(field.next_of), opening, *how
            )
        return self._columns[key]
