"""GR00T's files, LeRobot's lines for each episode, and what groups, steps and names become in exports."""

import csv
import dataclasses
import json

import numpy as np
import pytest

from builders import write_hdf5
from rlstats import RlstatsError, export_stats, fit, import_stats, inspect
from stats.fitted import stats_of
from trainers import arm
from trainers.robot import ACTIONS, GRIPPER, STATE, assert_same, described

EPISODES = arm.make_episodes()
STORED = {name: np.concatenate([e[name] for e in EPISODES]).astype(float) for name in EPISODES[0]}
SIX = ("mean", "std", "min", "max", "q01", "q99")
# As GR00T's own code computes them for this dataset, under the tag new_embodiment.
FINGERPRINTS = {
    "action": "b50b1719f034df2392bb499afb239f39dc2221631bff643bae039d0f1814b8bc",
    "arm": "977ece588df4a628a1af15a9ae3dd77da8f58fd866c086f7fc4212993ad9a9a6",
    "hand": "a1a00eeb6e36ad3639bca8768f1cd00b3fd688b58e5f0d131a735115d2569f79",
}


@pytest.fixture
def dataset(tmp_path):
    return arm.write_arm(tmp_path / "arm", EPISODES)


@pytest.fixture(scope="module")
def relative(tmp_path_factory):
    return fit(
        arm.write_arm(tmp_path_factory.mktemp("fitted") / "arm", EPISODES), quantiles=True, **arm.RELATIVE
    )


def loaded(path):
    return json.loads(path.read_text())


def test_groot_gets_both_files_with_its_fingerprints(dataset, relative):
    (dataset / "meta/stats.json").write_text(json.dumps({"observation.images.top": arm.CAMERA}))
    export_stats(relative, dataset, to="groot", force=True)
    absolute, relative = loaded(dataset / "meta/stats.json"), loaded(dataset / "meta/relative_stats.json")
    marks = absolute.pop("__fingerprints__") | relative.pop("__fingerprints__")
    assert {name: marks[name] for name in FINGERPRINTS} == {k: f"sha256:{v}" for k, v in FINGERPRINTS.items()}
    assert absolute.keys() == {"observation.images.top", "observation.state", "observation.grid", "action"}
    assert_same({key: absolute["action"][key] for key in SIX}, described(STORED["action"], *SIX))
    assert relative.keys() == {"hand", "arm"}
    for group, entry in relative.items():
        expected = described(arm.relative_chunks(EPISODES)[..., slice(*arm.ACTION[group])], *SIX)
        for key in SIX:
            np.testing.assert_allclose(entry[key], expected[key], atol=1e-12, strict=True)
    back = import_stats(dataset / "meta/relative_stats.json", trainer="groot", fields={"action": "hand+arm"})
    assert back["action"].per_step and back.origin["formulas"]["action"] == {"preset": "groot-minmax"}
    assert (
        back["action"].max.tolist() == np.hstack([relative["hand"]["max"], relative["arm"]["max"]]).tolist()
    )
    assert "action" in import_stats(dataset / "meta/stats.json", trainer="lerobot")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"tail": "repeat"}, "complete chunks"),
        ({"per_step": False}, "for each step"),
        ({"delta_columns": "shoulder"}, "no whole group"),
        ({"delta_columns": "6:8@0:2"}, "no group in"),
        ({"relative_pose": "hand=xyz-euler"}, "no poses of the format"),
        ({"quantiles": False}, "--quantiles"),
    ],
)
def test_groot_is_given_nothing_that_it_would_not_compute(dataset, changes, complaint):
    stats = fit(dataset, **{"quantiles": True} | arm.RELATIVE | changes)
    with pytest.raises(RlstatsError, match=complaint):
        export_stats(stats, dataset / "meta", to="groot")
    assert not list((dataset / "meta").glob("*stats.json"))


def test_groot_replaces_only_its_own_files(dataset, tmp_path):
    stats = fit(dataset, quantiles=True, **arm.RELATIVE)
    for name in ("modality.json", "info.json", "episodes_stats.jsonl"):
        with pytest.raises(RlstatsError, match="never replaced"):
            export_stats(stats, dataset / "meta" / name, to="groot", force=True)
    export_stats(stats, tmp_path / "out/relative_stats.json", to="groot")
    with pytest.raises(RlstatsError, match=r"relative_stats.json already exists"):
        export_stats(stats, tmp_path / "out", to="groot")
    assert not (tmp_path / "out/stats.json").exists()


