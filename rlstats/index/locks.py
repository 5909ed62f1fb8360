"""Who has an index open. The locks sit on its own arrays, so a read-only folder needs no file made in it."""

from __future__ import annotations

from pathlib import Path

from rlstats.errors import RlstatsError
from rlstats.files.locks import Lock, warn_unless_enforced
from rlstats.index.arrays import EPISODES, LEAVES


def as_reader(folder: Path) -> Lock:
    """While any is held, the trees' files do not change."""
    return Lock(folder / LEAVES, exclusive=False, inherited=True)


def without_readers(folder: Path) -> Lock | None:
    """Keep new readers waiting, if it is certain that there are none now."""
    try:
        lock = Lock(folder / LEAVES, exclusive=True, inherited=False)
    except BlockingIOError:
        return None
    return lock if lock.enforced else None


def as_writer(folder: Path) -> Lock:
    try:
        lock = Lock(folder / EPISODES, exclusive=True, inherited=False)
    except BlockingIOError:
        raise RlstatsError(
            f"another writer has the index {folder} open. Wait for it to finish or close it; reading is "
            "possible meanwhile."
        ) from None
    warn_unless_enforced(lock, folder)
    return lock
