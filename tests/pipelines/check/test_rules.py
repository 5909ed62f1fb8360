"""The rules for suspects, with an episode on each side of the thresholds in docs/reference/findings.md."""

from types import SimpleNamespace

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.describe.opening import open_dataset
from rlstats.diagnosis import cohorts, timing
from rlstats.diagnosis.defects import Flagged
from rlstats.diagnosis.report import Sign
from rlstats.diagnosis.suspects import ranked
from rlstats.files.places import locate
from support import SAMPLE_DATA

PERIODS = np.array([50, 25, 20, 100 / 3])
"""Among a few episodes, columns of one period go together by chance."""


def circling(count=15, period=100, times=None, width=4, leads=None, least=1.0):
    """Sines from -1 to 1, or from `least` of that, with actions that run two steps ahead of the state.

    `times` gives the moments of some episodes, and `leads` how far their actions run ahead.
    """
    random, episodes = np.random.default_rng(0), []
    for number in range(count):
        time = np.asarray((times or {}).get(number, np.arange(np.max(period).clip(100))), float)[:, None]
        phases, sizes = random.uniform(0, 2 * np.pi, width), random.uniform(least, 1, width)
        state, action = (
            sizes * np.sin(2 * np.pi * (time + ahead) / period + phases)
            for ahead in (0, (leads or {}).get(number, 2))
        )
        episodes.append({"observations": state, "actions": action})
    return episodes


def signs(episodes, reason, **options):
    suspects = rlstats.check(episodes, workers=1, **options).suspects
    return {one.episode: sign for one in suspects for sign in one.signs if sign.reason == reason}


def where(episodes, reason):
    return {
        number: (sign.field, sign.columns, sign.steps) for number, sign in signs(episodes, reason).items()
    }


def paused(at, steps, total=100):
    return np.sort(np.r_[np.arange(total - steps), [at] * steps])


@pytest.mark.parametrize(
    ("values", "nearly_all"), [(1, 0), (2, 0), (5, 3), (6, 3), (15, 11), (100, 84), (1000, 952)]
)
def test_nearly_all_leaves_out_a_fifth_of_few_and_a_twentieth_of_a_thousand(values, nearly_all):
    assert cohorts.near_top(np.random.default_rng(0).permutation(values)) == nearly_all


@pytest.mark.parametrize(
    ("period", "under", "over"),
    [(15, 2.04, 2.12), (20, 1.95, 2.02), (100, 0.73, 0.78), (500, 0.19, 0.21)],
    ids=["5 steps", "the range", "12 steps", "a tenth of the range"],
)
def test_a_jump_is_held_to_the_largest_steps_and_to_the_range(period, under, over):
    episodes = circling(10, period)
    for number, size in ((2, under), (5, over)):
        column = episodes[number]["actions"][:, 1]
        column[40:] -= size + column[40] - column[39]
    found = signs(episodes, "jumping")
    assert {number: (sign.columns, sign.steps) for number, sign in found.items()} == {5: ((1,), ((40, 41),))}
    assert f"actions column 1 changes by {over} " in found[5].detail


@pytest.mark.parametrize(("is_rough", "under", "over"), [(False, 2.9, 3.1), (True, 11.8, 12.2)])
def test_a_column_may_leave_the_range_by_one_and_a_half_widths_or_a_rough_one_by_six(is_rough, under, over):
    episodes = circling()
    for number, one in enumerate(episodes):
        column = one["observations"][:, 3]
        column[:] = np.random.default_rng(number).permutation(column) if is_rough else column
        column += {2: under, 5: over, 7: -over}.get(number, 0)
    found = signs(episodes, "range")
    assert {number: sign.columns for number, sign in found.items()} == {5: (3,), 7: (3,)}
    beyond = episodes[5]["observations"][:, 3] - 1
    far = [step for start, stop in found[5].steps for step in range(start, stop)]
    assert far == np.flatnonzero(beyond > over / 2).tolist()
    assert f"reaches {episodes[7]['observations'][:, 3].min():.4g}, " in found[7].detail


