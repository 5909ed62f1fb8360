"""Conventions that the generator of the laws does not draw, and evidence that lies late in the data."""

import os

import h5py
import numpy as np
import pytest
import zarr

import rlstats
from builders import write_hdf5
from rlstats import RlstatsError
from rlstats.describe import evidence
from rlstats.tuning import TUNING

pytestmark = pytest.mark.usefixtures("cache_home")


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def walks(count, steps, width=3):
    return 10 + 3 * noise(count, 1, width) + 0.05 * noise(count, steps, width).cumsum(1)


def steps_of(source, **said):
    return [episode.steps for episode in rlstats.open(source, **said)]


def epoch(source, **options):
    return next(iter(rlstats.Loader(source, 100_000, shuffle=False, **options)))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(TUNING, "evidence_block_bytes", 1 << 10)


@pytest.mark.parametrize("flags", [("dones",), ("terminals", "timeouts")])
@pytest.mark.parametrize("kept", [1000, 150])
def test_shuffled_transitions_serve_single_steps_alone(flags, kept):
    states, order = walks(40, 26), np.random.default_rng(0).permutation(1000)[:kept]
    arrays = {"observations": states[:, :-1], "next_observations": states[:, 1:], "rewards": noise(40, 25)}
    arrays = {name: values.reshape(1000, *values.shape[2:])[order] for name, values in arrays.items()}
    arrays |= {name: order % 50 == 24 + 25 * n for n, name in enumerate(flags)}
    assert rlstats.inspect(arrays).episodes == 0 and not rlstats.fit(arrays).episodes
    batch = epoch(arrays, n_step=1)
    assert np.array_equal(batch["next_observations"], arrays["next_observations"])
    assert np.array_equal(batch["terminals"], order % 50 == 24)
    goals = {"goals": rlstats.Goals(future=1)}
    for options in (
        {"n_step": 2},
        {"steps": {"rewards": [0, 1]}},
        {"keys": "returns_to_go"},
        {"goals": goals},
    ):
        with pytest.raises(RlstatsError, match="shuffled"):
            rlstats.Loader(arrays, **options)


def test_antmaze_as_qlearning_dataset_dumps_it():
    states, near_goal = walks(6, 41), np.tile(np.arange(40) >= 25, 6)
    arrays = {
        "observations": states[:, :-1].reshape(240, 3),
        "next_observations": states[:, 1:].reshape(240, 3),
    }
    arrays |= {"rewards": near_goal * 1.0, "terminals": near_goal}
    assert steps_of(arrays) == [40] * 6
    assert np.array_equal(epoch(arrays, n_step=1)["terminals"], near_goal)


def test_a_full_ring_buffer_breaks_at_its_pointer():
    arrays = {"observations": noise(100, 3), "rewards": noise(100), "dones": np.arange(100) % 25 == 24}
    assert steps_of(arrays | {"ptr": 40, "size": 100}) == [25, 15, 10, 25, 25]


def test_a_buffer_made_with_empty_ends_at_its_size():
    arrays = {"observations": noise(100, 3), "rewards": noise(100), "terminals": np.arange(100) % 25 == 24}
    assert rlstats.fit(arrays | {"ptr": 60, "size": 60})["observations"].rows == 60
    assert rlstats.fit(arrays | {"size": 60})["observations"].rows == 100  # It may be the size of a maze.


@pytest.mark.parametrize("chunks", [None, 16])
def test_a_logger_that_died(tmp_path, small_blocks, chunks):
    states = walks(1, 300)[0]
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for name, values in {
            "observations": states,
            "rewards": noise(300),
            "timeouts": np.arange(300) % 70 == 69,
        }.items():
            row = values.shape[1:]
            file.create_dataset(name, (1000, *row), values.dtype, chunks=chunks and (chunks, *row))[:300] = (
                values
            )
    stats = rlstats.fit(tmp_path / "d.h5")
    np.testing.assert_allclose(stats["observations"].mean, states.mean(0, float))
    rlstats.apply(tmp_path / "d.h5", stats, tmp_path / "copy.h5", returns_to_go=1)
    with h5py.File(tmp_path / "copy.h5") as copy:
        assert not copy["observations"][300:].any() and not copy["returns_to_go"][300:].any()
        np.testing.assert_allclose(copy["returns_to_go"][280], noise(300)[280:].sum(), 1e-5)


