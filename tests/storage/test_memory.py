"""Arrays in memory, through the ordinary commands."""

import pickle
import types

import h5py
import numpy as np
import pyarrow as pa
import pytest

import builders
import rlstats
from rlstats.storage.memory import in_memory, is_data
from rlstats.storage.registry import open_store

EPISODES = builders.make_episodes()
FLAT = builders.flat_arrays(EPISODES)
STEPS = [
    [{key: episode[key][step] for key in episode} for step in range(len(episode["actions"]))]
    for episode in EPISODES
]


def contents(data):
    store = open_store(in_memory(data), "memory")
    return {array.path: array.spec.problem or store.read_whole(array).tolist() for array in store.arrays()}


def rewards_served(location):
    return np.concatenate(
        [batch["rewards"] for batch in rlstats.Loader(location, batch_size=19, shuffle=False)]
    )


@pytest.mark.parametrize(
    "data",
    [
        FLAT,
        {key: values.tolist() for key, values in FLAT.items()},
        {key: list(values) for key, values in FLAT.items()},
        {key: np.asfortranarray(values, values.dtype.newbyteorder(">")) for key, values in FLAT.items()},
        EPISODES,
        STEPS,
    ],
)
def test_each_form_gives_the_same_episodes(data):
    assert is_data(data)
    location = pickle.loads(pickle.dumps(in_memory(data)))
    np.testing.assert_allclose(rlstats.fit(location)["actions"].mean, FLAT["actions"].mean(0, np.float64))
    assert rlstats.inspect(location).episodes == len(EPISODES)
    np.testing.assert_array_equal(rewards_served(location), FLAT["rewards"])


def test_values_of_every_kind():
    found = contents(
        {
            "obs": {"pos": [[1, 2], [3, 4]], 7: np.zeros(2, [("x", "i1")])},
            "info": [{"a": 1, "rare": 2}, {"a": 3}],
            "cells": np.fromiter([np.ones(2), np.zeros(2)], object),
            "seed": 3,
            "task": ["lift", "push"],
            "ragged": [[1], [2, 3]],
            "mixed": [1, "2"],
            "masked": np.ma.array([1, 2], mask=[0, 1]),
        }
    )
    assert "differ in shape" in found.pop("ragged")
    assert all("holds None" in found.pop(name) for name in ("info/rare", "mixed", "masked"))
    assert found == {
        "obs/pos": [[1, 2], [3, 4]],
        "obs/7/x": [0, 0],
        "info/a": [1, 3],
        "cells": [[1, 1], [0, 0]],
        "seed": 3,
        "task": ["lift", "push"],
    }


def test_a_ragged_field_is_named():
    with pytest.raises(rlstats.RlstatsError, match="the data in memory: actions: its rows differ in shape"):
        rlstats.fit(in_memory({"actions": [[1], [2, 3]], "rewards": [0, 1]}))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.ones(3), "^the data in memory is of type ndarray"),
        ({"": [1]}, "^the data in memory has a field without a name"),
        ("d.h5", "of type str"),
        ([FLAT, "d.h5"], "episode_1 is of type str"),
        ([], "is empty"),
        ({"a/b": [1], "a": {"b": [2]}}, "two fields called 'a/b'"),
        (STEPS[0], "look like steps"),
    ],
)
def test_what_is_no_dataset_is_refused(data, cause):
    with pytest.raises(rlstats.RlstatsError, match=cause):
        in_memory(data)


def test_paths_are_no_data(tmp_path):
    assert not any(map(is_data, ["d.h5", tmp_path, ["a", tmp_path], [], in_memory(FLAT), [in_memory(FLAT)]]))


def test_a_change_in_place_is_seen():
    data = {key: values.copy() for key, values in FLAT.items()}
    location = in_memory(data)
    np.testing.assert_array_equal(rewards_served(location), FLAT["rewards"])
    data["rewards"][20] += 5
    np.testing.assert_array_equal(rewards_served(location), data["rewards"])


