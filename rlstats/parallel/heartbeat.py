"""Notice a rank that can no longer be reached. MPI itself would wait for it for ever."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from rlstats.errors import UsageError, log

TIMEOUT_VARIABLE = "RLSTATS_MPI_TIMEOUT"
_USUAL_TIMEOUT, _LONGEST_BEAT = "120", 3.0
_FEWEST_BEATS = 20
# When a rank ends, MPICH's launcher waits to hear from every host, even one that is cut off. A command that
# it does not know makes it stop all ranks and exit at once. Before that, it needs time to print our message.
HANG_UP, LAST_WORDS_SECONDS = b"cmd=rlstats_gives_up\n", 0.5


def timeout_seconds() -> float:
    """Return how long a rank may be absent or silent before the job ends."""
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip() or _USUAL_TIMEOUT
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise UsageError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, not {text!r}.")
    return float(text)


def never_arrived(seconds: float) -> str:
    return (
        f"not all ranks have arrived after {seconds:g} seconds. Check that every host is reachable and runs "
        f"the same command. If they are only slow to start, raise {TIMEOUT_VARIABLE}."
    )


def line_to_hydra() -> int | None:
    """Return the descriptor on which this rank talks to MPICH's launcher, if that has started it."""
    return int(os.environ["PMI_FD"]) if {"PMI_FD", "MPI_LOCALNRANKS"} <= os.environ.keys() else None


def give_up(message: str, status: int = 1) -> NoReturn:
    """End this process, and so the job. MPI_Abort would wait for an answer over a link that may be dead."""
    log.error("%s", message)
    if (line := line_to_hydra()) is not None:
        time.sleep(LAST_WORDS_SECONDS)
        with contextlib.suppress(OSError):
            os.write(line, HANG_UP)
    os._exit(status)


class Heartbeat:
    """The root and each other rank tell one another that they are there, however busy they are.

    Both sides of a cut link give up, so no rank goes on writing to an output that a later job resumes.
    """

    def __init__(self, comm: Any, tag: int, ranks: Sequence[int]) -> None:
        """`ranks` are those to listen for. Unless there are none, MPI must allow calls from any thread."""
        self._comm, self._tag, self._ranks, self._timeout = comm, tag, ranks, timeout_seconds()
        self.hosts: list[str] = []
        """Of all ranks, once they are known."""
        self._beats = max(_FEWEST_BEATS, math.ceil(self._timeout / _LONGEST_BEAT))
        self._interval = self._timeout / self._beats
        # The root ends the job, so it gives up last, when those that are cut off have stopped writing.
        self._beats += 3 * (comm.Get_rank() == 0)
        self._missed = dict.fromkeys(ranks, 0)
        self._sending: list[Any] = []
        self._parted: set[int] = set()
        self._leaving, self._left = threading.Event(), threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        """Return once the ranks that this one listens for have closed too, so that no beat is left over."""
        self._leaving.set()
        self._beating.join()
        self._left.set()

    def _beat(self) -> None:
        while not self._leaving.wait(self._interval):
            self._send(is_last=False)
            self._listen()
        self._send(is_last=True)
        while self._sending or len(self._parted) < len(self._ranks):
            self._listen()
            time.sleep(1e-3)

    def _send(self, is_last: bool) -> None:
        self._sending += [self._comm.isend(is_last, rank, self._tag) for rank in self._ranks]

    def _listen(self) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        for rank in self._ranks:
            while rank not in self._parted and (message := self._comm.improbe(rank, self._tag)):
                self._missed[rank] = 0
                if message.recv():
                    self._parted.add(rank)

    def _watch(self) -> None:
        """Apart from `_beat`, which a dead link may block. It counts beats, so a suspension costs no time."""
        while not self._left.wait(self._interval):
            for rank in set(self._ranks) - self._parted:
                self._missed[rank] += 1
                if self._missed[rank] > self._beats:
                    host = f" on {self.hosts[rank]}" if self.hosts else ""
                    give_up(
                        f"rank {rank}{host} has been silent for {self._timeout:g} seconds "
                        f"({TIMEOUT_VARIABLE}). Check that host and the network, and run again. `fit` and "
                        "`apply` carry on with --resume."
                    )
