"""Each kind of feature that TFDS describes, against the values that were put into a record."""

import json
import zlib

import numpy as np
import pytest

from rlstats import RlstatsError
from rlstats.files.buffers import DECODED_CACHE
from rlstats.files.places import locate
from rlstats.storage.rlds import RldsStore
from storage.rlds.writer import Encoded, Pictures, example, features_of, framed, record, write_rlds
from storage.tables.builders import edit_json

GRID, RAGGED = np.arange(12, dtype="f4").reshape(3, 2, 2), [np.int16([[1, 2]]), np.int16([[3, 4], [5, 6]])]
FLAT, LENGTHS = "x/ragged_flat_values", "x/ragged_row_lengths_"


def tensor(shape, dtype="float32", encoding="none", **more):
    return {"tensor": {"shape": {"dimensions": shape}, "dtype": dtype, "encoding": encoding, **more}}


def sequence(feature):
    return {"sequence": {"feature": feature, "length": "-1"}}


def group(**features):
    return {"featuresDict": {"features": features}}


def in_json(kind, content, **more):
    return {"pythonClassName": f"tfds.{kind}", "jsonFeature": {"json": json.dumps(content)}, **more}


def arrays_of(folder, features, stored):
    """Return the values of each array, or its problem."""
    write_rlds(folder, {"train": [[{"steps/x": GRID}]]})
    next(folder.glob("*.tfrecord*")).write_bytes(
        record(stored if isinstance(stored, bytes) else example(stored))
    )
    (folder / "features.json").write_text(json.dumps(features))
    store = RldsStore(locate(folder))
    return {a.path.partition("/")[2]: a.spec.problem or store.read_whole(a).tolist() for a in store.arrays()}


@pytest.mark.parametrize(
    ("feature", "stored", "due"),
    [
        (tensor([2, 2]), {"x": GRID}, {"x": GRID.tolist()}),
        (tensor([0]), {"x": GRID[:0]}, {"x": []}),
        (tensor([], "uint64"), {"x": np.uint64([2**64 - 1])}, {"x": [2**64 - 1]}),
        (tensor([], "object"), {"x": np.array(["é"])}, {"x": ["é".encode()]}),
        ({"classLabel": {}}, {"x": np.array([4, 2])}, {"x": [4, 2]}),
        ({"boundingBox": {}}, {"x": GRID}, {"x": GRID.reshape(3, 4).tolist()}),
        (in_json("Scalar", {"dtype": "float64"}), {"x": GRID[0, 0]}, {"x": [0, 1]}),
        (
            in_json("FeaturesDict", {"features": {"y": tensor([])}}, proto_cls="a"),
            {"x/y": GRID[0, 0]},
            {"x/y": [0, 1]},
        ),
        (tensor([2, 2], encoding="BYTES"), {"x": Encoded(GRID, "bytes")}, {"x": GRID.tolist()}),
        (tensor([1], "bfloat16", "bytes"), {"x": Encoded(np.uint16([[0x3FC0]]), "bytes")}, {"x": [[1.5]]}),
        (tensor([-1, 2]), {"x": GRID}, {FLAT: GRID.reshape(6, 2).tolist()}),
        (
            tensor([-1, 2], "int16", "zlib"),
            {"x": Encoded(RAGGED, "zlib")},
            {FLAT: [[1, 2], [3, 4], [5, 6]], f"{LENGTHS}0": [1, 2]},
        ),
        (
            sequence(tensor([2], "int16", "bytes")),
            {FLAT: Encoded(RAGGED[1], "bytes"), f"{LENGTHS}0": np.array([0, 2])},
            {FLAT: [[3, 4], [5, 6]], f"{LENGTHS}0": [0, 2]},
        ),
        (
            tensor([-1, -1], "int16", "bytes"),
            {"x/shape": np.array([[1, 2], [2, 2]]), "x/value": Encoded(RAGGED, "bytes")},
            {
                "x/shape": [[1, 2], [2, 2]],
                "x/value/ragged_flat_values": [1, 2, 3, 4, 5, 6],
                "x/value/ragged_row_lengths_0": [2, 4],
            },
        ),
    ],
)
def test_a_feature_of_the_steps(tmp_path, feature, stored, due):
    stored = {f"steps/{key}": value for key, value in stored.items()}
    assert arrays_of(tmp_path / "d", group(steps=sequence(group(x=feature))), stored) == due


@pytest.mark.parametrize(
    ("feature", "stored", "problem"),
    [
        (tensor([], lazyDecode=True), GRID, "a Tensor, which only its own"),
        (in_json("Text", {"use_encoder": True}), GRID, "a Text, which only its own"),
        ({"pythonClassName": "mine.Graph"}, GRID, "a Graph, which only its own"),
        (tensor([]), GRID, r"its 12 values do not fit the shape \(\)"),
        (tensor([2, 5]), GRID, r"its 12 values do not fit the shape \(5,\)"),
        (tensor([], "int64"), GRID, "holds floats where features.json calls for integers"),
        (
            tensor([2], encoding="bytes"),
            Encoded(GRID[:1], "bytes"),
            "16 bytes where features.json calls for 8",
        ),
        (
            tensor([5], encoding="zlib"),
            Encoded(GRID[:1], "zlib"),
            "16 bytes where features.json calls for 20",
        ),
        (tensor([4], encoding="zlib"), Encoded(GRID[:1], "bytes"), "while decompressing"),
        (tensor([4], encoding="zlib"), Pictures([zlib.compress(bytes(16))[:-1]]), "cut short"),
    ],
)
def test_a_feature_that_cannot_be_decoded_says_why(tmp_path, feature, stored, problem):
    features = group(steps=sequence(group(x=tensor([]))), y=feature)
    with pytest.raises(RlstatsError, match=problem):
        raise RlstatsError(arrays_of(tmp_path / "d", features, {"y": stored})["episode_metadata/y"])


