"""What a layout has to say about a store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rlstats.errors import RlstatsError, suggest
from rlstats.files.location import Location
from rlstats.storage.base import Array, Store


class Part(NamedTuple):
    """Arrays that share their rows: one episode, or a whole flat file."""

    name: str
    paths: tuple[str, ...]
    """Groups or arrays in the store."""
    cost: int = 0
    """The bytes that listing it reads, if that is more than its metadata."""


def never(store: Store, names: list[str]) -> bool:
    """Match no store. An inferred layout has no names to be known by."""
    return False


def listed_in_mask(store: Store, split: str) -> list[str]:
    """Return the names of a split's episodes from the group `mask`, where robomimic keeps them."""
    if split not in store.members("mask"):
        raise RlstatsError(
            f"{store.location} has no split mask/{split}. {suggest(split, store.members('mask'))}"
        )
    listed = [
        name for array in store.arrays(f"mask/{split}") for name in store.read_whole(array).ravel().tolist()
    ]
    return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in listed]


def whole_store(store: Store) -> list[Part]:
    return [Part("", ("",))]


def path_within(part: str, path: str) -> str:
    return path[len(part) :].lstrip("/") or "data"


@dataclass(frozen=True, eq=False)
class Layout:
    name: str
    matches: Callable[[Store, list[str]], bool]
    """Given the store and the names at its root."""
    parts: Callable[[Store], list[Part]] = whole_store
    field_name: Callable[[str, str], str] = path_within
    """From the name of a part and the path of an array."""
    rule: Callable[[Mapping[str, Array]], str] | None = None
    """Given a part's fields, the rule that splits it into episodes. Without one, each part is an episode."""
    boundary: str = ""
    """How to describe the episodes when there is no rule."""
    static: tuple[str, ...] = ()
    """Prefixes of the fields that are never per step, whatever their length."""
    role: Callable[[str], str | None] = lambda name: None
    """Where the layout knows better than the usual names."""
    inferred: bool = False
    """Whether it is told by its structure, and not by its owner's names."""
    stepped: bool = True
    """False if arrays need not have equal lengths."""
    strays: Callable[[Store], list[str]] = lambda store: []
    """What lies among the episodes, and is not named like one."""
    split: Callable[[Store, str], list[str]] = listed_in_mask
    """The names of the parts in a split, without their container."""
    remarks: Callable[[Store], Iterable[str]] = lambda store: ()
    """What it counts that a user might not expect."""
    owner: str = ""
    """Whose writer defines it. That writer numbers episodes from 0."""
    holds_only_steps: bool = False
    """Whether that writer stores one row a step, and means terminations by its flags."""
    sidecar: Callable[[Location], Location] | None = None
    """Given a store, the file beside it that its owner keeps metadata in."""
    numbered_by: str | None = None
    """The field that holds the owner's number for each episode."""
