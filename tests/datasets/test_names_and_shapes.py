"""What names and shapes alone decide: episodes, roles and kinds, on each side of each rule."""

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats import RlstatsError
from rlstats.datasets.description import Description, Question
from rlstats.describe.layouts.named import _sliced
from rlstats.describe.layouts.patterns import EpisodePattern
from rlstats.describe.layouts.step_files import ends_by_numbering, is_one_step, steps_of_episodes
from rlstats.describe.opening import open_dataset
from rlstats.files.places import locate
from rlstats.storage.base import Array, Spec
from rlstats.storage.memory import in_memory
from rlstats.tuning import TUNING
from support import rlstats_here


def filled(shapes):
    """A tuple is the shape of random floats, a number their length, and anything else the values."""
    random = np.random.default_rng(0)
    return {
        name: random.normal(size=own) if isinstance(own, int | tuple) else own for name, own in shapes.items()
    }


def opened(source, **said):
    source = in_memory(filled(source)) if isinstance(source, dict) else source
    with open_dataset(source, said=Description.of(**said)) as dataset:
        return dataset


def repeated(template, lengths, names=("a", "b")):
    return {template.format(n, name): (steps, 2) for n, steps in enumerate(lengths) for name in names}


def ends(*lengths):
    return np.isin(np.arange(1, sum(lengths) + 1), np.cumsum(lengths))


STEPS = ("obs", "actions")
PATTERNS = [
    (repeated("g{}/{}", [5, 6]), [5, 6]),
    (repeated("g{}/{}", [5, 5]), "open"),
    (repeated("g{}/{}", [5, 5], STEPS), [5, 5]),
    (repeated("g{}/{}", [5, 5]) | repeated("g{}/{}", [6, 6], "c"), [5, 5]),
    (repeated("run{}/{}", [5, 5]), [5, 5]),
    (repeated("run{}/{}", [5]), "fields"),
    (repeated("x{}", [5, 6, 7]), [5, 6, 7]),
    (repeated("x{}", [5, 6]), "open"),
    (repeated("x{}", [5, 5, 5]), "fields"),
    (repeated("g{}/{}", [5, 5], ["trajectory"]), [5, 5]),
    (repeated("camera_{}", [5, 6, 7]), "open"),
    (repeated("agent_{}/{}", [5, 5], STEPS), "fields"),
    (repeated("run{}/{}", [5, 5]) | {"time": 5}, "fields"),
    (repeated("run{}/{}", [5, 5]) | {"actions": 9}, "fields"),
    (repeated("run{}/{}", [5, 5]) | {"goal": 3, "reward": np.array(1.0), "rewards": 2}, [5, 5]),
    (repeated("lift/g{}/{}", [5, 6], STEPS) | repeated("push/g{}/{}", [7, 8], STEPS), [5, 6, 7, 8]),
    (repeated("ann/g{}/{}", [5, 6], STEPS) | {"ann/notes/x": 3}, [5, 6]),
    ({"train/actions": 5, "val/actions": 6}, "open"),
    ({"train/actions": 5}, "fields"),
    (repeated("g{}/{}", [5, 6], "a") | repeated("g{}/{}", [5], "b"), "fields"),
    ({"a/train/actions": 5, "b/val/actions": 6}, "fields"),
    ({"left/actions": 5, "right/actions": 5}, "fields"),
    (repeated("log/run{}/{}", [5, 5]) | {"t2": 5}, [5, 5]),
    (repeated("run{}/{}", [5, 5], "a") | {"run1/a": (5, 3)}, "fields"),
    (repeated("g{}/{}", [5, 6, 7, 8], "a") | repeated("g{}/{}", [5, 6], "b"), "fields"),
    (repeated("runs/g{}/{}", [5, 6], STEPS) | repeated("demos/g{}/{}", [7, 8], STEPS), [7, 8, 5, 6]),
    (repeated("runs/arm_ep{}/{}", [5, 6]) | repeated("demos/arm_ep{}/{}", [7, 8]), [7, 8, 5, 6]),
    (repeated("{1}_{0}", range(3, 33)), list(range(3, 33))),
    (repeated("{1}_{0}", range(3, 33)) | {"actions": 40}, "fields"),
]


