"""--hold-out, --best, --trim-idle and --keep-steps, on `select`, `fit` and `index build`."""

import json
import pickle
import shutil
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

import rlstats
from builders import joined, make_episodes, write_act, write_d4rl, write_robomimic
from rlstats.datasets.episode_choice import narrowed
from rlstats.datasets.episode_lists import EpisodeFinder, Marks, listed_in, steps_by_episode
from rlstats.datasets.field_choice import fields_to_normalize, fit_verdict
from rlstats.describe.opening import open_dataset
from rlstats.storage.memory import in_memory
from robots import assert_describes
from support import rlstats_here

ARM = Path("sample_data/arm").absolute()
EPISODES = make_episodes([9] * 20)


def numbers(dataset):
    return [episode.number for episode in dataset]


def ranges(dataset):
    return {e.number: (e.first_step, e.first_step + e.steps) for e in dataset}


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return write_robomimic(tmp_path_factory.mktemp("choices") / "demos.hdf5", EPISODES)


def test_no_other_option_moves_an_episode_between_train_and_val(demos):
    dataset, how = rlstats.open(demos), {"hold_out": 0.25, "split_seed": 3}
    val = numbers(dataset.select(**how, split="val"))
    assert len(val) == 5 and sorted(val + numbers(dataset.select(**how))) == list(range(20))
    assert val != numbers(dataset.select(hold_out=0.25, split="val"))
    assert {*val} < {*numbers(dataset.select(hold_out=0.5, split_seed=3, split="val"))}
    for more in ({"exclude_episodes": [0, 7]}, {"episodes": "3:"}, {"best": 0.5}, {"trim_idle": True}):
        assert not {*numbers(dataset.select(**how, **more))} & {*val}
        assert {*numbers(dataset.select(**how, **more, split="val"))} <= {*val}
    stats = rlstats.fit(demos, **how, split="val")
    assert_describes(stats["actions"], joined([EPISODES[n] for n in val], "actions"))
    both = rlstats.merge([stats, rlstats.fit(demos, **how)])
    assert_describes(both["actions"], joined(EPISODES, "actions"))
    assert len(dataset.select("0:10").select(hold_out=0.2, split="val")) == 2


def test_best_ranks_whole_episodes_and_the_earlier_wins_a_tie(tmp_path):
    returns = [1, 5, 3, 5, 3, 3, 0, -2]
    episodes = [e | {"rewards": np.r_[np.zeros(8), r]} for e, r in zip(EPISODES, returns, strict=False)]
    dataset = rlstats.open(write_d4rl(tmp_path / "flat.hdf5", episodes))
    assert numbers(dataset.select(best=0.5)) == [1, 2, 3, 4]
    assert numbers(dataset.select(best=0.01)) == [1]
    assert numbers(dataset.select(best=0.3, exclude_episodes=1)) == [2, 3]
    assert numbers(dataset.select(best=0.25, keep_steps={1: (0, 4)})) == [1, 3]
    episodes[6]["rewards"][2] = np.nan
    with pytest.raises(rlstats.RlstatsError, match=r"cannot rank episode 6.*--exclude-episodes"):
        rlstats.fit(episodes, best=0.5)
    assert numbers(rlstats.open(episodes).select(best=0.2, exclude_episodes=6)) == [1]
    with pytest.raises(rlstats.RlstatsError, match="has no rewards"):
        rlstats.fit(write_act(tmp_path / "act", EPISODES[:3]), best=0.5)


