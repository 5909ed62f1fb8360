"""What a check does with each field."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.cameras import COMPRESSED_KINDS
from rlstats.datasets.column_names import names_by_source
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.selection import matching
from rlstats.datasets.stream import Stream
from rlstats.derived.chunk_options import ChunkOptions
from rlstats.derived.chunks import ActionChunks, chunked_fields
from rlstats.diagnosis.comparison import basis_of
from rlstats.diagnosis.reading import CheckedChunks, CheckedFeed
from rlstats.diagnosis.report import FAULT, WARNING, Finding
from rlstats.errors import RlstatsError, UsageError, some
from rlstats.formats.stats import Stats
from rlstats.pairing import Mismatch, Target, derivation_of, mismatch, owner_of
from rlstats.scan.chunk_feed import ActionChunkFeed
from rlstats.scan.options import Pooling
from rlstats.selectors import Patterns, matches
from rlstats.stats.field import FieldStats
from rlstats.stats.naming import matched_names, order_of, pooled_names
from rlstats.stats.presets import EVERY_FIELD, Choice, assign_presets, preset_formula
from rlstats.stats.reordering import reordered

_NOT_FROM_VALUES = {"ewma": "moving statistics", "return-range": "returns", "return-std": "returns"}
_PRESET_FOR = {"mean and std": "zscore", "min and max": "minmax", "quantiles": "quantile"}


class CheckRequest(NamedTuple):
    keys: Patterns
    exclude: Patterns
    per: str | None
    row_axes: int | None
    stats: Stats | None
    formula: Mapping[str, Any]
    """The preset and its parts."""
    chunks: ChunkOptions


@dataclass
class CheckScope:
    fields: list[Field]
    """Those whose structure is checked."""
    feeds: dict[str, CheckedFeed] = field(default_factory=dict)
    """Those whose values are read."""
    chunked: dict[str, CheckedFeed] = field(default_factory=dict)
    """Of the actions among them, what a model sees."""
    scaled: set[str] = field(default_factory=set)
    """Those that a network will see, so that their scale matters."""
    given: dict[str, FieldStats] = field(default_factory=dict)
    """The statistics to compare with."""
    choices: dict[str, Choice] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def skip(self, name: str, why: str) -> None:
        self.skipped[name] = "; ".join(filter(None, [self.skipped.get(name), why]))

    def groups(self, compare_twins: bool) -> list[list[CheckedFeed]]:
        """The feeds, with each next observation beside its observation if their rows correspond."""
        groups = {name: [feed] for name, feed in self.feeds.items()}
        for name, feed in self.feeds.items():
            twin = groups.get(feed.stream.field.twin or "")
            if compare_twins and twin and len(twin) == 1 and _same_rows(twin[0].stream, feed.stream):
                feed.follow(twin[0])
                twin += groups.pop(name)
            elif twin:
                self.skip(name, f"not compared with {twin[0].name}: their rows do not correspond")
        return list(groups.values())


def _same_rows(one: Stream, other: Stream) -> bool:
    return (
        one.dataset.has_episodes
        and one.field.row_shape == other.field.row_shape
        and np.array_equal(one.episodes, other.episodes)
        and np.array_equal(one.bounds, other.bounds)
    )


def make_plan(dataset: Dataset, chosen: Ints | None, request: CheckRequest) -> CheckScope:
    named, excluded = _matched(dataset, request.keys), _matched(dataset, request.exclude)
    wanted = (named or set(dataset.fields)) - excluded
    wanted |= {f.name for f in dataset.fields.values() if f.twin in named & wanted} - excluded
    plan = CheckScope([f for f in dataset.fields.values() if f.name in wanted])
    if not plan.fields:
        raise RlstatsError(f"{dataset.name}: no field is left to check. Exclude fewer.")
    for one in plan.fields:
        if _is_read(one, bool(named), chosen, dataset.layout.static, plan):
            _add_feed(plan, Stream(dataset, one, chosen), request)
    _add_chunks(plan, dataset, chosen, request, bool(named))
    plan.scaled = _seen_by_a_network(plan.feeds, named, request.formula, dataset) | {*plan.chunked}
    if request.stats is not None:
        _pair_with_stats(plan, dataset, request.stats, bool(named))
    _choose_presets(plan, request)
    return plan


def _seen_by_a_network(
    feeds: Mapping[str, CheckedFeed], named: set[str], formula: Mapping[str, Any], dataset: Dataset
) -> set[str]:
    """Observations, actions and whatever the user names. Where roles are unknown, any field may be one."""
    roles = {"observation", "next_observation", "action"}
    if not (dataset.layout.stepped and dataset.with_role("observation")):
        roles.add("info")
    patterns = {key for value in formula.values() if isinstance(value, Mapping) for key in value}
    return {
        name
        for name, feed in feeds.items()
        if feed.role in roles
        or (name in named and feed.role != "flag")
        or any(matches(name, pattern) for pattern in patterns - {EVERY_FIELD})
    }


def _matched(dataset: Dataset, patterns: Patterns) -> set[str]:
    return {found.name for found in matching(dataset, patterns)}


def _is_read(one: Field, named: bool, chosen: Ints | None, static: tuple[str, ...], plan: CheckScope) -> bool:
    if one.problem or not one.rows:
        return False
    if not (one.per_step or (named and chosen is None)):
        if one.kind == "numeric" and not one.name.startswith(static):
            plan.skip(one.name, "values not read: not per step")
        return False
    if one.kind in COMPRESSED_KINDS:
        plan.skip(
            one.name,
            f"values not read: {'a video' if one.kind == 'video' else 'encoded bytes'} (see --images)",
        )
    elif one.kind == "image" and one.channel_order == "bgr":
        plan.skip(one.name, "values not read: an image stored as BGR (see --images)")
    elif one.kind == "other":
        plan.skip(one.name, "values not read: not numbers")
    elif one.kind == "image" and not named:
        plan.skip(one.name, "values not read: an image (name it with -k)")
    return one.name not in plan.skipped


def _add_feed(plan: CheckScope, stream: Stream, request: CheckRequest) -> None:
    own, stats = stream.field, request.stats
    given = stats.fields.get(own.twin or own.name) if stats else None
    row_axes = request.row_axes or (stats.selection.get("row_axes", 1) if stats and given else 1)
    pooling = Pooling(per=request.per or (given.per if given else None), row_axes=row_axes)
    names = None
    try:
        names = pooled_names(own.name, names_by_source(stream.dataset, own))
    except RlstatsError as error:
        remedy = "A model would take one joint for another. Give the datasets the same columns, in one order."
        plan.findings.append(Finding(FAULT, "column-order", own.name, str(error), remedy))
    try:
        if stream.rows:
            plan.feeds[own.name] = CheckedFeed(stream, pooling, names)
    except RlstatsError as error:
        plan.findings.append(Finding(WARNING, "unchecked", own.name, "its values were not read.", str(error)))


def _add_chunks(
    plan: CheckScope, dataset: Dataset, chosen: Ints | None, request: CheckRequest, named: bool
) -> None:
    """As the options describe them, or else as the statistics were fitted."""
    options, stats = request.chunks, request.stats or Stats({})
    fields = [feed.stream.field for feed in plan.feeds.values()]
    if options:
        fields = chunked_fields(dataset, fields, options, named)
        for action in fields:
            ActionChunks.of(dataset, action, options)  # Wrong options are an error, and no finding.
    elif options := ChunkOptions.from_record(stats.selection):
        fields = [one for one in fields if one.name in stats and derivation_of(stats, one.name)]
    for name in [one.name for one in fields if options]:
        stored, given = plan.feeds[name], stats.fields.get(name)
        per_step = options.per_step or bool(given and given.per_step and options.horizon)
        try:
            chunks = ActionChunkFeed.of(
                stored.stream, chosen, replace(options, per_step=per_step), Pooling(stored.per)
            )
            plan.chunked[name] = CheckedChunks(chunks, Pooling(stored.per), stored.columns.names)
        except RlstatsError as error:
            plan.findings.append(Finding(WARNING, "unchecked", name, "its chunks were not made.", str(error)))


def _by_names(plan: CheckScope, name: str, feed: CheckedFeed, given: FieldStats, label: str) -> FieldStats:
    """Return the statistics in the order of the data's columns, and report where their names differ."""
    names = feed.columns.names
    try:
        matched_names(name, {label: given.names, str(feed.stream.dataset.sources[0].location): names})
    except RlstatsError as error:
        message = "the data and the statistics give the columns different names."
        plan.findings.append(Finding(FAULT, "column-order", name, message, str(error)))
    if names and (order := order_of(given.names, names)):
        crossed = [names[column] for column, other in enumerate(order) if column != other]
        message = f"the data and the statistics have {some(crossed)} in different columns."
        remedy = "rlstats matches them by name. For a trainer that goes by position, fit this dataset."
        plan.findings.append(Finding(WARNING, "column-order", name, message, remedy, len(crossed)))
    return reordered(given, names)


