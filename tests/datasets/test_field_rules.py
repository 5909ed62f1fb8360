"""Which role, kind and steps the names and shapes of arrays give."""

import numpy as np
import pytest

import rlstats
from datasets.test_listing import store
from datasets.test_names_and_shapes import STEPS, filled, opened, repeated
from rlstats import RlstatsError
from rlstats.datasets.provenance import Record
from rlstats.describe.layouts.episode_axis import TwoAxisArrays, _filler_of, _witnesses, guess_axis
from rlstats.describe.layouts.named import D4RL, MINARI, REPLAY_BUFFER, ROBOMIMIC
from rlstats.describe.layouts.patterns import EpisodePattern, _patterns_for, _sampled_paths, guess_pattern
from rlstats.describe.layouts.step_files import is_one_step
from rlstats.describe.listing import _was_normalized_as_stored
from rlstats.describe.opening import with_kind_for_row_axes

FLAT = {"obs": (6, 3), "actions": (6, 2), "dones": np.arange(6) % 3 == 2}
FOLDED = {"obs": (4, 12, 3), "actions": (4, 12, 2), "rewards": (4, 12)}


def listed(shapes):
    own = store(shapes)
    return own, {array.path: array for array in own.arrays()}


@pytest.mark.parametrize(
    ("shapes", "name", "role"),
    [
        (FLAT | {"state": (6, 2)}, "state", "info"),
        ({"state": (6, 2), "actions": (6, 2), "dones": FLAT["dones"]}, "state", "observation"),
        (FLAT | {"obs.timestamp": 6}, "obs.timestamp", "info"),
        (FLAT | {"contact": np.ones(6, bool)}, "contact", "flag"),
        ({"x": (6, 2), "contact": np.ones(6, bool)}, "contact", "info"),
        (FLAT | {"x": (4, 2)}, "x", "metadata"),
        ({"x": (4, 2), "y": np.array(3)}, "y", "metadata"),
    ],
)
def test_a_role_depends_on_what_lies_beside_the_field(shapes, name, role):
    assert opened(shapes).fields[name].role == role


@pytest.mark.parametrize(
    ("dtypes", "dtype", "may_round"),
    [("i8 f4", "f8", True), ("u8 i8", "f8", True), ("i8 i4", "i8", False), ("i4 f8", "f8", False)],
)
def test_only_64_bit_integers_among_floats_may_round(dtypes, dtype, may_round):
    more = {f"traj_{n}/x": np.ones(5, own) for n, own in enumerate(dtypes.split())}
    field = opened(repeated("traj_{}/{}", [5, 5], STEPS) | more).fields["x"]
    assert (field.dtype, field.may_round) == (dtype, may_round)


def test_an_empty_array_has_no_say_in_the_type_of_its_field():
    more = {"traj_0/x": np.ones(5, "f4"), "traj_1/x": np.ones(0, "f8")}
    assert opened(repeated("traj_{}/{}", [5, 5], STEPS) | more).fields["x"].dtype == "f4"


def test_rows_that_differ_are_named_by_their_paths_and_are_no_fault_of_metadata():
    more = {"traj_0/x": (5, 2), "traj_1/x": (5, 3), "traj_0/m": (2, 2), "traj_1/m": (2, 3), "traj_0/k": 2}
    fields = opened(repeated("traj_{}/{}", [5, 5], STEPS) | more).fields
    assert "traj_0/x" in fields["x"].problem
    assert [fields[name].is_uneven_metadata for name in "xmk"] == [False, True, False]


def test_row_axes_turn_only_what_looks_like_pictures_into_numbers():
    pictures = {"a": np.zeros((6, 64, 64, 3), "u1"), "b": np.zeros((6, 2, 64, 64, 3), "u1")}
    fields = opened(FLAT | pictures | {"c": np.array(["x"] * 6)}).fields
    assert [with_kind_for_row_axes(fields[name], 2).kind for name in "abc"] == ["numeric", "image", "other"]


