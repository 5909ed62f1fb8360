"""Every file format, one row each, and how each is recognized by its content.

This imports neither NumPy nor a format's library, so that `--help` is quick.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Set
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from rlstats.errors import io_errors

if TYPE_CHECKING:
    from rlstats.files.location import Blob, Location
    from rlstats.storage.base import Store

ZARR_NODE_FILES = ("zarr.json", ".zarray", ".zgroup")
_INDEX_FILES = frozenset(("index.json", "leaves.npy", "sums.npy", "minima.npy"))
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class FileProbe(NamedTuple):
    """What has been read of a file or a folder, in order to tell its format."""

    location: Location
    names: Set[str] = frozenset()
    """The names in a folder, or those of all members of a zip archive without their folders."""
    blob: Blob | None = None
    """The open file, or None for a folder."""
    head: bytes = b""


def is_hdf5(probe: FileProbe) -> bool:
    blob = probe.blob
    if blob is None or probe.names:
        return False
    if probe.head.startswith(_HDF5_SIGNATURE):
        return True
    # A user block moves the signature to 512 bytes, or to a power of two beyond.
    spans = [range(1 << power, (1 << power) + len(_HDF5_SIGNATURE)) for power in range(9, 30)]
    found = blob.read_ranges([span for span in spans if span.stop <= blob.size])
    # The header of a tar archive looks like such a block, and only its first member would be read.
    return any(data.tobytes() == _HDF5_SIGNATURE for data in found) and blob.read_up_to(257, 5) != b"ustar"


def is_zarr(probe: FileProbe) -> bool:
    return not probe.names.isdisjoint(ZARR_NODE_FILES)


def is_npz(probe: FileProbe) -> bool:
    if probe.blob is None:
        return False
    arrays = [name.endswith(".npy") for name in probe.names]
    return any(arrays) and (all(arrays) or probe.location.name.lower().endswith(".npz"))


def is_npy(probe: FileProbe) -> bool:
    if probe.blob:
        return probe.head.startswith(b"\x93NUMPY")
    return any(name.endswith(".npy") for name in probe.names) and not is_index(probe.names)


def is_index(names: Set[str]) -> bool:
    """Tell whether a folder is one that `rlstats index` wrote, even if some of its files are lost."""
    return len(_INDEX_FILES & names) > 1


def is_parquet(probe: FileProbe) -> bool:
    from rlstats.storage.shards import Shards

    return probe.head.startswith(b"PAR1") or isinstance(probe.location, Shards)


def is_in_memory(probe: FileProbe) -> bool:
    from rlstats.storage.memory import MemoryLocation

    return isinstance(probe.location, MemoryLocation)


def is_lerobot(probe: FileProbe) -> bool:
    if "meta" not in probe.names:
        return False
    if any(entry.name.endswith(".parquet") for entry in probe.location.child("data/chunk-000").entries()):
        return True
    info = probe.location.child("meta/info.json")
    content = info.read_bytes() if info.stat() else b""
    return b'"codebase_version"' in content and b".parquet" in content


def is_minari_tables(probe: FileProbe) -> bool:
    episode = min((name for name in probe.names if name.isdecimal()), default=None)
    if probe.blob or episode is None:
        return False
    return any(probe.location.child(f"{episode}/part-0.{end}").stat() for end in ("arrow", "parquet"))


def is_minari_episode(folder: Location) -> bool:
    return folder.name.isdecimal() and folder.child("metadata.json").stat() is not None


def is_tfds(probe: FileProbe) -> bool:
    """Also accept a folder that lacks a document or holds several versions, so that the reader can say so."""
    if probe.blob:
        return False
    documents = len({"dataset_info.json", "features.json"} & {*probe.names})
    if documents == 1:
        return any(".tfrecord" in name for name in probe.names)
    return documents == 2 or len(tfds_versions(probe.location, probe.names)) > 1


def tfds_versions(folder: Location, names: Set[str]) -> list[str]:
    numbered = sorted(name for name in names if re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", name))
    return [name for name in numbered if folder.child(f"{name}/features.json").stat()]


class Format(NamedTuple):
    name: str
    title: str
    suffixes: tuple[str, ...]
    """A file with such a name is an error if it is not data.

    Otherwise content alone decides what a file is.
    """
    sniff: Callable[[FileProbe], bool]
    """Returns whether a file or a folder is of this format."""
    reader: str
    """The `Store`, as `module:class`. It is imported on first use."""
    writer: str | None = None
    """The `Writer`, named likewise, unless the format is only read."""
    versions: tuple[str, ...] = ()
    """The versions that a store's `format` may give in place of the name. A conversion takes the first."""
    zipped: str | None = None
    """The suffix of a store that is packed in one file, if it is a folder otherwise."""
    loose: bool = False
    """Whether such files also lie around for other purposes, so that they do not mark a folder as a store."""


