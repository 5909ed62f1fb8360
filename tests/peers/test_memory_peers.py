"""Tensors and data frames as datasets."""

import numpy as np
import pytest

import rlstats
from rlstats.storage.memory import in_memory


def test_tensors():
    torch = pytest.importorskip("torch")
    values = torch.arange(12.0).reshape(6, 2)
    data = {"grad": values.clone().requires_grad_(), "narrow": values.bfloat16()}
    data["byte"] = values.to(torch.float8_e4m3fn)
    stats = rlstats.fit(in_memory(data | {"steps": list(data["grad"] * 1)}))
    assert [stats[name].mean.tolist() for name in (*data, "steps")] == [[5, 6]] * 4


def test_a_data_frame_in_memory_and_as_parquet(tmp_path):
    pandas = pytest.importorskip("pandas")
    cells = {"obs": [[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]], "task": list("abc"), "info": [{"x": 2}] * 3}
    frame = pandas.DataFrame(cells, index=[7, 3, 9])
    frame.to_parquet(tmp_path / "d.parquet")
    for source in (in_memory(frame), tmp_path / "d.parquet"):
        stats = rlstats.fit(source)
        assert sorted(stats) == ["info/x", "obs"]
        np.testing.assert_array_equal(stats["obs"].mean, [2, 3])


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_each_library_gives_the_same_episodes_in_memory_and_as_parquet(tmp_path, library):
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    import pyarrow.parquet

    cells = {"episode": [0, 0, 1, 1, 1], "action": [1, 2, 3, np.nan, 5], "obs": [{"x": 1.0, "y": 2.0}] * 5}
    cells["count"] = [2**60 + 1] * 4 + [None]
    if library == "pandas":
        table = pandas.DataFrame(cells | {"count": pandas.array(cells["count"], "Int64")}).set_index(
            "episode"
        )
        table.to_parquet(tmp_path / "d.parquet")
    elif library == "polars":
        (table := polars.DataFrame(cells, strict=False)).write_parquet(tmp_path / "d.parquet")
    else:
        pyarrow.parquet.write_table(table := pyarrow.table(cells), tmp_path / "d.parquet")
    for source in (table, tmp_path / "d.parquet"):
        _, last = rlstats.open(source, episode_ends="ids:episode")
        np.testing.assert_array_equal(last["action"], [3, np.nan, 5])
        assert last["obs/y"].tolist() == [2] * 3
        with pytest.raises(rlstats.RlstatsError, match=r"count: .*(None|null)"):
            last["count"]


def test_levels_of_headings_and_time_zones(tmp_path):
    pandas = pytest.importorskip("pandas")
    times = pandas.date_range("2020-01-01 01:00", periods=2, freq="s", tz="Etc/GMT-1")
    frame = pandas.DataFrame({("episode", ""): [0, 0], ("obs", "x"): [1.0, 2.0], ("time", ""): times})
    frame.to_parquet(tmp_path / "d.parquet")
    for source in (frame, tmp_path / "d.parquet"):
        (episode,) = rlstats.open(source, episode_ends="none")
        assert episode["obs/x"].tolist() == [1, 2]
        assert episode["time"][0] == np.datetime64("2020-01-01T00:00")
