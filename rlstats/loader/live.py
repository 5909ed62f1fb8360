"""A live replay buffer as a source of a mixture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlstats.aliases import Batch
from rlstats.describe.roles import role_by_name
from rlstats.errors import RlstatsError, some
from rlstats.formats.stats import Stats
from rlstats.loader.nonfinite import refuse_nonfinite
from rlstats.loader.normalizing import Recipe
from rlstats.loader.request import DISCOUNTS, RETURNS, TERMINALS
from rlstats.pairing import Target, is_for_rewards, normalizers_for, singled_out
from rlstats.sampling.sampler import Draws
from rlstats.selectors import matches
from rlstats.stats.normalizer import NUMBERS, Normalizer
from rlstats.stats.presets import DEFAULT_PRESET


class LiveItems:
    """Makes a replay buffer's draws look like a loader's batch.

    `formula` is the user's own for the buffer, if any, and `recipes` are those of the loaders.
    """

    _recipes: Sequence[Recipe] = ()
    _allows_nonfinite = False

    def __init__(
        self,
        stats: Stats | None,
        formula: Mapping[str, Any] | None,
        recipes: Sequence[Recipe],
        allows_nonfinite: bool,
    ) -> None:
        self._stats, self._formula, self._allows_nonfinite = stats, formula, allows_nonfinite
        # A loader with the buffer's own statistics is of the same kind of data, so it is the one to follow.
        alike = [one for one in recipes if stats is not None and one.stats.to_json() == stats.to_json()]
        self._recipes = alike or (() if formula else recipes)
        self._normalizers: dict[tuple[str, ...], dict[str, Normalizer]] = {}

    def batch(self, draws: Draws, gamma: float | None) -> Batch:
        if not isinstance(draws.data, dict):
            raise RlstatsError(
                "the items of a mixed replay buffer must be dicts. Push them with a batch's names."
            )
        batch: Batch = draws.data
        if not self._allows_nonfinite:
            refuse_nonfinite(batch, batch, lambda at: f"the replay buffer: row {draws.rows[at]}")
        if self._stats is not None:
            if tuple(batch) not in self._normalizers:
                self._normalizers[tuple(batch)] = self._pair(self._stats, batch)
            for name, normalizer in self._normalizers[tuple(batch)].items():
                # A single number may have been pushed without the axis that the dataset gives it.
                values = batch[name][:, None] if batch[name].ndim == 1 and normalizer.shape else batch[name]
                batch[name] = normalizer(values).reshape(batch[name].shape)
                if f"{name}_mask" in batch and self._recipes and self._recipes[0].zero_pad:
                    batch[name][~batch[f"{name}_mask"].astype(bool)] = 0
        if gamma is not None and TERMINALS in batch:
            batch[TERMINALS] = batch[TERMINALS].astype(bool)
            batch.setdefault(DISCOUNTS, np.where(batch[TERMINALS], 0, gamma).astype(np.float32))
        return batch | {"rows": draws.rows, "weights": draws.weights.astype(np.float32)}

    def _pair(self, stats: Stats, batch: Batch) -> dict[str, Normalizer]:
        ways = [_as_a_loader(recipe, stats, batch) for recipe in self._recipes]
        if self._formula or not ways:
            ways.append(_by_formula(self._formula or {"preset": DEFAULT_PRESET}, stats, batch))
        for name in batch:
            if not all(_are_alike(ways[0].get(name), way.get(name)) for way in ways[1:]):
                raise RlstatsError(
                    f"the sources would normalize {name} in different ways. Give the loaders one preset and "
                    "mix none, or push items that are normalized already and pass normalized=True."
                )
        return ways[0]


def _as_a_loader(recipe: Recipe, stats: Stats, batch: Batch) -> dict[str, Normalizer]:
    """Normalize the arrays that the loader does, by its formulas."""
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


def _by_formula(formula: Mapping[str, Any], stats: Stats, batch: Batch) -> dict[str, Normalizer]:
    role, targets = "reward" if is_for_rewards(formula) else "observation", []
    for name, values in batch.items():
        own = name.removeprefix("next_")
        is_usual = (
            own in stats and (stats[own].role or role_by_name(own)) == role and values.dtype.kind == "f"
        )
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
