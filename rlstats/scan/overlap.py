"""Refuse to combine statistics that have counted the same rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlstats.errors import RlstatsError, log, some
from rlstats.files.places import unpinned
from rlstats.formats.stats import SourceRecord, Stats
from rlstats.scan.sources import begin_alike, opening_mark
from rlstats.selectors import parse_ranges

_ENDLESS = 2**62


class _Counted(NamedTuple):
    part: Stats
    source: SourceRecord

    @property
    def place(self) -> str:
        """Without the revision that a hub's address is pinned to."""
        return unpinned(self.source.path)

    @property
    def total(self) -> int:
        """The episodes that the source had at the time."""
        if self.source.extent:
            return self.source.extent.episodes
        lengths = self.part.episodes.get("length")
        return (lengths.rows or _ENDLESS) if lengths and self.is_all else _ENDLESS

    @property
    def is_all(self) -> bool:
        """Whether the part is of this source alone, and of all of it."""
        return len(self.part.sources) == 1 and not self.source.episodes and "group" not in self.part.selection


def refuse_overlap(parts: Sequence[Stats]) -> None:
    for number, part in enumerate(parts):
        if not part.sources and any(
            part.label == other.label or part.fields is other.fields for other in parts[:number]
        ):
            raise RlstatsError(f"{part.label} would count twice. Name it once.")
    pairs = list(_suspects(parts))
    # Where a path has come to hold other data, as in a scratch folder, equal paths prove nothing.
    reused = {
        (id(one.part), id(other.part)): one.source.path
        for one, other in pairs
        if one.place == other.place and _one_grew(one, other) is False
    }
    for one, other in pairs:
        grew = _one_grew(one, other)
        if grew is None:
            grew = one.place == other.place and (id(one.part), id(other.part)) not in reused
        if grew and _share_episodes(one, other):
            raise _twice(one, other)
    if reused:
        log.warning(
            "%s held other data at each fit, and all are counted. If it was only edited, merge the "
            "latest alone.",
            some(dict.fromkeys(reused.values()), 3),
        )


def _suspects(parts: Sequence[Stats]) -> Iterator[tuple[_Counted, _Counted]]:
    """Sources of different parts with the same content, path or first rows."""
    earlier: dict[str, list[_Counted]] = {}
    for part in parts:
        marked = [
            (mark, _Counted(part, source))
            for source in part.sources
            for mark in (source.fingerprint, unpinned(source.path), opening_mark(source.extent))
            if mark
        ]
        yield from ((one, other) for mark, one in marked for other in earlier.get(mark, ()))
        for mark, one in marked:
            earlier.setdefault(mark, []).append(one)


def _one_grew(one: _Counted, other: _Counted) -> bool | None:
    """Whether they are one source, perhaps at two times. None if there is no telling."""
    if one.source.fingerprint == other.source.fingerprint:
        return True
    alike = begin_alike(one.source.extent, other.source.extent)
    if alike and one.is_all and other.is_all and one.place != other.place:
        # Runs from one seed begin alike too, but only a dataset that grew covers all of its former range.
        return _covers(one.part, other.part) or _covers(other.part, one.part)
    # An edit may have changed the first rows of one field, and left the other fields as they were.
    return True if one.place == other.place and _share_a_field(one.part, other.part) else alike


def _share_a_field(one: Stats, other: Stats) -> bool:
    """Return whether some observation or action that varies has the very same mean and variance in both."""
    pairs = [(field, other[name]) for name, field in one.items() if name in other]
    return any(
        a.role in ("observation", "action")
        and "float" in str(a.dtype)
        and a.var.any()
        and np.array_equal([a.mean, a.var], [b.mean, b.var])
        for a, b in pairs
    )


def _covers(larger: Stats, smaller: Stats) -> bool:
    pairs = [(larger[name], field) for name, field in smaller.items() if name in larger]
    return not any(np.any(wide.min > narrow.min) or np.any(wide.max < narrow.max) for wide, narrow in pairs)


def _share_episodes(one: _Counted, other: _Counted) -> bool:
    # Episodes that were cut by different rules may share rows, whatever their numbers.
    rules = [
        (side.part.origin.get("layout"), *map(side.part.selection.get, ("episode_ends", "episode_pattern")))
        for side in (one, other)
    ]
    spans = [parse_ranges(side.source.episodes or f":{side.total}", _ENDLESS) for side in (one, other)]
    return rules[0] != rules[1] or any(
        max(a.start, b.start) < min(a.stop, b.stop) for a, b in itertools.product(*spans)
    )


def _twice(one: _Counted, other: _Counted) -> RlstatsError:
    path, earlier = one.source.path, other.source.path
    where = f"it is in {one.part.label} and in {other.part.label}" + f" (as {earlier})" * (earlier != path)
    if one.source.fingerprint == other.source.fingerprint:
        remedy = "Leave one out, or add only new files with `rlstats fit --update`."
    else:
        where += ", and has grown or been rewritten in between, so they overlap"
        remedy = "Keep the later one alone, or fit only the new episodes with --episodes."
    return RlstatsError(f"{path} would count twice: {where}. {remedy}")
