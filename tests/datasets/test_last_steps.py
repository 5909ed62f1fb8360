"""What each episode's last row is and whether it terminates, by the tables of docs/reference/descriptions.md.

An expected list holds the answers that a question offers.
"""

import math

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.datasets.description import Description, Fact
from rlstats.describe import alignment, terminations
from rlstats.describe.opening import open_dataset
from rlstats.describe.summary import all_facts
from rlstats.storage.memory import in_memory, is_data

pytestmark = pytest.mark.usefixtures("cache_home")
NAN, FINAL = np.nan, "final-observation"


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def facts_of(source, **said):
    with open_dataset(
        in_memory(source) if is_data(source) else source, said=Description.of(**said)
    ) as dataset:
        return all_facts(dataset)


def recording(count=6, marks="", **fields):
    """Episodes of 8 rows. Each field is given as all 8, as its first, inner and last values, or as None."""
    t, ids = np.tile(np.arange(8), count), np.repeat(np.arange(count), 8)
    known = {"is_first": t == 0, "is_last": t == 7, "timeouts": t == 7, "step_type": (t > 0) + t // 7}
    known |= {"frame_index": t, "episode_index": ids}
    arrays = {"obs": noise(len(t), 3), "episode": ids} | {name: known[name] for name in marks.split()}
    for name, own in ({"action": (1.0, 2, 3), "reward": (4.0, 5, 6)} | fields).items():
        arrays |= {name: np.array(own)[t if len(own) == 8 else known["step_type"]]} if own else {}
    return arrays


def reading(source, **said):
    """Return `step`, or the offsets of the actions and of the rewards as two digits."""

    def in_short(answers):
        offsets = (answers.get((name, "offset"), 0) for name in ("action", "reward"))
        return "step" if answers["last_row"] == "step" else "".join(map(str, offsets))

    facts = facts_of(source, **said)
    if isinstance(facts["last_row"], Fact):
        return in_short({key: fact[0] for key, fact in facts.items()})
    return list(map(in_short, facts["last_row"].choices))


STOPS, RESTS, NEVER = (1.0, 2, 0), (0.0, 2, 3), (0.0, 0, 0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "step"),
        ({"action": STOPS, "reward": STOPS}, "00"),
        ({"action": STOPS, "reward": NEVER}, "00"),
        ({"action": STOPS, "reward": None}, ["00", "step"]),
        ({"action": STOPS, "reward": None, "marks": "is_first"}, "00"),
        ({"action": (1, 2, NAN), "reward": None}, "00"),
        ({"action": STOPS}, ["01", "step"]),
        ({"action": STOPS, "marks": "is_first"}, "01"),
        ({"action": (1, 0, NAN)}, "01"),
        ({"action": (1.0, 0, 0), "reward": STOPS}, "step"),
        ({"action": (1, 2, 0), "reward": STOPS}, "step"),
        ({"action": NEVER, "reward": NEVER}, "step"),
        ({"action": (1.0, 0, 0), "reward": STOPS, "marks": "is_first"}, "00"),
        ({"action": (1.0, 0, 0), "reward": (0.0, 1, 0), "marks": "is_first"}, "00"),
        ({"action": (1.0, 0, 0), "reward": (0.0, 0, 1), "marks": "is_first"}, ["01", "step"]),
        ({"action": NEVER, "reward": NEVER, "marks": "is_first"}, ["00", "step", "11"]),
        ({"action": RESTS, "reward": RESTS}, "11"),
        ({"action": RESTS}, "step"),
        ({"action": (NAN, 2, 3)}, "11"),
        ({"action": (0.0, 2, 0), "reward": RESTS}, "11"),
        ({"action": RESTS, "reward": None}, ["step", "10"]),
        ({"action": RESTS, "reward": None, "marks": "is_first"}, "10"),
        ({"action": RESTS, "reward": (0.0, 0, 1)}, ["step", "11", "01"]),
        ({"action": RESTS, "reward": NEVER, "marks": "is_first"}, "11"),
        ({"reward": (NAN, 5, 6)}, "01"),
        ({"reward": (4, 5, NAN)}, "00"),
        ({"reward": STOPS}, "step"),
        ({"reward": STOPS, "marks": "is_first"}, "step"),
        ({"reward": STOPS, "marks": "is_last"}, "00"),
        ({"reward": NEVER, "marks": "is_last"}, "step"),
        ({"reward": None, "marks": "is_last"}, "step"),
        ({"action": None, "marks": "is_last"}, "step"),
        ({"action": None, "reward": NEVER, "marks": "is_last"}, "00"),
        ({"action": None, "reward": None, "marks": "step_type"}, "00"),
        ({"reward": RESTS}, "step"),
        ({"reward": RESTS, "marks": "is_first"}, "01"),
        ({"reward": (0.0, 0, 1), "marks": "is_first"}, "step"),
        ({"reward": (0.0, 0, 1), "marks": "step_type"}, "01"),
        ({"marks": "step_type"}, "step"),
        ({"reward": (1.0, 0, 0), "marks": "is_last"}, "00"),
        ({"action": STOPS, "reward": STOPS, "action/words": ("a", "b", "c")}, "00"),
        # Zeros are likely at an edge if they are usual right beside it.
        ({"action": (0.0, 0, 1, 1, 1, 1, 1, 1), "reward": None, "marks": "is_first"}, ["10", "step"]),
        ({"action": (0.0, 1, 0, 1, 1, 1, 1, 1), "reward": None, "marks": "is_first"}, "10"),
        ({"action": (1.0, 1, 1, 1, 1, 1, 0, 0), "reward": None, "marks": "is_first"}, ["00", "step"]),
        ({"action": (1.0, 1, 1, 1, 1, 0, 1, 0), "reward": None, "marks": "is_first"}, "00"),
        # Rewards are sparse if more than half of them are 0. Actions never are.
        ({"count": 30, "reward": (0.0, 1, 0, 0, 0, 1, 1, 1), "marks": "is_first"}, "01"),
        ({"count": 30, "reward": (0.0, 1, 0, 0, 0, 0, 1, 1), "marks": "is_first"}, "step"),
        ({"count": 30, "action": (0.0, 1, 0, 0, 0, 0, 1, 1), "reward": None, "marks": "is_first"}, "10"),
        # A whole number that is 0 in none of n neighbouring rows is so in n edges once in (n + 1)^n times.
        ({"count": 5, "action": (1, 2, 0), "reward": None, "marks": "is_first"}, ["00", "step"]),
        ({"count": 6, "action": (1, 2, 0), "reward": None, "marks": "is_first"}, "00"),
        ({"count": 5, "action": (1, 2, 0), "marks": "is_first"}, ["01", "step"]),
        ({"count": 6, "action": (1, 2, 0), "marks": "is_first"}, "01"),
        ({"count": 3, "action": (0, 2, 3), "reward": (0, 2, 3), "marks": "is_first"}, ["11", "step", "01"]),
        ({"count": 4, "action": (0, 2, 3), "reward": (0, 2, 3), "marks": "is_first"}, "11"),
        ({"count": 2, "action": STOPS, "reward": STOPS, "marks": "timeouts"}, "step"),
        ({"count": 3, "action": STOPS, "reward": STOPS, "marks": "timeouts"}, "00"),
        ({"action": (1, 2, NAN), "marks": "timeouts"}, "step"),
        ({"action": STOPS, "reward": STOPS, "marks": "is_last frame_index episode_index"}, "step"),
    ],
)
def test_blank_rows_count_only_where_chance_does_not_explain_them(options, expected):
    assert reading(recording(**options)) == expected


