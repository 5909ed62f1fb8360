"""Datasets whose values lie in other files. HDF5 fills in for a missing one silently, so each is checked."""

from __future__ import annotations

import os

import h5py

from rlstats.files.local import LocalPath
from rlstats.files.location import Location
from rlstats.storage.hdf5.filters import filter_ids, pipeline
from rlstats.storage.hdf5.opening import open_hdf5

H5_ERRORS = (KeyError, OSError, RuntimeError, ValueError)


def check_virtual(dataset: h5py.Dataset, linked_files: set[Location], depth: int = 0) -> str | None:
    """HDF5 reads a missing source as the fill value without a word, so open every one first."""
    if depth > 8:
        return "its virtual sources refer to each other in a loop. Rebuild the virtual dataset."
    home = dataset.file.filename
    for file_name, name in sorted({(s.file_name, s.dset_name) for s in dataset.virtual_sources()}):
        file_name, name = (text.replace("%b", "0").replace("%%", "%") for text in (file_name, name))
        path = home if file_name == "." else _find_virtual_source(file_name, home)
        if path is None:
            return f"its virtual source {file_name} is missing. Put that file beside {home}."
        if file_name != ".":
            linked_files.add(LocalPath(path).absolute())
        try:
            with open_hdf5(LocalPath(path)) as file:
                source = file[name]
                problem = check_virtual(source, linked_files, depth + 1) if source.is_virtual else None
                ids = filter_ids(source.id.get_create_plist())
                if problem := problem or pipeline((), ids).problem:
                    return problem
        except (*H5_ERRORS, AttributeError) as error:
            return f"its virtual source {name} in {path} does not open ({error}). Restore that file."
    return None


def check_external(dataset: h5py.Dataset, linked_files: set[Location]) -> str | None:
    """HDF5 reads zeros past the end of an external file."""
    due = dataset.size * dataset.id.get_type().get_size()
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or b"")
    for name, offset, size in dataset.external:
        path, needed = os.path.join(prefix, name), min(size, due)
        due -= needed
        if needed and not (os.path.isfile(path) and os.path.getsize(path) >= offset + needed):
            return (
                f"its data is in {path}, which is missing or too short. Restore it, or run from its "
                "folder: HDF5 looks in the current one."
            )
        if needed:
            linked_files.add(LocalPath(path).absolute())
    return None


def _find_virtual_source(name: str, home: str) -> str | None:
    """Look where HDF5 does, in its order."""
    folder = os.path.dirname(os.path.abspath(home))
    prefixes = [p.replace("${ORIGIN}", folder) for p in os.environ.get("HDF5_VDS_PREFIX", "").split(":") if p]
    short = os.path.basename(name) if os.path.isabs(name) else name
    places = [name] if os.path.isabs(name) else []
    places += [
        os.path.join(place, short)
        for place in (*prefixes, folder, "", os.path.dirname(os.path.realpath(home)))
    ]
    return next(filter(os.path.isfile, places), None)


def unmapped(dataset: h5py.Dataset) -> str | None:
    try:
        mapped = sum(source.vspace.get_select_npoints() for source in dataset.virtual_sources())
    except H5_ERRORS:  # An unlimited selection has no size.
        return None
    if not 0 <= mapped < dataset.size:
        return None
    return f"{dataset.size - mapped:,} of its values have no virtual source and read as {dataset.fillvalue}"
