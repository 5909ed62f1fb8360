"""LeRobot records, rlstats copies, and LeRobot loads, edits and trains on the copy.

The newest LeRobot stands for the target `lerobot`, and the last that reads v2.1 for `lerobot-v2`.
"""

import contextlib
import json
import os
import pickle
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import simplejpeg

import rlstats
from support import ROOT, rlstats_here

ENVIRONMENTS = {"lerobot": ".venv-lerobot", "lerobot-v2": ".venv-lerobot-v2"}
FPS, CHUNK, REST = 30, 3, 8
LENGTHS = (26, 23, 30, 25)
TASKS = ("Pick up the cube", 'Öffne die "Tür"', "Pick up the cube", "Wave")
JOINTS = ["pan", "lift", "elbow", "gripper"]
TOP, WRIST, TOUCH = (f"observation.images.{name}" for name in ("top", "wrist", "touch"))
AXES = ["height", "width", "channels"]
FEATURES = {
    "observation.state": {"dtype": "float32", "shape": (4,), "names": JOINTS},
    "observation.contacts": {"dtype": "float32", "shape": (2, 3), "names": None},
    "action": {"dtype": "float32", "shape": (4,), "names": JOINTS},
    TOP: {"dtype": "video", "shape": (64, 96, 3), "names": AXES},
    WRIST: {"dtype": "video", "shape": (80, 64, 3), "names": AXES},
    TOUCH: {"dtype": "image", "shape": (12, 16, 3), "names": AXES},
}
BOOKKEEPING = {"index", "episode_index", "frame_index", "task_index", "timestamp"}
ALOHA_FIELDS = ("observation.state", "action", "task", TOP, WRIST)
EVERY_TARGET = pytest.mark.parametrize("to", ENVIRONMENTS)


class LeRobot:
    """Calls the functions of `lerobot_side.py` in one of LeRobot's environments."""

    def __init__(self, process):
        self.process = process

    def __call__(self, name, *arguments):
        pickle.dump((name, arguments), self.process.stdin)
        self.process.stdin.flush()
        result, error = pickle.load(self.process.stdout)
        assert not error, error
        return result


