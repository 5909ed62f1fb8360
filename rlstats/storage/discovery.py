"""Find the stores under a path by their content, and open them with the right back end."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from rlstats.errors import RlstatsError, io_errors
from rlstats.files.location import MAX_DEPTH
from rlstats.storage.base import Store

_BACK_ENDS = {
    "hdf5": ("hdf5.store", "Hdf5Store"),
    "zarr": ("zarr.store", "ZarrStore"),
    "npz": ("npz", "NpzStore"),
    "lerobot": ("tables.lerobot", "LeRobotStore"),
    "minari": ("tables.minari", "MinariTableStore"),
}
_NODE_FILES = {"zarr.json", ".zarray", ".zgroup"}
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Content decides what a file is. But one that is named like data and is not must not be passed over.
_DATA_SUFFIXES = (".h5", ".hdf5", ".he5", ".hdf", ".zarr", ".zarr.zip", ".npz", ".parquet")
KNOWN_FORMATS = "HDF5, Zarr, .npz, LeRobot or Minari"


def natural_key(name: str) -> tuple[Any, ...]:
    """Sorts `demo_2` before `demo_10`, whatever the letter case."""
    parts = re.split("([0-9]+)", name.lower())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def open_store(path: Path, kind: str) -> Store:
    module, name = _BACK_ENDS[kind]
    with io_errors(f"read {path}"):
        store: Store = getattr(import_module(f"rlstats.storage.{module}"), name)(path)
    return store


def candidates(path: Path) -> list[Path]:
    """What may be a store at or below `path`, in natural order. It opens no file of data."""
    with io_errors(f"read {path}"):
        path.stat()
        return list(_walk(path, ())) if path.is_dir() else [path]


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above or len(above) > MAX_DEPTH:
        raise RlstatsError(f"{folder} links back to a folder above it, or nests too deep. Remove the link.")
    with os.scandir(folder) as listing:
        entries = {entry.name: entry.is_dir() for entry in listing}
    if _folder_kind(folder, set(entries)):
        yield folder
        return
    for name in sorted(entries, key=natural_key):
        if not name.startswith(".") and name != "__MACOSX":
            yield from _walk(folder / name, (*above, real)) if entries[name] else [folder / name]


def _folder_kind(folder: Path, names: set[str]) -> str | None:
    if names & _NODE_FILES:
        return "zarr"
    if "meta" in names and _is_lerobot(folder):
        return "lerobot"
    episode = min((name for name in names if name.isdecimal()), default=None)
    if episode and any((folder / episode / f"part-0.{suffix}").exists() for suffix in ("arrow", "parquet")):
        return "minari"
    return None


def _is_lerobot(folder: Path) -> bool:
    info = folder / "meta" / "info.json"
    if (folder / "data" / "chunk-000").is_dir() and any(folder.glob("data/chunk-000/*.parquet")):
        return True
    return info.is_file() and b'"codebase_version"' in info.read_bytes() and b".parquet" in info.read_bytes()


def kind_of(path: Path, *, required: bool) -> str | None:
    """The back end for a candidate, or None for a file that is plainly something else."""
    required = required or path.name.lower().endswith(_DATA_SUFFIXES)
    with io_errors(f"read {path}"):
        if path.is_dir():
            return _folder_kind(path, set(os.listdir(path)))
        if not path.is_file() and not required:
            return None
        path.stat()
        kind = _file_kind(path) if path.is_file() else None
        if kind or not required:
            return kind
        empty = path.is_file() and not path.stat().st_size
        if path.is_file() and _is_table(path):
            raise RlstatsError(
                f"{path} is a table, which is read only as part of a dataset. Name the folder that holds "
                "meta/info.json (LeRobot) or data/metadata.json (Minari), or move the file elsewhere."
            )
    raise RlstatsError(
        f"{path} is {'empty' if empty else f'not {KNOWN_FORMATS} data'}. Check the path; if it is right, the "
        "file is damaged: restore it, or move it out of the dataset."
    )


def _is_table(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6).startswith((b"PAR1", b"ARROW1"))


def _file_kind(path: Path) -> str | None:
    with path.open("rb", buffering=0) as file:
        head = file.read(64)
        if head.startswith(b"version https://git-lfs"):
            if path.suffix.lower() in (".mp4", ".png", ".jpg", ".gif", ".pt", ".ckpt", ".safetensors"):
                return None
            raise RlstatsError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if head.startswith(b"PK\x03\x04"):
            return _archive_kind(path)
        # A user block moves the signature to 512 bytes, or to a power of two beyond.
        offset, size = 0, os.fstat(file.fileno()).st_size
        while offset < min(size, 1 << 30):
            if os.pread(file.fileno(), 8, offset) == _HDF5_SIGNATURE:
                return "hdf5"
            offset = max(512, 2 * offset)
    return None


def _archive_kind(path: Path) -> str | None:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise RlstatsError(f"{path} is a truncated or damaged zip ({error}). Copy it again.") from error
    if names & _NODE_FILES:
        return "zarr"
    arrays = [name.endswith(".npy") for name in names if name]
    return "npz" if any(arrays) and (all(arrays) or path.suffix.lower() == ".npz") else None
