"""Open an HDF5 file for reading, and check the other files that its arrays take their values from."""

from __future__ import annotations

import atexit
import contextlib
import errno
import fcntl
import functools
import operator
import os
import weakref
from collections.abc import Iterator
from typing import Any

import h5py
from h5py import h5f, h5l, h5o, h5s

from rlstats.aliases import Shape
from rlstats.errors import RlstatsError, explain_os_error, log
from rlstats.files.location import Blob, LocalPath, Location, OpenFile
from rlstats.files.staging import UNSUPPORTED
from rlstats.storage.hdf5.chunks import filter_codes, missing_filter

H5_ERRORS = (KeyError, OSError, RuntimeError, ValueError)
_READ_THROUGH_PYTHON: weakref.WeakSet[h5py.File] = weakref.WeakSet()
_OWN: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@atexit.register
def _close_all() -> None:
    for file in list(_READ_THROUGH_PYTHON):
        file.close()


def open_hdf5(path: Location, reader: Any = None) -> h5py.File:
    try:
        file = _open(path.local or reader)
    except OSError as error:
        text = str(error)
        if error.errno in (errno.EAGAIN, errno.EWOULDBLOCK):
            cause = "is locked by a program that is writing it. Wait until that has closed the file."
        elif "truncated file" in text:
            cause = "is truncated: it is shorter than its header says. Download or copy it again."
        elif "already open for write" in text:
            cause = (
                "is marked as open for writing. If its writer has crashed, run `h5clear -s` on a copy, and "
                "check that the data is complete."
            )
        elif "flag values don't match" in text:
            cause = "is open in this program, with other settings for its lock. Close it first."
        elif error.errno in (errno.EACCES, errno.ENOENT, errno.EMFILE):
            cause = f"does not open: {explain_os_error(OSError(error.errno, os.strerror(error.errno)))}"
        else:
            cause = f"does not open as HDF5 ({text}). Restore it from a good copy."
        raise RlstatsError(f"{path} {cause}") from error
    if file.id.get_intent() & h5f.ACC_RDWR:
        # HDF5 shares the writer's handle within a process, but its buffered changes are not in the file yet.
        raise RlstatsError(f"{path} is open for writing in this program. Close it first.")
    if path.local is None:
        # A Python file that is still open when the interpreter ends would crash the library.
        _READ_THROUGH_PYTHON.add(file)
    return mark_as_ours(file)


def _open(source: Any) -> h5py.File:
    # Each open dataset gets such a cache, so it is small. Without one, tiny chunks are read by the value.
    opener = functools.partial(h5py.File, source, "r", rdcc_nbytes=256 << 10)
    try:
        return opener()
    except OSError as error:
        if error.errno in UNSUPPORTED and "unable to lock" in str(error).lower():
            _warn_once_about_locks()
        elif "locking flag values don't match" not in str(error):  # This process has it open without a lock.
            raise
    return opener(locking=False)


