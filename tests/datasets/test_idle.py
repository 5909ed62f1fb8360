"""Rests are planted in made-up recordings, so the true first and last moves are known."""

import signal
import tracemalloc

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from pacing import signal_after_progress, stalled_command
from rlstats.datasets.description import Description
from rlstats.datasets.idle import _Finder, find_moves
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from rlstats.kernels import rests
from rlstats.storage.memory import in_memory
from rlstats.tuning import TUNING
from support import rlstats_command

BEFORE, MOVING, AFTER = 40, 150, 60
STEPS, STOP = BEFORE + MOVING + AFTER, BEFORE + MOVING
PHASE = np.clip((np.arange(STEPS) - BEFORE + 1) / MOVING, 0, 1)[:, None]


def path_of(random, shape="swing", joints=6):
    """Joints that move from step BEFORE to step STOP, beside one that never does."""
    ways = {
        "swing": np.sin(PHASE * random.uniform(2, 5, joints)),
        "smooth": 10 * PHASE**3 - 15 * PHASE**4 + 6 * PHASE**5,
        "walk": np.cumsum(
            random.normal(0, 0.05, (STEPS, joints)) * (np.diff(PHASE, axis=0, prepend=0) > 0), 0
        ),
    }
    return np.c_[ways[shape] * random.uniform(0.3, 1, joints), np.zeros(STEPS)] + random.normal(
        size=joints + 1
    )


def recorded(random, path, noise=0.0, tick=0.0, memory=0.0):
    jitter = random.normal(0, noise, path.shape)
    for step in range(1, len(path) * bool(memory)):
        jitter[step] = memory * jitter[step - 1] + (1 - memory**2) ** 0.5 * jitter[step]
    return (np.round((path + jitter) / tick) * tick if tick else path + jitter).astype("f4")


def episode(random, shape="swing", **sensor):
    path = path_of(random, shape)
    return {"observations": recorded(random, path, **sensor), "actions": recorded(random, path, **sensor)}


def kept(episodes, /, **options):
    view = rlstats.open(episodes).select(trim_idle=True, **options)
    return np.array([(one.first_step, one.first_step + one.steps) for one in view])


def assert_trimmed(ranges, spare, cut=0):
    """At most `spare` steps of rest stay at each end, and at most `cut` steps of the move go."""
    beyond = np.c_[BEFORE - ranges[:, 0], ranges[:, 1] - STOP]
    assert -cut <= beyond.min() and beyond.max() <= spare, ranges


@pytest.mark.parametrize("shape", ["swing", "walk"])
@pytest.mark.parametrize(
    ("sensor", "spare"),
    [
        ({}, 1),
        ({"noise": 1e-4}, 8),
        ({"noise": 2e-3}, 8),
        ({"tick": 1.5e-3}, 2),
        ({"noise": 3e-4, "tick": 1.5e-3}, 3),
    ],
    ids=str,
)
def test_rest_is_found_within_the_noise_of_a_sensor(shape, sensor, spare):
    random = np.random.default_rng(0)
    assert_trimmed(kept([episode(random, shape, **sensor) for _ in range(20)]), spare)


def test_most_rest_goes_where_the_noise_wanders():
    random = np.random.default_rng(0)
    ranges = kept([episode(random, noise=1e-4, memory=0.8) for _ in range(20)])
    assert_trimmed(ranges, AFTER)
    assert_trimmed(np.median(ranges, axis=0, keepdims=True), 8)


@pytest.mark.parametrize(("noise", "cut"), [(0, 1), (1e-4, 2), (1e-3, 6)])
def test_a_slow_smooth_start_stays(noise, cut):
    """In the steps that may go, this move stays within one standard deviation of the noise."""
    random = np.random.default_rng(1)
    assert_trimmed(kept([episode(random, "smooth", noise=noise) for _ in range(20)]), 10, cut)


def test_actions_may_be_changes_or_whole_numbers():
    random = np.random.default_rng(2)
    paths = [path_of(random) for _ in range(5)]
    changes = [np.diff(path, axis=0, append=path[-1:]) for path in paths]
    pairs = zip(paths, changes, strict=True)
    episodes = [
        {"observations": recorded(random, p, 1e-3), "actions": recorded(random, c, 1e-5)} for p, c in pairs
    ]
    assert_trimmed(kept(episodes), 8)
    counts = [recorded(random, 600 * path, 0.2, 1).astype("i2") for path in paths]
    assert_trimmed(kept([{"observations": own, "actions": own} for own in counts]), 3)


