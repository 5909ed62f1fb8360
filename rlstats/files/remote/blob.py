"""Read any range of a remote file, with requests made ahead of the reader.

A file is fetched in extents, each of which is one request. Their bytes wait in the spool: one temporary file
of bounded size, in which the newest displace the oldest. An extent that no one will read again gives its room
to a later one, since fresh pages of a file take far longer to get than to fill.
"""

from __future__ import annotations

import bisect
import collections
import functools
import math
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Bytes
from rlstats.errors import RlstatsError, explain_os_error, log
from rlstats.files.location import Blob, OnDisk, read_exactly
from rlstats.files.remote.faults import TransferError, refuse_forked, setting
from rlstats.files.threads import READS_ONCE, stop_if_asked

_USUAL_BYTES, _LEAST_BYTES = 4 << 30, 32 << 20


class Spool:
    """A ring buffer in a temporary file. It is safe under threads.

    A position counts all bytes that were ever reserved, so its age tells whether it has been written over.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        capacity = capacity or min(_USUAL_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self.capacity = max(capacity, _LEAST_BYTES)
        self._end = 0
        self._spare: dict[int, list[int]] = collections.defaultdict(list)
        self._lock = threading.Lock()

    def reserve(self, size: int) -> int:
        """Return a position with room for `size` bytes, which do not wrap around the file's end."""
        size = _rounded(size)
        with self._lock:
            while spare := self._spare.get(size):
                if (position := spare.pop()) >= self._end - self.capacity // 2:  # It is not about to be lost.
                    return position
            room = self.capacity - self._end % self.capacity
            self._end += size + (room if room < size else 0)
            return self._end - size

    def release(self, position: int, size: int) -> None:
        """Give back room that was reserved for `size` bytes."""
        with self._lock:
            self._spare[_rounded(size)].append(position)

    def holds(self, position: int) -> bool:
        return position >= self._end - self.capacity

    def on_disk(self, position: int, size: int) -> OnDisk | None:
        start = position % self.capacity
        return OnDisk(self._file.fileno(), start, start + size) if self.holds(position) else None

    def write(self, position: int, content: bytes) -> None:
        rest = memoryview(content)
        try:
            # A slow response must not write over a later one that has been given its room.
            with self._lock:
                while rest and self.holds(position):
                    written = os.pwrite(self._file.fileno(), rest, position % self.capacity)
                    rest, position = rest[written:], position + written
        except OSError as error:
            raise TransferError(
                f"cannot keep fetched data in {tempfile.gettempdir()} (set by TMPDIR, and bounded by "
                f"RLSTATS_SPOOL_MB): {explain_os_error(error)}"
            ) from None

    def read(self, position: int, skip: int, out: Bytes) -> bool:
        """Fill `out` from `skip` bytes after a reserved position. Return False if that has been displaced."""
        if self.holds(position):
            read_exactly(self._file.fileno(), position % self.capacity + skip, out)
        return self.holds(position)


def _rounded(size: int) -> int:
    """Round a size up by at most a sixteenth, so that chunks of about one size fit each other's room."""
    return size + -size % (1 << max(size.bit_length() - 5, 0))


FEWEST_REQUESTS, MOST_REQUESTS = 4, 64
# A response holds about 1 MiB while it streams to the spool, so requests take an eighth of the memory.
_MEMORY_A_REQUEST = 8 << 20


