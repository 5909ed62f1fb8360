"""Arrays with two leading axes, on each side of each rule in docs/reference/layouts.md."""

import numpy as np
import pytest

import rlstats
from rlstats.datasets.description import Description, Question
from rlstats.describe.layouts.episode_axis import _smooth_axis
from rlstats.describe.opening import open_as_fitted, open_dataset, with_kind_for_row_axes
from rlstats.storage.memory import in_memory
from support import rlstats_here

EPISODES, ENVIRONMENTS = "episode-axis", "environment-axis"


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def along(axis, *shape):
    """States that change little along one axis."""
    return 3 * noise(*shape).take([0], axis) + 0.05 * noise(*shape).cumsum(axis)


def flags(count, steps, *places):
    marks = np.zeros((count, steps), bool)
    for place in places:
        marks[place] = True
    return marks


def scored(obs, count=None, steps=None, **more):
    return {"obs": obs, "rewards": noise(count or len(obs), steps or obs.shape[1]), **more}


def acting(obs, **more):
    return {"obs": obs, "actions": noise(*obs.shape[:2], 2), **more}


def read(source, **said):
    return open_dataset(
        in_memory(source) if isinstance(source, dict) else source, said=Description.of(**said)
    )


def layout_of(source):
    """Return the layout, or `rows` for any that is not folded, or if it is open the likeliest and a ?."""
    with read(source) as dataset:
        fact = dataset.facts["layout"]
    if isinstance(fact, Question):
        assert fact.spoils_rows
        return fact.choices[0]["layout"] + "?"
    assert fact.is_notable or fact.answer not in (EPISODES, ENVIRONMENTS)
    return fact.answer if fact.answer in (EPISODES, ENVIRONMENTS) else "rows"


def sharing(rewards):
    """Two columns with the same two episodes and the same rewards."""
    return {"obs": along(0, 20, 2, 4), "rewards": np.c_[rewards, rewards], "dones": flags(20, 2, 9, 19)}


WINDOWS = np.stack([noise(30, 3)[first : first + 12] for first in range(10)])
# Steps that drift along the first axis, and whose parts lie close together.
DRIFTING = 20 * along(0, 40, 1, 3) + 0.01 * noise(40, 9, 3)
STAYING = np.arange(12) >= np.arange(2, 12)[:, None]
ONCE = np.arange(12) == np.arange(2, 12)[:, None]
AFTER = (STAYING & ~ONCE)[..., None]
APART = (3, 0), (5, 1)

