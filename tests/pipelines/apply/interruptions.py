"""Stop the real command in the middle of its work."""

import contextlib
import os
from pathlib import Path

import h5py
import numpy as np
import zarr

import rlstats
from builders import write_hdf5, write_zarr
from pacing import signal_after_progress, stalled_command
from pipelines.apply.copies import noise, read_all


def long_input(folder, kind):
    """The command line without its output, and the arrays that it gives."""
    rows = 120_000
    observations = np.tile(noise(40, 50), (rows // 40, 1)) + np.arange(rows, dtype="f4")[:, None] // 999
    arrays = {"rewards": noise(rows), "terminals": np.arange(rows) % 70_001 == 7}
    if kind == "zarr":
        root = zarr.open_group(write_zarr(folder / "in", arrays, 3))
        root.create_array("observations", data=observations, chunks=(2500, 50), shards=(5000, 50))
    else:
        with h5py.File(write_hdf5(folder / "in", arrays), "a") as file:
            storage = {"compression": 1, "chunks": (5000, 25)} if kind == "gzip" else {}
            file.create_dataset("observations", data=observations, **storage)
    stats = rlstats.fit(folder / "in", output=folder / "stats.json")
    rlstats.apply(folder / "in", stats, folder / "whole", returns_to_go=0.999)
    return ["apply", folder / "in", "--stats", folder / "stats.json", "--returns-to-go", 0.999], read_all(
        folder / "whole"
    )


def interrupt(words, number, launcher=(), victim=lambda process: process.pid):
    """Send a signal once the run has recorded some more normalized values."""
    output = Path(words[-1])

    def recorded():
        with contextlib.suppress(FileNotFoundError):
            journals = [path.read_text() for path in output.parent.glob(f".{output.name}.*/scratch/done-*")]
            return sum(text.count('"late"') + text.count('"early"') for text in journals)
        return 0

    return signal_after_progress(
        [*launcher, *stalled_command("normalizing", *words)], recorded, number, victim
    )


def leftovers(folder):
    return sorted(os.listdir(folder))
