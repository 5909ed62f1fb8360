"""What each episode's last row is, and which fields are stored one row late.

Many writers store a row for each observation, the final one too. That leaves one action and one reward of
each episode blank: the last in RLDS, and the first in Dreamer. The fields are then read without that row, so
that every command sees T steps and T+1 observations.
"""

from __future__ import annotations

import functools
import hashlib
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.description import FINAL_OBSERVATION, STEP, Choice, Description, Fact, Facts, Question
from rlstats.datasets.steps import StepReader
from rlstats.datasets.stream import Stream
from rlstats.datasets.views import is_blank
from rlstats.describe.conventions import TIME_STEP_FIELDS, is_ogbench
from rlstats.describe.evidence import cached_by_key
from rlstats.errors import RlstatsError

FIRST, LAST = 0, 1
_SPARE_ROW = ("last", "first")
# Blank rows are taken for chance unless that is less likely than this.
_CHANCE = 1e-4
_WORTH_KEEPING_EPISODES, _FEWEST_AGAINST_D4RL = 200, 3


class Alignment(NamedTuple):
    last_row: str
    actions: int = 0
    rewards: int = 0
    """Each is 1 if that field is stored one row late."""


STEPS, LAST_BLANK = Alignment(STEP), Alignment(FINAL_OBSERVATION)
REWARDS_LATE, BOTH_LATE = Alignment(FINAL_OBSERVATION, 0, 1), Alignment(FINAL_OBSERVATION, 1, 1)


class Verdict(NamedTuple):
    choices: list[Alignment]
    """One if it is settled, and else the likeliest first."""
    because: str


def align(dataset: Dataset) -> None:
    """Decide the facts, and set the episodes and the fields by them."""
    if not dataset.has_episodes:
        return
    verdicts = [(said, _judge(dataset, said, episodes)) for said, episodes in dataset.described_apart()]
    said, verdict = max(verdicts, key=lambda pair: len(pair[1].choices))
    if len(verdict.choices) > 1:
        choices = [_as_choice(dataset, one) for one in verdict.choices]
        dataset.facts["last_row"] = Question(verdict.because, choices, spoils_rows=True)
        return
    if other := next((own for _, own in verdicts if own.choices != verdict.choices), None):
        raise RlstatsError(
            f"the datasets {dataset.name} store their steps differently: in one, "
            f"{verdict.because or 'as stated'}, and in another, {other.because or 'as stated'}. Fit each "
            "alone and merge the statistics, or give each a Loader and mix those."
        )
    (alignment,) = verdict.choices
    is_final = alignment.last_row == FINAL_OBSERVATION
    facts: Facts = {"last_row": Fact(alignment.last_row, "" if said.last_row else verdict.because, is_final)}
    for name, field in dataset.fields.items():
        stated = said.about(name, "offset")
        offset = _offset(field, alignment, _resets_late(dataset)) if is_final else None
        if stated is not None and field.per_step and (is_final or field.final_rows):
            offset, facts[name, "offset"] = stated, Fact(stated)
        elif stated:
            raise RlstatsError(
                f"{dataset.name}: {name} cannot be stored one row late, since it has no more rows than "
                f"steps. Leave out its offset, or pass --last-row {FINAL_OBSERVATION}."
            )
        elif field.final_rows and field.role == "reward":
            facts[name, "offset"] = fact = _of_extra_reward(dataset, field)
            offset = fact.answer if isinstance(fact, Fact) else None
        elif offset is not None and field.role in ("action", "reward"):
            facts[name, "offset"] = Fact(offset, f"its {_SPARE_ROW[offset]} row belongs to no step")
        if offset is not None:
            lengths = np.maximum(field.lengths - dataset.part_episodes[field.parts], 0)
            dataset.fields[name] = replace(field, lengths=lengths, final_rows=0, blank_rows=1, offset=offset)
        elif is_final and field.per_step:
            dataset.fields[name] = replace(field, final_rows=1)
    dataset.facts |= facts
    if is_final:
        table = dataset.episodes
        earlier = np.arange(len(table)) - table.part.searchsorted(table.part)
        dataset.episodes = replace(table, start=table.start - earlier, length=np.maximum(table.length - 1, 0))
        dataset.part_steps = np.maximum(dataset.part_steps - dataset.part_episodes, 0)


