"""Rules for ends that the user states: where they cut, how episodes are numbered, and what is refused."""

import numpy as np
import pytest

import rlstats
from rlstats.describe import boundaries
from rlstats.storage.memory import MemoryStore, in_memory

pytestmark = pytest.mark.usefixtures("cache_home")


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def at(*rows, steps=60):
    return np.isin(np.arange(steps), rows)


def steps_of(source, **said):
    return [episode.steps for episode in rlstats.open(source, **said)]


def stored(arrays):
    store = MemoryStore(in_memory(arrays))
    return store, {array.path: array for array in store.arrays()}


ROWS, LENGTHS = np.arange(60), np.array([20, 15, 25])
ENDS = np.cumsum(LENGTHS)
STARTS, IDS = ENDS - LENGTHS, np.repeat([0, 1, 2], LENGTHS)
FIRST, LAST, T = at(*STARTS), at(*ENDS - 1), ROWS - STARTS[IDS]
BOARD = {"obs": 1 + ROWS[:, None] % [3, 7], "actions": 1 + ROWS % 4}


@pytest.mark.parametrize(
    ("rule", "unfinished"),
    [
        ("x", 1),
        ("y", 0),
        ("z", 0),
        ("x+every:8", 0),
        ("x+every:16", 1),
        ("every:30", 0),
        ("every:25", 1),
        ("x+every:20", 0),
        ("y+every:7", 0),
        ("ids:x", 0),
    ],
)
def test_the_last_episode_is_unfinished_if_its_rule_would_have_marked_its_end(rule, unfinished):
    found = rlstats.inspect(BOARD | {"x": at(19), "y": LAST, "z": at(59)}, episode_ends=rule)
    assert found.unfinished_episodes == unfinished


@pytest.mark.parametrize(
    ("rule", "x", "message"),
    [
        ("every:0", LAST, "not '0'"),
        ("leaps:obs", LAST, "FIELD@FACTOR"),
        ("leaps:obz@3", LAST, "'obz'.*obs"),
        ("leaps:x@3", ENDS, "a row for each step, not 'x'"),
        ("leaps:x@3", T.astype("S"), "numbers.*not 'x'"),
        ("jump", LAST, "needs next observations"),
        ("ends", LAST, "no field: 'ends'"),
        ("end:x", LAST, "no field: 'end:x'"),
        ("x", 1, "not one number a row"),
        ("x", T.astype("S"), "not one number a row"),
        ("x", np.zeros((60, 0)), "not one number a row"),
        ("ends:x", np.array(b"60"), "not one number a row"),
        ("ids:x", np.c_[IDS, IDS], "not one number a row"),
        ("ids:x", np.c_[IDS, IDS].astype("S"), "not one number a row"),
        ("ends:x", np.c_[STARTS, ENDS], "not one number a row"),
        ("offsets:x", np.c_[STARTS, ENDS] * 1.0, "not one number a row"),
        ("x", np.c_[LAST, FIRST], "columns differ in row 0"),
        ("lengths:x", np.zeros(0, int), "their sum is 0"),
        ("x", LAST[1:], "59 rows for 60 steps"),
        ("x", np.where(at(7), np.nan, LAST), "row 7 is NaN"),
        ("ends:x", [20.5, 60], "not ascending ends within 60"),
        ("ends:x", [35, 20, 60], "not ascending ends"),
        ("ends:x", [-1, 60], "not ascending ends"),
        ("lasts:x", ENDS, "the last is 61"),
        ("lengths:x", [20, 39], "their sum is 59"),
    ],
)
def test_a_rule_that_does_not_fit_its_field_is_refused(rule, x, message):
    with pytest.raises(rlstats.RlstatsError, match=message):
        steps_of(BOARD | {"x": x}, episode_ends=rule)


def test_a_flag_may_be_any_number_unless_it_is_named_like_ids():
    assert steps_of(BOARD | {"x": 2 * LAST}, episode_ends="x") == [*LENGTHS]
    with pytest.raises(rlstats.RlstatsError, match="--episode-ends ids:run"):
        steps_of(BOARD | {"run": IDS}, episode_ends="run")
    assert steps_of(BOARD | {"run": 1 * LAST}, episode_ends="run") == [*LENGTHS]
    assert steps_of(BOARD | {"run": 2 * ~LAST}, episode_ends="zeros:run") == [*LENGTHS]


