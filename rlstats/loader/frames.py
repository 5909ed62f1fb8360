"""Cameras' frames for batches. A frame is decoded when a batch first needs it, and cached if there is room.

A camera's table begins with a checksum for each slot, and goes on with the frames. A frame counts as cached
only if it matches its checksum. So processes may write the table at once, and be killed at any moment.

Here slots are counted from 1, as batches gather them. Slot 0 is a frame of zeros, for padding.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import itertools
import math
import mmap
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

import numpy as np
from isal import isal_zlib

from rlstats.aliases import Batch, Bytes, Flags, Ints, Shape
from rlstats.errors import RlstatsError, log
from rlstats.files.buffers import borrow
from rlstats.files.threads import STOP, stop_if_asked
from rlstats.files.writes import write_at
from rlstats.loader.cache import CacheFolder, NoRoom, ReadAhead, use_huge_pages
from rlstats.loader.columns import Slots, StoredColumn
from rlstats.loader.tables import recipe_of
from rlstats.loader.workers import calling_iterator, torch_data
from rlstats.parallel.job import Job
from rlstats.parallel.team import Team
from rlstats.stats.normalizer import aligned_empty
from rlstats.storage.frames import Frame, decoder_versions
from rlstats.tuning import TUNING

T = TypeVar("T")
Task = Callable[[], object]
Part = tuple[Ints, Frame]
"""The numbers of slots, and the array that gets a frame for each."""
# File systems refuse much larger files, even sparse ones. The frames beyond it are never cached.
_MOST_TABLE_BYTES = 4 << 40
_WRITTEN_AT_ONCE_BYTES = 8 << 20
_TASKS_A_THREAD = 2
# Up to here, copying cached frames takes no longer than handing them over from a thread.
_COPIED_IN_PLACE_BYTES = 8 << 20
# The files are looked at for changes as often as this share of the time allows.
_SHARE_FOR_VERIFYING = 0.01
_unfinished: dict[Future[Any], threading.Event] = {}


class FrameTable:
    """The cached frames of one camera at one size. Safe under threads."""

    def __init__(self, folder: CacheFolder, slots: Slots, column: StoredColumn) -> None:
        self._folder, self._name, self._frame_bytes = folder, column.name, column.row_bytes
        count = 1 + slots.table_slots.rows
        self._capacity = min(count, _MOST_TABLE_BYTES // column.row_bytes)
        self._frames_at = -(-8 * count // mmap.PAGESIZE) * mmap.PAGESIZE
        recipe = recipe_of(slots, [decoder_versions(), column.recipe])
        size = self._frames_at + self._capacity * column.row_bytes
        self._pages, self.has_room, self._ahead = folder.find(recipe, size), True, ReadAhead()
        try:
            with folder.building(), folder.extending(recipe, size) as (descriptor, self._pages):
                self._descriptor = os.dup(descriptor)
                weakref.finalize(self, os.close, self._descriptor)
        except NoRoom as error:
            self._stop_writing(error)
        self.checked = np.zeros(count, bool)
        """Whether this process has written each slot's frame, or seen it match its checksum."""
        self.checked[0] = True
        self._checksums = np.zeros(count, np.int64)
        self.frames = np.zeros((1, *column.row_shape), column.dtype)
        if self._pages:
            self._checksums = np.frombuffer(self._pages, np.int64, count)
            values = np.frombuffer(self._pages, column.dtype, offset=self._frames_at)
            self.frames = values.reshape(-1, *column.row_shape)

    def is_written(self, slots: Ints) -> Flags:
        """Return whether each slot has a frame, without reading it. It may yet fail its checksum."""
        return np.asarray(self.checked[slots] | (self._checksums[slots] != 0))

    def holds(self, slots: Ints) -> Flags:
        """Return whether each slot's frame is cached."""
        written = slots[self._checksums[slots] != 0]
        if self._pages and self._ahead.is_needed():
            self._ahead.request(self._pages, self._frames_at + written * self._frame_bytes, self._frame_bytes)
        for slot in written[~self.checked[written]].tolist():
            self.checked[slot] = self._checksums[slot] == _checksum(slot, self.frames[slot])
        return self.checked[slots]

    def keep(self, slots: Ints, frames: Frame) -> None:
        """Write the frames of these ascending slots, unless the cache is full."""
        if not len(slots := slots[slots < self._capacity]):
            return
        checksums = np.array(list(map(_checksum, slots.tolist(), frames)))
        # A frame may touch a page more at each end, and its checksum a third.
        needed = len(slots) * (self._frame_bytes + 3 * mmap.PAGESIZE)
        firsts = np.flatnonzero(np.diff(slots, prepend=-1) > 1)
        starts = self._frames_at + slots * self._frame_bytes
        try:
            with self._folder.adding(self._descriptor, needed):
                if self._pages and len(self._pages) <= min(TUNING.read_ahead_from_bytes, self._folder.limit):
                    use_huge_pages(self._pages, starts[firsts].tolist())
                for first, stop in itertools.pairwise([*firsts.tolist(), len(slots)]):
                    write_at(self._descriptor, int(starts[first]), frames[first:stop])
                    write_at(self._descriptor, 8 * int(slots[first]), checksums[first:stop])
                    self.checked[slots[first:stop]] = True
        except NoRoom as error:
            self._stop_writing(error)

    def _stop_writing(self, error: NoRoom) -> None:
        had_room, self.has_room = self.has_room, False
        if had_room and self._folder.limit:
            log.warning("further frames of %s are decoded each time, since %s", self._name, error)