CASES = {
    "named and smooth": ({"trajectories": along(1, 20, 9, 3)}, EPISODES),
    "named but short": ({"trajectories": along(1, 5, 8, 3)}, "rows"),
    "named and rough": ({"trajectories": noise(5, 12, 3)}, "episode-axis?"),
    "named but smooth the other way": ({"trajectories": along(0, 5, 12, 3)}, "rows"),
    "unnamed and smooth": ({"scans": along(1, 11, 12, 3)}, "episode-axis?"),
    "unnamed and square": ({"scans": along(1, 12, 12, 3)}, "rows"),
    "unnamed and rough": ({"scans": noise(5, 12, 3)}, "rows"),
    "a final observation": (scored(noise(40, 5, 3), 40, 4), EPISODES),
    "a final number": (scored(noise(40, 10), 40, 9), EPISODES),
    "a column more than rewards": (scored(noise(40, 9), 40, 8), "rows"),
    "closing flags": (scored(noise(40, 4, 3), dones=flags(40, 4, np.s_[:, -1])), EPISODES),
    "flags everywhere": (scored(noise(40, 4, 3), dones=flags(40, 4, np.s_[:])), "plain?"),
    "smooth along the second": (scored(along(1, 40, 4, 3)), EPISODES),
    "drifting and short": (scored(DRIFTING[:, :8]), "plain?"),
    "drifting and long": (scored(DRIFTING), EPISODES),
    "windows": (scored(WINDOWS), "rows"),
    "environments": (scored(along(0, 20, 3, 4), dones=flags(20, 3, *APART)), ENVIRONMENTS),
    "environments without ends": (scored(along(0, 20, 3, 4), dones=flags(20, 3)), "environment-axis?"),
    "environments without flags": (scored(along(0, 20, 3, 4)), "environment-axis?"),
    "one more row": (scored(noise(21, 3, 4), 20, dones=flags(20, 3, *APART)), ENVIRONMENTS),
    "one more row and starts": (scored(noise(21, 3, 4), 20, is_first=flags(20, 3, *APART)), ENVIRONMENTS),
    "one more row and no ends": (scored(noise(21, 3, 4), 20, dones=flags(20, 3)), "environment-axis?"),
    "one more row and one end": (scored(noise(21, 3, 4), 20, dones=flags(20, 3, 19)), "flat?"),
    "a shared time limit": (scored(along(0, 20, 3, 4), dones=flags(20, 3, 3, 11, 19)), "environment-axis"),
    "shared ends of rough states": (scored(noise(20, 9, 4), dones=flags(20, 9, 3, 9, 19)), "flat?"),
    "early flags, square": (scored(noise(10, 10, 3), dones=flags(10, 10, *APART)), "episode-axis?"),
    "early flags, tall": (scored(noise(11, 10, 3), dones=flags(11, 10, *APART)), "environment-axis?"),
    "flags that stay": (scored(noise(10, 12, 3), dones=STAYING), EPISODES),
    "blanks after flags": (scored(noise(10, 12, 3), dones=ONCE, actions=noise(10, 12, 2) * ~AFTER), EPISODES),
    "actions after flags": (scored(noise(10, 12, 3), dones=ONCE, actions=noise(10, 12, 2)), "episode-axis?"),
    "nine rewards": (scored(noise(100, 9, 3)), EPISODES),
    "eight rewards in few rows": (scored(noise(64, 8, 3)), EPISODES),
    "eight rewards in many rows": (scored(noise(65, 8, 3)), "plain?"),
    "rows of floats": (scored(noise(20, 4)), "plain?"),
    "rows of whole numbers": (scored(noise(20, 4).argsort() + 1), EPISODES),
    "no observations": ({"actions": noise(20, 4, 2), "rewards": noise(20, 4)}, EPISODES),
    "a flag a row": (scored(noise(20, 9, 3), dones=np.arange(20) == 19), "flat?"),
    "unscored, smooth along the first": (acting(along(0, 10, 9, 3)), "rows"),
    "unscored windows": (acting(WINDOWS), "rows"),
    "unscored and long": (acting(noise(10, 9, 3)), EPISODES),
    "unscored and short": (acting(along(1, 10, 8, 3)), "plain?"),
    "unscored and drifting": (acting(DRIFTING), "plain?"),
    "drifting with a reward a row": (acting(DRIFTING, rewards=noise(40)), "rows"),
    "rough with a reward a row": (acting(noise(10, 9, 3), rewards=noise(10)), "plain?"),
    "smooth with a reward a row": (acting(along(1, 10, 9, 3), rewards=noise(10)), EPISODES),
    "seven rows of floats": (acting(noise(7, 9)), "plain?"),
    "eight rows of floats": (acting(noise(8, 9)), EPISODES),
    "rough without actions": ({"obs": noise(10, 9, 3), "x": noise(10, 9)}, "plain?"),
    "smooth without actions": ({"obs": along(1, 10, 9, 3), "x": noise(10, 9)}, EPISODES),
    "one more row of values": (
        scored(noise(20, 9, 4), dones=flags(20, 9, *APART), v=noise(21, 9)),
        "environment-axis?",
    ),
    "one more row and no flags": (scored(noise(21, 3, 4), 20), "rows"),
    "columns of one": ({"x": noise(10, 9, 1), "y": noise(10, 9, 1)}, "rows"),
    "columns of none": ({"x": noise(10, 9, 0), "y": noise(10, 9)}, "rows"),
    "two steps that close": (scored(noise(40, 2, 3), dones=flags(40, 2, np.s_[:, -1])), EPISODES),
    "one end": (scored(along(0, 20, 3, 4), dones=flags(20, 3, (3, 1))), ENVIRONMENTS),
    "one early end for all": (scored(along(0, 20, 3, 4), dones=flags(20, 3, 7, 11, 19)), ENVIRONMENTS),
    "two early ends for all": (scored(along(0, 20, 3, 4), dones=flags(20, 3, 7, 11, 14)), "flat?"),
    "drifting beside no columns": (scored(noise(40, 8, 0), x=DRIFTING[:, :8]), "plain?"),
    "eight rows that drift": (scored(np.tri(8)[:, None] + 0.001 * noise(8, 8, 8)), "plain?"),
    "seven rows that drift": (scored(np.tri(7)[:, None] + 0.001 * noise(7, 8, 7)), EPISODES),
    "a float for an action": ({"obs": noise(10, 9, 3), "actions": noise(10, 9)}, "plain?"),
    "a whole number for an action": ({"obs": noise(10, 9, 3), "actions": noise(10, 9).argsort()}, EPISODES),
    "a flag that clears once": (
        scored(noise(10, 12, 3), dones=flags(10, 12, (3, 0), np.s_[3, 2:])),
        "episode-axis?",
    ),
    "two smooth episodes": ({"obs": along(1, 2, 9, 3), "x": noise(2, 9)}, EPISODES),
    "rough, and then still": (
        {"obs": noise(10, 12, 3)[:, np.arange(12).clip(0, 3)], "x": noise(10, 12)},
        "plain?",
    ),
    "chunks of ALOHA": ({"action": noise(10, 9, 3), "observations/qpos": noise(10, 9, 3)}, "rows"),
    "a reward for all that changes at resets": (sharing(np.minimum(np.arange(20), 5)), ENVIRONMENTS),
    "a reward for all that changes more often": (sharing(np.minimum(np.arange(20), 6)), "flat?"),
    "a time limit for two, and no reward": (
        acting(along(0, 20, 2, 4), dones=flags(20, 2, 9, 19)),
        ENVIRONMENTS,
    ),
    "weights beside": (scored(noise(10, 9, 3)) | {"metadata/w": noise(50, 50, 3)}, EPISODES),
}


