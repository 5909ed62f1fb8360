import contextlib
import dataclasses
import importlib
import sys
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import rlstats
from rlstats import RlstatsError
from rlstats.gymnasium import DenormalizeAction, NormalizeObservation
from rlstats.online.environments import field_for_box, field_for_path, load_into
from stats.fitted import fitted, stats_of
from support import SAMPLE_DATA

RNG = np.random.default_rng(0)
OBSERVATIONS, ACTIONS = RNG.normal(0.2, 0.5, (100, 3)), RNG.uniform(-1, 1.5, (100, 1))
RETURNS = RNG.normal(-50, 20, 100)
STATS = stats_of(
    {"observations": OBSERVATIONS, "actions": ACTIONS}, episodes={"discounted_return": fitted(RETURNS)}
)
BOTH = dict.fromkeys(["obs/goal", "obs.goal"], "observation")


def pendulum():
    return gym.make("Pendulum-v1")


def test_a_policy_sees_and_acts_in_the_datasets_units(tmp_path):
    STATS.save(tmp_path / "stats.json")
    raw, wrapped = pendulum(), NormalizeObservation(pendulum(), tmp_path / "stats.json", preset="td3bc")
    wrapped = DenormalizeAction(wrapped, tmp_path / "stats.json", preset="minmax")
    raw.reset(seed=1), wrapped.reset(seed=1)
    for action in np.linspace(-1, 1, 9, dtype=np.float32)[:, None]:
        seen, reward, *_ = wrapped.step(action)
        original, expected, *_ = raw.step(np.float32(ACTIONS.min() + (action + 1) / 2 * np.ptp(ACTIONS)))
        np.testing.assert_allclose(
            seen, (original - OBSERVATIONS.mean(0)) / (OBSERVATIONS.std(0) + 1e-3), 1e-4
        )
        assert reward == pytest.approx(expected) and seen.dtype == np.float32
        assert seen in wrapped.observation_space and action in wrapped.action_space
    assert wrapped.action(np.float32([100])) == 2


@pytest.mark.filterwarnings("ignore")
def test_gymnasium_accepts_the_wrappers_and_rebuilds_them_from_the_spec():
    env = DenormalizeAction(NormalizeObservation(pendulum(), STATS, clip=1), STATS)
    check_env(env, skip_render_check=True)
    assert (gym.make(env.spec).reset(seed=3)[0] == env.reset(seed=3)[0]).all()
    assert env.observation_space == spaces.Box(-1, 1, (3,))


class Nested(gym.Env):
    widest = np.finfo(np.float32).max
    observation_space = spaces.Dict(
        arm=spaces.Tuple([spaces.Box(-widest, widest, (3,)), spaces.Discrete(4)]),
        goal=spaces.Box(-np.inf, np.inf, (1,), np.float64),
        pixels=spaces.Box(0, 255, (2,), np.uint8),
    )
    action_space = spaces.Discrete(2)


def test_nested_observations_are_matched_by_path(caplog):
    stats = stats_of({"observations/arm/_index_0": OBSERVATIONS, "other": ACTIONS})
    raw = {"arm": (np.float32([1, 2, 3]), 2), "goal": np.array([0.5]), "pixels": np.uint8([1, 2])}
    env = NormalizeObservation(Nested(), stats)
    seen = env.observation(raw)
    np.testing.assert_allclose(seen["arm"][0], ([1, 2, 3] - OBSERVATIONS.mean(0)) / OBSERVATIONS.std(0), 1e-6)
    assert (seen["arm"][1], seen["goal"]) == (2, 0.5) and seen["pixels"] is raw["pixels"]
    assert seen in env.observation_space and "no statistics for the observation goal" in caplog.text
    mapped = NormalizeObservation(Nested(), stats, {"goal": "other"}).observation(raw)
    assert mapped["goal"] == pytest.approx((0.5 - ACTIONS.mean()) / ACTIONS.std())
    assert mapped["arm"][0] is raw["arm"][0]
    caplog.clear()
    both = stats_of({"a/goal": ACTIONS, "a/arm/_index_0": OBSERVATIONS, "b/goal": -ACTIONS})
    assert NormalizeObservation(Nested(), both, "a/").observation(raw)["goal"] == mapped["goal"]
    assert not caplog.text


