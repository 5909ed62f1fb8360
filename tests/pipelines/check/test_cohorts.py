"""The table of steps, and what a cohort measures of its episodes."""

import copy

import numpy as np
import pytest

import rlstats
from builders import write_minari
from pipelines.check.test_rules import circling, paused
from rlstats.datasets.stream import Stream
from rlstats.diagnosis import cohorts
from rlstats.diagnosis.cohorts import Cohort, StepTable, runs_of
from rlstats.diagnosis.passes import first_pass
from rlstats.diagnosis.reading import CheckedFeed
from rlstats.diagnosis.suspects import Judgement
from rlstats.parallel.job import Job
from rlstats.scan.options import Pooling

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TIME = np.arange(100)


def table_of(data, per=None, **options):
    dataset = rlstats.open(data, **options)._opened
    feeds = [CheckedFeed(Stream(dataset, one), Pooling(per)) for one in dataset.fields.values()]
    return StepTable(dataset, feeds, first_pass([[feed] for feed in feeds], Job()))


def cohort_of(data, **options):
    table = table_of(data, **options)
    return Cohort(table, table.positions)


def altered(cohort, **measures):
    """The cohort as if it had measured these, which puts an episode exactly where a test wants it."""
    other = copy.copy(cohort)
    vars(other).update(measures)
    return other


def test_the_table_has_the_fields_of_most_episodes_and_the_episodes_that_have_them_and_two_steps():
    def episode(number, steps):
        values = np.arange(2 * steps, dtype="f4").reshape(steps, 2)
        own = {"actions": values, "obs/most": values[:, :1], "obs/half": values, "rewards": np.zeros(steps)}
        own |= {"obs/timestamp": values[:, 0], "obs/image": np.ones((steps, 8, 8, 3), "u1")}
        lacking = {0: ["obs/most", "obs/half"], 1: ["obs/most", "obs/half"], 2: ["obs/half"]}.get(number, [])
        return {name: x for name, x in own.items() if name not in lacking}

    table = table_of([episode(*pair) for pair in enumerate([5, 5, 5, 2, 5, 5, 1])], "element")
    assert [feed.name for feed in table.feeds] == ["actions", "obs/most", "rewards"]
    assert ([feed.name for feed in table.clocks], table.positions.tolist()) == (
        ["obs/timestamp"],
        [2, 3, 4, 5],
    )
    assert [table.label(column) for column in (1, 2)] == ["actions column 1", "obs/most"]
    assert table.dtype == np.float32  # The rewards are wider, but no rule needs their precision.


@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [([5] * 4, [4]), ([5] * 8, [4, 4]), ([5] * 10, [3, 4, 3]), ([60, 60], [1, 1]), ([250], [1])],
)
def test_cohorts_are_about_equal_and_never_empty(monkeypatch, lengths, sizes):
    monkeypatch.setattr(cohorts, "_COHORT_EPISODES", 4)
    monkeypatch.setattr(cohorts, "_COHORT_BYTES", 6400)  # A narrow step counts as 64 bytes.
    found = table_of([{"actions": np.ones((steps, 2))} for steps in lengths]).cohorts()
    assert list(map(len, found)) == sizes and np.concatenate(found).tolist() == list(range(len(lengths)))


def test_episodes_are_read_without_their_final_rows_and_together_if_they_lie_close(tmp_path):
    random = np.random.default_rng(0)
    episodes = [
        {"observations": random.random((n + 1, 2)), "actions": random.random((n, 2)), "rewards": np.ones(n)}
        for n in (4, 3, 5, 9, 6, 2)
    ]
    table, reads = table_of(write_minari(tmp_path / "d", episodes)), []
    feed, read = table.feeds[1], table.feeds[1].read
    feed.read = lambda *rows: reads.append(rows) or read(*rows)
    due = np.concatenate([episodes[number]["observations"][:-1] for number in (0, 1, 3, 5)])
    np.testing.assert_array_equal(table.read(feed, np.array([0, 1, 3, 5])), due)
    assert reads == [(0, 24), (32, 34)]


