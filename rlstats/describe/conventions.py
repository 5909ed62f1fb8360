"""What names and shapes suggest about a field, by the conventions of well-known writers."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.selectors import matches
from rlstats.storage.base import Spec


class Flag(NamedTuple):
    signal: str
    """What it marks: terminal, timeout, done (either of those), alive (0 at a termination), last or start."""
    source: str


FLAGS = {
    **dict.fromkeys(("terminals", "terminal"), Flag("terminal", "D4RL")),
    **dict.fromkeys(("terminations", "terminated"), Flag("terminal", "Gymnasium")),
    "terminateds": Flag("terminal", "RLlib"),
    "truncateds": Flag("timeout", "RLlib"),
    "is_terminal": Flag("terminal", "RLDS"),
    **dict.fromkeys(("timeouts", "timeout"), Flag("timeout", "D4RL")),
    **dict.fromkeys(("truncations", "truncated"), Flag("timeout", "Gymnasium")),
    "timelimit.truncated": Flag("timeout", "Gym's TimeLimit wrapper"),
    **dict.fromkeys(("dones", "done"), Flag("done", "Gym")),
    **dict.fromkeys(("not_done", "not_dones"), Flag("alive", "TD3's replay buffer")),
    "dones_float": Flag("last", "jaxrl"),
    "is_last": Flag("last", "RLDS"),
    "episode_terminals": Flag("last", "d3rlpy"),
    "episode_starts": Flag("start", "Stable Baselines"),
    "is_first": Flag("start", "RLDS"),
}
BOOTSTRAP_MASKS = ("masks", "mask")
"""In jaxrl, RLPD and OGBench these are 0 where the value is not bootstrapped, and flags only end episodes."""
TIME_STEP_FIELDS = ("is_first", "is_last", "step_type", "discount")
"""RLDS, Dreamer and dm_env store a row for each observation, the final one too, with some of these."""
BUFFER_SIZES = ("size", "crt_size", "current_size", "num_in_buffer")
BUFFER_POINTERS = ("ptr", "pos", "idx", "top", "pointer", "insert_index")
"""Replay buffers keep how many rows they have filled, and the row that they write next."""

_OGBENCH = {"observations", "actions", "terminals"}
_OGBENCH_STATES = {"qpos", "qvel", "button_states"}


def is_ogbench(dataset: Dataset, episodes: Ints) -> bool:
    """Return whether the arrays are those that `ogbench.utils.load_dataset` reads as T+1 rows an episode."""
    names = {n for n, field in dataset.fields.items() if field.per_step}
    lengths = dataset.episodes.length[episodes]
    if not _OGBENCH <= names <= _OGBENCH | _OGBENCH_STATES:
        return False
    return "qpos" in names or (len(lengths) > 1 and lengths.min() == lengths.max() > 1)


START_FLAGS = {name for name, flag in FLAGS.items() if flag.signal == "start"}
END_FLAGS = FLAGS.keys() - START_FLAGS
GivenRoles = tuple[tuple[str, str], ...]

# Parts of names, which count only where the usual names settle nothing.
_HINTS = {
    "episode": "episodes?|epi?s?|demos?|demonstrations?|trajs?|trajector(y|ies)|runs?|rollouts?|trials?"
    "|seqs?|sequences?|paths?|games?|takes?|recordings?",
    "channel": "agents?|players?|robots?|arms?|hands?|cams?|cameras?|views?|sensors?|joints?"
    "|layers?|fc|arr|objects?|left|right|drones?|uavs?|vehicles?|cars?|fingers?|legs?|grippers?|imus?",
    "observation": "obs|obses|observations?|states?|qpos|qvel|proprio",
    "action": "actions?|acts?|acs",
    "reward": "rewards?|rews?",
    "terminal": "(non)?terminals?|terminations?|terminateds?|(not)?dones?",
    "timeout": "timeouts?|truncations?|truncateds?|time outs?",
    "negation": "not|non|notdones?|nonterminals?",
    "end": "ends?|lasts?|stops?|finals?",
    "start": "starts?|firsts?|begins?|resets?|offsets?|ptrs?|indptr|indices|splits?|bounds|boundaries",
    "length": "lens?|lengths?|sizes?|counts?|durations?|steps",
    "clock": "t|steps?|timesteps?|frames?",
    "mask": "masks?|valids?|filled",
    "filler": "is|flags?|points?|idxs?|index|ids?|num|n|time",
    # `sim_time` and `object_id` are bookkeeping; `time_left` and `index_finger` are not.
    "bookkeeping": "intrinsics?|extrinsics?|cam2world|world2cam|calib|calibration|distortion"
    "|cam(era)? (matrix|params?)|timestamps?|stamps?|(times?|ids?|idx|index)( [mnu]?s| sec)?$",
    "logged": "log|discounts?|infos?|stats|logprobs?|values?|mean|std|scale"
    "|(prev|previous|last|next) (actions?|acts?|rewards?|rews?)|(actions?|acts?) (noise|probs?|logits?)"
    "|(cum|cumulative|total|discounted) (rewards?|rews?)|(rewards?|rews?) (to go|sums?)",
}
_OF_BOUNDARIES = {"end", "start", "length", "clock", "filler"}
_OBSERVATION = "observations?|obs|obses|states?"
_PATTERNS = {
    "next_observation": rf"next[_.]?({_OBSERVATION})|({_OBSERVATION})_next|new_obs",
    "observation": rf"(current_?)?({_OBSERVATION})(_[0-9]+)?|(observations?|obs)\..*",
    "action": r"actions?|acts?|actions?\..*",
    "reward": r"(next\.)?(rewards?|rews?)",
    "flag": rf"(next\.)?({'|'.join(map(re.escape, FLAGS))}|success|fail|step_type)",
}
# `actions/skill_id` and `actions/hold_time` are actions, so only the plain names of clocks count.
TIME_NAME = re.compile(r"(timestamps?|[/._]stamps?|[/.]times?)(_?([mnu]?s|sec))?(/[a-z]*secs?)?$")
# Keypoints are often given in a camera's frame.
_IMAGE_NAME = re.compile(
    r"image|img|rgb|depth|pixel|segment|^(?!.*(keypoint|skeleton|landmark)).*(cam|frame)"
)
# Skeletons have up to 33 joints, or are stacked over fewer frames than this.
_LARGE_SIDE = 40


@functools.lru_cache(maxsize=4096)
def role_by_name(name: str) -> str | None:
    if name.lower().endswith("timelimit.truncated"):
        return "flag"
    first = _spelled(name).partition("/")[0]
    role = next((role for role, pattern in _PATTERNS.items() if re.fullmatch(pattern, first)), None)
    return None if role in ("action", "reward") and TIME_NAME.search(name.lower()) else role


def _spelled(name: str) -> str:
    """Return a name as the tables spell it. TorchRL's `next/done` is LeRobot's `next.done`."""
    return re.sub("^next/", "next.", name.lower())


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+2[a-z]+|[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())


@functools.lru_cache(maxsize=4096)
def hints_in(name: str) -> frozenset[str]:
    """Return what the words of a name suggest, as in `robot_obs`, `EpisodeLengths` and `demo12`."""
    text = " ".join(_words(re.sub("_index_[0-9]+", "", name)))  # Minari numbers the members of a tuple so.
    return frozenset(hint for hint, known in _HINTS.items() if re.search(rf"\b({known})\b", text))


def speaks_of_episodes(name: str) -> bool:
    """Return whether a name is about episodes, as `demo_sizes` is and `image_size` is not."""
    own = name.rpartition("/")[2]
    return "episode" in hints_in(name) or all(hints_in(word) & _OF_BOUNDARIES for word in _words(own))


def names_episodes(name: str) -> bool:
    """Return whether a name says which episode a row is in, as `traj_id` does and `game_score` does not."""
    episode, number = _HINTS["episode"], "ids?|idxs?|index|indices|inds?|i|n|no|nr|num|number|u?uid|name|key"
    text = " ".join(_words(name))
    is_so = re.search(rf"\b({episode}) ({number})$|^(({number}) )?({episode})$", text)
    return bool(is_so) or ("/" in name and names_episodes(name.rpartition("/")[2]))


def is_named_as_an_episode(file: str) -> bool:
    is_numbered = re.search(r"(?i)(episode|demo|traj|ep)[-_]?[0-9]", file)
    # With one number for all, the files of a folder share the remembered hints.
    return bool(is_numbered) and "episode" in hints_in(re.sub("[0-9]{2,}|[013-9]", "0", file))


def hinted_role(name: str) -> str | None:
    """Return the role that the words of an unusual name suggest, as in `expert_actions`."""
    hints = hints_in(name)
    if hints & {"bookkeeping", "logged", "mask"}:
        return None
    role = next((role for role in ("reward", "action", "observation") if role in hints), None)
    return "next_observation" if role == "observation" and without_next(name) != name else role


def hinted_signal(name: str) -> str | None:
    """Return what a flag of an unusual name marks, by its words, as in `done_buf` and `buffer_not_done`."""
    hints = hints_in(name)
    if "terminal" not in hints:
        return "timeout" if "timeout" in hints else None
    return "alive" if "negation" in hints else "terminal" if "terminat" in name.lower() else "done"


def given_role(name: str, given: GivenRoles) -> str | None:
    """Return the role that the user gave a field, in the user's spelling."""
    return next((role for pattern, role in reversed(given) if matches(name, pattern)), None)


