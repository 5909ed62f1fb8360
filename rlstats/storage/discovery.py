"""Find the stores under a path by their content."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from rlstats.errors import RlstatsError, io_errors
from rlstats.files.documents import refuse_lfs_pointer
from rlstats.files.location import MAX_DEPTH, Blob, Location
from rlstats.storage.registry import FORMATS, known_formats, recognize
from rlstats.storage.signatures import Specimen

_HEAD_BYTES = 64
# A dataset is often cloned without these, and is none the worse for it.
_MEDIA_SUFFIXES = (".mp4", ".png", ".jpg", ".gif", ".pt", ".ckpt", ".safetensors")


def natural_key(name: str) -> tuple[Any, ...]:
    """Sorts `demo_2` before `demo_10`, whatever the letter case."""
    parts = re.split("([0-9]+)", name.lower())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def candidates(location: Location) -> list[Location]:
    """What may be a store at or below `location`, in natural order. It opens no file of data."""
    with io_errors(f"read {location}"):
        return list(_walk(location, ())) if location.is_folder() else [location]


def _walk(folder: Location, above: tuple[Location, ...]) -> Iterator[Location]:
    real = folder.resolved()
    if real in above or len(above) > MAX_DEPTH:
        raise RlstatsError(f"{folder} links back to a folder above it, or nests too deep. Remove the link.")
    entries = dict(folder.entries())
    if recognize(Specimen(folder, entries.keys())):
        yield folder
        return
    for name in sorted(entries, key=natural_key):
        if not name.startswith(".") and name != "__MACOSX":
            yield from _walk(folder.child(name), (*above, real)) if entries[name] else [folder.child(name)]


def kind_of(location: Location, *, required: bool) -> str | None:
    """The name of a candidate's format, or None for a file that is plainly something else."""
    name = location.name.lower()
    required = required or any(name.endswith(row.suffixes) for row in FORMATS.values())
    with io_errors(f"read {location}"):
        if location.is_folder():
            return recognize(Specimen(location, dict(location.entries()).keys()))
        is_distant_media = not location.is_local and name.endswith(_MEDIA_SUFFIXES)
        if not required and (is_distant_media or not is_file(location)):
            return None
        specimen = _examine_file(location)
        kind = recognize(specimen)
    if kind or not required:
        return kind
    if ".tfrecord" in name:
        raise RlstatsError(
            f"{location} is a shard, which is read only as part of a dataset. Name the folder that holds "
            "dataset_info.json."
        )
    if specimen.head.startswith((b"PAR1", b"ARROW1")):
        raise RlstatsError(
            f"{location} is a table, which is read only as part of a dataset. Name the folder that holds "
            "meta/info.json (LeRobot) or data/metadata.json (Minari), or move the file elsewhere."
        )
    raise RlstatsError(
        f"{location} is {f'not {known_formats()} data' if specimen.head else 'empty'}. Check the path; if it "
        "is right, the file is damaged: restore it, or move it out of the dataset."
    )


def is_file(location: Location) -> bool:
    try:
        return location.stat() is not None
    except FileNotFoundError:  # A dangling link.
        return False


def _examine_file(location: Location) -> Specimen:
    blob = location.open()
    head = blob.read_up_to(0, _HEAD_BYTES)
    if not location.name.lower().endswith(_MEDIA_SUFFIXES):
        refuse_lfs_pointer(head, location)
    names = _archived_names(location, blob) if head.startswith(b"PK\x03\x04") else set()
    return Specimen(location, names, blob, head)


def _archived_names(location: Location, blob: Blob) -> set[str]:
    from rlstats.files.zip_members import open_archive

    return {name.rpartition("/")[2] for name in open_archive(location, blob).namelist()} - {""}
