"""What a field's name, shape and type suggest, before any value is read."""

import numpy as np
import pytest

from rlstats.describe import boundaries, conventions, evidence, markers, padding
from rlstats.storage.base import TEXT, Array, Spec


def spec(*shape, dtype="f4", **more):
    return Spec(shape, np.dtype(dtype), **more)


def broken(*shape, dtype="f4"):
    return spec(*shape, dtype=dtype, problem="it is damaged.")


def fields(**specs):
    """Each is given as its rows or as a `Spec`. Two underscores stand for a slash."""
    named = {name.replace("__", "/"): own for name, own in specs.items()}
    return {name: Array(name, own if isinstance(own, Spec) else spec(own)) for name, own in named.items()}


def flat(**specs):
    return markers.FlatArrays(None, fields(**specs), (("x", "metadata"),))


@pytest.mark.parametrize(
    ("name", "row", "dtype", "is_so"),
    [
        ("depth", (400,), "u1", False),
        ("x", (16, 20), "u1", True),
        ("x", (15, 20), "u1", False),
        ("x", (16, 20), "u2", False),
        ("x", (16, 20), "i1", False),
        ("depth", (16, 20), "f4", True),
        ("x", (2, 5, 3), "u1", True),
        ("x", (4, 5, 6), "u1", True),
        ("x", (5, 6, 2), "u1", False),
        ("x", (16, 20, 2), "u1", True),
        ("x", (15, 20, 2), "u1", False),
        ("x", (20, 20, 5, 2), "u1", False),
        ("x", (16, 20, 1), "i4", True),
        ("x", (16, 20, 2), "i4", False),
        ("x", (16, 16, 3), "f4", True),
        ("x", (39, 50, 3), "f4", False),
        ("x", (40, 50, 3), "f4", True),
        ("x", (2, 40, 50, 3), "f4", True),
        ("cam", (5, 6, 3), "f4", True),
        ("cam", (3, 4, 4), "f4", False),
        ("cam", (16, 20, 2), "f4", True),
        ("cam", (15, 20, 2), "f4", False),
    ],
)
def test_images_are_known_by_shape_type_and_name(name, row, dtype, is_so):
    spec = Spec((9, *row), np.dtype(dtype))
    assert conventions.is_image(name, spec) == is_so
    assert conventions.is_image(name, spec._replace(image_codec=True)) == (len(row) > 1)


@pytest.mark.parametrize(
    ("name", "role", "signal", "is_of_episodes"),
    [
        ("robot_obs", "observation", None, False),
        ("next_robot_obs", "next_observation", None, False),
        ("next_expert_plan_action", "action", None, False),
        ("time_outs", None, "timeout", False),
        ("done_buf", None, "done", False),
        ("demo_sizes", None, None, True),
        ("image_size", None, None, False),
        ("start_idx", None, None, True),
    ],
)
def test_the_words_of_an_unusual_name(name, role, signal, is_of_episodes):
    assert (conventions.hinted_role(name), conventions.hinted_signal(name)) == (role, signal)
    assert conventions.speaks_of_episodes(name) == is_of_episodes


@pytest.mark.parametrize(
    ("name", "observations", "own"),
    [
        ("next_obs", ["state", "obs"], "obs"),
        ("next_obs/next_goal", ["obs/goal", "obs/next_goal"], "obs/next_goal"),
        ("next_obs/pos", ["observations/vel", "observations/pos", "observations/x"], "observations/pos"),
        ("next_obs", ["observations", "states"], None),
    ],
)
def test_a_next_observation_belongs_to_its_namesake_or_the_only_one_alike(name, observations, own):
    assert conventions.observation_of(name, observations) == own


@pytest.mark.parametrize(
    ("own", "kinds"),
    [
        (spec(9), "column readable"),
        (spec(9, 1), "column readable"),
        (spec(9, 2), "readable"),
        (spec(9, 2, dtype="i8"), "bounds readable"),
        (spec(9, 0), ""),
        (spec(), ""),
        (spec(9, dtype="S3"), "text"),
        (Spec((9,), TEXT, content="text"), "text"),
        (spec(9, dtype="O"), ""),
        (broken(9), ""),
        (broken(9, dtype="S3"), ""),
        (broken(9, 2, dtype="i8"), ""),
    ],
)
def test_what_an_array_could_be_by_its_shape_and_type(own, kinds):
    found = {
        "column": markers.is_column(own),
        "text": boundaries.is_text(own),
        "bounds": boundaries.is_table_of_bounds(own),
        "readable": padding.last_step(fields(rewards=own)),
    }
    assert " ".join(kind for kind, is_so in found.items() if is_so) == kinds


@pytest.mark.parametrize(
    ("specs", "asked"),
    [
        ({"obs": 9, "actions": 9, "rewards": 8}, ("rewards", 7, 8)),
        ({"obs": 2, "actions": 2}, ("actions", 1, 2)),
        ({"actions": 9, "rewards": 1}, None),
        ({"actions": 9, "_ptr": 1}, None),
    ],
)
def test_one_row_of_the_rewards_or_actions_can_rule_out_padding_except_in_a_buffer(specs, asked):
    run = padding.last_step(fields(**specs))
    assert (run and (run[0].path, *run[1:])) == asked


@pytest.mark.parametrize(
    ("lengths", "usual"), [([1, 1, 8], 8), ([1, 1, 7], 1), ([2, 2, 8], 2), ([4, 8], 4), ([3, 8], 8)]
)
def test_the_usual_length_is_the_commonest_and_then_the_least_of_the_long_ones(lengths, usual):
    assert markers.usual_length(lengths) == usual