def test_a_groot_checkpoint_imports_by_embodiment(tmp_path):
    record = {
        "state": {"a": described(STATE, *SIX), "b": described(GRIPPER, *SIX)},
        "action": {"a": described(ACTIONS, *SIX)},
    }
    (tmp_path / "statistics.json").write_text(json.dumps({"one": record, "two": record}))
    with pytest.raises(RlstatsError, match="--name: one, two"):
        import_stats(tmp_path / "statistics.json", trainer="groot")
    stats = import_stats(
        tmp_path / "statistics.json", trainer="groot", name="two", fields={"state": "state.b+state.a"}
    )
    assert list(stats) == ["action.a", "state"] and stats.origin["formulas"]["state"] == {"preset": "groot"}
    np.testing.assert_array_equal(stats["state"].mean, [*GRIPPER.mean(0), *STATE.mean(0)])


def test_lerobot_gets_a_line_for_each_episode(dataset):
    file = dataset / "meta/episodes_stats.jsonl"
    before = file.read_bytes()
    with pytest.raises(RlstatsError, match="--group-by episode"):
        export_stats(fit(dataset), file, to="lerobot", force=True)
    by_episode = fit(dataset, group_by="episode", exclude_episodes=[1])
    with pytest.raises(RlstatsError, match="never replaced"):
        export_stats(by_episode, dataset / "meta/episodes.jsonl", to="lerobot", force=True)
    assert file.read_bytes() == before
    export_stats(by_episode, file, to="lerobot", force=True)
    for number, (line, episode) in enumerate(zip(file.read_text().splitlines(), EPISODES, strict=True)):
        expected = {
            name: described(x.astype(float).reshape(len(x), *x.shape[1:] or [1]), *SIX[:4])
            | {"count": [len(x)]}
            for name, x in episode.items()
            if number != 1
        }
        assert_same(
            json.loads(line),
            {"episode_index": number, "stats": expected | {"observation.images.top": arm.CAMERA}},
        )
    pooled = import_stats(file, trainer="lerobot")["action"]
    np.testing.assert_allclose(pooled.std, by_episode["action"].std, rtol=1e-12)


@pytest.mark.parametrize(("per", "tolerance"), [("channel", 1e-12), ("element", 0.05)])
def test_lerobot_pools_all_axes_but_the_last(dataset, tmp_path, per, tolerance):
    export_stats(fit(dataset, per=per, quantiles=[0.02, 0.98]), tmp_path / "out.json", to="lerobot")
    entry = loaded(tmp_path / "out.json")["observation.grid"]
    expected = described(STORED["observation.grid"].reshape(-1, 3), *SIX[:4], "q02", "q98")
    assert entry.pop("count") == [len(STORED["action"])] and entry.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(
            entry[key], values, atol=tolerance * 4 if key[0] == "q" else 1e-12, strict=True
        )


def test_openpi_takes_steps_and_formats_of_vectors_refuse_them(relative, tmp_path):
    stats = relative
    export_stats(stats, tmp_path / "out.json", to="openpi", actions="delta")
    back = import_stats(tmp_path / "out.json", trainer="openpi")["actions"]
    np.testing.assert_allclose(back.std, arm.relative_chunks(EPISODES).std(0), atol=1e-12, strict=True)
    assert back.per_step
    for to in ("octo", "act", "robomimic", "d3rlpy"):
        with pytest.raises(RlstatsError, match="without --per-step"):
            export_stats(stats, tmp_path / to, to=to, actions="delta")


def test_openvla_gets_a_key_for_each_group(tmp_path):
    actions, ends = {"wide": ACTIONS, "narrow": ACTIONS[:60, :2]}, np.arange(120) % 30 == 29
    paths = [
        write_hdf5(tmp_path / f"{n}.h5", {"actions": a, "terminals": ends[: len(a)]})
        for n, a in actions.items()
    ]
    stats = fit(paths, group_by="dataset", quantiles=True)
    export_stats(stats, tmp_path / "all.json", to="openvla", columns=":-1")
    export_stats(stats, tmp_path / "one.json", to="openvla", columns=":-1", group="narrow")
    found = loaded(tmp_path / "all.json")
    assert list(found) == list(actions) and loaded(tmp_path / "one.json") == {"narrow": found["narrow"]}
    for name, values in actions.items():
        assert found[name]["action"].pop("mask") == [True] * (values.shape[1] - 1) + [False]
        assert_same(found[name]["action"], described(values, *SIX))
        assert found[name]["num_trajectories"] == len(values) // 30


