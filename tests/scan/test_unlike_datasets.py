"""Datasets that differ in types, lengths and fields give NumPy's answer, however they are put together."""

from functools import partial

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats import Deployment, RlstatsError, Stats
from robots import assert_describes
from support import AS_FILLED

STATE = "obs/s"


def write(path, lengths=(9, 12), dtype="f4", width=3, task=1, **more):
    random, episodes = np.random.default_rng(list(path.name.encode())), []
    with h5py.File(path, "w") as file:
        for number, length in enumerate(lengths):
            episode = {
                "actions": random.uniform(0, 100, (length, 3)).astype(dtype),
                STATE: random.normal(size=(length, width)),
                "task": np.full(length, task[number] if isinstance(task, list) else task),
                "dones": np.arange(length) == length - 1,
            } | {f"obs/{name}": np.full((length, 2), value) for name, value in more.items()}
            for name, values in episode.items():
                file[f"data/demo_{number}/{name}"] = values
            episodes.append(episode)
    return episodes


def merged(paths, **options):
    return rlstats.merge(Stats.from_json(rlstats.fit(path, **options).to_json()) for path in paths)


def updated(paths, **options):
    return rlstats.fit(paths[1:], update=rlstats.fit(paths[0], **options))


def in_shards(paths, **options):
    return rlstats.merge(rlstats.fit(paths, shard=(i, 2), **options) for i in range(2))


each_way = pytest.mark.parametrize("pool", [rlstats.fit, merged, updated, in_shards])


@pytest.fixture
def paths(tmp_path):
    return [tmp_path / "a.h5", tmp_path / "b.h5"]


def whole_chunks(episodes, horizon):
    return np.concatenate(
        [one["actions"][t : t + horizon] for one in episodes for t in range(len(one["task"]) - horizon + 1)]
    )


@each_way
def test_a_group_may_be_too_short_for_chunks_in_one_dataset(paths, pool):
    episodes = write(paths[0], (2, 9), task=[0, 1]) + write(paths[1], (8, 3), task=[0, 1])
    stats = pool(paths, group_by="task", horizon=5, tail="drop")
    for task in (0, 1):
        assert_describes(stats.group(task)["actions"], whole_chunks(episodes[task::2], 5))
        assert_describes(stats.group(task)[STATE], np.concatenate([one[STATE] for one in episodes[task::2]]))


def test_an_update_takes_a_file_that_is_too_short_for_chunks(paths):
    episodes = write(paths[0]) + write(paths[1], (2, 3))
    stats = updated(paths, horizon=5, tail="drop")
    assert_describes(stats["actions"], whole_chunks(episodes, 5))
    assert_describes(stats[STATE], np.concatenate([one[STATE] for one in episodes]))


@pytest.mark.parametrize(
    ("first", "second"), [({"x": 1.0}, {}), ({}, {"x": 1.0}), ({"x": 1.0}, {"x": np.nan})]
)
def test_an_update_takes_a_file_with_other_fields(paths, first, second):
    episodes = write(paths[0], **first) + write(paths[1], **second)
    stats = updated(paths, nonfinite="skip")
    for name in ("obs/x", STATE):
        assert_describes(stats[name], np.concatenate([one[name] for one in episodes if name in one]))


@pytest.mark.parametrize("label", [1.0, True])
def test_a_label_in_two_types_is_one_group(paths, label):
    episodes = write(paths[0], task=1) + write(paths[1], task=label)
    (group,) = updated(paths, group_by="task", keys="actions").groups.values()
    assert_describes(group["actions"], whole_chunks(episodes, 1))
    with pytest.raises(RlstatsError, match="store task in different types"):
        merged(paths, group_by="task", keys="actions")


@pytest.mark.parametrize("keys", [None, "actions"])
def test_merged_deltas_never_pass_for_stored_actions(paths, tmp_path, keys):
    write(paths[0]), write(paths[1], width=5)
    stats = merged(paths, group_by="dataset", delta_from=f"{STATE}[-3:]", keys=keys)
    with pytest.raises(
        RlstatsError, match="does not describe the stored values" if keys else "only the groups"
    ):
        rlstats.apply(paths[0], stats=stats, output=tmp_path / "out.h5", keys="actions")


