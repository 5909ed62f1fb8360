"""Turn statistics and a formula into the numbers of a normalizer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlstats.aliases import Flags, Floats
from rlstats.errors import RlstatsError, UsageError, log
from rlstats.selectors import select_columns
from rlstats.stats.field import FieldStats, MovingStats
from rlstats.stats.moments import Moments
from rlstats.stats.normalizer import Normalizer
from rlstats.stats.presets import DEFAULT_PRESET, MEANT_FOR_ROLE, PARTS_FOR_ROLE, Formula, preset_formula


def build_normalizer(
    field: FieldStats,
    preset: str = DEFAULT_PRESET,
    *,
    episodes: Mapping[str, FieldStats] | None = None,
    columns: Any = None,
    **parts: Any,
) -> Normalizer:
    """Return the normalizer of one field. `episodes` holds the returns that reward presets divide by."""
    if meant := MEANT_FOR_ROLE.get((preset, field.role)):
        log.warning(
            "%s is that tool's formula for observations. For %r it uses %s", preset, field.name, meant
        )
    usual = PARTS_FOR_ROLE.get((preset, field.role), {})
    parts = {**usual, **{name: value for name, value in parts.items() if value is not None or name == "clip"}}
    formula = preset_formula(preset, **parts)
    shift, spread, width, offset = _frame(field, formula, episodes or {})
    guarded = guard(spread, formula)
    divisor: Any = guarded / width if formula.scale else 1.0
    # A divisor of 0 is never allowed, even where the tool that a preset follows would give NaN.
    flat = guarded == 0
    if formula.eps_mode == "threshold":
        flat = flat | (spread < formula.eps)
    constant = field.min == field.max if field.has("min") and field.has("max") else spread == 0
    if formula.constant == "unit":
        flat = flat | constant | (spread == 0)
    zeroed = constant & (formula.constant == "zero")
    mask = column_mask(field, columns)
    if formula.constant == "close":
        zeroed = mask & np.isclose(shift + spread, shift)
    elif formula.constant == "keep":
        flat, shift = flat | constant, np.where(constant, 0.0, shift)
    elif formula.center and formula.constant != "formula" and field.has("min"):
        shift = np.where(constant, field.min, shift)
    if formula.maps_a_range and formula.center and formula.scale:
        offset = np.where(flat, sum(formula.target_range) / 2, offset)
    divisor = np.where(flat | zeroed, 1.0, divisor)
    return Normalizer(
        shift,
        divisor / formula.multiply,
        offset=np.where(zeroed, 0.0, offset * formula.multiply + formula.add),
        low=np.where(zeroed, 0.0, formula.clip[0]),
        high=np.where(zeroed, 0.0, formula.clip[1]),
        # OpenVLA, whose rule this is, zeroes a constant column even outside its mask.
        mask=(mask | zeroed) & _counted(field),
        pooled=field.per != "element",
        name=field.name,
        preset=preset,
        formula="; ".join([str(formula), *formula.remarks()]),
    )


def _frame(
    field: FieldStats, formula: Formula, episodes: Mapping[str, FieldStats]
) -> tuple[Any, Floats, float, Any]:
    """Return a shift, a spread, a width and an offset.

    The shift maps to the offset, and a step of the spread maps to a step of the width.
    """
    zeros = np.zeros(field.shape)
    if formula.basis == "none":
        return zeros, zeros + 1, 1.0, 0.0
    if formula.basis.startswith("return"):
        return zeros, zeros + _return_spread(field, formula, episodes), 1.0, 0.0
    if not formula.maps_a_range:
        mean, std = _mean_and_std(field, formula)
        return mean if formula.center else zeros, std, 1.0, 0.0
    low, high = (
        (field.min, field.max) if formula.basis == "range" else map(field.quantile, formula.quantile_range)
    )
    bottom, top = formula.target_range
    if not formula.scale:
        return low + (high - low) / 2 if formula.center else zeros, high - low, 1.0, 0.0
    if formula.center:
        return low, high - low, top - bottom, bottom
    if not bottom < 0 < top:
        raise UsageError("--no-center keeps 0 where it is, so --target-range must have 0 inside it.")
    return zeros, np.maximum(abs(low), abs(high)), min(-bottom, top), 0.0


def _mean_and_std(field: FieldStats, formula: Formula) -> tuple[Floats, Floats]:
    if formula.basis == "ewma":
        return moving_stats(field).mean, np.sqrt(moving_stats(field).var)
    if not (formula.ddof or formula.prior_count):
        return field.mean, field.std
    mean, var = adjusted(field.count.astype(np.float64), field.mean, field.var * field.count, formula)
    return mean, np.sqrt(var)


def standardize(moments: Moments, formula: Formula) -> tuple[Floats, Floats]:
    """Return the shift and divisor of a plain mean-and-std formula, quickly enough for every step.

    They equal those of `build_normalizer` up to rounding. A column without values is left as it is.
    """
    mean, var = adjusted(moments.count, moments.mean, moments.m2, formula)
    spread = np.sqrt(var)
    divisor = guard(spread, formula)
    flat = (divisor == 0) | (moments.count == 0)
    if formula.eps_mode == "threshold":
        flat |= spread < formula.eps
    if formula.constant in ("unit", "keep"):
        flat |= moments.m2 == 0
        mean = np.where(moments.m2 == 0, moments.mean if formula.constant == "unit" else 0.0, mean)
    divisor[flat if formula.scale else ...] = 1.0
    return mean.copy() if formula.center else np.zeros_like(mean), divisor


def adjusted(count: Any, mean: Floats, m2: Floats, formula: Formula) -> tuple[Floats, Floats]:
    """Return the mean and variance with the formula's prior and ddof. Too few values give a variance of 0."""
    total = count + formula.prior_count
    if formula.prior_count:
        share = count / total
        m2 = m2 + formula.prior_count * (formula.prior_var + mean * mean * share)
        mean = mean * share
    freedom = total - formula.ddof
    return mean, m2 / np.where(freedom > 0, freedom, np.inf)


