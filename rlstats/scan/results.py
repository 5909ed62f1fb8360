"""Turn finished sums into statistics, at the end of a whole fit or from a complete set of its shards."""

from __future__ import annotations

import collections
import itertools
import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rlstats.aliases import Ints, Json
from rlstats.errors import RlstatsError, log, some
from rlstats.formats.shard import Shard
from rlstats.formats.stats import DAMAGE, Stats
from rlstats.parallel.tree import MergeTree
from rlstats.scan.combining import Section, pool, pool_episodes, with_quantiles
from rlstats.scan.feeds import TooFewError
from rlstats.scan.identity import change_between
from rlstats.scan.options import differences
from rlstats.scan.sums import sizes_of, too_large
from rlstats.stats.field import FieldStats, take_columns
from rlstats.stats.moments import Moments
from rlstats.stats.tables import GroupedMoments
from rlstats.stats.weighted import Decay, moving_stats

# These entries of a recipe shape no number, so shards fit together with or without them.
NOTES = ("names", "column_groups", "group_names", "derivation", "stored_dtype")
GroupWeights = Mapping[str, float]


def quantiles_key(recipe: Json, of_groups: bool) -> str:
    """Return the key of a sum's quantiles: those of the whole, or those of its groups."""
    marks = [recipe.get("group"), recipe.get("stored", False), of_groups]
    return json.dumps([recipe["name"], *marks]) if any(marks) else str(recipe["name"])


def finish(
    sums: Sequence[tuple[Json, Moments]], quantiles: Mapping[str, FieldStats], shares: Sequence[float] | None
) -> Stats:
    """Return the fields, episodes and groups, from the recipe and the total of each sum.

    `quantiles` holds the quantiles, by `quantiles_key`. If there are `shares`, the whole is a mixture of the
    groups.
    """
    names = list(dict.fromkeys(name for recipe, _ in sums for name in recipe.get("groups", ())))
    weights = dict(zip(names, shares, strict=True)) if shares and names else None
    # The whole goes by the name None.
    fields: dict[str | None, Section] = {None: {}}
    episodes: dict[str | None, Section] = {None: {}}
    empty = [r["name"] for r, moments in sums if r["kind"] == "field" and not moments.count.any()]
    if empty := list(dict.fromkeys(empty)):
        options = " ".join(f"--exclude {shlex.quote(name)}" for name in empty)
        verb, them = ("have", "them") if len(empty) > 1 else ("has", "it")
        raise TooFewError(f"{', '.join(empty)} {verb} no finite value. Leave {them} out with {options}.")
    rows = {r["name"]: int(moments.count[0]) for r, moments in sums if r["kind"] == "rows"}
    for recipe, moments in sums:
        total, kind, name = GroupedMoments(*sizes_of(recipe), moments), recipe["kind"], recipe.get("name", "")
        if kind == "field":
            recipe = recipe | {"rows": rows.get(name, recipe["rows"])}
            for group, entry in _fields(recipe, total, quantiles, weights):
                own = fields.setdefault(group, {})
                if not recipe.get("stored"):
                    own[name] = entry
                elif name in own:  # A group may be too short for any chunk.
                    own[name] = replace(own[name], stored=entry)
        elif kind == "ewma":
            moving = moving_stats(Decay(*recipe["decay"]), tuple(recipe["shape"]), moments)
            fields[None][name] = replace(fields[None][name], ewma=moving)
        elif kind != "rows":
            for group, entry in _episodes(recipe, total, weights):
                episodes.setdefault(group, {})[entry.name] = entry
    order = dict.fromkeys([*names, *(name for name in fields if name is not None)])
    groups = {name: Stats(fields[name], episodes.get(name, {})) for name in order if fields.get(name)}
    return Stats(fields[None], episodes[None], groups=groups)


def _fields(
    recipe: Json, total: GroupedMoments, quantiles: Mapping[str, FieldStats], weights: GroupWeights | None
) -> Iterator[tuple[str | None, FieldStats]]:
    """Yield a field's statistics for the whole and for each group that has values, by the group's name."""
    name, size = recipe["name"], math.prod(recipe["row_shape"])
    if not np.isfinite(total.moments.m2).all():
        raise too_large(name)
    keys = ("dtype", "stored_dtype", "per", "role", "per_step", "derivation", "column_groups")
    details = {key: recipe[key] for key in keys if key in recipe} | {"row_shape": tuple(recipe["row_shape"])}
    columns = np.arange(total.width).reshape(recipe["shape"])

    def flat(moments: Moments, of_groups: bool) -> FieldStats:
        field = FieldStats.from_moments(name, (moments.width,), moments, **details)
        found = quantiles.get(quantiles_key(recipe, of_groups))
        return with_quantiles(field, [found]) if found else field

    def part(field: FieldStats, columns: Ints, rows: int | None, names: list[str] | None) -> FieldStats:
        counted = int(field.count.take(columns).sum())
        rows, names = rows or counted // size, names or recipe.get("names")
        skipped = rows * size - counted
        return take_columns(field, columns, rows=rows, skipped=skipped, names=tuple(names) if names else None)

    whole = part(flat(total.whole(), False), columns, recipe["rows"], None)
    _warn_of_skipped(whole)
    side_by_side, groups = flat(total.of_groups(), True), {}
    for number in np.flatnonzero(side_by_side.count.reshape(-1, total.width).any(axis=1)).tolist():
        group, own = recipe["groups"][number], np.asarray(columns + number * total.width)
        names = recipe.get("group_names", {}).get(group)  # Only older shards have these.
        groups[group] = part(side_by_side, own, int(total.seen[number]) // size, names)
    if weights and groups:
        whole = replace(pool(list(groups.values()), [weights[group] for group in groups]), names=whole.names)
    yield recipe.get("group"), whole
    yield from groups.items()


def _warn_of_skipped(field: FieldStats) -> None:
    """Warn of the values that were left out, and of the columns that have none."""
    name, skipped = field.name, field.skipped
    if skipped:
        log.warning("%s: left out %s NaN or infinite value%s", name, f"{skipped:,}", "s" * (skipped != 1))
    if not field.count.all():
        empty = some(np.flatnonzero(field.count == 0))
        log.warning("%s: no finite value, and so no statistics, in column %s", name, empty)


def _episodes(
    recipe: Json, total: GroupedMoments, weights: GroupWeights | None
) -> Iterator[tuple[str | None, FieldStats]]:
    """Yield the episodes' lengths or returns for the whole and for each group, by the group's name."""
    is_finite, counts = np.isfinite(total.moments.m2).all(), total.whole().count.tolist()
    if recipe["kind"] == "returns" and not (is_finite and counts == [recipe["episodes"], recipe["rows"]]):
        log.warning(
            "%s is not finite everywhere, so returns are not recorded. `rlstats check` says where.",
            recipe["name"],
        )
        return
    names = ("length",) if recipe["kind"] == "length" else ("return", "discounted_return")
    flat = FieldStats.from_moments("", (total.moments.width,), total.moments)
    for column, name in enumerate(names):
        places = zip([None, *recipe.get("groups", ())], itertools.count(column, total.width))
        entries = {
            group: take_columns(flat, np.array(place), name=name, rows=int(flat.count[place]))
            for group, place in places
            if flat.count[place]
        }
        if weights:
            del entries[None]
            if any(shares := [weights[str(group)] for group in entries]):
                entries[None] = pool_episodes(list(entries.values()), shares)
        yield from entries.items()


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
