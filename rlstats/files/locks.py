"""Advisory locks, and what a file system says when it lacks a feature."""

from __future__ import annotations

import errno
import fcntl
import os
import weakref
from pathlib import Path

from rlstats.errors import log

# 524 is the kernel's own ENOTSUPP, which some Cray and NFS mounts let out.
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)


class Lock:
    """An advisory lock. It ends with `release`, with the last reference or with the process."""

    def __init__(self, path: Path, *, exclusive: bool, inherited: bool) -> None:
        """Wait for a shared lock, or take an exclusive one, which raises BlockingIOError if it is held.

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
            if error.errno not in UNSUPPORTED:
                self.release()
                raise
            self.enforced = False

    def is_current(self) -> bool:
        """Return whether the locked file is still at its path, and has not been removed or replaced."""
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


def warn_unless_enforced(lock: Lock, subject: object) -> None:
    if not lock.enforced:
        log.warning("the file system of %s has no locks: see to it that only one writer opens it", subject)
