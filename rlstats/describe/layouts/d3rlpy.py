"""d3rlpy's dumps. Version 2 numbers the arrays of each episode at the root; version 1 is flat."""

from __future__ import annotations

import re

from rlstats.datasets.layout import Layout, Part
from rlstats.storage.base import Store

_NAME = re.compile(r"([a-z_]*[a-z])_([0-9]+)(_[0-9]+)?")


def _episodes(store: Store) -> list[Part]:
    paths: dict[int, list[str]] = {}
    for name in store.members():
        if match := _NAME.fullmatch(name):
            paths.setdefault(int(match[2]), []).append(name)
    return [Part(f"episode {number}", tuple(paths[number])) for number in sorted(paths)]


D3RLPY = Layout(
    "d3rlpy",
    lambda store, names: "num_episodes" in names and "columns" in names,
    _episodes,
    lambda part, path: _NAME.sub(r"\1\3", path),
    boundary="the number in each array's name",
    owner="d3rlpy",
    holds_only_steps=True,
)

# Its `terminals` is set on the last two rows of an episode, so it must not take part.
D3RLPY_V1 = Layout(
    "d3rlpy-v1",
    lambda store, names: "episode_terminals" in names,
    rule=lambda fields: "episode_terminals",
    owner="d3rlpy",
    holds_only_steps=True,
)
