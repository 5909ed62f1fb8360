"""Share work that is bound by the interpreter, such as opening many small HDF5 objects, among processes.

They are fresh interpreters: forking is unsafe beside threads and MPI, and `multiprocessing` would run the
caller's script again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from rlstats.parallel.launch import without_launcher

if TYPE_CHECKING:
    import subprocess

T = TypeVar("T")
R = TypeVar("R")

_CHILD = """
import gc, os, pickle, sys
gc.disable()
sys.path[:] = pickle.load(sys.stdin.buffer)
work, items = pickle.load(sys.stdin.buffer)
pickle.dump([work(item) for item in items], sys.stdout.buffer, 5)
sys.stdout.flush()
os._exit(0)
"""


def map_in_processes(
    work: Callable[[T], R], items: Sequence[T], count: int, between: Callable[[], object]
) -> list[R]:
    """This process takes the first of `count` shares, and calls `between` after each of its items."""
    shares = [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]
    results: list[R] = []
    with contextlib.ExitStack() as stack:
        children = [None, *(_start(stack, work, share) for share in shares[1:])]
        for share, child in zip(shares, children, strict=True):
            answer = _answer(child, between) if child else None
            if answer:
                results += pickle.loads(answer)
                continue
            # Also the share of a child that failed: doing it here raises its error in the usual way.
            for item in share:
                results.append(work(item))
                between()
    return results


def _start(stack: contextlib.ExitStack, work: object, share: object) -> subprocess.Popen[bytes] | None:
    import subprocess
    import tempfile

    try:
        # Through a file, since a pipe would hold this process up until the child had started.
        with tempfile.TemporaryFile() as order:
            order.write(pickle.dumps(sys.path) + pickle.dumps((work, share)))
            order.seek(0)
            environment = without_launcher(os.environ) | {"OPENBLAS_NUM_THREADS": "1"}
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD],
                stdin=order,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
    except OSError:
        return None
    stack.enter_context(child)
    stack.callback(child.kill)
    return child


def _answer(child: subprocess.Popen[bytes], between: Callable[[], object]) -> bytes | None:
    import subprocess

    while True:
        try:
            output = child.communicate(timeout=0.2)[0]
        except subprocess.TimeoutExpired:
            between()
        else:
            return None if child.returncode else output
