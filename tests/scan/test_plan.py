"""Which fields, groups and episodes a fit measures, and where it stops."""

import h5py
import numpy as np
import pytest

import rlstats
from builders import flat_arrays, make_episodes, write_hdf5, write_robomimic
from rlstats import RlstatsError
from rlstats.files.places import locate
from rlstats.scan import feeds, groups, quantile_passes, sums
from robots import assert_describes

X = np.array([1.0, 2, 4, 8, 16, 32])


@pytest.mark.parametrize(
    "labels", [[5, 3, 4], [-1, 0, 3], [0, 1, 4], [0, 1, 3], [0.5, 0.75, 2.5], [True, False, False]]
)
def test_labels_need_not_be_consecutive_integers(labels):
    episodes = [{"actions": X[:3], "task": labels}, {"actions": X[3:], "task": labels}]
    stats = rlstats.fit(episodes, keys="actions", group_by="task")
    expected = {str(label): X[np.equal(labels * 2, label)].mean() for label in labels}
    assert {name: own["actions"].mean for name, own in stats.groups.items()} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["a", "b", "a"], {"episodes": "0,2"}, {"a": 6}),
        ([["a"] * 3, ["b", "c", "c", "d"], "a"], {}, {"a": 6, "b": 1, "c": 2}),
        ([4, 7, 4], {}, {"4": 6, "7": 3}),
        ([["a", "b", "c"]] * 3, {"keep_steps": {0: "1:", 1: "2:"}}, {"a": 1, "b": 2, "c": 3}),
        (["a", None, "b"], {}, "episodes 1 have no task"),
        (["a", None, "b"], {"exclude_episodes": "1"}, {"a": 3, "b": 3}),
        ([[["a", "b"]] * 3] * 3, {}, "task does not hold one"),
        ([[["a", "b"]] * 2] * 3, {}, "task does not hold one"),
        ([np.zeros((), "i4,i4")] * 3, {}, "task"),
        ([["a"] * 9] * 3, {}, "task does not hold one"),
    ],
)
def test_a_label_is_one_text_for_each_step_or_episode(tmp_path, labels, options, expected):
    path = write_robomimic(tmp_path / "x.h5", make_episodes([3, 3, 3]))
    with h5py.File(path, "a") as file:
        file.update({f"data/demo_{i}/task": label for i, label in enumerate(labels) if label is not None})
    if isinstance(expected, str):
        with pytest.raises(RlstatsError, match=expected):
            rlstats.fit(path, keys="actions", group_by="task", **options)
    else:
        stats = rlstats.fit(path, keys="actions", group_by="task", **options)
        assert {name: own["actions"].rows for name, own in stats.groups.items()} == expected


@pytest.mark.parametrize(
    ("module", "limit", "needed", "options", "message"),
    [
        (feeds, "MAX_WIDTH", 3, {}, "would get 3 statistics, .* limit is 2"),
        (sums, "MAX_WIDTH", 6, {"group_by": "episode"}, "3 statistics in each of 2 groups, .* is 5"),
        (groups, "MAX_GROUPS", 2, {"group_by": "episode"}, "--group-by episode .* more than 1 groups"),
        (groups, "MAX_GROUPS", 2, {"group_by": "task"}, "--group-by task .* more than 1 groups"),
        (quantile_passes, "MAX_WIDTH", 3, {"quantiles": True}, "has 3 columns, .* limited to 2"),
    ],
)
def test_a_limit_may_be_reached_but_not_passed(monkeypatch, module, limit, needed, options, message):
    episodes = [{"actions": X.reshape(2, 3) + task, "task": [task] * 2} for task in range(2)]
    monkeypatch.setattr(module, limit, needed)
    assert rlstats.fit(episodes, keys="actions", **options)["actions"].rows == 4
    monkeypatch.setattr(module, limit, needed - 1)
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(episodes, keys="actions", **options)