def has_no_writer(blob: Blob) -> bool:
    """Return True if a local file is surely not being written, and so may be read without the library."""
    if not isinstance(blob, OpenFile):
        return False
    try:
        fcntl.flock(blob.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(blob.descriptor, fcntl.LOCK_UN)
        # This program may be writing it without a lock, unless rlstats opened all the HDF5 files it has open.
        own = [file for held in _OWN.valuerefs() if (file := held())]
        return bool(h5f.get_obj_count(types=h5f.OBJ_FILE) == sum(file.valid for file in own))
    except (OSError, RuntimeError, ValueError):
        return False


def mark_as_ours(file: h5py.File) -> h5py.File:
    """Note that rlstats opened this file, to read it or as an output, so that it is no sign of a writer."""
    _OWN[id(file.id)] = file.id
    return file


@functools.cache
def _warn_once_about_locks() -> None:
    log.warning("the file system has no locks: see to it that nothing writes to the HDF5 files meanwhile")


def check_virtual(dataset: h5py.Dataset, linked_files: set[Location], depth: int = 0) -> str | None:
    """Return what is wrong with a virtual dataset's sources, which are added to `linked_files`.

    HDF5 itself would silently read a missing source as the fill value, and other bytes beyond a short one.
    """
    if depth > 8:
        return "its virtual sources refer to each other in a loop. Rebuild the virtual dataset."
    home, selections = dataset.file.filename, dict[tuple[str, str], list[Any]]()
    for mapping in dataset.virtual_sources():
        selections.setdefault((mapping.file_name, mapping.dset_name), []).append(mapping.src_space)
    for (file_name, name), spaces in selections.items():
        file_name, name = (text.replace("%b", "0").replace("%%", "%") for text in (file_name, name))
        path = home if file_name == "." else _find_file(file_name, home, "HDF5_VDS_PREFIX")
        if path is None:
            return f"its virtual source {file_name} is missing. Put that file beside {home}."
        try:
            with open_hdf5(LocalPath(path)) as file:
                source = file[name]
                holders = {path, source.file.filename, *files_passed(file.id, name.encode())} - {home}
                linked_files.update(LocalPath(holder).absolute() for holder in holders)
                if any(_reaches_beyond(space, source.shape) for space in spaces):
                    return f"its virtual source {name} in {path} is too small, {source.shape}. Restore it."
                problem = check_virtual(source, linked_files, depth + 1) if source.is_virtual else None
                problem = problem or check_external(source, linked_files)
                if problem := problem or missing_filter(filter_codes(source.id.get_create_plist())):
                    return problem
        except (*H5_ERRORS, AttributeError) as error:
            return f"its virtual source {name} in {path} does not open ({error}). Restore that file."
    return None


def _reaches_beyond(selection: Any, shape: Shape) -> bool:
    """Return whether a selection of a fixed size has a part outside this shape."""
    with contextlib.suppress(*H5_ERRORS):  # An unlimited one has no bounds, and grows with its source.
        if selection.get_select_type() == h5s.SEL_HYPERSLABS:
            return any(map(operator.ge, selection.get_select_bounds()[1], shape))
    return False


def check_external(dataset: h5py.Dataset, linked_files: set[Location]) -> str | None:
    """Do the same for external storage, past whose end HDF5 would read zeros."""
    due = dataset.size * dataset.id.get_type().get_size()
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or b"")
    for name, offset, size in dataset.external or ():
        path, needed = os.path.join(prefix, name), min(size, due)
        if not needed:
            break
        due -= needed
        if not (os.path.isfile(path) and os.path.getsize(path) >= offset + needed):
            return (
                f"its data is in {path}, which is missing or too short. Restore it, or run from its "
                "folder: HDF5 looks in the current one."
            )
        linked_files.add(LocalPath(path).absolute())
    return None


def files_passed(group: Any, path: bytes) -> Iterator[str]:
    """Yield each file that holds an external link on the way from a group to an object that opens.

    HDF5 follows a chain of links in one go, and names only the file at its end.
    """
    way = b"/" * path.startswith(b"/") + b"."
    for name in (name for name in path.split(b"/") if name not in (b"", b".")):
        holder, way = h5o.open(group, way), b"%s/%s" % (way, name)
        if (kind := holder.links.get_info(name).type) == h5l.TYPE_SOFT:
            yield from files_passed(holder, holder.links.get_val(name))
        elif kind == h5l.TYPE_EXTERNAL:
            yield (home := os.fsdecode(h5f.get_name(holder)))
            file_name, target = holder.links.get_val(name)
            if found := _find_file(os.fsdecode(file_name), home, "HDF5_EXT_PREFIX"):
                with open_hdf5(LocalPath(found)) as file:
                    yield from files_passed(file.id, target)


def _find_file(name: str, home: str, variable: str) -> str | None:
    """Return the path of a file that `home` refers to, looking in the same places and order as HDF5."""
    folder = str(LocalPath(home).absolute().parent)
    prefixes = [p.replace("${ORIGIN}", folder) for p in os.environ.get(variable, "").split(":") if p]
    short = os.path.basename(name) if os.path.isabs(name) else name
    places = [name] if os.path.isabs(name) else []
    places += [
        os.path.join(place, short)
        for place in (*prefixes, folder, "", os.path.dirname(os.path.realpath(home)))
    ]
    return next(filter(os.path.isfile, places), None)


def unmapped(dataset: h5py.Dataset) -> str | None:
    """Return a warning if part of a virtual dataset has no source."""
    try:
        mapped = sum(source.vspace.get_select_npoints() for source in dataset.virtual_sources())
    except H5_ERRORS:  # An unlimited selection has no size.
        return None
    if not 0 <= mapped < dataset.size:
        return None
    return f"{dataset.size - mapped:,} of its values have no virtual source and read as {dataset.fillvalue}"
