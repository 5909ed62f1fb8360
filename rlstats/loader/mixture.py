"""`rlstats.mix`: several sources in each batch, in fixed shares."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Batch, Ints, PathLike
from rlstats.describe.opening import role_in
from rlstats.errors import RlstatsError, UsageError, log, some, suggest
from rlstats.formats.stats import Stats, as_stats
from rlstats.loader.columns import digest_of
from rlstats.loader.design import Normalization
from rlstats.loader.maker import BatchMaker
from rlstats.loader.request import DISCOUNTS, RETURNS, TERMINALS, checked_formula
from rlstats.loader.sequence import BatchSequence, Pending, random_key
from rlstats.loader.tables import allows_nonfinite, refuse_nonfinite
from rlstats.pairing import Target, is_for_rewards, normalizers_for, singled_out, stats_for
from rlstats.sampling.buffer import PrioritizedReplayBuffer
from rlstats.sampling.sampler import Draws, bad_state
from rlstats.sampling.tree import as_priorities, as_rows, check_count, check_number
from rlstats.selectors import matches
from rlstats.stats.naming import order_of
from rlstats.stats.normalizer import NUMBERS, Normalizer, aligned_empty
from rlstats.stats.presets import DEFAULT_PRESET
from rlstats.storage.decoders import first_rounded

T = TypeVar("T")
MixedSource = BatchSequence | PrioritizedReplayBuffer
Renames = Mapping[str, str]
"""Maps a source's names to those of the mixture."""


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
    rename: Renames | Sequence[Renames | None] | None = None,
    **parts: Any,
) -> MixedLoader:
    """Draw from loaders and live replay buffers together, with replacement. `batch["source"]` tells which.

    Each source fills its share of every batch, spread evenly through it. A loader keeps its own options and
    statistics, and its seed counts with `seed`. A batch has the arrays that all sources have. `rename`
    maps names that differ, as in {"observation.state": "observations"}, or is a list with a dict a source.

    The other options are for the buffers' items. `stats` normalize them as the loaders normalize their own
    rows, or else by `preset` and its parts. `normalized` says that they were pushed normalized already.
    """
    sources = list(sources) if isinstance(sources, list | tuple) else []
    if not sources or any(isinstance(s, MixedLoader) or not isinstance(s, MixedSource) for s in sources):
        raise UsageError(
            "mix takes a list of loaders and replay buffers. Wrap a dataset in rlstats.Loader()."
        )
    weights = [1] * len(sources) if weights is None else weights
    shares = [Fraction(str(check_number("each weight", weight))) for weight in weights]
    if len(shares) != len(sources) or not any(shares):
        raise UsageError(f"weights needs a number for each of the {len(sources)} sources, not all zero.")
    loaders = {i: source for i, source in enumerate(sources) if isinstance(source, BatchSequence)}
    if stats is not None and len(loaders) == len(sources):
        raise UsageError("these stats are for replay buffers, and there is none. Give each loader its own.")
    if (stats is not None or preset) and normalized:
        raise UsageError(
            "stats or a preset would normalize items that are normalized already. Pass only one."
        )
    formula = checked_formula(preset or DEFAULT_PRESET, parts) if preset or parts else None
    fitted = stats_for(None if stats is None else as_stats(stats), formula or {})
    renames = _checked_renames(rename, sources)
    makers = [(loader._maker, renames[i]) for i, loader in loaders.items()]
    _refuse_other_orders(makers)
    recipes = [_renamed_recipe(maker.recipe, maker.names, own) for maker, own in makers if maker.recipe]
    if recipes and len(loaders) < len(sources) and fitted is None and not normalized:
        raise UsageError(
            "a loader normalizes its rows, but the replay buffer's would be left as they were pushed. Pass "
            "stats to mix if they are raw, or normalized=True if you normalize them before pushing. For a "
            "preset that needs no stats, pass that preset instead."
        )
    is_lenient = nonfinite is None and any(maker.allows_nonfinite for maker, _ in makers)
    live = BufferAdapter(fitted, formula, recipes, allows_nonfinite(nonfinite, fitted) or is_lenient)
    return MixedLoader(sources, [share / sum(shares) for share in shares], batch_size, seed, live, renames)