@pytest.mark.parametrize(
    ("actions", "state", "options", "message"),
    [
        ([1, np.nan, 3], [1, 2, 3], {"horizon": 2}, "actions: episode 1 .*row 1 is NaN"),
        ([1, 2, 3], [1, 2, np.inf], {"delta_from": "state"}, "state: episode 1 .*row 2 is inf"),
        ([1, 1e200, 3], [1, 2, 3], {"horizon": 2}, "actions has values beyond"),
        ([1, 1e200, 3], [1, 2, 3], {"transform": dict}, "actions has values beyond"),
        ([1, np.inf, 3], [1, 2, 3], {"transform": dict}, "episode 1 .*transform's actions, row 1 is inf"),
        ([1, 1e200, 3], [1, 2, 3], {"nonfinite": "skip"}, "actions has values beyond"),
        ([1, 2, 3], [1, 2, 3], {"transform": lambda episode: {"x": 1.0}}, "numeric arrays with rows"),
        ([1, 2, 3], [1, 2, 3], {"transform": lambda episode: {"x": ["a"]}}, "numeric arrays with rows"),
    ],
)
def test_a_bad_value_is_traced_to_where_it_is_stored(actions, state, options, message):
    episodes = [
        {"actions": X[:3], "state": X[:3]},
        {"actions": np.float64(actions), "state": np.float64(state)},
    ]
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(episodes, keys="actions", **options)


@pytest.mark.parametrize("rows", [None, 1, 5])
def test_a_state_that_lacks_rows_is_not_paired_with_other_steps(tmp_path, rows):
    path = write_robomimic(tmp_path / "x.h5", make_episodes([3, 3], width=2))
    with h5py.File(path, "a") as file:
        del file["data/demo_1/obs/eef_pos"]
        if rows:
            file["data/demo_1/obs/eef_pos"] = np.ones((rows, 2))
    with pytest.raises(RlstatsError, match="eef_pos"):
        rlstats.fit(path, keys="actions", delta_from="obs/eef_pos")
    if not rows:
        with pytest.raises(RlstatsError, match="not in the same episodes"):
            rlstats.fit(path, keys=["actions", "obs/eef_pos"], transform=dict)


@pytest.mark.parametrize(
    ("pixel", "options", "message"),
    [
        (np.nan, {}, r"row 2.*, column \(3, 4, 1\) is NaN"),
        (1e200, {}, "has values beyond"),
        (0, {"ewma": 0.5}, "read frame by frame"),
        (0, {"transform": dict}, "read frame by frame"),
        (0, {"row_axes": 2}, "read frame by frame"),
    ],
)
def test_frames_that_cannot_be_fitted_are_named(tmp_path, pixel, options, message):
    frames = np.zeros((4, 32, 32, 3))
    frames[2, 3, 4:6, 1] = pixel
    frames = frames[None] if "row_axes" in options else frames
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(write_hdf5(tmp_path / "x.h5", {"image": frames}), keys="image", image_stride=2, **options)


def test_returns_are_recorded_unless_the_rewards_are_excluded_or_not_finite(tmp_path, caplog):
    arrays = flat_arrays(make_episodes([2, 3])) | {
        "rewards": [1, 2, 4, np.nan, 8],
        "infos/unset": [np.nan] * 5,
    }
    path = write_hdf5(tmp_path / "x.h5", arrays)
    stats = rlstats.fit(path, nonfinite="skip", gamma=0.5)
    assert_describes(stats.episodes["return"], [3, 12])
    assert_describes(stats.episodes["discounted_return"], [1, 2.5, 4, 2, 9])
    assert (
        "rewards: left out 1 NaN or infinite value\n" in caplog.text and "infos/unset: nothing" in caplog.text
    )
    assert list(rlstats.fit(path, keys="actions", group_by="episode").group(0).episodes) == ["length"]
    caplog.clear()
    stats = rlstats.fit(path, keys=["actions", "rewards"], exclude="rewards")
    assert (list(stats), list(stats.episodes), caplog.text) == (["actions"], ["length"], "")
    with pytest.raises(RlstatsError, match=r"has no finite value.* it out with --exclude infos/unset"):
        rlstats.fit(path, keys="infos", nonfinite="skip")


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("/d/a.h5 /d/b.zarr.zip", "a b"),
        ("/d/a.h5 /d/a.zarr", "a.h5 a.zarr"),
        ("/d/real/a.h5 /d/sim/a.h5 /d/b", "real/a sim/a b"),
        ("/a.h5 /d/a.h5", "a.h5 d/a"),
        ("/d/pick/1.0.0 /d/pour/1.0.0", "pick pour"),
        ("/d/pick/1.0.0 /d/pick/2.0.0", "1.0 2.0"),
    ],
)
def test_datasets_get_the_shortest_names_that_tell_them_apart(paths, names):
    assert groups.dataset_names(list(map(locate, paths.split()))) == names.split()


