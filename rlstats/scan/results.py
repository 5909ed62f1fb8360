"""Turn finished sums into statistics. A whole fit and a merge of shards both end here."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rlstats.errors import RlstatsError, log, some
from rlstats.scan.sums import too_large
from rlstats.stats.ewma import Decay, moving_stats
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import Moments

Section = dict[str, FieldStats]


def finish(sums: Iterable[tuple[Mapping[str, Any], Moments]]) -> tuple[Section, Section]:
    """The statistics of the fields, and those of the episodes."""
    fields: Section = {}
    episodes: Section = {}
    sums = list(sums)
    rows = {recipe["name"]: int(moments.count[0]) for recipe, moments in sums if recipe["kind"] == "rows"}
    for recipe, moments in (one for one in sums if one[0]["kind"] != "rows"):
        kind, shape = recipe["kind"], tuple(recipe["shape"])
        if kind == "field":
            fields[recipe["name"]] = _field(recipe, moments, rows.get(recipe["name"], recipe["rows"]))
        elif kind == "ewma":
            moving = moving_stats(Decay(*recipe["decay"]), shape, moments)
            fields[recipe["name"]] = replace(fields[recipe["name"]], ewma=moving)
        elif kind == "length":
            episodes["length"] = FieldStats.from_moments("length", shape, moments, rows=recipe["episodes"])
        elif moments.count.tolist() == [recipe["episodes"], recipe["rows"]] and np.isfinite(moments.m2).all():
            for column, name in enumerate(("return", "discounted_return")):
                own = Moments.from_state(moments.state[:, column : column + 1])
                episodes[name] = FieldStats.from_moments(name, (), own, rows=int(own.count[0]))
        else:
            log.warning(
                "%s is not finite everywhere, so returns are not recorded. `rlstats check` says where.",
                recipe["name"],
            )
    return fields, episodes


def _field(recipe: Mapping[str, Any], moments: Moments, rows: int | None) -> FieldStats:
    name, shape, row_shape = recipe["name"], tuple(recipe["shape"]), tuple(recipe["row_shape"])
    if not np.isfinite(moments.m2).all():
        raise too_large(name)
    if not moments.count.any():
        raise RlstatsError(f"{name} has no finite value. Leave it out with --exclude {name}.")
    counted = int(moments.count.astype(np.int64).sum())
    rows = counted // math.prod(row_shape) if rows is None else rows
    skipped = rows * math.prod(row_shape) - counted
    if skipped:
        log.warning("%s: left out %s NaN or infinite value%s", name, f"{skipped:,}", "s" * (skipped != 1))
    if not moments.count.all():
        log.warning(
            "%s: no finite value, and so no statistics, in column %s",
            name,
            some(np.flatnonzero(moments.count == 0)),
        )
    details = {key: recipe[key] for key in ("dtype", "per", "role")}
    return FieldStats.from_moments(
        name, shape, moments, rows=rows, row_shape=row_shape, skipped=skipped, **details
    )
