"""Find the stores under a path by their content, and the JSON files that belong beside them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from rlstats.errors import RlstatsError, io_errors
from rlstats.files.location import MAX_DEPTH, Blob, Location
from rlstats.files.places import read_json, refuse_lfs_pointer
from rlstats.storage.registry import FORMATS, FileProbe, data_suffixes, is_index, known_formats, recognize
from rlstats.storage.shards import Shards, as_table, table_of

_HEAD_BYTES = 64
_NUMBERS = re.compile("([0-9]+)")
# A dataset is often cloned without these files, so a Git LFS pointer in their place is no error.
_MEDIA_SUFFIXES = (".mp4", ".png", ".jpg", ".gif", ".pt", ".ckpt", ".safetensors")


def natural_key(name: str) -> tuple[Any, ...]:
    """Return a key that sorts `demo_2` before `demo_10`, whatever the letter case."""
    parts: list[Any] = _NUMBERS.split(name.lower())
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def candidates(location: Location) -> list[Location]:
    """List what may be a store at or below `location`, in natural order.

    Files of .npy and parquet have many uses, so they are data only in a folder that holds no other data.
    """
    with io_errors(f"read {location}"):
        if isinstance(location := as_table(location), Shards) or not location.is_folder():
            return [location]
        found = list(_walk(location, ()))
        arrays = [one for one in found if one.name.endswith(".npy")]
        tables = [one for one in found if one.name.lower().endswith(".parquet") and not one.is_folder()]
        if not (arrays or tables):
            return found
        loose = {*arrays, *tables}
        others = [one for one in found if one not in loose]
        if data := next(filter(_is_store, others), None):
            if tables:
                raise RlstatsError(
                    f"{tables[0]} is a table beside other data, {data}. Name the files to read, or move it."
                )
            return others
        return list(dict.fromkeys(map(_whole_table, tables))) or _top_folders(arrays, location)


def _walk(folder: Location, above: tuple[Location, ...]) -> Iterator[Location]:
    """Yield the files below a folder. A folder that is a store is yielded in place of its files."""
    real = folder.resolved()
    if real in above or len(above) > MAX_DEPTH:
        raise RlstatsError(f"{folder} links back to a folder above it, or nests too deep. Remove the link.")
    entries = dict(folder.entries())
    if recognize(FileProbe(folder, entries.keys())):
        yield folder
        return
    for name in () if is_index(entries.keys()) else sorted(entries, key=natural_key):
        if not name.startswith(".") and name != "__MACOSX":
            yield from _walk(folder.child(name), (*above, real)) if entries[name] else [folder.child(name)]


def _is_store(candidate: Location) -> bool:
    try:
        return kind_of(candidate, required=False) is not None
    except RlstatsError:  # It is a damaged one, and whoever opens it will say so.
        return True


def _whole_table(file: Location) -> Location:
    table = table_of(file.name)
    return Shards(file.parent, table) if table else file


def _top_folders(files: list[Location], root: Location) -> list[Location]:
    """Return the folders that hold some of the files and lie in no other such folder."""
    folders = dict.fromkeys(PurePosixPath(file.path_below(root) or "").parent for file in files)
    tops = [folder for folder in folders if folders.keys().isdisjoint(folder.parents)]
    return [root.child(str(top)) if top.parts else root for top in tops]


def npy_files(folder: Location) -> dict[str, Location]:
    """Return the .npy files in and below a folder, by their paths without the suffix."""
    files = (file for file in _walk(folder, ()) if file.name.endswith(".npy"))
    return {(file.path_below(folder) or "").removesuffix(".npy"): file for file in files}


def kind_of(location: Location, *, required: bool) -> str | None:
    """Return the name of a candidate's format.

    A file of no known format is an error if it is `required` or is named like data. Otherwise it gives None.
    """
    name = location.name.lower()
    required = required or name.endswith(data_suffixes())
    with io_errors(f"read {location}"):
        if location.is_folder():
            return recognize(FileProbe(location, dict(location.entries()).keys()), loose=True)
        is_remote_media = not location.is_local and name.endswith(_MEDIA_SUFFIXES)
        if not required and (is_remote_media or not is_file(location)):
            return None
        probe = _probe_file(location)
        kind = recognize(probe, loose=required)
    if kind or not required:
        return kind
    if ".tfrecord" in name:
        raise RlstatsError(
            f"{location} is a shard, which is read only as part of a dataset. Name the folder that holds "
            "dataset_info.json."
        )
    if name.endswith(".json"):
        raise RlstatsError(
            f"{location} is no dataset. If it holds statistics, `rlstats show` prints them, `rlstats merge` "
            "combines them, and other commands take them as --stats."
        )
    if probe.head.startswith(b"ARROW1"):
        raise RlstatsError(
            f"{location} is a table, which is read only as part of a dataset. Name the folder that holds "
            "data/metadata.json (Minari), or save the table as parquet."
        )
    raise RlstatsError(
        f"{location} is {f'not {known_formats()} data' if probe.head else 'empty'}. Check the path; if it "
        "is right, the file is damaged: restore it, or move it out of the dataset."
    )


def is_file(location: Location) -> bool:
    try:
        return location.stat() is not None
    except FileNotFoundError:  # A dangling link.
        return False


def _probe_file(location: Location) -> FileProbe:
    blob = location.open()
    head = blob.read_up_to(0, _HEAD_BYTES)
    if not location.name.lower().endswith(_MEDIA_SUFFIXES):
        refuse_lfs_pointer(head, location)
    names = _archived_names(location, blob, head) if head.startswith(b"PK\x03\x04") else set()
    return FileProbe(location, names, blob, head)


def _archived_names(location: Location, blob: Blob, head: bytes) -> set[str]:
    first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    if first.endswith(b".npy") and location.name.endswith(".npz"):  # The others would change nothing.
        return {first.decode(errors="replace")}
    from rlstats.files.zip_members import open_archive

    return {name.rpartition("/")[2] for name in open_archive(location, blob).namelist()} - {""}


MINARI_DATA, MINARI_METADATA = "main_data.hdf5", "metadata.json"


def minari_sidecar(store: Location) -> Location:
    """Return where Minari keeps its metadata, for an HDF5 file or a folder of tables."""
    return (store if store.is_folder() else store.parent).child(MINARI_METADATA)


def maniskill_sidecar(store: Location) -> Location:
    return store.parent.child(PurePosixPath(store.name).with_suffix(".json").name)


def is_sidecar(file: Path) -> bool:
    """Return whether a JSON file belongs to an HDF5 dataset of Minari or ManiSkill beside it."""
    if file.name == MINARI_METADATA and file.with_name(MINARI_DATA).exists():
        return True
    with contextlib.suppress(RlstatsError, LookupError, TypeError):
        beside = file.suffix == ".json" and any(
            file.with_suffix(end).exists() for end in FORMATS["hdf5"].suffixes
        )
        return beside and isinstance(read_json(file)["episodes"], list)
    return False
