"""The arrays of a flat store: how many steps they hold, and what they say of a way to cut those."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.datasets.field import CORE_ROLES
from rlstats.describe.boundaries import TABLES, marked_ends, parse_rule
from rlstats.describe.roles import GivenRoles, likely_role, role_of, signal_of
from rlstats.storage.base import Array, Spec, Store

D4RL_STATIC = ("metadata/", "virtual/")
# Per-step markers are compared over this many rows.
LOOKED_AT = 1 << 20
_SAMPLED_BYTES = 8 << 20


def usual_length(lengths: Sequence[int]) -> int:
    """The commonest. Of several, the shortest that is not so short as to be one value an episode."""
    counts, longest = collections.Counter(lengths), max(lengths)
    return min(counts, key=lambda n: (-counts[n], 2 * n < longest, n))


def is_column(spec: Spec, row_axes: int = 1) -> bool:
    """One readable number a row."""
    return spec.numeric and not spec.problem and bool(spec.shape) and math.prod(spec.shape[row_axes:]) == 1


def rows_to_sample(spec: Spec) -> int:
    return max(1, min(spec.shape[0], _SAMPLED_BYTES * spec.shape[0] // max(spec.nbytes, 1)))


def typical_distance(before: NDArray[Any], after: NDArray[Any]) -> float:
    """The median, between vectors along the last axis. NaN if none are finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        distances = abs(after.astype(np.float64) - before).sum(axis=-1)
    finite = distances[np.isfinite(distances)]
    return float(np.median(finite)) if len(finite) else math.nan


class FlatArrays:
    def __init__(self, store: Store, fields: Mapping[str, Array], given: GivenRoles) -> None:
        self.store, self.given = store, given
        self.roles = {name: role_of(name, given) for name in fields}
        self.fields = {
            name: array
            for name, array in fields.items()
            if array.spec.shape and not name.startswith(D4RL_STATIC) and self.roles[name] != "metadata"
        }
        self.lengths = {name: array.spec.shape[0] for name, array in self.fields.items()}
        self.core = [name for name in self.fields if self.roles[name] in CORE_ROLES]
        self._stepping = self._lengths_of("action", "reward")
        self.steps = self._count_steps()
        self.per_step = {
            name: array
            for name, array in fields.items()
            if array.spec.problem or 2 * self.lengths.get(name, 0) > self.steps
        }
        """Or meant to be. Whatever is far shorter is a table of episodes."""
        self.ends = functools.cache(self._ends)

    def _lengths_of(self, *roles: str) -> list[int]:
        return [length for name, length in self.lengths.items() if self.roles[name] in roles]

    def _count_steps(self) -> int:
        """Observations may have rows to spare, so they are asked last."""
        if self._stepping:
            return usual_length(self._stepping + [n for n in self._lengths_of("flag") if n in self._stepping])
        longest = max(self.lengths.values(), default=0)
        long = [length for length in self.lengths.values() if 2 * length > longest]
        return min(self._lengths_of(*CORE_ROLES) or long, default=0)

    @property
    def has_final_row(self) -> bool:
        return bool(self._stepping) and self.steps > 1 and self.steps + 1 in self.lengths.values()

    def head(self, name: str, rows: int = LOOKED_AT) -> NDArray[Any]:
        """The first values of a column."""
        return self.store.read(self.fields[name], 0, min(self.lengths[name], rows)).ravel()

    def _ends(self, rule: str, rows: int = LOOKED_AT) -> frozenset[int]:
        marked = marked_ends(self.store, self.fields, rule, self.steps, range(min(self.steps, rows)))
        return frozenset([*marked.tolist(), self.steps])

    def unexplained(self, rule: str) -> list[str]:
        """The arrays that should have a row a step, and have neither that nor a final observation besides."""
        odd = self._out_of_step()
        markers = {term.argument for term in parse_rule(rule) if term.kind not in TABLES}
        if not odd or not markers.isdisjoint(odd):
            return odd
        episodes = len(self.ends(rule, self.steps))
        return [name for name in odd if not self.is_explained(name, episodes)]

    def is_explained(self, name: str, episodes: int) -> bool:
        length, role = self.lengths[name], self.roles[name]
        if length in (self.steps + episodes, self.steps + 1) and role in (None, "observation", "info"):
            return True
        return length == self.steps or (length == episodes and role not in ("observation", "action"))

    def _out_of_step(self) -> list[str]:
        known = [name for name in self.fields if name in self.core or signal_of(name, self.given)]
        filled = {self.roles[name] for name in known if name in self.per_step}

        def is_aside(name: str) -> bool:
            """As `obs/goal` is, beside observations that have a row a step."""
            return bool(self.core) and name not in self.per_step and self.roles[name] in filled

        return [
            name
            for name in known
            if self.lengths[name] != self.steps and not self.fields[name].spec.problem and not is_aside(name)
        ]

    def contradict(self, rule: str) -> bool:
        """Whether the state shows that these are no episodes: it glides over the ends, or moves only
        there.
        """
        values = self._sampled_state
        if values is None or self.steps + len(self.ends(rule)) in self.lengths.values():
            return False
        at_end = np.isin(np.arange(1, len(values)), list(self.ends(rule)))
        within, across = (typical_distance(values[:-1][rows], values[1:][rows]) for rows in (~at_end, at_end))
        far_apart = typical_distance(values, np.roll(values, len(values) // 2, axis=0))
        return within == 0 or (2 * within < far_apart and across < 2 * within)

    @functools.cached_property
    def _sampled_state(self) -> NDArray[Any] | None:
        floats = [
            name
            for name, (_, spec, _) in self.fields.items()
            if spec.dtype.kind == "f" and spec.shape[0] == self.steps and spec.nbytes and not spec.problem
        ]
        if not floats:
            return None
        name = max(
            floats, key=lambda n: (likely_role(n, self.given) == "observation", self.fields[n].spec.nbytes)
        )
        rows = rows_to_sample(self.fields[name].spec)
        return self.store.read(self.fields[name], 0, rows).reshape(rows, -1)