@pytest.mark.parametrize(("shapes", "expected"), PATTERNS)
def test_numbered_names_are_episodes_fields_or_open(shapes, expected):
    dataset = opened(shapes)
    other = "open" if isinstance(dataset.facts["layout"], Question) else "fields"
    assert (dataset.episodes.length.tolist() if dataset.layout.name == "numbered" else other) == expected
    assert dataset.layout.name != "numbered" or dataset.facts["layout"].is_notable


@pytest.mark.parametrize(
    "text", ["run/{field}", "{episode}/{episode}", "{field}/{episode}/{field}", "{episode}/{x}"]
)
def test_a_pattern_has_one_episode_and_no_other_holes(text):
    with pytest.raises(RlstatsError, match="--episode-pattern needs"):
        EpisodePattern(text)


@pytest.mark.parametrize(("count", "strays"), [(1, ()), (2, ("extra",))])
def test_an_unnumbered_group_is_a_stray_only_among_more_numbered_ones(count, strays):
    dataset = opened(
        repeated("{}/{}", [5] * count) | {"extra/a": (4, 2)}, episode_pattern="{episode}/{field}"
    )
    assert (dataset.sources[0].strays, len(dataset.episodes)) == (strays, 2)


def test_a_stated_layout_finds_its_pattern_among_another_owners_names():
    assert opened(repeated("traj_{}/{}", [5, 6]), layout="numbered").answer("episode_pattern") == (
        "traj_{episode}/{field}"
    )


@pytest.mark.parametrize(
    ("shapes", "layout"),
    [
        ({"obs": 6, "actions": 6, "rewards": 6}, "d4rl"),
        ({"obs": 6, "actions": 6}, "plain"),
        ({"obs": 6, "dones": ends(2, 4)}, "d4rl"),
        ({"x": 6, "dones": ends(2, 4)}, "flat"),
        ({"obs": 6, "timeout": np.array(9)}, "plain"),
        ({"traj_0": (5, 2), "traj_1": (6, 2)}, "numbered"),
    ],
)
def test_an_owners_layout_needs_all_its_signs(shapes, layout):
    assert opened(shapes).layout.name == layout


def arrays(**shapes):
    kinds = {name: np.dtype("u1" if "rgb" in name else "f4") for name in shapes}
    return {name: Array(name, Spec(shape, kinds[name])) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"obs": (5,), "actions": (3,), "reward": ()}, True),
        ({"obs": (5,), "actions": (5,)}, False),
        ({"obs": (5,), "actions": (3,), "reward": (2,)}, False),
        ({"obs": (5, 2), "actions": (3,)}, False),
        ({"obs": (5,), "actions": (3,), "x": (3, 3)}, False),
        ({"obs": (5,), "actions": (3,), "x": (4, 4)}, False),
        ({"obs": (5,), "actions": (3,), "x": (2, 2)}, True),
        ({"actions": (3,), "rgb": (4, 4, 3)}, True),
        ({"actions": (3,), "x": (9,)}, False),
        ({"x": (3,), "rgb": (4, 4, 3)}, False),
        ({"x": (3,), "y": (5,)}, True),
        ({"x": (3,), "y": (4,), "z": ()}, False),
        ({"x": (9,), "y": (4, 4)}, True),
        ({"x": (9,), "y": (5, 4)}, False),
        ({"x": ()}, False),
        ({"actions": (3,), "depth": (16, 16)}, True),
        ({"actions": (3,), "rgb": (9, 9, 4)}, True),
        ({"actions": (3,), "rgb": (16, 16, 16)}, False),
        ({"actions": (3,), "rgb": (16, 16, 5)}, False),
        ({"actions": (7,), "rgb": (3, 16, 16)}, True),
        ({"actions": (3,), "obs_rgb": (16, 16, 3)}, True),
        ({"actions": (3,), "obs_rgb": (16, 16)}, False),
        ({"actions": (3,), "obs_image": (16, 16, 3)}, False),
        ({"actions": (3,), "obs_image": (16, 16)}, False),
    ],
)
def test_one_step_has_no_axis_of_time(shapes, expected):
    assert is_one_step(arrays(**shapes), ()) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a0 a5 a10 a20 a25", [3, 5]),
        ("a0 a1 a3", [2, 3]),
        ("a0 a1 a3 a6", [4]),
        ("x/0 x/3 x/7 x/12 y/13 y/19", [4, 6]),
        ("a0 a1 b2 b3", [2, 4]),
        ("a0 a1 a3 b0 c0", [2, 3, 4, 5]),
        ("first 1 2", [3]),
    ],
)
def test_files_of_steps_part_at_folders_words_and_gaps_in_a_regular_count(names, expected):
    assert ends_by_numbering([(0, locate(f"{name}.npz"), {}) for name in names.split()]).tolist() == expected


