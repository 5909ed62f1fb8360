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
from typing import TYPE_CHECKING, Any, TypeVar

from rlstats.parallel.launch import without_launcher

if TYPE_CHECKING:
    import subprocess

T = TypeVar("T")
R = TypeVar("R")

_CHILD = """
import gc, os, pickle, sys
gc.disable()
sys.path[:] = pickle.load(sys.stdin.buffer)
work, shares, tickets = pickle.load(sys.stdin.buffer)
taken = (ticket[0] for ticket in iter(lambda: os.read(tickets, 1), b""))
pickle.dump({n: [work(item) for item in pickle.loads(shares[n])] for n in taken}, sys.stdout.buffer, 5)
sys.stdout.flush()
os._exit(0)
"""
_MOST_SHARES = 256


def map_in_processes(
    work: Callable[[T], R], items: Sequence[T], count: int, between: Callable[[], object]
) -> list[R]:
    """This process is one of `count`, and calls `between` after each of its items.

    Each takes the next share by reading its number from a pipe, so nobody waits for a child to start.
    """

    def do(share: Sequence[T]) -> list[R]:
        return [(work(item), between())[0] for item in share]

    if count < 2:
        return do(items)
    total = min(len(items), _MOST_SHARES)
    shares = [items[len(items) * i // total : len(items) * (i + 1) // total] for i in range(total)]
    done: dict[int, list[R]] = {}
    failures: dict[int, Exception] = {}
    with contextlib.ExitStack() as stack:
        tickets, inlet = os.pipe()
        stack.callback(os.close, tickets)
        with open(inlet, "wb") as pipe:
            pipe.write(bytes(range(total)))
        order = pickle.dumps(sys.path) + pickle.dumps((work, [*map(pickle.dumps, shares)], tickets))
        children = [_start(stack, order, tickets) for _ in range(count - 1)]
        while ticket := os.read(tickets, 1):
            try:
                done[ticket[0]] = do(shares[ticket[0]])
            except Exception as error:  # An earlier share may fail too, and its error comes first.
                failures[ticket[0]] = error
                os.read(tickets, total)
        for child in filter(None, children):
            if any(number not in done for number in range(min(failures, default=total))):
                done |= _answer(child, between)
    results: list[R] = []
    for number, share in enumerate(shares):
        if number in failures:
            raise failures[number]
        # The shares of a child that failed are missing. Doing them here raises its error in the usual way.
        results += done[number] if number in done else do(share)
    return results


def _start(stack: contextlib.ExitStack, order: bytes, tickets: int) -> subprocess.Popen[bytes] | None:
    import subprocess
    import tempfile

    try:
        # Through a file, since a pipe would hold this process up until the child had started.
        with tempfile.TemporaryFile() as file:
            file.write(order)
            file.seek(0)
            environment = without_launcher(os.environ) | {"OPENBLAS_NUM_THREADS": "1"}
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD],
                stdin=file,
                pass_fds=[tickets],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
    except OSError:
        return None
    stack.enter_context(child)
    stack.callback(child.kill)
    return child


def _answer(child: subprocess.Popen[bytes], between: Callable[[], object]) -> dict[int, Any]:
    import subprocess

    while True:
        try:
            output = child.communicate(timeout=0.2)[0]
        except subprocess.TimeoutExpired:
            between()
        else:
            return {} if child.returncode else dict(pickle.loads(output))
