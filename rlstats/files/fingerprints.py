"""The identity of some files.

An equal stamp proves that nothing has changed, and an unequal digest that something has. An equal digest
proves nothing if it is sampled: it only helps to find data again after a copy or a move.
"""

from __future__ import annotations

import bisect
import hashlib
import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from rlstats.files.location import FileState, Location, Times

_WHOLE_BYTES, _WINDOWS, _WINDOW_BYTES = 1 << 20, 64, 16 << 10
_PIECE_BYTES = 1 << 20


class Fingerprint(NamedTuple):
    """What identifies the files of a source."""

    size: int
    digest: str
    """A hash of the content. It survives a copy or a move, unless that is to another kind of place."""
    sampled: bool
    """Whether some bytes were left out of the digest."""
    stamp: str
    """What the function `stamp` returns."""
    dates: str = ""
    """A hash of the sizes and times of modification alone, which `cp -p` keeps."""

    @property
    def proof(self) -> str:
        """A text that is equal only for equal content. It survives a copy unless the digest is sampled."""
        return self.stamp if self.sampled else self.digest


def stamp(files: Sequence[Location]) -> str:
    """Return a digest of the first file's inode, a colon, and one of all inodes, sizes and times of change.

    Writing, replacing, adding or removing a file changes it, even if the time of modification is set back.
    """
    return _stamp(_states(files))


def _states(files: Sequence[Location]) -> list[FileState]:
    return files[0].states(files) if files else []


def _stamp(states: list[FileState]) -> str:
    identities = [state.identity for state in states[:1]]
    versions = [(state.identity, state.size, state.run or state.version) for state in states]
    return f"{_short_digest(identities)}:{_short_digest(versions)}"


def _short_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def fingerprint(files: Sequence[Location], root: Location | None = None) -> Fingerprint:
    """Hash the files' sizes, their names below `root`, and their bytes: all up to 1 MiB, else 64 samples.

    For remote files, their tags take the place of the bytes.
    """
    states = _states(files)
    starts = [0, *itertools.accumulate(state.size for state in states)]
    names = [f"/{path}" if root and (path := file.path_below(root)) else "" for file in files]
    digest = hashlib.sha256(ascii((names, starts)).encode())
    digest.update("".join(state.tag for state in states).encode())
    untagged = {i: [range(state.size)] for i, state in enumerate(states) if not state.tag}
    sampled = bool(untagged) and starts[-1] > _WHOLE_BYTES
    windows = _samples(starts) if sampled else untagged
    for index, spans in windows.items():
        for data in files[index].open().read_ranges(spans):
            digest.update(data.data)
    times = [
        (s.size, s.version.modified if isinstance(s.version, Times) else s.run or s.version) for s in states
    ]
    sampled |= any(state.run for state in states)
    return Fingerprint(starts[-1], digest.hexdigest()[:32], sampled, _stamp(states), _short_digest(times))


def checksum(files: Sequence[Location]) -> str:
    """Return the CRC-32 of all bytes of the files, end to end."""
    total = 0
    for file in files:
        with file.as_file() as reader:
            while piece := reader.read(_PIECE_BYTES):
                total = zlib.crc32(piece, total)
    return f"{total:08x}"


def _samples(starts: list[int]) -> dict[int, list[range]]:
    """Return evenly spaced ranges of files that lie end to end, by file. Each stops where its file does."""
    windows: dict[int, list[range]] = {}
    for number in range(_WINDOWS):
        spot = (starts[-1] - _WINDOW_BYTES) * number // (_WINDOWS - 1)
        index = bisect.bisect_right(starts, spot) - 1
        stop = min(spot + _WINDOW_BYTES, starts[index + 1])
        windows.setdefault(index, []).append(range(spot - starts[index], stop - starts[index]))
    return windows
