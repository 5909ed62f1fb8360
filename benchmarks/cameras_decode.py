"""Decoding alone: every frame to RGB and nothing more, a file at a time on each core."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def decode_video(path: Path) -> int:
    import av

    converter = av.video.reformatter.VideoReformatter()
    with av.open(path) as file:
        file.streams.video[0].thread_count = 1
        frames = file.decode(video=0)
        return sum(converter.reformat(f, format="rgb24", threads=1).to_ndarray().size for f in frames)


def decode_rows(path: Path) -> int:
    import h5py
    import simplejpeg

    with h5py.File(path) as file:
        return sum(simplejpeg.decode_jpeg(row).size for row in file["observations/images/top"][:])


if __name__ == "__main__":
    videos, episodes = (list(Path(sys.argv[1]).rglob(pattern)) for pattern in ("*.mp4", "*.hdf5"))
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        print(sum(pool.map(decode_video, videos)) + sum(pool.map(decode_rows, episodes)))
