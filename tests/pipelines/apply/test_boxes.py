"""The values and returns of a mirror, in any boxes, and the rows that faults name."""

import json
import re

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from pipelines.apply.copies import noise, read_all
from pipelines.apply.test_rules import HALVED, STEPS
from pipelines.apply.test_values import naive_returns
from rlstats import RlstatsError
from rlstats.copying import values
from rlstats.copying.returns import ReturnsToGo
from rlstats.datasets.description import Description
from rlstats.describe.opening import open_dataset
from rlstats.files.buffers import Scratch
from rlstats.parallel.job import Job
from rlstats.storage.writer import NewArray
from rlstats.tuning import TUNING


@pytest.mark.parametrize(("chunks", "due"), [((8, 2), [(0, 8), (8, 16), (0, 8), (16, 20)]), (None, [])])
def test_boxes_that_are_no_chunks_share_what_was_decoded(tmp_path, monkeypatch, chunks, due):
    stored, reads = noise(20, 2), []
    with open_dataset(
        write_hdf5(tmp_path / "in.h5", {"x": stored}, chunks=chunks), Job(), Description()
    ) as data:
        (array,), store = data.fields["x"].arrays, data.store(0)
        read = store.read
        monkeypatch.setattr(store, "read", lambda array, *rows: reads.append(rows) or read(array, *rows))
        produce, new = (
            values.Producer(data, 0, {}, None, Scratch()),
            NewArray("x", array, stored.dtype, "", "x"),
        )
        for rows in [(8, 16), (16, 20), (0, 3), (0, 2), (3, 8), (9, 11), (11, 16), (1, 2), (17, 20)]:
            box = slice(*rows), slice(0, 2)
            np.testing.assert_array_equal(produce(new, box), stored[box])
    assert reads == due


@pytest.mark.parametrize(
    ("kernel_from", "dtype", "unused"),
    [
        (24, None, "Transform._with_numpy"),
        (25, None, "normalize"),
        (24, "float16", "normalize"),
    ],
)
def test_only_a_large_field_of_usual_types_goes_to_the_kernel(
    tmp_path, monkeypatch, kernel_from, dtype, unused
):
    source = write_hdf5(tmp_path / "in.h5", {"x": np.float32([[0, 8], [1, 4], [2, 0]])}, chunks=(3, 1))
    stats = rlstats.fit(source)
    monkeypatch.setattr(TUNING, "kernel_from_bytes", kernel_from)
    monkeypatch.delattr(f"rlstats.copying.values.{unused}")
    result = rlstats.apply(source, stats, tmp_path / "out.h5", keys="x", preset="minmax", dtype=dtype)
    assert read_all(tmp_path / "out.h5")["x"].tolist() == [[-1, 1], [0, 0], [1, -1]]
    assert result.fields["x"].clipped == 0


@pytest.mark.parametrize(
    ("name", "row", "named"),
    [
        ("observations", 3, "observations: episode 0, row 3"),
        ("observations", 4, "observations: episode 1, row 4"),
        ("metadata/gains", 1, "gains: row 1"),
    ],
)
def test_a_bad_value_is_named_with_the_episode_of_its_row(tmp_path, name, row, named):
    arrays = STEPS | {"observations": noise(8, 2), "metadata/gains": noise(3, 2)}
    del arrays["next_observations"]
    arrays[name][row, 1] = -np.inf
    with pytest.raises(RlstatsError, match=f"{named}, column 1: the value is -infinity"):
        rlstats.apply(
            write_hdf5(tmp_path / "in.h5", arrays), None, tmp_path / "out", **HALVED | {"keys": name}
        )


