"""Findings about the values of one field."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlstats.aliases import Flags, Floats
from rlstats.diagnosis.hits import Hits, bounds_of, crosses, episodes_of, numbers_of, place_of, scaled
from rlstats.diagnosis.passes import Profile
from rlstats.diagnosis.reading import CheckedFeed
from rlstats.diagnosis.report import FAULT, MAX_LISTED, WARNING, ColumnLabels, Finding
from rlstats.errors import counted
from rlstats.kernels.strays import HIGH, LARGEST, LOW
from rlstats.stats.distribution import neighbours
from rlstats.stats.normalizer import Normalizer

# About eight steps of a float32, and the size of the epsilons that trainers add to a spread.
NEARLY_CONSTANT = 1e-6


def damage_findings(feed: CheckedFeed, profile: Profile) -> Iterator[Finding]:
    stream, labels, damage = feed.stream, feed.columns, profile.damage
    if damage.gaps:
        spans = (stream.bounds.searchsorted([gap.start, gap.stop - 1], "right") - 1 for gap in damage.gaps)
        episodes = [
            e
            for first, last in spans
            for e in numbers_of(stream, slice(first, last + 1))[:MAX_LISTED].tolist()
        ]
        yield Finding(
            FAULT,
            "unreadable-chunks",
            feed.name,
            f"{counted(damage.lost_rows, 'row')} unreadable, beginning with: {damage.gaps[0].cause}",
            "The other rows were checked. Without a good copy, leave those episodes out with --episodes.",
            damage.lost_rows,
            episodes=episodes_of(stream, dict.fromkeys(episodes)),
            places=tuple(place_of(stream, gap.start) for gap in damage.gaps),
        )
    if hits := damage.nonfinite:
        message = f"{counted(hits.total, 'NaN or infinite value')}{hits.whereabouts(stream, labels)}."
        remedy = (
            "One is enough to make a loss NaN. Repair them or drop those episodes; `fit --nonfinite skip` "
            "only keeps them out of the statistics."
        )
        yield hits.finding(stream, labels, FAULT, "nonfinite", message, remedy)
    if hits := damage.enormous:
        message = f"{counted(hits.total, 'value')} beyond {LARGEST:g}{hits.whereabouts(stream, labels)}."
        remedy = "They are infinite in float32, and overflow a variance. Repair them, or drop those episodes."
        yield hits.finding(stream, labels, FAULT, "overflow", message, remedy)


def continuity_findings(feed: CheckedFeed, profile: Profile) -> Iterator[Finding]:
    stream, run, labels = (
        feed.stream,
        profile.continuity,
        ColumnLabels(feed.stream.field.row_shape, feed.columns.names),
    )
    if not run.hits:
        return
    message = (
        f"{run.broken_rows:,} of {counted(run.compared_rows, 'row')} unlike the following row of "
        f"{stream.field.twin}{run.hits.whereabouts(stream, labels)}."
    )
    remedy = (
        "The two fields were shuffled, shifted or normalized apart. Loaders that take the following row for "
        "the next observation will learn wrong transitions: use the stored one, or repair the data."
        if 2 * run.broken_rows > run.compared_rows
        else "Episodes probably end there without a flag. Set the flags, or pass --episode-ends jump; "
        "otherwise returns and sequences run across those ends."
    )
    finding = run.hits.finding(stream, labels, WARNING, "next-observation", message, remedy)
    yield replace(finding, count=run.broken_rows)


def constant_columns(profile: Profile) -> Flags:
    constant: Flags = (profile.moments.min == profile.moments.max) & (profile.moments.count > 1)
    return constant


def nearly_constant_columns(feed: CheckedFeed, profile: Profile) -> Flags:
    moments = profile.moments
    faint = np.sqrt(moments.var) <= NEARLY_CONSTANT * np.maximum(abs(moments.mean), 1)
    nearly: Flags = faint & (moments.min < moments.max) & (feed.dtype.kind == "f")
    return nearly


def constant_findings(feed: CheckedFeed, profile: Profile) -> Iterator[Finding]:
    moments, labels = profile.moments, feed.columns
    if columns := np.flatnonzero(constant_columns(profile)).tolist():
        values = set(moments.min[columns].tolist())
        value = f" at {min(values):.6g}" * (len(values) == 1)
        remedy = (
            "It carries no information, and a trainer that divides by its std or range gets NaN or noise. "
            "Drop it, or look for a dead sensor. The presets of rlstats keep it finite."
        )
        message = f"constant{value}{labels.phrase(columns)}."
        yield Finding(WARNING, "constant", feed.name, message, remedy, len(columns), labels.listed(columns))
    if columns := np.flatnonzero(nearly_constant_columns(feed, profile)).tolist():
        first = columns[0]
        message = (
            f"nearly constant{labels.phrase(columns)}: {'the first has ' * (len(columns) > 1)}std "
            f"{np.sqrt(moments.var[first]):.3g} about {moments.mean[first]:.6g}."
        )
        remedy = (
            "Normalizing blows rounding noise up to the size of a signal. Drop it, leave it out of "
            "--columns, or set a --floor under the spread."
        )
        named = labels.listed(columns)
        yield Finding(WARNING, "nearly-constant", feed.name, message, remedy, len(columns), named)


def flat_reward_findings(feed: CheckedFeed, profile: Profile) -> Iterator[Finding]:
    """A constant reward is a signal still, if it is not 0 and episodes differ in length."""
    value, lengths = profile.moments.min, np.diff(feed.stream.bounds)
    if constant_columns(profile).all() and (not value.any() or lengths.min() == lengths.max()):
        message = f"constant at {value[0]:.6g}, so that every episode has the same return."
        remedy = "Nothing can be learnt or prioritized by it. Relabel it, unless you train without rewards."
        columns = feed.columns.listed(range(len(value)))
        yield Finding(WARNING, "constant", feed.name, message, remedy, len(value), columns)


def majority_bounds(feed: CheckedFeed, profile: Profile) -> Floats:
    """Bounds around the one value that may fill a column from q01 to q99. Only counting tells if it does."""
    moments = profile.moments
    unusable = profile.damage.nonfinite.counts
    others = 0.02 * moments.count + 2 + (0 if unusable is None else unusable.sum(axis=0))
    possible = (profile.leads >= profile.voters - 2 * others) & np.isfinite(profile.leaders)
    possible &= (moments.min < moments.max) & ~nearly_constant_columns(feed, profile)
    low, high = (np.where(possible, profile.leaders, bound) for bound in (-np.inf, np.inf))
    return bounds_of(moments.width, low, high)


def with_equal_quantiles(bounds: Floats, profile: Profile, hits: Hits) -> Floats:
    """The bounds again, open but for the columns where the counts prove that q01 equals q99."""
    bounds = bounds.copy()
    proven = np.zeros(bounds.shape[1], bool)
    for column in hits.columns:
        assert hits.counts is not None
        count, (below, above) = int(profile.moments.count[column]), hits.counts[:, column]
        lower, upper, fraction = neighbours(0.99, count)
        proven[column] = (
            below <= neighbours(0.01, count)[0] and (upper if fraction else lower) < count - above
        )
    bounds[LOW, ~proven], bounds[HIGH, ~proven] = -np.inf, np.inf
    return bounds


def equal_quantile_findings(feed: CheckedFeed, hits: Hits) -> Iterator[Finding]:
    if hits:
        stream, labels = feed.stream, feed.columns
        message = f"q01 equals q99, yet {hits.total:,} value{' differs' if hits.total == 1 else 's differ'}"
        remedy = (
            "Quantile scaling, as in openpi or OpenVLA, divides these by an epsilon or clips them. Repair "
            "glitches; for rare events, use minmax or leave the column out of --columns."
        )
        yield hits.finding(
            stream,
            labels,
            WARNING,
            "equal-quantiles",
            f"{message}{hits.whereabouts(stream, labels)}.",
            remedy,
        )


def normalized_bounds(normalizer: Normalizer, low: Floats, high: Floats) -> Floats:
    """Bounds in normalized units, on the columns that the normalizer changes."""
    mask = normalizer.mask.ravel()
    ends = (np.where(mask, low, -np.inf), np.where(mask, high, np.inf))
    parts = (part.ravel() for part in (normalizer.shift, normalizer.divisor, normalizer.offset))
    return bounds_of(mask.size, *ends, *parts)


def huge_bounds(normalizer: Normalizer, limit: float) -> Floats:
    """What a clip brings back within the limit is not huge."""
    low = np.where(normalizer.low.ravel() < -limit, -limit, -np.inf)
    return normalized_bounds(normalizer, low, np.where(normalizer.high.ravel() > limit, limit, np.inf))


def leave_to_twin(bounds: Floats, twin: Profile) -> None:
    """Next observations repeat the observations, so open the bounds of the columns reported for those."""
    reported = crosses(np.array([twin.moments.min, twin.moments.max]), bounds)
    bounds[LOW, reported], bounds[HIGH, reported] = -np.inf, np.inf


def huge_findings(feed: CheckedFeed, normalizer: Normalizer, limit: float, hits: Hits) -> Iterator[Finding]:
    if hits:
        stream, labels, worst = feed.stream, feed.columns, hits.worst[0]
        result = scaled(worst.value, huge_bounds(normalizer, limit)[:, worst.column])
        result = np.clip(result, normalizer.low.ravel()[worst.column], normalizer.high.ravel()[worst.column])
        message = (
            f"{counted(hits.total, 'value')} beyond ±{limit:g} under {normalizer.preset}"
            f"{hits.whereabouts(stream, labels)}. The worst, {worst.value:.6g}, becomes {result:.4g}."
        )
        remedy = (
            "They will dominate their batches. Look for glitches there; if they are real, consider --clip."
        )
        yield hits.finding(stream, labels, WARNING, "huge", message, remedy)
