"""gzip and zlib through libdeflate, which releases the GIL and is a few times as fast as zlib."""

from __future__ import annotations

from typing import Any

import deflate
import numpy as np

_PROBES, _PROBE_BYTES, _NOISE_RATIO = 4, 1024, 0.85


def deflated(container: str, content: Any, level: int) -> bytes:
    """`container` is gzip or zlib."""
    data = np.frombuffer(content, np.uint8)
    # Noisy floats hold few repeats. Level 1 then gives the size of the usual levels, half again as fast.
    if 1 < level <= 6 and _is_noise(data):
        level = 1
    encoded: bytes = getattr(deflate, f"{container}_compress")(data, level)
    return encoded


def _is_noise(data: np.ndarray[Any, np.dtype[np.uint8]]) -> bool:
    if len(data) < 8 * _PROBES * _PROBE_BYTES:
        return False
    sample = data[: len(data) - len(data) % _PROBES].reshape(_PROBES, -1)[:, -_PROBE_BYTES:].tobytes()
    return len(deflate.deflate_compress(sample, 1)) > _NOISE_RATIO * len(sample)
