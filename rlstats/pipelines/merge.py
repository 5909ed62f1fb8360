"""`rlstats.merge`: finish a fit from its shards, or combine the statistics of different data."""

from __future__ import annotations

import collections
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.formats.shard import Shard
from rlstats.formats.stats import DAMAGE, SourceRecord, Stats, input_paths, stats_output
from rlstats.parallel.tree import MergeTree
from rlstats.scan.options import CHOICE_OF_DATA, differences
from rlstats.scan.results import finish
from rlstats.scan.sums import too_large
from rlstats.selectors import parse_ranges
from rlstats.stats.distribution import RANK_ERROR, merge_distributions
from rlstats.stats.ewma import in_succession
from rlstats.stats.field import STATISTICS, FieldStats
from rlstats.stats.moments import Moments

_SAME_OPTIONS = "Fit them with the same options."


def merge(stats: Iterable[Stats | PathLike], *, output: PathLike | None = None, force: bool = False) -> Stats:
    """Combine shards, whole results or both, by true counts, and save the result if `output` is given.

    The order matters only to moving statistics. Merged quantiles are approximate, and say so.
    """
    items = [stats] if isinstance(stats, Stats | str | os.PathLike) else list(stats)
    if not items:
        raise UsageError("there is nothing to merge. Name one or more statistics files.")
    parts = [item if isinstance(item, Stats) else Stats.load(item) for item in items]
    parts = [p if p.label != Stats.label else replace(p, label=f"input {i + 1}") for i, p in enumerate(parts)]
    merged = combine(_with_shards_joined(parts))
    if output is not None:
        files = [item for item in items if not isinstance(item, Stats)]
        stats_output(output, [*files, *input_paths(merged)], force).write(merged.to_json().encode())
    return merged


def _with_shards_joined(parts: Sequence[Stats]) -> list[Stats]:
    groups: dict[object, list[Stats]] = {}
    for number, part in enumerate(parts):
        groups.setdefault((part.shard.plan, part.shard.total) if part.shard else number, []).append(part)
    plans = sorted((group for group in groups.values() if group[0].shard), key=len)
    for group in plans:
        _check_shards(group, [other for other in plans if other is not group])
    return [_join(group) if group[0].shard else group[0] for group in groups.values()]


def _shard(part: Stats) -> Shard:
    assert part.shard
    return part.shard


def _check_shards(group: Sequence[Stats], other_plans: Sequence[Sequence[Stats]]) -> None:
    total, labels = _shard(group[0]).total, collections.defaultdict(list)
    for part in group:
        labels[_shard(part).index].append(part.label)
    for index, repeats in labels.items():
        if len(repeats) > 1:
            raise RlstatsError(f"shard {index}/{total} is repeated: {some(repeats)}. Name each shard once.")
    if len(labels) == total:
        return
    if other_plans:
        other = other_plans[-1][0]
        reasons = differences(
            group[0].selection, other.selection, sorted({*group[0].selection, *other.selection})
        )
        reasons += [f"{total} shards against {_shard(other).total}"] * (total != _shard(other).total)
        raise RlstatsError(
            f"{group[0].label} is a shard of another plan than {other.label} "
            f"({'; '.join(reasons) or 'other data'}). Run all shards on the same files with the same "
            "options."
        )
    missing = [f"{i}/{total}" for i in itertools.islice((i for i in range(total) if i not in labels), 8)]
    count = total - len(labels)
    raise RlstatsError(
        f"{count:,} of {total:,} shards {'is' if count == 1 else 'are'} missing: {', '.join(missing)}"
        f"{', ...' * (count > 8)}. Run `rlstats fit --shard` for each, and name them all."
    )


def _join(group: Sequence[Stats]) -> Stats:
    group = sorted(group, key=lambda part: _shard(part).index)
    shards, label = [_shard(part) for part in group], some((part.label for part in group), 2)
    try:
        sums = []
        for shares in zip(*(shard.shares for shard in shards), strict=True):
            tree, covered = MergeTree(shares[0].blocks, Moments.merge), 0
            for share in shares:
                for (level, position), moments in share.roots.items():
                    covered += len(range(tree.leaves)[tree.span(level, position)])
                    tree.add(position, moments.copy(), level)
            if (
                not tree.complete
                or covered != tree.leaves
                or tree.root.width != math.prod(shares[0].recipe["shape"])
            ):
                raise ValueError("their blocks do not add up to the whole")
            sums.append((shares[0].recipe, Moments(tree.root.width).merge(tree.root)))
        fields, episodes = finish(sums)
        for name in shards[0].partial:
            fields[name] = _with_quantiles(fields[name], [shard.partial[name] for shard in shards])
    except RlstatsError:
        raise
    except DAMAGE as error:
        raise RlstatsError(f"the shards {label} are damaged ({error}). Run them again.") from None
    return replace(group[0], fields=fields, episodes=episodes, shard=None, label=label)


def combine(parts: Sequence[Stats]) -> Stats:
    """Of whole results."""
    first = parts[0]
    if len(parts) == 1:
        return first
    for other in parts[1:]:
        _check_alike(first, other)
    _check_disjoint(parts)
    fields = {name: _combine_field([part[name] for part in parts]) for name in first}
    shared = [name for name in first.episodes if all(name in part.episodes for part in parts)]
    if lost := {name for part in parts for name in part.episodes} - set(shared):
        log.warning("not all inputs record the episodes' %s, so the result does not", some(sorted(lost)))
    episodes = {name: _combine_field([part.episodes[name] for part in parts]) for name in shared}
    sources = tuple(source for part in parts for source in part.sources)
    return Stats(fields, episodes, _common([part.selection for part in parts]), sources, _origin(parts))