def _resets_late(dataset: Dataset) -> bool:
    """Return whether a row for the final observation follows each flag, as Gymnasium's vectors have it."""
    return "before:" in str(dataset.answer("episode_ends"))


def _offset(field: Field, alignment: Alignment, resets_late: bool) -> int | None:
    """Return None for a field that has a value for the final observation too."""
    if not field.per_step:
        return None
    if field.role == "reward" or field.name == "discount":
        return alignment.rewards
    if field.role == "flag":  # An end flag lies with the observation that a step leads to.
        return int(field.signal != "start" and not resets_late)
    return {"action": alignment.actions, "next_observation": 0}.get(field.role)


def _as_choice(dataset: Dataset, alignment: Alignment) -> Choice:
    late = {"action": alignment.actions, "reward": alignment.rewards} if alignment != STEPS else {}
    offsets = {(field.name, "offset"): late[role] for role in late for field in dataset.with_role(role)}
    return {"last_row": alignment.last_row, **offsets}


def _of_extra_reward(dataset: Dataset, field: Field) -> Fact | Question:
    rewards = BlankRows(dataset, [field], np.arange(len(dataset.episodes)))
    first, last = rewards.are_all(FIRST), rewards.are_all(LAST)
    if first != last or rewards.are_all_blank:
        return Fact(int(first), f"each episode has a reward too many, and the {_SPARE_ROW[first]} is blank")
    doubt = f"each episode has a row of {field.name} too many, and either its first or its last is no step's"
    return Question(doubt, [{(field.name, "offset"): offset} for offset in (1, 0)], spoils_rows=True)


def _judge(dataset: Dataset, said: Description, episodes: Ints) -> Verdict:
    if any(field.final_rows for field in dataset.with_role("observation")):
        return Verdict([STEPS], "the observations have a row more than the steps")
    if said.last_row == STEP:
        return Verdict([STEPS], "")
    shown = _by_names(dataset, episodes) or _by_values(dataset, episodes)
    if not said.last_row and not any(offset for _, offset in said.by_pattern("offset")):
        return shown
    # The user has stated a final observation. The values may still show which fields are late.
    actions, rewards = (
        {said.about(field.name, "offset") for field in dataset.with_role(role)} - {None}
        for role in ("action", "reward")
    )
    fitting = [
        one for one in shown.choices if one != STEPS and actions <= {one.actions} and rewards <= {one.rewards}
    ]
    if fitting:
        return Verdict(fitting, shown.because)
    return Verdict([Alignment(FINAL_OBSERVATION, int(any(actions)), int(any(rewards)))], "")


def _by_names(dataset: Dataset, episodes: Ints) -> Verdict | None:
    fields, table = dataset.fields, dataset.episodes
    if _resets_late(dataset):
        return Verdict([LAST_BLANK], "the row after each flag only resets the environment")
    if dataset.with_role("next_observation"):
        return Verdict([STEPS], "each row has its own next observation")
    if not fields.keys().isdisjoint(TIME_STEP_FIELDS) and dataset.layout.name != "lerobot":
        return None
    is_by_terminals = dataset.answer("episode_ends") == "terminals" and table.finished[episodes].all()
    if is_by_terminals and is_ogbench(dataset, episodes):
        return Verdict([LAST_BLANK], "the arrays are OGBench's, whose `terminals` marks the last of T+1 rows")
    if dataset.layout.holds_only_steps:
        return Verdict([STEPS], f"{dataset.layout.owner} stores one row a step")
    is_d4rl = dataset.layout.name == "d4rl" and any(field.signal == "timeout" for field in fields.values())
    # A fit reads the rewards anyway, so this spares it the actions. One blank row or two outweigh no name.
    rewards = BlankRows(dataset, dataset.with_role("reward"), episodes)
    if is_d4rl and (len(episodes) < _FEWEST_AGAINST_D4RL or not any(rewards.opens_blank)):
        return Verdict([STEPS], "D4RL stores one row a step")
    return None


