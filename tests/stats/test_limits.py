"""Formulas, normalizers and summaries at the edges of their rules."""

import math
from dataclasses import replace

import numpy as np
import pytest

from rlstats import Normalizer, RlstatsError
from rlstats.errors import UsageError
from rlstats.stats.coefficients import build_normalizer, column_mask, standardize
from rlstats.stats.distribution import Distribution, Ranks
from rlstats.stats.field import column_label, constant_columns, histogram
from rlstats.stats.moments import Moments
from rlstats.stats.normalizer import BulkNormalizer, aligned_empty, rounded
from rlstats.stats.presets import CONSTANT_RULES, EPS_MODES, assign_presets, check_part, preset_formula
from rlstats.stats.ranges import TrainingRange
from rlstats.stats.tables import CountedRows, GroupedMoments, Runs, Table
from rlstats.stats.tallies import slices_of
from stats.fitted import fitted

# The stds are 1, 0.5 and 0, and the ranges 2, 1 and 0.
ROWS = np.array([[1.0, 4, 7], [3, 5, 7]])
INF = math.inf


def only(field, names):
    return replace(field, values={name: field.values[name] for name in names.split()})


@pytest.mark.parametrize(
    ("part", "given", "read", "refused"),
    [
        ("eps", "0", 0, [-1e-9, True, INF, "x", None]),
        ("add", -2, -2, [False, math.nan, 10**400]),
        ("center", np.False_, False, [2, "no"]),
        ("quantile_range", "0,1", (0, 1), [(-0.1, 1), (0, 1.1), (0.5, 0.5), "0.5"]),
        ("target_range", (-2, 3), (-2, 3), [(0, INF), (-1e308, 1e308)]),
        ("clip", (0, INF), (0, INF), [(1, 1), -1, True]),
        ("clip", np.array(2), (-2, 2), [np.ones(3)]),
        ("clip", False, (-INF, INF), []),
        ("clip", "None", (-INF, INF), []),
        ("constant", "keep", "keep", ["kept"]),
    ],
)
def test_each_part_takes_its_values_and_no_others(part, given, read, refused):
    assert check_part(part, given) == read
    for value in refused:
        with pytest.raises(UsageError, match=f"^--{part.replace('_', '-')} must be"):
            check_part(part, value)


def test_a_part_that_changes_nothing_and_a_default_for_no_field_are_allowed():
    assert preset_formula("minmax", ddof=0) == preset_formula("minmax")
    assert assign_presets([], "td3bc", clip=5) == {}
    with pytest.raises(UsageError, match="no preset"):
        preset_formula(["zscore"])


@pytest.mark.parametrize(
    ("preset", "parts"),
    [
        ("td3bc", {"center": False, "multiply": -2, "add": -0.001}),
        ("td3bc", {"scale": False, "clip": (-1, 0.25), "add": 0.5}),
        ("td3bc", {"floor": 0.75, "eps": 0.125}),
        ("td3bc", {"eps": 0.25, "eps_mode": "root"}),
        ("openpi-quantile", {"quantile_range": (0.1, 0.9), "target_range": (2, 3), "multiply": 3}),
        ("lerobot-minmax", {"eps": 0.5, "eps_mode": "root", "floor": 1.5}),
        ("minmax", {"center": False, "target_range": (-2, 3)}),
        ("minmax", {"center": False, "target_range": (-1, 0.5)}),
        ("minmax", {"scale": False}),
        ("minmax", {"scale": False, "center": False}),
    ],
)
def test_the_formula_in_words_gives_the_numbers(preset, parts):
    class Bound(np.ndarray):
        """In a formula, `min` is a statistic, and `max` is that or a function."""

        __call__ = staticmethod(np.maximum)

    rows = ROWS[:, :2] * [1, -1]
    known = {"x": rows, "mean": rows.mean(0), "std": rows.std(0), "var": rows.var(0), "min": rows.min(0)}
    known |= {"max": rows.max(0).view(Bound), "clip": np.clip, "sqrt": np.sqrt}
    known |= dict(zip(("q10", "q90"), np.quantile(rows, [0.1, 0.9], 0), strict=True))
    norm = build_normalizer(fitted(rows), preset, **parts)
    np.testing.assert_allclose(norm(rows), eval(norm.formula.split(";")[0].replace("^", "**"), known))


