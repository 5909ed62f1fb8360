"""The pass that writes an index's leaves, and the second one that gives datasets their shares."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rlstats.aliases import Flags, Floats
from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.index.priorities import IndexBuild, Priorities
from rlstats.index.writer import IndexWriter
from rlstats.sampling.schemes import Scheme
from rlstats.sampling.tree import BARRED, LARGEST_LEAF, leaves_for
from rlstats.segments import Segments


class DatasetShares(NamedTuple):
    """The DATASET arguments."""

    paths: list[Location]
    rows: Segments
    shares: Floats | None
    """Of the draws. Without them, all rows compete alike."""


def write_leaves(
    writer: IndexWriter, plan: IndexBuild, priorities: Priorities, scheme: Scheme, mixture: DatasetShares
) -> Floats:
    """Returns the factor on each dataset's leaves."""

    def write(rows: range, barred: Flags) -> tuple[slice, Floats]:
        leaves = _leaves(priorities(rows, barred), rows, barred, scheme)
        if mixture.shares is None:
            writer.write_block(rows.start, leaves)
        else:
            writer.leaves.write(rows.start, leaves)
        return mixture.rows.sums(rows.start, leaves)

    def rescale(rows: range, _: Flags) -> None:
        leaves = writer.leaves.read(rows.start, rows.stop)
        writer.write_block(rows.start, leaves * mixture.rows.spread(scales, rows))

    totals, scales = np.zeros(len(mixture.rows)), np.ones(len(mixture.rows))
    for datasets, sums in plan.each_block("Writing priorities", write):
        totals[datasets] += sums
    if not totals.any():
        raise _nothing_to_draw(plan.dataset.name, scheme)
    if mixture.shares is not None:
        with np.errstate(all="ignore"):
            np.divide(mixture.shares * totals.sum(), totals, out=scales, where=mixture.shares > 0)
        if not np.isfinite(scales).all():
            raise _nothing_to_draw(str(mixture.paths[np.argmin(np.isfinite(scales))]), scheme)
        plan.each_block("Weighting datasets", rescale)
    return scales


def _leaves(priorities: Floats, rows: range, barred: Flags, scheme: Scheme) -> Floats:
    priorities += scheme.epsilon  # Even a zero is added: it turns a score of -0.0, as in BARRED, into 0.0.
    leaves = leaves_for(priorities, scheme.alpha)
    leaves[barred] = BARRED
    if not leaves.max() <= LARGEST_LEAF:
        at = int(np.argmax(leaves))
        raise RlstatsError(
            f"the priority of row {rows.start + at} under {scheme.by}, {priorities[at]:g}, is too large to "
            "be summed. Scale the scores down, or lower --alpha."
        )
    return leaves


def _nothing_to_draw(name: str, scheme: Scheme) -> RlstatsError:
    return RlstatsError(
        f"no row of {name} could be drawn: all that are admitted have priority 0 under {scheme.by}. Add "
        "--epsilon, or change the scheme or the selection."
    )
