"""Measure what observations show about episodes: they move a little at a time, and a reset is a leap.

A measurement that took a pass over large arrays is cached, so that the next command on those files is quick.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import rlstats
from rlstats.aliases import Floats, Ints
from rlstats.datasets.views import Transposed
from rlstats.describe.conventions import GivenRoles, is_image, likely_role, observation_of
from rlstats.errors import RlstatsError
from rlstats.files.fingerprints import stamp
from rlstats.files.places import cache_folder
from rlstats.storage.base import Array, Spec, Store
from rlstats.storage.guard import GuardedOutput
from rlstats.tuning import TUNING


def remembered(store: Store, arrays: Sequence[Array], question: str, find: Callable[[], Floats]) -> Floats:
    """Return what `find` gives for these arrays. It is kept until one of the store's files changes."""
    if sum(array.spec.nbytes for array in arrays) < TUNING.evidence_cached_from_bytes:
        return find()
    files = [*store.files(), *sorted(store.linked_files, key=str)]
    # Views of one array by episode and by environment have the same path and shape, but other rows.
    subject = [(path, spec.shape, isinstance(address, Transposed)) for path, spec, address in arrays]
    return cached_by_key(subject, question, stamp(files), find)


def cached_by_key(subject: object, question: str, identity: object, find: Callable[[], Floats]) -> Floats:
    key = ascii((rlstats.__version__, subject, question, identity))
    path = cache_folder("evidence") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(path))
    found, content = find(), io.BytesIO()
    np.save(content, found)
    with contextlib.suppress(OSError, RlstatsError):  # Without a cache, the next command reads again.
        path.parent.mkdir(parents=True, exist_ok=True)
        GuardedOutput(path, [], True, lambda _: True).write(content.getvalue())
    return found


# IQL's tolerance, as the length of the difference.
_SAME_OBSERVATION = 1e-6
_FIRST_VALUES, _LONGEST_PERIOD = 1 << 18, 5000
Pair = tuple[Array, Array]
"""Next observations, and the observations that they should repeat."""


