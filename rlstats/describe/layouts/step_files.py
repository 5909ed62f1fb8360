"""A file or a group for each step, as CALVIN has them, and a file for each episode."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np

from rlstats.aliases import Ints, Shape
from rlstats.datasets.dataset import Layout
from rlstats.datasets.views import Stacked
from rlstats.describe.conventions import GivenRoles, hints_in, is_image, likely_role
from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.storage.base import Array, Spec

STEP_FILES = Layout("step-files", boundary="gaps in the files' numbers", inferred=True)

File = tuple[int, Location, Mapping[str, Array]]
"""Its source, where it is, and its arrays by field."""

_IN_A_STEP = re.compile(r"[^/0-9]*/?([0-9]+)/(.+)")


def is_one_step(fields: Mapping[str, Array], given: GivenRoles) -> bool:
    """Return whether the arrays share no axis that could be time."""
    shapes = {name: array.spec.shape for name, array in fields.items()}
    roles = {name: likely_role(name, given) for name in fields}
    pictures = {name for name, array in fields.items() if _is_one_picture(name, array.spec)}
    tables = {name for name, shape in shapes.items() if len(shape) > 1} - pictures
    stepping = {name for name in fields if roles[name] in ("observation", "action", "reward")}
    rows = {name: shape[0] if shape else 0 for name, shape in shapes.items()}
    actions = {rows[name] for name in stepping if roles[name] == "action"}
    has_rewards = any(roles[name] == "reward" and math.prod(shapes[name]) > 1 for name in stepping)
    if has_rewards or tables & stepping or any({rows[name], rows[name] - 1} & actions for name in tables):
        return False
    if stepping:
        return len({rows[name] for name in stepping | pictures}) > 1
    # Names say too little, so only vectors of quite different lengths will do.
    lengths = [length for length in rows.values() if length]
    return bool(lengths) and max(lengths) - min(lengths) > 1 and all(rows[name] <= 4 for name in tables)


def _is_one_picture(name: str, spec: Spec) -> bool:
    """Return whether an array is a single picture: one with colours, or one that is named as a picture."""
    fits = len(spec.shape) == 2 or (len(spec.shape) == 3 and min(spec.shape[0], spec.shape[2]) <= 4)
    looks_it = spec.dtype == np.uint8 and len(spec.shape) == 3
    return (
        fits
        and (looks_it or likely_role(name, ()) is None)
        and is_image(name, spec._replace(shape=(1, *spec.shape)))
    )


def _shapes(fields: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: array.spec.shape for name, array in fields.items()}


def are_steps(files: Sequence[File], given: GivenRoles) -> bool:
    first = files[0][2]
    fewest = 2 if any(likely_role(name, given) for name in first) else 3
    if len(files) < fewest or not is_one_step(first, given):
        return False
    return all(_shapes(fields) == _shapes(first) for _, _, fields in files)


def step_groups(file: File) -> list[File]:
    """Return a file's numbered groups in order, each as a file, or none if arrays lie beside them."""
    source, location, fields = file
    groups: dict[int, dict[str, Array]] = {}
    for name, array in fields.items():
        if match := _IN_A_STEP.fullmatch(name):
            groups.setdefault(int(match[1]), {})[match[2]] = array
        elif array.spec.shape:
            return []
    return [(source, location, groups[number]) for number in sorted(groups)]


def stack(files: Sequence[File]) -> dict[str, Array]:
    """Return views whose rows are the files."""
    views = {}
    for name, (path, spec, _) in files[0][2].items():
        for _, location, fields in files:
            if name not in fields or fields[name].spec.shape != spec.shape:
                raise RlstatsError(
                    f"{location} lacks {name} of shape {spec.shape}, which {files[0][1]} has. Repair "
                    f"it, or pass --layout plain."
                )
        rows = [(source, fields[name]) for source, _, fields in files]
        specs = {array.spec for _, array in rows}
        dtype = np.result_type(*(one.dtype for one in specs)) if spec.numeric else np.dtype(object)
        problem = next((one.problem for one in specs if one.problem), None)
        stacked = Spec(
            (len(files), *spec.shape), dtype, (64, *spec.shape), spec.storage, problem, content=spec.content
        )
        views[name] = Array(path, stacked, Stacked(rows))
    return views


def ends_by_numbering(files: Sequence[File]) -> Ints:
    """Return the ends of episodes: where the folder or the words of the names change, or the numbers skip."""
    names = [(location.parent, *_numbering(location.name)) for _, location, _ in files]
    strides = [b[2] - a[2] if a[:2] == b[:2] else None for a, b in itertools.pairwise(names)]
    stride = min(filter(None, strides), default=None)
    # Names that are times rise unevenly, and then only folders part episodes.
    regular = 2 * strides.count(stride) >= len(strides) - strides.count(None)
    breaks = [row + 1 for row, step in enumerate(strides) if step is None or (regular and step != stride)]
    return np.array([*breaks, len(files)], np.int64)


def _numbering(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.*?)([0-9]+)[^0-9]*", PurePosixPath(name).stem)
    return (match[1], int(match[2])) if match else ("", 0)


def steps_of_episodes(files: Sequence[File], given: GivenRoles) -> list[int] | None:
    """Return each file's steps if its arrays agree in a length that is plainly time, and else None."""
    first = files[0][2]
    roles = {name: likely_role(name, given) for name, array in first.items() if array.spec.shape}
    actions = [name for name, role in roles.items() if role == "action"]
    # Beside actions and observations, any other array may belong to the episode as a whole.
    known = [name for name, role in roles.items() if role == "observation"][:1] + actions[:1]
    lengths = [
        [a.spec.shape[0] for name, a in fields.items() if a.spec.shape and (len(known) < 2 or name in known)]
        for _, _, fields in files
    ]
    if len(files) < 2 or not all(len(own) > 1 and max(own) - min(own) <= 1 for own in lengths):
        return None
    steps = [min(own) for own in lengths]
    have_finals = all(max(own) > min(own) for own in lengths)
    named = actions or "episode" in hints_in(files[0][1].name)
    return steps if named or have_finals or len(set(steps)) > 2 else None