def test_a_steady_speed_is_no_rest_where_only_a_camera_shows_it():
    speeds = np.repeat([[0.5, 0], [0.2, 0.3], [0, 0]], 30, axis=0)
    episode = {"observations/image": np.zeros((90, 8, 8, 3), np.uint8), "actions": speeds}
    assert kept([episode] * 2)[0].tolist() == [0, 61]


@pytest.mark.parametrize("opened", [1, 0.04])
@pytest.mark.parametrize("sensor", [{"noise": 0.02}, {"noise": 0.02, "tick": 0.088}], ids=str)
def test_a_gripper_that_moves_alone_is_no_rest(opened, sensor):
    """The joints are in degrees, and the gripper is a switch or is in metres."""
    random, steps = np.random.default_rng(3), np.arange(STEPS)
    gripper = opened * ((steps >= 15) & (steps < STEPS - 20))
    values = np.c_[recorded(random, 60 * path_of(random), **sensor), gripper]
    assert kept([{"observations": values, "actions": values}] * 2)[0].tolist() == [14, STEPS - 19]


def test_a_pause_in_the_middle_stays():
    one = episode(np.random.default_rng(4))
    paused = {name: np.insert(values, [100] * 80, values[100], axis=0) for name, values in one.items()}
    assert kept([one, paused]).tolist() == [[BEFORE - 1, STOP], [BEFORE - 1, STOP + 80]]


def test_odd_episodes_and_other_choices_change_nothing_for_the_rest(caplog):
    random = np.random.default_rng(5)
    episodes = [episode(random, noise=1e-3) for _ in range(6)]
    degrees = {name: values * 57.3 for name, values in episodes[0].items()}
    still = {name: recorded(random, np.ones((90, 7)), 1e-3) for name in degrees}
    broken = {name: values.copy() for name, values in episodes[1].items()}
    broken["observations"][[20, 100], 2], broken["actions"][:, 0] = (np.nan, np.inf), np.nan
    alone, together = kept(episodes), kept([*episodes, degrees, still, broken])
    np.testing.assert_array_equal(together[:7], [*alone, alone[0]])
    np.testing.assert_array_equal(kept(episodes, episodes=[4, 2]), alone[[2, 4]])
    assert together[7].tolist() == [0, 90] and "nothing moves in episode 7" in caplog.text
    assert together[8, 0] <= 20 and abs(together[8, 1] - STOP) < 8


@pytest.mark.parametrize("actions", ["random", "walk", "discrete"])
def test_data_that_never_rests_loses_nothing(actions):
    random = np.random.default_rng(6)
    ways = {
        "random": lambda: random.uniform(-1, 1, (200, 2)),
        "walk": lambda: random.normal(size=(200, 2)).cumsum(axis=0),
        "discrete": lambda: random.integers(0, 3, 10).repeat(20),
    }
    episodes = [
        {"observations": random.normal(size=(200, 3)).cumsum(axis=0), "actions": ways[actions]()}
        for _ in range(100)
    ]
    assert (kept(episodes) == (0, 200)).all()
    assert sum(e.steps for e in rlstats.open("sample_data/pendulum.hdf5").select(trim_idle=True)) == sum(
        e.steps for e in rlstats.open("sample_data/pendulum.hdf5")
    )


def test_a_reward_is_never_lost_and_a_termination_moves_to_the_kept_end(caplog):
    one, steps = episode(np.random.default_rng(7)), np.arange(STEPS)
    last = steps == STEPS - 1
    rewards = [0 * steps, last, steps == STOP + 20, steps >= STOP + 20]
    episodes = [one | {"rewards": own.astype("f4"), "terminals": last} for own in rewards]
    assert kept(episodes)[:, 1].tolist() == [STOP, STEPS, STOP + 22, STOP + 21]
    assert "rest stays at the end of episode 1" in caplog.text
    view = rlstats.open(episodes, time_limit="none").select(trim_idle=True)
    assert [np.flatnonzero(e["terminals"]).tolist() for e in view] == [[e.steps - 1] for e in view]
    assert [e["rewards"].sum() for e in view] == [0, 1, 1, 1]
    assert not view.select(keep_steps={0: (0, 100)})[0]["terminals"].any()


