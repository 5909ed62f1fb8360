"""The commands in remedies run as they are printed, and do what they promise."""

import glob
import json
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import rlstats
from builders import make_episodes, write_act, write_hdf5, write_minari, write_zarr
from cameras.footage import scene, write_filmed
from pipelines.check import teleoperation as made
from pipelines.check.test_lerobot_metadata import DATA, EPISODES, change_column
from pipelines.check.test_rules import PERIODS, circling
from pipelines.check.test_suspects import smooth_episodes, write_flat
from rlstats.storage.memory import in_memory
from rlstats_cli.main import run
from storage.tables.builders import edit_json


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(dataset, kind, **options):
    """Run the commands of the first finding of a kind, and return each one's name and exit status."""
    remedy = next(one.remedy for one in rlstats.check(dataset, **options).findings if one.kind == kind)
    commands = [shlex.split(command) for command in re.findall("`rlstats ([^`]+)`", remedy)]
    expanded = ([path for word in own for path in sorted(glob.glob(word)) or [word]] for own in commands)
    return [(words[0], run(words)) for words in expanded]


def rollouts(rows=600, nan_at=slice(70, 71)):
    random = np.random.default_rng(0)
    arrays = {"observations": random.normal(size=(rows, 4)), "actions": random.normal(size=(rows, 2))}
    arrays["observations"][nan_at, 1] = np.nan
    flags = {"terminals": np.zeros(rows, bool), "timeouts": np.arange(rows) % 50 == 49}
    return arrays | flags | {"rewards": random.normal(size=rows)}


@pytest.mark.parametrize("layout", made.WRITERS)
def test_actions_that_are_late_in_all_episodes_are_moved_a_step_at_a_time(layout):
    episodes = [
        one | {"action": one["action"][(np.arange(len(one["time"])) - 5).clip(0)]} for one in EPISODES[:3]
    ]
    made.WRITERS[layout](Path("d"), episodes)
    assert follow("d", "lag") == follow("OUT", "lag") == [("inspect", 0), ("copy", 0)]
    assert rlstats.check("OUT-2").findings == ()
    for original, copied in zip(rlstats.open("d"), rlstats.open("OUT-2"), strict=True):
        for name in original:
            if name.startswith(("action", "reward", "obs")):
                due = original[name][:-2] if name.startswith("obs") else original[name][2:]
                np.testing.assert_array_equal(copied[name], due)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_videos_that_no_timestamp_fits_are_left_out(version):
    root = write_filmed(Path("d"), [scene(6, seed, 16) for seed in range(3)], version)
    for file in (root / "data").glob("*/*"):
        change_column(file, "timestamp", lambda x, _: 2 * x)
    assert follow(root, "metadata") == [("copy", 0)]
    assert rlstats.check("OUT").findings == ()


@pytest.mark.parametrize("column", ["timestamp", "task_index"])
def test_a_column_that_is_wrong_in_every_episode_is_written_anew(column):
    made.write_lerobot(Path("d"), EPISODES)
    change_column(Path("d", DATA), column, lambda x, _: 1.1 * x + 7)
    assert follow("d", "metadata") == [("copy", 0)]
    after = rlstats.check("OUT")
    assert (after.episodes, after.findings) == (len(EPISODES), ())


@pytest.mark.parametrize("taken", [4, 5])
def test_many_files_are_named_and_no_others(taken):
    episodes = make_episodes([5] * 5)
    episodes[0]["actions"][1] = np.nan
    files = sorted(write_act(Path("my demos"), episodes).iterdir())[:taken]
    assert ("*.hdf5 " in rlstats.check(files).findings[0].remedy) == (taken == 5)
    assert follow(files, "nonfinite") == [("check", 3), ("copy", 0)]
    assert len(rlstats.open("OUT")) == taken - 1


def test_no_copy_is_offered_where_none_can_be_made():
    np.save("rows.npy", rollouts()["observations"])
    assert follow("rows.npy", "nonfinite") == [("inspect", 0)]
    assert follow(write_hdf5(Path("all.h5"), rollouts(nan_at=slice(0, None, 9))), "nonfinite") == [
        ("report", 0)
    ]
    assert follow("all.h5", "nonfinite", suspects="all.txt") == [("report", 0)]
    Path("both").mkdir()
    Path("both/b.h5").write_bytes(write_hdf5(Path("both/a.h5"), rollouts()).read_bytes()[:2500])
    assert follow("both", "nonfinite") == []


