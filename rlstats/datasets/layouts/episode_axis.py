"""Arrays shaped (episode, step, ...)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.assumptions import Assumption, Guess
from rlstats.datasets.evidence import D4RL_STATIC
from rlstats.datasets.layouts.base import Layout, never
from rlstats.datasets.roles import GivenRoles, hints_in, role_by_name, role_of, signal_of
from rlstats.datasets.views import Unfolded
from rlstats.errors import RlstatsError
from rlstats.segments import Segments
from rlstats.storage.base import Array, Store, piece_shape

EPISODE_AXIS = Layout("episode-axis", never, boundary="the first axis", static=D4RL_STATIC, inferred=True)

# With a second axis this short, rows of several agents or stacked frames are as likely.
_SHORT = 8
_SAMPLED_BYTES = 32 << 20


def guess_axis(store: Store, fields: Mapping[str, Array], given: GivenRoles) -> Guess | None:
    """None if nothing speaks for it. A guess of the plain layout has its doubts."""
    folded, steps = _per_step(fields, given)
    roles = {name: role_of(name, given) for name in fields}
    unfolded = {roles[name] for name in fields if name not in folded and fields[name].spec.shape}
    scalars = [
        name
        for name, array in folded.items()
        if math.prod(array.spec.shape[2:]) == 1 and roles[name] != "observation"
    ]
    vectors = [
        name for name, array in folded.items() if len(array.spec.shape) > 2 and array.spec.dtype.kind == "f"
    ]
    named = {roles[name] for name in scalars} & {"reward", "flag"}
    chunked = any(roles[name] == "action" for name in vectors)
    if (
        steps < 2
        or len(folded) < 2
        or unfolded & {"observation", "action"}
        or not (named or chunked or (scalars and vectors))
    ):
        return None
    has_finals = any(array.spec.shape[1] > steps for array in folded.values())
    along_time = _axis_of_time(store, folded, [name for name in scalars if signal_of(name, given)], vectors)
    if not has_finals and along_time == 0 and not named:
        return None
    count = next(iter(folded.values())).spec.shape[0]
    is_long = steps > _SHORT or (bool(named) and count <= _SHORT * steps)
    likely = bool(named or chunked) and is_long and not unfolded & {"reward", "flag"}
    if has_finals or along_time == 1 or (along_time is None and likely):
        return Guess("episode-axis")
    doubt = (
        "the first axis alone was taken for steps, though the arrays share their second too. If they "
        "are shaped "
        "(episode, step, ...), pass --layout episode-axis; to pool both axes, pass --row-axes 2"
    )
    return Guess("plain", assumptions=(Assumption(doubt, "doubt"),))


def _per_step(fields: Mapping[str, Array], given: GivenRoles) -> tuple[dict[str, Array], int]:
    """The arrays that agree in their first two axes, but for a final observation, and the steps that they
    hold.
    """
    shapes = {
        name: array.spec.shape[:2]
        for name, array in fields.items()
        if len(array.spec.shape) > 1
        and not array.spec.problem
        and role_of(name, given) != "metadata"
        and not name.startswith(D4RL_STATIC)
    }
    stepping = [shape for name, shape in shapes.items() if role_of(name, given) in ("action", "reward")]
    largest = max(shapes, key=lambda name: fields[name].spec.nbytes, default=None)
    count, steps = stepping[0] if stepping else shapes[largest] if largest else (0, 0)
    steps -= not stepping and (count, steps - 1) in shapes.values()
    # Observations of 3 columns and actions of 2 are no episodes of two steps.
    return {
        name: fields[name]
        for name, shape in shapes.items()
        if shape == (count, steps)
        or (shape == (count, steps + 1) and (len(fields[name].spec.shape) > 2 or steps > _SHORT))
    }, steps


def _axis_of_time(
    store: Store, folded: Mapping[str, Array], flags: list[str], vectors: list[str]
) -> int | None:
    """Flags close an episode on its last step, and a state changes less from step to step than between
    episodes.
    """
    for name in flags:
        marks = _sample(store, folded[name]).reshape(-1, folded[name].spec.shape[1]) != 0
        if marks[:, -1].any() and not marks[:, 0].any():
            return 1
        if marks.any() and not marks.all() and (marks == marks[:, :1]).all():
            return 0
    if not vectors:
        return None
    observed = next((name for name in vectors if role_by_name(name) == "observation"), vectors[0])
    values = _sample(store, folded[observed]).astype(np.float64)
    if len(values) < 2:
        return None
    across, along = (
        np.median(abs(np.nan_to_num(np.diff(values, axis=axis))).sum(axis=-1)) for axis in (0, 1)
    )
    return 1 if 2 * along < across else 0 if 2 * across < along else None


def _sample(store: Store, array: Array) -> NDArray[Any]:
    count = array.spec.shape[0]
    return store.read(array, 0, min(count, 256, max(1, _SAMPLED_BYTES * count // max(array.spec.nbytes, 1))))


def unfold(
    store: Store, source: int, fields: Mapping[str, Array], given: GivenRoles
) -> tuple[list[Array], Ints, Assumption]:
    """The arrays, with views for those that are per step; where the episodes end; and what was assumed."""
    folded, steps = _per_step(fields, given)
    if not folded:
        raise RlstatsError(
            f"{store.location} has no arrays shaped (episode, step, ...). Pass another --layout."
        )
    count = next(iter(folded.values())).spec.shape[0]
    lengths, reason = _lengths(store, fields, folded, count, steps, given)
    views = dict(fields)
    for name, array in folded.items():
        spec, stored = array.spec, array.spec.shape[1]
        rows = Segments.of_lengths(lengths + stored - steps)
        height = (spec.chunks or piece_shape(spec.shape, spec.dtype.itemsize))[0] * stored
        shape, chunks = (rows.rows, *spec.shape[2:]), (height, *spec.shape[2:])
        views[name] = Array(
            array.path, spec._replace(shape=shape, chunks=chunks), Unfolded(source, array, rows)
        )
    said = (
        f"the first axis counts episodes and the second their {steps:,} steps{reason}. --layout "
        f"plain takes an episode for a row"
    )
    return list(views.values()), np.cumsum(lengths), Assumption(said)


def _lengths(
    store: Store,
    fields: Mapping[str, Array],
    folded: Mapping[str, Array],
    count: int,
    steps: int,
    given: GivenRoles,
) -> tuple[Ints, str]:
    """Short episodes are padded. A table, a mask, or an end flag with blank actions after it says from
    where.
    """
    actions = next((array for name, array in folded.items() if role_of(name, given) == "action"), None)
    for name, array in fields.items():
        spec, hints = array.spec, hints_in(name)
        if spec.problem or not spec.numeric or math.prod(spec.shape[2 if name in folded else 1 :]) != 1:
            continue
        if name not in folded and spec.shape[:1] == (count,) and "length" in hints:
            lengths = store.read_whole(array).ravel().astype(np.int64)
        elif (
            name in folded
            and spec.shape[1] == steps
            and ("mask" in hints or signal_of(name, given) in ("terminal", "done", "last"))
        ):
            marks = store.read_whole(array).reshape(count, steps) != 0
            if "mask" in hints:
                lengths = marks.sum(axis=1)
                holds = (marks == (np.arange(steps) < lengths[:, None])).all() and marks[:, -1].any()
            else:
                lengths = np.where(marks.any(axis=1), marks.argmax(axis=1) + 1, steps)
                shortest = int(lengths.argmin())
                holds = (
                    actions
                    and not np.nan_to_num(
                        store.read(actions, shortest, shortest + 1)[0, lengths[shortest] :]
                    ).any()
                )
            if not holds:
                continue
        else:
            continue
        if 1 <= lengths.min() < steps and lengths.max() <= steps:
            return lengths, f", less the padding that {name} marks"
    return np.full(count, steps), ""