@pytest.mark.parametrize(
    ("file", "names", "lengths", "expected"),
    [
        ("a", "x y", [(5, 5), (6, 6), (7, 7)], [5, 6, 7]),
        ("a", "x y", [(5, 5), (6, 6), (6, 6)], None),
        ("a", "x y", [(5, 6), (5, 6)], [5, 5]),
        ("a", "x y", [(5, 7), (5, 7)], None),
        ("a", "x y", [(5, 6)], None),
        ("demo", "x y", [(5, 5), (5, 5)], [5, 5]),
        ("a", "x actions", [(5, 5), (5, 5)], [5, 5]),
        ("a", "obs actions goal", [(5, 5, 2), (5, 5, 2)], [5, 5]),
        ("a", "obs obs/goal actions actions/plan", [(5, 2, 5, 2), (5, 2, 5, 2)], [5, 5]),
        ("a", "x actions goal", [(5, 5, 2), (5, 5, 2)], None),
        ("demo", "x", [(5,), (6,), (7,)], None),
    ],
)
def test_files_are_episodes_if_their_arrays_agree_in_a_length_of_time(file, names, lengths, expected):
    shapes = [{name: (n,) for name, n in zip(names.split(), own, strict=True)} for own in lengths]
    assert steps_of_episodes([(0, locate(file), arrays(**own)) for own in shapes], ()) == expected


def step_groups(run, count, **more):
    step = {"obs": 5, "action": 3} | more
    return {f"run{run}/step_{n}/{name}": own for n in range(count) for name, own in step.items()}


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"run1/obs": (3, 5)}, "run1 has no group for each step"),
        (step_groups(1, 3) | {"run1/step_2/obs": 4}, r"lacks obs of shape \(5,\)"),
        (
            step_groups(1, 3) | {"run1/step_3/action": 3},
            r"lacks obs of shape \(5,\), which the data in memory",
        ),
    ],
)
def test_groups_of_steps_must_all_be_alike(second, cause):
    with pytest.raises(RlstatsError, match=cause):
        opened(step_groups(0, 4) | second, episode_pattern="run{episode}/{field}")


@pytest.mark.parametrize("said", [{}, {"episode_pattern": "run{episode}/{field}"}])
def test_a_group_for_each_episode_may_hold_one_for_each_step(tmp_path, said):
    steps = filled(step_groups(0, 4) | step_groups(1, 3))
    dataset = rlstats.open(write_hdf5(tmp_path / "x.h5", steps), **said)
    assert [episode.steps for episode in dataset] == [4, 3]
    np.testing.assert_array_equal(dataset[1]["obs"], [steps[f"run1/step_{n}/obs"] for n in range(3)])
    rlstats.apply(dataset, rlstats.fit(dataset), tmp_path / "copy.h5")
    np.testing.assert_allclose(rlstats.fit(tmp_path / "copy.h5")["obs"].std, 1)


def in_files(folder, *files, word="a"):
    for number, shapes in enumerate(files):
        np.savez(folder / f"{word}{number}.npz", **filled(shapes))
    return folder


def test_stated_options_hold_for_files_of_steps(tmp_path):
    in_files(tmp_path, *[{"obs": 4, "actions": 4}] * 5)
    assert opened(tmp_path).episodes.length.tolist() == [4] * 5
    assert opened(tmp_path, layout="step-files", episode_ends="every:2").episodes.length.tolist() == [2, 2, 1]


def test_a_file_of_other_arrays_among_flat_ones_is_refused(tmp_path):
    with pytest.raises(RlstatsError, match=r"a1.npz has the plain layout, but .*a0.npz has the d4rl"):
        opened(in_files(tmp_path, {"obs": 6, "dones": ends(2, 4)}, {"weights": (3, 3)}))