@pytest.mark.parametrize(("steps", "columns", "least"), [(100, [1], 50), (100, [1, 2], 25), (40, [1, 2], 15)])
def test_a_freeze_takes_a_quarter_of_the_steps_and_fifty_of_a_lone_column(steps, columns, least):
    episodes = circling(21, steps, dict.fromkeys(range(21), np.arange(steps)))
    for number, still in ((2, least - 1), (5, least)):
        episodes[number]["observations"][10 : 11 + still, columns] = 0.3
    episodes[7]["actions"][10:, 0] = 0.3  # A command may well be held.
    found = signs(episodes, "frozen")
    assert {number: sign.steps for number, sign in found.items()} == {5: ((11, 11 + least),)}
    assert f"observations column 1 does not change for {least} steps" in found[5].detail


def test_a_command_saturates_for_a_quarter_of_the_steps():
    episodes = circling(21)
    for one, other in zip(episodes, circling(21, 20), strict=True):
        one["observations"] = other["observations"]
    for number, steps, limit in ((2, 24, 1), (5, 25, -1)):
        episodes[number]["actions"][10 : 11 + steps, 2] = limit
    assert where(episodes, "saturated") == {5: ("actions", (2,), ((11, 36),))}


@pytest.mark.parametrize(("behind", "found"), [([5, 6], [5, 6]), ([5, 6, 7], [])])
def test_a_target_at_its_limit_is_saturated_if_the_state_stays_behind_in_few_episodes(behind, found):
    episodes = circling(31)
    for number in behind:
        episodes[number]["actions"][:, 0] = 1
    episodes[2]["actions"][:, 1] = episodes[2]["observations"][:, 1] = 1
    for one in episodes:
        one["observations"] += 5  # A state may have another zero than its command.
    assert sorted(signs(episodes, "saturated")) == found


def test_rests_of_over_ten_steps_and_pauses_of_a_fifth_are_idle():
    times = {1: paused(0, 10), 2: paused(0, 11), 4: paused(40, 19), 5: paused(40, 20), 7: paused(85, 14)}
    episodes = circling(times=times | {8: np.zeros(100)}, count=20)
    found = signs(episodes, "idle")
    assert {number: sign.steps for number, sign in found.items()} == {
        2: ((0, 12),),
        5: ((41, 61),),
        7: ((86, 100),),
        8: ((0, 100),),
    }
    for number, words in {2: "first 12 steps, and 12%", 5: "pause of 20", 7: "last 14", 8: "all 100"}.items():
        assert words in found[number].detail


@pytest.mark.parametrize(("steps", "found"), [(19, []), (20, [("idle", 80)])])
def test_a_dataset_is_idle_from_a_fifth_of_its_steps(steps, found):
    report = rlstats.check(circling(4, times=dict.fromkeys(range(4), paused(40, steps))))
    assert ([(one.kind, one.count) for one in report.findings], report.suspects) == (found, ())


def test_what_three_episodes_and_most_of_a_task_share_is_its_nature():
    tasks = np.repeat([0, 1, 2, 3, 4], [10, 2, 3, 6, 5])
    episodes = circling(26, times=dict.fromkeys([*range(10, 18), 21, 22, 23], paused(40, 30)))
    episodes = [one | {"task_index": np.full(100, task)} for one, task in zip(episodes, tasks, strict=True)]
    assert sorted(signs(episodes, "idle")) == [10, 11, 15, 16, 17]


def clocked(ticks, count=10, jitter=0.0, name="timestamp"):
    """A clock of half a second, whose tick at step 30 has another length in some episodes."""
    episodes, random = circling(count), np.random.default_rng(0)
    for number, one in enumerate(episodes):
        own = 1 + random.permutation(np.resize([-jitter, 0, jitter], 100))
        own[30] = ticks.get(number, 1)
        one[name] = np.cumsum(own) / 2
    return episodes


def test_a_clock_may_be_late_or_early_by_a_part_of_a_tick():
    found = signs(clocked({0: 1.55, 1: 1.65, 2: 0.35, 3: 0.25, 4: -0.25, 5: -0.5, 6: 4}), "time")
    words = {1: "1 frame went", 3: "stands still", 4: "stands still", 5: "back by 0.25,"}
    words[6] = "leaps by 2 where 0.5 is usual, so about 3 frames"
    assert {number: sign.steps for number, sign in found.items()} == dict.fromkeys(words, ((30, 31),))
    assert all(words[number] in found[number].detail for number in words)


