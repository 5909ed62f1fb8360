"""Recognise arrays shaped (episode, step, ...) or (step, environment, ...), and lay them end to end."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.dataset import Layout
from rlstats.datasets.description import Fact, Guess, Question
from rlstats.datasets.views import Transposed, Unfolded, is_blank
from rlstats.describe.boundaries import are_whole
from rlstats.describe.conventions import (
    GivenRoles,
    hints_in,
    is_image,
    is_named_as_an_episode,
    likely_role,
    role_of,
    signal_of,
    speaks_of_episodes,
)
from rlstats.describe.evidence import block_rows, distances, remembered, table, typical
from rlstats.describe.markers import D4RL_STATIC, is_column
from rlstats.describe.padding import (
    BY_VALUES,
    Tails,
    ask_about,
    before_filler,
    filler,
    named_array,
    without_tail,
)
from rlstats.errors import RlstatsError
from rlstats.segments import Segments
from rlstats.storage.base import Array, Store, piece_shape

EPISODE_AXIS = Layout("episode-axis", boundary="the first axis", static=D4RL_STATIC, inferred=True)
ENVIRONMENT_AXIS = Layout(
    "environment-axis", boundary="each environment's last row", static=D4RL_STATIC, inferred=True
)
FOLDED = (EPISODE_AXIS.name, ENVIRONMENT_AXIS.name)

# With a second axis this short, rows of several agents or stacked frames are as likely.
SHORT = 8
_OVERLAPPING = -1


def guess_axis(store: Store, fields: Mapping[str, Array], given: GivenRoles) -> Guess | None:
    """Decide what the second axis counts. Return None if nothing suggests steps or environments."""
    folded = TwoAxisArrays(store, fields, given)
    if folded.steps < 2 or folded.other_roles & {"observation", "action"}:
        return None
    verdict = folded.judge_several() if len(folded.arrays) > 1 else folded.judge_one()
    if verdict is None:
        return None
    return Guess(verdict.answer if isinstance(verdict, Fact) else "plain", facts={"layout": verdict})


def _episodes_first(because: str) -> Fact:
    return Fact(EPISODE_AXIS.name, f"the arrays are shaped (episode, step, ...): {because}", True)


class TwoAxisArrays:
    """The arrays that agree in their first two axes, but for a final observation."""

    def __init__(self, store: Store, fields: Mapping[str, Array], given: GivenRoles) -> None:
        self.store, self.fields, self.given = store, fields, given
        self._roles = {name: likely_role(name, given) for name in fields}
        shapes = {
            name: spec.shape
            for name, (_, spec, _) in fields.items()
            if len(spec.shape) > 1 and not spec.problem
            if self._roles[name] != "metadata" and not name.startswith(D4RL_STATIC)
        }
        leads = {name: shape[:2] for name, shape in shapes.items()}
        stepping = [name for name in shapes if role_of(name, given) in ("action", "reward")]
        model = (
            stepping[0] if stepping else max(shapes, key=lambda name: fields[name].spec.nbytes, default="")
        )
        count, steps = leads.get(model, (0, 0))
        if not stepping and (count, steps - 1) in leads.values():
            steps -= 1
        self.count, self.steps = count, steps
        # Observations of 3 columns and actions of 2 are no episodes of two steps.
        self.finals = [
            name
            for name in shapes
            if leads[name] == (count, steps + 1) and (len(shapes[name]) > 2 or steps > SHORT)
        ]
        # A rollout of a vector environment may keep the observations after its last step.
        self._go_on = [name for name in shapes if leads[name] == (count + 1, steps) and len(shapes[name]) > 2]
        self._go_on *= any(len(shapes[name]) == 2 and role_of(name, given) == "flag" for name in shapes)
        self.arrays = {
            name: fields[name]
            for name in shapes
            if leads[name] == (count, steps) or name in (*self.finals, *self._go_on)
        }
        self.other_roles = {
            role_of(name, given) for name in fields.keys() - self.arrays if fields[name].spec.shape
        }
        self.scalars = [
            name
            for name, array in self.arrays.items()
            if is_column(array.spec, 2) and self._roles[name] != "observation"
        ]
        self.vectors = [
            name
            for name, array in self.arrays.items()
            if len(array.spec.shape) > 2
            and array.spec.dtype.kind == "f"
            and array.spec.nbytes
            and name not in self.scalars
        ]

    def judge_one(self) -> Fact | Question | None:
        """Judge a lone array, which could as well hold scans or point clouds."""
        if not self.vectors or self.steps <= SHORT:
            return None
        (name,) = self.vectors
        spec, named = self.arrays[name].spec, "episode" in hints_in(name)
        if is_image(name, spec) or not (named or self.steps > self.count):
            return None
        axis = self._smooth_axis()
        if named and axis == 1:
            return _episodes_first("its name says so, and it changes least along the second axis")
        return self._either(EPISODE_AXIS.name) if axis == 1 or (named and axis is None) else None

    def judge_several(self) -> Fact | Question | None:
        scored = any(role_of(name, self.given) in ("reward", "flag") for name in self.scalars)
        acts = bool(self.vectors) and any(map(self._is_an_action_a_step, self.arrays))
        if not (scored or acts or (self.scalars and self.vectors)):
            return None
        if not scored:
            return self._judge_unscored(acts)
        marks = self.end_marks()
        if self.finals:
            return _episodes_first("each has a final observation")
        if not marks.all() and self._run_as_agents(marks):
            return self._either("flat", has_shared_ends=True)
        if self._go_on:
            flags = self.end_flags or [name for name in self.scalars if signal_of(name, self.given)]
            if not any(_end_apart(self.is_set(name)) for name in flags):
                return self._either(
                    "flat" if marks[-1:].all() else ENVIRONMENT_AXIS.name, has_shared_ends=True
                )
            because = "the arrays are shaped (step, environment, ...), with one more row of observations"
            return Fact(ENVIRONMENT_AXIS.name, because, True)
        if marks[:, -1].all() and not marks[:, 0].all():
            return _episodes_first("a flag closes each")
        axis = self._smooth_axis()
        if axis == 1 and (self.steps > SHORT or not self._drifts_along_first_axis()):
            return _episodes_first("the observations change least along the second axis")
        if axis == _OVERLAPPING:  # Windows that were cut from longer runs are rows.
            return None
        ends_early = marks[:, :-1].any()
        if axis == 0 and ends_early:
            because = "the observations change least along the first axis, and each environment has its flags"
            return Fact(
                ENVIRONMENT_AXIS.name, f"the arrays are shaped (step, environment, ...): {because}", True
            )
        if axis == 0:
            return self._either(ENVIRONMENT_AXIS.name)
        if ends_early and not self._is_padded_after(marks):
            return self._either(FOLDED[self.count > self.steps])
        # Several rewards a step can be as many as the columns of the observations and the actions.
        is_long = self.steps > SHORT or (self.count <= SHORT * self.steps and not self._has_plain_rows())
        if is_long and not self.other_roles & {"reward", "flag"} and not self._drifts_along_first_axis():
            return _episodes_first("rewards or flags have a value for each place along both axes")
        return self._either("plain")

    def _judge_unscored(self, acts: bool) -> Fact | Question | None:
        """Judge arrays without a reward or a flag along both axes.

        Widths agree by chance, as 7 keypoints do with 7 joints, or a chunk of 10 actions with 11 states.
        """
        axis, scored_by_row = self._smooth_axis(), self.other_roles & {"reward", "flag"}
        if axis in (0, _OVERLAPPING):
            return None
        is_named_as_one = self.count > 1 and is_named_as_an_episode(self.store.location.name)
        if self._drifts_along_first_axis():
            return None if scored_by_row or is_named_as_one else self._either("plain")
        if is_named_as_one or self.steps <= SHORT or (self.count < SHORT and self._has_plain_rows()):
            return self._either("plain")
        if axis == 1:
            return _episodes_first("the observations change least along the second axis")
        if acts and not scored_by_row:
            return _episodes_first("the actions have a value for each place along both axes")
        return self._either("plain")

    def _run_as_agents(self, marks: Flags) -> bool:
        """Return whether the columns share more than the time limit that environments may share."""
        if not marks.any() or _end_apart(marks):
            return False
        lengths, file = np.diff(np.flatnonzero(marks[:, 0]), prepend=-1), self.store.location.name
        # Environments may end early together once or twice by chance, and a rollout may begin in mid-episode.
        together = np.count_nonzero(lengths[1:] < lengths.max()) * (self.steps - 1)
        if together > 2 or is_named_as_an_episode(file) or "agents" in " ".join([file, *self.arrays]).lower():
            return True
        if not (name := self.named("reward", self.scalars)):
            return False
        rewards = self.read(name, range(self.count))
        # A constant reward changes too, around each reset and where a buffer's unfilled rows begin.
        changes = np.count_nonzero(rewards[1:, 0] != rewards[:-1, 0])
        return bool((rewards == rewards[:, :1]).all() and changes > 2 * len(lengths) + 1)

    def _has_plain_rows(self) -> bool:
        """Return whether the observations are floats with two axes, which mostly means one vector a row."""
        name = self.named("observation", list(self.arrays))
        return name is not None and name not in self.vectors and self.arrays[name].spec.dtype.kind == "f"

    def _drifts_along_first_axis(self) -> bool:
        """Return whether the first entries move apart as steps do. Episodes are all about as far apart."""
        floats = [
            name for name, (_, spec, _) in self.arrays.items() if spec.dtype.kind == "f" and spec.nbytes
        ]
        name = self.named("observation", floats) or next(iter(self.vectors), None)
        if not name or self.count < SHORT:
            return False
        rows = table(self.store, self.arrays[name], 0, SHORT * SHORT)
        lag = min(SHORT, len(rows) // 2)
        near, far = (typical(distances(rows[:-by], rows[by:])) for by in (1, lag))
        return 0 < 1.5 * near < far

    def _either(self, likeliest: str, *, has_shared_ends: bool = False) -> Question:
        # Only `flat` reads the flags.
        rows = "flat" if has_shared_ends or "flag" in self.other_roles else "plain"
        doubt = (
            f"its arrays begin with the axes ({self.count:,}, {self.steps:,}), which may count episodes and "
            "their steps (episode-axis), steps and environments (environment-axis), or rows and a part of "
            f"each row, such as agents or keypoints ({rows})"
        )
        layouts = dict.fromkeys([rows if likeliest == "plain" else likeliest, *FOLDED, rows])
        return Question(doubt, [{"layout": layout} for layout in layouts], spoils_rows=True)

    def _is_an_action_a_step(self, name: str) -> bool:
        """Return whether actions lie along both axes.

        Floats with two axes are more likely one action a row.
        """
        spec = self.arrays[name].spec
        return self._roles[name] == "action" and (len(spec.shape) > 2 or spec.dtype.kind in "iu")

    def read(self, name: str, rows: range) -> NDArray[Any]:
        """Return some of the first axis, shaped (first axis, second axis, column)."""
        values = self.store.read(self.arrays[name], rows.start, rows.stop)
        return values.reshape(*values.shape[:2], -1)

    def blocks(self, name: str) -> Iterator[range]:
        height = block_rows(self.arrays[name].spec)
        return (range(top, min(top + height, self.count)) for top in range(0, self.count, height))

    def is_set(self, name: str) -> Flags:
        return np.asarray(self.read(name, range(self.count))[..., 0] != 0)

    def named(self, role: str, among: list[str]) -> str | None:
        return next((name for name in among if self._roles[name] == role), None)

    @property
    def end_flags(self) -> list[str]:
        signals = {name: signal_of(name, self.given) for name in self.scalars if name not in self.finals}
        return [name for name, signal in signals.items() if signal in ("terminal", "timeout", "done", "last")]

    def end_marks(self) -> Flags:
        """Return where any end flag is set, along both axes."""
        marks = np.zeros((self.count, self.steps), bool)
        for name in self.end_flags:
            marks |= self.is_set(name)[: self.count]
        return marks

    def _is_padded_after(self, marks: Flags) -> bool:
        """Return whether a flag, once set, stays set or is followed by blank actions alone."""
        return bool((marks[:, :-1] <= marks[:, 1:]).all()) or _rests_after(self, _through_first(marks))

    def _smooth_axis(self) -> int | None:
        """Return the axis along which the state changes least, if all the data agrees on one."""
        if not self.vectors or self.count < 2:
            return None
        name = self.named("observation", self.vectors) or self.vectors[0]

        def find() -> Floats:
            axes = {_smooth_axis(self.read(name, rows)) for rows in self.blocks(name)}
            return np.array(list(axes - {None}), np.float64)

        axes = remembered(self.store, [self.arrays[name]], "smooth axis", find)
        return int(axes[0]) if len(axes) == 1 else None


def _end_apart(marks: Flags) -> bool:
    return bool((marks != marks[:, :1]).any())


def _smooth_axis(values: NDArray[Any]) -> int | None:
    # Padding is blank or stands still, and would pass for smooth.
    is_real = ~is_blank(values)
    along = distances(values[:, :-1], values[:, 1:])
    is_real[:, 1:] &= along > 0
    across = typical(distances(values[:-1], values[1:])[is_real[:-1] & is_real[1:]])
    along_typical = typical(along[is_real[:, :-1] & is_real[:, 1:]])
    if along_typical > 0 and typical(distances(values[:-1, 1:], values[1:, :-1])[is_real[:-1, 1:]]) == 0:
        return _OVERLAPPING
    return 0 if 2 * across < along_typical else 1 if 2 * along_typical < across else None


# Each block of a view by environment reads all environments, so few large blocks are quickest.
_TRANSPOSED_BLOCK_BYTES = 32 << 20


class Spans(NamedTuple):
    """Where the steps of each episode lie along the second axis."""

    lengths: Ints
    firsts: Ints | int = 0


def by_environment(
    folded: TwoAxisArrays, stated: str | None
) -> tuple[dict[str, Array], Ints, Fact | Question]:
    """Return the fields, with views for those that are per step; each environment's steps; the padding."""
    filled, padding = without_tail(folded.store, folded.fields, folded.given, stated)
    views, longest = dict(folded.fields), min(filled[name].spec.shape[0] for name in folded.arrays)
    lengths = np.full(folded.steps, longest)
    if isinstance(padding, Fact) and padding.answer in ("zeros", "none") and stated != "none":
        kept, inner = _before_blanks(folded, longest)
        if (kept < longest).any() and kept.any() and (stated or not inner):
            because = "" if stated else "the last rows of some environments are 0 or NaN, and no others are"
            tails = Tails.of(folded.end_marks()[:longest].T, kept)
            last = folded.read(_witnesses(folded)[-1], range(longest - 1, longest))[0, kept < longest]
            if stated or tails.are_padding(last, padding.answer == "zeros"):
                lengths, padding = tails.steps, Fact("zeros", because, True)
            else:
                padding = ask_about("zeros", f"{because}, but they may as well be how the episodes end")
    for name in folded.arrays.keys() - folded.finals:
        path, spec, _ = array = folded.arrays[name]
        rows, row = Segments.of_lengths(lengths), spec.shape[2:]
        height = _TRANSPOSED_BLOCK_BYTES // max(math.prod(row) * spec.dtype.itemsize, 1)
        spec = spec._replace(shape=(rows.rows, *row), chunks=(max(1, min(rows.rows, height)), *row))
        views[name] = Array(path, spec, Transposed(array, rows, filled[name].spec.shape[0] - longest))
    return views, lengths, padding


