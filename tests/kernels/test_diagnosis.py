"""The kernels of `check` and of the search for rests, against NumPy."""

import numpy as np
import pytest

from rlstats.kernels import diagnosis as kernels
from rlstats.kernels import rests


@pytest.mark.parametrize(("steps", "most"), [(18, 6), (100, 30)])
def test_line_up_gives_the_cosine_at_each_shift(steps, most):
    commands, reached = np.random.default_rng(steps).normal(size=(2, 3, steps))
    commands[:, : steps - 4] = 0  # At the largest shifts nothing is left of them.
    kernels.line_up(commands, reached, fit := np.zeros((3, 2 * most + 1)))
    for shift, found in zip(range(-most, most + 1), fit[0], strict=True):
        own = np.arange(max(0, -shift), min(steps, steps - shift))
        one, other = commands[:, own].ravel(), reached[:, own + shift].ravel()
        assert found == pytest.approx(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


def episodes_of_few_values(seed, width=6):
    """Values from 0 to 4 that mostly repeat, so that ties with the limits and tolerances are common."""
    random = np.random.default_rng(seed)
    rows = random.integers(5, size=(200, width)).astype(float)
    for row in range(1, 200):
        rows[row] = np.where(random.random(width) < 0.7, rows[row - 1], rows[row])
    bounds = np.array([0, 2, 9, 90, 200])
    return rows, bounds, list(zip(np.split(rows, bounds[1:-1]), bounds, strict=False))


def measured(rows, bounds):
    kernels.measure_columns(rows, bounds, measures := np.zeros((len(bounds) - 1, 6, rows.shape[1])))
    return measures


def test_the_measures_of_each_episode():
    rows, bounds, episodes = episodes_of_few_values(0)
    for found, (own, _) in zip(measured(rows, bounds), episodes, strict=True):
        away, changes = own - own[0], abs(np.diff(own, axis=0))
        due = own.min(0), own.max(0), away.sum(0), (away**2).sum(0), (changes**2).sum(0), changes.max(0)
        np.testing.assert_array_equal(found, due)


@pytest.mark.parametrize(("actions", "seen"), [(1, 5), (2, 5), (2, 6), (3, 3), (0, 1), (0, 4)])
def test_pace_glide_and_idle_steps(actions, seen):
    (rows, bounds, episodes), weights = episodes_of_few_values(seen), np.arange(1.0, 7)
    usual = np.array([[1] * 6, [3] * 6, [1, 1, 0, 1, 0, 1], weights], float)
    kernels.follow_steps(rows, bounds, actions, seen, usual, motion := np.zeros((3, 200)))
    for own, start in episodes:
        steps = abs(np.diff(own, axis=0))
        moves, far = steps > usual[2], (steps * weights)[:, :seen]
        is_held = ~steps[:, :actions].any(1) & (own[1:, :actions] == 2).any(1) & (actions > 1)
        most_rest = moves[:, actions:seen].sum(1) < max(seen - actions, 1) / 2
        idle = is_held | (~moves[:, :actions].any(1) & most_rest & ~moves[:, seen:].any(1))
        glide = abs(own - own[(np.arange(len(own)) - 4).clip(0)])[1:, :seen] @ weights[:seen]
        due = np.c_[[0, 0, 0], [idle, far.sum(1) - far.max(1), glide]]
        np.testing.assert_array_equal(motion[:, start : start + len(own)], due)


def test_runs_count_the_steps_that_are_not_idle():
    (rows, bounds, episodes), idle = episodes_of_few_values(1), np.random.default_rng(0).random(200) < 0.2
    usual = np.array([[0, 0, 1, 1, -1, 0], [4, 4, 3, 3, 5, 4], [0, 1 / 30, 0, 0, 0, 0], [0] * 6])
    kernels.count_runs(rows, bounds, 1.0 * idle, usual, measured(rows, bounds), runs := np.zeros((4, 3, 6)))
    for (own, start), found in zip(episodes, runs, strict=True):
        for column, (floor, ceiling, tolerance, _) in enumerate(usual.T):
            values, longest, at_limit = own[:, column], 0, 0
            for run in np.split(np.arange(len(own)), np.flatnonzero(np.diff(values)) + 1):
                value, steps = values[run[0]], np.sum(~idle[start + run[1:]])
                longest = max(longest, steps * (floor + 30 * tolerance < value < ceiling - 30 * tolerance))
                at_limit += steps * (value == values.min() <= floor or value == values.max() >= ceiling)
            assert found[1:, column].tolist() == [longest, at_limit]


def test_outliers_are_the_finite_values_beyond_the_bounds():
    rows, *_ = episodes_of_few_values(2, 2)
    rows[3:6, 0] = np.nan, np.inf, -np.inf
    low, high, shift, divisor, offset = bounds = np.array([[3, 0], [4, 4], [1, 2], [2, 0.5], [3, 2]])
    count = kernels.find_outliers(rows, bounds, at := np.zeros(400, int), excess := np.zeros(400))
    scaled = (rows - shift) / divisor + offset
    due = np.where(np.isfinite(rows), scaled - scaled.clip(low, high), 0).ravel()
    assert (at[:count].tolist(), excess[:count].tolist()) == (
        due.nonzero()[0].tolist(),
        due[due != 0].tolist(),
    )


def test_the_vote_finds_a_majority_among_every_other_row():
    rows = np.array([[1, 2, 2, 3, 2, 2, 1], [5, 5, 5, 5, 5, 5, 5]], float).T.repeat(2, axis=0)
    rows[1::2] = 9
    kernels.vote(rows, 2, np.array([2, 0]), leaders := np.zeros(3), leads := np.zeros(3, int))
    assert (leaders.tolist(), leads.tolist()) == ([5, 0, 2], [7, 0, 1])


def known_of(rows):
    known = np.zeros((rests.KNOWN_ROWS, rows.shape[1]))
    known[rests.LOW], known[rests.LEAST], known[rests.HIGH] = np.inf, np.inf, -np.inf
    rests.add_changes(known, rows)
    return known


def limits_of(columns, fields=None, events=(), own=(0,)):
    """Return the verdict on the first 24 steps, and what is then known of each column."""
    rows, numbers = np.column_stack(columns).astype(float), np.arange(len(columns))
    kinds = np.array([numbers if fields is None else fields, np.isin(numbers, events), np.isin(numbers, own)])
    known, room = known_of(rows), np.zeros(24 + 2 * len(columns))
    return rests.find_limits(known, kinds, room, rows[:24], len(rows)), known


def test_the_changes_of_each_column_leave_out_nan():
    rows = episodes_of_few_values(3)[0] * [1, 2, 3, 4, 5, 6]
    rows[[0, 50], [1, 2]] = np.nan
    changes = np.diff(rows, axis=0)
    sizes, least = abs(changes), np.nanmin(np.where(changes == 0, np.nan, abs(changes)), 0)
    due = [np.nanmin(rows, 0), np.nanmax(rows, 0), least, np.nanmax(sizes, 0), np.nansum(sizes**2, 0)]
    due += [np.nansum(np.diff(changes, axis=0) ** 2, 0), (sizes == least).sum(0)]
    np.testing.assert_array_equal(known_of(rows)[:8], [*due, (changes[1:] * changes[:-1] < 0).sum(0)])


def stepping(*changes):
    """A column that rests at 5 for 30 steps, and then changes by these amounts."""
    return 5 + np.cumsum(np.r_[np.zeros(30), changes, np.zeros(40 - len(changes))])


ENCODER = stepping(1, 1, 1, 14)


@pytest.mark.parametrize(
    ("column", "alone", "beside_an_encoder"),
    [
        (ENCODER, 1, 1),
        (stepping(1, 1, 1, 13), 0, 1),
        (stepping(1, 1, 15), 0, 1),
        (stepping(1, 1, 1.04, 14), 1, 1),
        (stepping(1, 1, 1.051, 14), 0, 1),
        (stepping(*[1] * 20), 0, 1),
        (stepping(*[1] * 20, -1), 0, 1),
        (stepping(*[1] * 20, -1, 1), 1, 1),
        (stepping(1.04), 0, 1.04),
        (stepping(1.051), 0, 0),
        (stepping(3, -3), 0, 3),
        (stepping(3, 3), 0, 3),
        (stepping(3.5, -3.5), 0, 0),
        (stepping(1, -1) - 5, 0, 0),
        (stepping(-1, 1) - 5, 0, 0),
        (stepping(1, -1) - 4, 0, 1),
    ],
)
def test_a_tick_is_a_small_step_that_recurs_or_is_like_that_of_its_field(column, alone, beside_an_encoder):
    columns = [column, column, ENCODER, column, column]
    _, known = limits_of(columns, fields=[0, 1, 1, 1, 1], events=[4])
    assert known[rests.TICK] == pytest.approx([alone, beside_an_encoder, 1, beside_an_encoder, 0])


def jittering(size, span):
    """A rest with this much jitter, and then a leap. Its tick, the step of the flicker, is smaller."""
    return np.r_[np.resize([0, 0.825 * size], 30), np.full(40, span)]


def test_a_move_is_a_hundredth_of_the_range_within_8_to_50_times_the_noise():
    columns = [stepping(1000), jittering(0.5, 1000), jittering(2, 1000), jittering(0.5, 1000)]
    verdict, known = limits_of(columns, events=[3])
    assert verdict == rests.MOVES and known[rests.LEVEL].tolist() == [5, 0, 0, 0]
    assert known[rests.NOISE] == pytest.approx([0.01, 0.5, 2, 0.5])
    assert known[rests.MOVED] == pytest.approx([0.5, 10, 16, 4])
    assert known[rests.IS_MOVING].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("columns", "own", "verdict"),
    [
        ([stepping(), stepping()], [0], rests.STILL),
        ([stepping(), stepping(1)], [0], rests.MOVES),
        ([stepping(), jittering(0.5, 1.5)], [0], rests.STILL),
        ([jittering(0.5, 1), stepping(9)], [0], rests.RESTLESS),
        ([jittering(0.5, 1), stepping(9)], [1], rests.MOVES),
        ([jittering(0.5, 1), stepping(5)], [0, 1], rests.RESTLESS),
        ([jittering(0.5, 1), stepping(6)], [0, 1], rests.MOVES),
        ([jittering(0.5, 1), stepping(9), stepping(9)], [0, 1, 2], rests.MOVES),
        ([jittering(0.5, 1), jittering(0.5, 1), stepping(9)], [0, 1, 2], rests.RESTLESS),
        ([jittering(0.5, 1), jittering(0.5, 1), stepping(99)], [0, 1, 2], rests.MOVES),
    ],
)
def test_actions_that_mostly_jitter_by_a_fiftieth_of_their_range_are_exploring(columns, own, verdict):
    assert limits_of(columns, own=own)[0] == verdict