def test_an_unfinished_episode_is_left_out():
    arrays = rollouts(620, slice(0))
    assert follow(write_hdf5(Path("d.h5"), arrays), "unfinished-episode") == [("copy", 0)]
    kept = np.concatenate([episode["actions"] for episode in rlstats.open("OUT")])
    np.testing.assert_array_equal(kept, arrays["actions"][:600])


def test_new_statistics_get_a_name_that_is_free():
    arrays = rollouts(nan_at=slice(0))
    rlstats.fit(arrays).save("new-stats.json")
    arrays["actions"] *= 50
    assert follow(write_hdf5(Path("d.h5"), arrays), "stats-mismatch", stats="new-stats.json") == [("fit", 0)]
    assert rlstats.check("d.h5", stats="new-stats-2.json").findings == ()


def test_a_list_of_suspects_is_used_if_it_is_written_and_else_never_replaced():
    path = write_hdf5(Path("d.h5"), rollouts())
    assert "--task" not in rlstats.check(path).findings[0].remedy
    assert follow(path, "nonfinite", suspects="suspects.txt") == [("copy", 0)]
    assert follow(path, "nonfinite") == [("check", 3), ("copy", 0)]
    assert len(rlstats.open("OUT")) == len(rlstats.open("OUT-2")) == 11 and Path("suspects-2.txt").exists()


def with_a_dangling_link():
    with h5py.File(write_hdf5(Path("d"), rollouts(nan_at=slice(0))), "a") as file:
        file["infos/it's gone"] = h5py.ExternalLink("gone.h5", "/x")


def with_stale_metadata():
    zarr.consolidate_metadata(
        write_zarr(Path("d"), rollouts(nan_at=slice(0)) | {"rewards": np.arange(601.0)})
    )
    zarr.open_array("d/rewards").resize((600,))


def with_next_observations(wrong):
    arrays = rollouts(nan_at=slice(0))
    following = np.roll(arrays["observations"], -1, axis=0)
    following[wrong] += 1
    write_hdf5(Path("d"), arrays | {"next_observations": following})


@pytest.mark.parametrize(
    ("kind", "write", "command"),
    [
        ("unreadable-field", with_a_dangling_link, "copy"),
        ("storage", with_stale_metadata, "copy"),
        ("next-observation", lambda: with_next_observations(slice(301)), "copy"),
        ("next-observation", lambda: with_next_observations([120]), "inspect"),
        ("reset-offset", lambda: write_flat(Path("d"), smooth_episodes(6), 1), "inspect"),
        ("reset-offset", lambda: write_flat(Path("d"), smooth_episodes(6), -1), "inspect"),
    ],
)
def test_a_copy_or_a_saved_rule_mends_it(kind, write, command):
    write()
    assert follow("d", kind) == [(command, 0)]
    after = rlstats.check("OUT" if command == "copy" else "d")
    assert after.faults == 0 and kind not in {one.kind for one in after.findings}


def test_datasets_are_joined_in_one_order_of_columns():
    paths = [made.write_lerobot(Path(name), [episode]) for name, episode in zip("ab", EPISODES, strict=False)]
    for path, names in zip(paths, ("uvwxyz", "vuwxyz"), strict=True):
        features = json.loads((path / "meta/info.json").read_text())["features"]
        features["action"]["names"] = list(names)
        edit_json(path / "meta/info.json", features=features)
    assert follow(paths, "column-order") == [("copy", 0)]
    assert rlstats.check("OUT").faults == 0


@pytest.mark.parametrize("options", [{}, {"columns": "0"}])
def test_a_normalized_copy_is_restored(options):
    arrays = rollouts(nan_at=slice(0))
    stats = rlstats.fit(
        path := write_hdf5(Path("d.h5"), arrays | {"observations": arrays["observations"] + 9})
    )
    rlstats.apply(path, stats=stats, output="normalized.h5", **options)
    assert follow("normalized.h5", "stats-mismatch", stats=stats) == [("apply", 0)]
    assert rlstats.check("OUT", stats=stats).findings == ()