@pytest.fixture(scope="session")
def owners(tmp_path_factory):
    home = tmp_path_factory.mktemp("lerobot")
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(home), "SVT_LOG": "1"}
    with contextlib.ExitStack() as stack:

        def start(environment):
            words = [ROOT / environment / "bin/python", Path(__file__).with_name("lerobot_side.py")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            return LeRobot(stack.enter_context(subprocess.Popen(words, env=env, cwd=home, **pipes)))

        yield {to: start(environment) for to, environment in ENVIRONMENTS.items()}


def film(random, steps, shape):
    """Return frames of four patches whose colours change at each step, so that no two frames are alike."""
    colours = random.integers(30, 225, (steps, 2, 2, 3), np.uint8)
    return colours.repeat(shape[0] // 2, 1).repeat(shape[1] // 2, 2)


def make_episode(seed, steps, task):
    """The arm rests for the first and the last REST steps."""
    random = np.random.default_rng(seed)
    moves = random.uniform(0.05, 0.1, (steps, 4)) * random.choice([-1, 1], 4)
    moves[:REST] = moves[-REST:] = 0
    state = (random.normal(0, 1, 4) + moves.cumsum(0)).astype(np.float32)
    return {
        "observation.state": state,
        "observation.contacts": state[:, [0, 1, 2, 3, 0, 1]].reshape(steps, 2, 3) * np.float32(3),
        "action": state + np.float32(0.01),
        "task": np.array([task] * steps),
        **{name: film(random, steps, FEATURES[name]["shape"]) for name in (TOP, WRIST, TOUCH)},
    }


EPISODES = [make_episode(seed, *pair) for seed, pair in enumerate(zip(LENGTHS, TASKS, strict=True))]
# Another day's recording, which numbers the same task otherwise, and changes task within an episode.
MORE = [make_episode(10, 21, "Wave"), make_episode(11, 24, "Stack the cups")]
MORE[1]["task"][15:] = "Wave"


def load(owner, root):
    """Return the episodes as LeRobot loads them and what else it knows, after checking that they add up."""
    found = owner("load", root, CHUNK)
    columns = found.pop("columns")
    lengths = np.bincount(columns["episode_index"])
    steps = np.concatenate([np.arange(length) for length in lengths])
    rows, last = np.arange(len(steps)), np.repeat(lengths.cumsum() - 1, lengths)
    assert found["totals"] == (len(lengths), len(rows), len(set(columns["task"])))
    np.testing.assert_array_equal(columns["episode_index"], np.repeat(range(len(lengths)), lengths))
    np.testing.assert_array_equal(columns["index"], rows)
    np.testing.assert_array_equal(columns["frame_index"], steps)
    np.testing.assert_allclose(columns["timestamp"], steps / found["fps"], atol=1e-6)
    chunks, ahead = columns["action"], rows[:, None] + np.arange(CHUNK)
    columns["action"] = chunks[:, 0]
    np.testing.assert_array_equal(chunks, columns["action"][np.minimum(ahead, last[:, None])])
    np.testing.assert_array_equal(columns.pop("action_is_pad"), ahead > last[:, None])
    ends = zip(lengths.cumsum(), lengths, strict=True)
    return [{name: values[end - size : end] for name, values in columns.items()} for end, size in ends], found


@pytest.fixture(scope="session")
def recorded(owners, tmp_path_factory):
    """For each format, two datasets that its LeRobot recorded, as pairs of a folder and loaded episodes."""
    folder, datasets = tmp_path_factory.mktemp("recorded"), {}
    for layout, owner in owners.items():
        for name, episodes in (("monday", EPISODES), ("tuesday", MORE)):
            root = folder / layout / name
            owner("record", root, FEATURES, episodes, FPS)
            datasets.setdefault(layout, []).append((root, load(owner, root)[0]))
    return datasets


def cut(episode, *bounds):
    return {name: values[slice(*bounds)] for name, values in episode.items()}


def only(episodes, names):
    return [{name: episode[name] for name in names} for episode in episodes]


def assert_same(found, due, encoded=()):
    """Of the cameras that were `encoded`, a frame may be 10 levels off. Two frames differ by about 65."""
    assert [len(episode["action"]) for episode in found] == [len(episode["action"]) for episode in due]
    for ours, theirs in zip(found, due, strict=True):
        assert set(ours) - BOOKKEEPING == set(theirs) - BOOKKEEPING
        for name in set(theirs) - BOOKKEEPING:
            if name in encoded:
                assert np.abs(ours[name] - theirs[name].astype(float)).mean((1, 2, 3)).max() < 10, name
            else:
                np.testing.assert_array_equal(ours[name], theirs[name], name, strict=name != "task")


def assert_statistics(stats, episodes, levels):
    assert set(stats) == set(episodes[0]) - {"task"}
    for name, entry in stats.items():
        values = np.concatenate([episode[name] for episode in episodes]).astype(float)
        camera = values.ndim == 4
        rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1) / (255 if camera else 1)
        due = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
        due |= {f"q{level:02}": np.quantile(rows, level / 100, axis=0) for level in levels}
        for statistic, expected in due.items():
            np.testing.assert_allclose(
                entry[statistic],
                expected.reshape((3, 1, 1) if camera else -1),
                rtol=1e-6,
                # Decoders round colours in their own ways.
                atol=1.01 / 255 if name in (TOP, WRIST) else 1e-6,
                err_msg=f"{statistic} of {name}",
                strict=True,
            )
        assert np.shape(entry["count"]) == (1,)
        assert values.ndim == 3 or entry["count"][0] == len(values), name


def assert_complete(root, episodes):
    """The statistics of the dataset and of each episode are NumPy's, on what LeRobot loads."""
    assert_statistics(json.loads((root / "meta/stats.json").read_text()), episodes, (1, 10, 50, 90, 99))
    if (root / "meta/episodes_stats.jsonl").exists():
        lines = (root / "meta/episodes_stats.jsonl").read_text().splitlines()
        entries = [json.loads(line)["stats"] for line in lines]
    else:
        entries = []
        for row in pq.read_table(root / "meta/episodes").to_pylist():
            entries.append({})
            for column in (column for column in row if column.startswith("stats/")):
                _, name, statistic = column.split("/")
                entries[-1].setdefault(name, {})[statistic] = row[column]
    for stats, episode in zip(entries, episodes, strict=True):
        assert_statistics(stats, [episode], ())


# For each edit: its options, the episodes that it leaves, and whether video may be encoded again.
EDITS = {
    "drop": ({"exclude_episodes": [1]}, lambda e: [e[0], e[2], e[3]], False),
    "cut at keyframes": (
        {"keep_steps": {0: (4, 20), 3: (10, 25)}},
        lambda e: [cut(e[0], 4, 20), e[1], e[2], cut(e[3], 10, 25)],
        False,
    ),
    "cut between keyframes": (
        {"keep_steps": {1: (3, 18), 2: (29, 30)}},
        lambda e: [e[0], cut(e[1], 3, 18), cut(e[2], 29, 30), e[3]],
        True,
    ),
    "every third": ({"every": 3}, lambda e: [cut(one, 0, None, 3) for one in e], True),
}


@EVERY_TARGET
@pytest.mark.parametrize("layout", ENVIRONMENTS)
@pytest.mark.parametrize("edit", EDITS)
def test_lerobot_loads_an_edited_copy(owners, recorded, tmp_path, edit, layout, to):
    (source, episodes), (options, kept, lossy) = recorded[layout][0], EDITS[edit]
    rlstats.copy(source, tmp_path / "copy", to=to, **options)
    found, meta = load(owners[to], tmp_path / "copy")
    assert_same(found, kept(episodes), (TOP, WRIST) if lossy else ())
    assert (meta["fps"], meta["robot_type"]) == (FPS // options.get("every", 1), "arm")
    for name, feature in FEATURES.items():
        assert {key: meta["features"][name][key] for key in feature} == feature
    assert_complete(tmp_path / "copy", found)


@EVERY_TARGET
@pytest.mark.parametrize("layouts", [("lerobot", "lerobot"), ("lerobot-v2", "lerobot")], ids="+".join)
def test_lerobot_loads_joined_datasets(owners, recorded, tmp_path, layouts, to):
    (first, episodes), (second, more) = recorded[layouts[0]][0], recorded[layouts[1]][1]
    rlstats_here("copy", first, second, "--to", to, "-o", tmp_path / "copy")
    found, _ = load(owners[to], tmp_path / "copy")
    assert_same(found, episodes + more)
    assert_complete(tmp_path / "copy", found)


@EVERY_TARGET
def test_lerobot_loads_a_copy_without_the_rests(owners, recorded, tmp_path, to):
    source, episodes = recorded[to][0]
    rlstats_here("copy", source, "--trim-idle", "-o", tmp_path / "copy")
    found, _ = load(owners[to], tmp_path / "copy")
    due = []
    for ours, theirs in zip(found, episodes, strict=True):
        start = (theirs[TOUCH] == ours[TOUCH][0]).all((1, 2, 3)).argmax()
        stop = start + len(ours["action"])
        assert 0 < start <= REST
        assert 0 < len(theirs["action"]) - stop <= REST
        due.append(cut(theirs, start, stop))
    assert_same(found, due, (TOP, WRIST))


@EVERY_TARGET
def test_lerobot_loads_a_normalized_copy(owners, recorded, tmp_path, to):
    (source, episodes), names = recorded[to][0], ["observation.state", "observation.contacts", "action"]
    rlstats.apply(source, rlstats.fit(source), tmp_path / "copy", keys=names, to=to)
    found, _ = load(owners[to], tmp_path / "copy")
    for name in names:
        before, after = (np.concatenate([one[name] for one in side]) for side in (episodes, found))
        assert after.dtype == np.float32
        np.testing.assert_allclose(after, (before - before.mean(0)) / before.std(0), atol=1e-5)
    others = set(episodes[0]) - set(names)
    assert_same(found, [ours | theirs for ours, theirs in zip(found, only(episodes, others), strict=True)])
    assert_complete(tmp_path / "copy", found)


def write_aloha(folder, episodes, jpeg=False):
    """Return what the folder holds, under LeRobot's names."""
    folder.mkdir()
    held = only(episodes, ALOHA_FIELDS)
    for number, episode in enumerate(held):
        episode["task"] = np.full(len(episode["task"]), "Wave")
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = episode["observation.state"], episode["action"]
            for name in (TOP, WRIST):
                rows = episode[name]
                if jpeg:
                    # ALOHA's recorder exchanges red and blue, and pads the files with zeros.
                    files = [simplejpeg.encode_jpeg(frame, 90, "BGR") for frame in rows]
                    episode[name] = np.array([simplejpeg.decode_jpeg(one, "BGR") for one in files])
                    rows = np.array(files).view(np.uint8).reshape(len(files), -1)
                file[f"observations/images/{name.rpartition('.')[2]}"] = rows
    return held


def convert(folder, episodes, *options, to="lerobot", jpeg=False):
    """Write the episodes as ALOHA files and convert them to `folder`. Return what it should hold."""
    held = write_aloha(source := folder.with_suffix(".aloha"), episodes, jpeg)
    rlstats_here("copy", source, "--to", to, "--fps", FPS, "--task", "Wave", "-o", folder, *options)
    return held


@EVERY_TARGET
@pytest.mark.parametrize("frames", ["raw", "jpeg", "lossless"])
def test_lerobot_loads_a_converted_aloha_folder(owners, tmp_path, frames, to):
    options = ["--lossless"] if frames == "lossless" else []
    due = convert(tmp_path / "copy", EPISODES, *options, to=to, jpeg=frames == "jpeg")
    found, _ = load(owners[to], tmp_path / "copy")
    assert_same(found, due, () if options else (TOP, WRIST))
    assert_complete(tmp_path / "copy", found)


def test_lerobot_trains_a_policy_on_a_converted_aloha_folder(owners, tmp_path):
    episodes = convert(tmp_path / "copy", EPISODES)
    policy = {"type": "act", "device": "cpu", "push_to_hub": "false", "pretrained_backbone_weights": "null"}
    policy |= {"chunk_size": 5, "n_action_steps": 5, "dim_model": 32, "dim_feedforward": 32}
    policy |= {"n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    options = {"dataset.repo_id": "local/robot", "dataset.root": tmp_path / "copy", "num_workers": 0}
    options |= {"dataset.use_imagenet_stats": "false", "steps": 3, "batch_size": 4, "trackio.enable": "false"}
    options |= {"output_dir": tmp_path / "run"} | {f"policy.{name}": value for name, value in policy.items()}
    owners["lerobot"]("command", "lerobot_train", *(f"--{name}={value}" for name, value in options.items()))
    tensors = owners["lerobot"]("trained", tmp_path / "run")
    assert all(np.isfinite(values).all() for values in tensors.values())
    assert tensors["model.action_head.weight"].shape == (4, 32)
    for name in ("observation.state", "action"):
        values = np.concatenate([episode[name] for episode in episodes])
        np.testing.assert_allclose(tensors[f"{name}.std"], values.std(0), rtol=1e-5)
    np.testing.assert_allclose(tensors[f"{TOP}.mean"], np.full((3, 1, 1), 0.5), atol=0.05, strict=False)


def edit_dataset(owners, output, operation, *options):
    words = [f"--operation.type={operation}", "--new_repo_id=local/edited", f"--new_root={output}", *options]
    owners["lerobot"]("command", "lerobot_edit_dataset", *words)
    return load(owners["lerobot"], output)[0]


def delete(owners, source, output, numbers):
    options = ["--repo_id=local/robot", f"--root={source}", f"--operation.episode_indices={numbers}"]
    return edit_dataset(owners, output, "delete_episodes", *options)


def record_plainly(owners, root, episodes, **encoder):
    """Record without the feature of two axes, on which LeRobot's delete fails."""
    features = {name: FEATURES[name] for name in ALOHA_FIELDS if name != "task"}
    # This is how the published ALOHA datasets name their columns and axes.
    features["action"] = features["action"] | {"names": {"motors": JOINTS}}
    features[TOP] = features[TOP] | {"names": ["height", "width", "channel"]}
    owners["lerobot"]("record", root, features, episodes, FPS, encoder)
    return load(owners["lerobot"], root)[0]


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_lerobot_loads_a_copy_of_video_whose_frames_are_stored_out_of_order(owners, tmp_path, codec):
    episodes = record_plainly(owners, tmp_path / "robot", EPISODES, vcodec=codec, g=10, crf=20)
    rlstats.copy(tmp_path / "robot", tmp_path / "copy", exclude_episodes=[0], keep_steps={2: (3, 17)})
    found, _ = load(owners["lerobot"], tmp_path / "copy")
    assert_same(found[::2], episodes[1::2])
    assert_same(found[1:2], [cut(episodes[2], 3, 17)], (TOP, WRIST))


@EVERY_TARGET
def test_lerobot_loads_a_grey_camera(owners, tmp_path, to):
    episodes = [one | {WRIST: one[WRIST][..., :1]} for one in MORE]
    due = convert(tmp_path / "copy", episodes, to=to)
    found, _ = load(owners[to], tmp_path / "copy")
    assert_same(found, due, [TOP])


def test_lerobot_deletes_episodes_from_a_copy(owners, tmp_path):
    convert(tmp_path / "copy", EPISODES)
    before, _ = load(owners["lerobot"], tmp_path / "copy")
    after = delete(owners, tmp_path / "copy", tmp_path / "fewer", [0, 2])
    assert_same(after, before[1::2])
    pooled = json.loads((tmp_path / "fewer/meta/stats.json").read_text())["action"]
    np.testing.assert_allclose(pooled["std"], np.concatenate([one["action"] for one in after]).std(0), 1e-5)


def test_lerobot_merges_copies_with_each_other(owners, tmp_path):
    roots = [tmp_path / "first", tmp_path / "second"]
    for root, episodes in zip(roots, (EPISODES, MORE), strict=True):
        convert(root, episodes)
    options = ["--operation.repo_ids=[a/a, a/b]", f"--operation.roots={list(map(str, roots))}"]
    due = [episode for root in roots for episode in load(owners["lerobot"], root)[0]]
    assert_same(edit_dataset(owners, tmp_path / "merged", "merge", *options), due)


def test_lerobot_merges_a_copy_with_its_own_recording(owners, tmp_path):
    episodes, more = (
        record_plainly(owners, tmp_path / name, one) for name, one in (("a", EPISODES), ("b", MORE))
    )
    rlstats.copy(tmp_path / "a", tmp_path / "copy", exclude_episodes=[2])
    roots = [str(tmp_path / name) for name in ("b", "copy", "b")]
    options = ["--operation.repo_ids=[a/a, a/b, a/c]", f"--operation.roots={roots}"]
    merged = edit_dataset(owners, tmp_path / "merged", "merge", *options)
    assert_same(merged, more + episodes[:2] + episodes[3:] + more)


def test_a_dataset_that_lerobot_has_cut_joins_one_that_it_has_not(owners, tmp_path):
    """LeRobot's delete gives the videos another time base, which its own merge overlooks."""
    episodes = record_plainly(owners, tmp_path / "whole", EPISODES)
    fewer = delete(owners, tmp_path / "whole", tmp_path / "fewer", [1])
    rlstats.copy([tmp_path / "whole", tmp_path / "fewer"], tmp_path / "copy")
    assert_same(load(owners["lerobot"], tmp_path / "copy")[0], episodes + fewer)


def test_lerobot_upgrades_a_copy_in_the_old_format(owners, recorded, tmp_path):
    source, episodes = recorded["lerobot"][0]
    rlstats.copy(source, tmp_path / "copy", to="lerobot-v2")
    owners["lerobot"]("upgrade", tmp_path / "copy")
    assert_same(load(owners["lerobot"], tmp_path / "copy")[0], episodes)
