"""Arrays shaped (episode, step, ...)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints
from rlstats.datasets.assumptions import Assumption, Guess
from rlstats.datasets.layout import Layout, never
from rlstats.datasets.views import Unfolded
from rlstats.describe.flat_arrays import D4RL_STATIC, is_column, rows_to_sample, typical_distance
from rlstats.describe.roles import (
    GivenRoles,
    hints_in,
    is_image,
    likely_role,
    role_of,
    signal_of,
    speaks_of_episodes,
)
from rlstats.errors import RlstatsError
from rlstats.segments import Segments
from rlstats.storage.base import Array, Store, piece_shape

EPISODE_AXIS = Layout("episode-axis", never, boundary="the first axis", static=D4RL_STATIC, inferred=True)

# With a second axis this short, rows of several agents or stacked frames are as likely.
_SHORT = 8
_SAMPLED_EPISODES = 256
_DOUBT = Assumption(
    "the first axis alone was taken for steps, though the second could count steps too. If the arrays are "
    "shaped (episode, step, ...), pass --layout episode-axis; to pool both axes, pass --row-axes 2",
    "doubt",
)


def guess_axis(store: Store, fields: Mapping[str, Array], given: GivenRoles) -> Guess | None:
    """None if nothing speaks for it. A guess of the plain layout has its doubts."""
    folded = _Folded(store, fields, given)
    if folded.steps < 2 or folded.other_roles & {"observation", "action"}:
        return None
    is_folded = folded.judge_several() if len(folded.arrays) > 1 else folded.judge_one()
    if is_folded is None:
        return Guess("plain", assumptions=(_DOUBT,))
    return Guess(EPISODE_AXIS.name) if is_folded else None


def unfold(
    store: Store, source: int, fields: Mapping[str, Array], given: GivenRoles
) -> tuple[list[Array], Ints, Assumption]:
    """The arrays, with views for those that are per step; where the episodes end; and what was assumed."""
    folded = _Folded(store, fields, given)
    if not folded.arrays:
        raise RlstatsError(
            f"{store.location} has no arrays shaped (episode, step, ...). Pass another --layout."
        )
    steps, views = folded.steps, dict(fields)
    padded = (found for found in folded.unpadded_lengths() if _cuts_short(found[0], steps))
    lengths, less = next(padded, (np.full(folded.count, steps), ""))
    for name, array in folded.arrays.items():
        spec, stored = array.spec, array.spec.shape[1]
        rows = Segments.of_lengths(lengths + stored - steps)
        height = (spec.chunks or piece_shape(spec.shape, spec.dtype.itemsize))[0] * stored
        shape, chunks = (rows.rows, *spec.shape[2:]), (height, *spec.shape[2:])
        views[name] = Array(
            array.path, spec._replace(shape=shape, chunks=chunks), Unfolded(source, array, rows)
        )
    said = (
        f"the first axis counts episodes and the second their {steps:,} steps{less}. --layout plain takes an "
        "episode for a row"
    )
    return list(views.values()), np.cumsum(lengths), Assumption(said)


def _cuts_short(lengths: Ints, steps: int) -> bool:
    return bool(0 <= lengths.min() < steps and 0 < lengths.max() <= steps)


class _Folded:
    """The arrays that agree in their first two axes, but for a final observation."""

    def __init__(self, store: Store, fields: Mapping[str, Array], given: GivenRoles) -> None:
        self._store, self._fields, self._given = store, fields, given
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
        self._finals = [
            name
            for name in shapes
            if leads[name] == (count, steps + 1) and (len(shapes[name]) > 2 or steps > _SHORT)
        ]
        self.arrays = {
            name: fields[name] for name in shapes if leads[name] == (count, steps) or name in self._finals
        }
        self.other_roles = {
            role_of(name, given) for name in fields.keys() - self.arrays if fields[name].spec.shape
        }
        self._scalars = [
            name
            for name, array in self.arrays.items()
            if is_column(array.spec, 2) and self._roles[name] != "observation"
        ]
        self._vectors = [
            name
            for name, array in self.arrays.items()
            if len(array.spec.shape) > 2
            and array.spec.dtype.kind == "f"
            and array.spec.nbytes
            and name not in self._scalars
        ]

    def judge_one(self) -> bool | None:
        """Whether a lone array holds episodes, or None if that is open. It could as well hold scans or
        clouds.
        """
        if not self._vectors or self.steps <= _SHORT:
            return False
        (name,) = self._vectors
        spec, named = self.arrays[name].spec, "episode" in hints_in(name)
        if is_image(name, spec) or not (named or self.steps > self.count):
            return False
        axis = self._axis_of_time()
        if named and axis != 0:
            return True if axis == 1 else None
        return None if axis == 1 else False

    def judge_several(self) -> bool | None:
        """Whether they hold episodes, or None if that is open."""
        scored = any(role_of(name, self._given) in ("reward", "flag") for name in self._scalars)
        acts = bool(self._vectors) and any(map(self._is_an_action_a_step, self.arrays))
        if not (scored or acts or (self._scalars and self._vectors)):
            return False
        axis = self._axis_of_time()
        if self._finals or axis == 1:
            return True
        if axis == 0:
            return None if scored else False
        is_long = self.steps > _SHORT or (scored and self.count <= _SHORT * self.steps)
        scored_by_row = self.other_roles & {"reward", "flag"}
        return True if (scored or acts) and is_long and not scored_by_row else None

    def _is_an_action_a_step(self, name: str) -> bool:
        """Floats with two axes are more likely one action a row."""
        spec = self.arrays[name].spec
        return self._roles[name] == "action" and (len(spec.shape) > 2 or spec.dtype.kind in "iu")

    def _sample(self, name: str) -> NDArray[Any]:
        """The first episodes, as (episode, step, column)."""
        array = self.arrays[name]
        return self._read(name, 0, min(_SAMPLED_EPISODES, rows_to_sample(array.spec)))

    def _read(self, name: str, start: int, stop: int) -> NDArray[Any]:
        values = self._store.read(self.arrays[name], start, stop)
        return values.reshape(*values.shape[:2], -1)

    def _named(self, role: str, among: list[str]) -> str | None:
        return next((name for name in among if self._roles[name] == role), None)

    def _axis_of_time(self) -> int | None:
        """Flags close an episode on its last step, and a state changes less from step to step than between
        episodes.
        """
        for name in self._scalars:
            if signal_of(name, self._given):
                marks = self._sample(name)[..., 0] != 0
                if marks[:, -1].any() and not marks[:, 0].any():
                    return 1
                if marks.any() and not marks.all() and (marks == marks[:, :1]).all():
                    return 0
        if not self._vectors or self.count < 2:
            return None
        values = self._sample(self._named("observation", self._vectors) or self._vectors[0])
        if len(values) < 2:
            return None
        across = typical_distance(values[:-1], values[1:])
        along = typical_distance(values[:, :-1], values[:, 1:])
        slides = along > 0 and typical_distance(values[:-1, 1:], values[1:, :-1]) == 0
        if slides or 2 * across < along:  # Windows that overlap are rows, however smooth.
            return 0
        return 1 if 2 * along < across else None

    def unpadded_lengths(self) -> Iterator[tuple[Ints, str]]:
        """Short episodes are padded. Here is what may say from where, the best witness first."""
        for name, array in self._fields.items():
            is_table = name not in self.arrays and is_column(array.spec) and array.spec.shape[0] == self.count
            if is_table and "length" in hints_in(name) and speaks_of_episodes(name):
                yield self._store.read_whole(array).ravel().astype(np.int64), _less(name)
        columns = [name for name in self._scalars if name not in self._finals]
        for name in (name for name in columns if "mask" in hints_in(name)):
            marks = self._read(name, 0, self.count)[..., 0] != 0
            lengths = marks.sum(axis=1)
            # A mask that clears last steps only is the opposite of `dones`.
            if (marks == (np.arange(self.steps) < lengths[:, None])).all() and lengths.min() < self.steps - 1:
                yield lengths, _less(name)
        actions = self._named("action", list(self.arrays))
        for name in columns:
            if actions and signal_of(name, self._given) in ("terminal", "done", "last"):
                marks = self._read(name, 0, self.count)[..., 0] != 0
                lengths = np.where(marks.any(axis=1), marks.argmax(axis=1) + 1, self.steps)
                shortest = int(lengths.argmin())
                if self._blank([actions], shortest, shortest + 1)[0, lengths[shortest] :].all():
                    yield lengths, _less(name)
        if observations := self._named("observation", self._vectors):
            yield from self._lengths_before_blanks([observations, *filter(None, [actions])])

    def _lengths_before_blanks(self, names: list[str]) -> Iterator[tuple[Ints, str]]:
        """All episodes are read only if some of the first are padded."""
        batch, lengths = rows_to_sample(self.arrays[names[0]].spec), []
        for start in range(0, self.count, batch):
            blank = self._blank(names, start, min(start + batch, self.count))
            if not start and not blank[:, -1].any():
                return
            lengths.append(self.steps - np.cumprod(blank[:, ::-1], axis=1).sum(axis=1))
        yield np.concatenate(lengths), f", less the last ones where {' and '.join(names)} are all 0 or NaN"

    def _blank(self, names: list[str], start: int, stop: int) -> Flags:
        """For each step of these episodes. A final observation counts for the step that leads to it."""
        filled = [
            np.nan_to_num(self._read(name, start, stop)[:, -self.steps :]).any(axis=2) for name in names
        ]
        return np.asarray(~np.any(filled, axis=0))


def _less(name: str) -> str:
    return f", less the padding that {name} marks"