@pytest.mark.parametrize("row", [0, 40])
def test_one_episode_with_a_real_first_action_refutes_that_actions_are_late(row):
    arrays = recording(action=RESTS, reward=RESTS)
    arrays["action"][row] = 1
    assert reading(arrays) == "step"


@pytest.mark.parametrize(
    ("lengths", "more", "expected"),
    [
        ([8, 8], "", "00"),
        ([8, 9], "", "step"),
        ([8], "", "step"),
        ([2, 2], "", "00"),
        ([1, 1], "", "step"),
        ([8, 9], "qpos", "00"),
        ([8, 8], "x", "step"),
    ],
)
def test_ogbench_is_known_by_its_arrays_with_qpos_or_equal_lengths(lengths, more, expected):
    arrays = {name: noise(sum(lengths), 3) for name in f"observations actions {more}".split()}
    assert (
        reading(arrays | {"terminals": np.isin(np.arange(sum(lengths)) + 1, np.cumsum(lengths))}) == expected
    )


def episode(actions, rewards=None):
    arrays = {"obs": noise(len(actions), 3), "action": np.array(actions, float)}
    return arrays | {"reward": np.array(actions if rewards is None else rewards, float)}


@pytest.mark.parametrize(
    ("episodes", "expected"),
    [
        ([[], [1, 2, 0], [1, 2, 3, 0]], "00"),
        ([[1, 2, 0], [1, 2, 3, 0], [1]], "step"),
        ([[1, 0]] * 20 + [[0]], ["00", "step"]),
        ([[0, 0]] * 20 + [[0]], "step"),
    ],
)
def test_an_empty_episode_has_no_say_and_those_without_inner_rows_settle_nothing(episodes, expected):
    assert reading([episode(own) for own in episodes]) == expected


