"""The .npy files of an index: plain one-dimensional arrays, written in place and mapped."""

from __future__ import annotations

import mmap
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.errors import RlstatsError
from rlstats.files.documents import read_json, refuse_lfs_pointer
from rlstats.files.local import read_exactly
from rlstats.files.locks import UNSUPPORTED
from rlstats.files.writes import write_at
from rlstats.index.header import FORMAT, NAME, damage
from rlstats.sampling.tree import level_starts, padded

LEAVES, SUMS, MINIMA, EPISODES = "leaves.npy", "sums.npy", "minima.npy", "episode_ends.npy"
NEXT_HEADER = ".index.json.rlstats-partial"
CHANGES_NAME = re.compile(r"changes-\d+\.npy")
REAL, WHOLE, CHANGE = np.dtype("<f8"), np.dtype("<i8"), np.dtype([("row", "<i8"), ("leaf", "<f8")])
# A multiple of 64, so that each node's eight children share a cache line.
PREAMBLE_BYTES = 128
_PAGE_BYTES = 4096
# Without it Linux refuses a private map that is larger than memory. Python names it from 3.13 on.
_KNOWN_LINUX = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if _KNOWN_LINUX else 0)


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    dtype: np.dtype[Any]
    length: int

    @property
    def nbytes(self) -> int:
        return PREAMBLE_BYTES + self.length * self.dtype.itemsize

    @property
    def preamble(self) -> bytes:
        description = self.dtype.descr if self.dtype.names else self.dtype.str
        text = f"{{'descr': {description!r}, 'fortran_order': False, 'shape': ({self.length},), }}"
        return b"\x93NUMPY\x01\x00\x76\x00" + text.encode().ljust(PREAMBLE_BYTES - 11) + b"\n"

    def create(self) -> None:
        """Claim all the space now: a full disk is then an error, and not a signal in a mapped write."""
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            _allocate(descriptor, self.nbytes)
            write_at(descriptor, 0, self.preamble)
        finally:
            os.close(descriptor)

    def write(self, start: int, values: NDArray[Any]) -> None:
        """Threads and ranks may write runs that do not overlap."""
        self._write_runs([(start, values)])

    def write_pages(self, whole: NDArray[Any], positions: NDArray[np.int64]) -> None:
        """Copy the pages that hold these ascending positions from the array's new content.

        Stores through a map would be simpler, but Linux then writes back up to 2 MB for each.
        """
        each, skipped = _PAGE_BYTES // self.dtype.itemsize, PREAMBLE_BYTES // self.dtype.itemsize
        pages = (positions + skipped) // each
        gaps = np.flatnonzero(np.diff(pages) > 1)
        starts = np.maximum(pages[np.append(0, gaps + 1)] * each - skipped, 0).tolist()
        stops = ((pages[np.append(gaps, -1)] + 1) * each - skipped).tolist()
        self._write_runs([(start, whole[start:stop]) for start, stop in zip(starts, stops, strict=True)])

    def _write_runs(self, runs: list[tuple[int, NDArray[Any]]]) -> None:
        descriptor = os.open(self.path, os.O_WRONLY)
        try:
            for start, values in runs:
                content = np.ascontiguousarray(values, self.dtype).view(np.uint8).data
                write_at(descriptor, PREAMBLE_BYTES + start * self.dtype.itemsize, content)
        finally:
            os.close(descriptor)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        with open(self.path, "rb", buffering=0) as file:
            self._check(file.fileno())
            values = np.empty(min(self.length, self.length if stop is None else stop) - start, self.dtype)
            read_exactly(file.fileno(), PREAMBLE_BYTES + start * self.dtype.itemsize, values.view(np.uint8))
        return values

    def map(self, access: int) -> tuple[mmap.mmap, NDArray[Any]]:
        """`access` is one of mmap's: read, write through to the file, or copy on write."""
        with open(self.path, "r+b" if access == mmap.ACCESS_WRITE else "rb", buffering=0) as file:
            self._check(file.fileno())
            if access == mmap.ACCESS_COPY:
                pages = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
            else:
                pages = mmap.mmap(file.fileno(), 0, access=access)
        return pages, np.frombuffer(pages, self.dtype, self.length, PREAMBLE_BYTES)

    def _check(self, descriptor: int) -> None:
        found, size = os.pread(descriptor, PREAMBLE_BYTES, 0), os.fstat(descriptor).st_size
        refuse_lfs_pointer(found, self.path)
        if size != self.nbytes:
            cause = f"{self.path.name} has {size:,} bytes in place of {self.nbytes:,}"
            raise damage(self.path.parent, cause)
        if found != self.preamble:
            raise damage(self.path.parent, f"{self.path.name} has the wrong .npy header")


def tree_files(folder: Path, rows: int) -> tuple[ArrayFile, ArrayFile, ArrayFile]:
    nodes = int(level_starts(rows)[-1])
    return (
        ArrayFile(folder / LEAVES, REAL, padded(rows)),
        ArrayFile(folder / SUMS, REAL, nodes),
        ArrayFile(folder / MINIMA, REAL, nodes),
    )


def is_index(folder: Path) -> bool:
    """Whether the folder is an index, even a damaged one, and holds nothing of anyone else's."""
    if not folder.is_dir():
        return False
    arrays = {LEAVES, SUMS, MINIMA, EPISODES}
    names = {entry.name for entry in folder.iterdir()}
    for name in names - arrays - {NAME, NEXT_HEADER, ".DS_Store"}:
        if not name.startswith("._") and not CHANGES_NAME.fullmatch(name):
            return False
    if any((folder / name).is_dir() for name in names):
        return False
    try:
        return arrays <= names or read_json(folder / NAME)["format"] == FORMAT
    except (RlstatsError, KeyError, TypeError):
        return False


def _allocate(descriptor: int, size: int) -> None:
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)
