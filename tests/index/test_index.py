import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from index.support import contents, make_index, normalized, probabilities
from rlstats.errors import RlstatsError, UsageError
from rlstats.index.priority_index import PriorityIndex

GOLDEN = Path(__file__).parents[1] / "golden" / "index-v1"


def test_published_vector(tmp_path):
    index = PriorityIndex.open(make_index(tmp_path, [1, 2, 3, 4], alpha=None, epsilon=None), seed=0)
    expected = np.array([0.148229503, 0.224673913, 0.286554613, 0.340541972])
    draws = index.sample(64)
    assert index.probabilities() == pytest.approx(expected)
    assert draws.probabilities == pytest.approx(expected[draws.rows])
    assert draws.weights == pytest.approx(np.array([1, 0.846745312, 0.768229356, 0.716977624])[draws.rows])
    assert index.beta == pytest.approx(0.400006)


@pytest.mark.parametrize(
    ("options", "betas"),
    [
        ({"beta": 0.5, "anneal": 2}, [0.5, 0.75, 1, 1]),
        ({"beta": 0.5, "anneal": 0}, [0.5] * 4),
        ({"beta": 0}, [0] * 4),
        ({"beta": 0, "anneal": 2}, [0, 0.5, 1, 1]),
        ({"correction": "none"}, [0] * 4),
    ],
)
def test_schedules_of_beta(tmp_path, options, betas):
    index = PriorityIndex.open(make_index(tmp_path, [1, 4]), seed=0, **options)
    assert [index.sample(10).weights.min() for _ in betas] == pytest.approx([4**-beta for beta in betas])


def test_seeds_and_a_state_fix_the_stream(tmp_path):
    path = make_index(tmp_path, np.arange(1000))
    index, twin, other = (PriorityIndex.open(path, seed=seed, anneal=5) for seed in (3, 3, 4))
    first = index.sample(50).rows
    assert np.array_equal(first, twin.sample(50).rows) and not np.array_equal(first, other.sample(50).rows)
    resumed, copied = PriorityIndex.open(path, correction="batch"), pickle.loads(pickle.dumps(index))
    resumed.load_state_dict(json.loads(json.dumps(index.state_dict())))
    for n in (7, 50, 1):
        expected = index.sample(n)
        for draws in (resumed.sample(n), copied.sample(n)):
            assert np.array_equal(draws.rows, expected.rows)
            assert np.array_equal(draws.weights, expected.weights)


def test_a_state_of_other_priorities_is_not_taken_in_silence(tmp_path, caplog):
    index = PriorityIndex.open(make_index(tmp_path, [1, 2]), writable=True)
    state = index.state_dict()
    index.update([0], [5])
    index.load_state_dict(state)
    assert "the draws will differ" in caplog.text
    with pytest.raises(RlstatsError, match="index of 3 rows"):
        index.load_state_dict(state | {"rows": 3})
    with pytest.raises(RlstatsError, match="save"):
        pickle.dumps(index)


def test_updates_add_epsilon_and_the_last_repeat_counts(tmp_path):
    index = PriorityIndex.open(make_index(tmp_path, [1, 1, 1], alpha=0.6, epsilon=None), writable=True)
    index.update([0, 1, 0], [7, 0, 2])
    assert index.probabilities() == pytest.approx(normalized(np.array([2 + 1e-5, 1e-5, 1]) ** 0.6), rel=1e-14)


def test_barred_rows_stay_out(tmp_path):
    index = PriorityIndex.open(make_index(tmp_path, [1] * 6, [3, 3], window=2, episodes="0"), writable=True)
    index.delete([2, 4])
    for row in (2, 4):
        with pytest.raises(RlstatsError, match=f"row {row} .* outside"):
            index.update([0, row] if row == 2 else [row, 0], [5, 5])
    assert index.probabilities().tolist() == [0.5, 0.5, 0, 0, 0, 0]
    assert not np.signbit(index.probabilities()).any()


def test_an_index_with_nothing_left_can_be_saved_shown_and_revived(tmp_path):
    path = make_index(tmp_path, [1, 2])
    with PriorityIndex.open(path, writable=True) as index:
        index.delete([0, 1])
        index.save()
    with PriorityIndex.open(path, writable=True) as index:
        assert index.summary()["undrawable_share"] == 1
        with pytest.raises(RlstatsError, match="positive priority"):
            index.sample(1)
        index.update(1, 3)
        assert index.sample(2).rows.tolist() == [1, 1]


