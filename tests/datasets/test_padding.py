"""Ways to fill up episodes that the generator of the laws does not draw."""

import itertools

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.describe.padding import without_tail
from rlstats.storage.memory import MemoryStore, in_memory
from rlstats.tuning import TUNING

pytestmark = pytest.mark.usefixtures("cache_home")
LENGTHS = [30, 30, 12, 30, 19, 7, 30, 28]
RANDOM = np.random.default_rng(0)
STATES = [RANDOM.normal(0, 3, 3) + RANDOM.normal(0, 0.05, (n, 3)).cumsum(0) for n in LENGTHS]
ACTIONS = [RANDOM.normal(size=(n, 2)) for n in LENGTHS]
DONES = [np.arange(n) == n - 1 for n in LENGTHS]


def padded(episodes, value=0, at_start=False):
    return np.stack([np.insert(e, [0 if at_start else len(e)] * (30 - len(e)), value, 0) for e in episodes])


def in_groups(pattern):
    fields = {"obs/pos": padded(STATES), "actions": padded(ACTIONS)}
    return {f"{pattern}{n}/{name}": values[n] for name, values in fields.items() for n in range(len(LENGTHS))}


def end_to_end(episodes, spare=0):
    return np.concatenate([*episodes, np.zeros((spare, *episodes[0].shape[1:]))])


FLAT = {"obs/pos": end_to_end(STATES), "actions": end_to_end(ACTIONS)}
STORED = {
    "zeros first": {"obs/pos": padded(STATES, 0, True), "actions": padded(ACTIONS, 0, True)},
    "a number for each field": {"obs/pos": padded(STATES), "actions": padded(ACTIONS, -10)},
    "steps first": {
        name: padded(values).swapaxes(0, 1)
        for name, values in {"obs/pos": STATES, "actions": ACTIONS, "dones": DONES}.items()
    },
    "groups": in_groups("run"),
    "robomimic's groups": in_groups("data/demo_"),
    "an interrupted replay buffer": {
        "data/obs/pos": end_to_end(STATES, 9),
        "data/action": end_to_end(ACTIONS, 9),
        "meta/episode_ends": np.cumsum(LENGTHS),
    },
    "no padding, and ids as text": FLAT | {"episode": np.repeat(list("cadbefgh"), LENGTHS).astype("S")},
    "no padding, and clocks": FLAT | {"timestamp": end_to_end([np.arange(n) / 30 for n in LENGTHS])},
}


@pytest.mark.parametrize("name", STORED)
def test_only_the_steps_are_read_and_a_copy_reads_alike(name, tmp_path):
    path = write_hdf5(tmp_path / "data.h5", STORED[name])
    stats = rlstats.fit(path)
    np.testing.assert_allclose(stats["obs/pos"].mean, end_to_end(STATES).mean(0))
    rlstats.apply(path, stats, tmp_path / "copy.h5")
    for source, scale in ((path, np.array), (tmp_path / "copy.h5", stats.normalizer("obs/pos"))):
        for episode, states in zip(rlstats.open(source), STATES, strict=True):
            np.testing.assert_allclose(episode["obs/pos"], scale(states))


def test_interleaved_episodes_are_not_cut_at_their_flags():
    order = np.argsort(end_to_end([np.arange(n) for n in LENGTHS]), kind="stable")
    arrays = FLAT | {"dones": np.concatenate(DONES), "episode_id": np.repeat(np.arange(8), LENGTHS)}
    with pytest.raises(rlstats.RlstatsError, match="shuffled"):
        len(rlstats.open({name: values[order] for name, values in arrays.items()}))


def buffer(blank, flagged=(), dtype=float, **more):
    """Twelve rows, of which those in `blank` are 0."""
    rows = np.where(np.isin(np.arange(12), blank), 0, np.arange(1, 13)).astype(dtype)
    arrays = {"obs": np.c_[rows, -rows], "actions": rows, "rewards": rows}
    return arrays | {"dones": np.isin(np.arange(12), flagged)} | more


def with_nan(arrays):
    return arrays | {"obs": np.where(arrays["obs"], arrays["obs"], np.nan)}


TAIL = [8, 9, 10, 11]