@pytest.mark.parametrize(
    ("word", "template", "lengths", "said", "is_open"),
    [
        ("a", "g{}/{}", [[5, 5], [6, 6]], {}, True),
        ("a", "g{}/{}", [[5, 5], [5, 5]], {}, False),
        ("a", "g{}/{}", [[5, 5], [6, 7]], {}, False),
        ("a", "g{}/{}", [[5, 5], [6]], {}, False),
        ("a", "run{}/{}", [[5, 5], [6, 6]], {}, False),
        ("a", "g{}/{}", [[5, 5], [6, 6]], {"layout": "numbered"}, False),
        ("episode_", "g{}/{}", [[5, 5]], {}, True),
    ],
)
def test_numbers_that_run_in_step_may_be_agents(tmp_path, word, template, lengths, said, is_open):
    dataset = opened(
        in_files(tmp_path, *[repeated(template, own, STEPS) for own in lengths], word=word), **said
    )
    assert (dataset.layout.name, isinstance(dataset.facts["layout"], Question)) == ("numbered", is_open)


@pytest.mark.parametrize(
    ("cuts", "expected"),
    [
        ((4, 5), [4, 5, 6]),
        ((8, 1), [9, 6]),
        ((5, 1, 3), [5, 1, 3, 6]),
        ((6, 1, 1, 1), [9, 6]),
        ((1, 4, 4), [1, 4, 4, 6]),
    ],
)
def test_flags_cut_a_group_only_into_episodes_of_some_length(cuts, expected):
    shapes = repeated("run{}/{}", [9, 6], STEPS) | {"run0/dones": ends(*cuts), "run1/dones": ends(6)}
    assert opened(shapes).episodes.length.tolist() == expected
    assert opened(shapes).answer("episode_ends") == ("dones" if len(expected) > 2 else "none")


def test_several_large_stores_are_each_listed_from_their_own_file(tmp_path, monkeypatch):
    in_files(tmp_path, repeated("run{}/{}", [2, 3, 4]), repeated("run{}/{}", [5, 6, 7]))
    monkeypatch.setattr(TUNING, "listed_parts", 2)
    assert opened(tmp_path).episodes.length.tolist() == [2, 3, 4, 5, 6, 7]


def test_padded_and_whole_arrays_are_read_in_small_pieces_too(monkeypatch):
    for name in ("marked_steps", "gathered_below_bytes"):
        monkeypatch.setattr(TUNING, name, 2)
    steps = filled({"obs": (9, 3), "actions": (9, 2), "dones": ends(4, 5)})
    goal = filled({"metadata/goal": (4, 2)})
    data = {name: np.insert(own, [9] * 3, 0, axis=0) for name, own in steps.items()} | goal
    assert opened(data).episodes.length.tolist() == [4, 5]
    for name, field in rlstats.fit(data, keys=["obs", "metadata/goal"]).items():
        np.testing.assert_allclose(field.mean, (steps | goal)[name].mean(0))


def per_group(prefix, **shapes):
    """Three episodes of 10, 11 and 12 steps. Each shape is given for n steps."""
    shapes = {"actions": lambda n: (n, 2)} | shapes
    return {f"{prefix}{n - 10}/{name}": own(n) for n in (10, 11, 12) for name, own in shapes.items()}


