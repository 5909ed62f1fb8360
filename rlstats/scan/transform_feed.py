"""Feeds of the outputs of the user's own function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError
from rlstats.scan.feeds import Feed, describe_value
from rlstats.scan.groups import Grouping
from rlstats.scan.options import Pooling
from rlstats.stats.reduction import Runs, Table
from rlstats.tuning import TUNING

Transform = Callable[[dict[str, NDArray[Any]]], Mapping[str, ArrayLike]]
_FLOAT64 = np.dtype(np.float64)


class TransformedEpisodes:
    """Runs the user's function on blocks of whole episodes, for the feeds of all its outputs."""

    def __init__(self, streams: Sequence[Stream], transform: Transform, workers: int) -> None:
        self.lead, self._streams, self._transform = max(streams, key=lambda s: s.nbytes), streams, transform
        for stream in streams:
            if not np.array_equal(stream.episodes, self.lead.episodes):
                raise RlstatsError(
                    f"{stream.dataset.name}: {stream.field.name} and {self.lead.field.name} are not in the "
                    "same episodes. Give the transform only fields that every episode has, with `keys`."
                )
        self.cuts = self.lead.episode_cuts(TUNING.transform_block_bytes // self.lead.field.row_bytes)
        self.example: dict[str, NDArray[Any]] = {}
        self.example = self._run(0, 1)[0]
        # The feeds of one block run close together, so a few remembered blocks spare most repeats.
        self.block = functools.lru_cache(maxsize=workers + 1)(
            lambda b: self._run(*self.cuts[b : b + 2].tolist())
        )

    def _run(self, first: int, last: int) -> list[dict[str, NDArray[Any]]]:
        inputs = {}
        for stream in self._streams:
            bounds = stream.bounds[first : last + 1]
            inputs[stream.field.name] = np.split(
                stream.read(int(bounds[0]), int(bounds[-1])), bounds[1:-1] - bounds[0]
            )
        results = (
            self._transform({name: parts[i] for name, parts in inputs.items()}) for i in range(last - first)
        )
        return [self._checked(result, first + i) for i, result in enumerate(results)]

    def _checked(self, result: object, index: int) -> dict[str, NDArray[Any]]:
        try:
            arrays = {str(k): np.array(v) for k, v in result.items()} if isinstance(result, Mapping) else {}
        except ValueError:  # Ragged lists.
            arrays = {}
        shapes = {name: array.shape[1:] for name, array in arrays.items()}
        if not arrays or not all(
            a.ndim and all(a.shape[1:]) and a.dtype.kind in "biuf" for a in arrays.values()
        ):
            problem = "did not return a dict of numeric arrays with rows"
        elif self.example and shapes != (first := {name: a.shape[1:] for name, a in self.example.items()}):
            problem = f"returned rows of {shapes}, but {first} for the first episode"
        else:
            return arrays
        raise RlstatsError(f"{self.describe(index)}: the transform {problem}. Mend the function.")

    def describe(self, index: int) -> str:
        return f"{self.lead.dataset.name}: {self.lead.dataset.describe_episode(self.lead.episodes[index])}"


class TransformFeed(Feed):
    """Gives one of the arrays that the user's function returns."""

    def __init__(self, name: str, episodes: TransformedEpisodes, pooling: Pooling) -> None:
        example, stored = episodes.example[name], episodes.lead.dataset.fields.get(name)
        # Episodes may differ in dtype, and float64 holds them all.
        super().__init__(name, example.shape[1:], _FLOAT64, stored.role if stored else None, False, pooling)
        self._episodes, self.rows, bounds = episodes, None, episodes.lead.bounds
        self.costs = np.diff(bounds[episodes.cuts]) * max(1, 8 * example.size // max(int(bounds[1]), 1))
        self.bytes_each = 3 * int(self.costs.max()) + episodes.lead.bytes_to_read

    def tables(self, block: int) -> Iterator[Table]:
        values = np.concatenate(
            [result[self.name] for result in self._episodes.block(block)], dtype=np.float64
        )
        yield self.reduction.table((0,) * values.ndim, values)

    def grouped(self, block: int, grouping: Grouping) -> Iterator[tuple[Table, Runs]]:
        if grouping.labels:
            raise RlstatsError(
                f"{grouping.labels.stream.field.name} changes within episodes, so the rows that a "
                "transform returns have no groups. Group by a field that is constant in each episode."
            )
        episodes = self._episodes.lead.episodes[slice(*self._episodes.cuts[block : block + 2])]
        lengths = np.array([len(result[self.name]) for result in self._episodes.block(block)], np.int64)
        runs, rows = Runs.of(grouping.of_episode[episodes], lengths), range(int(lengths.sum()))
        return ((table, runs.over(rows, table)) for table in self.tables(block) if rows)

    def find_nonfinite(self, block: int) -> str | None:
        for i, result in enumerate(self._episodes.block(block)):
            for row, *column in np.argwhere(~np.isfinite(result[self.name]))[:1].tolist():
                where = self._episodes.describe(self._episodes.cuts[block] + i)
                value = describe_value(column, result[self.name][(row, *column)])
                return f"{where}: the transform's {self.name}, row {row}{value}"
        return None
