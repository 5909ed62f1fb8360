"""The loaders of Minari and robomimic, and zarr 2 as diffusion-policy uses it, read what `copy` writes."""

import json
import shutil

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from robomimic.utils import obs_utils
from robomimic.utils.dataset import SequenceDataset

import rlstats
from builders import joined, make_episodes, write_act, write_d4rl, write_replay_buffer, write_robomimic
from support import ROOT, rlstats_here, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EPISODES = make_episodes()
MORE = make_episodes((4, 6), seed=1)


class Reach(gymnasium.Env):
    """An episode from an even seed terminates. Any other runs into the time limit."""

    action_space = spaces.Box(-1, 1, (2,))
    observation_space = spaces.Dict(
        position=spaces.Box(-50, 50, (2,)),
        grid=spaces.Box(-50, 50, (2, 3), np.float64),
        gear=spaces.Discrete(4),
        camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    )

    def reset(self, *, seed, options=None):
        super().reset(seed=seed)
        self.position, self.left = self.np_random.normal(3, 1, 2), 99 if seed % 2 else 7 + seed % 5
        return self.observe()

    def step(self, action):
        self.position, self.left = self.position + action, self.left - 1
        observation, info = self.observe()
        return observation, -info["distance"], self.left == 0, False, info

    def observe(self):
        observation = {
            "position": self.position.astype(np.float32),
            "grid": self.np_random.normal(size=(2, 3)),
            "gear": self.left % 4,
            "camera": self.np_random.integers(0, 256, (32, 32, 3), np.uint8),
        }
        return observation, {"distance": float(np.hypot(*self.position)), "success": self.left == 0}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def collect(name, seeds, data_format="hdf5"):
    environment = minari.DataCollector(
        gymnasium.wrappers.TimeLimit(Reach(), 13), record_infos=True, data_format=data_format
    )
    for seed in seeds:
        environment.reset(seed=seed)
        environment.action_space.seed(seed)
        while not any(environment.step(environment.action_space.sample())[2:4]):
            pass
    return environment.create_dataset(name, algorithm_name="random", author="Ada", description="Reaching")


def arrays(episode, start=0, stop=None):
    """Return the arrays of the steps from `start` to `stop`. Cutting the end off truncates an episode."""
    stop = stop or len(episode)
    found = {name: getattr(episode, name)[start:stop].copy() for name in ("actions", "rewards")}
    found |= {name: getattr(episode, name)[start:stop].copy() for name in ("terminations", "truncations")}
    found["truncations"][-1] |= stop < len(episode)
    for group in ("observations", "infos"):
        found |= {f"{group}/{name}": rows[start : stop + 1] for name, rows in getattr(episode, group).items()}
    return found


def assert_same(found, due):
    for ours, theirs in zip(found, due, strict=True):
        assert set(ours) == set(theirs)
        for name, values in theirs.items():
            np.testing.assert_array_equal(ours[name], values, name, strict=True)


def seeds_of(dataset):
    return [one["seed"] for one in dataset.storage.get_episode_metadata(range(len(dataset)))]


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_loads_a_copy_with_episodes_dropped_and_cut(home, data_format):
    old = collect("raw-v0", range(12), data_format)
    rlstats.copy(
        home / "raw-v0", home / "mine/copy-v0", exclude_episodes=[0, 5], keep_steps={2: (1, 6), 4: (3, 11)}
    )
    new, kept = minari.load_dataset("mine/copy-v0"), [1, 2, 3, 4, *range(6, 12)]
    bounds = {2: (1, 6), 4: (3, 11)}
    assert_same(map(arrays, new), [arrays(old[number], *bounds.get(number, ())) for number in kept])
    assert [one.id for one in new] == list(range(10))
    assert new.total_steps == sum(map(len, new))
    assert (new.observation_space, new.action_space) == (old.observation_space, old.action_space)
    assert seeds_of(new)[4:] == kept[4:]
    for key in ("algorithm_name", "author", "description"):
        assert new.storage.metadata[key] == old.storage.metadata[key]
    assert set(minari.list_local_datasets()) == {"raw-v0", "mine/copy-v0"}


def test_minari_loads_and_appends_to_joined_datasets(home):
    first, second = collect("first-v0", range(3)), collect("second-v0", range(3, 5))
    rlstats_here("copy", home / "first-v0", home / "second-v0", "-o", home / "both-v0")
    both, due = minari.load_dataset("both-v0"), [*map(arrays, first), *map(arrays, second)]
    assert_same(map(arrays, both), due)
    both.storage.update_from_storage(first.storage)
    found = list(map(arrays, minari.load_dataset("both-v0")))
    assert_same(found[:5], due)
    np.testing.assert_array_equal(joined(found[5:], "actions"), joined(due[:3], "actions"))


