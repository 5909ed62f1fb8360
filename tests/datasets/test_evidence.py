"""What is measured on observations, and what follows from it, with a case on each side of each threshold."""

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.datasets.description import Fact
from rlstats.describe import episode_ends, evidence, markers
from rlstats.storage.base import Spec
from rlstats.storage.memory import MemoryStore, in_memory
from rlstats.tuning import TUNING

pytestmark = pytest.mark.usefixtures("cache_home")
ROWS = np.arange(60)
LINE, BOARD = ROWS * 1.0, ROWS % 7


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def at(*rows, steps=60):
    return np.isin(np.arange(steps), rows)


def flat(**arrays):
    store = MemoryStore(in_memory(arrays))
    return markers.FlatArrays(store, {array.path: array for array in store.arrays()}, ())


def in_short(verdict):
    """Return the rule that is taken, or a list of those that a question offers."""
    if isinstance(verdict, Fact):
        return verdict.answer
    return verdict and [choice["episode_ends"].partition(":obs@")[0] for choice in verdict.choices]


def leaping(size, *rows):
    """A state that moves by 1, but by this much after these rows."""
    return np.append(0, np.where(at(*rows), size, 1.0).cumsum()[:-1])


@pytest.mark.parametrize(
    ("within", "across", "far_apart", "expected"),
    [
        (1, 1.9, 2.1, "glides"),
        (1, 1.9, 2, ""),
        (1, 2, 9, ""),
        (1, 4, 9, ""),
        (1, 4.1, 9, "resets"),
        (0, 1, 9, ""),
    ],
)
def test_a_state_glides_below_twice_its_usual_move_and_resets_above_four_times(
    within, across, far_apart, expected
):
    motion = evidence.Motion(within, across, far_apart, across)
    assert (motion.glides, motion.resets) == (expected == "glides", expected == "resets")


@pytest.mark.parametrize(
    ("steps", "sizes", "expected"),
    [
        (60, {20: 9, 40: 9}, ["every:20", "leaps"]),
        (60, {20: 9, 47: 9}, ["leaps"]),
        (60, {20: 2.9, 40: 2.9}, []),
        (60, {20: 3.5, 40: 3.5}, ["every:20", "leaps"]),
        (60, {20: 9, 40: 9, 50: 9}, ["leaps"]),
        (9, {4: 9}, ["leaps"]),
        (8, {4: 9}, []),
        # Without a gap, only a period that comes round often stands out, and a gait's largest step does not.
        (300, dict.fromkeys(range(20, 300, 20), 2.5), ["every:20"]),
        (300, dict.fromkeys(range(20, 300, 20), 1.8), []),
        (1000, dict.fromkeys(range(20, 1000, 20), 2.5), ["every:20"]),
        (1000, {row: 2.9 if row % 40 else 0.5 for row in range(10, 1000, 10)}, []),
        # Nine leaps are enough only among many other moves.
        (200, {row: 2.5 + row / 1e4 for row in range(20, 200, 20)}, []),
        (261, {row: 2.5 + row / 1e4 for row in range(27, 261, 27)}, ["every:27"]),
        (170, dict.fromkeys(range(20, 170, 20), 2.5), []),
    ],
)
def test_the_resets_that_a_question_proposes(steps, sizes, expected):
    moves = 1 + 0.01 * noise(steps)
    moves[list(sizes)] = list(sizes.values())
    proposed = episode_ends.resets_in(flat(obs=moves.cumsum()), "none")
    assert [rule.partition(":obs@")[0] for rule in proposed] == expected


@pytest.mark.parametrize(
    ("moves", "ends", "factor"),
    [
        ([1] * 7 + [4], [], 2),
        ([1] * 7 + [3], [], None),
        ([0] * 7 + [4], [], None),
        ([1] * 6 + [9] * 2, [], None),
        ([1] * 16 + [9] * 4, [], 3),
        ([1] * 15 + [9] * 5, [], None),
        ([1] * 10 + [4] + [1] * 5, [10], 2),
        ([1] * 9 + [4] + [1] * 6, [10], None),
    ],
)
def test_a_factor_sets_leaps_apart_if_they_are_few_and_over_three_times_the_next_move(moves, ends, factor):
    arrays = flat(obs=np.cumsum([0.0, *moves]))
    _, found = evidence.suggested_resets(arrays.store, arrays.fields["obs"], np.array(ends, int))
    assert found == (factor and pytest.approx(factor / np.mean(moves), 0.01))


@pytest.mark.parametrize(
    ("states", "expected"), [([5], []), ([5, 7], [1]), ([5, 5], []), ([0, 4, np.inf, 0, 4], [2, 0, 0, 2])]
)
def test_leaps_are_in_multiples_of_the_mean_move_and_leave_out_what_is_not_finite(states, expected):
    arrays = flat(obs=np.array(states, float))
    found = evidence.leaps(arrays.store, arrays.fields["obs"], range(len(states)))
    assert [size for _, own in found for size in own] == expected


