"""NaN and infinity are refused where a batch would hold them, and nowhere else."""

import h5py
import numpy as np
import pytest

import rlstats
from index.support import write_d4rl, write_episodes
from loader.naive import epoch
from rlstats import Loader, RlstatsError


def spoiled(row, value=np.nan, name="observations"):
    values = np.arange(30.0)[:, None]
    values[row] = value
    return write_d4rl("data.h5", [10] * 3, **{name: values})


@pytest.mark.parametrize(
    ("name", "value", "word"),
    [("observations", np.nan, "NaN"), ("actions", -np.inf, "infinity"), ("rewards", np.inf, "infinity")],
)
def test_a_value_is_refused_at_once_unless_its_episode_is_left_out(name, value, word):
    path = spoiled(13, value, name)
    for _ in range(2):  # The second time, the table holds the episode.
        assert np.isfinite(epoch(Loader(path, exclude_episodes=[1], n_step=3))[name]).all()
        with pytest.raises(RlstatsError, match=rf"row 13 \(step 3 .* 1\): {name} holds {word}.*'skip'"):
            Loader(path)
    assert len(epoch(Loader(path, exclude=name))["rows"]) == 30
    np.testing.assert_equal(epoch(Loader(path, nonfinite="skip"))[name][13], value)


def test_the_default_follows_the_statistics(caplog):
    path = spoiled(13)
    strict, lenient = rlstats.fit(path, episodes="0"), rlstats.fit(path, nonfinite="skip")
    Loader(path, nonfinite="skip")
    assert len(Loader(path, stats=lenient, episodes="0")) == 1 and "let through" not in caplog.text
    assert np.isnan(epoch(Loader(path, stats=lenient))["observations"]).sum() == 1
    assert "let through" in caplog.text
    for options in ({"stats": strict}, {"stats": lenient, "nonfinite": "error"}):
        with pytest.raises(RlstatsError, match="NaN"):
            Loader(path, **options)
    with pytest.raises(RlstatsError, match=r"nonfinite.*skip"):
        Loader(path, nonfinite="allow")


def test_a_step_that_is_never_drawn_may_hold_nan():
    assert len(epoch(Loader(spoiled(19, name="actions"), n_step=2))["rows"]) == 27
    with pytest.raises(RlstatsError, match=r"row 18 .* next_observations holds NaN"):
        epoch(Loader(spoiled(19), n_step=1))
    with pytest.raises(RlstatsError, match="actions holds NaN"):
        epoch(Loader(spoiled(19, name="actions"), steps={"actions": range(3)}, pad="drop"))


def test_a_final_observation_counts_only_in_transitions():
    with h5py.File(write_episodes("data.h5", [4, 4]), "r+") as file:
        file["episode_1/observations"][4] = np.nan
    assert len(epoch(Loader("data.h5"))["rows"]) == 8
    with pytest.raises(RlstatsError, match="next_observations holds NaN"):
        epoch(Loader("data.h5", n_step=1))


def test_a_row_that_an_index_does_not_draw_may_hold_nan():
    rlstats.build_index(spoiled(13), "index", "uniform").close()
    with rlstats.PriorityIndex.open("index", writable=True) as index:
        for draw in (Loader(index, 64).sample, lambda: index.reader()[[12, 13]]):
            with pytest.raises(RlstatsError, match=r"row 13.*observations holds NaN"):
                draw()
        assert np.isnan(index.reader(nonfinite="skip")[13]["observations"])
        index.delete([13])
        assert len(set(Loader(index, 64).sample()["rows"])) == 29


def test_a_mixed_buffer_is_checked_too():
    buffer, offline = rlstats.PrioritizedReplayBuffer(4), Loader(spoiled(0, 0), keys="rewards")
    buffer.push({"rewards": np.nan})
    with pytest.raises(RlstatsError, match="replay buffer: row 0: rewards holds NaN"):
        rlstats.mix([offline, buffer]).sample()
    assert np.isnan(rlstats.mix([offline, buffer], nonfinite="skip").sample()["rewards"]).sum() == 128


@pytest.mark.parametrize("row", [0, 19])
def test_a_value_at_either_end_of_an_episode_is_refused_at_once(row):
    with pytest.raises(RlstatsError, match=rf"row {row} \(step {row % 10} .* {row // 10}\)"):
        Loader(spoiled(row))


def test_the_state_that_actions_are_relative_to_is_checked_too():
    stats = rlstats.fit(spoiled(13), episodes="0", delta_from="observations")
    with pytest.raises(RlstatsError, match=r"row 13 .*\): actions holds NaN"):
        Loader("data.h5", keys="actions", stats=stats, preset={"actions": "zscore"})
