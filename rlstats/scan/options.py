"""The options that shape the numbers of a fit. They are stored as the statistics' `selection`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.datasets.description import Description
from rlstats.derived.chunks import ChunkOptions, require
from rlstats.errors import UsageError
from rlstats.stats.weighted import Decay, shares_of

DEFAULT_LEVELS = (0.01, 0.1, 0.5, 0.9, 0.99)
# These say which data was taken. All the others must agree before statistics can be merged.
CHOICE_OF_DATA = (
    "keys",
    "exclude",
    "layout",
    "episode_ends",
    "episode_pattern",
    "roles",
    "description",
    "episodes",
    "exclude_episodes",
    "split",
    "hold_out",
    "split_seed",
    "best",
    "keep_steps",
    "images",
)


@dataclass(frozen=True)
class Pooling:
    """Which values of a field share a statistic."""

    per: str | None = None
    row_axes: int = 1

    def __post_init__(self) -> None:
        require({"--row-axes must be at least 1": self.row_axes >= 1})


@dataclass(frozen=True)
class FitOptions:
    """The options of a fit, in the flat form in which they are stored."""

    keys: list[str] | None = None
    exclude: list[str] | None = None
    layout: str | None = None
    episode_ends: str | None = None
    episode_pattern: str | None = None
    roles: str | None = None
    episodes: str | None = None
    split: str | None = None
    per: str | None = None
    row_axes: int = 1
    nonfinite: str = "error"
    quantiles: list[float] | None = None
    ewma: float | None = None
    ewma_batch: int = 1
    ewma_per_element: bool = False
    gamma: float = 0.99
    horizon: int | None = None
    delta_from: str | None = None
    delta_columns: str | None = None
    tail: str = "repeat"
    transform: str | None = None
    exclude_episodes: str | None = None
    stride: int | None = None
    per_step: bool | None = None
    state_columns: str | None = None
    relative_pose: list[str] | None = None
    group_by: str | None = None
    weights: list[float] | None = None
    images: bool | None = None
    image_stride: int | None = None
    description: Json | None = None
    hold_out: float | None = None
    split_seed: int | None = None
    best: float | None = None
    trim_idle: bool | None = None
    keep_steps: Json | None = None

    def __post_init__(self) -> None:
        chunked = bool(self.chunking)
        require(
            {
                "a quantile lies between 0 and 1, as in -q 0.99": all(
                    0 <= q <= 1 for q in self.quantiles or ()
                ),
                "--ewma must be at least 0 and below 1": self.ewma is None or 0 <= self.ewma < 1,
                "--ewma-batch must be at least 1 and below 2**62": 1 <= self.ewma_batch < 2**62,
                "--ewma-batch and --ewma-per-element need --ewma": self.ewma is not None
                or (self.ewma_batch == 1 and not self.ewma_per_element),
                "--horizon and --delta-from do not go with --row-axes or a transform": not chunked
                or (self.row_axes == 1 and not self.transform),
                "--per-step is for each element, so it does not go with --per": not self.per_step
                or self.per in (None, "element"),
                "--ewma follows stored rows, so it does not go with --horizon, --delta-from or a transform": (
                    self.ewma is None or not (chunked or self.transform)
                ),
                "--ewma follows all rows in their order, so it does not go with --group-by or --weights": (
                    self.ewma is None or not (self.group_by or self.weights)
                ),
                "--group-by takes dataset, episode or the name of a field": self.group_by != "",
                "--weights are shares of datasets, so they go with no other --group-by than dataset": (
                    not self.weights or self.group_by in (None, "dataset")
                ),
            }
        )

    @property
    def pooling(self) -> Pooling:
        return Pooling(self.per, self.row_axes)

    @property
    def chunking(self) -> ChunkOptions:
        return ChunkOptions.from_record(vars(self))

    @property
    def said(self) -> Description:
        return Description.from_record(vars(self))

    @property
    def decay(self) -> Decay | None:
        return None if self.ewma is None else Decay(self.ewma, self.ewma_batch, self.ewma_per_element)

    def to_selection(self) -> dict[str, Any]:
        """Return the options as the statistics file holds them, without those that do not apply."""
        unused = ["ewma_batch", "ewma_per_element"] * (self.ewma is None) + ["tail"] * (self.horizon is None)
        said = asdict(self) | {"weights": self.weights and list(map(float, shares_of(self.weights)))}
        return {name: value for name, value in said.items() if value is not None and name not in unused}


DEFAULTS = {option.name: option.default for option in fields(FitOptions)}


def differences(one: Mapping[str, Any], other: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Describe each named option that differs between two selections, as `--flag a against b`."""
    pairs = {name: [side.get(name, DEFAULTS.get(name)) for side in (one, other)] for name in names}
    return [
        f"--{name.replace('_', '-')} {_shown(a)} against {_shown(b)}"
        for name, (a, b) in pairs.items()
        if a != b
    ]


def _shown(value: object) -> str:
    return "unset" if value is None else "set" if value is True else str(value)[:200]


def quantile_levels(quantiles: Any) -> list[float] | None:
    if isinstance(quantiles, bool | np.bool_):
        return list(DEFAULT_LEVELS) if quantiles else None
    levels = quantiles if np.iterable(quantiles) and not isinstance(quantiles, str) else [quantiles]
    # By way of its text, a float32 0.01 is the level 0.01 that presets look up.
    return sorted({float(str(q) if isinstance(q, np.floating | np.ndarray) else q) for q in levels}) or None


def parse_shard(shard: str | tuple[int, int]) -> tuple[int, int]:
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*([0-9]{1,15})\s*/\s*([0-9]{1,15})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--shard is I/N with I from 0 to N-1, as in 0/8, not {shard}.")
    return int(match[1]), int(match[2])
