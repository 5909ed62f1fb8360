"""Which fields lose a row beside a final observation, and which writers rule one out."""

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5

pytestmark = pytest.mark.usefixtures("cache_home")
FINAL = "final-observation"
T = np.tile(np.arange(8), 6)


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


STEPS = {"obs": noise(48, 3), "action": T + 1.0, "reward": T + 2.0, "is_first": T == 0, "is_last": T == 7}
LATE = STEPS | {"action": T * 1.0, "reward": T * 2.0}


def test_a_discount_goes_with_the_reward_an_end_flag_with_the_next_row_and_a_start_flag_with_its_own():
    arrays = LATE | {"discount": 1 - T / 8, "gains": noise(2)}
    episode = rlstats.open(arrays)[1]
    for name, rows in {"discount": slice(1, 8), "is_last": slice(1, 8), "is_first": slice(7)}.items():
        assert episode[name].tolist() == arrays[name][rows].tolist()
    assert [name for name, field in rlstats.inspect(arrays).fields.items() if field.final_rows] == ["obs"]


def test_without_rewards_a_blank_last_action_shows_nothing_to_be_late():
    arrays = STEPS | {"action": 7.0 - T, "discount": 1 - T / 8}
    del arrays["reward"]
    assert rlstats.open(arrays)[1]["discount"].tolist() == arrays["discount"][:7].tolist()


@pytest.mark.parametrize("blank", [["action", "reward"], ["reward"]])
@pytest.mark.parametrize(("attributes", "last_row"), [({}, FINAL), ({"rlds_splits": "{}"}, "step")])
def test_blank_first_rows_are_late_ones_except_in_rlds(tmp_path, blank, attributes, last_row):
    arrays = STEPS | {name: LATE[name] for name in blank}
    groups = {f"episode_{n}/{name}": own[:8] for n in range(6) for name, own in arrays.items()}
    with h5py.File(path := write_hdf5(tmp_path / "x.h5", groups), "r+") as file:
        file.attrs.update(attributes)
    assert rlstats.inspect(path).description["last_row"] == last_row


def test_timeouts_vouch_for_one_row_a_step_only_in_d4rls_flat_arrays():
    episode = {"obs": noise(3, 2), "action": np.array([1, 2, np.nan]), "timeouts": np.arange(3) == 2}
    flat = {name: np.concatenate([own] * 2) for name, own in episode.items()}
    assert [rlstats.inspect(one).description["last_row"] for one in ([episode] * 2, flat)] == [FINAL, "step"]


@pytest.mark.parametrize(
    ("rows", "said", "last_row", "terminations"),
    [
        (48, {}, FINAL, "none"),
        (47, {}, "step", "terminals"),
        (48, {"episode_ends": "every:8"}, "step", "terminals"),
        (48, {"last_row": "step"}, "step", "terminals"),
    ],
)
def test_ogbenchs_arrays_are_read_its_way_only_if_terminals_closes_every_episode(
    rows, said, last_row, terminations
):
    arrays = {name: noise(rows, 3) for name in ("observations", "actions", "qpos")}
    found = rlstats.inspect(arrays | {"terminals": T[:rows] == 7}, **said).description
    assert (found["last_row"], found["terminations"]) == (last_row, terminations)


@pytest.mark.parametrize(
    ("stated", "second", "last_row", "message"),
    [
        (0, LATE, "step", "in one, as stated, and in another, each episode's first action and reward"),
        (1, STEPS, FINAL, "in one, the first and last rows hold real actions, and in another, as stated"),
    ],
)
def test_datasets_whose_last_rows_differ_are_refused_with_the_reason_for_each(
    tmp_path, stated, second, last_row, message
):
    paths = [write_hdf5(tmp_path / f"{n}.h5", own) for n, own in enumerate((STEPS, second))]
    rlstats.inspect(paths[stated], last_row=last_row, save=True)
    with pytest.raises(rlstats.RlstatsError, match=message):
        rlstats.inspect(paths)