@pytest.mark.parametrize(
    ("shapes", "mean", "expected"),
    [
        (FOLDED, (12, 3), True),
        (FOLDED, (3,), False),
        (FOLDED, (2, 3), False),
        (FOLDED | {"obs": (4, 12)}, (12,), False),
        ({"obs": (40, 12, 3), "actions": (40, 2)}, (12, 3), False),
        ({"other": (4, 12, 3)}, (12, 3), False),
    ],
)
def test_a_mean_for_each_step_shows_that_a_copy_was_normalized_as_stored(shapes, mean, expected):
    record = Record({"obs": {"statistics": {"mean": np.zeros(mean).tolist()}}})
    assert _was_normalized_as_stored(store(shapes), record) == expected


def test_a_record_by_whole_paths_shows_it_too_unless_it_has_a_description():
    own, described = store(repeated("run{}/{}", [5, 6], STEPS)), opened(FLAT, layout="flat").said
    path = own.arrays()[0].path
    records = [Record({path: {}}), Record({"run0": {}}), Record({path: {}}, stated=described), Record()]
    assert [_was_normalized_as_stored(own, one) for one in records] == [True, False, False, False]


@pytest.mark.parametrize(
    ("shapes", "steps", "scalars"),
    [
        (FOLDED | {"metadata/w": (4, 12)}, 12, ["rewards"]),
        (FOLDED | {"obs": (4, 12), "x": (4, 11)}, 12, ["rewards"]),
        ({"obs": (4, 12, 3), "x": (4, 11)}, 11, ["x"]),
    ],
)
def test_the_second_axis_goes_by_the_actions_or_else_leaves_a_final_row(shapes, steps, scalars):
    folded = TwoAxisArrays(*listed(shapes), ())
    assert (folded.steps, folded.scalars) == (steps, scalars)


@pytest.mark.parametrize(
    ("more", "goes_on"), [({"dones": (4, 12)}, True), ({"dones": (4, 12, 2)}, False), ({}, False)]
)
def test_a_last_row_of_observations_needs_a_flag_for_each_environment(more, goes_on):
    assert ("obs" in TwoAxisArrays(*listed(FOLDED | {"obs": (5, 12, 3)} | more), ()).arrays) == goes_on


@pytest.mark.parametrize(
    "shapes",
    [
        FOLDED | {"state": (4, 5)},
        {"a": np.ones((4, 12, 3), int), "actions": np.ones((4, 12), int)},
        {"episode_rgb": (4, 64, 64, 3)},
    ],
)
def test_what_has_no_second_axis_of_steps(shapes):
    assert guess_axis(*listed(shapes), ()) is None


@pytest.mark.parametrize(("actions", "expected"), [((4, 12, 2), 1), ((4, 12), 0), (np.ones((4, 12), int), 1)])
def test_floats_with_two_axes_are_one_action_a_row(actions, expected):
    folded = TwoAxisArrays(*listed({"obs": (4, 12, 3), "actions": actions}), ())
    assert folded._is_an_action_a_step("actions") == expected


PICTURES = {"obs/a": np.ones((2, 3, 64, 64, 3), "u1")}


@pytest.mark.parametrize(
    ("shapes", "witness"),
    [
        (PICTURES | {"obs/b": (2, 3, 4), "x": (2, 3, 4)}, "obs/b"),
        (PICTURES | {"x": (2, 3, 4)}, "obs/a"),
        ({"x": (2, 3, 4)}, "x"),
    ],
)
def test_padding_is_looked_for_in_a_state_before_pictures_and_other_vectors(shapes, witness):
    assert _witnesses(TwoAxisArrays(*listed(shapes), ())) == [witness]


@pytest.mark.parametrize(("count", "drifts"), [(7, False), (8, True)])
def test_the_drift_and_the_smooth_axis_are_those_of_the_observations(count, drifts):
    ramp = np.arange(1.0, count + 1)[:, None, None] + 100 * np.arange(12.0)[:, None] + np.zeros(3)
    noise = np.random.default_rng(0).normal(size=ramp.shape)
    folded = TwoAxisArrays(*listed({"a": noise, "obs": ramp}), ())
    assert (folded._drifts_along_first_axis(), folded._smooth_axis()) == (drifts, 0)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"dones": (6, 2), "rewards": 6}, False),
        ({"dones": 6, "rewards": (6, 2)}, True),
        ({"rewards": np.array(1.0)}, False),
    ],
)
def test_d4rl_goes_by_its_flags_before_its_rewards(more, expected):
    own = store({"obs": (6, 3), "actions": (6, 2)} | more)
    assert D4RL.matches(own, own.members()) == expected