def test_a_file_of_one_episode_has_a_last_row_without_a_flag_and_a_running_environment_has_none():
    arrays = episode([1, 2, 3, NAN]) | {"dones": np.zeros(4, bool)}
    assert reading(arrays, episode_ends="dones") == "00"
    arrays = episode([1, 2, 3, 4, 5, 6], [1, 2, NAN, 4, 5, 6]) | {"dones": np.zeros(6, bool)}
    running = {name: own.reshape(2, 3, *own.shape[1:]).swapaxes(0, 1) for name, own in arrays.items()}
    assert reading(running, layout="environment-axis") == "step"


def test_a_stated_final_observation_takes_a_row_of_the_fields_of_steps_and_may_leave_none():
    episodes = [
        episode(own) | {"next_obs": np.array(own), "dones": np.array(own) < 0} for own in ([1, 2, 3], [4], [])
    ]
    with open_dataset(in_memory(episodes), said=Description.of(last_row="final-observation")) as dataset:
        assert (dataset.steps, dataset.fields["action"].rows) == (2, 2)
        assert [key[0] for key in dataset.facts if key[1] == "offset"] == ["action", "reward"]
    assert rlstats.open(episodes, last_row="final-observation")[0]["next_obs"].tolist() == [1, 2]


def test_actions_that_cannot_be_read_show_nothing(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", recording(action=STOPS, reward=STOPS), fletcher32=True)
    with h5py.File(path, "r+") as file:
        file["action"].id.write_direct_chunk((0,), b"\1" * 388)
    assert reading(path) == "step"


def test_an_unfinished_episode_has_no_last_row_to_be_blank():
    arrays = recording(action=STOPS, reward=STOPS, marks="is_last")
    del arrays["episode"]
    assert reading({name: values[:-3] for name, values in arrays.items()}) == "00"


@pytest.mark.parametrize(
    ("blank", "said", "actions", "rewards"),
    [
        (False, {"last_row": "final-observation"}, slice(7), slice(7)),
        (False, {"episode_ends": "before-last"}, slice(7), slice(7)),
        (False, {"offsets": {"reward": 1}}, slice(7), slice(1, 8)),
        (False, {"offsets": {"action": 1}}, slice(1, 8), slice(7)),
        (False, {"offsets": {"action": 0}}, slice(8), slice(8)),
        (True, {"last_row": "step"}, slice(8), slice(8)),
        (True, {"last_row": "final-observation"}, slice(1, 8), slice(1, 8)),
        (True, {"offsets": {"action": 1}}, slice(1, 8), slice(1, 8)),
        (True, {"offsets": {"reward": 1}}, slice(1, 8), slice(1, 8)),
        (True, {"last_row": "final-observation", "offsets": {"reward": 0}}, slice(7), slice(7)),
        (True, {"last_row": "final-observation", "offsets": {"action": 0}}, slice(7), slice(7)),
    ],
)
def test_the_values_fill_in_the_offsets_that_are_not_stated_unless_they_contradict_it(
    blank, said, actions, rewards
):
    arrays = recording(**dict.fromkeys(["action", "reward"] * blank, RESTS))
    episode = rlstats.open(arrays, **said)[2]
    assert episode["action"].tolist() == arrays["action"][actions].tolist()
    assert episode["reward"].tolist() == arrays["reward"][rewards].tolist()
    assert np.array_equal(episode["obs"], arrays["obs"][16:24])


@pytest.mark.parametrize(
    "said", [{"last_row": "step", "offsets": {"reward": 1}}, {"offsets": {"reward": 1, "gains": 1}}]
)
def test_a_field_without_a_spare_row_cannot_be_late(said):
    with pytest.raises(rlstats.RlstatsError, match=f"{[*said['offsets']][-1]} cannot be stored one row late"):
        rlstats.open(recording() | {"gains": noise(2)}, **said)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([0, 1, 2, 3], [1, 2, 3]),
        ([1, 2, 3, NAN], [1, 2, 3]),
        ([0, 0, 0, 0], [0, 0, 0]),
        ([0, 1, 2, 0], None),
        ([1, 2, 3, 4], None),
    ],
)
def test_of_one_reward_too_many_the_blank_one_is_left_out_or_else_it_is_asked(stored, expected):
    episodes = [{"obs": noise(4, 3), "actions": noise(3, 2), "rewards": np.array(stored, float)}] * 3
    if expected:
        assert rlstats.open(episodes)[1]["rewards"].tolist() == expected
        return
    with pytest.raises(rlstats.RlstatsError, match=r"(?s)offsets=\{'rewards': 1\}.*offsets=\{'rewards': 0\}"):
        rlstats.fit(episodes)
    assert rlstats.fit(episodes, keys="actions")["actions"].rows == 9
    for offset in (0, 1):
        assert (
            rlstats.open(episodes, offsets={"rewards": offset})[1]["rewards"].tolist() == stored[offset:][:3]
        )


