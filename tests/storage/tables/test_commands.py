"""Every command on every read-only input, against the same episodes in HDF5."""

import json

import numpy as np
import pytest

import rlstats
from builders import flat_arrays, joined, make_episodes, write_hdf5, write_minari
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from rlstats.errors import RlstatsError
from storage.tables.builders import lerobot_columns, write_lerobot, write_minari_tables
from support import rlstats_command

EPISODES = make_episodes()
EVERY_INPUT = ["npz", "v2.1", "v3.0", "arrow", "parquet"]


def write_pair(folder, kind, episodes=EPISODES):
    """The input, its twin in HDF5, and the name of its observations."""
    if kind == "npz":
        np.savez_compressed(folder / "input.npz", **flat_arrays(episodes))
        return folder / "input.npz", write_hdf5(folder / "twin.h5", flat_arrays(episodes)), "observations"
    if kind in ("arrow", "parquet"):
        tables = write_minari_tables(folder / "input", episodes, kind)
        return tables, write_minari(folder / "twin", episodes), "observations"
    columns = lerobot_columns(episodes)
    twin = write_hdf5(folder / "twin.h5", {name: joined(columns, name) for name in columns[0]})
    return write_lerobot(folder / "input", episodes, kind), twin, "observation.state"


def contents(path):
    with open_dataset(path) as dataset:
        fields = {name: field for name, field in dataset.fields.items() if name != "observation.images.top"}
        streams = {name: Stream(dataset, field) for name, field in fields.items()}
        arrays = {name: stream.read(0, stream.rows) for name, stream in streams.items()}
        roles = {name: (field.role, field.kind) for name, field in fields.items()}
        return (dataset.layout.name, dataset.episodes.length.tolist(), roles), arrays


def as_bytes(cell):
    return cell.encode() if isinstance(cell, str) else bytes(cell)


@pytest.mark.parametrize("kind", ["npz", "v3.0", "arrow"])
def test_an_index_by_return(tmp_path, kind):
    for number, dataset in enumerate(write_pair(tmp_path, kind)[:2]):
        rlstats.build_index(dataset, tmp_path / f"{number}.index", "return").close()
    ours, twins = (np.load(tmp_path / f"{number}.index" / "leaves.npy") for number in (0, 1))
    assert len(np.unique(ours[:57])) == len(EPISODES)
    np.testing.assert_array_equal(ours, twins)


@pytest.mark.parametrize("kind", ["npz", "v2.1", "arrow"])
def test_check_finds_a_nan(tmp_path, kind):
    episodes = make_episodes()
    episodes[10]["actions"][3, 1] = np.nan
    dataset = write_pair(tmp_path, kind, episodes)[0]
    assert "NaN" in str(rlstats.check(dataset).to_dict())
    with pytest.raises(RlstatsError, match=r"episode 10.*column 1 is NaN"):
        rlstats.fit(dataset)


def test_ranks_give_the_bits_of_one_worker(tmp_path):
    dataset, _, observations = write_pair(tmp_path, "v3.0", make_episodes([300] * 6, width=8))
    options = ["--quantiles", "--horizon", 3, "--delta-from", observations, "--delta-columns", "0"]
    rlstats_command("fit", dataset, "-o", tmp_path / "stats.json", *options, ranks=2)
    alone = rlstats.fit(
        dataset, quantiles=True, horizon=3, delta_from=observations, delta_columns="0", workers=1
    )
    assert (
        json.loads((tmp_path / "stats.json").read_text())["fields"] == json.loads(alone.to_json())["fields"]
    )


@pytest.mark.parametrize(
    ("kind", "target"), [*zip(EVERY_INPUT, ["zarr", "hdf5", "zarr", "hdf5", "hdf5"], strict=True)]
)
def test_a_normalized_copy_has_the_same_fields_and_episodes(tmp_path, kind, target):
    dataset, _, observations = write_pair(tmp_path, kind, EPISODES[:6])
    rlstats.apply(dataset, rlstats.fit(dataset), tmp_path / "copy", keys=observations, format=target)
    (outline, before), (outline_of_copy, after) = contents(dataset), contents(tmp_path / "copy")
    assert outline_of_copy == outline
    values = before.pop(observations).astype(np.float64)
    np.testing.assert_allclose(after[observations], (values - values.mean(0)) / values.std(0), atol=1e-6)
    before.pop("next_observations", None)
    for name, rows in before.items():
        if rows.dtype.hasobject:
            assert list(map(as_bytes, after[name])) == list(map(as_bytes, rows))
        else:
            np.testing.assert_array_equal(after[name], rows, strict=True)
