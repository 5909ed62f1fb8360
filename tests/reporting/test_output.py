"""A report harms no data, gives nothing away, and names episodes so that `copy` finds the same ones."""

import shlex
from pathlib import Path

import numpy as np
import pytest

import rlstats
import servers
from builders import (
    flat_arrays,
    write_act,
    write_d4rl,
    write_hdf5,
    write_maniskill,
    write_minari,
    write_robomimic,
)
from memory_location import MemoryLocation
from reporting.pages import AWKWARD_FOLDER, MARKUP, Page, demonstrations, report_on, write_awkward
from rlstats.describe.opening import open_dataset
from rlstats.reporting.cleaning import Paths, episode_names, list_keys
from support import rlstats_command, rlstats_here


def test_nothing_is_replaced_unasked_and_an_input_never(tmp_path):
    folder, listed = write_act(tmp_path / "robot", demonstrations(3)), tmp_path / "drop.txt"
    listed.write_text("1\n")
    rlstats.fit(folder, output=tmp_path / "stats.json")
    options = {"stats": tmp_path / "stats.json", "exclude_episodes": f"@{listed}"}
    rlstats.report(folder, folder / "report.html", **options)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(rlstats.RlstatsError, match="already exists"):
        rlstats.report(folder, folder / "report.html")
    for output in (folder / "episode_0.hdf5", folder, listed, tmp_path / "stats.json"):
        with pytest.raises(rlstats.RlstatsError, match="never replaced"):
            rlstats.report(folder, output, force=True, **options)
    (tmp_path / "other/kept").mkdir(parents=True)
    with pytest.raises(rlstats.RlstatsError, match="does not delete"):
        rlstats.report(folder, tmp_path / "other", force=True)
    rlstats.report(folder, folder / "report.html", force=True, workers=1, **options)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
    command = Page(folder / "report.html").data["cleanUp"]["command"]["start"]
    assert command.startswith("rlstats copy ../robot -o ../robot-clean ")


def test_names_stay_text(tmp_path):
    page = report_on(write_awkward(tmp_path), tmp_path)
    assert MARKUP in page.text and page.data["signals"][1]["labels"][0].startswith("</script>")
    assert not [tag for tag, _ in page.tags if tag == "img"]
    assert sum(tag == "script" and "id" not in attributes for tag, attributes in page.tags) == 1
    words = shlex.split(page.data["cleanUp"]["command"]["start"])
    assert words[:4] == ["rlstats", "copy", f"./{AWKWARD_FOLDER}", "-o"]
    assert str(tmp_path) not in page.html


def test_a_remote_dataset_leaves_no_secret(tmp_path, monkeypatch):
    episodes = demonstrations(6)
    episodes[1]["actions"][3] = float("nan")
    path = write_d4rl(tmp_path / "d.hdf5", episodes)
    with servers.WebServer(tmp_path) as server:
        for name, value in servers.sealed_environment(tmp_path, server.url).items():
            monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
        page = report_on(
            f"http://someone:hunter-2@{servers.HOST}:{server.port}/d.hdf5?token=open-sesame", tmp_path
        )
    assert f"rlstats check {server.url}/d.hdf5" in page.text.replace("'", "")
    assert "hunter-2" not in page.html and "open-sesame" not in page.html
    assert page.data["cleanUp"]["command"]["start"] == f"rlstats copy {server.url}/d.hdf5 -o d-clean.hdf5"
    assert page.details == report_on(path, tmp_path).details


def _with_a_gap(folder, episodes):
    (write_act(folder / "robot", episodes) / "episode_1.hdf5").unlink()
    return folder / "robot"


def _from_one_with_commas(folder, episodes):
    for number, file in enumerate(sorted(write_act(folder / "robot", episodes).iterdir()), 1):
        file.rename(file.with_name(f"take, {number}.hdf5"))
    return folder / "robot"


@pytest.mark.parametrize(
    ("write", "key"),
    [
        (lambda folder, episodes: write_d4rl(folder / "d.hdf5", episodes), "1"),
        (_with_a_gap, "episode_2.hdf5"),
        (_from_one_with_commas, "1"),
        (lambda folder, episodes: [write_act(folder / name, episodes) for name in "ab"], "a/episode_1.hdf5"),
        (lambda folder, episodes: [write_d4rl(folder / f"{name}.h5", episodes) for name in "ab"], "1"),
        (lambda folder, episodes: write_robomimic(folder / "lift.hdf5", episodes), "data/demo_1"),
    ],
)
def test_each_key_means_its_own_episode(write, key, tmp_path):
    source = write(tmp_path, demonstrations(3))
    page, dataset = report_on(source, tmp_path), rlstats.open(source)
    assert page.data["episodes"][1][2] == key and str(tmp_path) not in page.html
    for number, _, own, *_ in page.data["episodes"]:
        (tmp_path / "list.txt").write_text("\n".join([*page.data["cleanUp"]["preamble"], own]))
        assert [one.number for one in dataset.select(f"@{tmp_path}/list.txt")] == [number]


