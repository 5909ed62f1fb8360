"""What people run instead of `rlstats apply`. The arguments are the peer, input, statistics and output."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

FIELD = "observations"


def mean_and_std(stats: str) -> Any:
    import numpy as np

    field = json.loads(Path(stats).read_text())["fields"][FIELD]
    return np.float32(field["mean"]), np.float32(field["std"])


def with_numpy(source: str, stats: str, output: str) -> None:
    """In place and in float32, which is the fastest way to write it."""
    import h5py

    mean, std = mean_and_std(stats)
    with h5py.File(source) as old, h5py.File(output, "w") as new:
        for name, array in old.items():
            if name != FIELD:
                old.copy(name, new)
                continue
            values = array[()]
            values -= mean
            values /= std
            new.create_dataset(name, data=values, chunks=array.chunks, compression=array.compression)


def with_dask(source: str, stats: str, output: str) -> None:
    import dask.array
    import zarr

    mean, std = mean_and_std(stats)
    root = zarr.open_group(source, mode="r")
    old = root[FIELD]
    new = zarr.open_group(output, mode="w", zarr_format=root.metadata.zarr_format).create_array(
        FIELD, shape=old.shape, dtype=old.dtype, chunks=old.chunks, compressors=old.compressors
    )
    dask.array.store((dask.array.from_zarr(old) - mean) / std, new, lock=False)


def flush(output: str) -> None:
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(output) for name in (*names, "")]
    for path in (*(paths or [output]), os.path.dirname(output)):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


if __name__ == "__main__":
    peer, *arguments = sys.argv[1:]
    {"numpy": with_numpy, "dask": with_dask}[peer](*arguments)
    flush(arguments[-1])
