"""Small datasets and indices, and faults injected into real system calls."""

import contextlib
import errno
import json
import os
import signal
import sys
import threading
import warnings
import zlib
from pathlib import Path

import h5py
import numpy as np

from rlstats.index.build import build_index
from rlstats.index.priority_index import PriorityIndex
from rlstats_cli.main import run


def write_d4rl(path, lengths, *, terminal=(), **fields):
    """Episodes end by timeout, except those in `terminal`. Observations and actions count the rows."""
    ends = np.cumsum(lengths)
    rows = np.arange(ends[-1])
    terminals = np.isin(rows, ends[list(terminal)] - 1)
    defaults = {
        "observations": np.stack([rows, -rows], 1).astype(np.float32),
        "actions": rows[:, None].astype(np.float32),
        "rewards": np.zeros(len(rows), np.float32),
        "terminals": terminals,
        "timeouts": np.isin(rows, ends - 1) & ~terminals,
    }
    with h5py.File(path, "w") as file:
        for name, values in (defaults | fields).items():
            if values is not None:
                file[name] = values
    return path


def write_episodes(path, lengths, **fields):
    """As Minari does: a group an episode, with one more observation, which here is all -1."""
    rows = int(np.sum(lengths))
    defaults = dict.fromkeys(["observations", "actions", "rewards"], np.zeros(rows))
    defaults |= dict.fromkeys(["terminations", "truncations"], np.zeros(rows, bool))
    with h5py.File(path, "w") as file:
        for name, values in (defaults | fields).items():
            for number, part in enumerate(np.split(values, np.cumsum(lengths)[:-1])):
                final = [np.full_like(part[:1], -1)] if name == "observations" else []
                file[f"episode_{number}/{name}"] = np.concatenate([part, *final])
    return path


def make_index(folder, priorities, lengths=None, **options):
    """An index of these priorities, by default with alpha 1 and no epsilon."""
    dataset = write_d4rl(folder / "data.h5", lengths or [len(priorities)], score=np.array(priorities, float))
    path = folder / "data.index"
    build_index(dataset, path, by="field:score", **{"alpha": 1, "epsilon": 0, "workers": 1} | options).close()
    return path


def probabilities(path):
    with PriorityIndex.open(path) as index:
        return index.probabilities()


def normalized(values):
    return np.asarray(values, float) / np.sum(values)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def rewrite(path, document):
    """index.json as a faulty program would write it: wrong, but with a valid checksum."""
    document = {key: value for key, value in document.items() if key != "crc32"}
    crc = zlib.crc32(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())
    (path / "index.json").write_text(json.dumps(document | {"crc32": crc}))


def cli(*arguments):
    """Run a command in this process, and return its exit status."""
    return run([str(argument) for argument in arguments])


STEPS = {"write", "pwrite", "posix_fallocate", "ftruncate", "flush", "fsync", "rename", "replace", "unlink"}
STEPS |= {"mkdir", "rmdir"}
FAULTS = {
    "io-error": lambda: OSError(errno.EIO, "Input/output error"),
    "ctrl-c": KeyboardInterrupt,
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


def fsync(descriptor):
    """Stand in for `os.fsync`, whose wait for the disk takes most of a test's time and shows it nothing."""
    os.fstat(descriptor)


def _is_a_system_call(function):
    owner = function.__self__
    files = "BufferedWriter", "BufferedRandom", "FileIO", "mmap"
    return owner is sys.modules["posix"] or type(owner).__name__ in files


@contextlib.contextmanager
def fault_at(step, fault):
    """Strike just before the write, flush, rename or removal with this number. Yields the steps reached."""
    reached = []

    def watch(frame, event, function):
        # This runs for every call, so it leaves as early as it can.
        if event == "c_call":
            if (name := function.__name__) not in STEPS or not _is_a_system_call(function):
                return
        # renameat2 is called through ctypes, and `fsync` above stands in for the system call.
        elif event != "call" or (name := frame.f_code.co_name) not in ("_rename_with", "fsync"):
            return
        reached.append(name)
        if len(reached) - 1 == step:
            raise FAULTS[fault]()

    sys.setprofile(watch)
    threading.setprofile(watch)
    try:
        yield reached
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def fork(action):
    """Run `action` in a child, which exits with what it returns, or with 99 if it raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        status = 99
        try:
            status = action() or 0
        finally:
            os._exit(status)
    return child


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
