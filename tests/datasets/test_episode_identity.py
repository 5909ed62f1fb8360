"""A list of episodes never comes to mean other episodes."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import rlstats
from builders import flat_arrays, make_episodes, write_act, write_hdf5, write_robomimic
from rlstats import RlstatsError

EPISODES = make_episodes([20] * 12)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def taken(path, **choice):
    """Which of EPISODES are chosen, by their values."""
    key = "action" if Path(path).is_dir() else "actions"
    firsts = [episode["actions"][0, 0] for episode in EPISODES]
    return [firsts.index(episode[key][0, 0]) for episode in rlstats.open(path).select(**choice)]


def without(*numbers):
    return [number for number in range(12) if number not in numbers]


def test_names_choose_episodes():
    write_act("arm", EPISODES)
    write_robomimic("d.h5", EPISODES)
    assert taken("arm", episodes="episode_10.hdf5,episode_1,3:5") == [1, 3, 4, 10]
    assert taken("d.h5", exclude_episodes=["demo_2", "data/demo_11"]) == without(2, 11)
    assert rlstats.open("d.h5")["demo_10"].number == 10
    with pytest.raises(RlstatsError, match="demo_12"):
        taken("d.h5", episodes="demo_12")
    write_robomimic("e.h5", EPISODES[3:])
    with pytest.raises(RlstatsError, match=r"d\.h5/data/demo_2, e\.h5/data/demo_2"):
        rlstats.fit(["d.h5", "e.h5"], episodes="demo_2")
    assert rlstats.fit(["d.h5", "e.h5"], episodes="e.h5").episodes["length"].rows == 9


@pytest.mark.parametrize("deleted", [0, 1, 5])
def test_numbers_are_refused_or_keep_their_meaning_after_a_deletion(deleted):
    write_act("arm", EPISODES)
    Path(f"arm/episode_{deleted}.hdf5").unlink()
    with pytest.raises(RlstatsError, match="numbers=" if deleted < 5 else "no episode 5"):
        taken("arm", exclude_episodes=5)
    assert taken("arm", exclude_episodes="numbers=7") == without(deleted, 7)
    assert taken("arm", episodes=11) == [11]


def test_groups_that_count_from_one_keep_their_positions_but_not_in_a_saved_list():
    write_hdf5(
        "d.h5", {f"run{n + 1}/{k}": v for n, episode in enumerate(EPISODES) for k, v in episode.items()}
    )
    assert taken("d.h5", episodes=1) == [1]
    Path("list.txt").write_text("1\n")
    with pytest.raises(RlstatsError, match="ambiguous"):
        taken("d.h5", episodes="@list.txt")
    with pytest.raises(RlstatsError, match="ambiguous"):
        rlstats.fit("d.h5", episodes="@list.txt")


def test_an_empty_episode_keeps_its_number():
    values = np.repeat([0.0, 2, 3], 5)[:, None]
    write_hdf5("d.h5", {"data/state": values, "data/action": values, "meta/episode_ends": [5, 5, 10, 15]})
    assert [(episode.number, episode["state"][0, 0]) for episode in rlstats.open("d.h5")] == [
        (0, 0),
        (2, 2),
        (3, 3),
    ]


def spoilt(numbers):
    episodes = [dict(EPISODES[number]) for number in numbers]
    for episode in (episodes[numbers.index(n)] for n in (4, 9) if n in numbers):
        episode["observations"] = episode["observations"] * np.nan
    return episodes


@pytest.mark.parametrize("write", [write_robomimic, lambda path, own: write_hdf5(path, flat_arrays(own))])
def test_suspects_are_found_again_after_renumbering(write):
    write("d.h5", spoilt(without()))
    assert {one.episode for one in rlstats.check("d.h5", suspects="bad.txt").suspects} == {4, 9}
    write("d.h5", spoilt(without(1)))
    assert taken("d.h5", exclude_episodes="@bad.txt") == without(1, 4, 9)
    write("d.h5", spoilt(without(4)))
    with pytest.raises(RlstatsError, match=r"episode 4 .* changed or deleted"):
        taken("d.h5", exclude_episodes="@bad.txt")


def test_suspects_are_named_and_may_be_deleted():
    write_robomimic("d.h5", [*spoilt(without()), EPISODES[2]])
    report = rlstats.check("d.h5", suspects="bad.txt")
    assert {one.name for one in report.suspects} == {"data/demo_4", "data/demo_9", "data/demo_12"}
    assert "data/demo_9" in Path("bad.txt").read_text()
    with h5py.File("d.h5", "r+") as file:
        del file["data/demo_4"], file["data/demo_12"]
    assert taken("d.h5", exclude_episodes="@bad.txt") == without(4, 9)


@pytest.mark.parametrize(
    "text",
    [
        ",0\n0,4\n1,7\n",
        "4.000000000000000000e+00\n7.000000000000000000e+00\n",
        "episode,score\n4,0.3\n7,5\n",
        ',episode_index,why\r\n0,4,"slow, shaky"\r\n1,7,dropped\r\n',
        "\ufeffEpisode;Score\r\n4;0,3\r\n7;5\r\n;\r\n",
        "episode\n4\n7",
        "[4, 7]",
        "[\n  4,\n  7\n]\n",
        '["demo_4", "demo_7"]',
        "4, 7,\n",
        "4 7 # typed\n\n",
        "demo_4\n  data/demo_7  # dropped it\n",
    ],
)
def test_lists_as_people_save_them(text):
    write_robomimic("d.h5", EPISODES)
    Path("list.txt").write_text(text, newline="")
    assert taken("d.h5", exclude_episodes="@list.txt") == without(4, 7)


@pytest.mark.parametrize(
    "text", ["4,3\n7,5\n", "4 3\n7 5\n", ",score\n4,1\n7,2\n", ",0\n3,4\n8,7\n", "4.5\n"]
)
def test_a_table_without_a_column_of_episodes_is_refused(text):
    write_robomimic("d.h5", EPISODES)
    Path("list.txt").write_text(text)
    with pytest.raises(RlstatsError, match=r"list\.txt"):
        taken("d.h5", exclude_episodes="@list.txt")