@pytest.mark.parametrize(
    ("arrays", "padding", "rows"),
    [
        (buffer(TAIL), None, 8),
        (buffer([10, 11], dtype=int), None, 10),
        (buffer([11], dtype=int), None, 12),
        (buffer(range(12)), None, 12),
        (buffer(range(12), size=5), None, 12),
        (buffer(range(1, 12)), None, 1),
        (buffer(range(1, 12), size=4), None, 4),
        (buffer(TAIL) | {"obs": np.r_[np.arange(1.0, 10), np.zeros(4)]}, None, 9),
        (buffer(TAIL, [8], timeouts=[True]), None, 9),
        (buffer([11], [10]), None, 11),
        (with_nan(buffer([11])), None, 11),
        # The true last step may be all 0.
        (buffer([11]), None, "asks"),
        (buffer([11], [5, 11]), None, "asks"),
        (buffer([10, 11], [11]), None, "asks"),
        (buffer([11], [11]), "none", 12),
        (buffer([11], [11]), "zeros", 11),
        (buffer(TAIL, [8]), None, 9),
        (buffer(TAIL, [8]), "zeros", 9),
        (buffer(TAIL, [7, 8]), None, 8),
        (buffer(TAIL, TAIL), None, 8),
        # Blank rows among the steps explain a tail of up to twice their run.
        (buffer([3, 10, 11]), None, 12),
        (buffer([0, 10, 11]), None, 12),
        (buffer([3, 9, 10, 11]), None, "asks"),
        (buffer([3, 4, *TAIL]), None, 12),
        (buffer([3, *TAIL], size=8), None, 8),
        (buffer(TAIL, _size=9), None, 9),
        (buffer(TAIL, size=7), None, 8),
        (buffer(TAIL, size=9.0), None, 8),
        (buffer(TAIL, size=12, ptr=12), None, 8),
        (buffer([], size=1, ptr=1), None, 1),
        (buffer([], size=0, ptr=0), None, 12),
        (buffer([], size=5, ptr=6), None, 12),
        (buffer([], pos=5, idx=5), None, 12),
        (buffer(TAIL, priorities=np.ones(12)), None, 8),
        ({"actions": buffer(TAIL)["actions"]}, None, 12),
        ({"actions": buffer(TAIL)["actions"], "size": 8}, None, 8),
        ({"actions": buffer(TAIL)["actions"], "size": 7}, None, 12),
        (buffer([], n=[3, 4]), "lengths:n", 7),
        (buffer([], n=[3, 0, 4]), "lengths:n", 7),
        (buffer([], n=12), "lengths:n", 12),
        (buffer([], n=13), "lengths:n", "its 12 rows"),
        (buffer([], n=0), "lengths:n", "its 12 rows"),
        (buffer([], n=np.arange(12) < 1), "mask:n", 1),
        (buffer([], n=np.tile(np.arange(12)[:, None] < 3, 2)), "mask:n", 3),
        (buffer([], n=np.arange(12) > 2), "mask:n", "one run of steps"),
        (buffer([], [2, 6]), "after:dones", 7),
        (buffer([], range(6, 12)), "after:dones", 7),
        (buffer([], [0]), "after:dones", 1),
        (buffer([]), "after:dones", 12),
        (buffer([]), "after:done", "no field of numbers. Did you mean dones"),
        (buffer([], n=np.array(["a"] * 12)), "mask:n", "no field of numbers"),
        (buffer([]), "leading", "episode-axis"),
        ({"x": np.array([1.0, 2, 3, 0, 0])}, "zeros", 3),
        ({"actions": np.c_[[1, 2, 3, 3, 3], [4, 5, 6, 6, 6]]}, "repeats", 3),
        ({"actions": np.c_[[1, 2, 7, -1, -1], [1, 5, 7, -1, -1]]}, "value:-1", 3),
        ({"actions": np.c_[[1, 2, 7, -1, -1], [1, 5, 7, -1, -1]]}, "constant", 2),
    ],
)
def test_the_rows_of_a_buffer_that_hold_steps(arrays, padding, rows, monkeypatch):
    monkeypatch.setattr(TUNING, "evidence_block_bytes", 48)
    key = next(iter(arrays))
    options = {"keys": key, "description": {"padding": padding}, "nonfinite": "skip"}
    if isinstance(rows, int):
        assert rlstats.fit(arrays, **options)[key].rows == rows
    else:
        with pytest.raises(
            rlstats.RlstatsError, match=rows.replace("asks", "padding='zeros'.*\n.*padding='none'")
        ):
            rlstats.fit(arrays, **options)


