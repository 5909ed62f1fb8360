"""The rows of the dataset behind an index, as batches."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Ints, PathLike
from rlstats.datasets.field import Field
from rlstats.datasets.normalized import normalized_fields, target_of
from rlstats.datasets.roles import CORE_ROLES
from rlstats.datasets.selection import apply_verdict, select_episodes, select_fields
from rlstats.errors import RlstatsError, UsageError, suggest
from rlstats.formats.stats import Stats, as_stats
from rlstats.index.origin import IndexedDataset
from rlstats.index.rows import as_mask, stream_of_steps
from rlstats.pairing import normalizers_for
from rlstats.parallel.job import DEFAULT_MEMORY, Job, parse_size
from rlstats.sampling.tree import as_rows
from rlstats.selectors import Patterns, as_list, matches
from rlstats.stats.normalizer import Normalizer

Batch = dict[str, NDArray[Any]]


class _Entry(NamedTuple):
    """One array of a batch."""

    field: Field
    ahead: int = 0
    """1 for a next observation that is the following row of the observations."""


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
    ) -> None:
        if stats is None and (as_list(normalize) or formula):
            raise UsageError(f"{', '.join(formula) or 'normalize'} has no meaning without stats. Pass them.")
        fitted = None if stats is None else as_stats(stats)
        self._arguments = origin, as_list(keys), fitted, as_list(normalize), formula, memory
        self._origin, self._dataset, self._process = origin, origin.open(), os.getpid()
        self._window: int | None = origin.header.scheme.get("window")
        self._starts = np.append(0, origin.ends[:-1])
        self._steps = origin.steps(self._dataset)
        positions = origin.header.scheme.get("episodes")
        chosen = select_episodes(self._dataset, positions and f"positions={positions}")
        self._selected = as_mask(chosen, len(self._steps))
        self._entries = self._choose(as_list(keys))
        self._normalizers = (
            {} if fitted is None else self._normalizers_for(fitted, as_list(normalize), formula)
        )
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
        episodes, steps = self._locate(as_rows(rows))
        shape: tuple[int, ...] = (len(steps),) if np.ndim(rows) else ()
        if self._window:
            shape, steps = (*shape, self._window), (steps[:, None] + np.arange(self._window)).ravel()
            episodes = np.repeat(episodes, self._window)
        batch = {}
        for name, (field, ahead) in self._entries.items():
            if field.name in self._held:
                held, starts = self._held[field.name]
                values = held.take(starts[episodes] + steps + ahead, axis=0)
            else:
                stream, starts = stream_of_steps(self._dataset, field, self._steps, self._selected)
                values = stream.take(starts[episodes] + steps + ahead)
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

    def _locate(self, rows: Ints) -> tuple[Ints, Ints]:
        ends = self._origin.ends
        episodes = np.minimum(np.searchsorted(ends, rows, "right"), len(ends) - 1)
        absent = (rows < 0) | (rows >= len(self))
        if absent.any():
            raise _NoSuchRow(
                f"there is no row {rows[absent][0]} in {self._origin.label}, whose rows are 0 to "
                f"{len(self) - 1}. Use the rows that it draws."
            )
        refused = (rows + (self._window or 1) > ends[episodes]) | ~self._selected[episodes]
        if refused.any():
            raise RlstatsError(
                f"row {rows[refused][0]} is outside the episodes or windows that {self._origin.label} was "
                "built for. Use the rows that it draws."
            )
        return episodes, rows - self._starts[episodes]

    def _choose(self, keys: list[str]) -> dict[str, _Entry]:
        dataset = self._dataset
        twinned = {field.twin for field in dataset.fields.values()}
        following = {
            f"next_{field.name}": _Entry(field, 1)
            for field in dataset.with_role("observation")
            if (field.extra_rows or self._origin.is_qlearning)
            and field.name not in twinned
            and self._suits(field)
        }
        stored = [key for key in keys if not any(matches(name, key) for name in following)]
        stored += [key for key in keys if any(matches(name, key) for name in dataset.fields)]
        fields = select_fields(dataset, stored, None, lambda field: not keys and self._suits(field))
        entries = {field.name: _Entry(field) for field in fields}
        for name, entry in following.items():
            if not keys or any(matches(name, key) for key in keys):
                entries.setdefault(name, entry)
        if not entries:
            raise RlstatsError(
                f"{dataset.name} has no observations, actions or rewards. Name fields in keys."
            )
        return entries

    def _suits(self, field: Field) -> bool:
        if field.kind not in ("numeric", "image"):
            return False
        if self._dataset.has_episodes:
            return field.role in (*CORE_ROLES, "flag")
        return np.array_equal(field.lengths, self._steps)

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
        marked = normalized_fields(self._dataset)
        targets = [
            target_of(field, marked, in_batches=True)._replace(
                name=name, twin=field.name if ahead else field.twin
            )
            for name, (field, ahead) in self._entries.items()
            if keys[name] in named
        ]
        return normalizers_for(stats, targets, formula, self._dataset.name)

    def _load(self, memory: int) -> dict[str, tuple[NDArray[Any], Ints]]:
        """Keep the fields that fit, smallest first: one random batch can touch every chunk of a file."""
        held = {}
        for field in sorted(
            {entry.field for entry in self._entries.values()}, key=lambda f: (f.row_bytes, f.name)
        ):
            stream, starts = stream_of_steps(self._dataset, field, self._steps, self._selected)
            if stream.nbytes <= memory:
                held[field.name], memory = (stream.read(0, stream.rows), starts), memory - stream.nbytes
        self._dataset.verify_unchanged(Job())
        self._dataset.close()
        return held


class _NoSuchRow(RlstatsError, IndexError):
    """An IndexError too, since that is what ends a plain loop over the reader."""
