"""Files that one program wrote, an episode each, often differ in nothing but their values.

A skeleton is a file without the values of its unchunked arrays. All that describes the file lies in it, so
whatever was worked out for one file holds for each other that has the same bytes in those places.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlstats.files.location import Blob
from rlstats.storage.base import Array

MOST_ARRAYS = 64
_MOST_BYTES, _MOST_KEPT = 64 << 10, 512


@dataclass(eq=False)
class Skeleton:
    size: int
    holes: list[tuple[int, int]]
    """Where values start and stop, in order."""
    bones: list[tuple[int, bytes]]
    """The rest, by offset."""
    answers: dict[Any, Any] = field(default_factory=dict)
    """To what stores have been asked."""
    plan: tuple[object, dict[str, Any]] | None = None
    """The latest order for a copy, and what the writer made of it."""
    edited: tuple[object, Skeleton | None] = (None, None)
    """The latest edits to a clone, and its skeleton after them."""

    @classmethod
    def of(cls, blob: Blob, holes: list[tuple[int, int]]) -> Skeleton | None:
        """None if it is too large to keep."""
        size, edges = blob.size, [edge for hole in holes for edge in hole]
        spans = list(zip([0, *edges[1::2]], [*edges[::2], size], strict=True))
        if any(start > stop for start, stop in spans) or sum(b - a for a, b in spans) > _MOST_BYTES:
            return None
        return cls(size, holes, [(a, blob.read_up_to(a, b - a)) for a, b in spans if a < b])


_BY_SIZE: dict[int, Skeleton] = {}


def known_skeleton(blob: Blob) -> Skeleton | None:
    known = _BY_SIZE.get(blob.size)
    return (
        known if known and all(blob.read_up_to(at, len(bone)) == bone for at, bone in known.bones) else None
    )


def learn_skeleton(blob: Blob, arrays: Sequence[Array]) -> Skeleton | None:
    """From all the arrays of a file that links to no other."""
    if len(arrays) > MOST_ARRAYS or any(array.spec.problem or array.spec.elsewhere for array in arrays):
        return None
    holes = {(at, at + spec.nbytes) for _, spec, at in arrays if type(at) is int}
    if skeleton := Skeleton.of(blob, sorted(holes)):
        if len(_BY_SIZE) >= _MOST_KEPT:
            _BY_SIZE.clear()
        _BY_SIZE[skeleton.size] = skeleton
    return skeleton
