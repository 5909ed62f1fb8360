"""The loops behind a fit against NumPy, on tables that are just large enough for each of their branches."""

import numpy as np
import pytest

from rlstats.kernels.cells import CELLS
from rlstats.kernels.derived import action_chunks, normalize, returns_to_go, run_returns
from rlstats.stats.moments import Moments
from rlstats.stats.tables import CountedRows, GroupedMoments, Runs, Table
from rlstats.stats.tallies import Grid, Placer


def assert_sums_up(moments, *tables):
    found = [moments.count, moments.mean, moments.var, moments.min, moments.max]
    ways = (lambda x, axis: np.isfinite(x).sum(axis), np.mean, np.var, np.min, np.max)
    np.testing.assert_allclose(found, [np.hstack([way(x, 0) for x in tables]) for way in ways], 1e-11)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (2, 2), (7, 3), (19, 2), (75, 2), (270, 1), (2, 513)])
def test_tables_add_up_whatever_their_shape(rows, width):
    table, moments = np.random.default_rng(rows).normal(3, 0.1, (rows + 3, width)), Moments(width)
    assert moments.add(table[:1]) and moments.add(table[1:-2]) and moments.add(table[-2:])
    assert_sums_up(moments, table)


def test_neither_the_order_of_a_merge_nor_the_sign_of_zero_shows():
    light, heavy = Moments.of(np.array([1e17])), Moments.of(np.array([1.0])).reweight(1e17)
    assert light.copy().merge(heavy).mean == heavy.copy().merge(light).mean == 2
    zero = Moments(1).merge(Moments.of(np.array([-0.0])))
    assert not np.signbit([zero.min, zero.max]).any()
    assert not Moments(1).add(np.array([0, 1e200, -1e200]))


@pytest.mark.parametrize(("lengths", "width"), [([1, 0, 5, 9], 3), ([33, 70, 2], 2), ([131, 3], 1)])
def test_short_runs_add_up_by_group(lengths, width):
    table, total = np.random.default_rng(0).normal(3, 0.1, (sum(lengths), width)), GroupedMoments(width, 2)
    groups = np.arange(len(lengths)) % 2
    table[-1] += (-1) ** np.arange(1, width + 1)  # Extremes in the rows that are left over.
    assert total.add(Table(table, np.arange(width)), Runs.of(groups, np.array(lengths)))
    assert_sums_up(total.whole(), table)
    assert_sums_up(total.of_groups(), *(table[np.repeat(groups, lengths) == group] for group in range(2)))


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (171, 3), (35, 33)])
def test_values_are_counted_in_their_cells_and_picked_from_the_marked_ones(rows, width):
    random, columns = np.random.default_rng(rows), np.arange(width)
    table = random.uniform(-20, 20, (rows, width))
    table.flat[:5] = [-5e-324, 0, 1e9, -np.inf, np.nan][: table.size]
    placer = Placer([Grid(1 + column % 2, -20 - column) for column in range(width)], table.dtype)
    cells = np.nan_to_num(np.floor_divide(table.clip(-1e9, 1e9), 2 << columns % 2) + 20 + columns)
    cells = cells.clip(0, CELLS - 1).astype(int)
    for repeats in (np.empty(0, int), random.integers(0, 4, table.size)):
        found, expected = np.zeros((2, width, CELLS), np.uint32)
        placer.count(CountedRows(table, columns, repeats), found)
        np.add.at(expected, (columns, cells), repeats.reshape(table.shape) if len(repeats) else 1)
        assert np.array_equal(found, expected)
    marked, picks = np.zeros((width, CELLS), np.uint8), np.zeros((width, rows), np.uint32)
    marked[:, 1::6] = 1
    for column, size in enumerate(placer.pick(CountedRows(table, columns), marked, picks)):
        assert np.array_equal(
            picks[column, :size], np.flatnonzero(cells[:, column] % 6 == 1) * width + column
        )


def test_returns_start_afresh_with_each_episode_and_carry_over_between_calls():
    rewards, carry, returns = np.array([1.0, 2, 4, 8, 16]), np.array([2.0, 10]), np.empty(2)
    run_returns(rewards, np.array([2, 3]), 0.5, carry, returns)
    assert (rewards.tolist(), returns.tolist(), carry.tolist()) == ([2, 3, 4, 8, 20], [13, 4], [20, 24])
    returns_to_go(rewards := np.array([1.0, 2, 4, 8]), np.array([False, True, False, False]), 0.5, 16.0)
    assert rewards.tolist() == [2, 2, 12, 16]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_chunk_repeats_the_last_action_of_its_episode(stride):
    actions, starts, lasts = 2.0 ** np.arange(9), np.arange(8), np.repeat([5, 7], [6, 2])
    action_chunks(actions, starts, lasts, starts / 4, stride, found := np.empty((8, 3)))
    rows = np.minimum(starts[:, None] + stride * np.arange(3), lasts[:, None])
    assert np.array_equal(found, actions[rows] - starts[:, None] / 4)


def test_normalizing_counts_what_it_clips_and_reports_what_is_not_finite():
    table, out = np.array([[1.0, 2], [2, 4], [3, 5], [0, -np.inf], [4, np.inf]]), np.empty(5, "f4")
    assert normalize(np.array([-9.0, 6, 2, -2, 9]), table, out) == 2 and out.tolist() == [0, 6, 3.5, 4, 4]
    for values in ([np.inf, 0], [0, 1e300], [np.nan, 0]):
        assert normalize(np.array(values), table, out[:2]) == -1


def test_what_rounding_takes_from_a_mean_is_kept():
    moments = Moments(1)
    assert moments.add(2.0**53 + np.array([0, 2, 2, 2]))
    assert moments.state[1:4, 0].tolist() == [2**53 + 2, -0.5, 3]
