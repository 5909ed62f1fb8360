"""An open index folder: a snapshot for readers, and all-or-nothing saves for its one writer.

Updates go to a private copy-on-write map. A save writes the changed leaves to a new file and commits by
replacing index.json with one that lists that file as pending. Whoever opens the index replays pending files
over its own map. When no reader has the index open they are folded into the trees' files and dropped. Replay
recomputes every ancestor of a changed leaf, so it gives the same trees however far a killed fold had got.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlstats.aliases import Floats, Ints, PathLike
from rlstats.errors import RlstatsError, explain_os_error, io_errors, log
from rlstats.files.locks import Lock
from rlstats.files.places import is_url, local_path
from rlstats.files.staging import flush_one
from rlstats.files.writes import write_at
from rlstats.index import arrays, locks
from rlstats.index.arrays import ArrayFile
from rlstats.index.header import NAME, Changes, Header, damage, read_header
from rlstats.loader.workers import SharedFile
from rlstats.sampling.tree import Tree, distinct, padded
from rlstats.segments import Segments

# Trees up to this size move into memory once a writer is busy. Copying a page on its first write costs ten
# times as much as copying it in bulk.
_IN_MEMORY_BYTES = 512 << 20
_OPEN_ATTEMPTS = 100


class IndexFolder:
    header: Header
    tree: Tree
    _mapped: bool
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
        self._unsaved = _ChangedRows(self.header.rows)

    @property
    def has_unsaved_changes(self) -> bool:
        return bool(self._unsaved.updates)

    def dataset_paths(self) -> list[Path | str]:
        return [p.path if is_url(p.path) else self.path.parent / p.path for p in self.header.datasets]

    def episodes(self) -> Segments:
        """Checked on first use, so that opening stays instant with any number of episodes."""
        if self._episodes is None:
            ends = self._unchecked_ends
            sound = zlib.crc32(ends.data) == self.header.episodes_crc32 and ends[-1] == self.header.rows
            if not sound or ends[0] < 0 or np.any(ends[1:] < ends[:-1]):
                raise damage(self.name, f"{arrays.EPISODES} fails its checksum")
            self._episodes = Segments(ends)
        return self._episodes

    def assign(self, rows: Ints, leaves: Floats) -> None:
        self._require_writer()
        size = self.tree.leaves.nbytes + 2 * self.tree.sums.nbytes
        if self._mapped and size <= min(_IN_MEMORY_BYTES, 16 * mmap.PAGESIZE * self._unsaved.updates):
            self.tree, self._mapped = self.tree.in_memory(), False
        # Noted first, so that Ctrl-C cannot leave a change that the next save overlooks.
        self.tree.check_rows(rows)
        self._unsaved.add(rows)
        try:
            self.tree.assign(rows, leaves)
        except RlstatsError:
            if self._unsaved.updates == len(rows):  # Nothing has changed after all.
                self._unsaved = _ChangedRows(self.header.rows)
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
        self.shared, self._mapped = file, False

    def save(self) -> None:
        self._require_writer()
        with io_errors(f"save {self.label}"):
            if self._writer is None or not self._writer.is_current():
                raise RlstatsError(f"{self.label} was moved or replaced while open. Open it again.")
            # An earlier save may have failed after its commit, so the disk is asked.
            self.header = read_header(self.path)
            if self.has_unsaved_changes:
                self._commit_changes(self._unsaved.rows())
                self._unsaved = _ChangedRows(self.header.rows)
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

    def _open(self, writable: bool) -> None:
        """Take a snapshot. A rebuild or a save can pull files away meanwhile; then it starts again."""
        for _ in range(_OPEN_ATTEMPTS):
            try:
                self._writer = locks.as_writer(self.path) if writable else None
                self._reader = locks.as_reader(self.path)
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
        return damage(self.name, f"{Path(error.filename).name} is missing")

    def _load(self, writable: bool) -> None:
        episodes = ArrayFile(self.path / arrays.EPISODES, arrays.WHOLE, self.header.episodes)
        self._unchecked_ends = episodes.map(mmap.ACCESS_READ)[1]
        self.tree = self._map(mmap.ACCESS_COPY if writable or self.header.pending else mmap.ACCESS_READ)
        self._mapped = True

    def _map(self, access: int) -> Tree:
        """The trees as committed: the files, with the pending changes replayed."""
        header = self.header
        leaves, sums, minima = (file.map(access)[1] for file in arrays.tree_files(self.path, header.rows))
        tree = Tree(header.rows, leaves, sums, minima, self.label)
        if header.pending:
            tree.replay(*self._read_changes(header.pending))
        if (tree.total, tree.smallest) != (header.total, header.smallest):
            raise damage(self.name, f"the roots of its trees differ from those in {NAME}")
        return tree

    def _read_changes(self, pending: tuple[Changes, ...]) -> tuple[Ints, Floats]:
        parts = []
        for changes in pending:
            part = ArrayFile(self.path / changes.name, arrays.CHANGE, changes.rows).read()
            if zlib.crc32(part.view(np.uint8).data) != changes.crc32:
                raise damage(self.name, f"{changes.name} fails its checksum")
            parts.append(part)
        return np.concatenate([p["row"] for p in parts]), np.concatenate([p["leaf"] for p in parts])

    def _commit_changes(self, rows: Ints) -> None:
        pending = self.header.pending
        # While readers keep changes pending, each file is over twice as long as the next, so they stay few.
        while pending and pending[-1].rows <= 2 * len(rows):
            rows = distinct(np.append(rows, self._read_changes(pending[-1:])[0]))
            pending = pending[:-1]
        content = np.empty(len(rows), arrays.CHANGE)
        content["row"], content["leaf"] = rows, self.tree.leaves[rows]
        changes = Changes(self.header.revision + 1, len(rows), zlib.crc32(content.view(np.uint8).data))
        file = ArrayFile(self.path / changes.name, arrays.CHANGE, len(rows))
        try:
            file.create()
            file.write(0, content)
            flush_one(file.path)
            flush_one(self.path)
            self._commit(
                replace(
                    self.header,
                    total=self.tree.total,
                    smallest=self.tree.smallest,
                    revision=changes.revision,
                    pending=(*pending, changes),
                )
            )
        except OSError:
            if self.header.revision < changes.revision:  # On a full disk, give the space back.
                with contextlib.suppress(OSError):
                    file.path.unlink(missing_ok=True)
                    (self.path / arrays.NEXT_HEADER).unlink(missing_ok=True)
            raise

    def _commit(self, header: Header) -> None:
        draft = self.path / arrays.NEXT_HEADER
        draft.write_bytes(header.to_bytes())
        flush_one(draft)
        os.replace(draft, self.path / NAME)
        self.header = header
        flush_one(self.path)

    def _fold(self) -> None:
        # Files that a snapshot or a data cache shares by links are not ours alone to change.
        files = [file.path for file in arrays.tree_files(self.path, self.header.rows)]
        if any(path.is_symlink() or path.stat().st_nlink > 1 for path in files):
            return
        self._reader.release()
        alone = None
        try:
            alone = locks.without_readers(self.path)
            if alone:
                flush_one(self.path)  # The commit may be that of a run that was killed before this step.
                self._write_trees(distinct(self._read_changes(self.header.pending)[0]))
                self._commit(replace(self.header, pending=()))
        finally:
            if alone:
                alone.release()
            self._reader = locks.as_reader(self.path)
        if alone and self._mapped:
            self.tree = self._map(mmap.ACCESS_COPY)  # Gives back the pages that were copied on write.

    def _write_trees(self, rows: Ints) -> None:
        """Everything in this writer's trees is committed by now, so they are what the files should hold."""
        tree, nodes = self.tree, self.tree.ancestors(rows)
        contents = (tree.leaves, rows), (tree.sums, nodes), (tree.minima, nodes)
        for file, (whole, changed) in zip(arrays.tree_files(self.path, tree.size), contents, strict=True):
            file.write_pages(whole, changed)
            flush_one(file.path)

    def _sweep(self) -> None:
        """Delete the files of changes that are folded or merged, or that a killed save never committed."""
        listed = {changes.name for changes in self.header.pending}
        stale = [n for n in os.listdir(self.path) if arrays.CHANGES_NAME.fullmatch(n) and n not in listed]
        if stale:
            flush_one(self.path)
        for name in stale:
            os.unlink(self.path / name)

    def _require_writer(self) -> None:
        if self._writer is None:
            raise RlstatsError(f"{self.label} is open for reading only. Open it with writable=True.")
        if os.getpid() != self._owner:
            raise RlstatsError(
                f"{self.label} was opened by another process, where this change would never arrive. Update "
                "it in the main process, not in a worker."
            )


class _ChangedRows:
    """A list while it is short, and a mark for every row once that takes no more memory."""

    def __init__(self, size: int) -> None:
        self.updates = 0
        self._size = size
        self._listed: list[Ints] = []
        self._marks: np.typing.NDArray[np.bool_] | None = None

    def add(self, rows: Ints) -> None:
        self.updates += len(rows)
        if self._marks is None and 8 * self.updates + 128 * len(self._listed) > self._size:
            marks = np.zeros(self._size, bool)
            for earlier in self._listed:
                marks[earlier] = True
            self._marks, self._listed = marks, []
        if self._marks is None:
            self._listed.append(rows.copy())
        else:
            self._marks[rows] = True

    def rows(self) -> Ints:
        return distinct(np.concatenate(self._listed)) if self._marks is None else np.flatnonzero(self._marks)