class Transfers:
    """The spool and the queue of requests. All backends of a process share one, which ends with the last."""

    def __init__(self) -> None:
        self.spool = Spool(setting("RLSTATS_SPOOL_MB", 0) * 1_000_000)
        self._waiting: collections.deque[Callable[[], None]] = collections.deque()
        self._lock, self._threads, self._limit = threading.Lock(), 0, MOST_REQUESTS

    def allow(self, memory: int) -> None:
        """Set the number of requests in flight from the bytes of memory that the job has."""
        self._limit = min(max(memory // _MEMORY_A_REQUEST, FEWEST_REQUESTS), MOST_REQUESTS)

    def start(self, work: Callable[[], None], is_awaited: bool = False) -> None:
        """Queue a request, at the front if a reader waits for it.

        It runs on a daemon thread. An executor would hold up a failed command until all requests had ended.
        """
        with self._lock:
            (self._waiting.appendleft if is_awaited else self._waiting.append)(work)
            if self._threads < self._limit:
                self._threads += 1
                threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._waiting or self._threads > self._limit:
                    self._threads -= 1
                    return
                work = self._waiting.popleft()
            work()


_SHARED: weakref.WeakValueDictionary[None, Transfers] = weakref.WeakValueDictionary()


def shared_transfers() -> Transfers:
    return _SHARED.get(None) or _SHARED.setdefault(None, Transfers())


EXTENT_BYTES = 8 << 20
AHEAD_BYTES = 128 << 20
# A smaller request would be no quicker, so a short read takes what follows it, and a small file comes whole.
PAGE_BYTES, SMALL_FILE_BYTES = 4 << 10, 64 << 10
# Two ranges become one request if the gap between them is tiny, or at most a tenth of the first.
_GAP_SHARE = 10
# Listing and reading an episode takes dozens of requests, which last longer than fetching this much.
FEW_EPISODES, SMALL_EPISODE_BYTES = 32, 1 << 20
_PATIENCE_SECONDS = 20
_LOST = -(1 << 62)  # No spool holds this position.
_start_of, _stop_of = attrgetter("start"), attrgetter("stop")

Fetch = Callable[[range, Callable[[int, bytes], None]], None]
"""A function that requests a span, and hands each piece to a callback with its offset in the span."""


class _Extent:
    """The bytes of one request. It has plain locks and no event, since there may be a great many."""

    def __init__(self, start: int, stop: int, room: int | None = None) -> None:
        self.start, self.stop, self.started = start, stop, False
        self.room = room
        """Its position in the spool, if that was reserved together with its neighbours'."""
        # The thread that fetches the bytes takes `claim` for good, and releases `pending` when it is done.
        self.claim, self.pending = threading.Lock(), threading.Lock()
        self.pending.acquire()
        self.position: int | None = None
        """Where the bytes lie in the spool, once they have arrived."""
        self.failure: str | None = None
        self.unread = stop - start

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.pending.acquire(timeout=0.1):
            stop_if_asked()
            if time.monotonic() > deadline:
                return
        self.pending.release()


class RemoteBlob(Blob):
    """One version of a remote file."""

    def __init__(self, url: str, size: int, fetch: Fetch, transfers: Transfers) -> None:
        self._url, self._size, self._request = url, size, fetch
        self._transfers, self._spool = transfers, transfers.spool
        self._ahead = min(AHEAD_BYTES, self._spool.capacity // 8)
        self._extents: list[_Extent] = []
        """They are in order, and do not overlap."""
        self._room = _LOST
        """Where a file that is fetched whole begins in the spool."""
        self._awaited: list[_Extent] = []
        """The extents of such a file, until all have arrived."""
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._size

    def prefetch(self, ranges: Iterable[range]) -> None:
        refuse_forked(self._url)
        self._start([extent for span in _merged(ranges) for extent in self._cover(span, 0)])

    @property
    def is_whole(self) -> bool:
        return self._spool.holds(self._room)

    def expect_episodes(self, count: int) -> None:
        if count <= FEW_EPISODES or self.size > count * SMALL_EPISODE_BYTES:
            return
        if self.size > self._spool.capacity // 2:
            _warn_of_many_requests(self._url, self.size)
            return
        with self._lock:
            if self.is_whole:
                return
            # Fetching a few extents again is cheaper than a request for each gap between them.
            room, starts = self._spool.reserve(self.size), range(0, self.size, EXTENT_BYTES)
            extents = [_Extent(at, min(at + EXTENT_BYTES, self.size), room + at) for at in starts]
            self._extents, self._awaited, self._room = extents[:], extents[:], room
        self._start(extents, self.size)

    def on_disk(self) -> OnDisk | None:
        refuse_forked(self._url)
        with self._lock:
            awaited, room = self._awaited, self._room
        for extent in awaited[:]:
            extent.wait(math.inf)
            if extent.failure:  # Whoever reads those bytes is told so, or asks again.
                return None
        awaited.clear()
        return self._spool.on_disk(room, self.size)

    def has(self, span: range) -> bool:
        extents = self._cover(range(span.start - span.start % PAGE_BYTES, span.stop), 2 * PAGE_BYTES)
        self._start(extents)
        return all(extent.position is not None for extent in extents)

    def read_into(self, offset: int, out: NDArray[Any]) -> None:
        stop = offset + out.nbytes
        if stop > self.size or offset < 0:
            raise EOFError("the file ends early: it is truncated")
        if not out.nbytes:
            return
        refuse_forked(self._url)
        target = np.frombuffer(out.data, np.uint8)
        for extent in self._cover(range(offset, stop), PAGE_BYTES):
            low, high = max(offset, extent.start), min(stop, extent.stop)
            self._read(extent, low, target[low - offset : high - offset])

    def _read(self, extent: _Extent, offset: int, out: Bytes) -> None:
        """Fill `out` from a file offset within this extent, and request the extents after it."""

        def take(at: int, piece: bytes) -> None:
            out[at : at + len(piece)] = np.frombuffer(piece, np.uint8)

        if not extent.claim.locked():
            extent.started = True
            self._transfers.start(functools.partial(self._fetch, extent), is_awaited=True)
        with self._lock:
            at = bisect.bisect_right(self._extents, extent.start, key=_start_of)
        self._start(self._extents[at : at + AHEAD_BYTES // EXTENT_BYTES])
        # h5py reads under its global lock, which a fetching thread may need in order to collect garbage.
        # So a small read does not wait for ever, but makes the request itself, as it does for lost bytes.
        extent.wait(_PATIENCE_SECONDS if len(out) <= SMALL_FILE_BYTES else math.inf)
        position = extent.position
        if position is not None and self._spool.read(position, offset - extent.start, out):
            with self._lock:
                if extent.position == position:  # Or else its room was given back during the read.
                    extent.unread -= len(out) * READS_ONCE.get()
                    is_kept = extent.room is not None or extent.stop - extent.start <= SMALL_FILE_BYTES
                    if not (extent.unread or is_kept):
                        extent.position = _LOST
                        self._spool.release(position, extent.stop - extent.start)
                    return
        if extent.failure:
            extent.position = _LOST  # The next reader asks again.
            raise TransferError(extent.failure)
        self._request(range(offset, offset + len(out)), take)

    def _fetch(self, extent: _Extent) -> None:
        """Fetch an extent into the spool, unless another thread does. A failure is kept for its reader."""
        if not extent.claim.acquire(blocking=False):
            return
        position, span = 0, range(extent.start, extent.stop)

        def take(at: int, piece: bytes) -> None:
            nonlocal position
            # Room is reserved only when bytes arrive, since a request may wait long for its turn.
            if not at:
                position = self._spool.reserve(len(span)) if extent.room is None else extent.room
            self._spool.write(position + at, piece)

        try:
            self._request(span, take)
            extent.position = position
        except RlstatsError as error:
            extent.failure = str(error)
        finally:
            extent.pending.release()

    def _start(self, extents: Iterable[_Extent], room: int = 0) -> None:
        """Request the first extents, up to `room` bytes. The rest are requested when a reader draws near."""
        room = room or self._ahead
        for extent in extents:
            if room <= 0:
                return
            room -= extent.stop - extent.start
            if not extent.started:
                extent.started = True
                self._transfers.start(functools.partial(self._fetch, extent))

    def _is_lost(self, extent: _Extent) -> bool:
        return extent.position is not None and not self._spool.holds(extent.position)

    def _cover(self, span: range, least: int) -> list[_Extent]:
        """Return the extents that hold a span.

        Gaps and lost extents get new ones, of `least` bytes if they fit.
        """
        at, stop, found = max(span.start, 0), min(span.stop, self.size), []
        if at < stop and self.size <= SMALL_FILE_BYTES:
            at, stop = 0, self.size
        with self._lock:
            index = bisect.bisect_right(self._extents, at, key=_stop_of)
            while at < stop:
                if index < len(self._extents) and self._is_lost(self._extents[index]):
                    del self._extents[index]
                    continue
                following = self._extents[index].start if index < len(self._extents) else self.size
                if following > at:
                    end = min(max(stop, at + least), following, at + EXTENT_BYTES)
                    self._extents.insert(index, _Extent(at, end))
                found.append(self._extents[index])
                at, index = found[-1].stop, index + 1
        return found


@functools.cache
def _warn_of_many_requests(url: str, size: int) -> None:
    log.warning(
        "%s has many small episodes, and is too large to be fetched whole, so reading it will be slow. "
        "Download it first, or set RLSTATS_SPOOL_MB to at least %d.",
        url,
        2 * size // 1_000_000 + 1,
    )


def _merged(ranges: Iterable[range]) -> list[range]:
    """Return the ranges in order, with neighbours joined."""
    merged: list[range] = []
    wanted = 0
    for span in sorted(filter(None, ranges), key=_start_of):
        if merged and span.start - merged[-1].stop <= max(PAGE_BYTES // 4, wanted // _GAP_SHARE):
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
        wanted = len(span)
    return merged
