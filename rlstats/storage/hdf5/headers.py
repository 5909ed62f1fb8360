"""Read the headers of HDF5 objects directly. The library takes about 100 microseconds for each.

It reads the classic structures that h5py writes by default (version 1 in the HDF5 file format specification),
and interprets nothing in them but addresses. The library describes the first dataset of each kind, and a
later one with the same header differs only in where its data lies. Anything unexpected gives None, and is
left to the library.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from rlstats.files.location import Blob, OpenFile

_LAYOUT, _ATTRIBUTE, _CONTINUATION, _SYMBOL_TABLE = 8, 12, 16, 17
# Padding, attributes, comments and times say nothing about the values.
_IRRELEVANT = {0, _ATTRIBUTE, 13, 14, 18}
_CONTIGUOUS, _CHUNKED = b"\x03\x01", b"\x03\x02"
_SOFT_LINK, _SHARED, _UNDEFINED = 2, 2, 2**64 - 1
_MAX_READ, _MAX_MEMBERS, MAX_REMEMBERED = 64 << 20, 4_000_000, 1 << 14
# h5py puts a small group's header, index and names side by side, and this takes them in one read.
_WINDOW = 1536
# In a large file they lie in a few blocks that fill side by side. On a local disk those are kept, in pages.
_PAGE, _PAGES_KEPT = 4096, 64
# How the header of a group begins if it says nothing but where its index and its names are.
_BARE_GROUP = struct.pack("<BxHII4xHH4x", 1, 1, 1, 24, 17, 16)
_SUPERBLOCK = struct.Struct("<9s4x2s9xQ8xQQ8xQ")
_PREFIX, _MESSAGE = struct.Struct("<BxHxxxxI"), struct.Struct("<HHB")
_NODE, _SYMBOL, _PAIR = struct.Struct("<4sBBH"), struct.Struct("<QQI20x"), struct.Struct("<QQ")
_TREE = struct.Struct("<4sBBH24xQ")
_HEAP, _ADDRESS = struct.Struct("<4s4xQ8xQ"), struct.Struct("<Q")
_FAILURES = (KeyError, ValueError, OverflowError, OSError, struct.error)
# Most headers equal an earlier one but for the address of their data, and need not be parsed again. The first
# table says, by a header's first bytes, where that address may lie. The second gives the kind by the rest.
_ADDRESS_PLACES: dict[bytes, tuple[int, ...]] = {}
_SEEN: dict[tuple[bytes, bytes], bytes] = {}


class GroupHeader(NamedTuple):
    """The header of a group."""

    members: dict[bytes, int | None]
    """For each name, the address of its header, or None for a soft link."""
    attributes: bytes
    """The messages of its attributes end to end, each with its name in it."""


class ArrayHeader(NamedTuple):
    """The header of a dataset."""

    kind: bytes
    """Equal, in any file, for datasets of one shape, type, fill value, layout and pipeline."""
    data: int
    """The address of the values, or of the index of the chunks."""


class Chunk(NamedTuple):
    chunk_offset: tuple[int, ...]
    filter_mask: int
    byte_offset: int
    size: int


class Headers:
    """Reads headers, on one thread at a time, from a file with 8-byte addresses and no user block."""

    def __init__(self, file: Blob) -> None:
        self._file, self._window, self._window_at = file, b"", 0
        self._page = _PAGE if isinstance(file, OpenFile) else 1
        self._pages: dict[int, bytes] = {}

    def root(self) -> int | None:
        """Return the root's address, if the file is complete and of the classic kind."""
        try:
            start, sizes, base, end, driver, root = _SUPERBLOCK.unpack(self._bytes(0, _SUPERBLOCK.size))
        except _FAILURES:
            return None
        is_classic = (start, sizes, base, driver) == (b"\x89HDF\r\n\x1a\n\0", b"\x08\x08", 0, _UNDEFINED)
        return root if is_classic and end <= self._file.size else None

    def read(self, address: int) -> GroupHeader | ArrayHeader | None:
        try:
            window, start = self._reach(address, 40)
            head = window[start : start + 24]
            if head == _BARE_GROUP:
                return GroupHeader(self._members(*_PAIR.unpack_from(window, start + 24)), b"")
            version, count, size = _PREFIX.unpack_from(head)
            if version != 1:
                return None
            header = window[start : start + 16 + size]
            if len(header) < 16 + size:
                header = self._bytes(address, 16 + size)
            for at in _ADDRESS_PLACES.get(head, ()):
                if kind := _SEEN.get((header[:at], header[at + 8 :])):
                    data = int.from_bytes(header[at : at + 8], "little")
                    return None if data == _UNDEFINED else ArrayHeader(kind, data)
            return self._parse(header, count)
        except _FAILURES:
            return None

    def chunks(self, address: int, axes: int) -> list[Chunk] | None:
        """Return the chunks that an index lists, if it is a single node."""
        entry = struct.Struct(f"<II{axes}Q8xQ")
        try:
            signature, kind, level, count = _NODE.unpack(self._bytes(address, _NODE.size))
            if (signature, kind, level) != (b"TREE", 1, 0):
                return None
            entries = entry.iter_unpack(self._bytes(address + 24, count * entry.size))
            return [Chunk(tuple(origin), mask, offset, size) for size, mask, *origin, offset in entries]
        except _FAILURES:
            return None

    def _reach(self, address: int, size: int) -> tuple[bytes, int]:
        """Return a piece of the file that holds these bytes, and where in it they begin."""
        at = address - self._window_at
        if at < 0 or at + size > len(self._window):
            at = address % self._page
            start = self._window_at = address - at
            self._window = self._pages.get(start, b"")
            if len(self._window) < at + size:
                self._window = self._file.read_up_to(
                    start, self._page - 1 + max(min(size, _MAX_READ), _WINDOW)
                )
                if len(self._window) < at + size:
                    raise ValueError
                if len(self._pages) >= _PAGES_KEPT:
                    self._pages.clear()
                if size <= _WINDOW:
                    self._pages[start] = self._window
        return self._window, at

    def _bytes(self, address: int, size: int) -> bytes:
        window, at = self._reach(address, size)
        return window[at : at + size]

    def _parse(self, header: bytes, remaining: int) -> GroupHeader | ArrayHeader | None:
        blocks, layout_at, attributes = [header[16:]], 0, list[bytes]()
        messages: dict[int, bytes] = {}  # By type: the flags, three bytes of padding, then the content.
        for block in blocks:
            at = 0
            while at < len(block):
                kind, size, flags = _MESSAGE.unpack_from(block, at)
                remaining -= 1
                if remaining < 0 or kind in messages or at + 8 + size > len(block):
                    return None
                if kind == _CONTINUATION:
                    blocks.append(self._bytes(*_PAIR.unpack_from(block, at + 8)))
                elif kind in _IRRELEVANT:
                    attributes += [block[at : at + 8 + size]] if kind == _ATTRIBUTE else []
                elif flags & _SHARED:  # It is an address, which means something else in another file.
                    return None
                else:
                    messages[kind] = block[at + 4 : at + 8 + size]
                    layout_at = 16 + at + 4 if kind == _LAYOUT else layout_at
                at += 8 + size
        if remaining:
            return None
        if _SYMBOL_TABLE in messages and len(messages) == 1:
            return GroupHeader(
                self._members(*_PAIR.unpack_from(messages[_SYMBOL_TABLE], 4)), b"".join(attributes)
            )
        layout = messages.pop(_LAYOUT)
        at = {_CONTIGUOUS: 6, _CHUNKED: 7}[layout[4:6]]
        described = repr((messages, layout[:at], layout[at + 8 :])).encode()
        data = _ADDRESS.unpack_from(layout, at)[0]
        if len(blocks) == 1:
            _remember(header, layout_at + at, described)
        return None if data == _UNDEFINED else ArrayHeader(described, data)

    def _members(self, tree: int, heap: int) -> dict[bytes, int | None]:
        leaves = self._leaves(tree)
        signature, size, names_at = _HEAP.unpack_from(*self._reach(heap, _HEAP.size))
        if signature != b"HEAP":
            raise ValueError
        names = self._bytes(names_at, size)
        members: dict[bytes, int | None] = {}
        for leaf in leaves:
            signature, version, _, count = _NODE.unpack_from(*self._reach(leaf, _NODE.size))
            if signature != b"SNOD" or version != 1 or len(members) > _MAX_MEMBERS:
                raise ValueError
            for name, header, cached in _SYMBOL.iter_unpack(self._bytes(leaf + 8, count * _SYMBOL.size)):
                members[names[name : names.index(0, name)]] = None if cached == _SOFT_LINK else header
        return members

    def _leaves(self, tree: int) -> list[int]:
        signature, kind, height, count, only = _TREE.unpack_from(*self._reach(tree, _TREE.size))
        if (signature, kind, height, count) == (b"TREE", 0, 0, 1):
            return [only]
        nodes, level = [tree], None
        while level != 0:
            above, due, nodes = nodes, level and level - 1, []
            for node in above:
                signature, kind, level, count = _NODE.unpack(self._bytes(node, _NODE.size))
                if signature != b"TREE" or kind or due not in (None, level) or len(nodes) > _MAX_MEMBERS:
                    raise ValueError
                nodes += [child for _, child in _PAIR.iter_unpack(self._bytes(node + 24, 16 * count))]
            if not nodes:
                break
        return nodes


def _remember(header: bytes, at: int, kind: bytes) -> None:
    if len(_SEEN) >= MAX_REMEMBERED:
        _SEEN.clear()
        _ADDRESS_PLACES.clear()
    if len(header) <= _WINDOW:
        _ADDRESS_PLACES[header[:24]] = tuple({at, *_ADDRESS_PLACES.get(header[:24], ())})
        _SEEN[header[:at], header[at + 8 :]] = kind
