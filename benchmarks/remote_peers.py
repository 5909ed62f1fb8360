"""What people do with data in a bucket today. Usage: python -m benchmarks.remote_peers NAME URL [FOLDER]"""

from __future__ import annotations

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

PART_BYTES, REQUESTS = 8 << 20, 32


def download(url: str, folder: Path) -> None:
    """Many ranges at once, with the fastest client."""
    from obstore.store import S3Store

    bucket, _, key = url.removeprefix("s3://").partition("/")
    store = S3Store(bucket, client_options={"allow_http": True})
    objects = store.list(key).collect() if key.endswith(".zarr") else [store.head(key)]

    def fetch(part: tuple[str, int, int]) -> None:
        name, at, stop = part
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT)
        for piece in store.get(name, options={"range": (at, stop)}).stream(256 << 10):
            at += os.pwrite(descriptor, piece, at)
        os.close(descriptor)

    parts = [
        (one["path"], at, min(at + PART_BYTES, one["size"]))
        for one in objects
        for at in range(0, one["size"], PART_BYTES)
    ]
    with ThreadPoolExecutor(REQUESTS) as pool:
        list(pool.map(fetch, parts))


def dask_over_s3fs(url: str) -> Any:
    import dask.array
    import s3fs

    from benchmarks.peers import KEY, block_rows, four_statistics

    if url.endswith(".zarr"):
        import zarr

        array = zarr.open_array(f"{url}/{KEY}", mode="r", zarr_format=2)
    else:
        import h5py

        array = h5py.File(s3fs.S3FileSystem().open(url), "r")[KEY]
    x = dask.array.from_array(array, chunks=(block_rows(array, 16e6), *array.shape[1:]))
    # More threads than cores, since they wait.
    answer = dask.compute(four_statistics(x), num_workers=8)[0]
    if not url.endswith(".zarr"):
        array.file.close()
    return answer


def h5py_over_s3fs(url: str, cache: str) -> Any:
    import h5py
    import numpy as np
    import s3fs

    from benchmarks.peers import four_statistics

    names = ("states", "actions", "rewards", "obs/object", "obs/robot0_joint_pos")
    parts: dict[str, list[Any]] = {name: [] for name in names}
    with s3fs.S3FileSystem().open(url, cache_type=cache) as stream, h5py.File(stream, "r") as file:
        for demo in file["data"].values():
            for name, arrays in parts.items():
                arrays.append(demo[name][()])
    joined = [np.concatenate(arrays) for arrays in parts.values()]
    return [four_statistics(x.reshape(len(x), -1)) for x in joined][0]  # noqa: RUF015


if __name__ == "__main__":
    name, url, *rest = sys.argv[1:]
    if name == "download":
        download(url, Path(rest[0]))
    else:
        answer = dask_over_s3fs(url) if name == "dask" else h5py_over_s3fs(url, name.removeprefix("h5py-"))
        print(json.dumps({"mean": answer["mean"].tolist()}))
