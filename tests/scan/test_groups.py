"""Each group against NumPy on its own rows."""

import json

import h5py
import numpy as np
import pytest

import builders
import rlstats
from builders import joined, make_episodes, write_hdf5
from rlstats import RlstatsError, Stats
from rlstats.pairing import derivation_of
from rlstats.stats.moments import Moments
from rlstats.stats.tables import GroupedMoments, Runs, Table
from rlstats.tuning import TUNING
from rlstats_cli.main import run
from robots import arm_episodes, assert_describes, numbers_of, write_robot
from support import rlstats_command

LEVELS = [0.01, 0.5]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(TUNING, "least_block_bytes", 4096)


def labelled(path, labels, **options):
    random = np.random.default_rng(1)
    arrays = {
        "observations": (random.normal(size=(len(labels), 3)) + labels[:, None]).astype("f4"),
        "actions": random.integers(-9, 9, (len(labels), 2)),
        "stamp": 1_700_000_000_000_000_000 + random.integers(0, 1000, len(labels)),
        "rewards": random.normal(size=len(labels)),
        "terminals": np.arange(len(labels)) % 50 == 49,
    }
    return write_hdf5(path, arrays | {"task": labels}, **options), arrays


LABELS = {
    "by episode": np.repeat(np.random.default_rng(0).integers(-2, 5, 40), 50),
    "in runs that ignore episodes": np.repeat(np.random.default_rng(0).integers(0, 5, 16), 125),
    "by row": np.random.default_rng(0).integers(0, 300, 2000) % 7 * 0.5,
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_groups_by_a_field(tmp_path, small_blocks, labels):
    path, arrays = labelled(tmp_path / "x.h5", labels, chunks=labels is not LABELS["by row"] or None)
    options = {"quantiles": LEVELS, "exclude_episodes": "3,20:22"}
    stats = Stats.from_json(rlstats.fit(path, group_by="task", **options).to_json())
    kept = ~np.isin(np.arange(2000) // 50, [3, 20, 21])
    assert list(stats.groups) == list(map(str, np.unique(labels[kept])))
    for label in np.unique(labels[kept]):
        rows, group = kept & (labels == label), stats.group(str(label))
        for name in ("observations", "actions", "rewards"):
            assert_describes(group[name], arrays[name][rows])
        assert group["stamp"].std == pytest.approx((arrays["stamp"][rows] % 1000).std(), rel=1e-10)
        if labels is LABELS["by episode"]:
            assert_describes(group.episodes["return"], arrays["rewards"][rows].reshape(-1, 50).sum(1))
            assert_describes(group.episodes["length"], [50] * (rows.sum() // 50))
        else:
            assert not group.episodes
    for name in ("observations", "actions", "rewards"):
        assert_describes(stats[name], arrays[name][kept])
    assert_describes(stats.episodes["return"], arrays["rewards"][kept].reshape(-1, 50).sum(1))


def test_the_bits_do_not_depend_on_who_does_the_work(tmp_path, small_blocks):
    path, _ = labelled(tmp_path / "x.h5", LABELS["by row"], chunks=True)
    options = {"group_by": "task", "horizon": 3, "per_step": True}
    whole = rlstats.fit(path, workers=1, **options)
    assert numbers_of(rlstats.fit(path, workers=3, memory="2MB", **options)) == numbers_of(whole)
    shards = [rlstats.fit(path, shard=(i, 3), **options).to_json() for i in range(3)]
    assert json.loads(shards[0])["version"] == 2
    assert rlstats.merge(map(Stats.from_json, shards)).to_json() == whole.to_json()


def test_ranks_give_the_same_groups_and_mixture(tmp_path):
    random = np.random.default_rng(0)
    paths = [write_hdf5(tmp_path / f"{n}.h5", {"x": random.normal(n, 1, (n * 20_000, 2))}) for n in (1, 2)]
    words = ["--group-by", "dataset", "--weights", "3,1", "--quantiles", "-o", tmp_path / "s.json"]
    rlstats_command("fit", *paths, *words, ranks=2)
    alone = rlstats.fit(paths, group_by="dataset", weights=[3, 1], quantiles=True)
    assert numbers_of(Stats.load(tmp_path / "s.json")) == numbers_of(alone)


def test_quantiles_of_groups_survive_shards(tmp_path, small_blocks):
    labels = LABELS["by episode"]
    path, arrays = labelled(tmp_path / "x.h5", labels)
    options = {"group_by": "task", "quantiles": [0.5], "keys": "observations"}
    merged = rlstats.merge(
        Stats.from_json(rlstats.fit(path, shard=(i, 3), **options).to_json()) for i in range(3)
    )
    assert_describes(merged.group(4)["observations"], arrays["observations"][labels == 4])
    assert merged.group(4)["observations"].quantile_rank_error


@pytest.mark.parametrize("layout", ["minari", "act", "replay-buffer"])
def test_groups_by_episode(tmp_path, layout):
    write, name, keeps_last = builders.LAYOUTS[layout]
    episodes = make_episodes()
    stats = rlstats.fit(write(tmp_path / "data", episodes), group_by="episode", episodes="2:5,11")
    assert list(stats.groups) == ["2", "3", "4", "11"]
    for number, group in stats.groups.items():
        assert_describes(group[name], episodes[int(number)]["observations"][: None if keeps_last else -1])


def test_a_final_observation_goes_with_the_last_step(tmp_path):
    episodes = [e | {"phase": np.arange(len(e["actions"])) // 2} for e in make_episodes([4, 3])]
    stats = rlstats.fit(builders.write_minari(tmp_path, episodes), group_by="phase")
    assert_describes(stats.group(1)["observations"], joined(episodes, "observations", slice(2, None)))


@pytest.mark.parametrize("each", ["episode", "step"])
def test_groups_by_text(tmp_path, each):
    episodes, tasks = make_episodes([3, 4, 5]), ["task 10", "öffne", "task 10"]
    path = builders.write_robomimic(tmp_path / "x.h5", episodes)
    with h5py.File(path, "a") as file:
        for number, task in enumerate(tasks):
            steps = len(episodes[number]["actions"])
            file[f"data/demo_{number}/task"] = (
                task if each == "episode" else [task] * (steps - 1) + ["task 9"]
            )
    stats = rlstats.fit(path, group_by="task")
    assert list(stats.groups) == ["task 9"] * (each == "step") + ["task 10", "öffne"]
    rows = slice(None if each == "episode" else -1)
    assert_describes(stats.group("task 10")["actions"], joined(episodes[::2], "actions", rows))


def test_values_that_are_left_out_are_counted_in_their_group(tmp_path):
    x = np.array([[1, np.nan], [2, 5], [np.nan, np.nan], [4, 7], [6, np.inf]])
    path = write_hdf5(tmp_path / "x.h5", {"x": x, "task": [0, 0, 1, 1, 1]})
    stats = rlstats.fit(path, keys="x", group_by="task", nonfinite="skip", quantiles=[0.5])
    assert [group["x"].skipped for group in stats.groups.values()] == [1, 3]
    assert_describes(stats.group(1)["x"], np.where(np.isfinite(x), x, np.nan)[2:])


def test_groups_of_images_and_of_a_transform(tmp_path):
    episodes = make_episodes([3, 1, 4])
    path = builders.write_robomimic(tmp_path / "x.h5", episodes)
    pictures = rlstats.fit(path, keys="obs/agentview_image", group_by="episode", quantiles=[0.5]).group(2)
    with h5py.File(path) as file:
        pixels = file["data/demo_2/obs/agentview_image"][:].reshape(-1, 3)
    np.testing.assert_allclose(pictures["obs/agentview_image"].std, pixels.std(0))
    assert np.array_equal(pictures["obs/agentview_image"].quantiles[0.5], np.median(pixels, 0))
    steps = rlstats.fit(
        path, keys="actions", group_by="episode", transform=lambda e: {"d": np.diff(e["actions"], axis=0)}
    )
    assert list(steps.groups) == ["0", "2"]
    assert_describes(steps.group(2)["d"], np.diff(episodes[2]["actions"], axis=0))


@pytest.fixture
def two_robots(tmp_path):
    episodes = {"arm": arm_episodes(3, 2), "hand": arm_episodes(5, 2, seed=1)}
    return [builders.write_d4rl(tmp_path / f"{name}.h5", own) for name, own in episodes.items()], episodes


def test_datasets_of_different_widths(two_robots):
    paths, episodes = two_robots
    options = {"group_by": "dataset", "quantiles": LEVELS}
    together = rlstats.fit(paths, **options)
    alone = [rlstats.fit(path, **options) for path in paths]
    for stats in (together, rlstats.merge(alone), rlstats.fit(paths, update=alone[0])):
        assert list(stats) == ["actions", "rewards"]
        for name, own in episodes.items():
            assert_describes(stats.group(name)["observations"], joined(own, "observations", slice(-1)))
            assert_describes(stats.group(name)["actions"], joined(own, "actions"))
        assert [source.path for source in stats.group("hand").sources] == [str(paths[1])]
    with pytest.raises(RlstatsError, match=r"Only its groups have it. Choose one with --group: arm, hand"):
        together["observations"]


def test_actions_follow_a_state_of_different_widths(two_robots):
    paths, episodes = two_robots
    stats = rlstats.fit(
        paths, group_by="dataset", delta_from="observations", delta_columns="0:2", episodes="1:"
    )
    hand = episodes["hand"]
    deltas = joined(hand, "actions").astype(float) - joined(hand, "observations", slice(-1))[:, :2]
    assert_describes(stats.group("hand")["actions"], deltas)
    assert list(stats) == ["rewards"]
    assert not derivation_of(stats, "rewards")


def test_the_commands_pick_a_group(two_robots, tmp_path, capsys):
    paths, episodes = two_robots
    saved, copy = str(tmp_path / "s.json"), str(tmp_path / "copy.h5")
    assert run(["fit", *map(str, paths), "--group-by", "dataset", "-o", saved]) == 0
    assert run(["apply", str(paths[1]), "--stats", saved, "--group", "hand", "-o", copy]) == 0
    values = joined(episodes["hand"], "observations", slice(-1)).astype(float)
    with h5py.File(copy) as file:
        np.testing.assert_allclose(file["observations"], (values - values.mean(0)) / values.std(0), atol=1e-6)
    assert run(["apply", str(paths[1]), "--stats", saved, "-o", copy, "--force"]) == 1
    assert "Choose one with --group: arm, hand" in capsys.readouterr().err
    assert run(["show", saved, "-k", "observations"]) == 0
    last = f"4 {values.mean(0)[4]:.3g} ({values.std(0)[4]:.3g})"
    assert {"col arm hand", last} <= {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert run(["show", saved, "--group", "hnd"]) == 1
    assert "Did you mean hand?" in capsys.readouterr().err


def test_datasets_of_one_name_are_not_pooled(tmp_path, caplog):
    caplog.set_level("INFO", "rlstats")
    for folder, value in (("real", 1.0), ("sim", 2.0)):
        (tmp_path / folder).mkdir()
        write_hdf5(tmp_path / folder / "data.h5", {"x": [value]})
    stats = rlstats.fit([tmp_path / "real/data.h5", tmp_path / "sim/data.h5"], group_by="dataset")
    assert {name: group["x"].mean for name, group in stats.groups.items()} == {"real/data": 1, "sim/data": 2}
    assert "as the groups real/data, sim/data" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_by": "observations"}, "does not hold one number or text"),
        ({"group_by": "episode", "keys": "scale"}, "scale is not per step"),
        ({"group_by": "tusk"}, "Did you mean task"),
        ({"group_by": "gaps", "keys": "actions"}, "gaps holds NaN"),
        ({"group_by": "task", "transform": dict, "keys": "actions"}, "task changes within episodes"),
    ],
)
def test_refusals(tmp_path, options, message):
    arrays = builders.flat_arrays(make_episodes([2, 2])) | {
        "task": [0, 1, 1, 1],
        "gaps": [0, np.nan, 1, 1],
        "scale": [2.0] * 3,
    }
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(write_hdf5(tmp_path / "x.h5", arrays), **options)


def test_a_field_with_other_rows_has_no_groups(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"x": np.ones(5), "task": [0, 1, 1]})
    with pytest.raises(RlstatsError, match="x and task do not have a row each"):
        rlstats.fit(path, group_by="task")


@pytest.mark.parametrize("names", [["a", "b"], [["a", "b"]], {"motors": ["a", "b"]}])
def test_names_reach_the_file_the_tables_and_the_columns(tmp_path, capsys, names):
    root = write_robot(tmp_path / "arm", arm_episodes(), action=names, modality={"action": {"grip": (1, 2)}})
    rlstats.fit(root, output=tmp_path / "s.json")
    assert json.loads((tmp_path / "s.json").read_text())["fields"]["action"]["names"] == ["a", "b"]
    stats = Stats.load(tmp_path / "s.json")
    for columns in ("a", "!B*", "!grip"):
        assert stats.normalizer("action", columns=columns).mask.tolist() == [True, False]
    run(["show", str(tmp_path / "s.json"), "-k", "action"])
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()].count(["1", "b"]) == 1


@pytest.mark.parametrize("width", [1, 17, 256, 300])
def test_runs_of_any_length(width):
    random = np.random.default_rng(width)
    lengths = np.array([0, 1, 2, 31, 32, 33, 200, 4095, 4097, 9000] if width < 256 else [0, 1, 33, 200])
    values = 1.7e9 + random.normal(size=(lengths.sum(), width))
    groups, total = np.arange(len(lengths)) % 3, GroupedMoments(width, 3)
    assert total.add(Table(values, np.arange(width)), Runs.of(groups, lengths))
    parts = [values, *(values[np.repeat(groups, lengths) == group] for group in range(3))]
    found = Moments.from_state(total.moments.state[:, : 4 * width])
    np.testing.assert_allclose(found.var, np.ravel([(x - 1.7e9).var(0) for x in parts]), 1e-11)
    np.testing.assert_allclose(found.mean, np.ravel([(x - 1.7e9).mean(0) + 1.7e9 for x in parts]), 1e-15)
    assert np.array_equal(
        [found.min, found.max], [np.ravel([f(x, 0) for x in parts]) for f in (np.min, np.max)]
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_named(tmp_path, bad):
    path = write_hdf5(tmp_path / "x.h5", {"x": [1, 2, bad, 4], "task": [0, 0, 1, 1]})
    with pytest.raises(RlstatsError, match="x: row 2 is"):
        rlstats.fit(path, group_by="task")


def test_a_label_that_changes_just_where_a_block_ends(tmp_path, small_blocks):
    x = np.arange(1024.0)
    path = write_hdf5(tmp_path / "x.h5", {"x": x, "task": np.repeat([0, 1], 512)}, chunks=(512,))
    assert_describes(rlstats.fit(path, group_by="task").group(0)["x"], x[:512])
