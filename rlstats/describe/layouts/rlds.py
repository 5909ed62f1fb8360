"""RLDS, whether in its own TFRecord files or copied to HDF5 or Zarr."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator

from rlstats.datasets.dataset import Layout, Part
from rlstats.describe.layouts.patterns import EpisodePattern
from rlstats.errors import RlstatsError, UsageError, some, suggest
from rlstats.files.places import reporting_damage
from rlstats.storage.base import Store

_BOUND = r"(-?[0-9][0-9_]*(?:\.[0-9]+(?=%))?)(%|shard)?"
_SLICE = re.compile(rf"([\w-]+)(?:\[(?:{_BOUND})?(:)?(?:{_BOUND})?\])?")


def _episodes(store: Store) -> list[Part]:
    return [
        part._replace(cost=store.listing_bytes(part.name))
        for part in EpisodePattern("episode_{episode}").parts(store)
    ]


def _shard_lengths(store: Store) -> dict[str, list[int]]:
    """Return the number of episodes in each shard of each split, in the order of the episodes."""
    with reporting_damage(store.location):
        listed = json.loads(store.attributes().get("rlds_splits", "{}"))
        return {name: list(map(int, lengths)) for name, lengths in listed.items()}


def _remarks(store: Store) -> Iterator[str]:
    if len(splits := _shard_lengths(store)) > 1:
        yield f"the splits {some(splits)} all count, as in Octo and OpenVLA, unless you pass --split"


def _in_split(store: Store, split: str) -> list[str]:
    """Return the episodes of a split as TFDS writes it: `all`, `train[:95%]` or `train[0shard]+val`."""
    splits = _shard_lengths(store)
    ends = list(itertools.accumulate(map(sum, splits.values()), initial=0))
    spans = dict(zip(splits, itertools.starmap(range, itertools.pairwise(ends)), strict=True))
    chosen: list[int] = []
    for term in "".join(split.split()).split("+"):
        name = term.partition("[")[0]
        if term != "all" and name not in splits:
            raise RlstatsError(f"{store.location} has no split {name!r}. {suggest(name, splits)}")
        chosen += range(ends[-1]) if term == "all" else spans[name][_sliced(term, splits[name])]
    if len(set(chosen)) < len(chosen):
        raise UsageError(
            f"--split {split} takes some episodes twice, and rlstats counts each once. Narrow it."
        )
    return [f"episode_{number}" for number in chosen]


def _sliced(term: str, shards: list[int]) -> slice:
    match, count = _SLICE.fullmatch(term), sum(shards)
    if match and term == match[1]:
        return slice(None)
    units = set(match.group(3, 6)) - {None} if match else set()
    if not match or len(units) > 1 or not (match[4] or (match[3] == "shard" and not match[5])):
        raise UsageError(f"--split takes TFDS's names and slices, as in 'train[:95%]+val', not {term!r}.")
    start, stop = (None if bound is None else float(bound.replace("_", "")) for bound in match.group(2, 5))
    unit = min(units, default="")
    if not match[4]:  # One shard.
        stop = (start or 0) + 1 or None
    if max(abs(start or 0), abs(stop or 0)) > {"%": 100, "shard": len(shards), "": count}[unit]:
        raise RlstatsError(
            f"--split {term} reaches beyond {count:,} episodes in {len(shards):,} shards. Narrow it."
        )

    def position(bound: float | None) -> int | None:
        if bound is None:
            return None
        return sum(shards[: int(bound)]) if unit == "shard" else round(bound * count / 100 if unit else bound)

    return slice(position(start), position(stop))


RLDS = Layout(
    "rlds",
    lambda store, names: "episode_0" in names and "rlds_splits" in store.attributes(),
    _episodes,
    boundary="one record each",
    static=("episode_metadata/",),
    # The items of a feature that varies in size from step to step.
    role=lambda name: "metadata" if name.rpartition("/")[2].startswith("ragged_") else None,
    split=_in_split,
    remarks=_remarks,
    owner="RLDS",
)
