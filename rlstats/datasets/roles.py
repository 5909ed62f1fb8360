"""What a field is for and what it holds, as far as its name and shape tell."""

from __future__ import annotations

import functools
import re

from rlstats.storage.base import Spec

END_FLAGS = {
    *("terminals", "terminal", "terminations", "terminated", "dones", "done", "is_terminal", "is_last"),
    *("timeouts", "timeout", "truncations", "truncated", "episode_terminals"),
}
START_FLAGS = {"episode_starts", "is_first"}
_OBSERVATION = "observations?|obs|states?"
_PATTERNS = {
    "next_observation": rf"next[_.]?({_OBSERVATION})|({_OBSERVATION})_next",
    "observation": rf"({_OBSERVATION})(_[0-9]+)?|observation\..*",
    "action": r"actions?|acts?|action\..*",
    "reward": r"(next\.)?(rewards?|rews?)",
    "flag": rf"(next\.)?({'|'.join(END_FLAGS | START_FLAGS)}|success|fail)",
}
_IMAGE_NAME = re.compile(r"image|img|rgb|depth|pixel|segment|cam|frame")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


@functools.lru_cache(maxsize=4096)
def role_by_name(name: str) -> str | None:
    first = name.partition("/")[0].lower()
    return next((role for role, pattern in _PATTERNS.items() if re.fullmatch(pattern, first)), None)


def without_next(name: str) -> str:
    first, slash, rest = name.partition("/")
    return re.sub("(?i)^next[_.]?|_next$", "", first) + slash + rest


def twin_of(name: str, observations: list[str]) -> str | None:
    """The observation field that a next-observation field repeats one step later."""
    own, rest = without_next(name), name.partition("/")[2]
    alike = [other for other in observations if other.partition("/")[2] == rest]
    return own if own in alike else alike[0] if len(alike) == 1 else None


def is_image(name: str, spec: Spec) -> bool:
    row, named = spec.shape[1:], bool(_IMAGE_NAME.search(name.lower()))
    is_bytes = spec.dtype.kind == "u" and spec.dtype.itemsize == 1
    if len(row) < 2:
        return False
    height, width = sorted(row[-3:])[-2:]
    if len(row) == 2:
        return spec.image_codec or ((is_bytes or named) and min(height, width) >= 16)
    has_channels = bool({row[-1], row[-3]} & {1, 3, 4})
    large = min(height, width) >= 16
    named = named and min(height, width) > 4  # Not a stack of camera matrices or poses.
    return (
        spec.image_codec or (has_channels and (is_bytes or named or large)) or (large and (is_bytes or named))
    )


def channel_axis(row_shape: tuple[int, ...]) -> int | None:
    """Of an image. None for a grey one, which has no such axis."""
    if len(row_shape) < 3:
        return None
    first = row_shape[-1] > 4 and row_shape[-3] < row_shape[-1]
    return len(row_shape) - (3 if first else 1)


def looks_encoded(first_row: bytes) -> bool:
    return first_row.startswith(_SIGNATURES)
