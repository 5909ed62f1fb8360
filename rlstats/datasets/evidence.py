"""Where the episodes of flat arrays end. Names are hints; lengths and values are the evidence.

Every array that could mark ends proposes a split, and one that leaves the length of some per-step array
unexplained is dropped.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlstats.datasets.assumptions import Assumption, Guess
from rlstats.datasets.boundaries import TABLES, ends_listed, marked_ends, parse_rule, tables_of_ends
from rlstats.datasets.roles import CORE_ROLES, GivenRoles, given_role, hints_in, role_of, signal_of
from rlstats.errors import some
from rlstats.storage.base import Array, Store

# Per-step markers are compared over this many rows.
_LOOKED_AT = 1 << 20
D4RL_STATIC = ("metadata/", "virtual/")
_TABLE_HINTS = {
    "lengths": {"length"},
    "offsets": {"start"},
    "ends": {"end", "start", "terminal"},
    "lasts": {"end", "terminal"},
}


class Split(NamedTuple):
    rule: str
    steps: int
    named: bool
    """Whether the name of its field agrees with what the values say."""


def flag_rule(fields: Mapping[str, Array], given: GivenRoles = ()) -> str:
    """By names alone. A scalar, such as `timeout = 1000`, is no flag."""
    signals = {
        name: signal_of(name, given)
        for name, array in fields.items()
        if array.spec.shape or array.spec.problem
    }
    signals = {name: signal for name, signal in signals.items() if signal and not name.startswith("next.")}
    ends = sorted(name for name, signal in signals.items() if signal != "start")
    return "+".join(ends or [f"starts:{name}" for name in signals]) or "none"


def guess_flat(store: Store, fields: Mapping[str, Array], given: GivenRoles, fallback: str) -> Guess:
    """`fallback` is the layout that the names alone suggest. It stays if the evidence adds nothing."""
    evidence = _Evidence(store, fields, given)
    by_name = flag_rule(evidence.per_step, given)
    proposed = dict.fromkeys(evidence.proposals(by_name))
    tables = {name for split in proposed for name in tables_of_ends(split.rule)}
    splits = [split for split in proposed if tables.issuperset(evidence.unexplained(split))]
    usual = Split(by_name, evidence.steps, True)
    unexplained = evidence.unexplained(usual)
    if by_name != "none" and not unexplained:
        # Flags often mark true terminations only, and leave the other ends to a counter or a table.
        finer = [s for s in splits if s.named and evidence.ends(s) > evidence.ends(usual)]
        others = [s for s in splits if s.named and evidence.ends(s) != evidence.ends(usual)]
        if not finer:
            doubts = [
                f"{by_name} and {s.rule} end the episodes in different places, and the first was taken. "
                f"For the other, pass --episode-ends {s.rule}"
                for s in others
            ]
            stays = fallback == "d4rl" and by_name == flag_rule(fields)
            return Guess(
                fallback if stays else "flat",
                None,
                by_name,
                usual.steps,
                tuple(Assumption(text, "doubt") for text in doubts),
            )
        splits = finer
    best = [split for split in splits if split.named] or splits
    finest = max(best, key=lambda split: len(evidence.ends(split)), default=None)
    if finest and all(evidence.ends(split) <= evidence.ends(finest) for split in best):
        said = f"episodes end by {finest.rule}, which accounts for the lengths of all per-step arrays"
        return Guess("flat", None, finest.rule, finest.steps, (Assumption(said),))
    if best:
        options = " or ".join(f"--episode-ends {split.rule}" for split in best)
        weight: Any = "ambiguous" if best[0].named or fallback != "plain" or evidence.core else "doubt"
        return Guess(
            fallback,
            assumptions=(Assumption(f"its episodes can be cut in ways that differ. Pass {options}", weight),),
        )
    if unexplained:
        lengths = some(f"{name} has {evidence.lengths[name]:,} rows" for name in unexplained)
        text = (
            f"{lengths}, which no way of cutting its {usual.steps:,} steps into episodes explains. "
            f"Repair the file, "
            "say where episodes end with --episode-ends, or count every stored row with --layout plain"
        )
        return Guess(fallback, assumptions=(Assumption(text, "doubt" if fallback == "plain" else "unclear"),))
    stepped = fallback == "d4rl" and flag_rule(fields) != "none"
    if stepped or (fallback == "plain" and evidence.has_final_row):
        return Guess(
            "flat",
            None,
            None,
            usual.steps,
            (Assumption("nothing ends episodes within a file, so each file is one"),),
        )
    return Guess(fallback)


class _Evidence:
    def __init__(self, store: Store, fields: Mapping[str, Array], given: GivenRoles) -> None:
        self._store, self._given = store, given
        self._roles = {name: role_of(name, given) for name in fields}
        self._fields = {
            name: array
            for name, array in fields.items()
            if array.spec.shape and not name.startswith(D4RL_STATIC) and self._roles[name] != "metadata"
        }
        self.lengths = {name: array.spec.shape[0] for name, array in self._fields.items()}
        self.core = [name for name in self._fields if self._roles[name] in CORE_ROLES]
        stepping = [name for name in self.core if self._roles[name] in ("action", "reward")]
        counts = [self.lengths[name] for name in stepping or self.core] or [
            n for n in self.lengths.values() if 2 * n > max(self.lengths.values())
        ]
        self.steps = usual_length(counts) if stepping else min(counts, default=0)
        self.has_final_row = (
            self.steps > 1 and any(n == self.steps + 1 for n in self.lengths.values()) and bool(stepping)
        )
        self.per_step = {
            name: a
            for name, a in fields.items()
            if a.spec.problem or 2 * self.lengths.get(name, 0) > self.steps
        }
        """Or meant to be. Whatever is far shorter is a table of episodes."""
        self.ends = functools.cache(self._ends)

    def proposals(self, by_name: str) -> Iterator[Split]:
        taken = {term.argument for term in parse_rule(by_name)}
        for name, (_, spec, _) in self._fields.items():
            if (
                spec.problem
                or not spec.numeric
                or math.prod(spec.shape[1:]) != 1
                or name in (*self.core, *taken)
                or given_role(name, self._given)
            ):
                continue
            if name not in self.per_step and 0 < spec.shape[0] <= _LOOKED_AT * 64:
                yield from self._from_table(name)
            elif spec.shape[0] == self.steps > 2 and (
                by_name == "none" or "episode" in hints_in(name) or name == "step_type"
            ):
                yield from self._from_column(name)

    def _from_table(self, name: str) -> Iterator[Split]:
        table, steps = self._store.read_whole(self._fields[name]).ravel(), self.steps
        hints = hints_in(name)
        if table.dtype.kind == "b" or not np.all(
            (table >= 0) & (table <= steps) & (table == np.floor(table))
        ):
            return
        for kind, words in _TABLE_HINTS.items():
            ends, named = ends_listed(table, kind), bool(hints & words)
            lengths = np.diff(ends[ends > 0] if kind == "offsets" else ends, prepend=0)
            if np.any(np.diff(ends) < 1) or not len(lengths) or lengths.min() < 1:
                continue
            if kind == "offsets":
                # Any ascending numbers would do, so more must speak for them.
                finals = steps + len(lengths) + 1 in self.lengths.values()
                plausible = table[0] == 0 and lengths.max() > 1 and steps - ends[-1] <= 4 * lengths.max()
                holds = ends[-1] < steps + (table[0] == 0) and (named or finals or plausible)
            else:
                holds = ends[-1] == steps and (named or len(ends) > 1)
            if holds:
                yield Split(f"{kind}:{name}", steps, named)
        if "start" in hints and table.tolist() == [0]:
            yield Split(f"offsets:{name}", steps, True)

    @np.errstate(invalid="ignore")
    def _from_column(self, name: str) -> Iterator[Split]:
        array, steps, hints = self._fields[name], self.steps, hints_in(name)
        if np.any(self._store.read(array, 0, min(steps, 64)) % 1):  # Most columns of floats end here.
            return
        values = self._store.read(array, 0, min(steps, _LOOKED_AT)).ravel().astype(np.float64)
        if not np.all(np.isfinite(values) & (values == np.floor(values))):
            return
        changes = np.diff(values)
        runs = np.count_nonzero(changes) + 1
        binary = bool(np.isin(values, (0, 1)).all())
        if name == "step_type" or (
            not binary and not values[0] and np.all((changes == 1) | (values[1:] == 0)) and changes.min() < 0
        ):
            yield Split(f"restarts:{name}", steps, name == "step_type")
        elif (
            "episode" in hints
            and not hints & {"start", "end", "length", "terminal", "reward"}
            and len(np.unique(values)) == runs
        ):
            if 2 * runs <= len(values):
                yield Split(f"ids:{name}", steps, True)
        elif binary and values.any() and runs > 1:
            # A gripper or a contact stays set for a while, and a boundary does not.
            sparse = (
                3 * np.count_nonzero(values[1:] * values[:-1]) <= values.sum()
                and 2 * values.sum() <= len(values)
                and values.sum() > 1
            )
            closes = bool(self._store.read(array, steps - 1, steps).any())
            if hints & {"terminal", "timeout", "end"} and "/" not in name:
                yield Split(self._named_ends(), steps, True)
            elif "start" in hints and values[0]:
                yield Split(f"starts:{name}", steps, True)
            elif sparse and not self._roles[name]:
                yield from [Split(name, steps, False)] * closes + [
                    Split(f"starts:{name}", steps, False)
                ] * bool(values[0])
        elif (
            array.spec.dtype.kind in "iu"
            and 2 < runs <= len(values) / 2
            and np.isin(changes, (0, 1)).all()
            and values[0] in (0, 1)
        ):
            yield Split(f"ids:{name}", steps, False)

    def _named_ends(self) -> str:
        """Terminations and truncations under unusual names end episodes together."""
        return "+".join(
            name
            for name, array in self._fields.items()
            if hints_in(name) & {"terminal", "timeout", "end"}
            and "/" not in name
            and math.prod(array.spec.shape) == self.steps == array.spec.shape[0]
            and array.spec.numeric
            and np.isin(self._store.read(array, 0, min(self.steps, _LOOKED_AT)), (0, 1)).all()
        )

    def _ends(self, split: Split, rows: int = _LOOKED_AT) -> frozenset[int]:
        marked = marked_ends(
            self._store, self._fields, split.rule, split.steps, range(min(split.steps, rows))
        )
        return frozenset([*marked.tolist(), split.steps])

    def unexplained(self, split: Split) -> list[str]:
        """The arrays that look per step, and have neither a row a step nor a final observation besides."""
        steps = split.steps
        meant = (
            [n for n in self._fields if n in self.core or signal_of(n, self._given)]
            if split.named or self.core
            else list(self._fields)
        )
        roles_in_order = {self._roles[name] for name in meant if name in self.per_step}
        odd = [
            name
            for name in meant
            if self.lengths[name] != steps
            and not self._fields[name].spec.problem
            and (name in self.per_step or self._roles[name] not in roles_in_order or not self.core)
        ]
        if not odd or any(term.argument in odd for term in parse_rule(split.rule) if term.kind not in TABLES):
            return odd
        count = len(self.ends(split, steps))
        finals = (steps + count, steps + 1)
        return [
            name
            for name in odd
            if not (self.lengths[name] in finals and self._roles[name] in (None, "observation", "info"))
            and not (self.lengths[name] == count and self._roles[name] not in ("observation", "action"))
        ]


def usual_length(lengths: Sequence[int]) -> int:
    """The commonest, and of those the shortest that is not 0."""
    return collections.Counter(sorted(lengths, key=lambda n: n or math.inf)).most_common(1)[0][0]
