"""Seed the running statistics of other libraries' environment wrappers. Neither library is imported."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, log, some
from rlstats.formats.stats import Stats, as_stats
from rlstats.online.running import starting_moments
from rlstats.stats.coefficients import adjusted
from rlstats.stats.field import FieldStats
from rlstats.stats.presets import PRESETS
from rlstats.trainers.spaces import Key, field_for_box, field_for_path

Env = TypeVar("Env")
# Both libraries start from the same prior.
_PRIOR = PRESETS["sb3"].formula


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
    return env


def _layers(env: Any) -> Iterator[Any]:
    # Through `vars`, because some wrappers forward unknown attributes to the next one.
    while hasattr(env, "__dict__"):
        yield env
        env = vars(env).get("venv", vars(env).get("env"))


def _targets(wrapper: Mapping[str, Any], stats: Stats, key: Key) -> Iterator[tuple[Any, FieldStats]]:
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
    moments = starting_moments(field, count)
    mean, var = (
        np.broadcast_to(part.reshape(field.shape), shape).copy()
        for part in adjusted(moments.count, moments.mean, moments.m2, _PRIOR)
    )
    # The wrappers count steps, where statistics per channel count pixels.
    steps = count or (moments.count.max() if field.per == "element" else field.rows or moments.count.max())
    return mean, var, float(steps) + _PRIOR.prior_count
