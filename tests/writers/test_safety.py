"""A copy is whole or absent, can be resumed and shared among ranks, and harms nothing."""

import contextlib
import os
import resource
import signal

import h5py
import numpy as np
import pytest

import builders
import rlstats
from cameras.footage import in_aloha, scene, still
from pacing import signal_after_progress, stalled_command
from rlstats import RlstatsError
from rlstats.writers import encoding, trees
from support import rlstats_command, rlstats_here

OPTIONS = ["--fps", 30, "--task", "Wave"]


@pytest.fixture
def source(tmp_path):
    in_aloha(tmp_path / "in", [[still(frame, "JPEG") for frame in scene(n, n, 32)] for n in (5, 8, 4, 6)])
    return tmp_path / "in"


def assert_same(found, expected):
    for one, other in zip(rlstats.open(found), rlstats.open(expected), strict=True):
        assert list(one) == list(other)
        for name in one:
            np.testing.assert_array_equal(one[name], other[name])


@pytest.mark.parametrize(
    ("to", "phase", "step"),
    [("lerobot", "encoding", "encode"), ("act", "writing", "fill"), ("replay-buffer", "writing", "fill")],
)
def test_a_killed_run_leaves_no_output_and_is_resumed(source, tmp_path, to, phase, step):
    words = ["copy", source, "--to", to, *OPTIONS, "-o", tmp_path / "out"]

    def recorded():
        with contextlib.suppress(FileNotFoundError):
            return sum(path.read_text().count(step) for path in tmp_path.glob(".out.*/scratch/done-*"))
        return 0

    assert signal_after_progress(stalled_command(phase, *words), recorded, signal.SIGKILL) == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    assert "options" in rlstats_here(*words, "--resume", "--every", 2, status=1).stderr
    assert "resuming" in rlstats_here(*words, "--resume").stderr
    rlstats_here(*words[:-1], tmp_path / "whole")
    assert_same(tmp_path / "out", tmp_path / "whole")
    assert sorted(os.listdir(tmp_path)) == ["in", "out", "whole"]


@pytest.mark.parametrize("to", ["lerobot", "robomimic"])
def test_ranks_write_what_one_process_writes(source, tmp_path, to):
    words = ["copy", source, "--to", to, *OPTIONS, "-o"]
    rlstats_command(*words, tmp_path / "shared", ranks=2)
    rlstats_here(*words, tmp_path / "alone")
    assert_same(tmp_path / "shared", tmp_path / "alone")
    for name in ["stats.json", "info.json"] * (to == "lerobot"):
        assert len({(tmp_path / folder / "meta" / name).read_text() for folder in ("shared", "alone")}) == 1


@pytest.mark.parametrize("to", ["act", "lerobot", "replay-buffer"])
def test_force_replaces_only_an_earlier_copy(source, tmp_path, to):
    options = {"to": to, "fps": 30, "task": "Wave", "exclude": "*top", "force": True}
    for inside in (source, source / "copy", tmp_path):
        with pytest.raises(RlstatsError, match="input"):
            rlstats.copy(source, inside, **options)
    other = builders.write_act(tmp_path / "recording", builders.make_episodes((3, 4)))
    with pytest.raises(RlstatsError, match="--force"):
        rlstats.copy(source, other, **options)
    rlstats.copy(source, tmp_path / "out", **options)
    assert (
        rlstats.copy(source, tmp_path / "out", episodes="0", **options).episodes
        == len(rlstats.open(tmp_path / "out"))
        == 1
    )
    if to != "replay-buffer":
        (tmp_path / f"out/{'meta/' * (to == 'lerobot')}notes.txt").write_text("mine")
        with pytest.raises(RlstatsError, match="--force"):
            rlstats.copy(source, tmp_path / "out", **options)


def test_a_folder_of_more_files_than_may_be_open_is_copied_replaced_and_normalized(tmp_path, monkeypatch):
    source = builders.write_act(tmp_path / "in", builders.make_episodes([4] * 24))
    stats, limits = rlstats.fit(source), resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr("rlstats.datasets.dataset._OPEN_STORES", 2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20, limits[1]))
    try:
        for _ in range(2):
            rlstats.copy(source, tmp_path / "copy", force=True, workers=1)
            rlstats.apply(source, stats, tmp_path / "normalized", force=True, workers=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(rlstats.open(tmp_path / "copy")) == len(rlstats.open(tmp_path / "normalized")) == 24


def test_a_copy_that_does_not_read_back_is_not_published(source, tmp_path, monkeypatch):
    write_at, encode = trees.write_at, encoding._encode
    monkeypatch.setattr(
        trees, "write_at", lambda file, at, values: write_at(file, at, values + (values.dtype.kind == "f"))
    )
    monkeypatch.setattr(
        encoding, "_encode", lambda frames, *rest: encode((f[..., ::-1] for f in frames), *rest)
    )
    for to in ("act", "lerobot"):
        with pytest.raises(RlstatsError, match="nothing was published"):
            rlstats.copy(source, tmp_path / "out", to=to, fps=30, task="Wave")
    assert os.listdir(tmp_path) == ["in"]


def test_a_damaged_frame_is_named_with_its_episode(source, tmp_path):
    with h5py.File(source / "episode_2.hdf5", "a") as file:
        file["observations/images/top"][1] = 0
    with pytest.raises(RlstatsError, match=r"episode_2\.hdf5.*row 1.*--exclude-episodes"):
        rlstats.copy(source, tmp_path / "out", to="lerobot", fps=30, task="Wave")
    assert os.listdir(tmp_path) == ["in"]


def test_lost_chunks_are_not_copied_as_if_they_were_data(tmp_path):
    random, path, output = np.random.default_rng(0), tmp_path / "d.h5", tmp_path / "copy.h5"
    with h5py.File(path, "w") as file:
        file["actions"], file["terminals"] = random.random((40, 2)), np.arange(40) % 10 == 9
        file.create_dataset("observations", (40, 3), "f4", chunks=(10, 3))[10:] = random.random((30, 3))
    with pytest.raises(RlstatsError, match="--absent-chunks observations=fill"):
        rlstats.copy(path, output, to="robomimic")
    assert not output.exists()
