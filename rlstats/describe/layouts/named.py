"""The layouts that are known by their owners' names, and the plain ones that are left when no name fits."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterator

from rlstats.datasets.dataset import Layout, Part
from rlstats.datasets.names import stored_info
from rlstats.describe.conventions import END_FLAGS, START_FLAGS, TIME_NAME, role_by_name
from rlstats.describe.layouts.patterns import EpisodePattern, grouped
from rlstats.describe.markers import D4RL_STATIC
from rlstats.errors import RlstatsError, UsageError, some, suggest
from rlstats.files.places import reporting_damage
from rlstats.storage.base import Array, Store
from rlstats.storage.discovery import maniskill_sidecar, minari_sidecar


def _is_setting(array: Array) -> bool:
    """A scalar, such as `timeout = 1000`, is no flag."""
    return not array.spec.shape and not array.spec.problem


def _is_d4rl(store: Store, names: list[str]) -> bool:
    roles = {role_by_name(name) for name in names}
    flags = [name for name in names if name.lower() in END_FLAGS | START_FLAGS]
    flags = [name for name in flags if not any(map(_is_setting, store.arrays(name)))]
    if not roles & {"observation", "action", "reward"} or not (
        flags or roles >= {"observation", "action", "reward"}
    ):
        return False
    # Arrays shaped (episode, step, ...) have the same names, but a row of theirs is no step.
    scalars = flags or [name for name in names if role_by_name(name) == "reward"]
    specs = [array.spec for name in scalars for array in store.arrays(name)]
    return all(spec.problem or (spec.shape and math.prod(spec.shape[1:]) == 1) for spec in specs)


D4RL = Layout("d4rl", _is_d4rl, boundary="one file each", static=D4RL_STATIC)
# Its rule comes from the evidence in each file.
FLAT = Layout("flat", boundary="one file each", static=D4RL_STATIC, inferred=True)


def _replay_role(name: str) -> str | None:
    if name.lower() == "stage" or TIME_NAME.search(name.lower()):
        return "info"
    return role_by_name(name) or ("action" if "action" in name.lower() else "observation")


# Of diffusion-policy and UMI.
REPLAY_BUFFER = Layout(
    "replay-buffer",
    lambda store, names: "data" in names and "episode_ends" in store.members("meta"),
    lambda store: [Part("", ("data", "meta"))],
    lambda part, path: path.removeprefix("data/"),
    rule=lambda fields: "ends:meta/episode_ends",
    static=("meta/",),
    role=_replay_role,
    owner="diffusion-policy",
    holds_only_steps=True,
)

PLAIN = Layout("plain", lambda store, names: True, boundary="none known", stepped=False)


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


MINARI = grouped("minari", "episode_", sidecar=minari_sidecar, owner="Minari")

MANISKILL = grouped("maniskill", "traj_", sidecar=maniskill_sidecar, owner="ManiSkill")

# Also LIBERO and Isaac Lab. Their `dones` mark success, not the end, and `states` is the simulator's.
ROBOMIMIC = grouped(
    "robomimic",
    "data/demo_",
    static=("initial_state/",),
    role=lambda name: "info" if name.partition("/")[0] == "states" else None,
    owner="robomimic",
    holds_only_steps=True,
)

ACT = Layout(
    "act",
    lambda store, names: "action" in names and "qpos" in store.members("observations"),
    boundary="one file each",
    static=("compress_len",),
    role=lambda name: "action" if name == "base_action" else None,
    owner="ALOHA",
    holds_only_steps=True,
)


def _split(store: Store, name: str) -> list[str]:
    splits = stored_info(store).get("splits")
    splits = splits if isinstance(splits, dict) else {}
    if name not in splits:
        raise RlstatsError(f"{store.location} has no split {name!r}. {suggest(name, splits)}")
    if not re.fullmatch(
        r"[0-9]{1,15}:[0-9]{1,15}(,[0-9]{1,15}:[0-9]{1,15})*", ranges := str(splits[name]).replace(" ", "")
    ):
        raise RlstatsError(
            f"{store.location}: the split {name} is {splits[name]!r}, not a range of episodes such as 0:50. "
            "Correct meta/info.json."
        )
    return ranges.split(",")


# Not `next.done`, which many datasets lack and some set on several rows of an episode.
LEROBOT = Layout(
    "lerobot",
    lambda store, names: "episode_index" in names and not {"frame_index", "timestamp"}.isdisjoint(names),
    rule=lambda fields: "ids:episode_index",
    split=_split,
    numbered_by="episode_index",
    owner="LeRobot",
    holds_only_steps=True,
)


_BOUND = r"(-?[0-9][0-9_]*(?:\.[0-9]+(?=%))?)(%|shard)?"
_SLICE = re.compile(rf"([\w-]+)(?:\[(?:{_BOUND})?(:)?(?:{_BOUND})?\])?")


def _records(store: Store) -> list[Part]:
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


def _in_rlds_split(store: Store, split: str) -> list[str]:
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


# In its own TFRecord files, or copied to HDF5 or Zarr.
RLDS = Layout(
    "rlds",
    lambda store, names: "episode_0" in names and "rlds_splits" in store.attributes(),
    _records,
    boundary="one record each",
    static=("episode_metadata/",),
    # The items of a feature that varies in size from step to step.
    role=lambda name: "metadata" if name.rpartition("/")[2].startswith("ragged_") else None,
    split=_in_rlds_split,
    remarks=_remarks,
    owner="RLDS",
)