def _checksum(slot: int, frame: Frame) -> int:
    """Return a number that is never 0, which is what a slot has until it is written."""
    return 1 + isal_zlib.crc32(frame.reshape(-1).view(np.uint8).data, slot & 0xFFFFFFFF)


class CameraFrames:
    """Fills the arrays of a batch that show one camera. Until then they hold the numbers of slots."""

    def __init__(self, folder: CacheFolder, slots: Slots, column: StoredColumn, names: list[str]) -> None:
        self._slots, self._column, self._names = slots, column, names
        self._table, self._is_first_batch = FrameTable(folder, slots, column), True
        self._spare = collections.deque[Bytes](maxlen=2 * len(names))

    def bytes_to_copy(self, batch: Batch) -> float:
        """Return the size of a batch's frames if all of them have been written, and else infinity."""
        if not all(self._table.is_written(batch[name]).all() for name in self._names):
            return math.inf
        return sum(batch[name].size for name in self._names) * self._column.row_bytes

    def copy(self, batch: Batch, verify_unchanged: Task) -> None:
        """Put in frames that have all been written. The disk is asked for them at once, not task by task."""
        for slots, out in self._make_room(batch):
            if self._table.holds(slots).all():
                self._table.frames.take(slots, 0, out, "clip")  # In any other mode NumPy copies twice.
            else:
                self._fill(np.unique(slots), [(slots, out)], False)
                verify_unchanged()

    def tasks(self, batch: Batch) -> list[Task]:
        """Return the tasks that put in the frames, cached or not."""
        parts = self._make_room(batch)
        wanted = np.unique(np.concatenate([slots for slots, _ in parts]))
        # The first batch decodes nothing but its own frames, so that training starts soon.
        looks_around, self._is_first_batch = not self._is_first_batch, False
        shares = np.array_split(wanted, _TASKS_A_THREAD * thread_count())
        return [functools.partial(self._fill, share, parts, looks_around) for share in shares if len(share)]

    def tasks_for_all(self) -> list[Task]:
        """Return tasks that cache every frame of the chosen episodes, as far as there is room."""

        def cache_episode(first: int, count: int) -> None:
            if self._table.has_room:
                self._fill(1 + np.arange(first, first + count), [], False)

        episodes = zip(self._slots.first_slots.tolist(), self._slots.lengths.tolist(), strict=True)
        return [functools.partial(cache_episode, *episode) for episode in episodes]

    def _make_room(self, batch: Batch) -> list[Part]:
        """Replace each array of slot numbers by an empty array of frames, and return the pairs, flattened."""
        column, parts = self._column, []
        for name in self._names:
            slots = batch[name]
            batch[name] = self._empty(slots.shape + column.row_shape)
            parts.append((slots.ravel(), batch[name].reshape(-1, *column.row_shape)))
        return parts

    def _empty(self, shape: Shape) -> Frame:
        """Return an array in the memory of a batch that is gone. Fresh pages take 3 times as long to fill."""
        size = math.prod(shape) * self._column.dtype.itemsize
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if not size <= len(memory) <= 2 * size:
            memory = aligned_empty((size,), memory.dtype)
        # Every view of this array refers to it, and not to the memory behind it.
        lent = np.frombuffer(memory.data[:size], self._column.dtype)
        weakref.finalize(lent, self._spare.append, memory)
        return lent.reshape(shape)

    def _fill(self, wanted: Ints, parts: Sequence[Part], looks_around: bool) -> None:
        targets: dict[int, list[Frame]] = {}
        for slots, out in parts:
            for place in np.flatnonzero((wanted[0] <= slots) & (slots <= wanted[-1])).tolist():
                targets.setdefault(int(slots[place]), []).append(out[place])
        is_cached = self._table.holds(wanted)
        for slot in wanted[is_cached].tolist():
            for target in targets.get(slot, ()):
                target[...] = self._table.frames[slot]
        if not len(missing := wanted[~is_cached]):
            return
        if looks_around and self._table.has_room:
            # Damage in a neighbour is no fault of this batch.
            with contextlib.suppress(RlstatsError):
                around = np.setdiff1d(1 + self._column.decoded_with(missing - 1), missing)
                self._decode(np.union1d(missing, around[~self._table.holds(around)]), targets)
                return
        self._decode(missing, targets)

    def _decode(self, slots: Ints, targets: dict[int, list[Frame]]) -> None:
        column, filled = self._column, 0
        count = min(len(slots), -(-_WRITTEN_AT_ONCE_BYTES // column.row_bytes))
        with borrow() as scratch:
            fresh = scratch.array("frames", (count, *column.row_shape), column.dtype)
            for done, frame in enumerate(column.frames(slots - 1), 1):
                stop_if_asked()
                for target in targets.get(int(slots[done - 1]), ()):
                    target[...] = frame
                if self._table.has_room:
                    fresh[filled], filled = frame, filled + 1
                    if filled == count or done == len(slots):
                        self._table.keep(slots[done - filled : done], fresh[:filled])
                        filled = 0


class Cameras:
    """Puts the frames of all cameras into batches. Its dataset stays open."""

    def __init__(self, folder: CacheFolder, slots: Slots, names: Mapping[StoredColumn, list[str]]) -> None:
        self._dataset = slots.dataset
        self._cameras = [CameraFrames(folder, slots, column, own) for column, own in names.items()]
        self._process, self._verified_until = os.getpid(), 0.0
        # The hook that was registered last runs first, so these precede those of h5py and other libraries.
        os.register_at_fork(before=functools.partial(_before_fork, weakref.ref(self)))
        atexit.register(stop_threads)

    def begin(self, batch: Batch, finish: Callable[[], Batch]) -> Callable[[], Batch]:
        """Start to fill in the frames, and to `finish` the batch. Return a function that waits for it."""
        if self._process != os.getpid():
            self._process = os.getpid()
            self._dataset.close()  # Files inherited through a fork share their positions with the parent.
        size = sum(camera.bytes_to_copy(batch) for camera in self._cameras)
        if math.isinf(size):
            tasks = [task for camera in self._cameras for task in camera.tasks(batch)]
            return Background([*tasks, self._verify_unchanged], finish)
        copies = [functools.partial(camera.copy, batch, self._verify_unchanged) for camera in self._cameras]
        if size > _COPIED_IN_PLACE_BYTES:
            return Background(copies, finish)
        return functools.partial(_in_turn, copies, finish)

    def cache_all_if_remote(self) -> None:
        if self._dataset.is_remote:
            Background([task for camera in self._cameras for task in camera.tasks_for_all()], lambda: None)()

    def _verify_unchanged(self) -> None:
        """Stop if a local file has changed, which would give other frames. A remote read fails by itself."""
        if (began := time.monotonic()) >= self._verified_until and not self._dataset.is_remote:
            self._dataset.verify_unchanged(Job())
            self._verified_until = began + (time.monotonic() - began) / _SHARE_FOR_VERIFYING


def _in_turn(tasks: Iterable[Task], finish: Callable[[], Batch]) -> Batch:
    for task in tasks:
        task()
    return finish()


def _before_fork(reference: weakref.ref[Cameras]) -> None:
    """A DataLoader's forked worker cannot read URLs, so it has to find remote frames in the cache."""
    if (cameras := reference()) and calling_iterator():
        cameras.cache_all_if_remote()
    wait_for_threads()


def thread_count() -> int:
    """Return the cores of this process. A DataLoader's workers share them out."""
    data = torch_data()
    worker = data and data.get_worker_info()
    return max(1, Team().cores() // (worker.num_workers if worker else 1))


class Background(Generic[T]):
    """Runs tasks on the threads, and then `finish`. Calling it waits for that result, or raises the error.

    The work stops once nothing refers to this object. All loaders of a process share the threads, which are
    not Python's own pool, since that would finish every queued task before the program could exit.
    """

    def __init__(self, tasks: Iterable[Task], finish: Callable[[], T]) -> None:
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
