"""RLDS through every command, against the arrays that were written."""

import json
import shutil

import numpy as np
import pytest

import rlstats
from rlstats.datasets.episode_choice import narrowed
from rlstats.describe.opening import open_dataset
from rlstats.tuning import TUNING
from storage.rlds.writer import Encoded, Pictures, example, record, robot_episode, write_rlds
from storage.tables.builders import edit_json
from support import rlstats_command

pytestmark = pytest.mark.usefixtures("cache_home")
RNG = np.random.default_rng(0)
EPISODES = [
    robot_episode(
        RNG,
        steps,
        clock=Encoded(RNG.normal(1e9, 1, (steps, 2)), "zlib"),
        image=Pictures([b"\xff\xd8 never decoded" * 20] * steps),
    )
    for steps in (5, 9, 1, 4, 7, 3, 6, 8)
]
FIRST_SHARD = "robot-train.tfrecord-00000-of-00003"


def joined(key, episodes=EPISODES, rows=slice(None)):
    return np.concatenate([episode[f"steps/{key}"][rows] for episode in episodes]).astype(np.float64)


@pytest.fixture
def root(tmp_path):
    return write_rlds(
        tmp_path / "robot/1.0.0", {"train": [EPISODES[:4], [], EPISODES[4:6]], "val": [EPISODES[6:]]}
    )


def test_a_fit_counts_what_octo_counts_and_says_so(root, caplog):
    caplog.set_level("INFO", "rlstats")
    stats = rlstats.fit(root.parent, quantiles=True)
    assert list(stats) == ["action", "discount", "observation/clock", "observation/state", "reward"]
    assert stats.origin["layout"] == "rlds" and stats.episodes["length"].rows == 8
    for name in ("action", "observation/state"):
        np.testing.assert_allclose(stats[name].std, joined(name).std(0), 1e-12)
        np.testing.assert_allclose(stats[name].quantile(0.99), np.quantile(joined(name), 0.99, 0), 1e-12)
    clock = np.concatenate([episode["steps/observation/clock"].values for episode in EPISODES])
    np.testing.assert_array_equal(stats["observation/clock"].max, clock.max(0))
    assert "train, val" in caplog.text


def test_a_dataset_is_named_without_its_version(root, tmp_path):
    other, newer = (
        write_rlds(tmp_path / name, {"train": [EPISODES[:2]]}) for name in ("arm/0.1.0", "robot/2.0.0")
    )
    stats = rlstats.fit(root, keys="action", quantiles=True)
    rlstats.export_stats(stats, tmp_path / "vla.json", to="openvla", columns=":-1")
    assert list(json.loads((tmp_path / "vla.json").read_text())) == ["robot"]
    assert list(rlstats.fit([root, other], keys="action", group_by="dataset").groups) == ["robot", "arm"]
    assert len(rlstats.fit([root, newer], keys="action", group_by="dataset").groups) == 2


def test_the_last_step_can_be_left_out(root, tmp_path):
    stats = rlstats.fit(root, episode_ends="before-last")
    for name, rows in {"action": slice(-1), "reward": slice(-1), "observation/state": slice(None)}.items():
        np.testing.assert_allclose(stats[name].mean, joined(name, rows=rows).mean(0), 1e-12)
    assert stats.episodes["length"].max == 8
    assert not rlstats.check(root, stats=stats).faults
    rlstats.apply(root, stats=stats, keys="action", output=tmp_path / "copy.h5")
    np.testing.assert_allclose(rlstats.fit(tmp_path / "copy.h5")["action"].std, 1, 1e-6)


@pytest.mark.parametrize(
    ("split", "due"),
    [("val", [6, 7]), ("all", range(8)), ("train[:45%] + val[-1:]", [0, 1, 2, 7]), ("train[2shard]", [4, 5])],
)
def test_splits(root, split, due):
    stats = rlstats.fit(root, split=split)
    np.testing.assert_allclose(
        stats["action"].mean, joined("action", [EPISODES[n] for n in due]).mean(0), 1e-12
    )


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        ("vall", "Did you mean val"),
        ("train[3]", "names and slices"),
        ("train[1:50%]x", "names and slices"),
        ("train[:7]", "beyond 6 episodes"),
        ("train+train[:1]", "twice"),
    ],
)
def test_a_bad_split_is_refused(root, split, cause):
    with pytest.raises(rlstats.RlstatsError, match=cause):
        rlstats.fit(root, split=split)


@pytest.mark.parametrize("name", ["copy.hdf5", "copy.zarr"])
def test_a_copy_keeps_the_layout_the_splits_and_the_pictures(root, tmp_path, name):
    stats = rlstats.fit(root)
    rlstats.apply(root.parent, stats=stats, output=tmp_path / name)
    copied = rlstats.fit(tmp_path / name)
    assert list(copied) == list(stats) and copied.origin["layout"] == "rlds"
    np.testing.assert_allclose(copied["observation/state"].std, 1, 1e-6)
    np.testing.assert_array_equal(copied["action"].mean, stats["action"].mean)
    with open_dataset(tmp_path / name) as dataset:
        assert narrowed(dataset, {"split": "val"})[1].tolist() == [6, 7]
        assert dataset.field("observation/image").kind == "encoded"


