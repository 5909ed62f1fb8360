"""RLDS and videos from a web server: the same numbers, in few requests."""

import numpy as np

import rlstats
from cameras.footage import TOP, write_filmed
from storage.rlds.writer import Pictures, robot_episode, write_rlds


def test_rlds_is_fetched_once(web, tmp_path):
    rng = np.random.default_rng(0)
    episodes = [robot_episode(rng, 5, image=Pictures([bytes(9000)] * 5)) for _ in range(80)]
    root = write_rlds(tmp_path / "d", {"train": [episodes[:40], episodes[40:]]})
    there = rlstats.fit(f"{web.url}/d")
    assert np.array_equal(there["action"].std, rlstats.fit(root)["action"].std)
    assert web.fetched("tfrecord") <= 1.05 * sum(file.stat().st_size for file in root.iterdir())
    # The fingerprint's 64 samples cut the rest into as many pieces.
    assert sum("tfrecord" in request.path for request in web.requests) < 140


def test_a_video_is_fetched_in_large_pieces(web, tmp_path):
    root = write_filmed(
        tmp_path / "d", [np.random.default_rng(0).integers(256, size=(30, 240, 320, 3), dtype="u1")]
    )
    there = rlstats.fit(f"{web.url}/d", keys=TOP)
    assert np.array_equal(there[TOP].std, rlstats.fit(root, keys=TOP)[TOP].std)
    assert web.fetched(".mp4") > 500_000 and sum(".mp4" in request.path for request in web.requests) < 6
