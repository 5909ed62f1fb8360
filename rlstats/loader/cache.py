"""The decoded tables on disk: a folder for each list of datasets, shared by all processes and runs.

A table is `VERSION-RECIPE.table`. VERSION changes with the datasets' files, and RECIPE with what is taken
from them, so a name never stands for other bytes. It is a sparse file, which gains episodes as selections
need them. The folder's lock spares repeated work. A table's own shared lock lasts while it is mapped, and
keeps it from being removed to make room.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import mmap
import os
import re
import resource
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rlstats.aliases import Ints
from rlstats.errors import RlstatsError, UsageError, io_errors, log, some
from rlstats.files.places import cache_folder
from rlstats.files.staging import Lock
from rlstats.parallel.job import parse_size

_ABOUT, _LOCK, _TABLE, _PARTIAL = "about.json", "lock", ".table", ".partial"
_FOLDER_NAME = re.compile("[0-9a-f]{24}")
_POLL_SECONDS = 0.05
_MADV_POPULATE_READ = 22  # Python has no name for it.
# Frames can be decoded again, so they leave this much of the disk to others.
_SPARE_DISK_BYTES, _SPARE_SHARE_OF_DISK = 2 << 30, 0.05
_USUAL_LIMIT, _USUAL_SHARE_OF_DISK = 50 * 10**9, 0.25


class NoRoom(RlstatsError):
    """The cache cannot be written."""


class CacheEntry(NamedTuple):
    path: str
    datasets: list[str]
    tables: int
    bytes: int
    last_used: float
    """The time of the last use, in seconds since 1970."""


def cache_home() -> Path:
    return cache_folder("decoded")


def cache_limit() -> int:
    """Return the bytes beyond which tables that are not in use are removed."""
    if text := os.environ.get("RLSTATS_CACHE_LIMIT"):
        try:
            return 0 if text == "0" else parse_size(text)
        except UsageError:
            raise UsageError(
                f"RLSTATS_CACHE_LIMIT must be a size from 1MB, as in 20GB, or 0, not {text!r}."
            ) from None
    nearest = next(folder for folder in (cache_home(), *cache_home().parents) if os.path.exists(folder))
    return min(_USUAL_LIMIT, int(shutil.disk_usage(nearest).total * _USUAL_SHARE_OF_DISK))


class CacheFolder:
    """The cached tables of one list of datasets."""

    def __init__(self, name: str, version: str, datasets: list[str]) -> None:
        self.path, self._version, self._datasets = cache_home() / name, version, datasets
        self.limit = cache_limit()

    def find(self, recipe: str, size: int) -> mmap.mmap | None:
        """Map a table, if it exists with this size, and mark it as used."""
        try:
            with self._table(recipe).open("rb") as file:
                if os.fstat(file.fileno()).st_size != size:
                    return None
                pages = _mapped(file.fileno())
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        with contextlib.suppress(OSError):  # The cache may be another user's.
            os.utime(self.path / _ABOUT)
            os.utime(self._table(recipe))
        return pages

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Wait for any other builder, then drop what is outdated."""
        with self._writing():
            while not (lock := _try_lock(self.path)):
                time.sleep(_POLL_SECONDS)
            try:
                for file in _tables_in(self.path):
                    if not file.name.startswith(self._version):
                        file.unlink(missing_ok=True)
                (self.path / _ABOUT).write_text(json.dumps({"datasets": self._datasets}))
                yield
            finally:
                lock.release()

    @contextlib.contextmanager
    def adding(self, descriptor: int, needed: int) -> Iterator[None]:
        """Make room for more bytes in an open table, within the limit. Raises `NoRoom`.

        The block holds a lock on the whole cache, so that no other process or thread takes the same room.
        """
        with self._writing(), contextlib.ExitStack() as stack:
            if not os.fstat(descriptor).st_nlink:
                raise self._no_room("was removed")
            stack.callback(os.close, home := os.open(self.path.parent, os.O_RDONLY))
            with contextlib.suppress(OSError):  # The file system may have no locks on folders.
                fcntl.flock(home, fcntl.LOCK_EX)
            disk = shutil.disk_usage(self.path)
            spare = min(_SPARE_DISK_BYTES, int(disk.total * _SPARE_SHARE_OF_DISK))
            if not self.limit or not self.make_room(needed, spare):
                raise NoRoom(
                    f"the cache has reached its limit of {self.limit / 1e6:,.0f} MB. For more speed, raise "
                    "RLSTATS_CACHE_LIMIT, or make the frames smaller with resize."
                )
            yield

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._no_room(f"cannot be written ({error.strerror or error})") from error

    def make_room(self, needed: int, spare: int = 0) -> bool:
        """Remove tables that nobody has open, least recently used first, to fit the limit and the disk.

        Return whether `needed` bytes now fit the limit. `spare` bytes of the disk count as taken.
        """
        tables = {file: status for folder in _folders() for file, status in _statuses(folder).items()}
        free = max(shutil.disk_usage(self.path).free - spare, 0)
        if (excess := needed - min(free, self.limit - sum(map(_bytes, tables.values())))) <= 0:
            return True
        idle = sorted(filter(_is_idle, tables), key=lambda file: tables[file].st_mtime_ns)
        if (most := free + sum(_bytes(tables[file]) for file in idle)) < needed:
            raise self._no_room(f"needs {needed / 1e6:,.1f} MB, but its disk has {most / 1e6:,.1f} MB free")
        for file in idle if needed else ():
            with contextlib.suppress(OSError):  # It may be another user's.
                if excess > 0 and _is_idle(file):
                    file.unlink()
                    excess -= _bytes(tables[file])
                    _remove(file.parent, with_tables=False)
        return excess <= 0

    @contextlib.contextmanager
    def extending(self, recipe: str, size: int) -> Iterator[tuple[int, mmap.mmap]]:
        """Give a descriptor to write to the table, and its pages. A new one is all zeros."""
        path = self._table(recipe)
        is_new = not path.exists() or path.stat().st_size != size
        if is_new:
            path.unlink(missing_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.ftruncate(descriptor, size)
            yield descriptor, _mapped(descriptor)
        except BaseException:
            if is_new:
                path.unlink(missing_ok=True)
            raise
        finally:
            os.close(descriptor)

    def _table(self, recipe: str) -> Path:
        return self.path / f"{self._version}-{recipe}{_TABLE}"

    def _no_room(self, cause: str) -> NoRoom:
        return NoRoom(
            f"the decoded cache of {some(self._datasets, 2)} in {self.path.parent} {cause}. Set "
            "RLSTATS_CACHE_DIR to another folder, free space with `rlstats cache --clear`, or load fewer "
            "keys or episodes."
        )


def _mapped(descriptor: int) -> mmap.mmap:
    """Map a table under a shared lock, which lasts since the map keeps a duplicate of the descriptor."""
    with contextlib.suppress(OSError):  # The file system may have no locks.
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def use_huge_pages(pages: mmap.mmap, starts: Iterable[int] = ()) -> None:
    """Ask Linux to hold a table in huge pages, which are a fifth quicker to reach at random.

    That counts for whatever it reads from now on. It reads the `starts` at once, ahead of a write to them.
    """
    with contextlib.suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
        for start in starts:
            pages.madvise(_MADV_POPULATE_READ, start - start % mmap.PAGESIZE, mmap.PAGESIZE)


class ReadAhead:
    """Asks the system for many parts of mapped tables at once, which is far quicker than fault by fault."""

    _blocks_read = -1

    def is_needed(self) -> bool:
        """Return whether this process has had to read from the disk since the last call."""
        before, self._blocks_read = self._blocks_read, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        return before != self._blocks_read

    def request(self, pages: mmap.mmap, starts: Ints, size: int) -> None:
        for start in starts.tolist():
            spare = start % mmap.PAGESIZE
            pages.madvise(mmap.MADV_WILLNEED, start - spare, spare + size)


def _is_idle(table: Path) -> bool:
    try:
        Lock(table, exclusive=True, inherited=False).release()
    except OSError:
        return False
    return True


def _try_lock(folder: Path) -> Lock | None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / _LOCK).touch()
        lock = Lock(folder / _LOCK, exclusive=True, inherited=False)
    except (BlockingIOError, FileNotFoundError):
        return None
    return lock if lock.is_current() else None  # The folder may have been cleared meanwhile.