@pytest.mark.parametrize("case", CASES)
def test_the_layout_follows_the_evidence(case):
    assert layout_of(CASES[case][0]) == CASES[case][1]


@pytest.mark.parametrize(("first", "second", "axis"), [(2, 4, None), (2, 5, 0), (4, 2, None), (5, 2, 1)])
def test_an_axis_is_smooth_if_states_change_less_than_half_as_much_along_it(first, second, axis):
    assert _smooth_axis(1 + np.indices((4, 4)).transpose(1, 2, 0) * [first, second]) == axis


def padded(filler, lengths=(12, 5, 9, 12, 3), **more):
    is_step = (np.arange(12) < np.array(lengths)[:, None])[..., None]
    arrays = acting(noise(5, 12, 3))
    return {name: np.where(is_step, own, filler(own)) for name, own in arrays.items()} | more


def last_step(values):
    return values[np.arange(5), np.array(LENGTHS) - 1, None]


def leading(lengths):
    return {name: own[:, ::-1] for name, own in padded(np.zeros_like, lengths).items()}


def blank_at(arrays, *places):
    for values in arrays.values():
        for place in places:
            values[place] = 0
    return arrays


LENGTHS, FULL, NEARLY = [12, 5, 9, 12, 3], [12] * 5, [12, 11, 12, 11, 11]
MASK, NEAR_MASK = (np.arange(12) < np.array(own)[:, None] for own in (LENGTHS, NEARLY))
LAST = np.arange(12) == np.array(LENGTHS)[:, None] - 1
PADDINGS = {
    "NaN": (padded(lambda own: np.nan), "zeros", LENGTHS),
    "a value": (padded(lambda own: -1), "value:-1.0", LENGTHS),
    "a value for each": (padded(lambda own: np.arange(1, 6)[:, None, None]), "constant", LENGTHS),
    "repeats": (padded(last_step), "repeats", LENGTHS),
    "leading": (leading([12, 10, 11, 12, 12]), "leading", [12, 10, 11, 12, 12]),
    "a start from the origin": (leading(NEARLY), "none", FULL),
    "leading and other blanks": (blank_at(leading(LENGTHS), (0, 6)), "none", FULL),
    "a table": (padded(np.copy, episode_lengths=[12, 0, 9, 1, 3]), "lengths:episode_lengths", [12, 9, 1, 3]),
    "a table of other sizes": (padded(np.copy, image_size=LENGTHS), "none", FULL),
    "a table beyond the steps": (padded(np.copy, episode_lengths=[13, 5, 9, 12, 3]), "none", FULL),
    "a table below zero": (padded(np.copy, episode_lengths=[12, -1, 9, 12, 3]), "none", FULL),
    "a table with NaN": (padded(np.copy, episode_lengths=[12, np.nan, 9, 12, 3]), "none", FULL),
    "a table of fractions": (padded(np.copy, episode_lengths=[12, 4.5, 9, 12, 3]), "none", FULL),
    "a table of zeros": (padded(np.copy, episode_lengths=[0] * 5), "none", FULL),
    "a mask": (padded(np.copy, mask=MASK), "mask:mask", LENGTHS),
    "a mask of last steps": (padded(np.copy, mask=NEAR_MASK), "none", FULL),
    "a mask of blank last steps": (padded(np.zeros_like, NEARLY, mask=NEAR_MASK), "mask:mask", NEARLY),
    "flags before blanks": (padded(np.zeros_like, dones=LAST), "after:dones", LENGTHS),
    "flags for some": (padded(np.zeros_like, dones=LAST & (np.arange(12) > 4)), "zeros", LENGTHS),
    "flags throughout the blanks": (
        padded(np.zeros_like, [12, 11, 9, 12, 3], dones=np.arange(12) >= np.c_[[12, 11, 9, 12, 3]]),
        "zeros",
        [12, 11, 9, 12, 3],
    ),
    "one row that repeats": (
        {name: own[:, [*range(11), 10]] for name, own in padded(np.copy).items()},
        ["repeats", "none"],
        FULL,
    ),
    "blanks anywhere": (blank_at(padded(np.copy), np.s_[:, 3:9:2], (1, 11)), "none", FULL),
    "a blank step too": (blank_at(padded(np.zeros_like), (0, 6)), ["zeros", "none"], FULL),
    "whole numbers that repeat": (
        {name: (99 * own).astype(int) for name, own in padded(last_step).items()},
        ["repeats", "none"],
        FULL,
    ),
    "whole zeros": (
        {n: (99 * own).astype(int) for n, own in padded(np.zeros_like).items()},
        "zeros",
        LENGTHS,
    ),
    "a table of other numbers": (padded(np.copy, episode_scores=LENGTHS), "none", FULL),
    "a table of text": (padded(np.copy, episode_lengths=list("abcde")), "none", FULL),
    "a table that is too short": (padded(np.copy, episode_lengths=[3, 4]), "none", FULL),
    "a mask of two last steps": (
        padded(np.copy, mask=np.arange(12) < np.c_[[10] * 5]),
        "mask:mask",
        [10] * 5,
    ),
    "a mask of first steps": (padded(np.copy, mask=NEAR_MASK[:, ::-1]), "mask:mask", NEARLY),
    "flags on last steps": (padded(np.copy, dones=flags(5, 12, np.s_[:, -1])), "none", FULL),
    "flags without actions": ({"obs": padded(np.zeros_like)["obs"], "dones": LAST}, "zeros", LENGTHS),
    "zeros, and a step that repeats": (
        {n: own[:, [0, 0, *range(2, 12)]] for n, own in padded(np.zeros_like).items()},
        "zeros",
        LENGTHS,
    ),
    "one column that repeats": (
        {n: own[..., :1] for n, own in padded(last_step).items()},
        "repeats",
        LENGTHS,
    ),
    "two columns of a value": (
        {n: own[..., :2] for n, own in padded(lambda own: -1).items()},
        "value:-1.0",
        LENGTHS,
    ),
    "three times the blanks of chance": (
        blank_at(padded(np.zeros_like, [10] * 5), np.s_[:, 1:9:2]),
        "none",
        FULL,
    ),
    "more blanks than that": (
        blank_at(padded(np.zeros_like, [10] * 5), np.s_[:, 3:9:2], np.s_[1:, 1]),
        ["zeros", "none"],
        FULL,
    ),
    "beside text, nothing and pictures": (
        {
            "obs/a": np.full((5, 12), "x"),
            "obs/b": noise(5, 12, 0),
            "obs/c": np.ones((5, 12, 4, 4, 3), "u1"),
            "obs/d": padded(np.zeros_like)["obs"],
        },
        "zeros",
        LENGTHS,
    ),
    "nothing to show it": ({"rewards": noise(5, 12) * MASK, "x": noise(5, 12)}, "none", FULL),
}


