import json

import numpy as np

import rlstats
from builders import flat_arrays, make_episodes, write_hdf5
from support import rlstats_command


def test_statuses_and_text(tmp_path):
    arrays = flat_arrays(make_episodes())
    arrays["actions"][:, 1] = 0.25
    path = write_hdf5(tmp_path / "d.h5", arrays)
    assert "constant at 0.25 in column 1" in rlstats_command("check", path).stdout
    strict = json.loads(rlstats_command("check", path, "--strict", "--json", status=3).stdout)
    assert (strict["faults"], strict["warnings"], strict["findings"][0]["columns"]) == (0, 1, [1])
    rlstats_command("check", tmp_path / "absent.h5", status=1)
    rlstats_command("check", path, "--max-ratio", "0.5", status=2)


def test_faults_fit_80_columns_and_names_stay_text(tmp_path):
    name, arrays = "infos/[bold]\x1b[2Jx", flat_arrays(make_episodes())
    arrays[name] = np.arange(57.0)
    rlstats.fit(write_hdf5(tmp_path / "old.h5", arrays), output=tmp_path / "stats.json")
    arrays[name][9] = np.nan
    arrays["actions"] *= 57.3
    write_hdf5(tmp_path / "d.h5", arrays)
    options = {"status": 3, "cwd": tmp_path, "env": {"COLUMNS": "80"}}
    text = rlstats_command("check", "d.h5", "--stats", "stats.json", **options).stdout
    assert "fault: infos/[bold]\\x1b[2Jx: nonfinite" in text and "\x1b" not in text
    assert "at d.h5: episode 2, step 1, row 9: NaN" in text
    assert "fault: actions: stats-mismatch" in text and "57.30" in text
    assert max(map(len, text.splitlines())) <= 80
    assert text.splitlines()[-1].startswith("2 faults, 1 warning in")