def test_a_flag_that_cannot_be_read_names_the_way_around_it(tmp_path):
    np.savez(tmp_path / "x.npz", **BOARD, x=LAST.astype(object))
    with pytest.raises(rlstats.RlstatsError, match=r"pickle.*--episode-ends none"):
        steps_of(tmp_path / "x.npz", episode_ends="x")


@pytest.mark.parametrize(
    ("gap", "dtype", "count"), [(2e-6, "f8", 2), (np.nan, "f8", 1), (5e-7, "f8", 1), (0, "f4", 1)]
)
def test_next_observations_are_compared_with_iqls_tolerance_in_the_narrower_type(gap, dtype, count):
    states = 1000 * noise(11, 2)
    following = (states[1:] + np.outer(at(4, steps=10), [gap, 0])).astype(dtype)
    assert len(steps_of({"obs": states[:-1], "next_obs": following}, episode_ends="jump")) == count


@pytest.mark.parametrize(
    ("rule", "x", "ends"),
    [
        ("before:x", [1, 0, 0, 1], [2]),
        ("x", [1, 0, 0, 0], [1]),
        # The mean move is 2.
        ("leaps:x@2", [0, 1, 2, 6], []),
        ("leaps:x@1.9", [0, 1, 2, 6], [3]),
    ],
)
def test_a_rule_marks_ends_from_the_first_row_on(rule, x, ends):
    assert boundaries.marked_ends(*stored({"x": x}), rule, 4, range(4)).tolist() == ends


def test_a_step_limit_passes_over_an_empty_group():
    groups = [{"obs": noise(n, 3), "actions": noise(n, 2)} for n in (5, 0, 4, 3)]
    assert steps_of(groups, episode_ends="every:4") == [4, 1, 4, 3]


@pytest.mark.parametrize(
    ("rule", "x", "steps"),
    [
        ("x", LAST, 60),
        ("lengths:x", LENGTHS, 60),
        ("lasts:x", ENDS - 1, 60),
        ("ends:x", [20, 59], None),
        ("ends:x", np.zeros(0, int), 0),
        ("ends:x", 60, None),
        ("offsets:x", [0, 20, 63], None),
        ("every:4", LAST, None),
    ],
)
def test_the_steps_that_a_rule_implies_are_the_length_of_some_array(rule, x, steps):
    assert boundaries.steps_implied(*stored({"a": noise(60), "b": noise(63), "x": x}), rule) == steps


@pytest.mark.parametrize(
    ("ids", "numbers"),
    [
        ([0, 1, 2, 3], None),
        ([0, 1, 2, 5], [0, 1, 2, 5]),
        ([0, 1, 3, 4], [0, 1, 3, 4]),
        ([1, 0, 2, 3], [1, 0, 2, 3]),
        ([0, 1, 2, 3.5], None),
        ([0, 1, 2, 2.0**63], None),
        ([0, 1, 2, 2.0**62], [0, 1, 2, 2**62]),
    ],
)
def test_whole_ids_number_the_episodes_unless_they_are_their_positions(ids, numbers):
    found = boundaries.owners_numbers(*stored({"x": ids}), "ids:x", np.arange(1, 5))
    assert (None if found is None else found.tolist()) == numbers


def test_only_the_fields_of_some_rules_are_tables():
    assert boundaries.tables_of_ends("a+ids:b+ends:c+lasts:d+every:3", "abcd") == {"c", "d"}


@pytest.mark.parametrize(("rule", "ends"), [("ids:x+every:1", [1, 2, 3, 4]), ("ids:x", [])])
def test_ids_number_nothing_beside_another_rule_or_without_episodes(rule, ends):
    assert boundaries.owners_numbers(*stored({"x": [5, 5, 7, 7]}), rule, np.array(ends, int)) is None


@pytest.mark.parametrize(("rule", "is_finished"), [("ids:x", True), ("starts:x", True), ("x", False)])
def test_the_last_episode_is_unfinished_only_by_a_rule_that_would_mark_its_end(rule, is_finished):
    ends, finished = boundaries.close_episodes(np.array([2]), boundaries.parse_rule(rule, "x"), 5)
    assert (ends.tolist(), finished) == ([2, 5], is_finished)