def _pair_with_stats(plan: CheckScope, dataset: Dataset, stats: Stats, named: bool) -> None:
    absent = [name for name in stats if name not in dataset.fields]
    if absent and (not named or len(absent) == len(stats)):
        severity = FAULT if len(absent) == len(stats) else WARNING
        message = f"{stats.label} has statistics for {some(absent)}, which the data lacks."
        remedy = f"Check that they belong to this data, whose fields are {some(dataset.fields)}."
        plan.findings.append(Finding(severity, "stats-missing", None, message, remedy, len(absent)))
    for name, feed in (plan.feeds | plan.chunked).items():
        twin = feed.stream.field.twin
        owner = owner_of(stats, name, twin)
        given = stats.fields.get(owner) if owner == name or owner not in plan.feeds else None
        # Whatever made the statistics of chunks, their numbers show whether they fit the chunks asked for.
        made = derivation_of(stats, owner) if given and name in plan.chunked else {}
        unfit = mismatch(stats, Target(name, feed.row_shape, twin, None if "transform" in made else made))
        if given is None:
            if name in plan.scaled and twin not in plan.feeds:
                plan.skip(name, "not compared: it has no statistics, and was scaled by its own")
        elif reason := _incomparable(feed, given, unfit):
            remedy = "Compare with statistics that `rlstats fit` took over the stored values."
            plan.findings.append(Finding(WARNING, "unchecked", name, f"not compared: {reason}.", remedy))
        elif unfit or _squeezed(given.shape) != _squeezed(feed.reduction.shape):
            message = f"the statistics have shape {given.shape}, but the data's have {feed.reduction.shape}."
            remedy = "They come from other data, or were padded for a model. Fit again on this data."
            if given.per_step and name not in plan.chunked:
                remedy = (
                    f"They are of action chunks. Pass --horizon {given.shape[0]}, and --delta-from "
                    f"for deltas."
                )
            plan.findings.append(Finding(FAULT, "stats-shape", name, message, remedy))
        else:
            plan.given[name] = _by_names(plan, name, feed, given, stats.label)


