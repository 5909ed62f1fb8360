"""`rlstats.mix`: several sources in each batch, in fixed shares."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Batch, Ints, PathLike
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.formats.stats import Stats, as_stats
from rlstats.loader.columns import digest_of
from rlstats.loader.live import LiveItems
from rlstats.loader.nonfinite import allows_nonfinite
from rlstats.loader.request import checked_formula
from rlstats.loader.sequence import BatchSequence, random_key
from rlstats.sampling.buffer import PrioritizedReplayBuffer
from rlstats.sampling.sampler import bad_state
from rlstats.sampling.tree import as_priorities, as_rows, check_count, check_number
from rlstats.stats.bulk import aligned_empty
from rlstats.stats.presets import DEFAULT_PRESET

MixedSource = BatchSequence | PrioritizedReplayBuffer


def mix(
    sources: Sequence[MixedSource],
    weights: Sequence[float] | None = None,
    batch_size: int = 256,
    seed: int = 0,
    *,
    stats: Stats | PathLike | None = None,
    preset: str | Mapping[str, str] | None = None,
    normalized: bool = False,
    nonfinite: str | None = None,
    **parts: Any,
) -> MixedLoader:
    """Draw from loaders and live replay buffers together, with replacement. `batch["source"]` tells which.

    Each source fills its share of every batch, spread evenly through it. A loader keeps its own options and
    statistics, and its seed counts with `seed`. A batch has the arrays that all sources have.

    The other options are for the buffers' items. `stats` normalize them as the loaders normalize their own
    rows, or else by `preset` and its parts. `normalized` says that they were pushed normalized already.
    """
    sources = list(sources) if isinstance(sources, list | tuple) else []
    if not sources or not all(
        isinstance(source, MixedSource) and not isinstance(source, MixedLoader) for source in sources
    ):
        raise UsageError(
            "mix takes a list of loaders and replay buffers. Wrap a dataset in rlstats.Loader(...)."
        )
    shares = [
        Fraction(str(check_number("each weight", w)))
        for w in ([1] * len(sources) if weights is None else weights)
    ]
    if len(shares) != len(sources) or not any(shares):
        raise UsageError(f"weights needs a number for each of the {len(sources)} sources, not all zero.")
    if stats is not None and not any(isinstance(source, PrioritizedReplayBuffer) for source in sources):
        raise UsageError(
            "these stats would be for replay buffers, and there is none. Give each loader its own."
        )
    if stats is not None and normalized:
        raise UsageError("stats would normalize the items again that are normalized already. Pass only one.")
    formula = checked_formula(stats, preset or DEFAULT_PRESET, parts) if preset or parts else None
    fitted = None if stats is None else as_stats(stats)
    loaders = [source for source in sources if isinstance(source, BatchSequence)]
    recipes = [loader._recipe for loader in loaders if loader._recipe]
    if recipes and len(loaders) < len(sources) and fitted is None and not normalized:
        raise UsageError(
            "a loader normalizes its rows, but the replay buffer's would be left as they were pushed. Pass "
            "stats to mix if they are raw, or normalized=True if you normalize them before pushing."
        )
    allowed = allows_nonfinite(nonfinite, fitted) or (
        nonfinite is None and any(loader._allows_nonfinite for loader in loaders)
    )
    live = LiveItems(fitted, formula, recipes, allowed)
    seeds = [source._seed if isinstance(source, BatchSequence) else 0 for source in sources]
    return MixedLoader(sources, [s / sum(shares) for s in shares], batch_size, seed, live, seeds)


class MixedLoader(BatchSequence):
    """Get one from `rlstats.mix`. An epoch is as long as it takes to expect each row of every loader once."""

    def __init__(
        self,
        sources: list[MixedSource],
        shares: list[Fraction],
        batch_size: int,
        seed: int,
        live: LiveItems,
        seeds: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_size, seed)
        self._sources, self._shares, self._live, self._left_out = sources, shares, live, set[str]()
        loaders = [source for source in sources if isinstance(source, BatchSequence)]
        self._edges = list(itertools.accumulate(shares, initial=Fraction(0)))
        self._gamma = next((s._gamma for s in loaders if s._gamma is not None), None)
        self._prioritized = any(map(_is_prioritized, sources))
        self._seeds = list(seeds) or [0] * len(sources)
        self._loaders = [
            (source, share)
            for source, share in zip(sources, shares, strict=True)
            if isinstance(source, BatchSequence)
        ]

    def __len__(self) -> int:
        return -(-self._rows_an_epoch() // self._batch_size)

    def __repr__(self) -> str:
        parts = [
            f"{float(share):.0%} {source!r}"
            for source, share in zip(self._sources, self._shares, strict=True)
        ]
        return f"mix({', '.join(parts)})"

    def update(self, rows: ArrayLike, priorities: ArrayLike, source: ArrayLike) -> None:
        """Pass each row's priority on to its `source`, unless that is a loader without an index."""
        numbers, owners = as_rows(rows), as_rows(source)
        values = as_priorities(priorities, numbers)
        if len(owners) != len(numbers) or not np.isin(owners, range(len(self._sources))).all():
            raise RlstatsError("each row needs the number of its source. Pass batch['source'].")
        for number, owner in enumerate(self._sources):
            if _is_prioritized(owner):
                cast("Any", owner).update(numbers[owners == number], values[owners == number])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"seeds": list(self._seeds)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            # A state without seeds is of a release that drew as if they were all 0.
            seeds = [check_count("seeds", seed, 0) for seed in state.get("seeds", [0] * len(self._sources))]
        except (AttributeError, TypeError, ValueError) as error:
            raise bad_state(error) from None
        super().load_state_dict(state)
        self._seeds = seeds

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            MixedLoader,
            (self._sources, self._shares, self._batch_size, 0, self._live, self._seeds),
            self.__getstate__(),
        )

    def _shape(self) -> dict[str, Any]:
        return {
            "batch_size": self._batch_size,
            "batches": len(self),
            "shares": [float(s) for s in self._shares],
        }

    def _identity(self) -> dict[str, str]:
        owners = [loader._identity() for loader, _ in self._loaders]
        return {key: digest_of([owner[key] for owner in owners]) for key in ("episodes", "data")}

    def _rows_an_epoch(self) -> int:
        sizes = [
            -(-loader._rows_an_epoch() * share.denominator // share.numerator)
            for loader, share in self._loaders
            if share
        ]
        return max(sizes, default=self._batch_size)

    def _batch(self, epoch: int, number: int) -> Batch:
        return self._sample(self._batch_size, random_key(self._seed, "epochs"), epoch * len(self) + number)

    def _sample(self, n: int, key: int, number: int) -> Batch:
        # Where a share is no whole number of rows, rounding goes up or down by turns, so that it evens out.
        turn = number * 0x9E3779B9 % (1 << 32)
        cuts = [
            ((n * edge.numerator << 32) + turn * edge.denominator) // (edge.denominator << 32)
            for edge in self._edges
        ]
        counts = tuple(stop - start for start, stop in itertools.pairwise(cuts))
        parts = {i: self._part(i, count, key, number) for i, count in enumerate(counts) if count}
        source, places = _interleaved(counts)
        batch = {"source": source.copy()}
        for name in self._common_names(parts):
            arrays = {i: np.asarray(part[name]) for i, part in parts.items()}
            batch[name] = _joined(name, arrays, places, n)
        return batch

    def _part(self, index: int, n: int, key: int, number: int) -> Batch:
        source = self._sources[index]
        if isinstance(source, BatchSequence):
            seed = self._seeds[index]
            return source._sample(n, random_key(key, index, seed) if seed else random_key(key, index), number)
        if self._worker():
            raise UsageError(
                "a worker has only a copy of the replay buffer, which never grows. Use num_workers=0."
            )
        return self._live.batch(source.sample(n), self._gamma)

    def _common_names(self, parts: Mapping[int, Batch]) -> list[str]:
        if self._prioritized:
            for part in parts.values():
                part.setdefault("weights", np.ones(len(part["rows"]), np.float32))
        names = dict.fromkeys(itertools.chain(*parts.values()))
        if (
            lacking := {name for name in names if not all(name in part for part in parts.values())}
            - self._left_out
        ):
            self._left_out |= lacking
            log.warning("%s: not in every source, and so left out of the mixture", some(sorted(lacking)))
        common = [name for name in names if name not in self._left_out]
        if not set(common) - {"rows", "weights"}:
            raise RlstatsError(
                f"the sources have no field in common: {[some(part) for part in parts.values()]}. Name "
                f"them alike."
            )
        return common


def _is_prioritized(source: MixedSource) -> bool:
    return isinstance(source, PrioritizedReplayBuffer) or source._prioritized


@functools.lru_cache(maxsize=64)
def _interleaved(counts: tuple[int, ...]) -> tuple[Ints, list[Ints]]:
    """The source of each row, and the rows of each source. Any slice of the batch has about its shares."""
    order = np.argsort(
        np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts]), kind="stable"
    )
    source = np.repeat(np.arange(len(counts)), counts)[order]
    return source, [np.flatnonzero(source == number) for number in range(len(counts))]


def _joined(name: str, arrays: Mapping[int, NDArray[Any]], places: list[Ints], n: int) -> NDArray[Any]:
    """The first source sets the shape of single numbers, and the width of floats."""
    first = next(iter(arrays.values()))
    shapes = {i: array.shape[1:] for i, array in arrays.items()}
    if len(set(shapes.values())) > 1 and any(math.prod(shape) != 1 for shape in shapes.values()):
        raise RlstatsError(
            f"the rows of {name} differ in shape between the sources: {shapes}. Make them alike."
        )
    dtype = first.dtype if first.dtype.kind == "f" else np.result_type(*arrays.values())
    out = (np.empty if dtype.hasobject else aligned_empty)((n, *first.shape[1:]), dtype)
    for i, array in arrays.items():
        out[places[i]] = array.reshape(-1, *first.shape[1:])
    return out