def test_a_camera_can_be_the_whole_observation_and_roles_find_fields_of_any_name():
    pixels = fitted(
        OBSERVATIONS[:, None, None], "top", per="channel", row_shape=(2, 2, 3), role="observation"
    )
    env = pendulum()
    env.observation_space = spaces.Box(0, 255, (2, 2, 3), np.uint8)
    seen = NormalizeObservation(env, rlstats.Stats({"top": pixels, **STATS})).observation(np.zeros((2, 2, 3)))
    np.testing.assert_allclose(seen[1, 1], -OBSERVATIONS.mean(0) / OBSERVATIONS.std(0), 1e-6)
    env.observation_space = spaces.Dict(top=spaces.Box(0, 1, (2, 2, 3)))
    found = NormalizeObservation(env, rlstats.Stats({"top": pixels})).observation(
        {"top": np.zeros((2, 2, 3))}
    )
    assert (found["top"] == seen).all()


def test_a_flat_observation_can_be_joined_from_fields():
    stats = stats_of({"obs/angle": OBSERVATIONS[:, :2], "obs/speed": OBSERVATIONS[:, 2]})
    with pytest.raises(RlstatsError, match="several observation fields"):
        NormalizeObservation(pendulum(), stats)
    joined = NormalizeObservation(pendulum(), stats, "obs/angle+obs/speed")
    np.testing.assert_allclose(
        joined.reset(seed=0)[0], NormalizeObservation(pendulum(), STATS).reset(seed=0)[0]
    )
    for preset in ({"obs": "minmax"}, {"obs/angle+obs/speed": "minmax"}, "minmax"):
        env = NormalizeObservation(pendulum(), stats, "obs/angle+obs/speed", preset)
        np.testing.assert_allclose(env.observation(OBSERVATIONS.max(0)), 1, 1e-6)
    for pattern in ("obs/speed", "obs/angle*"):
        with pytest.raises(RlstatsError, match="names a piece of"):
            NormalizeObservation(pendulum(), stats, "obs/angle+obs/speed", {pattern: "minmax"})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: NormalizeObservation(gym.make("CartPole-v1"), STATS), r"shape \(3,\).*shape \(4,\)"),
        (lambda: NormalizeObservation(pendulum(), stats_of({"obs": RETURNS})), "have shape \\(\\)"),
        (lambda: DenormalizeAction(gym.make("CartPole-v1"), STATS), "only a Box"),
        (lambda: DenormalizeAction(pendulum(), stats_of({}, selection={"delta_from": "x"})), "are deltas"),
        (lambda: NormalizeObservation(Nested(), STATS), "no field of"),
        (lambda: NormalizeObservation(Nested(), STATS, {"gaol": "actions"}), "no Box gaol"),
        (lambda: NormalizeObservation(gym.make_vec("Pendulum-v1"), STATS), "wrap each"),
        (lambda: load_into(pendulum(), STATS), "no wrapper that normalizes"),
        (lambda: NormalizeObservation(pendulum(), STATS, {"a": "actions"}), "one field's name"),
        (
            lambda: NormalizeObservation(
                Nested(), stats_of({"obs/goal": ACTIONS, "obs.goal": ACTIONS}, BOTH)
            ),
            "all fit",
        ),
    ],
)
def test_a_mismatch_is_refused(build, message):
    with pytest.raises(RlstatsError, match=message):
        build()


