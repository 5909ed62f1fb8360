"""Wrappers that make a live environment look like a normalized dataset (the `gymnasium` extra)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rlstats.aliases import Json, PathLike
from rlstats.errors import RlstatsError, UsageError, import_extra, log, some
from rlstats.formats.stats import Stats, as_stats
from rlstats.online.environments import Key, field_for_box, field_for_path
from rlstats.pairing import Target, normalizers_for
from rlstats.selectors import matches
from rlstats.stats.field import FieldStats
from rlstats.stats.normalizer import Normalizer, output_dtype
from rlstats.stats.presets import DEFAULT_PRESET
from rlstats.trainers.fields import assembled, may_be_deltas, origins

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = import_extra("gymnasium", "gymnasium", "rlstats.gymnasium")

__all__ = ["DenormalizeAction", "NormalizeObservation"]

Preset = str | Mapping[str, str] | None


class NormalizeObservation(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):  # type: ignore[type-arg]
    """Normalize observations with fixed statistics, exactly as `rlstats apply` does a dataset's.

    `preset` and its parts may be the loader's. It is zscore by default, unless the statistics were imported
    from a trainer with another formula. Then it has to be given.

    `key` names the field if there is a choice. In a Dict or Tuple space each floating-point entry that has
    statistics is normalized; there `key` may name their group, or map paths such as "sensors/imu" to fields.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        stats: Stats | PathLike,
        key: Key = None,
        preset: Preset = None,
        **parts: Any,
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, stats=stats, key=key, preset=preset, **parts)
        gym.ObservationWrapper.__init__(self, _single(env))
        self._plan = _Plan(env.observation_space, "observation", as_stats(stats), key, preset, parts)
        self.observation_space = self._plan.normalized_space

    def observation(self, observation: Any) -> Any:
        return self._plan.map(
            observation, lambda value, normalizer, box: normalizer(value, output_dtype(np.dtype(box.dtype)))
        )


class DenormalizeAction(gym.ActionWrapper, gym.utils.RecordConstructorArgs):  # type: ignore[type-arg]
    """Take normalized actions, and hand the environment the original ones, kept within its bounds."""

    def __init__(
        self,
        env: gym.Env[Any, Any],
        stats: Stats | PathLike,
        key: Key = None,
        preset: Preset = None,
        **parts: Any,
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, stats=stats, key=key, preset=preset, **parts)
        gym.ActionWrapper.__init__(self, _single(env))
        stats = as_stats(stats)
        if reference := stats.selection.get("delta_from"):
            raise RlstatsError(
                f"the actions in {stats.label} are deltas from {reference!r}, which the environment does not "
                "take. Turn them into actions with rlstats.Deployment, which adds the state."
            )
        self._plan = _Plan(env.action_space, "action", stats, key, preset, parts)
        self.action_space = self._plan.normalized_space
        names = [name for one in self._plan.normalizers.values() for name in origins(stats, one.name)]
        # An environment may well take what a trainer's actions are, and then the program is right as it is.
        if any(may_be_deltas(stats, name) for name in names):
            log.warning(
                "the actions in %s may be deltas from a state, which this wrapper does not add back. If they "
                "are, use rlstats.Deployment.",
                stats.label,
            )

    def action(self, action: Any) -> Any:
        return self._plan.map(action, _original_action)


def _original_action(value: Any, normalizer: Normalizer, box: gym.spaces.Box) -> Any:
    action = np.clip(normalizer.inverse(value, np.float64), box.low, box.high)
    return (action if np.dtype(box.dtype).kind == "f" else np.rint(action)).astype(box.dtype)


def _single(env: Any) -> Any:
    if isinstance(env, gym.vector.VectorEnv):
        raise UsageError(
            "this wraps one environment. For a vector of them, wrap each: "
            "gymnasium.make_vec(..., wrappers=[lambda env: Wrapper(env, stats)])."
        )
    return env


