"""A field: the arrays of one name, through all the parts of a dataset."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlstats.aliases import Ints, Shape
from rlstats.storage.base import Array

CORE_ROLES = ("observation", "next_observation", "action", "reward")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def looks_encoded(first_row: bytes) -> bool:
    return first_row.startswith(_SIGNATURES)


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
    """For each array, its rows that are data."""
    extra_rows: int = 0
    """1 if each episode stores its final observation too (T+1 rows for T steps)."""
    twin: str | None = None
    """Of a next observation: the field whose statistics it takes."""
    problem: str | None = None
    """Why it cannot be read as one array: a whole message."""
    uneven: bool = False
    """Whether that is only because its rows differ in shape from file to file."""
    signal: str | None = None
    """What a flag marks: see `roles.signal_of`."""
    remark: str | None = None
    """Why it has a role that its name alone would not give it."""
    channel_order: str = "rgb"
    """Of a camera: `bgr` if its frames, as stored or decoded, have red and blue swapped."""
    blank_rows: int = 0
    """1 if each episode stores a row that belongs to no step, as the action beside a final observation is."""
    offset: int = 0
    """1 if that row is the first, so that each step's value is stored one row late."""

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def per_step(self) -> bool:
        return self.role != "metadata"

    @property
    def optional(self) -> bool:
        """Whether it cannot be read though nothing is damaged, and the others can be used without it.

        So are a simulator's state that differs from task to task, and pickled `infos`.
        """
        pickled = self.arrays[0].spec.storage == "pickled"
        return (self.uneven or pickled) and self.role in ("info", "metadata")
