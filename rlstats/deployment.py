"""`rlstats.Deployment`, which stands between a trained policy and the robot or environment that it drives."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

import numpy as np

from rlstats.aliases import PathLike, Shape
from rlstats.arguments import PartKeywords
from rlstats.datasets.names import ColumnNames
from rlstats.derived.chunks import ActionChunks, ChunkOptions, Columns, Poses
from rlstats.errors import RlstatsError, UsageError, some
from rlstats.formats.stats import Stats, as_stats
from rlstats.images import checked_size, resize_frame
from rlstats.keywords import DICT, PRESET, STATS, TEXT, given, takes_options
from rlstats.pairing import (
    Target,
    derivation_of,
    is_for_rewards,
    is_singled_out,
    needs_no_stats,
    normalizers_for,
    preset_of,
    singled_out,
)
from rlstats.selectors import matches
from rlstats.stats.field import FieldStats
from rlstats.stats.normalizer import (
    Normalizer,
    apply_formula,
    library_of,
    narrowed,
    output_dtype,
    real_array,
    rounded,
    undo_formula,
)
from rlstats.stats.presets import EVERY_FIELD, NO_PRESET
from rlstats.stats.ranges import Outside, TrainingRange
from rlstats.trainers.fields import is_image, may_be_deltas, row_shape, with_role

T = TypeVar("T")
Observation = Mapping[str, Any]
_CAMERA_NAME = re.compile("image|img|rgb|depth|pixel|cam", re.IGNORECASE)


class Deployment:
    """Normalizes live observations as the `Loader` did, and turns a model's outputs into actions.

    Give it the `stats`, `preset`, parts, `steps` and `resize` that the loader had, and `group` for one group.
    Values may be single steps, histories or batches, as NumPy arrays or as torch tensors on any device.

    Imported statistics use their trainer's formula unless there is a `preset`. They do not record what the
    actions are relative to. `delta_from`, `delta_columns` and `relative_pose` say so, as they do in `fit`,
    and `delta_from="none"` says that the trainer subtracted nothing.
    """

    @takes_options(PartKeywords, stats=STATS, preset=PRESET, steps=DICT, delta_from=TEXT)
    def __init__(
        self,
        stats: Stats | PathLike,
        preset: str | Mapping[str, str] | None = None,
        *,
        group: str | int | None = None,
        steps: Mapping[str, Iterable[int]] | None = None,
        resize: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        delta_from: str | None = None,
        delta_columns: Any = None,
        relative_pose: Poses = None,
        **options: Unpack[PartKeywords],
    ) -> None:
        self._stats = stats = _usable(as_stats(stats).group(group))
        is_imported = "imported_from" in stats.origin
        if delta_from and not is_imported:
            raise UsageError(f"{stats.label} records what its actions are relative to. Leave out delta_from.")
        formula = _trainers_formula(stats) if is_imported and preset is None else {"preset": preset}
        self._formula = formula | given(options, PartKeywords)
        self._normalizers = _normalizers(stats, self._formula)
        state = None if delta_from == "none" else delta_from
        stated = ChunkOptions.of(delta_from=state, delta_columns=delta_columns, relative_pose=relative_pose)
        self._chunks = _relative_fields(stats, stated or ChunkOptions.from_record(stats.selection))
        self._horizons = {name: None if is_imported else one.horizon for name, one in self._chunks.items()}
        self._steps = {pattern: list(offsets) for pattern, offsets in (steps or {}).items()}
        self._shapes = {name: _shape_of(field) for name, field in stats.items()}
        self._cameras = {name for name, field in stats.items() if _is_camera(field)}
        sizes = resize if isinstance(resize, Mapping) else {} if resize is None else {EVERY_FIELD: resize}
        self._sizes = {pattern: checked_size(size) for pattern, size in sizes.items()}
        self._ranges = {name: TrainingRange(field, self._shapes[name]) for name, field in stats.items()}
        self._observed = [name for name in with_role(stats, "observation") if name in self._normalizers]
        actions = with_role(stats, "action")
        self._outputs = [*self._chunks] or [name for name in actions if name in self._normalizers] or actions
        self._doubts = {name: self._doubt(name, delta_from is not None) for name in (*actions, *self._chunks)}
        self._latest: dict[str, Any] = {}
        """The arrays that `normalize` returned last, to notice if one is given back as the state."""

    def _doubt(self, name: str, is_stated: bool) -> str | None:
        """Return why a model's output for this field could mean two things, if it could."""
        stats = self._stats
        is_derived = name in self._chunks or stats[name].per_step or "imported_from" in stats.origin
        if is_derived and name not in self._normalizers and preset_of(self._formula, name) != NO_PRESET:
            return (
                f"no preset names {name}. Give the one that the model was trained with, as in "
                f"preset={{{name!r}: 'quantile'}}, or {{{name!r}: 'none'}} if it predicts the stored actions"
            )
        if not is_stated and name in self._normalizers and may_be_deltas(stats, name):
            return (
                f"{stats.label} does not say whether {name} holds deltas from a state. If the trainer "
                "subtracts a state, pass delta_from=STATE and delta_columns, as to `fit`. If it does not, "
                "pass delta_from='none'"
            )
        return None

    def __repr__(self) -> str:
        lines = [f"{name}: {one.formula}" for name, one in self._normalizers.items()]
        lines += [
            f"{n} is relative to {one.state}" for n, one in self._chunks.items() if n in self._normalizers
        ]
        return "\n  ".join([f"Deployment of {self._stats.label}", *lines])

    def normalize(self, observation: Observation) -> dict[str, Any]:
        """Return the model's input. Entries that the loader would leave as they are pass through."""
        result = dict(_as_dict(observation))
        for name, values in observation.items():
            if self._sizes:
                values = result[name] = self._resized(name, values)
            owner = name if name in self._normalizers else self._owner(name, observation)
            if owner is not None:
                source = self._array(owner, values)
                wide = self._as_fitted(owner, source, observation)
                result[name] = _narrowed(apply_formula(wide, *self._numbers(owner, wide)), source, name)
                if isinstance(source, np.ndarray):
                    self._latest[name] = result[name]
        return result

    def actions(self, output: Any, observation: Observation | None = None) -> Any:
        """Return the actions to send, in the shape of `output`. Several action fields go in a dict.

        Relative actions need the `observation` that the model saw, as it was before `normalize`. Normalized
        actions that were stored as integers are rounded to their stored type.
        """
        if isinstance(output, Mapping):
            return {name: self._action(name, values, observation) for name, values in output.items()}
        if len(self._outputs) == 1:
            return self._action(self._outputs[0], output, observation)
        known = {*self._observed, *self._cameras, *with_role(self._stats, "reward")}
        others = [name for name in self._normalizers if _observation_of(self._stats, name) not in known]
        if names := self._outputs or others:
            raise UsageError(f"say what the output is: pass a dict of arrays by field, from {some(names)}.")
        return output

    def outside(self, observation: Observation, margin: float = 0.0) -> list[Outside]:
        """Return the columns that are beyond their training range or not finite. Actions can be checked too.

        `margin` widens each range on both sides, by that share of its width.
        """
        if self._ranges.keys().isdisjoint(_as_dict(observation)):
            label, names = self._stats.label, some(self._stats)
            raise RlstatsError(f"{label} describes none of {some(observation)}. Its fields are {names}.")
        found = []
        for name, entry in observation.items():
            if name not in self._ranges:
                # By its shape alone, a velocity that was not fitted would pass for misnamed actions.
                actions = [one for one in with_role(self._stats, "action") if one in name or name in one]
                self._refuse_if_misnamed(name, observation, actions)
                continue
            values = _in_numpy(self._array(name, entry))
            if name in self._chunks:
                values = self._as_fitted(name, values, observation)
            found += self._ranges[name].outside(values, margin)
        return found

    def _action(self, name: str, output: Any, observation: Observation | None) -> Any:
        if doubt := self._doubts.get(name):
            raise UsageError(f"the model's output cannot be turned into actions, since {doubt}.")
        if name not in self._normalizers:
            return self._array(self._stats[name].name, output)
        wide = _widened(source := self._array(name, output))
        wide = undo_formula(wide, *self._numbers(name, wide)[:3])
        if name in self._chunks:
            wide = self._relative(name, wide, self._state(name, observation, wide), undo=True)
        field = self._stats[name]
        if (stored := np.dtype(field.stored_dtype or (field.stored or field).dtype)).kind in "biu":
            return _rounded(wide, stored, name)
        # Half precision would be off by up to 0.01 in a joint's position.
        return _narrowed(wide, source, name, least_bytes=4)

    def _numbers(self, name: str, like: Any) -> Any:
        """Return the numbers that `apply_formula` takes, in the library and on the device of `like`."""
        own = self._normalizers[name]
        return own.numbers() if library_of(like) is np else like.new_tensor(own.table()).unbind()

    def _resized(self, name: str, values: Any) -> Any:
        """Return a camera's frames at the size that `resize` gives them, and any other entry as it is."""
        name = _observation_of(self._stats, name)
        size = _last_match(self._sizes, name)
        if not size or (name in self._shapes and name not in self._cameras) or np.ndim(values) < 2:
            return values
        shape = tuple(np.shape(values))
        is_named = any(matches(name, pattern) for pattern in self._sizes.keys() - {EVERY_FIELD})
        is_picture = "uint" in str(getattr(values, "dtype", "")) or _CAMERA_NAME.search(name)
        if not (is_named or name in self._cameras or (is_picture and _is_large(shape[-3:]))):
            return values
        frames = np.asarray(values if library_of(values) is np else values.detach().cpu())
        is_grey = self._has_no_channels(name, shape)
        frames = resize_frame(frames[..., None], size)[..., 0] if is_grey else resize_frame(frames, size)
        return frames if library_of(values) is np else values.new_tensor(frames)

    def _has_no_channels(self, name: str, shape: Shape) -> bool:
        """Return whether the axes before the last two are a batch or a history, and not a frame's own."""
        if name in self._cameras:
            return len(row_shape(self._stats[name])) == 2 and shape[-1] > 4
        # Channels are resized like frames of their own, except that three are taken for colours.
        is_history = len(_last_match(self._steps, name) or ()) == 3 and shape[-4:-3] != (3,)
        return _is_large(shape[-2:]) and (shape[-3:-2] != (3,) or is_history or "depth" in name.lower())

    def _owner(self, name: str, observation: Observation) -> str | None:
        """Return the field or pattern whose numbers serve an entry that has none of its own."""
        if name in self._shapes:
            return None
        own = _observation_of(self._stats, name)
        for owner, one in self._normalizers.items():
            if owner == own or (owner not in self._shapes and matches(own, owner)):
                return owner
            if name == "returns_to_go" and owner in with_role(self._stats, "reward"):
                if one.clips or one.shift.any() or one.offset.any():
                    raise RlstatsError(
                        f"{owner} is shifted or clipped, so a return cannot be normalized as a whole. Leave "
                        "returns_to_go out, and sum the normalized rewards."
                    )
                return owner
        self._refuse_if_misnamed(name, observation)
        return None

    def _refuse_if_misnamed(self, name: str, observation: Observation, actions: Sequence[str] = ()) -> None:
        """Refuse an unknown entry in the shape of a missing field or a goal, which would pass as it is."""
        values = observation[name]
        shape = tuple(getattr(values, "shape", (len(values),) if isinstance(values, list | tuple) else ()))
        is_goal = "goal" in name.lower()
        for field in (*self._observed, *actions):
            row = self._shapes[field]
            if (is_goal or field not in observation) and row and shape[-len(row) :] == row:
                remedy = "use this name" + ", in a call of its own for a goal" * is_goal
                raise RlstatsError(
                    f"{self._stats.label} has no field {name!r}. If that is {field!r}, {remedy}. If not, "
                    "leave it out of the dict."
                )

    def _array(self, name: str, values: Any, row: Shape | None = None) -> Any:
        """Return values as an array or a tensor. Their last axes must be those of the field, or `row`."""
        array = real_array(values, name) if library_of(values) is np else values
        row = self._shapes.get(name, ()) if row is None else row
        tail = tuple(array.shape[max(array.ndim - len(row), 0) :])
        if name in self._cameras and len(tail) == len(row):
            _refuse_other_scale(self._stats[name], array)
            tail = tuple(1 if own == 1 else length for own, length in zip(row, tail, strict=True))
        if tail != row:
            raise RlstatsError(
                f"the statistics of {name} have shape {row}, but the values have shape {tuple(array.shape)}, "
                "which does not end in that. Check the order of the axes, and cut off any padding."
            )
        return array

    def _row(self, name: str) -> Shape:
        """Return the shape of a field at one step."""
        return self._shapes[name][self._stats[name].per_step :]

    def _as_fitted(self, name: str, source: Any, observation: Observation) -> Any:
        """Return a wide copy of stored values, made relative if the statistics are of relative ones."""
        wide, chunks = _widened(source), self._chunks.get(name)
        if not chunks:
            return wide
        if chunks.state != name:
            return self._relative(name, wide, self._state(name, observation, wide))
        # A field that is relative to itself has its state in the first step of each chunk.
        state = self._step(name, wide, list(chunks.offsets)) if chunks.horizon > 1 else wide
        return self._relative(name, _widened(source), state)

    def _state(self, name: str, observation: Observation | None, like: Any) -> Any:
        """Return the state that actions are relative to, in the library and on the device of `like`."""
        key = str(self._chunks[name].state)
        if observation is None or key not in _as_dict(observation):
            raise RlstatsError(
                f"{name} is relative to {key}, which is missing. Pass the observation that the model saw, "
                f"as in actions(output, {{{key!r}: state}})."
            )
        if observation[key] is self._latest.get(key, self):
            raise RlstatsError(f"this {key} came from `normalize`. Pass it as the robot measured it.")
        state = self._array(key, observation[key], self._row(key) if key in self._shapes else ())
        xp = library_of(like)
        if xp is np:
            state = _in_numpy(state).astype(np.float64)
        else:
            state = (xp.tensor(state) if isinstance(state, np.ndarray) else state).to(like.device, like.dtype)
        offsets = None if key == name else _last_match(self._steps, key)
        return self._step(key, state, offsets) if offsets else state

    def _row_axes(self, name: str) -> int:
        """A state that has no statistics of its own is taken to be a vector."""
        return len(self._row(name)) if name in self._shapes else 1

    def _step(self, name: str, window: Any, offsets: list[int]) -> Any:
        """Return the present step of a window that holds the steps at these offsets."""
        axis = window.ndim - 1 - self._row_axes(name)
        if axis < 0 or window.shape[axis] != len(offsets) or 0 not in offsets:
            raise RlstatsError(
                f"{name} has shape {tuple(window.shape)}, but it should have a row for each of the steps "
                f"{some(offsets)}, and step 0 must be among them."
            )
        return window[(slice(None),) * axis + (offsets.index(0),)]

    def _relative(self, name: str, actions: Any, state: Any, undo: bool = False) -> Any:
        """Return actions relative to the state, or with `undo` the reverse. It may overwrite `actions`."""
        chunks, horizon, key = self._chunks[name], self._horizons[name], str(self._chunks[name].state)
        row, shape = self._row(name), tuple(actions.shape)
        axes, batch = shape[: len(shape) - len(row)], tuple(state.shape[: state.ndim - self._row_axes(key)])
        width = math.prod(state.shape[len(batch) :])
        if math.prod((*axes[:-1], *batch)) == 1:
            batch = axes[:-1]  # A batch of one needs its axis on only one side.
        # Each one-step delta is from its own state, so such deltas make no chunk.
        is_chunks = len(axes) > len(batch) and axes[:-1] == batch and (horizon != 1 or axes[-1] == 1)
        # A state for each step of a chunk is far more likely a history than a batch.
        is_steps = axes == batch and (not axes or horizon == 1 or horizon not in (None, axes[-1]))
        if not (is_chunks or is_steps) or width < chunks.state_width:
            each = "action" if horizon == 1 else "chunk of actions"
            raise RlstatsError(
                f"{name} has shape {shape} and {key} has shape {tuple(state.shape)}, but there must be one "
                f"whole state for each {each}. If {key} is a history, give Deployment the steps that the "
                f"loader had, as in steps={{{key!r}: range(-1, 1)}}."
            )
        # A lone state gets no axis for the chunk, since NumPy is quicker with plain numbers.
        state = state.reshape(*batch, 1, width) if is_chunks and batch else state.reshape(*batch, width)
        chunks.make_relative(flat := actions.reshape(*axes, math.prod(row)), state, undo=undo)
        return flat.reshape(shape)


