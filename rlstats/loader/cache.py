"""The decoded tables on disk: a folder for each list of datasets, shared by all processes and runs.

A table is `VERSION-RECIPE.table`. VERSION changes with the datasets' files, and RECIPE with what is taken
from them, so a name never stands for other bytes. A table gets its name by a rename, once it is whole and
flushed.
The folder's lock only spares repeated work.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rlstats.errors import RlstatsError, io_errors, log, some
from rlstats.files.locks import Lock
from rlstats.files.places import cache_folder
from rlstats.files.staging import flush_one

_ABOUT, _LOCK, _TABLE, _PARTIAL = "about.json", "lock", ".table", ".partial"
_FOLDER_NAME = re.compile("[0-9a-f]{24}")
_POLL_SECONDS = 0.05


class NoRoom(RlstatsError):
    """The cache cannot be written."""


class CacheEntry(NamedTuple):
    path: str
    datasets: list[str]
    tables: int
    bytes: int
    last_used: float
    """In seconds since 1970."""


def cache_home() -> Path:
    return cache_folder("decoded")


class CacheFolder:
    def __init__(self, name: str, version: str, datasets: list[str]) -> None:
        self.path, self._version, self._datasets = cache_home() / name, version, datasets

    def find(self, recipe: str, size: int) -> mmap.mmap | None:
        try:
            with self._table(recipe).open("rb") as file:
                if os.fstat(file.fileno()).st_size != size:
                    return None
                pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        with contextlib.suppress(OSError):  # The cache may be another user's.
            os.utime(self.path / _ABOUT)
        return pages

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Wait for any other builder, then drop what is outdated."""
        try:
            while not (lock := _try_lock(self.path)):
                time.sleep(_POLL_SECONDS)
            try:
                for file in self.path.iterdir():
                    outdated = file.suffix == _TABLE and not file.name.startswith(self._version)
                    if outdated or (file.suffix == _PARTIAL and lock.enforced):
                        file.unlink(missing_ok=True)
                (self.path / _ABOUT).write_text(json.dumps({"datasets": self._datasets}))
                yield
            finally:
                lock.release()
        except OSError as error:
            raise self._no_room(f"cannot be written ({error.strerror or error})") from error

    def require_space(self, needed: int) -> None:
        free = shutil.disk_usage(self.path).free
        if free < needed:
            raise self._no_room(f"needs {needed / 1e6:,.1f} MB, but its disk has {free / 1e6:,.1f} MB free")

    @contextlib.contextmanager
    def new_table(self, recipe: str) -> Iterator[int]:
        """A descriptor to write to. The table appears if the block ends without an error."""
        draft = self.path / f"{os.urandom(8).hex()}{_PARTIAL}"
        try:
            with draft.open("xb", buffering=0) as file:
                yield file.fileno()
            flush_one(draft)
            draft.replace(self._table(recipe))
        finally:
            draft.unlink(missing_ok=True)

    def _table(self, recipe: str) -> Path:
        return self.path / f"{self._version}-{recipe}{_TABLE}"

    def _no_room(self, cause: str) -> NoRoom:
        return NoRoom(
            f"the decoded cache of {some(self._datasets, 2)} in {self.path.parent} {cause}. Set "
            "RLSTATS_CACHE_DIR to another folder, free space with `rlstats cache --clear`, or load fewer "
            "keys or episodes."
        )


def _try_lock(folder: Path) -> Lock | None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / _LOCK).touch()
        lock = Lock(folder / _LOCK, exclusive=True, inherited=False)
    except (BlockingIOError, FileNotFoundError):
        return None
    return lock if lock.is_current() else None  # The folder may have been cleared meanwhile.


def list_caches() -> list[CacheEntry]:
    """The most recently used first."""
    entries = []
    for folder in cache_home().glob("*"):
        if not _FOLDER_NAME.fullmatch(folder.name) or folder.is_symlink() or not folder.is_dir():
            continue
        datasets, used, sizes = [], 0.0, {}
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            used = (folder / _ABOUT).stat().st_mtime
            datasets = [str(name) for name in json.loads((folder / _ABOUT).read_bytes())["datasets"]]
        for file in _tables_in(folder):
            with contextlib.suppress(FileNotFoundError):
                sizes[file] = file.stat().st_size
        if sizes or used:
            tables = sum(file.suffix == _TABLE for file in sizes)
            entries.append(CacheEntry(str(folder), datasets, tables, sum(sizes.values()), used))
    return sorted(entries, key=lambda entry: -entry.last_used)


def clear_caches() -> list[CacheEntry]:
    """Returns those that were removed. A loader that has one open goes on, as its files stay mapped."""
    removed = []
    for entry in list_caches():
        folder = Path(entry.path)
        with io_errors(f"remove {folder}"):
            if not (lock := _try_lock(folder)):
                log.warning("the cache of %s is being written, and is kept", some(entry.datasets, 2))
                continue
            for file in (*_tables_in(folder), folder / _ABOUT):
                file.unlink(missing_ok=True)
            lock.release()
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
            folder.rmdir()
        removed.append(entry)
    return removed


def _tables_in(folder: Path) -> list[Path]:
    return [*folder.glob(f"*{_TABLE}"), *folder.glob(f"*{_PARTIAL}")]