def _checked_renames(rename: Any, sources: list[MixedSource]) -> list[Renames]:
    """Return the renames of each source. A buffer's names are not known yet, so any may be one of those."""
    is_list = isinstance(rename, list | tuple)
    renames: list[Any] = [
        {} if own is None else own for own in (rename if is_list else [rename] * len(sources))
    ]
    if len(renames) != len(sources) or not all(
        isinstance(own, Mapping) and all(isinstance(name, str) for name in (*own, *own.values()))
        for own in renames
    ):
        raise UsageError(
            "rename maps names to the mixture's, as in {'observation.state': 'observations'}. It is one "
            f"dict, or a list with one for each of the {len(sources)} sources."
        )
    for number, own in enumerate(renames):
        group = [sources[number]] if is_list else sources
        loaders = [source for source in group if isinstance(source, BatchSequence)]
        known = [name for loader in loaders for name in loader._maker.names]
        for name in own:
            if {name, own[name]} & {"rows", "weights", "source"}:
                raise UsageError("a mixture needs rows, weights and source as they are. Rename other arrays.")
            if name not in known and len(loaders) == len(group):
                raise UsageError(f"there is no array {name!r} to rename. {suggest(name, known)}")
    return [dict(own) for own in renames]


def _refuse_other_orders(makers: list[tuple[BatchMaker, Renames]]) -> None:
    """Refuse loaders that have the same columns in different orders. Other robots may name theirs freely."""
    named = [(own.get(key, key), names) for maker, own in makers for key, names in maker.column_names.items()]
    for (field, names), (other, theirs) in itertools.combinations(dict.fromkeys(named), 2):
        if field == other and names and theirs and order_of(names, theirs):
            raise RlstatsError(
                f"the columns of {field} are {some(names)} in one source, but {some(theirs)} in another. "
                f"Store them in one order, or exclude {field}."
            )


def _renamed_recipe(recipe: Normalization, names: Sequence[str], renames: Renames) -> Normalization:
    new = {old: name for name, old in _renamed({name: name for name in names}, renames).items()}
    fields = {new[name]: field for name, field in recipe.fields.items()}
    return recipe._replace(fields=fields, summed=[new[name] for name in recipe.summed])


def _renamed(arrays: Mapping[str, T], renames: Renames) -> dict[str, T]:
    """Rename arrays. A field's next observation, goals and masks follow its name."""
    names = dict(renames)
    for name, (old, new) in itertools.product(arrays, renames.items()):
        if found := re.fullmatch(f"(next_|.+/)?{re.escape(old)}(_mask)?", name):
            before, after = found.groups("")
            if not before.endswith("/") or f"{before[:-1]}_rows" in arrays:
                names.setdefault(name, before + new + after)
    renamed = {names.get(name, name): values for name, values in arrays.items()}
    if len(renamed) < len(arrays):
        raise UsageError(f"rename gives two of {some(arrays)} the same name. Leave one of them out.")
    return renamed