def _usable(stats: Stats) -> Stats:
    """Return the statistics, unless they cannot say how a model's inputs and outputs were made."""
    if stats.selection.get("transform"):
        raise RlstatsError(
            f"{stats.label} was fitted with a transform, which cannot be undone. Fit with --delta-from "
            "instead, or use Stats.normalizer and undo the transform yourself."
        )
    for group in stats.groups.values():
        for name in {*with_role(group, "observation"), *with_role(group, "action")} - stats.fields.keys():
            raise RlstatsError(
                f"only the groups of {stats.label} have statistics for {name}. Choose one with --group: "
                f"{some(stats.groups)}."
            )
    return stats


def _trainers_formula(stats: Stats) -> dict[str, Any]:
    """Return the presets and parts that the trainer of imported statistics uses by default."""
    if stats.origin["imported_from"] == "openpi":
        raise UsageError(
            f"{stats.label} does not say which of openpi's formulas the model was trained with. Name it for "
            "the state and the actions in preset: openpi for pi0, or openpi-quantile for its other models."
        )
    formula: dict[str, Any] = {"preset": {EVERY_FIELD: NO_PRESET}}
    for name in (name for role in ("observation", "action", "reward") for name in with_role(stats, role)):
        for part, value in stats.origin["formulas"][name].items():
            formula.setdefault(part, {})[name] = value
    return formula


