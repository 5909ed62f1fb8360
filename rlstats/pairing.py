"""Which normalizer each field gets. `apply`, `check`, loaders, wrappers and exports all ask here."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rlstats.aliases import Json, Shape
from rlstats.errors import RlstatsError, UsageError, suggest
from rlstats.formats.stats import Stats
from rlstats.selectors import matches
from rlstats.stats.field import FieldStats, reordered
from rlstats.stats.naming import Names, order_of
from rlstats.stats.normalizer import NUMBERS, Normalizer
from rlstats.stats.presets import (
    DEFAULT_PRESET,
    EVERY_FIELD,
    NO_PRESET,
    PRESETS,
    Choice,
    assign_presets,
    preset_formula,
)

# The options of a fit that change the values of a field, and those that only repeat or skip its rows.
_CHANGING = ("transform", "delta_from", "delta_columns", "state_columns", "relative_pose", "per_step")
_REPEATING = ("horizon", "stride")
_REWARD_BASES = ("none", "return-range", "return-std")


class Target(NamedTuple):
    """Values that are to be normalized."""

    name: str
    row_shape: Shape
    next_of: str | None = None
    """The observation whose numbers a next observation takes."""
    derivation: Json | None = None
    """As `derivation_of` gives it, if the values are not the stored ones."""
    already_normalized: bool = False
    in_batches: bool = False
    """A model's input may stack rows along leading axes, and take its actions in chunks."""


class Mismatch(NamedTuple):
    """Why some statistics do not describe a target. `check` reports it, and all others raise it."""

    kind: str
    """missing, derived, shape or normalized."""
    cause: str
    remedy: str


def owner_of(stats: Stats, name: str, next_of: str | None) -> str:
    """Return the name that a field's statistics have: for a next observation, that of its observation."""
    return next_of if next_of and next_of in stats.fields else name


def listed_names(names: Any) -> list[Any]:
    """Return the names of a LeRobot feature's columns, from a list, nested lists or `{"motors": [...]}`."""
    if isinstance(names, dict):
        numbered = all(type(value) is int for value in names.values())
        return sorted(names, key=names.__getitem__) if numbered else listed_names(list(names.values()))
    if isinstance(names, list):
        return [name for item in names for name in listed_names(item)]
    return [] if names is None else [names]


def in_order(stats: Stats, names: Mapping[str, Names]) -> Stats:
    """Return the statistics, groups included, with the columns of some fields in the order of `names`."""
    moved = {name for name, field in stats.items() if order_of(field.names, names.get(name))}
    for name, field in stats.items():
        state = (field.derivation or {}).get("state")
        if state and moved & {name, state}:
            raise RlstatsError(
                f"{stats.label} describes {name} relative to {state}, by the numbers of their columns, which "
                "are in another order here. Fit each dataset alone, and use its own statistics."
            )
    if not moved:
        return stats
    return replace(
        stats,
        fields={name: reordered(field, names.get(name)) for name, field in stats.items()},
        groups={name: in_order(group, names) for name, group in stats.groups.items()},
    )


def derivation_of(stats: Stats, name: str) -> Json:
    """Return the options of the fit that made this field's values from the stored ones."""
    selection = stats.selection
    options = {key: selection[key] for key in (*_CHANGING, *_REPEATING) if selection.get(key)}
    if not options or "transform" in options:
        return options
    # A merge drops a record on which its inputs differ, and then only the groups may have it.
    sections = stats, *stats.groups.values()
    if derived := {own for one in sections for own, entry in one.items() if entry.derivation}:
        return options if name in derived else {}
    # The first release did not record which field it took in chunks.
    others = [other for other in stats if other != selection.get("delta_from")] or list(stats)
    actions = [other for other in others if stats[other].role == "action"]
    return options if name in (actions or others) else {}


def mismatch(stats: Stats, target: Target) -> Mismatch | None:
    """Return why the statistics do not describe a target, or None if they do."""
    name, owner = target.name, owner_of(stats, target.name, target.next_of)
    if owner not in stats.fields:
        remedy = f"Fit with -k {name}, or leave it out. {suggest(name, stats)}"
        return Mismatch("missing", f"it has no statistics in {stats.label}", remedy)
    fitted, given = derivation_of(stats, owner), target.derivation or {}
    if any(fitted.get(key) != given.get(key) for key in _CHANGING + _REPEATING * (not target.in_batches)):
        made = "a transform" if "transform" in fitted else "--horizon or --delta-from"
        cause = f"{stats.label} was fitted with {made}, so it does not describe the stored values"
        if given:
            cause = f"{stats.label} was fitted with other options for action chunks ({fitted or 'none'})"
        return Mismatch("derived", cause, "Fit again without that, or export the statistics to the trainer.")
    if not _suits(stats[owner], target, stats.selection.get("row_axes", 1)):
        cause = f"its rows have shape {target.row_shape}, but {stats.label} has {stats[owner].shape} for it"
        return Mismatch("shape", cause, "Fit on this dataset, or on one of the same task.")
    if target.already_normalized:
        remedy = "Use the original, choose other fields, or undo it with `rlstats apply --inverse`."
        return Mismatch("normalized", "it is normalized already, and must not be normalized twice", remedy)
    return None