def _by_values(dataset: Dataset, episodes: Ints) -> Verdict:
    actions, rewards = (
        BlankRows(dataset, dataset.with_role(role), episodes) for role in ("action", "reward")
    )
    is_named = not dataset.fields.keys().isdisjoint(TIME_STEP_FIELDS)
    # RLDS's robots often start at rest, and its specification has nothing late.
    may_be_late = dataset.layout.name != "rlds"
    doubts = [_with_last_action_blank(actions, rewards, is_named)] if actions.show(LAST, is_named) else []
    if may_be_late and actions.show(FIRST, is_named):
        doubts += filter(None, [_with_first_action_blank(actions, rewards, is_named)])
    if settled := [one for one in doubts if len(one.choices) == 1]:
        return settled[0]
    if doubts:
        late = [REWARDS_LATE] if rewards.are_all(FIRST) and not rewards.are_all_blank else []
        choices = [choice for one in doubts for choice in one.choices]
        return Verdict(list(dict.fromkeys([*choices, *late])), doubts[0].because)
    return _by_rewards(dataset, actions, rewards, may_be_late and is_named)


def _with_last_action_blank(actions: BlankRows, rewards: BlankRows, is_named: bool) -> Verdict:
    seen, chance = "each episode's last action is blank", actions.chance(LAST)
    if rewards.fields and not rewards.are_all(LAST):
        alignment, seen = REWARDS_LATE, f"{seen}, while its last reward is that of arriving there"
        is_sure = chance < _CHANCE and (is_named or actions.are_nan(LAST))
    else:
        # A robot that is told to stop has a last action of 0 too, so a second sign is needed.
        has_a_sign = is_named or bool(rewards.fields) or actions.are_nan(LAST)
        alignment, is_sure = LAST_BLANK, has_a_sign and chance * rewards.chance(LAST) < _CHANCE
    if is_sure:
        return Verdict([alignment], seen)
    return Verdict([alignment, STEPS], f"{seen}, so that row may be only a final observation, or a real step")


def _with_first_action_blank(actions: BlankRows, rewards: BlankRows, is_named: bool) -> Verdict | None:
    is_nan = actions.are_nan(FIRST)
    if rewards.fields and not rewards.are_all(FIRST) and not is_nan:
        return None
    seen, by_rewards = "each episode's first action and reward are blank", rewards.chance(FIRST)
    if is_nan or (actions.chance(FIRST) * by_rewards < _CHANCE and (is_named or by_rewards < _CHANCE)):
        return Verdict([BOTH_LATE], f"{seen}, as where Dreamer stores them with the observation they led to")
    doubt = f"{seen}, so they may be stored one row late, as Dreamer does, or the episodes may start at rest"
    return Verdict([BOTH_LATE, STEPS] if is_named else [STEPS, BOTH_LATE], doubt)


def _by_rewards(dataset: Dataset, actions: BlankRows, rewards: BlankRows, may_be_late: bool) -> Verdict:
    """Judge episodes whose actions are real at both ends, or absent."""
    if rewards.are_nan(FIRST):
        return Verdict([REWARDS_LATE], "each episode's first reward is NaN")
    if rewards.are_nan(LAST):
        return Verdict([LAST_BLANK], "each episode's last reward is NaN")
    marks_last = not dataset.fields.keys().isdisjoint(("is_last", "step_type"))
    if marks_last and (rewards.are_all(LAST) or not rewards.fields):
        if not (actions.fields and (not rewards.fields or rewards.are_all_blank)):
            return Verdict([LAST_BLANK], "no episode's last row has a reward, as RLDS specifies")
    elif (
        may_be_late
        and rewards.are_all(FIRST)
        and ("step_type" in dataset.fields or rewards.chance(FIRST) < _CHANCE)
    ):
        return Verdict([REWARDS_LATE], "each episode's first reward is blank, as in dm_env and Dreamer")
    return Verdict([STEPS], "the first and last rows hold real actions")