@pytest.mark.parametrize(
    ("specs", "steps", "has_final_row"),
    [
        ({"actions": 20, "rewards": 21, "dones": 21}, 21, False),
        ({"actions": 20, "dones": 30, "timeouts": 30}, 20, False),
        ({"actions": 2, "obs": 3}, 2, True),
        ({"actions": 1, "obs": 2}, 1, False),
        ({"actions": 20, "obs": 22}, 20, False),
        ({"a": 20, "b": 21}, 20, False),
        ({"a": 10, "b": 20}, 20, False),
        ({"a": 11, "b": 20}, 11, False),
        ({"obs__goal": 10, "obs__pos": 20}, 20, False),
        ({"robot_obs": 20, "points": 500}, 20, False),
        ({"obs": 20, "expert_obs": 15}, 20, False),
        ({"a": 20, "metadata__weights": 500, "x": 500}, 20, False),
        ({"a": spec()}, 0, False),
    ],
)
def test_steps_are_counted_by_actions_and_rewards_then_observations_then_long_arrays(
    specs, steps, has_final_row
):
    arrays = flat(**specs)
    assert (arrays.steps, arrays.has_final_row) == (steps, has_final_row)


def test_arrays_of_over_half_the_steps_are_per_step_and_single_numbers_are_settings():
    arrays = flat(actions=20, a=11, b=10, c=1, d=spec(), e=spec(dtype="S3"), f=broken(), g=2)
    assert ([*arrays.per_step], [*arrays.settings]) == (["actions", "a", "f"], ["c", "d"])
    assert [*flat(actions=1, d=spec()).per_step] == ["actions"]
    assert [flat(actions=20, obs__goal=n).has_uneven_lengths for n in (10, 11, 20)] == [False, True, False]


@pytest.mark.parametrize(
    ("specs", "odd"),
    [
        ({"a": 20, "timeouts": 20, "terminals": 3}, ["terminals"]),
        ({"obs": 20, "timeouts": 20, "terminals": 3}, []),
        ({"actions": 20, "obs": broken(15)}, []),
    ],
)
def test_a_short_flag_is_out_of_step_only_without_other_signs_and_a_damaged_array_never(specs, odd):
    assert flat(**specs).unexplained("none") == odd


@pytest.mark.parametrize(
    ("specs", "rule", "within"),
    [
        ({"dones": 9, "timeout": spec()}, "dones", "dones"),
        ({"dones": 9, "next.done": 9}, "dones", "dones"),
        ({"dones": broken()}, "dones", None),
        ({"dones": spec(9, 2)}, "dones", None),
        ({"dones": 8}, "dones", None),
        ({"is_first": 9}, "starts:is_first", "starts:is_first"),
        ({"a": 9}, "none", None),
    ],
)
def test_flags_have_rows_and_cut_a_group_if_they_are_columns_of_its_steps(specs, rule, within):
    assert (markers.flag_rule(fields(**specs)), markers.flags_within(fields(**specs), (), 9)) == (
        rule,
        within,
    )


@pytest.mark.parametrize(
    ("specs", "state"),
    [
        ({"obs": 9, "a": spec(9, 50)}, "obs"),
        ({"obs__image": spec(9, 16, 16, 3), "obs__a": 9, "obs__b": spec(9, 2)}, "obs/b"),
        *[({"obs": own, "a": 9}, "a") for own in (spec(9, dtype="i4"), spec(10), spec(9, 0), broken(9))],
    ],
)
def test_the_state_is_the_largest_observation_of_floats_that_is_no_image(specs, state):
    assert evidence.state_among(fields(**specs), 9, ()) == state


@pytest.mark.parametrize(
    ("specs", "paired"),
    [
        ({"a": spec(9, 3), "image": spec(9, 16, 16, 3)}, ["a"]),
        ({"image": spec(9, 16, 16, 3)}, ["image"]),
        ({"a": spec(9, dtype="S3"), "b": broken(9), "c": spec()}, []),
    ],
)
def test_next_observations_are_compared_if_they_are_numbers_and_images_only_as_a_last_resort(specs, paired):
    both = {f"{group}/{name}": own for group in ("next_obs", "obs") for name, own in specs.items()}
    pairs = evidence.pairs_of_observations(fields(**both, next_obs__alone=9), ())
    assert [(a.path, b.path) for a, b in pairs] == [(f"next_obs/{name}", f"obs/{name}") for name in paired]


def test_a_rule_is_not_followed_if_all_lengths_agree_or_its_own_flag_is_out_of_step():
    assert [flat(actions=20, dones=rows).unexplained("dones") for rows in (20, 15)] == [[], ["dones"]]


@pytest.mark.parametrize(
    ("name", "own", "is_so"),
    [
        ("a", spec(10), True),
        ("a", spec(11), False),
        ("a", spec(10, dtype="?"), False),
        ("episode_ends", spec(19), True),
        ("episode_ends", spec(20), False),
    ],
)
def test_a_table_holds_numbers_and_has_over_half_the_steps_only_if_it_is_named_so(name, own, is_so):
    assert markers.is_table(flat(actions=20, **{name: own}), name) == is_so


def test_a_time_among_the_observations_is_one_by_name_and_a_given_role_outweighs_any_hint():
    roles = [conventions.role_by_name(f"{group}/timestamp") for group in ("obs", "actions")]
    assert roles == ["observation", None]
    assert conventions.likely_role("robot_obs", (("robot_*", "action"),)) == "action"


def test_a_file_is_named_as_an_episode_by_that_word_with_a_number():
    names = ["episode_3.h5", "demo12.npz", "episodes.h5", "run_3.h5", "sweep_3.h5"]
    assert list(filter(conventions.is_named_as_an_episode, names)) == names[:2]
