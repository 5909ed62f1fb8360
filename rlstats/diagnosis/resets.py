"""Check that the observations start afresh where the episodes do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlstats.datasets.steps import StepReader
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed, place_of
from rlstats.diagnosis.report import Finding, finding

# A seam is where two episodes meet in one array. This many rows are read on each side of each seam examined.
_SEAM_ROWS, _FEWEST_SEAMS, _MOST_SEAMS = 3, 2, 24
# A reset is a step this many times as long as every step near it, at this share of the seams.
_RESET_RATIO, _RESET_SHARE = 3.0, 0.6


def reset_findings(feeds: Sequence[CheckedFeed], profiles: Mapping[str, Profile]) -> Iterator[Finding]:
    """Report resets that lie one row before or after the ends of episodes, given a `StepTable`'s feeds."""
    feeds = [feed for feed in feeds if feed.role == "observation" and not feed.stream.field.final_rows]
    feeds = [feed for feed in feeds if not profiles[feed.name].damage.gaps]
    if not feeds:
        return
    stream = feeds[0].stream
    table, episodes = stream.dataset.episodes, stream.episodes
    long = table.length[episodes] >= _SEAM_ROWS
    joined = (np.diff(episodes) == 1) & (np.diff(table.part[episodes]) == 0) & long[1:] & long[:-1]
    seams = np.flatnonzero(joined) + 1
    if len(seams) < _FEWEST_SEAMS:
        return
    seams = seams[np.linspace(0, len(seams) - 1, min(len(seams), _MOST_SEAMS)).astype(int)]
    around = np.arange(-_SEAM_ROWS, _SEAM_ROWS)
    owners = episodes[seams, None] - (around < 0)
    steps, squares = around % table.length[owners], np.zeros((len(seams), len(around) - 1))
    for feed in feeds:
        reader = StepReader(feed.stream, feed)
        rows = np.array([reader.read(*seam) for seam in zip(owners, steps, strict=True)], np.float64)
        with np.errstate(all="ignore"):
            moves = np.diff(rows.reshape(*steps.shape, -1), axis=1) ** 2 / profiles[feed.name].moments.var
        squares += np.where(np.isfinite(moves), moves, 0).sum(axis=2)
    for offset, side in ((-1, "before"), (1, "after")):
        at = _SEAM_ROWS - 1 + offset
        is_reset = squares[:, at] > _RESET_RATIO**2 * np.delete(squares, at, axis=1).max(axis=1)
        if len(starts := stream.bounds[seams[is_reset]]) >= max(_FEWEST_SEAMS, _RESET_SHARE * len(seams)):
            message = (
                f"The observations start afresh one row {side} the episodes do, under the rule "
                f"`{stream.dataset.boundary}`, at {len(starts)} of the {len(seams)} ends that were examined."
            )
            places = (place_of(stream, row + offset) for row in starts.tolist())
            yield finding("reset-offset", feeds[0].name, message, len(starts), places=places)
