"""A distant file. It is fetched in extents, each one request, which lie in the spool until displaced."""

from __future__ import annotations

import bisect
import functools
import math
import threading
import time
from collections.abc import Iterable, Iterator
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Bytes
from rlstats.errors import RlstatsError
from rlstats.files.location import Blob, BlobReader, FileState
from rlstats.files.remote.faults import TransferError
from rlstats.files.remote.site import Site
from rlstats.files.remote.transfers import refuse_forked
from rlstats.files.stopping import stop_if_asked

EXTENT_BYTES = 8 << 20
AHEAD_BYTES = 128 << 20
# Fewer bytes cost no less, so a short read takes what follows it, and a small file comes whole.
PAGE_BYTES, SMALL_FILE_BYTES = 4 << 10, 64 << 10
# Neighbours are one request if the gap between them is tiny, or this share of what lies before it.
_GAP_SHARE = 10
_PATIENCE_SECONDS = 20


class _Extent:
    __slots__ = ("claim", "failure", "pending", "position", "start", "started", "stop")

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self.started = False
        self.claim, self.pending = threading.Lock(), threading.Lock()
        self.pending.acquire()
        self.position: int | None = None
        self.failure: str | None = None

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.pending.acquire(timeout=0.1):
            stop_if_asked()
            if time.monotonic() > deadline:
                return
        self.pending.release()


class RemoteBlob(Blob):
    def __init__(self, site: Site, key: str, state: FileState) -> None:
        self._site, self._key, self._state = site, key, state
        self._spool = site.transfers.spool
        self._ahead = min(AHEAD_BYTES, self._spool.capacity // 8)
        self._extents: list[_Extent] = []
        """In order, and disjoint."""
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._state.size

    def as_file(self) -> IO[bytes]:
        return cast("IO[bytes]", BlobReader(self))

    def prefetch(self, ranges: Iterable[range]) -> None:
        refuse_forked(self._site.url(self._key))
        self._start([extent for span in _merged(ranges) for extent in self._cover(span, 0)])

    def prefetch_whole(self) -> None:
        if not self.is_whole and self.size <= self._spool.capacity // 2:
            with self._lock:
                # Fetching the scraps again is cheaper than a request for each gap between them.
                self._extents = [one for one in self._extents if one.stop - one.start > SMALL_FILE_BYTES]
            self.is_whole = True
            self._start(self._cover(range(self.size), 0), self.size)

    def has(self, span: range) -> bool:
        self._start(
            extents := self._cover(range(span.start - span.start % PAGE_BYTES, span.stop), 2 * PAGE_BYTES)
        )
        return all(extent.position is not None for extent in extents)

    def read_ranges(self, ranges: Iterable[range]) -> Iterator[Bytes]:
        spans = list(ranges)
        self.prefetch(spans)
        return super().read_ranges(spans)

    def read_into(self, offset: int, out: NDArray[Any]) -> None:
        stop = offset + out.nbytes
        if stop > self.size or offset < 0:
            raise EOFError("the file ends early: it is truncated")
        if not out.nbytes:
            return
        refuse_forked(self._site.url(self._key))
        target = np.frombuffer(out.data, np.uint8)
        for extent in self._cover(range(offset, stop), PAGE_BYTES):
            low, high = max(offset, extent.start), min(stop, extent.stop)
            self._read(extent, low, target[low - offset : high - offset])

    def _read(self, extent: _Extent, offset: int, out: Bytes) -> None:
        def take(at: int, piece: bytes) -> None:
            out[at : at + len(piece)] = np.frombuffer(piece, np.uint8)

        if extent.position is None and not extent.claim.locked():
            extent.started = True
            self._site.transfers.start(functools.partial(self._fetch, extent), is_awaited=True)
        self._start(self._following(extent))
        # h5py reads under its global lock, which a fetching thread may need in order to collect garbage.
        extent.wait(_PATIENCE_SECONDS if len(out) <= SMALL_FILE_BYTES else math.inf)
        if extent.position is not None and self._spool.read(extent.position, offset - extent.start, out):
            return
        with self._site.noting_failure():
            if extent.failure:
                self._forget(extent)
                raise TransferError(extent.failure)
            self._site.fetch(self._key, self._state, range(offset, offset + len(out)), take)

    def _fetch(self, extent: _Extent) -> None:
        """A failure is kept for whoever needs the bytes."""
        if not extent.claim.acquire(blocking=False):
            return
        position, span = 0, range(extent.start, extent.stop)

        def take(at: int, piece: bytes) -> None:
            nonlocal position
            # Room is taken late, since a request may wait long for its turn.
            if not at:
                position = self._spool.reserve(len(span), functools.partial(self._forget, extent))
            self._spool.write(position + at, piece)

        try:
            self._site.fetch(self._key, self._state, span, take)
            extent.position = position
        except RlstatsError as error:
            extent.failure = str(error)
        finally:
            extent.pending.release()

    def _start(self, extents: Iterable[_Extent], room: int = 0) -> None:
        """The rest start when a reader draws near."""
        room = room or self._ahead
        for extent in extents:
            if room <= 0:
                return
            room -= extent.stop - extent.start
            if not extent.started:
                extent.started = True
                self._site.transfers.start(functools.partial(self._fetch, extent))

    def _following(self, extent: _Extent) -> list[_Extent]:
        with self._lock:
            at = bisect.bisect_right(self._extents, extent.start, key=_start_of)
            return self._extents[at : at + AHEAD_BYTES // EXTENT_BYTES]

    def _cover(self, span: range, least: int) -> list[_Extent]:
        """The extents that hold a span. Gaps get new ones, and the last is filled out to `least` bytes."""
        at, stop, found = max(span.start, 0), min(span.stop, self.size), []
        with self._lock:
            if not self._extents and self.size <= SMALL_FILE_BYTES and at < stop:
                self._extents.append(_Extent(0, self.size))
            index = bisect.bisect_right(self._extents, at, key=_stop_of)
            while at < stop:
                following = self._extents[index].start if index < len(self._extents) else self.size
                if following > at:
                    end = min(max(stop, at + least), following, at + EXTENT_BYTES)
                    self._extents.insert(index, _Extent(at, end))
                found.append(self._extents[index])
                at, index = found[-1].stop, index + 1
        return found

    def _forget(self, extent: _Extent) -> None:
        with self._lock:
            at = bisect.bisect_left(self._extents, extent.start, key=_start_of)
            if self._extents[at : at + 1] == [extent]:
                self.is_whole = False
                del self._extents[at]


def _start_of(extent: _Extent) -> int:
    return extent.start


def _stop_of(extent: _Extent) -> int:
    return extent.stop


def _merged(ranges: Iterable[range]) -> list[range]:
    merged: list[range] = []
    wanted = 0
    for span in sorted(filter(None, ranges), key=lambda span: span.start):
        if merged and span.start - merged[-1].stop <= max(PAGE_BYTES // 4, wanted // _GAP_SHARE):
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
        wanted = len(span)
    return merged
