import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import rlstats
from rlstats_cli.main import run
from support import SAMPLE_DATA

PENDULUM = SAMPLE_DATA / "pendulum.hdf5"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rlstats.fit(PENDULUM, quantiles=True).save("stats.json")
    with h5py.File(PENDULUM) as file:
        return {key: file[key][()].astype(np.float64) for key in ("observations", "actions", "rewards")}


def test_from_a_dataset_to_a_trainer_and_back(data, capsys):
    words = "export stats.json --to openvla --columns 0 --field proprio=observations[2]+rewards -o vla.json"
    assert run(words.split()) == 0
    assert "pendulum/proprio  observations[2] + rewards" in capsys.readouterr().out
    record = json.loads(Path("vla.json").read_text())["pendulum"]
    joined = np.column_stack([data["observations"][:, 2], data["rewards"]])
    assert record["proprio"]["q99"] == np.quantile(joined, 0.99, axis=0).tolist()
    assert record["num_transitions"] == len(joined)
    assert (
        run(["import", "vla.json", "--from", "openvla", "--field", "actions=action", "-o", "back.json"]) == 0
    )
    assert "--preset actions=openvla" in capsys.readouterr().out
    np.testing.assert_allclose(rlstats.Stats.load("back.json")["actions"].std, data["actions"].std(0))


def test_presets_and_parts_reach_the_fields_that_they_name(data, capsys):
    words = "--preset rewards=affine --multiply rewards=10 --add rewards=-5 --preset td3bc --clip obs*=-1,2"
    assert run(f"export stats.json --to npz -o n.npz --json {words}".split()) == 0
    assert json.loads(capsys.readouterr().out)["entries"] == {
        "actions": "actions, as (x - mean) / (std + 1e-3)",
        "observations": "observations, as clip((x - mean) / (std + 1e-3), -1, 2)",
        "rewards": "rewards, as 10 * x - 5",
    }


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("export stats.json --to openpi", 2, "--actions"),
        ("export stats.json --to act --field qpos", 2, "two names"),
        ("export stats.json --to npz --preset sb3 --preset dt", 2, "given twice"),
        ("export stats.json --to npz --eps much", 2, "--eps must be"),
        ("export absent.json --to npz", 1, "absent.json"),
        ("import stats.json --from lerobot", 1, "rlstats export"),
    ],
)
def test_errors_are_one_line_and_leave_nothing(data, capsys, words, status, message):
    assert run([*words.split(), "-o", "out"]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("out").exists()
