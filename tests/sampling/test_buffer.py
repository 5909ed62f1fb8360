import doctest
import pickle
import threading

import numpy as np
import pytest

from rlstats.errors import RlstatsError, UsageError
from rlstats.sampling import buffer as module
from rlstats.sampling.buffer import PrioritizedReplayBuffer


def filled(priorities, capacity=8, **options):
    buffer = PrioritizedReplayBuffer(capacity, seed=0, **options)
    buffer.extend({"x": np.arange(len(priorities))}, priorities)
    return buffer


def seen(buffer, name="probabilities", beta=0.4):
    draws = buffer.sample(2000, beta)
    return dict(sorted(zip(draws.rows.tolist(), getattr(draws, name).tolist(), strict=True)))


def test_docstring_example():
    assert doctest.testmod(module) == (0, 3)


def test_published_vector():
    buffer = filled([1, 2, 3, 4])
    assert [*seen(buffer).values()] == pytest.approx([0.148229503, 0.224673913, 0.286554613, 0.340541972])
    assert [*seen(buffer, "weights").values()] == pytest.approx([1, 0.846745312, 0.768229356, 0.716977624])


@pytest.mark.parametrize("correction", ["global", "none"])
def test_delete_removes_only_the_rows_named(correction):
    buffer = filled([1, 2, 3], correction=correction)
    buffer.delete([0, 0])
    assert len(buffer) == 2
    assert seen(buffer) == pytest.approx({1: 2**0.6 / 3.4489, 2: 3**0.6 / 3.4489}, rel=1e-4)


def test_a_zero_priority_is_not_drawn_and_does_not_spoil_the_weights():
    assert seen(filled([0, 1, 2]), "weights") == pytest.approx({1: 1, 2: 0.846745312})


def test_push_raises_the_default_priority():
    buffer = filled([100])
    buffer.push({"x": 1})
    assert seen(buffer) == {0: 0.5, 1: 0.5}


def test_beta_anneals_by_batch_and_clear_resets_it():
    buffer = filled([1, 2])
    buffer.sample(32)
    assert buffer.beta == pytest.approx(0.400006)
    buffer.clear()
    assert (buffer.beta, len(buffer)) == (0.4, 0)
    with pytest.raises(RlstatsError, match="empty"):
        buffer.sample(1)


def test_a_late_update_does_not_reach_the_item_that_took_the_slot():
    buffer = filled([1, 1], capacity=2)
    assert buffer.push({"x": 2}) == len(buffer) == 2
    buffer.update([0], [1000])
    assert seen(buffer) == {1: 0.5, 2: 0.5}
    with pytest.raises(RlstatsError, match="never held a row 3"):
        buffer.update([3], [1])


@pytest.mark.parametrize(
    ("item", "priority", "cause"),
    [({"x": 1}, -1, "negative"), ({"y": 1}, 1, "fields y"), (7, 1, "no fields")],
)
def test_a_refused_push_changes_nothing(item, priority, cause):
    buffer = filled([1, 2], capacity=2)
    before = pickle.dumps(buffer)
    with pytest.raises(RlstatsError, match=cause):
        buffer.push(item, priority)
    assert pickle.dumps(buffer) == before


def test_fields_are_copied_and_widen_rather_than_lose_values():
    buffer, observation = PrioritizedReplayBuffer(2, seed=0), np.zeros(2, np.float32)
    buffer.push({"obs": observation, "reward": 0, "note": "a", "info": {}})
    observation += 1
    buffer.push({"obs": observation, "reward": 0.5, "note": "longer", "info": {"k": 1}})
    data = buffer.state_dict()["data"]
    assert data["obs"].tolist() == [[0, 0], [1, 1]] and data["obs"].dtype == np.float32
    assert [data[key].tolist() for key in ("reward", "note", "info")] == [
        [0, 0.5],
        ["a", "longer"],
        [{}, {"k": 1}],
    ]


def test_any_object_can_be_an_item():
    buffer = PrioritizedReplayBuffer(4, seed=0)
    buffer.extend([(1, "a"), (2, "b")])
    assert sorted(buffer.sample(2).data) == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("options", [{"alpha": -1}, {"beta": 2}, {"correction": "max"}, {"seed": -1}])
