"""Seeded data for the benchmarks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Shape

WIDTH = 17


def rows_for(size: float, row: Shape = (WIDTH,), dtype: str = "float32") -> int:
    return max(2, int(size / (np.prod(row) * np.dtype(dtype).itemsize)))


def blocks(
    shape: Shape, dtype: str, height: int, compressible: bool = False
) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Noise, which no codec can shrink by much; or noise rounded to a few levels, which all can."""
    random, row = np.random.default_rng(0), shape[1:]
    height *= max(1, rows_for(32e6, row, dtype) // height)
    centres = random.uniform(-3, 3, row).astype(np.float32)
    # Drawing is slower than any contender, so blocks are windows of one pool.
    pool_shape = (2 * min(height, shape[0]), *row)
    if dtype == "uint8":
        pool = random.integers(0, 256, pool_shape, np.uint8)
    else:
        pool = random.standard_normal(pool_shape, dtype) + centres
        pool = np.round(pool * 4) / 4 if compressible else pool
    for start in range(0, shape[0], height):
        size, offset = min(height, shape[0] - start), random.integers(len(pool) // 2)
        values = pool[offset : offset + size]
        drift = values.dtype.type(0 if compressible or dtype == "uint8" else random.normal(0, 0.05))
        yield slice(start, start + size), values + drift


def write_hdf5(
    path: Path,
    shape: Shape,
    dtype: str = "float32",
    *,
    name: str = "observations",
    compressible: bool = False,
    **options: Any,
) -> Path:
    with h5py.File(path, "a") as file:
        array = file.create_dataset(name, shape, dtype, **options)
        for rows, values in blocks(shape, dtype, (array.chunks or (1,))[0], compressible):
            array[rows] = values
    os.sync()
    return path


def write_zarr(
    path: Path, shape: Shape, zarr_format: Any, *, compressible: bool = False, **options: Any
) -> Path:
    """In chunks of about 2 MB, as diffusion-policy's are."""
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    array = group.create_array(
        "observations", shape=shape, dtype="float32", chunks=(30_000, *shape[1:]), **options
    )
    for rows, values in blocks(shape, "float32", (array.shards or array.chunks)[0], compressible):
        array[rows] = values
    os.sync()
    return path


def write_d4rl(path: Path, rows: int, **options: Any) -> Path:
    for name, row in (("observations", (WIDTH,)), ("actions", (6,)), ("rewards", ())):
        write_hdf5(path, (rows, *row), name=name, **options)
    with h5py.File(path, "a") as file:
        file.create_dataset("terminals", data=np.zeros(rows, bool), **options)
        file.create_dataset("timeouts", data=np.arange(rows) % 1000 == 999, **options)
    return path


def write_episodes(path: Path, episodes: int, steps: int = 200) -> Path:
    """A group for each episode, as robomimic has."""
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(episodes):
            group = file.create_group(f"data/demo_{number}")
            for name, row in (("obs", (WIDTH,)), ("actions", (6,)), ("rewards", ())):
                group[name] = random.standard_normal((steps, *row), np.float32)
    os.sync()
    return path
