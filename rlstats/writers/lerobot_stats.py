"""The statistics in a LeRobot dataset's folder `meta`, in the shapes that LeRobot gives them."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Json
from rlstats.kernels.pixels import count_values
from rlstats.storage.frames import Frame
from rlstats.trainers.lerobot import MOMENTS
from rlstats.writers.recording import Column, Work

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
KEYS = (*MOMENTS, *QUANTILES)
_LEVELS = np.array([*QUANTILES.values()])


class Histogram:
    """How often each channel of a camera has each value, from which all its statistics follow exactly."""

    def __init__(self, channels: int, values: Floats) -> None:
        """`values` says what each stored number stands for, in ascending order."""
        self._values, self.counts = values, np.zeros((channels, len(values)), np.int64)

    def add(self, frame: Frame) -> None:
        # The kernel checks no index, and a damaged depth video can hold codes beyond its table.
        bounded = frame if frame.itemsize == 1 else np.minimum(frame, len(self._values) - 1)
        count_values(np.ascontiguousarray(bounded).reshape(-1, len(self.counts)), self.counts)

    def entry(self) -> Json:
        total, ends = self.counts[0].sum(), self.counts.cumsum(axis=1)
        mean = self.counts @ self._values / total
        spread = np.sqrt((self.counts * (self._values - mean[:, None]) ** 2).sum(axis=1) / total)
        ranks = np.array([0, 1, *_LEVELS]) * (total - 1)
        low, high = (
            self._values[[own.searchsorted(edge(ranks), "right") for own in ends]]
            for edge in (np.floor, np.ceil)
        )
        least, most, *quantiles = (low + (high - low) * (ranks % 1)).T
        found = zip(KEYS, (least, most, mean, spread, *quantiles), strict=True)
        return {key: values.reshape(-1, 1, 1) for key, values in found}


def is_sound(entry: Json, channels: int) -> bool:
    """Return whether a camera's stored statistics have the right keys and shapes, and could be true.

    Converters leave them blank, and LeRobot 0.4 squares bytes, which overflow and give a deviation of 0.
    """
    try:
        values = {key: np.array(own, np.float64) for key, own in entry.items() if key != "count"}
        least, most, mean, spread = (values[key] for key in MOMENTS)
    except (KeyError, TypeError, ValueError):
        return False
    is_formed = all(own.shape == (channels, 1, 1) and np.isfinite(own).all() for own in values.values())
    return is_formed and bool(((least < mean) & (mean < most) & (spread > 0)).all())


def of_episode(values: NDArray[Any]) -> Json:
    """Return the statistics of one episode's finite values, for each place along the last axis."""
    table = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).astype(np.float64)
    table.sort(axis=0)
    if np.isfinite(table[[0, -1]]).all():
        ranks = _LEVELS * (len(table) - 1)
        low, high = table[np.floor(ranks).astype(int)], table[np.ceil(ranks).astype(int)]
        quantiles = low + (high - low) * (ranks % 1)[:, None]
        found = [table[0], table[-1], table.mean(0), table.std(0), *quantiles]
    else:
        table[~np.isfinite(table)] = np.nan
        with warnings.catch_warnings(action="ignore"):
            found = [how(table, 0) for how in (np.nanmin, np.nanmax, np.nanmean, np.nanstd)]
            # A column without a finite value must not spoil what LeRobot pools from the episodes.
            found = [*np.nan_to_num([*found, *np.nanquantile(table, _LEVELS, 0)])]
    return dict(zip(KEYS, found, strict=True)) | {"count": [len(values)]}


def of_dataset(work: Work, columns: list[Column], frames: int) -> Json:
    """Return the exact statistics of columns of numbers, as `fit` measures them in what has been written."""
    entries = {}
    for axes in sorted({max(1, len(column.row_shape)) for column in columns}):
        names = [column.name for column in columns if max(1, len(column.row_shape)) == axes]
        stats = work.fit(keys=names, row_axes=axes, per="element", quantiles=[*_LEVELS], nonfinite="skip")
        for name in names:
            found = {key: stats[name].values[key] for key in MOMENTS}
            found |= {key: stats[name].quantiles[level] for key, level in QUANTILES.items()}
            found = {key: np.ravel(values).astype(np.float64) for key, values in found.items()}
            entries[name] = found | {"count": [frames]}
    return entries