def cropped(arrays, rule=None):
    store = MemoryStore(in_memory(arrays))
    fields, verdict = without_tail(store, {array.path: array for array in store.arrays()}, (), rule)
    return {name: array.spec.shape[:1] for name, array in fields.items()}, verdict


@pytest.mark.parametrize("rule", ["zeros", "repeats"])
@pytest.mark.parametrize("height", [2, 3, 5, 20])
def test_padding_begins_after_the_last_row_of_data_in_any_field_whatever_the_blocks(
    rule, height, monkeypatch
):
    monkeypatch.setattr(TUNING, "evidence_block_bytes", 8 * height)

    def column(rows, filled):
        return np.r_[np.arange(1.0, filled + 1), np.full(rows - filled, filled * (rule == "repeats"))]

    for acted, seen in itertools.product([0, 1, 4, 5, 6, 11, 12], [0, 3, 6, 7, 13]):
        found, _ = cropped({"actions": column(12, acted), "obs": column(13, seen)}, rule)
        steps = max(acted, seen - 1)
        assert found == {"actions": (steps,), "obs": (steps + 1,)}, (acted, seen)


@pytest.mark.parametrize(
    ("more", "rule", "numbers"),
    [
        ({}, "zeros", "last 4 of 12"),
        ({"size": 8}, "lengths:size", "8 of 12"),
        ({"timeouts": [None] * 12}, "zeros", "4 of"),
    ],
)
def test_commands_tell_how_many_rows_are_padding(more, rule, numbers):
    _, fact = cropped(buffer(TAIL, **more))
    assert fact.answer == rule and fact.is_notable and numbers in fact.because


@pytest.mark.parametrize("name", ["run{}/", "data/demo_{}/"])
def test_a_group_whose_last_step_is_all_zero_is_not_cut_unasked(name):
    groups = [buffer([]), buffer([11], [11]), buffer([])]
    arrays = {name.format(n) + key: values for n, own in enumerate(groups) for key, values in own.items()}
    for work in (rlstats.fit, rlstats.Loader, lambda source: rlstats.open(source)[1]["obs"]):
        with pytest.raises(rlstats.RlstatsError, match="padding='none'"):
            work(arrays)
    assert rlstats.fit(rlstats.open(arrays, padding="none"))["obs"].rows == 36


WHOLE = buffer([])
ARRANGEMENTS = {
    "groups": lambda runs: {f"run{n}/{k}": v for n, own in enumerate(runs) for k, v in own.items()},
    "episode-axis": lambda runs: {key: np.stack([own[key] for own in runs]) for key in WHOLE},
    "environment-axis": lambda runs: {key: np.stack([own[key] for own in runs], 1) for key in WHOLE},
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize(
    ("runs", "lengths"),
    [
        ([buffer([11]), WHOLE], None),
        ([buffer([11]), buffer([11])], None),
        ([buffer([11], [11]), WHOLE], None),
        ([buffer([10, 11], [11]), WHOLE], None),
        ([buffer([11], [11]), buffer(TAIL)], None),
        ([buffer([11], [10]), WHOLE], [11, 12]),
        ([with_nan(buffer([11])), WHOLE], [11, 12]),
        ([buffer([10, 11]), buffer([], [11])], [10, 12]),
        ([buffer(TAIL, [8]), WHOLE], [9, 12]),
        ([buffer([11]), buffer(TAIL)], [11, 8]),
        ([buffer([11]), buffer([11], [10])], [11, 11]),
        ([buffer([11], dtype=int), buffer(TAIL, dtype=int)], [11, 8]),
    ],
)
def test_blank_last_rows_are_judged_alike_however_runs_are_arranged(arrangement, runs, lengths):
    arrays = ARRANGEMENTS[arrangement]([*runs, WHOLE])
    said = {} if arrangement == "groups" else {"layout": arrangement, "episode_ends": "none"}
    if lengths:
        assert [len(episode["obs"]) for episode in rlstats.open(arrays, **said)] == [*lengths, 12]
    else:
        with pytest.raises(rlstats.RlstatsError, match=r"padding='zeros'.*\n.*padding='none'"):
            rlstats.fit(arrays, **said)


def test_a_padded_group_does_not_speak_for_one_of_another_size():
    shorter = {key: values[2:] for key, values in buffer([11]).items()}
    with pytest.raises(rlstats.RlstatsError, match="padding='none'"):
        rlstats.fit(ARRANGEMENTS["groups"]([buffer(TAIL), shorter]))