@pytest.mark.parametrize(
    "text",
    [
        "# Chosen in the report.\ndemo_3 2:7  # shaky\n\n12 4:\n",
        "3\t2 : 7\r\ndata/demo_12\t-5:\r\n",
        "3 2 7\n12 4 9\n",
        "3,2:7\n12,4:\n",
        "3,2,7\n12,4,\n",
        '\ufeffEpisode;Start;Stop\r\n"demo_3";2;7\r\n12;4;\r\n;;\r\n',
        ',note,stop,start,episode_index\n0,"late, #2",7.0,2.0,3\n1,,,4.0,12\n',
        "episode,steps\n3,2:7\n12,4:\n",
        "episode start end\ndemo_3 2 7\n12 4 9",
    ],
)
def test_steps_are_read_as_people_write_them(demos, tmp_path, text):
    (tmp_path / "keep.txt").write_bytes(text.encode())
    view = rlstats.open(demos).select(keep_steps=f"@{tmp_path / 'keep.txt'}")
    assert ranges(view) == dict.fromkeys(range(20), (0, 9)) | {3: (2, 7), 12: (4, 9)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3 2:70", "has 9 steps"),
        ("3 5:5", "one or more"),
        ("3 7:2", "one or more"),
        ("3", "line 1"),
        ("3 1:2\n4 two:3", "line 2"),
        ("3 1:2 4:5", "line 1"),
        ("3,1.5,4", "whole"),
        ("episode,start,stop\n3,#N/A,4", "line 2"),
        ("3 1:2\n3 4:5", "two ranges"),
        ("3 1:2\ndemo_3 4:5", "two ranges"),
        ("demo_33 1:2", "no episode 'demo_33'"),
        ("episode,first,last\n3,1,2", "step after the last"),
    ],
)
def test_a_wrong_list_of_steps_is_refused(demos, tmp_path, text, cause):
    (tmp_path / "keep.txt").write_text(text)
    result = rlstats_here(
        "fit", demos, "--keep-steps", f"@{tmp_path}/keep.txt", "-o", tmp_path / "s.json", status=1
    )
    assert cause in " ".join(result.stderr.split())


def test_names_may_hold_spaces_commas_and_hashes(tmp_path):
    folder, names = write_act(tmp_path / "act", EPISODES[:3]), ["a, b.hdf5", "take 2.hdf5", "take#3.hdf5"]
    for number, name in enumerate(names):
        (folder / f"episode_{number}.hdf5").rename(folder / name)
    (tmp_path / "keep.txt").write_text("".join(f"{name} {n}:8 # why\n" for n, name in enumerate(names)))
    view = rlstats.open(folder).select(keep_steps=tmp_path / "keep.txt")
    assert {e.name: e.first_step for e in view} == {name: n for n, name in enumerate(names)}


def test_selections_add_up_and_survive_pickling(demos):
    first = rlstats.open(demos).select("2:6", keep_steps={3: (2, 7), "demo_4": slice(None, 3), 5: "1:"})
    view = pickle.loads(pickle.dumps(first.select(keep_steps={3: range(4, 9), 4: (5, None)})))
    assert ranges(view) == {2: (0, 9), 3: (4, 7), 5: (1, 9)}
    np.testing.assert_array_equal(view["demo_3"]["actions"], EPISODES[3]["actions"][4:7])
    stats = rlstats.fit(view, exclude_episodes=2, keep_steps={5: (0, 2)})
    assert_describes(stats["actions"], np.r_[EPISODES[3]["actions"][4:7], EPISODES[5]["actions"][1:2]])


def test_messages_name_the_original_step(demos, tmp_path):
    demos = shutil.copy(demos, tmp_path)
    with h5py.File(demos, "r+") as file:
        file["data/demo_3/actions"][6, 1] = np.nan
    with pytest.raises(rlstats.RlstatsError, match=r"demo_3\), row 6, column 1"):
        rlstats.fit(demos, keep_steps={3: (4, 9)})
    assert rlstats.fit(demos, keep_steps={3: (0, 6)})["actions"].rows == 177


def test_cameras_and_groups_follow_the_kept_steps(tmp_path):
    whole, kept = rlstats.open(ARM), {1: (13, 40), 2: (5, 6)}
    camera = next(name for name in whole[0] if "images" in name)
    frames = np.concatenate([whole[n][camera][slice(*steps)] for n, steps in kept.items()])
    view = whole.select([1, 2], keep_steps=kept)
    np.testing.assert_array_equal(np.concatenate([episode[camera] for episode in view]), frames)
    np.testing.assert_allclose(
        rlstats.fit(view, images=True)[camera].mean.ravel(), frames.mean(axis=(0, 1, 2))
    )

    narrow = [e | {"actions": e["actions"][:, :1]} for e in EPISODES[3:6]]
    paths = [write_d4rl(tmp_path / "a.hdf5", EPISODES[:3]), write_d4rl(tmp_path / "b.hdf5", narrow)]
    stats = rlstats.fit(paths, group_by="dataset", episodes=[0, 4], keep_steps={4: (2, 5)})
    assert_describes(stats.group("b")["actions"], narrow[1]["actions"][2:5])
    with h5py.File(paths[0], "r+") as file:
        file["phase"] = np.array(list("aaabbbccc" * 3), "S1")
    stats = rlstats.fit(paths[0], keys="actions", group_by="phase", keep_steps={1: (4, 7)})
    assert {name: own["actions"].rows for name, own in stats.groups.items()} == {"a": 6, "b": 8, "c": 7}


