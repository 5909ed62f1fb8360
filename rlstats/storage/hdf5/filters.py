"""HDF5's filters: their names, whether they are installed, and which the fast path decodes."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

from h5py import h5z

from rlstats.aliases import Shape
from rlstats.storage import decoders

JPEG = 32019
_DECODERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32001: "blosc", 32015: "zstd"}
_FILTER_NAMES = {
    **_DECODERS,
    1: "gzip",
    4: "szip",
    5: "n-bit",
    6: "scale-offset",
    307: "bzip2",
    32000: "lzf",
    32004: "lz4",
    32008: "bitshuffle",
    32013: "zfp",
    32019: "jpeg",
    32026: "blosc2",
}


class Pipeline(NamedTuple):
    codecs: tuple[str, ...]
    description: str
    problem: str | None
    steps: tuple[str, ...] | None
    """The fast path's, if it knows them all."""


def filter_ids(properties: Any) -> tuple[int, ...]:
    return tuple(properties.get_filter(i)[0] for i in range(properties.get_nfilters()))


@functools.lru_cache(maxsize=4096)
def pipeline(chunks: Shape, filters: tuple[int, ...]) -> Pipeline:
    names = [_FILTER_NAMES.get(code, f"filter {code}") for code in filters]
    if not all(map(h5z.filter_avail, filters)):
        load_plugins()
    missing = [name for name, code in zip(names, filters, strict=True) if not h5z.filter_avail(code)]
    remedy = "Install it with: pip install hdf5plugin"
    problem = f"it needs the HDF5 filter {missing[0]}, which is not installed. {remedy}" if missing else None
    steps = tuple(_DECODERS.get(code, "") for code in filters)
    storage = ", ".join([f"chunks {'x'.join(map(str, chunks))}", *names])
    return Pipeline(tuple(names), storage, problem, steps if decoders.is_supported(steps) else None)


def load_plugins() -> None:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401