def test_minari_loads_a_copy_at_half_the_rate(home):
    old = collect("raw-v0", range(4))
    rlstats.copy(home / "raw-v0", home / "copy-v0", every=2)
    for before, after in zip(old, minari.load_dataset("copy-v0"), strict=True):
        np.testing.assert_array_equal(after.actions, before.actions[::2])
        for name, rows in before.observations.items():
            np.testing.assert_array_equal(after.observations[name], [*rows[:-1:2], rows[-1]])
        assert after.rewards.sum() == pytest.approx(before.rewards.sum())
        for flags in ("terminations", "truncations"):
            assert getattr(after, flags).tolist() == [False] * (len(after) - 1) + [getattr(before, flags)[-1]]


def test_minari_loads_a_normalized_copy(home):
    old, name = collect("raw-v0", range(4)), "observations/position"
    rlstats.apply(home / "raw-v0", rlstats.fit(home / "raw-v0"), home / "copy-v0", keys=[name], to="minari")
    new = minari.load_dataset("copy-v0")
    found, due = list(map(arrays, new)), list(map(arrays, old))
    after, before = (np.concatenate([one.pop(name) for one in side]) for side in (found, due))
    np.testing.assert_allclose(after, (before - before.mean(0)) / before.std(0), atol=1e-5)
    assert all(row in new.observation_space["position"] for row in after)
    assert_same(found, due)


def test_minari_loads_flat_arrays_as_episodes(home):
    rlstats.copy(write_d4rl(home / "flat.hdf5", EPISODES), home / "copy-v0", to="minari", allow_loss=True)
    new = minari.load_dataset("copy-v0")
    assert_same([{name: getattr(one, name) for name in EPISODES[0]} for one in new], EPISODES)
    assert [(one.terminations[-1], one.truncations[-1]) for one in new] == [(True, False), (False, True)] * 6
    assert all(one.observations[-1] in new.observation_space for one in new)
    assert all(one.actions[0] in new.action_space for one in new)


def test_minari_loads_part_of_a_published_dataset(home, public_data):
    shutil.copytree(public_data / "datasets/minari-door-human-v2", home / "door-v0")
    rlstats.copy(home / "door-v0", home / "best-v0", best=0.2)
    old, new = (minari.load_dataset(name) for name in ("door-v0", "best-v0"))
    best = sorted(np.argsort([one.rewards.sum() for one in old])[-5:])
    for number, after in zip(best, new, strict=True):
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            np.testing.assert_array_equal(getattr(after, name), getattr(old[number], name), strict=True)
    assert new.env_spec == old.env_spec


def robomimic_steps(path, observations, names, **options):
    """Return every step that robomimic's loader gives, and the names of the demos."""
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": observations}})
    dataset = SequenceDataset(str(path), observations, names, hdf5_use_swmr=False, **options)
    items = [dataset[index] for index in range(len(dataset))]
    steps = {name: joined(items, name) for name in names}
    for group in {"obs", "next_obs"} & set(items[0]):
        steps |= {f"{group}/{name}": joined([item[group] for item in items], name) for name in observations}
    with h5py.File(path) as file:
        assert file["data"].attrs["total"] == sum(demo.attrs["num_samples"] for demo in file["data"].values())
    return steps, dataset.demos


