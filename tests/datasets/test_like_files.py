"""Files of one shape share a decision, unless they differ in anything that it rests on."""

import contextlib

import h5py
import numpy as np
import pytest

import rlstats
from rlstats.describe import listing
from rlstats.describe.like_files import Decision, decided
from rlstats.describe.parts import ListedPart
from rlstats.errors import RlstatsError
from rlstats.storage.memory import MemoryStore, in_memory

STEPS = 12
both_formats = pytest.mark.parametrize("suffix", [".npz", ".h5"])


def episode(seed, ends=(STEPS,), filled=STEPS):
    random = np.random.default_rng(seed)
    arrays = {name: random.normal(size=(STEPS, 3)) for name in ("observations", "actions")}
    arrays |= {"rewards": random.normal(size=STEPS), "terminals": np.isin(np.arange(1, STEPS + 1), ends)}
    for values in arrays.values():
        values[filled:] = 0
    return arrays


def write(folder, episodes, suffix):
    for number, arrays in enumerate(episodes):
        path = folder / f"episode_{number}{suffix}"
        if suffix == ".npz":
            np.savez_compressed(path, **arrays)
        else:
            with h5py.File(path, "w") as file:
                file.update(arrays)
    return folder


@both_formats
@pytest.mark.parametrize("has_sparse_rewards", [False, True])
def test_like_files_are_decided_once_and_read_each_for_itself(
    tmp_path, monkeypatch, suffix, has_sparse_rewards
):
    episodes, decisions, decide = [episode(seed) for seed in range(6)], [], listing._decide
    for arrays in episodes if has_sparse_rewards else ():
        arrays["rewards"][:] = 0
    monkeypatch.setattr(listing, "_decide", lambda *given: decisions.append(given) or decide(*given))
    stats = rlstats.fit(write(tmp_path, episodes, suffix))
    assert len(decisions) == 1
    np.testing.assert_allclose(stats["actions"].mean, np.vstack([one["actions"] for one in episodes]).mean(0))


@both_formats
def test_flags_and_padding_of_a_later_file_are_still_seen(tmp_path, suffix):
    unlike = [episode(3, ends=(5, STEPS)), episode(4, ends=(7,), filled=7), episode(5, ends=(4, STEPS))]
    folder = write(tmp_path, [episode(0), episode(1), *unlike, episode(2)], suffix)
    lengths = [len(one["actions"]) for one in rlstats.open(folder)]
    assert lengths == [12, 12, 5, 7, 7, 4, 8, 12]


@both_formats
def test_a_flag_that_is_nan_in_a_later_file_is_refused(tmp_path, suffix):
    episodes = [one | {"terminals": one["terminals"] * 1.0} for one in map(episode, range(3))]
    episodes[2]["terminals"][3] = np.nan
    with pytest.raises(RlstatsError, match=r"episode_2.*row 3 is NaN"):
        rlstats.fit(write(tmp_path, episodes, suffix))


@pytest.mark.parametrize("prefix", ["episode_", "traj_"])
def test_a_group_that_is_not_named_like_an_episode_is_reported(tmp_path, caplog, prefix):
    with h5py.File(tmp_path / "main_data.hdf5", "w") as file:
        for seed, name in enumerate([f"{prefix}0", f"{prefix}1", f"{prefix}1_retry"]):
            file.create_group(name).update(episode(seed))
        file["mask/train"], file["fps"] = [f"{prefix}0"], 30
    assert rlstats.fit(tmp_path / "main_data.hdf5")["actions"].rows == 2 * STEPS
    (warning,) = [text for text in caplog.messages if "not named like an episode" in text]
    assert warning.startswith(f"{prefix}1_retry of")
    assert "mask" not in warning and "fps" not in warning


def reading(name, stop):
    return lambda store: store.read(store.arrays(name)[0], 0, stop)


def count_decisions(question, firsts, part=""):
    models, asked = {}, []

    def decide(store):
        asked.append(store)
        with contextlib.suppress(IndexError):
            question(store)
        reading("x", 1)(store)
        return Decision(None, (), [ListedPart(part, (), tuple(store.arrays()), 1)], [])

    for first in firsts:
        decided(models, MemoryStore(in_memory({"text": ["a"], "x": np.full(8193, first)})), (), decide)
    return len(asked)


@pytest.mark.parametrize(
    ("question", "part", "count"),
    [
        (reading("x", 8192), "", 1),
        (reading("x", 8193), "", 2),
        (reading("x", 9000), "", 2),
        (reading("text", 1), "", 2),
        (lambda store: store.attributes(), "", 2),
        (reading("x", 1), "group", 2),
    ],
)
def test_a_decision_is_shared_only_if_all_that_it_asked_was_noted(question, part, count):
    assert count_decisions(question, [1.0, 1.0], part) == count


def test_the_first_two_decisions_of_a_shape_are_kept_and_the_latest(monkeypatch):
    assert count_decisions(reading("x", 1), [1, 2, 3, 4, 1, 2, 4, 3]) == 5
    monkeypatch.setattr("rlstats.describe.like_files._MOST_KEYS", 1)
    assert count_decisions(reading("x", 1), [1, 1.0, 1, 1.0]) == 3
