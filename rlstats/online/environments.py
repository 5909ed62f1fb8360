"""Match the fields of a fit to a live environment, and seed the statistics of other libraries' wrappers.

Neither Gymnasium nor Stable-Baselines3 is imported.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, log, some
from rlstats.formats.stats import Stats, as_stats
from rlstats.online.running import starting_moments
from rlstats.pairing import Target, mismatch
from rlstats.stats.coefficients import adjusted
from rlstats.stats.field import FieldStats
from rlstats.stats.presets import PRESETS
from rlstats.trainers.fields import assemble, is_image, no_main_field, row_shape, with_role

Key = str | Mapping[str, str] | None
"""A field; for a Dict space, the group that holds its fields, or a mapping from its paths to fields."""
Env = TypeVar("Env")
# Both libraries start from the same prior.
_PRIOR = PRESETS["sb3"].formula
# An attribute of an environment that has been loaded, for which another process can ask.
_LOADED = "loaded_by_rlstats"


def field_for_box(stats: Stats, key: Key, role: str, shape: tuple[int, ...]) -> FieldStats:
    """Return the field that `key` names (or `a+b`, joined), or else the only one of that role that fits."""
    if isinstance(key, Mapping):
        raise RlstatsError(f"the {role} space is a single array, so key must be one field's name.")
    if key is None:
        images = [name for name, field in stats.items() if field.role == role and is_image(field)]
        names = with_role(stats, role) + images
        fitting = [name for name in names if row_shape(stats[name]) == shape] or names
        if len(fitting) != 1:
            raise no_main_field(stats, role, 'Name it with key="FIELD", or join several with "FIELD+FIELD".')
        key = fitting[0]
    return _checked(assemble(stats, key, key), shape, role)


def field_for_path(stats: Stats, key: Key, role: str, path: str, shape: tuple[int, ...]) -> FieldStats | None:
    """Return the field, if any, for the entry of a Dict or Tuple space at a path such as `sensors/imu`."""
    if isinstance(key, Mapping):
        return _checked(assemble(stats, key[path], key[path]), shape, role) if path in key else None
    if key is not None:
        names = [name for name in stats if name == f"{key.rstrip('/')}/{path}"]
    else:
        own = {*with_role(stats, role), *(name for name, field in stats.items() if field.role == role)}
        names = [n for n in stats if n in own and path in (n, n.partition("/")[2], n.partition(".")[2])]
    if len(names) > 1:
        raise RlstatsError(f"{some(names)} all fit the {role} {path!r}. Choose with key={{{path!r}: FIELD}}.")
    return _checked(stats[names[0]], shape, role) if names else None


def _checked(field: FieldStats, shape: tuple[int, ...], role: str) -> FieldStats:
    if mismatch(Stats({field.name: field}), Target(field.name, shape, in_batches=True)):
        raise RlstatsError(
            f"the statistics of {field.name!r} have shape {field.shape}, and the environment's {role} has "
            f"shape {shape}. Check that the dataset is of this environment, or choose a field with key=."
        )
    return field


def load_into(env: Env, stats: Stats | PathLike, key: Key = None, *, count: int | None = None) -> Env:
    """Set the statistics of every normalizing wrapper around `env`, as if it had seen the dataset.

    That is Stable-Baselines3's VecNormalize, and Gymnasium's NormalizeObservation and NormalizeReward, single
    or vector. `key` names the observation field if there is a choice; for a Dict space it may map entries to
    fields. With `count`, the dataset weighs as that many steps. Returns `env`, unchanged after an error.
    """
    stats = as_stats(stats)
    pairs = [pair for layer in _layers(env) for pair in _targets(vars(layer), stats, key)]
    if not pairs:
        raise RlstatsError(
            f"{env} has no wrapper that normalizes. Wrap it in VecNormalize, NormalizeObservation or "
            "NormalizeReward first."
        )
    states = [_state(field, np.shape(running.mean), count) for running, field in pairs]
    for (running, _), state in zip(pairs, states, strict=True):
        running.mean, running.var, running.count = state
    setattr(env, _LOADED, True)
    return env


def _layers(env: Any) -> Iterator[Any]:
    """Yield an environment and all that it wraps, with the members of a vector that run in this process."""
    # Through `vars`, because some wrappers forward unknown attributes to the next one.
    if hasattr(env, "__dict__"):
        _require_loaded_members(env)
        yield env
        for inner in vars(env).get("envs") or [vars(env).get("venv", vars(env).get("env"))]:
            yield from _layers(inner)


def _require_loaded_members(env: Any) -> None:
    """Refuse a vector whose members run in other processes, and have statistics that were not loaded."""
    ask = env.call if "parent_pipes" in vars(env) else env.env_method if "remotes" in vars(env) else None
    # Before Gymnasium 1.0 the question would end the members' processes.
    if ask and hasattr(getattr(sys.modules.get("gymnasium"), "Env", None), "has_wrapper_attr"):
        answers = (ask("has_wrapper_attr", name) for name in (_LOADED, "obs_rms", "return_rms"))
        if any(any(normalizes) and not loaded for loaded, *normalizes in zip(*answers, strict=True)):
            raise RlstatsError(
                f"the members of {env} normalize in other processes, which load_into cannot reach from here. "
                "Call it in the function that makes each member, or wrap the vector instead of its members."
            )


def _targets(wrapper: Mapping[str, Any], stats: Stats, key: Key) -> Iterator[tuple[Any, FieldStats]]:
    """Yield each running statistic among a wrapper's attributes, with the field that is to fill it."""
    observations = wrapper.get("obs_rms")
    if isinstance(observations, Mapping):
        for path, running in observations.items():
            field = field_for_path(stats, key, "observation", path, np.shape(running.mean))
            if field is None:
                raise RlstatsError(
                    f"{stats.label} has no field for the observation {path!r}, only {some(stats)}. Name it "
                    f"with key={{{path!r}: FIELD}}, or leave it out of norm_obs_keys."
                )
            yield running, field
    elif observations is not None:
        yield observations, field_for_box(stats, key, "observation", np.shape(observations.mean))
    returns = wrapper.get("ret_rms", wrapper.get("return_rms"))
    if returns is None or not wrapper.get("norm_reward", True):
        return
    if "discounted_return" not in stats.episodes:
        log.warning("%s holds no returns, so the scaling of rewards starts afresh", stats.label)
        return
    gamma = stats.selection.get("gamma", 0.99)
    if gamma != wrapper["gamma"]:
        raise RlstatsError(
            f"{stats.label} discounts returns by {gamma}, and the wrapper by {wrapper['gamma']}. Run "
            f"`rlstats fit` again with --gamma {wrapper['gamma']}."
        )
    yield returns, stats.episodes["discounted_return"]


def _state(field: FieldStats, shape: tuple[int, ...], count: int | None) -> tuple[Any, Any, float]:
    """Return the mean, variance and count that a wrapper would have after seeing the field's values."""
    moments = starting_moments(field, count)
    mean, var = (
        np.broadcast_to(part.reshape(field.shape), shape).copy()
        for part in adjusted(moments.count, moments.mean, moments.m2, _PRIOR)
    )
    # The wrappers count steps, where statistics per channel count pixels.
    steps = count or (field.per != "element" and field.rows) or moments.count.max()
    return mean, var, float(steps) + _PRIOR.prior_count
