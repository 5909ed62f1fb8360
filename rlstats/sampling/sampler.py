"""Draws with importance weights, and a summary of how uneven they are.

The method is that of Schaul et al., Prioritized Experience Replay, 2016.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Union

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.errors import RlstatsError, UsageError
from rlstats.sampling.tree import Probabilities, Uniforms, check_count, check_number
from rlstats.segments import Segments

ALPHA, BETA, EPSILON, ANNEAL = 0.6, 0.4, 1e-5, 100_000
_BLOCK, _HEAVIEST = 1 << 18, 10

Correction = Literal["global", "batch", "none"]
# In quotes, so that commands which draw nothing do not import `np.random`.
Seed = Union[int, Sequence[int], "np.random.SeedSequence", None]


@dataclass(frozen=True, eq=False)
class Draws:
    """One batch, drawn with replacement and in random order."""

    rows: Ints
    weights: Floats
    """Importance weights in (0, 1], to multiply each row's loss by."""
    probabilities: Floats
    """The chance of each row in a single draw."""
    data: Any = None
    """What a replay buffer holds for these rows."""


@dataclass(frozen=True)
class Weighting:
    """How importance weights are formed: beta rises in a line to 1 over `anneal` batches; 0 holds it."""

    beta: float
    anneal: int
    correction: Correction

    @classmethod
    def checked(cls, beta: float, anneal: int | None, correction: Correction) -> Weighting:
        if correction not in ("global", "batch", "none"):
            raise UsageError(f"correction must be 'global', 'batch' or 'none', not {correction!r}.")
        if anneal is None:
            anneal = ANNEAL if beta else 0  # Correction that is off stays off.
        return cls(check_number("beta", beta, high=1), check_count("anneal", anneal, 0), correction)

    def beta_after(self, batches: int) -> float:
        if not self.anneal:
            return self.beta
        return 1.0 if batches >= self.anneal else self.beta + (1 - self.beta) * batches / self.anneal


def draw(
    tree: Probabilities, n: int, generator: Uniforms, beta: float, correction: Correction
) -> tuple[Ints, Floats, Floats]:
    """Return `n` rows, their importance weights and their probabilities."""
    n, beta = check_count("the number of draws", n), check_number("beta", beta, high=1)
    rows, leaves = tree.draw(n, generator)
    if beta == 0 or correction == "none":
        return rows, np.ones(n), leaves / tree.total
    # A weight is (N P) ** -beta divided by its largest value, so N and the total cancel.
    weights = (tree.smallest if correction == "global" else leaves.min()) / leaves
    return rows, np.power(weights, beta, out=weights), leaves / tree.total


def generator_for(seed: Seed) -> np.random.Generator:
    try:
        return np.random.Generator(np.random.PCG64(seed))
    except (TypeError, ValueError):
        raise UsageError(f"a seed is one or more whole numbers, none negative, not {seed!r}.") from None


@dataclass
class DrawSequence:
    """A position in a reproducible sequence of batches."""

    weighting: Weighting
    generator: np.random.Generator
    batches: int = 0

    @property
    def beta(self) -> float:
        return self.weighting.beta_after(self.batches)

    def next(self, tree: Probabilities, n: int, beta: float | None) -> tuple[Ints, Floats, Floats]:
        drawn = draw(tree, n, self.generator, self.beta if beta is None else beta, self.weighting.correction)
        self.batches += 1
        return drawn

    def state(self) -> dict[str, Any]:
        random = self.generator.bit_generator.state
        return asdict(self.weighting) | {"batches": self.batches, "random": random}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> DrawSequence:
        try:
            generator = generator_for(0)
            generator.bit_generator.state = state["random"]
            weighting = Weighting.checked(state["beta"], state["anneal"], state["correction"])
            return cls(weighting, generator, check_count("batches", state["batches"], 0))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise bad_state(error) from None


def bad_state(error: Exception) -> RlstatsError:
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
    return RlstatsError(f"cannot load this state ({cause}). Pass what state_dict() returned, unchanged.")


def probability_blocks(tree: Probabilities) -> Iterator[tuple[int, Floats]]:
    """Yield the first row and the probabilities of each block. They are zeros if nothing can be drawn."""
    for start in range(0, tree.size, _BLOCK):
        yield start, as_probabilities(tree.leaves_at(range(start, min(start + _BLOCK, tree.size))), tree)


def as_probabilities(leaves: Floats, tree: Probabilities) -> Floats:
    return np.abs(leaves) / (tree.total or 1.0)  # A barred row's zero is negative.


def summarize(tree: Probabilities, episodes: Segments, datasets: Segments, beta: float) -> dict[str, Any]:
    """Return the figures that `rlstats index show` prints."""
    squares, drawable, largest = 0.0, 0, 0.0
    by_episode, by_dataset = np.zeros(len(episodes)), np.zeros(len(datasets))
    for start, block in probability_blocks(tree):
        leaves = tree.leaves_at(range(start, start + len(block)))
        squares += float(np.square(block).sum())
        drawable += int(np.count_nonzero(leaves))
        largest = max(largest, float(leaves.max()))
        for totals, segments in ((by_episode, episodes), (by_dataset, datasets)):
            touched, sums = segments.sums(start, block)
            totals[touched] += sums
    heaviest = [e for e in np.argsort(-by_episode, kind="stable")[:_HEAVIEST].tolist() if by_episode[e]]
    return {
        "effective_sample_size": 1 / squares if drawable else 0.0,
        "drawable_rows": drawable,
        "undrawable_share": (tree.size - drawable) / tree.size,
        "probability_range": [tree.smallest / tree.total, largest / tree.total] if drawable else None,
        "weight_range": [(tree.smallest / largest) ** beta, 1.0] if drawable else None,
        "heaviest_episodes": [
            {"episode": e, "rows": int(episodes.lengths[e]), "share": float(by_episode[e])} for e in heaviest
        ],
        "dataset_shares": by_dataset.tolist(),
    }
