"""The owners' own loaders open the copies."""

import json
import shutil

import d3rlpy
import minari
import numcodecs
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import rlstats
from builders import joined, make_episodes, write_d4rl, write_replay_buffer
from pipelines.apply.copies import noise, normalize, zscored
from support import ROOT, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OBSERVATIONS = spaces.Dict(
    {
        "arm": spaces.Box(-100, 200, (2, 3)),
        "pair": spaces.Tuple([spaces.Discrete(5), spaces.Box(0, np.inf, (2,), np.float64)]),
        "camera": spaces.Box(0, 255, (32, 32, 3), np.uint8),
    }
)


def episode(number, steps):
    observations = {
        "arm": noise(steps + 1, 2, 3, seed=number),
        "pair": (np.arange(steps + 1) % 5, abs(noise(steps + 1, 2, dtype="float64", seed=number))),
        "camera": np.random.default_rng(number).integers(0, 256, (steps + 1, 32, 32, 3), np.uint8),
    }
    flags = {"terminations": [False] * (steps - 1) + [True], "truncations": [False] * steps}
    rewards = noise(steps, seed=number).tolist()
    return EpisodeBuffer(
        id=number,
        observations=observations,
        actions=noise(steps, 2) / 200,
        rewards=rewards,
        infos={},
        **flags,
    )


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari_loads_and_appends_to_a_copy(tmp_path, monkeypatch, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    old = minari.create_dataset_from_buffers(
        "raw-v0",
        [episode(number, 3 + number) for number in range(12)],
        observation_space=OBSERVATIONS,
        action_space=spaces.Box(-1, 1, (2,)),
        data_format=data_format,
    )
    keys = ["observations/arm", "observations/pair", "rewards"]
    stats, _ = normalize(tmp_path / "raw-v0", tmp_path / "copy-v0", keys, format="hdf5", returns_to_go=1)
    new = minari.load_dataset("copy-v0")
    assert list(minari.list_local_datasets()) == ["copy-v0", "raw-v0"]
    assert (new.total_episodes, new.total_steps) == (old.total_episodes, old.total_steps)
    for before, after in zip(old, new, strict=True):
        np.testing.assert_array_equal(
            after.observations["arm"], zscored(before.observations["arm"], stats["observations/arm"])
        )
        np.testing.assert_array_equal(after.observations["camera"], before.observations["camera"])
        np.testing.assert_array_equal(after.actions, before.actions)
        assert all(row in new.observation_space["arm"] for row in after.observations["arm"])
        for space, rows in zip(new.observation_space["pair"], after.observations["pair"], strict=True):
            assert all(np.asarray(row) in space for row in rows)
            assert rows.min() < 0
    new.update_dataset_from_buffer([episode(12, 4)])
    assert [one.id for one in minari.load_dataset("copy-v0")] == list(range(13))


def test_minari_loads_a_copy_of_a_published_dataset(tmp_path, monkeypatch, public_data):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    normalize(
        public_data / "datasets/minari-door-human-v2",
        tmp_path / "mine/door-v0",
        ["observations", "actions", "rewards"],
    )
    new = minari.load_dataset("mine/door-v0")
    assert (list(minari.list_local_datasets()), new.id) == (["mine/door-v0"], "mine/door-v0")
    assert np.concatenate([one.observations for one in new]).mean(axis=0) == pytest.approx(0, abs=1e-9)
    assert new[0].actions[0] in new.action_space
    assert new.action_space.high.max() > 1
    for one, metadata in zip(new, new.storage.get_episode_metadata(range(25)), strict=True):
        assert metadata["rewards_sum"] == pytest.approx(one.rewards.sum())
        assert metadata["rewards_std"] == pytest.approx(one.rewards.std())


def test_d3rlpy_loads_a_copy_of_its_own_dump(tmp_path):
    episodes = [
        d3rlpy.dataset.Episode(one["observations"][:-1], one["actions"], one["rewards"][:, None], True)
        for one in make_episodes()
    ]
    with open(tmp_path / "in.h5", "w+b") as file:
        d3rlpy.dataset.dump(episodes, file)
    for options in ({}, {"compression": "gzip", "returns_to_go": 1}):
        stats, _ = normalize(tmp_path / "in.h5", tmp_path / "out.h5", force=True, **options)
        with open(tmp_path / "out.h5", "rb") as file:
            loaded = d3rlpy.dataset.load(d3rlpy.dataset.Episode, file)
        for before, after in zip(episodes, loaded, strict=True):
            np.testing.assert_array_equal(
                after.observations, zscored(before.observations, stats["observations"])
            )
            np.testing.assert_array_equal(after.rewards, before.rewards)


_WITH_OLD_ZARR = """
import json, sys, zarr
assert zarr.__version__.startswith("2.")
path, name = sys.argv[1:]
root = zarr.open_group(zarr.ZipStore(path, mode="r") if path.endswith(".zip") else path, mode="r")
root.visitvalues(lambda node: isinstance(node, zarr.Array) and node[...] is None or None)
print(json.dumps([root[name][:].tolist(), root.attrs["rlstats"]["version"]]))
"""


@pytest.mark.parametrize("kind", ["folder", "zip", "converted"])
def test_zarr_2_opens_a_copy(tmp_path, kind):
    episodes, output = make_episodes(), tmp_path / ("out.zarr.zip" if kind == "zip" else "out.zarr")
    if kind == "converted":
        source, field, path = (
            write_d4rl(tmp_path / "in.h5", episodes, compression="gzip"),
            "observations",
            "observations",
        )
    else:
        source = write_replay_buffer(tmp_path / "in", episodes, compressors=numcodecs.Blosc("zstd", 5, 2))
        source, field, path = (
            shutil.make_archive(str(source), "zip", source) if kind == "zip" else source,
            "state",
            "data/state",
        )
    stats = rlstats.fit(source)
    rlstats.apply(source, stats, output)
    found = json.loads(run([ROOT / ".venv-zarr2/bin/python", "-c", _WITH_OLD_ZARR, output, path]).stdout)
    assert found == [zscored(joined(episodes, "observations", slice(-1)), stats[field]).tolist(), 1]