def test_bad_settings(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        PrioritizedReplayBuffer(4, **options)


@pytest.mark.parametrize(
    "change",
    [
        *({"rows": rows} for rows in ([0, 0], [0, 2])),
        *({"data": data} for data in ({}, {"x": np.ones(1)})),
        {"pushed": 9},
        {"leaves": [1, -1]},
        {"random": 1},
    ],
)
def test_a_bad_state_is_refused_whole(change):
    buffer = filled([5, 5, 5])
    with pytest.raises(RlstatsError, match="cannot load this state"):
        buffer.load_state_dict(filled([1, 2]).state_dict() | change)
    assert repr(buffer) == "PrioritizedReplayBuffer(3 of 8 items)" and buffer.capacity == 8


def test_an_actor_thread_may_push_while_the_learner_draws():
    buffer = filled([1], capacity=64)
    actor = threading.Thread(target=lambda: [buffer.push({"x": row}) for row in range(1, 400)])
    actor.start()
    while True:
        draws = buffer.sample(64)
        buffer.update(draws.rows, draws.weights)
        assert np.array_equal(draws.data["x"], draws.rows)
        if not actor.is_alive():
            break


OPERATIONS = ["extend", "extend", "extend", "default", "update", "update", "delete", "reload", "clear"]


@pytest.mark.parametrize("capacity", [1, 3, 9])
@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_any_sequence_of_operations_matches_a_dict(capacity, alpha):
    random = np.random.default_rng([capacity, int(10 * alpha)])
    buffer = PrioritizedReplayBuffer(capacity, alpha=alpha, epsilon=0.25, seed=0)
    naive, pushed, largest = {}, 0, 1.0
    for name in random.choice(OPERATIONS, 20):
        pairs = [(random.integers(13), random.choice([0, 0.5, 1, 3])) for _ in range(random.integers(13))]
        rows = [pushed - 1 - back for back, _ in pairs if back < pushed]
        values = [value for _, value in pairs]
        if name in ("extend", "default"):
            items = [{"x": pushed + i} for i in range(len(values))]
            buffer.extend(items, values if name == "extend" else None)
            for value in values:
                naive[pushed] = value if name == "extend" else largest
                largest, pushed = max(largest, naive[pushed]), pushed + 1
                naive.pop(pushed - 1 - capacity, None)
        elif name == "update":
            buffer.update(rows, values[: len(rows)])
            for row, value in zip(rows, values, strict=False):
                if row in naive:
                    naive[row], largest = value + 0.25, max(largest, value + 0.25)
        elif name == "delete":
            buffer.delete(rows)
            naive = {row: value for row, value in naive.items() if row not in rows}
        elif name == "clear":
            buffer.clear()
            naive, largest = {}, 1.0
        twin = pickle.loads(pickle.dumps(buffer))
        leaves = {row: value**alpha for row, value in naive.items() if value}
        assert len(buffer) == len(twin) == len(naive)
        if leaves:
            draws, again = buffer.sample(400), twin.sample(400)
            assert np.array_equal(draws.rows, again.rows) and np.array_equal(draws.weights, again.weights)
            assert np.array_equal(draws.data["x"], draws.rows) and np.array_equal(again.data["x"], draws.rows)
            total, least = sum(leaves.values()), min(leaves.values())
            assert seen(buffer) == pytest.approx({row: leaf / total for row, leaf in leaves.items()})
            assert seen(buffer, "weights", 1) == pytest.approx({r: least / q for r, q in leaves.items()})
        if name == "reload":
            buffer = twin


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (np.float32(0.5), 2.0, "f4"),
        (np.float32(0.5), 0.1, "f8"),
        (np.float32(0.5), 2**24 + 1, "f8"),
        (np.uint8(1), 255, "u1"),
        (np.uint8(1), -1, "i8"),
        (2**53, 0.5, "f8"),
        (2**53 + 1, 2.0, "i8"),
        (2**53 + 1, 0.5, "O"),
        (0.5, 2**53 + 1, "O"),
        (np.uint64(2**63 + 1), -1, "O"),
        (1, None, "O"),
        (None, 1, "O"),
        ([[1], [2, 3]], [[4, 5], [6]], "O"),
    ],
)
def test_a_column_is_as_narrow_as_its_values_allow(first, second, dtype):
    buffer = PrioritizedReplayBuffer(2)
    buffer.push({"x": first}), buffer.push({"x": second})
    column = buffer.state_dict()["data"]["x"]
    assert column.dtype == dtype and column.tolist() == [getattr(first, "item", lambda: first)(), second]


def test_a_batch_needs_the_same_fields_and_as_many_rows_of_each():
    for items, cause in [
        ([{"x": 1}, {"y": 1}], "different fields"),
        ([{"x": 1}, 7], "different fields"),
        ({"x": 1}, "x is a single value"),
        ({"x": [1], "y": [1, 2]}, "as many rows"),
        ({}, "one or more fields"),
    ]:
        with pytest.raises(RlstatsError, match=cause):
            PrioritizedReplayBuffer(2).extend(items)


def test_beta_stays_at_1_after_100_000_batches():
    buffer = filled([1])
    for batches, beta in ((50_000, 0.7), (100_000, 1), (200_000, 1)):
        buffer.load_state_dict(buffer.state_dict() | {"batches": batches})
        assert buffer.beta == pytest.approx(beta, rel=1e-12)


@pytest.mark.parametrize(
    ("values", "due", "dtype"),
    [
        ([2**53 + 1, 0.5], None, object),
        ([0.5, -(2**53) - 1], None, object),
        ([2**63 + 1, -1], None, object),
        ([[1, 2**53 + 1], [0.5, 2]], None, object),
        ([np.array([2**53 + 1]), np.array([0.5])], [[2**53 + 1], [0.5]], object),
        ([2**53, 2**60, 1e300], None, np.float64),
    ],
)
def test_one_batch_that_mixes_large_integers_with_floats_is_kept_exactly(values, due, dtype):
    for batch in ({"x": values}, [{"x": value} for value in values]):
        buffer = PrioritizedReplayBuffer(4)
        buffer.extend(batch)
        held = buffer.state_dict()["data"]["x"]
        assert (held.tolist(), held.dtype) == (due or values, dtype)


def test_an_item_of_another_shape_is_refused_and_nan_widens_nothing():
    buffer = PrioritizedReplayBuffer(2)
    buffer.push({"x": np.float32([1, 2])}), buffer.push({"x": [np.nan, 0.5]})
    with pytest.raises(RlstatsError, match=r"shape \(3,\) in this item, but \(2,\) in the buffer"):
        buffer.push({"x": [1, 2, 3]})
    np.testing.assert_array_equal(
        buffer.state_dict()["data"]["x"], np.float32([[1, 2], [np.nan, 0.5]]), strict=True
    )