def test_fields_that_only_groups_have_are_not_left_out_in_silence(tmp_path, caplog):
    paths = [
        write_hdf5(tmp_path / f"{n}.h5", {"observations": ACTIONS, "actions": ACTIONS[:, :n]}) for n in (2, 3)
    ]
    stats = fit(paths, group_by="dataset")
    caplog.clear()
    export_stats(stats, tmp_path / "one.csv", to="csv", group="2")
    assert not caplog.text
    export_stats(stats, tmp_path / "all.csv", to="csv")
    assert "actions: only in the groups" in caplog.text and "--group" in caplog.text


def test_csv_has_the_names_of_columns_and_no_terminal_escapes(tmp_path):
    dataset = arm.write_arm(tmp_path / "arm", EPISODES, ["=\x1b[2Jx", *arm.NAMES[1:]])
    fields = {"a\x1b]0;\x07\x9b": "action[0,8]"}
    export_stats(fit(dataset, keys="action"), tmp_path / "out.csv", to="csv", fields=fields)
    lines = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(line["field"], line["name"]) for line in lines] == [
        (r"a\x1b]0;\x07\x9b", name) for name in (r"'=\x1b[2Jx", "gripper")
    ]


def test_robomimic_keeps_observations_that_are_named_like_actions(tmp_path):
    roles = {"obs/actions": "observation", "obs/action_mask": "observation", "actions": "action"}
    stats = stats_of({"obs/actions": STATE, "obs/action_mask": GRIPPER, "actions": ACTIONS}, roles)
    export_stats(stats, tmp_path / "out.json", to="robomimic")
    observed, acted = loaded(tmp_path / "out.json").values()
    assert (list(observed), list(acted)) == (["actions", "action_mask"], ["actions"])
    np.testing.assert_allclose(observed["actions"]["offset"], [STATE.mean(0)])


def test_groot_is_not_given_one_datasets_fingerprints_for_several(dataset, tmp_path):
    stats = fit([dataset, arm.write_arm(tmp_path / "other", arm.make_episodes((9, 8)))], quantiles=True)
    with pytest.raises(RlstatsError, match="belong to one dataset"):
        export_stats(stats, tmp_path / "out", to="groot")


SWAPPED = ["y", "x", *arm.NAMES[2:]]


@pytest.mark.parametrize(
    ("to", "file"), [("lerobot", "stats.json"), ("groot", "stats.json"), ("lerobot", "episodes_stats.jsonl")]
)
def test_columns_go_into_another_datasets_file_by_name(dataset, tmp_path, to, file):
    other = arm.write_arm(tmp_path / "other", EPISODES[:1], SWAPPED)
    stats = fit(dataset, quantiles=True, episodes=[0], group_by="episode")
    export_stats(stats, other / "meta" / file, to=to, force=True)
    document = loaded(other / "meta" / file)
    for feature, order in {"action": [1, 0, 2], "observation.state": [0, 1, 2, 4, 3]}.items():
        expected = EPISODES[0][feature].max(0)[order].tolist()
        assert document.get("stats", document)[feature]["max"][: len(order)] == expected


def test_columns_that_cannot_be_matched_stop_an_export(dataset, relative, tmp_path):
    swapped = arm.write_arm(tmp_path / "swapped", EPISODES[:1], SWAPPED)
    with pytest.raises(RlstatsError, match="another order"):
        export_stats(relative, swapped, to="groot")
    renamed, stats = (
        arm.write_arm(tmp_path / "renamed", EPISODES[:1], ["a", "b", *arm.NAMES[2:]]),
        fit(dataset),
    )
    for options in ({"output": renamed / "meta/stats.json"}, {"base": renamed / "meta/episodes_stats.jsonl"}):
        with pytest.raises(RlstatsError, match="--column-names"):
            export_stats(stats, **{"output": tmp_path / "out.json", "to": "lerobot"} | options)
    assert not list(tmp_path.glob("**/*stats.json"))

    names = {"action": SWAPPED, "observation.state": [SWAPPED[i] for i in arm.ORDER]}
    inspect(renamed, column_names=names, save=True)
    export_stats(stats, renamed / "meta/stats.json", to="lerobot")
    assert loaded(renamed / "meta/stats.json")["action"]["max"][:2] == stats["action"].max[1::-1].tolist()