@pytest.mark.parametrize("filler", [0, np.nan, -1])
def test_padding_that_begins_late_in_the_data(small_blocks, filler):
    arrays = {"observations": walks(60, 20), "actions": noise(60, 20, 2)}
    for values in arrays.values():
        values[57:, 8:] = filler
    assert steps_of(arrays) == [20] * 57 + [8] * 3


def test_padding_on_the_left():
    lengths = np.array([20, 7, 12, 3])
    mask = np.arange(20) >= 20 - lengths[:, None]
    states = walks(4, 20) * mask[..., None]
    dataset = rlstats.open({"observations": states, "rewards": noise(4, 20), "attention_mask": mask})
    assert np.array_equal(np.concatenate([episode["observations"] for episode in dataset]), states[mask])


def test_standing_still_at_the_end_is_asked_about_where_it_also_happens_earlier():
    states, actions = walks(8, 30), noise(8, 30, 2)
    states[:4, 15:], actions[:4, 15:], states[7, 4], actions[7, 4] = states[:4, 14:15], 0, states[7, 3], 0
    with pytest.raises(RlstatsError, match="padding='repeats'"):
        rlstats.fit({"observations": states, "actions": actions})


def test_markers_are_compared_over_all_rows():
    rows = np.arange(1_200_000)
    ids = rows // 1000 + (rows >= 1_199_500)
    assert (
        steps_of({"rewards": np.ones(len(rows), "f4"), "dones": rows % 1000 == 999, "episode_id": ids})[-1]
        == 500
    )


def test_a_later_group_may_be_a_whole_log():
    groups = {"run0": np.arange(30) == 29, "run1": np.arange(30) % 10 == 9}
    arrays = {
        f"{group}/{k}": v
        for group, dones in groups.items()
        for k, v in {"obs": noise(30, 2), "dones": dones}.items()
    }
    assert steps_of(arrays) == [30, 10, 10, 10]


def test_cleanrl_marks_the_first_rows():
    lengths = [[12, 20, 8], [25, 6, 9]]
    states = np.stack([np.concatenate([walks(1, n)[0] + n for n in own]) for own in lengths], axis=1)
    dones = np.stack([np.isin(np.arange(40), np.cumsum(own)) for own in lengths], axis=1)
    arrays = {"obs": states, "actions": noise(40, 2, 2), "rewards": noise(40, 2), "dones": dones * 1.0}
    assert steps_of(arrays) == [12, 20, 8, 25, 6, 9]
    batch = epoch(arrays, n_step=1)
    assert batch["rows"][batch["terminals"]].tolist() == [11, 31, 64, 70]


def test_dreamer_v3_has_late_rewards_and_a_blank_last_action():
    t = np.tile(np.arange(6), 5)
    flags = {"is_first": t == 0, "is_last": t == 5, "is_terminal": t == 5}
    arrays = {"vector": noise(30, 3), "action": noise(30, 2) * (t < 5)[:, None], "reward": (t == 5) * 1.0}
    episode = rlstats.open(arrays | flags)[1]
    assert episode["reward"].tolist() == [0, 0, 0, 0, 1] and np.array_equal(
        episode["action"], arrays["action"][6:11]
    )


def test_a_robot_that_starts_at_rest_is_not_taken_for_dreamer():
    episodes = [
        {"obs": noise(n, 3), "actions": noise(n, 2) * (np.arange(n) > n % 3)[:, None]} for n in range(9, 20)
    ]
    assert steps_of(episodes) == list(range(9, 20))


def test_a_reward_for_the_reset():
    episodes = [
        {"obs": noise(n + 1, 3), "actions": noise(n, 2), "rewards": np.arange(n + 1.0)} for n in (4, 6, 5)
    ]
    assert rlstats.open(episodes)[0]["rewards"].tolist() == [1, 2, 3, 4]


def test_datasets_in_different_conventions_are_not_read_in_one(tmp_path):
    t = np.tile(np.arange(6), 5)
    for name, is_late in (("a", True), ("b", False)):
        arrays = {
            "obs": noise(30, 3),
            "action": noise(30, 2) * (t >= is_late)[:, None],
            "reward": t + 1.0 - is_late,
        }
        write_hdf5(tmp_path / f"{name}.h5", arrays | {"is_first": t == 0, "is_last": t == 5})
    with pytest.raises(RlstatsError, match="differently"):
        rlstats.fit([tmp_path / "a.h5", tmp_path / "b.h5"])


