"""Presets against the real tools' own fits, and exports through their own loaders."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import d3rlpy
import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from d3rlpy import preprocessing
from robomimic.utils import obs_utils
from robomimic.utils.dataset import SequenceDataset
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

import rlstats
from rlstats.online.environments import load_into

EPISODES, STEPS = 3, 40
RNG = np.random.default_rng(0)
OBSERVATIONS = RNG.normal([0, 5, 0.5], [1, 0.01, 0], (EPISODES * STEPS, 3))
ACTIONS = RNG.uniform(-0.5, 2, (EPISODES * STEPS, 2))
REWARDS = RNG.normal(1, 2, EPISODES * STEPS)
TERMINALS = np.arange(1, EPISODES * STEPS + 1) % STEPS == 0
PROBE = np.vstack([OBSERVATIONS, OBSERVATIONS[:9] * 30])


@pytest.fixture(scope="module")
def stats(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "flat.hdf5"
    with h5py.File(path, "w") as file:
        file.update(observations=OBSERVATIONS, actions=ACTIONS, rewards=REWARDS, terminals=TERMINALS)
    return rlstats.fit(path, quantiles=True)


class Replay(gym.Env):
    """Has shown every observation once after one step less than it takes to pay every reward."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Discrete(1)
    row = 0

    def reset(self, **_):
        return OBSERVATIONS[self.row % len(REWARDS)], {}

    def step(self, action):
        self.row += 1
        return self.reset()[0], REWARDS[self.row - 1], TERMINALS[self.row - 1], False, {}


def replayed(steps):
    env = VecNormalize(DummyVecEnv([Replay]))
    env.reset()
    for _ in range(steps):
        env.step(np.zeros(1, int))
    return env


def test_stable_baselines3_presets(stats):
    theirs = replayed(len(REWARDS) - 1).normalize_obs(PROBE)
    np.testing.assert_allclose(stats.normalizer("observations", "sb3")(PROBE), theirs, rtol=2e-7)
    theirs = replayed(len(REWARDS)).normalize_reward(REWARDS * 50)
    np.testing.assert_allclose(stats.normalizer("rewards", "sb3-reward")(REWARDS * 50), theirs, rtol=3e-7)
    assert theirs.max() == 10


def test_a_live_vecnormalize_is_as_if_it_had_seen_the_dataset(stats, tmp_path):
    env = load_into(VecMonitor(VecNormalize(DummyVecEnv([Replay]))), stats)
    env.save(tmp_path / "saved")
    loaded = VecNormalize.load(tmp_path / "saved", DummyVecEnv([Replay]))
    for name, steps in (("obs_rms", len(REWARDS) - 1), ("ret_rms", len(REWARDS))):
        for key, expected in vars(getattr(replayed(steps), name)).items():
            np.testing.assert_allclose(getattr(getattr(loaded, name), key), expected, rtol=1e-7)
    env.reset(), env.step(np.zeros(1, int))
    assert env.obs_rms.count == pytest.approx(len(REWARDS) + 2 + 1e-4, abs=1e-9)


def test_a_vecnormalize_around_other_processes_is_loaded_unless_they_normalize_too(stats):
    for wrap, is_refused in ((gym.Wrapper, False), (gym.wrappers.NormalizeObservation, True)):
        env = VecNormalize(SubprocVecEnv([lambda wrap=wrap: wrap(Replay())], "fork"))
        with (
            pytest.raises(rlstats.RlstatsError, match="other processes")
            if is_refused
            else contextlib.nullcontext()
        ):
            load_into(env, stats)
        env.close()
        assert (env.obs_rms.count < 1) == is_refused


def test_a_vecnormalize_of_dict_observations(stats):
    class Keyed(Replay):
        observation_space = gym.spaces.Dict(joints=Replay.observation_space)

    env = VecNormalize(DummyVecEnv([Keyed]), norm_reward=False)
    with pytest.raises(rlstats.RlstatsError, match="no field for the observation 'joints'"):
        load_into(env, stats)
    found = load_into(env, stats, {"joints": "observations"}).normalize_obs({"joints": PROBE})["joints"]
    np.testing.assert_allclose(found, stats.normalizer("observations", "sb3")(PROBE), rtol=2e-7)


@pytest.mark.parametrize("preset", ["gymnasium", "baselines"])
def test_gymnasium_preset(stats, preset):
    env = gym.wrappers.NormalizeObservation(Replay())
    for row in OBSERVATIONS:
        env.observation(row)
    env.update_running_mean = False
    np.testing.assert_allclose(stats.normalizer("observations", preset)(PROBE), env.observation(PROBE), 1e-6)


