import json
import re

import numpy as np
import pytest

import rlstats
from builders import flat_arrays, make_episodes, write_hdf5
from rlstats.errors import UsageError
from rlstats_cli.main import run
from support import SAMPLE_DATA
from trainers import arm


@pytest.fixture
def check(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def command(*words, status=0):
        assert run(["check", *map(str, words)]) == status
        return capsys.readouterr().out

    return command


def test_statuses_and_text(tmp_path, check):
    arrays = flat_arrays(make_episodes())
    arrays["actions"][:, 1] = 0.25
    path = write_hdf5(tmp_path / "d.h5", arrays)
    assert "constant at 0.25 in column 1" in check(path)
    strict = json.loads(check(path, "--strict", "--json", status=3))
    assert (strict["faults"], strict["warnings"], strict["findings"][0]["columns"]) == (0, 1, [1])
    check("absent.h5", status=1)
    check(path, "--max-ratio", "0.5", status=2)


def test_chunks_names_and_suspects_from_the_command_line(tmp_path, check):
    episodes = arm.make_episodes()
    dataset = arm.write_arm(tmp_path / "arm", episodes)
    rlstats.fit(
        dataset, horizon=4, delta_from="observation.state", delta_columns="!*grip*", output="stats.json"
    )
    options = ["--stats", "stats.json", "--horizon", 4, "--delta-from", "observation.state"]
    assert re.search(r"8 +gripper .*!\n", check(dataset, *options, status=3))
    assert "0 faults" in check(dataset, *options, "--delta-columns", "!*grip*")
    episodes[3] = episodes[1] | {"episode_index": np.full(55, 3)}
    again = arm.write_arm(tmp_path / "again", episodes)
    assert "3  duplicated: the same steps as episode 1" in check(again, "--suspects", "list.txt")
    assert json.loads(check(again, "--exclude-episodes", "@list.txt", "--json"))["suspects"] == []


@pytest.mark.parametrize(
    "wrong", [{"stats": {}}, {"row_axes": "2"}, {"max_value": "many"}, {"preset": ["dt"]}, {"group": "a"}]
)
def test_wrong_arguments_from_python_are_explained(wrong):
    with pytest.raises(UsageError):
        rlstats.check(SAMPLE_DATA / "pendulum.hdf5", **wrong)


def test_faults_fit_80_columns_and_names_stay_text(tmp_path, check):
    name, arrays = "infos/[bold]\x1b[2Jx", flat_arrays(make_episodes())
    arrays[name] = np.arange(57.0)
    rlstats.fit(write_hdf5(tmp_path / "old.h5", arrays), output=tmp_path / "stats.json")
    arrays[name][9] = np.nan
    arrays["actions"] *= 57.3
    write_hdf5(tmp_path / "d.h5", arrays)
    text = check("d.h5", "--stats", "stats.json", status=3)
    assert "fault: infos/[bold]\\x1b[2Jx: nonfinite" in text and "\x1b" not in text
    assert "at d.h5: episode 2, step 1, row 9: NaN" in text
    assert "fault: actions: stats-mismatch" in text and "57.30" in text
    assert max(map(len, text.splitlines())) <= 80
    assert text.splitlines()[-1].startswith("2 faults, 1 warning in")
