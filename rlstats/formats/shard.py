"""A share of a fit: the roots of the subtrees that one job has merged. Checkpoints have the same form."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.formats.field_json import field_from_json, field_to_json, whole
from rlstats.formats.jsonfile import pack, unpack
from rlstats.stats.field import FieldStats
from rlstats.stats.moments import PARTS, Moments

Roots = dict[tuple[int, int], Moments]
"""Subtrees by (level, position): each covers the blocks from position << level, 1 << level of them."""


@dataclass(frozen=True, eq=False)
class Share:
    """The part of one sum that has been done."""

    recipe: Json
    """How the finished sum becomes a statistic."""
    blocks: int
    roots: Roots


@dataclass(frozen=True, eq=False)
class Shard:
    index: int
    total: int
    plan: str
    """A digest of the data and the options. Only shards of one plan fit together."""
    shares: list[Share]
    partial: dict[str, FieldStats]
    """Statistics of this shard's rows alone, for the sake of their distributions."""
    content: str = ""
    """Equal for shards of copies of one dataset. Checkpoints and older shards have none."""

    def to_json(self) -> Json:
        shares = [
            {
                "recipe": share.recipe,
                "blocks": share.blocks,
                "roots": [
                    [*key, root.width, pack(root.state, np.float64)] for key, root in share.roots.items()
                ],
            }
            for share in self.shares
        ]
        partial = {name: list(field_to_json(entry)) for name, entry in self.partial.items()}
        return {
            "index": self.index,
            "total": self.total,
            "plan": self.plan,
            "content": self.content,
            "shares": shares,
            "checksum": _checksum(shares),
            "partial": partial,
        }

    @classmethod
    def from_json(cls, entry: Json) -> Shard:
        index, total = whole(entry["index"], "index"), whole(entry["total"], "total")
        if index >= total:
            raise ValueError(f"there is no shard {index} of {total}")
        if entry["checksum"] != _checksum(entry["shares"]):
            raise ValueError("its checksum fails")
        shares = [
            Share({**share["recipe"]}, whole(share["blocks"], "blocks"), dict(map(_root, share["roots"])))
            for share in entry["shares"]
        ]
        partial = {name: field_from_json(name, *pair) for name, pair in entry["partial"].items()}
        return cls(index, total, str(entry["plan"]), shares, partial, str(entry.get("content", "")))


def _checksum(shares: list[Json]) -> str:
    return hashlib.sha256(json.dumps(shares, sort_keys=True).encode()).hexdigest()[:16]


def _root(entry: list[Any]) -> tuple[tuple[int, int], Moments]:
    level, position, width = (whole(number, "a subtree") for number in entry[:3])
    state = unpack(entry[3], np.float64, (len(PARTS), width))
    if level > 62 or np.isnan(state).any():
        raise ValueError("a subtree is impossible")
    return (level, position), Moments.from_state(state)
