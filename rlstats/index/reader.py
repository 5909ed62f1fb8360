"""`index.reader()`: rows of the dataset behind an index, taken from the loader's tables."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlstats.aliases import Batch, Ints, PathLike
from rlstats.datasets.dataset import Field
from rlstats.datasets.field_choice import select_fields
from rlstats.errors import RlstatsError, UsageError, log
from rlstats.formats.stats import Stats, as_stats
from rlstats.index.origin import IndexedDataset
from rlstats.loader.cache import NoRoom
from rlstats.loader.columns import Column, StoredColumn
from rlstats.loader.design import targets_among, with_fields
from rlstats.loader.request import is_default_field
from rlstats.loader.tables import (
    ColumnData,
    Table,
    allows_nonfinite,
    cache_folder_of,
    cached,
    refuse_nonfinite,
)
from rlstats.pairing import normalizers_for, stats_for
from rlstats.parallel.job import DEFAULT_MEMORY, Job, parse_size
from rlstats.sampling.tree import as_rows
from rlstats.selectors import Patterns, as_list, matching_names


class RowReader:
    """A dataset's rows by the numbers of an index. Get one from `PriorityIndex.reader`.

    It is also a map-style dataset for torch's DataLoader, with any kind of worker.
    """

    def __init__(
        self,
        origin: IndexedDataset,
        keys: Patterns,
        stats: Stats | PathLike | None,
        normalize: Patterns,
        formula: Mapping[str, Any],
        memory: int | str | None,
        nonfinite: str | None = None,
    ) -> None:
        fitted = stats_for(None if stats is None else as_stats(stats), formula)
        if fitted is None and as_list(normalize):
            raise UsageError("normalize has no meaning without stats. Pass them.")
        self._arguments = origin, as_list(keys), fitted, as_list(normalize), formula, memory, nonfinite
        self._allows_nonfinite = allows_nonfinite(nonfinite, fitted)
        self._origin, self._dataset, self._process = origin, origin.open_by_row(), os.getpid()
        self._window: int | None = origin.header.scheme.get("window")
        self._slots = origin.slots(self._dataset)
        self._among_chosen = np.full(len(self._slots.steps), -1)
        self._among_chosen[self._slots.chosen] = np.arange(len(self._slots))
        self._fields = self._choose(as_list(keys))
        self._normalizers = {}
        if fitted is not None:
            # An observation and its next observation are normalized together, whichever is named.
            owners = {name: field.next_of or name for name, field in self._fields.items()}
            named = matching_names([*owners, *owners.values()], normalize, "the batch")
            wanted = [name for name in owners if owners[name] in {owners.get(one, one) for one in named}]
            fitted, targets = targets_among(self._dataset, [*self._fields.values()], fitted, formula, wanted)
            self._normalizers = normalizers_for(fitted, targets, formula, self._dataset.name)
        stored = self._dataset.fields
        sources = {
            name: name if name in stored else str(field.next_of) for name, field in self._fields.items()
        }
        columns = {name: StoredColumn(self._slots, stored[name]) for name in set(sources.values())}
        self._columns = {name: columns[source] for name, source in sources.items()}
        self._held = self._decode(DEFAULT_MEMORY if memory is None else parse_size(memory))

    def __len__(self) -> int:
        return self._origin.header.rows

    def __repr__(self) -> str:
        return f"RowReader({', '.join(self._fields)} of {self._dataset.name})"

    def __getitem__(self, rows: ArrayLike) -> Batch:
        """Return a batch for several rows. For a single number, return that row without the batch's axis."""
        if self._process != os.getpid():
            self._process = os.getpid()
            self._dataset.close()  # Files inherited through a fork share their positions with the parent.
        numbers, window = as_rows(rows), self._window or 1
        episodes, steps = self._locate(numbers)
        shape = (len(numbers),) * bool(np.ndim(rows)) + (window,) * bool(self._window)
        if self._window:
            episodes, steps = np.repeat(episodes, window), (steps[:, None] + np.arange(window)).ravel()
        batch = {}
        for name, column in self._columns.items():
            own, at = episodes, steps
            if name != column.name:
                lacks = at + 1 == column.lengths[own]
                if not self._origin.is_qlearning and lacks.any():
                    raise RlstatsError(
                        f"{self._dataset.name}: row {numbers[lacks.argmax() // window]} has no {name}, as "
                        "its episode lacks the final one. Leave it out of keys, or use Loader with n_step."
                    )
                # As in D4RL, the row after an episode's last stored one is the first of the next episode.
                crosses = lacks & (own + 1 < len(self._slots))
                own, at = own + crosses, np.where(crosses, 0, at + 1)
            if held := self._held.get(column):
                starts = self._slots.first_slots if held.pages else self._slots.starts
                values = held.values.take(starts[own] + at, axis=0)
            else:
                values = column.take(own, at)
            if not self._allows_nonfinite and (not held or len(held.nonfinite)):
                refuse_nonfinite(name, values, lambda i: f"{self._dataset.name}: row {numbers[i // window]}")
            if name in self._normalizers:
                values = self._normalizers[name](values)
            batch[name] = values.reshape((*shape, *column.row_shape))
        return batch

    def __getitems__(self, rows: Sequence[int]) -> list[Batch]:
        """Read a DataLoader's whole batch at once, and split it up for its collate function."""
        batch = self[rows]
        return [{name: values[i] for name, values in batch.items()} for i in range(len(rows))]

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, self._arguments

    def close(self) -> None:
        """Release the dataset's files. A later read opens them again."""
        self._dataset.close()

    def _locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the episode of each row, counted among the chosen ones, and its step."""
        if len(absent := rows[(rows < 0) | (rows >= len(self))]):
            raise _NoSuchRow(
                f"there is no row {absent[0]} in {self._origin.label}, whose rows are 0 to {len(self) - 1}. "
                "Use the rows that it draws."
            )
        episodes, steps = self._slots.steps_of(rows)
        among = self._among_chosen[episodes]
        is_cut_off = (steps < 0) | (steps + (self._window or 1) > self._slots.numbered_steps[episodes])
        if len(refused := rows[is_cut_off | (among < 0)]):
            raise RlstatsError(
                f"row {refused[0]} is outside the episodes, steps or windows that {self._origin.label} was "
                "built for. Use the rows that it draws."
            )
        return among, steps

    def _choose(self, keys: list[str]) -> dict[str, Field]:
        """Return the fields of a batch. A next observation that is the following row gets a made-up one."""
        dataset, steps = self._dataset, self._slots.steps
        with_next = {field.next_of for field in dataset.fields.values()}
        following = [
            replace(field, name=f"next_{field.name}", next_of=field.name)
            for field in dataset.with_role("observation")
            if (field.final_rows or self._origin.is_qlearning)
            and field.name not in with_next
            and f"next_{field.name}" not in dataset.fields
        ]
        offered = with_fields(dataset, [*dataset.fields.values(), *following])
        fields = select_fields(offered, keys, None, lambda field: is_default_field(field, dataset, steps))
        if not fields:
            raise RlstatsError(
                f"{dataset.name} has no observations, actions or rewards. Name fields in keys."
            )
        return {field.name: field for field in fields}

    def _decode(self, memory: int) -> dict[Column, ColumnData]:
        """Decode the fields into memory while they fit, smallest first, and the others into the cache.

        One random batch can touch every chunk of a file, so reading it from the dataset is slow.
        """
        held: dict[Column, ColumnData] = {}
        large = []
        for column in sorted(set(self._columns.values()), key=lambda column: (column.row_bytes, column.name)):
            if (size := self._slots.rows * column.row_bytes) <= memory:
                held, memory = held | Table(self._slots, [column]).in_memory(), memory - size
            else:
                large.append(Table(self._slots, [column]))
        try:
            held |= cached(cache_folder_of(self._dataset), large)
        except NoRoom as error:
            log.warning("each batch is decoded anew, which is slow, since %s", error)
        self._dataset.verify_unchanged(Job())
        self._dataset.close()
        return held


class _NoSuchRow(RlstatsError, IndexError):
    """This is an IndexError too, since that is what ends a plain loop over the reader."""