def _suits(entry: FieldStats, target: Target, row_axes: Any) -> bool:
    """Return whether statistics of this shape describe the target's rows."""
    row, own = target.row_shape, entry.shape
    tail = row[max(len(row) - len(own), 0) :]
    if entry.per != "element":
        broadcasts = len(tail) == len(own) and all(n in (1, m) for n, m in zip(own, tail, strict=True))
        return broadcasts or math.prod(own) == 1
    if own and own == tail and (target.in_batches or entry.row_shape is None):
        return True
    pools_row_axes = isinstance(row_axes, int) and own == row[row_axes - 1 :]
    return own == row or math.prod(own) == math.prod(row) == 1 or pools_row_axes


def normalizers_for(
    stats: Stats, targets: Sequence[Target], formula: Mapping[str, Any], where: object
) -> dict[str, Normalizer]:
    """Return each target's normalizer, or raise the first mismatch. `where` names the data in the message.

    `formula` is `preset` and its parts, as `assign_presets` takes them. A next observation gets the very
    numbers of its observation.
    """
    leaders = {target.name: target.next_of or target.name for target in targets}
    named = {key for value in formula.values() if isinstance(value, Mapping) for key in value} - {EVERY_FIELD}
    for target in targets:
        # A next observation without its observation may be given its formula under either name.
        if target.next_of not in leaders and not any(matches(leaders[target.name], key) for key in named):
            leaders[target.name] = target.name
    # Fields that are left as they are need not be among the targets.
    presets = {
        pattern: preset
        for pattern, preset in presets_by_pattern(formula).items()
        if preset != NO_PRESET or any(matches(name, pattern) for name in leaders.values())
    }
    choices = assign_presets(dict.fromkeys(leaders.values()), **{**formula, "preset": presets})
    return {one.name: _normalizer(stats, one, choices[leaders[one.name]], where) for one in targets}


def _normalizer(stats: Stats, target: Target, choice: Choice, where: object) -> Normalizer:
    owner = owner_of(stats, target.name, target.next_of)
    if owner not in stats.fields and needs_no_stats(choice.preset):
        blank = FieldStats(owner, (), {}, row_shape=target.row_shape, per="field")
        stats = Stats({owner: blank}, label=stats.label)
    if unfit := mismatch(stats, target):
        raise RlstatsError(f"{where}: {target.name}: {unfit.cause}. {unfit.remedy}")
    normalizer = stats.normalizer(owner, choice.preset, **choice.parts)
    if math.prod(normalizer.shape) != 1 or (target.in_batches and normalizer.shape == target.row_shape):
        return normalizer
    # Rewards are stored as (N,) or as (N, 1), and one number serves both.
    numbers = {part: getattr(normalizer, part).reshape(()) for part in NUMBERS}
    labels = {key: getattr(normalizer, key) for key in ("name", "preset", "formula", "pooled")}
    return Normalizer(**numbers, **labels)


def presets_by_pattern(formula: Mapping[str, Any]) -> Mapping[str, str]:
    """Return the presets of a formula by pattern, however they were given."""
    preset = formula.get("preset")
    return preset if isinstance(preset, Mapping) else {} if preset is None else {EVERY_FIELD: preset}


def singled_out(formula: Mapping[str, Any]) -> list[str]:
    """Return the patterns that have a preset of their own."""
    return [pattern for pattern in presets_by_pattern(formula) if pattern != EVERY_FIELD]


def is_singled_out(formula: Mapping[str, Any], name: str) -> bool:
    return any(matches(name, pattern) for pattern in singled_out(formula))


def preset_of(formula: Mapping[str, Any], name: str) -> str:
    """Return the preset that a field gets if it is normalized: that of the last pattern that matches it."""
    own = [pattern for pattern in singled_out(formula) if matches(name, pattern)]
    return presets_by_pattern(formula).get(own[-1] if own else EVERY_FIELD, DEFAULT_PRESET)


def is_for_rewards(formula: Mapping[str, Any]) -> bool:
    """Return whether the preset for all fields is made for rewards, and so asks to normalize only those."""
    usual = presets_by_pattern(formula).get(EVERY_FIELD, NO_PRESET)
    return usual != NO_PRESET and usual in PRESETS and PRESETS[usual].formula.basis in _REWARD_BASES


def needs_no_stats(preset: str) -> bool:
    return preset in PRESETS and PRESETS[preset].formula.basis == "none"


def stats_for(stats: Stats | None, formula: Mapping[str, Any]) -> Stats | None:
    """Return the statistics to normalize by, or None if neither they nor a formula were given.

    Presets that need no statistics get empty ones, and any other preset without statistics is an error.
    """
    is_default = formula.keys() <= {"preset"} and formula.get("preset") in (None, DEFAULT_PRESET)
    if stats is not None or is_default:
        return stats
    for preset in presets_by_pattern(formula).values() or [DEFAULT_PRESET]:
        if preset_formula(preset).basis != "none":
            raise UsageError(
                f"the preset {preset} has no meaning without stats. Make them with `rlstats fit`, and pass "
                "them as --stats."
            )
    return Stats({})
