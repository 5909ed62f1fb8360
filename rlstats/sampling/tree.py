"""The sum and minimum trees that rows are drawn from, in memory or in mapped files.

A row's leaf is its priority to the power of alpha, and its probability is its leaf divided by the total.
"""

from __future__ import annotations

import contextlib
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlstats.aliases import Floats, Ints
from rlstats.errors import RlstatsError, UsageError
from rlstats.kernels import trees
from rlstats.kernels.trees import FAN
from rlstats.segments import Segments

# The leaf of a row that is ruled out, which no update may change. It sums like any zero, and needs no mask.
BARRED = -0.0
# The sum of as many such leaves as fit on a disk does not overflow.
LARGEST_LEAF = 1e290


class Uniforms(Protocol):
    """A source of random numbers in [0, 1), such as a NumPy generator."""

    def random(self, *, out: Floats) -> object: ...


class Tree:
    """A sum tree and a minimum tree over `size` leaves. Its owner must keep threads apart."""

    def __init__(self, size: int, leaves: Floats, sums: Floats, minima: Floats, label: str) -> None:
        self.size, self.leaves, self.sums, self.minima, self.label = size, leaves, sums, minima, label
        self.starts = level_starts(size)
        self._root = int(self.starts[-2])
        # The kernels check no bounds, so they rely on these shapes.
        if (leaves.shape, sums.shape, minima.shape) != ((padded(size),), *[(self._root + FAN,)] * 2):
            raise damaged(label, "its arrays have the wrong lengths")
        scratch = np.zeros(FAN)
        self._descend = trees.descend.bind(leaves, sums, self.starts, scratch)
        self._draw = trees.draw.bind(leaves, sums, self.starts, scratch)
        self._store = trees.store.bind(leaves, sums, minima, self.starts, scratch)
        self._assign = trees.assign.bind(leaves, sums, minima, self.starts, scratch, size)

    @classmethod
    def over(cls, values: Floats, label: str) -> Tree:
        """Build a tree in memory whose leaves are these values."""
        leaves = np.append(values, [BARRED] * (-len(values) % FAN))
        levels = [(leaves, leaves)]
        for _ in level_starts(len(values))[1:]:
            levels.append(parents_of(*levels[-1]))
        sums, minima = map(np.concatenate, zip(*levels[1:], strict=True))
        return cls(len(values), leaves, sums, minima, label)

    @property
    def total(self) -> float:
        return float(self.sums[self._root])

    @property
    def smallest(self) -> float:
        """The smallest positive leaf, or infinity."""
        return float(self.minima[self._root])

    def leaves_at(self, rows: Ints | range) -> Floats:
        return self.leaves[slice(rows.start, rows.stop) if isinstance(rows, range) else rows]

    def find(self, masses: ArrayLike) -> Ints:
        """Return the first row at which the running sum of leaves exceeds each mass in [0, total)."""
        table = np.tile(np.asarray(masses, np.float64), (3, 1))
        rows = np.empty(table.shape[1], np.int64)
        self._check(self._descend(rows, table))
        return rows

    def draw(self, n: int, generator: Uniforms) -> tuple[Ints, Floats]:
        """Return `n` stratified rows in random order, and their leaves."""
        self.require_mass()
        rows, table = np.empty(n, np.int64), np.empty((3, n))
        generator.random(out=table[:2])
        self._check(self._draw(rows, table))
        return rows, table[2]

    def ancestors(self, rows: Ints) -> Ints:
        """Return the positions in `sums` and `minima` of every node above these rows, in order."""
        places = []
        for start in self.starts[:-1]:
            rows = distinct(rows // FAN)
            places.append(start + rows)
        return np.concatenate(places)

    def require_mass(self) -> None:
        if self.total == 0:
            raise RlstatsError(f"no row of {self.label} has a positive priority. Give some rows one first.")

    def assign(self, rows: Ints, values: Floats) -> None:
        """Set all of these leaves or, on an error, none. Of a repeated row the last value counts."""
        assert len(rows) == len(values)
        if not _largest(values) <= LARGEST_LEAF:
            raise RlstatsError(
                f"a priority comes to {values.max():g} after alpha, which is too large to be summed. Scale "
                "the priorities down, or look for a diverged loss."
            )
        verdict = self._assign(rows, values)
        if verdict >= 0:
            self.check_rows(rows)
            raise RlstatsError(
                f"row {rows[verdict]} of {self.label} is outside the episodes, datasets or windows that it "
                "was built for, and cannot be given a priority. Leave such rows out, or build it again."
            )
        self._check(verdict)

    def replay(self, changes: NDArray[Any]) -> None:
        """Apply records of `row` and `leaf`, even if an interrupted write has spoiled their ancestors."""
        rows = changes["row"].copy()
        self.check_rows(rows)
        self._store(rows, changes["leaf"].copy())

    def check_rows(self, rows: Ints) -> None:
        if _largest(rows.view(np.uint64)) >= self.size:
            row = rows[np.argmax(rows.view(np.uint64) >= self.size)]
            raise RlstatsError(
                f"there is no row {row} in {self.label}, whose rows are 0 to {self.size - 1}. Check that "
                "the rows are numbered as it numbers them."
            )

    def verify(self, block: int = 1 << 20) -> None:
        """Check every node against its children."""
        below = self.leaves, self.leaves
        for start, end in zip(self.starts[:-1], self.starts[1:], strict=True):
            level = self.sums[start:end], self.minima[start:end]
            for at in range(0, len(below[0]), block):
                children = below[0][at : at + block]
                above = parents_of(children, below[1][at : at + block])
                stored = [nodes[at // FAN : (at + block) // FAN] for nodes in level]
                if not (children.min() >= 0 and all(map(np.array_equal, stored, above))):
                    self._check(trees.DAMAGED)
            below = level

    def verify_rows(self, rows: Ints) -> None:
        """Check these leaves against their parents."""
        groups = self.leaves.reshape(-1, FAN)[rows // FAN].reshape(-1)
        if not np.array_equal(parents_of(groups, groups)[0][: len(rows)], self.sums[rows // FAN]):
            self._check(trees.DAMAGED)

    def _check(self, verdict: int) -> None:
        if verdict == trees.DAMAGED:
            raise damaged(self.label, "a node of its trees does not match its children")


class RescaledTree:
    """A tree as it would be if each dataset's leaves were multiplied by a factor, to keep its share of draws.

    A dataset that has no row left to draw gives its share to the others.
    """

    def __init__(self, tree: Tree, datasets: Segments, shares: Floats) -> None:
        self._tree, self._datasets, self.size, self.total = tree, datasets, tree.size, tree.total
        summaries = np.empty((2, len(datasets)))
        trees.summarize_segments(tree.leaves, tree.sums, tree.minima, tree.starts, datasets.ends, summaries)
        self._totals, self.factors = summaries[0], np.ones(len(datasets))
        live = self._totals > 0
        if shares[live].any():
            self.factors[live] = shares[live] / shares[live].sum() * tree.total / self._totals[live]
        self.smallest = float((summaries[1] * self.factors)[live].min(initial=np.inf))

    def leaves_at(self, rows: Ints | range) -> Floats:
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        return self._tree.leaves_at(rows) * self.factors[self._datasets.holding(numbers)]

    def draw(self, n: int, generator: Uniforms) -> tuple[Ints, Floats]:
        uniforms = np.empty((2, n))
        generator.random(out=uniforms)
        scaled, stored = (np.cumsum(np.append(0, self._totals * by)) for by in (self.factors, 1))
        masses = np.interp((np.arange(n) + uniforms[0]) / n * scaled[-1], scaled, stored)
        rows = self._tree.find(masses)[uniforms[1].argsort()]
        return rows, self.leaves_at(rows)


Probabilities = Tree | RescaledTree


def damaged(label: str, cause: str) -> RlstatsError:
    return RlstatsError(f"{label} is damaged ({cause}). Restore it, or build it again.")


def padded(count: int) -> int:
    return -(-count // FAN) * FAN


def level_starts(size: int) -> Ints:
    """Return where each level above `size` leaves begins, and lastly where the root's level ends."""
    starts = [0]
    while size > 1 or len(starts) == 1:
        size = padded(size) // FAN
        starts.append(starts[-1] + padded(size))
    return np.array(starts, np.int64)


def parents_of(sums: Floats, minima: Floats) -> tuple[Floats, Floats]:
    """Return the sums and minima of each eight children, padded. For leaves, pass the same array twice."""
    size = padded(len(sums) // FAN)
    above = np.zeros(size), np.full(size, np.inf)
    trees.summarize(sums, minima, *above)
    return above


def leaves_for(priorities: Floats, alpha: float) -> Floats:
    """Return priority ** alpha. A priority of zero gives zero, even at alpha 0."""
    if alpha == 0:
        return np.array(priorities > 0, np.float64)
    # An infinity is refused where it would be stored.
    with np.errstate(over="ignore") if alpha > 1 else contextlib.nullcontext():
        return priorities**alpha


def distinct(rows: Ints) -> Ints:
    """Return the different rows in ascending order. np.unique hashes, which is many times slower."""
    ascending = np.sort(rows)
    return ascending.compress(np.diff(ascending, prepend=-1) != 0)


def as_rows(rows: ArrayLike) -> Ints:
    array = _as_vector(rows, "rows")
    if array.dtype.kind not in "iu" and array.size:
        remedy = "Use np.flatnonzero on a mask." if array.dtype.kind == "b" else "Convert them first."
        raise RlstatsError(f"rows must be integers, not {array.dtype}. {remedy}")
    return np.ascontiguousarray(array, np.int64)


def as_priorities(priorities: ArrayLike, rows: Ints) -> Floats:
    """Return a new array with a valid priority for each row. A single number stands for all rows."""
    array = np.asarray(_detached(priorities))
    array = np.full(len(rows), array) if array.ndim == 0 else _as_vector(array, "priorities")
    if array.dtype.kind not in "biuf":
        raise RlstatsError(f"priorities must be real numbers, not {array.dtype}. Convert them first.")
    if len(array) != len(rows):
        raise RlstatsError(f"there are {len(rows):,} rows but {len(array):,} priorities. Give one a row.")
    values = array.astype(np.float64)
    values += 0.0  # Clears the sign of -0.0, which means BARRED.
    # As unsigned integers, negative numbers and NaN lie above infinity: one comparison finds all three.
    bits, infinity = values.view(np.uint64), 0x7FF << 52
    if _largest(bits) >= infinity:
        at = int(np.argmax(bits >= infinity))
        remedy = "Pass absolute TD errors." if values[at] < 0 else "Look for a diverged loss."
        raise RlstatsError(
            f"the priority of row {rows[at]} is {values[at]}, but must be finite and not negative. {remedy}"
        )
    return values


def _largest(values: NDArray[Any]) -> Any:
    """Return the largest value, or 0. On a batch this takes a fifth of the time of `max`."""
    return values.item(values.argmax()) if len(values) else 0


def _detached(values: Any) -> Any:
    """Turn a torch tensor into an array. TD errors usually track gradients, and are often on a GPU."""
    if not hasattr(values, "detach"):
        return values
    tensor = values.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def _as_vector(values: ArrayLike, name: str) -> NDArray[Any]:
    array = np.asarray(_detached(values))
    if array.ndim > 1 and array.size != len(array):
        raise RlstatsError(f"{name} must hold one number a row, but have shape {array.shape}. Reduce them.")
    return array if array.ndim == 1 else array.reshape(-1)


def check_number(name: str, value: float, high: float = np.inf) -> float:
    if not 0 <= value <= high or value == np.inf:
        wanted = f"between 0 and {high:g}" if high < np.inf else "finite and at least 0"
        raise UsageError(f"{name} must be {wanted}, not {value}.")
    return float(value)


def check_count(name: str, value: int, least: int = 1) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