def test_what_lies_outside_the_steps_is_metadata(tmp_path):
    stored = {"steps/x": GRID[0, 0], "episode_metadata": np.array(3), "seed": np.array([4, 5])}
    due = {"x": [0, 1], "episode_metadata/episode_metadata": 3, "episode_metadata/seed": [4, 5]}
    stored["info/id"], due["episode_metadata/info/id"] = np.array(6), 6
    assert arrays_of(tmp_path / "d", features_of(stored), stored) == due
    (tmp_path / "d/1.0.0").mkdir(), (tmp_path / "d/1.0.0/features.json").touch()  # This is not looked at.
    store = RldsStore(locate(tmp_path / "d"))
    assert store.attributes("episode_0/x") == {}
    assert store.arrays("episode_0/episode_metadata/info/id")[0].spec.chunks is None


@pytest.mark.parametrize(
    "payload", [b"\x08\0", b"\x8a\0", b"\x0a" + b"\x80" * 5 + b"\0", b"\x0a", framed(1, b"\x0a\1")]
)
def test_a_record_that_is_no_example_is_refused(tmp_path, payload):
    with pytest.raises(RlstatsError, match=r"record 0: it is no tf\.Example"):
        arrays_of(tmp_path / "d", features_of({"steps/x": GRID}), payload)


def test_episodes_are_numbered_through_shards_of_any_names(tmp_path):
    episodes = [{"steps/a/x": GRID[:rows]} for rows in (1, 0, 3)]
    root = write_rlds(tmp_path / "d", {"train": [episodes[:1], episodes[1:]]})
    for number, file in enumerate(sorted(root.glob("*.tfrecord*"))):
        (root / "train").mkdir(exist_ok=True)
        file.rename(root / f"train/{number:05}.00002")
    split = {"name": "train", "numBytes": "30", "filepathTemplate": "{SPLIT}/{SHARD_INDEX}.{NUM_SHARDS}"}
    edit_json(root / "dataset_info.json", splits=[split | {"shardLengths": ["1", "2"]}])
    store = RldsStore(locate(root))
    assert [(a.spec.shape[0], a.spec.chunks) for a in store.arrays()] == [
        (1, (1, 2, 2)),
        (0, None),
        (3, (3, 2, 2)),
    ]
    names = [store.members(name) for name in ("episode_2", "episode_2/a", "episode_3", "episode_02")]
    assert names == [["a"], ["x"], [], []] and store.listing_bytes("episode_2") == 10
    edit_json(root / "dataset_info.json", splits=[split | {"shardLengths": ["1", "-1"]}])
    with pytest.raises(RlstatsError, match="length is negative"):
        RldsStore(locate(root))


def test_each_array_tells_how_it_is_stored_and_only_one_that_is_read_in_parts_is_kept(tmp_path):
    episode = {
        "steps/x": GRID,
        "steps/z": Encoded(GRID, "zlib"),
        "steps/depth": Pictures([b"a"] * 3, "float32"),
    }
    episode |= {"episode_metadata/id": np.array(1), "seed": np.array(2)}
    store = RldsStore(locate(write_rlds(tmp_path / "d", {"train": [[episode]]})))
    arrays = {array.path.removeprefix("episode_0/"): array for array in store.arrays()}
    assert {
        name: (a.spec.codecs, a.spec.dtype.metadata, store.attributes(a.path)) for name, a in arrays.items()
    } == {
        "depth": ((), {"vlen": np.uint8}, {"pixel_type": "float32"}),
        "episode_metadata/id": ((), None, {}),
        "episode_metadata/seed": ((), None, {}),
        "x": ((), None, {}),
        "z": (("zlib",), None, {}),
    }
    store.read(arrays["x"], 0, 3), store.read(arrays["z"], 0, 2)
    assert [key[1] for key in DECODED_CACHE.entries if key[0] is store._owner] == ["episode_0/z"]
    store.close()


def test_sizes_may_be_unknown_and_a_record_has_a_limit(tmp_path, monkeypatch):
    root = write_rlds(tmp_path / "d", {"train": [[{"steps/x": GRID}]]})
    size = next(root.glob("*.tfrecord*")).stat().st_size
    assert RldsStore(locate(root)).listing_bytes("episode_0") == size
    edit_json(root / "dataset_info.json", splits=[{"name": "train", "shardLengths": ["1"]}, {"name": "val"}])
    monkeypatch.setattr("rlstats.storage.rlds.MAX_RECORD_BYTES", size - 16)
    assert (store := RldsStore(locate(root))).listing_bytes("episode_0") == 0 and store.arrays()
    monkeypatch.setattr("rlstats.storage.rlds.MAX_RECORD_BYTES", size - 17)
    with pytest.raises(RlstatsError, match="record 0 is beyond"):
        RldsStore(locate(root)).arrays()
    (root / "dataset_info.json").unlink()
    with pytest.raises(RlstatsError, match=r"dataset_info\.json"):
        RldsStore(locate(root))