@pytest.mark.parametrize("vector", [False, True])
def test_gymnasiums_own_wrappers_take_a_fit_as_if_they_had_seen_it(vector):
    wrappers = gym.wrappers.vector if vector else gym.wrappers

    def make():
        env = gym.make_vec("Pendulum-v1", 2) if vector else pendulum()
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))

    loaded, taught = load_into(make(), STATS), make()
    taught.env.obs_rms.update(OBSERVATIONS), taught.return_rms.update(RETURNS)
    loaded.reset(seed=0), taught.reset(seed=0)
    action = np.ones(loaded.action_space.shape, np.float32)
    for ours, theirs in zip(loaded.step(action)[:2], taught.step(action)[:2], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    assert loaded.env.obs_rms.count == pytest.approx(taught.env.obs_rms.count, rel=1e-12)


def test_the_members_of_a_vector_environment_take_a_fit_too():
    members = gym.make_vec("Pendulum-v1", 2, wrappers=[gym.wrappers.NormalizeObservation])
    load_into(gym.wrappers.vector.NormalizeReward(members), STATS)
    for member in members.envs:
        np.testing.assert_allclose(member.obs_rms.mean, OBSERVATIONS.mean(0), 1e-5)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("wrappers", "is_refused"),
    [
        ([gym.wrappers.NormalizeObservation], True),
        ([gym.wrappers.NormalizeReward], True),
        ([gym.wrappers.NormalizeObservation, lambda env: load_into(env, STATS)], False),
        ([], False),
    ],
)
def test_members_in_other_processes_are_not_left_unloaded_in_silence(wrappers, is_refused):
    members = gym.make_vec("Pendulum-v1", 1, "async", {"context": "fork"}, wrappers)
    with contextlib.closing(env := gym.wrappers.vector.NormalizeReward(members)):
        with pytest.raises(RlstatsError, match="other processes") if is_refused else contextlib.nullcontext():
            load_into(env, STATS)
        assert round(env.return_rms.count) == (0 if is_refused else 100)


def test_a_wrapper_counts_steps_and_takes_only_what_it_uses(caplog):
    def running(shape=()):
        return gym.wrappers.utils.RunningMeanStd(shape=shape)

    pixels = fitted(OBSERVATIONS[:, None, None], "obs/top", per="channel", row_shape=(2, 2, 3), rows=25)
    fields = {"obs/top": pixels, "obs/side": dataclasses.replace(pixels, rows=None)}
    fields["obs/arm"] = fitted(OBSERVATIONS, rows=120)
    stats, shapes = rlstats.Stats(fields), {"top": (2, 2, 3), "side": (2, 2, 3), "arm": (3,)}
    env = types.SimpleNamespace(obs_rms={path: running(shape) for path, shape in shapes.items()})
    env.ret_rms, env.norm_reward = running(), False
    assert [round(one.count) for one in load_into(env, stats, "obs").obs_rms.values()] == [25, 100, 100]
    np.testing.assert_allclose(env.obs_rms["top"].mean[1, 1], OBSERVATIONS.mean(0), 1e-5)
    assert not caplog.text
    env.norm_reward = True
    assert [round(one.count) for one in load_into(env, stats, "obs", count=7).obs_rms.values()] == [7] * 3
    assert "holds no returns" in caplog.text and env.ret_rms.count < 1
    with pytest.raises(RlstatsError, match="no field for the observation 'side'"):
        load_into(env, stats, {"top": "obs/top"})


def test_the_wrappers_take_the_settings_of_a_loader():
    settings = {"preset": {"observations": "td3bc", "actions": "minmax"}, "clip": {"observations": 2}}
    env = DenormalizeAction(NormalizeObservation(pendulum(), STATS, **settings), STATS, **settings)
    expected = ([0, 1, 8] - OBSERVATIONS.mean(0)) / (OBSERVATIONS.std(0) + 1e-3)
    np.testing.assert_allclose(env.env.observation(np.float32([0, 1, 8])), expected.clip(-2, 2), 1e-6)
    assert env.action(np.float32([1])) == pytest.approx(ACTIONS.max())
    with pytest.raises(RlstatsError, match="no preset names actions"):
        DenormalizeAction(pendulum(), STATS, preset={"observations": "td3bc"})
    with pytest.raises(RlstatsError, match="matches none"):
        NormalizeObservation(pendulum(), STATS, preset={"observatoins": "td3bc"})


def test_what_imported_statistics_leave_open_is_pointed_out(tmp_path, caplog):
    fit = rlstats.fit(SAMPLE_DATA / "pendulum.hdf5", quantiles=True)
    rlstats.export_stats(fit, to="openvla", output=tmp_path / "openvla.json", columns="0:1")
    imported = rlstats.import_stats(tmp_path / "openvla.json", trainer="openvla")
    env = DenormalizeAction(pendulum(), imported, preset="openvla")
    assert env.action(np.float32([1])) == pytest.approx(fit["actions"].quantiles[0.99])
    assert "may be deltas" not in caplog.text
    with pytest.raises(RlstatsError, match="by openvla"):
        DenormalizeAction(pendulum(), imported)
    env = DenormalizeAction(pendulum(), imported, preset="zscore")
    assert env.action(np.float32([0])) == pytest.approx(fit["actions"].mean)
    rlstats.export_stats(fit, to="openpi", output=tmp_path / "openpi.json", actions="absolute")
    for key in (None, "actions[0:1]"):
        DenormalizeAction(
            pendulum(), rlstats.import_stats(tmp_path / "openpi.json", trainer="openpi"), key, "openpi"
        )
    assert caplog.text.count("may be deltas") == 2
    with pytest.raises(RlstatsError, match="by openvla"):
        DenormalizeAction(pendulum(), imported, "action[0:1]")


