"""One contender of `camera_batches`: `lerobot`, `rlstats`, or `cached` for rlstats after a whole epoch."""

from __future__ import annotations

import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BATCH, CAMERA, ROW = 32, "observation.images.top", 13
Size = tuple[int, int]


def lerobot(root: Path, size: Size) -> tuple[Iterator[float], Any]:
    """Return the processor time of all processes after each batch, and a function that gives one frame."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torch.utils.data import DataLoader, default_collate
    from torchvision.transforms import v2

    resize = None if size == (480, 640) else v2.Resize(size)
    options = {"video_backend": "torchcodec", "return_uint8": True, "image_transforms": resize}
    dataset = LeRobotDataset("local/cameras", root, **options)

    def collate(items: list[Any]) -> tuple[Any, int, float]:
        return default_collate(items), os.getpid(), time.process_time()

    def batches() -> Iterator[float]:
        workers, cores = {}, len(os.sched_getaffinity(0))
        loader = DataLoader(
            dataset, BATCH, True, num_workers=cores, collate_fn=collate, persistent_workers=True
        )
        for _, worker, seconds in itertools.chain.from_iterable(itertools.repeat(loader)):
            workers[worker] = seconds
            yield time.process_time() + sum(workers.values())

    def frame() -> Any:
        alone = DataLoader(dataset, None, sampler=[ROW], num_workers=1)  # A decoder does not survive a fork.
        return next(iter(alone))[CAMERA].permute(1, 2, 0).numpy()

    return batches(), frame


def ours(root: Path, size: Size, one_epoch: bool = False) -> tuple[Iterator[float], Any]:
    import rlstats
    from rlstats.loader import cache

    # RLSTATS_CACHE_DIR would move the compiled kernels too.
    cache.cache_home = lambda: root.with_name("cache")
    keys = ["observation.state", "action", "observation.images.*"]
    options = {"keys": keys, "resize": None if size == (480, 640) else size}
    loader = rlstats.Loader(root, BATCH, **options)
    epochs = [loader] if one_epoch else itertools.repeat(loader)
    return (
        (time.process_time() for _ in itertools.chain.from_iterable(epochs)),
        lambda: next(iter(rlstats.Loader(root, BATCH, shuffle=False, **options)))[CAMERA][ROW],
    )


def measured(who: str, root: Path, count: int, size: Size) -> dict[str, float]:
    if who == "cached":
        list(ours(root, size, one_epoch=True)[0])
    began = time.perf_counter()
    batches, frame = lerobot(root, size) if who == "lerobot" else ours(root, size)
    next(batches)
    first = time.perf_counter() - began
    # What was made ahead while the contender started does not count.
    *_, cpu_began = itertools.islice(batches, 1 + 2 * len(os.sched_getaffinity(0)))
    began = time.perf_counter()
    *_, cpu_ended = itertools.islice(batches, count)
    rates = {"samples_per_s": time.perf_counter() - began, "samples_per_cpu_s": cpu_ended - cpu_began}
    import numpy as np

    np.save(root.with_name(f"{'lerobot' if who == 'lerobot' else 'rlstats'}-{size[0]}.npy"), frame())
    return {"first_batch_s": first} | {name: count * BATCH / max(own, 1e-9) for name, own in rates.items()}


if __name__ == "__main__":
    who, root, count, *sizes = sys.argv[1:]
    found = {size: measured(who, Path(root), int(count), tuple(map(int, size.split("x")))) for size in sizes}
    print(json.dumps(found))