@pytest.mark.parametrize("mode", EPS_MODES)
def test_an_epsilon_of_zero_is_not_mentioned(mode):
    assert build_normalizer(fitted(ROWS), "td3bc", eps=0, eps_mode=mode).formula == "(x - mean) / std"


@pytest.mark.parametrize(
    ("mode", "divisors"),
    [
        ("add", [1.5, 1, 0.5]),
        ("root", np.sqrt([1.5, 0.75, 0.5])),
        ("floor", [1, 0.5, 0.5]),
        ("threshold", [1, 0.5, 1]),
        ("if-zero", [1, 0.5, 0.5]),
    ],
)
def test_live_and_fitted_statistics_follow_the_documented_modes(mode, divisors):
    for constant in set(CONSTANT_RULES) - {"zero", "close"}:
        parts = {"eps": 0.5, "eps_mode": mode, "constant": constant}
        expected = [
            [2, 4.5, 7 * (constant != "keep")],
            [*divisors[:2], divisors[2] if constant == "formula" else 1],
        ]
        norm = build_normalizer(fitted(ROWS), **parts)
        np.testing.assert_allclose([norm.shift, norm.divisor], expected)
        np.testing.assert_allclose(
            standardize(fitted(ROWS).moments(), preset_formula("zscore", **parts)), expected
        )


@pytest.mark.parametrize(
    ("preset", "parts", "expected"),
    [
        ("minmax", {"target_range": (-1, 5)}, [5, 3]),
        ("minmax", {"target_range": (-1, 5), "center": False}, [1, 8]),
        ("minmax", {"target_range": (-1, 5), "scale": False}, [1, 1]),
        ("groot-minmax", {"scale": False}, [1, 0]),
    ],
)
def test_a_constant_column_goes_to_the_middle_only_of_a_target_that_is_used(preset, parts, expected):
    assert build_normalizer(fitted([[-1.0, 7], [1, 7]]), preset, **parts)([1.0, 8]).tolist() == expected


def test_live_statistics_never_divide_by_zero():
    assert standardize(fitted(ROWS).moments(), preset_formula("td3bc", eps=0))[1].tolist() == [1, 0.5, 1]


@pytest.mark.parametrize("target", [(0, 1), (-1, 0)])
def test_without_centring_zero_must_lie_inside_the_target(target):
    with pytest.raises(UsageError, match="must have 0 inside"):
        build_normalizer(fitted(ROWS), "minmax", center=False, target_range=target)


@pytest.mark.parametrize(
    ("known", "bounds"),
    [
        ("min max", [(1, 3), (4, 5), (7, 7)]),
        ("mean std", [(-3, 7), (2, 7), (7, 7)]),
        ("mean std min", [(-3, 7), (2, 7), (7, 7)]),
        ("mean std max", [(-3, 7), (2, 7), (7, 7)]),
        ("mean", []),
        ("std", []),
    ],
)
def test_imported_statistics_serve_as_far_as_they_go(known, bounds):
    field = only(fitted(ROWS), known)
    assert constant_columns(field).tolist() == [False, False, known != "mean"]
    training = TrainingRange(field, (3,))
    found = training.outside(np.full(3, 9.0), 0)
    assert [(one.low, one.high, one.by) for one in found] == [(low, high, 9 - high) for low, high in bounds]
    assert str(training.outside(np.array([2, np.nan, 7]), 0)[0]) == "x column 1 is nan"
    if "mean std" in known:
        assert build_normalizer(field, "openvla-normal", constant="zero")([3, 5, 8]) == pytest.approx(
            [1, 1, 0]
        )


def test_a_margin_widens_the_range_by_a_share_of_its_width():
    training = TrainingRange(fitted(ROWS, names=("a", "b", "c")), (3,))
    assert training.outside(np.array([[0, 3.5, 7], [4, 5.5, 7]]), 0.5) == []
    assert list(map(str, training.outside(np.array([[-0.25, 6, 7], [-1, 5.75, 7]]), 0.5))) == [
        "x column 0 (a) is -1, which is 2 below its training range of 1 to 3",
        "x column 1 (b) is 6, which is 1 above its training range of 4 to 5",
    ]


