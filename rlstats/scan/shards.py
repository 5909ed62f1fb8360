"""Finish a fit from its shards."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from dataclasses import replace

from rlstats.errors import RlstatsError, log, some
from rlstats.formats.shard import Shard
from rlstats.formats.stats import DAMAGE, Stats
from rlstats.parallel.tree import MergeTree
from rlstats.scan.combining import with_quantiles
from rlstats.scan.identity import change_between
from rlstats.scan.options import differences
from rlstats.scan.results import finish
from rlstats.scan.sums import sizes_of
from rlstats.stats.moments import Moments
from rlstats.stats.reduction import GroupedMoments


def with_shards_joined(parts: Sequence[Stats]) -> list[Stats]:
    """Return the parts with each complete set of shards replaced by the fit that it adds up to."""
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
    """Refuse a set of shards in which one is repeated or missing, or that saw different data."""
    total, labels = _shard(group[0]).total, collections.defaultdict(list)
    for part in group:
        labels[_shard(part).index].append(part.label)
    for index, repeats in labels.items():
        if len(repeats) > 1:
            raise RlstatsError(f"shard {index}/{total} is repeated: {some(repeats)}. Name each shard once.")
    if len(labels) == total:
        for part in group[1:]:
            _check_same_data(group[0], part)
        _check_files_unchanged(group)
        return
    if other_plans:
        other = other_plans[-1][0]
        ours, theirs = group[0].selection, other.selection
        reasons = differences(ours, theirs, sorted({*ours, *theirs}))
        reasons += [f"{total} shards against {_shard(other).total}"] * (total != _shard(other).total)
        raise RlstatsError(
            f"{group[0].label} is a shard of another plan than {other.label} "
            f"({'; '.join(reasons) or 'other data'}). Run all shards with the same files and options."
        )
    missing = [f"{i}/{total}" for i in itertools.islice((i for i in range(total) if i not in labels), 8)]
    count = total - len(labels)
    raise RlstatsError(
        f"{count:,} of {total:,} shards {'is' if count == 1 else 'are'} missing: {', '.join(missing)}"
        f"{', ...' * (count > 8)}. Run `rlstats fit --shard` for each, and name them all."
    )


def _check_same_data(first: Stats, other: Stats) -> None:
    """Refuse two shards unless their data is proven equal. Their plan covers only samples of it."""
    pairs = list(zip(first.sources, other.sources, strict=False))
    unproven = [(one, two) for one, two in pairs if change_between(one, two)]
    content = _shard(first).content
    if first.origin.get("description") != other.origin.get("description"):
        cause = "read the data in different ways"
    elif any(one.episodes != two.episodes for one, two in pairs):
        cause = "took different episodes for the split"
    elif not unproven or (content and content == _shard(other).content):
        return
    elif not content and all(one.path != two.path for one, two in unproven):
        log.warning(
            "%s and %s are older shards of different copies of the data, and cannot show that those were "
            "equal. If one copy had been edited, run the shards again.",
            first.label,
            other.label,
        )
        return
    else:
        cause = f"saw different versions or copies of {unproven[0][1].path}"
    raise _different_data(first, other, cause)


def _check_files_unchanged(group: Sequence[Stats]) -> None:
    """Refuse shards that saw one file before and after a write, even if its time was set back."""
    seen: dict[tuple[str, str], tuple[str, Stats]] = {}
    for part in group:
        for source in part.sources if not _shard(part).content.startswith("bytes") else ():
            inode = source.identity.partition(":")[0]
            identity, first = seen.setdefault((source.path, inode), (source.identity, part))
            if identity != source.identity:
                raise _different_data(first, part, f"saw different versions of {source.path}")


def _different_data(first: Stats, other: Stats, cause: str) -> RlstatsError:
    return RlstatsError(
        f"the shards {first.label} and {other.label} {cause}. Run all shards again, on the same files or on "
        "copies that keep their times (cp -p, rsync -a)."
    )


def _join(group: Sequence[Stats]) -> Stats:
    """Return the statistics that a complete set of shards adds up to."""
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
            width = GroupedMoments.columns(*sizes_of(shares[0].recipe))
            if not tree.complete or covered != tree.leaves or tree.root.width != width:
                raise ValueError("their blocks do not add up to the whole")
            # Shards of an older release lack the notes.
            recipe = {key: value for share in shares for key, value in share.recipe.items()}
            sums.append((recipe, Moments(tree.root.width).merge(tree.root)))
        quantiles = {
            key: with_quantiles(one, [shard.partial[key] for shard in shards])
            for key, one in shards[0].partial.items()
        }
        whole = finish(sums, quantiles, group[0].selection.get("weights"))
    except RlstatsError:
        raise
    except DAMAGE as error:
        raise RlstatsError(f"the shards {label} are damaged ({error}). Run them again.") from None
    groups = whole.groups if "group_by" in group[0].selection else {}
    return replace(
        group[0], fields=whole.fields, episodes=whole.episodes, groups=groups, shard=None, label=label
    )
