"""Any range of bytes of a zip member, in bounded memory, and only from a member whose checksum holds.

The checksum covers the whole member, while a command may read only a part. So the first read takes one pass
over all of it. For a deflated member that pass also leaves bookmarks, from which threads then inflate side by
side.
"""

from __future__ import annotations

import bisect
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO, Any

import deflate
import numpy as np

from rlstats.aliases import Bytes
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.local import read_exactly
from rlstats.files.location import Blob, Location
from rlstats.files.scratch import PIECE_BYTES

# A bookmark holds an inflater's state, about 100 kB. The recent ones are where reads have stopped.
_BOOKMARKS, _RECENT_BOOKMARKS, _LEAST_SPACING = 128, 64, 2 << 20
_INPUT_BYTES, _USUAL_EXTRA_BYTES = 64 << 10, 64


def open_archive(location: Location, blob: Blob) -> zipfile.ZipFile:
    file = blob.as_file()
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        file.close()
        raise RlstatsError(f"{location} is a truncated or damaged zip ({error}). Copy it again.") from error
    weakref.finalize(archive, file.close)
    return archive


def data_offset(file: Blob, info: zipfile.ZipInfo) -> int:
    """After the member's own header, whose name and extras may differ in length from the listed ones."""
    lengths: tuple[int, int] = struct.unpack("<HH", file.read(info.header_offset + 26, 4).data)
    return info.header_offset + 30 + sum(lengths)


def stored_range(info: zipfile.ZipInfo, span: range) -> range:
    """Roughly where some of a member lies, without reading its header. It is for prefetching."""
    header = 30 + len(info.filename) + _USUAL_EXTRA_BYTES
    start = span.start if info.compress_type == zipfile.ZIP_STORED else 0
    return range(info.header_offset + start, info.header_offset + header + min(span.stop, info.compress_size))


class Member(ABC):
    """Safe under threads. Damage raises ValueError, EOFError, or what zlib and zipfile raise."""

    def __init__(self, path: Location, file: Blob, info: zipfile.ZipInfo) -> None:
        self._path, self._file, self._info = path, file, info
        self._lock = threading.Lock()
        self._start = 0
        self._verified = False

    def read(self, offset: int, out: Bytes) -> None:
        with self._lock:
            if not self._verified:
                self._verify()
                self._verified = True
        self._read(offset, out)

    def _verify(self) -> None:
        self._file.prefetch([stored_range(self._info, range(self._info.compress_size))])
        self._start = data_offset(self._file, self._info)
        checksum = size = 0
        for piece in self._first_pass():
            checksum, size = deflate.crc32(piece, checksum), size + len(piece)
        if (checksum, size) != (self._info.CRC, self._info.file_size):
            raise ValueError("its CRC-32 checksum fails")

    @abstractmethod
    def _first_pass(self) -> Iterator[Bytes | bytes]: ...

    @abstractmethod
    def _read(self, offset: int, out: Bytes) -> None: ...


class StoredMember(Member):
    def _first_pass(self) -> Iterator[Bytes | bytes]:
        buffer, size = np.empty(PIECE_BYTES, np.uint8), self._info.file_size
        for offset in range(0, size, PIECE_BYTES):
            self._read(offset, buffer[: size - offset])
            yield buffer[: size - offset]

    def _read(self, offset: int, out: Bytes) -> None:
        self._file.read_into(self._start + offset, out)


class UnpackedMember(Member):
    """Through a temporary file: for a method without bookmarks, or reads that jump all over the member."""

    def _first_pass(self) -> Iterator[Bytes | bytes]:
        action = f"unpack {self._info.filename} of {self._path} into {tempfile.gettempdir()} (set by TMPDIR)"
        with io_errors(action):
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        with (
            self._file.as_file() as file,
            zipfile.ZipFile(file) as archive,
            archive.open(self._info) as packed,
        ):
            while piece := _next_piece(packed):
                with io_errors(action):
                    self._copy.write(piece)
                    self._copy.flush()
                yield piece

    def _read(self, offset: int, out: Bytes) -> None:
        read_exactly(self._copy.fileno(), offset, out)


def _next_piece(packed: IO[bytes]) -> bytes:
    try:
        return packed.read(PIECE_BYTES)
    except Exception as error:  # Each decompressor fails in its own way.
        raise ValueError(error) from error


class _Cursor:
    """A place in a deflate stream."""

    def __init__(self, inflater: Any, source: int, position: int) -> None:
        self.inflater, self.source, self.position = inflater, source, position

    def copy(self) -> _Cursor:
        return _Cursor(self.inflater.copy(), self.source, self.position)

    def advance(self, file: Blob, stop: int) -> Iterator[bytes]:
        while self.position < stop:
            packed = self.inflater.unconsumed_tail
            if not packed:
                packed = file.read_up_to(self.source, _INPUT_BYTES)
                self.source += len(packed)
            piece = self.inflater.decompress(packed, min(stop - self.position, PIECE_BYTES))
            if not piece and (self.inflater.eof or not packed):
                raise EOFError("its compressed data ends early")
            self.position += len(piece)
            yield piece


class DeflatedMember(Member):
    def _first_pass(self) -> Iterator[Bytes | bytes]:
        size, cursor = self._info.file_size, _Cursor(zlib.decompressobj(-zlib.MAX_WBITS), self._start, 0)
        spacing = max(_LEAST_SPACING, size // _BOOKMARKS)
        self._bookmarks: list[_Cursor] = []
        self._recent: list[_Cursor] = []
        while cursor.position < size:
            self._bookmarks.append(cursor.copy())
            yield from cursor.advance(self._file, min(cursor.position + spacing, size))

    def _read(self, offset: int, out: Bytes) -> None:
        cursor = self._cursor_before(offset)
        for _ in cursor.advance(self._file, offset):
            pass
        for piece in cursor.advance(self._file, offset + len(out)):
            stop = cursor.position - offset
            out[stop - len(piece) : stop] = np.frombuffer(piece, np.uint8)
        with self._lock:
            self._recent = [cursor, *self._recent[: _RECENT_BOOKMARKS - 1]]

    def _cursor_before(self, offset: int) -> _Cursor:
        with self._lock:
            mark = self._bookmarks[bisect.bisect_right(self._bookmarks, offset, key=_position) - 1]
            nearest = max([mark, *(c for c in self._recent if c.position <= offset)], key=_position)
            if nearest is mark or nearest.position < offset:
                return nearest.copy()  # Whoever stopped there may well go on.
            self._recent.remove(nearest)
            return nearest


def _position(cursor: _Cursor) -> int:
    return cursor.position


def open_member(path: Location, file: Blob, info: zipfile.ZipInfo, *, scattered: bool) -> Member:
    """`scattered` says that reads will not run forward."""
    if info.compress_type == zipfile.ZIP_STORED:
        return StoredMember(path, file, info)
    if info.compress_type == zipfile.ZIP_DEFLATED and not scattered:
        return DeflatedMember(path, file, info)
    return UnpackedMember(path, file, info)
