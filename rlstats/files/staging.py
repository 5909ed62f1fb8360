"""Nothing unfinished looks finished: outputs are written beside their target, flushed and renamed.

Work happens in a hidden folder, `.NAME.rlstats-partial`, which no scan takes for data. A lock in it keeps a
second run away. Safety never rests on clean-up: a killed run leaves the folder behind, and the next run for
that output clears it or resumes from it.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, io_errors, log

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
    if owner == os.getpid():
        # Closing alone would leave the lock with the workers that a DataLoader has forked.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def warn_unless_enforced(lock: Lock, subject: object) -> None:
    if not lock.enforced:
        log.warning("the file system of %s has no locks: see to it that only one writer opens it", subject)


SUFFIX = ".rlstats-partial"
_NO_REPLACE, _EXCHANGE, _CURRENT_FOLDER = 1, 2, -100
_MOST_SINGLE_FLUSHES = 100


@dataclass(frozen=True)
class Stage:
    """The hidden `folder` in which the output `target` is made."""

    target: Path
    folder: Path

    @property
    def output(self) -> Path:
        """Create the file or folder here. Files put beside it (sidecars) are published beside the target."""
        return self.folder / "new" / self.target.name

    @property
    def scratch(self) -> Path:
        """A folder for checkpoints and other files that are never published."""
        return self.folder / "scratch"

    def require_space(self, needed: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if free < needed:
            raise RlstatsError(
                f"{self.target} needs about {needed / 1e6:,.1f} MB, but its disk has {free / 1e6:,.1f} MB "
                "free. Free some space or write elsewhere."
            )


@contextlib.contextmanager
def staged(
    target: Path,
    check: Callable[[Path], None],
    *,
    force: bool,
    resume: bool = False,
    keep_on: tuple[type[BaseException], ...] = (),
) -> Iterator[Stage]:
    """Publish `stage.output` as `target` if the block ends without an error. Use it through `GuardedOutput`.

    `check` refuses a place that may not be written. `resume` keeps what an earlier run left. Errors of a kind
    in `keep_on` leave the work for a later run to resume, if there is anything in `stage.scratch`.
    """
    check(target)
    start = os.fsencode(target.name)[:200].decode(errors="ignore")  # A name may have 255 bytes.
    stage = Stage(target, target.with_name(f".{start}{SUFFIX}"))
    with io_errors(f"write {target}"), contextlib.ExitStack() as stack:
        lock = _lock(stage)
        stack.callback(lock.release)
        _restore_displaced(stage)
        for part in (stage.output.parent, stage.scratch):
            if not resume:
                remove(part)
            part.mkdir(exist_ok=True)
        try:
            yield stage
            members = sorted(stage.output.parent.iterdir(), key=lambda member: member == stage.output)
            for member in members:
                check(target.with_name(member.name))
            flush(stage.output.parent)
            # After an exchange `new` holds the old output, which no checkpoint may vouch for.
            remove(stage.scratch)
            for member in members:
                _publish(member, target.with_name(member.name), stage, force)
            flush_path(target.parent)
        except BaseException as error:
            if not (isinstance(error, keep_on) and any(stage.scratch.glob("*"))):
                _restore_displaced(stage)
                _discard(stage, lock)
            raise
        _discard(stage, lock)


def _lock(stage: Stage) -> Lock:
    if stage.folder.is_symlink():
        raise RlstatsError(f"{stage.folder} is a link, where rlstats keeps unfinished work. Remove it.")
    stage.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        (stage.folder / "lock").touch()
        lock = Lock(stage.folder / "lock", exclusive=True, inherited=False)
        # The holder may have finished, and removed this file, between our open and our lock.
        if lock.is_current():
            warn_unless_enforced(lock, stage.target)
            return lock
    raise RlstatsError(f"another run is writing {stage.target}. Wait for it, or choose another output.")


def _discard(stage: Stage, lock: Lock) -> None:
    with contextlib.suppress(OSError):
        for part in (stage.scratch, stage.output.parent, stage.folder / "old"):
            remove(part)
        # On NFS and FUSE a file that is unlinked while open lingers, and its folder with it.
        lock.release()
        if os.listdir(stage.folder) == ["lock"]:  # Or else another run has begun here.
            (stage.folder / "lock").unlink()
            stage.folder.rmdir()


def _publish(source: Path, target: Path, stage: Stage, force: bool) -> None:
    if not force or not os.path.lexists(target):
        if not _rename_with(source, target, _NO_REPLACE):
            os.rename(source, target)
    elif not source.is_dir() and not target.is_dir():
        os.replace(source, target)
    elif not _rename_with(source, target, _EXCHANGE):
        os.rename(target, stage.folder / "old")
        os.rename(source, target)


def _restore_displaced(stage: Stage) -> None:
    """Put an old output back.

    Without an atomic exchange, a run can die between moving it away and renaming.
    """
    old = stage.folder / "old"
    if os.path.lexists(old) and not os.path.lexists(stage.target):
        os.rename(old, stage.target)
    remove(old)


def _rename_with(source: Path, target: Path, flag: int) -> bool:
    """Call Linux's renameat2. Return False where the system or the file system lacks it."""
    names = _CURRENT_FOLDER, os.fsencode(source), _CURRENT_FOLDER, os.fsencode(target)
    return _call_linux("renameat2", *names, flag)


def _call_linux(name: str, *arguments: object) -> bool:
    """Call a function of the C library that Python does not offer. Return False if it is not to be had."""
    if (function := getattr(ctypes.CDLL(None, use_errno=True), name, None)) is None:
        return False
    code = ctypes.get_errno() if function(*arguments) else 0
    if code not in (0, errno.EPERM, *UNSUPPORTED):  # A sandbox denies the calls that it does not know.
        raise OSError(code, os.strerror(code))
    return not code


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(folder: Path) -> None:
    """Put every file under `folder` on the disk."""
    walk = os.walk(folder, topdown=False)
    paths = [os.path.join(parent, name) for parent, _, names in walk for name in (*names, "")]
    if not flushed_at_once(folder, len(paths)):
        for path in itertools.filterfalse(os.path.islink, paths):
            flush_path(path)


def flushed_at_once(folder: Path, files: int) -> bool:
    """If there are many files, flush their whole file system with one call. Return whether that was done."""
    if files <= _MOST_SINGLE_FLUSHES:
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return _call_linux("syncfs", descriptor)
    finally:
        os.close(descriptor)


def flush_path(path: PathLike) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:  # Some file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