FLAT = {"obs": (20, 3), "actions": (20, 2), "dones": ends(8, 12)}
SEEN = {"obs/pos": lambda n: (n, 3)}
REPLAY = {"data/action": (6, 2), "meta/episode_ends": np.array([2, 6])}
ROLES = [
    (per_group("run", **SEEN, **{"obs/x": lambda n: 7}), {}, "obs/x", "metadata"),
    (per_group("run", **SEEN, **{"obs/x": lambda n: n - 6}), {}, "obs/x", "metadata"),
    (per_group("run", **SEEN, **{"obs/x": lambda n: n - 5}), {}, "obs/x", "observation"),
    (per_group("run", **{"obs/x": lambda n: 7}), {}, "obs/x", "observation"),
    (per_group("run", reward=lambda n: 1), {}, "reward", "metadata"),
    (per_group("run", reward=lambda n: 3), {}, "reward", "reward"),
    (per_group("traj_", reward=lambda n: 1), {}, "reward", "reward"),
    (per_group("traj_", success=lambda n: 1), {}, "success", "metadata"),
    (per_group("traj_", success=lambda n: 3), {}, "success", "flag"),
    (per_group("run", success=lambda n: 3), {}, "success", "metadata"),
    (per_group("data/demo_", states=lambda n: 3), {}, "states", "metadata"),
    (per_group("run", x=lambda n: (n + 1, 3)), {}, "x", "observation"),
    (per_group("traj_", x=lambda n: (n + 1, 3)), {}, "x", "info"),
    (per_group("run", x=lambda n: (n, 3)), {}, "x", "info"),
    (FLAT | {"step_reward": 20}, {}, "step_reward", "reward"),
    (FLAT | {"step_reward": (20, 2)}, {}, "step_reward", "info"),
    (FLAT | {"states": (20, 4)}, {}, "states", "info"),
    ({"states": (20, 4), "obstacle": (20, 2), "dones": ends(20)}, {}, "states", "observation"),
    (FLAT | {"states": (20, 4), "next_states": (20, 4)}, {}, "next_states", "info"),
    (FLAT | {"x": (20, 3), "next_x": (20, 3)}, {"next_x": "next-observation"}, "next_x", "next_observation"),
    (
        {"robot_obs": (20, 3), "next_robot_obs": (20, 3), "dones": ends(20)},
        {},
        "next_robot_obs",
        "next_observation",
    ),
    ({"robot_obs": (20, 3), "next_robot_obs": (20, 2), "dones": ends(20)}, {}, "next_robot_obs", "info"),
    (REPLAY | {"data/stage": 6}, {}, "stage", "info"),
    (REPLAY | {"data/timestamp": 6}, {}, "timestamp", "info"),
    (REPLAY | {"data/robot_action": 6}, {}, "robot_action", "action"),
    (REPLAY | {"data/obstacle": 6, "data/state": 6}, {}, "state", "observation"),
    (FLAT | {"rewards": np.array(1.0)}, {}, "rewards", "metadata"),
    ({"actions": 6, "obs": None}, {}, "obs", "observation"),
    (per_group("run", obs=lambda n: 1), {}, "obs", "observation"),
    (
        repeated("run{}/{}", [10, 11], ["actions", "obs/a"]) | repeated("run{}/{}", [7, 7], ["obs/x"]),
        {},
        "obs/x",
        "observation",
    ),
    (per_group("run", **{"obs/a": lambda n: n + 1, "obs/x": lambda n: n - 5}), {}, "obs/x", "observation"),
    (per_group("run", robot_state=lambda n: 3), {}, "robot_state", "metadata"),
    ({"actions": 4, "dones": ends(4), "robot_state": list("abcd")}, {}, "robot_state", "info"),
    ({"episode_terminals": ends(8, 12), "actions": 20, "x": (22, 3)}, {}, "x", "observation"),
    (per_group("run", x=lambda n: n if n == 10 else 2), {}, "x", "metadata"),
    (per_group("run", x=lambda n: n + (n == 10)), {}, "x", "info"),
    (REPLAY | {"data/x": 6}, {}, "x", "observation"),
]


@pytest.mark.parametrize(("shapes", "roles", "name", "role"), ROLES)
def test_a_role_follows_from_name_length_and_layout(shapes, roles, name, role):
    assert opened(shapes, roles=roles).fields[name].role == role


def begins_as_png(width):
    return np.tile(np.frombuffer(b"\x89PNG".ljust(width), np.uint8), (4, 1))


RANDOM = np.random.default_rng(0)
KINDS = [
    ("x", begins_as_png(32), "encoded"),
    ("x", begins_as_png(31), "numeric"),
    ("x", begins_as_png(32)[:0], "numeric"),
    ("x", begins_as_png(32).view("S32")[:, 0], "encoded"),
    ("x", begins_as_png(32).view("S32"), "other"),
    ("x", np.ones((4, 0)), "other"),
    ("x", np.array(1.0), "other"),
    ("x", begins_as_png(32)[:1], "encoded"),
    ("x", np.resize(np.arange(257) / 256, (1, 17, 17, 3)), "numeric"),
    ("x", np.resize(np.arange(256.0), (4, 17, 17, 3)) / np.arange(255, 259)[:, None, None, None], "image"),
    ("x", RANDOM.random((4, 17, 17, 3)), "numeric"),
    ("x", RANDOM.random((4, 3, 25, 25)), "numeric"),
    ("x", RANDOM.random((4, 17, 17, 3)) * np.arange(4)[:, None, None, None], "numeric"),
    ("x", RANDOM.random((4, 40, 40, 3)), "image"),
    ("x", np.resize(np.arange(256) / 255, (4, 17, 17, 3)), "image"),
    ("depth", RANDOM.random((4, 17, 17, 3)), "image"),
]


