"""The files of an index: `index.json` and plain .npy arrays. docs/reference/sampling.md describes them."""

import json
import math
import mmap
import os
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from rlstats.errors import RlstatsError, io_errors
from rlstats.files.location import read_exactly
from rlstats.files.places import read_json, refuse_lfs_pointer
from rlstats.files.staging import UNSUPPORTED
from rlstats.files.writes import write_at
from rlstats.formats import jsonfile
from rlstats.sampling.tree import damaged, level_starts, padded

FORMAT, VERSION, HEADER, NEXT_HEADER = "rlstats-index", 2, "index.json", ".index.json.rlstats-partial"
LEAVES, SUMS, MINIMA, EPISODES = "leaves.npy", "sums.npy", "minima.npy", "episode_ends.npy"
CHANGES_NAME = re.compile(r"changes-\d+\.npy")
_OWN_NAME = re.compile("|".join([re.escape(HEADER), re.escape(NEXT_HEADER), CHANGES_NAME.pattern]))
# File managers and workflow tools leave these in folders.
_MARKER_NAME = re.compile(
    r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|\.git(ignore|keep)|\.snakemake_timestamp"
)
REAL, WHOLE, CHANGE = np.dtype("<f8"), np.dtype("<i8"), np.dtype([("row", "<i8"), ("leaf", "<f8")])
# This is a multiple of 64, so that each node's eight children share a cache line.
_PREAMBLE_BYTES = 128
_PAGE_BYTES = 4096
# Without this flag Linux refuses a private map that is larger than memory. Python names it from 3.13 on.
_IS_KNOWN_LINUX = os.uname().sysname == "Linux" and os.uname().machine in ("x86_64", "aarch64")
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if _IS_KNOWN_LINUX else 0)


class DatasetEntry(NamedTuple):
    """One DATASET argument of the build."""

    path: str
    """Absolute, or relative to the folder that holds the index."""
    end: int
    """One past its last row."""
    scale: float
    """The factor on its leaves that gave it its share of the draws."""


class FileEntry(NamedTuple):
    """One file or store."""

    name: str
    size: int
    fingerprint: str
    stamp: str = ""
    """Shows that the file has not been written to. It is empty if the fingerprint covers all the content."""


class ChangeFile(NamedTuple):
    """A file of leaves that are committed, but not yet certain to be in the trees' files."""

    revision: int
    rows: int
    crc32: int

    @property
    def name(self) -> str:
        return f"changes-{self.revision}.npy"


@dataclass(frozen=True)
class Header:
    """The content of index.json. Replacing that file is the one step that commits a save."""

    rows: int
    episodes: int
    episodes_crc32: int
    alpha: float
    epsilon: float
    """Added to each priority by an update."""
    beta: float
    """Where importance correction starts. Zero turns it off."""
    scheme: dict[str, Any]
    """The options that gave the first priorities."""
    reading: dict[str, str]
    """The options that decided which row is which."""
    datasets: tuple[DatasetEntry, ...]
    sources: tuple[FileEntry, ...]
    total: float
    smallest: float
    """The smallest positive leaf; infinite if there is none."""
    revision: int
    pending: tuple[ChangeFile, ...]
    checksums: dict[str, str] = field(default_factory=dict)
    """The CRC-32 of each field that the index was made from, if any source has a stamp."""
    split_episodes: str = ""
    """The positions of the episodes that its split held."""
    kept_steps: str = ""
    """For each trimmed episode: its position, its first step, its stop, and 1 if it keeps its ending."""

    def to_bytes(self) -> bytes:
        document = {"format": FORMAT, "version": VERSION, **vars(self)}
        # A reader of version 1 would let windows and returns run on into the steps that were trimmed.
        if not self.kept_steps:
            document["version"] = 1
            del document["kept_steps"]
        for key in ("datasets", "sources", "pending"):
            document[key] = [entry._asdict() for entry in getattr(self, key)]
        document["smallest"] = self.smallest if self.smallest < math.inf else None
        return (jsonfile.dumps(document | {"crc32": _checksum(document)}) + "\n").encode()


