"""The numbers that a report plots: an episode's curves, the band of the sound episodes, and distributions."""

from __future__ import annotations

import base64
import contextlib
import itertools
import math
from collections.abc import Collection

import numpy as np

from rlstats.aliases import Floats, Ints, Json
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.names import column_names
from rlstats.datasets.steps import StepReader, reward_fields
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.reading import LARGEST
from rlstats.errors import RlstatsError
from rlstats.parallel.job import Job
from rlstats.stats.field import FieldStats, histogram

# Of a field with more than `_MANY_COLUMNS`, only the most unusual `_FINE_COLUMNS` are drawn in full.
_MANY_COLUMNS, _FINE_COLUMNS = 48, 24
_COARSE_POINTS = _BAND_POINTS = 64
_BAND_LEVELS, _LEAST_PEERS, _BINS = (0.1, 0.5, 0.9), 3, 40
_VALUES_AT_ONCE = 1 << 20
_NOT_FINITE = 65535


def packed(values: Floats) -> tuple[float, float, str]:
    """Return a curve's lowest and highest value, and its points as 16-bit levels between those, in base64."""
    is_finite = np.isfinite(values)
    low, high = (values[is_finite].min(), values[is_finite].max()) if is_finite.any() else (0.0, 0.0)
    # Halves, since the difference of two enormous values would overflow.
    shares = (np.where(is_finite, values, low) / 2 - low / 2) / ((high / 2 - low / 2) or 1)
    levels = np.where(is_finite, np.rint(shares * (_NOT_FINITE - 1)), _NOT_FINITE).astype("<u2")
    return float(low), float(high), base64.b64encode(levels.tobytes()).decode()