def _before_blanks(folded: TwoAxisArrays, steps: int) -> tuple[Ints, int]:
    """Return each environment's steps before its last blank rows, and how many of those are blank too."""

    def blank(rows: range) -> Flags:
        return np.asarray(np.all([is_blank(folded.read(name, rows)) for name in names], axis=0))

    if not (names := _witnesses(folded)) or not blank(range(steps - 1, steps)).any():
        return np.full(folded.steps, steps), 0
    blanks = np.concatenate(list(map(blank, folded.blocks(names[-1]))))[:steps].T
    lengths = before_filler(blanks)
    return lengths, int(np.count_nonzero(blanks) - (steps - lengths).sum())


def by_episode(folded: TwoAxisArrays, stated: str | None) -> tuple[dict[str, Array], Ints, Fact | Question]:
    """Return the fields, with views for those that are per step; each episode's steps; and the padding."""
    verdict = Fact(stated) if stated else _guess_padding(folded)
    rule = verdict.answer if isinstance(verdict, Fact) else "none"
    spans = _spans(folded, rule)
    if spans is None or not spans.lengths.any():
        raise RlstatsError(
            f"{folded.store.location}: --padding {rule} does not give each of its {folded.count:,} episodes "
            f"one run of at most {folded.steps:,} steps. Name another rule."
        )
    views, firsts = dict(folded.fields), np.zeros(folded.count, np.int64) + spans.firsts
    for name, array in folded.arrays.items():
        spec, stored = array.spec, array.spec.shape[1]
        rows = Segments.of_lengths(spans.lengths + (stored - folded.steps) * (spans.lengths > 0))
        height = (spec.chunks or piece_shape(spec.shape, spec.dtype.itemsize))[0] * stored
        shape, chunks = (rows.rows, *spec.shape[2:]), (height, *spec.shape[2:])
        views[name] = Array(
            array.path, spec._replace(shape=shape, chunks=chunks), Unfolded(array, rows, firsts)
        )
    return views, spans.lengths, verdict


