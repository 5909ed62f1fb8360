"""`Goals`: how a goal is chosen for each step that is drawn."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rlstats.errors import UsageError
from rlstats.sampling.tree import check_number


@dataclass(frozen=True)
class Goals:
    """The chances that a goal is the step itself, a later step of its episode, or any step of the dataset.

    A later step is uniform over the rest of the episode. With `geometric`, it lies k steps ahead with
    probability (1 - geometric) * geometric ** (k - 1), and at most at the last step that can be drawn.
    """

    current: float = 0.0
    future: float = 0.0
    random: float = 0.0
    geometric: float | None = None

    def __post_init__(self) -> None:
        kinds = "current", "future", "random"
        total = sum(check_number(kind, getattr(self, kind), high=1) for kind in kinds)
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise UsageError(f"the chances current, future and random of a goal sum to {total:g}. Make it 1.")
        if self.geometric is not None and not 0 < self.geometric < 1:
            raise UsageError(
                f"geometric is a discount between 0 and 1, such as 0.99, not {self.geometric!r}. Leave it "
                "out for a uniform future."
            )