@pytest.mark.parametrize("case", PADDINGS)
def test_padding_follows_the_evidence(case):
    arrays, *expected = PADDINGS[case]
    with read(arrays, layout=EPISODES) as dataset:
        fact = dataset.facts["padding"]
        found = [one["padding"] for one in fact.choices] if isinstance(fact, Question) else fact.answer
        assert [found, dataset.episodes.length.tolist()] == expected
        assert isinstance(fact, Question) or fact.is_notable == (found != "none")


def test_padding_is_told_with_its_value_and_its_episodes():
    with read(padded(lambda own: -1), layout=EPISODES) as dataset:
        assert "of 3 episodes are all -1.0 in actions and obs" in dataset.facts["padding"].because


def test_an_empty_episode_has_no_final_observation_and_keeps_its_number():
    arrays = {"obs": noise(3, 5, 3), "actions": noise(3, 4, 2), "n": [1, 0, 4], "dones": flags(3, 4)}
    for said in ({}, {"episode_ends": "dones"}):
        dataset = rlstats.open(arrays, layout=EPISODES, padding="lengths:n", **said)
        assert [(one.number, len(one["obs"])) for one in dataset] == [(0, 2), (2, 5)]


def test_what_is_stated_to_be_metadata_has_no_say_in_the_axes():
    with read({"x": noise(4, 9, 3), "w": noise(20, 20)}, layout=EPISODES, roles={"w": "metadata"}) as dataset:
        assert dataset.episodes.length.tolist() == [9] * 4


