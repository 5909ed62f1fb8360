"""Read and decode a dataset's bytes on all cores, with no arithmetic and no code of rlstats."""

from __future__ import annotations

import json
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import deflate
import h5py
import numcodecs
import numpy as np

CORES = len(os.sched_getaffinity(0))
PIECE = 2 << 20
Task = Callable[[], object]
_own = threading.local()


def buffer(name: str, size: int) -> Any:
    """Reused, and half a page from where files begin, since some processors copy slowly in step with them."""
    if len(getattr(_own, name, ())) < size:
        memory = np.empty(2 * size + 4096, np.uint8)
        setattr(_own, name, memory[(1024 - memory.ctypes.data) % 4096 :])
    return getattr(_own, name)[:size]


def read(path: Path, spans: list[tuple[int, int]], decode: Callable[[Any], object] = len) -> Task:
    def task() -> None:
        with open(path, "rb", buffering=0) as file:
            for offset, size in spans:
                data = buffer("stored", size)
                decode(data[: os.preadv(file.fileno(), [data], offset)])

    return task


def whole_file(path: Path) -> Iterator[Task]:
    size = path.stat().st_size
    for start in range(0, size, 8 * PIECE):
        yield read(
            path, [(at, min(PIECE, size - at)) for at in range(start, min(start + 8 * PIECE, size), PIECE)]
        )


def hdf5_tasks(path: Path) -> Iterator[Task]:
    with h5py.File(path) as file:
        compressed = [node for node in file.values() if getattr(node, "compression", None)]
        for array in compressed:
            assert array.compression == "gzip" and not array.shuffle
            size, spans = math.prod(array.chunks) * array.dtype.itemsize, []
            array.id.chunk_iter(lambda chunk, spans=spans: spans.append((chunk.byte_offset, chunk.size)))
            for at in range(0, len(spans), 16):
                yield read(path, spans[at : at + 16], lambda data, n=size: deflate.zlib_decompress(data, n))
    if not compressed:
        yield from whole_file(path)


def zarr_tasks(folder: Path) -> Iterator[Task]:
    inner = 0
    if (folder / ".zarray").exists():
        metadata = json.loads((folder / ".zarray").read_text())
        codec, chunks = numcodecs.get_codec(metadata["compressor"]), metadata["chunks"]
    else:
        metadata = json.loads((folder / "zarr.json").read_text())
        codec, chunks = numcodecs.Zstd(), metadata["chunk_grid"]["configuration"]["chunk_shape"]
        if shape := metadata["codecs"][0]["configuration"].get("chunk_shape"):
            inner, chunks = math.prod(chunks) // math.prod(shape), shape

    def decode(data: Any) -> None:
        if not (codec.codec_id == "blosc" and data[2] & 2):  # What would not shrink is stored as it is.
            codec.decode(data, buffer("decoded", 4 * math.prod(chunks)))

    for file in folder.rglob("[0-9]*"):
        if file.is_file():
            size = file.stat().st_size
            index = np.fromfile(file, "<u8", 2 * inner, offset=size - 16 * inner - 4).reshape(-1, 2)
            spans = [(at, n) for at, n in index.tolist() if n < size] if inner else [(0, size)]
            yield read(file, spans, decode)


def parquet_tasks(folder: Path) -> Iterator[Task]:
    from pyarrow import parquet

    for file in folder.rglob("*.parquet"):
        yield lambda file=file: parquet.ParquetFile(file).read(use_threads=False)


def read_all(path: Path) -> None:
    if path.is_file():
        tasks = hdf5_tasks(path)
    elif (path / "observations").exists():
        tasks = zarr_tasks(path / "observations")
    elif (path / "meta").exists():
        tasks = parquet_tasks(path / "data")
    else:
        tasks = (task for file in path.iterdir() for task in whole_file(file))
    numcodecs.blosc.use_threads = False
    with ThreadPoolExecutor(CORES) as pool:
        for _ in pool.map(lambda task: task() and None, tasks):
            pass