@pytest.mark.parametrize(
    ("pool", "options"),
    [
        (rlstats.fit, {"horizon": 2, "per_step": True}),
        (merged, {}),
        (merged, {"horizon": 2, "per_step": True}),
        (updated, {"horizon": 2, "delta_from": STATE}),
        (in_shards, {"horizon": 2}),
    ],
)
def test_integer_actions_come_back_as_they_were_stored(paths, pool, options):
    episode, *_ = write(paths[0], dtype="u1") + write(paths[1], dtype="i2")
    run = Deployment(Stats.from_json(pool(paths, **options).to_json()), {"actions": "zscore"})
    step = {"actions": episode["actions"][:8].reshape(4, 2, 3).astype("i2"), STATE: episode[STATE][:8:2]}
    output = run.normalize(step)["actions"]
    np.testing.assert_array_equal(run.actions(output, step), step["actions"], strict=True)
    assert set(run.actions(np.sign(output) * 1e9, step).ravel()) == {-32768, 32767}
    with pytest.raises(RlstatsError, match="no NaN or infinity"):
        run.actions(output * np.nan, step)


@each_way
def test_a_field_that_one_dataset_lacks_is_pooled_over_the_others(paths, tmp_path, pool):
    paths = [*paths, tmp_path / "c.h5"]
    episodes = write(paths[0]) + write(paths[1], x=1.0) + write(paths[2], (4,), x=3.0)
    stats = pool(paths, group_by="dataset")
    assert [name for name, group in stats.groups.items() if "obs/x" in group] == ["b", "c"]
    for name in ("obs/x", STATE):
        assert_describes(stats[name], np.concatenate([one[name] for one in episodes if name in one]))


def test_the_datasets_that_have_a_field_share_the_weight_of_the_others(paths, tmp_path):
    paths, options = [*paths, tmp_path / "c.h5"], {"group_by": "dataset", "quantiles": [0.25, 0.5]}
    write(paths[0]), write(paths[1], x=1.0), write(paths[2], (4,), x=5.0)
    alone = [rlstats.fit(path, **options) for path in paths]
    for mix in (partial(rlstats.fit, paths, **options), partial(rlstats.merge, alone)):
        field = mix(weights=[9, 1, 3])["obs/x"]
        assert np.allclose([field.mean, *field.quantiles.values()], [[4], [1], [5]])
        with pytest.raises(RlstatsError, match="obs/x is only in datasets of weight 0"):
            mix(weights=[1, 0, 0])


@pytest.mark.parametrize(
    ("options", "whole", "apart"),
    [
        ({"keys": STATE, "weights": [1, 2], "quantiles": [0.5]}, [], [STATE]),
        ({"keys": "actions"}, ["actions"], []),
        ({"exclude": [STATE, "task"]}, ["actions"], []),
    ],
)
def test_only_fields_that_are_asked_for_are_fitted_apart(paths, options, whole, apart):
    episodes = {"a": write(paths[0]), "b": write(paths[1], width=5)}
    stats = rlstats.fit(paths, group_by="dataset", **options)
    assert list(stats) == whole and list(stats.groups) == ["a", "b"]
    for group, own in episodes.items():
        assert list(stats.group(group)) == whole + apart
        for name, field in stats.group(group).items():
            assert_describes(field, np.concatenate([one[name] for one in own]))
            assert list(field.quantiles) == options.get("quantiles", [])


@pytest.mark.parametrize("pool", [rlstats.fit, merged, updated])
def test_returns_are_those_of_the_datasets_that_have_rewards(paths, pool):
    write(paths[0]), write(paths[1], (2, 3))
    with h5py.File(paths[1], "a") as file:
        file.update({"data/demo_0/rewards": [1.0, 2], "data/demo_1/rewards": [1.0, 2, 4]})
    episodes = pool(paths, group_by="dataset").episodes
    assert_describes(episodes["return"], [3, 7])
    assert_describes(episodes["length"], [9, 12, 2, 3])


