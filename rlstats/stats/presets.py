"""Every normalization convention, as one table of data, and the user's choice among them.

Importing this needs no NumPy.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rlstats.errors import UsageError, log, some, suggest
from rlstats.selectors import matches
from rlstats.stats.formula import Formula, check_part, flag

if TYPE_CHECKING:
    from rlstats.stats.field import FieldStats
    from rlstats.stats.normalizer import Normalizer

DEFAULT_PRESET = "zscore"
EVERY_FIELD = "*"


class Preset(NamedTuple):
    follows: str
    formula: Formula


_TEN, _ONE = (-10.0, 10.0), (-1.0, 1.0)
_RUNNING: dict[str, Any] = {"prior_count": 1e-4, "eps": 1e-8, "eps_mode": "root"}
_DEAD_BAND: dict[str, Any] = {"eps": 1e-4, "eps_mode": "threshold"}
_LEROBOT: dict[str, Any] = {"eps": 1e-8, "eps_mode": "if-zero"}
_OPENVLA: dict[str, Any] = {"eps": 1e-8, "clip": _ONE, "constant": "zero"}
_GROOT: dict[str, Any] = {"clip": _ONE, "constant": "close"}

PRESETS: Mapping[str, Preset] = {
    "zscore": Preset("the default", Formula(constant="unit")),
    "minmax": Preset("the whole range", Formula("range", constant="unit")),
    "quantile": Preset("the range without outliers", Formula("quantiles", constant="unit")),
    "baselines": Preset("OpenAI Baselines, Rainy", Formula(**_RUNNING)),
    "her": Preset(
        "Hindsight Experience Replay", Formula(prior_count=1, prior_var=0, eps=1e-2, eps_mode="floor")
    ),
    "rllib": Preset("RLlib MeanStdFilter up to Ray 1.9", Formula(ddof=1, eps=1e-8, clip=_TEN)),
    "ewma": Preset("VPT NormalizeEwma", Formula("ewma", eps=0.1, eps_mode="floor")),
    "sb3": Preset("Stable-Baselines3 VecNormalize", Formula(clip=_TEN, **_RUNNING)),
    "gymnasium": Preset("Gymnasium NormalizeObservation", Formula(**_RUNNING)),
    "td3bc": Preset("TD3+BC, CORL", Formula(eps=1e-3)),
    "dt": Preset("Decision Transformer", Formula(eps=1e-6)),
    "d3rlpy": Preset("d3rlpy standard scalers", Formula(eps=1e-3)),
    "d3rlpy-minmax": Preset("d3rlpy min-max scalers", Formula("range", constant="unit")),
    "robomimic": Preset("robomimic observations", Formula(eps=1e-3)),
    "robomimic-minmax": Preset(
        "robomimic actions, min_max", Formula("range", target_range=(-0.999999, 0.999999), **_DEAD_BAND)
    ),
    "robomimic-gaussian": Preset("robomimic actions, gaussian", Formula(eps=1e-6, eps_mode="threshold")),
    "act": Preset("ACT, ALOHA", Formula(ddof=1, eps=1e-2, eps_mode="floor")),
    "diffusion-policy": Preset("Diffusion Policy, limits", Formula("range", **_DEAD_BAND)),
    "diffusion-policy-gaussian": Preset("Diffusion Policy, gaussian", Formula(ddof=1, **_DEAD_BAND)),
    "lerobot": Preset("LeRobot MEAN_STD", Formula(eps=1e-8)),
    "lerobot-minmax": Preset("LeRobot MIN_MAX", Formula("range", **_LEROBOT)),
    "lerobot-quantile": Preset("LeRobot QUANTILES", Formula("quantiles", **_LEROBOT)),
    "lerobot-quantile10": Preset(
        "LeRobot QUANTILE10", Formula("quantiles", quantile_range=(0.1, 0.9), **_LEROBOT)
    ),
    "openpi": Preset("openpi, pi0", Formula(eps=1e-6)),
    "openpi-quantile": Preset("openpi, other models", Formula("quantiles", eps=1e-6)),
    "openvla": Preset("OpenVLA BOUNDS_Q99", Formula("quantiles", **_OPENVLA)),
    "openvla-bounds": Preset("OpenVLA BOUNDS", Formula("range", **_OPENVLA)),
    "openvla-normal": Preset("OpenVLA NORMAL", Formula(eps=1e-8)),
    "octo": Preset("Octo NORMAL", Formula(eps=1e-8)),
    "octo-bounds": Preset("Octo BOUNDS", Formula("quantiles", eps=1e-8, clip=_ONE)),
    "groot": Preset("GR00T, fine-tuning", Formula("quantiles", **_GROOT)),
    "groot-minmax": Preset("GR00T, min/max and relative actions", Formula("range", **_GROOT)),
    "groot-meanstd": Preset("GR00T, mean/std", Formula(constant="keep")),
    "affine": Preset("rewards: only --multiply, --add and --clip", Formula("none")),
    "iql": Preset("rewards: IQL, locomotion", Formula("return-range", multiply=1000)),
    "iql-antmaze": Preset("rewards: IQL, antmaze", Formula("none", add=-1)),
    "sb3-reward": Preset("rewards: Stable-Baselines3", Formula("return-std", clip=_TEN, **_RUNNING)),
}
PARTS_FOR_ROLE: Mapping[tuple[str, str | None], Mapping[str, Any]] = {
    ("d3rlpy-minmax", "reward"): {"target_range": (0.0, 1.0)},
    ("groot-meanstd", "action"): {"clip": _ONE},
}
"""Where a tool's formula depends on what the field is."""
# These tools have another formula altogether for such a field.
_MEANT_FOR_ROLE: Mapping[tuple[str, str | None], str] = {
    ("sb3", "reward"): "sb3-reward",
    ("gymnasium", "reward"): "sb3-reward with --clip none",
}