@pytest.mark.parametrize(("name", "values", "kind"), KINDS)
def test_a_kind_follows_from_shape_name_and_values(name, values, kind):
    assert opened({name: values, "y": 4}, layout="plain").fields[name].kind == kind


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("a", range(10)),
        ("a[2:-1]", range(2, 9)),
        ("a[:10]", range(10)),
        ("a[20%:]", range(2, 10)),
        ("a[:100%]", range(10)),
        ("a[0shard]", range(2)),
        ("a[1shard]", range(2, 5)),
        ("a[-1shard]", range(5, 10)),
        ("a[1shard:3shard]", range(2, 10)),
        *((term, "reaches beyond 10") for term in ("a[:11]", "a[-101%:]", "a[3shard]")),
        *(
            (term, "TFDS's names")
            for term in ("a[1]", "a[1%:2shard]", "a[1shard2shard]", "a[1shard2]", "a[x]")
        ),
    ],
)
def test_slices_of_a_split_are_those_of_tfds(term, expected):
    if isinstance(expected, range):
        assert range(10)[_sliced(term, [2, 3, 5])] == expected
        assert _sliced("a[20%:]", [1000]) == slice(200, None)
    else:
        with pytest.raises(RlstatsError, match=expected):
            _sliced(term, [2, 3, 5])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("episode,id", np.repeat([0, 1, 2], 4)),
        ("done, or cut", ends(4, 4, 4)),
        ("episode|length", np.array([4] * 3)),
        ("task+episode_id", np.repeat([0, 1, 2], 4)),
        ("done+timeout", ends(4, 4, 4)),
        ("not + done", ~ends(4, 4, 4)),
        ("episode+length", np.array([4] * 3)),
    ],
)
def test_the_name_of_a_marker_may_hold_what_joins_rules(name, values):
    dataset = opened({"actions": 12, name: values})
    again = opened({"actions": 12, name: values}, episode_ends=dataset.answer("episode_ends"))
    assert dataset.episodes.length.tolist() == again.episodes.length.tolist() == [4, 4, 4]


@pytest.mark.parametrize("join", ["+", ",", "|", " | ", ", "])
@pytest.mark.parametrize("other", ["timeouts", "every:6", "my_flag", "my_flag+x", "zeros:a,b"])
def test_rules_are_joined_outside_the_names_of_fields(join, other):
    marks = ends(6, 8, 6)
    shapes = FLAT | {other.removeprefix("zeros:"): ~marks if "zeros" in other else marks, "x": 20}
    for rule in (f"dones{join}{other}", f"{other}{join}dones"):
        assert opened(shapes, episode_ends=rule).episodes.length.tolist() == [6, 2, 6, 6]


def test_statistics_apply_with_a_rule_as_it_was_typed(tmp_path):
    arrays = {"obs": np.arange(12.0), "terminals": ends(4, 8), "my_flag": ends(7, 5)}
    path = write_hdf5(tmp_path / "data.h5", arrays)
    rlstats.fit(path, episode_ends="terminals,my_flag").save(tmp_path / "stats.json")
    rlstats.apply(path, tmp_path / "stats.json", tmp_path / "copy.h5")
    assert [episode.steps for episode in rlstats.open(tmp_path / "copy.h5")] == [4, 3, 5]


def test_the_name_of_a_flag_of_terminations_may_hold_a_plus():
    arrays = {"actions": np.arange(6.0), "rewards": np.ones(6), "fell+won": ends(2, 4)}
    dataset = rlstats.open(arrays, episode_ends="fell+won", terminations="fell+won", time_limit="none")
    (batch,) = rlstats.Loader(dataset, 6, "actions", shuffle=False, n_step=1)
    assert batch["terminals"].astype(bool).tolist() == ends(2, 4).tolist()


@pytest.mark.filterwarnings("error")
def test_numbers_beyond_the_integers_neither_count_steps_nor_number_episodes():
    huge = np.array([1e145, -1.001e145, -1e145, 0])
    assert rlstats.check({"x": huge}).checked == ("x",)
    shapes = {"actions": 8, "x": np.repeat(huge, 2)}
    assert opened(shapes, episode_ends="ids:x").episodes.length.tolist() == [2] * 4
    with pytest.raises(rlstats.RlstatsError, match="not ascending"):
        opened({"q": 8, "x": huge}, episode_ends="ends:x")


