import json
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import rlstats
from index.support import fork, rewrite, wait, write_d4rl, write_episodes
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


@pytest.mark.parametrize(("memory", "chunks"), [(None, None), ("1MB", (64, 9))])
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
        with pytest.raises(IndexError, match=rf"no row {row} .* 0 to 1999\."):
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
    alone = index.reader("actions", stats="stats.json", normalize="actions", preset="minmax")
    assert alone[1999]["actions"].tolist() == [1]
    for options, cause in [
        ({"preset": "minmax"}, "without stats"),
        ({"normalize": "actions"}, "without stats"),
        ({"stats": "stats.json", "normalize": "action"}, "Did you mean actions"),
        ({"stats": "stats.json", "keys": "actions"}, "the batch has no floating-point observation"),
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


def test_a_reader_serves_a_data_loader_in_any_process():
    reader = build_index(write_d4rl("small.h5", [2, 3]), "index", "uniform").reader(["actions", "rewards"])
    assert len(reader) == 5 and repr(reader).startswith("RowReader(actions, rewards of ")
    reader.close()
    assert [one["actions"].tolist() for one in reader.__getitems__([4, 1])] == [[4], [1]]
    assert wait(fork(lambda: int(reader[3]["actions"][0]))) == 3


def test_a_next_observation_is_made_up_only_for_numbers_that_have_none():
    values = np.arange(5.0)[:, None]
    fields = {"obs/a": values, "obs_next/a": values + 10, "obs/b": values, "obs/task": [b"lift"] * 5}
    write_d4rl("small.h5", [2, 3], terminal=[0], observations=None, **fields)
    batch = build_index("small.h5", "index", "uniform", numbering="d4rl").reader()[[0, 1, 3]]
    assert {name: own[:, 0].tolist() for name, own in batch.items() if "next" in name} == {
        "obs_next/a": [10, 11, 13],
        "next_obs/b": [1, 2, 4],
    }


def test_a_next_observation_that_is_missing_is_not_taken_from_another_episode():
    with h5py.File(write_episodes("minari.h5", [3, 3, 3], observations=np.arange(9.0)), "r+") as file:
        del file["episode_1/observations"]
        file["episode_1/observations"] = [3.0, 4.0, 5.0]
    reader = build_index("minari.h5", "index", "uniform").reader()
    assert reader[[2, 4, 8]]["next_observations"].tolist() == [-1, 5, -1]
    with pytest.raises(RlstatsError, match="row 5"):
        reader[[4, 5]]


def test_trimmed_steps_are_outside_the_index():
    index = build_index(write_d4rl("small.h5", [2, 5]), "index", "uniform", keep_steps={1: (1, 4)}, window=2)
    assert np.flatnonzero(index.probabilities()).tolist() == [0, 3, 4]
    reader = index.reader()
    assert reader[[3, 4]]["actions"][..., 0].tolist() == [[3, 4], [4, 5]]
    for row in (2, 5):
        with pytest.raises(RlstatsError, match=f"row {row} is outside"):
            reader[row]
    write_episodes("minari.h5", [2, 5], observations=np.arange(7.0))
    reader = build_index("minari.h5", "other", "uniform", keep_steps={1: (1, 4)}).reader()
    assert reader[[1, 3, 5]]["next_observations"].tolist() == [-1, 4, 6]


@pytest.mark.parametrize(
    ("lengths", "options", "is_old", "cause"),
    [
        ([3, 2], {}, False, "its episodes have other lengths"),
        ([2, 2], {}, False, "its episodes have other lengths"),
        ([5], {}, False, "its episodes have other lengths"),
        ([3, 2], {}, True, None),
        ([3, 2], {"window": 2}, True, "has since been corrected"),
        ([3, 2], {"episodes": [0]}, True, "has since been corrected"),
        ([3, 4], {}, True, "has since been corrected"),
    ],
)
def test_an_index_of_other_episodes_serves_only_if_it_is_old_and_its_rows_hold(
    lengths, options, is_old, cause, caplog
):
    """The index is as if the same bytes had been read otherwise at the build."""
    build_index(write_d4rl("then.h5", lengths), "index", "uniform", **options).close()
    build_index(write_d4rl("now.h5", [2, 3]), "right", "uniform").close()
    document, right = (json.loads(Path(name, "index.json").read_text()) for name in ("index", "right"))
    reading = {"layout": "d4rl"} if is_old else right["reading"]
    rewrite(Path("index"), document | {"sources": right["sources"], "reading": reading})
    if cause:
        with pytest.raises(RlstatsError, match=cause):
            PriorityIndex.open("index", dataset="now.h5")
    else:
        assert PriorityIndex.open("index", dataset="now.h5").reader()[2]["actions"] == 2
        assert "earlier release" in caplog.text and "None" not in caplog.text


def test_a_dataset_that_no_longer_opens_is_refused_with_the_cause():
    index = build_index(write_d4rl("small.h5", [2]), "index", "uniform")
    Path("small.h5").write_text("gone")
    with pytest.raises(RlstatsError, match=r"does not fit this dataset.*The cause: .*small\.h5"):
        index.reader()


def test_in_d4rl_s_numbering_the_next_episode_follows_a_termination_if_it_is_chosen():
    write_d4rl("small.h5", [2, 2, 2], terminal=[0, 1, 2])
    reader = build_index("small.h5", "index", "uniform", numbering="d4rl", episodes=[0, 1]).reader()
    assert reader[range(4)]["next_observations"][:, 0].tolist() == [1, 2, 3, 3]


def test_only_the_fields_that_exceed_the_memory_go_to_the_cache(cache_home):
    index, size = build_index("data.h5", "index", "uniform"), (2000 + 3) * 70 * 8  # A slot more an episode.
    for memory, tables in ((2 * size, 0), (2 * size - 1, 1), (size - 1, 2)):
        index.reader("*observations", memory=memory)
        assert len(list(cache_home.glob("*/*.table"))) == tables
