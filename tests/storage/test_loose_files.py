"""Folders of .npy files, and parquet files that belong to no LeRobot or Minari dataset."""

import shutil

import h5py
import numpy as np
import pytest
import zarr

import builders
import rlstats
from rlstats.index.array_files import write_probabilities
from storage.tables.builders import write_minari_tables, write_parquet, write_shards

EPISODES = builders.make_episodes()
FLAT = builders.flat_arrays(EPISODES)
TRAIN = "train-{:05}-of-00004.parquet"


def write_npy(folder, arrays):
    for name, values in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, values)
    return folder


def npy_episodes(folder):
    return write_npy(
        folder, {f"episode_{n}/{key}": one[key] for n, one in enumerate(EPISODES) for key in one}
    )


WRITERS = {
    "npy": lambda at: write_npy(at, FLAT | {"infos/pos": FLAT["actions"]}),
    "npy episodes": npy_episodes,
    "parquet": lambda at: write_parquet(at / "d.parquet", FLAT),
    "hub shards": lambda at: write_shards(at, FLAT, TRAIN),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_episodes_batches_and_copies(tmp_path, write):
    path = write(tmp_path / "d")
    stats = rlstats.fit(path)
    np.testing.assert_allclose(stats["actions"].mean, FLAT["actions"].mean(0, np.float64))
    rlstats.apply(path, stats, tmp_path / "n", format="hdf5")
    for source in (path, tmp_path / "n"):
        assert rlstats.inspect(source).episodes == len(EPISODES)
        served = [batch["rewards"] for batch in rlstats.Loader(source, batch_size=19, shuffle=False)]
        np.testing.assert_array_equal(np.concatenate(served), FLAT["rewards"])


def test_a_lone_npy_file(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(FLAT["actions"]))
    stats = rlstats.fit(tmp_path / "x.npy")
    np.testing.assert_allclose(stats["data"].mean, FLAT["actions"].mean(0, np.float64))
    rlstats.apply(tmp_path / "x.npy", stats, tmp_path / "n.zarr", keys="data")
    np.testing.assert_allclose(zarr.open(tmp_path / "n.zarr")["data"][:].mean(0), 0, atol=1e-6)


def test_nothing_is_unpickled_and_a_short_file_is_refused(tmp_path):
    write_npy(tmp_path, FLAT | {"actions": FLAT["actions"].astype(object)})
    with pytest.raises(rlstats.RlstatsError, match="actions: it holds pickled"):
        rlstats.fit(tmp_path)
    (tmp_path / "rewards.npy").write_bytes((tmp_path / "rewards.npy").read_bytes()[:-4])
    with pytest.raises(rlstats.RlstatsError, match=r"rewards: it holds 224 bytes where 228"):
        rlstats.fit(tmp_path, keys="rewards")


def test_stray_npy_files_beside_other_data_are_passed_over(tmp_path):
    write_npy(tmp_path, {"scores": np.ones(3), "more/scores": np.ones(3)})
    (tmp_path / "deep").mkdir()
    builders.write_hdf5(tmp_path / "deep/unnamed", FLAT)
    assert rlstats.inspect(tmp_path).format == "hdf5" and "scores" not in rlstats.fit(tmp_path)
    write_parquet(tmp_path / "t.parquet", FLAT)
    with pytest.raises(rlstats.RlstatsError, match="a table beside other data"):
        rlstats.fit(tmp_path)


def test_an_index_is_no_data_and_no_output_becomes_a_field(tmp_path, tmp_path_factory):
    fields = list(rlstats.fit(write_npy(tmp_path, FLAT)))
    elsewhere = tmp_path_factory.mktemp("elsewhere") / "index"
    rlstats.build_index(tmp_path, elsewhere, by="uniform")
    shutil.copytree(elsewhere, tmp_path / "index")
    assert list(rlstats.fit(tmp_path)) == fields
    with pytest.raises(rlstats.RlstatsError, match="holds no"):
        rlstats.fit(tmp_path / "index")
    for name in ("weights.npy", "rewards.npy"):
        with pytest.raises(rlstats.RlstatsError, match="would be read as part of it"):
            write_probabilities(elsewhere, tmp_path / name, force=True)


def test_other_files_in_a_folder_of_arrays_are_kept(tmp_path):
    path = npy_episodes(tmp_path / "d")
    (path / "episode_3/task.txt").write_text("lift")
    rlstats.apply(path, rlstats.fit(path), tmp_path / "n", format="hdf5")
    assert (tmp_path / "n/episode_3/task.txt").read_text() == "lift"
    assert not list((tmp_path / "n").rglob("*.npy"))
    with h5py.File(tmp_path / "n/episode_3.hdf5") as file:
        np.testing.assert_array_equal(file["actions"], EPISODES[3]["actions"])


def test_structs_nested_lists_and_ragged_lists(tmp_path):
    columns = {"obs": [{"grid": [[n, 1.0], [2, 3]]} for n in (0.0, 4.0)], "ragged": [[1], [2, 3]]}
    path = write_parquet(tmp_path / "d.parquet", columns)
    assert rlstats.fit(path, exclude="ragged")["obs/grid"].mean.tolist() == [[2, 1], [2, 3]]
    with pytest.raises(rlstats.RlstatsError, match="ragged: row 1 has a list of 2 values where 1"):
        rlstats.fit(path)


def test_each_split_is_a_table_and_none_may_lack_a_shard(tmp_path):
    write_shards(write_shards(tmp_path, FLAT, TRAIN), FLAT, "test-{}-of-2.parquet", (0, 3, 8))
    assert rlstats.inspect(tmp_path).episodes == len(EPISODES) + 2
    assert rlstats.inspect(tmp_path / "train-*.parquet").episodes == len(EPISODES)
    (tmp_path / TRAIN.format(2)).unlink()
    with pytest.raises(rlstats.RlstatsError, match="is 3 files, but their names say that the table has 4"):
        rlstats.fit(tmp_path)


def test_a_pattern_is_one_store_whose_shards_are_never_replaced(tmp_path):
    pattern = write_shards(tmp_path, FLAT, TRAIN) / "train-*.parquet"
    with pytest.raises(rlstats.RlstatsError, match="An input is never replaced"):
        rlstats.fit(pattern, output=tmp_path / TRAIN.format(0), force=True)
    rlstats.apply(pattern, rlstats.fit(pattern), tmp_path / "copy", format="hdf5")
    with h5py.File(tmp_path / "copy") as file:
        np.testing.assert_array_equal(file["actions"], FLAT["actions"])


def test_the_padding_of_a_minari_table_is_never_a_step(tmp_path):
    write_minari_tables(tmp_path / "d", EPISODES, "parquet")
    with pytest.raises(rlstats.RlstatsError, match="an episode of a Minari dataset"):
        rlstats.fit(next(tmp_path.rglob("part-0.parquet")))
