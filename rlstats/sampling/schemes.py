"""Rules that turn scores, rewards and returns into priorities. See docs/reference/sampling.md."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.errors import UsageError, log, suggest
from rlstats.sampling import sampler
from rlstats.sampling.tree import check_number

BY_ROW = ("field", "file", "rank", "reward", "uniform")
BY_RETURN = ("return", "rw", "aw", "top")
SPELLINGS = ("field:KEY", "file:PATH.npy", "rank:KEY", "uniform", "reward", *BY_RETURN)
TEMPERATURE, TOP = 0.1, 0.1
# Without it, sparse rewards would leave nothing to draw but the rewarded steps.
REWARD_EPSILON = 0.01


@dataclass(frozen=True)
class Scheme:
    """The option `by`, split into its parts, and the numbers that go with it."""

    by: str
    kind: str
    key: str | None
    """The field of scores or rewards, where one is named."""
    file: str | None
    alpha: float
    epsilon: float
    temperature: float | None
    top: float | None

    @classmethod
    def parse(cls, by: str, options: Mapping[str, Any]) -> Scheme:
        alpha, epsilon, temperature, top = map(options.get, ("alpha", "epsilon", "temperature", "top"))
        kind, colon, argument = by.partition(":")
        if kind not in BY_ROW + BY_RETURN:
            raise UsageError(f"there is no scheme {by!r}. {suggest(kind, SPELLINGS)}")
        key, file = argument or None, None
        if kind == "file" or (kind == "rank" and argument.startswith("file:")):
            key, file = None, by.partition("file:")[2]
        if kind == "uniform" and colon:
            raise UsageError(f"the scheme uniform takes no field, so {by!r} means nothing. Use uniform.")
        if (colon or kind in ("field", "file", "rank")) and not (key or file):
            example = "file:scores.npy" if "file" in by else f"{kind}:KEY"
            raise UsageError(f"the scheme {by!r} needs a name after a colon, as in {example}.")
        if kind in ("rw", "aw"):
            temperature = temperature or TEMPERATURE
        elif temperature is not None:
            raise UsageError(f"--temperature belongs to the schemes rw and aw, not to {kind}. Leave it out.")
        if kind == "top":
            top = top or TOP
        elif top is not None:
            raise UsageError(f"--top belongs to the scheme top, not to {kind}. Leave it out.")
        if alpha is None:
            alpha = 1.0 if kind in BY_RETURN else sampler.ALPHA
        if epsilon is None:
            epsilon = REWARD_EPSILON if kind == "reward" else 0.0
        alpha, epsilon = check_number("--alpha", alpha), check_number("--epsilon", epsilon)
        return cls(by, kind, key, file, alpha, epsilon, temperature, top)

    def record(self) -> dict[str, Any]:
        options = {"by": self.by, "epsilon": self.epsilon, "temperature": self.temperature, "top": self.top}
        return {name: value for name, value in options.items() if value is not None}


def of_returns(scheme: Scheme, returns: Floats, first_observations: Floats | None = None) -> Floats:
    """Return each episode's priority, before epsilon. aw needs `first_observations`: (episodes, columns)."""
    # Sums that differ by their rounding alone would otherwise be stretched over all of [0, 1].
    if np.ptp(returns) <= 1e-12 * np.abs(returns).max():
        log.warning("every episode has the return %g, so the index is uniform", returns[0])
        return np.ones(len(returns))
    if scheme.top is not None:
        return _top(returns, scheme.top)
    scores = unit_range(returns, returns.min(), returns.max())
    if first_observations is not None:
        advantages = _residuals(scores, first_observations)
        if np.ptp(advantages) <= 1e-9:
            log.warning(
                "the first observations predict all %d returns exactly, which leaves no advantage, so the "
                "index is uniform; use rw, or fewer observation columns with -k",
                len(returns),
            )
            return np.ones(len(returns))
        scores = unit_range(advantages, advantages.min(), advantages.max())
    # The exponent is at most 0, so no temperature makes it overflow.
    return scores if scheme.temperature is None else np.exp((scores - 1) / scheme.temperature)


def unit_range(values: Floats, low: float, high: float) -> Floats:
    """Map [low, high] onto [0, 1], or everything to 1 if that is a single point."""
    if low == high:
        return np.ones(len(values))
    return (values / 2 - low / 2) / (high / 2 - low / 2)  # Halves, since the range itself may overflow.


def of_ranks(scores: Floats, ascending: Floats) -> Floats:
    """Return 1 / rank among all scores, counted from the largest. Equal scores share their mean rank."""
    order = np.argsort(scores)  # Searching in order keeps to the pages that the last search touched.
    below, through = (np.searchsorted(ascending, scores[order], side) for side in ("left", "right"))
    priorities = np.empty(len(scores))
    priorities[order] = 1 / (len(ascending) - (below + through - 1) / 2)
    return priorities


def best_of(returns: Floats, share: float) -> Ints:
    """Return the positions of the highest returns: this share of all, rounded down but at least one."""
    count = max(1, math.floor(round(share * len(returns), 6)))  # 0.29 * 100 is 28.999999999999996.
    return np.argsort(-returns, kind="stable")[:count]


def _top(returns: Floats, share: float) -> Floats:
    chosen = np.zeros(len(returns))
    chosen[best := best_of(returns, share)] = 1
    if (cut := returns[best[-1]]) in returns[chosen == 0]:
        log.warning(
            "episodes with the return %g lie on both sides of the cut; the earlier ones are kept", cut
        )
    return chosen


def _residuals(targets: Floats, features: Floats) -> Floats:
    """Return what ordinary least squares with an intercept leaves unexplained."""
    # Columns are brought to one scale, or the solver would take a small one for zero.
    centred = features - features[0]
    centred -= centred.mean(axis=0)
    centred /= np.maximum(np.abs(centred).max(axis=0), np.finfo(np.float64).tiny)
    deviations = targets - targets.mean()
    residuals: Floats = deviations - centred @ np.linalg.lstsq(centred, deviations, rcond=None)[0]
    return residuals
