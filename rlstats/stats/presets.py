"""Every normalization convention as one table of formulas, and the user's choice among them.

Importing this needs no NumPy, so that `--help` can list them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from rlstats.errors import UsageError, some, suggest
from rlstats.selectors import matches

T = TypeVar("T")
Pair = tuple[float, float]

NO_CLIP: Pair = (-math.inf, math.inf)
EPS_MODES = ("add", "root", "floor", "threshold", "if-zero")
CONSTANT_RULES = ("unit", "zero", "close", "keep", "formula")


@dataclass(frozen=True)
class Formula:
    """How statistics turn into a shift and a divisor. docs/reference/presets.md explains each part."""

    basis: str = "std"
    """Which statistics give the centre and the spread: a key of `_BASES`."""
    center: bool = True
    scale: bool = True
    ddof: float = 0.0
    prior_count: float = 0.0
    prior_var: float = 1.0
    eps: float = 0.0
    eps_mode: str = "add"
    floor: float | None = None
    """None leaves the floor to `eps`, if `eps_mode` makes that one."""
    quantile_range: Pair = (0.01, 0.99)
    target_range: Pair = (-1.0, 1.0)
    constant: str = "formula"
    multiply: float = 1.0
    add: float = 0.0
    clip: Pair = NO_CLIP

    @property
    def maps_a_range(self) -> bool:
        return self.basis in ("range", "quantiles")

    @property
    def least_spread(self) -> float:
        if self.floor is not None:
            return self.floor
        return self.eps if self.eps_mode == "floor" else 0.0

    def parts(self) -> list[str]:
        """Return the parts that may be overridden. Switching off a step that it lacks is allowed."""
        return [*_BASES[self.basis], "multiply", "add", "clip"]

    def override(self, **parts: Any) -> Formula:
        """Return a copy with other parts. None keeps a part as it is, except that it switches `clip` off."""
        given = {name: value for name, value in parts.items() if value is not None or name == "clip"}
        return dataclasses.replace(self, **{name: check_part(name, value) for name, value in given.items()})

    def __str__(self) -> str:
        text = self._standardized()
        if self.multiply != 1:
            text = f"{_short(self.multiply)} * " + (f"({text})" if self.maps_a_range else text)
        text += _term(self.add)
        if self.clip != NO_CLIP:
            text = f"clip({text}, {_short(self.clip[0])}, {_short(self.clip[1])})"
        return text

    def _standardized(self) -> str:
        if self.basis == "none":
            return "x"
        if not self.maps_a_range:
            spread = {"return-range": "(max return - min return)", "return-std": "std(discounted return)"}
            moving = "moving " if self.basis == "ewma" else ""
            top = f"(x - {moving}mean)" if self.center and self.basis not in spread else "x"
            return f"{top} / {self._guarded(spread.get(self.basis, f'{moving}std'))}" if self.scale else top
        low, high = ("min", "max") if self.basis == "range" else map(_quantile_name, self.quantile_range)
        bottom, top_end = self.target_range
        if not self.scale:
            return f"(x - ({low} + {high}) / 2)" if self.center else "x"
        if not self.center:
            return f"{_factor(min(-bottom, top_end))}x / {self._guarded(f'max(abs({low}), abs({high}))')}"
        return f"{_factor(top_end - bottom)}(x - {low}) / {self._guarded(f'({high} - {low})')}{_term(bottom)}"

    def _guarded(self, spread: str) -> str:
        bare = spread[1:-1] if spread.startswith("(") else spread
        if self.eps and self.eps_mode == "add":
            spread = f"({bare} + {_short(self.eps)})"
        elif self.eps and self.eps_mode == "root":
            square = spread.replace("std", "var") if "std" in spread else f"{spread}^2"
            spread = f"sqrt({square} + {_short(self.eps)})"
        if self.least_spread:
            bare = spread[1:-1] if spread.startswith("(") else spread
            spread = f"max({bare}, {_short(self.least_spread)})"
        return spread

    def remarks(self) -> list[str]:
        """Return what the formula does that its expression does not show."""
        remarks = [f"ddof {_short(self.ddof)}"] if self.ddof else []
        if self.prior_count:
            remarks.append(f"prior of weight {_short(self.prior_count)}, variance {_short(self.prior_var)}")
        if self.eps and self.eps_mode == "threshold":
            remarks.append(f"divisor 1 where the spread is under {_short(self.eps)}")
        elif self.constant == "unit":
            remarks.append("divisor 1 in a constant column")
        if self.eps and self.eps_mode == "if-zero":
            remarks.append(f"a spread of 0 counts as {_short(self.eps)}")
        if self.constant == "zero":
            remarks.append("a constant column is always 0")
        if self.constant == "close":
            remarks.append("always 0 where the ends of the range are close")
        if self.constant == "keep":
            remarks.append("a constant column is not shifted or scaled")
        return remarks


_SPREAD = ("scale", "eps", "eps_mode", "floor")
_VARIANCE = ("ddof", "prior_count", "prior_var")
_BASES = {
    "std": ("center", *_SPREAD, *_VARIANCE, "constant"),
    "ewma": ("center", *_SPREAD, "constant"),
    "range": ("center", *_SPREAD, "target_range", "constant"),
    "quantiles": ("center", *_SPREAD, "quantile_range", "target_range", "constant"),
    "return-range": ("center", *_SPREAD),
    "return-std": ("center", *_SPREAD, *_VARIANCE),
    "none": ("center", "scale"),
}


def _short(number: float) -> str:
    if number and abs(number) < 0.01:
        mantissa, exponent = f"{number:.9e}".split("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{number:.10g}"


def _term(number: float) -> str:
    return f" {'-' if number < 0 else '+'} {_short(abs(number))}" if number else ""


def _factor(number: float) -> str:
    return "" if number == 1 else f"{_short(number)} * "


def _quantile_name(level: float) -> str:
    return f"q{_short(100 * level).zfill(2)}"


def check_part(name: str, value: Any) -> Any:
    """Return a part's value in the form that `Formula` holds. Text is read as on the command line."""
    if name not in _READERS:
        raise UsageError(f"a preset has no part {name!r}. {suggest(name, [*_READERS, 'columns'])}")
    reader, expected = _READERS[name]
    try:
        return reader(value)
    except (ValueError, TypeError, OverflowError):
        raise UsageError(f"{flag(name)} must be {expected}, not {value!r}.") from None