def test_an_index_and_a_loader(root, tmp_path):
    index = rlstats.build_index(root, output=tmp_path / "index", by="reward")
    batch = rlstats.Loader(index, batch_size=64, keys=["action", "reward"]).sample()
    for name in ("action", "reward"):
        np.testing.assert_array_equal(batch[name], joined(name)[batch["rows"]])


@pytest.mark.parametrize(
    ("ends", "steps", "flags"), [(None, slice(None), slice(None)), ("before-last", slice(-1), slice(1, None))]
)
def test_a_last_row_with_an_action_and_a_reward_is_a_step_unless_said_otherwise(root, ends, steps, flags):
    (batch,) = rlstats.Loader(root, keys="observation/state", n_step=1, shuffle=False, episode_ends=ends)
    np.testing.assert_array_equal(batch["observation/state"], joined("observation/state", rows=steps))
    np.testing.assert_array_equal(batch["terminals"], joined("is_terminal", rows=flags))


def test_large_records_are_shared_out_with_progress(root, tmp_path, monkeypatch):
    info = json.loads((root / "dataset_info.json").read_text())
    edit_json(root / "dataset_info.json", splits=[split | {"numBytes": 2**30} for split in info["splits"]])
    rlstats_command("fit", root, "-o", tmp_path / "s.json", ranks=2)
    monkeypatch.setattr(TUNING, "listed_batches", 3)
    told = []
    alone = rlstats.fit(root, workers=1, progress=lambda *report: told.append(report))
    assert json.loads((tmp_path / "s.json").read_text())["fields"] == json.loads(alone.to_json())["fields"]
    assert [round(done / 2**28) for phase, done, _ in told if phase == "verify"] == [0, 2, 4, 8]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: flipped(data, data.index(b"never")), "record 0 fails its checksum"),
        (lambda data: flipped(data, len(data) - 1), "record 3 fails its checksum"),
        (lambda data: flipped(data, 6), "the length of record 0 fails"),
        (lambda data: data[:-1], "ends after 3 of the 4 episodes"),
        (lambda data: record(example(EPISODES[0])), "ends after 1 of the 4 episodes"),
        (lambda data: b"", "ends after 0 of the 4"),
        (lambda data: data + record(example(EPISODES[0])), "more than the 4 episodes"),
        (lambda data: record(b"\x0a\x7f") * 4, "no episode in record 0"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_bad_shard_is_named(root, spoil, cause):
    (root / FIRST_SHARD).write_bytes(spoil((root / FIRST_SHARD).read_bytes()))
    with pytest.raises(rlstats.RlstatsError, match=f"{FIRST_SHARD} .*{cause}"):
        rlstats.fit(root)


def retyped(root, old, new):
    (root / "features.json").write_text((root / "features.json").read_text().replace(old, new))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda root: (root / FIRST_SHARD).unlink(), f"lacks {FIRST_SHARD}"),
        (lambda root: (root / "features.json").unlink(), "features.json"),
        (
            lambda root: edit_json(root / "dataset_info.json", fileFormat="array_record"),
            "stored as array_record",
        ),
        (lambda root: edit_json(root / "dataset_info.json", splits=[{}]), "dataset_info.json is damaged"),
        (lambda root: shutil.copytree(root, root.with_name("1.1.0")), "versions 1.0.0, 1.1.0"),
        (lambda root: retyped(root, '"steps"', '"frames"'), "not RLDS"),
        (lambda root: retyped(root, '["7"]', '["6"]'), "action: its 35 values do not fit"),
        (
            lambda root: retyped(root, '["7"]}, "dtype": "float32"', '["7"]}, "dtype": "int32"'),
            "holds floats",
        ),
        (lambda root: retyped(root, "float64", "float32"), "inflates to more"),
    ],
)
def test_a_folder_that_disagrees_with_itself_is_refused(root, spoil, cause):
    spoil(root)
    with pytest.raises(rlstats.RlstatsError, match=cause):
        rlstats.fit(root.parent)


def test_tfrecord_files_beside_those_of_another_format(root):
    edit_json(root / "dataset_info.json", fileFormat="array_record", alternativeFileFormats=["tfrecord"])
    np.testing.assert_allclose(rlstats.fit(root)["action"].mean, joined("action").mean(0))


def test_a_lone_shard_points_at_its_folder(root):
    with pytest.raises(rlstats.RlstatsError, match="Name the folder"):
        rlstats.fit(root / FIRST_SHARD)


def test_features_as_tfds_once_described_them(root):
    def old(kind, content):
        return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}

    step = old("FeaturesDict", {"action": old("Tensor", {"shape": [7], "dtype": "float32"})})
    features = old("FeaturesDict", {"steps": old("Dataset", {"feature": step, "length": None})})
    (root / "features.json").write_text(json.dumps(features))
    np.testing.assert_allclose(rlstats.fit(root)["action"].mean, joined("action").mean(0), 1e-12)


def test_only_an_optional_feature_may_be_absent(tmp_path):
    lacking = {key: value for key, value in EPISODES[1].items() if key != "steps/observation/clock"}
    root = write_rlds(tmp_path / "d", {"train": [[EPISODES[0], lacking]]})
    with pytest.raises(rlstats.RlstatsError, match=r"episode_1/observation/clock: .* the record lacks it"):
        rlstats.fit(root)
    retyped(root, '"zlib"', '"zlib", "optional": true')
    assert rlstats.fit(root)["observation/clock"].rows == 5