def test_the_roles_of_a_replay_buffer():
    names = ["stage", "timestamp", "robot_action", "eef"]
    assert [*map(REPLAY_BUFFER.role, names)] == ["info", "info", "action", "observation"]


def test_an_array_among_episodes_is_a_stray_but_a_setting_at_the_root_is_none():
    own = store({"data/demo_0/x": 2, "data/y": 2, "z": 2, "mask/train": 2})
    assert (ROBOMIMIC.strays(own), MINARI.strays(own)) == (["data/y"], ["data"])


def test_the_patterns_of_names_without_a_field_or_a_word():
    assert EpisodePattern("x{episode}").read("x3") == ("3", "data")
    assert [*_patterns_for("_3")] == ["_{episode}"]
    assert [*_sampled_paths(store({"a/x": 2, "b": 2}), "")] == ["a/x", "b"]
    assert guess_pattern(store({"run0/a": 5, "run0/b": 5}), ()).lone_pattern == "run{episode}/{field}"
    assert not guess_pattern(store({"actions": 5, "val/actions": 5}), ()).facts
    assert guess_pattern(store({"a/x/actions": 5, "a/y/actions": 5, "actions": 5}), ()).facts


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"obs": np.ones((64, 64, 3), "u1"), "actions": 7}, True),
        ({"obs/rgb": (64, 64, 3), "actions": 7}, False),
        ({"obs/depth": np.ones((64, 64), "u1"), "actions": 7}, False),
        ({"obs": 5, "actions": 7}, True),
        ({"rgb": np.ones((64, 64, 3), "u1"), "actions": 7}, True),
    ],
)
def test_one_picture_beside_one_action_is_a_step(shapes, expected):
    assert is_one_step(listed(shapes)[1], ()) == expected


def test_groups_are_steps_only_if_they_have_actions():
    shapes = {f"{n}/{name}": width for n in range(4) for name, width in (("a", 3), ("b", 9))}
    assert opened(shapes).layout.name != "step-files"


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ({"layout": "d4lr"}, "d4rl"),
        ({"episode_pattern": "run"}, "{episode}"),
        ({"episode_ends": "every:x"}, "every"),
    ],
)
def test_a_wrong_option_is_refused_before_any_file_is_listed(tmp_path, said, cause):
    with pytest.raises(RlstatsError, match=cause):
        rlstats.open(tmp_path, **said)


@pytest.mark.parametrize(
    ("layout", "shapes", "steps"),
    [
        ("flat", {"obs": 6, "a": 9, "b": 9}, 6),
        ("flat", {"a": 9, "b": 4, "c": 4, "metadata/w": 20}, 9),
        ("d4rl", {"a": 9, "b": 4, "c": 4}, 4),
    ],
)
def test_without_actions_the_observations_count_the_steps_or_else_the_other_arrays(layout, shapes, steps):
    assert opened(shapes, layout=layout, episode_ends="none").steps == steps


def test_the_boundary_is_the_rule_or_else_the_layouts():
    assert opened(FLAT).boundary == "dones"
    assert "traj_N" in opened(repeated("traj_{}/{}", [5, 5], STEPS)).boundary


def test_a_stated_rule_cuts_along_an_axis_of_episodes_and_so_do_flags_that_stand_alone():
    marks = np.tile(np.arange(12) % 6 == 5, (4, 1))
    by_flags = opened(FOLDED | {"dones": marks}, layout="episode-axis", padding="none")
    by_rule = opened(FOLDED, layout="episode-axis", padding="none", episode_ends="every:1")
    assert (by_flags.episodes.length.tolist(), by_rule.episodes.length.tolist()) == ([6] * 8, [1] * 48)


def test_a_stated_rule_or_layout_comes_before_the_flags():
    shapes = repeated("run{}/{}", [6, 6], STEPS) | {f"run{n}/dones": FLAT["dones"] for n in range(2)}
    assert opened(shapes, episode_ends="every:2").episodes.length.tolist() == [2] * 6
    assert opened(FLAT, layout="flat").layout.name == "flat"


def test_a_lone_group_keeps_its_number_and_its_steps():
    dataset = opened({"traj_7/obs": (6, 3), "traj_7/actions": (6, 2)})
    assert (dataset.episodes.numbers.tolist(), dataset.steps) == ([7], 6)


