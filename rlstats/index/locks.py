"""Who has an index open. The locks sit on its own arrays, so a read-only folder needs no file made in it."""

from __future__ import annotations

import errno
import fcntl
import os
import weakref
from pathlib import Path

from rlstats.errors import RlstatsError, log
from rlstats.index.arrays import EPISODES, LEAVES

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    """An advisory lock. It ends with `release`, with the last reference or with the process."""

    def __init__(self, path: Path, *, exclusive: bool, inherited: bool) -> None:
        """A shared lock is waited for; an exclusive one raises BlockingIOError if it is taken.

        A lock that is `inherited` also lasts while any process forked from this one lives.
        """
        self._path = path
        # NFS grants an exclusive lock only on a file that is open for writing.
        self._descriptor = os.open(path, os.O_RDWR if exclusive else os.O_RDONLY)
        self.release = weakref.finalize(self, _release, self._descriptor, None if inherited else os.getpid())
        self.enforced = True
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                self.release()
                raise
            self.enforced = False

    def is_current(self) -> bool:
        """False once a new build has taken the folder's place."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except FileNotFoundError:
            return False


def _release(descriptor: int, owner: int | None) -> None:
    try:
        if owner == os.getpid():
            # Closing alone would leave the lock with the workers that a DataLoader has forked.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError:
        pass
    os.close(descriptor)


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
    if not lock.enforced:
        log.warning("the file system of %s has no locks: see to it that only one writer opens it", folder)
    return lock
