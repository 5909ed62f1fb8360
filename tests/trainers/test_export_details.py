"""What an export reports and warns of, and the numbers at the edges of its rules."""

import dataclasses
import json

import numpy as np
import pytest

from rlstats import RlstatsError, Stats, export_stats
from rlstats.files.places import locate
from rlstats.formats.stats import SourceRecord
from rlstats.trainers.fields import assemble, with_role
from rlstats.trainers.groot import main_file
from rlstats.trainers.lerobot import is_statistics_file, stored_features
from stats.fitted import fitted, stats_of
from trainers.robot import ACTIONS, REWARDS, STATE, described, flat, nested

MOMENTS = ("mean", "std", "min", "max")
ENTRY = described(STATE, *MOMENTS) | {"count": [120]}


@pytest.fixture
def exported(tmp_path):
    def export(stats, to, **options):
        export_stats(stats, tmp_path / "out", to=to, force=True, **options)
        return json.loads((tmp_path / "out").read_text())

    return export


def dataset(folder, info=None, **files):
    """Write a folder of metadata, and return its record."""
    (folder / "meta").mkdir(parents=True)
    for name, document in {"info.json": info or {}, **files}.items():
        (folder / "meta" / name).write_text(json.dumps(document))
    return SourceRecord(str(folder), 1, "f")


@pytest.mark.parametrize(
    ("selection", "warns"),
    [
        ({}, True),
        ({"horizon": 5}, False),
        ({"horizon": 5, "tail": "repeat"}, False),
        ({"horizon": 5, "tail": "drop"}, True),
        ({"transform": "own"}, False),
    ],
)
def test_openpi_is_warned_of_actions_that_its_script_would_count_otherwise(
    exported, caplog, selection, warns
):
    exported(flat(selection=selection), "openpi", actions="absolute")
    assert ["--tail repeat" in message for message in caplog.messages] == [True] * warns


def test_octo_is_told_which_fields_could_be_its_missing_proprio(exported, caplog):
    assert "proprio" in exported(flat(), "octo") and not caplog.text
    assert "proprio" not in exported(nested(), "octo") and "obs/position, obs/gripper" in caplog.text


def test_joined_fields_keep_a_type_that_they_share_and_a_chunk_of_one_step():
    stats = stats_of({"a": np.float32(STATE), "b": np.float32(ACTIONS), "c": REWARDS})
    assert [assemble(stats, "x", source).dtype for source in ("a+b", "a+c")] == ["float32", None]
    cut = assemble(Stats({"a": fitted(STATE[:, None], per_step=True)}), "x", "a[1:3]")
    np.testing.assert_array_equal(cut.max, STATE.max(0)[None, 1:3], strict=True)


def test_robomimic_takes_the_prefix_off_its_observations(tmp_path):
    stats = stats_of({"obs/arm": STATE, "grip": STATE}, {"grip": "observation"})
    assert list(export_stats(stats, tmp_path / "out", to="robomimic")) == ["arm", "grip"]
    both = stats_of({"obs/grip": STATE, "grip": STATE}, {"grip": "observation"})
    with pytest.raises(RlstatsError, match="two observations have the key 'grip'"):
        export_stats(both, tmp_path / "both", to="robomimic")


def test_d3rlpy_scales_observations_of_any_type_and_needs_no_rewards(exported):
    stats = stats_of({"observations": np.arange(9), "actions": ACTIONS})
    found = exported(stats, "d3rlpy", preset={"actions": "minmax"})
    assert list(found) == ["observation_scaler", "action_scaler"]


def test_d3rlpys_bounds_are_the_very_extremes(exported):
    random = np.random.default_rng(0)
    low, high = random.uniform(-1e-3, 1e-3, 50), random.uniform(1, 9, 50)
    found = exported(stats_of({"observations": STATE, "actions": [low, high]}), "d3rlpy")
    assert found["action_scaler"]["params"] == {"minimum": low.tolist(), "maximum": high.tolist()}


def test_lerobot_gets_only_the_quantiles_that_it_has_names_for(exported):
    found = exported(Stats({"x": fitted(STATE, levels=(0, 0.015, 0.99, 1))}), "lerobot")
    assert found["x"].keys() == {*MOMENTS, "count", "q00", "q99"}


def test_lerobots_name_for_a_main_field_displaces_no_other_field(exported):
    found = exported(
        stats_of({"action": STATE, "torque": ACTIONS}, {"action": "other", "torque": "action"}), "lerobot"
    )
    assert [found[name]["max"] for name in found] == [STATE.max(0).tolist(), ACTIONS.max(0).tolist()]


@pytest.mark.parametrize(("now", "then", "stays"), [(0, 0, True), (1, 1 + 1e-7, True), (1, 1 + 1e-5, False)])
def test_a_constant_is_the_same_up_to_the_rounding_of_float32(exported, tmp_path, now, then, stays):
    (base := tmp_path / "base").write_text(json.dumps({"x": described(np.array([[then]]), *MOMENTS, "q20")}))
    assert ("q20" in exported(stats_of({"x": [[now]]}), "lerobot", base=base)["x"]) == stays