@pytest.mark.parametrize(("count", "role"), [(2, "observation"), (3, "metadata")])
def test_an_observation_of_one_length_in_three_episodes_is_none(count, role):
    shapes = repeated("traj_{}/{}", range(10, 10 + count), ["obs/a", "actions"])
    assert opened(shapes | repeated("traj_{}/{}", [8] * count, ["obs/b"])).fields["obs/b"].role == role


@pytest.mark.parametrize(("name", "signal"), [("done_buf", "done"), ("dones_float", "last")])
def test_a_flag_that_ends_episodes_goes_by_its_usual_name_or_else_by_its_words(name, signal):
    shapes = {"obs": (6, 3), "actions": (6, 2), name: FLAT["dones"], "other_done": np.zeros(6)}
    fields = opened(shapes, layout="flat", episode_ends=name).fields
    assert (fields[name].signal, fields["other_done"].signal) == (signal, None)


def test_only_alohas_encoded_frames_have_red_and_blue_exchanged():
    frames = np.array([b"\xff\xd8\xff" + bytes(range(1, 40))] * 6)
    aloha = opened({"action": (6, 2), "observations/qpos": (6, 2), "observations/top": frames}).fields
    fields = [aloha["observations/top"], aloha["action"], opened(FLAT | {"top": frames}).fields["top"]]
    assert [field.channel_order for field in fields] == ["bgr", "rgb", "rgb"]


@pytest.mark.parametrize(
    ("last", "rule"), [([7.0, 7.0], "value:7.0"), ([7.0, 8.0], "repeats"), ([7.0], "repeats")]
)
def test_a_filler_is_a_value_only_if_several_columns_have_it(last, rule):
    obs = np.random.default_rng(0).normal(size=(2, 6, len(last)))
    obs[0, 3:] = last
    assert _filler_of(TwoAxisArrays(*listed({"obs": obs}), ()), np.array([4, 6]), obs[0, -1]) == rule


def test_a_state_is_the_simulators_only_beside_what_is_called_an_observation():
    fields = opened({"states": (6, 2), "current_state": (6, 2), "dones": FLAT["dones"]}).fields
    assert [fields[name].role for name in ("states", "current_state")] == ["observation"] * 2


def test_flags_within_groups_cut_only_where_they_end_several_episodes_and_the_layout_is_inferred():
    def lengths(word, dones):
        shapes = repeated(word + "{}/{}", [6, 6], STEPS) | {f"{word}{n}/dones": dones for n in range(2)}
        return opened(shapes).episodes.length.tolist()

    assert lengths("run", FLAT["dones"]) == [3] * 4
    assert lengths("run", np.arange(6) == 2) == lengths("traj_", FLAT["dones"]) == [6, 6]


def test_a_table_of_ends_has_no_say_in_the_steps_and_its_episodes_may_have_final_rows():
    buffer = {"data/action": (6, 2), "data/x": (8, 2), "meta/episode_ends": np.array([2, 6])}
    assert opened(buffer).episodes.length.tolist() == [2, 4]
    fields = opened(
        {"actions": 6, "x": 8, "n": np.array([2, 6])}, layout="plain", episode_ends="ends:n"
    ).fields
    assert (fields["actions"].final_rows, fields["x"].final_rows) == (0, 1)


def test_only_a_file_by_itself_may_be_a_single_step(tmp_path):
    np.savez(tmp_path / "a.npz", obs=np.ones(5), actions=np.ones(2))
    assert opened(tmp_path).facts["layout"].choices[0] == {"layout": "step-files"}
    np.savez(tmp_path / "b.npz", obs=np.ones(9), actions=np.ones(4))
    assert opened(tmp_path).answer("layout") == "plain"


@pytest.mark.parametrize(("said", "lengths"), [({}, [6, 9]), ({"padding": "none"}, [9, 9])])
def test_groups_of_a_known_layout_lose_their_padding_unless_none_is_stated(said, lengths):
    arrays = filled(repeated("traj_{}/{}", [9, 9], STEPS))
    arrays["traj_0/obs"][6:] = arrays["traj_0/actions"][6:] = 0
    assert opened(arrays, **said).episodes.length.tolist() == lengths
