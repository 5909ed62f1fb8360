"""A list of episodes never comes to mean other episodes."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import rlstats
from builders import flat_arrays, make_episodes, write_act, write_hdf5, write_robomimic
from rlstats import RlstatsError
from rlstats.datasets.episode_lists import listed_in

EPISODES = make_episodes([20] * 12)
DEMOS = {f"data/demo_{number}": episode for number, episode in enumerate(EPISODES)}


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
    Path("list.txt").write_text(text, newline="")
    assert [episode.number for episode in rlstats.open(DEMOS).select("@list.txt")] == [4, 7]


@pytest.mark.parametrize(
    "text", ["4,3\n7,5\n", "4 3\n7 5\n", ",score\n4,1\n7,2\n", ",0\n3,4\n8,7\n", "4.5\n"]
)
def test_a_table_without_a_column_of_episodes_is_refused(text):
    Path("list.txt").write_text(text)
    with pytest.raises(RlstatsError, match=r"list\.txt"):
        rlstats.open(DEMOS).select("@list.txt")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1,2\n3", "1 2 3"), ("1,2:4\n5,6", "1 2:4 5 6"), ("a,b\nc,d", "a b c d"), ("1,2", "1 2")],
)
def test_lines_that_cannot_be_a_table_are_all_episodes(text, expected):
    assert listed_in(text, "list.txt") == expected.split()


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        ([0, 1, 3], [0, 1, 3]),
        ([1, 2, 3], [0, 1, 2]),
        ([0, 1, 11], [0, 1, 11]),
        ([0, 1, 12], [0, 1, 2]),
        ([0, "01", 1, 4], [0, 1, 2, 3]),
    ],
)
def test_only_gaps_in_a_plain_count_give_episodes_the_numbers_in_their_names(names, numbers):
    dataset = rlstats.open({f"run{name}": episode for name, episode in zip(names, EPISODES, strict=False)})
    assert [episode.number for episode in dataset] == numbers


def test_a_number_that_is_not_there_is_answered_with_those_that_are():
    dataset = rlstats.open({f"run{number}": EPISODES[number] for number in (0, 1, 3)})
    for text, remedy in (("2", "among 0:2,3, or write positions=2"), ("positions=3", "within 0:3")):
        with pytest.raises(RlstatsError, match=remedy):
            dataset.select(text)