def test_cameras_and_infos_that_differ_are_fitted_apart_and_text_is_not(paths):
    for width, path in enumerate(paths, 2):
        arrays = {"actions": [1.0, 2], "terminals": [0, 1], "infos/qpos": np.ones((2, width))}
        arrays |= {"image": np.ones((2, 16 * width, 32, 3), "u1"), "note": np.full((2, width), b"a")}
        write_hdf5(path, arrays)
    stats = rlstats.fit(paths, group_by="dataset", images=True)
    assert (list(stats), sorted(stats.group("b"))) == (["actions"], ["actions", "image", "infos/qpos"])
    with pytest.raises(RlstatsError, match="note: its rows are"):
        rlstats.fit(paths, group_by="dataset", keys="note")
    with pytest.raises(RlstatsError, match="infos/qpos: its rows are"):
        rlstats.fit(paths, group_by="dataset", keys="infos", transform=dict)


def test_the_same_observations_with_actions_of_other_widths_merge_as_groups(paths):
    observations = np.arange(12.0).reshape(6, 2)
    for width, path in enumerate(paths, 2):
        write_hdf5(path, {"observations": observations, "actions": np.eye(6, width)})
    stats = merged(paths, group_by="dataset")
    assert_describes(stats["observations"], np.tile(observations, (2, 1)))
    assert [group["actions"].shape for group in stats.groups.values()] == [(2,), (3,)]


def test_datasets_with_nothing_in_common_have_no_mixture(paths):
    for width, path in enumerate(paths, 2):
        write_hdf5(path, {"x": np.ones((2, 2, width))})
    stats = rlstats.fit(paths, group_by="dataset", weights=[1, 1], row_axes=2)
    assert not stats and [group["x"].shape for group in stats.groups.values()] == [(2,), (3,)]


def test_a_column_that_only_a_weightless_dataset_fills_has_no_quantile(paths):
    write_hdf5(paths[0], {"x": [[1, np.nan], [3, np.nan]]}), write_hdf5(paths[1], {"x": [[5.0, 7]]})
    field = rlstats.fit(paths, weights=[1, 0], nonfinite="skip", quantiles=[1])["x"]
    np.testing.assert_array_equal(field.quantile(1), [3, np.nan])


def test_a_mixture_for_each_step_passes_over_a_dataset_that_is_too_short(paths):
    episodes, _ = write(paths[0], (3,)), write(paths[1], (1,))
    options = {"horizon": 2, "tail": "drop", "per_step": True, "keys": "actions", "quantiles": [1]}
    found = rlstats.fit(paths, weights=[1, 0], **options)["actions"]
    assert np.array_equal(found.stored.quantile(1), episodes[0]["actions"].max(0))


def test_a_field_that_is_fitted_apart_is_refused_if_it_has_lost_chunks(paths):
    for width, path in enumerate(paths, 2):
        write_hdf5(path, {"actions": np.arange(1.0, 7), "terminals": [0, 0, 1] * 2})
        with h5py.File(path, "a") as file:
            file.create_dataset("observations", (6, width), "f8", chunks=(3, width))[:3] = (
                np.eye(3, width) + 1
            )
    with pytest.raises(RlstatsError, match=r"observations of .*a\.h5 lacks chunks, first at row 3"):
        rlstats.fit(paths, group_by="dataset")
    assert rlstats.fit(paths, group_by="dataset", episodes="0,2").group("b")["observations"].rows == 3
    filled = rlstats.fit(paths, group_by="dataset", description=AS_FILLED)
    assert filled.origin["absent_chunks"] == {"observations": 2}


def test_a_field_that_is_fitted_for_each_dataset_is_not_said_to_be_passed_over(tmp_path, caplog):
    paths = [tmp_path / "a.npz", tmp_path / "b.npz"]
    for width, path in enumerate(paths, 2):
        own = np.random.default_rng(width).random((2, 6, width))
        np.savez(path, observations=own[0, :, :2], actions=own[1, :, :2], **{"infos/qpos": own[0]})
    stats = rlstats.fit(paths, group_by="dataset")
    assert [group["infos/qpos"].shape for group in stats.groups.values()] == [(2,), (3,)]
    assert "passed over" not in caplog.text