def test_returns_to_go_of_a_copy_follow_late_rewards(tmp_path):
    t = np.tile(np.arange(4), 4)
    arrays = {
        "obs": noise(16, 3),
        "action": noise(16, 2) * (t > 0)[:, None],
        "reward": t * 1.0,
        "is_last": t == 3,
    }
    path = write_hdf5(tmp_path / "d.h5", arrays)
    rlstats.apply(path, None, tmp_path / "copy.h5", returns_to_go=0.5)
    for source in (path, tmp_path / "copy.h5"):
        assert epoch(source, keys="returns_to_go", gamma=0.5)["returns_to_go"].tolist() == [2.75, 3.5, 3] * 4


def test_column_rewards_have_the_shape_of_the_discounts():
    batch = epoch(
        {"obs": noise(40, 3), "rewards": noise(40, 1), "terminals": np.arange(40) % 20 == 19}, n_step=1
    )
    assert batch["rewards"].shape == batch["discounts"].shape == (40,)


def test_settings_do_not_outvote_the_steps():
    assert epoch({"histories": np.arange(300) % 7, "width": [40], "vocabulary": [5]}).keys() == {
        "histories",
        "rows",
    }


def test_a_copy_is_not_pooled_with_its_original(tmp_path):
    path = write_hdf5(
        tmp_path / "a.h5", {"obs": noise(40, 3), "rewards": noise(40), "dones": np.arange(40) % 20 == 19}
    )
    rlstats.apply(path, rlstats.fit(path), tmp_path / "b.h5")
    for work in (rlstats.fit, rlstats.Loader):
        with pytest.raises(RlstatsError, match=r"normalized in \S*b\.h5, but not in \S*a\.h5"):
            work(tmp_path)


@pytest.mark.parametrize(
    ("chunks", "lost"), [((100, 3), ["5.0", "9.0"]), ((100, 1), ["5.1"]), ((1000, 3), ["0.0"])]
)
def test_a_half_copied_store(tmp_path, chunks, lost):
    path, states = tmp_path / "d.zarr", walks(1, 1000)[0] * [1, 1, 0]
    root = zarr.open_group(path, mode="w", zarr_format=2)
    root.create_array("data/state", data=states, chunks=chunks)
    root.create_array("data/reward", data=(np.arange(1000) == 99) * 1.0, chunks=(100,))
    root.create_array("meta/episode_ends", data=np.arange(100, 1001, 100))
    stats = rlstats.fit(path)
    assert not rlstats.check(path).faults
    for name in lost:
        os.remove(path / "data" / "state" / name)
    for work in (rlstats.fit, rlstats.Loader, lambda p: rlstats.apply(p, stats, tmp_path / "copy.zarr")):
        with pytest.raises(RlstatsError, match="--absent-chunks state=fill"):
            work(path)
    assert [finding.kind for finding in rlstats.check(path).findings if finding.severity == "fault"] == [
        "absent-chunks"
    ]
    if chunks[0] == 100:
        assert rlstats.fit(path, exclude_episodes=[5, 9])["state"].rows == 800
    assert rlstats.fit(rlstats.open(path, absent_chunks={"state": "fill"}))["state"].rows == 1000


def test_evidence_is_kept_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "evidence_cached_from_bytes", 0)
    states = walks(4, 26)
    arrays = {"obs": states[:, :-1].reshape(100, 3), "next_obs": states[:, 1:].reshape(100, 3)}
    path = write_hdf5(tmp_path / "d.h5", arrays)
    assert steps_of(path) == [25] * 4
    with monkeypatch.context() as patch:
        patch.setattr(evidence, "distances", None)
        assert rlstats.inspect(path).episodes == 4
    with h5py.File(path, "r+") as file:
        file["next_obs"][9] = 0
    assert steps_of(path) == [10, 15, 25, 25, 25]


def test_infos_that_were_never_set_do_not_stop_a_fit():
    arrays = {
        "obs": noise(40, 3),
        "actions": noise(40, 2),
        "infos/mocap": np.full(40, np.nan),
        "infos/t": noise(40),
    }
    assert list(rlstats.fit(arrays)) == ["actions", "infos/t", "obs"]
    arrays["infos/mocap"][39] = 1
    with pytest.raises(RlstatsError, match="infos/mocap"):
        rlstats.fit(arrays)


def test_a_discrete_state_that_stays_at_its_goal_is_asked_about():
    states = np.minimum(np.arange(12) + np.arange(30)[:, None] % 5, 11)
    with pytest.raises(RlstatsError, match="padding='none'"):
        rlstats.fit({"states": states, "actions": states, "rewards": noise(30, 12)})


