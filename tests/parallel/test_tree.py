import random

import numpy as np
import pytest

from rlstats.parallel.job import Job, parse_size, share_of
from rlstats.parallel.tree import MergeTree


def bracketed(first, last):
    if last - first == 1:
        return str(first)
    middle = first + (1 << (last - first - 1).bit_length() - 1)
    return f"({bracketed(first, middle)} {bracketed(middle, last)})"


@pytest.mark.parametrize("leaves", [1, 2, 3, 7, 8, 9, 100])
def test_the_tree_is_the_same_whoever_adds_what_when(leaves):
    chance = random.Random(leaves)
    whole, *workers = (MergeTree(leaves, "({} {})".format) for _ in range(4))
    for leaf in chance.sample(range(leaves), leaves):
        chance.choice(workers).add(leaf, str(leaf))
    for worker in workers:
        for (level, position), value in worker.roots.items():
            span = worker.span(level, position)
            assert value == bracketed(span.start, span.stop)
            whole.add(position, value, level)
    assert whole.complete and whole.root == bracketed(0, leaves)


@pytest.mark.parametrize("count", [1, 3, 64, 5000])
def test_shares_cover_everything_once_and_evenly(count):
    costs = np.random.default_rng(0).integers(0, 1000, 3000)
    shares = [share_of(costs, index, count) for index in range(count)]
    assert [item for share in shares for item in share] == list(range(3000))
    assert max(costs[share].sum() for share in shares) <= costs.sum() / count + 1001


@pytest.mark.parametrize(("costs", "first"), [([4, 10, 5], 2), ([5, 10, 4], 1), ([0, 0, 0, 0], 2)])
def test_an_item_goes_to_the_share_that_holds_its_middle(costs, first):
    assert share_of(np.array(costs), 0, 2) == range(first)


def test_the_earliest_failure_is_the_one_raised():
    def work(item):
        if item >= 5:
            raise KeyError(item)

    with pytest.raises(KeyError, match="5"):
        Job(workers=4).run("", np.ones(100, np.int64), work)


def test_sizes():
    assert [parse_size(size) for size in ("512MiB", "2g", "1.5 GB", 10**7)] == [
        2**29,
        2**31,
        15 * 10**8,
        10**7,
    ]
