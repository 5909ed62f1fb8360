"""Gather the arrays of all parts into fields."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.field import Field, looks_encoded
from rlstats.datasets.layout import Layout
from rlstats.describe import roles
from rlstats.describe.boundaries import parse_rule
from rlstats.describe.casting import with_roles
from rlstats.describe.roles import GivenRoles
from rlstats.describe.survey import PartSurvey
from rlstats.errors import RlstatsError
from rlstats.storage.base import Array, Store
from rlstats.storage.discovery import natural_key


def build_fields(
    layout: Layout,
    parts: Sequence[PartSurvey],
    episodes: Ints,
    given: GivenRoles,
    store_of_part: Callable[[int], Store],
) -> dict[str, Field]:
    """Return the dataset's fields by name. `episodes` counts those of each part."""
    steps = np.array([part.steps for part in parts], np.int64)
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
        fields[name] = _field(
            layout, name, in_order, np.array(members[name][0])[order], steps, episodes, store_of_part
        )
    markers = {
        term.argument: term.kind
        for rule in {part.rule for part in parts}
        for term in parse_rule(rule or "none")
    }
    return with_roles(fields, layout, markers, given, episodes)


def _field(
    layout: Layout,
    name: str,
    arrays: list[Array],
    parts: Ints,
    steps: Ints,
    episodes: Ints,
    store_of_part: Callable[[int], Store],
) -> Field:
    lengths = np.array([array.spec.shape[0] if array.spec.shape else 0 for array in arrays], np.int64)
    # Of each distinct spec, the first array that has it.
    firsts = sorted({id(arrays[i].spec): i for i in range(len(arrays) - 1, -1, -1)}.values())
    model = next((i for i in firsts if lengths[i]), 0)
    spec = arrays[model].spec
    surplus, finals = lengths - steps[parts], episodes[parts]
    extra_rows = int(layout.stepped or len(episodes) < episodes.sum()) * (
        2 * int(np.count_nonzero(surplus == finals)) >= len(parts)
    )
    aligned = 2 * int(np.count_nonzero(surplus == extra_rows * finals)) >= len(parts)
    kind = _kind(name, arrays[model], lambda: store_of_part(parts[model]))
    problem, uneven = None, False
    for i in firsts:
        other = arrays[i].spec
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
    dtypes = {arrays[i].spec.dtype for i in firsts if lengths[i] and arrays[i].spec.numeric}
    dtype = np.result_type(*dtypes).newbyteorder("=") if spec.numeric and dtypes else spec.dtype
    # Its place among the steps is all that is known here. `with_roles` tells what it is for.
    role = "info" if spec.problem or (spec.shape and (aligned or not layout.stepped)) else "metadata"
    return Field(
        name, role, kind, spec.shape[1:], dtype, arrays, parts, lengths, extra_rows, None, problem, uneven
    )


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
    return "image" if roles.is_image(name, spec) else "numeric"