@pytest.mark.parametrize("rule", ["mask:obs", "mask:holes", "mask:finals", "lengths:few", "lengths:zeros"])
def test_a_rule_of_padding_that_does_not_fit_is_refused(rule):
    more = {"holes": ~LAST, "finals": np.ones((5, 13)), "few": [3, 4], "zeros": [0] * 5}
    with pytest.raises(rlstats.RlstatsError, match=rf"--padding {rule} .* its 5 episodes .* 12 steps"):
        read(padded(np.copy, **more), layout=EPISODES, padding=rule)


@pytest.mark.parametrize(
    ("blanks", "stated", "lengths"),
    [
        ([np.s_[7:, 1]], None, [10, 7, 10]),
        ([np.s_[:, 1]], None, [10, 10]),
        ([np.s_[7:, 1]], "none", [10, 10, 10]),
        ([np.s_[7:, 1]], "repeats", [10, 10, 10]),
        ([np.s_[:, 0], np.s_[1:, 1]], None, [1, 10]),
        ([np.s_[9:, 1]], "zeros", [10, 9, 10]),
        ([np.s_[9:]], None, [10, 10, 10]),
        ([np.s_[:]], None, [10, 10, 10]),
        ([np.s_[7:, 1], (2, 0)], None, [10, 10, 10]),
        ([np.s_[7:, 1], (2, 0)], "zeros", [10, 7, 10]),
    ],
)
def test_an_environment_may_stop_before_the_others(blanks, stated, lengths):
    with read(blank_at(acting(noise(10, 3, 4)), *blanks), layout=ENVIRONMENTS, padding=stated) as dataset:
        assert dataset.episodes.length.tolist() == lengths
        assert sum(lengths) == 30 or dataset.facts["padding"][::2] == ("zeros", True)