def write_demos(path, episodes):
    with h5py.File(write_robomimic(path, episodes), "a") as file:
        for demo in file["data"].values():
            demo.attrs.update(num_samples=len(demo["actions"]), model_file=f"<mujoco>{demo.name}</mujoco>")
        arguments = {"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20}}
        file["data"].attrs.update(total=len(joined(episodes, "actions")), env_args=json.dumps(arguments))
    return path


def cut(episode, start, stop):
    return {name: rows[start : stop + (name == "observations")] for name, rows in episode.items()}


def as_robomimic(episodes):
    return {
        "actions": joined(episodes, "actions"),
        "rewards": joined(episodes, "rewards"),
        "obs/eef_pos": joined(episodes, "observations", slice(-1)),
        "next_obs/eef_pos": joined(episodes, "observations", slice(1, None)),
    }


def test_robomimic_loads_a_copy_with_episodes_dropped_and_cut(tmp_path):
    source, output = write_demos(tmp_path / "in.hdf5", EPISODES), tmp_path / "out.hdf5"
    rlstats.copy(source, output, exclude_episodes=["demo_0"], keep_steps={"demo_2": (2, 7)})
    kept = [EPISODES[1], cut(EPISODES[2], 2, 7), *EPISODES[3:]]
    for split, due in ((None, kept), ("valid", kept[:1]), ("train", kept[1:2])):
        found, _ = robomimic_steps(output, ["eef_pos"], ["actions", "rewards"], filter_by_attribute=split)
        assert_same([found], [as_robomimic(due)])
    with h5py.File(source) as old, h5py.File(output) as new:
        assert new["data"].attrs["env_args"] == old["data"].attrs["env_args"]
        first = robomimic_steps(output, ["eef_pos"], ["actions"])[1][0]
        assert new["data"][first].attrs["model_file"] == old["data/demo_1"].attrs["model_file"]


def test_robomimic_loads_joined_files(tmp_path):
    sources = [
        write_demos(tmp_path / f"{name}.hdf5", one) for name, one in (("a", EPISODES), ("b", MORE * 2))
    ]
    rlstats_here("copy", *sources, "-o", tmp_path / "out.hdf5")
    for split, due in ((None, EPISODES + MORE * 2), ("valid", [EPISODES[1], MORE[1]])):
        found, _ = robomimic_steps(
            tmp_path / "out.hdf5", ["eef_pos"], ["actions", "rewards"], filter_by_attribute=split
        )
        assert_same([found], [as_robomimic(due)])


def test_robomimic_loads_a_minari_dataset(home):
    old = collect("raw-v0", range(12))
    rlstats.copy(home / "raw-v0", home / "out.hdf5", to="robomimic", allow_loss=True)
    found, _ = robomimic_steps(home / "out.hdf5", ["position", "grid"], ["actions", "rewards", "dones"])
    episodes = list(map(arrays, old))
    for name in ("actions", "rewards"):
        np.testing.assert_array_equal(found[name], joined(episodes, name))
    for group, rows in (("obs", slice(-1)), ("next_obs", slice(1, None))):
        for name in ("position", "grid"):
            due = joined(episodes, f"observations/{name}", rows)
            np.testing.assert_array_equal(found[f"{group}/{name}"], due)
    assert found["dones"][joined(episodes, "terminations")].all()
    with h5py.File(home / "out.hdf5") as file:
        assert {"env_name", "type", "env_kwargs"} <= set(json.loads(file["data"].attrs["env_args"]))


def test_robomimic_loads_a_normalized_aloha_folder_at_half_the_rate(tmp_path):
    source = write_act(tmp_path / "aloha", EPISODES)
    rlstats.copy(source, tmp_path / "half", every=2)
    rlstats.apply(tmp_path / "half", rlstats.fit(tmp_path / "half"), tmp_path / "out.hdf5", to="robomimic")
    found, _ = robomimic_steps(tmp_path / "out.hdf5", ["qpos"], ["actions"], load_next_obs=False)
    due = joined(EPISODES, "observations", slice(0, -1, 2))
    np.testing.assert_allclose(found["obs/qpos"], (due - due.mean(0)) / due.std(0), atol=1e-5)


# diffusion-policy's ReplayBuffer takes every member of `data` and `meta` for an array, wants as many rows in
# each array of `data` as the last episode's end, and copies the compressed chunks into memory.
_READ_AS_DIFFUSION_POLICY = """
import sys, numpy, zarr
assert zarr.__version__.startswith("2.")
memory = zarr.MemoryStore()
for path in ("meta", "data"):
    zarr.copy_store(zarr.open(sys.argv[1], "r").store, memory, source_path=path, dest_path=path)
root = zarr.group(memory)
meta = {name: array[...] for name, array in root["meta"].items()}
data = {name: array[:] for name, array in root["data"].items()}
assert all(len(rows) == meta["episode_ends"][-1] for rows in data.values())
assert all(array.chunks[1:] == array.shape[1:] for array in root["data"].values())
numpy.savez(sys.argv[2], episode_ends=meta["episode_ends"], **data)
"""


def replay_buffer_episodes(path):
    run([ROOT / ".venv-zarr2/bin/python", "-c", _READ_AS_DIFFUSION_POLICY, path, path.with_suffix(".npz")])
    data = dict(np.load(path.with_suffix(".npz")))
    ends = data.pop("episode_ends")
    assert ends.dtype == np.int64
    return [
        {name: rows[start:stop] for name, rows in data.items()}
        for start, stop in zip([0, *ends], ends, strict=False)
    ]


def as_replay_buffer(episodes, rows=slice(None)):
    return [{"state": one["observations"][:-1][rows], "action": one["actions"][rows]} for one in episodes]


@pytest.mark.parametrize(
    ("options", "due"),
    [
        ({"exclude_episodes": [0]}, as_replay_buffer([*EPISODES[1:], *MORE])),
        (
            {"keep_steps": {0: (1, 3)}},
            as_replay_buffer([cut(EPISODES[0], 1, 3), *EPISODES[1:], *MORE]),
        ),
        ({"every": 2}, as_replay_buffer(EPISODES + MORE, slice(0, None, 2))),
    ],
    ids=["drop", "cut", "every"],
)
def test_zarr_2_reads_joined_replay_buffers(tmp_path, options, due):
    sources = [write_replay_buffer(tmp_path / name, one) for name, one in (("a", EPISODES), ("b", MORE))]
    rlstats.copy(sources, tmp_path / "out.zarr", **options)
    assert_same(replay_buffer_episodes(tmp_path / "out.zarr"), due)


def test_zarr_2_reads_a_normalized_aloha_folder_as_a_replay_buffer(tmp_path):
    source = write_act(tmp_path / "aloha", EPISODES)
    rlstats.apply(source, rlstats.fit(source), tmp_path / "out.zarr", to="replay-buffer")
    found = replay_buffer_episodes(tmp_path / "out.zarr")
    due = joined(EPISODES, "observations", slice(-1))
    np.testing.assert_allclose(joined(found, "state"), (due - due.mean(0)) / due.std(0), atol=1e-5)
    assert [np.unique(one["top"]).tolist() for one in found] == [[number] for number in range(12)]
