"""What a layout has to say about a store."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rlstats.storage.base import Array, Store


class Part(NamedTuple):
    """Arrays that share their rows: one episode, or a whole flat file."""

    name: str
    paths: tuple[str, ...]
    """Groups or arrays in the store."""


def whole_store(store: Store) -> list[Part]:
    return [Part("", ("",))]


def path_within(part: str, path: str) -> str:
    return path[len(part) :].lstrip("/") or "data"


@dataclass(frozen=True)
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


def numbered_groups(store: Store, container: str, prefix: str) -> list[Part]:
    """`demo_2` comes before `demo_10`, as in the owners' loaders and unlike in h5py's listing."""
    names = [name for name in store.members(container) if is_numbered(name, prefix)]
    names.sort(key=lambda name: int(name[len(prefix) :]))
    paths = [f"{container}/{name}" if container else name for name in names]
    return [Part(path, (path,)) for path in paths]


def is_numbered(name: str, prefix: str) -> bool:
    return re.fullmatch(f"(?i){prefix}[0-9]+", name) is not None