def test_any_rows_of_the_returns_are_those_of_one_backward_pass(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(TUNING, "returns_stride", 4)
    (tmp_path / "in").mkdir()
    rewards, cuts = noise(3, 11, 1, dtype="f8"), [[1, 8], [6, 11], [3, 4, 11]]
    for number, ends in enumerate(cuts):
        arrays = {"rewards": rewards[number], "terminals": np.isin(np.arange(1, 12), ends)}
        write_hdf5(tmp_path / f"in/{number}.h5", arrays)
    with open_dataset(tmp_path / "in", Job(), Description.of(episode_ends="terminals")) as data:
        returns = ReturnsToGo(data, 0.5)
        for source, new in returns.arrays(lambda dtype: dtype):
            produce = values.Producer(data, source, {}, returns, Scratch())
            due = np.concatenate(
                [naive_returns(part, 0.5) for part in np.split(rewards[source], cuts[source])]
            )
            for rows in (slice(start, stop) for start in range(11) for stop in range(start + 1, 12, 3)):
                np.testing.assert_array_equal(produce(new, (rows, slice(0, 1))), due[rows])
    assert re.findall(r"(\d+) unfinished", caplog.text) == ["1"]


def test_returns_are_made_anew_only_where_they_still_fit_their_rewards(tmp_path):
    arrays = {"rewards": np.float32([0] * 6 + [1] * 6), "terminals": np.arange(12) % 6 == 5}
    source, added = write_hdf5(tmp_path / "in.h5", arrays, chunks=(4,)), tmp_path / "added.h5"
    rlstats.apply(source, None, added, returns_to_go=1)
    rlstats.apply(added, None, tmp_path / "half.h5", **HALVED)
    assert read_all(tmp_path / "half.h5")["returns_to_go"].tolist() == [0] * 6 + [3, 2.5, 2, 1.5, 1, 0.5]
    with h5py.File(added, "a") as file:
        file["returns_to_go"][10] = 7
    with pytest.raises(RlstatsError, match="row 9 does not match"):
        rlstats.apply(added, None, tmp_path / "out.h5", **HALVED)
    with h5py.File(added, "a") as file:
        del file["returns_to_go"]
        file["returns_to_go"] = np.zeros(5)
    with pytest.raises(RlstatsError, match="has returns_to_go already"):
        rlstats.apply(added, None, tmp_path / "out.h5", returns_to_go=1)


def test_a_partial_inverse_brings_the_next_observations_and_keeps_the_rest_of_the_record(tmp_path, caplog):
    source, copy, back = write_hdf5(tmp_path / "in.h5", STEPS), tmp_path / "out.h5", tmp_path / "back.h5"
    rlstats.apply(
        source, None, copy, episode_ends="every:2", **HALVED | {"keys": ["observations", "rewards"]}
    )
    result = rlstats.apply(copy, None, back, inverse=True, keys="observations", dtype="float64")
    assert {name: own.dtype for name, own in result.fields.items()} == {
        "observations": "float64",
        "next_observations": "float64",
    }
    with h5py.File(back) as file:
        record = json.loads(file.attrs["rlstats"])
    assert (list(record["fields"]), record["stated"]["episode_ends"]) == (["rewards"], "every:2")


@pytest.mark.parametrize(
    ("fitted", "options", "named"),
    [
        ("obs/a", {}, ["obs/b"]),
        ("obs/*", {}, []),
        (["obs/a", "rewards"], {"preset": "iql-antmaze"}, ["obs/b"]),
        (None, {"preset": "iql-antmaze"}, []),
    ],
)
def test_only_observations_that_the_statistics_lack_are_told_of(tmp_path, caplog, fitted, options, named):
    arrays = {name: STEPS[name] for name in ("actions", "rewards", "terminals")}
    arrays |= {"obs/a": noise(6), "obs/b": STEPS["observations"], "next_obs/b": STEPS["next_observations"]}
    source = write_hdf5(tmp_path / "in.h5", arrays)
    rlstats.apply(source, fitted and rlstats.fit(source, keys=fitted), tmp_path / "out.h5", **options)
    assert [line.partition(": copied")[0] for line in caplog.messages if "copied unchanged" in line] == named


def test_rewards_that_are_stored_one_row_late_are_named_by_their_stored_row(tmp_path):
    rows = np.arange(8) % 4
    arrays = {"observation": noise(8, 2), "action": noise(8, 2) * (rows > 0)[:, None], "reward": 1.0 * rows}
    arrays |= {"is_first": rows == 0, "is_last": rows == 3, "is_terminal": rows == 3}
    rlstats.apply(write_hdf5(tmp_path / "in.h5", arrays), None, tmp_path / "out.h5", returns_to_go=1)
    assert read_all(tmp_path / "out.h5")["returns_to_go"].tolist() == [6, 5, 3, 0] * 2
    arrays["reward"][6] = np.nan
    with pytest.raises(RlstatsError, match="row 6 is NaN"):
        rlstats.apply(write_hdf5(tmp_path / "in.h5", arrays), None, tmp_path / "x.h5", returns_to_go=1)