def test_one_last_row_of_nan_is_padding_in_an_environment():
    arrays = acting(noise(10, 3, 4))
    for values in arrays.values():
        values[9, 1] = np.nan
    with read(arrays, layout=ENVIRONMENTS) as dataset:
        assert dataset.episodes.length.tolist() == [10, 9, 10]


@pytest.mark.parametrize(
    ("place", "lengths"), [((9, 0), [10, 10]), ((7, 0), [9, 1, 10]), ((0, 1), [10, 2, 8]), ((9, 1), [10, 10])]
)
def test_a_flag_before_the_last_step_stays_within_its_environment(place, lengths):
    arrays = {"rewards": noise(10, 3), "x": flags(10, 3, place)}
    with read(arrays, layout=ENVIRONMENTS, episode_ends="before:x", last_row="step") as dataset:
        assert (dataset.episodes.length.tolist(), dataset.answer("padding")) == ([*lengths, 10], "none")


@pytest.mark.parametrize(
    ("said", "more", "lengths"),
    [
        ({}, {}, [6, 4, 4, 6]),
        ({}, {"timeouts": flags(10, 2)}, [10, 4, 6]),
        ({"episode_ends": "terminals"}, {}, [10, 4, 6]),
        ({"episode_ends": "none"}, {}, [10, 10]),
    ],
)
def test_next_observations_show_the_time_limits_of_environments(said, more, lengths):
    states = along(0, 11, 2, 3)
    obs, next_obs = states[:-1].copy(), states[1:].copy()
    for row, environment in ((6, 0), (4, 1)):
        obs[row:, environment] += 5
        next_obs[row:, environment] += 5
    arrays = acting(obs, next_obs=next_obs, terminals=flags(10, 2, (3, 1)), **more)
    with read(arrays, layout=ENVIRONMENTS, **said) as dataset:
        assert dataset.episodes.length.tolist() == lengths


@pytest.mark.parametrize("is_smooth", [True, False])
@pytest.mark.parametrize("share", [0, 0.1, 1])
def test_noise_in_the_next_observations_of_environments_is_asked_about(is_smooth, share):
    states = along(0, 61, 3, 4) if is_smooth else noise(61, 3, 4)
    dones, is_noisy = flags(60, 3, (19, 0), (39, 0), (25, 1), (45, 1), (30, 2)), noise(60, 3, 1) > 1.28
    next_obs = states[1:] + 5 * dones[..., None] + 0.01 * (is_noisy * bool(share) | (share == 1))
    arrays = acting(states[:-1], next_obs=next_obs, dones=dones)
    with read(arrays, layout=ENVIRONMENTS) as dataset:
        fact = dataset.facts["episode_ends"]
    assert isinstance(fact, Question) == (share == 0.1)  # A constant offset shows no ends at all.
    said = fact.choices[0] if share == 0.1 else {}
    found = [episode.steps for episode in rlstats.open(arrays, layout=ENVIRONMENTS, **said)]
    assert found == [20, 20, 20, 26, 20, 14, 31, 29]