def test_what_no_command_can_mend_gets_none_that_would_fail():
    with h5py.File(write_hdf5(Path("rows.h5"), {"x": np.arange(9.0)}), "a") as file:
        file["gone"] = h5py.ExternalLink("gone.h5", "/x")
    assert follow("rows.h5", "unreadable-field") == []
    episodes = circling(3, PERIODS, leads=dict.fromkeys(range(3), -2))
    with_final_rows = [
        one | {"actions": one["actions"][:-1], "rewards": np.arange(99) // 98} for one in episodes
    ]
    assert follow(write_minari(Path("m"), with_final_rows), "lag") == [("report", 0)]
    episodes = make_episodes([5])
    episodes[0]["next_observations"] = episodes[0]["observations"][[1, 2, 0, 4, 5]]
    episodes[0]["observations"] = episodes[0]["observations"][:-1]
    path = write_hdf5(Path("r.h5"), {f"data/demo_0/{name}": x for name, x in episodes[0].items()})
    assert follow(path, "next-observation") == []


@pytest.mark.parametrize("told", [[], ["horizon", "stride", "tail", "delta_from"]])
def test_a_new_fit_has_the_chunks_of_the_check_or_of_its_statistics(told):
    chunks = {"horizon": 3, "stride": 2, "per_step": True, "tail": "drop", "delta_from": "observations[1:3]"}
    arrays = rollouts(200, slice(0))
    stats = rlstats.fit(write_hdf5(Path("old.h5"), arrays), **chunks)
    write_hdf5(Path("d.h5"), arrays | {"actions": 5 * arrays["actions"] + 9})
    assert follow("d.h5", "stats-mismatch", stats=stats, **{key: chunks[key] for key in told}) == [("fit", 0)]
    found, due = rlstats.Stats.load("new-stats.json")["actions"], rlstats.fit("d.h5", **chunks)["actions"]
    assert (found.derivation, found.mean.tolist()) == (due.derivation, due.mean.tolist())


@pytest.mark.parametrize("options", [{"keys": "my extra"}, {"keys": "*a*", "exclude": "observations"}])
def test_the_suspects_are_those_of_the_fields_that_were_checked(options):
    write_hdf5(Path("d.h5"), rollouts(200) | {"my extra": rollouts(200, slice(170, 171))["observations"]})
    assert follow("d.h5", "nonfinite", **options) == [("check", 3), ("copy", 0)]
    kept = np.concatenate([episode["rewards"] for episode in rlstats.open("OUT")])
    np.testing.assert_array_equal(kept, rollouts(200)["rewards"][:150])


def test_a_new_fit_leaves_out_chunks_that_this_data_cannot_give():
    arrays = rollouts(200, slice(0))
    stats = rlstats.fit(arrays | {"target": arrays["actions"] + 1}, delta_from="target")
    assert follow(write_hdf5(Path("d.h5"), arrays), "stats-missing", stats=stats) == [("fit", 0)]


@pytest.mark.parametrize(
    ("count", "kind", "is_pattern"),
    [(3, "nonfinite", False), (4, "nonfinite", True), (4, "unfinished-episode", False)],
)
def test_over_three_files_are_a_pattern_unless_positions_depend_on_their_order(count, kind, is_pattern):
    files = [write_hdf5(Path(f"{number}.h5"), rollouts(110 + number)) for number in range(count)]
    remedy = next(one.remedy for one in rlstats.check(files).findings if one.kind == kind)
    assert (" *.h5 " in remedy, " 0.h5 1.h5 2.h5 " in remedy) == (is_pattern, not is_pattern)


def test_a_command_names_no_dataset_if_one_of_them_is_in_memory(tmp_path):
    random = np.random.default_rng(0)
    stored, held = ({"observations": random.random((20, 3)), "actions": random.random((20, 2))} for _ in "ab")
    held["observations"][3, 1] = np.nan
    report = rlstats.check([write_hdf5(tmp_path / "d.h5", stored), in_memory(held)])
    (remedy,) = [one.remedy for one in report.findings if one.kind == "nonfinite"]
    assert "DATASET" in remedy and "d.h5" not in remedy
