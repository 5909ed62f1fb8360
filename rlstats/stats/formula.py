"""The parts that a normalization convention is made of. Free of NumPy, so that `--help` can list them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rlstats.errors import UsageError, suggest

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
