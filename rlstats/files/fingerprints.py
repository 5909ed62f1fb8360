"""Cheap answers to "is this the same data?" and "did it change while I read it?"."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

_WHOLE_BYTES, _WINDOWS, _WINDOW_BYTES = 1 << 20, 64, 16 << 10


class Fingerprint(NamedTuple):
    size: int
    digest: str
    """Of the content, so it survives a copy or a move."""
    sampled: bool
    """Whether some bytes were left out of the digest."""
    stamp: str
    """Inodes, a colon, then sizes and times. Writing, replacing, adding or removing a file changes it."""


def stamp(files: Sequence[str]) -> str:
    return _stamp([os.stat(path) for path in files])


def _stamp(statuses: list[os.stat_result]) -> str:
    inodes = [status.st_ino for status in statuses[:1]]
    states = [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]
    return ":".join(hashlib.sha256(repr(part).encode()).hexdigest()[:12] for part in (inodes, states))


def fingerprint(files: Sequence[str], root: str) -> Fingerprint:
    """Hash the files' sizes, their names below `root`, and their bytes: all up to 1 MiB, else 64 samples."""
    statuses = [os.stat(path) for path in files]
    starts = [0, *itertools.accumulate(status.st_size for status in statuses)]
    names = [path[len(root) :] if path.startswith(f"{root}/") else "" for path in files]
    digest, total = hashlib.sha256(ascii((names, starts)).encode()), starts[-1]
    sampled = total > _WHOLE_BYTES
    windows = [(index, 0) for index in range(len(files))]
    if sampled:
        spots = [(total - _WINDOW_BYTES) * i // (_WINDOWS - 1) for i in range(_WINDOWS)]
        holders = [bisect.bisect_right(starts, spot) - 1 for spot in spots]
        windows = [(index, spot - starts[index]) for index, spot in zip(holders, spots, strict=True)]
    for index, group in itertools.groupby(windows, key=lambda window: window[0]):
        with open(files[index], "rb", buffering=0) as file:
            for _, offset in group:
                digest.update(os.pread(file.fileno(), _WINDOW_BYTES if sampled else total, offset))
    return Fingerprint(total, digest.hexdigest()[:32], sampled, _stamp(statuses))
