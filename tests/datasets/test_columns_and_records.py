"""What a dataset says of its columns and its past, and which fields get statistics."""

import json

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5, write_zarr
from datasets.test_names_and_shapes import filled, opened
from rlstats import RlstatsError
from rlstats.datasets.cameras import chosen_cameras
from rlstats.datasets.field_choice import fields_to_normalize, matched_to
from rlstats.datasets.names import column_names
from rlstats.describe.opening import open_dataset, role_in
from rlstats.stats.presets import NO_PRESET

DONES = np.arange(6) % 3 == 2
DATA = filled({"obs": np.arange(12.0).reshape(6, 2) ** 2, "actions": (6, 2), "dones": DONES})


def columns(names):
    return {"fields": {"obs": {"columns": list(names)}}}


def test_statistics_follow_the_names_of_the_columns():
    stats = rlstats.fit(DATA, description=columns("ab"))

    def matched(names, stats=stats, key="obs"):
        dataset = opened(DATA, description=columns(names))
        return matched_to(dataset, stats, [dataset.fields[key]])["obs"].mean.tolist()

    mean = DATA["obs"].mean(0).tolist()
    assert [matched("ab"), matched("ba"), matched("ba", key="actions")] == [mean, mean[::-1], mean]
    with pytest.raises(RlstatsError, match="obs"):
        matched("ac")
    with pytest.raises(RlstatsError, match="actions relative to obs"):
        matched("ba", rlstats.fit(DATA, description=columns("ab"), delta_from="obs"), "actions")


def test_a_group_of_columns_holds_if_all_datasets_that_have_groups_agree(tmp_path):
    arm, hand = {"start": 0, "end": 2}, {"start": 2, "end": 3}
    moved = {"arm": arm, "hand": {"start": 2, "end": 4}, "base": hand | {"original_key": "other"}}
    for name, groups in (("a", {}), ("b", {"arm": arm, "hand": hand}), ("c", moved)):
        steps = {"episode_index": np.zeros(3, int), "frame_index": np.arange(3), "action": np.eye(3, 4)}
        (write_zarr(tmp_path / name, steps) / "meta").mkdir()
        (tmp_path / name / "meta/modality.json").write_text(json.dumps({"action": groups}))
    for names, expected in (("abc", {"arm": range(2)}), ("c", {"arm": range(2), "hand": range(2, 4)})):
        with open_dataset([tmp_path / name for name in names]) as dataset:
            assert column_names(dataset, dataset.fields["action"]).groups == expected


@pytest.mark.parametrize("key", ["fields", "added"])
@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_record_with_a_number_that_is_not_finite_is_damaged(tmp_path, key, number):
    record = {"format": "rlstats-normalized", "version": 1, "fields": {}, "added": {}}
    with h5py.File(write_hdf5(tmp_path / "x.h5", DATA), "a") as file:
        file.attrs["rlstats"] = json.dumps(record | {key: {"obs": {"statistics": {"mean": [number]}}}})
    with pytest.raises(RlstatsError, match=r"'rlstats' of .*x\.h5 is damaged"):
        rlstats.open(tmp_path / "x.h5")


def test_blank_rows_and_padding_are_no_data():
    for offset, blank in enumerate([[2, 5], [0, 3]]):
        dataset = opened(DATA, last_row="final-observation", offsets={"actions": offset})
        marks = dataset.is_no_data(dataset.fields["actions"], 0, (slice(0, 6), slice(0, 2)))
        assert (marks.shape, np.flatnonzero(marks).tolist()) == ((6, 1), blank)
        assert not dataset.is_no_data(dataset.fields["obs"], 0, (slice(0, 6), slice(0, 2))).any()
    shapes = {"obs": (3, 4, 2), "actions": (3, 4, 2), "n": np.array([4, 2, 3])}
    dataset = opened(shapes, layout="episode-axis", padding="lengths:n")
    marks = dataset.is_no_data(dataset.fields["obs"], 0, (slice(1, 3), slice(1, 4), slice(0, 2)))
    assert marks.tolist() == [[[False], [True], [True]], [[False], [False], [True]]]


@pytest.mark.parametrize(
    ("keys", "preset", "expected", "passed"),
    [
        (None, "standard", ["obs/a"], False),
        ("obs", "standard", ["obs/a"], True),
        (["obs/a", "obs/b"], "standard", ["obs/a", "obs/b"], False),
        (None, {"t*": "minmax"}, ["obs/a", "tilt"], False),
    ],
)
def test_a_field_without_statistics_is_passed_over_unless_it_is_named(caplog, keys, preset, expected, passed):
    data = filled({"obs/a": (6, 2), "obs/b": (6, 2), "tilt": 6, "text": np.array(["x"] * 6), "dones": DONES})
    stats = rlstats.fit(data, keys=["obs/a", "tilt"])
    fields = fields_to_normalize(opened(data), stats, {"preset": preset}, keys)
    assert ([field.name for field in fields], "copied unchanged" in caplog.text) == (expected, passed)


@pytest.mark.parametrize(
    ("keys", "exclude", "images", "expected"),
    [
        ("left", None, True, ["left"]),
        ("left", None, False, []),
        ("obs", None, True, ["left", "right"]),
        (None, "left", True, ["right"]),
    ],
)
def test_images_are_the_cameras_that_the_keys_match_or_else_all(keys, exclude, images, expected):
    frames = np.zeros((6, 64, 64, 3), "u1")
    dataset = opened(DATA | {"left": frames, "right": frames, "goal": frames[:1]})
    assert [field.name for field in chosen_cameras(dataset, keys, exclude, images)] == expected


def test_a_next_observation_has_the_preset_of_its_observation():
    data = filled({f"{side}/{name}": (6, 2) for side in ("obs", "next_obs") for name in "ab"}) | {
        "dones": DONES
    }
    stats, dataset = rlstats.fit(data, keys="obs/a"), opened(data)

    def chosen(preset):
        return {field.name for field in fields_to_normalize(dataset, stats, {"preset": {"obs/b": preset}})}

    assert chosen(NO_PRESET) == {"obs/a", "next_obs/a"}
    assert chosen("affine") == {"obs/a", "next_obs/a", "obs/b", "next_obs/b"}


def test_a_role_that_was_fitted_comes_before_the_name():
    stats = rlstats.fit(DATA | {"push": DATA["actions"]}, roles={"push": "action"})
    assert role_in(stats, "push") == "action"
