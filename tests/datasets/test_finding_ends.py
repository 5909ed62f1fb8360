"""Where flat arrays are cut, with a case on each side of each rule in docs/reference/layouts.md.

An expected text is the rule that is taken. An expected list holds the rules that a question offers.
"""

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.datasets.description import Description, Fact
from rlstats.describe import conventions, evidence
from rlstats.describe.opening import open_dataset
from rlstats.storage.base import Spec
from rlstats.storage.memory import in_memory, is_data
from rlstats.tuning import TUNING

pytestmark = pytest.mark.usefixtures("cache_home")


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def walks(*lengths):
    starts = 5 * np.repeat(np.arange(len(lengths)) % 3 + 1, lengths)[:, None]
    return starts + 0.05 * noise(sum(lengths), 8).cumsum(0)


def at(*rows, steps=60):
    return np.isin(np.arange(steps), rows)


def opened(source, **said):
    return open_dataset(in_memory(source) if is_data(source) else source, said=Description.of(**said))


def verdict(source, **said):
    with opened(source, **said) as dataset:
        fact = dataset.facts["episode_ends"]
    return fact.answer if isinstance(fact, Fact) else [own for one in fact.choices for own in one.values()]


def steps_of(source, **said):
    with opened(source, **said) as dataset:
        return dataset.episodes.length.tolist()


ROWS, LENGTHS = np.arange(60), np.array([20, 15, 25])
ENDS = np.cumsum(LENGTHS)
STARTS, IDS = ENDS - LENGTHS, np.repeat([0, 1, 2], LENGTHS)
FIRST, LAST, T = at(*STARTS), at(*ENDS - 1), ROWS - STARTS[IDS]
# A state that leaps at the ends, one that runs on over them, and one that shows nothing.
LEAPS, GLIDES = ({"obs": walks(*own), "actions": noise(60, 2)} for own in (LENGTHS, [60]))
BOARD = {"obs": 1 + ROWS[:, None] % [3, 7], "actions": 1 + ROWS % 4}
FINALS = {"obs": noise(63, 3), "actions": noise(60, 2)}
OPEN = ["none"]


