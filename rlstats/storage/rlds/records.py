"""A TFRecord file: records end to end, each a length, its checksum, a payload and its checksum."""

from __future__ import annotations

import struct
import threading

import google_crc32c

from rlstats.aliases import Bytes
from rlstats.errors import RlstatsError
from rlstats.files.documents import LFS_POINTER, refuse_lfs_pointer
from rlstats.files.location import Location
from rlstats.files.scratch import Scratch

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
MAX_RECORD_BYTES = 2**31 - 1  # Protobuf's own limit.


def masked_checksum(data: Bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class RecordFile:
    """Safe under threads. The format has no index, so a record is found through the headers before it."""

    def __init__(self, location: Location, count: int) -> None:
        """`count` is how many records the dataset's metadata promises."""
        self.location, self.blob, self._count = location, location.open(), count
        self._size, self._starts, self._lock = self.blob.size, [0], threading.Lock()

    def read(self, number: int, scratch: Scratch) -> tuple[int, memoryview]:
        """Where a record's payload lies, and the payload, verified."""
        with self._lock:
            while len(self._starts) < number + 2:
                self._starts.append(self._end_of(len(self._starts) - 1))
        start, stop = self._starts[number] + _HEADER.size, self._starts[number + 1]
        data = scratch.bytes("record", stop - start)
        self.blob.read_into(start, data)
        payload = data[: -_CHECKSUM.size]
        if (masked_checksum(payload),) != _CHECKSUM.unpack(data[-_CHECKSUM.size :].data):
            raise self.fault(f"is damaged: record {number} fails its checksum")
        return start, payload.data

    def _end_of(self, number: int) -> int:
        start = self._starts[number]
        cut = f"is cut short: it ends after {number:,} of the {self._count:,} episodes in dataset_info.json"
        if start + _HEADER.size > self._size:
            raise self.fault(cut)
        header = self.blob.read(start, _HEADER.size)
        length, checksum = _HEADER.unpack(header.data)
        if masked_checksum(header[:8]) != checksum:
            refuse_lfs_pointer(self.blob.read(0, min(len(LFS_POINTER), self._size)).tobytes(), self.location)
            raise self.fault(f"is damaged: the length of record {number} fails its checksum")
        end: int = start + _HEADER.size + length + _CHECKSUM.size
        if end > self._size:
            raise self.fault(cut)
        if length > MAX_RECORD_BYTES:
            raise self.fault(f"is damaged: record {number} is beyond the 2 GiB that protobuf allows")
        if number == self._count - 1 and end < self._size:
            raise self.fault(f"holds more than the {self._count:,} episodes in dataset_info.json")
        return end

    def fault(self, cause: str) -> RlstatsError:
        return RlstatsError(f"{self.location} {cause}. Download or copy this shard again.")
