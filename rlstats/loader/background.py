"""The threads that decode frames ahead of the training loop. All loaders of a process share them.

Python's own pool would finish every queued task before the program could exit.
"""

from __future__ import annotations

import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

from rlstats.files.threads import STOP, stop_if_asked
from rlstats.loader.workers import torch_data
from rlstats.parallel.team import Team

T = TypeVar("T")
_unfinished: dict[Future[Any], threading.Event] = {}


def thread_count() -> int:
    """Return the cores of this process. A DataLoader's workers share them out."""
    data = torch_data()
    worker = data and data.get_worker_info()
    return max(1, Team().cores() // (worker.num_workers if worker else 1))


class Background(Generic[T]):
    """Runs tasks on the threads, and then `finish`. Calling it waits for that result, or raises the error.

    The work stops once nothing refers to this object.
    """

    def __init__(self, tasks: Iterable[Callable[[], object]], finish: Callable[[], T]) -> None:
        abandoned = threading.Event()
        weakref.finalize(self, abandoned.set)
        futures = [_submit(task, abandoned) for task in tasks]

        def after_the_tasks() -> T:
            for future in futures:
                future.result()
            return finish()

        self._result = _submit(after_the_tasks, abandoned)

    def __call__(self) -> T:
        return self._result.result()


def wait_for_threads() -> None:
    """Wait until the threads are idle. A fork would otherwise copy the locks that they hold."""
    wait(list(_unfinished))


def stop_threads() -> None:
    """End all work. The program must not close its files and libraries while a thread uses them."""
    for abandoned in list(_unfinished.values()):
        abandoned.set()
    wait_for_threads()


def _submit(task: Callable[[], T], abandoned: threading.Event) -> Future[T]:
    future: Future[T] = Future()
    _unfinished[future] = abandoned
    _queue(os.getpid()).put(functools.partial(_run, task, future))
    return future


def _run(task: Callable[[], T], future: Future[T]) -> None:
    STOP.set(_unfinished[future])
    try:
        stop_if_asked()
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)
    del _unfinished[future]


@functools.cache
def _queue(process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """Start the threads of a process. There is a spare one, since the last task of a batch mostly waits."""
    tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    for _ in range(thread_count() + 1):
        threading.Thread(target=serve, name="rlstats-frames", daemon=True).start()
    return tasks


os.register_at_fork(after_in_child=_unfinished.clear)
