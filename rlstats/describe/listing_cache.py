"""Keep the listings of local files, so that the next command lists only the files that have changed.

A listing is used only for the very file that it was made from: the same inode, size and times, of which the
time of change cannot be set back. Whatever goes wrong here, the files are simply listed again.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import io
import os
import pickle
import re
import sys
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import rlstats
from rlstats.describe.layouts import BUILT_IN, LAYOUTS
from rlstats.describe.parts import that_may_differ
from rlstats.files.location import LocalPath, Location
from rlstats.files.places import cache_folder
from rlstats.files.staging import UNSUPPORTED
from rlstats.storage.registry import FORMATS, ONE_FILE_KINDS
from rlstats.tuning import TUNING

if TYPE_CHECKING:
    from rlstats.describe.listing import Candidate, StoreListing

# Fewer parts are listed again about as soon as they are looked up.
LEAST_PARTS, MOST_BYTES = 200, 256 << 20
# Some file systems count time in seconds, so a file this fresh could change again and keep its times.
SETTLED_SECONDS = 2.5
_NAME, _SEAL_BYTES = re.compile("[0-9a-f]{32}"), 32
# The second is raised for a user who has no home folder, as in some containers.
_NO_CACHE = (OSError, RuntimeError)
_Entries = dict[Hashable, "StoreListing | None"]
_Identity = tuple[int, ...]


class Kept(NamedTuple):
    identities: list[_Identity | None]
    """Of each candidate, from before it is listed. None if its listing is not to be trusted later."""
    listings: dict[int, StoreListing | None]
    """By the number of the candidate. None stands for a file that holds no data."""


def recall(subject: object, candidates: Sequence[Candidate]) -> Kept:
    """Return the listings that still hold. `subject` is all that they depend on, besides their files."""
    if tuple(LAYOUTS.values()) != BUILT_IN:  # The seal knows nothing of the code of a program's own layout.
        return Kept([None] * len(candidates), {})
    settled = time.time_ns() - int(SETTLED_SECONDS * 1e9)
    kept = Kept([_identity(candidate.location, settled) for candidate in candidates], {})
    entries = _load(_name(subject)) if any(kept.identities) else {}
    for number, key in enumerate(_keys(candidates, kept) if entries else ()):
        if key in entries:
            kept.listings[number] = entries[key]
    return kept


def keep(
    subject: object, candidates: Sequence[Candidate], kept: Kept, listings: Mapping[int, StoreListing | None]
) -> None:
    """Store the listings of all candidates, if enough of them are new."""
    new = [n for n, identity in enumerate(kept.identities) if identity and n not in kept.listings]
    new = [number for number in new if _lasts(listings[number])]
    if sum(len(listing.parts) for number in new if (listing := listings[number])) < LEAST_PARTS:
        return
    keys = _keys(candidates, kept)
    with contextlib.suppress(*_NO_CACHE):
        _store(_name(subject), {keys[number]: listings[number] for number in (*kept.listings, *new)})


def clear() -> None:
    """Remove all listings."""
    with contextlib.suppress(*_NO_CACHE), _private_folder() as folder:
        _keep_the_latest(folder, 0)


def _identity(location: Location, settled: int) -> _Identity | None:
    """Return what tells a file's every change, or None for one that is fresh, or locked by a writer."""
    if type(location) is not LocalPath or not os.path.isfile(location.text):
        return None
    try:
        file = location.open()  # On NFS, opening asks the server, and `stat` alone may not.
        status = os.fstat(file.descriptor)
    except OSError:
        return None
    try:
        fcntl.flock(file.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            return None
    if max(status.st_ctime_ns, status.st_mtime_ns) > settled:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _keys(candidates: Sequence[Candidate], kept: Kept) -> list[Hashable]:
    descriptions = {id(candidate.saved): candidate.saved for candidate in candidates}
    texts = {number: repr(description) for number, description in descriptions.items()}
    return [
        (str(location), argument, texts[id(saved)], identity)
        for (location, argument, _, saved), identity in zip(candidates, kept.identities, strict=True)
    ]


def _lasts(listing: StoreListing | None) -> bool:
    """Return whether a listing depends on its file alone. A missing filter or source may turn up later."""
    if listing is None:
        return True
    if listing.source.kind not in ONE_FILE_KINDS or listing.source.linked_files:
        return False
    specs = (array.spec for part in that_may_differ(listing.parts) for array in part.arrays)
    return not any(spec.elsewhere or (spec.problem and spec.storage != "pickled") for spec in specs)


def _name(subject: object) -> str:
    return hashlib.sha256(ascii((subject, TUNING, list(FORMATS))).encode()).hexdigest()[:32]


def _seal(name: str, file: io.BufferedIOBase) -> bytes:
    """Return what a file begins with if it is whole, under its own name, and was made by this very code."""
    files = Path(rlstats.__file__).parent.rglob("*.py")
    sources = sorted((str(file), file.stat().st_ctime_ns) for file in files)
    makers = ascii((rlstats.__version__, sources, sys.version, np.__version__, name)).encode()
    file.seek(_SEAL_BYTES)
    return hashlib.file_digest(file, lambda: hashlib.sha256(makers)).digest()


def _is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


@contextlib.contextmanager
def _private_folder() -> Iterator[int]:
    """Give the descriptor of the cache's folder. A pickle can run code, so nobody else may have access."""
    folder = os.open(cache_folder("listings"), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(folder):
            raise PermissionError
        yield folder
    finally:
        os.close(folder)


def _load(name: str) -> _Entries:
    with (
        contextlib.suppress(*_NO_CACHE),
        _private_folder() as folder,
        open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as file,
    ):
        if _is_private(file.fileno()) and file.read(_SEAL_BYTES) == _seal(name, file):
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            file.seek(_SEAL_BYTES)
            entries: _Entries = pickle.load(file)
            return entries
    return {}


def _store(name: str, entries: _Entries) -> None:
    cache_folder("listings").mkdir(0o700, parents=True, exist_ok=True)
    with _private_folder() as folder:
        draft = os.urandom(16).hex()  # If it is left behind, it makes room in its turn like any other file.
        try:
            with open(draft, "x+b", opener=functools.partial(os.open, mode=0o600, dir_fd=folder)) as file:
                file.seek(_SEAL_BYTES)
                pickle.dump(entries, file, 5)
                os.pwrite(file.fileno(), _seal(name, file), 0)
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:  # The disk may be full, and the command itself is yet to write.
            os.unlink(draft, dir_fd=folder)
        _keep_the_latest(folder, MOST_BYTES)


def _keep_the_latest(folder: int, room: int) -> None:
    """Keep the listings that were used most recently, as far as they fit in `room` bytes."""
    statuses = {entry.name: entry.stat() for entry in os.scandir(folder) if _NAME.fullmatch(entry.name)}
    for name in sorted(statuses, key=lambda name: -statuses[name].st_mtime_ns):
        if statuses[name].st_size >= room:
            os.unlink(name, dir_fd=folder)
        else:
            room -= statuses[name].st_size
