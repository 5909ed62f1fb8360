"""What a check decides between its steps: whose statistics it has, what it reads and what it leaves out."""

import json

import h5py
import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_hdf5, write_robomimic
from pipelines.check.test_drift import week
from pipelines.check.test_rules import circling
from rlstats.pipelines.check import _trainer_of

ENTRY = {"mean": [0, 0], "std": [1, 1]}
Q, P = ENTRY | {"q99": [2, 2]}, ENTRY | {"p99": [2, 2]}


def kinds(dataset, **options):
    return {(one.kind, one.field) for one in rlstats.check(dataset, workers=1, **options).findings}


@pytest.mark.parametrize(
    ("document", "trainer"),
    [
        ({"action": Q}, "lerobot"),
        ({"action": Q, "__fingerprints__": {}}, "groot"),
        ({"robot": {"action": {"arm": Q}}}, "groot"),
        ({"norm_stats": {"state": Q, "actions": Q}}, "openpi"),
        ({"norm_stats": {"bridge": {"action": Q}}}, "openvla"),
        ({"bridge": {"action": Q, "num_transitions": 9}}, "openvla"),
        ({"action": ENTRY, "num_transitions": 9}, "octo"),
        ({"action": P | Q, "num_transitions": 9}, "octo"),
        ({"config": {"params": {}}}, "d3rlpy"),
        ({"observation_scaler": {}}, "d3rlpy"),
        ({"action_normalization_stats": None}, "robomimic"),
        ({"norm_stats": None}, "openpi"),
    ],
)
def test_a_file_of_statistics_is_known_by_its_keys(document, trainer):
    assert _trainer_of(document) == trainer


@pytest.mark.parametrize(
    ("fields", "entry", "compared"),
    [
        (["obs/joints"], ENTRY, ["obs/joints"]),
        (["obs/joints", "obs/tool"], ENTRY, []),
        (["obs/joints"], {"min": [-3, -3], "max": [3, 3]}, ["obs/joints"]),
        (["obs/joints"], {"min": [-3, -3, 0], "max": [3, 3, 0]}, []),
    ],
)
def test_a_trainers_state_is_the_only_observation_and_never_one_of_several(tmp_path, fields, entry, compared):
    (tmp_path / "norm.json").write_text(json.dumps({"norm_stats": {"state": entry}}))
    arrays = dict.fromkeys([*fields, "actions"], np.random.default_rng(0).normal(size=(30, 2)))
    report = rlstats.check(arrays | {"terminals": np.arange(30) == 29}, stats=tmp_path / "norm.json")
    assert list(report.comparisons) == compared


def test_padding_is_cut_from_each_step_of_a_trainers_chunks(tmp_path):
    entry = {"mean": [[0, 0, 0, 0]] * 2, "std": [[1, 1, 1, 0]] * 2}
    (tmp_path / "norm.json").write_text(json.dumps({"norm_stats": {"actions": entry}}))
    report = rlstats.check(circling(2, width=3), stats=tmp_path / "norm.json", horizon=2)
    assert (report.faults, list(report.comparisons)) == (0, ["actions"])


def test_a_trainers_statistics_of_single_numbers_have_no_padding(tmp_path):
    (tmp_path / "norm.json").write_text(json.dumps({"norm_stats": {"actions": {"mean": 0.5, "std": 0.5}}}))
    episode = {"observations": np.eye(6), "actions": np.arange(6.0) % 2}
    assert list(rlstats.check([episode], stats=tmp_path / "norm.json").comparisons) == ["actions"]


def test_statistics_are_told_from_a_dataset_whatever_the_file_is_called(tmp_path):
    arrays = {"x": np.arange(9.0)}
    (tmp_path / "a").write_text(rlstats.fit(arrays).to_json())
    write_hdf5(tmp_path / "b", arrays)
    assert [list(rlstats.check(arrays, stats=tmp_path / name).comparisons) for name in "ab"] == [["x"]] * 2


def test_rows_are_pooled_over_the_axes_that_the_statistics_were(tmp_path):
    random = np.random.default_rng(0)
    arrays = {name: random.normal(size=(3, 5, 2)) for name in ("observations", "actions")}
    arrays |= {"rewards": np.ones((3, 5)), "terminals": np.tile(np.arange(5) == 4, (3, 1))}
    path = write_hdf5(tmp_path / "d.h5", arrays)
    bare = rlstats.Stats(dict(rlstats.fit(path).fields))
    stats = (None, bare, rlstats.fit(path, keys="actions", row_axes=2))
    assert [rlstats.check(path, stats=one).episodes for one in stats] == [3, 3, 0]
    assert rlstats.check(path, row_axes=2).episodes == 0


