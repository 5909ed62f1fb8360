import math

import numpy as np
import pytest
from scipy.stats import chisquare

from rlstats.errors import RlstatsError
from rlstats.sampling import sampler
from rlstats.sampling.tree import (
    RescaledTree,
    Tree,
    as_priorities,
    as_rows,
    check_count,
    check_number,
    leaves_for,
)
from rlstats.segments import Segments


def tree_of(*leaves):
    return Tree.over(np.array(leaves, float), "the tree")


class Constant:
    """In place of a generator, to reach the ends of [0, 1) that chance never would."""

    def __init__(self, value):
        self.value = value

    def random(self, out):
        out[...] = self.value


def test_a_mass_on_a_boundary_goes_right_and_skips_zeros():
    assert tree_of(0, 2, 1).find([0, 1, 2]).tolist() == [1, 1, 2]


def test_padding_is_never_reached():
    assert tree_of(1, 1, 1).find([0.5, 1.5, 2.5, np.nextafter(3, 0), 3, 4]).tolist() == [0, 1, 2, 2, 2, 2]


@pytest.mark.parametrize("uniform", [0.0, np.nextafter(1, 0)])
@pytest.mark.parametrize("leaf", [0.1, 5e-324, 1e289])
def test_extreme_random_numbers_stay_on_positive_rows(uniform, leaf):
    rows, leaves = tree_of(*[0] * 70, *[leaf] * 33, *[0] * 500).draw(32, Constant(uniform))
    assert rows.min() >= 70 and rows.max() <= 102 and (leaves == leaf).all()


def test_removing_a_huge_priority_leaves_no_residue():
    tree = tree_of(1e8, 1, 0)
    tree.assign(np.array([0]), np.array([0.0]))
    assert tree.total == 1
    assert set(tree.draw(1000, np.random.default_rng(0))[0]) == {1}


def test_totals_count_past_float32():
    assert tree_of(2**24, *[1] * 1000).total == 16_778_216


def test_updates_leave_the_bits_of_a_fresh_tree():
    generator = np.random.default_rng(0)
    tree = Tree.over(np.ones(5000), "the tree")
    for _ in range(20):
        tree.assign(generator.integers(0, 5000, 5000), 10 ** generator.uniform(-12, 12, 5000))
    fresh = Tree.over(tree.leaves[:5000], "the tree")
    assert np.array_equal(tree.sums, fresh.sums) and np.array_equal(tree.minima, fresh.minima)
    assert tree.total == pytest.approx(math.fsum(tree.leaves), rel=1e-15)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 64, 65, 513, 4097, 40_000])
@pytest.mark.parametrize("batch", [0, 3, 700])
def test_search_and_update_match_a_flat_array(size, batch):
    generator = np.random.default_rng([size, batch])
    naive = generator.integers(0, 3, size).astype(float)  # Whole numbers, so that every sum is exact.
    tree = Tree.over(naive, "the tree")
    rows, values = generator.integers(0, size, batch), generator.integers(0, 9, batch).astype(float)
    tree.assign(rows, values)
    for row, value in zip(rows, values, strict=True):
        naive[row] = value
    tree.verify(block=512)
    assert (tree.total, tree.smallest) == (naive.sum(), naive[naive > 0].min(initial=np.inf))
    masses = np.arange(0, naive.sum(), 0.5)
    assert np.array_equal(tree.find(masses), np.searchsorted(np.cumsum(naive), masses, "right"))


@pytest.mark.parametrize("batch", [1, 7, 256])
def test_frequencies_match_probabilities(batch):
    generator = np.random.default_rng(batch)
    leaves = generator.uniform(0.2, 5, 150) * (generator.random(150) > 0.2)
    tree = Tree.over(leaves, "the tree")
    # One position of each batch: those are independent, and right only if the shuffle is fair too.
    counts = np.bincount([tree.draw(batch, generator)[0][0] for _ in range(6000)], minlength=150)
    assert not counts[leaves == 0].any()
    assert chisquare(counts[leaves > 0], 6000 * leaves[leaves > 0] / leaves.sum()).pvalue > 0.001