def guard(spread: Floats, formula: Formula) -> Floats:
    """Keep a spread away from zero, as the formula's `eps` and `floor` say."""
    if formula.eps_mode == "add":
        spread = spread + formula.eps
    elif formula.eps_mode == "root":
        spread = np.hypot(spread, math.sqrt(formula.eps))
    elif formula.eps_mode == "if-zero":
        spread = np.where(spread == 0, formula.eps, spread)
    return np.maximum(spread, formula.least_spread)


def moving_stats(field: FieldStats) -> MovingStats:
    if field.ewma is None:
        raise RlstatsError(
            f"the statistics of {field.name!r} have no moving mean and variance. Run `rlstats fit` again "
            "with --ewma BETA, for example --ewma 0.99999."
        )
    return field.ewma


def _return_spread(field: FieldStats, formula: Formula, episodes: Mapping[str, FieldStats]) -> Floats:
    key = "return" if formula.basis == "return-range" else "discounted_return"
    if key not in episodes or not np.isfinite(episodes[key].mean).all():
        raise RlstatsError(
            f"{field.name!r} cannot be scaled by returns: the statistics hold no {key.replace('_', ' ')}s. "
            "Run `rlstats fit` on a dataset that has rewards and episode ends."
        )
    if formula.basis == "return-std":
        return _mean_and_std(episodes[key], formula)[1]
    spread = episodes[key].max - episodes[key].min
    if formula.scale and not guard(spread, formula).all():
        raise RlstatsError(
            f"{field.name!r} cannot be scaled by the range of returns: every episode's return is "
            f"{episodes[key].max}. Use the preset affine with --multiply and --add."
        )
    return spread


def _counted(field: FieldStats) -> Flags:
    counted = field.count > 0 if field.has("count") else np.ones(field.shape, bool)
    if not counted.all():
        log.warning("%r has columns without any finite value; they are left as they are", field.name)
    return counted


def column_mask(field: FieldStats, columns: Any) -> Flags:
    """Return which positions `columns` selects: along the channel axis if there is one, else the last.

    It takes text such as "0:6,8" (ends exclusive), a slice, column numbers, names, or one boolean per column.
    """
    if columns is None:
        return np.ones(field.shape, bool)
    long_axes = [axis for axis, length in enumerate(field.shape) if length > 1]
    if field.per == "channel" and len(long_axes) == 1:
        width, after = field.shape[long_axes[0]], len(field.shape) - 1 - long_axes[0]
    else:
        row = field.shape if field.per == "element" else field.row_shape or field.shape
        width, after = row[-1] if row else 1, 0
    mask = np.zeros(width, bool)
    names = field.names if len(field.names or ()) == width else None
    mask[select_columns(columns, width, field.name, names=names, groups=field.column_groups)] = True
    return mask.reshape((width,) + (1,) * after) if field.shape or width > 1 else mask.reshape(())