def _incomparable(feed: CheckedFeed, given: FieldStats, unfit: Mismatch | None) -> str | None:
    if unfit and unfit.kind == "derived":
        return unfit.cause
    if feed.stream.field.kind == "image" and given.dtype is None:
        return "imported statistics of an image do not say how its values were scaled"
    return None if basis_of(given) else "its statistics have no mean and std, range or quantiles"


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [n for n in shape if n != 1]


def _choose_presets(plan: CheckScope, request: CheckRequest) -> None:
    """A next observation without statistics of its own takes the normalizer of its observation."""
    names = [
        name
        for name, feed in plan.feeds.items()
        if name in plan.given or (name in plan.scaled and feed.stream.field.twin not in plan.feeds)
    ]
    formula: dict[str, Any] = {"preset": None, **request.formula}
    # A part that is given to all fields is meant for those that a trainer normalizes.
    core = [name for name in names if name in plan.scaled]
    chosen = assign_presets(core, **formula)
    for name in names:
        choice = chosen.get(name, Choice("zscore", {}))
        told = name in core and _names_a_preset(name, formula["preset"])
        if request.stats and name in plan.given and not told:
            choice = _default_for(plan.given[name], choice.parts, request.stats)
        need = _NOT_FROM_VALUES.get(preset_formula(choice.preset).basis)
        if need and name not in plan.given:
            raise UsageError(
                f"the preset {choice.preset} needs the {need} of a fit. Pass --stats that cover {name}."
            )
        plan.choices[name] = choice


def _names_a_preset(name: str, preset: str | Mapping[str, str] | None) -> bool:
    return any(matches(name, pattern) for pattern in preset) if isinstance(preset, Mapping) else bool(preset)


def _default_for(given: FieldStats, parts: Mapping[str, Any], stats: Stats) -> Choice:
    """Imported statistics come with the formula of their trainer."""
    formulas = stats.origin.get("formulas")
    theirs = formulas.get(given.name) if isinstance(formulas, Mapping) else None
    if isinstance(theirs, Mapping) and isinstance(theirs.get("preset"), str):
        return Choice(theirs["preset"], {k: v for k, v in theirs.items() if k != "preset"} | dict(parts))
    preset, own = plain_choice(given)
    return Choice(preset, own | dict(parts))


def plain_choice(given: FieldStats) -> Choice:
    """A preset that needs no more than these statistics have."""
    basis = basis_of(given) or "mean and std"
    levels = {"quantile_range": (min(given.quantiles), max(given.quantiles))} if basis == "quantiles" else {}
    return Choice(_PRESET_FOR[basis], levels)