def _normalizers(stats: Stats, formula: Mapping[str, Any]) -> dict[str, Normalizer]:
    """Return a normalizer for each field that the loader would normalize, given the same formula."""
    floats = [name for name in with_role(stats, "observation") if np.dtype(stats[name].dtype).kind == "f"]
    observed = [name for name in floats if not _is_camera(stats[name])]
    usual = with_role(stats, "reward") if is_for_rewards(formula) else observed
    wanted = {name for name in stats if name in usual or is_singled_out(formula, name)}
    fitted = [
        Target(
            name, _shape_of(field), _observation_of(stats, name), derivation_of(stats, name), in_batches=True
        )
        for name, field in stats.items()
    ]
    targets = [target for target in fitted if wanted & {target.name, target.next_of}]
    # Fields without statistics are known only by the pattern that gave them a preset.
    targets += [
        Target(pattern, (), in_batches=True)
        for pattern in singled_out(formula)
        if needs_no_stats(formula["preset"][pattern]) and not any(matches(name, pattern) for name in stats)
    ]
    chosen = [target for target in targets if preset_of(formula, target.next_of or target.name) != NO_PRESET]
    return normalizers_for(stats, chosen, formula, "Deployment")


def _observation_of(stats: Stats, name: str) -> str:
    """Return the entry whose numbers and size the loader gives this one: itself, unless it is a next one."""
    own = re.sub("^next[_./]", "", name)
    is_next = name not in stats or (stats[name].role == "next_observation" and own in stats)
    return own if is_next else name