@pytest.mark.parametrize(
    ("files", "kept"),
    [
        ({}, []),
        ({"stats.json": {"top": ENTRY, "x": ENTRY}}, ["top"]),
        ({"stats.json": {"top": ENTRY}, "episodes_stats.jsonl": {"stats": {"side": ENTRY}}}, ["top"]),
    ],
)
def test_lerobot_keeps_and_reports_the_entries_of_the_datasets_first_file(tmp_path, caplog, files, kept):
    stats = stats_of({"x": STATE}, sources=(dataset(tmp_path / "set", **files),))
    written = export_stats(stats, tmp_path / "out", to="lerobot")
    assert written == {"x": "x"} | dict.fromkeys(kept, "kept from the dataset")
    assert ("has no stats.json" in caplog.text) == (not files)
    stored = stored_features(locate(tmp_path / "set/meta"), ["top", "absent"])
    assert [list(one) for one in stored] == [["top"], []][: len(files)]


def test_a_few_blank_lines_are_a_placeholder(exported, tmp_path):
    (base := tmp_path / "base").write_text(" \n" * 7)
    assert list(exported(stats_of({"x": STATE}), "lerobot", base=base)) == ["x"]


@pytest.mark.parametrize(("version", "marks"), [("v2.1", {"a": "0"}), ("v3.0", None)])
def test_of_several_datasets_the_first_decides_on_groots_fingerprints(exported, tmp_path, version, marks):
    sources = tuple(
        dataset(tmp_path / n, {"codebase_version": one}, **{"stats.json": {"__fingerprints__": {"a": n}}})
        for n, one in (("0", version), ("1", "v2.1"))
    )
    assert exported(stats_of({"x": STATE}, sources=sources), "lerobot").get("__fingerprints__") == marks


@pytest.mark.parametrize("lines", [1, 3])
def test_lines_and_features_that_a_fit_left_out_are_reported(tmp_path, caplog, lines):
    own = stats_of({"x": STATE}, selection={"group_by": "episode"})
    (base := tmp_path / "a.jsonl").write_text(
        f"{json.dumps({'stats': {'top': ENTRY, 'x': ENTRY}})}\n" * lines
    )
    written = export_stats(
        dataclasses.replace(own, groups={"0": own}), tmp_path / "b.jsonl", to="lerobot", base=base
    )
    assert written == {"x": "x", "top": "kept from the dataset"}
    assert [message[:10] for message in caplog.messages] == ["2 episodes"] * (lines == 3)


def test_groot_takes_a_feature_without_axes_and_no_steps_without_their_stored_values(tmp_path):
    shapes = {"gain": [], "action": [4]}
    dataset(
        tmp_path, {"features": {name: {"dtype": "float32", "shape": one} for name, one in shapes.items()}}
    )
    stats = Stats({"gain": fitted(REWARDS), "action": fitted(ACTIONS.reshape(-1, 2, 4), per_step=True)})
    assert export_stats(stats, tmp_path, to="groot") == {"gain": "gain"}


def test_a_usual_name_gives_a_role_only_to_a_field_that_has_none():
    stats = stats_of({"state": STATE, "obs": STATE}, {"state": "action"})
    assert [with_role(stats, role) for role in ("observation", "action")] == [["obs"], ["state"]]


def test_robomimic_gets_an_axis_for_an_observation_of_one_number(exported):
    found = exported(stats_of({"obs/grip": [1.0, 3.0]}), "robomimic")
    assert found["obs_normalization_stats"]["grip"]["offset"] == [[2]]


def test_openvla_names_the_record_of_one_group_after_it(exported):
    assert list(exported(flat(selection={"group": "kitchen"}), "openvla", columns="0:3")) == ["kitchen"]


def test_groots_output_is_a_file_only_if_it_has_a_suffix_and_is_no_folder(tmp_path):
    (tmp_path / "v1.0").mkdir()
    found = [main_file(locate(tmp_path / name)).local for name in ("own.json", "new", "v1.0")]
    assert found == [tmp_path / name for name in ("own.json", "new/stats.json", "v1.0/stats.json")]


def test_a_file_is_a_datasets_statistics_only_beside_its_info(tmp_path):
    dataset(tmp_path)
    names = "meta/stats.json", "meta/other.json", "stats.json", "meta/info.json/stats.json"
    assert [is_statistics_file(locate(tmp_path / n), "lerobot") for n in names] == [True, False, False, False]


def test_a_damaged_entry_that_would_stay_names_its_file(exported, tmp_path):
    source = dataset(tmp_path / "set", **{"stats.json": {"top": {"mean": "text"}}})
    with pytest.raises(RlstatsError, match=r"the dataset's stats\.json"):
        exported(stats_of({"x": STATE}, sources=(source,)), "lerobot")


def test_a_field_of_one_number_is_a_vector_of_one(exported):
    assert exported(stats_of({"action": [1.0, 3.0]}), "octo")["action"]["mean"] == [2]
