"""LeRobot's columns, whether in its own parquet files or copied to HDF5 or Zarr.

Its bookkeeping (`index`, `timestamp`, ...) has the role info: fitted, as LeRobot does, but never normalized.
"""

from __future__ import annotations

import re

from rlstats.datasets.column_names import stored_info
from rlstats.datasets.layout import Layout
from rlstats.errors import RlstatsError, suggest
from rlstats.storage.base import Store


def _split(store: Store, name: str) -> list[str]:
    splits = stored_info(store).get("splits")
    splits = splits if isinstance(splits, dict) else {}
    if name not in splits:
        raise RlstatsError(f"{store.location} has no split {name!r}. {suggest(name, splits)}")
    if not re.fullmatch(
        r"[0-9]{1,15}:[0-9]{1,15}(,[0-9]{1,15}:[0-9]{1,15})*", ranges := str(splits[name]).replace(" ", "")
    ):
        raise RlstatsError(
            f"{store.location}: the split {name} is {splits[name]!r}, not a range of episodes such as 0:50. "
            "Correct meta/info.json."
        )
    return ranges.split(",")


# Not `next.done`, which many datasets lack and some set on several rows of an episode.
LEROBOT = Layout(
    "lerobot",
    lambda store, names: "episode_index" in names and not {"frame_index", "timestamp"}.isdisjoint(names),
    rule=lambda fields: "ids:episode_index",
    split=_split,
    numbered_by="episode_index",
    owner="LeRobot",
    holds_only_steps=True,
)
