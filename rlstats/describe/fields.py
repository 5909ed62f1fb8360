"""Gather the arrays of all parts into fields, and give each field its role."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Field, Layout, looks_encoded
from rlstats.describe.boundaries import TABLES, parse_rule
from rlstats.describe.conventions import (
    GivenRoles,
    given_role,
    hinted_role,
    hinted_signal,
    hints_in,
    is_image,
    likely_role,
    observation_of,
    role_by_name,
    role_of,
    signal_of,
    without_next,
)
from rlstats.describe.parts import ListedPart, arrays_by_field, names_and_steps, that_may_differ
from rlstats.errors import RlstatsError
from rlstats.storage.base import Array, Store
from rlstats.storage.columns import first_of_each_spec, lengths_of
from rlstats.storage.discovery import natural_key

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
        if marks in ("flag", "zeros", "before", "clears") and layout.inferred:
            signal = signal or hinted_signal(name)
        cast[name] = replace(field, role=role, signal=None if marks in TABLES else signal)
    free = [name for name in cast if not given_role(name, given)]
    _remove_false_observations(cast, fields, free)
    open_names = [name for name in free if name not in markers and not layout.role(name)]
    _fill_missing_roles(cast, open_names if layout.stepped else _beside_actions(cast, open_names), layout)
    return _paired_with_observations(cast, free)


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
        return "flag" if marks in ("flag", "zeros", "starts", "before", "clears") else role or "info"
    return role or ("flag" if spec.dtype.kind == "b" and layout.stepped else "info")


def _remove_false_observations(
    cast: dict[str, Field], by_length: Mapping[str, Field], free: list[str]
) -> None:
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


def _fill_missing_roles(cast: dict[str, Field], free: list[str], layout: Layout) -> None:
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
        elif field.final_rows and (layout.inferred or layout.rule):
            role, remark = "observation", "is taken for an observation, since it has a final row"
        elif is_a_time_step:
            role = "observation"
            remark = "is taken for an observation, since it lies beside the flags of a time step"
        else:
            continue
        if role not in taken and role != "next_observation":  # That follows its observation, below.
            cast[name] = replace(field, role=role, remark=remark)
    promoted = {name: cast[name] for name in free if cast[name].role == "observation" and cast[name].remark}
    for name in free:
        own = promoted.get(without_next(name))
        if own and own.name != name and own.row_shape == cast[name].row_shape:
            cast[name] = replace(cast[name], role="next_observation", remark=None)


def _paired_with_observations(cast: dict[str, Field], free: list[str]) -> dict[str, Field]:
    observations = [name for name, field in cast.items() if field.role == "observation"]
    for name, field in cast.items():
        if field.role != "next_observation":
            continue
        own = cast.get(without_next(name)) if without_next(name) != name else None
        if own and own.role != "observation" and name in free:
            # `next_states` goes the way of `states`.
            cast[name] = replace(field, role=own.role)
        else:
            # Under another name, only equal rows make a pair.
            others = [other for other in observations if cast[other].row_shape == field.row_shape]
            cast[name] = replace(field, next_of=observation_of(name, [own.name] if own else others))
    return cast


def build_fields(
    layout: Layout,
    parts: Sequence[ListedPart],
    episodes: Ints,
    given: GivenRoles,
    store_of_part: Callable[[int], Store],
) -> dict[str, Field]:
    """Return the dataset's fields by name. `episodes` counts those of each part."""
    steps, members = names_and_steps(parts)[1], arrays_by_field(parts)
    fields = {
        name: _field(layout, name, *members[name], steps, episodes, store_of_part)
        for name in sorted(members, key=natural_key)
    }
    markers = {
        term.argument: term.kind
        for rule in {part.rule for part in that_may_differ(parts)}
        for term in parse_rule(rule or "none", fields)
    }
    return with_roles(fields, layout, markers, given, episodes)


def _field(
    layout: Layout,
    name: str,
    arrays: Sequence[Array],
    parts: Ints,
    steps: Ints,
    episodes: Ints,
    store_of_part: Callable[[int], Store],
) -> Field:
    lengths, firsts = lengths_of(arrays), first_of_each_spec(arrays)
    if np.array_equal(lengths, steps):  # Most fields share this, which counts with a million episodes.
        lengths = steps
    model = next((i for i in firsts if lengths[i]), 0)
    spec = arrays[model].spec
    surplus, finals = lengths - steps[parts], episodes[parts]
    final_rows = int(layout.stepped or len(episodes) < episodes.sum()) * (
        2 * int(np.count_nonzero(surplus == finals)) >= len(parts)
    )
    aligned = 2 * int(np.count_nonzero(surplus == final_rows * finals)) >= len(parts)
    kind = _kind(name, arrays[model], lambda: store_of_part(parts[model]))
    problem, uneven = None, False
    for i, other in firsts.items():
        # Encoded pictures are padded to the longest of each file.
        differs = (
            kind != "encoded"
            and lengths[i]
            and (other.shape[1:], other.numeric) != (spec.shape[1:], spec.numeric)
        )
        if other.problem or differs:
            cause = other.problem or (
                f"its rows are {other.dtype} {other.shape[1:]}, but those of {arrays[model].path or name} in "
                f"{store_of_part(parts[model]).location} are {spec.dtype} {spec.shape[1:]}. Treat the files "
                f"separately (`fit --group-by dataset` does), or leave the field out with --exclude {name}."
            )
            problem, uneven = str(store_of_part(parts[i]).fault(arrays[i], cause)), not other.problem
            break
    dtypes = {other.dtype for i, other in firsts.items() if lengths[i] and other.numeric}
    dtype = np.result_type(*dtypes).newbyteorder("=") if spec.numeric and dtypes else spec.dtype
    # Its place among the steps is all that is known here. `with_roles` tells what it is for.
    role = "info" if spec.problem or (spec.shape and (aligned or not layout.stepped)) else "metadata"
    may_round = dtype.kind == "f" and any(one.kind in "iu" and one.itemsize == 8 for one in dtypes)
    stored = spec.shape[1:], dtype, arrays, parts, lengths, final_rows
    return Field(name, role, kind, *stored, problem=problem, uneven=uneven, may_round=may_round)


def _kind(name: str, array: Array, store: Callable[[], Store]) -> str:
    spec = array.spec
    if spec.content == "video":
        return "video"
    if spec.content == "bytes":
        return "encoded"
    is_bytes = (spec.dtype == np.uint8 and len(spec.shape) == 2) or (
        spec.dtype.kind == "S" and len(spec.shape) == 1
    )
    if is_bytes and spec.shape[0] and spec.nbytes >= 32 * spec.shape[0]:
        with contextlib.suppress(RlstatsError):  # Whoever reads the field will say so.
            if looks_encoded(store().read(array, 0, 1).tobytes()):
                return "encoded"
    if not spec.numeric or not spec.shape or not math.prod(spec.shape[1:]):
        return "other"
    return "image" if is_image(name, spec) and not _is_square_by_chance(name, array, store) else "numeric"


def _is_square_by_chance(name: str, array: Array, store: Callable[[], Store]) -> bool:
    """Tell skeletons that are stacked over as many frames as they have joints from small float pictures."""
    *leading, side, last = array.spec.shape
    if is_image(name, array.spec._replace(shape=(*leading, side + 1, last))):
        return False
    with contextlib.suppress(RlstatsError):
        # A picture was made of bytes. The first stacks may only repeat one frame, so a later one has to tell.
        stop = min(leading[0], 64)
        return len(np.unique(store().read(array, max(stop - 1, 0), stop))) > 256
    return False
