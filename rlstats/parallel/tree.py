"""A merge tree whose shape depends only on the number of leaves.

Floating-point merges do not associate. With the tree fixed, it does not matter who computes which leaf or
when: the root has the same bits. Only the roots of finished subtrees are held, so the state is logarithmic.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class MergeTree(Generic[T]):
    """Combines values that arrive in any order. `roots` holds the finished subtrees by level and position."""

    def __init__(self, leaves: int, merge: Callable[[T, T], T]) -> None:
        """Make an empty tree. `merge(left, right)` may reuse `left` for its result."""
        self.leaves, self._merge = leaves, merge
        self.height = max(leaves - 1, 0).bit_length()
        self.roots: dict[tuple[int, int], T] = {}

    def add(self, position: int, value: T, level: int = 0) -> T:
        """Add a leaf, or the root of the subtree over leaves `position << level` onward.

        Returns the root that now holds it.
        """
        while level < self.height:
            sibling = position ^ 1
            if (level, sibling) in self.roots:
                other = self.roots.pop((level, sibling))
                value = self._merge(other, value) if sibling < position else self._merge(value, other)
            elif sibling << level < self.leaves:
                break
            level, position = level + 1, position >> 1
        self.roots[level, position] = value
        return value

    def span(self, level: int, position: int) -> slice:
        """Return the leaves under a node."""
        return slice(position << level, min((position + 1) << level, self.leaves))

    @property
    def complete(self) -> bool:
        return list(self.roots) == [(self.height, 0)]

    @property
    def root(self) -> T:
        return self.roots[self.height, 0]