def with_unwritten(path, arrays, name, rows, chunks):
    """Write an HDF5 file in which these rows of one array lie in chunks that are absent."""
    with h5py.File(write_hdf5(path, {key: own for key, own in arrays.items() if key != name}), "r+") as file:
        array = file.create_dataset(name, arrays[name].shape, arrays[name].dtype, chunks=chunks)
        for row in set(range(len(array))) - {*rows}:
            array[row] = arrays[name][row]
    return path


@pytest.mark.parametrize(
    ("name", "values", "rows", "is_lost"),
    [
        ("obs", noise(12, 2), range(4, 8), True),
        ("obs", noise(12, 2) * (np.arange(12) != 9)[:, None], range(4, 8), False),
        ("obs", noise(12, 2) * [0, 1], range(4, 8), True),
        ("obs", noise(12, 2), range(12), True),
        ("obs", np.ones((12, 2), "i4"), range(4, 8), True),
        ("obs", np.ones((12, 2), "i4"), range(12), False),
        ("force", noise(12, 2), range(12), False),
        ("contact", np.ones((12, 2), bool), range(4, 8), False),
        ("success", np.ones((12, 3)), range(4, 8), False),
    ],
)
def test_absent_chunks_are_lost_if_no_stored_row_is_like_them(tmp_path, name, values, rows, is_lost):
    arrays = {"actions": noise(12, 2), "dones": np.arange(12) % 4 == 3, name: values}
    path = with_unwritten(tmp_path / "x.h5", arrays, name, rows, (4, values.shape[1]))
    if is_lost:
        with pytest.raises(RlstatsError, match=f"first at row {rows[0]}. They would read as 0"):
            rlstats.fit(path, keys=name, episodes=[0, 1])
    if not is_lost or len(rows) < 12:
        chosen = [0, 2] if is_lost else [0, 1]
        assert rlstats.fit(path, keys=name, episodes=chosen)[name].rows == 8


@pytest.mark.parametrize(("layout", "sound"), [("episode-axis", [0, 1, 4, 5]), ("environment-axis", None)])
def test_a_lost_chunk_of_two_axes_concerns_the_episodes_that_lie_in_it(tmp_path, layout, sound):
    arrays = {"obs": noise(6, 5, 3), "actions": noise(6, 5, 2)}
    path = with_unwritten(tmp_path / "x.h5", arrays, "obs", [2, 3], (2, 5, 3))
    for episode in (2, 3):
        with pytest.raises(RlstatsError, match="first at row 2"):
            rlstats.fit(path, layout=layout, episodes=episode)
    if sound:
        assert rlstats.fit(path, layout=layout, episodes=sound)["obs"].rows == 20


@pytest.mark.parametrize(
    ("row", "said"), [(0, {}), (0, {"layout": "environment-axis"}), (5, {"layout": "environment-axis"})]
)
def test_one_lost_number_at_either_end_is_found(tmp_path, row, said):
    shape = (6, 2, 1) if said else (6, 1)
    path = with_unwritten(
        tmp_path / "x.h5", {"obs": noise(*shape), "actions": 1 + noise(*shape)}, "obs", [row], (1, *shape[1:])
    )
    with pytest.raises(RlstatsError, match=f"first at row {row}"):
        rlstats.fit(path, **said)


def test_chunks_that_are_absent_in_the_padding_do_not_excuse_a_lost_one(tmp_path):
    arrays = {"obs": noise(12, 2), "actions": noise(12, 2), "n": 8}
    path = with_unwritten(tmp_path / "x.h5", arrays, "obs", [2, 3, 8, 9, 10, 11], (2, 2))
    with pytest.raises(RlstatsError, match="first at row 2"):
        rlstats.fit(rlstats.open(path, padding="lengths:n"))


def test_absent_booleans_and_arrays_of_single_steps_read_as_their_fill_value(tmp_path):
    arrays = {"actions": noise(12, 2), "obs/contact": np.ones(12, bool)}
    path = with_unwritten(tmp_path / "x.h5", arrays, "obs/contact", range(4), (4,))
    assert rlstats.fit(path, keys="obs/contact")["obs/contact"].mean == pytest.approx(2 / 3)
    (tmp_path / "steps").mkdir()
    for step in range(3):
        arrays = {"action": noise(2) + step, "obs": np.full(3, 3.0)}
        with_unwritten(tmp_path / f"steps/{step}.h5", arrays, "obs", range(3 * (step == 1)), (3,))
    assert rlstats.fit(tmp_path / "steps", layout="step-files")["obs"].mean == pytest.approx([2] * 3)
