"""Decide what a check does with each field: whether it is read, under which preset, and against what."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.cameras import COMPRESSED_KINDS
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.field_choice import matching
from rlstats.datasets.names import names_by_source
from rlstats.datasets.stream import Stream
from rlstats.derived.chunks import ActionChunks, ChunkOptions, chunked_fields
from rlstats.diagnosis.comparison import basis_of
from rlstats.diagnosis.reading import CheckedChunks, CheckedFeed
from rlstats.diagnosis.report import FAULT, FIT_AGAIN, WARNING, Finding, finding
from rlstats.errors import RlstatsError, UsageError, some
from rlstats.formats.stats import Stats
from rlstats.pairing import Target, derivation_of, mismatch, owner_of
from rlstats.scan.chunk_feed import ActionChunkFeed
from rlstats.scan.options import Pooling
from rlstats.selectors import Patterns, matches
from rlstats.stats.field import FieldStats, reordered
from rlstats.stats.naming import matched_names, order_of, pooled_names
from rlstats.stats.presets import EVERY_FIELD, Choice, assign_presets, preset_formula

_NOT_FROM_VALUES = {"ewma": "moving statistics", "return-range": "returns", "return-std": "returns"}
_PRESET_FOR = {"mean and std": "zscore", "min and max": "minmax", "quantiles": "quantile"}


class CheckRequest(NamedTuple):
    keys: Patterns
    exclude: Patterns
    per: str | None
    row_axes: int | None
    stats: Stats
    """Empty if there are none to compare with."""
    formula: Mapping[str, Any]
    """The preset and its parts."""
    chunks: ChunkOptions


@dataclass
class CheckScope:
    fields: list[Field]
    """The fields whose structure is checked."""
    feeds: dict[str, CheckedFeed] = field(default_factory=dict)
    """The fields whose values are read."""
    chunked: dict[str, CheckedFeed] = field(default_factory=dict)
    """The chunks that a model sees of the actions among them."""
    chunks: ChunkOptions = field(default_factory=ChunkOptions)
    """What `fit` and `check` need to be told to make those chunks without the statistics."""
    scaled: set[str] = field(default_factory=set)
    """The fields that a network will see, so that their scale matters."""
    given: dict[str, FieldStats] = field(default_factory=dict)
    """The statistics to compare with."""
    choices: dict[str, Choice] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def skip(self, name: str, why: str) -> None:
        self.skipped[name] = "; ".join(filter(None, [self.skipped.get(name), why]))

    def groups(self, compare_next_observations: bool) -> list[list[CheckedFeed]]:
        """Return the feeds to read together: a next observation with its observation, and others alone."""
        groups = {name: [feed] for name, feed in self.feeds.items()}
        for name, feed in self.feeds.items():
            group = groups.get(feed.stream.field.next_of or "", [])
            is_free = compare_next_observations and len(group) == 1
            if is_free and _same_rows(group[0].stream, feed.stream):
                feed.cuts, feed.costs = group[0].cuts, np.diff(group[0].cuts) * feed.stream.field.row_bytes
                group += groups.pop(name)
            elif group:
                self.skip(name, f"not compared with {group[0].name}, since their rows do not correspond")
        return list(groups.values())


def _same_rows(one: Stream, other: Stream) -> bool:
    same_steps = np.array_equal(one.episodes, other.episodes) and np.array_equal(one.bounds, other.bounds)
    return one.dataset.has_episodes and one.field.row_shape == other.field.row_shape and same_steps


def make_plan(dataset: Dataset, chosen: Ints | None, request: CheckRequest) -> CheckScope:
    named, excluded = ({f.name for f in matching(dataset, keys)} for keys in (request.keys, request.exclude))
    wanted = (named or set(dataset.fields)) - excluded
    wanted |= {f.name for f in dataset.fields.values() if f.next_of in named & wanted} - excluded
    plan = CheckScope([f for f in dataset.fields.values() if f.name in wanted], chunks=request.chunks)
    if not plan.fields:
        raise RlstatsError(f"{dataset.name}: no field is left to check. Exclude fewer.")
    for one in (one for one in plan.fields if one.rows and not one.problem):
        if not (one.per_step or (named and chosen is None)):
            if one.kind == "numeric" and not one.name.startswith(dataset.layout.static):
                plan.skip(one.name, "values not read, since there is not one for each step")
        elif why := _why_not_read(one, bool(named)):
            plan.skip(one.name, f"values not read, since {why}")
        elif (stream := Stream(dataset, one, chosen)).rows:
            _add_feed(plan, stream, request)
    _add_chunks(plan, dataset, chosen, request, bool(named))
    plan.scaled = _seen_by_a_network(plan.feeds, named, request.formula, dataset) | {*plan.chunked}
    if request.stats:
        _pair_with_stats(plan, dataset, request.stats, bool(named))
    _choose_presets(plan, request)
    return plan


def _seen_by_a_network(
    feeds: Mapping[str, CheckedFeed], named: set[str], formula: Mapping[str, Any], dataset: Dataset
) -> set[str]:
    """Return observations, actions and whatever the user names. Without observations, any field counts."""
    roles = {"observation", "next_observation", "action"}
    if not (dataset.layout.stepped and dataset.with_role("observation")):
        roles.add("info")
    patterns = {key for value in formula.values() if isinstance(value, Mapping) for key in value}
    named = {name for name in feeds if name in named and feeds[name].role != "flag"}
    named |= {name for name in feeds for pattern in patterns - {EVERY_FIELD} if matches(name, pattern)}
    return named | {name for name, feed in feeds.items() if feed.role in roles}


def _why_not_read(one: Field, is_named: bool) -> str | None:
    if one.kind in COMPRESSED_KINDS:
        return f"it holds {'a video' if one.kind == 'video' else 'encoded pictures'} (see --images)"
    if one.kind == "image" and one.channel_order == "bgr":
        return "it holds images stored as BGR (see --images)"
    if one.kind == "image" and not is_named:
        return "it holds images (name it with -k)"
    return "they are not numbers" if one.kind == "other" else None


def _add_feed(plan: CheckScope, stream: Stream, request: CheckRequest) -> None:
    own, stats = stream.field, request.stats
    given = stats.fields.get(own.next_of or own.name)
    row_axes = request.row_axes or (stats.selection.get("row_axes", 1) if given else 1)
    pooling = Pooling(per=request.per or (given.per if given else None), row_axes=row_axes)
    names = None
    try:
        names = pooled_names(own.name, names_by_source(stream.dataset, own))
    except RlstatsError as error:
        plan.findings.append(finding("column-order", own.name, str(error)))
    try:
        plan.feeds[own.name] = CheckedFeed(stream, pooling, names)
    except RlstatsError as error:
        plan.findings.append(finding("unchecked", own.name, "Its values were not read.", remedy=str(error)))


def _add_chunks(
    plan: CheckScope, dataset: Dataset, chosen: Ints | None, request: CheckRequest, named: bool
) -> None:
    """Add the action chunks that the options describe, or else those that the statistics were fitted on."""
    options, stats = request.chunks, request.stats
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
        own, pooling = replace(options, per_step=per_step), Pooling(stored.per)
        try:
            chunks = ActionChunkFeed.of(stored.stream, chosen, own, pooling)
            plan.chunked[name] = CheckedChunks(chunks, pooling, stored.columns.names)
            plan.chunks = own if stored.role == "action" else plan.chunks
        except RlstatsError as error:
            plan.findings.append(finding("unchecked", name, "Its chunks were not made.", remedy=str(error)))


def _pair_with_stats(plan: CheckScope, dataset: Dataset, stats: Stats, named: bool) -> None:
    """Fill `plan.given`, and report the statistics that cannot be compared with the data."""
    absent = [name for name in stats if name not in dataset.fields]
    if absent and (not named or len(absent) == len(stats)):
        severity = FAULT if len(absent) == len(stats) else WARNING
        message = f"{stats.label} has statistics for {some(absent)}, which the data lacks."
        remedy = f"Check that they belong to this data, whose fields are {some(dataset.fields)}. "
        remedy += f"If not, fit it with {FIT_AGAIN}."
        missing = finding("stats-missing", None, message, len(absent), remedy=remedy, severity=severity)
        plan.findings.append(missing)
    for name, feed in (plan.feeds | plan.chunked).items():
        observation, shape = feed.stream.field.next_of, feed.reduction.shape
        owner = owner_of(stats, name, observation)
        given = stats.fields.get(owner) if owner == name or owner not in plan.feeds else None
        if given is None:
            if name in plan.scaled and observation not in plan.feeds:
                plan.skip(name, "not compared, since it has no statistics; it was scaled by its own")
            continue
        # Whatever made the statistics of chunks, their numbers show whether they fit the chunks asked for.
        made = derivation_of(stats, owner) if name in plan.chunked else {}
        made = {} if "transform" in made else made
        unfit = mismatch(stats, Target(name, feed.row_shape, observation, made))
        if why := unfit.cause if unfit and unfit.kind == "derived" else _why_not_compared(feed, given):
            plan.findings.append(finding("unchecked", name, f"It was not compared, since {why}."))
        elif unfit or [n for n in given.shape if n != 1] != [n for n in shape if n != 1]:
            message, remedy = f"The statistics have shape {given.shape}, but the data's have {shape}.", ""
            if given.per_step and name not in plan.chunked:
                remedy = f"They are of chunks. Pass --horizon {given.shape[0]}, and --delta-from for deltas."
            plan.findings.append(finding("stats-shape", name, message, remedy=remedy))
        else:
            plan.findings += _name_findings(feed, given, stats.label)
            plan.given[name] = reordered(given, feed.columns.names)


def _why_not_compared(feed: CheckedFeed, given: FieldStats) -> str | None:
    if feed.stream.field.kind == "image" and given.dtype is None:
        return "imported statistics of an image do not say how its values were scaled"
    return None if basis_of(given) else "its statistics have no mean and std, range or quantiles"


def _name_findings(feed: CheckedFeed, given: FieldStats, label: str) -> Iterator[Finding]:
    """Report columns that the data and the statistics name differently, or hold in different orders."""
    names = feed.columns.names
    try:
        matched_names(feed.name, {label: given.names, str(feed.stream.dataset.sources[0].location): names})
    except RlstatsError as error:
        message = "The data and the statistics give the columns different names."
        yield finding("column-order", feed.name, message, remedy=str(error))
    if names and (order := order_of(given.names, names)):
        moved = [names[column] for column, other in enumerate(order) if column != other]
        message = f"The data and the statistics have {some(moved)} in different columns."
        remedy = f"rlstats matches them by name. For a trainer that goes by position, fit with {FIT_AGAIN}."
        yield finding("column-order", feed.name, message, len(moved), remedy=remedy, severity=WARNING)


def _choose_presets(plan: CheckScope, request: CheckRequest) -> None:
    """Fill `plan.choices`. A next observation without statistics of its own gets its observation's later."""
    leading = {name for name in plan.scaled if plan.feeds[name].stream.field.next_of not in plan.feeds}
    names = [name for name in plan.feeds if name in plan.given or name in leading]
    formula: dict[str, Any] = {"preset": None, **request.formula}
    # A part that is given to all fields is meant for those that a trainer normalizes.
    chosen = assign_presets([name for name in names if name in plan.scaled], **formula)
    for name in names:
        choice, preset = chosen.get(name, Choice("zscore", {})), formula["preset"]
        has_preset = any(matches(name, key) for key in preset) if isinstance(preset, Mapping) else preset
        if name in plan.given and not (has_preset and name in plan.scaled):
            choice = _default_for(plan.given[name], choice.parts, request.stats)
        need = _NOT_FROM_VALUES.get(preset_formula(choice.preset).basis)
        if need and name not in plan.given:
            raise UsageError(f"the preset {choice.preset} needs a fit's {need}. Pass --stats with {name}.")
        plan.choices[name] = choice


def _default_for(given: FieldStats, parts: Mapping[str, Any], stats: Stats) -> Choice:
    """Return the formula of the trainer that the statistics were imported from, or else a plain one."""
    formulas = stats.origin.get("formulas")
    theirs = formulas.get(given.name) if isinstance(formulas, Mapping) else None
    if isinstance(theirs, Mapping) and isinstance(theirs.get("preset"), str):
        return Choice(theirs["preset"], {k: v for k, v in theirs.items() if k != "preset"} | dict(parts))
    preset, own = plain_choice(given)
    return Choice(preset, own | dict(parts))


def plain_choice(given: FieldStats) -> Choice:
    """Return a preset that needs no more than these statistics have."""
    basis = basis_of(given)
    levels = {"quantile_range": (min(given.quantiles), max(given.quantiles))} if basis == "quantiles" else {}
    return Choice(_PRESET_FOR[basis], levels)
