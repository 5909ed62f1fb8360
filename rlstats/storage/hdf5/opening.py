"""Open an HDF5 file for reading, or say why it does not open."""

from __future__ import annotations

import atexit
import errno
import fcntl
import functools
import os
import weakref
from typing import Any

import h5py
from h5py import h5f

from rlstats.errors import RlstatsError, explain_os_error, log
from rlstats.files.local import OpenFile
from rlstats.files.location import Blob, Location
from rlstats.files.locks import UNSUPPORTED

_READ_THROUGH_PYTHON: weakref.WeakSet[h5py.File] = weakref.WeakSet()
_OWN: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@atexit.register
def _close_all() -> None:
    for file in list(_READ_THROUGH_PYTHON):
        file.close()


def open_hdf5(path: Location, reader: Any = None) -> h5py.File:
    try:
        file = _open(path.local or reader or path.as_file())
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
        elif error.errno in (errno.EACCES, errno.ENOENT):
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
    return accounted_for(file)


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
    """By the tests that the library makes when it opens a file. If in doubt, it is left to make them."""
    if not isinstance(blob, OpenFile):
        return False
    try:
        fcntl.flock(blob.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(blob.descriptor, fcntl.LOCK_UN)
        # This program may be writing it without a lock, unless all that it has open is accounted for.
        own = [file for held in _OWN.valuerefs() if (file := held()) and file.valid]
        return bool(h5f.get_obj_count(types=h5f.OBJ_FILE) == sum(file.valid for file in own))
    except (OSError, RuntimeError, ValueError):
        return False


def accounted_for(file: h5py.File) -> h5py.File:
    """For a file that is only read, or that no dataset can be."""
    _OWN[id(file.id)] = file.id
    return file


@functools.cache
def _warn_once_about_locks() -> None:
    log.warning("the file system has no locks: see to it that nothing writes to the HDF5 files meanwhile")
