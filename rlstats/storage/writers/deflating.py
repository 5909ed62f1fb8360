"""gzip and zlib through libdeflate and ISA-L, which release the GIL and far outrun zlib."""

from __future__ import annotations

from typing import Any

import deflate
import numpy as np
from isal import isal_zlib

_PROBES, _PROBE_BYTES, _NOISE_RATIO = 4, 1024, 0.85


def deflated(container: str, content: Any, level: int) -> bytes:
    """`container` is gzip or zlib."""
    data = np.frombuffer(content, np.uint8)
    # Noisy floats hold few repeats. ISA-L then gives the size of the usual levels, three times as fast.
    if 1 <= level <= 6 and _is_noise(data):
        return isal_zlib.compress(data.data, 1, 31 if container == "gzip" else 15)
    encoded: bytes = getattr(deflate, f"{container}_compress")(data, level)
    return encoded


def _is_noise(data: np.ndarray[Any, np.dtype[np.uint8]]) -> bool:
    if len(data) < 8 * _PROBES * _PROBE_BYTES:
        return False
    sample = data[: len(data) - len(data) % _PROBES].reshape(_PROBES, -1)[:, -_PROBE_BYTES:].tobytes()
    return len(deflate.deflate_compress(sample, 1)) > _NOISE_RATIO * len(sample)