def test_update_trims_new_files_and_other_views_do_not_merge(tmp_path):
    files = [shutil.copy(ARM / f"episode_{n}.hdf5", tmp_path) for n in range(4)]
    earlier, view = rlstats.fit(files[:2], trim_idle=True), rlstats.open(files).select(trim_idle=True)
    assert sum(e.steps for e in view) < sum(e.steps for e in rlstats.open(files))
    assert_describes(rlstats.fit(files, update=earlier)["action"], joined(view, "action"))
    with pytest.raises(rlstats.RlstatsError, match="--trim-idle unset against set"):
        rlstats.merge([earlier, rlstats.fit(files[2:])])
    shards = [rlstats.fit(files, shard=(n, 2), keep_steps={0: (n, n + 9)}) for n in (0, 1)]
    with pytest.raises(rlstats.RlstatsError, match="--keep-steps"):
        rlstats.merge(shards)
    partly_cut = rlstats.merge([rlstats.fit(files[:2], keep_steps={0: (0, 9)}), rlstats.fit(files[2])])
    for stats in (partly_cut, rlstats.fit(files[:3], hold_out=0.5)):
        with pytest.raises(rlstats.RlstatsError, match="--update does not go with"):
            rlstats.fit(files, update=stats)


def test_an_index_keeps_the_numbers_of_rows_and_goes_by_the_kept_steps(tmp_path):
    episodes = [e | {"rewards": np.ones(9)} for e in EPISODES[:3]]
    path, kept = write_d4rl(tmp_path / "flat.hdf5", episodes), {0: (2, 6), 1: (3, 9)}
    how = {"keep_steps": kept, "force": True}
    with rlstats.build_index(path, tmp_path / "i", "return", window=3, epsilon=1, **how) as index:
        chances = index.probabilities()
        assert np.flatnonzero(chances).tolist() == [2, 3, *range(12, 16), *range(18, 25)]
        np.testing.assert_allclose(chances[[2, 12, 18]] / chances[2], [1, 1.4, 2])
        assert [int(own[0]) for own in index.locate([12])] == [1, 3]
        np.testing.assert_array_equal(index.reader()[12]["actions"], episodes[1]["actions"][3:6])
        for row in (1, 4):
            with pytest.raises(rlstats.RlstatsError, match="outside the episodes, steps or windows"):
                index.reader()[row]
    assert json.loads((tmp_path / "i/index.json").read_text())["version"] == 2
    with rlstats.build_index(path, tmp_path / "i", "uniform", numbering="d4rl", **how) as index:
        assert np.flatnonzero(index.probabilities()).tolist() == [2, 3, 4, *range(12, 25)]
    with rlstats.build_index(path, tmp_path / "i", "uniform", hold_out=0.3, split="val", force=True) as index:
        (val,) = rlstats.open(path).select(hold_out=0.3, split="val")
        np.testing.assert_array_equal(
            index.reader()[np.flatnonzero(index.probabilities())]["actions"], val["actions"]
        )
    assert json.loads((tmp_path / "i/index.json").read_text())["version"] == 1


def test_force_replaces_an_index_with_a_marker_but_not_with_other_files(demos, tmp_path):
    build = ["index", "build", demos, "--by", "uniform", "-o", tmp_path / "i", "--force"]
    rlstats_here(*build)
    for name in (".snakemake_timestamp", "_SUCCESS", ".done"):
        (tmp_path / "i" / name).touch()
    rlstats_here(*build)
    (tmp_path / "i/.notes").write_text("mine")
    rlstats_here(*build, status=1)
    assert (tmp_path / "i/.notes").read_text() == "mine"