@functools.lru_cache(maxsize=4096)
def role_of(name: str, given: GivenRoles) -> str | None:
    if role := given_role(name, given):
        return "flag" if role in ("terminal", "timeout") else role.replace("-", "_")
    return role_by_name(name)


@functools.lru_cache(maxsize=4096)
def likely_role(name: str, given: GivenRoles) -> str | None:
    """Return a role that is sure enough for gathering evidence, though not for changing a field."""
    return role_of(name, given) or hinted_role(name)


@functools.lru_cache(maxsize=4096)
def signal_of(name: str, given: GivenRoles = ()) -> str | None:
    """Return what a flag marks, as `conventions.Flag` names it."""
    if role := given_role(name, given):
        return role if role in ("terminal", "timeout") else None
    # Gym keeps this one among the infos, which a recorder may nest or flatten.
    own = "timelimit.truncated" if name.lower().endswith("timelimit.truncated") else _spelled(name)
    flag = FLAGS.get(own.removeprefix("next."))
    return flag.signal if flag else None


def without_next(name: str) -> str:
    return re.sub("(?i)^next[_./]?|^new_(?=obs$)|(?<=[_./])next[_./]|_next(?=/|$)", "", name, count=1)


def observation_of(name: str, observations: list[str]) -> str | None:
    """Return the observation field that a next-observation field repeats one step later."""
    own, rest = without_next(name), name.partition("/")[2]
    alike = [other for other in observations if other.partition("/")[2] == rest]
    return own if own in observations else alike[0] if len(alike) == 1 else None


def is_image(name: str, spec: Spec) -> bool:
    row, named = spec.shape[1:], bool(_IMAGE_NAME.search(name.lower()))
    is_bytes = spec.dtype.kind == "u" and spec.dtype.itemsize == 1
    if len(row) < 2:
        return False
    height, width = sorted(row[-3:])[-2:]
    if len(row) == 2:
        return spec.image_codec or ((is_bytes or named) and height >= 16)
    has_channels = bool({row[-1], row[-3]} & {1, 3, 4})
    large = height >= (16 if named or height == width or spec.dtype.kind != "f" else _LARGE_SIDE)
    named = named and height > 4  # Not a stack of camera matrices or poses.
    signs = has_channels + large + (is_bytes or named)
    return spec.image_codec or signs >= 2