def flag(part: str) -> str:
    return "--" + part.replace("_", "-")


def _checked(value: T, holds: bool) -> T:
    if not holds:
        raise ValueError
    return value


def _number(value: Any) -> float:
    return _checked(float(value), not isinstance(value, bool) and math.isfinite(float(value)))


def _pair(value: Any, least: float = -math.inf, most: float = math.inf, is_finite: bool = False) -> Pair:
    low, high = map(float, value.split(",") if isinstance(value, str) else value)
    return _checked((low, high), least <= low < high <= most and (math.isfinite(high - low) or not is_finite))


def _clip(value: Any) -> Pair:
    if value is None or (isinstance(value, str) and value.lower() == "none"):
        return NO_CLIP
    if "," in value if isinstance(value, str) else getattr(value, "ndim", hasattr(value, "__len__")):
        return _pair(value)
    bound = _checked(float(value), float(value) >= 0 and value is not True)
    return (-bound, bound) if bound else NO_CLIP


def _one_of(choices: tuple[str, ...]) -> tuple[Callable[[Any], str], str]:
    return lambda value: choices[choices.index(value)], f"one of {', '.join(choices)}"


_SWITCH = (lambda value: _checked(bool(value), value in (True, False)), "True or False")
_AMOUNT = (lambda value: _checked(float(value), _number(value) >= 0), "a number, 0 or more")
_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(("center", "scale"), _SWITCH),
    **dict.fromkeys((*_VARIANCE, "eps", "floor"), _AMOUNT),
    "eps_mode": _one_of(EPS_MODES),
    "quantile_range": (lambda value: _pair(value, 0, 1), "two ascending levels from 0 to 1, as in 0.01,0.99"),
    "target_range": (lambda value: _pair(value, is_finite=True), "two ascending numbers, as in -1,1"),
    "constant": _one_of(CONSTANT_RULES),
    "multiply": (lambda value: _checked(float(value), _number(value) != 0), "a number other than 0"),
    "add": (_number, "a number"),
    "clip": (_clip, "a positive bound, two ascending bounds as in -1,5, or none"),
}
"""For each part: a function that reads it or raises ValueError, and what it expects."""


DEFAULT_PRESET = "zscore"
NO_PRESET = "none"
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
    NO_PRESET: Preset("leaves the field as it is", Formula("none")),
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
MEANT_FOR_ROLE: Mapping[tuple[str, str | None], str] = {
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