@pytest.mark.parametrize(
    ("steps", "more", "expected"),
    [
        # Tables
        (LEAPS, {"x": LENGTHS}, "lengths:x"),
        (GLIDES, {"x": LENGTHS}, ["none", "lengths:x"]),
        (BOARD | {"obs": np.ones((60, 2))}, {"x": LENGTHS}, ["none", "lengths:x"]),
        (BOARD, {"x": LENGTHS}, "lengths:x"),
        (BOARD, {"x": ENDS}, "ends:x"),
        (BOARD, {"x": ENDS - 1}, ["lasts:x", "none"]),
        (LEAPS, {"x": ENDS - 1}, "lasts:x"),
        (LEAPS, {"x": STARTS}, "offsets:x"),
        (BOARD, {"x": [0, 12]}, ["offsets:x", "none"]),
        (BOARD, {"x": [0, 11]}, OPEN),
        (BOARD, {"x": [20, 35]}, OPEN),
        (FINALS, {"x": [20, 35]}, "offsets:x"),
        (FINALS, {"x": [20, 35, 50]}, ["plain"]),
        (BOARD, {"idx": ROWS[:58]}, OPEN),
        (BOARD, {"x": [60]}, OPEN),
        (BOARD, {"x": [1, 59]}, "lengths:x"),
        (BOARD, {"x": [20, 0, 40]}, OPEN),
        (BOARD, {"size": [60]}, OPEN),
        (BOARD, {"episode_lengths": [60]}, "lengths:episode_lengths"),
        (BOARD, {"episode_lengths": [0, 20.0, 0, 40]}, "lengths:episode_lengths"),
        (BOARD, {"episode_lengths": [20.5, 40.5]}, OPEN),
        (BOARD, {"episode_lengths": [-2, 30, 32]}, OPEN),
        (BOARD, {"episode_lengths": np.zeros(0, int)}, OPEN),
        (GLIDES, {"start_idx": [20, 35]}, "offsets:start_idx"),
        (GLIDES, {"start_idx": [0]}, "offsets:start_idx"),
        (GLIDES, {"start_idx": [20]}, OPEN),
        (GLIDES, {"start_idx": [0, 20, 61]}, OPEN),
        (GLIDES, {"start_idx": [0, *ENDS]}, "offsets:start_idx"),
        (GLIDES, {"start_idx": ENDS}, "ends:start_idx"),
        (GLIDES, {"bounds": np.c_[STARTS, ENDS]}, "offsets:bounds"),
        (GLIDES, {"bounds": np.c_[STARTS, ENDS - 1]}, "offsets:bounds"),
        (GLIDES, {"bounds": np.c_[STARTS, ENDS - 2]}, OPEN),
        (GLIDES, {"bounds": np.c_[STARTS, ENDS][1:]}, OPEN),
        (LEAPS, {"x": np.c_[STARTS, ENDS]}, OPEN),
        # Clocks and counters
        (GLIDES, {"time": T / 30}, "restarts:time"),
        (GLIDES, {"time": np.r_[0.001, T[1:] / 30]}, OPEN),
        (GLIDES, {"time": T // 2 / 30}, OPEN),
        (GLIDES, {"time": ROWS / 30}, OPEN),
        (GLIDES, {"t": T}, "restarts:t"),
        (GLIDES, {"t": T + 1.0}, "restarts:t"),
        (GLIDES, {"t": T + 2}, OPEN),
        (GLIDES, {"t": 2 * T}, OPEN),
        (GLIDES, {"t": ROWS}, OPEN),
        (GLIDES, {"t": T[:50]}, OPEN),
        (GLIDES, {"episode": IDS[:, None] + [0.5, 1]}, OPEN),
        (LEAPS, {"x": T, "points": noise(500, 9)}, "restarts:x"),
        (GLIDES, {"t": ROWS % 3}, "restarts:t"),
        (GLIDES, {"t": ROWS % 2 + 1}, OPEN),
        (GLIDES, {"t": np.r_[0, T[:-1]]}, "restarts:t"),
        (GLIDES, {"t": np.r_[0, T[:-1]] + 1}, OPEN),
        (GLIDES, {"frame_quality": T}, ["none", "restarts:frame_quality"]),
        (GLIDES, {"index": T}, ["none", "restarts:index"]),
        (BOARD, {"x": T}, ["restarts:x", "none"]),
        (LEAPS, {"x": T}, "restarts:x"),
        (LEAPS, {"x": T, "dones": at(19, 59)}, "dones"),
        (BOARD, {"t": T, "dones": at(19, 59)}, "restarts:t"),
        # Ids
        (GLIDES, {"episode": IDS}, "ids:episode"),
        (GLIDES, {"infos/episode": IDS > 0}, "ids:infos/episode"),
        (LEAPS, {"episode": LAST}, "episode"),
        (GLIDES, {"episode": ROWS // 2}, "ids:episode"),
        (GLIDES, {"episode": (ROWS + 1) // 2}, OPEN),
        (GLIDES, {"episode": ROWS % 30 + 5}, "shuffled"),
        (GLIDES, {"episode": ROWS % 31 + 5}, OPEN),
        (GLIDES, {"episode": (ROWS + 1) // 2 % 5}, OPEN),
        (GLIDES, {"episode": np.array([5, 3, 5, 4])[ROWS // 15]}, OPEN),
        (GLIDES, {"episode": np.array(list("bca"))[IDS]}, "ids:episode"),
        (GLIDES, {"episode": np.array(list("bca"))}, OPEN),
        (LEAPS, {"room": np.array(list("bca"))[IDS]}, OPEN),
        (LEAPS, {"x": IDS}, "ids:x"),
        (LEAPS, {"x": IDS + 1}, "ids:x"),
        (LEAPS, {"x": IDS + 2}, OPEN),
        (LEAPS, {"x": IDS * 1.0}, OPEN),
        (LEAPS, {"x": IDS * 2}, OPEN),
        (LEAPS, {"x": 1 + (IDS > 0)}, OPEN),
        (LEAPS, {"episode_seed": np.array([5, 3, 9])[IDS]}, "ids:episode_seed"),
        (BOARD, {"episode": IDS, "terminals": LAST}, "terminals"),
        (BOARD, {"episode": IDS, "terminals": at(9)}, ["ids:episode", "terminals"]),
        (BOARD, {"episode": IDS, "t": ROWS % 5}, "restarts:t"),
        (BOARD, {"episode": IDS, "t": ROWS % 6}, ["ids:episode", "restarts:t"]),
        # Flags of unusual names
        (BOARD, {"x": LAST}, ["x", "none"]),
        (BOARD, {"x": FIRST}, ["starts:x", "none"]),
        (BOARD, {"x": at(19, 20, 59)}, ["x", "none"]),
        (BOARD, {"x": at(19, 20, 21, 40, 59)}, OPEN),
        (BOARD, {"x": at(19, 59)}, ["x", "none"]),
        (BOARD, {"x": at(59)}, OPEN),
        (BOARD, {"x": ROWS % 2}, ["x", "none"]),
        (BOARD, {"x": (ROWS % 2) | at(30)}, OPEN),
        (LEAPS, {"success": LAST}, OPEN),
        (GLIDES, {"is_start": FIRST}, "starts:is_start"),
        (GLIDES, {"is_start": at(20, 35)}, OPEN),
        (GLIDES, {"motor_start": FIRST}, ["none", "starts:motor_start"]),
        (GLIDES, {"flag": FIRST}, ["none", "starts:flag"]),
        (BOARD, {"valid": ~LAST}, ["zeros:valid", "none"]),
        (BOARD, {"valid": ~at(19, 34)}, OPEN),
        (BOARD, {"valid": ROWS < 50}, OPEN),
        (BOARD, {"done_mask": ~at(19)}, ["zeros:done_mask", "none"]),
        (BOARD, {"nonterminal": ~at(19, 20, 21)}, "zeros:nonterminal"),
        (BOARD, {"not_last": ~LAST}, "zeros:not_last"),
        (BOARD, {"not_grasping": ROWS % 20 < 12}, OPEN),
        (GLIDES, {"not_moving": ~LAST}, ["none", "zeros:not_moving"]),
        (GLIDES, {"episode_end": LAST}, "episode_end"),
        (GLIDES, {"end_effector_open": LAST}, ["none", "end_effector_open"]),
        (GLIDES, {"infos/done": LAST, "infos/x": noise(60)}, ["none", "infos/done"]),
        (BOARD, {"is_done": LAST, "done_reason": 2 * LAST, "done_mask": ~LAST}, "is_done"),
        (BOARD, {"is_done": LAST, "is_terminated": [True] * 3, "agents_done": np.c_[LAST, LAST]}, "is_done"),
        # The usual flags
        (BOARD, {"dones": LAST, "infos/TimeLimit.truncated": at(19)}, "dones"),
        (BOARD, {"terminals": at(19), "a/TimeLimit.truncated": at(59)}, "a/TimeLimit.truncated+terminals"),
        (BOARD, {"is_first": FIRST}, "starts:is_first"),
        (BOARD, {"is_first": FIRST, "is_last": LAST, "timeout": 1000}, "is_last"),
        (BOARD, {"terminals": [True]}, "none"),
        (BOARD, {"terminals": LENGTHS[IDS] - 2 <= T}, ["clears:terminals", "terminals"]),
        (BOARD, {"terminals": at(18, 19, 33, 34, 59)}, "terminals"),
        (BOARD, {"terminals": ROWS >= 0}, "terminals"),
        (LEAPS, {"not_done": LENGTHS[IDS] - 1 > T}, "zeros:not_done"),
        (BOARD, {"dones": LAST, "ptr": 1}, "dones+ends:ptr"),
        *[(BOARD, {"dones": LAST, "ptr": row}, "dones") for row in (0, 20, 60, 70, 10.0)],
    ],
)
def test_the_rule_that_a_marker_leads_to(steps, more, expected):
    assert verdict(steps | more) == expected


def test_a_column_that_has_a_role_is_no_marker():
    assert verdict(GLIDES | {"t": T}, roles={"t": "info"}) == OPEN


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"episode_lengths": [20, 20]}, ["episode_lengths"]),
        ({"episode_returns": [20, 20], "leg_lengths": [20, 20], "episode_size": noise(60)}, []),
    ],
)
def test_a_question_names_the_tables_of_episodes_that_do_not_fit(more, named):
    (question,) = rlstats.inspect(BOARD | more).questions
    assert [name for name in more if name in question.doubt] == named


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ({"obs": 61}, "dones"),
        ({"obs": 63}, "dones"),
        ({"obs": 62}, ["plain"]),
        ({"obs": 3}, ["plain"]),
        ({"obs/goal": 7}, "dones"),
        ({"rewards": 3}, "dones"),
        ({"rewards": 63}, ["plain"]),
        ({"rewards": 59, "actions.left": 60}, ["plain"]),
        ({"points": 500}, "dones"),
    ],
)
def test_a_rule_has_to_explain_the_length_of_each_array_of_the_steps(lengths, expected):
    arrays = {"obs": 60, "actions": 60} | lengths
    arrays = {
        name.replace("obs", "obs/pos") if name == "obs" else name: noise(n) for name, n in arrays.items()
    }
    assert verdict(arrays | {"dones": LAST}) == expected


@pytest.mark.parametrize(
    ("periods", "state", "goals", "expected"),
    [
        (8, None, [2, 14], "timeouts"),
        (7, None, [2, 14], "terminals+timeouts"),
        (3, None, [2, 3, 4, 14, 15], "timeouts"),
        (3, [6, 6, 6], [2, 14], "timeouts"),
        (8, [3, 3, 6, 3, 3, 30], [2, 14], "terminals+timeouts"),
        (8, None, [5, 17], "terminals+timeouts"),
    ],
)
def test_flags_between_evenly_spaced_timeouts_end_nothing_unless_the_state_leaps(
    periods, state, goals, expected
):
    steps = 6 * periods
    arrays = {name: values[:steps] for name, values in BOARD.items()} | (
        {"obs": walks(*state)} if state else {}
    )
    assert (
        verdict(arrays | {"timeouts": ROWS[:steps] % 6 == 5, "terminals": at(*goals, steps=steps)})
        == expected
    )


@pytest.mark.parametrize(("first", "expected"), [(5, "timeouts"), (4, "terminals+timeouts")])
def test_timeouts_are_evenly_spaced_even_if_one_episode_is_a_step_short(first, expected):
    arrays = BOARD | {"timeouts": at(*range(first - 1, 60, 6)), "terminals": at(7, 19)}
    assert verdict(arrays) == expected


@pytest.mark.parametrize(("leap", "is_settled"), [(0, True), (3, True), (4, False)])
def test_a_flag_that_stays_set_is_asked_about_if_the_state_moves_half_as_far_as_at_a_reset(leap, is_settled):
    # Each reset moves every column by 7.
    states = GLIDES["obs"] + (7 * IDS + leap * (ROWS > 17))[:, None]
    found = verdict(GLIDES | {"obs": states, "dones": LENGTHS[IDS] - 5 <= T})
    assert (found == "clears:dones") if is_settled else (found[-3:] == ["none", "clears:dones", "dones"])


def transitions(lengths, is_rough=True):
    states = noise(sum(lengths) + len(lengths), 8) if is_rough else walks(*np.add(lengths, 1))
    rows = np.delete(np.arange(len(states)), np.cumsum(np.add(lengths, 1)) - 1)
    return {"obs": states[rows], "next_obs": states[rows + 1], "actions": noise(len(rows), 2)}


@pytest.mark.parametrize(
    ("steps", "breaks", "expected"),
    [
        (41, 0, "none"),
        (41, 1, "jump"),
        (41, 20, "jump"),
        (41, 21, ["shuffled", "jump"]),
        (41, 31, ["shuffled", "jump"]),
        (41, 32, "shuffled"),
        (41, 35, "shuffled"),
        (41, 36, OPEN),
        (19, 15, ["shuffled", "jump"]),
        (19, 16, "shuffled"),
    ],
)
def test_the_share_of_next_observations_that_break_off_tells_episodes_from_shuffling(steps, breaks, expected):
    assert verdict(transitions([1] * breaks + [steps - breaks])) == expected


@pytest.mark.parametrize("is_rough", [True, False])
@pytest.mark.parametrize("noisy", [[7], ROWS[::9], ROWS[ROWS % 5 < 3], ROWS[ROWS % 7 > 0]], ids=len)
@pytest.mark.parametrize("flags", [LAST, at(19, 59), LENGTHS[IDS] - 5 <= T], ids=["all", "some", "staying"])
def test_noise_in_next_observations_never_cuts_episodes_unasked(is_rough, noisy, flags):
    arrays = transitions(LENGTHS, is_rough) | {"dones": flags}
    arrays["next_obs"][noisy] += 0.01 * noise(len(noisy), 8)
    found = verdict(arrays)
    assert isinstance(found, list) and "jump" not in found[0] and "shuffled" not in found


@pytest.mark.parametrize("is_rough", [True, False])
def test_one_noisy_next_observation_among_many_resets_is_asked_about(is_rough):
    arrays = transitions([9, 14, 7, 12, 10, 8], is_rough)
    assert verdict(arrays) == "jump"
    arrays["next_obs"][3] += 0.001
    assert verdict(arrays)[-1] == "jump"


@pytest.mark.parametrize("seed", range(6))
def test_each_rule_cuts_where_its_field_says_however_the_rows_are_divided(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(TUNING, "marked_steps", int(random.integers(2, 12)))
    monkeypatch.setattr(TUNING, "evidence_block_bytes", int(random.integers(1, 900)))
    lengths = random.integers(6, 12, 4)
    ends, ids = np.cumsum(lengths), np.repeat(np.arange(4), lengths)
    t, left = np.arange(ends[-1]) - (ends - lengths)[ids], ends[ids] - 1 - np.arange(ends[-1])
    columns = {"": left == 0, "zeros:": left, "starts:": t == 0, "clears:": left < 3, "restarts:": t + seed}
    columns |= {
        "ids:": ids % 2,
        "lengths:": lengths,
        "offsets:": ends - lengths,
        "lasts:": ends - 1,
        "ends:": ends,
    }
    arrays = transitions(lengths, is_rough=False)
    for kind, values in columns.items():
        copies = (
            np.c_[values, values] if seed % 2 and kind in ("", "zeros:", "starts:", "clears:") else values
        )
        assert steps_of(arrays | {"x": copies}, episode_ends=f"{kind}x") == lengths.tolist(), kind
    assert steps_of(arrays | {"x": left == 1}, episode_ends="before:x") == (lengths - 1).tolist()
    for rule in ("jump", "leaps:obs@2.5"):
        assert steps_of(arrays, episode_ends=rule) == lengths.tolist()
    limited = [min(n - done, 4) for n in lengths for done in range(0, n, 4)]
    assert steps_of(arrays, episode_ends="jump + every:4") == limited


@pytest.mark.parametrize(
    ("rule", "unfinished"),
    [("x", 1), ("y", 0), ("every:30", 0), ("every:25", 1), ("x+every:20", 0), ("y+every:7", 0), ("ids:x", 0)],
)
def test_the_last_episode_is_unfinished_if_its_rule_would_have_marked_its_end(rule, unfinished):
    found = rlstats.inspect(BOARD | {"x": at(19), "y": LAST}, episode_ends=rule)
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
    assert steps_of(BOARD | {"run": 1 * LAST}, episode_ends="run") == [*LENGTHS]
    assert steps_of(BOARD | {"run": 2 * ~LAST}, episode_ends="zeros:run") == [*LENGTHS]


def test_a_flag_that_cannot_be_read_names_the_way_around_it(tmp_path):
    np.savez(tmp_path / "x.npz", **BOARD, x=LAST.astype(object))
    with pytest.raises(rlstats.RlstatsError, match=r"pickle.*--episode-ends none"):
        steps_of(tmp_path / "x.npz", episode_ends="x")


@pytest.mark.parametrize(("gap", "dtype", "count"), [(2e-6, "f8", 2), (5e-7, "f8", 1), (0, "f4", 1)])
def test_next_observations_are_compared_with_iqls_tolerance_in_the_narrower_type(gap, dtype, count):
    states = 1000 * noise(11, 2)
    following = (states[1:] + np.outer(at(4, steps=10), [gap, 0])).astype(dtype)
    assert len(steps_of({"obs": states[:-1], "next_obs": following}, episode_ends="jump")) == count


@pytest.mark.parametrize("block", [1, 500, 1 << 20])
def test_what_is_measured_at_ends_does_not_depend_on_blocks(block, monkeypatch):
    monkeypatch.setattr(TUNING, "evidence_block_bytes", block)
    arrays, ends = transitions(LENGTHS, is_rough=False), np.array([1, 14, 20, 35, 59])
    arrays["next_obs"] += 0.01 * noise(60, 8)
    states, following = arrays["obs"], arrays["next_obs"]
    moves, gaps = (np.linalg.norm(states[1:] - own[:-1], axis=1) for own in (states, following))
    with opened(arrays) as dataset:
        store, pair = dataset.store(0), tuple(dataset.fields[name].arrays[0] for name in ("next_obs", "obs"))
        motion, found = evidence.motion_at(store, pair[1], ends), evidence.gaps_at(store, pair, ends)
        leaps = np.concatenate([own for _, own in evidence.leaps(store, pair[1], range(60))])
    far_apart = np.median(np.linalg.norm(states[:30] - states[30:], axis=1))
    np.testing.assert_allclose(motion[1:], [np.median(moves[ends - 1]), far_apart, moves[ends - 1].max()])
    np.testing.assert_allclose(found[:2], [np.median(gaps[ends - 1]), gaps[ends - 1].min()])
    np.testing.assert_allclose([motion.within, found[2]], np.median(moves), 0.3)
    changes = abs(np.diff(states, axis=0))
    np.testing.assert_allclose(leaps, np.median(changes / changes.mean(0), axis=1))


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
        (170, dict.fromkeys(range(20, 170, 20), 2.5), []),
    ],
)
def test_the_resets_that_a_question_proposes(steps, sizes, expected):
    moves = 1 + 0.01 * noise(steps)
    moves[list(sizes)] = list(sizes.values())
    with opened({"obs": moves.cumsum()[:, None], "actions": noise(steps, 2)}) as dataset:
        *proposed, _ = (choice["episode_ends"] for choice in dataset.facts["episode_ends"].all_choices())
    assert [rule.partition(":obs@")[0] for rule in proposed] == expected


@pytest.mark.parametrize(
    ("name", "steps", "flags", "is_asked"),
    [
        ("log", 1000, [999], False),
        ("log", 1001, [1000], True),
        ("log", 1000, [], True),
        ("episode_3", 1000, [], False),
        ("episode_3", 1000, [499], True),
        ("sweep_3", 1000, [], True),
    ],
)
def test_a_short_file_that_is_flagged_or_named_as_one_episode_is_one(tmp_path, name, steps, flags, is_asked):
    arrays = {
        "obs": walks(*[100] * 9, steps - 900),
        "rewards": noise(steps),
        "terminals": at(*flags, steps=steps),
    }
    found = verdict(write_hdf5(tmp_path / f"{name}.h5", arrays))
    assert (found[0] == "terminals+every:100") if is_asked else (found == "terminals")


@pytest.mark.parametrize(
    ("name", "row", "dtype", "is_so"),
    [
        ("depth", (400,), "u1", False),
        ("x", (16, 20), "u1", True),
        ("x", (15, 20), "u1", False),
        ("x", (16, 20), "u2", False),
        ("x", (16, 20), "i1", False),
        ("depth", (16, 20), "f4", True),
        ("x", (2, 5, 3), "u1", True),
        ("x", (4, 5, 6), "u1", True),
        ("x", (5, 6, 2), "u1", False),
        ("x", (16, 20, 2), "u1", True),
        ("x", (15, 20, 2), "u1", False),
        ("x", (16, 20, 1), "i4", True),
        ("x", (16, 20, 2), "i4", False),
        ("x", (16, 16, 3), "f4", True),
        ("x", (39, 50, 3), "f4", False),
        ("x", (40, 50, 3), "f4", True),
        ("x", (2, 40, 50, 3), "f4", True),
        ("cam", (5, 6, 3), "f4", True),
        ("cam", (3, 4, 4), "f4", False),
        ("cam", (16, 20, 2), "f4", True),
        ("cam", (15, 20, 2), "f4", False),
    ],
)
def test_images_are_known_by_shape_type_and_name(name, row, dtype, is_so):
    spec = Spec((9, *row), np.dtype(dtype))
    assert conventions.is_image(name, spec) == is_so
    assert conventions.is_image(name, spec._replace(image_codec=True)) == (len(row) > 1)
