"""Read any range of a zip member in bounded memory, and only from a member whose checksum holds.

The checksum covers the whole member, while a command may read only a part. So opening a member takes one pass
over all of it. For a deflated member that pass leaves bookmarks, from which several threads can then inflate
at once. Other compressed members are unpacked into a temporary file.
"""

from __future__ import annotations

import functools
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import deflate
import numpy as np

from rlstats.aliases import Bytes
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.buffers import PIECE_BYTES
from rlstats.files.location import Blob, Location, read_exactly

# A bookmark holds an inflater's state, about 100 kB. The recent ones are where reads have stopped.
_BOOKMARKS, _RECENT_BOOKMARKS, _LEAST_SPACING = 128, 64, 2 << 20
_INPUT_BYTES, _USUAL_EXTRA_BYTES = 64 << 10, 64
# A deflate stream begins with its code tables.
_TABLE_BYTES = 512
_LOCAL_HEADER = struct.Struct("<4s22xHH")

Place = tuple[int, int, int, int, int]
"""The offset and the size of a member's packed bytes, its checksum, whole size and method."""
Reader = Callable[[int, Bytes], None]
"""A function that fills a buffer with the bytes at an offset. It is safe under threads."""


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
    """Return where a member's bytes begin. Its own header may differ in length from the listed one."""
    header = file.read_up_to(info.header_offset, _LOCAL_HEADER.size)
    signature, name, extra = _LOCAL_HEADER.unpack(header.ljust(_LOCAL_HEADER.size))
    if signature != b"PK\x03\x04":
        raise ValueError("its header in the archive is damaged")
    return int(info.header_offset + _LOCAL_HEADER.size + name + extra)


def stored_range(info: zipfile.ZipInfo, span: range) -> range:
    """Return roughly where a span of a member lies, for prefetching, without reading its header."""
    header = _LOCAL_HEADER.size + len(info.filename) + _USUAL_EXTRA_BYTES
    start = span.start if info.compress_type == zipfile.ZIP_STORED else 0
    return range(info.header_offset + start, info.header_offset + header + min(span.stop, info.compress_size))


def place_of(file: Blob, info: zipfile.ZipInfo) -> Place | None:
    """Return the place of a member that is stored or deflated, and not encrypted."""
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & 0x61:
        return None
    return data_offset(file, info), info.compress_size, info.CRC, info.file_size, info.compress_type


def read_start(file: Blob, place: Place, size: int) -> bytes:
    """Return about the first `size` bytes of a member. If that is all of it, its checksum is verified.

    Damage raises ValueError, zlib.error or deflate.DeflateError.
    """
    offset, packed_size, checksum, whole_size, method = place
    is_whole = whole_size <= size
    due = min(packed_size, 2 * size + _INPUT_BYTES) if is_whole else min(packed_size, size + _TABLE_BYTES)
    content = file.read_up_to(offset, due)
    if method == zipfile.ZIP_DEFLATED and is_whole:
        content = bytes(deflate.deflate_decompress(content, whole_size))
    elif method == zipfile.ZIP_DEFLATED:
        content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, size)
    if is_whole and (len(content), deflate.crc32(content)) != (whole_size, checksum):
        raise ValueError("its CRC-32 checksum fails")
    return content


def open_member(path: Location, file: Blob, info: zipfile.ZipInfo, *, scattered: bool) -> Reader:
    """Verify a member, and return its reader. `scattered` says that reads will not run forward.

    Damage raises ValueError, EOFError or zlib.error.
    """
    file.prefetch([stored_range(info, range(info.compress_size))])
    start = data_offset(file, info)
    if info.compress_type == zipfile.ZIP_STORED:
        offsets, size = range(0, info.file_size, PIECE_BYTES), info.file_size
        _verify(info, (file.read(start + at, min(PIECE_BYTES, size - at)) for at in offsets))
        return lambda offset, out: file.read_into(start + offset, out)
    if info.compress_type == zipfile.ZIP_DEFLATED and not scattered:
        member = _DeflatedMember(file)
        _verify(info, member.first_pass(start, info.file_size))
        return member.read
    with io_errors(f"unpack {info.filename} of {path} into {tempfile.gettempdir()} (set by TMPDIR)"):
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        copy.writelines(_unpacked_pieces(file, info))
        copy.flush()
    reader = functools.partial(read_exactly, copy.fileno())
    weakref.finalize(reader, copy.close)
    return reader


def _verify(info: zipfile.ZipInfo, pieces: Iterable[Bytes | bytes]) -> None:
    checksum = 0
    for piece in pieces:
        checksum = deflate.crc32(piece, checksum)
    if checksum != info.CRC:
        raise ValueError("its CRC-32 checksum fails")


def _unpacked_pieces(file: Blob, info: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield a member's bytes as `zipfile` gives them, which checks the checksum at the end."""
    try:
        with file.as_file() as reader, zipfile.ZipFile(reader) as archive, archive.open(info) as packed:
            yield from iter(lambda: packed.read(PIECE_BYTES), b"")
    except Exception as error:  # Each decompressor fails in its own way.
        raise ValueError(error) from error


@dataclass(eq=False)
class _Cursor:
    """A place in a deflate stream: `source` in the file, and `position` in the inflated bytes."""

    inflater: Any
    source: int
    position: int = 0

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


class _DeflatedMember:
    """Inflates from the nearest bookmark: one of the first pass, or one where an earlier read stopped."""

    def __init__(self, file: Blob) -> None:
        self._file, self._lock = file, threading.Lock()
        self._bookmarks: list[_Cursor] = []
        self._recent: list[_Cursor] = []

    def first_pass(self, start: int, size: int) -> Iterator[bytes]:
        """Yield all the inflated bytes, and leave evenly spaced bookmarks."""
        cursor, spacing = _Cursor(zlib.decompressobj(-zlib.MAX_WBITS), start), size // _BOOKMARKS
        while cursor.position < size:
            self._bookmarks.append(cursor.copy())
            yield from cursor.advance(self._file, min(cursor.position + max(spacing, _LEAST_SPACING), size))

    def read(self, offset: int, out: Bytes) -> None:
        with self._lock:
            before = (one for one in self._bookmarks + self._recent if one.position <= offset)
            nearest = max(before, key=lambda one: one.position)
            cursor = nearest.copy()
            if nearest.position == offset and nearest in self._recent:  # Its reader has now moved on.
                self._recent.remove(nearest)
        for _ in cursor.advance(self._file, offset):
            pass
        for piece in cursor.advance(self._file, offset + len(out)):
            stop = cursor.position - offset
            out[stop - len(piece) : stop] = np.frombuffer(piece, np.uint8)
        with self._lock:
            self._recent = [cursor, *self._recent[: _RECENT_BOOKMARKS - 1]]