def _common(notes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in notes[0].items() if all(other.get(key) == value for other in notes)}


def _origin(parts: Sequence[Stats]) -> dict[str, Any]:
    absent: collections.Counter[str] = collections.Counter()
    for part in parts:
        absent.update(part.origin.get("absent_chunks", {}))
    return _common([part.origin for part in parts]) | ({"absent_chunks": dict(absent)} if absent else {})


def _check_alike(first: Stats, other: Stats) -> None:
    both = f"{other.label} and {first.label}"
    shaping = sorted({*first.selection, *other.selection} - set(CHOICE_OF_DATA))
    if conflicts := differences(other.selection, first.selection, shaping):
        raise RlstatsError(
            f"{both} were fitted with unequal options: {'; '.join(conflicts)}. {_SAME_OPTIONS}"
        )
    for name in sorted({*first} & {*other}):
        ours, theirs = first[name], other[name]
        if (ours.shape, ours.per) != (theirs.shape, theirs.per):
            raise RlstatsError(
                f"{both} differ in the shape of {name}: {theirs.shape} per {theirs.per} against "
                f"{ours.shape} per {ours.per}. Keep them apart, or fit both with --exclude {name}."
            )
        for part in (first, other):
            if lacking := [statistic for statistic in STATISTICS if not part[name].has(statistic)]:
                raise RlstatsError(
                    f"{part.label} has no {some(lacking)} for {name}, which a merge needs. Fit its data."
                )
            if part[name].quantiles and not part[name].distribution:
                raise RlstatsError(
                    f"{part.label} has quantiles of {name} but no distribution to merge. Fit its data."
                )
        if (set(ours.quantiles), ours.ewma is None) != (set(theirs.quantiles), theirs.ewma is None):
            raise RlstatsError(
                f"{both} differ in the quantiles or moving statistics of {name}. {_SAME_OPTIONS}"
            )
    if lopsided := sorted({*first} ^ {*other}):
        raise RlstatsError(
            f"of {both}, only one has {some(lopsided)}. Fit both with the same -k or --exclude."
        )


def _check_disjoint(parts: Sequence[Stats]) -> None:
    counted: dict[str, list[tuple[Stats, SourceRecord]]] = {}
    for number, part in enumerate(parts):
        if not part.sources and any(
            part.label == other.label or part.fields is other.fields for other in parts[:number]
        ):
            raise RlstatsError(f"{part.label} would count twice. Name it once.")
        for source in part.sources:
            for other, earlier in counted.get(source.fingerprint, ()):
                if _numbered_differently(part, other) or _overlap(source.episodes, earlier.episodes):
                    alias = f" (as {earlier.path})" if earlier.path != source.path else ""
                    raise RlstatsError(
                        f"{source.path} would count twice: it is in {part.label} and in "
                        f"{other.label}{alias}. Leave one out, or add only new files with `rlstats fit "
                        "--update`."
                    )
        for source in part.sources:
            counted.setdefault(source.fingerprint, []).append((part, source))


def _numbered_differently(one: Stats, other: Stats) -> bool:
    """Episodes that were cut by different rules may share rows, whatever their numbers."""
    rules = [(part.origin.get("layout"), part.selection.get("episode_ends")) for part in (one, other)]
    return rules[0] != rules[1]


def _overlap(one: str, other: str) -> bool:
    spans = [parse_ranges(text or ":", 2**62) for text in (one, other)]
    return any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in itertools.product(*spans))


def _combine_field(parts: Sequence[FieldStats]) -> FieldStats:
    first, total = parts[0], Moments(math.prod(parts[0].shape))
    # In an order of their own, so that the order of the arguments cannot reach the last bits.
    for moments in sorted((part.moments() for part in parts), key=lambda moments: moments.state.tobytes()):
        total.merge(moments)
    if not np.isfinite(total.m2).all():
        raise too_large(first.name)
    details = _common(
        [{"row_shape": part.row_shape, "dtype": part.dtype, "role": part.role} for part in parts]
    )
    rows = None if any(part.rows is None for part in parts) else sum(part.rows or 0 for part in parts)
    moving = [(part.ewma, part.rows or 0) for part in parts if part.ewma]
    merged = FieldStats.from_moments(first.name, first.shape, total, rows=rows, per=first.per, **details)
    merged = replace(
        merged, skipped=sum(part.skipped for part in parts), ewma=in_succession(moving) if moving else None
    )
    return _with_quantiles(merged, parts) if first.quantiles else merged


def _with_quantiles(field: FieldStats, parts: Sequence[FieldStats]) -> FieldStats:
    if len(parts) == 1:
        return replace(field, quantiles=parts[0].quantiles, distribution=parts[0].distribution)
    distribution = merge_distributions([part.distribution for part in parts if part.distribution])
    quantiles = {level: distribution.quantile(level).reshape(field.shape) for level in parts[0].quantiles}
    return replace(field, quantiles=quantiles, quantile_rank_error=RANK_ERROR, distribution=distribution)