def outline(values: Floats, points: int) -> Floats:
    """Thin a table to so many rows. Each pair holds the extremes of a stretch, so that no spike is lost."""
    if len(values) <= points:
        return values
    starts = np.linspace(0, len(values), points // 2, endpoint=False).astype(int)
    lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    rises = values[starts] <= values[np.append(starts[1:], len(values)) - 1]
    return np.where(rises, [lows, highs], [highs, lows]).swapaxes(0, 1).reshape(-1, values.shape[1])


def _quantiles(values: Floats) -> Floats:
    """Return the band's levels along axis 0, or NaN where too few values are finite.

    `np.nanquantile` would loop over every point and column in Python.
    """
    counts = np.isfinite(values).sum(axis=0)
    ranks = np.rint(np.multiply.outer(_BAND_LEVELS, counts - 1)).astype(int)
    return np.where(counts >= _LEAST_PEERS, np.take_along_axis(np.sort(values, axis=0), ranks, 0), np.nan)


class Signal:
    """A field of numbers, with what is usual for it. Episodes are given by their positions in the dataset."""

    def __init__(self, dataset: Dataset, field: Field, peers: Ints, job: Job) -> None:
        """`peers` are the episodes that show what is usual. Every rank must call this."""
        self.field, self.width, self._stream = field, math.prod(field.row_shape), Stream(dataset, field)
        self._fine = _FINE_COLUMNS if self.width > _MANY_COLUMNS else self.width
        self._lengths = StepReader(self._stream).lengths
        self.names: tuple[str, ...] | None = None
        with contextlib.suppress(RlstatsError):  # The check reports names that differ between datasets.
            self.names = column_names(dataset, field).names
        lengths = self._lengths[peers]
        self._longest = max(int(np.sort(lengths)[-_LEAST_PEERS:][0]), 1)
        self._usual = int(np.median(lengths))
        # Each row has the same chance to be in the sample, so long episodes give more.
        share = min(1, min(_VALUES_AT_ONCE // self.width, 50_000) / max(lengths.sum(), 1))
        costs = lengths * field.row_bytes
        looks = job.map("", costs, lambda i: self._look(peers[i], share), bytes_each=self.bytes_each)
        by_step, by_progress, samples = zip(*looks, strict=True)
        self.sample: Floats = np.concatenate(samples)
        """Rows of the peers, with NaN for what is not finite."""
        bands = _quantiles(np.array(by_step)), _quantiles(np.array(by_progress))
        # Demonstrations of one task agree by progress, and rollouts that may end at any time agree by step.
        step_width, progress_width = (np.nan_to_num(band[2] - band[0]).sum(axis=0) for band in bands)
        self.is_by_progress = bool(np.sign(step_width - progress_width).sum() > 0)
        self._band = bands[self.is_by_progress]

    @property
    def bytes_each(self) -> int:
        return self._stream.bytes_to_read + 32 * _VALUES_AT_ONCE

    def _rows(self, episode: int) -> range:
        return range(*self._stream.bounds[self._stream.episodes.searchsorted([episode, episode + 1])])

    def _look(self, episode: int, share: float) -> list[Floats]:
        """Return a peer's rows at the band's steps, at even shares of its length, and at random."""
        rows, grid = self._rows(episode), np.linspace(0, 1, _BAND_POINTS)
        drawn = np.random.default_rng(episode).choice(len(rows), math.ceil(share * len(rows)), replace=False)
        steps = np.rint(np.r_[grid * (self._longest - 1), grid * (len(rows) - 1), drawn]).astype(int)
        values, exists = np.full((len(steps), self.width), np.nan), (steps >= 0) & (steps < len(rows))
        with contextlib.suppress(RlstatsError):  # The check reports what cannot be read.
            values[exists] = self._stream.take(rows.start + steps[exists]).reshape(-1, self.width)
        values[~(abs(values) <= LARGEST)] = np.nan
        return np.split(values, [_BAND_POINTS, 2 * _BAND_POINTS])

    def label(self, column: int) -> str:
        if self.names or self.width == 1:
            return self.names[column] if self.names else self.field.name
        return f"column {','.join(map(str, np.unravel_index(column, self.field.row_shape)))}"

    def to_json(self) -> Json:
        return {
            "name": self.field.name,
            "role": self.field.role,
            "labels": [self.label(column) for column in range(self.width)],
            "band": [[packed(column) for column in level.T] for level in self._band],
            "isByProgress": self.is_by_progress,
            "bandSteps": self._usual if self.is_by_progress else self._longest,
        }

    def size(self, episodes: Ints, points: int) -> Ints:
        """Return the most bytes that `curves` adds to the page for each of these episodes."""
        rows, fine = self._lengths[episodes], self._fine
        values = fine * rows.clip(0, points) + (self.width - fine) * rows.clip(0, _COARSE_POINTS)
        return np.asarray(values * 8 // 3 + 64 * (self.width + 1))

    def curves(self, episode: int, points: int, flagged: Collection[int]) -> Json:
        """Return an episode's columns. Of many, those that are flagged or far from the band come first."""
        rows = self._rows(episode)
        if not rows:
            return {"problem": "This episode has none."}
        cuts = np.linspace(rows.start, rows.stop, 2 + len(rows) * self.width // _VALUES_AT_ONCE).astype(int)
        try:
            blocks = (self._stream.read(*span).reshape(-1, self.width) for span in itertools.pairwise(cuts))
            each = points if len(cuts) == 2 else max(2, 8 * points // len(cuts))
            values = outline(np.concatenate([outline(one.astype(float), each) for one in blocks]), points)
        except RlstatsError:
            return {"problem": "It cannot be read in this episode."}
        order = list(range(self.width))
        if self.width > self._fine:
            distances = self._distances(values, len(rows))
            order.sort(key=lambda column: (column not in flagged, -distances[column]))
        fine, coarse = set(order[: self._fine]), outline(values, _COARSE_POINTS)
        columns = [packed((values if i in fine else coarse)[:, i]) for i in range(self.width)]
        return {"steps": len(rows), "order": order, "columns": columns}

    def _distances(self, values: Floats, steps: int) -> Floats:
        """Return how far each column strays from the band at most, in widths of the band."""
        extent = 1 if self.is_by_progress else steps / self._longest
        points = np.linspace(0, extent, len(values)).clip(max=1) * (_BAND_POINTS - 1)
        low, _, high = self._band[:, np.rint(points).astype(int)]
        with np.errstate(all="ignore"):
            outside = np.maximum(low - values, values - high) / np.nan_to_num(high - low).mean(axis=0)
        return np.asarray(np.where(np.isfinite(values), np.nan_to_num(outside), np.inf).max(axis=0))


def distribution(values: Floats, given: FieldStats | None, column: int = 0) -> Json:
    """Return the histogram and range of some values, and those of a column of the statistics, if given."""
    values = values[abs(values) <= LARGEST]
    now: Json = dict.fromkeys(("min", "max", "mean", "std"))
    if len(values):
        now = {name: float(getattr(values, name)()) for name in now}
    if len(values) and now["min"] < now["max"]:
        low, high, bins = now["min"], now["max"], int(np.clip(2 * len(values) ** 0.5, 8, _BINS))
        if (values == values.round()).all() and high < 2**50:
            # Bins that hold unequal numbers of integers would show a comb that is not in the data.
            step = math.ceil((high - low + 1) / bins)
            bins = int(high - low) // step + 1
            low, high = low - 0.5, low - 0.5 + step * bins
        places = ((values - low) / (high - low) * bins).astype(int).clip(0, bins - 1)
        now |= {"low": low, "high": high, "shares": np.bincount(places, minlength=bins).tolist()}
    return {"now": now, "before": given and _summary(given, column)}


def _summary(given: FieldStats, column: int) -> Json:
    levels = sorted(given.quantiles)
    ends = {"min": given.quantiles[levels[0]], "max": given.quantiles[levels[-1]]} if levels else {}
    summary: Json = dict.fromkeys(("min", "max", "mean", "std"))
    for name, values in (ends | dict(given.values)).items():
        if name in summary and np.isfinite(values.flat[column]):
            summary[name] = float(values.flat[column])
    if given.distribution and summary["min"] != summary["max"]:
        edges, shares = histogram(given, column, _BINS)
        summary |= {"low": float(edges[0]), "high": float(edges[-1]), "shares": shares.round(4).tolist()}
    return summary


def episode_returns(dataset: Dataset, chosen: Ints, job: Job) -> Floats:
    """Return the sum of the rewards of each episode of the dataset, or NaN where it is not known."""
    returns = np.full(len(dataset.episodes), np.nan)
    rewards = reward_fields(dataset)
    if len(rewards) != 1 or rewards[0].problem or not dataset.has_episodes:
        return returns
    stream = Stream(dataset, rewards[0], chosen)
    cuts = stream.episode_cuts(_VALUES_AT_ONCE)

    def add_up(block: int) -> Floats:
        bounds = stream.bounds[cuts[block] : cuts[block + 1] + 1]
        owners = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        try:
            values = stream.read(bounds[0], bounds[-1]).ravel()
        except RlstatsError:
            values = np.full(len(owners), np.nan)
        return np.bincount(owners, values, len(bounds) - 1).astype(float)

    returns[stream.episodes] = np.concatenate([[], *job.map("", np.diff(stream.bounds[cuts]), add_up)])
    return returns
