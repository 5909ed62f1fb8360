"""The arrays of a flat store: how many steps they hold, and what they say of a way to cut those."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.field import CORE_ROLES
from rlstats.describe import motion
from rlstats.describe.boundaries import TABLES, marked_ends, parse_rule
from rlstats.describe.roles import GivenRoles, likely_role, role_of, signal_of
from rlstats.storage.base import Array, Spec, Store

D4RL_STATIC = ("metadata/", "virtual/")
_MANY_ROWS = 8


def usual_length(lengths: Sequence[int]) -> int:
    """Return the commonest. Settings and values of whole episodes are far shorter, and have no vote."""
    longest = max(lengths)
    counts = collections.Counter(n for n in lengths if n > 1 or longest < _MANY_ROWS)
    return min(counts, key=lambda n: (-counts[n], 2 * n < longest, n))


def is_column(spec: Spec, row_axes: int = 1) -> bool:
    """Return whether an array has one readable number a row."""
    return spec.numeric and not spec.problem and bool(spec.shape) and math.prod(spec.shape[row_axes:]) == 1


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
        self.settings = {
            name: array
            for name, array in fields.items()
            if array.spec.shape in ((), (1,)) and array.spec.numeric and not array.spec.problem
        }
        self._all = fields
        self.marked, self.ends = functools.cache(self._marked), functools.cache(self._ends)

    def _lengths_of(self, *roles: str) -> list[int]:
        return [length for name, length in self.lengths.items() if self.roles[name] in roles]

    def _count_steps(self) -> int:
        """Count the steps by the actions and rewards, since observations may have more rows."""
        if self._stepping:
            return usual_length(self._stepping + [n for n in self._lengths_of("flag") if n in self._stepping])
        longest = max(self.lengths.values(), default=0)
        long = [length for length in self.lengths.values() if 2 * length > longest]
        # A goal or a start pose may lie among the observations, and a point cloud beside them.
        likely = [n for name, n in self.lengths.items() if likely_role(name, self.given) in CORE_ROLES]
        known = self._lengths_of(*CORE_ROLES) or likely
        return min([n for n in known if 2 * n > max(known)] or long, default=0)

    @property
    def has_final_row(self) -> bool:
        return bool(self._stepping) and self.steps > 1 and self.steps + 1 in self.lengths.values()

    @property
    def has_extra_rows(self) -> bool:
        return any(self.lengths[name] != self.steps for name in self.core if name in self.per_step)

    def column(self, name: str, rows: int | None = None) -> NDArray[Any]:
        """Return the first values of a column, or all."""
        return self.store.read(self.fields[name], 0, min(self.lengths[name], rows or self.steps)).ravel()

    def _marked(self, rule: str) -> Ints:
        return marked_ends(self.store, self._all, rule, self.steps, range(self.steps), self.given)

    def _ends(self, rule: str) -> frozenset[int]:
        return frozenset([*self.marked(rule).tolist(), self.steps])

    def unexplained(self, rule: str) -> list[str]:
        """Return the arrays that should have a row a step, but whose lengths the rule does not explain."""
        odd = self._out_of_step()
        markers = {term.argument for term in parse_rule(rule) if term.kind not in TABLES}
        if not odd or not markers.isdisjoint(odd):
            return odd
        episodes = len(self.ends(rule))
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
            """Return whether it is short and others of its role are not, as `obs/goal` beside `obs/pos`."""
            return bool(self.core) and name not in self.per_step and self.roles[name] in filled

        return [
            name
            for name in known
            if self.lengths[name] != self.steps and not self.fields[name].spec.problem and not is_aside(name)
        ]

    @functools.cached_property
    def state(self) -> str | None:
        return motion.state_among(self.fields, self.steps, self.given)

    @functools.cached_property
    def pairs(self) -> list[motion.Pair]:
        at_steps = {name: array for name, array in self.fields.items() if self.lengths[name] == self.steps}
        return motion.pairs_of_observations(at_steps, self.given)

    def motion_at(self, ends: frozenset[int]) -> motion.Motion | None:
        """Return how the state moves over these ends and between them, if there is a state."""
        rows = np.array(sorted(ends), np.int64)
        return motion.motion_at(self.store, self.fields[self.state], rows) if self.state else None