def test_an_open_last_row_stops_work_on_actions_but_not_on_observations():
    arrays = recording(action=STOPS)
    assert rlstats.fit(arrays, keys="obs")["obs"].rows == 48
    with pytest.raises(rlstats.RlstatsError, match="last_row='step'"):
        rlstats.fit(arrays, keys=["obs", "action"])


def test_blank_rows_are_counted_once_for_many_episodes(tmp_path, monkeypatch):
    path = write_hdf5(tmp_path / "x.h5", recording(200, action=RESTS, reward=RESTS))
    assert reading(path) == "11"
    with monkeypatch.context() as patch:
        patch.setattr(alignment.BlankRows, "_count", None)
        assert reading(path) == "11"
    assert reading(path, episode_ends="every:12") == "step"


def test_the_count_of_blank_rows_is_not_taken_over_where_other_episodes_are_finished(tmp_path):
    arrays = recording(200, action=STOPS, reward=STOPS, marks="is_last")
    arrays["is_last"][-1] = False
    path = write_hdf5(tmp_path / "x.h5", arrays)
    assert [reading(path, episode_ends=rule) for rule in ("is_last", "ids:episode")] == ["00", "00"]


def ending(lengths, **fields):
    """Each field is made from which rows end an episode, and which lie in one of the longest."""
    ids = np.repeat(np.arange(len(lengths)), lengths)
    last, longest = np.diff(ids, append=-1) != 0, np.equal(lengths, max(lengths))[ids]
    arrays = {"obs": noise(len(ids), 3), "actions": noise(len(ids), 2), "rewards": noise(len(ids))}
    return arrays | {name: make(last, longest) for name, make in fields.items() if make}


def always(last, longest):
    return last


def early(last, longest):
    return last & ~longest


def late(last, longest):
    return last & longest


def not_early(last, longest):
    return 1.0 - (last & ~longest)


def not_last(last, longest):
    return 1.0 - last


def ids(last, longest):
    return np.cumsum(last) - last


PILE, FEW, ROUND = [30] * 8 + [9, 14, 20], [30, 30, 9, 14], [50, 50, 9, 14]


