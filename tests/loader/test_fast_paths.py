"""The layout of tables, and the work that is done ahead or spared. None of it changes a batch."""

import threading

import numpy as np
import pytest

from index.support import write_d4rl
from loader.naive import epoch
from rlstats import Loader
from rlstats.loader.cache import ReadAhead
from rlstats.loader.columns import ReturnsColumn, StoredColumn
from rlstats.loader.gathering import _prefetched
from rlstats.loader.maker import BatchMaker
from rlstats.tuning import TUNING


def decoded(*arguments, **options):
    """The columns of each table that a new loader has to write."""
    phases = []
    Loader("data.h5", *arguments, progress=lambda phase, *_: phases.append(phase), **options)
    return [phase.removeprefix("Decoding ") for phase in dict.fromkeys(phases)]


def calls_of(owner, name, monkeypatch, note=lambda *arguments: arguments[1:]):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(note(*arguments)) or real(*arguments))
    return calls


@pytest.mark.parametrize(
    ("width", "options", "tables"),
    [
        (512, {}, ["actions, observations, rewards"]),
        (513, {}, ["observations, rewards", "actions"]),
        (3, {"steps": {"observations": [0, 1]}}, ["actions, rewards", "observations"]),
        (3, {"n_step": 1}, ["observations, actions, rewards", "terminals"]),
    ],
)
def test_wide_rows_and_windows_have_tables_of_their_own(width, options, tables):
    write_d4rl("data.h5", [3, 3], actions=np.ones((6, width), "f4"))
    assert decoded(keys=["observations", "actions", "rewards"], **options) == tables


@pytest.mark.parametrize(
    ("key", "width", "most_bytes", "is_normalized"),
    [
        ("actions", 512, 8 * 2048, True),
        ("actions", 512, 8 * 2048 - 1, False),
        ("actions", 513, 1 << 30, False),
        ("rewards", 1, 0, True),
    ],
)
def test_rewards_and_small_fields_are_cached_normalized(key, width, most_bytes, is_normalized, monkeypatch):
    monkeypatch.setattr(TUNING, "prenormalized_up_to_bytes", most_bytes)
    write_d4rl("data.h5", [3, 3], **{key: np.ones((6, width), "f4")})
    assert decoded(keys=key) == [key]
    assert decoded(keys=key, preset={key: "affine"}, multiply=2) == [key] * is_normalized


@pytest.mark.parametrize(("count", "is_shared"), [(16, True), (17, False)])
def test_less_than_a_sixteenth_of_a_dataset_has_tables_of_its_own(count, is_shared, cache_home):
    write_d4rl("data.h5", [3] * count)
    assert decoded(keys="observations", episodes=[5]) == ["observations"]
    # An episode has four slots of eight bytes, and a mark.
    assert [table.stat().st_size for table in cache_home.glob("*/*.table")] == [
        40 * (count if is_shared else 1)
    ]


@pytest.mark.parametrize(
    ("key", "offsets", "row", "slots"),
    [
        ("observations", None, 3, [4]),
        ("observations", [-1, 2], 3, [3, 4, 5, 6]),
        ("observations", [-1024, 1024], 3, [0, 7]),
        ("next_observations", None, 3, [5]),
    ],
)
def test_the_rows_of_a_large_table_are_asked_for_at_once(key, offsets, row, slots, monkeypatch):
    values = np.arange(7 * 64.0).reshape(7, 64)  # A row has 512 bytes, and each episode a slot more.
    write_d4rl("data.h5", [3, 3], observations=values[:-1], next_observations=values[1:])
    monkeypatch.setattr(TUNING, "read_ahead_from_bytes", 0)
    asked = calls_of(ReadAhead, "request", monkeypatch)
    loader = Loader("data.h5", 1, key, steps=offsets and {key: offsets}, episodes=[1], shuffle=False)
    assert next(iter(loader))["rows"].tolist() == [row]
    assert [
        slot for _, (start,), size in asked for slot in range(start // 512, (start + size) // 512)
    ] == slots


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keys": ["observations", "actions"]}, (0, 12)),
        ({"keys": ["next_observations", "actions"]}, (8, 12)),
        ({"keys": "actions", "steps": {"actions": [-2, 3]}}, (-8, 24)),
    ],
)
def test_the_bytes_that_a_draw_needs_of_a_table_are_prefetched_together(options, expected):
    write_d4rl("data.h5", [3, 3], next_observations=np.ones((6, 2), "f4"))
    views = Loader("data.h5", **options)._maker._gather._views
    origin = views[0][1].table.ctypes.data
    assert [(at - origin, size) for at, size in _prefetched(views).values()] == [expected]