@pytest.mark.parametrize(
    ("scaler", "key", "preset", "parts"),
    [
        (preprocessing.StandardObservationScaler(), "observations", "d3rlpy", {}),
        (preprocessing.MinMaxObservationScaler(), "observations", "d3rlpy-minmax", {}),
        (preprocessing.MinMaxActionScaler(), "actions", "d3rlpy-minmax", {}),
        (preprocessing.StandardRewardScaler(multiplier=3), "rewards", "d3rlpy", {"multiply": 3}),
        (preprocessing.MinMaxRewardScaler(), "rewards", "d3rlpy-minmax", {}),
        (preprocessing.ReturnBasedRewardScaler(multiplier=1000), "rewards", "iql", {}),
        (preprocessing.ConstantShiftRewardScaler(-1), "rewards", "iql-antmaze", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_d3rlpy_presets(stats, scaler, key, preset, parts):
    dataset = d3rlpy.dataset.MDPDataset(OBSERVATIONS, ACTIONS, REWARDS, TERMINALS)
    scaler.fit_with_transition_picker(dataset.episodes, dataset.transition_picker)
    x = {"observations": OBSERVATIONS, "actions": ACTIONS, "rewards": REWARDS}[key]
    # Its min-max scaler gives NaN in a constant column, where the preset gives 0.
    expected = np.nan_to_num(scaler.transform_numpy(x))
    np.testing.assert_allclose(stats.normalizer(key, preset, **parts)(x), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "presets",
    [
        {"observations": "d3rlpy", "actions": "d3rlpy-minmax", "rewards": "d3rlpy"},
        {"observations": "d3rlpy-minmax", "actions": "d3rlpy-minmax", "rewards": "d3rlpy-minmax"},
        {"observations": "minmax", "actions": "zscore", "rewards": "iql"},
        {"observations": "act", "actions": "quantile", "rewards": "minmax"},
    ],
)
def test_d3rlpy_loads_an_export_and_its_config_imports(stats, presets, tmp_path):
    rlstats.export_stats(stats, tmp_path / "scalers.json", to="d3rlpy", preset=presets)
    scalers, defaults = json.loads((tmp_path / "scalers.json").read_text()), d3rlpy.algos.TD3PlusBCConfig()
    config = defaults.deserialize_from_dict(defaults.serialize_to_dict() | scalers)
    (tmp_path / "params.json").write_text(d3rlpy.base.LearnableConfigWithShape((3,), 2, config).serialize())
    back = rlstats.import_stats(tmp_path / "params.json", trainer="d3rlpy")
    for key, x in {"observations": OBSERVATIONS, "actions": ACTIONS, "rewards": REWARDS}.items():
        scaler, expected = getattr(config, f"{key[:-1]}_scaler"), stats.normalizer(key, presets[key])(x)
        assert scaler.built
        np.testing.assert_allclose(scaler.transform_numpy(x), expected, rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(scaler.transform(torch.tensor(x)), expected, rtol=1e-4, atol=1e-3)
        np.testing.assert_allclose(
            back.normalizer(key, **back.origin["formulas"][key])(x), expected, 1e-9, 1e-9
        )


def test_robomimic_computes_and_applies_the_same(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number, rows in enumerate(np.split(np.arange(len(ACTIONS)), EPISODES)):
            demo = file.create_group(f"data/demo_{number}")
            demo.update({"obs/pos": OBSERVATIONS[rows], "actions": ACTIONS[rows]})
            demo.attrs["num_samples"] = len(rows)
    rlstats.export_stats(rlstats.fit(tmp_path / "demos.hdf5"), tmp_path / "out.json", to="robomimic")
    entries = json.loads((tmp_path / "out.json").read_text())["obs_normalization_stats"]
    ours = {key: {name: np.array(values) for name, values in entry.items()} for key, entry in entries.items()}
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": ["pos"]}})
    theirs = SequenceDataset(
        str(tmp_path / "demos.hdf5"), ["pos"], ["actions"], hdf5_normalize_obs=True, load_next_obs=False
    ).get_obs_normalization_stats()
    for name in ("mean", "std"):
        np.testing.assert_allclose(ours["pos"][name], theirs["pos"][name].astype(float), 1e-4, strict=True)
    found = obs_utils.normalize_obs({"pos": OBSERVATIONS[0]}, ours)["pos"]
    np.testing.assert_allclose(found, (OBSERVATIONS[0] - OBSERVATIONS.mean(0)) / (OBSERVATIONS.std(0) + 1e-3))


def test_lerobot_loads_an_export_and_normalizes_like_the_presets(stats, tmp_path):
    (tmp_path / "meta").mkdir()
    camera = {key: [[[value]]] * 3 for key, value in {"min": 0, "max": 1, "mean": 0.5, "std": 0.25}.items()}
    (tmp_path / "old.json").write_text(json.dumps({"observation.images.top": camera | {"count": [100]}}))
    rlstats.export_stats(stats, tmp_path / "meta/stats.json", to="lerobot", base=tmp_path / "old.json")
    batch = {"observation.state": PROBE, "observation.images.top": np.ones((1, 3, 2, 2)), "action": ACTIONS}
    np.savez(tmp_path / "batch.npz", **batch)
    by_episode = rlstats.fit(stats.sources[0].path, group_by="episode")
    rlstats.export_stats(by_episode, tmp_path / "meta/episodes_stats.jsonl", to="lerobot")
    np.save(tmp_path / "grid.npy", OBSERVATIONS.reshape(-1, 4, 3))
    subprocess.run([sys.executable, Path(__file__).with_name("lerobot_loader.py"), tmp_path], check=True)
    results = np.load(tmp_path / "results.npz")
    modes = {"MEAN_STD": "", "MIN_MAX": "-minmax", "QUANTILES": "-quantile", "QUANTILE10": "-quantile10"}
    for mode, suffix in modes.items():
        for feature, key in (("observation.state", "observations"), ("action", "actions")):
            expected = stats.normalizer(key, f"lerobot{suffix}")(batch[feature])
            np.testing.assert_allclose(results[f"{mode} {feature}"], expected, rtol=1e-9, atol=1e-10)
    np.testing.assert_allclose(results["MEAN_STD observation.images.top"], 2)
    with h5py.File(tmp_path / "grid.hdf5", "w") as file:
        file["grid"] = OBSERVATIONS.reshape(-1, 4, 3)
    rlstats.export_stats(rlstats.fit(tmp_path / "grid.hdf5"), tmp_path / "grid.json", to="lerobot")
    for key, values in json.loads((tmp_path / "grid.json").read_text())["grid"].items():
        np.testing.assert_allclose(values, results[f"grid {key}"], atol=1e-9, strict=True)
        whole = len(ACTIONS) if key == "count" else getattr(ACTIONS, key)(0)
        np.testing.assert_allclose(results[f"pooled {key}"], whole, rtol=1e-12)