def test_a_column_without_values_is_left_as_it_is(caplog):
    field = fitted(ROWS)
    field = replace(
        field, values={key: np.where([1, 0, 1], own, np.nan) for key, own in field.values.items()}
    )
    norm = build_normalizer(replace(field, values={**field.values, "count": np.array([2, 0, 1])}))
    assert norm([3, 5, 8]).tolist() == [1, 5, 1] and "without any finite value" in caplog.text


def test_returns_must_be_finite_and_may_be_equal_if_nothing_is_divided():
    rewards, equal = fitted([1.0, 2]), {"return": fitted([3.0, 3])}
    assert build_normalizer(rewards, "iql", episodes=equal, scale=False)(2.0) == 2000
    with pytest.raises(RlstatsError, match="hold no returns"):
        build_normalizer(rewards, "iql", episodes={"return": fitted([np.nan])})


@pytest.mark.parametrize(
    ("per", "shape", "row", "mask", "label"),
    [
        ("element", (), (), True, ""),
        ("element", (1,), (1,), [True], "0"),
        ("element", (3, 1), (3, 1), [True], "2,0"),
        ("element", (3, 2), (3, 2), [True, False], "2,1"),
        ("channel", (2, 1, 1), (2, 4, 4), [[[True]], [[False]]], "1"),
        ("channel", (1, 2, 1), (4, 2, 4), [[True], [False]], "1"),
        ("channel", (1,), (4, 1), [True], ""),
        ("channel", (2,), None, [True, False], "1"),
        ("field", (), (4, 2), [True, False], ""),
        ("field", (), None, True, ""),
        ("field", (2,), None, [True, False], "1"),
    ],
)
def test_columns_count_along_the_channels_or_else_the_last_axis(per, shape, row, mask, label):
    field = fitted(np.ones((2, *shape)), per=per, row_shape=row)
    assert column_mask(field, "0").tolist() == mask
    assert column_label(field, math.prod(shape) - 1) == label


@pytest.mark.parametrize(
    "change", [{"shift": [0, np.nan]}, {"divisor": [1, 0]}, {"offset": INF}, {"low": [0, 2], "high": 1}]
)
def test_a_normalizer_that_cannot_work_is_refused_unless_it_is_masked(change):
    parts = {"shift": 0, "divisor": 1} | change
    with pytest.raises(RlstatsError, match="the normalizer of 'data' has"):
        Normalizer(**parts)
    assert Normalizer(**parts, mask=[False, False])([3.0, 4]).tolist() == [3, 4]


def test_a_normalizer_refuses_too_few_axes_and_a_type_that_would_round():
    norm = Normalizer([[1], [2]], 2, offset=3, low=-4, high=5, pooled=True)
    assert norm.table()[:, 1, 0].tolist() == [2, 2, 3, -4, 5]
    with pytest.raises(RlstatsError, match=r"have shape \(2,\)"):
        norm([1, 2])
    with pytest.raises(RlstatsError, match=r"have shape \(2, 3\)"):
        Normalizer([[1], [2]], 2)(np.ones((2, 3)))
    with pytest.raises(ValueError, match="read-only"):
        norm.shift[0] = 0
    with pytest.raises(RlstatsError, match="cannot be int32"):
        norm([[1], [2]], "i4")


