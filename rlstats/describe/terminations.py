"""Which steps terminate, so that no value is bootstrapped, and which only ran out of time."""

from __future__ import annotations

import math

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.description import FINAL_OBSERVATION, Description, Fact, Question
from rlstats.datasets.steps import NONE, Terminations, fields_in, is_scalar, words_of
from rlstats.datasets.stream import Stream
from rlstats.describe.boundaries import parse_rule
from rlstats.describe.conventions import BOOTSTRAP_MASKS, FLAGS, hinted_signal, hints_in, is_ogbench
from rlstats.errors import RlstatsError, counted

# Episodes that pile up at one length are taken for chance unless that is less likely than this.
_CHANCE = 1e-4
# Time limits are nearly always multiples of this.
_ROUND_STEPS = 50
_NEEDED_FOR = "the terminals and discounts of transitions"


def describe_endings(dataset: Dataset) -> list[tuple[Ints, Fact | Question, Fact | Question]]:
    """Return each set of episodes that share a description, with its terminations and its time limit."""
    found, dataset = [], dataset.untrimmed
    for said, episodes in dataset.described_apart():
        rule = said.answers.get("terminations")
        fact = Fact(rule) if rule else _by_names(dataset, episodes)
        limit = _time_limit(dataset, said, episodes, fact.answer) if isinstance(fact, Fact) else Fact(NONE)
        found.append((episodes, fact, limit))
    return found


def terminations_of(dataset: Dataset) -> list[Terminations]:
    """Return one for each set of episodes that share a description, or ask."""
    found = []
    for episodes, rule, limit in describe_endings(dataset):
        if isinstance(rule, Question):
            raise dataset.ask(rule, _NEEDED_FOR)
        if isinstance(limit, Question):
            raise dataset.ask(limit, _NEEDED_FOR)
        found.append(Terminations(dataset, episodes, rule.answer, limit.answer))
    return found


def _signalling(dataset: Dataset, signal: str) -> list[Field]:
    return [field for field in dataset.fields.values() if field.signal == signal]


def _by_names(dataset: Dataset, episodes: Ints) -> Fact | Question:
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
            marks_starts = f"starts:{flags[0].name}" in words_of(str(dataset.answer("episode_ends")), fields)
            way = "zeros:" if signal == "alive" else "starts:" if marks_starts else ""
            way = "last:" if dataset.layout.name == "d3rlpy-v1" else way
            known = FLAGS.get(flags[0].name.lower().removeprefix("next."))
            why = f"that is what it means in {known.source}" if known else "that is its role"
            return Fact("+".join(way + flag.name for flag in flags), why)
    for name in sorted(fields.keys() & {"discount", "discounts"}):
        if (is_final and fields[name].per_step) or _values_of(dataset, fields[name]) - {0}:
            return Fact(f"zeros:{name}", "a discount of 0 is dm_env's only sign of one")
    markers = {name: kind for kind, name in parse_rule(dataset.answer("episode_ends") or NONE, fields)}
    for name, field in fields.items():
        if field.signal or any(source.said.about(name, "role") for source in dataset.sources):
            continue
        hinted = None if "logged" in hints_in(name) else hinted_signal(name)
        if markers.get(name) == "zeros":
            return Fact(f"zeros:{name}", "it is 0 at the ends of episodes")
        is_unnamed = markers.get(name) == "flag" and not hints_in(name)
        if (is_unnamed or hinted not in (None, "timeout")) and _values_of(dataset, field) == {0, 1}:
            choices = [{"terminations": "zeros:" * (hinted == "alive") + name}, {"terminations": NONE}]
            return Question(f"{name} may mark terminations, but has none of their usual names", choices)
    return Fact(NONE, "no field marks one")


def _values_of(dataset: Dataset, field: Field) -> set[float]:
    """Return the distinct values of a field with one number a step, and none for any other field."""
    if not field.per_step or not is_scalar(field) or field.problem:
        return set()
    stream = Stream(dataset, field)
    return {*np.unique(stream.read(0, stream.rows)).tolist()}