def test_the_first_row_to_leave_is_beyond_the_limit_or_unknown_in_a_watched_column():
    rows = np.zeros((9, 4))
    rows[2, 0], rows[6, 0], rows[4, 1], rows[1, 2], rows[:, 3] = 1, -1.1, np.nan, 9, np.nan
    known = known_of(rows)
    known[rests.MOVED] = 1
    for watched, due in (([1, 0, 0, 1], 6), ([1, 1, 0, 1], 4), ([1, 1, 1, 1], 1), ([0, 0, 0, 1], 9)):
        assert rests.first_to_leave(known, np.array(watched, float), rows) == due


@pytest.mark.parametrize(
    ("endings", "onset"),
    [
        ([[0, 0, 0, 0, 0, 20]], 39),
        ([[0, 0, 0, 0, -10, -20]], 38),
        ([[0, 0, 1, 2, 4, 20]], 35),
        ([[0, 0, 1, 2, 4.1, 20]], 36),
        ([[0, 0, 0, 0, 0, 20], [0, 0, 4.5, 4.5, 4.5, 4.9]], 39),
        ([[0, 0, 0, 0, 0, 20], [0, 0, 4.5, 4.5, 4.5, 5]], 36),
        ([[0, 0, 0, 0, 0, 99], [0, 0, 9, 9, 9, 12]], 36),
    ],
)
def test_a_move_is_followed_back_into_the_noise_and_as_far_again_as_it_was_faint(endings, onset):
    rows = np.pad(np.array(endings, float), ((0, 0), (34, 0))).T.copy() + 7
    known = known_of(rows)
    known[rests.LEVEL], known[rests.NOISE], known[rests.IS_MOVING] = 6.5, 1, 1  # The rows correct the level.
    assert rests.find_onset(known, np.zeros(2 * len(endings)), rows) == onset


