"""Arrays shaped (episode, step, ...), or (step, environment, ...) as a vector environment records them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Floats
from rlstats.datasets.facts import Fact, Guess, Question
from rlstats.datasets.layout import Layout, never
from rlstats.describe.evidence_cache import remembered
from rlstats.describe.flat_arrays import D4RL_STATIC, is_column
from rlstats.describe.motion import block_rows, distances, typical
from rlstats.describe.padding import is_blank
from rlstats.describe.roles import GivenRoles, hints_in, is_image, likely_role, role_of, signal_of
from rlstats.storage.base import Array, Store

EPISODE_AXIS = Layout("episode-axis", never, boundary="the first axis", static=D4RL_STATIC, inferred=True)
ENVIRONMENT_AXIS = Layout(
    "environment-axis", never, boundary="each environment's last row", static=D4RL_STATIC, inferred=True
)
FOLDED = (EPISODE_AXIS.name, ENVIRONMENT_AXIS.name)

# With a second axis this short, rows of several agents or stacked frames are as likely.
_SHORT = 8
_OVERLAPPING = -1


def guess_axis(store: Store, fields: Mapping[str, Array], given: GivenRoles) -> Guess | None:
    """Decide what the second axis counts. Return None if nothing suggests steps or environments."""
    folded = Folded(store, fields, given)
    if folded.steps < 2 or folded.other_roles & {"observation", "action"}:
        return None
    verdict = folded.judge_several() if len(folded.arrays) > 1 else folded.judge_one()
    if verdict is None:
        return None
    return Guess(verdict.answer if isinstance(verdict, Fact) else "plain", facts={"layout": verdict})


def _episodes_first(because: str) -> Fact:
    return Fact(EPISODE_AXIS.name, f"the arrays are shaped (episode, step, ...): {because}", True)


class Folded:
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
            if leads[name] == (count, steps + 1) and (len(shapes[name]) > 2 or steps > _SHORT)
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
        if not self.vectors or self.steps <= _SHORT:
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
        marks = self._end_marks()
        if self.finals:
            return _episodes_first("each has a final observation")
        if self._go_on:
            because = "the arrays are shaped (step, environment, ...), with one more row of observations"
            return Fact(ENVIRONMENT_AXIS.name, because, True)
        if marks is not None and marks[:, -1].all() and not marks[:, 0].all():
            return _episodes_first("a flag closes each")
        axis = self._smooth_axis()
        if axis == 1:
            return _episodes_first("the observations change least along the second axis")
        if axis == _OVERLAPPING:  # Windows that were cut from longer runs are rows.
            return None
        ends_early = marks is not None and bool(marks[:, :-1].any())
        if axis == 0 and ends_early:
            because = "the observations change least along the first axis, and each environment has its flags"
            return Fact(
                ENVIRONMENT_AXIS.name, f"the arrays are shaped (step, environment, ...): {because}", True
            )
        if axis == 0:
            return self._either(ENVIRONMENT_AXIS.name) if scored else None
        if marks is not None and ends_early and not self._is_padded_after(marks):
            return self._either(FOLDED[self.count > self.steps])
        is_long = self.steps > _SHORT or (scored and self.count <= _SHORT * self.steps)
        if (scored or acts) and is_long and not self.other_roles & {"reward", "flag"}:
            return _episodes_first("actions or rewards have a value for each place along both axes")
        return self._either("plain")

    def _either(self, likeliest: str) -> Question:
        doubt = (
            f"its arrays begin with the axes ({self.count:,}, {self.steps:,}), which may count episodes and "
            "their steps (episode-axis), steps and environments (environment-axis), or rows and a part of "
            "each row (plain)"
        )
        layouts = dict.fromkeys([likeliest, *FOLDED, "plain"])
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

    def _end_marks(self) -> Flags | None:
        return np.any([self.is_set(name) for name in self.end_flags], axis=0) if self.end_flags else None

    def _is_padded_after(self, marks: Flags) -> bool:
        """Return whether a flag, once set, stays set or is followed by blank actions alone."""
        after = np.roll(np.logical_or.accumulate(marks, axis=1), 1, axis=1) & (np.arange(self.steps) > 0)
        actions = self.named("action", list(self.arrays))
        if marks[after].all() or not actions:
            return bool(marks[after].all())
        blocks = self.blocks(actions)
        return all(is_blank(self.read(actions, rows))[after[rows.start : rows.stop]].all() for rows in blocks)

    def _smooth_axis(self) -> int | None:
        """Return the axis along which the state changes least, if all the data agrees on one."""
        if not self.vectors or self.count < 2:
            return None
        name = self.named("observation", self.vectors) or self.vectors[0]

        def find() -> Floats:
            axes = {_smooth_axis(self.read(name, rows)) for rows in self.blocks(name) if len(rows) > 1}
            return np.array(list(axes - {None}), np.float64)

        axes = remembered(self.store, [self.arrays[name]], "smooth axis", find)
        return int(axes[0]) if len(axes) == 1 else None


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
