"""Metadata from which LeRobot would train wrongly."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlstats
from builders import make_episodes
from cameras.footage import TOP, scene, video_of, write_filmed, write_video
from pipelines.check import teleoperation as made
from rlstats_cli.main import run
from storage.tables.builders import edit_json, write_lerobot

DATA, LIST = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
EPISODES = made.record(made.ROBOTS["lerobot"], 6, 0, speed=2)


def rewrite(path, change):
    pq.write_table(change(pq.read_table(path)), path)


def change_column(path, name, change):
    def changed(table):
        values = table[name].to_numpy()
        own = change(values, table["episode_index"].to_numpy()).astype(values.dtype)
        return table.set_column(table.schema.get_field_index(name), name, [own])

    rewrite(path, changed)


def stale(root):
    entry = json.loads((root / "meta/stats.json").read_text())["observation.state"]
    entry |= {"mean": list(np.add(entry["mean"], np.multiply(entry["std"], 0.3))), "count": [99]}
    edit_json(root / "meta/stats.json", **{"observation.state": entry})


DAMAGE = {
    "not the number of its row": lambda root: change_column(root / DATA, "index", lambda x, _: x + 5),
    "row 0 is episode 5": lambda root: rewrite(root / LIST, lambda table: table.take([5, 4, 3, 2, 1, 0])),
    "pandas index": lambda root: rewrite(root / "meta/tasks.parquet", pa.Table.replace_schema_metadata),
    "index of its texts": lambda root: rewrite(
        root / "meta/tasks.parquet",
        lambda table: table.replace_schema_metadata({"pandas": '{"index_columns": ["task_index"]}'}),
    ),
    "task i in row i": lambda root: rewrite(root / "meta/tasks.parquet", lambda table: table.take([1, 0])),
    "stats.json is empty": lambda root: (root / "meta/stats.json").write_text("{}"),
    "It counts 99 of": stale,
}


@pytest.mark.parametrize("words", DAMAGE)
def test_each_fault_is_named_and_its_remedy_mends_it(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    root = made.write_lerobot(tmp_path / "d", EPISODES)
    DAMAGE[words](root)
    report = rlstats.check(root)
    (finding,) = report.findings
    assert (finding.severity, finding.kind, report.suspects) == ("fault", "metadata", ())
    assert words in finding.message
    assert run(shlex.split(re.search("`rlstats (.+)`", finding.remedy)[1])) == 0
    assert rlstats.check("OUT").findings == ()


def test_a_task_that_is_not_listed(tmp_path):
    root = made.write_lerobot(tmp_path / "d", EPISODES)
    change_column(root / DATA, "task_index", lambda x, episode: x + 7 * (episode == 4))
    (suspect,) = rlstats.check(root).suspects
    assert (suspect.episode, suspect.reasons) == (4, ("metadata",))
    assert suspect.details[0].startswith("task_index names a task")
    assert rlstats.check(root, exclude_episodes="4").findings == ()


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_timestamps_beyond_the_tolerance(tmp_path, version):
    root = write_filmed(tmp_path / "d", [scene(6, seed, 16) for seed in range(3)], version)
    for file in (root / "data").glob("*/*"):
        change_column(file, "timestamp", lambda x, episode: x + np.choose(episode, [0, 1e-3, 5e-5]))
    (finding,) = (one for one in rlstats.check(root).findings if one.severity == "fault")
    assert (finding.field, finding.episodes) == ("timestamp", (1,))


def test_a_copy_mends_timestamps_that_are_all_a_little_late(tmp_path):
    root = write_filmed(tmp_path / "d", [scene(6, seed, 16) for seed in range(2)], "v3.0")
    change_column(root / DATA, "timestamp", lambda x, _: x + 1e-3)
    (fault,) = (one for one in rlstats.check(root).findings if one.severity == "fault")
    assert "--exclude" not in fault.remedy and "--allow-loss" not in fault.remedy
    rlstats.copy(root, tmp_path / "copy", task="pick")
    assert rlstats.check(tmp_path / "copy", images=True).faults == 0


def test_episodes_that_claim_the_same_frames(tmp_path):
    root = write_filmed(tmp_path / "d", [scene(6, seed, 16) for seed in range(4)], "v3.0")
    change_column(root / LIST, f"videos/{TOP}/from_timestamp", lambda x, episode: x - 2 / 30 * (episode == 3))
    (finding,) = (one for one in rlstats.check(root).findings if one.kind == "metadata")
    assert (finding.field, finding.episodes) == (TOP, (2, 3))
    assert finding.message.startswith("Episodes 2 and 3 ")


def test_small_videos_are_searched_unasked(tmp_path):
    films = [scene(24, seed, 16) for seed in range(8)]
    films[2][10:18] = films[2][10]
    root = write_filmed(tmp_path / "d", films)
    write_video(video_of(root, 5), films[5][:-4])
    report = rlstats.check(root)
    assert {one.episode: one.steps for one in report.suspects} == {2: ((10, 18),), 5: ()}
    assert {one.kind for one in report.findings} == {"camera-frozen", "camera-frames"}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    random, time = np.random.default_rng(0), np.arange(4) / 30
    episodes = [
        {"state": random.normal(0, 1, (4, 2)), "action": random.normal(9, 1, (4, 2)), "time": time}
        for _ in "abc"
    ]
    root = made.write_lerobot(tmp_path_factory.mktemp("sound") / "d", episodes)
    return root, json.loads((root / "meta/stats.json").read_text())


def about_metadata(root, **options):
    return [one for one in rlstats.check(root, workers=1, **options).findings if one.kind == "metadata"]


@pytest.mark.parametrize(
    ("name", "change", "due"),
    [
        ("observation.state", lambda mean, std: {"mean": mean + std * [0.045, 0.055]}, ("fault", (1,))),
        ("observation.state", lambda mean, std: {"std": std * [0.945, 0.955]}, ("fault", (0,))),
        ("observation.state", lambda mean, std: {"count": np.array([13])}, ("warning", ())),
        ("observation.state", lambda mean, std: {"mean": std / 2, "std": 3 * std}, ("fault", (0, 1))),
        ("action", lambda mean, std: {"mean": std * 0.9}, ("warning", (0, 1))),
        ("action", lambda mean, std: {"mean": std * [0.9, 1.1]}, ("fault", (0, 1))),
        ("action", lambda mean, std: dict.fromkeys(["min", "max", "mean", "std"], np.ones(3)), None),
        ("action", lambda mean, std: {"mean": mean + 0.05 * std + 0.015}, None),
    ],
)
def test_stored_statistics_are_stale_from_a_twentieth_of_a_std(sound, name, change, due):
    root, stats = sound
    changed = change(*(np.array(stats[name][key]) for key in ("mean", "std")))
    entry = stats[name] | {key: values.tolist() for key, values in changed.items()}
    (root / "meta/stats.json").write_text(json.dumps(stats | {name: entry}))
    assert [(one.severity, one.columns) for one in about_metadata(root)] == [due] * bool(due)


def test_stored_statistics_are_compared_with_the_whole_dataset_but_must_always_be_there(sound):
    (root, stats), file = sound, sound[0] / "meta/stats.json"
    file.write_text(json.dumps(stats))
    for options in ({"episodes": "0:2"}, {"keep_steps": {0: (0, 2)}}, {"per": "field"}):
        assert about_metadata(root, **options) == []
    for text, words, options in (
        (json.dumps({"action": stats["action"]}), "lacks observation.state", {}),
        ("{}", "is empty", {"episodes": "0"}),
        ('{"action": {"mean": "', "stats.json", {}),
    ):
        file.write_text(text)
        (finding,) = about_metadata(root, **options)
        assert finding.severity == "fault" and words in finding.message


@pytest.mark.parametrize(
    ("column", "by", "due"),
    [
        ("index", 1, ("fault", "`rlstats copy DATA -o OUT`")),
        ("timestamp", 0.9e-4, None),
        ("timestamp", 1.1e-4, ("warning", "`rlstats copy DATA -o OUT`")),
        ("timestamp", 0.49 / 30, ("warning", "`rlstats copy DATA -o OUT`")),
        ("timestamp", 0.51 / 30, ("warning", "`rlstats copy DATA --allow-loss -o OUT`")),
    ],
)
def test_a_wrong_row_is_placed_and_gets_the_least_remedy(tmp_path, monkeypatch, column, by, due):
    monkeypatch.chdir(tmp_path)
    root = made.write_lerobot(Path("DATA"), [{key: x[:4] for key, x in one.items()} for one in EPISODES[:3]])
    change_column(root / DATA, column, lambda x, _: x + by * np.isin(np.arange(12), [6, 7]))
    found = about_metadata(root)
    assert [(one.severity, re.search("`.*`", one.remedy)[0]) for one in found] == [due] * bool(due)
    assert [(place.episode, place.step) for one in found for place in one.places] == [(1, 2)] * bool(due)


def test_uneven_timestamps_are_sound_where_the_video_has_frames_at_them(tmp_path):
    root = write_filmed(tmp_path / "d", [scene(6, 0, 16)], "v3.0")
    write_video(video_of(root, 0), scene(7, 0, 16))
    change_column(root / LIST, f"videos/{TOP}/to_timestamp", lambda x, _: x + 1 / 30)
    change_column(root / DATA, "timestamp", lambda x, _: x + (np.arange(6) > 2) / 30)
    assert about_metadata(root) == []


def short_episodes(state):
    return [{"state": state, "action": np.c_[np.arange(4.0) + 9, np.zeros(4)], "time": np.arange(4) / 30}] * 2


def test_statistics_of_constant_columns_may_be_rounded_or_those_of_deltas(tmp_path):
    root = made.write_lerobot(tmp_path / "d", short_episodes(np.zeros((4, 2))))
    stats = json.loads((root / "meta/stats.json").read_text())
    stats["observation.state"]["std"], stats["action"]["mean"] = [5e-7, 0], [0, 0]
    (root / "meta/stats.json").write_text(json.dumps(stats))
    assert [(one.severity, one.field) for one in about_metadata(root)] == [("warning", "action")]
    del stats["action"]["std"]
    (root / "meta/stats.json").write_text(json.dumps(stats))
    assert about_metadata(root) == []


def test_statistics_are_not_compared_with_damaged_values(tmp_path):
    root = made.write_lerobot(tmp_path / "d", short_episodes(np.eye(4, 2)))
    stats = (root / "meta/stats.json").read_text()
    other = made.write_lerobot(tmp_path / "e", short_episodes(np.where(np.eye(4, 2), np.nan, 0)))
    (other / "meta/stats.json").write_text(stats)
    assert about_metadata(other) == []


def test_each_of_several_datasets_is_examined_as_far_as_it_is_chosen(tmp_path):
    roots = [made.write_lerobot(tmp_path / str(n), short_episodes(np.eye(4, 2) + n)) for n in range(2)]
    assert about_metadata(roots) == []
    (roots[1] / "meta/stats.json").write_text("{}")
    assert [len(about_metadata(roots, episodes=episodes)) for episodes in ("0:2", "1:3")] == [0, 1]


@pytest.mark.parametrize(
    ("version", "stale_file"), [("v2.1", "episodes_stats.jsonl"), ("v2.0", "stats.json")]
)
def test_version_2_is_held_to_the_files_that_it_reads(tmp_path, sound, version, stale_file):
    root = write_lerobot(tmp_path / "d", make_episodes([4]), version, pictures=False)
    entry = {key: [50] * 3 for key in ("min", "max", "mean", "std")} | {"count": [4]}
    stats = {"observation.state": entry, "action": {key: values[:1] for key, values in entry.items()}}
    (root / "meta/stats.json").write_text(json.dumps(stats))
    (root / "meta/episodes_stats.jsonl").write_text(json.dumps({"episode_index": 0, "stats": stats}))
    shutil.copytree(sound[0] / "meta/episodes", root / "meta/episodes")
    rewrite(root / LIST, lambda table: table.take([1, 0]))
    pq.write_table(pa.table({"task_index": [0], "task": ["pick"]}), root / "meta/tasks.parquet")
    (finding,) = about_metadata(root)  # Its observation.pose has two axes, and so needs no statistics.
    assert f"{stale_file} is stale" in finding.message
    (root / "meta/episodes_stats.jsonl").unlink()
    assert "/stats.json is stale" in about_metadata(root)[0].message
    (root / "meta/stats.json").write_text(json.dumps({"action": stats["action"]}))
    assert about_metadata(root, per="field") == []


def test_timestamps_are_held_to_the_frame_rate_from_the_second_step(tmp_path):
    episodes = short_episodes(np.eye(4, 2))
    episodes[1] = episodes[1] | {"time": np.array([0, 2, 3, 4]) / 30}
    root = made.write_lerobot(tmp_path / "d", episodes)
    (finding,) = about_metadata(root)
    assert [(place.episode, place.step) for place in finding.places] == [(1, 1)]


def test_a_late_clock_with_even_ticks_needs_no_loss(tmp_path):
    time = 3000 + np.array([0, 1, 2, 3.1]) / 30  # A float32 is then coarser than the tolerance.
    root = made.write_lerobot(tmp_path / "d", [short_episodes(np.eye(4, 2))[0] | {"time": time}])
    (finding,) = about_metadata(root)
    assert finding.places[0].step == 3 and "--allow-loss" not in finding.remedy


def test_version_2_refuses_uneven_timestamps_even_without_videos_and_tasks(tmp_path):
    root = write_lerobot(tmp_path / "d", make_episodes([4]), "v2.1", pictures=False)
    features = json.loads((root / "meta/info.json").read_text())["features"]
    kept = {name: one for name, one in features.items() if one["dtype"] != "video" and name != "task_index"}
    edit_json(root / "meta/info.json", features=kept)
    (file,) = (root / "data").glob("*/*")
    rewrite(file, lambda table: table.drop_columns("task_index"))
    change_column(file, "timestamp", lambda x, _: 1.1 * x)
    assert [(one.severity, one.field) for one in about_metadata(root)] == [("fault", "timestamp")]


def test_the_columns_of_other_layouts_are_not_held_to_lerobots_rules():
    assert about_metadata([{"actions": np.arange(4.0), "index": np.arange(4) + 5}]) == []