def _spans(folded: TwoAxisArrays, rule: str) -> Spans | None:
    """Return where a rule of padding puts each episode's steps, or None if it does not fit."""
    kind, _, name = rule.partition(":")
    if kind == "none":
        return Spans(np.full(folded.count, folded.steps))
    if kind in BY_VALUES:
        return Spans(Tails.of(folded.end_marks(), _before_filler(folded, rule)[0]).steps)
    if kind == "leading":
        lengths = _before_filler(folded, rule)[0]
        return Spans(lengths, folded.steps - lengths)
    array = named_array(folded.store, folded.fields, rule)
    if kind == "lengths":
        lengths = folded.store.read_whole(array).ravel()
        fits = len(lengths) == folded.count and lengths.min() >= 0 and lengths.max() <= folded.steps
        return Spans(lengths.astype(np.int64)) if fits and are_whole(lengths) else None
    if name not in folded.scalars or name in folded.finals:
        return None
    marks = folded.is_set(name)
    if kind == "after":
        return _through_first(marks)
    lengths, firsts = marks.sum(axis=1), marks.argmax(axis=1)
    steps = np.arange(folded.steps) - firsts[:, None]
    return Spans(lengths, firsts) if (marks == ((steps >= 0) & (steps < lengths[:, None]))).all() else None