@pytest.mark.parametrize(
    ("jitter", "ticks", "found"),
    [
        (0.1, {1: 2.1, 2: 2.25, 3: 0.05, 4: 0}, [2, 4]),
        (0.02, {3: 0.22, 4: 0.2}, [4]),
        (0.01, {0: 2, 1: 2, 2: 2, 3: 2, 4: 2.9, 5: 3.1}, [5]),
        (0, {0: 2, 1: 2, 2: 2, 3: 2}, [0, 1, 2, 3]),
        (0.3, {1: 9}, [1]),
        (0.4, {1: 9}, []),
    ],
)
def test_a_wall_clock_is_allowed_its_jitter_and_its_usual_stalls(jitter, ticks, found):
    assert sorted(signs(clocked(ticks, jitter=jitter), "time")) == found


@pytest.mark.parametrize(("standing", "found"), [(10, [0, 1]), (11, [])])
def test_a_counter_that_often_stands_is_no_clock(standing, found):
    episodes = circling(2, times=dict.fromkeys([0, 1], np.arange(101)))
    episodes = [one | {"timestamp": paused(5, standing, 101)} for one in episodes]
    assert sorted(signs(episodes, "time")) == found


@pytest.mark.parametrize(("width", "under", "over", "steps"), [(3, 0.75, 0.85, 1), (2, 1.75, 1.85, 2)])
def test_actions_lag_from_about_a_step_or_two_in_a_plane(width, under, over, steps):
    found = signs(circling(period=50, width=width, leads={2: 2 - under, 5: 2 - over, 7: 2 + over}), "lag")
    assert found.keys() == {5, 7} and found[5].field == "actions"
    assert f"{steps} step" in found[5].detail and "later" in found[5].detail and "earlier" in found[7].detail


@pytest.mark.parametrize(
    ("leads", "found"),
    [
        ([-0.45] * 4, None),
        ([-0.55] * 4, (4, "1 step ")),
        ([-3, -3, 1, 1], None),
        ([-3, -3, -3, 1], (3, "3 times")),
    ],
)
def test_a_dataset_lags_if_the_state_moves_first_in_most_episodes(leads, found):
    findings = rlstats.check(circling(4, PERIODS, leads=dict(enumerate(leads)))).findings
    assert [(one.kind, one.count) for one in findings] == ([("lag", found[0])] if found else [])
    assert not found or found[1] in findings[0].message + findings[0].remedy


def test_an_episode_is_aborted_under_58_percent_unless_nothing_moves_in_it():
    found = signs(circling(times={2: np.arange(58), 5: np.arange(57), 7: np.zeros(20)}), "aborted")
    assert list(found) == [5] and "after 57 steps, where 100 are usual, as if" in found[5].detail


@pytest.mark.parametrize(
    ("shape", "under", "over", "words"),
    [(np.sin, 78, 77, "in another pose"), (lambda x: np.cos(x) - 1, 85, 70, "in mid-motion")],
)
def test_an_episode_that_ends_unlike_the_others_is_aborted_under_78_percent(shape, under, over, words):
    sizes = np.random.default_rng(0).uniform(0.8, 1, (15, 4))
    paths = [own * shape(np.arange(102)[:, None] * 2 * np.pi / 100) for own in sizes]
    paths[2], paths[5] = paths[2][: under + 2], paths[5][: over + 2]
    found = signs([{"observations": path[:-2], "actions": path[2:]} for path in paths], "aborted")
    assert list(found) == [5] and f"and {words}, as if" in found[5].detail


def test_lengths_that_vary_much_take_a_shorter_episode():
    lengths = [*[100, 125, 156] * 4, 48, 44]  # Three robust stds are a factor of 2.7.
    episodes = circling(14, 40, {number: np.arange(steps) for number, steps in enumerate(lengths)})
    assert list(signs(episodes, "aborted")) == [13]


def test_dropped_frames_are_placed_but_a_first_leap_is_none():
    def skipping(at, frames):
        return np.arange(100) + frames * (np.arange(100) >= at)

    times = {
        2: skipping(50, 0.4),
        5: skipping(50, 1.5),
        7: skipping(2, 3),
        9: skipping(3, 3),
        11: skipping(99, 3),
    }
    assert where(circling(times=times), "dropped") == {5: (None, (), ((50, 51),)), 9: (None, (), ((3, 4),))}


