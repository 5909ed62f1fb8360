"""Where flat arrays are cut, with a case on each side of each rule in docs/reference/layouts.md.

An expected text is the rule that is taken. An expected list holds the rules that a question offers.
"""

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.datasets.description import Description, Fact
from rlstats.describe import evidence
from rlstats.describe.opening import open_dataset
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
    if isinstance(fact, Fact):  # Commands tell of every rule but that of the usual flags.
        assert fact.is_notable == (fact.answer not in USUAL)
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
USUAL = {"dones", "terminals", "is_last", "terminals+timeouts", "a/TimeLimit.truncated+terminals"}
USUAL |= {"starts:is_first", "zeros:not_done"}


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
        (BOARD, {"x": [59, 1]}, "lengths:x"),
        (BOARD, {"x": [1, 60]}, "ends:x"),
        (BOARD, {"x": [0, 20, 60]}, ["offsets:x", "none"]),
        (BOARD, {"x": ROWS[::2]}, ["offsets:x", "none"]),
        (FINALS, {"x": [0, 2, 4]}, "offsets:x"),
        (FINALS, {"obs": noise(61, 3)}, "none"),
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
        (GLIDES, {"episode": ROWS % 30 + 5, "dones": LAST}, "shuffled"),
        (GLIDES, {"episode": ROWS % 31 + 5}, OPEN),
        (GLIDES, {"episode": 2 - ROWS % 3}, "shuffled"),
        (GLIDES, {"episode": [None] * 60}, OPEN),
        (GLIDES, {"episode": np.array(list("bca"))[IDS[:50]]}, OPEN),
        (GLIDES, {"episode": (ROWS + 1) // 2 % 5}, OPEN),
        (GLIDES, {"episode": np.array([5, 3, 5, 4])[ROWS // 15]}, OPEN),
        (GLIDES, {"episode": np.array(list("bca"))[IDS]}, "ids:episode"),
        (GLIDES, {"episode": np.array(list("bca"))}, OPEN),
        (LEAPS, {"room": np.array(list("bca"))[IDS]}, OPEN),
        (LEAPS, {"x": IDS}, "ids:x"),
        (LEAPS, {"x": IDS + 1}, "ids:x"),
        (LEAPS, {"x": IDS + 2}, OPEN),
        (LEAPS, {"x": np.r_[1, IDS[1:] + 2]}, "ids:x"),
        (GLIDES, {"episode": np.r_[9, IDS[1:]]}, "ids:episode"),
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
        (BOARD, {"not_last": ~at(19)}, "zeros:not_last"),
        (BOARD, {"obs": noise(60, 8), "x": LAST}, ["x", "none"]),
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
        (BOARD, {"dones": at(19, 59), "is_start": FIRST}, "dones"),
        (BOARD, {"dones": ROWS > 56}, ["clears:dones", "dones"]),
        (GLIDES, {"terminals": at(19), "timeouts": at(59)}, "terminals+timeouts"),
        (GLIDES, {"obs": walks(20, 20, 20), "dones": at(59, 19)}, "dones"),
        (BOARD, {"is_first": FIRST, "is_last": LAST, "timeout": 1000}, "is_last"),
        (BOARD, {"terminals": [True]}, "none"),
        (BOARD, {"a/TimeLimit.truncated": [True]}, OPEN),
        (BOARD, {"terminals": LENGTHS[IDS] - 2 <= T}, ["clears:terminals", "terminals"]),
        (BOARD, {"terminals": at(18, 19, 33, 34, 59)}, "terminals"),
        (BOARD, {"terminals": ROWS >= 0}, "terminals"),
        (LEAPS, {"not_done": LENGTHS[IDS] - 1 > T}, "zeros:not_done"),
        (BOARD, {"dones": LAST, "ptr": 1}, "dones+ends:ptr"),
        (BOARD, {"dones": LAST, "idx": 7, "top": 7, "pos": 7, "ptr": 7}, "dones+ends:ptr"),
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
        ({"episode_lengths": [19, 34, 59], "obs": GLIDES["obs"]}, []),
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


@pytest.mark.parametrize(
    ("more", "expected"), [({"x": LAST}, "x"), ({"terminals": at(59)}, "terminals+jump")]
)
def test_next_observations_bear_out_a_marker_and_add_to_a_single_flag(more, expected):
    assert verdict(transitions(LENGTHS) | more) == expected


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_column_that_is_not_finite_hides_no_jump(value):
    arrays = transitions(LENGTHS)
    arrays["obs"][:, 0] = arrays["next_obs"][:, 0] = value
    assert steps_of(arrays) == [*LENGTHS]


@pytest.mark.parametrize(
    ("more", "layout"),
    [
        ({"terminals": LAST}, "d4rl"),
        (transitions(LENGTHS) | {"terminals": at(59)}, "d4rl"),
        ({"terminals": [True]}, "flat"),
        ({"terminals": at(59), "episode": IDS}, "flat"),
        ({"terminals": at(59), "episode_starts": STARTS}, "flat"),
    ],
)
def test_the_layout_is_d4rl_while_only_its_flags_and_next_observations_end_episodes(more, layout):
    names = {"obs": "observations", "next_obs": "next_observations"}
    arrays = BOARD | {"rewards": noise(60)} | more
    assert rlstats.inspect({names.get(name, name): own for name, own in arrays.items()}).layout == layout


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ((1, 8), {"dones": at(20, 35)}, "starts:dones"),
        ((1, 8), {"dones": at(18, 33)}, "before:dones"),
        ((1, 8), {"not_done": ~at(20, 35)}, "zeros:not_done"),
        ((2, 4), {"dones": at(20, 35)}, "dones"),
        ((1,), {"dones": at(20, 35)}, "dones"),
    ],
)
def test_flags_beside_the_resets_are_shifted_only_in_a_vector_of_one_environment(row, flags, expected):
    states = LEAPS["obs"][:, : np.prod(row)].reshape(60, *row)
    assert verdict(LEAPS | {"obs": states} | flags) == expected
    assert (
        verdict(LEAPS | {"obs": states + 9 * np.reshape(FIRST, (60, *[1] * len(row))), "dones": LAST})
        == "dones"
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([57, 58, 59], "clears:dones"), ([18, 19, 20, 57, 58, 59], ["clears:dones", "dones"])],
)
def test_in_a_file_that_is_named_as_one_episode_a_flag_may_stay_set_at_the_end(tmp_path, flags, expected):
    assert verdict(write_hdf5(tmp_path / "episode_3.h5", BOARD | {"dones": at(*flags)})) == expected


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
    for bounds in (np.c_[ends - lengths, ends], np.c_[ends - lengths, ends - 1]):
        assert steps_of(arrays | {"x": bounds}, episode_ends="offsets:x") == lengths.tolist()
    assert steps_of(arrays | {"x": left == 1}, episode_ends="before:x") == (lengths - 1).tolist()
    for rule in ("jump", "leaps:obs@2.5"):
        assert steps_of(arrays, episode_ends=rule) == lengths.tolist()
    limited = [min(n - done, 4) for n in lengths for done in range(0, n, 4)]
    assert steps_of(arrays, episode_ends="jump + every:4") == limited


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
