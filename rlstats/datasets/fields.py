"""A field: the arrays of one name, through all the parts of a dataset."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlstats.aliases import Ints, Shape
from rlstats.datasets import roles
from rlstats.datasets.boundaries import tables_of_ends
from rlstats.datasets.layouts.base import Layout
from rlstats.datasets.survey import PartSurvey
from rlstats.errors import RlstatsError
from rlstats.storage.base import Array, Spec, Store
from rlstats.storage.discovery import natural_key

CORE_ROLES = ("observation", "next_observation", "action", "reward")


@dataclass(frozen=True, eq=False)
class Field:
    name: str
    role: str
    """One of `CORE_ROLES`, or flag, info, or metadata (not per step)."""
    kind: str
    """numeric, image, encoded (compressed pictures as bytes), or other (no rows of numbers)."""
    row_shape: Shape
    dtype: np.dtype[Any]
    """In native byte order, and wide enough for all of its arrays."""
    arrays: list[Array]
    parts: Ints
    """For each array, the number of its part."""
    lengths: Ints
    """For each array, its rows."""
    extra_rows: int = 0
    """1 if episodes store the final observation too (T+1 rows for T steps)."""
    twin: str | None = None
    """Of a next observation: the field whose statistics it takes."""
    problem: str | None = None
    """Why it cannot be read as one array: a whole message."""

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def per_step(self) -> bool:
        return self.role != "metadata"


def build_fields(
    layout: Layout, parts: Sequence[PartSurvey], steps: Ints, store_of_part: Callable[[int], Store]
) -> dict[str, Field]:
    members: dict[str, tuple[list[int], list[Array]]] = {}
    alike: dict[tuple[str, ...], list[int]] = {}
    for number, part in enumerate(parts):
        alike.setdefault(part.fields, []).append(number)
    for names, numbers in alike.items():
        for name, arrays in zip(names, zip(*(parts[n].arrays for n in numbers), strict=True), strict=True):
            held = members.setdefault(name, ([], []))
            held[0].extend(numbers)
            held[1].extend(arrays)
    fields = {}
    for name in sorted(members, key=natural_key):
        order = np.argsort(members[name][0], kind="stable")
        in_order = [members[name][1][i] for i in order.tolist()]
        fields[name] = _field(layout, name, in_order, np.array(members[name][0])[order], steps, store_of_part)
    for name in {name for rule in {part.rule for part in parts} for name in tables_of_ends(rule)} & {*fields}:
        fields[name] = replace(fields[name], role="metadata")
    return _with_twins(fields)


def _field(
    layout: Layout,
    name: str,
    arrays: list[Array],
    parts: Ints,
    steps: Ints,
    store_of_part: Callable[[int], Store],
) -> Field:
    lengths = np.array([array.spec.shape[0] if array.spec.shape else 0 for array in arrays], np.int64)
    # Of each distinct spec, the first array that has it.
    firsts = sorted({id(arrays[i].spec): i for i in range(len(arrays) - 1, -1, -1)}.values())
    model = next((i for i in firsts if lengths[i]), 0)
    spec = arrays[model].spec
    surplus = lengths - steps[parts]
    extra_rows = int(not layout.rule and layout.stepped and 2 * np.count_nonzero(surplus == 1) >= len(parts))
    aligned = 2 * int(np.count_nonzero(surplus == extra_rows)) >= len(parts)
    problem = None
    for i in firsts:
        other = arrays[i].spec
        differs = lengths[i] and (other.shape[1:], other.numeric) != (spec.shape[1:], spec.numeric)
        if other.problem or differs:
            cause = other.problem or (
                f"its rows are {other.dtype} {other.shape[1:]}, but those of {arrays[model].path or name} in "
                f"{store_of_part(parts[model]).path} are {spec.dtype} {spec.shape[1:]}. Treat the files "
                f"separately, or leave the field out with --exclude {name}."
            )
            problem = str(store_of_part(parts[i]).fault(arrays[i], cause))
            break
    dtypes = {arrays[i].spec.dtype for i in firsts if lengths[i] and arrays[i].spec.numeric}
    dtype = np.result_type(*dtypes).newbyteorder("=") if spec.numeric and dtypes else spec.dtype
    kind = _kind(name, arrays[model], lambda: store_of_part(parts[model]))
    return Field(
        name,
        _role(layout, name, spec, aligned),
        kind,
        spec.shape[1:],
        dtype,
        arrays,
        parts,
        lengths,
        extra_rows,
        None,
        problem,
    )


def _role(layout: Layout, name: str, spec: Spec, aligned: bool) -> str:
    role = layout.role(name) or roles.role_by_name(name)
    if name.startswith(layout.static) or not (spec.shape or spec.problem):
        return "metadata"
    if layout.stepped and not aligned and role not in (*CORE_ROLES, "flag") and not spec.problem:
        return "metadata"
    return role or ("flag" if spec.dtype.kind == "b" and layout.stepped else "info")


def _kind(name: str, array: Array, store: Callable[[], Store]) -> str:
    spec = array.spec
    if spec.content == "bytes":
        return "encoded"
    if not spec.numeric or not spec.shape or not math.prod(spec.shape[1:]):
        return "other"
    if roles.is_image(name, spec):
        return "image"
    if spec.dtype == np.uint8 and len(spec.shape) == 2 and spec.shape[0] and spec.shape[1] >= 32:
        try:
            return "encoded" if roles.looks_encoded(store().read(array, 0, 1).tobytes()) else "numeric"
        except RlstatsError:
            pass  # Whoever reads the field will say so.
    return "numeric"


def _with_twins(fields: dict[str, Field]) -> dict[str, Field]:
    observations = [name for name, field in fields.items() if field.role == "observation"]
    if any(
        roles.role_by_name(name) == "observation" and name.lower().startswith("obs") for name in observations
    ):
        # Beside real observations, `states` is the simulator's, which normalizing would make useless.
        for name in [name for name in observations if name.lower().partition("/")[0] in ("state", "states")]:
            fields[name] = replace(fields[name], role="info")
            observations.remove(name)
    for name, field in fields.items():
        if field.role != "next_observation":
            continue
        own = fields.get(roles.without_next(name))
        if own and own.role == "info":
            # `next_states` goes the way of `states`.
            fields[name] = replace(field, role="info")
        else:
            # Under another name, only equal rows make a twin.
            others = [other for other in observations if fields[other].row_shape == field.row_shape]
            fields[name] = replace(field, twin=roles.twin_of(name, [own.name] if own else others))
    return fields
