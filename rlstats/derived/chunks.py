"""Action chunks: for each step, the actions to come, as they are stored or relative to that step's state."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Json
from rlstats.datasets.column_names import ColumnNames, column_names
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.derived.chunk_options import ChunkOptions
from rlstats.derived.poses import POSE_FORMATS
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.selectors import select_columns


class Pose(NamedTuple):
    columns: list[int]
    state_columns: list[int]
    format: str


@dataclass(frozen=True)
class ActionChunks:
    """Says how chunks are made from an action field. Columns are counted through a flattened row."""

    action: str
    horizon: int = 1
    stride: int = 1
    tail: str = "repeat"
    """Past an episode's end, `repeat` its last action, or `drop` the chunk."""
    state: str | None = None
    deltas: tuple[tuple[int, int], ...] = ()
    """A column of the action, and the column of the state that is subtracted from it."""
    poses: tuple[Pose, ...] = ()

    @classmethod
    def of(cls, dataset: Dataset, action: Field, options: ChunkOptions) -> ActionChunks:
        window = action.name, options.horizon or 1, options.stride, options.tail
        if options.delta_from is None:
            return cls(*window)
        state = dataset.field(options.delta_from)
        return cls(*window, state.name, *_Pairing(dataset, action, state, options).resolve())

    @property
    def offsets(self) -> range:
        return range(0, self.horizon * self.stride, self.stride)

    def record(self) -> Json:
        """Return the JSON that statistics carry. Equal records mean equal values."""
        record: Json = {"kind": "action-chunks"}
        record |= {"horizon": self.horizon, "stride": self.stride, "tail": self.tail}
        if self.state:
            poses = [pose._asdict() for pose in self.poses]
            record |= {"state": self.state, "deltas": [list(pair) for pair in self.deltas], "poses": poses}
        return record

    def __call__(self, windows: Mapping[str, NDArray[Any]]) -> dict[str, Floats]:
        """Return the chunks of a batch, from windows of the fields shaped (batch, offsets, ...)."""
        window = windows[self.action]
        actions = window.astype(np.float64).reshape(*window.shape[:2], math.prod(window.shape[2:]))
        if self.state:
            first = windows[self.state][:, :1]
            states = first.astype(np.float64).reshape(len(first), 1, math.prod(first.shape[2:]))
            if self.deltas:
                own, theirs = np.transpose(self.deltas)
                actions[..., own] -= states[..., theirs]
            for pose in self.poses:
                form = POSE_FORMATS[pose.format]
                poses, frames = actions.T[pose.columns], states.T[pose.state_columns]
                actions.T[pose.columns] = form.relative(form.decode(poses), form.decode(frames))
        return {self.action: actions.reshape(window.shape)}


def chunked_fields(
    dataset: Dataset, fields: Sequence[Field], options: ChunkOptions, named: bool
) -> list[Field]:
    """Return which of the chosen `fields` are the actions. `named` says whether the user chose them."""
    dataset.require_episodes("action chunks")
    # A field that is fitted alone may be taken relative to itself, as UMI's poses are.
    others = [field for field in fields if field.name != options.delta_from] or list(fields)
    actions = [field for field in others if field.role == "action"]
    if not actions and named and len(others) == 1:
        actions = others
    if not actions or (options.delta_from and len(actions) > 1):
        raise RlstatsError(
            f"{dataset.name}: action chunks need one action field, and there are {len(actions)}. Choose it "
            f"with -k, from: {some(field.name for field in others)}."
        )
    return actions


class _Side(NamedTuple):
    name: str
    width: int
    known: ColumnNames

    def select(self, choice: str, option: str) -> list[int]:
        names, groups = self.known
        return select_columns(choice, self.width, self.name, option, names=names, groups=groups)


