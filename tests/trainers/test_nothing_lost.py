"""An export keeps what the file's other readers need, and says what its numbers describe."""

import csv
import json

import numpy as np
import pytest

from builders import joined, make_episodes, write_d4rl
from rlstats import RlstatsError, export_stats, fit, merge
from storage.tables.builders import write_lerobot
from trainers import arm

EPISODES = make_episodes()
ACTIONS = joined(EPISODES, "actions")


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = write_lerobot(tmp_path_factory.mktemp("fitted") / "d", EPISODES, "v3.0")
    return root, fit(root, quantiles=True)


@pytest.fixture
def file(fitted):
    path = fitted[0] / "meta/stats.json"
    path.unlink(missing_ok=True)
    return path


@pytest.mark.parametrize("to", ["lerobot", "groot"])
@pytest.mark.parametrize(
    "text",
    ["{}", "", "null\n", '{"action": {}}', '{"action": {"std": [NaN]}}', '{"__fingerprints__": {"a": "b"}}'],
)
def test_a_placeholder_becomes_a_file_that_lerobot_can_use(fitted, file, to, text):
    file.write_text(text)
    export_stats(fitted[1], file, to=to, force=True)
    document = json.loads(file.read_text())
    assert "__fingerprints__" not in document and document["action"]["count"] == [len(ACTIONS)]
    np.testing.assert_allclose(document["action"]["q50"], np.median(ACTIONS, axis=0), atol=1e-6)


@pytest.mark.parametrize("to", ["lerobot", "groot"])
@pytest.mark.parametrize("episodes", [None, "0:3"])
def test_earlier_quantiles_stay_if_they_are_of_the_same_values(fitted, file, to, episodes):
    export_stats(fitted[1], file, to="lerobot", force=True)
    export_stats(fit(file.parents[1], quantiles=[0.01, 0.99], episodes=episodes), file, to=to, force=True)
    assert ("q50" in json.loads(file.read_text())["action"]) == (episodes is None)


def test_deltas_are_exported_only_on_request_and_with_a_mark(tmp_path):
    arm.write_arm(tmp_path / "d", arm.make_episodes())
    stats = fit(tmp_path / "d", keys=["action", "observation.state"], **arm.RELATIVE)
    for to in ("npz", "csv"):
        with pytest.raises(RlstatsError, match="pass --actions delta"):
            export_stats(stats, tmp_path / f"out.{to}", to=to)
        export_stats(stats, tmp_path / f"out.{to}", to=to, actions="delta")
    with np.load(tmp_path / "out.npz") as arrays, (tmp_path / "out.csv").open() as text:
        mark = arrays["action/derived"].item()
        assert "observation.state/derived" not in arrays
        marks = {line["field"]: line["derived"] for line in csv.DictReader(text)}
    assert marks == {"action": mark, "observation.state": ""}
    assert json.loads(mark)["action"]["delta_from"] == "observation.state"


@pytest.mark.parametrize("file", ["a.h5", "monday/arm/a.h5"])
def test_an_export_does_not_become_data_of_the_folder_that_was_fitted(tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "demos" / file).parent.mkdir(parents=True)
    fit(write_d4rl(data, EPISODES), output="file.json"), fit("demos", output="folder.json")
    for stats in ("folder.json", merge(["folder.json"])):
        for output in ("demos/n.npz", "demos/new/n.npz", "demos/unnamed", data.with_name("n.npz")):
            with pytest.raises(RlstatsError, match="would be read as part of it"):
                export_stats(stats, output, to="npz", force=True)
    export_stats("folder.json", "demos/table.csv", to="csv"), export_stats("folder.json", "n.npz", to="npz")
    assert fit("demos")["actions"].rows == len(ACTIONS)
    assert export_stats("file.json", data.with_name("n.npz"), to="npz")