def test_draws_are_stratified_and_shuffled():
    rows, _ = tree_of(*[1] * 1000).draw(1000, np.random.default_rng(0))
    assert sorted(rows) == list(range(1000))
    assert abs(np.corrcoef(rows, np.arange(1000))[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("correction", "weights"), [("global", [0.5, 0.25]), ("batch", [1, 0.5]), ("none", [1, 1])]
)
def test_weight_conventions(correction, weights):
    rows, found, _ = sampler.draw(tree_of(1, 2, 4), 2, Constant(0.5), 1.0, correction)
    assert (rows.tolist(), found.tolist()) == ([1, 2], weights)


@pytest.mark.parametrize("alpha", [0, 0.6, 1, 2])
def test_zero_stays_zero_at_any_alpha(alpha):
    assert leaves_for(np.array([0.0, 3.0]), alpha).tolist() == [0, 3**alpha]


@pytest.mark.parametrize("bad", [-1, np.float32(-1e-30), np.nan, -np.nan, np.inf, -np.inf])
def test_bad_priorities_name_their_row(bad):
    with pytest.raises(RlstatsError, match="row 17 .*" + ("absolute" if bad < 0 else "diverged")):
        as_priorities([1, bad], np.array([4, 17]))


def test_arguments_are_converted_or_refused():
    rows = as_rows(np.array([[1], [2]], ">u2"))
    assert rows.tolist() == [1, 2]
    assert not np.signbit(as_priorities(np.array([[-0.0], [1]], np.float16), rows)).any()
    for call, cause in [
        (lambda: as_rows([0.5]), "integers"),
        (lambda: as_rows([True, False]), "flatnonzero"),
        (lambda: as_priorities([1], rows), "2 rows but 1 priorities"),
        (lambda: as_priorities(np.ones((2, 2)), rows), "shape"),
        (lambda: as_priorities(["a", "b"], rows), "real numbers"),
    ]:
        with pytest.raises(RlstatsError, match=cause):
            call()


@pytest.mark.parametrize(("row", "value"), [(3, 1), (-1, 1), (2**62, 1), (1, 1e300)])
def test_a_refused_batch_changes_nothing(row, value):
    tree = tree_of(1, 2, 3)
    with pytest.raises(RlstatsError, match=r"no row .* 0 to 2\.|too large"):
        tree.assign(np.array([0] * 600 + [row]), np.array([9.0] * 600 + [value]))
    assert tree.leaves[:3].tolist() == [1, 2, 3] and tree.total == 6


def test_the_largest_leaf_can_be_assigned():
    (tree := tree_of(1, 2)).assign(np.array([0]), np.array([1e290]))
    assert tree.total == 1e290


def test_arrays_that_no_tree_could_have_are_damage():
    with pytest.raises(RlstatsError, match="damaged"):
        tree_of(3, -1).verify()
    tree = tree_of(1, 2)
    with pytest.raises(RlstatsError, match="wrong lengths"):
        Tree(9, tree.leaves, tree.sums, tree.minima, "the tree")


def test_numbers_and_counts_are_checked_at_both_ends():
    assert [check_number("x", 0), check_number("x", 1, high=1), check_count("x", np.int8(1))] == [0, 1, 1]
    for call, cause in [
        (lambda: check_number("x", np.inf), "finite and at least 0, not inf"),
        (lambda: check_number("x", 1.5, high=1), "between 0 and 1, not 1.5"),
        (lambda: check_count("x", 0), "at least 1, not 0"),
        (lambda: check_count("x", 1.0), "at least 1, not 1.0"),
    ]:
        with pytest.raises(RlstatsError, match=cause):
            call()


def test_an_overflow_and_an_empty_batch_raise_nothing():
    tree_of(1).check_rows(as_rows([]))
    with np.errstate(over="raise"):
        assert leaves_for(np.array([1e300]), 1.5).tolist() == [np.inf]


@pytest.mark.parametrize("seed", range(3))
def test_datasets_keep_their_shares_wherever_their_ends_lie_in_the_tree(seed):
    random, shares = np.random.default_rng(seed), np.array([0.1, 0.2, 0.3, 0.15, 0.25])
    leaves = random.random(700) * (random.random(700) > 0.3)
    ends = np.array([64, 64 + 8 * random.integers(1, 9), random.integers(150, 250), 640, 700])
    scaled = RescaledTree(tree_of(*leaves), Segments(ends), shares)
    parts = zip(np.split(leaves, ends[:-1]), shares, strict=True)
    expected = np.concatenate([part / part.sum() * share for part, share in parts]) * leaves.sum()
    np.testing.assert_allclose(scaled.leaves_at(range(700)), expected)
    assert scaled.smallest == pytest.approx(expected[expected > 0].min())
    for row in random.integers(0, 700, 10):
        lone = RescaledTree(tree_of(*np.where(np.arange(700) == row, 0.01, 1)), Segments(ends), shares)
        assert lone.smallest == pytest.approx(lone.leaves_at(np.array([row]))[0])


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize("name", ["sums", "minima"])
def test_an_update_is_refused_if_any_node_above_its_rows_is_damaged(name, count):
    rows = np.append(np.zeros(count - 1, np.int64), 4321)
    for level in range(5):
        tree = tree_of(*[1] * 5000)
        getattr(tree, name)[tree.starts[level] + 4321 // 8 ** (level + 1)] /= 2
        with pytest.raises(RlstatsError, match="damaged"):
            tree.assign(rows, np.full(count, 2.0))
        assert tree.leaves.max() == 1
    with pytest.raises(RlstatsError, match=r"row 4321 .* outside"):
        tree_of(*[1] * 4321, -0.0).assign(rows, np.ones(count))