def test_names_that_the_fit_was_told_do_not_reorder_its_own_datasets_file(dataset):
    stats = fit(dataset, description={"fields": {"action": {"columns": SWAPPED}}})
    export_stats(stats, dataset / "meta/stats.json", to="lerobot")
    assert loaded(dataset / "meta/stats.json")["action"]["max"] == STORED["action"].max(0).tolist()


def test_groots_fingerprints_follow_the_tag_and_the_state_keys(relative, tmp_path):
    def marks(**options):
        export_stats(relative, file := tmp_path / "relative_stats.json", to="groot", force=True, **options)
        return loaded(file)["__fingerprints__"]

    plain, keyed, droid = marks(), marks(state_keys="hand"), "oxe_droid_relative_eef_relative_joint"
    assert keyed["arm"] == plain["arm"] and keyed["hand"] != plain["hand"]
    assert marks(name="NEW_EMBODIMENT") == plain != marks(name=droid) == marks(name=droid, state_keys="hand")
    with pytest.raises(RlstatsError, match="no relative group 'gripper'"):
        marks(state_keys="gripper")


def test_groot_gets_the_float_features_that_fit_the_dataset(dataset, tmp_path, caplog):
    def export(fields, output=dataset):
        return export_stats(stats_of(fields), output, to="groot", force=True)

    for fields, output, message in [
        ({"action": ACTIONS}, dataset, r"4 columns.*shape \[9\]"),
        ({"other": ACTIONS}, dataset, "none of the dataset's float features"),
        ({"action": STORED["action"]}, dataset / "meta/relative_stats.json", "no relative actions"),
        ({"action": STORED["action"]}, tmp_path / "elsewhere", "belong to one dataset"),
    ]:
        with pytest.raises(RlstatsError, match=message):
            export(fields, output)
    assert export({"action": STORED["action"]}, dataset.rename(tmp_path / "arm.v2")) == {"action": "action"}
    assert "again for observation.state, observation.grid," in caplog.text


def test_groot_finds_a_group_under_its_original_key(dataset, relative):
    modality = loaded(file := dataset / "meta/modality.json")
    modality["action"] |= {
        "twin": {"start": 6, "end": 8, "original_key": "other"},
        "no": {"start": 3, "end": 3},
    }
    modality["action"]["arm"]["original_key"] = "action"
    file.write_text(json.dumps(modality))
    written = export_stats(relative, dataset, to="groot")
    assert written["relative_stats.json: hand"] == "action[0:6] from state hand"
    assert written["relative_stats.json: arm"] == "action[6:8] from state joints"
    assert list(loaded(dataset / "meta/relative_stats.json")) == ["hand", "arm", "__fingerprints__"]


def test_groot_takes_the_stored_values_of_chunks_that_are_not_relative(dataset):
    export_stats(fit(dataset, keys="action", quantiles=True, horizon=2, per_step=True), dataset, to="groot")
    assert loaded(dataset / "meta/stats.json")["action"]["max"] == STORED["action"].max(0).tolist()


def test_lerobot_keeps_the_steps_of_chunks_apart(relative, tmp_path):
    export_stats(relative, tmp_path / "out.json", to="lerobot", actions="delta")
    np.testing.assert_allclose(
        loaded(tmp_path / "out.json")["action"]["max"], arm.relative_chunks(EPISODES).max(0)
    )


def test_lines_for_episodes_are_of_one_dataset_and_keep_those_of_the_base(dataset, tmp_path):
    stats, file = fit(dataset, keys="action", episodes=[0], group_by="episode"), tmp_path / "out.jsonl"
    (base := tmp_path / "base.jsonl").write_text(json.dumps({"stats": {"side": arm.CAMERA}}))
    export_stats(stats, file, to="lerobot", base=base)
    assert list(loaded(file)["stats"]) == ["side", "action"]
    with pytest.raises(RlstatsError, match="of one dataset"):
        export_stats(dataclasses.replace(stats, sources=stats.sources * 2), file, to="lerobot", force=True)