class _Pairing:
    """Finds, for columns of the action, those of the state that they are relative to."""

    def __init__(self, dataset: Dataset, action: Field, state: Field, options: ChunkOptions) -> None:
        self._options = options
        self._action, self._state = (
            _Side(field.name, math.prod(field.row_shape), column_names(dataset, field))
            for field in (action, state)
        )
        self._view = list(range(self._state.width))
        if options.state_columns:
            self._view = self._state.select(options.state_columns, "--delta-from")
        cut = f"[{options.state_columns}]" * bool(options.state_columns)
        self._widths = (
            f"{dataset.name}: {action.name} and {state.name}{cut} have {self._action.width} and "
            f"{len(self._view)} columns"
        )

    def resolve(self) -> tuple[tuple[tuple[int, int], ...], tuple[Pose, ...]]:
        """Return the pairs of columns that are subtracted, and the poses."""
        poses = tuple(self._pose(text) for text in self._options.relative_pose)
        posed = [column for pose in poses for column in pose.columns]
        if len(set(posed)) < len(posed):
            raise UsageError("--relative-pose names a column in two poses. Give each pose its own columns.")
        deltas: dict[int, int] = {}
        text = self._options.delta_columns
        for part in [None] if text is None else text.split(",") if text.count("@") > 1 else [text]:
            for own, theirs in self._pairs(part, "--delta-columns", posed):
                if deltas.setdefault(own, theirs) != theirs:
                    raise UsageError(
                        f"--delta-columns pairs column {own} with two columns of the state. Keep one."
                    )
        return tuple(sorted(deltas.items())), poses

    def _pose(self, text: str) -> Pose:
        columns, _, name = text.rpartition("=")
        pairs, width = self._pairs(columns, "--relative-pose"), POSE_FORMATS[name].width
        if len(pairs) != width:
            raise UsageError(
                f"--relative-pose {text} names {len(pairs)} columns, but {name} has {width}: three for the "
                "position, then the rotation."
            )
        return Pose([own for own, _ in pairs], [theirs for _, theirs in pairs], name)

    def _pairs(self, text: str | None, option: str, posed: Sequence[int] = ()) -> list[tuple[int, int]]:
        """Return the pairs of an action's and a state's column that an option's text names."""
        ours, at, theirs = map(str.strip, (text or "").partition("@"))
        chosen = self._action.select(ours, option) if ours else list(range(self._action.width))
        own = [column for column in chosen if column not in posed]
        if at:
            others = self._state.select(theirs, option)
            if len(others) != len(chosen) or not set(others) <= set(self._view):
                raise RlstatsError(
                    f"{option} {text} pairs {len(chosen)} columns of {self._action.name} with {len(others)} "
                    f"of {self._state.name}. Name as many on each side of @, and no columns in --delta-from."
                )
            return [pair for pair in zip(chosen, others, strict=True) if pair[0] not in posed]
        if self._options.state_columns and len(self._view) == len(chosen):
            return [pair for pair in zip(chosen, self._view, strict=True) if pair[0] not in posed]
        namesakes = self._namesakes(own)
        named = any(letter.isalpha() or letter == "*" for letter in ours)
        if text is None or named:
            if len(namesakes) == len(own):
                return list(namesakes.items())
            if any(self._view[column : column + 1] != [other] for column, other in namesakes.items()):
                raise RlstatsError(
                    f"{self._widths}, and only some of them have namesakes. Say which pair up with {option} "
                    "ACTION@STATE, as in 0:6@7:13."
                )
        if text is None and self._action.width != len(self._view):
            raise RlstatsError(f"{self._widths}. Say which pair up with --delta-columns.")
        if max(own, default=0) >= len(self._view):
            raise RlstatsError(
                f"{self._widths}. Keep {option} within 0:{len(self._view)}, or write ACTION@STATE."
            )
        if crossed := [column for column, other in namesakes.items() if self._view[column] != other]:
            log.warning(
                "%s pairs columns by number, but the namesakes of %s's columns %s lie elsewhere in %s. Give "
                "their names, or write ACTION@STATE.",
                option,
                self._action.name,
                some(crossed),
                self._state.name,
            )
        elif named and not namesakes and self._state.known.names and self._action.width != len(self._view):
            log.warning(
                "%s, and those of %s %s have no namesakes, so they pair up by number. If that is wrong, "
                "write ACTION@STATE.",
                self._widths,
                option,
                text,
            )
        return [(column, self._view[column]) for column in own]

    def _namesakes(self, columns: Sequence[int]) -> dict[int, int]:
        """Return the state's column with the same name as each action column, or in a group of that name."""
        (names, groups), (state_names, state_groups) = self._action.known, self._state.known
        found: dict[int, int] = {}
        for group, members in groups.items():
            if len(state_groups.get(group, ())) == len(members):
                found |= dict(zip(members, state_groups[group], strict=True))
        if names and state_names and not set(columns) <= found.keys():
            unique = [name for name in names if names.count(name) == state_names.count(name) == 1]
            found = {names.index(name): state_names.index(name) for name in unique} | found
        return {column: found[column] for column in columns if found.get(column) in self._view}
