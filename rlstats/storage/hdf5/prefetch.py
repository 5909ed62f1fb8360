"""Fetch the metadata of a remote HDF5 file in few round trips.

The library asks for metadata a few hundred bytes at a time, and waits for each piece under a global lock.
So all objects are first opened through a reader that requests missing bytes and fails instead of waiting,
and those that failed are tried again when the bytes have come. No result depends on any of this.
"""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o

from rlstats.files.location import Blob, BlobReader
from rlstats.kernels.hdf5 import FEW_CHUNKS

_LARGE_GROUP, _MOST_TRIES, _MOST_OBJECTS, _DEEPEST = 64, 12, 100_000, 8
_NODE_HEAD, _SYMBOL_NODE_BYTES, _MEMBERS_A_NODE, _CHUNK_FANOUT = 24, 328, 5, 64
# Newer indices: the inner blocks of a fractal heap, a version 2 B-tree and an extensible array.
_INNER_BLOCKS = (b"FHIB", b"BTIN", b"EAIB", b"EASB")
_LINK_TREES = (b"BTHD\0\5", b"BTHD\0\6")
_BLOCK_BYTES = 4 << 10


class IndexFollower(BlobReader):
    """A reader that requests the nodes below each node of an index that the library reads."""

    def __init__(self, blob: Blob) -> None:
        super().__init__(blob)
        self._followed = set[int]()

    def readinto(self, buffer: Any) -> int:
        offset, count = self.tell(), super().readinto(buffer)
        head = bytes(memoryview(buffer)[:6])
        if head.startswith((b"TREE", *_INNER_BLOCKS, *_LINK_TREES)) and offset not in self._followed:
            with contextlib.suppress(struct.error, EOFError, IndexError):  # Values can look like a node.
                self._follow(offset, bytes(memoryview(buffer)[: min(count, 1 << 16)]))
        return count

    def _follow(self, offset: int, node: bytes) -> None:
        self._followed.add(offset)
        if node.startswith(b"TREE"):
            self._follow_tree(node)
        elif node.startswith(_LINK_TREES):
            self.blob.expect_episodes(struct.unpack_from("<Q", node, 26)[0])
        elif len(node) > 8:
            # Request whatever looks like an address. A wrong guess costs one small request.
            numbers = np.ndarray(len(node) - 7, "<u8", node, strides=(1,))
            addresses = numbers[(numbers > 1024) & (numbers < self.blob.size)][:256].tolist()
            self.blob.prefetch(range(at, at + _BLOCK_BYTES) for at in addresses)

    def _follow_tree(self, root: bytes) -> None:
        is_group, nodes = root[4] == 0, [root]
        key = 8 if is_group else (len(root) - _NODE_HEAD - 8 * _CHUNK_FANOUT) // (_CHUNK_FANOUT + 1)
        for _ in range(min(root[5], _DEEPEST) if key > 0 else 0):
            below = [at for at in _children(nodes, key) if at not in self._followed][:_MOST_OBJECTS]
            self._followed.update(below)
            nodes = [
                node.tobytes() for node in self.blob.read_ranges(range(at, at + len(root)) for at in below)
            ]
        if is_group:
            leaves = _children(nodes, key)
            self.blob.expect_episodes(len(leaves) * _MEMBERS_A_NODE)
            self.blob.prefetch(range(at, at + _SYMBOL_NODE_BYTES) for at in leaves)


def _children(nodes: Iterable[bytes], key: int) -> list[int]:
    return [
        struct.unpack_from("<Q", node, _NODE_HEAD + key + i * (key + 8))[0]
        for node in nodes
        if node.startswith(b"TREE")
        for i in range(struct.unpack_from("<H", node, 6)[0])
    ]


class NonBlockingReader(IndexFollower):
    """A reader that fails where it would have to wait, and notes the bytes that it `missed`."""

    missed: range | None = None

    def readinto(self, buffer: Any) -> int:
        span = range(self.tell(), min(self.tell() + len(buffer), self.blob.size))
        if not self.blob.has(span):
            self.missed = span
            raise BlockingIOError
        return super().readinto(buffer)


class PendingObject(NamedTuple):
    """A group or array whose header is yet to be fetched."""

    parent: Any
    """None for the file's root."""
    name: bytes
    depth: int = 0
    tries: int = 0


def reader_for(blob: Blob) -> IndexFollower:
    """Return the reader through which the library opens a remote file, with its first headers fetched."""
    prefetch_headers(blob, [b""])
    return IndexFollower(blob)


def prefetch_headers(blob: Blob, paths: Iterable[bytes], *, chunks: bool = False) -> None:
    """Fetch the headers at and below `paths`, but for the members of large groups.

    With `chunks`, the index of each array's chunks is fetched too.
    """
    if blob.is_whole:
        return
    reader, file = NonBlockingReader(blob), None
    pending, room = [PendingObject(None, path or b"/") for path in paths], _MOST_OBJECTS
    try:
        while pending:
            postponed, missed = list[PendingObject](), list[range]()
            while pending and room:
                item, reader.missed = pending.pop(), None
                try:
                    file = file or h5py.File(reader, "r")
                    pending += _visit(item._replace(parent=item.parent or file.id), chunks)
                    room -= 1
                except Exception as error:  # Damage is for the real read to report.
                    if isinstance(error.__cause__, KeyboardInterrupt):
                        raise error.__cause__ from None
                    if reader.missed and item.tries < _MOST_TRIES:
                        postponed.append(item._replace(tries=item.tries + 1))
                        missed.append(reader.missed)
            for span in missed:
                blob.read(span.start, len(span))
            pending = postponed if room else []
    finally:
        if file is not None:
            file.close()


def _visit(item: PendingObject, chunks: bool) -> list[PendingObject]:
    """Open an object, and return its members."""
    node = h5o.open(item.parent, item.name)
    if isinstance(node, h5d.DatasetID) and (sides := h5py.Dataset(node).chunks):
        grid = (-(-n // side) for n, side in zip(node.shape, sides, strict=True))
        if chunks or math.prod(grid) <= FEW_CHUNKS:
            node.get_num_chunks()
    if not isinstance(node, h5g.GroupID) or item.depth > _DEEPEST:
        return []
    links: list[tuple[int, bytes]] = []

    def note(name: bytes, link: Any) -> None:
        if link.type == h5l.TYPE_HARD:
            links.append((link.u, name))

    node.links.iterate(note, info=True)
    # They are taken from the end, and what is fetched for one header may hold the next.
    below = [PendingObject(node, name, item.depth + 1) for _, name in sorted(links, reverse=True)]
    return below if len(below) <= _LARGE_GROUP else []