def _is_a_bootstrap_mask(dataset: Dataset, field: Field) -> bool:
    """Return whether a mask marks terminations, and not which rows are real or which actions are allowed."""
    padding, has_flags = dataset.answer("padding"), any(other.signal for other in dataset.fields.values())
    is_of_padding = padding not in (None, "none") if field.name == "mask" else padding == "mask:masks"
    if is_of_padding or not has_flags or not dataset.with_role("reward"):
        return False
    values = _values_of(dataset, field)
    return values in ({0}, {0, 1}) or (values == {1} and field.name == "masks")


def _time_limit(dataset: Dataset, said: Description, episodes: Ints, rule: str) -> Fact | Question:
    table, stated = dataset.episodes, said.answers.get("time_limit")
    longest = int(table.length[episodes].max())
    if isinstance(stated, int) and dataset.has_episodes and longest > stated:
        raise RlstatsError(
            f"{dataset.name} has an episode of {longest:,} steps, which a time limit of {stated:,} would "
            "have ended. Correct the time limit, or cut the episodes there with --episode-ends "
            f"every:{stated}."
        )
    if stated:
        return Fact(stated)
    flags = fields_in(dataset, rule)
    signals = {flag.signal for flag in flags}
    timeouts = [flag.name for flag in _signalling(dataset, "timeout") if flag.per_step and flag not in flags]
    if "done" in signals and timeouts:
        return Fact(timeouts[0], f"a done with {timeouts[0]} set is no termination")
    # Many scripts store their `done` under the name `terminals`, or its opposite as `not_done` or `masks`.
    is_terminals = any(flag.name.lower() in ("terminals", "terminal") for flag in flags)
    ends_every_episode = rule.startswith("zeros:") and rule == dataset.answer("episode_ends")
    may_be_done = signals & {"done", "alive"} or is_terminals or ends_every_episode
    if not may_be_done or not dataset.has_steps or dataset.layout.holds_only_steps:
        return Fact(NONE, "this flag is not used for time limits")
    episodes = episodes[table.length[episodes] > 0]
    lengths, reader = table.length[episodes], Terminations(dataset, episodes, rule, NONE)
    at_longest = episodes[lengths == longest]
    shorter = lengths[(lengths < longest) & table.finished[episodes]]
    if not longest or not reader.among(at_longest).at_last_steps().all():
        return Fact(NONE, "some of the longest episodes end without that flag")
    count, is_round = len(at_longest), longest % _ROUND_STEPS == 0
    if timeouts:
        timed_out = Terminations(dataset, at_longest, timeouts[0], NONE).at_last_steps().all()
        # A flag for reaching a goal is set on the steps before, too.
        if count > 1 and timed_out and not reader.read(at_longest, np.full(count, longest - 2)).any():
            return Fact(timeouts[0], f"{rule} is set wherever {timeouts[0]} is")
        return Fact(NONE, f"{timeouts[0]} marks the time limits")
    seen = f"{count:,} of {counted(len(lengths), 'episode')} end after {longest:,} steps"
    if len(shorter) and _chance_of_a_pile(count, longest - shorter) < _CHANCE:
        return Fact(longest, f"{seen} and none later, so those ran out of time")
    if "done" in signals:
        is_open = count > 1 or is_round or not len(shorter)
    else:
        is_open = count > 1 and is_round and "terminations" not in said.answers
    if is_open:
        doubt = f"{seen} and none later, so {rule} may mark a time limit there, or true terminations"
        return Question(doubt, [{"time_limit": longest}, {"time_limit": NONE}])
    return Fact(NONE, "the episodes do not pile up at a longest length")


def _chance_of_a_pile(count: int, gaps: Ints) -> float:
    """Bound the chance that so many episodes share the longest length, if nearby lengths were as likely.

    `gaps` say by how many steps each of the other episodes is shorter.
    """
    widths, within = np.unique(gaps, return_counts=True)
    logs = [
        math.lgamma(count + n) - math.lgamma(count) - math.lgamma(n + 1) - (count - 1) * math.log(width + 1)
        for width, n in zip(widths.tolist(), np.cumsum(within).tolist(), strict=True)
    ]
    # An episode or two just below the limit say little of how lengths are spread.
    return math.exp(min(0.0, float(np.median(logs))))
