"""Do the observations start afresh where the flags say that an episode does?"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.diagnosis.hits import numbers_of, place_of
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed
from rlstats.diagnosis.report import FAULT, MAX_LISTED, Finding

# The rows that are read on each side of a seam, and the number of seams.
_REACH, _FEWEST, _MOST = 3, 2, 24
# A reset is a step this many times as long as each one near it, at this share of the seams.
_LEAP, _AGREEING = 3.0, 0.6


def reset_findings(feeds: Sequence[CheckedFeed], profiles: Mapping[str, Profile]) -> Iterator[Finding]:
    """`feeds` are those of `comparable_feeds`. A seam is where two episodes of one array meet."""
    feeds = [feed for feed in feeds if feed.role == "observation" and not feed.stream.field.extra_rows]
    if not feeds:
        return
    stream = feeds[0].stream
    table, episodes = stream.dataset.episodes, stream.episodes
    long = table.length[episodes] >= _REACH
    joined = (np.diff(episodes) == 1) & (np.diff(table.part[episodes]) == 0) & long[1:] & long[:-1]
    seams = np.flatnonzero(joined) + 1
    if len(seams) < _FEWEST:
        return
    seams = seams[np.linspace(0, len(seams) - 1, min(len(seams), _MOST)).astype(int)]
    steps = np.sqrt(sum(_squared_steps(feed, profiles[feed.name], seams) for feed in feeds))
    for offset, side in ((-1, "before"), (1, "after")):
        at = _REACH - 1 + offset
        leaps = seams[steps[:, at] > _LEAP * np.delete(steps, at, axis=1).max(axis=1)]
        if len(leaps) >= max(_FEWEST, _AGREEING * len(seams)):
            yield Finding(
                FAULT,
                "reset-offset",
                feeds[0].name,
                f"the observations start afresh one row {side} the episodes do, under the rule "
                f"`{stream.dataset.boundary}`, at {len(leaps)} of the {len(seams)} ends that were examined.",
                "Each episode holds a row of its neighbour, and a transition across a reset. Move the "
                "flags by "
                "one row; if they mark first steps, pass --episode-ends starts:FIELD, and if last "
                "steps, FIELD.",
                len(leaps),
                episodes=tuple(numbers_of(stream, leaps[:MAX_LISTED]).tolist()),
                places=tuple(
                    place_of(stream, int(row) + offset) for row in stream.bounds[leaps[:MAX_LISTED]]
                ),
            )


def _squared_steps(feed: CheckedFeed, profile: Profile, seams: Ints) -> Floats:
    """From each row about a seam to the next, in standard deviations."""
    rows = [feed.read(row - _REACH, row + _REACH) for row in feed.stream.bounds[seams].tolist()]
    values = np.array(rows, np.float64).reshape(len(seams), 2 * _REACH, -1)
    with np.errstate(all="ignore"):
        squares = np.diff(values, axis=1) ** 2 / profile.moments.var
    return np.asarray(np.where(np.isfinite(squares), squares, 0).sum(axis=2))
