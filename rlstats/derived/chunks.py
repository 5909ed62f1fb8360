"""Action chunks: for each step, the actions to come, as they are stored or relative to that step's state.

This also holds the options that ask for chunks.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Json
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.names import ColumnNames, column_names
from rlstats.derived.poses import POSE_FORMATS
from rlstats.errors import RlstatsError, UsageError, some, suggest
from rlstats.selectors import as_list, as_text, select_columns
from rlstats.stats.normalizer import library_of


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
    runs: list[list[int]] = dataclasses.field(init=False, compare=False, default_factory=list)
    """`deltas` as a first column of each side and a count. Slices are several times as quick as lists."""

    def __post_init__(self) -> None:
        for own, theirs in self.deltas:
            if (own - 1, theirs - 1) not in self.deltas:
                self.runs.append([own, theirs, 0])
            self.runs[-1][2] += 1

    @classmethod
    def of(cls, dataset: Dataset, action: Field, options: ChunkOptions) -> ActionChunks:
        def columns_of(name: str) -> Columns:
            field = dataset.field(name)
            return Columns(field.name, math.prod(field.row_shape), column_names(dataset, field))

        return cls.paired(action.name, options, columns_of, dataset.name)

    @classmethod
    def paired(
        cls, action: str, options: ChunkOptions, columns_of: Callable[[str], Columns], where: object
    ) -> ActionChunks:
        """Make the chunks that the options ask for. `columns_of` describes a field, given its name."""
        window = action, options.horizon or 1, options.stride, options.tail
        if options.delta_from is None:
            return cls(*window)
        state = columns_of(options.delta_from)
        return cls(*window, state.name, *_Pairing(where, columns_of(action), state, options).resolve())

    @classmethod
    def from_record(cls, action: str, record: Mapping[str, Any]) -> ActionChunks:
        window = action, record["horizon"], record["stride"], record["tail"], record.get("state")
        poses = tuple(Pose(**pose) for pose in record.get("poses", ()))
        return cls(*window, tuple(map(tuple, record.get("deltas", ()))), poses)

    @property
    def offsets(self) -> range:
        return range(0, self.horizon * self.stride, self.stride)

    @property
    def state_width(self) -> int:
        """The number of columns that the state must have at least."""
        ends = [theirs + count for _, theirs, count in self.runs]
        return max([0, *ends, *(max(pose.state_columns) + 1 for pose in self.poses)])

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
            self.make_relative(actions, states)
        return {self.action: actions.reshape(window.shape)}

    def make_relative(self, actions: Any, states: Any, *, undo: bool = False) -> None:
        """Make stored actions relative to their states in place, or with `undo` turn them back.

        Both are NumPy arrays or both are tensors. Their last axis is the flattened row, and the other axes
        of `states` broadcast against those of `actions`.
        """
        for own, theirs, count in self.runs:
            change = states[..., theirs : theirs + count]
            actions[..., own : own + count] += change if undo else -change
        for pose in self.poses:
            form, xp = POSE_FORMATS[pose.format], library_of(actions)
            # The product is a copy, which a backward pass needs once the columns are overwritten.
            poses = form.decode([actions[..., column] * 1 for column in pose.columns], xp)
            frames = form.decode([states[..., column] for column in pose.state_columns], xp)
            changed = (form.absolute if undo else form.relative)(poses, frames, xp)
            for column, values in zip(pose.columns, changed, strict=True):
                actions[..., column] = values


def chunked_fields(
    dataset: Dataset, fields: Sequence[Field], options: ChunkOptions, named: bool
) -> list[Field]:
    """Return which of the chosen `fields` are the actions. `named` says whether the user chose them."""
    dataset.require_episodes("action chunks")
    # A field that is fitted alone may be taken relative to itself, as UMI's poses are.
    others = [field for field in fields if field.name != options.delta_from] or list(fields)
    actions = [field for field in others if field.role == "action"]
    if named and len(others) == 1:
        actions = others
    if not actions or (options.delta_from and len(actions) > 1):
        raise RlstatsError(
            f"{dataset.name}: action chunks need one action field, and there are {len(actions)}. Choose it "
            f"with -k, from: {some(field.name for field in others)}."
        )
    return actions


class Columns(NamedTuple):
    """How many columns a field has, and what they are called."""

    name: str
    width: int
    known: ColumnNames

    def select(self, choice: str, option: str) -> list[int]:
        names, groups = self.known
        return select_columns(choice, self.width, self.name, option, names=names, groups=groups)


class _Pairing:
    """Finds, for columns of the action, those of the state that they are relative to."""

    def __init__(self, where: object, action: Columns, state: Columns, options: ChunkOptions) -> None:
        self._options, self._action, self._state = options, action, state
        self._view = list(range(self._state.width))
        if options.state_columns:
            self._view = self._state.select(options.state_columns, "--delta-from")
        cut = f"[{options.state_columns}]" * bool(options.state_columns)
        self._widths = (
            f"{where}: {action.name} and {state.name}{cut} have {self._action.width} and "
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
        crossed = any(self._view[column] != other for column, other in namesakes.items())
        is_unlike = (
            named and not namesakes and self._state.known.names and self._action.width != len(self._view)
        )
        if crossed or is_unlike:
            by_number = f"{','.join(map(str, own))}@{','.join(str(self._view[column]) for column in own)}"
            raise RlstatsError(
                f"{option} {text} would pair columns of {self._action.name} by number with columns of "
                f"{self._state.name} that have other names. Say which pair up with ACTION@STATE. By number "
                f"that is {by_number}."
            )
        return [(column, self._view[column]) for column in own]

    def _namesakes(self, columns: Sequence[int]) -> dict[int, int]:
        """Return the state's column with the same name as each action column, or in a group of that name."""
        (names, groups), (state_names, state_groups) = self._action.known, self._state.known
        found: dict[int, int] = {}
        for group, members in groups.items():
            if len(state_groups.get(group, ())) == len(members):
                found |= dict(zip(members, state_groups[group], strict=True))
        if names and state_names:
            unique = [name for name in names if names.count(name) == state_names.count(name) == 1]
            found = {names.index(name): state_names.index(name) for name in unique} | found
        return {column: found[column] for column in columns if found.get(column) in self._view}


