"""What the user asks of each batch, and which fields of a dataset that takes."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.cameras import chosen_cameras, is_camera, with_cameras
from rlstats.datasets.dataset import CORE_ROLES, Dataset, Field
from rlstats.datasets.field_choice import matching
from rlstats.errors import RlstatsError, UsageError, some, suggest, whole_number
from rlstats.formats.stats import Stats
from rlstats.images import Size, checked_size
from rlstats.pairing import singled_out
from rlstats.sampling.tree import check_number
from rlstats.selectors import matches, matching_names
from rlstats.stats.presets import Formula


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
COUNTERS = "timesteps", "episodes"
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
    resize: Size | Mapping[str, Size] | None = None
    """The size of all cameras, or that of each pattern of cameras."""

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, high=1)
        if self.pad not in PADS:
            raise UsageError(f"there is no pad {self.pad!r}. {suggest(self.pad, PADS)}")
        for name, goal in self.goals.items():
            if not isinstance(name, str) or not isinstance(goal, Goals):
                raise UsageError(f"goals maps names to rlstats.Goals(...), not {name!r} to {goal!r}.")


def checked_formula(preset: Any, parts: Mapping[str, Any]) -> dict[str, Any]:
    for part in parts.keys() - {"columns"}:
        if part not in {option.name for option in dataclasses.fields(Formula)}:
            raise UsageError(f"there is no option {part!r}, nor such a part of a preset. Check its spelling.")
    return {"preset": preset, **parts}


def checked_windows(steps: Mapping[str, Iterable[int]] | None) -> dict[str, Offsets]:
    windows = {}
    for pattern, offsets in (steps or {}).items():
        listed = itertools.islice(offsets, MAX_WINDOW + 1) if isinstance(offsets, Iterable) else ()
        own = tuple(whole_number(offset, "steps") for offset in listed)
        if not own or max(len(own), *map(abs, own)) > MAX_WINDOW:
            raise UsageError(
                f"the steps of {pattern!r} must be one or more offsets within {MAX_WINDOW:,} of 0, as in "
                "steps={'actions': range(16)}."
            )
        windows[pattern] = own
    return windows


def checked_sizes(resize: Any) -> Size | dict[str, Size] | None:
    if isinstance(resize, Mapping):
        return {pattern: checked_size(size) for pattern, size in resize.items()}
    return None if resize is None else checked_size(resize)


def is_default_field(field: Field, dataset: Dataset, steps: Ints) -> bool:
    """Return whether a batch has the field when no key is named."""
    if field.kind not in ("numeric", "image"):
        # One that cannot be read is taken too, so that the user hears why.
        return bool(field.problem) and field.kind == "other" and field.role in CORE_ROLES
    if dataset.has_episodes or dataset.layout.stepped:
        return field.role in (*CORE_ROLES, "flag")
    return np.array_equal(field.lengths, steps)


class Contents(NamedTuple):
    """What a batch holds."""

    fields: list[Field]
    made: list[str]
    """The arrays that were asked for and are not stored: returns-to-go and counters."""
    windows: dict[str, Offsets]
    sizes: dict[str, Size]
    """The size of each camera that is resized."""


def choose_contents(dataset: Dataset, steps: Ints, request: BatchRequest) -> Contents:
    """Return what a batch holds. A field with its own window, preset or size is in it, whatever the keys.

    As in `fit`, a compressed camera is decoded only if it is named. A size for all cameras takes those that
    the keys match, or without keys every one.
    """

    def is_default(field: Field) -> bool:
        return not request.keys and is_default_field(field, dataset, steps)

    def select(keys: list[str], exclude: tuple[str, ...], cameras: Iterable[Field] = ()) -> list[Field]:
        named = chosen_cameras(dataset, keys, exclude, False)
        return with_cameras(dataset, keys, exclude, is_default, [*named, *cameras])

    offered = [n for n in (RETURNS, *COUNTERS) if not any(matches(name, n) for name in dataset.fields)]
    following = {f"next_{f.name}": f.name for f in dataset.with_role("observation") if request.n_step}
    given = [*offered, *([TERMINALS, DISCOUNTS] if request.n_step else []), "rows"]
    keys = [following.get(key.strip("/"), key) for key in request.keys if key not in given]
    sizes = _camera_sizes(dataset, keys, request)
    fields = select(keys, request.exclude, [dataset.fields[name] for name in sizes])
    for pattern in (*request.windows, *singled_out(request.formula)):
        if pattern not in offered and not any(matches(field.name, pattern) for field in fields):
            fields += select([pattern], ())
    if request.n_step:
        # The next observation comes with its observation, from the end of the n steps.
        names = {field.next_of or field.name for field in fields} - {TERMINALS, DISCOUNTS}
        fields = [field for name, field in dataset.fields.items() if name in names]
    made = [name for name in offered if name in (*request.keys, *request.windows)]
    if not fields and not made:
        raise RlstatsError(f"{dataset.name} has no observations, actions or rewards. Name fields in keys.")
    if unaligned := [field.name for field in fields if not field.per_step]:
        raise RlstatsError(
            f"{dataset.name}: {some(unaligned)} has no row for each step. Leave it out of keys."
        )
    if isinstance(request.resize, tuple):
        sizes = {field.name: request.resize for field in fields if is_camera(dataset, field)}
        if not sizes:
            raise RlstatsError(f"{dataset.name}: the batch has no camera to resize. Name one in keys.")
    sizes |= {name: sizes[one.next_of] for name, one in dataset.fields.items() if one.next_of in sizes}
    shown = [field.name for field in fields] + made
    windows: dict[str, Offsets] = {}
    for pattern, offsets in request.windows.items():
        windows |= dict.fromkeys(matching_names(shown, pattern, "the batch"), offsets)
    return Contents(fields, made, windows, sizes)


def _camera_sizes(dataset: Dataset, keys: list[str], request: BatchRequest) -> dict[str, Size]:
    """Return the cameras that `resize` brings into a batch, each with its size."""
    if not isinstance(request.resize, tuple):
        sizes: dict[str, Size] = {}
        for pattern, size in (request.resize or {}).items():
            if not (cameras := [one.name for one in matching(dataset, pattern) if is_camera(dataset, one)]):
                raise RlstatsError(f"{dataset.name}: {pattern} is no camera. Leave it out of resize.")
            sizes |= dict.fromkeys(cameras, size)
        return sizes
    fields = matching(dataset, keys) if request.keys else dataset.fields.values()
    return {one.name: request.resize for one in fields if one.per_step and is_camera(dataset, one)}