def _witnesses(folded: TwoAxisArrays) -> list[str]:
    """Return the arrays whose rows show padding, the smallest first."""
    numbers = [name for name, array in folded.arrays.items() if array.spec.numeric and array.spec.nbytes]
    plain = [name for name in numbers if not is_image(name, folded.arrays[name].spec)]
    state = folded.named("observation", plain) or folded.named("observation", numbers)
    names = [state or next(iter(folded.vectors), None), folded.named("action", numbers)]
    return sorted(dict.fromkeys(filter(None, names)), key=lambda name: folded.arrays[name].spec.nbytes)


def _before_filler(folded: TwoAxisArrays, rule: str) -> tuple[Ints, int]:
    """Return each episode's steps before its padding, and how many of those steps look like padding too."""
    names, is_filler, direction = _witnesses(folded), filler(rule), -1 if rule == "leading" else 1

    def find() -> Floats:
        lengths, inner = [], 0
        for rows in folded.blocks(names[-1]):
            fills = np.ones((len(rows), folded.steps), bool)
            for name in names:
                # A final observation counts for the step that leads to it.
                fills &= is_filler(folded.read(name, rows)[:, ::direction])[:, -folded.steps :]
                if not fills.any():
                    break
            lengths.append(before_filler(fills))
            inner += np.count_nonzero(fills) - (folded.steps - lengths[-1]).sum()
        return np.append(np.concatenate(lengths), float(inner))

    if not names:
        return np.full(folded.count, folded.steps), 0
    found = remembered(folded.store, [folded.arrays[name] for name in names], rule, find).astype(np.int64)
    return found[:-1], int(found[-1])