# One column of one chunk is always held whole.
MAX_HORIZON = 1_000_000
Poses = str | Iterable[str] | Mapping[str, str] | None
"""As `COLUMNS=FORMAT`, or from columns to formats."""


@dataclass(frozen=True)
class ChunkOptions:
    """What the user says about action chunks, before it meets a dataset."""

    horizon: int | None = None
    stride: int = 1
    per_step: bool = False
    tail: str = "repeat"
    delta_from: str | None = None
    state_columns: str | None = None
    """What stood in brackets after the field of `delta_from`."""
    delta_columns: str | None = None
    relative_pose: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        chunked, relative = self.horizon is not None, self.delta_from is not None
        require(
            {
                "--horizon must be at least 1": self.horizon is None or self.horizon >= 1,
                "--stride must be at least 1": self.stride >= 1,
                f"--horizon is limited to {MAX_HORIZON:,} steps, --stride included": (
                    (self.horizon or 0) * self.stride <= MAX_HORIZON
                ),
                "--tail is repeat or drop": self.tail in ("repeat", "drop"),
                "--tail needs --horizon": chunked or self.tail == "repeat",
                "--stride needs --horizon": chunked or self.stride == 1,
                "--per-step needs --horizon": chunked or not self.per_step,
                "--delta-columns needs --delta-from": relative or self.delta_columns is None,
                "--relative-pose needs --delta-from": relative or not self.relative_pose,
            }
        )
        for pose in self.relative_pose:
            columns, _, name = pose.rpartition("=")
            if not columns or name not in POSE_FORMATS:
                raise UsageError(
                    f"--relative-pose is COLUMNS=FORMAT, as in 0:6=xyz-rotvec, not {pose!r}. "
                    f"{suggest(name, POSE_FORMATS)}"
                )

    @classmethod
    def of(
        cls,
        horizon: int | None = None,
        stride: int = 1,
        per_step: bool = False,
        tail: str = "repeat",
        delta_from: str | None = None,
        delta_columns: Any = None,
        relative_pose: Poses = None,
    ) -> ChunkOptions:
        """Make the options from the keywords of a public function."""
        cut = re.fullmatch(r"(.+)\[([^][]+)\]\s*", delta_from or "")
        if isinstance(relative_pose, Mapping):
            relative_pose = [f"{as_text(key, 'relative_pose')}={name}" for key, name in relative_pose.items()]
        return cls(
            horizon,
            stride,
            per_step,
            tail,
            cut[1] if cut else delta_from,
            cut[2] if cut else None,
            as_text(delta_columns, "delta_columns"),
            tuple("=".join(map(str.strip, pose.split("="))) for pose in as_list(relative_pose)),
        )

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> ChunkOptions:
        """Make the options from a fit's `selection`, whose other entries are passed over."""
        own = {name: record[name] for name in vars(cls()) if record.get(name) is not None}
        own["relative_pose"] = tuple(own.get("relative_pose", ()))
        return cls(**own)

    def record(self) -> Json:
        """Return the options as a fit's `selection` holds them, without those that do not apply."""
        said = vars(self) | {
            "stride": self.stride if self.stride > 1 else None,
            "per_step": self.per_step or None,
            "tail": self.tail if self.horizon else None,
            "relative_pose": list(self.relative_pose) or None,
        }
        return {name: value for name, value in said.items() if value is not None}

    def __bool__(self) -> bool:
        return self.horizon is not None or self.delta_from is not None


def require(rules: Mapping[str, bool]) -> None:
    """Raise a usage error with the text of the first rule that does not hold."""
    for rule, holds in rules.items():
        if not holds:
            raise UsageError(f"{rule}.")