@pytest.mark.parametrize(
    ("places", "lengths"),
    [
        ([(0, 4)], [5, 7, 12]),
        ([np.s_[:, 8:]], [12, 12]),
        ([np.s_[:, -1]], [12, 12]),
        ([(0, 4), (0, 5)], [5, 1, 6, 12]),
    ],
)
def test_flags_cut_the_first_axis_further_unless_they_stay_set(places, lengths):
    with read(acting(noise(2, 12, 3), dones=flags(2, 12, *places)), layout=EPISODES) as dataset:
        assert dataset.episodes.length.tolist() == lengths
        assert dataset.boundary == ("dones" if len(lengths) > 2 else "the first axis")


def test_a_folded_layout_needs_two_axes():
    with pytest.raises(rlstats.RlstatsError, match=r"environment-axis layout .* --layout"):
        read({"actions": noise(9)}, layout=ENVIRONMENTS)


@pytest.mark.parametrize(
    ("counts", "has_flags", "said", "is_open"),
    [
        ([5, 7], False, {}, True),
        ([7, 5, 5], False, {}, True),
        ([7, 7, 5], False, {}, False),
        ([5, 5], False, {}, False),
        ([5, 8], False, {}, False),
        ([5, 7], True, {}, False),
        ([5, 7], False, {"layout": EPISODES}, False),
    ],
)
def test_short_files_of_unequal_size_may_each_be_an_episode(tmp_path, counts, has_flags, said, is_open):
    for number, count in enumerate(counts):
        more = {"dones": flags(count, 12, np.s_[:, -1])} if has_flags else {}
        np.savez(tmp_path / f"{number}.npz", **acting(along(1, count, 12, 3), seed=[1, 2], **more))
    with read(tmp_path, **said) as dataset:
        assert isinstance(dataset.facts["layout"], Question) == is_open
        assert dataset.episodes.length.tolist() == [12] * sum(counts)


def test_row_axes_count_the_stored_axes_unless_those_are_padded():
    arrays = acting(noise(10, 9, 3))
    np.testing.assert_allclose(rlstats.fit(arrays, row_axes=2)["obs"].mean, arrays["obs"].mean((0, 1)))
    stated = rlstats.fit(arrays, row_axes=2, layout=EPISODES)
    np.testing.assert_allclose(stated["obs"].mean, arrays["obs"].mean())
    with pytest.raises(rlstats.RlstatsError, match="--row-axes would count the padding"):
        rlstats.fit(padded(np.zeros_like), row_axes=2)
    assert rlstats.fit(padded(np.zeros_like), row_axes=2, layout=EPISODES)["obs"].rows == 3 * sum(LENGTHS)
    assert rlstats.fit([arrays] * 2, row_axes=2)["obs"].rows == 2 * 10 * 9
    for shape, kind in (((9, 21, 3), "numeric"), ((2, 21, 21, 3), "image")):
        with read({"x": np.ones((2, *shape), "u1")}, layout="plain") as dataset:
            assert [with_kind_for_row_axes(dataset.fields["x"], n).kind for n in (1, 2)] == ["image", kind]


@pytest.mark.parametrize("rule", ["leading", "mask:mask"])
def test_steps_may_follow_their_padding(rule):
    arrays = leading(LENGTHS) | {"mask": MASK[:, ::-1]}
    dataset = rlstats.open(arrays, layout=EPISODES, padding=rule)
    for episode, stored, steps in zip(dataset, arrays["obs"], LENGTHS, strict=True):
        np.testing.assert_array_equal(episode["obs"], stored[-steps:])


@pytest.mark.parametrize(("count", "expected"), [(1, EPISODES), (2, "plain?")])
def test_a_file_that_is_named_as_an_episode_may_not_hold_several(tmp_path, count, expected):
    np.savez(tmp_path / "episode_3.npz", **acting(noise(count, 9, 3)))
    assert layout_of(tmp_path / "episode_3.npz") == expected


@pytest.mark.parametrize("longer_first", [False, True])
def test_without_usual_names_the_shorter_array_counts_the_steps(longer_first):
    arrays = {"x": noise(4, 10, 5 if longer_first else 1), "y": noise(4, 9, 2)}
    episode = rlstats.open(arrays, layout=EPISODES)[3]
    assert (episode.steps, len(episode["x"]), len(episode["y"])) == (9, 10, 9)


