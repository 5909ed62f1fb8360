"""The parts of the search for quantiles, each against NumPy on a few thousand values."""

import itertools

import numpy as np
import pytest

from rlstats.kernels.cells import CELLS
from rlstats.stats import quantiles, tallies
from rlstats.stats.distribution import Ranks, interpolate
from rlstats.stats.moments import Moments
from rlstats.stats.quantiles import DataChangedError, Search, evenly_between
from rlstats.stats.tables import CountedRows, RepeatingTable, Runs, Table, _is_plain
from rlstats.stats.tallies import Allowance, ByteHistogram, Grid, Histograms, Request, Sample, Splitters

NORMAL = np.random.default_rng(0).normal(size=60_000)


@pytest.mark.parametrize("columns", [range(5), range(4), range(1, 5), range(2, 3), range(5, 7)], ids=str)
def test_a_tally_takes_only_its_own_columns_from_a_table(columns):
    values = (np.random.default_rng(0).integers(0, 9, (40, 5)) * [1, 2, 5, 11, 27]).astype("u1")
    table, seen, f4 = Table(values, np.arange(5)), Moments(5), np.dtype("f4")
    seen.add(values)
    exact, cells = ByteHistogram(columns), Histograms(columns, f4)
    whole = Sample(columns, 1.0, f4, Allowance(values[:, columns.start : columns.stop].nbytes))
    exact.add(table, 0), cells.add(CountedRows(*table), seen), whole.add(table, 0)
    assert not whole.overflowed and whole.histograms is None
    for place, (column, pieces) in enumerate(zip(columns, whole.take(), strict=True)):
        own = values[:, column : column + 1].ravel()
        assert np.array_equal(tallies.in_order(pieces), np.sort(own))
        assert np.array_equal(exact.counts[place], np.bincount(own, minlength=256))
        assert np.array_equal(cells.counts[place], np.bincount(cells.grid(place).cells_of(own), None, CELLS))
    whole.add(table, 1)
    assert not any(whole.take()) and whole.overflowed == (columns.start < 5)


@pytest.mark.parametrize("rate", [0.5, 1.0])
def test_a_sample_counts_repeated_rows_from_their_list_and_keeps_no_empty_piece(rate):
    sample = Sample(range(1), rate, NORMAL.dtype, Allowance(1e6))
    table = RepeatingTable(np.empty((0, 1)), np.arange(1))
    table.counted = CountedRows(np.ones((1, 1)), np.arange(1), np.array([7]))
    sample.add(table, 0)
    assert sample.take() == [[]] and (rate == 1 or sample.histograms.counts.sum() == 7)


@pytest.mark.parametrize(
    ("values", "skip", "is_plain"),
    [
        ([1.0, np.nan], False, True),
        ([1.0, np.nan], True, False),
        ([1.0, 2.0], True, True),
        ([1 - 2**53, 2**53 - 1], False, True),
        ([0, 2**53], False, False),
        ([-(2**53), 0], False, False),
    ],
)
def test_short_runs_are_summed_at_once_unless_values_are_skipped_or_would_round(values, skip, is_plain):
    assert _is_plain(np.array(values), skip) == is_plain


def test_what_is_not_finite_is_dropped_from_either_end():
    for bad in (-np.inf, np.inf, np.nan):
        assert tallies.in_order([np.array([2.0, bad]), np.array([1.0])]).tolist() == [1, 2]


def test_a_grid_spreads_any_range_over_nearly_half_its_cells_or_more():
    for low, width in itertools.product([0.0, 1023.9, -1e6 - 0.1], [*range(15_360, 15_400), 9000, 20_000]):
        ends = np.array([low, low + width])
        first, last = Grid(*tallies._grids_for(ends[:1], ends[1:], ends.dtype).ravel()).cells_of(ends)
        assert 0 < first < last < CELLS - 1 and last - first > 0.46 * CELLS
    assert Grid(3, -5).cells_of(np.array([-5e-324, 0, 8, 9])).tolist() == [4, 5, 6, 6]


def test_counts_grow_wider_before_they_could_overflow():
    for times, dtype in ((2**32 - 1, "u4"), (2**32, "i8")):
        cells = Histograms(range(1), NORMAL.dtype)
        cells.add(CountedRows(np.ones((1, 1)), np.arange(1), np.array([times])))
        assert (cells.counts.max(), cells.counts.dtype) == (times, dtype)


