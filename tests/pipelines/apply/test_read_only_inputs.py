import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import rlstats
from builders import joined, make_episodes, write_minari
from pipelines.apply.copies import assert_same, noise, normalize, open_zarr, read_all, zscored
from rlstats.tuning import TUNING
from storage.tables.builders import lerobot_columns, write_lerobot, write_minari_tables


@pytest.mark.parametrize(("version", "format"), [("v3.0", "hdf5"), ("v3.0", "zarr2"), ("v2.1", "zarr3")])
@pytest.mark.filterwarnings("ignore:.*specification")
def test_lerobot(tmp_path, monkeypatch, version, format):
    monkeypatch.setattr(TUNING, "converted_rows", 5 if version == "v3.0" else 128)
    episodes = make_episodes((5, 3, 1, 4))
    source, output = write_lerobot(tmp_path / "in", episodes, version), tmp_path / "out"
    stats, result = normalize(source, output, format=format, returns_to_go=0)
    columns, found = lerobot_columns(episodes), read_all(output)
    due = {name: joined(columns, name) for name in columns[0]}
    due |= {name: zscored(due[name], stats[name]) for name in ("observation.state", "observation.pose")}
    assert bytes(found.pop("observation.images.wrist")[7]) == b"\x89PNG777777777"
    assert set(found.pop("note").tolist()) in ({"é"}, {"é".encode()})
    assert_same(found, due | {"returns_to_go": due["next.reward"]})
    assert (rlstats.inspect(output).layout, rlstats.inspect(output).episodes) == ("lerobot", len(episodes))
    assert "observation.images.top is a video" in result.notes[0]
    root = h5py.File(output) if format == "hdf5" else open_zarr(output)
    assert json.loads(root.attrs["lerobot_info"])["fps"] == 30


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_loses_no_video_or_other_file_unasked(tmp_path, version):
    source, output = write_lerobot(tmp_path / "in", make_episodes((5, 3, 1, 4)), version), tmp_path / "out.h5"
    (source / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "pick"}\n')
    for name in ("meta/stats.json", ".gitattributes"):
        (source / name).write_text("{}")
    stats, _ = normalize(source, output)
    with h5py.File(output) as file:
        assert json.loads(file.attrs["lerobot_tasks"]) == {"0": "pick"}
    output.unlink()

    def assert_is_a_loss(name):
        with pytest.raises(rlstats.RlstatsError, match=f"(?s)--allow-loss.*{name}"):
            rlstats.apply(source, stats, output)
        assert list(tmp_path.iterdir()) == [source]

    for name in ("videos/chunk-000/top.mp4", "README.md"):
        (source / name).write_text("of value")
        assert_is_a_loss(name)
        (source / name).unlink()
    if version == "v2.1":
        listed = source / "meta/episodes.jsonl"
        listed.write_text(listed.read_text().replace('"tasks"', '"success"'))
    else:
        listed = source / "meta/episodes/chunk-000/file-000.parquet"
        table = pq.read_table(listed)
        pq.write_table(table.append_column("success", table["length"]), listed)
    assert_is_a_loss("meta/episodes")
    assert "meta/episodes" in rlstats.apply(source, stats, output, allow_loss=True).notes[0]


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_minari_tables_become_minari_hdf5(tmp_path, data_format):
    source = write_minari_tables(tmp_path / "in", make_episodes((5, 3, 1, 4)), data_format)
    normalize(write_minari(tmp_path / "twin", make_episodes((5, 3, 1, 4))), tmp_path / "due")
    normalize(source, tmp_path / "out", format="hdf5")
    assert_same(read_all(tmp_path / "out"), read_all(tmp_path / "due"))
    assert json.loads((tmp_path / "out/data/metadata.json").read_text())["data_format"] == "hdf5"
    with pytest.raises(rlstats.RlstatsError, match=r"(?s)--allow-loss.*: data/metadata\.json:"):
        normalize(source, tmp_path / "one.hdf5")
    normalize(source, tmp_path / "one.hdf5", allow_loss=True)
    assert_same(read_all(tmp_path / "one.hdf5"), read_all(tmp_path / "due/data/main_data.hdf5"))


@pytest.mark.parametrize(
    ("save", "name"),
    [(np.savez, "out.h5"), (np.savez_compressed, "out.h5"), (np.savez_compressed, "out.zarr")],
)
def test_npz(tmp_path, monkeypatch, save, name):
    monkeypatch.setattr(TUNING, "least_write_bytes", 200_000)
    arrays = {
        "observations": noise(60_000, 5).round(),
        "columns": np.asfortranarray(noise(70, 3)),
        "seed": np.int64(3),
    }
    save(tmp_path / "in.npz", **arrays, pickled=np.array([{}], object))
    with pytest.raises(rlstats.RlstatsError, match=r"(?s)--allow-loss.*pickled: it holds pickled"):
        normalize(tmp_path / "in.npz", tmp_path / name)
    stats, result = normalize(tmp_path / "in.npz", tmp_path / name, workers=2, allow_loss=True)
    due = arrays | {"observations": zscored(arrays["observations"], stats["observations"])}
    assert_same(read_all(tmp_path / name), due)
    assert "pickled is left out" in result.notes[0]


def test_a_member_s_name_never_steers_a_write(tmp_path):
    np.savez(tmp_path / "in.npz", **{"observations": noise(3), "../../../x": noise(3)})
    with pytest.raises(rlstats.RlstatsError, match=r"cannot be a name in Zarr|unsafe name"):
        normalize(tmp_path / "in.npz", tmp_path / "out.zarr")
    assert [path.name for path in tmp_path.iterdir()] == ["in.npz"]
