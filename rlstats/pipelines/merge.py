"""`rlstats.merge`: finish a fit from its shards, or combine the statistics of different data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from rlstats.aliases import PathLike
from rlstats.arguments import check_argument
from rlstats.errors import UsageError
from rlstats.files.places import anonymously
from rlstats.formats.stats import Stats, save_stats
from rlstats.scan.combining import combine
from rlstats.scan.shards import with_shards_joined
from rlstats.stats.mixture import Weights, parse_weights, require_one_each


def merge(
    stats: Iterable[Stats | PathLike],
    *,
    weights: Weights = None,
    output: PathLike | None = None,
    force: bool = False,
    anonymous: bool = False,
) -> Stats:
    """Combine shards, whole results or both, by true counts, and save the result if `output` is given.

    With `weights`, each whole result has that share of a mixture instead, whatever its size.
    The order matters only to moving statistics. Merged quantiles are approximate, and say so.
    """
    items: list[Any] = (
        [stats] if isinstance(stats, Mapping | str) or not isinstance(stats, Iterable) else list(stats)
    )
    for item in items:
        check_argument("stats", item)
    if not items:
        raise UsageError("there is nothing to merge. Name one or more statistics files.")
    shares = parse_weights(weights)
    parts = [item if isinstance(item, Stats) else Stats.load(item, anonymous=anonymous) for item in items]
    parts = [p if p.label != Stats.label else replace(p, label=f"input {i + 1}") for i, p in enumerate(parts)]
    parts = with_shards_joined(parts)
    if shares:
        require_one_each(shares, len(parts), "whole fit")
    merged = combine(parts, shares)
    if output is not None:
        files = [item for item in items if not isinstance(item, Stats)]
        with anonymously(anonymous):
            save_stats(merged, output, files, force)
    return merged
