"""Arrays whose codecs only zarr itself knows. It reads the same `Keys` as the direct reader does."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.abc.store import Store as LibraryStore
from zarr.core.buffer import Buffer, BufferPrototype

from rlstats.files.scratch import Scratch
from rlstats.storage.zarr.keys import Keys


def open_array(keys: Keys, path: str, version: Any) -> Any:
    return zarr.open_array(_KeysForZarr(keys), path=path, mode="r", zarr_format=version)


class _KeysForZarr(LibraryStore):
    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, keys: Keys) -> None:
        super().__init__(read_only=True)
        self._keys = keys

    def __eq__(self, other: object) -> bool:
        return self is other

    def _read(self, key: str, prototype: BufferPrototype, wanted: ByteRequest | None) -> Buffer | None:
        size = self._keys.size(key)
        if size is None:
            return None
        span = range(size)
        match wanted:
            case RangeByteRequest(start, end):
                span = span[start:end]
            case OffsetByteRequest(offset):
                span = span[offset:]
            case SuffixByteRequest(suffix):
                span = span[max(size - suffix, 0) :]
        return prototype.buffer.from_bytes(self._keys.read(key, span.start, len(span), Scratch()).tobytes())

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        return await asyncio.to_thread(self._read, key, prototype, byte_range)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> Any:
        return [await self.get(key, prototype, wanted) for key, wanted in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._keys.size, key) is not None

    def _unsupported(self, *arguments: Any) -> Any:
        raise NotImplementedError("only the keys of one array are read")

    set = delete = list = list_prefix = list_dir = _unsupported  # type: ignore[assignment]