def test_look_up_both_ways(tmp_path):
    index = PriorityIndex.open(make_index(tmp_path, [1] * 6, [1, 3, 2]))
    episodes, steps = index.locate(np.arange(6))
    assert (episodes.tolist(), steps.tolist()) == ([0, 1, 1, 1, 2, 2], [0, 0, 1, 2, 0, 1])
    assert index.rows_at(episodes, steps).tolist() == list(range(6))
    assert index.rows_at(1, [0, 2]).tolist() == [1, 3]
    for episode, step in [(1, 3), (3, 0), (-1, 0), (1, -1)]:
        with pytest.raises(RlstatsError, match=f"no step {step} in episode {episode}"):
            index.rows_at(episode, step)
    with pytest.raises(RlstatsError, match="no row -1"):
        index.locate([-1])
    assert index.rows_at([1, 2], 1).tolist() == [2, 5]
    with pytest.raises(RlstatsError, match="2 episodes but 3 steps"):
        index.rows_at([0, 1], [0, 0, 0])
    assert repr(index) == f"PriorityIndex('{tmp_path}/data.index', 6 rows)"
    index.close()
    assert repr(index) == "PriorityIndex(closed)"


def test_summary(tmp_path):
    summary = PriorityIndex.open(make_index(tmp_path, [1, 0, 4, 1, 2], [2, 1, 2]), beta=0.5).summary()
    assert summary["effective_sample_size"] == pytest.approx(64 / 22)
    assert (summary["drawable_rows"], summary["undrawable_share"]) == (4, 0.2)
    assert (summary["weight_range"], summary["probability_range"]) == ([0.5, 1], [1 / 8, 1 / 2])
    assert [tuple(e.values()) for e in summary["heaviest_episodes"]] == [
        (1, 1, 4 / 8),
        (2, 2, 3 / 8),
        (0, 2, 1 / 8),
    ]


def test_nothing_reaches_the_disk_without_save(tmp_path, caplog):
    path = make_index(tmp_path, [1, 2])
    before = contents(path)
    with pytest.raises(RlstatsError, match="writable=True"):
        PriorityIndex.open(path).update([0], [1])
    with pytest.raises(RlstatsError, match="writable=True"):
        PriorityIndex.open(path).save()
    with PriorityIndex.open(path, writable=True) as index:
        index.update([0], [9])
    assert contents(path) == before and "without save()" in caplog.text
    with pytest.raises(RlstatsError, match="closed"):
        index.sample(1)


@pytest.mark.parametrize(("n", "beta"), [(0, None), (2.0, None), (1, -0.1), (1, 1.5), (1, float("nan"))])
def test_bad_requests(tmp_path, n, beta):
    with pytest.raises(UsageError):
        PriorityIndex.open(make_index(tmp_path, [1])).sample(n, beta)


def test_version_1_stays_readable_and_writable(tmp_path):
    """Twelve rows with priorities 1 to 12 and a window of 2; row 0 is 100 in a change that is pending."""
    expected = np.array([100, 2, 3, 4, 0, 6, 7, 8, 9, 10, 11, 0]) ** 0.5
    assert probabilities(GOLDEN) == pytest.approx(normalized(expected), rel=1e-14)
    assert PriorityIndex.open(GOLDEN).reader("score")[[5]]["score"].tolist() == [[6, 7]]
    with PriorityIndex.open(shutil.copytree(GOLDEN, tmp_path / "copy"), writable=True) as index:
        assert [array.tolist() for array in index.locate([4, 5])] == [[0, 1], [4, 0]]
        index.save()
    assert np.load(tmp_path / "copy" / "leaves.npy")[:12] == pytest.approx(expected, rel=1e-14)


@pytest.fixture(scope="module")
def ones(tmp_path_factory):
    """An index of one page, and one of many pages and five levels."""
    return {size: make_index(tmp_path_factory.mktemp("ones"), np.ones(size)) for size in (9, 20_000)}


OPERATIONS = ["update", "update", "delete", "save", "save", "reopen", "open reader", "close readers"]


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_operations_matches_an_array(ones, tmp_path, seed):
    random, size = np.random.default_rng(seed), [9, 20_000][seed % 2]
    path = shutil.copytree(ones[size], tmp_path / "index")
    index, readers = PriorityIndex.open(path, writable=True, seed=0), []
    naive, saved = np.ones(size), np.ones(size)
    for name in random.choice(OPERATIONS, 30):
        pairs = random.integers(0, [21, 6], (random.integers(9), 2)).tolist()
        rows = [spot * 9973 % (size - 1) for spot, _ in pairs]
        if name == "update":
            index.update(rows, [value for _, value in pairs])
            for row, (_, value) in zip(rows, pairs, strict=True):
                naive[row] = value
        elif name == "delete":
            index.delete(rows)
            naive[rows] = 0
        elif name == "save":
            index.save()
            saved = naive.copy()
        elif name == "reopen":
            index.close()
            index, naive = PriorityIndex.open(path, writable=True, seed=0), saved.copy()
        elif name == "open reader":
            readers.append((PriorityIndex.open(path), saved))
        else:
            readers.clear()
        for view, expected in [(index, naive), *readers]:
            assert np.array_equal(view.probabilities(), normalized(expected))
        draws = index.sample(20, beta=1)
        assert np.array_equal(draws.weights, naive[naive > 0].min() / naive[draws.rows])
    assert np.array_equal(probabilities(path), normalized(saved))