@pytest.mark.parametrize(("span", "widest", "moves"), [(15, 760, 0), (15, 740, 1), (99, 10_000, 1)])
def test_a_column_never_moves_within_a_fiftieth_of_its_field_and_40_times_its_jitter(span, widest, moves):
    _, known = limits_of([stepping(widest), jittering(0.5, span)], fields=[0, 0])
    assert known[rests.IS_MOVING].tolist() == [1, moves]


@pytest.mark.parametrize("seed", range(8))
def test_the_level_noise_and_limit_of_each_column_on_ties_gaps_and_short_episodes(seed):
    random, steps = np.random.default_rng(seed), [6, 9, 24, 60][seed % 4]
    rows = random.normal(size=(steps, 12)) * np.exp(random.normal(0, 1.5, (steps, 12)))
    rows[:, :3] = rows[:, :3].round()
    rows[-1, 6:] += 1000
    rows[random.integers(steps, size=4), random.integers(12, size=4)] = np.nan
    _, known = limits_of(rows.T)
    bends, span = np.nan_to_num(abs(np.diff(rows, 2, axis=0))), np.nanmax(rows, 0) - np.nanmin(rows, 0)
    near, far = (np.sort(own, 0)[len(own) // 2] / 1.65 for own in (bends[:10], bends[:22]))
    jitter, roughness = far.clip(near, 4 * near), np.sqrt(np.mean(bends**2, 0) / 6)
    noise = np.max([np.where(jitter > roughness / 8, roughness, jitter), known[rests.TICK], span / 1e5], 0)
    moved = (span / 100).clip(8 * noise, 50 * noise)
    due = [np.sort(rows[:5], 0)[2], noise, moved, span > moved]
    np.testing.assert_allclose(known[rests.LEVEL : rests.IS_MOVING + 1], due)


@pytest.mark.parametrize("seed", range(12))
def test_the_onset_of_a_move_in_noise_that_wanders(seed):
    random, count = np.random.default_rng(seed), [7, 20, 41][seed % 3]
    time, half = np.arange(count), count // 2 + 1
    rows = random.normal(0, 1, (count, 4)) * [0.2, 1, 2, 1] + np.outer(time, random.normal(0, 0.2, 4))
    rows += np.outer((time - 0.6 * count).clip(0) ** 2, random.normal(0, 200 / count**1.5, 4))
    rows[1, 3] = np.nan
    known, onsets = known_of(rows), [count - 1]
    known[rests.LEVEL], known[rests.NOISE], known[rests.IS_MOVING] = 0, 0.5, 1
    rest = rows[:half, :3]
    noise = np.maximum(0.5, 1.5 * np.sqrt(np.polyfit(time[:half], rest, 1, full=True)[1] / half))
    away = (rows[:, :3] - rest.mean(0).clip(-noise, noise)) / noise
    for column in away.T[abs(away[-1]) >= np.clip(abs(away[-1]).max() / 4, 4, 12)]:
        faint, plain = (
            np.r_[column[::-1] * np.sign(column[-1]) <= most, True].argmax() for most in (1.01, 4)
        )
        onsets.append(count - 2 * faint + plain)
    assert rests.find_onset(known, np.zeros(8), rows) == min(onsets)


def test_the_vote_among_few_values_and_nan_is_boyer_and_moores():
    rows = episodes_of_few_values(4)[0] % 3
    rows[:100:15, 1] = np.nan
    kernels.vote(rows, 3, np.arange(6), leaders := np.zeros(6), leads := np.zeros(6, int))
    for column, leader, lead in zip(rows[::3].T, leaders, leads, strict=True):
        unpaired = []
        for value in column:
            unpaired = unpaired[:-1] if unpaired and value != unpaired[0] else [*unpaired, value]
        assert lead == len(unpaired) and (not unpaired or leader == pytest.approx(unpaired[0], nan_ok=True))


def test_each_column_gets_the_largest_value_of_its_field():
    fields, values = (
        np.repeat(np.arange(5), [4, 1, 3, 2, 5]),
        np.array([1.0, 2, 9, 0, 5, 7, 1, 7, 1, 2, 8, 1, 2, 3, 4]),
    )
    due = [values[fields == field].max() for field in fields]
    rests._widest(values, fields)
    assert values.tolist() == due