@pytest.mark.parametrize("has_glitch", [False, True])
def test_other_units_explain_the_huge_values_of_their_own_episode_only(has_glitch):
    episodes, stats = circling(8), rlstats.fit(circling(8))
    episodes[2]["observations"] *= 1000
    episodes[5]["observations"][9, 0] += 999 * has_glitch
    found = {kind for kind, _ in kinds(episodes, stats=stats)}
    assert found & {"units", "huge"} == ({"units", "huge"} if has_glitch else {"units"})


@pytest.mark.parametrize(("shift", "fault"), [(0.2, "nonfinite"), (99, "stats-mismatch")])
def test_drift_is_reported_beside_any_fault_but_one_of_the_statistics(shift, fault):
    new = week(7)
    new["observations"][:, 1] += shift
    new["actions"][3, 0] = np.nan if fault == "nonfinite" else 0
    found = {kind for kind, _ in kinds(new, stats=rlstats.fit(week(7)))}
    assert fault in found and ("drift" in found) == (fault == "nonfinite")


def test_cameras_that_are_lost_torn_or_elsewhere_stop_no_check(tmp_path):
    path = write_robomimic(tmp_path / "d.h5", make_episodes([4, 3]))
    with h5py.File(path, "a") as file:
        file["data/demo_1/obs/late_image"] = np.ones((3, 6, 5, 3), "u1")
        for demo in file["data"].values():
            frames = demo["obs/agentview_image"][:]
            demo["obs/torn_image"] = frames[:, : len(frames)]
            lost = demo.create_dataset("obs/lost_image", frames.shape, "u1", chunks=(1, 6, 5, 3))
            lost[-3:] = frames[-3:]
    found = kinds(path, episodes=[0])
    assert {one for one in found if one[0] in ("absent-chunks", "unreadable-field")} == {
        ("absent-chunks", "obs/lost_image"),
        ("unreadable-field", "obs/torn_image"),
    }


def test_a_lost_chunk_of_another_episode_does_not_pass_for_stored_zeros(tmp_path):
    path = write_robomimic(tmp_path / "d.h5", make_episodes([4, 3]))
    with h5py.File(path, "a") as file:
        for demo in file["data"].values():
            frames = demo["obs/agentview_image"][:]
            demo.create_dataset("obs/lost_image", frames.shape, "u1", chunks=(1, 6, 5, 3))[1:] = frames[1:]
    assert ("absent-chunks", "obs/lost_image") in kinds(path, episodes=[0])


def test_a_stride_asks_for_the_cameras_as_images_does(tmp_path):
    path = write_robomimic(tmp_path / "d.h5", make_episodes([4, 3]))
    assert (
        rlstats.check(path, image_stride=2)
        == rlstats.check(path, image_stride=2, images=True)
        != rlstats.check(path)
    )


@pytest.mark.parametrize(("most", "omitted"), [(1, 1), (3, 0)])
def test_suspects_beyond_the_most_are_counted(monkeypatch, most, omitted):
    monkeypatch.setattr("rlstats.pipelines.check.MAX_SUSPECTS", most)
    episodes = circling(3)
    episodes[0]["actions"][0, 0] = episodes[2]["actions"][0, 0] = np.nan
    report = rlstats.check(episodes)
    assert (len(report.suspects), report.omitted_suspects) == (2 - omitted, omitted)
    assert (report.faults, report.warnings) == (1, 0)


@pytest.mark.parametrize("name", ["absent", "absent.h5", "absent.json"])
def test_statistics_that_are_not_there_are_named(tmp_path, name):
    with pytest.raises(rlstats.RlstatsError, match=f"/{name}"):
        rlstats.check({"x": np.arange(9.0)}, stats=tmp_path / name)


def test_all_cameras_are_decoded_if_the_keys_name_none_and_a_goal_image_gets_no_glance(tmp_path):
    path = write_robomimic(tmp_path / "d.h5", make_episodes([4, 3]))
    with h5py.File(path, "a") as file:
        for demo in file["data"].values():
            demo["goal_image"] = demo["obs/agentview_image"][:1]
    assert rlstats.check(path, keys="actions", images=True).checked == ("actions", "obs/agentview_image")
    assert [name for name, why in rlstats.check(path).skipped.items() if "frozen" in why] == [
        "obs/agentview_image"
    ]


def test_a_bad_one_of_many_tiny_chunks_costs_only_its_own_rows(tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("x", data=np.arange(600.0), chunks=(2,), compression=1)
        file["x"].id.write_direct_chunk((40,), b"bad")
    (found,) = [one for one in rlstats.check(tmp_path / "d.h5").findings if one.severity == "fault"]
    assert (found.kind, found.count, found.places[0].row) == ("unreadable-chunks", 2, 40)