def _last_match(options: Mapping[str, T], name: str) -> T | None:
    return next((options[pattern] for pattern in reversed([*options]) if matches(name, pattern)), None)


def _relative_fields(stats: Stats, options: ChunkOptions) -> dict[str, ActionChunks]:
    """Return how the field that is relative to a state was made, if there is one."""
    if not options.delta_from:
        return {}
    if recorded := {name: field.derivation for name, field in stats.items() if field.derivation}:
        return {name: ActionChunks.from_record(name, record) for name, record in recorded.items()}
    # Imported statistics, and those of the first release, have no record of the columns that pair up.
    actions = with_role(stats, "action")
    names = [n for n in stats if stats[n].per_step or derivation_of(stats, n)] or actions
    if len(names) != 1:
        raise UsageError(
            f"delta_from needs one action field, and {stats.label} has {len(names)}: {some(names)}. Join "
            "them with `rlstats import --field action=FIELD+FIELD`."
        )

    def columns_of(name: str) -> Columns:
        field = stats[name]
        width = math.prod(row_shape(field)[field.per_step :])
        return Columns(name, width, ColumnNames(field.names, field.column_groups or {}))

    return {names[0]: ActionChunks.paired(names[0], options, columns_of, stats.label)}


def _is_camera(field: FieldStats) -> bool:
    """Return whether a field is a picture. Those of floats, such as depths, are known by their size."""
    row = row_shape(field)[field.per_step :]
    return is_image(field) or (_is_large(row) and (field.per == "channel" or len(row) > 2))


