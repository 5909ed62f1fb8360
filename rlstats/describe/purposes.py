"""What each field is for when a dataset is written in another layout, which has its own names and flags."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlstats.datasets.dataset import Dataset, Field, Layout
from rlstats.datasets.names import stored_info
from rlstats.describe.boundaries import TABLES, parse_rule
from rlstats.describe.conventions import role_by_name

LEROBOT_COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_PREFIXES = {
    "observation": r"(observations?|obs)([./]images)?([./]|$)",
    "action": r"(actions?|action_dict)([./]|$)",
    "reward": r"(next\.)?rewards?$",
}
# Of several fields with one role, the first of these is the one that a policy is trained on.
_MAIN_KEYS = ("", "state", "qpos")
_INSTRUCTION = re.compile(r"(observations?/)?((natural_)?language_)?(instruction|prompt|task)")
_INSTRUCTION_KEYS = {"problem_info": "language_instruction", "ep_meta": "lang"}


class Purpose(NamedTuple):
    role: str
    key: str
    """The name without its layout's prefix: `top` for `observations/images/top`."""
    is_camera: bool = False
    is_main: bool = False
    """Whether it is the robot's state, the action or the reward, where a layout has room for one."""
    is_alone: bool = False
    """Whether no other field has its role."""


def purposes(fields: Sequence[Field], cameras: Sequence[Field]) -> dict[str, Purpose]:
    """Return the purpose of each of the fields that are written together."""
    keys = {f.name: re.sub(f"(?i)^{_PREFIXES.get(f.role, '$')}", "", f.name) for f in fields}
    found = {}
    for field in fields:
        peers = [other for other in fields if other.role == field.role]
        plain = [other for other in peers if other not in cameras and other.kind != "other"]
        usual = (other for key in _MAIN_KEYS for other in plain if keys[other.name] == key)
        main = plain[0] if len(plain) == 1 else next(usual, None)
        unnamed = "image" if field in cameras else "state" if field.role == "observation" else field.role
        key = keys[field.name] or unnamed
        found[field.name] = Purpose(field.role, key, field in cameras, field is main, len(peers) == 1)
    return found


def expected_role(layout: Layout, name: str) -> str:
    """Return the role that a per-step field of this name gets in a layout if nothing is stated."""
    return layout.role(name) or role_by_name(name) or "info"


def structural_fields(dataset: Dataset, with_flags: bool) -> set[str]:
    """Return the fields that only say how the rows are arranged, and would be false in another arrangement.

    `with_flags` adds the flags that end episodes or mark terminations.
    """
    terms = parse_rule(dataset.answer("episode_ends") or "none", dataset.fields)
    names = {name for kind, name in terms if kind in TABLES}
    names.add(str(dataset.answer("padding")).partition(":")[2])
    if dataset.layout.name == "lerobot":
        names.update(("frame_index", "episode_index", "index"))
    if with_flags:
        names.update(dataset.layout.static if dataset.layout.name == "act" else ())
        names |= {name for kind, name in terms if kind in ("flag", "zeros", "starts", "before", "clears")}
        names |= {name for name, field in dataset.fields.items() if field.signal or name == "step_type"}
    return names & dataset.fields.keys()


def instruction_field(dataset: Dataset) -> Field | None:
    """Return the field that holds the task of each step as text, as RLDS's `language_instruction` does."""
    texts = (f for f in dataset.fields.values() if f.per_step and f.kind == "other" and not f.row_shape)
    return next((field for field in texts if _INSTRUCTION.fullmatch(field.name) and not field.problem), None)


def instruction_in(extras: Mapping[str, Any]) -> str:
    """Return the task that an episode's attributes or small arrays name, as in LIBERO and RoboCasa, or ""."""
    for name, value in extras.items():
        text = value.item() if getattr(value, "size", 0) == 1 else value
        if isinstance(text, str) and _INSTRUCTION.fullmatch(name):
            return text
        with contextlib.suppress(LookupError, TypeError, ValueError):
            return str(json.loads(text)[_INSTRUCTION_KEYS[name]]).strip('"')
    return ""


def is_a_discount(field: Field) -> bool:
    """Return whether a field is dm_env's discount, which multiplies over steps."""
    return field.name in ("discount", "discounts") and field.kind == "numeric"


def rate_of(dataset: Dataset, source: int) -> float | None:
    """Return a source's steps a second: as stated, or as LeRobot or robomimic's environment records it."""
    if stated := dataset.sources[source].said.answers.get("fps"):
        return float(stated)
    rate = None
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if dataset.layout.name == "robomimic":
            arguments = json.loads(dataset.store(source).attributes("data")["env_args"])
            rate = arguments["env_kwargs"]["control_freq"]
        elif dataset.layout.name == "lerobot":
            rate = stored_info(dataset.store(source))["fps"]
    return rate if isinstance(rate, int | float) and 0 < rate < math.inf else None