def test_two_datasets_stay_apart():
    first, second = in_memory(FLAT), in_memory(FLAT | {"rewards": FLAT["rewards"] + 1})
    stats = rlstats.fit([first, second], group_by="dataset")
    means = sorted(float(stats.group(name)["rewards"].mean) for name in stats.groups)
    np.testing.assert_allclose(means, FLAT["rewards"].mean() + np.arange(2), atol=1e-6)


def test_check_and_apply(tmp_path):
    location = in_memory([episode | {"task": "lift"} for episode in EPISODES])
    stats = rlstats.fit(location)
    assert not rlstats.check(location).faults
    rlstats.apply(location, stats, tmp_path / "n.h5", keys="actions")
    with h5py.File(tmp_path / "n.h5") as file:
        assert file["episode_2/task"][()] == b"lift"
        due = (EPISODES[2]["actions"] - FLAT["actions"].mean(0)) / FLAT["actions"].std(0)
        np.testing.assert_allclose(file["episode_2/actions"], due, atol=0.01)


def test_columns_of_arrow_and_other_odd_values():
    kind = pa.fixed_shape_tensor(pa.int8(), [1, 2])
    whole, holed = (
        pa.ExtensionArray.from_storage(kind, pa.array([[1, 2], last], kind.storage_type))
        for last in ([3, 4], None)
    )
    found = contents(pa.table({"whole": whole, "holed": holed, "gaps": [2**60 + 1, None], "nan": [0.5, 1]}))
    assert "holds None" in found.pop("holed") and "holds None" in found.pop("gaps")
    assert found == {"whole": [[[1, 2]], [[3, 4]]], "nan": [0.5, 1]}
    records = np.array([(1, [2, 3])], [("a", "i1"), ("b", object)])
    data = {"r": records, ("t", 1): np.ma.array([1, 2], mask=False), "none": np.empty((2, 0)), "e": []}
    assert contents(data) == {"r/a": [1], "r/b": [[2, 3]], "t/1": [1, 2], "none": [[], []], "e": []}
    assert in_memory(data).state().size == 1 + 16 + 16
    assert contents([{"action": {"grip": [1]}}]) == {"episode_0/action/grip": [1]}
    with pytest.raises(rlstats.RlstatsError, match="a has a field without a name"):
        in_memory({"a": {"/": [1]}})


@pytest.mark.parametrize("piece", [1, 16, 1000])
def test_a_change_in_any_row_changes_the_state(monkeypatch, piece):
    monkeypatch.setattr("rlstats.storage.memory.PIECE_BYTES", piece)
    states = {in_memory({"x": row}).state() for row in np.eye(6, 5)}
    assert len(states) == 6


class ArrayLikeDict(dict):
    """As a TensorDict does, it offers to be an array too."""

    __array__ = None


def test_a_mapping_is_no_array_and_a_few_numbers_of_mixed_types_are_one():
    data = {
        "obs": ArrayLikeDict(x=[1]),
        "mixed": [True, 2, 0.5],
        "words": ("a", "b"),
        "rows": [pa.array([1])],
    }
    assert contents(data) == {"obs/x": [1], "mixed": [1, 2, 0.5], "words": ["a", "b"], "rows": [[1]]}
    assert contents(ArrayLikeDict(x=[1])) == {"x": [1]}


class EagerTensor:
    """As one of TensorFlow does, it has `numpy` and no `detach`."""

    def __array__(self, dtype=None, copy=None):
        return self.numpy()

    def numpy(self):
        return np.arange(2)


def test_any_object_with_items_is_a_table_and_any_tensor_an_array():
    assert contents(types.SimpleNamespace(items={"x": EagerTensor()}.items)) == {"x": [0, 1]}


def test_a_masked_array_that_masks_nothing_keeps_its_type():
    assert in_memory({"x": np.ma.array([1, 2], "f4", mask=False)}).arrays["x"].dtype == "f4"