def _marked_padding(folded: TwoAxisArrays) -> Iterator[str]:
    """Yield the rules that name a field, the best witness first."""
    for name, array in folded.fields.items():
        if is_column(array.spec) and "length" in hints_in(name) and speaks_of_episodes(name):
            yield f"lengths:{name}"
    for name in folded.scalars:
        spans = _spans(folded, f"mask:{name}") if "mask" in hints_in(name) else None
        # A mask that clears last steps only is the opposite of `dones`, unless those are blank.
        if spans and (spans.lengths.min() < folded.steps - 1 or _is_blank_after(folded, spans)):
            yield f"mask:{name}"


def _is_blank_after(folded: TwoAxisArrays, spans: Spans) -> bool:
    return bool((_before_filler(folded, "repeats")[0] <= spans.lengths + spans.firsts).all())


def _guess_padding(folded: TwoAxisArrays) -> Fact | Question:
    def cuts_short(spans: Spans) -> bool:
        return bool(spans.lengths.min() < folded.steps and spans.lengths.any())

    for rule in _marked_padding(folded):
        if (spans := _spans(folded, rule)) and cuts_short(spans):
            return Fact(rule, f"{rule.partition(':')[2]} says how many steps each episode has", True)
    lengths, inner = _before_filler(folded, "repeats")
    for name in folded.end_flags:
        spans = _through_first(folded.is_set(name))
        # Another flag may end other episodes, and then only the values show them all.
        if cuts_short(spans) and (spans.lengths <= lengths).all() and _rests_after(folded, spans):
            return Fact(f"after:{name}", f"only blank actions follow {name}", True)
    if inner and not cuts_short(Spans(lengths)):
        kept, others = _before_filler(folded, "leading")
        # Episodes that all start from rest at the origin have equally many blank rows.
        if not others and kept.max() - kept.min() > 1:
            return Fact("leading", "episodes begin with rows of 0 or NaN, and no other row is so", True)
    if not cuts_short(Spans(lengths)):
        return Fact("none", "every episode has data in its last row")
    short = int(np.argmax(lengths < folded.steps))
    last = folded.read(_witnesses(folded)[-1], range(short, short + 1))[0, -1]
    rule = _filler_of(folded, lengths, last)
    lengths, inner = (lengths, inner) if rule == "repeats" else _before_filler(folded, rule)
    wording = {"zeros": "are all 0 or NaN", "repeats": "repeat the row before", "constant": "are constant"}
    what = wording.get(rule, f"are all {rule[6:]}")
    padded, steps = int(np.count_nonzero(lengths < folded.steps)), int(lengths.sum())
    seen = f"the last rows of {padded:,} episodes {what} in {' and '.join(_witnesses(folded))}"
    # A discrete state, such as a goal in a grid, may well stay just as it is.
    is_discrete = all(folded.arrays[name].spec.dtype.kind != "f" for name in _witnesses(folded))
    if not inner and not (is_discrete and rule == "repeats"):
        if rule not in ("zeros", "repeats") or Tails.of(folded.end_marks(), lengths).are_padding(last):
            return Fact(rule, f"{seen}, and no other row is so", True)
        return ask_about(rule, f"{seen}, which may be padding, or how the episodes end")
    # Steps that look like padding by chance end as many episodes as they take up of the other rows.
    if (folded.steps - lengths).sum() <= 3 * folded.count * inner / max(steps - inner, 1):
        return Fact("none", "no more of the last rows look like padding than of the others")
    return ask_about(rule, f"{seen}, which may be padding, or real steps in which nothing changes")


def _through_first(marks: Flags) -> Spans:
    return Spans(np.where(marks.any(axis=1), marks.argmax(axis=1) + 1, marks.shape[1]))


def _rests_after(folded: TwoAxisArrays, spans: Spans) -> bool:
    actions = folded.named("action", list(folded.arrays))
    return actions is not None and all(
        (before_filler(is_blank(folded.read(actions, rows))) <= spans.lengths[rows.start : rows.stop]).all()
        for rows in folded.blocks(actions)
    )


def _filler_of(folded: TwoAxisArrays, lengths: Ints, last: NDArray[Any]) -> str:
    """Return the narrowest rule that covers the last row of each episode that `repeats` cuts short.

    `last` is one of those rows.
    """
    is_a_value = len(last) > 1 and (last == last[0]).all()
    rules = ["zeros" if is_blank(last) else f"value:{last[0]}", "constant"] if is_a_value else ["zeros"]
    return next((rule for rule in rules if (_before_filler(folded, rule)[0] <= lengths).all()), "repeats")
