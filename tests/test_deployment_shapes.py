"""Which axes Deployment takes for steps, batches and channels, on statistics that are made up here."""

import numpy as np
import pytest

from rlstats import Deployment, RlstatsError, Stats, resize_frame
from stats.fitted import fitted, stats_of

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(9, 4))


def relative(fields=("state", "action"), steps=None, **options):
    """A model whose outputs are the plain differences from the state."""
    own = {name: fitted(ROWS, name, column_groups={"arm": [1, 2]}) for name in fields}
    stats = Stats(own, selection={"delta_from": "state"} | options)
    return Deployment(stats, {fields[-1]: "affine"}, steps=steps)


@pytest.mark.parametrize(
    ("horizon", "output", "state"), [(1, (3, 1, 4), (3, 1, 4)), (1, (2, 4), (2, 4)), (2, (3, 2, 4), (3, 4))]
)
def test_each_chunk_of_a_batch_gets_its_own_state(horizon, output, state):
    output, state = RANDOM.normal(size=output), RANDOM.normal(size=state)
    sent = relative(horizon=horizon).actions(output, {"state": state})
    np.testing.assert_allclose(sent, output + (state if horizon == 1 else state[:, None]))


def test_a_state_for_each_step_of_a_chunk_is_a_history_whose_present_counts():
    with pytest.raises(RlstatsError, match="is a history"):
        relative(horizon=2).actions(ROWS[:2], {"state": ROWS[2:4]})
    sent = relative(horizon=2, steps={"state": [-1, 0]}).actions(ROWS[:2], {"state": ROWS[2:4]})
    np.testing.assert_allclose(sent, ROWS[:2] + ROWS[3])


def test_a_group_names_the_relative_columns_where_the_statistics_have_no_record_of_them():
    live = relative(delta_columns="arm")
    np.testing.assert_allclose(live.actions(ROWS[0], {"state": ROWS[1]}), ROWS[0] + ROWS[1] * [0, 1, 1, 0])
    assert repr(live).splitlines()[-1].split() == ["action", "is", "relative", "to", "state"]


def test_a_field_that_is_relative_to_itself_is_so_to_the_first_step_of_its_chunk():
    for horizon, due in [(1, np.zeros((2, 4))), (2, ROWS[:2] - ROWS[0])]:
        found = relative(("state",), horizon=horizon).normalize({"state": ROWS[:2]})
        np.testing.assert_allclose(found["state"], due)


def test_only_rewards_may_come_without_their_axis_of_one():
    stats = stats_of({"rewards": [[1.0], [3]], "grip": [[1.0], [3]]}, {"rewards": "reward"})
    live = Deployment(stats, {"rewards": "zscore", "grip": "zscore"})
    assert live.normalize({"rewards": [1, 4]})["rewards"].tolist() == [-1, 2]
    with pytest.raises(RlstatsError, match="does not end in that"):
        live.normalize({"grip": [1, 4]})


def test_a_next_observation_that_was_fitted_alone_goes_by_its_own_name():
    stats = stats_of({"next_obs": ROWS}, {"next_obs": "next_observation"})
    assert Deployment(stats, {"next_obs": "none"}).normalize({"next_obs": ROWS})["next_obs"] is ROWS


def test_an_unknown_preset_is_answered_with_the_nearest():
    with pytest.raises(RlstatsError, match="Did you mean zscore"):
        Deployment(stats_of({"state": ROWS}), {"state": "zscor"})


@pytest.mark.parametrize(
    ("name", "offsets", "shape", "is_colour"),
    [
        ("cam", None, (3, 16, 20), True),
        ("cam", [-1, 0], (2, 3, 16, 20), True),
        ("cam", [-2, -1, 0], (3, 16, 20), False),
        ("cam", [-2, -1, 0], (2, 3, 3, 16, 20), True),
        ("depth", None, (3, 16, 20), False),
    ],
)
def test_three_planes_are_colours_unless_they_are_depths_or_a_history(name, offsets, shape, is_colour):
    frames = RANDOM.random(shape, "f4")
    live = Deployment(stats_of({"state": ROWS}), resize=(5, 6), steps=offsets and {name: offsets})
    due = resize_frame(frames, (5, 6)) if is_colour else [resize_frame(one, (5, 6)) for one in frames]
    np.testing.assert_array_equal(live.normalize({"state": ROWS[0], name: frames})[name], due)


def test_only_a_true_next_observation_or_return_borrows_the_numbers_of_another_field():
    roles = {"next_state": "other", "rewards": "reward"}
    stats = stats_of({"state": ROWS, "next_state": ROWS, "rewards": [1.0, 3]}, roles)
    given = {"state": ROWS[0], "next_state": ROWS[1], "state/age": np.ones(3), "time": np.ones(2)}
    found = Deployment(stats, {"state": "zscore", "rewards": "affine"}, multiply={"rewards": 2}).normalize(
        given
    )
    assert [name for name in given if found[name] is not given[name]] == ["state"]


def test_a_next_observation_is_left_alone_with_its_observation():
    stats = stats_of({"obs": ROWS, "next_obs": ROWS}, {"next_obs": "next_observation"})
    assert Deployment(stats, {"obs": "none"}).normalize({"next_obs": ROWS})["next_obs"] is ROWS


def test_a_bare_output_is_refused_if_there_are_several_actions_even_if_none_is_normalized():
    with pytest.raises(RlstatsError, match="action/arm, action/hand"):
        Deployment(stats_of(dict.fromkeys(["state", "action/arm", "action/hand"], ROWS))).actions(ROWS[0])


def test_actions_are_rounded_to_the_type_of_the_stored_values_and_not_of_the_fitted_ones():
    action = fitted([[0.0], [4]], "action", stored=fitted(np.int16([[0], [4]])))
    sent = Deployment(Stats({"action": action}), {"action": "zscore"}).actions(np.array([0.4]))
    np.testing.assert_array_equal(sent, np.int16([3]), strict=True)
