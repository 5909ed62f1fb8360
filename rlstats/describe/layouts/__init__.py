"""Every layout, and how a store's is told: by its owner's names first, and else by its structure."""

from __future__ import annotations

from rlstats.datasets.dataset import Layout
from rlstats.datasets.description import Description, Fact, Guess
from rlstats.describe.layouts.episode_axis import ENVIRONMENT_AXIS, EPISODE_AXIS
from rlstats.describe.layouts.named import (
    ACT,
    D3RLPY,
    D3RLPY_V1,
    D4RL,
    FLAT,
    LEROBOT,
    MANISKILL,
    MINARI,
    PLAIN,
    REPLAY_BUFFER,
    RLDS,
    ROBOMIMIC,
)
from rlstats.describe.layouts.patterns import guess_pattern, numbered
from rlstats.describe.layouts.step_files import STEP_FILES
from rlstats.errors import UsageError, suggest
from rlstats.storage.base import Store

# In the order in which they are tried.
BUILT_IN = (
    *(RLDS, REPLAY_BUFFER, ROBOMIMIC, MINARI, MANISKILL, D3RLPY, D3RLPY_V1, ACT, LEROBOT, D4RL, PLAIN),
    *(FLAT, numbered("{episode}/{field}"), EPISODE_AXIS, ENVIRONMENT_AXIS, STEP_FILES),
)
LAYOUTS = {layout.name: layout for layout in BUILT_IN}
# These say little of a store, so its structure gets a say.
GENERIC = (D4RL.name, PLAIN.name)


def named(name: str, pattern: str | None = None) -> Layout:
    if name not in LAYOUTS:
        raise UsageError(f"there is no layout {name!r}. {suggest(name, LAYOUTS)}")
    if pattern and name != "numbered":
        raise UsageError(f"--episode-pattern takes the place of --layout {name}. Pass one of them.")
    return numbered(pattern) if pattern else LAYOUTS[name]


def detect(store: Store, said: Description) -> Guess:
    """Tell the layout as far as names and shapes do. The values get their say once the arrays are listed."""
    if said.episode_pattern or said.layout not in (None, "numbered"):
        name = said.layout or "numbered"
        return Guess(name, said.episode_pattern, facts={"layout": Fact(name)})
    names = store.members()
    name = said.layout or next(layout.name for layout in LAYOUTS.values() if layout.matches(store, names))
    if name not in (*GENERIC, "numbered"):
        return Guess(name, facts={"layout": Fact(name, f"the names are those of {LAYOUTS[name].owner}")})
    guess = guess_pattern(store, said.roles)
    return guess if guess.pattern else guess._replace(layout=name)
