"""Every file format, one row each.

This imports neither NumPy nor a format's library, so `--help` is quick.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from rlstats.errors import io_errors
from rlstats.storage.signatures import (
    FileProbe,
    is_hdf5,
    is_in_memory,
    is_lerobot,
    is_minari_tables,
    is_npy,
    is_npz,
    is_parquet,
    is_tfds,
    is_zarr,
)

if TYPE_CHECKING:
    from rlstats.files.location import Location
    from rlstats.storage.base import Store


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
    left_out: str | None = None
    """A note on what a copy in another format lacks."""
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
            left_out="only the columns and meta/info.json are converted, not the videos or the rest of meta/",
        ),
        Format("minari", "Minari", (), is_minari_tables, "rlstats.storage.tables.minari:MinariTableStore"),
        Format("rlds", "RLDS", (), is_tfds, "rlstats.storage.rlds:RldsStore"),
        Format("parquet", "parquet", (".parquet",), is_parquet, "rlstats.storage.tables.store:ParquetStore"),
        Format("npy", ".npy", (), is_npy, "rlstats.storage.npy:NpyStore", loose=True),
        Format("memory", "", (), is_in_memory, "rlstats.storage.memory:MemoryStore"),
    )
}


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
    return tuple(end for row in FORMATS.values() if kind in (None, row.name) for end in row.suffixes)