def read_header(folder: Path) -> Header:
    with io_errors(f"read the index {folder}"):
        folder.stat()
        if not (folder / HEADER).is_file():
            raise RlstatsError(
                f"{folder} is not an index: an index is a folder that holds {HEADER}. Name that folder, or "
                "make one from a dataset with `rlstats index build`."
            )
    document = read_json(folder / HEADER)
    jsonfile.check_header(document, folder / HEADER, FORMAT, VERSION)
    try:
        if document.pop("crc32") != _checksum(document):
            raise ValueError("its checksum fails, so it was edited or corrupted")
        return _parse(document)
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise damaged(f"the index {folder}", f"{HEADER}: {cause}") from None


def _checksum(document: dict[str, Any]) -> int:
    """Return the CRC-32 of the values, not of their layout, so that other line endings do no harm."""
    return zlib.crc32(json.dumps(document, sort_keys=True, separators=(",", ":"), allow_nan=False).encode())


def _parse(document: dict[str, Any]) -> Header:
    smallest = math.inf if document["smallest"] is None else document["smallest"]
    header: Header = _decoded(Header, document | {"smallest": smallest})
    ends = [entry.end for entry in header.datasets]
    scheme: dict[str, Any] = {"window": 1, "episodes": "", "dataset_weights": ends} | header.scheme
    for key, kind in {"by": str, "window": int, "episodes": str, "dataset_weights": tuple[float]}.items():
        _decoded(kind, scheme[key])
    if ends != sorted(ends) or ends[-1:] != [header.rows] or len(scheme["dataset_weights"]) != len(ends):
        raise ValueError("its datasets do not match its rows or its dataset weights")
    is_ahead = any(changes.revision > header.revision for changes in header.pending)
    if is_ahead or not header.rows or not header.episodes or header.beta > 1:
        raise ValueError("its revision, rows, episodes or beta is out of range")
    return header


def _decoded(kind: Any, value: Any) -> Any:
    """Return a JSON value as the type `kind`, or raise. No number in a header is negative."""
    if get_origin(kind) is tuple:
        return tuple(_decoded(get_args(kind)[0], item) for item in value)
    if get_origin(kind) is dict:
        return {key: _decoded(get_args(kind)[1], item) for key, item in value.items()}
    if kind in (Header, DatasetEntry, FileEntry, ChangeFile):
        kinds = kind.__annotations__
        return kind(**{key: _decoded(kinds[key], item) for key, item in value.items() if key in kinds})
    if kind is float and type(value) in (int, float) and value >= 0:
        return float(value)
    if kind is Any or (type(value) is kind and ("\0" not in value if kind is str else 0 <= value < 1 << 56)):
        return value
    raise ValueError(f"{value!r} is not a valid {kind.__name__}")