def list_caches() -> list[CacheEntry]:
    """Return the folders of the cache, the most recently used first."""
    entries = []
    for folder in _folders():
        datasets, used = [], 0.0
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            used = (folder / _ABOUT).stat().st_mtime
            datasets = [str(name) for name in json.loads((folder / _ABOUT).read_bytes())["datasets"]]
        sizes = {file: _bytes(status) for file, status in _statuses(folder).items()}
        if sizes or used:
            tables = sum(file.suffix == _TABLE for file in sizes)
            entries.append(CacheEntry(str(folder), datasets, tables, sum(sizes.values()), used))
    return sorted(entries, key=lambda entry: -entry.last_used)


def clear_caches() -> list[CacheEntry]:
    """Remove the caches, and return those removed. A running loader goes on, as its files stay mapped."""
    removed = []
    for entry in list_caches():
        with io_errors(f"remove {entry.path}"):
            if _remove(Path(entry.path), with_tables=True):
                removed.append(entry)
            else:
                log.warning("the cache of %s is being written, and is kept", some(entry.datasets, 2))
    return removed


def _remove(folder: Path, with_tables: bool) -> bool:
    """Remove a folder if it is empty, or with its tables. Return False if someone is building in it."""
    if not (lock := _try_lock(folder)):
        return False
    if with_tables or not _tables_in(folder):
        for file in (*_tables_in(folder), folder / _ABOUT, folder / _LOCK):
            file.unlink(missing_ok=True)
    lock.release()
    with contextlib.suppress(OSError):
        folder.rmdir()
    return True


def _folders() -> list[Path]:
    return [
        one for one in cache_home().glob("*") if _FOLDER_NAME.fullmatch(one.name) and not one.is_symlink()
    ]


def _tables_in(folder: Path) -> list[Path]:
    """Return the tables, and any partial one that a killed build of an earlier release has left."""
    return [*folder.glob(f"*{_TABLE}"), *folder.glob(f"*{_PARTIAL}")]


def _statuses(folder: Path) -> dict[Path, os.stat_result]:
    statuses = {}
    for file in _tables_in(folder):
        with contextlib.suppress(FileNotFoundError):
            statuses[file] = file.stat()
    return statuses


def _bytes(status: os.stat_result) -> int:
    """Return the space that a file takes, without the holes of a sparse one."""
    return min(status.st_size, 512 * status.st_blocks)