def test_units_take_one_large_factor_in_most_columns_or_a_known_one():
    factors = {0: 7.7, 1: 8.3, 2: [9, 9, 36, 36], 3: [1, 47, 1, 1], 4: [1, 42, 1, 1], 5: [1, 1, 1e-3, 1]}
    factors |= {6: [20, 20, 20, 1], 7: [20, 20, 1, 1], 8: 1 / 8.3}
    episodes = circling(21)
    for number, factor in factors.items():
        episodes[number]["observations"] *= factor
    found = signs(episodes, "units")
    due = {
        1: ((0, 1, 2, 3), "8 times larger than usual in all 4 columns, as if in other units"),
        3: ((1,), "47 times larger than usual in column 1, as if in degrees and not radians"),
        5: ((2,), "1,000 times smaller than usual in column 2, as if in metres and not millimetres"),
        6: ((0, 1, 2), "20 times larger"),
        8: ((0, 1, 2, 3), "8 times smaller"),
    }
    assert {number: sign.columns for number, sign in found.items()} == {n: own[0] for n, own in due.items()}
    assert all(words in found[number].detail for number, (_, words) in due.items())


@pytest.mark.parametrize(("count", "last", "found"), [(4, 100, []), (5, 14, []), (5, 15, [1])])
def test_five_episodes_of_over_14_steps_show_what_is_usual(count, last, found):
    episodes = circling(count, 20, {count - 1: np.arange(last)})
    episodes[1]["actions"] *= 57.3
    assert list(signs(episodes, "units")) == found


def test_a_flipped_column_is_negated_or_ends_on_the_other_side_or_runs_against_its_state():
    random, time, episodes = np.random.default_rng(0), np.arange(102)[:, None], []
    for number in range(20):
        path = np.sin(time * np.pi / 50 * [1, 2, 3] + random.normal(0, 0.1, 3)) * random.uniform(0.8, 1, 3)
        is_closed = (time[2:] > 30 + number) & (time[2:] < 70 + number)
        height = 3 + np.sin(time[2:] / 9 + random.uniform(0, 6))
        episodes.append({"observations": np.c_[path[:-2], height], "actions": np.c_[path[2:], is_closed]})
    episodes[2]["observations"][:, 3] *= -1
    episodes[5]["actions"][:, 3] = 1 - episodes[5]["actions"][:, 3]
    episodes[7]["actions"][:, 1] *= -1
    episodes[9]["observations"][:, 2] *= -1
    assert {number: sign.detail.partition(",")[0] for number, sign in signs(episodes, "flipped").items()} == {
        2: "observations column 3 is negated",
        5: "actions column 3 is inverted",
        7: "actions column 1 is inverted",
        9: "observations column 2 is inverted",
    }
    assert sorted(signs(episodes[:19], "flipped")) == [
        5,
        7,
        9,
    ]  # Among few, a joint keeps its side by chance.


def test_a_near_copy_is_the_one_that_was_cut_or_given_noise_and_else_the_later():
    episodes, random = circling(20, 25, least=0.6), np.random.default_rng(0)
    episodes[10] = {name: values + 0.04 for name, values in episodes[0].items()}
    episodes[11] = {name: values + 0.06 for name, values in episodes[1].items()}
    episodes[2] = {name: values[20:] for name, values in episodes[12].items()}
    episodes[3] = {
        name: values + random.normal(0, 0.03, values.shape) for name, values in episodes[13].items()
    }
    episodes[4] = {name: values[:40] for name, values in episodes[14].items()}
    found = {number: sign.detail for number, sign in signs(episodes, "duplicated").items()}
    assert found.keys() == {10, 2, 3}
    assert all(f"as episode {first}, " in found[copy] for copy, first in ((10, 0), (2, 12), (3, 13)))
    assert "to 0.00%" in found[2] and "to 2." in found[10]


@pytest.mark.parametrize(("misplaced", "found"), [(5, []), (6, [6])])
def test_resets_are_misplaced_from_six_ends_in_ten(tmp_path, misplaced, found):
    episodes, ends = circling(11), np.zeros(1100, bool)
    ends[np.arange(99, 1100, 100) + (np.arange(11) < misplaced)] = True
    arrays = {name: np.concatenate([one[name] for one in episodes]) for name in episodes[0]}
    report = rlstats.check(write_hdf5(tmp_path / "d.h5", arrays | {"terminals": ends}))
    assert [one.count for one in report.findings if one.kind == "reset-offset"] == found


