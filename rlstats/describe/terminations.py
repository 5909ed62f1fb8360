"""Which steps terminate, so that no value is bootstrapped, and which only ran out of time."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import FINAL_OBSERVATION, Description
from rlstats.datasets.facts import Fact, Question
from rlstats.datasets.field import Field
from rlstats.datasets.stream import Stream
from rlstats.datasets.terminations import NONE, Terminations, fields_in
from rlstats.describe.conventions import BOOTSTRAP_MASKS, FLAGS, is_ogbench
from rlstats.errors import RlstatsError, counted

# Episodes that pile up at one length are taken for chance unless that is less likely than this.
_CHANCE = 1e-4
# Time limits are nearly always multiples of this.
_ROUND_STEPS = 50


class Endings(NamedTuple):
    """Of the episodes that share a description."""

    episodes: Ints
    terminations: Fact
    time_limit: Fact | Question


def describe_endings(dataset: Dataset) -> list[Endings]:
    found = []
    for said, episodes in dataset.described_apart():
        rule = said.answers.get("terminations")
        fact = Fact(rule) if rule else _by_names(dataset, episodes)
        found.append(Endings(episodes, fact, _time_limit(dataset, said, episodes, fact.answer)))
    return found


def terminations_of(dataset: Dataset) -> list[Terminations]:
    """Return one for each set of episodes that share a description, or ask."""
    found = []
    for episodes, rule, limit in describe_endings(dataset):
        if isinstance(limit, Question):
            raise dataset.ask(limit, "the terminals and discounts of transitions")
        found.append(Terminations(dataset, episodes, rule.answer, limit.answer))
    return found


def _signalling(dataset: Dataset, signal: str) -> list[Field]:
    return [field for field in dataset.fields.values() if field.signal == signal]


def _by_names(dataset: Dataset, episodes: Ints) -> Fact:
    fields, is_final = dataset.fields, dataset.answer("last_row") == FINAL_OBSERVATION
    is_stated = any(role == "terminal" for source in dataset.sources for _, role in source.said.roles)
    if not is_stated:
        if is_final and is_ogbench(dataset, episodes):
            return Fact(NONE, "nothing terminates in OGBench")
        for name in BOOTSTRAP_MASKS:
            if name in fields and _is_a_bootstrap_mask(dataset, fields[name]):
                return Fact(f"zeros:{name}", f"{name} is 0 where the value is not bootstrapped, as in jaxrl")
    for signal in ("terminal", "alive", "done"):
        if flags := _signalling(dataset, signal):
            marks_starts = f"starts:{flags[0].name}" in str(dataset.answer("episode_ends")).split("+")
            way = "zeros:" if signal == "alive" else "starts:" if marks_starts else ""
            way = "last:" if dataset.layout.name == "d3rlpy-v1" else way
            known = FLAGS.get(flags[0].name.lower().removeprefix("next."))
            why = f"that is what it means in {known.source}" if known else "that is its role"
            return Fact("+".join(way + flag.name for flag in flags), why)
    if "discount" in fields and fields["discount"].per_step and is_final:
        return Fact("zeros:discount", "a discount of 0 is dm_env's only sign of one")
    for term in str(dataset.answer("episode_ends")).split("+"):
        if term.startswith("zeros:"):
            return Fact(term, "it is 0 at the ends of episodes")
    return Fact(NONE, "no field marks one")


def _is_a_bootstrap_mask(dataset: Dataset, field: Field) -> bool:
    """A mask of the same name may instead say which rows are real, or which actions are allowed."""
    is_a_column = field.per_step and field.kind == "numeric" and math.prod(field.row_shape) == 1
    has_flags = any(other.signal for other in dataset.fields.values())
    if (
        not is_a_column
        or field.problem
        or (dataset.answer("padding") not in (None, "none") and field.name == "mask")
    ):
        return False
    if dataset.answer("padding") == f"mask:{field.name}" or not has_flags or not dataset.with_role("reward"):
        return False
    stream = Stream(dataset, field)
    values = {*np.unique(stream.read(0, stream.rows)).tolist()}
    return values <= {0, 1} and (field.name == "masks" or 0 in values)


def _time_limit(dataset: Dataset, said: Description, episodes: Ints, rule: str) -> Fact | Question:
    table, stated = dataset.episodes, said.answers.get("time_limit")
    if (
        isinstance(stated, int)
        and dataset.has_episodes
        and (longest := table.length[episodes].max()) > stated
    ):
        raise RlstatsError(
            f"{dataset.name} has an episode of {longest:,} steps, which a time limit of {stated:,} would "
            "have ended. Correct the time limit, or cut the episodes there with --episode-ends "
            f"every:{stated}."
        )
    if stated:
        return Fact(stated)
    flags = fields_in(dataset, rule)
    is_done = any(flag.signal == "done" for flag in flags)
    timeouts = [flag for flag in _signalling(dataset, "timeout") if flag.per_step and flag not in flags]
    if is_done and timeouts:
        return Fact(timeouts[0].name, f"a done with {timeouts[0].name} set is no termination")
    if rule == NONE or not dataset.has_steps or dataset.layout.holds_only_steps or timeouts:
        return Fact(NONE, "this flag is not used for time limits")
    if not is_done and not all(flag.name.lower() in ("terminals", "terminal") for flag in flags):
        return Fact(NONE, "this flag is not used for time limits")
    episodes = episodes[table.length[episodes] > 0]
    terminated = Terminations(dataset, episodes, rule, NONE).at_last_steps()
    lengths = table.length[episodes]
    longest = int(lengths.max(initial=0))
    if not len(episodes) or not terminated[lengths == longest].all():
        return Fact(NONE, "the flag is not set on all of the longest episodes, so it marks no time limit")
    count, shorter = (
        int(np.count_nonzero(lengths == longest)),
        lengths[(lengths < longest) & table.finished[episodes]],
    )
    seen = f"{count:,} of {counted(len(lengths), 'episode')} end after {longest:,} steps"
    if len(shorter) and _chance_of_a_pile(count, longest - shorter) < _CHANCE:
        return Fact(longest, f"{seen} and none later, so those ran out of time", True)
    if is_done and (count > 1 or not len(shorter) or longest % _ROUND_STEPS == 0):
        doubt = f"{seen} and none later, so {rule} may mark a time limit there, or true terminations"
        return Question(doubt, [{"time_limit": longest}, {"time_limit": NONE}])
    return Fact(NONE, "the episodes do not pile up at a longest length")


def _chance_of_a_pile(count: int, gaps: Ints) -> float:
    """Bound the chance that so many episodes share the longest length, if nearby lengths were as likely.

    `gaps` say by how many steps each of the other episodes is shorter.
    """
    widths, within = np.unique(gaps, return_counts=True)
    others, rest = count - 1, np.cumsum(within).tolist()
    logs = [
        math.lgamma(others + n + 1)
        - math.lgamma(others + 1)
        - math.lgamma(n + 1)
        - others * math.log(width + 1)
        for width, n in zip(widths.tolist(), rest, strict=True)
    ]
    # An episode or two just below the limit say little of how lengths are spread.
    return math.exp(min(0.0, float(np.median(logs))))