def block_rows(spec: Spec) -> int:
    """Return how many rows to read at a time, in whole chunks."""
    rows = max(1, TUNING.evidence_block_bytes * spec.shape[0] // max(spec.nbytes, 1))
    height = (spec.chunks or (1,))[0]
    return max(2, rows // height * height or height)


def table(store: Store, array: Array, start: int, stop: int) -> NDArray[Any]:
    """Return rows as a table, with one column for each of their values."""
    stop = min(stop, array.spec.shape[0])
    return store.read(array, start, stop).reshape(stop - start, math.prod(array.spec.shape[1:]))


def distances(before: NDArray[Any], after: NDArray[Any]) -> Floats:
    """Return the Euclidean distances between vectors along the last axis."""
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = after.astype(np.float64) - before
        return np.asarray(np.sqrt(np.einsum("...i,...i->...", gaps, gaps)))


def typical(values: Floats) -> float:
    """Return the median of the finite values, or NaN if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else math.nan


def state_among(fields: Mapping[str, Array], steps: int, given: GivenRoles) -> str | None:
    """Return the name of the floating-point array that best shows how the system moves."""
    ranks = {
        name: (likely_role(name, given) == "observation", not is_image(name, spec), spec.nbytes)
        for name, (_, spec, _) in fields.items()
        if spec.dtype.kind == "f" and spec.shape[:1] == (steps,) and spec.nbytes and not spec.problem
    }
    return max(ranks, key=ranks.__getitem__, default=None)


class Motion(NamedTuple):
    """The typical distance between rows."""

    within: float
    across: float
    """Over the supposed ends of episodes."""
    far_apart: float
    largest: float
    """The largest distance over one of those ends."""

    @property
    def is_smooth(self) -> bool:
        return 2 * self.within < self.far_apart

    @property
    def glides(self) -> bool:
        """Whether the state moves smoothly, and just as smoothly over the ends."""
        return self.is_smooth and self.across < 2 * self.within

    @property
    def resets(self) -> bool:
        return self.across > 4 * self.within > 0


def motion_at(store: Store, array: Array, ends: Ints) -> Motion:
    """Measure all rows, with `ends` as the exclusive ends of episodes."""

    def measure() -> Floats:
        within, across, height = [], [], block_rows(array.spec)
        for start in range(0, array.spec.shape[0], height):
            values = table(store, array, start, start + height + 1)
            moved = distances(values[:-1], values[1:])
            at_end = np.isin(np.arange(start + 1, start + 1 + len(moved)), ends)
            within.append(typical(moved[~at_end]))
            across.append(moved[at_end])
        first = table(store, array, 0, _first_rows(array.spec))
        far_apart = distances(first, np.roll(first, len(first) // 2, axis=0))
        over = np.concatenate(across)
        return np.array([*map(typical, (np.array(within), over, far_apart)), np.fmax.reduce(over, initial=0)])

    return Motion(*remembered(store, [array], f"moves at {hash(tuple(ends.tolist()))}", measure).tolist())


def pairs_of_observations(fields: Mapping[str, Array], given: GivenRoles) -> list[Pair]:
    """Return the stored next observations with their own. Pictures count only where there is nothing else."""
    roles = {name: likely_role(name, given) for name in fields}
    observations = [name for name in fields if roles[name] == "observation"]
    owners = {
        name: observation_of(name, observations) for name in fields if roles[name] == "next_observation"
    }
    pairs = {
        name: (fields[name], fields[own])
        for name, own in owners.items()
        if own and fields[name].spec.shape == fields[own].spec.shape != ()
        if all(fields[one].spec.numeric and not fields[one].spec.problem for one in (name, own))
    }
    return [pair for name, pair in pairs.items() if not is_image(name, pair[0].spec)] or [*pairs.values()]


def jumps(store: Store, pairs: list[Pair]) -> Ints:
    """Return the rows whose observation is not the next observation of the row before."""

    def find() -> Floats:
        found = [np.empty(0, np.int64)]
        for following, current in pairs:
            step, rows = block_rows(current.spec), current.spec.shape[0]
            for start in range(0, rows - 1, step):
                met = table(store, current, start + 1, start + step + 1)
                promised = table(store, following, start, start + len(met))
                if promised.dtype.kind == met.dtype.kind == "f":  # The two may be stored in different widths.
                    narrow = min(promised.dtype, met.dtype, key=lambda dtype: dtype.itemsize)
                    promised, met = promised.astype(narrow, copy=False), met.astype(narrow, copy=False)
                differ = np.flatnonzero((promised != met).any(axis=1))
                with np.errstate(invalid="ignore", over="ignore"):
                    squares = (met[differ].astype(np.float64) - promised[differ]) ** 2
                # A column that is NaN, or infinite in both rows, must not hide a jump of the others.
                found.append(start + 1 + differ[np.nansum(squares, axis=1) > _SAME_OBSERVATION**2])
        return np.unique(np.concatenate(found)).astype(np.float64)

    return remembered(store, [array for pair in pairs for array in pair], "jumps", find).astype(np.int64)


def gaps_at(store: Store, pair: Pair, ends: Ints) -> tuple[float, float, float]:
    """Return the typical and the least gap in the observations over these ends, and the typical step."""

    def measure() -> Floats:
        gaps, steps, height = [], [], block_rows(pair[1].spec)
        for start in np.unique((ends - 1) // height * height).tolist():
            promised, own = (table(store, array, start, start + height + 1) for array in pair)
            at = ends[(ends > start) & (ends <= start + height)] - start
            gaps.append(distances(promised[at - 1], own[at]))
            steps.append(typical(distances(own, promised)))
        over = np.concatenate(gaps)
        return np.array([typical(over), np.fmin.reduce(over), typical(np.array(steps))])

    usual, least, step = remembered(store, pair, f"gaps at {hash(tuple(ends.tolist()))}", measure).tolist()
    return usual, least, step


def are_transitions(store: Store, pair: Pair) -> bool:
    """Return whether next observations that do not follow on are still those of real steps.

    Then they are near their own observation and not the following one, or are the observation of another row.
    """
    following, current = (table(store, array, 0, block_rows(pair[1].spec)) for array in pair)
    own = distances(current, following)
    # Real steps differ in size. An equal distance throughout is an offset between the two fields.
    is_near = 0 < 2 * typical(own) < typical(distances(following[:-1], current[1:]))
    if is_near and not np.allclose(own, own[0], 1e-3):
        return True
    seen = {row.tobytes() for row in current}
    moved = following[(following != current).any(axis=1)].astype(current.dtype)
    return 10 * sum(row.tobytes() in seen for row in moved) > len(moved)


def leaps(store: Store, array: Array, rows: range) -> Iterator[tuple[int, Floats]]:
    """Yield, for one block after another, its first row and how far each row is from the following one.

    That is in multiples of the usual move, which normalizing does not change. The median column counts, since
    a reset moves most columns and a gripper that closes does not.
    """

    def changes(start: int, stop: int) -> Floats:
        with np.errstate(all="ignore"):
            values = table(store, array, start, stop + 1).astype(np.float64)
            return np.asarray(np.nan_to_num(abs(np.diff(values, axis=0)), posinf=0))

    with np.errstate(over="ignore"):
        usual = changes(0, _first_rows(array.spec)).mean(axis=0) if array.spec.shape[0] > 1 else np.zeros(1)
    for start in rows[:: block_rows(array.spec)] if usual.any() else ():
        own = changes(start, min(start + block_rows(array.spec), rows.stop))
        yield start, np.median(own[:, usual > 0] / usual[usual > 0], axis=1)


def _first_rows(spec: Spec) -> int:
    return max(2, min(spec.shape[0], _FIRST_VALUES // max(math.prod(spec.shape[1:]), 1)))


def suggested_resets(store: Store, array: Array, ends: Ints) -> tuple[int | None, float | None]:
    """Return how many steps after each known end the state leaps, and a factor that sets leaps apart.

    Only the first rows are read. That is enough to raise a question, and never to settle one.
    """
    sizes = np.concatenate([[], *(own for _, own in leaps(store, array, range(_first_rows(array.spec))))])
    rows = np.arange(1, len(sizes) + 1)
    since = rows - np.append(0, ends)[ends.searchsorted(rows, "right")]
    if np.count_nonzero(since) < 8:
        return None, None
    return _period(sizes[since > 0], since[since > 0]), _gap(sizes[since > 0])


def _gap(sizes: Floats) -> float | None:
    largest = np.sort(sizes)[-max(2, len(sizes) // 4) :]
    ratios = largest[1:] / np.maximum(largest[:-1], 1e-300) * (largest[:-1] > 0)
    at = int(ratios.argmax())
    return float(f"{math.sqrt(largest[at] * largest[at + 1]):.3g}") if ratios[at] > 3 else None


def _period(sizes: Floats, since: Ints) -> int | None:
    ranks = (np.sort(sizes).searchsorted(sizes) + 0.5) / len(sizes)
    counts, sums = np.bincount(since), np.bincount(since, ranks)
    totals, gap, usual = np.bincount(since, sizes), _gap(sizes), np.median(sizes)
    leaps = np.bincount(since, sizes > (gap or np.inf))
    best, period = 0.0, None
    # Without a gap between leaps and steps, only a period that comes round often can stand out.
    longest = len(counts) if gap else min(len(counts), len(sizes) // 8 + 1)
    for steps in range(2, min(longest, _LONGEST_PERIOD)):
        count = counts[steps::steps].sum()
        rank = sums[steps::steps].sum() / count
        # In standard errors of the mean of so many ranks.
        score = (rank - 0.5) * math.sqrt(12 * count)
        are_the_leaps = count == leaps[steps::steps].sum() == leaps.sum()
        # A gait has its largest step once in each cycle too, but that is hardly larger than the others.
        stand_out = score > 5 and rank > 0.85 and totals[steps::steps].sum() > 2 * usual * count
        if score > best and (are_the_leaps or stand_out):
            best, period = score, steps
    return period
