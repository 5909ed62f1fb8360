"""RLDS that TensorFlow Datasets wrote, against what it reads back."""

import pickle

import numpy as np
import pytest

import rlstats
from rlstats.datasets.episode_choice import narrowed
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from support import BIN, ROOT, run

TFDS_PYTHON = BIN.parents[1] / ".venv-tfds/bin/python"
PICTURES = ("jpeg", "png", "deep_png", "depth", "float_depth")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not TFDS_PYTHON.exists():
        pytest.skip("TensorFlow Datasets is absent: run `make test-peers`")
    path = tmp_path_factory.mktemp("tfds")
    run([TFDS_PYTHON, ROOT / "tests/peers/tfds_side.py", path], env={"NO_GCE_CHECK": "true"})
    return path


@pytest.fixture(scope="module")
def theirs(folder):
    return pickle.loads((folder / "read.pickle").read_bytes())


def flattened(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {
        path: leaf
        for name, inner in tree.items()
        for path, leaf in flattened(inner, f"{prefix}{name}/").items()
    }


def columns(episodes):
    steps = [flattened(step) for episode in episodes for step in episode["steps"]]
    return {name: [step[name] for step in steps] for name in steps[0]}


def read(dataset, name):
    stream = Stream(dataset, dataset.field(name))
    return stream.read(0, stream.rows)


def test_every_tensor_reads_as_in_tfds(folder, theirs):
    due = columns(theirs["episodes"])
    with open_dataset(folder / "robot") as dataset:
        assert dataset.episodes.length.tolist() == [len(episode["steps"]) for episode in theirs["episodes"]]
        for name in ("contacts", "cloud", "patch"):
            steps, path = due.pop(f"observation/{name}"), f"observation/{name}" + "/value" * (name == "patch")
            items = [step.reshape(-1, step.shape[-1]) for step in steps]
            np.testing.assert_array_equal(
                read(dataset, f"{path}/ragged_flat_values"), np.concatenate(items), strict=True
            )
            assert read(dataset, f"{path}/ragged_row_lengths_0").tolist() == list(map(len, items))
        assert read(dataset, "observation/patch/shape").tolist() == [list(step.shape) for step in steps]
        assert read(dataset, "language_instruction").tolist() == due.pop("language_instruction")
        tensors = [name for name in due if name.rpartition("/")[2] not in PICTURES]
        assert len(tensors) == 39
        for name in tensors:
            np.testing.assert_array_equal(read(dataset, name), np.stack(due[name]), name, strict=True)
        origins = [episode["episode_metadata"]["origin"] for episode in theirs["episodes"]]
        np.testing.assert_array_equal(read(dataset, "episode_metadata/origin"), np.concatenate(origins))


def test_what_tfds_writes_but_cannot_read(folder, theirs):
    with open_dataset(folder / "write-only") as dataset:
        for name, steps in columns(theirs["write-only"]).items():
            np.testing.assert_array_equal(read(dataset, name), np.array(steps), strict=True)


@pytest.mark.parametrize("name", PICTURES)
def test_pictures_decode_as_in_tfds(folder, theirs, name):
    due = np.stack(columns(theirs["episodes"])[f"observation/{name}"])
    stats = rlstats.fit(folder / "robot", keys=f"observation/{name}")[f"observation/{name}"]
    # TensorFlow decodes JPEG with a faster and rougher transform.
    close = {"atol": 2} if name == "jpeg" else {"rtol": 1e-9}
    assert (stats.rows, stats.dtype) == (len(due), due.dtype.name)
    np.testing.assert_allclose(stats.mean, due.mean((0, 1, 2), np.float64), **close)
    np.testing.assert_allclose(stats.std, due.std((0, 1, 2), np.float64), **close)


def test_splits_take_the_episodes_that_tfds_takes(folder, theirs):
    serials = np.array([episode["serial"] for episode in theirs["episodes"]])
    with open_dataset(folder / "robot") as dataset:
        for split, due in theirs["splits"].items():
            assert sorted(serials[narrowed(dataset, {"split": split})[1]]) == sorted(due), split
