"""The layouts that are detected, most specific first."""

from __future__ import annotations

from rlstats.datasets.layouts.base import Layout
from rlstats.datasets.layouts.d3rlpy import D3RLPY, D3RLPY_V1
from rlstats.datasets.layouts.flat import D4RL, PLAIN, REPLAY_BUFFER
from rlstats.datasets.layouts.grouped import ACT, MANISKILL, MINARI, ROBOMIMIC
from rlstats.datasets.layouts.lerobot import LEROBOT
from rlstats.errors import UsageError, suggest
from rlstats.storage.base import Store

LAYOUTS = {
    layout.name: layout
    for layout in (REPLAY_BUFFER, ROBOMIMIC, MINARI, MANISKILL, D3RLPY, D3RLPY_V1, ACT, LEROBOT, D4RL, PLAIN)
}


def detect(store: Store) -> Layout:
    names = store.members()
    return next(layout for layout in LAYOUTS.values() if layout.matches(store, names))


def named(name: str) -> Layout:
    if name not in LAYOUTS:
        raise UsageError(f"there is no layout {name!r}. {suggest(name, LAYOUTS)}")
    return LAYOUTS[name]