class BlankRows:
    """Which rows of some fields hold nothing but 0 or NaN. One episode can refute; only all can show."""

    def __init__(self, dataset: Dataset, fields: list[Field], episodes: Ints) -> None:
        table = dataset.episodes
        self._dataset, self._episodes = dataset, episodes[table.length[episodes] > 0]
        self.fields = [field for field in fields if field.kind == "numeric" and not field.problem]
        # A file that is one episode ends there, whether or not a flag says so.
        self._finished = table.finished | (dataset.part_episodes[table.part] == 1)

    def are_all(self, edge: int) -> bool:
        """Return whether the first or last row of every episode is blank. An unfinished one has no last."""
        count = np.count_nonzero(self._finished[self._episodes]) if edge else len(self._episodes)
        return bool(count and self.opens_blank[edge] and self._counts[edge, 0] == count)

    @functools.cached_property
    def opens_blank(self) -> list[bool]:
        """Whether the first and the last row of the first episode are blank."""
        blank, episode = [bool(self.fields)] * 2, self._episodes[:1]
        for field in self.fields:
            reader = StepReader(Stream(self._dataset, field, episode))
            if not reader.stream.rows:
                return [False, False]
            try:
                edges = reader.take(episode.repeat(2), np.array([0, reader.stream.rows]))
            except RlstatsError:  # It is damaged, which whoever reads it will say.
                return [False, False]
            blank = (is_blank(edges.reshape(2, -1)) & blank).tolist()
        return blank

    @functools.cached_property
    def _counts(self) -> Floats:
        """For the first rows, the last, their neighbours and the inner rows: the blank, the NaN and all."""
        dataset, own = self._dataset, self._episodes
        stamps = [source.fingerprint.stamp for source in dataset.sources if source.fingerprint]
        if len(own) < _WORTH_KEEPING_EPISODES or not stamps:
            return self._count()
        cuts = hashlib.sha256(
            np.r_[own, dataset.episodes.length[own], self._finished[own]].tobytes()
        ).digest()
        subject = [field.name for field in self.fields], dataset.layout.name, cuts
        return cached_by_key(subject, "blank rows", stamps, self._count)

    def _count(self) -> Floats:
        streams = [Stream(self._dataset, field, self._episodes) for field in self.fields]
        bounds, counts = streams[0].bounds, np.zeros((5, 3))
        if any(not np.array_equal(stream.bounds, bounds) for stream in streams):
            return counts
        finished = self._finished[streams[0].episodes]
        for start, stop in zip(streams[0].cuts[:-1].tolist(), streams[0].cuts[1:].tolist(), strict=True):
            try:
                values = np.hstack([stream.read(start, stop).reshape(stop - start, -1) for stream in streams])
            except RlstatsError as error:
                remedy = "To go on without it, pass a description that states last_row."
                raise RlstatsError(f"{error} {remedy}") from None
            rows = np.arange(start, stop)
            episode = bounds.searchsorted(rows, "right") - 1
            before, after = rows - bounds[episode], bounds[episode + 1] - 1 - rows
            inner = (before > 0) & (after > 0)
            edges = before == 0, (after == 0) & finished[episode]
            places = *edges, inner & (before == 1), inner & (after == 1), inner
            kinds = [is_blank(values), (values != values).all(axis=1), np.ones(len(rows), bool)]
            counts += [[np.count_nonzero(place & kind) for kind in kinds] for place in places]
        return counts

    def are_nan(self, edge: int) -> bool:
        return self.are_all(edge) and bool(self._counts[edge, 1] == self._counts[edge, 2])

    @property
    def are_all_blank(self) -> bool:
        return self.are_all(FIRST) and self.are_all(LAST) and bool(self._counts[-1, 0] == self._counts[-1, 2])

    @property
    def _are_floats(self) -> bool:
        return any(field.dtype.kind == "f" for field in self.fields)

    def show(self, edge: int, is_named: bool) -> bool:
        """Return whether blank rows at this edge are worth a thought. Without names, only unique ones are."""
        if not self.are_all(edge):
            return False
        if self.are_nan(edge) or is_named:
            return True
        return self._are_floats and not self.are_all_blank and not self._counts[-1, 0]

    def chance(self, edge: int) -> float:
        """Return how likely it is that real values would all be blank at this edge."""
        if not self.are_all(edge):
            return 1.0
        if self.are_nan(edge):
            return 0.0
        # Any whole number may be 0, even if none of the other rows is.
        unseen = 0 if self._are_floats and self._counts[-1, 2] else 1
        share = max((blank + unseen) / (rows + unseen) for blank, _, rows in self._counts[[2 + edge, -1]])
        is_sparse = 2 * share > 1 and self.fields[0].role == "reward"
        return 1.0 if is_sparse else math.pow(share, self._counts[edge, 2])
