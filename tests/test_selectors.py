"""Sibling options take the same spellings."""

import itertools

import numpy as np
import pytest

import builders
import rlstats
from rlstats import RlstatsError
from rlstats.datasets.episode_choice import as_positions, recorded_choice
from rlstats.datasets.episode_lists import episodes_text, listed_in, steps_by_episode
from rlstats.derived.chunks import ChunkOptions
from rlstats.selectors import OutOfRange, parse_ranges, select_columns

EPISODES = builders.make_episodes([4, 6, 5], width=2)
NAMES = ["left_elbow", "left_Gripper", "right_elbow", "right_gripper"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return builders.write_d4rl(tmp_path_factory.mktemp("selectors") / "d.h5", EPISODES)


@pytest.mark.parametrize(
    ("choice", "steps"),
    [
        (2, 5),
        (np.int64(2), 5),
        (":-1", 10),
        (slice(1, None), 11),
        ([-1, 0], 9),
        (np.array([True, False, True]), 9),
    ],
)
def test_episodes(path, tmp_path, choice, steps):
    assert rlstats.fit(path, episodes=choice)["actions"].rows == steps
    assert rlstats.fit(path, exclude_episodes=choice)["actions"].rows == 15 - steps
    assert rlstats.check(path, episodes=choice).steps == steps
    with rlstats.build_index(path, tmp_path / "index", "uniform", episodes=choice) as index:
        assert np.count_nonzero(index.probabilities()) == steps


@pytest.mark.parametrize("choice", [[True, False], [True] * 4, 3, "-4", "0:4", [0.5], True])
def test_episodes_that_are_not_there(path, choice):
    with pytest.raises(RlstatsError, match="episode"):
        rlstats.fit(path, episodes=choice)


@pytest.mark.parametrize("content", ["0\n2\n", "\ufeff0 # idle\r\n\r\n2 \r\n", "[0, 2]", "0 : 1; 2"])
def test_a_list_of_episodes_as_people_save_it(path, tmp_path, content):
    (tmp_path / "list.txt").write_text(content, newline="")
    assert rlstats.fit(path, exclude_episodes=f"@{tmp_path}/list.txt")["actions"].rows == 6


def test_a_key_may_begin_with_a_slash(path, tmp_path):
    stats = rlstats.fit(path, keys="/observations")
    copy = rlstats.apply(path, stats, tmp_path / "copy.h5", preset={"/observations": "minmax"})
    assert copy.fields["next_observations"].preset == "minmax"


@pytest.mark.parametrize("choice", [":-1", 0, [True, False], "!1", slice(1)])
def test_columns(path, choice):
    assert rlstats.fit(path).normalizer("actions", columns=choice).mask.tolist() == [True, False]
    deltas = rlstats.fit(path, delta_from="observations", delta_columns=choice)["actions"]
    actions, states = (
        builders.joined(EPISODES, "actions"),
        builders.joined(EPISODES, "observations", slice(-1)),
    )
    np.testing.assert_allclose(deltas.mean, (actions - states * [1, 0]).mean(0), 1e-6)


@pytest.mark.parametrize(
    ("choice", "columns"),
    [("!*gripper*", [0, 2]), ("right_*, 0", [2, 3, 0]), ("left_*,!left_elbow", [1]), ("arm", [0, 1])],
)
def test_columns_by_name(choice, columns):
    assert select_columns(choice, 4, "action", names=NAMES, groups={"arm": range(2)}) == columns


def test_a_name_that_no_column_has():
    with pytest.raises(RlstatsError, match="Did you mean left_elbow"):
        select_columns("left_elbo", 4, "action", names=NAMES)


def test_ranges_are_slices_that_must_fit():
    items, bounds = [0, 1, 2], [None, *range(-5, 6)]
    for first, stop in itertools.product(bounds, bounds):
        text = f"{first}:{stop}".replace("None", "")
        if None not in (first, stop) and 0 <= stop < first:
            with pytest.raises(RlstatsError, match="ascending"):
                parse_ranges(text, 3)
        elif first in (None, *range(-3, 3)) and stop in (None, *range(-3, 4)):
            assert [*parse_ranges(text, 3)[0]] == items[first:stop]
        else:
            with pytest.raises(OutOfRange) as caught:
                parse_ranges(text, 3)
            assert caught.value.args[0] in (first, stop, (stop or 0) - 1)
            assert caught.value.args[0] not in range(-3, 3)


@pytest.mark.parametrize(
    ("choice", "known", "expected"),
    [
        (slice(None, None, 2), {}, [0, 2]),
        ([True, False, True, True], {"names": NAMES}, [0, 2, 3]),
        ("arm", {"groups": {"arm": [1, 3]}}, [1, 3]),
        ("left", {"groups": {"arm": [1, 3]}}, "is named 'left'"),
        ("a,b", {"names": ["a", "b", "a,b", "d"]}, [2]),
        ("a", {"names": ["A", "a", "c", "d"]}, [1]),
        ([False] * 4, {}, "selects no column"),
        (slice(0, 9), {}, "has 4 columns"),
        (True, {}, "not True"),
        ([False] * 7 + [True, False, True], {}, "10 booleans for 4"),
        ("1.5", {}, "takes numbers and ranges"),
        ("0,2:2", {}, "selects no column"),
        ("0,!0", {}, "selects no column"),
        ("4", {}, "has 4 columns"),
    ],
)
def test_a_choice_of_columns_is_met_or_refused(choice, known, expected):
    if isinstance(expected, list):
        assert select_columns(choice, 4, "action", **known) == expected
    else:
        with pytest.raises(RlstatsError, match=expected):
            select_columns(choice, 4, "action", **known)


@pytest.mark.parametrize(
    ("choice", "columns"),
    [
        ([2, 3, 0], [2, 3, 0]),
        ((-2, -1, 0, 1), [2, 3, 0, 1]),
        (slice(None, None, -1), [3, 2, 1, 0]),
        ({-1, 0}, [0, 3]),
    ],
)
def test_columns_keep_the_order_of_their_numbers(choice, columns):
    assert select_columns(choice, 4, "action") == columns


def test_a_pose_keeps_the_order_of_its_columns_and_episodes_have_none(path):
    options = ChunkOptions.of(delta_from="state", relative_pose={(3, 4, 5, 0, 1, 2): "xyz-rotvec"})
    assert options.relative_pose == ("3:6,0:3=xyz-rotvec",)
    assert episodes_text([-1, 2, 0, 1, 0], "--episodes") == "0:3,-1"


def test_only_what_chooses_something_is_recorded():
    assert recorded_choice({"trim_idle": False, "keep_steps": {}}) == {}
    assert recorded_choice({"hold_out": 0.5}) == {"hold_out": 0.5, "split": "train", "split_seed": 0}
    assert as_positions(np.zeros(0, int), 3) == "0:0 of 3"


@pytest.mark.parametrize(
    ("content", "expected"),
    [("[1, 2,\n 3, 4]", ["1", "2", "3", "4"]), ("9007199254740993\n1e1", ["9007199254740993", "10"])],
)
def test_a_list_in_brackets_is_no_table_and_long_numbers_stay_exact(content, expected):
    assert listed_in(content, "list.txt") == expected


def test_the_best_of_no_episodes_are_none(path):
    with pytest.raises(RlstatsError, match=r"no episodes of .* are selected"):
        rlstats.open(path).select(0, exclude_episodes=0, best=0.5)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a 1:2\ndemo 3:4", {"a": "1:2", "demo": "3:4"}),
        ("episode,start,stop\ndemo,3,4", {"demo": "3:4"}),
        ("a,3,\n", {"a": "3:"}),
    ],
)
def test_only_the_first_line_of_a_list_of_steps_is_a_heading(tmp_path, content, expected):
    (tmp_path / "steps.txt").write_text(content)
    assert steps_by_episode(tmp_path / "steps.txt") == expected


def test_numbers_are_those_in_the_names_and_a_wrong_one_gets_the_choices(path):
    groups = {f"run{n}/{name}": own for n, one in enumerate(EPISODES, 1) for name, own in one.items()}
    assert [rlstats.open(groups)[text].steps for text in ("1", "numbers=1")] == [6, 4]
    with pytest.raises(RlstatsError, match="within 0:3"):
        rlstats.open(path).select(5)
