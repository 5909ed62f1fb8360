"""Give each field its role: by the user's word, by the usual names, and else by its words and rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.field import Field
from rlstats.datasets.layout import Layout
from rlstats.describe.boundaries import TABLES
from rlstats.describe.roles import (
    GivenRoles,
    given_role,
    hinted_role,
    hinted_signal,
    hints_in,
    likely_role,
    role_by_name,
    role_of,
    signal_of,
    twin_of,
    without_next,
)
from rlstats.errors import some

_NO_SIGNAL = {"bookkeeping", "logged", "mask", "episode"}


def with_roles(
    fields: Mapping[str, Field], layout: Layout, markers: Mapping[str, str], given: GivenRoles, episodes: Ints
) -> dict[str, Field]:
    """Return the fields with their roles. They arrive as info or metadata, by their lengths.

    `markers` maps the fields that end episodes to their kinds of rule. `episodes` counts those of each part.
    """
    cast = {}
    for name, field in fields.items():
        marks, signal = markers.get(name), signal_of(name, given)
        if given_role(name, given):
            role = str(role_of(name, given))
        else:
            role = _usual_role(field, layout, marks, episodes)
        if marks in ("flag", "zeros", "before") and layout.inferred:
            signal = signal or hinted_signal(name)
        cast[name] = replace(field, role=role, signal=None if marks in TABLES else signal)
    free = [name for name in cast if not given_role(name, given)]
    _demote(cast, fields, free)
    open_names = [name for name in free if name not in markers and not layout.role(name)]
    _promote(cast, open_names if layout.stepped else _beside_actions(cast, open_names), layout)
    return _with_twins(cast, free)


def _usual_role(field: Field, layout: Layout, marks: str | None, episodes: Ints) -> str:
    spec, role = field.arrays[0].spec, layout.role(field.name) or role_by_name(field.name)
    is_setting = not spec.shape and not spec.problem
    if is_setting or marks in TABLES or field.name.startswith(layout.static):
        return "metadata"
    if not field.per_step:
        # A field with one of these names was meant to be per step, and `check` has to say so.
        one_each = np.array_equal(field.lengths, episodes[field.parts])
        is_outcome = (role == "flag" and (one_each or layout.inferred)) or (
            role == "reward" and one_each and layout.inferred
        )
        return role if role and role != "info" and not is_outcome else "metadata"
    if layout.inferred:
        return "flag" if marks in ("flag", "zeros", "starts", "before") else role or "info"
    return role or ("flag" if spec.dtype.kind == "b" and layout.stepped else "info")


def _demote(cast: dict[str, Field], by_length: Mapping[str, Field], free: list[str]) -> None:
    """Take the observation role away from calibration, ids, times and what has no row for each step."""
    observed = [name for name in free if cast[name].role in ("observation", "next_observation")]
    some_in_step = any(by_length[name].per_step for name in observed)
    # Beside real observations, `states` is the simulator's, which normalizing would make useless.
    has_obs = any(role_by_name(name) == "observation" and name.lower().startswith("obs") for name in observed)
    for name in observed:
        field = cast[name]
        if some_in_step and not by_length[name].per_step and _has_own_length(field, cast, observed):
            cast[name] = replace(
                field, role="metadata", remark="has no row for each step, so it is no observation"
            )
        elif "bookkeeping" in hints_in(name.partition("/")[2] or name):
            cast[name] = replace(
                field,
                role="info",
                remark="is named like calibration, an id or a time, so it is no observation",
            )
        elif has_obs and name.lower().partition("/")[0] in ("state", "states"):
            cast[name] = replace(field, role="info")


def _has_own_length(field: Field, cast: Mapping[str, Field], observed: list[str]) -> bool:
    """Return whether a length is plainly not the steps'. One that is nearly so is a fault for `check`."""
    fixed = len(field.lengths) > 2 and len(set(field.lengths.tolist())) == 1
    return fixed or 2 * field.rows < max(cast[name].rows for name in observed)


def _beside_actions(cast: Mapping[str, Field], names: list[str]) -> list[str]:
    """Return the fields that are as long as the actions, which is the only sign of steps without episodes.

    Several fields of actions may be several datasets, and then none is returned.
    """
    steps = [field.rows for name, field in cast.items() if likely_role(name, ()) == "action"]
    return [name for name in names if [cast[name].rows] == steps]


def _promote(cast: dict[str, Field], free: list[str], layout: Layout) -> None:
    """Fill the roles that no usual name has taken."""
    taken = {field.role for field in cast.values()}
    # Dreamer and its like keep each observation under the environment's own name.
    is_a_time_step = not cast.keys().isdisjoint(("is_first", "step_type", "discount"))
    for name in free:
        field, role = cast[name], hinted_role(name)
        if field.role != "info" or field.kind == "other" or hints_in(name) & _NO_SIGNAL:
            continue
        if role == "reward" and math.prod(field.row_shape) != 1:
            continue
        if role:
            remark = f"has the role {role} by its name"
        elif field.extra_rows and (layout.inferred or layout.rule):
            role, remark = "observation", "is taken for an observation, since it has a final row"
        elif is_a_time_step:
            role, remark = (
                "observation",
                "is taken for an observation, since it lies beside the flags of a time step",
            )
        else:
            continue
        if role not in taken and role != "next_observation":  # That follows its observation, below.
            cast[name] = replace(field, role=role, remark=remark)
    promoted = {name: cast[name] for name in free if cast[name].role == "observation" and cast[name].remark}
    for name in free:
        own = promoted.get(without_next(name))
        if own and own.name != name and own.row_shape == cast[name].row_shape:
            cast[name] = replace(cast[name], role="next_observation", remark=None)


def _with_twins(cast: dict[str, Field], free: list[str]) -> dict[str, Field]:
    observations = [name for name, field in cast.items() if field.role == "observation"]
    for name, field in cast.items():
        if field.role != "next_observation":
            continue
        own = cast.get(without_next(name)) if without_next(name) != name else None
        if own and own.role != "observation" and name in free:
            # `next_states` goes the way of `states`.
            cast[name] = replace(field, role=own.role)
        else:
            # Under another name, only equal rows make a twin.
            others = [other for other in observations if cast[other].row_shape == field.row_shape]
            cast[name] = replace(field, twin=twin_of(name, [own.name] if own else others))
    return cast


def remarks_about(fields: Iterable[Field]) -> Iterator[str]:
    remarks: dict[str, list[str]] = {}
    for field in fields:
        if remark := field.remark or _remark_on_rows(field):
            remarks.setdefault(remark, []).append(field.name)
    return (f"{some(names, 4)}: {remark}" for remark, names in remarks.items())


def _remark_on_rows(field: Field) -> str | None:
    if field.per_step:
        return "has one more row in each episode: its final observation" if field.extra_rows else None
    return "has no row for each step, so it is not fitted" if field.kind == "numeric" else None