@pytest.mark.parametrize(("given", "wanted"), [("f4", "f8"), ("f2", "f4"), ("i2", "f4"), ("u1", "f2")])
def test_a_large_batch_of_any_type_gets_the_same_bits(given, wanted):
    values = (np.arange(1 << 16) % 251).astype(given).reshape(-1, 2, 4)
    norm = Normalizer([[1], [2]], 3, offset=0.5, high=70, pooled=True)
    expected = np.minimum((values.astype(float) - [[1], [2]]) / 3 + 0.5, 70).astype(wanted)
    np.testing.assert_array_equal(
        BulkNormalizer(norm, (2, 4))(values, np.dtype(wanted)), expected, strict=True
    )


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (1, 3), (4, 1, 1), (1, 2, 3), (4, 2, 3)])
def test_the_kernel_takes_a_batch_of_any_pooling_from_its_threshold_on(monkeypatch, shape):
    monkeypatch.setattr("rlstats.stats.normalizer._KERNEL_FROM_VALUES", 48)
    values, shift = np.arange(48.0).reshape(2, 4, 2, 3), np.arange(math.prod(shape)).reshape(shape)
    bulk = BulkNormalizer(Normalizer(shift, 2, pooled=True), (4, 2, 3))
    assert np.array_equal(bulk(values[:1]), (values[:1] - shift) / 2) and "_table" not in vars(bulk)
    assert np.array_equal(bulk(values), (values - shift) / 2) and "_table" in vars(bulk)


@pytest.mark.parametrize(
    ("values", "dtype", "edges", "shares"),
    [
        ([0, 1, 2, 4], "int8", [-0.5, 2.5, 4.5], [0.75, 0.375]),
        ([0, 1, 2, 3], "uint8", [-0.5, 1.5, 3.5], [0.5, 0.5]),
        ([3000, 3001, 3002, 3004], "int16", [2999.5, 3002.5, 3004.5], [0.75, 0.375]),
        ([0, 1, 2, 4], None, [0, 2, 4], [0.5, 0.5]),
        ([0, 4095], "int16", [-0.5, 2047.5, 4095.5], [0.5, 0.5]),
        ([0, 4096], "int16", [0, 2048, 4096], [0.5, 0.5]),
        ([2**50, 2**50 + 2], "int64", [2**50, 2**50 + 1, 2**50 + 2], [0.5, 0.5]),
    ],
)
def test_bins_of_integers_hold_equally_many_or_are_scaled_as_if(values, dtype, edges, shares):
    below = np.arange(len(values))
    summary = Distribution([Ranks(np.array(values, float), below, below + 1)])
    found = histogram(fitted(values, dtype=dtype, distribution=summary), 0, 2)
    assert [part.tolist() for part in found] == [edges, shares]


@pytest.mark.parametrize("middle", [2**53 + 1, -(2**53) - 1])
def test_integers_that_a_float_would_round_keep_their_spread(middle):
    table, moments, total = np.array([[middle - 1], [middle], [middle + 1]]), Moments(1), GroupedMoments(1, 1)
    assert moments.add(table) and total.add(Table(table, np.arange(1)), Runs.of(np.zeros(3, int)))
    assert [moments.var[0], total.of_groups().var[0]] == pytest.approx([2 / 3] * 2)


def test_a_long_run_reports_a_value_that_is_not_finite():
    table = Table(np.append(np.ones(1 << 16), np.nan)[:, None], np.arange(1))
    assert not GroupedMoments(1, 1).add(table, Runs(np.array([len(table.values)]), np.array([0])))


@pytest.mark.parametrize(
    ("dtype", "expected"), [("?", [0, 0, 1, 1]), ("u1", [0, 0, 3, 255]), ("i8", [-3, 0, 3, 2**63 - 1024])]
)
def test_rounding_takes_the_nearest_value_of_the_type(dtype, expected):
    assert rounded(np.array([-2.6, 0.4, 2.9999998, 1e30]), np.dtype(dtype)).tolist() == expected


def test_batches_begin_on_a_cache_line():
    batches = [aligned_empty((size,), np.dtype("u1")) for size in range(1, 40)]
    assert {batch.ctypes.data % 64 for batch in batches} == {0}


def test_pieces_of_a_table_keep_each_value_with_its_count(monkeypatch):
    monkeypatch.setattr("rlstats.stats.tallies._VALUES_AT_ONCE", 4)
    values = np.arange(20.0).reshape(5, 4)
    rows = CountedRows(values, np.arange(4), np.arange(20) + 100)
    pieces = list(slices_of(rows, range(1, 3), values.dtype))
    assert np.array_equal(np.concatenate([piece.values for piece in pieces]), values[:, 1:3])
    for piece in pieces:
        assert piece.columns.tolist() == [0, 1] and np.array_equal(piece.repeats, piece.values.ravel() + 100)
