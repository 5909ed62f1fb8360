"""Every layout, and how a store's is told: by its owner's names first, and else by its structure."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rlstats.datasets.assumptions import Assumption, Guess
from rlstats.datasets.layout import Layout
from rlstats.datasets.provenance import read_record
from rlstats.datasets.reading import Reading
from rlstats.describe.evidence import guess_flat
from rlstats.describe.layouts.d3rlpy import D3RLPY, D3RLPY_V1
from rlstats.describe.layouts.episode_axis import EPISODE_AXIS, guess_axis
from rlstats.describe.layouts.flat import D4RL, FLAT, PLAIN, REPLAY_BUFFER
from rlstats.describe.layouts.grouped import ACT, MANISKILL, MINARI, ROBOMIMIC
from rlstats.describe.layouts.lerobot import LEROBOT
from rlstats.describe.layouts.patterns import numbered
from rlstats.describe.layouts.rlds import RLDS
from rlstats.describe.layouts.siblings import guess_pattern, names_stored_arrays
from rlstats.describe.layouts.step_files import STEP_FILES
from rlstats.errors import UsageError, suggest
from rlstats.storage.base import Array, Store

# In the order in which they are tried.
LAYOUTS = {
    layout.name: layout
    for layout in (
        *(RLDS, REPLAY_BUFFER, ROBOMIMIC, MINARI, MANISKILL, D3RLPY, D3RLPY_V1, ACT, LEROBOT, D4RL, PLAIN),
        *(FLAT, numbered("{episode}/{field}"), EPISODE_AXIS, STEP_FILES),
    )
}
# These say little of a store, so its structure gets a say.
GENERIC = (D4RL.name, PLAIN.name)


def named(name: str, pattern: str | None = None) -> Layout:
    if name not in LAYOUTS:
        raise UsageError(f"there is no layout {name!r}. {suggest(name, LAYOUTS)}")
    if pattern and name != "numbered":
        raise UsageError(f"--episode-pattern takes the place of --layout {name}. Pass one of them.")
    return numbered(pattern) if pattern else LAYOUTS[name]


def detect(store: Store, reading: Reading) -> Guess:
    """As far as names and shapes tell. `refine` goes on once the arrays are listed."""
    if reading.episode_pattern or reading.layout not in (None, "numbered"):
        return Guess(reading.layout or "numbered", reading.episode_pattern)
    names = store.members()
    name = reading.layout or next(layout.name for layout in LAYOUTS.values() if layout.matches(store, names))
    if name not in (*GENERIC, "numbered"):
        return Guess(name)
    guess = guess_pattern(store, reading.roles)
    if not guess.pattern:
        return guess._replace(layout=name)
    wanted = [] if reading.layout else [*reading.keys, *read_record(store).fields]
    if names_stored_arrays(store, guess.pattern, wanted):
        return Guess(name, assumptions=(_as_stored(f"--episode-pattern '{guess.pattern}'"),))
    return guess


def refine(store: Store, fields: Mapping[str, Array], guess: Guess, reading: Reading) -> Guess:
    """For a store that is one part."""
    is_open = reading.layout in (None, FLAT.name) and guess.layout in (*GENERIC, FLAT.name)
    if not is_open or reading.row_axes > 1:
        return guess
    axis = None if reading.layout else guess_axis(store, fields, reading.roles)
    doubts = axis.assumptions if axis else ()
    if axis and axis.layout == EPISODE_AXIS.name:
        if not _wanted_as_stored(store, fields, reading):
            return axis
        doubts = (_as_stored("--layout episode-axis"),)
    if reading.episode_ends or (doubts and guess.layout == PLAIN.name):
        found = Guess(guess.layout)
    else:
        found = guess_flat(store, fields, reading.roles, guess.layout)
    return found._replace(
        assumptions=guess.assumptions + doubts + found.assumptions, lone_pattern=guess.lone_pattern
    )


def _wanted_as_stored(store: Store, fields: Mapping[str, Array], reading: Reading) -> bool:
    """By a key, or by a copy that was normalized with a statistic for each step."""
    recorded = {
        name: entry.get("statistics", {}).get("mean") for name, entry in read_record(store).fields.items()
    }
    return any(key.strip("/") in fields for key in reading.keys) or any(
        name in fields and np.shape(mean) == fields[name].spec.shape[1:] for name, mean in recorded.items()
    )


def _as_stored(option: str) -> Assumption:
    return Assumption(
        f"arrays that are named by their stored paths are read as stored. To read episodes, pass {option}",
        "doubt",
    )
