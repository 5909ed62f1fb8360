"""What a careful user would write for the statistics of action chunks: NumPy, an episode at a time.

Exact quantiles need every value at once. They are held as float32, a column to a row, so that each is
partitioned in place: 10.6 GB at full size.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from rlstats.aliases import Floats

LEVELS = (0.01, 0.1, 0.5, 0.9, 0.99)


def episodes(root: Path) -> Iterator[tuple[Floats, Floats]]:
    """States and actions, each shaped (column, step)."""
    for path in sorted(root.glob("data/*/*.parquet")):
        table = pq.ParquetFile(path).read(["observation.state", "action", "episode_index"])
        cuts = np.flatnonzero(np.diff(table["episode_index"].to_numpy())) + 1
        states, actions = (
            np.split(
                column.combine_chunks().flatten().to_numpy().reshape(len(table), -1).T.copy(), cuts, axis=1
            )
            for column in (table["observation.state"], table["action"])
        )
        yield from zip(states, actions, strict=True)


class Columns:
    def __init__(self, width: int, count: int) -> None:
        self.values, self.held = np.empty((width, count), np.float32), 0
        self.sums, self.squares = np.zeros(width), np.zeros(width)

    def add(self, block: Floats) -> None:
        self.values[:, self.held : self.held + block.shape[1]] = block
        self.held += block.shape[1]
        wide = block.astype(np.float64)
        self.sums += wide.sum(axis=1)
        self.squares += np.einsum("ij,ij->i", wide, wide)

    def statistics(self) -> dict[str, Any]:
        mean = self.sums / self.held
        quantiles = np.array([np.quantile(column, LEVELS, overwrite_input=True) for column in self.values])
        return {
            "mean": mean.tolist(),
            "std": np.sqrt(self.squares / self.held - mean**2).tolist(),
            "min": self.values.min(axis=1).tolist(),
            "max": self.values.max(axis=1).tolist(),
            "quantiles": dict(zip(map(str, LEVELS), quantiles.T.tolist(), strict=True)),
        }


def main(root: Path, horizon: int, deltas: list[int]) -> None:
    info = json.loads((root / "meta" / "info.json").read_text())
    frames, (width,) = info["total_frames"], info["features"]["action"]["shape"]
    all_states, all_chunks = Columns(width, frames), Columns(width, frames * horizon)
    is_delta = np.isin(np.arange(width), deltas)[:, None]
    for states, actions in episodes(root):
        padded = np.pad(actions, ((0, 0), (0, horizon - 1)), mode="edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, actions.shape[1], axis=1)
        all_chunks.add((windows - (states * is_delta)[:, None]).reshape(width, -1))
        all_states.add(states)
    print(json.dumps({"observation.state": all_states.statistics(), "action": all_chunks.statistics()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), [int(column) for column in sys.argv[3].split(",")])