def test_a_sample_has_one_row_of_each_stretch_and_does_not_follow_a_period():
    samples = [tallies._one_from_each_stretch(160_003, 1 / 8, seed) for seed in range(3)]
    for rows in samples:
        assert np.array_equal(rows // 8, np.arange(len(rows))) and len(rows) in (20_000, 20_001)
        assert abs(np.bincount(rows % 8) - 2500).max() < 250
    assert len({rows.tobytes() for rows in samples}) == 3
    splitmix64 = np.array([0xE220A8, 0x6E789E, 0x06C45D])  # The leading bits of its first three outputs.
    assert np.array_equal(tallies._jittered(3), np.arange(3) + splitmix64 / 2**24)


def search_of(values, every, levels):
    cells = Histograms(range(1), values.dtype)
    cells.add(CountedRows(values[:, None], np.arange(1)))
    extremes = float(values.min()), float(values.max())
    return Search(np.sort(values[::every]), cells.grid(0), cells.counts[0], extremes, levels)


def one_pass(search, values):
    """Do with NumPy what the search asks for. Returns how many values were looked at, and how many kept."""
    _, grid, marked, splitters, keep = search.request(0)
    looked = values[marked[grid.cells_of(values).clip(0, CELLS - 1)]]
    slots = splitters.searchsorted(looked) + splitters.searchsorted(looked, "right")
    kept = looked[np.isin(slots, 2 * np.flatnonzero(keep))]
    search.learn(np.bincount(slots, minlength=2 * len(splitters))[: 2 * len(splitters)], kept)
    return len(looked), len(kept)


@pytest.mark.parametrize(
    ("values", "is_crowded"),
    [(NORMAL, False), (np.append(NORMAL, [-1e9, 1e9]), True)],
    ids=["even", "crowded"],
)
def test_one_pass_finds_the_quantiles_and_keeps_about_as_few_values_as_it_foresaw(values, is_crowded):
    levels = [0, 0.01, 0.5, 0.99]
    search = search_of(values, 2, levels)
    foreseen = search.cost
    looked, kept = one_pass(search, np.append(values, -2e9))
    assert search.done and search.result().quantiles == np.quantile(values, levels).tolist()
    if is_crowded:
        assert looked == len(values) + 1 and kept == pytest.approx(foreseen, 0.05) and 1500 < kept < 2600
    else:
        assert looked < 100 and foreseen < 100


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_gaps_that_may_not_be_kept_are_split_within_the_limit_of_splitters(monkeypatch, dtype):
    monkeypatch.setattr(quantiles, "MAX_SPLITTERS", 400)
    values = np.append(NORMAL[:5000], 1e9).astype(dtype)
    search, passes = search_of(values, 50, [0.3]), 0
    while not search.done:
        before = len(search.splitters)
        search.keep_nothing() if passes < 2 else None
        assert search.cost == 0 or passes >= 2
        assert before * (1 + (passes == 1) / 2) <= len(search.splitters) <= 400
        assert np.array_equal(search.splitters, search.splitters.astype(dtype))
        foreseen, passes = search.cost, passes + 1
        assert one_pass(search, values)[1] == foreseen
    assert passes == 3 and search.result().quantiles == [np.quantile(values.astype(float), 0.3)]


@pytest.mark.parametrize("end", [0, -1])
def test_a_pass_that_misses_an_extreme_has_seen_other_data(end):
    values = np.sort(np.append(NORMAL[:2000], 1e9))
    search = search_of(values, 4, [0.5])
    values[end] = 0.5
    with pytest.raises(DataChangedError):
        one_pass(search, values)


def test_zero_has_no_sign_in_a_result():
    values = np.array([-0.0] * 900 + [1.0] * 100)
    one_pass(search := search_of(values, 4, [0, 0.5]), values)
    for found, ranks in (search.result(), quantiles.from_sorted(values, [0, 0.5])):
        assert not np.signbit([*found, *ranks.values]).any()
    assert [part.tolist() for part in quantiles.from_constant(2.0, 9, [0.5]).ranks] == [[2], [0], [9]]
    assert not np.signbit(interpolate(-0.0, -0.0, 0.5))


def test_interpolation_has_the_bits_of_numpy():
    for low, high in np.sort(NORMAL[:80].reshape(-1, 2)):
        levels = [0.1, 0.5, 0.9]
        assert [interpolate(low, high, level) for level in levels] == np.quantile(
            [low, high], levels
        ).tolist()


def test_a_summary_of_all_values_gives_each_rank_and_bin_exactly():
    values = np.array([1.0, 2, 2, 2, 5, 8, 8])
    ranks = Ranks(np.unique(values), np.array([0, 1, 4, 5]), np.array([1, 4, 5, 7]))
    assert [ranks.value_at(rank) for rank in range(7)] == values.tolist()
    assert (
        ranks.histogram(np.array([1.0, 2, 5, 8])).tolist() == np.histogram(values, [1, 2, 5, 8])[0].tolist()
    )


def test_a_gap_is_cut_into_equally_many_floats():
    assert evenly_between(1, 16, 4).tolist() == [2, 4, 8] and evenly_between(-4, 4, 2, True).tolist() == [0]


@pytest.mark.parametrize(("count", "shift", "scale"), [(30, 0, 1), (1500, 1e6, 1), (1500, -3e-9, 1e-12)])
def test_smooth_splitters_are_looked_up_without_a_search(count, shift, scale):
    own = shift + scale * np.tan(np.linspace(-1.5, 1.5, count))
    plan = Splitters(range(1), [Request(0, Grid(0, 0), np.ones(CELLS, bool), own, np.zeros(count, bool))])
    assert plan.layout.tolist() == [[0, 0]] and len(plan.values) == count + 1


@pytest.mark.parametrize("count", [1, 2, 9, 70])
def test_a_pass_counts_at_and_between_the_splitters_and_keeps_the_wanted_gaps(count):
    random = np.random.default_rng(count)
    values, repeats = random.integers(0, 99, (90, 4)) ** 5.0, random.integers(1, 3, (90, 4))
    own, keep = np.unique(np.append(values[: count - 1, 2], values.max())), random.random(count) < 0.6
    keep, grid, marked = keep[: len(own)], Grid(20, -1), np.arange(CELLS) % 3 > 0
    requests = [Request(3, grid, marked, own, keep), Request(2, grid, marked | True, own, keep)]
    plan = Splitters(range(1, 4), requests)
    tally = tallies.RankCounts(plan, values.dtype, Allowance(1e6))
    for rows in (slice(50), slice(50, None)):
        tally.add(CountedRows(values[rows], np.arange(4), repeats[rows].ravel()))
    for place, (request, kept) in enumerate(zip(requests, tally.found_by_place(2), strict=True)):
        looked = values[:, request.column].repeat(repeats[:, request.column])
        looked = looked[request.marked[grid.cells_of(looked)]]
        slots = own.searchsorted(looked) + own.searchsorted(looked, "right")
        counted = tally.counts[2 * plan.layout[place, 0] :][: 2 * len(own)]
        assert np.array_equal(counted, np.bincount(slots, minlength=2 * len(own)))
        assert np.array_equal(np.sort(kept), np.sort(looked[np.isin(slots, 2 * np.flatnonzero(keep))]))


@pytest.mark.parametrize(("wanted", "room", "kept"), [(True, 24, [1, 1, 1]), (True, 23, []), (False, 0, [])])
def test_a_pass_keeps_repeated_values_only_if_all_of_them_fit(wanted, room, kept):
    request = Request(0, Grid(0, 0), np.ones(CELLS, bool), np.array([2.0]), np.array([wanted]))
    tally = tallies.RankCounts(Splitters(range(1), [request]), NORMAL.dtype, Allowance(room))
    tally.add(CountedRows(np.ones((1, 1)), np.arange(1), np.array([3])))
    assert (tally.overflowed, tally.found_by_place(1)[0].tolist()) == (room == 23, kept)


@pytest.mark.parametrize(
    ("groups", "short", "runs"),
    [
        ([7, 5] * 4, 3, 2),
        ([7, 5] * 4, 2, 8),
        ([5, 7] * 3 + [5], 3, 7),
        ([9, 8, 7, 5] * 2, 3, 4),
        ([9, 8, 7, 5, 4, 9, 8, 7], 3, 8),
        ([129, 127] * 4, 3, 2),
    ],
)
def test_many_short_runs_are_sorted_by_group_if_that_halves_their_number(groups, short, runs):
    values, labels = np.arange(2.0 * len(groups))[:, None], np.repeat(groups, 2)
    table, found = Runs.of(labels).gathered(Table(values, np.arange(1)), short)
    assert len(found.ends) == runs
    for group in set(groups):
        own = [rows for label, rows in found.cut(table.values) if label == group]
        assert np.array_equal(np.concatenate(own), values[labels == group])
    assert [group for group, _ in Runs(np.array([0, 2, 2]), np.arange(3)).cut(values)] == [1]