class _Plan:
    """The normalizer of each Box of a space, by path. A Box that is the whole space has the path ""."""

    def __init__(
        self, space: gym.Space[Any], role: str, stats: Stats, key: Key, preset: Preset, parts: dict[str, Any]
    ) -> None:
        self.space = space
        fields = _fields(space, role, stats, key)
        own, boxes = assembled(stats, {field.name: field.name for field in fields.values()}), _boxes(space)
        targets = [Target(field.name, boxes[path].shape, in_batches=True) for path, field in fields.items()]
        formula = _formula(stats, list(own), role, preset, parts)
        paired = normalizers_for(own, targets, formula, f"the environment's {role}")
        self.normalizers = {path: paired[field.name] for path, field in fields.items()}
        self.normalized_space = self._normalized(space, "")

    def map(self, value: Any, change: Callable[[Any, Normalizer, gym.spaces.Box], Any]) -> Any:
        """Return a value of the space with `change` applied to each Box that has a normalizer."""

        def visit(value: Any, space: Any, path: str) -> Any:
            if path in self.normalizers:
                return change(value, self.normalizers[path], space)
            changed = {key: visit(value[key], child, at) for key, at, child in _children(space, path)}
            if not changed:
                return value
            return tuple(changed.values()) if isinstance(space, gym.spaces.Tuple) else {**value, **changed}

        return visit(value, self.space, "")

    def _normalized(self, space: Any, path: str) -> Any:
        if path in self.normalizers:
            # The widest float32 is a common stand-in for infinity, and may become just that.
            with np.errstate(over="ignore"):
                dtype = output_dtype(space.dtype)
                ends = [
                    self.normalizers[path](end, np.float64).astype(dtype) for end in (space.low, space.high)
                ]
            return gym.spaces.Box(np.minimum(*ends), np.maximum(*ends), space.shape, dtype.type)
        children = [(key, self._normalized(child, at)) for key, at, child in _children(space, path)]
        if isinstance(space, gym.spaces.Tuple):
            return gym.spaces.Tuple(child for _, child in children)
        return gym.spaces.Dict(children) if children else space


def _formula(stats: Stats, names: list[str], role: str, preset: Preset, parts: Json) -> Json:
    """Return the preset and parts of these fields, from settings that may be those of a whole loader."""
    sources, imported = {name: origins(stats, name) for name in names}, stats.origin.get("formulas", {})
    usual = {imported.get(one, {}).get("preset", DEFAULT_PRESET) for own in sources.values() for one in own}
    if preset is None and (others := usual - {DEFAULT_PRESET}):
        raise UsageError(
            f"{stats.label} is imported, and its trainer usually normalizes {some(names)} by "
            f"{some(sorted(others))}. Pass the preset that your model was trained with: that, or zscore."
        )

    def is_for_others(pattern: str) -> bool:
        for name, own in sources.items():
            if any(matches(one, pattern) for one in own) and not all(
                matches(n, pattern) for n in (name, *own)
            ):
                raise UsageError(
                    f"{pattern!r} names a piece of {name}, which is normalized as one field. Give one value "
                    f"for all of it, under the name {name!r} or without a dict."
                )
        return any(matches(one, pattern) for one in stats) and not any(matches(one, pattern) for one in names)

    if role == "action" and isinstance(preset, Mapping) and preset and all(map(is_for_others, preset)):
        raise UsageError(
            f"no preset names {some(names)}. Give the one that the model was trained with, or leave this "
            "wrapper out if it predicts the stored actions."
        )
    formula: Json = {"preset": DEFAULT_PRESET if preset is None else preset, **parts}
    for part, value in formula.items():
        if isinstance(value, Mapping):
            formula[part] = {pattern: one for pattern, one in value.items() if not is_for_others(pattern)}
    return formula


def _children(space: gym.Space[Any], path: str) -> list[tuple[Any, str, gym.Space[Any]]]:
    """Return (key, path, space) of each entry. The entries of a Tuple are named as in Minari's files."""
    prefix = f"{path}/" if path else ""
    if isinstance(space, gym.spaces.Dict):
        return [(key, f"{prefix}{key}", child) for key, child in space.spaces.items()]
    if isinstance(space, gym.spaces.Tuple):
        return [(i, f"{prefix}_index_{i}", child) for i, child in enumerate(space.spaces)]
    return []


def _boxes(space: gym.Space[Any], path: str = "") -> dict[str, gym.spaces.Box]:
    if isinstance(space, gym.spaces.Box):
        return {path: space}
    return {at: box for _, own, child in _children(space, path) for at, box in _boxes(child, own).items()}


def _fields(space: gym.Space[Any], role: str, stats: Stats, key: Key) -> dict[str, FieldStats]:
    """Return the field of each Box that is to be normalized, by its path."""
    if isinstance(space, gym.spaces.Box):
        return {"": field_for_box(stats, key, role, space.shape)}
    boxes = _boxes(space)
    if not boxes:
        raise RlstatsError(f"the {role} space is {space}, and only a Box can be normalized.")
    if not isinstance(key, Mapping):
        boxes = {path: box for path, box in boxes.items() if np.dtype(box.dtype).kind == "f"}
    elif unknown := key.keys() - boxes.keys():
        raise RlstatsError(f"the {role} space has no Box {some(sorted(unknown))}. It has {some(boxes)}.")
    found = {path: field_for_path(stats, key, role, path, box.shape) for path, box in boxes.items()}
    fields = {path: field for path, field in found.items() if field is not None}
    if not fields:
        raise RlstatsError(
            f"no field of {stats.label} ({some(stats)}) matches a floating-point entry of the {role} space "
            f"({some(boxes)}). Map them with key={{PATH: FIELD}}."
        )
    if len(fields) < len(found) and not isinstance(key, Mapping):
        lacking = some(found.keys() - fields.keys())
        log.warning("%s has no statistics for the %s %s, so it is left as it is", stats.label, role, lacking)
    return fields