def test_the_measures_of_a_cohort_are_those_of_numpy():
    random = np.random.default_rng(0)
    walks = [
        random.normal(0, 0.1, (steps, 4)).cumsum(0) * [1, 0.01, 3, 5] + [3, 1, 9 * number, -2]
        for number, steps in enumerate((60, 90, 75, 80, 99))
    ]
    cohort = cohort_of([{"actions": walk} for walk in walks])
    np.testing.assert_allclose(cohort.mean, [walk.mean(0) for walk in walks])
    np.testing.assert_allclose(cohort.var, [walk.var(0) for walk in walks])
    np.testing.assert_allclose(cohort.step**2, [np.mean(np.diff(walk, axis=0) ** 2, 0) for walk in walks])
    lows, highs = np.sort([walk.min(0) for walk in walks], 0), np.sort([walk.max(0) for walk in walks], 0)
    width, span = highs[-2] - lows[1], np.median([np.ptp(walk, axis=0) for walk in walks], axis=0)
    np.testing.assert_allclose(cohort.unit, [*span[:2], width[2] / 4, span[3]])
    np.testing.assert_allclose(cohort.notable[1], np.sort(span)[2] / 4)
    moved = altered(cohort, start=np.array([5, 0, 75, 9, 0]), stop=np.array([37, 63, 75, 9, 99]))
    due = [walks[0][5:37], walks[1][:63:2], walks[2][[74] * 32], walks[3][[9] * 32]]
    np.testing.assert_array_equal(moved.courses[:4], due)


def test_columns_are_continuous_from_33_levels_and_smooth_from_a_correlation_of_nine_tenths():
    time = np.arange(330)
    waves = [30 * np.sin(time * np.arccos(correlation)) for correlation in (0.91, 0.89)]
    levels = np.c_[time % 33, time % 34]
    cohort = cohort_of([{"actions": np.column_stack([*waves, 0 * time]), "observations": levels}])
    assert cohort.continuous.tolist() == [True, True, False, False, True]
    assert cohort.smooth[:2].tolist() == [True, False]


@pytest.mark.parametrize(("steps", "is_rewarded"), [(14, False), (15, True)])
def test_a_cohort_is_rewarded_if_most_steps_are(steps, is_rewarded):
    episode = {"actions": np.arange(28.0), "rewards": 1.0 * (np.arange(28) < steps)}
    assert cohort_of([episode]).is_rewarded == is_rewarded


def test_a_pause_needs_a_steady_reward_and_continuous_actions():
    episodes = circling(3, times={0: paused(40, 20), 1: paused(40, 20), 2: paused(40, 6)})
    for number, one in enumerate(episodes):
        one["rewards"] = TIME / 100 * (number == 1)
        one["actions"] += TIME[:, None] * 1e-6  # It creeps, so it is not held exactly.
    cohort = cohort_of(episodes)
    assert (runs_of(cohort.idle).tolist(), cohort.active_steps.tolist()) == ([[41, 61]], [79, 99, 93])
    assert not cohort_of([one | {"actions": (2 * one["actions"]).astype(int)} for one in episodes]).idle.any()


def ramps(*speeds):
    """An episode whose two columns go at these speeds, under a command that is held while they are slow."""
    speed = np.concatenate([np.full(steps, float(size)) for size, steps in speeds])
    return {
        "observations": speed.cumsum()[:, None] * [1, 1],
        "actions": (speed >= 1).cumsum()[:, None] * [1.0, 1],
    }


def test_a_held_command_is_a_pause_under_half_of_the_usual_speed():
    cohort = cohort_of(
        [ramps((1, 100))] * 3 + [ramps((1, 20), (speed, 60), (1, 20)) for speed in (0.8, 1 - 1e-9)]
    )
    assert runs_of(cohort.idle).tolist() == [[320, 380]]  # The command is half of what moves.


def test_a_robot_moves_for_its_camera_from_a_quarter_of_its_speed():
    episode = ramps((1, 30), (0.18, 20), (0.145, 20), (1, 30))
    table = table_of([episode | {"actions": episode["observations"]}])
    assert Judgement(table, Job(), for_cameras=True).moving[0][[20, 45, 65]].tolist() == [True, True, False]
    rough = table_of([{"actions": np.random.default_rng(0).random((50, 2))}])
    assert Judgement(table, Job()).moving == Judgement(rough, Job(), for_cameras=True).moving == {}


