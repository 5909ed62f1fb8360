"""What the user asks of each batch, and which fields of a dataset that takes."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.cameras import chosen_cameras, with_cameras
from rlstats.datasets.dataset import CORE_ROLES, Dataset, Field
from rlstats.errors import RlstatsError, UsageError, some, suggest, whole_number
from rlstats.formats.stats import Stats
from rlstats.pairing import singled_out
from rlstats.sampling.tree import check_number
from rlstats.selectors import matches, matching_names
from rlstats.stats.presets import DEFAULT_PRESET, Formula


@dataclass(frozen=True)
class Goals:
    """The chances that a goal is the step itself, a later step of its episode, or any step of the dataset.

    A later step is uniform over the rest of the episode. With `geometric`, it lies k steps ahead with
    probability (1 - geometric) * geometric ** (k - 1), and at most at the last step that can be drawn.
    """

    current: float = 0.0
    future: float = 0.0
    random: float = 0.0
    geometric: float | None = None

    def __post_init__(self) -> None:
        kinds = "current", "future", "random"
        total = sum(check_number(kind, getattr(self, kind), high=1) for kind in kinds)
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise UsageError(f"the chances current, future and random of a goal sum to {total:g}. Make it 1.")
        if self.geometric is not None and not 0 < self.geometric < 1:
            raise UsageError(
                f"geometric is a discount between 0 and 1, such as 0.99, not {self.geometric!r}. Leave it "
                "out for a uniform future."
            )


RETURNS, TERMINALS, DISCOUNTS = "returns_to_go", "terminals", "discounts"
PADS = ("edge", "zero", "drop")
MAX_WINDOW = 1_000_000
Offsets = tuple[int, ...]


@dataclass(frozen=True)
class BatchRequest:
    keys: tuple[str, ...]
    exclude: tuple[str, ...]
    stats: Stats | None
    formula: Mapping[str, Any]
    """The preset and its parts, as keywords of `assign_presets`."""
    n_step: int
    """0 asks for no transitions."""
    gamma: float
    windows: Mapping[str, Offsets]
    """The offsets from the drawn step, for each pattern of field names."""
    pad: str
    goals: Mapping[str, Goals]
    nonfinite: str | None = None

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, high=1)
        if self.pad not in PADS:
            raise UsageError(f"there is no pad {self.pad!r}. {suggest(self.pad, PADS)}")
        for name, goal in self.goals.items():
            if not isinstance(name, str) or not isinstance(goal, Goals):
                raise UsageError(f"goals maps names to rlstats.Goals(...), not {name!r} to {goal!r}.")


def checked_formula(stats: object, preset: Any, parts: Mapping[str, Any]) -> dict[str, Any]:
    for part in parts.keys() - {"columns"}:
        if part not in {option.name for option in dataclasses.fields(Formula)}:
            raise UsageError(f"there is no option {part!r}, nor such a part of a preset. Check its spelling.")
    if stats is None and (parts or preset not in (None, DEFAULT_PRESET)):
        raise UsageError(f"{some(parts) or 'preset'} has no meaning without stats. Pass them.")
    return {"preset": preset, **parts}


def checked_windows(steps: Mapping[str, Iterable[int]] | None) -> dict[str, Offsets]:
    example = "as in steps={'actions': range(16)}"
    if not isinstance(steps, Mapping | None):
        raise UsageError(f"steps maps fields to offsets from the step that is drawn, {example}.")
    windows = {}
    for pattern, offsets in (steps or {}).items():
        listed = itertools.islice(offsets, MAX_WINDOW + 1) if isinstance(offsets, Iterable) else ()
        own = tuple(whole_number(offset, "steps") for offset in listed)
        if not own or max(len(own), *map(abs, own)) > MAX_WINDOW:
            raise UsageError(
                f"the steps of {pattern!r} must be one or more offsets within {MAX_WINDOW:,} of 0, {example}."
            )
        windows[pattern] = own
    return windows


def is_default_field(field: Field, dataset: Dataset, steps: Ints) -> bool:
    """Return whether a batch has the field when no key is named."""
    if field.kind not in ("numeric", "image"):
        # One that cannot be read is taken too, so that the user hears why.
        return bool(field.problem) and field.kind == "other" and field.role in CORE_ROLES
    if dataset.has_episodes or dataset.layout.stepped:
        return field.role in (*CORE_ROLES, "flag")
    return np.array_equal(field.lengths, steps)


def choose_contents(
    dataset: Dataset, steps: Ints, request: BatchRequest
) -> tuple[list[Field], Field | None, dict[str, Offsets]]:
    """Return the fields of a batch, the rewards to make returns from, and the windows by name.

    A field that is given a window or a preset is in the batch, whatever the keys. As in `fit`, a compressed
    camera is decoded only if it is named.
    """

    def select(keys: list[str], exclude: tuple[str, ...]) -> list[Field]:
        def is_default(field: Field) -> bool:
            return not keys and not request.keys and is_default_field(field, dataset, steps)

        return with_cameras(dataset, keys, exclude, is_default, chosen_cameras(dataset, keys, exclude, False))

    made = [] if RETURNS in dataset.fields else [RETURNS]
    following = {f"next_{f.name}": f.name for f in dataset.with_role("observation") if request.n_step}
    given = [*made, *([TERMINALS, DISCOUNTS] if request.n_step else []), "rows"]
    keys = [following.get(key.strip("/"), key) for key in request.keys if key not in given]
    fields = select(keys, request.exclude)
    for pattern in (*request.windows, *singled_out(request.formula)):
        if pattern not in made and not any(matches(field.name, pattern) for field in fields):
            fields += select([pattern], ())
    if request.n_step:
        # The next observation comes with its observation, from the end of the n steps.
        names = {field.next_of or field.name for field in fields} - {TERMINALS, DISCOUNTS}
        fields = [field for name, field in dataset.fields.items() if name in names]
    wants_returns = any(name in (*request.keys, *request.windows) for name in made)
    if not fields and not wants_returns:
        raise RlstatsError(f"{dataset.name} has no observations, actions or rewards. Name fields in keys.")
    if unaligned := [field.name for field in fields if not field.per_step]:
        raise RlstatsError(
            f"{dataset.name}: {some(unaligned)} has no row for each step. Leave it out of keys."
        )
    shown = [field.name for field in fields] + made * wants_returns
    windows: dict[str, Offsets] = {}
    for pattern, offsets in request.windows.items():
        windows |= dict.fromkeys(matching_names(shown, pattern, "the batch"), offsets)
    remedy = f"For {RETURNS}, name it, as in roles={{'score': 'reward'}}."
    return fields, reward_field(dataset, remedy) if wants_returns else None, windows


def is_scalar(field: Field) -> bool:
    return field.kind == "numeric" and math.prod(field.row_shape) == 1


def reward_field(dataset: Dataset, remedy: str) -> Field:
    """Return the dataset's one field of rewards. One that cannot be read is returned, and says why later."""
    rewards = dataset.with_role("reward")
    found = list(filter(is_scalar, rewards)) or [field for field in rewards if field.problem]
    if len(found) != 1:
        has = f"could have its rewards in {some(f.name for f in found)}" if found else "has no rewards"
        raise RlstatsError(f"{dataset.name} {has}, and one field of one number a step is needed. {remedy}")
    return found[0]