def _is_large(shape: Shape) -> bool:
    """Return whether two axes are long enough to be the height and the width of a picture."""
    return sum(length >= 16 for length in shape) >= 2


def _shape_of(field: FieldStats) -> Shape:
    """Return the last axes of a field's values. In those of a camera, 1 stands for any length."""
    if _is_camera(field):
        return field.shape
    # Rewards come as (N,) or as (N, 1).
    return () if field.role == "reward" and math.prod(field.shape) == 1 else row_shape(field)


def _refuse_other_scale(field: FieldStats, frames: Any) -> None:
    if field.dtype is None and "uint8" in str(frames.dtype) and field.has("max") and field.max.max() <= 1:
        raise RlstatsError(
            f"the statistics of {field.name} are of colours from 0 to 1. Divide the frames by 255."
        )


def _as_dict(observation: Any) -> Observation:
    if not isinstance(observation, Mapping):
        raise UsageError("an observation is a dict of arrays by field, as in {'observations': values}.")
    return observation


def _widened(values: Any) -> Any:
    """Return a copy in float64, or in float32 on Apple's GPUs, which have nothing wider."""
    xp = library_of(values)
    if xp is np:
        return values.astype(np.float64)
    return values.to(xp.float32 if values.device.type == "mps" else xp.float64, copy=True)


def _narrowed(result: Any, source: Any, name: str, least_bytes: int = 0) -> Any:
    """Round a result to the type of its source, or to float32 if that is an integer or too narrow."""
    xp = library_of(source)
    if xp is np:
        dtype = source.dtype if source.itemsize >= least_bytes else np.dtype(np.float32)
        return narrowed(np.asarray(result), output_dtype(dtype), name)
    keeps = source.is_floating_point() and source.dtype.itemsize >= least_bytes
    return result.to(source.dtype if keeps else xp.float32)


def _rounded(actions: Any, dtype: np.dtype[Any], name: str) -> Any:
    """Return actions as the integers that were stored, in their own library and on their device."""
    values = _in_numpy(actions)
    if not np.isfinite(values).all():
        raise RlstatsError(f"{name} is {dtype}, which has no NaN or infinity. Check the model's output.")
    xp, whole = library_of(actions), rounded(values, dtype)
    return whole if xp is np else xp.as_tensor(whole, device=actions.device)


def _in_numpy(values: Any) -> Any:
    return values if library_of(values) is np else values.detach().cpu().double().numpy()