def test_a_glob_may_pick_up_the_saved_description(tmp_path):
    (tmp_path / "data").mkdir()
    path = write_hdf5(tmp_path / "data/a.h5", filled({"actions": 12}))
    rlstats_here("inspect", path, "--episode-ends", "every:4", "--save")
    _, saved = found = sorted(path.parent.iterdir())
    rlstats_here("fit", *found, "-o", tmp_path / "s.json")
    assert rlstats.Stats.load(tmp_path / "s.json").episodes["length"].rows == 3
    with pytest.raises(RlstatsError, match="is no dataset"):
        rlstats.fit([write_hdf5(tmp_path / "b.h5", filled({"actions": 12})), saved])


@pytest.mark.usefixtures("cache_home")
@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize("large", [2**60, 2**53 + 1, -(2**53) - 1])
def test_integers_beside_floats_are_exact_or_refused(tmp_path, by_step, large):
    def file(stamp):
        shapes = {"obs": 3, "actions": 2} if by_step else {"obs": (4, 3), "actions": (4, 2)}
        return shapes | {"x": np.full(() if by_step else 4, stamp)}

    in_files(tmp_path, file(0.5), file(large))
    for read in (
        lambda: rlstats.open(tmp_path)[-1]["x"],
        lambda: next(iter(rlstats.Loader(tmp_path, 8, ["x"], shuffle=False)))["x"],
    ):
        if float(large) == large:
            assert read()[-1].item() == large
        else:
            with pytest.raises(RlstatsError, match=rf"a1.npz: x: .* round its value {large}"):
                read()
    if not by_step:  # A mean is a float anyway.
        np.testing.assert_allclose(rlstats.fit(tmp_path)["x"].mean, large / 2)


@pytest.mark.parametrize(
    ("shapes", "is_open"), [({"obs": 5, "actions": 3}, True), ({"x": 5, "actions": 3}, False)]
)
def test_a_lone_file_may_be_one_step(shapes, is_open):
    fact = opened(shapes).facts["layout"]
    assert (isinstance(fact, Question) and fact.spoils_rows) == is_open


def test_files_of_steps_that_are_named_one_by_one_end_at_their_flags(tmp_path):
    in_files(tmp_path, *({"obs": 5, "actions": 3, "done": np.array(n == 1)} for n in range(5)))
    for source in (tmp_path, sorted(tmp_path.iterdir())):
        assert opened(source).episodes.length.tolist() == [2, 3]


@pytest.mark.parametrize(("shapes", "fewest"), [({"obs": 5, "actions": 3}, 2), ({"x": 5, "y": 3}, 3)])
def test_files_without_telling_names_have_to_be_three_to_be_steps(tmp_path, shapes, fewest):
    assert opened(in_files(tmp_path, *[shapes] * (fewest - 1))).layout.name == "plain"
    assert opened(in_files(tmp_path, *[shapes] * fewest)).layout.name == "step-files"


@pytest.mark.parametrize(("names", "layout"), [(STEPS, "numbered"), ("ab", "plain"), (["actions"], "plain")])
def test_files_with_one_numbered_group_each_show_the_pattern_together(tmp_path, names, layout):
    files = [{f"g{number}/{name}": (5 + number, 2) for name in names} for number in (0, 1)]
    assert opened(in_files(tmp_path, *files)).layout.name == layout


@pytest.mark.parametrize(("whole", "role"), [(1, "metadata"), (2, "info")])
def test_a_field_is_per_step_if_half_its_arrays_are(whole, role):
    shapes = repeated("run{}/{}", [5] * 4, STEPS) | {f"run{n}/x": 5 if n < whole else 2 for n in range(4)}
    assert opened(shapes).fields["x"].role == role


def test_files_that_link_to_each_other_are_all_read(tmp_path):
    for own, other in ("ab", "ba"):
        with h5py.File(tmp_path / f"{own}.h5", "w") as file:
            file["x"], file["y"] = np.ones(3), h5py.ExternalLink(f"{other}.h5", "x")
    assert len(opened(tmp_path).sources) == 2