def test_another_discount_is_refused_and_nothing_is_loaded():
    env = gym.wrappers.NormalizeObservation(gym.wrappers.NormalizeReward(pendulum(), gamma=0.9))
    with pytest.raises(RlstatsError, match=r"--gamma 0\.9"):
        load_into(env, STATS)
    assert not env.obs_rms.mean.any()


@pytest.mark.parametrize("extra", ["gymnasium", "torch"])
def test_a_missing_extra_gives_the_install_line(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, f"rlstats.{extra}", raising=False)
    with pytest.raises(RlstatsError, match=f"pip install {extra}"):
        importlib.import_module(f"rlstats.{extra}")


@pytest.mark.parametrize("preset", [{}, {"actions": "minmax"}])
def test_a_preset_that_leaves_the_observations_out_gives_them_the_default(preset):
    env = DenormalizeAction(NormalizeObservation(pendulum(), STATS, preset=preset), STATS, preset={})
    np.testing.assert_allclose(env.env.observation(OBSERVATIONS.mean(0) + OBSERVATIONS.std(0)), 1, 1e-6)
    assert env.action(np.float32([0])) == pytest.approx(ACTIONS.mean())


@pytest.mark.parametrize(
    ("shape", "key", "mean"), [((3,), None, 1), ((2, 2, 3), None, 2), ((4, 3), "observations", 1)]
)
def test_the_field_of_a_box_is_that_of_its_shape_and_a_named_one_may_be_stacked(shape, key, mean):
    top = fitted(
        np.reshape([1] * 3 + [3] * 3, (2, 1, 1, 3)), per="channel", row_shape=(2, 2, 3), role="observation"
    )
    stats, env = rlstats.Stats({"top": top, "observations": fitted([[0] * 3, [2] * 3])}), pendulum()
    env.observation_space = spaces.Box(-9, 9, shape)
    seen = NormalizeObservation(env, stats, key).observation(np.zeros(shape))
    np.testing.assert_array_equal(seen, np.full(shape, -mean, "f4"), strict=True)


def test_members_are_asked_nothing_by_a_gymnasium_that_would_end_them_for_it(monkeypatch):
    monkeypatch.delattr(gym.Env, "has_wrapper_attr")
    members = types.SimpleNamespace(remotes=[], env_method=pytest.fail)
    env = types.SimpleNamespace(venv=members, ret_rms=gym.wrappers.utils.RunningMeanStd(), gamma=0.99)
    assert round(load_into(env, STATS).ret_rms.count) == 100


def test_an_entry_is_matched_only_with_fields_of_its_own_role():
    frames = np.zeros((2, 4, 4, 3), "u1")
    fields = {"top": frames, "goal": frames, "obs/arm": OBSERVATIONS, "action/arm": OBSERVATIONS + 1}
    stats = stats_of(fields, {"top": "observation", "goal": "other"})
    assert field_for_box(stats, None, "observation", (4, 4, 3)).name == "top"
    assert field_for_path(stats, None, "observation", "arm", (3,)).name == "obs/arm"


@pytest.mark.parametrize(("key", "warns"), [(None, True), ({"arm": "obs/arm"}, False)])
def test_an_entry_without_statistics_is_warned_of_unless_the_key_leaves_it_out(key, warns, caplog):
    env = gym.Env()
    env.observation_space = spaces.Dict({name: spaces.Box(-9, 9, (3,)) for name in ("arm", "extra")})
    NormalizeObservation(env, stats_of({"obs/arm": OBSERVATIONS}), key=key)
    assert ("extra" in caplog.text) == warns