def test_the_widest_fields_and_pooled_ones_are_left_out(monkeypatch):
    episodes = circling(6)
    for one in episodes:
        one["actions"] = one["actions"][:, :3]
    episodes[1]["observations"] *= 57.3
    episodes[2]["actions"] *= 57.3
    assert signs(episodes, "units", per="field") == {}
    for most, found in ((7, [1, 2]), (6, [2])):
        monkeypatch.setattr(cohorts, "_MOST_COLUMNS", most)
        assert sorted(signs(episodes, "units")) == found


def test_suspects_are_ranked_by_their_reasons_and_then_by_their_steps():
    flagged = [
        *(Flagged(1, Sign("range", f"in {i}", "x", (i,), ((2 * i, 2 * i + 2),))) for i in range(9)),
        Flagged(1, Sign("idle", "waits", steps=((30, 40), (31, 33)))),
        Flagged(2, Sign("jumping", "leaps", steps=((0, 27),))),
        Flagged(3, Sign("jumping", "leaps", steps=((10, 35),))),
        Flagged(4, Sign("nonfinite", "NaN")),
        Flagged(5, Sign("units", "degrees")),
    ]
    with open_dataset([locate(SAMPLE_DATA / "pendulum.hdf5")]) as dataset:
        suspects = dict(ranked(dataset, flagged))
    one = suspects[1]
    assert list(suspects) == [4, 5, 2, 1, 3]
    assert (one.reasons, one.details, one.steps) == (
        ("range", "idle"),
        ("in 0", "waits"),
        ((0, 16), (30, 40)),
    )
    assert [sign.columns for sign in one.signs] == [*((i,) for i in range(8)), ()]


def test_a_change_of_units_scales_the_peak_the_mean_square_and_the_steps_alike():
    episodes = circling()
    episodes[1]["observations"][:, [0, 2]] /= 1000
    episodes[2]["observations"][50, 1] = 57.3
    for number, steps in ((3, 1 / 7), (4, 1 / 8)):  # They may be off by a factor of e squared.
        column = episodes[number]["observations"][:, 1]
        column[:] = 57.3 * (1 - steps + steps * column)
    assert {number: sign.columns for number, sign in signs(episodes, "units").items()} == {1: (0, 2), 3: (1,)}


def test_a_gap_that_two_clocks_show_is_told_in_seconds():
    episodes = [{"frame_index": (2 * one["timestamp"]).astype(int)} | one for one in clocked({1: 3}, 3)]
    assert where(episodes, "time") == {1: ("timestamp", (), ((30, 31),))}


@pytest.mark.parametrize("lengths", [(30, 30), (20, 33), (43, 21), (43, 20)])
def test_two_episodes_are_as_far_apart_as_at_their_best_shift(lengths):
    paths = [np.random.default_rng(seed).normal(3, 1, (steps, 2)) for seed, steps in enumerate(lengths)]
    smooth, notable = np.ones(2, bool), np.array([1.0, 2])
    cohort = SimpleNamespace(first=paths[0], smooth=smooth, notable=notable, moving=paths.__getitem__)
    one, other = (np.lib.stride_tricks.sliding_window_view(x / notable, 4, 0).mean(axis=2) for x in paths)
    least = max(int(0.7 * (min(lengths) - 3)), int(0.45 * (max(lengths) - 3)))
    overlaps = (list(zip(one[max(-i, 0) :], other[max(i, 0) :], strict=False)) for i in range(-50, 50))
    due = [np.sqrt(np.mean(np.diff(pairs, axis=1) ** 2)) for pairs in overlaps if len(pairs) >= least]
    assert timing._distance(cohort, 0, 1) == pytest.approx(min(due, default=np.inf))


def test_only_a_demonstration_among_five_is_aborted():
    random = np.random.default_rng(0)
    tries = [
        {key: random.normal(size=(n, 3)) for key in ("observations", "actions")} for n in [20] + [99] * 5
    ]
    few, enough = (circling(count, PERIODS, {0: np.arange(30)}) for count in (4, 5))
    assert [list(signs(episodes, "aborted")) for episodes in (tries, few, enough)] == [[], [], [0]]