class MixedLoader(BatchSequence):
    """Get one from `rlstats.mix`. An epoch is as long as it takes to expect each row of every loader once."""

    def __init__(
        self,
        sources: list[MixedSource],
        shares: list[Fraction],
        size: int,
        seed: int,
        live: BufferAdapter,
        renames: list[Renames],
    ) -> None:
        super().__init__(size, seed)
        self._sources, self._shares, self._live, self._renames = sources, shares, live, renames
        self._left_out: set[str] = set()
        self._loaders = {i: source for i, source in enumerate(sources) if isinstance(source, BatchSequence)}
        self._edges = list(itertools.accumulate(shares, initial=Fraction(0)))
        requests = [loader._maker.request for loader in self._loaders.values()]
        self._gamma = next((request.gamma for request in requests if request.n_step), None)
        self._prioritized = any(map(_is_prioritized, sources))
        self._ahead = max((loader._ahead for loader in self._loaders.values()), default=0)
        self._seeds = [source._seed if isinstance(source, BatchSequence) else 0 for source in sources]

    def __len__(self) -> int:
        return -(-self._rows_an_epoch() // self._batch_size)

    def __repr__(self) -> str:
        pairs = zip(self._shares, self._sources, strict=True)
        return f"mix({', '.join(f'{float(share):.0%} {source!r}' for share, source in pairs)})"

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
        arguments = self._sources, self._shares, self._batch_size, 0, self._live, self._renames
        return MixedLoader, arguments, self.__getstate__() | {"_seeds": self._seeds}

    def _shape(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size, "batches": len(self), "shares": [*map(float, self._shares)]}

    def _identity(self) -> dict[str, str]:
        owners = [loader._identity() for loader in self._loaders.values()]
        return {key: digest_of([owner[key] for owner in owners]) for key in ("episodes", "data")}

    def _rows_an_epoch(self) -> int:
        sizes = [
            one._rows_an_epoch() / self._shares[i] for i, one in self._loaders.items() if self._shares[i]
        ]
        return math.ceil(max(sizes, default=self._batch_size))

    def _ranks(self) -> int:
        return max((loader._ranks() for loader in self._loaders.values()), default=1)

    def _sample(self, n: int, key: int, number: int) -> Pending:
        # Where a share is no whole number of rows, rounding goes up or down by turns, so that it evens out.
        turn = number * 0x9E3779B9 % (1 << 32)
        edges = [(edge.numerator, edge.denominator) for edge in self._edges]
        cuts = [((n * top << 32) + turn * bottom) // (bottom << 32) for top, bottom in edges]
        counts = tuple(stop - start for start, stop in itertools.pairwise(cuts))
        parts = {i: self._part(i, count, key, number) for i, count in enumerate(counts) if count}
        return functools.partial(self._join, parts, counts)

    def _join(self, pending: Mapping[int, Pending], counts: tuple[int, ...]) -> Batch:
        parts = {i: part() for i, part in pending.items()}
        parts |= {i: _renamed(parts[i], self._renames[i]) for i in self._loaders.keys() & parts.keys()}
        source, places = _interleaved(counts)
        batch, leader = {"source": source.copy()}, min(self._loaders.keys() & parts.keys() or parts)
        for name in self._common_names(parts):
            arrays = {i: np.asarray(part[name]) for i, part in parts.items()}
            batch[name] = _joined(name, arrays, places, leader)
        return batch

    def _part(self, index: int, n: int, key: int, number: int) -> Pending:
        source = self._sources[index]
        if isinstance(source, BatchSequence):
            seed = self._seeds[index]
            return source._sample(n, random_key(key, index, seed) if seed else random_key(key, index), number)
        if self._worker():
            raise UsageError("a worker's copy of the replay buffer would never grow. Use num_workers=0.")
        return lambda: self._live.batch(source.sample(n), self._gamma, self._renames[index])

    def _common_names(self, parts: Mapping[int, Batch]) -> list[str]:
        if self._prioritized:
            for part in parts.values():
                part.setdefault("weights", np.ones(len(part["rows"]), np.float32))
        names = dict.fromkeys(itertools.chain(*parts.values()))
        lacking = {name for name in names if not all(name in part for part in parts.values())}
        if lacking := lacking - self._left_out:
            self._left_out |= lacking
            log.warning("%s: not in every source, and so left out of the mixture", some(sorted(lacking)))
        common = [name for name in names if name not in self._left_out]
        if not set(common) - {"rows", "weights"}:
            found = [some(part) for part in parts.values()]
            raise RlstatsError(f"the sources have no field in common: {found}. Map them with rename.")
        return common


def _is_prioritized(source: MixedSource) -> bool:
    return isinstance(source, PrioritizedReplayBuffer) or source._prioritized


@functools.lru_cache(maxsize=64)
def _interleaved(counts: tuple[int, ...]) -> tuple[Ints, list[Ints]]:
    """Return the source of each row, and the rows of each source. Any slice of them has about the shares."""
    spread = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    order = np.argsort(spread, kind="stable")
    source = np.repeat(np.arange(len(counts)), counts)[order]
    return source, [np.flatnonzero(source == number) for number in range(len(counts))]


def _joined(name: str, arrays: Mapping[int, NDArray[Any]], places: list[Ints], leader: int) -> NDArray[Any]:
    """Interleave the sources' arrays. The `leader` sets the shape of single numbers."""
    shapes = {i: array.shape[1:] for i, array in arrays.items()}
    if len(set(shapes.values())) > 1 and any(math.prod(shape) != 1 for shape in shapes.values()):
        raise RlstatsError(f"the sources' rows of {name} differ in shape: {shapes}. Make them alike.")
    dtypes, row = [array.dtype for array in arrays.values()], shapes[leader]
    dtype = np.result_type(*dtypes)
    if len(set(dtypes)) > 1 and dtype.kind == "f":
        if np.uint8 in dtypes and len(row) > 1:
            raise RlstatsError(
                f"{name} holds bytes in one source and floats in another, which are on different scales. "
                "Give both one scale, as with the preset affine and multiply=1/255 for the bytes."
            )
        dtype = np.promote_types(next((one for one in dtypes if one.kind == "f"), dtype), np.float32)
    out = (np.empty if dtype.hasobject else aligned_empty)((sum(map(len, places)), *row), dtype)
    for i, array in arrays.items():
        if (at := first_rounded(array, dtype)) is not None:
            raise RlstatsError(
                f"{name} is {dtype} in the mixture, which would round {array.flat[at]} of source {i}. Store "
                "it as one type in all sources, or exclude it."
            )
        out[places[i]] = array.reshape(-1, *row)
    return out


class BufferAdapter:
    """Makes a replay buffer's draws look like a loader's batch.

    `formula` is the user's own for the buffer, if any, and `recipes` say how the loaders normalize.
    """

    def __init__(
        self,
        stats: Stats | None,
        formula: Mapping[str, Any] | None,
        recipes: list[Normalization],
        is_lenient: bool,
    ) -> None:
        self._stats, self._formula, self._allows_nonfinite = stats, formula, is_lenient
        # A loader with the buffer's own statistics is of the same kind of data, so it is the one to follow.
        alike = [one for one in recipes if stats is not None and one.stats.to_json() == stats.to_json()]
        self._recipes = alike or (() if formula else recipes)
        self._normalizers: dict[tuple[str, ...], dict[str, Normalizer]] = {}

    def batch(self, draws: Draws, gamma: float | None, renames: Renames) -> Batch:
        if not isinstance(draws.data, dict):
            raise RlstatsError("the items of a mixed replay buffer must be dicts with a batch's names.")
        batch: Batch = _renamed(draws.data, renames)
        for name in () if self._allows_nonfinite else batch:
            refuse_nonfinite(name, batch[name], lambda at: f"the replay buffer: row {draws.rows[at]}")
        if self._stats is not None:
            if tuple(batch) not in self._normalizers:
                self._normalizers[tuple(batch)] = self._pair(self._stats, batch, renames)
            for name, normalizer in self._normalizers[tuple(batch)].items():
                # A single number may have been pushed without the axis that the dataset gives it.
                batch[name] = normalizer(batch[name][:, None]).reshape(batch[name].shape)
                if f"{name}_mask" in batch and self._recipes and self._recipes[0].zero_pad:
                    batch[name][~batch[f"{name}_mask"].astype(bool)] = 0
        if gamma is not None and TERMINALS in batch:
            batch[TERMINALS] = batch[TERMINALS].astype(bool)
            batch.setdefault(DISCOUNTS, np.where(batch[TERMINALS], 0, gamma).astype(np.float32))
        return batch | {"rows": draws.rows, "weights": draws.weights.astype(np.float32)}

    def _pair(self, stats: Stats, batch: Batch, renames: Renames) -> dict[str, Normalizer]:
        ways = [_as_a_loader(recipe, stats, batch) for recipe in self._recipes]
        if self._formula or not ways:
            ways.append(_by_formula(self._formula or {"preset": DEFAULT_PRESET}, stats, batch, renames))
        for name in batch:
            if not all(_are_alike(ways[0].get(name), way.get(name)) for way in ways[1:]):
                raise RlstatsError(
                    f"the sources would normalize {name} in different ways. Give the loaders one preset and "
                    "mix none, or push items that are normalized already and pass normalized=True."
                )
        return ways[0]


def _as_a_loader(recipe: Normalization, stats: Stats, batch: Batch) -> dict[str, Normalizer]:
    """Return normalizers for the arrays that a loader normalizes, by its formulas."""
    own = {name: field for name, field in recipe.fields.items() if name in batch}
    derived = {target.name for target in recipe.targets if target.derivation}
    normalizers = normalizers_for(stats, recipe.targets, recipe.formula, "the replay buffer")
    for name, field in own.items():
        # An item with a discount may be of several steps, and only a pure scale carries over to their sum.
        is_sum = name == RETURNS or (name in recipe.summed and DISCOUNTS in batch)
        one = normalizers[field]
        if field in derived or (is_sum and (one.clips or one.shift.any() or one.offset.any())):
            raise RlstatsError(
                f"a loader works out its {name} from other values, which a replay buffer does not hold. Push "
                "items that are like the loader's batches, and pass normalized=True in place of stats."
            )
    return {name: normalizers[field] for name, field in own.items()}


def _by_formula(
    formula: Mapping[str, Any], stats: Stats, batch: Batch, renames: Renames
) -> dict[str, Normalizer]:
    former = {new: old for old, new in renames.items() if new not in stats}
    role, targets = "reward" if is_for_rewards(formula) else "observation", []
    for name, values in batch.items():
        own = former.get(name.removeprefix("next_"), name.removeprefix("next_"))
        has_role = own in stats and role_in(stats, own) == role
        is_usual = has_role and values.dtype.kind == "f"
        if is_usual or any(matches(own, pattern) for pattern in singled_out(formula)):
            targets.append(Target(name, values.shape[1:], own if own != name else None, in_batches=True))
    if not targets:
        raise RlstatsError(
            f"{stats.label} covers no observation of the replay buffer, whose items have {some(batch)}. Name "
            "them alike."
        )
    return normalizers_for(stats, targets, formula, "the replay buffer")


def _are_alike(one: Normalizer | None, other: Normalizer | None) -> bool:
    if one is None or other is None:
        return one is other
    return all(np.array_equal(getattr(one, part).ravel(), getattr(other, part).ravel()) for part in NUMBERS)
