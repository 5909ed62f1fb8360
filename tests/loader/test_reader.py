import pickle
import shutil

import h5py
import numpy as np
import pytest

import rlstats
from index.support import write_d4rl, write_episodes
from rlstats.errors import RlstatsError
from rlstats.index.build import build_index
from rlstats.index.priority_index import PriorityIndex

LENGTHS = [700, 1, 1299]
OBSERVATIONS = np.random.default_rng(0).normal(5, 3, (2000, 70))  # More than the least memory, 1 MB.
ROWS = np.array([1999, 0, 700, 701, 0, 699, 64, 63])
ANY_MEMORY = pytest.mark.parametrize("memory", [None, "1MB"], ids=["held", "read"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_d4rl("data.h5", LENGTHS, observations=OBSERVATIONS, next_observations=OBSERVATIONS + 1)


@ANY_MEMORY
@pytest.mark.parametrize("chunks", [None, (64, 9)])
def test_rows_come_in_the_order_drawn(memory, chunks):
    with h5py.File("data.h5", "r+") as file:
        del file["observations"]
        file.create_dataset("observations", data=OBSERVATIONS, chunks=chunks, compression=chunks and "gzip")
    reader = build_index("data.h5", "index", "uniform").reader(memory=memory)
    for batch in (reader[ROWS], pickle.loads(pickle.dumps(reader))[ROWS]):
        assert set(batch) == {
            "observations",
            "next_observations",
            "actions",
            "rewards",
            "terminals",
            "timeouts",
        }
        assert np.array_equal(batch["observations"], OBSERVATIONS[ROWS])
        assert np.array_equal(batch["actions"][:, 0], ROWS) and batch["actions"].dtype == np.float32
    assert np.array_equal(reader[5]["observations"], OBSERVATIONS[5])
    assert reader[[]]["observations"].shape == (0, 70)
    for row in (-1, 2000):
        with pytest.raises(IndexError, match=f"no row {row}"):
            reader[[0, row]]


@ANY_MEMORY
def test_a_final_observation_shifts_no_row_and_serves_as_the_next(memory):
    write_episodes("minari.h5", LENGTHS, observations=OBSERVATIONS)
    index = build_index("minari.h5", "index", "uniform")
    batch = index.reader("*observations", memory=memory)[ROWS]
    following = np.where(np.isin(ROWS, [699, 700, 1999])[:, None], -1, OBSERVATIONS[(ROWS + 1) % 2000])
    assert np.array_equal(batch["observations"], OBSERVATIONS[ROWS])
    assert np.array_equal(batch["next_observations"], following)
    assert list(index.reader("next_observations")[ROWS]) == ["next_observations"]


@ANY_MEMORY
def test_windows_and_selections(memory):
    reader = build_index("data.h5", "index", "uniform", window=3, episodes="1:").reader(memory=memory)
    assert np.array_equal(reader[[1997, 701]]["observations"], [OBSERVATIONS[1997:], OBSERVATIONS[701:704]])
    for row in (0, 700, 1998):
        with pytest.raises(RlstatsError, match=f"row {row} is outside"):
            reader[[row]]


def test_a_window_never_pairs_two_episodes():
    write_d4rl("pairs.h5", [2, 2], observations=np.array([[0], [1], [100], [101]]))
    index = build_index("pairs.h5", "index", "uniform", window=2)
    pairs = index.reader("observations")[index.sample(100).rows]["observations"][..., 0]
    assert set(map(tuple, pairs.tolist())) == {(0, 1), (100, 101)}


def test_normalized_batches():
    rlstats.fit("data.h5").save("stats.json")
    index = build_index("data.h5", "index", "uniform")
    batch, mean, std = index.reader(stats="stats.json")[ROWS], OBSERVATIONS.mean(0), OBSERVATIONS.std(0)
    np.testing.assert_allclose(batch["observations"], (OBSERVATIONS[ROWS] - mean) / std, atol=1e-12)
    np.testing.assert_allclose(batch["next_observations"], (OBSERVATIONS[ROWS] + 1 - mean) / std, atol=1e-12)
    assert np.array_equal(batch["actions"][:, 0], ROWS)
    batch = index.reader(stats="stats.json", normalize="actions", preset="minmax")[[0, 1999]]
    assert batch["actions"].tolist() == [[-1], [1]] and np.array_equal(
        batch["observations"][0], OBSERVATIONS[0]
    )
    for options, cause in [
        ({"preset": "minmax"}, "without stats"),
        ({"stats": "stats.json", "normalize": "action"}, "Did you mean actions"),
        ({"stats": "stats.json", "keys": "actions"}, "no floating-point observation"),
        ({"keys": "nothing"}, "nothing"),
    ]:
        with pytest.raises(RlstatsError, match=cause):
            index.reader(**options)


def test_another_dataset_is_refused():
    write_d4rl("a.h5", [2, 2]), write_d4rl("b.h5", [2, 2], rewards=np.ones(4, np.float32))
    write_episodes("minari.h5", [4, 4])
    index = build_index(["a.h5", "b.h5"], "index", "uniform")
    for other in (["b.h5", "a.h5"], "a.h5", ["a.h5", "data.h5"], "minari.h5"):
        with pytest.raises(RlstatsError, match="Use the dataset that it was built from"):
            PriorityIndex.open("index", dataset=other)
    with h5py.File("b.h5", "r+") as file:
        file["rewards"][3] = 2
    with pytest.raises(RlstatsError, match=r"content of b\.h5"):
        index.reader()


def test_a_moved_dataset_is_still_the_same(tmp_path):
    build_index("data.h5", "index", "uniform").close()
    (tmp_path / "elsewhere").mkdir()
    shutil.move("data.h5", "elsewhere")
    with pytest.raises(RlstatsError, match="dataset=PATH"):
        PriorityIndex.open("index").reader()
    assert PriorityIndex.open("index", dataset="elsewhere/data.h5").reader()[7]["actions"] == 7
    assert PriorityIndex.open(shutil.move("index", "elsewhere")).reader()[7]["actions"] == 7