def preset_formula(preset: str, **parts: Any) -> Formula:
    """Return a preset's formula with some parts replaced. A part that it would ignore is an error."""
    if not isinstance(preset, str) or preset not in PRESETS:
        raise UsageError(f"there is no preset {preset!r}. {suggest(str(preset), PRESETS)}")
    base = PRESETS[preset].formula
    formula = base.override(**parts)
    for name in parts:
        if name not in base.parts() and getattr(formula, name) != getattr(base, name):
            raise UsageError(
                f"{flag(name)} has no effect on the preset {preset}, which is {base}. Leave it out, or give "
                f"it to other fields only, as {flag(name)} PATTERN=VALUE."
            )
    return formula


def build_normalizer(
    field: FieldStats,
    preset: str = DEFAULT_PRESET,
    *,
    episodes: Mapping[str, FieldStats] | None = None,
    columns: Any = None,
    **parts: Any,
) -> Normalizer:
    """Return the normalizer of one field. `episodes` holds the returns that reward presets divide by."""
    from rlstats.stats.coefficients import derive_normalizer

    if meant := _MEANT_FOR_ROLE.get((preset, field.role)):
        log.warning(
            "%s is that tool's formula for observations. For %r it uses %s", preset, field.name, meant
        )
    usual = PARTS_FOR_ROLE.get((preset, field.role), {})
    parts = {**usual, **{name: value for name, value in parts.items() if value is not None or name == "clip"}}
    return derive_normalizer(field, preset, preset_formula(preset, **parts), episodes or {}, columns)


class Choice(NamedTuple):
    """What the user chose for one field: `stats.normalizer(name, choice.preset, **choice.parts)`."""

    preset: str
    parts: dict[str, Any]


def assign_presets(
    fields: Iterable[str],
    preset: str | Mapping[str, str] | None = None,
    *,
    default: str = DEFAULT_PRESET,
    **parts: Any,
) -> dict[str, Choice]:
    """Give each field its preset and parts.

    `preset` and every part, `columns` included, is one value for all fields or a mapping from patterns to
    values. The last pattern that matches wins, but "*" yields to any other. A pattern must match a field.
    """
    names = list(fields)
    presets = for_each_field(names, "preset", {} if preset is None else preset)
    values = {part: for_each_field(names, part, value) for part, value in parts.items()}
    for part in parts.keys() - {"columns"}:
        for value in values[part].values():
            if value is not None:
                check_part(part, value)
    choices = {}
    for name in names:
        own = {part: by_field[name] for part, by_field in values.items() if name in by_field}
        choices[name] = Choice(presets.get(name, default), own)
        preset_formula(choices[name].preset, **{part: own[part] for part in own.keys() - {"columns"}})
    return choices


def for_each_field(names: list[str], option: str, value: Any) -> dict[str, Any]:
    """Spread an option, which is one value or a mapping from patterns to values, over the fields it names."""
    patterns = value if isinstance(value, Mapping) else {EVERY_FIELD: value}
    result: dict[str, Any] = {}
    for pattern in sorted(patterns, key=lambda pattern: pattern != EVERY_FIELD):
        matched = [name for name in names if matches(name, pattern)]
        if not matched and pattern != EVERY_FIELD:
            raise UsageError(
                f"{flag(option)} {pattern}=... matches none of the selected fields ({some(names)}). Correct "
                "the pattern, or select that field too."
            )
        result |= dict.fromkeys(matched, patterns[pattern])
    return result