def test_small_batches_are_made_several_at_a_time_but_not_beyond_the_epoch(monkeypatch):
    monkeypatch.setattr(
        TUNING, "batches_ahead_bytes", 3 * 64 * (4 + 6 * 8)
    )  # An action and six picks a draw.
    made = calls_of(BatchMaker, "gathered", monkeypatch, lambda maker, n, *_: n)
    assert epoch(Loader(write_d4rl("data.h5", [330]), 64, "actions"))["rows"].tolist() == list(range(330))
    assert made == [3 * 64, 2 * 64, 10]


def test_first_observations_are_read_apart_only_for_windows_that_reach_back_from_the_next(monkeypatch):
    write_d4rl("data.h5", [3, 3], next_observations=np.ones((6, 2), "f4"))
    taken = calls_of(StoredColumn, "take", monkeypatch)
    for n_step, offsets in ((None, [-1, 0]), (1, None), (1, [0, 1]), (1, [-1, 0])):
        assert not taken
        Loader("data.h5", n_step=n_step, steps=offsets and {"observations": offsets})
    assert len(taken) == 1


def test_returns_are_summed_by_one_thread_since_each_block_needs_the_one_after(monkeypatch):
    monkeypatch.setattr(TUNING, "table_block_slots", 2)
    threads = calls_of(ReturnsColumn, "read", monkeypatch, lambda *_: threading.get_ident())
    found = epoch(Loader(write_d4rl("data.h5", [40], rewards=np.ones(40)), keys="returns_to_go", gamma=1))
    assert found["returns_to_go"].tolist() == list(range(40, 0, -1)) and len(set(threads)) == 1


@pytest.mark.parametrize(
    ("row", "dtype", "is_camera"),
    [((16, 16, 3), "u1", False), ((32, 32, 3), "u1", True), ((800,), "f4", False)],
)
def test_only_large_images_are_read_as_batches_need_them(row, dtype, is_camera):
    write_d4rl("data.h5", [3], observations=np.ones((3, *row), dtype))
    assert decoded(keys="observations") == ["slots" if is_camera else "observations"]


def test_a_stored_next_observation_comes_first_in_its_table():
    write_d4rl("data.h5", [3], next_observations=np.ones((3, 2), "f4"), actions=np.ones((3, 5), "f4"))
    assert decoded(keys=["actions", "next_observations"]) == ["next_observations, actions"]


@pytest.mark.parametrize(("size", "made"), [(64, [128]), (32, [32] * 4)])
def test_batches_are_made_together_only_if_each_starts_a_cache_line(size, made, monkeypatch):
    found = calls_of(BatchMaker, "gathered", monkeypatch, lambda maker, n, *_: n)
    list(Loader(write_d4rl("data.h5", [128]), size, "actions"))
    assert found == made


@pytest.mark.parametrize(("least_bytes", "is_needed"), [(1 << 30, True), (0, False)])
def test_no_rows_are_asked_for_of_a_table_that_is_small_or_in_memory(least_bytes, is_needed, monkeypatch):
    monkeypatch.setattr(TUNING, "read_ahead_from_bytes", least_bytes)
    monkeypatch.setattr(ReadAhead, "is_needed", lambda _: is_needed)
    asked = calls_of(ReadAhead, "request", monkeypatch)
    assert len(epoch(Loader(write_d4rl("data.h5", [3])))["rows"]) == 3 and not asked
