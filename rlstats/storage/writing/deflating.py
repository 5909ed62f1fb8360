"""gzip and zlib through libdeflate and ISA-L, which release the GIL and far outrun zlib."""

from __future__ import annotations

from typing import Any

import deflate
import numpy as np
from isal import isal_zlib

_PROBES, _PROBE_BYTES = 4, 4096
_NOISE_RATIO, _TOLERATED_GROWTH = 0.85, 1.02


def deflated(container: str, content: Any, level: int) -> bytes:
    """`container` is gzip or zlib."""
    data = np.frombuffer(content, np.uint8)
    if 1 <= level <= 6 and len(data) >= 4 * _PROBES * _PROBE_BYTES:
        sample = data[: len(data) - len(data) % _PROBES].reshape(_PROBES, -1)[:, -_PROBE_BYTES:].tobytes()
        ratio = len(deflate.deflate_compress(sample, 1)) / len(sample)
        # Noisy floats hold few repeats, so looking harder gains nothing. ISA-L is three times as fast again,
        # and its result is kept if it is about as small as the sample promised.
        if ratio > _NOISE_RATIO:
            quick = isal_zlib.compress(data.data, 1, 31 if container == "gzip" else 15)
            if len(quick) <= _TOLERATED_GROWTH * ratio * len(data):
                return quick
            level = 1
    encoded: bytes = getattr(deflate, f"{container}_compress")(data, level)
    return encoded
