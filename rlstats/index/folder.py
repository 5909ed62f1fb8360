"""An open index folder: a snapshot for readers, and all-or-nothing saves for its one writer.

Updates go to a private copy-on-write map. A save writes the changed leaves to a new file and commits by
replacing index.json with one that lists that file as pending. Whoever opens the index replays pending files
over its own map. When no reader has the index open they are folded into the trees' files and dropped. Replay
recomputes every ancestor of a changed leaf, so it gives the same trees however far a killed fold had got.

The locks are on the index's own arrays, so a read-only folder needs no lock file. Readers share a lock on the
leaves, and the trees' files do not change while any is held. The writer locks the episode ends.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rlstats.index.files as files
from rlstats.aliases import Floats, Ints, PathLike
from rlstats.errors import RlstatsError, explain_os_error, io_errors, log
from rlstats.files.places import is_url, local_path
from rlstats.files.staging import Lock, flush_path, warn_unless_enforced
from rlstats.files.writes import write_at
from rlstats.index.files import ArrayFile, ChangeFile, Header, read_header
from rlstats.loader.workers import SharedFile
from rlstats.sampling.tree import Tree, damaged, distinct, padded
from rlstats.segments import Segments

_OPEN_ATTEMPTS = 100


class IndexFolder:
    header: Header
    tree: Tree
    shared: SharedFile | None = None
    """Holds the trees, once a writer has shared them with its workers."""

    def __init__(self, path: PathLike, *, writable: bool = False) -> None:
        self.name = local_path(path)
        self.label = f"the index {self.name}"
        read_header(self.name)
        self.path = self.name.resolve()
        self._writer: Lock | None = None
        self._owner = os.getpid()
        with io_errors(f"open {self.label}" + (" for writing" if writable else "")):
            self._open(writable)
        self._episodes: Segments | None = None
        self._forget_changes()

    def dataset_paths(self) -> list[Path | str]:
        return [p.path if is_url(p.path) else self.path.parent / p.path for p in self.header.datasets]

    def episodes(self) -> Segments:
        """Return the rows of each episode. They are checked on first use, so that opening stays instant."""
        if self._episodes is None:
            ends = self._unchecked_ends
            sound = zlib.crc32(ends.data) == self.header.episodes_crc32 and ends[-1] == self.header.rows
            if not sound or ends[0] < 0 or np.any(ends[1:] < ends[:-1]):
                raise damaged(self.label, f"{files.EPISODES} fails its checksum")
            self._episodes = Segments(ends)
        return self._episodes

    def assign(self, rows: Ints, leaves: Floats) -> None:
        self._require_writer()
        self.tree.check_rows(rows)
        # The rows are marked first, so that Ctrl-C cannot leave a change that the next save overlooks.
        self._is_changed[rows] = True
        self.unsaved_updates += len(rows)
        try:
            self.tree.assign(rows, leaves)
        except RlstatsError:
            self.unsaved_updates -= len(rows)
            raise

    def share(self) -> None:
        """Move a writer's trees to a file that its workers map too, so that they see each update."""
        if self._writer and not self.shared and os.getpid() == self._owner:
            with io_errors(f"share {self.label} with workers, through a file in TMPDIR"):
                file, at = SharedFile(), 0
                for array in (self.tree.leaves, self.tree.sums, self.tree.minima):
                    at = write_at(file.descriptor, at, array)
                self.attach(file)

    def attach(self, file: SharedFile) -> None:
        """Use the trees that a writer has shared."""
        values, rows = np.frombuffer(mmap.mmap(file.descriptor, 0), np.float64), self.header.rows
        sums, minima = np.split(values[padded(rows) :], 2)
        self.tree = Tree(rows, values[: padded(rows)], sums, minima, self.label)
        self.shared = file

    def save(self) -> None:
        with io_errors(f"save {self.label}"):
            if not self._require_writer().is_current():
                raise RlstatsError(f"{self.label} was moved or replaced while open. Open it again.")
            # An earlier save may have failed after its commit, so the disk is asked.
            self.header = read_header(self.path)
            if self.unsaved_updates:
                self._commit_changes(np.flatnonzero(self._is_changed))
                self._forget_changes()
        try:
            if self.header.pending:
                self._fold()
            self._sweep()
        except OSError as error:
            log.warning("%s is saved, but could not be tidied: %s", self.label, explain_os_error(error))

    def close(self) -> None:
        self._reader.release()
        if self._writer:
            self._writer.release()

    def _forget_changes(self) -> None:
        self.unsaved_updates = 0
        # These zeros take memory only in the pages where a row is marked.
        self._is_changed = np.zeros(self.header.rows if self._writer else 0, bool)

    def _lock_as_reader(self) -> None:
        self._reader = Lock(self.path / files.LEAVES, exclusive=False, inherited=True)

    def _open(self, writable: bool) -> None:
        """Take a snapshot. If a rebuild or a save removes files meanwhile, start again."""
        for _ in range(_OPEN_ATTEMPTS):
            try:
                self._writer = lock_as_writer(self.path) if writable else None
                self._lock_as_reader()
            except FileNotFoundError as error:
                raise self._missing(error) from None
            try:
                self.header = read_header(self.path)
                try:
                    self._load(writable)
                except (RlstatsError, FileNotFoundError) as error:
                    if self._is_current() and read_header(self.path) == self.header:
                        raise self._missing(error) if isinstance(error, OSError) else error from None
                else:
                    if self._is_current():
                        return
            except BaseException:
                self.close()
                raise
            self.close()
        raise RlstatsError(f"{self.label} keeps changing while it is opened. Try again.")

    def _is_current(self) -> bool:
        return self._reader.is_current() and (self._writer is None or self._writer.is_current())

    def _missing(self, error: OSError) -> RlstatsError:
        return damaged(self.label, f"{Path(error.filename).name} is missing")

    def _load(self, writable: bool) -> None:
        episodes = ArrayFile(self.path / files.EPISODES, files.WHOLE, self.header.episodes)
        self._unchecked_ends = episodes.map(mmap.ACCESS_READ)[1]
        self.tree = self._map(mmap.ACCESS_COPY if writable or self.header.pending else mmap.ACCESS_READ)

    def _map(self, access: int) -> Tree:
        """Return the committed trees: those of the files, with the pending changes replayed."""
        header = self.header
        leaves, sums, minima = (file.map(access)[1] for file in files.tree_files(self.path, header.rows))
        tree = Tree(header.rows, leaves, sums, minima, self.label)
        if header.pending:
            tree.replay(np.concatenate([self._read_changes(changes) for changes in header.pending]))
        if (tree.total, tree.smallest) != (header.total, header.smallest):
            raise damaged(self.label, f"the roots of its trees differ from those in {files.HEADER}")
        return tree

    def _read_changes(self, changes: ChangeFile) -> NDArray[Any]:
        records = ArrayFile(self.path / changes.name, files.CHANGE, changes.rows).read()
        if zlib.crc32(records.view(np.uint8).data) != changes.crc32:
            raise damaged(self.label, f"{changes.name} fails its checksum")
        return records

    def _commit_changes(self, rows: Ints) -> None:
        pending = self.header.pending
        # While readers keep changes pending, each file is over twice as long as the next, so they stay few.
        while pending and pending[-1].rows <= 2 * len(rows):
            rows = distinct(np.append(rows, self._read_changes(pending[-1])["row"]))
            pending = pending[:-1]
        content = np.empty(len(rows), files.CHANGE)
        content["row"], content["leaf"] = rows, self.tree.leaves[rows]
        changes = ChangeFile(self.header.revision + 1, len(rows), zlib.crc32(content.view(np.uint8).data))
        file = ArrayFile(self.path / changes.name, files.CHANGE, len(rows))
        try:
            file.create()
            file.write(0, content)
            flush_path(file.path)
            flush_path(self.path)
            header = replace(self.header, total=self.tree.total, smallest=self.tree.smallest)
            self._commit(replace(header, revision=changes.revision, pending=(*pending, changes)))
        except OSError:
            if self.header.revision < changes.revision:  # On a full disk, give the space back.
                with contextlib.suppress(OSError):
                    file.path.unlink()
                    (self.path / files.NEXT_HEADER).unlink()
            raise

    def _commit(self, header: Header) -> None:
        draft = self.path / files.NEXT_HEADER
        draft.write_bytes(header.to_bytes())
        flush_path(draft)
        os.replace(draft, self.path / files.HEADER)
        self.header = header
        flush_path(self.path)

    def _fold(self) -> None:
        """Write the pending changes into the trees' files, if it is certain that nobody else reads those."""
        arrays = files.tree_files(self.path, self.header.rows)
        # A backup or a data cache may share the files through links.
        if any(array.path.is_symlink() or array.path.stat().st_nlink > 1 for array in arrays):
            return
        with contextlib.suppress(BlockingIOError), contextlib.ExitStack() as finish:
            self._reader.release()
            finish.callback(self._lock_as_reader)
            alone = Lock(self.path / files.LEAVES, exclusive=True, inherited=False)
            finish.callback(alone.release)
            if not alone.enforced:
                return
            flush_path(self.path)  # The commit may be that of a run that was killed before this step.
            rows = distinct(np.concatenate([self._read_changes(one)["row"] for one in self.header.pending]))
            # All of this writer's updates are committed by now, so its trees are what the files should hold.
            tree, nodes = self.tree, self.tree.ancestors(rows)
            contents = (tree.leaves, rows), (tree.sums, nodes), (tree.minima, nodes)
            for array, (whole, changed) in zip(arrays, contents, strict=True):
                array.write_pages(whole, changed)
                flush_path(array.path)
            self._commit(replace(self.header, pending=()))
            if not self.shared:
                self.tree = self._map(mmap.ACCESS_COPY)  # This frees the pages that were copied on write.

    def _sweep(self) -> None:
        """Delete the files of changes that are folded or merged, or that a killed save never committed."""
        listed = {changes.name for changes in self.header.pending}
        stale = [n for n in os.listdir(self.path) if files.CHANGES_NAME.fullmatch(n) and n not in listed]
        if stale:
            flush_path(self.path)
        for name in stale:
            os.unlink(self.path / name)

    def _require_writer(self) -> Lock:
        if self._writer is None:
            raise RlstatsError(f"{self.label} is open for reading only. Open it with writable=True.")
        if os.getpid() != self._owner:
            raise RlstatsError(
                f"{self.label} was opened by another process, where this change would never arrive. Update "
                "it in the main process, not in a worker."
            )
        return self._writer


def lock_as_writer(folder: Path) -> Lock:
    try:
        lock = Lock(folder / files.EPISODES, exclusive=True, inherited=False)
    except BlockingIOError:
        raise RlstatsError(
            f"another writer has the index {folder} open. Wait for it to finish or close it; reading is "
            "possible meanwhile."
        ) from None
    warn_unless_enforced(lock, folder)
    return lock
