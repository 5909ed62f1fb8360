"""Folders with one file for each step, as CALVIN has them, or for each episode."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.layouts.base import Layout, never
from rlstats.datasets.roles import GivenRoles, hints_in, role_of
from rlstats.datasets.views import Stacked
from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.storage.base import Array, Spec

STEP_FILES = Layout("step-files", never, boundary="gaps in the files' numbers", inferred=True)

File = tuple[int, Location, Mapping[str, Array]]
"""Its source, where it is, and its arrays by field."""


def are_steps(files: Sequence[File], given: GivenRoles) -> bool:
    """Every file has the same shapes, and within one no axis is shared that could be time."""
    shapes = {name: array.spec.shape for name, array in files[0][2].items()}
    if len(files) < 2 or any(
        {n: a.spec.shape for n, a in fields.items()} != shapes for _, _, fields in files
    ):
        return False
    roles = {
        name: role_of(name, given) or min(hints_in(name) & {"observation", "action"}, default=None)
        for name in shapes
    }
    stepping = [shape for name, shape in shapes.items() if roles[name] in ("observation", "action", "reward")]
    firsts = {shape[0] if shape else 0 for shape in stepping or filter(None, shapes.values())}
    # A table of rows beside them would make these short episodes, whose lengths disagree.
    tables = any(
        len(shape) == 2 and min(shape) < 16 and shape[0] > 4 for shape in stepping or shapes.values()
    )
    vectors = all(len(shape) != 2 for shape in stepping) and len(firsts) > 1
    return (
        not tables and vectors and (len(stepping) > 1 or (len(files) > 2 and max(firsts) - min(firsts) > 1))
    )


def stack(files: Sequence[File]) -> tuple[dict[str, Array], Ints]:
    """Views whose rows are the files, and the ends that folders and gaps in the numbering give."""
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
    places = [(location.parent, *_numbering(location.name)) for _, location, _ in files]
    strides = [b[2] - a[2] if a[:2] == b[:2] else None for a, b in itertools.pairwise(places)]
    stride = min(filter(None, strides), default=None)
    # Names that are times rise unevenly, and then only folders part episodes.
    regular = 2 * strides.count(stride) > len(strides)
    breaks = [row + 1 for row, step in enumerate(strides) if step is None or (regular and step != stride)]
    return views, np.array([*breaks, len(files)], np.int64)


def _numbering(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.*?)([0-9]+)[^0-9]*", PurePosixPath(name).stem)
    return (match[1], int(match[2])) if match else ("", 0)


def are_episodes(files: Sequence[File], given: GivenRoles) -> bool:
    """Within each file the arrays agree in length, and names or the differing lengths say that this is
    time.
    """
    lengths = [
        [array.spec.shape[0] for array in fields.values() if array.spec.shape] for _, _, fields in files
    ]
    if len(files) < 2 or not all(len(own) > 1 and max(own) - min(own) <= 1 for own in lengths):
        return False
    acts = any(role_of(name, given) == "action" or "action" in hints_in(name) for name in files[0][2])
    varied = len(files) > 2 and len({min(own) for own in lengths}) > 2
    return (
        acts
        or varied
        or "episode" in hints_in(files[0][1].name)
        or all(max(own) > min(own) for own in lengths)
    )