@pytest.mark.parametrize(
    ("slow", "rewarded", "stop"), [(0.01, 90, 83), (0.19, 90, 82), (0.23, 90, 100), (0.01, 0, 100)]
)
def test_a_slow_ending_that_earns_the_only_reward_is_a_rest(slow, rewarded, stop):
    path = ramps((1, 80), (slow, 20))["observations"]
    episode = {"observations": path, "actions": path, "rewards": 1.0 * (rewarded <= TIME)}
    assert cohort_of([episode]).stop.tolist() == [stop]


def wandering(seed, steps, width):
    """Smooth paths that have nothing to do with each other, or with themselves ten steps later."""
    noise = np.random.default_rng(seed).normal(size=(steps + 11, width))
    return 5 + np.lib.stride_tricks.sliding_window_view(noise, 12, 0) @ np.hanning(12)


@pytest.mark.parametrize("lag", [-3, 0, 2])
def test_each_command_is_correlated_with_each_state_some_steps_later(lag):
    commands, reached = wandering(0, 20, 2), wandering(1, 20, 3)
    steps = np.array([step for step in range(20) if 0 <= step + lag < 20])
    due = np.corrcoef(commands[steps].T, reached[steps + lag].T)[:2, 2:]
    np.testing.assert_allclose(cohorts._correlations(commands, reached, lag), due)


@pytest.mark.parametrize("lead", [-8, -4, 0, 2, 5, 10])
@pytest.mark.parametrize("is_delta", [False, True])
def test_commands_are_paired_with_the_states_that_follow_them(lead, is_delta):
    path = wandering(0, 221, 4)
    commands = np.diff(path, axis=0, prepend=5) if is_delta else path
    cohort = cohort_of(
        [{"observations": path[10:210, ::-1], "actions": commands[10 + lead : 210 + lead, :3]}]
    )
    actions, states, found = altered(cohort).tracking
    assert (actions.tolist(), states.tolist(), found) == ([0, 1, 2], [6, 5, 4], is_delta)
    assert cohort.paced.tolist() == [not is_delta] * 3 + [False, True, True, True]


@pytest.mark.parametrize(
    ("smooth", "rough", "is_tracked"), [(4, 0, True), (5, 0, False), (0, 8, True), (0, 9, False)]
)
def test_a_third_of_the_smooth_commands_and_a_fifth_of_all_must_be_followed(smooth, rough, is_tracked):
    path, noise = wandering(0, 300, 2 + smooth), np.random.default_rng(0).normal(size=(300, rough))
    cohort = cohort_of([{"observations": path[:, :2], "actions": np.c_[path, noise]}])
    assert (cohort.tracking[0].tolist(), cohort.tracking[2]) == ([0, 1] * is_tracked, False)
    assert cohort.paced[: 2 + smooth].all()  # Two followers are too few to set the pace alone.


@pytest.mark.parametrize(("steps", "is_tracked"), [(28, False), (29, True)])
def test_commands_are_paired_in_episodes_of_over_28_steps(steps, is_tracked):
    assert (
        len(cohort_of(circling(2, 25, dict.fromkeys([0, 1], np.arange(steps)))).tracking[0]) == 4 * is_tracked
    )


@pytest.mark.parametrize(
    ("state", "reward", "due"),
    [("following", 1, True), ("own", 0, True), ("own", 1, False), ("rough", 0, False), (None, 0, True)],
)
def test_a_demonstration_is_smooth_and_has_a_following_state_or_few_rewards(state, reward, due):
    path = wandering(0, 200, 4)
    states = {
        "following": path[:, :2],
        "own": path[:, 2:],
        "rough": np.random.default_rng(0).random((200, 2)),
    }
    episode = {"actions": path[:, :2], "rewards": np.full(200, float(reward))}
    assert cohort_of([episode | ({"observations": states[state]} if state else {})]).is_demonstration == due


def test_a_smooth_state_under_rough_commands_is_no_demonstration():
    episode = {"observations": wandering(0, 200, 2), "actions": np.random.default_rng(0).random((200, 2))}
    assert not cohort_of([episode]).is_demonstration