def test_a_long_episode_is_read_in_windows(tmp_path, monkeypatch):
    random = np.random.default_rng(8)
    path = path_of(random).repeat([700] * (BEFORE - 1) + [1] * (MOVING + 1) + [5000] * AFTER, axis=0)
    values = recorded(random, path, 1e-4)
    file = write_hdf5(tmp_path / "long.h5", {"observations": values, "actions": values})
    dataset = rlstats.open(file, episode_ends="none")
    monkeypatch.setattr(TUNING, "episode_window_bytes", 1 << 16)
    tracemalloc.start()
    (found,) = dataset.select(trim_idle=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert abs(found.first_step - 700 * (BEFORE - 1)) < 8 and abs(found.steps - MOVING) < 16
    assert peak < values.nbytes


def test_a_killed_fit_of_trimmed_steps_resumes_on_several_ranks(tmp_path):
    random, root, output = np.random.default_rng(0), tmp_path / "demos", tmp_path / "s.json"
    episodes = [episode(random, noise=1e-4) for _ in range(6)]
    root.mkdir()
    for number, own in enumerate(episodes):
        arrays = {"observations/qpos": own["observations"], "action": own["actions"]}
        write_hdf5(root / f"episode_{number}.hdf5", arrays)
    words = ["fit", root, "--trim-idle", "-q", 0.5, "-o", output]

    def saved():
        return list(tmp_path.glob(".*/scratch/rank-0.checkpoint"))

    assert signal_after_progress(stalled_command("fit", *words), saved, signal.SIGKILL) == -9
    result = rlstats_command(*words, "--resume", ranks=2)
    assert result.stderr.count("resuming: ") == result.stderr.count("--trim-idle leaves out") == 1
    assert output.read_text() == rlstats.fit(root, trim_idle=True, quantiles=[0.5]).to_json()
    moving = np.concatenate(
        [own["actions"][a:b] for own, (a, b) in zip(episodes, kept(episodes), strict=True)]
    )
    np.testing.assert_allclose(rlstats.Stats.load(output)["action"].mean, moving.mean(0, np.float64))
    assert len(moving) < 6 * (MOVING + 16)


@pytest.mark.parametrize(("width", "first"), [(1024, 0), (1025, BEFORE - 1)])
def test_a_field_as_wide_as_a_picture_is_not_looked_at(width, first):
    wide = np.arange(STEPS, dtype="f4")[:, None].repeat(width, 1)
    assert kept([{"actions": PHASE * [1, 2], "observations": wide}])[0, 0] == first


@pytest.mark.parametrize(("rest", "first"), [(4, 0), (5, 4)])
def test_a_rest_has_five_steps_or_more(rest, first):
    actions = np.maximum(np.arange(60.0) - rest + 1, 0)[:, None] + [1, 2]
    assert kept([{"actions": actions}]).tolist() == [[first, 60]]


def test_an_episode_whose_kept_steps_all_rest_is_dropped():
    episodes, options = (
        [episode(np.random.default_rng(n)) for n in (0, 1)],
        {"keep_steps": {0: (0, BEFORE - 1)}},
    )
    assert kept(episodes, **options).tolist() == [[BEFORE - 1, STOP]]
    assert rlstats.fit(episodes, trim_idle=True, **options)["actions"].rows == MOVING + 1


def ramp(before, after, moving=30):
    """Two columns that rest for `before` steps, move steadily, and rest for `after`."""
    return np.r_[np.zeros(before), 1 : moving + 1, np.full(after, moving + 1)][:, None] * [1.0, 2.0]


def moves(*episodes):
    dataset = open_dataset(
        in_memory(episodes), said=Description.of(episode_pattern="episode_{episode}/{field}")
    )
    return np.transpose(find_moves(dataset, np.arange(len(episodes)))).tolist()


@pytest.mark.parametrize("rest", [4094, 4096, 4097, 4098, 4099, 8195])
def test_a_move_is_found_on_either_side_of_the_edge_of_a_window(monkeypatch, rest):
    monkeypatch.setattr(TUNING, "episode_window_bytes", 64)
    jump, steps = ramp(rest, 7, 0), np.arange(2 * rest + 30)
    flags = {"is_first": steps == 0, "dones": steps == steps[-1]}
    assert moves({"actions": jump}, {"actions": jump[::-1]}, {"actions": ramp(rest, rest)} | flags) == [
        [rest - 1, rest + 1, 0, 0],
        [6, 8, 0, 0],
        [rest - 1, rest + 31, 0, 0],
    ]


def test_only_more_than_five_steps_can_be_still():
    assert moves(*({"actions": np.ones((n, 2))} for n in (5, 6))) == [[0, 5, 0, 0], [0, 6, 1, 0]]


@pytest.mark.parametrize(("changes", "warns"), [(44, 0), (45, 1)])
def test_a_rest_that_a_reward_keeps_is_told_from_five_steps_on(changes, warns):
    assert moves({"actions": ramp(10, 20), "rewards": 1.0 * (np.arange(60) >= changes)}) == [
        [9, changes + 1, 0, warns]
    ]


@pytest.mark.parametrize(("name", "final", "stop"), [("success", 0, 51), ("success", 1, 50), ("obs", 1, 41)])
def test_a_flag_with_a_final_row_belongs_to_the_step_that_leads_there(name, final, stop):
    more = np.arange(60 + final) >= 50 if name == "success" else ramp(10, 21)
    assert moves({"actions": ramp(10, 20), "rewards": np.zeros(60), name: more})[0][:2] == [9, stop]


def test_a_field_that_an_episode_lacks_or_that_cannot_be_read_has_no_say():
    resting, moving = {"actions": ramp(10, 20), "rewards": np.zeros(60)}, ramp(0, 0, 60)
    found = moves(
        resting, resting | {"obs": moving}, resting | {"obs": moving[:59]}, resting | {"obs": moving}
    )
    assert [own[:2] for own in found] == [[9, 41], [0, 60]] * 2
    assert [own[0] for own in moves(resting | {"obs": moving}, resting | {"obs": moving[:, :1]})] == [9, 9]


def test_short_episodes_are_read_a_window_at_a_time(monkeypatch):
    reads, read = [], Stream.read
    monkeypatch.setattr(TUNING, "episode_window_bytes", 120 * 16)
    monkeypatch.setattr(Stream, "read", lambda stream, *rows: reads.append(rows) or read(stream, *rows))
    moves(*[{"actions": ramp(10, 20)}] * 4)
    assert reads[-2:] == [(0, 120), (120, 240)]


@pytest.mark.parametrize(("still", "others"), [(1, ","), (2, " and 1 other,"), (3, " and 2 others,")])
def test_what_is_left_out_is_counted(caplog, still, others):
    caplog.set_level("INFO", "rlstats")
    episodes = [{"actions": ramp(10, 20)}] + [{"actions": np.ones((10, 2))}] * still
    kept(episodes, keep_steps={0: (2, 60)})
    assert f"leaves out 26 of {58 + 10 * still} steps" in caplog.text
    assert f"in episode 1 (episode_1){others}" in caplog.text


@pytest.mark.parametrize(
    ("values", "speed", "expected"),
    [
        (np.arange(20), 3, False),
        (np.arange(20), 3.05, True),
        (np.arange(14) % 2, 1, False),
        (np.arange(15) % 2, 1, True),
        (np.arange(16) // 4 % 2, 1, False),
    ],
)
def test_a_rest_is_three_times_calmer_than_the_episode_or_goes_nowhere_for_15_steps(values, speed, expected):
    finder = _Finder.__new__(_Finder)
    finder._steps, finder._known = 12, np.zeros((rests.KNOWN_ROWS, 3))
    finder._known[rests.IS_MOVING, 0], finder._known[rests.SQUARES] = 1, 10 * speed**2
    assert finder._is_calm(np.c_[values, np.zeros((len(values), 2))]) == expected


def test_a_rest_is_found_without_actions_and_whatever_an_info_does():
    own = episode(np.random.default_rng(0), noise=1e-4)
    assert_trimmed(kept([{"observations": own["observations"], "score": np.arange(STEPS) ** 2.0}]), 5, 5)
    assert_trimmed(kept([own | {"actions": own["actions"][:, 0]}]), 5, 5)


def test_trimming_holds_whether_it_is_chosen_first_or_last():
    dataset = rlstats.open([episode(np.random.default_rng(seed), noise=1e-4) for seed in range(2)])
    for view in (dataset.select(trim_idle=True).select(1), dataset.select(1).select(trim_idle=True)):
        assert_trimmed(np.array([[view[0].first_step, view[0].first_step + view[0].steps]]), 5, 5)