@dataclass(frozen=True)
class ArrayFile:
    """A one-dimensional .npy file, which is written in place and mapped."""

    path: Path
    dtype: np.dtype[Any]
    length: int

    @property
    def nbytes(self) -> int:
        return _PREAMBLE_BYTES + self.length * self.dtype.itemsize

    @property
    def preamble(self) -> bytes:
        description = self.dtype.descr if self.dtype.names else self.dtype.str
        text = f"{{'descr': {description!r}, 'fortran_order': False, 'shape': ({self.length},), }}"
        return b"\x93NUMPY\x01\x00\x76\x00" + text.encode().ljust(_PREAMBLE_BYTES - 11) + b"\n"

    def create(self) -> None:
        """Create the file and claim all its space, so a full disk is an error now and no signal later."""
        with open(self.path, "wb") as file:
            try:
                getattr(os, "posix_fallocate", lambda *_: None)(file.fileno(), 0, self.nbytes)
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
            os.ftruncate(file.fileno(), self.nbytes)
            write_at(file.fileno(), 0, self.preamble)

    def write(self, start: int, values: NDArray[Any]) -> None:
        """Write values from position `start` on. Threads and ranks may write runs that do not overlap."""
        self._write_runs([(start, values)])

    def write_pages(self, whole: NDArray[Any], positions: NDArray[np.int64]) -> None:
        """Copy the pages that hold these ascending positions from the array's new content.

        Stores through a map would be simpler, but Linux then writes back up to 2 MB for each.
        """
        each, skipped = _PAGE_BYTES // self.dtype.itemsize, _PREAMBLE_BYTES // self.dtype.itemsize
        pages = (positions + skipped) // each
        gaps = np.flatnonzero(np.diff(pages) > 1)
        starts = np.maximum(pages[np.append(0, gaps + 1)] * each - skipped, 0).tolist()
        stops = ((pages[np.append(gaps, -1)] + 1) * each - skipped).tolist()
        self._write_runs([(start, whole[start:stop]) for start, stop in zip(starts, stops, strict=True)])

    def _write_runs(self, runs: list[tuple[int, NDArray[Any]]]) -> None:
        with open(self.path, "r+b") as file:
            for start, values in runs:
                content = np.ascontiguousarray(values, self.dtype)
                write_at(file.fileno(), _PREAMBLE_BYTES + start * self.dtype.itemsize, content)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        with open(self.path, "rb") as file:
            self._check(file.fileno())
            values = np.empty((self.length if stop is None else stop) - start, self.dtype)
            read_exactly(file.fileno(), _PREAMBLE_BYTES + start * self.dtype.itemsize, values.view(np.uint8))
        return values

    def map(self, access: int) -> tuple[mmap.mmap, NDArray[Any]]:
        """Map the array. `access` is one of mmap's: read, write through to the file, or copy on write."""
        with open(self.path, "r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
            self._check(file.fileno())
            if access == mmap.ACCESS_COPY:
                pages = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
            else:
                pages = mmap.mmap(file.fileno(), 0, access=access)
        return pages, np.frombuffer(pages, self.dtype, self.length, _PREAMBLE_BYTES)

    def _check(self, descriptor: int) -> None:
        found, size = os.pread(descriptor, _PREAMBLE_BYTES, 0), os.fstat(descriptor).st_size
        refuse_lfs_pointer(found, self.path)
        label = f"the index {self.path.parent}"
        if size != self.nbytes:
            raise damaged(label, f"{self.path.name} has {size:,} bytes in place of {self.nbytes:,}")
        if found != self.preamble:
            raise damaged(label, f"{self.path.name} has the wrong .npy header")


def tree_files(folder: Path, rows: int) -> list[ArrayFile]:
    """Return the files of the leaves, the sums and the minima."""
    nodes = int(level_starts(rows)[-1])
    lengths = {LEAVES: padded(rows), SUMS: nodes, MINIMA: nodes}
    return [ArrayFile(folder / name, REAL, length) for name, length in lengths.items()]


def _is_a_marker(path: Path) -> bool:
    """Return whether a file only marks its folder. An empty one does, as `.done` and `_SUCCESS` do."""
    is_empty = path.is_file() and not path.stat().st_size
    return bool(_MARKER_NAME.fullmatch(path.name)) or (is_empty and path.name.startswith((".", "_")))


def is_index(folder: Path) -> bool:
    """Return whether the folder is an index, even a damaged one, and holds no other file of any worth."""
    if not folder.is_dir() or any(entry.is_dir() for entry in folder.iterdir()):
        return False
    arrays = {LEAVES, SUMS, MINIMA, EPISODES}
    names = {entry.name for entry in folder.iterdir()}
    if not all(_is_a_marker(folder / name) or _OWN_NAME.fullmatch(name) for name in names - arrays):
        return False
    try:
        return arrays <= names or read_json(folder / HEADER)["format"] == FORMAT
    except (RlstatsError, KeyError, TypeError):
        return False