def test_messages_count_axes_and_columns_as_the_user_does(tmp_path, caplog):
    path = write_hdf5(tmp_path / "x.h5", {"x": [[1, np.nan, 2], [3, np.nan, 4]]})
    with pytest.raises(RlstatsError, match="x has 2 axes, too few for --row-axes 3"):
        rlstats.fit(path, row_axes=3)
    rlstats.fit(path, nonfinite="skip")
    assert "left out 2 NaN or infinite values\n" in caplog.text and "in column 1\n" in caplog.text


@pytest.mark.parametrize("label", [np.array([3]), "pour"])
def test_a_label_that_is_stored_once_holds_for_all_episodes_of_its_file(tmp_path, label):
    path = write_hdf5(tmp_path / "x.h5", flat_arrays(make_episodes([2, 1, 2])) | {"task": label})
    assert [own["actions"].rows for own in rlstats.fit(path, group_by="task").groups.values()] == [5]


def test_only_an_episode_with_steps_needs_a_label(tmp_path):
    path = write_robomimic(tmp_path / "x.h5", make_episodes([2, 0, 1]))
    with h5py.File(path, "a") as file:
        file["data/demo_0/task"] = [4, 4]
    with pytest.raises(RlstatsError, match="episodes 2 have no task"):
        rlstats.fit(path, keys="actions", group_by="task")
    with pytest.raises(RlstatsError, match="no task"):
        rlstats.fit(path, keys="actions", group_by="task", episodes="1")


@pytest.mark.parametrize(
    ("name", "values", "beside", "is_fitted"),
    [
        ("infos/x", [np.nan] * 3, "actions", False),
        ("infos/x", [1, np.nan, np.nan], "actions", True),
        ("infos/x", [np.nan, np.nan, 1], "actions", True),
        ("infos/x", [np.nan] * 3, "observations", None),
        ("observations", [np.nan] * 3, "actions", None),
    ],
)
def test_only_an_info_beside_actions_may_be_unset(tmp_path, name, values, beside, is_fitted):
    path = write_hdf5(tmp_path / "x.h5", {name: values, beside: X[:3], "terminals": [0, 0, 1]})
    if is_fitted is None:
        with pytest.raises(RlstatsError, match=f"^{name} has no finite value"):
            rlstats.fit(path, nonfinite="skip")
    else:
        assert (name in rlstats.fit(path, nonfinite="skip")) == is_fitted


def test_all_fields_without_a_finite_value_are_named_at_once(tmp_path):
    with pytest.raises(RlstatsError, match=r"^a, b have .* them out with --exclude a --exclude b\."):
        rlstats.fit(write_hdf5(tmp_path / "x.h5", dict.fromkeys("ab", X * np.nan)), nonfinite="skip")


@pytest.mark.parametrize(
    ("rewards", "options"), [(None, {"episodes": "1"}), (np.ones((3, 2)), {"keys": "actions"})]
)
def test_rewards_and_infos_that_cannot_be_had_do_not_stop_a_fit(tmp_path, rewards, options):
    path = write_robomimic(tmp_path / "x.h5", make_episodes([3, 3]))
    with h5py.File(path, "a") as file:
        del file["data/demo_1/rewards"], file["data/demo_1/states"]
        if rewards is not None:
            file["data/demo_1/rewards"] = rewards
    assert list(rlstats.fit(path, **options).episodes) == ["length"]


@pytest.mark.parametrize(("rows", "shape"), [(X, ()), (X.reshape(2, 3), (3,))])
def test_a_row_of_one_number_has_no_axis_of_channels(rows, shape):
    assert rlstats.fit([{"actions": rows}], per="channel")["actions"].shape == shape