@pytest.mark.parametrize(
    ("files", "names", "keys"),
    [
        ("a/x.h5 a/y.h5", "x.h5 y.h5", "x.h5 y.h5"),
        ("a/b/c/x.h5 a/b/y.h5", "c/x.h5 y.h5", "c/x.h5 y.h5"),
        ("a/x.h5 b/x.h5", "a/x.h5 b/x.h5", "a/x.h5 b/x.h5"),
        ("a/a/x.h5 a/x.h5", "a/x.h5 x.h5", "0 1"),
        ("episode other", "episode other", "0 1"),  # A list would begin with a heading.
        ("1e-3 other", "1e-3 other", "0 1"),
        ("take,1.h5 take,2.h5", "take,1.h5 take,2.h5", "positions= 0 1"),
        ("take,0.h5 take,2.h5", "take,0.h5 take,2.h5", "positions= 0 1"),
    ],
)
def test_a_list_has_names_unless_one_could_be_misread(tmp_path, files, names, keys):
    paths = [tmp_path / name for name in files.split()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_hdf5(path, {"observations/qpos": np.eye(3), "action": np.eye(3)})
    with open_dataset(paths) as dataset:
        found = episode_names(dataset, np.arange(2))
        preamble, own = list_keys(dataset, np.arange(2), found)
    assert (found, preamble + own) == (names.split(), keys.split())


@pytest.mark.parametrize(
    ("write", "output"),
    [
        (lambda episodes: np.savez("d.npz", **flat_arrays(episodes)) or "d.npz", "d-clean"),
        (lambda episodes: write_d4rl("é.h5", episodes), "data-clean.h5"),
        (lambda episodes: write_act("robot", episodes) / "episode_1.hdf5", "episode_1-clean"),
        (lambda episodes: write_minari("m", episodes) / "data/main_data.hdf5", "main_data-clean"),
    ],
)
def test_the_command_names_an_output_that_can_be_written(write, output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = report_on(write(demonstrations(2)), tmp_path)
    rlstats_here(*shlex.split(page.data["cleanUp"]["command"]["start"])[1:])
    assert len(rlstats.open(output)) == len(page.data["episodes"])


@pytest.mark.parametrize("relative", ["b.h5", "said.json"])
def test_every_path_of_the_command_leads_from_one_folder(relative, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    Path("said.json").write_text('{"format": "rlstats-description", "version": 1, "fps": 5}')
    a, b, said = (name if name == relative else tmp_path / name for name in ("a.h5", "b.h5", "said.json"))
    sources = [write_d4rl(path, demonstrations(count)) for path, count in ((a, 1), (b, 2))]
    page = report_on(sources, tmp_path / "out", description=said, anonymous=True, keep_steps={1: (40, 50)})
    offer = page.data["cleanUp"]
    assert (
        offer["command"]["start"]
        == "rlstats copy a.h5 b.h5 -o a-clean.h5 --anonymous --description said.json"
    )
    assert (offer["where"], offer["ranges"]) == ("in the folder where the report was made", {"1": [40, 50]})
    assert "a.h5, b.h5 · rlstats report" in page.text


def test_the_paths_of_a_report_in_a_bucket_lead_from_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_dataset(write_d4rl(tmp_path / "d.h5", demonstrations(1))) as dataset:
        paths = Paths(dataset, MemoryLocation("r.html", {}), ["/d.json", f"{tmp_path.parent}/s.json"])
    assert paths.shorten([f"{tmp_path}/d.h5 /d.json"]) == ["d.h5 /d.json"] and "was made" in paths.where


def test_the_command_reads_the_dataset_as_the_report_did(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_d4rl(tmp_path / "d.hdf5", demonstrations(4))
    page = report_on(
        "d.hdf5", tmp_path, episode_ends="terminals+timeouts", exclude_episodes=[1], trim_idle=True
    )
    assert page.data["cleanUp"]["command"]["start"] == (
        "rlstats copy d.hdf5 -o d-clean.hdf5 --trim-idle --episodes '0,2:4 of 4' "
        "--episode-ends terminals+timeouts"
    )
    write_maniskill(tmp_path / "m.h5", demonstrations(4))
    assert "--to robomimic" in report_on("m.h5", tmp_path).data["cleanUp"]["command"]["start"]
    command = report_on(demonstrations(4), tmp_path).data["cleanUp"]["command"]
    assert command["start"].startswith("rlstats.copy(data, 'data-clean") and command["end"] == ")"


def test_ranks_write_the_same_page(tmp_path):
    folder = write_act(tmp_path / "robot", demonstrations(6))
    rlstats_command("report", folder, "-o", tmp_path / "ranks.html", ranks=2)
    assert Page(tmp_path / "ranks.html").html == report_on(folder, tmp_path).html
