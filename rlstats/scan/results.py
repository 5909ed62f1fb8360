"""Turn finished sums into statistics. A whole fit and a merge of shards both end here."""

from __future__ import annotations

import itertools
import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rlstats.aliases import Ints, Json
from rlstats.errors import RlstatsError, log, some
from rlstats.formats.stats import Stats
from rlstats.scan.combining import Section, pool, pool_episodes, with_quantiles
from rlstats.scan.sums import sizes_of, too_large
from rlstats.stats.ewma import Decay, moving_stats
from rlstats.stats.field import FieldStats, take_columns
from rlstats.stats.moments import Moments
from rlstats.stats.reduction import GroupedMoments

# These entries of a recipe shape no number, so shards fit together with or without them.
NOTES = ("names", "column_groups", "group_names", "derivation")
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
        raise RlstatsError(f"{', '.join(empty)} {verb} no finite value. Leave {them} out with {options}.")
    rows = {(r["name"], r.get("group")): int(moments.count[0]) for r, moments in sums if r["kind"] == "rows"}
    for recipe, moments in sums:
        total, kind, name = GroupedMoments(*sizes_of(recipe), moments), recipe["kind"], recipe.get("name", "")
        if kind == "field":
            recipe = recipe | {"rows": rows.get((name, recipe.get("group")), recipe["rows"])}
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
    keys = ("dtype", "per", "role", "per_step", "derivation", "column_groups")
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
        if not any(weights[group] for group in groups):
            raise RlstatsError(f"{name} is only in datasets of weight 0. Leave it out with --exclude {name}.")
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
            if group is None or flat.count[place]
        }
        if weights:
            del entries[None]
            if any(shares := [weights[str(group)] for group in entries]):
                entries[None] = pool_episodes(list(entries.values()), shares)
        yield from entries.items()
