"""The rows of the dataset behind an index, as batches."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Batch, Ints, PathLike
from rlstats.datasets.field import Field
from rlstats.datasets.normalized import matched_to, normalized_fields, target_of
from rlstats.datasets.selection import apply_verdict, select_fields
from rlstats.errors import RlstatsError, UsageError, log, suggest
from rlstats.formats.stats import Stats, as_stats
from rlstats.index.origin import IndexedDataset
from rlstats.loader.cache import NoRoom
from rlstats.loader.columns import Column, StoredColumn
from rlstats.loader.nonfinite import allows_nonfinite, refuse_nonfinite
from rlstats.loader.request import is_usual
from rlstats.loader.tables import Cells, PackedRows, cached
from rlstats.pairing import normalizers_for
from rlstats.parallel.job import DEFAULT_MEMORY, Job, parse_size
from rlstats.sampling.tree import as_rows
from rlstats.selectors import Patterns, as_list, matches
from rlstats.stats.normalizer import Normalizer


class _BatchArray(NamedTuple):
    """One array of a batch."""

    field: Field
    ahead: int = 0
    """1 for a next observation that is the following row of the observations."""


class _Held(NamedTuple):
    """A field that was decoded once."""

    values: NDArray[Any]
    starts: Ints
    """Of each chosen episode in `values`."""
    is_finite: bool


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
        if stats is None and (as_list(normalize) or formula):
            raise UsageError(f"{', '.join(formula) or 'normalize'} has no meaning without stats. Pass them.")
        fitted = None if stats is None else as_stats(stats)
        self._arguments = origin, as_list(keys), fitted, as_list(normalize), formula, memory, nonfinite
        self._allows_nonfinite = allows_nonfinite(nonfinite, fitted)
        self._origin, self._dataset, self._process = origin, origin.open(), os.getpid()
        self._window: int | None = origin.header.scheme.get("window")
        self._rows, self._slots = origin.rows(self._dataset), origin.slots(self._dataset)
        self._steps = self._slots.steps
        self._among_chosen = np.full(len(self._steps), -1)
        self._among_chosen[self._slots.chosen] = np.arange(len(self._slots))
        self._entries = self._choose(as_list(keys))
        self._normalizers = (
            {} if fitted is None else self._normalizers_for(fitted, as_list(normalize), formula)
        )
        fields = {entry.field for entry in self._entries.values()}
        self._columns = {field.name: StoredColumn(self._slots, field) for field in fields}
        self._held = self._load(DEFAULT_MEMORY if memory is None else parse_size(memory))

    def __len__(self) -> int:
        return self._origin.header.rows

    def __repr__(self) -> str:
        return f"RowReader({', '.join(self._entries)} of {self._dataset.name})"

    def __getitem__(self, rows: ArrayLike) -> Batch:
        """A batch for several rows; for a single number, that row without the batch's axis."""
        if self._process != os.getpid():
            self._process = os.getpid()
            self._dataset.close()  # Files inherited through a fork share their positions with the parent.
        numbers = as_rows(rows)
        episodes, steps = self._locate(numbers)
        shape: tuple[int, ...] = (len(steps),) if np.ndim(rows) else ()
        if self._window:
            shape, steps = (*shape, self._window), (steps[:, None] + np.arange(self._window)).ravel()
            episodes = np.repeat(episodes, self._window)
        batch = {}
        for name, (field, ahead) in self._entries.items():
            column = self._columns[field.name]
            own, at = self._after(field, episodes, steps) if ahead else (episodes, steps)
            if held := self._held.get(column):
                values = held.values.take(held.starts[own] + at, axis=0)
            else:
                values = column.take(own, at)
            if not (self._allows_nonfinite or (held and held.is_finite)):
                refuse_nonfinite({name: values}, [name], lambda i: self._describe(numbers, i))
            if name in self._normalizers:
                values = self._normalizers[name](values)
            batch[name] = values.reshape((*shape, *field.row_shape))
        return batch

    def __getitems__(self, rows: Sequence[int]) -> list[Batch]:
        """What DataLoader asks for: one read for the batch, split up for its collate function."""
        batch = self[rows]
        return [{name: values[i] for name, values in batch.items()} for i in range(len(rows))]

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, self._arguments

    def close(self) -> None:
        """Release the dataset's files. A later read opens them again."""
        self._dataset.close()

    def _describe(self, rows: Ints, position: int) -> str:
        return f"{self._dataset.name}: row {rows[position // (self._window or 1)]}"

    def _locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """The episode of each, counted among the chosen ones, and its step."""
        episodes, steps = self._rows.locate(rows)
        absent = (rows < 0) | (rows >= len(self))
        if absent.any():
            raise _NoSuchRow(
                f"there is no row {rows[absent][0]} in {self._origin.label}, whose rows are 0 to "
                f"{len(self) - 1}. Use the rows that it draws."
            )
        refused = (rows + (self._window or 1) > self._rows.ends[episodes]) | (
            self._among_chosen[episodes] < 0
        )
        if refused.any():
            raise RlstatsError(
                f"row {rows[refused][0]} is outside the episodes or windows that {self._origin.label} was "
                "built for. Use the rows that it draws."
            )
        return self._among_chosen[episodes], steps

    def _after(self, field: Field, episodes: Ints, steps: Ints) -> tuple[Ints, Ints]:
        """The following stored row. As in D4RL, that of a terminal step begins the next episode."""
        crosses = (steps + 1 == self._columns[field.name].lengths[episodes]) & (
            episodes + 1 < len(self._slots)
        )
        return episodes + crosses, np.where(crosses, 0, steps + 1)

    def _choose(self, keys: list[str]) -> dict[str, _BatchArray]:
        dataset = self._dataset
        twinned = {field.twin for field in dataset.fields.values()}
        following = {
            f"next_{field.name}": _BatchArray(field, 1)
            for field in dataset.with_role("observation")
            if (field.extra_rows or self._origin.is_qlearning)
            and field.name not in twinned
            and is_usual(field, dataset, self._steps)
        }
        stored = [key for key in keys if not any(matches(name, key) for name in following)]
        stored += [key for key in keys if any(matches(name, key) for name in dataset.fields)]
        fields = select_fields(
            dataset, stored, None, lambda field: not keys and is_usual(field, dataset, self._steps)
        )
        entries = {field.name: _BatchArray(field) for field in fields}
        for name, entry in following.items():
            if not keys or any(matches(name, key) for key in keys):
                entries.setdefault(name, entry)
        if not entries:
            raise RlstatsError(
                f"{dataset.name} has no observations, actions or rewards. Name fields in keys."
            )
        return entries

    def _normalizers_for(
        self, stats: Stats, wanted: list[str], formula: Mapping[str, Any]
    ) -> dict[str, Normalizer]:
        """A next observation goes with its observation, and takes the very same numbers."""
        keys = {name: field.twin or field.name for name, (field, _) in self._entries.items()}
        for pattern in wanted:
            if not any(matches(name, pattern) for name in [*keys, *keys.values()]):
                raise RlstatsError(f"no field of the batch matches {pattern!r}. {suggest(pattern, keys)}")
        if wanted:
            named = {key for name, key in keys.items() for p in wanted if matches(name, p) or matches(key, p)}
        else:
            named = {keys[name] for name, (field, _) in self._entries.items() if apply_verdict(field)[0]}
            named &= set(stats)
        if not named:
            raise RlstatsError(
                f"{stats.label} cover no floating-point observation of the batch. Name fields in normalize."
            )
        fields = [field for name, (field, _) in self._entries.items() if keys[name] in named]
        stats, marked = matched_to(self._dataset, stats, fields), normalized_fields(self._dataset)
        targets = [
            target_of(field, marked, in_batches=True)._replace(
                name=name, twin=field.name if ahead else field.twin
            )
            for name, (field, ahead) in self._entries.items()
            if keys[name] in named
        ]
        return normalizers_for(stats, targets, formula, self._dataset.name)

    def _load(self, memory: int) -> dict[Column, _Held]:
        """One random batch can touch every chunk of a file. So fields are decoded once: into memory while
        they fit, smallest first, and otherwise into the loader's cache.
        """
        cells: dict[Column, Cells] = {}
        large = []
        for column in sorted(self._columns.values(), key=lambda column: (column.row_bytes, column.name)):
            table = PackedRows(self._slots, [column])
            if table.nbytes <= memory:
                cells, memory = cells | table.in_memory(), memory - table.nbytes
            else:
                large.append(table)
        try:
            cells |= cached(self._dataset, self._origin.paths, large) if large else {}
        except NoRoom as error:
            log.warning("each batch is decoded anew, which is slow, since %s", error)
        self._dataset.verify_unchanged(Job())
        self._dataset.close()
        return {
            column: _Held(
                own.values,
                self._slots.first_slots if own.pages else self._slots.starts,
                not len(own.nonfinite),
            )
            for column, own in cells.items()
        }


class _NoSuchRow(RlstatsError, IndexError):
    """An IndexError too, since that is what ends a plain loop over the reader."""
