"""Give each field its role: by the user's word, by the usual names, and where those are silent by its
rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from rlstats.datasets.assumptions import Assumption
from rlstats.datasets.boundaries import TABLES
from rlstats.datasets.field import Field
from rlstats.datasets.layouts.base import Layout
from rlstats.datasets.roles import (
    CORE_ROLES,
    GivenRoles,
    given_role,
    hints_in,
    role_by_name,
    role_of,
    signal_of,
    twin_of,
    without_next,
)
from rlstats.errors import some


def with_roles(
    fields: Mapping[str, Field], layout: Layout, markers: Mapping[str, str], given: GivenRoles
) -> dict[str, Field]:
    """The fields come as info or metadata, by their lengths. `markers` end episodes, each in its kind of
    way.
    """
    cast = {name: _by_name(field, layout, markers.get(name), given) for name, field in fields.items()}
    free = [name for name in cast if not given_role(name, given)]
    _demote(cast, fields, free)
    if layout.stepped:
        _promote(cast, [name for name in free if name not in markers and not layout.role(name)], layout)
    return _with_twins(cast, free)


def _by_name(field: Field, layout: Layout, marks: str | None, given: GivenRoles) -> Field:
    name, spec = field.name, field.arrays[0].spec
    signal = signal_of(name, given)
    role = role_of(name, given) if given_role(name, given) else layout.role(name) or role_by_name(name)
    one_each = field.role == "metadata" and role == "flag" and layout.inferred
    if given_role(name, given):
        pass
    elif name.startswith(layout.static) or marks in TABLES or not (spec.shape or spec.problem) or one_each:
        role = "metadata"
    elif marks in ("flag", "starts") and layout.inferred:
        role = "flag"
        signal = signal or min(hints_in(name) & {"terminal", "timeout"}, default=None)
    elif role not in (*CORE_ROLES, "flag"):
        is_flag = field.per_step and spec.dtype.kind == "b" and layout.stepped and not layout.inferred
        role = (role or ("flag" if is_flag else "info")) if field.per_step else "metadata"
    return replace(field, role=role or "info", signal=None if marks in TABLES else signal)


def _demote(cast: dict[str, Field], by_length: Mapping[str, Field], free: list[str]) -> None:
    """Among observations lie things that are none."""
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
    """One that is nearly as long as the others was meant to be per step, and `check` has to say so."""
    fixed = len(field.lengths) > 2 and len(set(field.lengths.tolist())) == 1
    return fixed or 2 * field.rows < max(cast[name].rows for name in observed)


def _promote(cast: dict[str, Field], free: list[str], layout: Layout) -> None:
    """Fill the roles that no usual name has taken."""
    taken = {field.role for field in cast.values()}
    # Dreamer and its like keep each observation under the environment's own name.
    marks_firsts = "is_first" in cast or "step_type" in cast
    for name in free:
        field, hints = cast[name], hints_in(name)
        if (
            field.role != "info"
            or field.kind == "other"
            or hints & {"bookkeeping", "logged", "mask", "episode"}
        ):
            continue
        wanted = [role for role in ("reward", "action", "observation") if role in hints][:1]
        if wanted and wanted[0] not in taken and (wanted != ["reward"] or math.prod(field.row_shape) == 1):
            cast[name] = replace(field, role=wanted[0], remark=f"has the role {wanted[0]} by its name")
        elif (
            not wanted
            and "observation" not in taken
            and (marks_firsts or (field.extra_rows and (layout.inferred or layout.rule)))
        ):
            why = "has a final row" if field.extra_rows else "lies beside the flags of a time step"
            cast[name] = replace(
                field, role="observation", remark=f"is taken for an observation, since it {why}"
            )
    for name in free:
        own = cast.get(without_next(name))
        if (
            own
            and own.name != name
            and own.role == "observation"
            and own.remark
            and own.row_shape == cast[name].row_shape
        ):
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


def assumptions_about(fields: Iterable[Field]) -> Iterator[Assumption]:
    remarks: dict[str, list[str]] = {}
    for field in fields:
        final = (
            field.extra_rows and field.per_step and "has one more row in each episode: its final observation"
        )
        unread = (
            not field.per_step and field.kind == "numeric" and "has no row for each step, so it is not fitted"
        )
        if remark := field.remark or final or unread:
            remarks.setdefault(remark, []).append(field.name)
    return (Assumption(f"{some(names, 4)}: {remark}", "detail") for remark, names in remarks.items())