@pytest.mark.parametrize(
    ("shape", "height", "rows", "first"),
    [
        ((100, 10), None, 9, 100),
        ((100, 10), 4, 8, 100),
        ((100, 10), 20, 20, 100),
        ((100, 1 << 16), 1, 2, 4),
        ((100, 1 << 20), 3, 3, 2),
        ((1 << 20,), None, 90, 1 << 18),
        ((1, 1), None, 90, 2),
    ],
)
def test_blocks_are_whole_chunks_of_at_least_two_rows(monkeypatch, shape, height, rows, first):
    monkeypatch.setattr(TUNING, "evidence_block_bytes", 90)
    spec = Spec(shape, np.dtype("u1"), height and (height, *shape[1:]))
    assert (evidence.block_rows(spec), evidence._first_rows(spec)) == (rows, first)


@pytest.mark.parametrize("seed", range(8))
def test_jumps_and_the_moves_over_them_are_those_of_a_loop_whatever_the_blocks(seed, monkeypatch):
    monkeypatch.setattr(TUNING, "evidence_block_bytes", 16 * (2 + seed // 2))
    states = np.random.default_rng(seed).normal(0, 0.1, (11 + seed, 2))
    following = states[1:] + (np.arange(10 + seed) % 3 != seed % 3)[:, None]
    arrays = flat(obs=states[:-1], next_obs=following)
    ends = [row for row in range(1, arrays.steps) if (following[row - 1] != states[row]).any()]
    assert evidence.jumps(arrays.store, arrays.pairs).tolist() == ends
    moves = [np.linalg.norm(states[row] - states[row - 1]) for row in ends]
    motion = arrays.motion_at(frozenset(ends))
    assert (motion.across, motion.largest) == pytest.approx((np.median(moves), max(moves)))


VARIED = 1 + 0.01 * noise(10)


@pytest.mark.parametrize(
    ("spacing", "moves", "is_so"),
    [
        (3.5, VARIED, True),
        (2.9, VARIED, False),
        (3.5, 0.1 * VARIED, True),
        (3.5, np.ones(10), False),
        (3.5, VARIED * (np.arange(10) > 6), False),
        # More than a tenth are the observation of another row.
        (1, np.r_[5, 5, 20 * VARIED[2:]], True),
        (1, np.r_[20.5, 5, 20 * VARIED[2:]], False),
    ],
)
def test_next_observations_are_of_real_steps_if_near_their_own_or_seen_elsewhere(spacing, moves, is_so):
    states = spacing * np.arange(10.0)
    arrays = flat(obs=states, next_obs=states + moves)
    assert evidence.are_transitions(arrays.store, arrays.pairs[0]) == is_so


ROUGH = 150.0 * (np.arange(62) % 2)


@pytest.mark.parametrize(
    ("states", "gaps", "is_noise"),
    [
        (LINE, {}, False),
        (LINE, {30: 9}, True),
        (BOARD, {30: 9}, False),
        # Evenly spaced breaks are a time limit, if no more than every other row has one.
        (LINE, {20: 9, 40: 9}, False),
        (LINE, dict.fromkeys(range(1, 60, 2), 9), False),
        (LINE, dict.fromkeys([2, *range(1, 60, 2)], 9), True),
        # The usual gap is below a third of a step, or the least below a fiftieth of the range.
        (ROUGH, {10: 49}, True),
        (ROUGH, {10: 50}, False),
        (ROUGH, {5: 100, 11: 100, 40: 2.99}, True),
        (ROUGH, {5: 100, 11: 100, 40: 3}, False),
    ],
)
def test_breaks_may_be_noise_if_the_state_glides_over_them_or_the_gaps_are_small(states, gaps, is_noise):
    following = np.roll(states, -1)
    for end, gap in gaps.items():
        following[end - 1] += gap
    arrays = flat(obs=states, next_obs=following)
    assert episode_ends._may_be_noise(arrays, arrays.ends("none")) == is_noise


def test_gaps_are_not_held_against_the_steps_of_another_field():
    arrays = flat(obs=BOARD, next_obs=np.roll(BOARD, -1) + at(30), actions=ROUGH[:60] + noise(60))
    assert not episode_ends._may_be_noise(arrays, arrays.ends("none"))


@pytest.mark.parametrize(
    ("ends", "timed_out", "is_so"),
    [
        ([9, 19], [9], True),
        ([8, 18], [8], False),
        ([9, 19], [], False),
        ([10, 19], [19], True),
        ([10, 18], [18], False),
    ],
)
def test_episodes_that_timed_out_keep_a_limit_if_none_is_two_steps_longer(ends, timed_out, is_so):
    assert episode_ends._keep_a_limit(np.array(ends), np.array(timed_out)) == is_so


EITHER = ["timeouts", "terminals+timeouts"]


@pytest.mark.parametrize(
    ("states", "goals", "timeouts", "expected"),
    [
        # Flags come in runs if more than two, and more than a third, follow another.
        (BOARD, [3, 4, 5], [19, 59], None),
        (BOARD, [3, 4, 5, 6], [19, 59], EITHER),
        (BOARD, [*range(5), *range(30, 40, 2)], [19, 59], None),
        (BOARD, [*range(6), *range(30, 42, 2)], [19, 59], EITHER),
        (LINE, [7, 27], [19, 39, 59], "timeouts"),
        (leaping(3, 7, 27), [7, 27], [19, 39, 59], EITHER),
        (leaping(5, 7, 27), [7, 27], [19, 39, 59], None),
        (LINE, [7], [29, 59], "timeouts"),
        (LINE, [39], [59], None),
        (LINE, [7, 37], [29, 59], None),
        (leaping(9, 19, 39), [3, 4, 5, 6], [], ["every:20", "leaps", "none", "terminals+timeouts"]),
    ],
)
def test_flags_that_may_only_mark_a_goal(states, goals, timeouts, expected):
    arrays = flat(obs=states, terminals=at(*goals), timeouts=at(*timeouts))
    found = episode_ends._goal_flags(arrays, "terminals+timeouts", "timeouts" if timeouts else "none")
    assert in_short(found) == expected
    if expected == EITHER:
        assert found.doubt.startswith("terminals may")


ASKS = ["clears:dones", "dones"]


@pytest.mark.parametrize(
    ("states", "flags", "expected"),
    [
        (leaping(6, 56), range(54, 60), "clears:dones"),
        (leaping(6.5, 56), range(54, 60), ASKS),
        (ROUGH[:60], range(54, 60), ASKS),
        (leaping(9, *range(54, 59)), range(54, 60), None),
        (np.arange(61) % 7, range(54, 60), "clears:dones"),
        (BOARD, [*range(5), *range(30, 44, 2)], None),
        (BOARD, [*range(6), *range(30, 46, 2)], ASKS),
    ],
)
def test_flags_on_successive_rows_that_may_be_one_that_stays_set(states, flags, expected):
    arrays = flat(obs=states, actions=BOARD, dones=at(*flags), not_done=~at(*flags))
    assert in_short(episode_ends._staying_flags(arrays, "dones")) == expected
    assert episode_ends._staying_flags(arrays, "zeros:not_done") is None


def test_a_column_is_read_only_as_far_as_it_is_asked_for():
    assert flat(actions=LINE).column("actions", 3).tolist() == [0, 1, 2]


def test_few_breaks_end_episodes_even_if_no_next_observation_is_repeated_to_the_last_bit():
    states = leaping(30, 19, 39)
    found = episode_ends.by_next_observations(flat(obs=states, next_obs=states + 1 + 1e-9), "none", "")
    assert in_short(found) == "jump"


@pytest.mark.parametrize(
    ("steps", "column", "rules"),
    [
        (300, {"t": np.arange(300) % 150}, ["restarts:t"]),
        (300, {"t": np.arange(300) % 150 + 0.5 * at(299, steps=300)}, []),
        (3, {"is_done": [0, 1, 0]}, ["is_done"]),
        (2, {"is_done": [0, 1]}, []),
        (60, {"timeouts": [20, 40]}, []),
    ],
)
def test_a_marker_has_whole_numbers_in_all_of_at_least_three_rows(steps, column, rules):
    proposed = markers.proposed_rules(flat(actions=noise(steps), **column), "none")
    assert [split.rule for split in proposed] == rules


def test_each_answer_is_kept_and_a_damaged_one_is_replaced(cache_home):
    def answers(value):
        return [evidence.cached_by_key("x", key, "", lambda: np.array([value])).item() for key in "ab"]

    assert answers(1) == answers(2) == [1, 1]
    for file in cache_home.with_name("evidence").glob("*.npy"):
        file.write_bytes(b"")
    assert answers(3) == answers(4) == [3, 3]


def test_what_is_kept_for_one_order_of_the_axes_does_not_serve_the_other(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "evidence_cached_from_bytes", 0)
    states = noise(5, 6, 3)
    path = write_hdf5(tmp_path / "x.h5", {"obs": states[:-1], "next_obs": states[1:]})
    counts = [
        rlstats.inspect(path, layout=f"{axis}-axis", episode_ends="jump")
        for axis in ("episode", "environment")
    ]
    assert [found.episodes for found in counts] == [24, 6]
