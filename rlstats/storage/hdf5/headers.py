"""A shortcut through files of many small HDF5 objects, which cost the library about 100 microseconds each.

It reads the classic structures that h5py writes by default (version 1 in the HDF5 file format specification),
and interprets none but addresses. What a dataset is, the library says, for the first of each kind; a later
one whose describing bytes are the same differs only in where its data lies. Anything unexpected gives None,
and is left to the library.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable
from typing import NamedTuple

from rlstats.files.location import Blob

_LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 8, 16, 17
# Padding, attributes, comments and times say nothing about the values.
_IRRELEVANT = {0, 12, 13, 14, 18}
_CONTIGUOUS, _CHUNKED = b"\x03\x01", b"\x03\x02"
_SOFT_LINK, _UNDEFINED = 2, 2**64 - 1
_MAX_READ = 1 << 16
_PREFIX, _MESSAGE = struct.Struct("<BxHxxxxI"), struct.Struct("<HHB")
_NODE, _SYMBOL, _PAIR = struct.Struct("<4sBBH"), struct.Struct("<QQI20x"), struct.Struct("<QQ")


class Links(NamedTuple):
    members: list[tuple[bytes, int | None]]
    """Each name, and its header's address unless it is a soft link."""


class Stored(NamedTuple):
    kind: Hashable
    """Equal for datasets of one shape, type, fill value, layout and pipeline."""
    data: int
    """The address of the values, or of the index of the chunks."""


class Chunk(NamedTuple):
    chunk_offset: tuple[int, ...]
    filter_mask: int
    byte_offset: int
    size: int


class Headers:
    """For a file with 8-byte addresses and no user block."""

    def __init__(self, file: Blob) -> None:
        self._read = file.read_up_to

    def read(self, address: int) -> Links | Stored | None:
        try:
            messages = self._messages(address)
            table, layout = messages.get(_SYMBOL_TABLE), messages.pop(_LAYOUT, b"")
            if table and len(messages) == 1:
                return self._links(*_PAIR.unpack_from(table, 4))
            at = {_CONTIGUOUS: 6, _CHUNKED: 7}[layout[4:6]]
            data = int.from_bytes(layout[at : at + 8], "little")
            return (
                None
                if data == _UNDEFINED
                else Stored((*messages.items(), layout[:at], layout[at + 8 :]), data)
            )
        except (KeyError, ValueError, OverflowError, OSError, struct.error):
            return None

    def chunks(self, address: int, axes: int) -> list[Chunk] | None:
        """Those of an index that is a single node."""
        entry = struct.Struct(f"<II{axes}Q8xQ")
        try:
            signature, kind, level, count = _NODE.unpack(self._bytes(address, _NODE.size))
            if (signature, kind, level) != (b"TREE", 1, 0):
                return None
            entries = entry.iter_unpack(self._bytes(address + 24, count * entry.size))
            return [Chunk(tuple(origin), mask, offset, size) for size, mask, *origin, offset in entries]
        except (ValueError, OverflowError, OSError):
            return None

    def _bytes(self, address: int, size: int) -> bytes:
        content = self._read(address, min(size, _MAX_READ))
        if len(content) != size:
            raise ValueError
        return content

    def _messages(self, address: int) -> dict[int, bytes]:
        """By type: the flags, three bytes of padding, then the content."""
        start = self._read(address, 320)
        version, remaining, size = _PREFIX.unpack_from(start)
        if version != 1:
            raise ValueError
        blocks = [start[16 : 16 + size] if 16 + size <= len(start) else self._bytes(address + 16, size)]
        messages: dict[int, bytes] = {}
        for block in blocks:
            at = 0
            while at < len(block):
                kind, size, _ = _MESSAGE.unpack_from(block, at)
                remaining -= 1
                if remaining < 0 or kind in messages or at + 8 + size > len(block):
                    raise ValueError
                if kind == _CONTINUATION:
                    blocks.append(self._bytes(*_PAIR.unpack_from(block, at + 8)))
                elif kind not in _IRRELEVANT:
                    messages[kind] = block[at + 4 : at + 8 + size]
                at += 8 + size
        if remaining:
            raise ValueError
        return messages

    def _links(self, tree: int, heap: int) -> Links:
        signature, size, names_at = struct.unpack("<4s4xQ8xQ", self._bytes(heap, 32))
        node = self._bytes(tree, _NODE.size)
        if signature != b"HEAP" or node[:6] != b"TREE\0\0":
            raise ValueError
        names, members = self._bytes(names_at, size), []
        for _, leaf in _PAIR.iter_unpack(self._bytes(tree + 24, 16 * _NODE.unpack(node)[3])):
            signature, version, _, count = _NODE.unpack(self._bytes(leaf, _NODE.size))
            if (signature, version) != (b"SNOD", 1):
                raise ValueError
            for name, header, cached in _SYMBOL.iter_unpack(self._bytes(leaf + 8, count * _SYMBOL.size)):
                members.append((names[name : names.index(0, name)], None if cached == _SOFT_LINK else header))
        return Links(members)
