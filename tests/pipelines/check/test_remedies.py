"""The commands in remedies run as they are printed, and do what they promise."""

import glob
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from cameras.footage import scene, write_filmed
from pipelines.check import teleoperation as made
from pipelines.check.test_lerobot_metadata import DATA, EPISODES, change_column
from rlstats_cli.main import run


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
        one | {"action": one["action"][(np.arange(len(one["time"])) - 5).clip(0)]} for one in EPISODES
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


@pytest.mark.parametrize("taken", [4, 6])
def test_many_files_are_named_and_no_others(taken):
    spoilt = EPISODES[2] | {"action": EPISODES[2]["action"] * np.nan}
    files = sorted(made.write_aloha(Path("my demos"), [spoilt, *EPISODES[1:]]).iterdir())[:taken]
    assert follow(files, "nonfinite") == [("check", 3), ("copy", 0)]
    assert len(rlstats.open("OUT")) == taken - 1


def test_no_copy_is_offered_where_none_can_be_made():
    np.save("rows.npy", rollouts()["observations"])
    assert follow("rows.npy", "nonfinite") == [("inspect", 0)]
    assert follow(write_hdf5(Path("all.h5"), rollouts(nan_at=slice(0, None, 9))), "nonfinite") == [
        ("report", 0)
    ]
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