def test_a_list_may_hold_names_beside_numbers(tmp_path):
    dataset = rlstats.open(write_act(tmp_path / "demos", make_episodes([3, 4, 5, 6])))
    assert [episode.steps for episode in dataset.select(["episode_3.hdf5", np.int64(1)])] == [4, 6]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hold_out": 0}, "hold.out"),
        ({"hold_out": 1}, "hold.out"),
        ({"hold_out": 0.5, "split": "test"}, "train and val, not 'test'"),
        ({"hold_out": 0.5, "split_seed": -1}, "split.seed"),
        ({"split_seed": 1}, "--split-seed .* --hold-out"),
        ({"episodes": []}, r"--episodes takes .* not \[\]"),
        ({"exclude_episodes": ":", "best": 0.5, "trim_idle": True}, "no episodes"),
        ({"keep_steps": "2:5"}, "@FILE"),
        ({"keep_steps": {0: slice(0, 4, 2)}}, "@FILE"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(options, cause):
    with pytest.raises(rlstats.RlstatsError, match=cause):
        rlstats.open(EPISODES[:3]).select(**options)


def test_choices_at_their_limits():
    dataset = rlstats.open(EPISODES[:3])
    assert numbers(dataset.select(exclude_episodes=[])) == numbers(dataset.select("1:1,:")) == [0, 1, 2]
    assert [len(dataset.select(hold_out=share)) for share in (0.01, 0.99)] == [2, 1]
    assert len(dataset.select(":2").select(hold_out=0.5)) == 1
    assert dataset[-3].number == 0
    cut = dataset.select(keep_steps={1: (0, 4), 2: (0, 4)}).select(keep_steps={1: (4, 9), 2: (3, 9)})
    assert ranges(cut) == {0: (0, 9), 2: (3, 4)}
    for wrong, cause in (
        (lambda: dataset.select(0).select(hold_out=0.5), "two episodes"),
        (lambda: dataset[-4], "position -4"),
        (lambda: dataset[3], "position 3"),
        (lambda: dataset["0:2"], "names 2 episodes"),
    ):
        with pytest.raises(rlstats.RlstatsError, match=cause):
            wrong()


def test_a_split_that_lists_a_missing_episode_is_refused(tmp_path):
    with pytest.raises(rlstats.RlstatsError, match="the split train lists demo_2"):
        rlstats.open(write_robomimic(tmp_path / "d.h5", EPISODES[:2])).select(split="train")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("positions=\n3 2:7", {"positions=3": "2:7"}),
        ("3 2:7 # [0123abcd]\ndemo_4 1: # [0123abcd]", {"3~0123abcd": "2:7", "demo_4": "1:"}),
        ("episode,stop,steps\n3,9,2:7", {"3": "2:7"}),
        ("episode,start,steps\n3,9,2:7", {"3": "2:7"}),
        ("episode,start,stop,steps\n3,1,4,2:7", {"3": "1:4"}),
        ("3 2:7\nnumbers=", "line 2"),
        ("3 2", "line 1"),
        ("episode,demo,start,stop\n3,9,2,7", {"3": "2:7"}),
        ("start,stop,episode\n2,7,3\n1,7,3", "gives 3 two ranges"),
        (",2,7", "line 1"),
        ("episode,stop\n3,7", "Call the columns"),
        ("episode,start\n3,7", "Call the columns"),
    ],
)
def test_a_list_of_steps_is_recorded_by_episode(tmp_path, text, expected):
    (tmp_path / "keep.txt").write_text(text)
    if isinstance(expected, dict):
        assert steps_by_episode(tmp_path / "keep.txt") == expected
    else:
        with pytest.raises(rlstats.RlstatsError, match=expected):
            steps_by_episode(tmp_path / "keep.txt")


FIELDS = {
    "obs/pos": np.arange(12.0).reshape(6, 2),
    "next_obs/pos": np.arange(2.0, 14).reshape(6, 2),
    "obs/count": np.arange(6),
    "obs/text": np.array(list("abcdef")),
    "dones": np.arange(6) == 5,
}