FORMATS = {
    row.name: row
    for row in (
        Format(
            "hdf5",
            "HDF5",
            (".hdf5", ".h5", ".he5", ".hdf"),
            is_hdf5,
            "rlstats.storage.hdf5.store:Hdf5Store",
            "rlstats.storage.hdf5.writer:Hdf5Writer",
        ),
        Format(
            "zarr",
            "Zarr",
            (".zarr", ".zarr.zip"),
            is_zarr,
            "rlstats.storage.zarr.store:ZarrStore",
            "rlstats.storage.zarr.writer:ZarrWriter",
            ("zarr2", "zarr3"),  # Every version of zarr reads format 2.
            ".zip",
        ),
        Format("npz", ".npz", (".npz",), is_npz, "rlstats.storage.npy:NpzStore"),
        Format(
            "lerobot",
            "LeRobot",
            (".parquet",),
            is_lerobot,
            "rlstats.storage.tables.lerobot:LeRobotStore",
        ),
        Format("minari", "Minari", (), is_minari_tables, "rlstats.storage.tables.minari:MinariTableStore"),
        Format("rlds", "RLDS", (), is_tfds, "rlstats.storage.rlds:RldsStore"),
        Format("parquet", "parquet", (".parquet",), is_parquet, "rlstats.storage.tables.store:ParquetStore"),
        Format("npy", ".npy", (), is_npy, "rlstats.storage.npy:NpyStore", loose=True),
        Format("memory", "", (), is_in_memory, "rlstats.storage.memory:MemoryStore"),
    )
}


ONE_FILE_KINDS = ("hdf5", "npz")
"""The formats whose stores are a single file, without side files."""


def known_formats() -> str:
    """Return the formats' titles, as a phrase for a message."""
    *others, last = (row.title for row in FORMATS.values() if row.title)
    return f"{', '.join(others)} or {last}"


def recognize(probe: FileProbe, *, loose: bool = False) -> str | None:
    """Return the name of the first format that fits, or None. `loose` formats are tried only on request."""
    rows = (row for row in FORMATS.values() if loose or not row.loose)
    return next((row.name for row in rows if row.sniff(probe)), None)


imported = functools.cache(resolve_name)


def open_store(location: Location, kind: str) -> Store:
    with io_errors(f"read {location}"):
        store: Store = imported(FORMATS[kind].reader)(location)
    return store


def writable_names() -> list[str]:
    return [name for row in FORMATS.values() if row.writer for name in (row.name, *row.versions)]


def writable(name: str) -> Format | None:
    """Return the row that writes a format, or a version of one."""
    return next((row for row in FORMATS.values() if row.writer and name in (row.name, *row.versions)), None)


def data_suffixes(kind: str | None = None) -> tuple[str, ...]:
    """Return the suffixes that mark a file as data of one format, or of any."""
    return sum([row.suffixes for row in FORMATS.values() if kind in (None, row.name)], ())
