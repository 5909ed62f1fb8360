"""Where findings lie: their rows, steps and episodes, across blocks, damage and trimming."""

import itertools

import h5py
import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_act, write_hdf5, write_minari
from pipelines.check.test_rules import PERIODS, circling, paused
from pipelines.check.test_thresholds import kinds
from rlstats.datasets.stream import Stream
from rlstats.diagnosis import passes
from rlstats.diagnosis.reading import CheckedFeed, Damage, Examples
from rlstats.parallel.job import Job
from rlstats.scan.options import Pooling
from rlstats.stats.tables import Table
from rlstats.tuning import TUNING


def stream_of(data, name="observations"):
    dataset = rlstats.open(data, episode_ends="terminals")._opened
    return Stream(dataset, dataset.field(name))


def only(report, kind):
    (finding,) = [one for one in report.findings if one.kind == kind]
    return finding


@pytest.mark.parametrize(("count", "pieces"), [(20, 1), (20, 3), (21, 1), (150, 1), (150, 4)])
def test_examples_are_all_of_twenty_values_or_the_worst_of_the_worst_episodes(count, pieces):
    random = np.random.default_rng(count)
    values, excess = random.normal(size=(120, 3)), np.zeros(360)
    excess[random.permutation(360)[:count]] = random.choice([-3, -2, -0.5, 0.5, 2, 3], count)
    excess[0], excess = 0.5, excess.reshape(120, 3)
    excess.flat[np.flatnonzero(excess)[count:]] = 0
    stream, found = stream_of({"observations": values, "terminals": np.arange(120) % 4 == 3}), Examples()
    for own in np.array_split(np.arange(120), pieces)[::-1]:
        at, placed = (
            np.flatnonzero(excess[own]),
            (Table(values[own], np.arange(3)), range(own[0], own[-1] + 1)),
        )
        found.add(stream, 3, placed, at, excess[own].ravel()[at])
    every = [(-abs(excess[r, c]), r, c, r // 4, values[r, c]) for r, c in np.argwhere(excess)]
    episodes = sorted({one[3] for one in every})
    assert found.worst == sorted(min(one for one in every if one[3] == e) for e in episodes)[:20]
    assert [one[1:] for one in found.every] == [one[1:] for one in every if count <= 20]
    assert (found.total, found.episodes.tolist()) == (count, episodes)
    np.testing.assert_array_equal(found.counts, [(excess < 0).sum(0), (excess > 0).sum(0)])


@pytest.mark.parametrize("at_once", [1, 6, 999])
def test_next_observations_are_placed_across_pieces_and_blocks(monkeypatch, at_once):
    monkeypatch.setattr(passes, "_VALUES_AT_ONCE", at_once)
    random = np.random.default_rng(0)
    walk, ends, wrong = random.normal(size=(31, 2)), np.arange(30) % 10 == 9, random.random((30, 2)) < 0.25
    stream, following = stream_of({"observations": walk[:-1], "terminals": ends}), walk[1:] + wrong
    cuts = [0, 4, 5, 10, 17, 30]
    run, *others = (
        passes.Continuity.of(stream, a, walk[a:b], following[a:b]) for a, b in itertools.pairwise(cuts)
    )
    for other in others:
        run.merge(stream, other)
    wrong[ends] = False
    assert [[one.row, one.column] for one in run.examples.every] == np.argwhere(wrong).tolist()
    assert (run.broken_rows, run.compared_rows) == (wrong.any(axis=1).sum(), 27)


def test_votes_of_blocks_add_up_or_cancel():
    merged = passes.Profile(1)
    for value, votes, due in ((1.0, 3, (1, 3)), (2.0, 2, (1, 1)), (2.0, 3, (2, 2)), (2.0, 1, (2, 3))):
        (block := passes.Profile(1)).count_votes(Table(np.full((8 * votes, 1), value), np.arange(1)))
        merged.merge(None, block)
        assert (*merged.leaders, *merged.leads) == due


def test_bounds_are_crossed_by_a_value_beyond_them_once_it_is_scaled():
    bounds = passes.Bounds(*np.outer([0, 2, 10, 4, 1], np.ones(6)))  # The values may go from 6 to 14.
    extremes = np.array([[6, 5.9, 6, 15, np.inf, 7], [14, 14, 14.1, 15, -np.inf, 7]])
    assert bounds.crossed(extremes).tolist() == [False, True, True, True, False, False]


@pytest.mark.parametrize(
    ("storage", "per", "memory", "kept"),
    [
        ({"compression": 1}, None, 3200, ["actions", "observations"]),
        ({"compression": 1}, None, 3199, ["actions"]),
        ({"compression": 1}, None, 9999, ["actions", "observations"]),
        ({"compression": 1}, "field", 9999, []),
        ({}, None, 9999, []),
    ],
)
def test_packed_observations_and_actions_stay_decoded_in_a_quarter_of_the_memory(
    tmp_path, storage, per, memory, kept
):
    names = ["actions", "observations", "rewards"]
    arrays = dict(zip(names, np.random.default_rng(0).random((3, 50)), strict=True))
    path = write_hdf5(tmp_path / "d.h5", arrays | {"terminals": np.arange(50) == 49}, **storage)
    feeds = [CheckedFeed(stream_of(path, name), Pooling(per)) for name in arrays]
    passes.first_pass([[feed] for feed in feeds], Job(memory=memory))
    assert [feed.name for feed in feeds if np.shares_memory(feed.read(0, 9), feed.read(0, 9))] == kept


def test_a_block_in_memory_is_placed_piece_by_piece():
    values = np.zeros((5, 2, 1 << 15))
    feed = CheckedFeed(stream_of({"observations": values, "terminals": np.arange(5) == 4}), Pooling("field"))
    assert [rows for _, rows in feed.tables_of(0, values)] == [range(2), range(2, 4), range(4, 5)]


@pytest.mark.parametrize("least", [1, 1 << 20])
def test_damage_is_placed_among_chosen_episodes_and_spares_the_other_next_observations(
    tmp_path, monkeypatch, least
):
    monkeypatch.setattr(TUNING, "least_block_bytes", least)
    walk = np.random.default_rng(0).normal(size=(61, 2))
    following, walk[52, 1] = walk[1:].copy(), np.nan
    path = write_hdf5(tmp_path / "d.h5", {"next_observations": following, "timeouts": np.arange(60) % 6 == 5})
    with h5py.File(path, "a") as file:
        array = file.create_dataset("observations", data=walk[:-1], chunks=(7, 2), compression=1)
        array.id.write_direct_chunk((35, 0), b"not deflated")
    report = rlstats.check(path, episodes="2:", episode_ends="timeouts")
    lost, (place,) = only(report, "unreadable-chunks"), only(report, "nonfinite").places
    assert (report.faults, report.warnings, lost.count, lost.episodes, lost.places[0].row) == (
        2,
        0,
        7,
        (5, 6),
        35,
    )
    assert (place.episode, place.step, place.row, place.path) == (8, 4, 52, "observations")


def test_the_signs_of_faults_count_the_steps_of_the_untrimmed_episode(tmp_path):
    episodes = make_episodes([12] * 5)
    episodes[0]["actions"][[3, 7], 1] = np.nan
    episodes[1]["actions"] = episodes[1]["actions"].astype(float)
    episodes[1]["actions"][5, 0] = 1e200
    episodes[2]["observations"] = episodes[2]["observations"][:9]
    path = write_minari(tmp_path / "d", episodes)
    with h5py.File(path / "data/main_data.hdf5", "a") as file:
        del file["episode_3/rewards"]
    found = {one.episode: one.signs for one in rlstats.check(path).suspects}
    assert {e: [(s.reason, s.field, s.columns, s.steps) for s in signs] for e, signs in found.items()} == {
        0: [("nonfinite", "actions", (1,), ((3, 4), (7, 8)))],
        1: [("nonfinite", "actions", (0,), ((5, 6),))],
        2: [("length", "observations", (), ((9, 12),))],
        3: [("missing-field", "rewards", (), ())],
    }
    assert "ends 3 steps early" in found[2][0].detail and "actions holds NaN" in found[0][0].detail
    (trimmed,) = rlstats.check(path, keys="actions", episodes="0", keep_steps={0: (3, 9)}).suspects
    assert trimmed.steps == ((3, 4), (7, 8))


@pytest.mark.parametrize(
    ("numbers", "opening"), [([3], ""), ([1, 3], "Episodes 1, 3 seem to be in other units. ")]
)
def test_suspects_of_one_reason_make_one_finding_that_explains_their_huge_values(numbers, opening):
    episodes = circling(9, 25, dict.fromkeys(range(9), np.arange(25)))
    for number in numbers:
        episodes[number] = {name: values * 57.3 for name, values in episodes[number].items()}
    (found,) = rlstats.check(episodes, max_value=2).findings
    assert (found.kind, found.field, found.count, list(found.episodes)) == (
        "units",
        "actions",
        len(numbers),
        numbers,
    )
    assert found.message.startswith(f"{opening}In episode {numbers[0]}, actions is 57 times")


def test_an_idle_dataset_lists_its_idle_suspects():
    found = only(rlstats.check(circling(3, times={1: paused(20, 70)})), "idle")
    assert (found.count, found.episodes) == (70, (1,))


@pytest.mark.parametrize(("late", "rounds"), [(1, ""), (2, "2 times.")])
def test_a_lag_of_several_steps_takes_as_many_copies(late, rounds):
    found = only(rlstats.check(circling(2, PERIODS, leads=dict.fromkeys([0, 1], -late))), "lag")
    assert (found.field, found.remedy.partition("has to be done ")[2]) == ("actions", rounds)


def test_exact_copies_may_differ_in_the_sign_of_zero_and_in_nothing_else():
    values = np.arange(9, dtype="f4") * 1e-10
    episodes = [
        {"actions": values},
        {"actions": 2 * values},
        {"actions": np.copysign(values, values - 1e-11)},
    ]
    assert [(one.episode, one.reasons) for one in rlstats.check(episodes).suspects] == [(2, ("duplicated",))]


@pytest.mark.parametrize("last", [2, 3])
def test_a_list_of_suspects_says_that_it_holds_numbers_if_those_have_gaps(tmp_path, monkeypatch, last):
    monkeypatch.setattr("rlstats.pipelines.check.MAX_SUSPECTS", 1)
    episodes = make_episodes([3] * 3)
    episodes[0]["actions"][0] = episodes[1]["actions"][0] = np.nan
    folder, listed = write_act(tmp_path / "d", episodes), tmp_path / "list.txt"
    (folder / "episode_2.hdf5").rename(folder / f"episode_{last}.hdf5")
    report = rlstats.check(folder, suspects=listed)
    assert (len(report.suspects), report.omitted_suspects) == (1, 1)
    lines = [line.split()[0] for line in listed.read_text().splitlines()[1:]]
    assert lines == ["numbers="] * (last == 3) + ["0", "1"]


@pytest.mark.parametrize("count", [1, 2])
def test_lengths_unfinished_episodes_and_copies_name_one_and_count_several(tmp_path, count):
    arrays = {"actions": np.arange(10.0), "terminals": np.arange(10) == 5, "infos/x": np.arange(9)}
    files = [write_hdf5(tmp_path / f"{number}.h5", arrays) for number in range(count + 1)]
    report = rlstats.check(files[:count], episode_ends="terminals")
    assert only(report, "length").message.endswith(
        ["10 steps.", "2 of its arrays have a wrong length."][count - 1]
    )
    assert {(place.episode, place.step, place.row) for place in only(report, "length").places} == {
        (None, None, 9)
    }
    assert only(report, "unfinished-episode").message.startswith(
        ["Episode 1 (4 steps)", "2 episodes"][count - 1]
    )
    copies = only(rlstats.check(files, episode_ends="terminals"), "copy").message
    assert copies == f"{files[1]} looks like a copy of {files[0]}." + " There are 2 such files." * (count - 1)
    assert report.omitted_suspects == 0


def test_a_dataset_that_is_one_unfinished_episode_is_not_told_to_leave_it_out():
    report = rlstats.check(
        {"actions": np.arange(9.0), "terminals": np.zeros(9, bool)}, episode_ends="terminals"
    )
    assert "rlstats copy" not in only(report, "unfinished-episode").remedy


def test_rows_without_episodes_have_only_a_row_for_a_place(tmp_path):
    np.save(tmp_path / "x.npy", [1, np.nan, 2])
    (place,) = only(rlstats.check(tmp_path / "x.npy"), "nonfinite").places
    assert (place.episode, place.step, place.row) == (None, None, 1)


def test_a_pose_that_is_no_rotation_is_found_in_the_chunks():
    poses = np.random.default_rng(0).normal(size=(2, 9, 7))
    poses[1, 4, 3:] = 0
    data = [{"observations": poses[0], "actions": poses[1]}]
    assert ("fault", "nonfinite", "actions") in kinds(
        data, delta_from="observations", relative_pose="0:7=xyz-xyzw"
    )


def test_absent_chunks_of_an_image_are_found_though_its_values_are_not_read(tmp_path):
    path = write_hdf5(tmp_path / "d.h5", {"actions": np.arange(6.0), "terminals": np.arange(6) % 3 == 2})
    with h5py.File(path, "a") as file:
        frames = file.create_dataset("observations", (6, 16, 16, 3), "u1", chunks=(1, 16, 16, 3))
        frames[:4], frames[5] = np.random.default_rng(0).integers(1, 256, (4, 16, 16, 3)), 9
    report = rlstats.check(path)
    assert [(place.episode, place.step) for place in only(report, "absent-chunks").places] == [(1, 1)]
    assert "observations" not in report.checked


def test_a_finding_gives_a_column_by_its_axes_and_a_sign_by_its_place_in_the_flat_row():
    episodes = [one | {"observations": one["observations"].reshape(-1, 2, 2)} for one in circling(9)]
    episodes[1]["observations"][:, 1, 0] *= 57.3
    episodes[2]["observations"][5, 1, 1] = np.nan
    report = rlstats.check(episodes)
    assert [only(report, kind).columns for kind in ("units", "nonfinite")] == [((1, 0),), ((1, 1),)]
    assert {one.episode: one.signs[0].columns for one in report.suspects} == {1: (2,), 2: (3,)}
    (pooled,) = rlstats.check(episodes, per="channel").suspects
    assert (pooled.episode, pooled.signs[0].columns) == (2, ())


def test_a_block_that_is_decoded_or_compared_as_a_whole_counts_towards_the_memory(tmp_path):
    arrays = {"observations": np.random.default_rng(0).random((50, 4)), "terminals": np.arange(50) == 49}
    raw, packed = (
        CheckedFeed(stream_of(write_hdf5(tmp_path / f"{n}.h5", arrays, compression=n)), Pooling())
        for n in (None, 1)
    )
    alone, decoded, pair = (
        passes._profiling(feeds).bytes_each - sum(feed.bytes_each for feed in feeds)
        for feeds in ([raw], [packed], [raw, raw])
    )
    assert (decoded - alone, pair - 2 * alone) == (1600, 3200)


def test_actions_that_have_a_blank_row_already_cannot_be_moved_by_an_offset():
    fields = {name: {"offset": 0} for name in ("observations", "actions")}
    episodes = circling(2, PERIODS, leads=dict.fromkeys([0, 1], -2))
    report = rlstats.check(episodes, description={"last_row": "final-observation", "fields": fields})
    assert "`rlstats report" in only(report, "lag").remedy


def test_tiny_chunks_around_a_nan_are_not_read_again_for_each_chunk(tmp_path, monkeypatch):
    values = np.where(np.arange(600) == 40, np.nan, 1)
    stream = stream_of(
        write_hdf5(
            tmp_path / "d.h5", {"observations": values, "terminals": np.arange(600) == 599}, chunks=(2,)
        )
    )
    store, boxes = stream.dataset.store(0), []
    read_box = store.read_box
    monkeypatch.setattr(store, "read_box", lambda *words: boxes.append(words[1][0]) or read_box(*words))
    list(CheckedFeed(stream, Pooling()).salvaged(0, damage := Damage()))
    assert (boxes, damage.nonfinite.worst[0].row) == ([slice(0, 600)], 40)
