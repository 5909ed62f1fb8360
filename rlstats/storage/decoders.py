"""Decode chunks without the GIL. Unlike the libraries' own reads, these insist on the exact decoded size."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import deflate
import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Bytes
from rlstats.files.buffers import Scratch

# The encoded bytes, the decoded size, the size of an element, and memory to decode into.
Decoder = Callable[[Bytes, int, int, Scratch], Bytes]

CHECKSUMS = ("crc32c", "fletcher32")
COMPRESSORS = ("blosc", "gzip", "lz4", "zlib", "zstd")


class ChecksumError(ValueError):
    pass


# Codecs report damage in these ways.
DECODING_ERRORS = (ValueError, RuntimeError, EOFError, OSError, struct.error, deflate.DeflateError)


def is_supported(encoding: Sequence[str]) -> bool:
    """Return whether `decode` knows these steps: in the order of writing, shuffle, compress and checksums."""
    steps = list(encoding)
    while steps and steps[-1] in CHECKSUMS:
        steps.pop()
    if steps and steps[-1] in COMPRESSORS:
        steps.pop()
    return steps in ([], ["shuffle"])


def decode(data: Bytes, encoding: Sequence[str], size: int, itemsize: int, scratch: Scratch) -> Bytes:
    """Undo the steps of `encoding`, which must give `size` bytes. The result may lie in `scratch`."""
    for step in reversed(encoding):
        data = _DECODERS[step](data, size, itemsize, scratch)
    _expect(len(data), size)
    return data


def first_rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> int | None:
    """Return the flat position of the first integer that would change as `dtype`, or None.

    NumPy calls the cast from 64-bit integers to float64 safe, though it rounds above 2**53.
    """
    if values.dtype.kind not in "iu" or dtype.kind != "f" or values.itemsize < dtype.itemsize:
        return None
    with np.errstate(all="ignore"):  # The largest integers round up, and out of their own range.
        cast = values.astype(dtype)
        changed = (cast.astype(values.dtype) != values) | (cast >= float(np.iinfo(values.dtype).max))
    return int(changed.argmax()) if changed.any() else None


def _expect(found: int, size: int) -> None:
    if found != size:
        raise ValueError(f"a chunk holds {found:,} bytes where {size:,} are due")


def _zlib(data: Bytes, size: int, itemsize: int, scratch: Scratch) -> Bytes:
    return np.frombuffer(deflate.zlib_decompress(data, size), np.uint8)


def _gzip(data: Bytes, size: int, itemsize: int, scratch: Scratch) -> Bytes:
    return np.frombuffer(deflate.gzip_decompress(data, size), np.uint8)


def _blosc(data: Bytes, size: int, itemsize: int, scratch: Scratch) -> Bytes:
    # Blosc trusts its header, and would read past the end of a truncated chunk.
    decoded, _, stored = struct.unpack_from("<III", data.data, 4)
    _expect(decoded, size)
    if stored > len(data):
        _expect(len(data), stored)
    if data[0] == 2 and data[2] & 2:  # Version 2 marks what would not shrink, and stores it as it is.
        return data[16:stored]
    from numcodecs import blosc

    out = scratch.bytes("decoded", size)
    blosc.decompress(data, out)
    return out


def _lz4(data: Bytes, size: int, itemsize: int, scratch: Scratch) -> Bytes:
    from numcodecs import lz4

    _expect(struct.unpack_from("<I", data.data)[0], size)
    out = scratch.bytes("decoded", size)
    lz4.decompress(data, out)
    return out


def _zstd(data: Bytes, size: int, itemsize: int, scratch: Scratch) -> Bytes:
    from numcodecs import zstd

    declared = _zstd_content_size(data)
    if declared > size:
        _expect(declared, size)
    if declared != size:  # Streamed, or in several frames.
        return np.frombuffer(zstd.decompress(data), np.uint8)
    out = scratch.bytes("decoded", size)
    zstd.decompress(data, out)
    return out


def _zstd_content_size(data: Bytes) -> int:
    """Return the size that the first frame's header declares (RFC 8878, 3.1.1.1), or 0 if it has none."""
    magic, flags = struct.unpack_from("<IB", data.data)
    single_segment = flags >> 5 & 1
    width = (single_segment, 2, 4, 8)[flags >> 6]
    if magic != 0xFD2FB528:
        return 0
    at = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    return int.from_bytes(data[at : at + width].tobytes(), "little") + (256 if width == 2 else 0)


def _unshuffle(data: Bytes, size: int, itemsize: int, scratch: Scratch) -> Bytes:
    _expect(len(data), size)
    out = scratch.bytes("unshuffled", size)
    for place, plane in enumerate(data.reshape(itemsize, -1)):
        out[place::itemsize] = plane
    return out


def _checked_by(name: str) -> Decoder:
    def check(data: Bytes, size: int, itemsize: int, scratch: Scratch) -> Bytes:
        import numcodecs

        codec = numcodecs.get_codec({"id": name})
        if len(data) <= 4 or bytes(codec.encode(data[:-4])[-4:]) != data[-4:].tobytes():
            raise ChecksumError(f"its {name} checksum fails")
        return data[:-4]

    return check


_DECODERS: dict[str, Decoder] = {
    "blosc": _blosc,
    "gzip": _gzip,
    "lz4": _lz4,
    "shuffle": _unshuffle,
    "zlib": _zlib,
    "zstd": _zstd,
    **{name: _checked_by(name) for name in CHECKSUMS},
}
