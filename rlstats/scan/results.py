"""Turn finished sums into statistics. A whole fit and a merge of shards both end here."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rlstats.aliases import Json, Shape
from rlstats.errors import RlstatsError, log, some
from rlstats.formats.stats import Stats
from rlstats.scan.combining import Section, pool, pool_episodes
from rlstats.scan.sums import sizes_of, too_large
from rlstats.stats.distribution import Distribution
from rlstats.stats.ewma import Decay, moving_stats
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import Moments
from rlstats.stats.runs import GroupedMoments

# What a recipe says beside its numbers. Shards fit together with or without these.
NOTES = ("names", "column_groups", "group_names", "derivation")
GroupWeights = Mapping[str, float]


def ranked_key(recipe: Json, of_groups: bool) -> str:
    """Tells apart the quantiles of one field: of the whole, of its groups, and as it is stored."""
    marks = [recipe.get("group"), recipe.get("stored", False), of_groups]
    return json.dumps([recipe["name"], *marks]) if any(marks) else str(recipe["name"])


def group_weights(recipes: Iterable[Json], weights: Sequence[float] | None) -> GroupWeights | None:
    """With weights, the groups of every sum are the datasets, in their order."""
    names = next((recipe["groups"] for recipe in recipes if "groups" in recipe), None)
    return dict(zip(names, weights, strict=True)) if weights and names else None


def finish(
    sums: Iterable[tuple[Json, Moments]],
    ranked: Mapping[str, FieldStats],
    weights: GroupWeights | None = None,
) -> Stats:
    """The fields, episodes and groups. `ranked` holds the quantiles, by `ranked_key`."""
    # The whole goes by the name None.
    fields: dict[str | None, Section] = {None: {}}
    episodes: dict[str | None, Section] = {None: {}}
    sums = list(sums)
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
            for group, entry in _fields(recipe, total, ranked, weights):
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
    order = dict.fromkeys([*(name for recipe, _ in sums for name in recipe.get("groups", ())), *fields])
    groups = {
        name: Stats(fields[name], episodes.get(name, {}))
        for name in order
        if name is not None and fields.get(name)
    }
    return Stats(fields[None], episodes[None], groups=groups)


def _fields(
    recipe: Json, total: GroupedMoments, ranked: Mapping[str, FieldStats], weights: GroupWeights | None
) -> Iterator[tuple[str | None, FieldStats]]:
    name, size = recipe["name"], math.prod(recipe["row_shape"])
    if not np.isfinite(total.moments.m2).all():
        raise too_large(name)
    whole = _field(recipe, total.whole(), recipe["rows"])
    whole = replace(whole, **_ranks(ranked.get(ranked_key(recipe, False)), whole.shape))
    _report_gaps(whole)
    groups, all_ranked = {}, ranked.get(ranked_key(recipe, True))
    for number, entry in _split(whole, total.of_groups(), total.groups):
        group, counted = recipe["groups"][number], int(entry["values"]["count"].sum())
        rows = (int(total.seen[number]) or counted) // size
        entry |= {"rows": rows, "skipped": rows * size - counted} | _ranks(all_ranked, whole.shape, number)
        if names := recipe.get("group_names", {}).get(group):
            entry["names"] = tuple(names)
        groups[group] = FieldStats(**vars(whole) | entry)
    if weights and groups:
        if not any(weights[group] for group in groups):
            raise RlstatsError(f"{name} is only in datasets of weight 0. Leave it out with --exclude {name}.")
        whole = replace(pool(list(groups.values()), [weights[group] for group in groups]), names=whole.names)
    yield recipe.get("group"), whole
    yield from groups.items()


def _field(recipe: Json, moments: Moments, rows: int | None) -> FieldStats:
    row_shape, counted = tuple(recipe["row_shape"]), int(moments.count.astype(np.int64).sum())
    rows = counted // math.prod(row_shape) if rows is None else rows
    return FieldStats.from_moments(
        recipe["name"],
        tuple(recipe["shape"]),
        moments,
        rows=rows,
        row_shape=row_shape,
        skipped=rows * math.prod(row_shape) - counted,
        names=tuple(recipe["names"]) if recipe.get("names") else None,
        **{
            key: recipe[key]
            for key in ("dtype", "per", "role", "per_step", "derivation", "column_groups")
            if key in recipe
        },
    )


def _report_gaps(field: FieldStats) -> None:
    name, skipped = field.name, field.skipped
    if skipped:
        log.warning("%s: left out %s NaN or infinite value%s", name, f"{skipped:,}", "s" * (skipped != 1))
    if not field.count.all():
        empty = some(np.flatnonzero(field.count == 0))
        log.warning("%s: no finite value, and so no statistics, in column %s", name, empty)


def _split(whole: FieldStats, moments: Moments, groups: int) -> Iterator[tuple[int, Json]]:
    """For each group that has values: its number, and the members of `FieldStats` that hold its moments."""
    together = FieldStats.from_moments(whole.name, (groups, *whole.shape), moments)
    assert together.mean_residual is not None
    for number in np.flatnonzero(moments.count.reshape(groups, whole.count.size).any(axis=1)).tolist():
        values = {key: array[number, ...] for key, array in together.values.items()}
        yield number, {"values": values, "mean_residual": together.mean_residual[number, ...]}


def _ranks(ranked: FieldStats | None, shape: Shape, group: int = 0) -> Json:
    """The members of `FieldStats` that hold one group's part of some quantiles."""
    if ranked is None or ranked.distribution is None:
        return {"quantiles": {}, "quantile_rank_error": None, "distribution": None}
    own = slice(group * math.prod(shape), (group + 1) * math.prod(shape))
    return {
        "quantiles": {level: row.ravel()[own].reshape(shape) for level, row in ranked.quantiles.items()},
        "quantile_rank_error": ranked.quantile_rank_error,
        "distribution": Distribution(ranked.distribution.columns[own]),
    }


def _episodes(
    recipe: Json, total: GroupedMoments, weights: GroupWeights | None
) -> Iterator[tuple[str | None, FieldStats]]:
    if recipe["kind"] == "returns" and not (
        total.whole().count.tolist() == [recipe["episodes"], recipe["rows"]]
        and np.isfinite(total.moments.m2).all()
    ):
        log.warning(
            "%s is not finite everywhere, so returns are not recorded. `rlstats check` says where.",
            recipe["name"],
        )
        return
    for column, name in enumerate(
        ("length",) if recipe["kind"] == "length" else ("return", "discounted_return")
    ):
        own = Moments.from_state(total.whole().state[:, [column]])
        whole = FieldStats.from_moments(name, (), own, rows=int(own.count[0]))
        entries: dict[str | None, FieldStats] = {None: whole}
        of_groups = Moments.from_state(total.of_groups().state[:, column :: total.width])
        for number, entry in _split(whole, of_groups, total.groups):
            entries[recipe["groups"][number]] = FieldStats(
                name, (), rows=int(of_groups.count[number]), **entry
            )
        if weights:
            del entries[None]
            if any(shares := [weights[str(group)] for group in entries]):
                entries[None] = pool_episodes(list(entries.values()), shares)
        yield from entries.items()