@pytest.mark.parametrize(
    ("lengths", "fields", "rule", "limit"),
    [
        (PILE, {"dones": always}, "dones", 30),
        (PILE, {"terminal": always}, "terminal", 30),
        (PILE, {"not_done": not_last}, "zeros:not_done", 30),
        (PILE, {"episode": ids, "dones": early}, "dones", "none"),
        (PILE, {"terminated": always}, "terminated", "none"),
        (PILE, {"not_last": not_last}, "zeros:not_last", 30),
        (FEW, {"dones": always}, "dones", [30, "none"]),
        ([30, 9, 14], {"dones": always}, "dones", "none"),
        ([50, 9, 14], {"dones": always}, "dones", [50, "none"]),
        ([30], {"dones": always}, "dones", [30, "none"]),
        (FEW, {"terminals": always}, "terminals", "none"),
        (ROUND, {"terminals": always}, "terminals", [50, "none"]),
        (ROUND[1:], {"terminals": always}, "terminals", "none"),
        # Beside one episode that is 9 steps shorter, n share the longest length n times in 10^(n - 1).
        ([30] * 5 + [21], {"terminals": always}, "terminals", "none"),
        ([30] * 6 + [21], {"terminals": always}, "terminals", 30),
        ([30] * 6 + [22], {"terminals": always}, "terminals", "none"),
        (PILE, {"dones": always, "timeout": lambda *_: 1000}, "dones", 30),
        (FEW, {"dones": always, "timeouts": late}, "dones", "timeouts"),
        (FEW, {"terminals": always, "timeouts": late}, "terminals", "timeouts"),
        (FEW[1:], {"terminals": always, "timeouts": late}, "terminals", "none"),
        (FEW, {"terminals": always, "timeouts": early}, "terminals", "none"),
        (FEW, {"terminals": early, "timeouts": late}, "terminals", "none"),
        (FEW, {"dones": always, "terminated": early}, "terminated", "none"),
        (FEW, {"dones_float": always, "masks": not_early}, "zeros:masks", "none"),
        (FEW, {"dones_float": always, "mask": not_early}, "zeros:mask", "none"),
        (FEW, {"terminals": always, "masks": lambda last, _: last * 0 + 1}, "zeros:masks", "none"),
        (FEW, {"terminals": always, "mask": lambda last, _: last * 0 + 1}, "terminals", "none"),
        (FEW, {"terminals": always, "mask": lambda *_: np.arange(83) > 0}, "zeros:mask", "none"),
        (FEW, {"terminals": always, "masks": lambda last, _: last * 2}, "terminals", "none"),
        (FEW, {"terminals": always, "masks": lambda last, _: np.c_[last, ~last]}, "terminals", "none"),
        (FEW, {"terminals": always, "masks": lambda *_: [1, 0]}, "terminals", "none"),
        (FEW, {"episode": ids, "masks": lambda _, longest: longest}, "none", None),
        (FEW, {"episode": ids, "discounts": not_early}, "zeros:discounts", "none"),
        (FEW, {"episode": ids, "discounts": lambda last, _: last * 0}, "none", None),
        (FEW, {"episode": ids, "discounts": lambda *_: 0.99}, "none", None),
        (FEW, {"episode": ids, "is_done": early}, ["is_done", "none"], None),
        (FEW, {"episode": ids, "is_not_done": not_early}, ["zeros:is_not_done", "none"], None),
        (FEW, {"episode": ids, "is_done": lambda last, _: last * 2}, "none", None),
        (FEW, {"episode": ids, "log_done": early, "time_out": late}, "none", None),
        (FEW, {"dones_float": always}, "none", None),
        (FEW, {"episode_end": always}, "none", None),
        (FEW, {"episode": ids, "x": early}, "none", None),
        (PILE, {"episode": ids, "discounts": not_last}, "zeros:discounts", "none"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_which_steps_terminate_and_which_only_run_out_of_time(lengths, fields, rule, limit):
    def answer(key):
        fact = facts.get(key)
        return fact and (fact.answer if isinstance(fact, Fact) else [choice[key] for choice in fact.choices])

    facts = facts_of(ending(lengths, **fields))
    assert (answer("terminations"), answer("time_limit")) == (rule, limit)


def test_masks_mark_no_terminations_without_rewards_or_against_a_stated_flag():
    arrays = ending(FEW, terminals=always, masks=not_early)
    assert facts_of(arrays, roles={"terminals": "terminal"})["terminations"].answer == "terminals"
    del arrays["rewards"]
    assert facts_of(arrays)["terminations"].answer == "terminals"


@pytest.mark.parametrize(("name", "padding"), [("masks", "mask:masks"), ("mask", "lengths:n")])
def test_a_mask_of_padding_marks_no_terminations(name, padding):
    arrays = ending(FEW, terminals=always) | {name: np.arange(83) < 69, "n": 70}
    assert facts_of(arrays, padding=padding)["terminations"].answer == "terminals"


def test_stating_that_a_flag_terminates_settles_a_round_length():
    assert facts_of(ending(ROUND, terminals=always), terminations="terminals")["time_limit"].answer == "none"


def test_a_time_limit_shorter_than_an_episode_is_refused():
    assert facts_of(ending(FEW, dones=always), time_limit=30)["time_limit"].answer == 30
    assert rlstats.inspect(ending(FEW), time_limit=29).episodes == 0
    with pytest.raises(rlstats.RlstatsError, match=r"of 30 steps.*every:29"):
        rlstats.inspect(ending(FEW, dones=always), time_limit=29)


@pytest.mark.parametrize(("before", "limit"), [(1, "none"), (2, "timeouts")])
def test_a_flag_that_is_set_on_the_step_before_a_timeout_too_marks_a_goal(before, limit):
    arrays = ending(FEW, terminals=lambda last, _: last | np.roll(last, -before), timeouts=late, episode=ids)
    assert facts_of(arrays, episode_ends="ids:episode")["time_limit"].answer == limit


def test_a_time_limit_is_sought_only_among_known_episodes_with_steps_and_not_in_robomimic():
    def limit(source, **said):
        fact = facts_of(source, **said)["time_limit"]
        return fact.answer if isinstance(fact, Fact) else fact.doubt

    pile = ending(PILE, dones=always, timeouts=late)
    assert limit(pile, terminations="dones+timeouts") == 30
    assert limit(ending([50], dones=always), episode_ends="shuffled") == "none"
    one = ending([30], dones=always)
    assert limit([one, {name: own[:0] for name, own in one.items()}]).startswith("1 of 1 episode ")
    assert limit([one, ending([1], dones=always)]) == "none"
    assert limit([ending([1], dones=always)] * 2, last_row="final-observation") == "none"
    assert limit({f"data/demo_{n}/{name}": own for n in range(2) for name, own in one.items()}) == "none"


def test_only_a_readable_field_with_a_number_a_step_marks_terminations():
    arrays = ending(FEW, episode=ids) | {"discount": 0.99}
    assert facts_of(arrays, last_row="final-observation")["terminations"].answer == "none"
    uneven = [ending([9], terminals=always) | {"masks": np.ones(shape)} for shape in (9, (9, 2))]
    assert facts_of(uneven)["terminations"].answer == "terminals"


@pytest.mark.parametrize(("count", "others", "gap"), [(3, 1, 9), (5, 4, 20), (8, 3, 2)])
def test_the_chance_of_a_pile_is_bounded_by_the_ways_to_choose_its_episodes(count, others, gap):
    bound = math.comb(count + others - 1, others) / (gap + 1) ** (count - 1)
    assert terminations._chance_of_a_pile(count, np.full(others, gap)) == pytest.approx(bound)


@pytest.mark.parametrize(
    ("fields", "said", "rule"),
    [
        ({"x": always}, {"episode_ends": "x"}, ["x", "none"]),
        ({"episode": ids, "is_done": early}, {"roles": {"is_done": "info"}}, "none"),
        ({"episode": ids, "discount": lambda last, _: last * 0}, {"last_row": FINAL}, "zeros:discount"),
    ],
)
def test_what_is_stated_decides_whether_an_unusual_field_may_mark_terminations(fields, said, rule):
    fact = facts_of(ending(FEW, **fields), **said)["terminations"]
    assert (fact.answer if isinstance(fact, Fact) else [one["terminations"] for one in fact.choices]) == rule