@pytest.mark.parametrize(
    ("keys", "exclude", "expected"),
    [
        (None, None, ["next_obs/pos", "obs/pos"]),
        ("obs", None, ["next_obs/pos", "obs/count", "obs/pos"]),
        ("obs/pos", "next_obs", ["obs/pos"]),
        ("done*", None, ["dones"]),
        ("*obs*", "obs/pos", ["obs/count"]),
    ],
)
def test_next_observations_go_with_their_observations(keys, exclude, expected):
    dataset = open_dataset(in_memory(FIELDS))
    assert [f.name for f in fields_to_normalize(dataset, rlstats.fit(FIELDS), {}, keys, exclude)] == expected


@pytest.mark.parametrize(
    ("more", "key", "cause"),
    [
        ({}, "obs/text", "obs/text is not rows of numbers"),
        ({"obs/ragged": [[1], [1, 2]] * 3}, "obs", "obs/ragged: its rows differ"),
        ({"next_obs/pos": [[1], [1, 2]] * 3}, "obs/pos", "next_obs/pos: its rows differ"),
    ],
)
def test_a_chosen_field_that_has_no_numbers_says_why(more, key, cause):
    dataset = open_dataset(in_memory(FIELDS | more))
    with pytest.raises(rlstats.RlstatsError, match=cause):
        fields_to_normalize(dataset, rlstats.fit(FIELDS), {}, key)


def test_fit_says_why_it_passes_a_field_over():
    more = {"rgb": np.ones((6, 4, 4, 3), "u1"), "metadata/none": np.ones(0), "rewards": list("abcdef")}
    dataset = open_dataset(in_memory(FIELDS | more))
    verdicts = [fit_verdict(dataset.fields[name]) for name in ("rgb", "dones", "metadata/none")]
    assert verdicts == [(False, "an image"), (False, "a flag"), (False, "no rows")]
    with pytest.raises(rlstats.RlstatsError, match="has no rewards"):
        narrowed(dataset, {"best": 0.5})
    with pytest.raises(rlstats.RlstatsError, match="matches 'obs/pso'"):
        fields_to_normalize(dataset, rlstats.fit(FIELDS), {"preset": {"obs/pso": "none"}})


def test_choosing_only_steps_chooses_all_episodes_and_an_empty_choice_trims_nothing(caplog):
    caplog.set_level("INFO", "rlstats")
    dataset = open_dataset(in_memory(EPISODES[:3]))
    with pytest.raises(rlstats.RlstatsError, match="no episodes"):
        narrowed(dataset, {"trim_idle": True, "exclude_episodes": ":"})
    assert "--trim-idle" not in caplog.text
    assert narrowed(dataset, {"trim_idle": True, "keep_steps": {0: (1, 5)}})[1] is None


@pytest.mark.parametrize(
    ("more", "marked"),
    [
        ({"obs": np.arange(3.0), "actions": np.arange(3) + 5, "a": np.ones(3)}, "actions"),
        ({"obs": np.arange(3.0), "actions": list("abc"), "a": np.ones(3)}, "obs"),
        ({"a": np.ones(9), "dones": np.arange(3) == 2}, "dones"),
    ],
)
def test_a_mark_is_the_checksum_of_the_actions_or_else_the_observations(more, marked):
    """Lists that users have saved hold these marks, so they must never change."""
    marks = Marks(open_dataset(in_memory([more] * 3)))
    mark = f"{zlib.crc32(more[marked].astype('<f4').tobytes(), 3):08x}"
    assert marks.of(0) == mark
    with pytest.raises(rlstats.RlstatsError, match="changed or deleted"):
        marks.find(7, mark, False)


def test_names_take_no_marks_and_numbers_are_never_a_name(tmp_path):
    assert listed_in('demo_4 # [0123abcd]\n5, "a b"\n6 # [0123abcd]', "x") == [
        "demo_4",
        "5",
        "a b",
        "6~0123abcd",
    ]
    for name in ("0,1", "x"):
        np.savez(tmp_path / f"{name}.npz", **EPISODES[0])
    assert EpisodeFinder(open_dataset(tmp_path)).listed("0,1", "--episodes").all()
