"""LeRobot's columns, whether in its own parquet files or copied to HDF5 or Zarr.

Its bookkeeping (`index`, `timestamp`, ...) has the role info: fitted, as LeRobot does, but never normalized.
"""

from __future__ import annotations

from rlstats.datasets.layouts.base import Layout

# Not `next.done`, which many datasets lack and some set on several rows of an episode.
LEROBOT = Layout(
    "lerobot",
    lambda store, names: "episode_index" in names and not {"frame_index", "timestamp"}.isdisjoint(names),
    rule=lambda fields: "ids:episode_index",
    numbered_by="episode_index",
)