def test_a_short_file_of_other_widths_is_not_read_as_the_longer_ones(tmp_path):
    np.savez(tmp_path / "a.npz", **acting(along(1, 10, 9, 3)))
    np.savez(tmp_path / "b.npz", **acting(along(1, 3, 5, 3)))
    with pytest.raises(rlstats.RlstatsError, match=r"b\.npz has the plain layout"):
        read(tmp_path)


SMOOTH_ROWS, SMOOTH_EPISODES = acting(along(0, 20, 9, 3)), scored(along(1, 40, 4, 3))


@pytest.mark.parametrize(
    ("longer", "shorter", "stated", "expected"),
    [
        (SMOOTH_ROWS, acting(noise(8, 9, 3)), None, [20, 8]),
        (SMOOTH_ROWS, acting(noise(9, 9, 3)), None, EPISODES),
        (SMOOTH_ROWS, acting(noise(8, 9, 3)), EPISODES, EPISODES),
        (SMOOTH_EPISODES, scored(along(0, 3, 4, 3)), None, [4] * 43),
        (acting(noise(10, 9, 3)), acting(along(0, 8, 9, 3)), None, "plain"),
    ],
)
def test_only_a_short_file_in_doubt_is_read_as_the_longer_ones(tmp_path, longer, shorter, stated, expected):
    np.savez(tmp_path / "a.npz", **longer)
    np.savez(tmp_path / "b.npz", **shorter)
    if stated:
        rlstats_here("inspect", tmp_path / "b.npz", "--layout", stated, "--save")
    if isinstance(expected, list):
        assert [episode.steps for episode in rlstats.open(tmp_path)] == expected
    else:
        with pytest.raises(rlstats.RlstatsError, match=rf"b\.npz has the {expected} layout"):
            read(tmp_path)


BUFFER = blank_at({"obs": noise(20, 3), "actions": noise(20, 2), "dones": np.arange(20) % 8 == 7}, np.s_[16:])


@pytest.mark.parametrize(
    ("arrays", "earlier", "is_same_data", "layout", "warns"),
    [
        (acting(noise(10, 9, 3)), {"layout": "plain"}, True, "plain", True),
        (acting(noise(10, 9, 3)), {}, True, EPISODES, False),
        (acting(noise(10, 4, 3)), {"layout": "plain"}, True, "plain", False),
        ({"x": noise(12, 3), "episode_id": np.arange(12) // 4}, {"layout": "plain"}, True, "flat", False),
        (BUFFER, {"padding": "none"}, True, "d4rl", True),
        (BUFFER, {"padding": "none"}, False, "d4rl", False),
        (acting(noise(10, 4, 3)), {"layout": "flat", "episode_ends": "none"}, True, "plain?", False),
        (BUFFER, {"episodes": 0}, True, "d4rl", False),
        (BUFFER, {"episode_ends": "every:4"}, True, "d4rl", True),
    ],
)
def test_statistics_of_an_earlier_release_say_if_it_read_their_data_otherwise(
    caplog, arrays, earlier, is_same_data, layout, warns
):
    said = {key: value for key, value in earlier.items() if key != "episodes"}
    stats = rlstats.fit(rlstats.open(arrays, **said), episodes=earlier.get("episodes"))
    for key in ("description", "stated", *earlier):  # That release had to be told none of these.
        stats.selection.pop(key, None)
        if key != "layout":
            stats.origin.pop(key, None)
    data = in_memory(arrays if is_same_data else arrays | {"obs": 2 * arrays["obs"]})
    with open_as_fitted(lambda fallback: open_dataset(data, fallback=fallback), stats) as dataset:
        assert (dataset.answer("layout") or f"{dataset.layout.name}?") == layout
    assert ("earlier release" in caplog.text) == warns
