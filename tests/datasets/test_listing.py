"""Which parts, steps and facts the listing of groups and files gives."""

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from datasets.test_names_and_shapes import STEPS, ends, filled, in_files, opened, repeated
from rlstats import RlstatsError
from rlstats.datasets.dataset import Part
from rlstats.describe import listing
from rlstats.describe.layouts.named import D4RL, RLDS
from rlstats.describe.layouts.patterns import EpisodePattern, _NumberedNames, _sampled_paths, guess_pattern
from rlstats.files.places import locate
from rlstats.storage.memory import MemoryStore, in_memory
from rlstats.storage.registry import open_store
from rlstats.tuning import TUNING
from support import rlstats_here


def store(shapes):
    return MemoryStore(in_memory(filled(shapes)))


@pytest.mark.parametrize(
    ("pattern", "parts", "strays"),
    [
        ("a/{episode}/{field}", ["a/1", "a/r2"], []),
        ("{field}/r{episode}", ["a/r2", "b/c/r2"], ["a/1/x", "y"]),
        ("*/r{episode}/{field}", ["a/r2"], ["a/1", "b/c", "y"]),
    ],
)
def test_a_pattern_looks_as_deep_as_its_names_can_lie(pattern, parts, strays):
    own, names = store({"a/1/x": 2, "a/r2/x": 2, "b/c/r2": 2, "y": 2}), EpisodePattern(pattern)
    assert ([path for part in names.parts(own) for path in part.paths], names.strays(own)) == (parts, strays)


def test_among_many_numbered_names_the_first_twelve_propose_the_pattern():
    for count, kept in ((48, 48), (49, 12)):
        paths = _sampled_paths(store({f"v7_{n}": 1 for n in range(count)}), "")
        assert set(paths) == {f"v7_{n}" for n in range(kept)}
    assert [*_sampled_paths(store({"a/" * 6 + "x": 1, "b/" * 7 + "x": 1}), "")] == ["a/" * 6 + "x"]
    assert guess_pattern(store(repeated("log/{1}_{0}", [5, 6])), ()).pattern == "log/{field}_{episode}"
    unlike = {"run0/a": 5, "run0/b": 5, "run1/c": 5, "run1/d": 5}
    assert guess_pattern(store(unlike), ()).lone_pattern is None


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"dones": None}, True),
        ({"dones": np.array(1)}, False),
        ({"rewards": (6, 2)}, False),
        ({"rewards": (6, 1)}, True),
    ],
)
def test_d4rl_has_one_flag_or_reward_a_row_even_if_that_is_damaged(more, expected):
    own = store({"obs": (6, 3), "actions": (6, 2)} | more)
    assert D4RL.matches(own, own.members()) == expected


@pytest.mark.parametrize(("splits", "remarks"), [('{"train": [1]}', 0), ('{"train": [1], "val": [1]}', 1)])
def test_several_splits_of_rlds_are_pointed_out(tmp_path, splits, remarks):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.attrs["rlds_splits"] = splits
    assert len([*RLDS.remarks(open_store(locate(tmp_path / "x.h5"), "hdf5"))]) == remarks


def blank_from(row, shapes):
    return {name: (own.T * (np.arange(len(own)) < row)).T for name, own in filled(shapes).items()}


CAMERAS = {"cam0/K": (3, 3), "cam1/K": (3, 3)}
ALOHA = blank_from(6, {"action": (9, 2), "observations/qpos": (9, 2)})
REPLAY = blank_from(6, {"data/action": (9, 2), "data/state": (9, 2)})
FLAT = blank_from(6, {"actions": (9, 2), "obs": (9, 3), "dones": ends(3, 3, 3)})
DEMOS = repeated("traj_{}/{}", [4, 6], STEPS)


@pytest.mark.parametrize(
    ("shapes", "said", "lengths"),
    [
        (ALOHA, {}, [6]),
        (FLAT, {}, [3, 3]),
        (FLAT, {"layout": "plain"}, [9]),
        (FLAT, {"layout": "plain", "padding": "zeros"}, [6]),
        (FLAT | {"episode_terminals": FLAT["dones"]}, {"padding": "zeros"}, [3, 3]),
        (REPLAY | {"meta/episode_ends": [2, 6]}, {}, [2, 4]),
        (REPLAY | {"meta/episode_ends": [2, 9]}, {}, [2, 7]),
        (DEMOS, {"episode_ends": "every:3"}, [3, 1, 3, 3]),
        (blank_from(3, DEMOS), {"padding": "zeros"}, [3, 3]),
        (blank_from(4, repeated("run{}/{}", [4, 6], STEPS)), {}, [4, 4]),
        (blank_from(4, repeated("traj_{}/{}", [6, 6], STEPS)), {}, [4, 4]),
        (blank_from(4, repeated("traj_{}/{}", [6], STEPS)), {}, [6]),
        (DEMOS | {f"traj_{n}/{x}": 5 - n for n in (0, 1) for x in ("dones", "rewards")}, {}, [5, 4]),
        (repeated("traj_{}/{}", [4, 6], ["obs"]) | repeated("traj_{}/{}", [3, 3]), {}, [4, 6]),
        (repeated("run{}/{}", [4, 5, 6]) | {"run3/seed": np.array(1)}, {}, [4, 5, 6, 0]),
        (
            repeated("run{}/{}", [7, 3], STEPS) | {"run0/dones": ends(3, 4), "run1/dones": ends(3)},
            {},
            [3, 4, 3],
        ),
        (
            repeated("run{}/{}", [7, 3], STEPS) | {"run0/dones": np.arange(7) == 2, "run1/dones": ends(3)},
            {},
            [7, 3],
        ),
        ({"actions": 5, "dones": ends(2, 2, 1)}, {"episode_ends": "dones"}, [2, 2, 1]),
    ],
)
def test_steps_are_counted_alike_in_pieces_of_two(tmp_path, monkeypatch, shapes, said, lengths):
    monkeypatch.setattr(TUNING, "marked_steps", 2)
    path = write_hdf5(tmp_path / "x.h5", filled(shapes), chunks=True)
    assert opened(path, **said).episodes.length.tolist() == lengths


def test_a_broken_episode_is_refused_but_a_broken_field_only_when_it_is_read():
    with pytest.raises(RlstatsError, match="traj_2: it holds None"):
        opened(DEMOS | {"traj_2": None})
    assert opened(DEMOS | {"traj_2/x": None}).fields["x"].problem
    assert not opened(DEMOS | {"traj_0/x": (4, 2), "traj_1/x": (0, 3)}).fields["x"].problem
    assert "(3,), but those of traj_0/x in the data in memory are float64 (2,)" in (
        opened(DEMOS | {"traj_0/x": (4, 2), "traj_1/x": (6, 3)}).fields["x"].problem
    )


def test_an_empty_group_is_an_episode_that_every_choice_keeps(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "x.h5", filled(DEMOS)), "r+") as file:
        file.create_group("traj_2")
    view = rlstats.open(tmp_path / "x.h5").select("1:")
    assert [episode.steps for episode in view] == [6, 0] and "keep_steps" not in view._choice


def test_a_batch_of_parts_is_limited_by_their_number_and_their_bytes(monkeypatch):
    monkeypatch.setattr(TUNING, "listed_parts", 4)
    for cost, sizes in ((0, [4, 1]), (32 << 20, [2, 2, 1])):
        assert [*map(len, listing._batches([Part("", (), cost)] * 5))] == sizes


WALKS = (np.arange(200) % 20 + 1)[:, None] * [1.0, 2] + filled({"x": (200, 2)})["x"] / 100
UNMARKED, MARKED = {"obs": 6, "actions": 6, "rewards": 6}, {"obs": 6, "actions": 6, "dones": ends(2, 4)}


@pytest.mark.parametrize(
    ("word", "files", "layout", "lengths"),
    [
        ("a", [UNMARKED] * 2, "d4rl", [6, 6]),
        ("a", [MARKED, {"obs": 6, "actions": 6, "episode_id": np.arange(6) // 3}], "flat", [2, 4, 3, 3]),
        ("a", [{"actions": 6, "episode_id": np.arange(6) // 3}, {"actions": 4}], "flat", [3, 3, 4]),
        ("episode_", [{"obs": 6, "actions": 6}], "flat", [6]),
        ("a", [{"obs": 6, "actions": 6}], "plain", None),
        ("a", [{"obs": WALKS, "actions": 200}] * 2, "plain", None),
        ("episode_", [{"obs": WALKS, "actions": 200}] * 2, "flat", [200, 200]),
        ("a", [repeated("g{}/{}", [5], STEPS)] * 2, "flat", [5, 5]),
        ("a", [{f"s{n}/{x}": w for n in range(3) for x, w in (("obs", 5), ("reward", ()))}], "plain", None),
    ],
)
def test_files_get_one_layout_together(tmp_path, word, files, layout, lengths):
    dataset = opened(in_files(tmp_path, *files, word=word))
    assert (dataset.layout.name, dataset.episodes.length.tolist() if dataset.has_steps else None) == (
        layout,
        lengths,
    )
    assert dataset.answer("episode_ends") != "none" or dataset.facts["episode_ends"].is_notable


def test_files_of_steps_are_named_by_the_first(tmp_path):
    dataset = opened(in_files(tmp_path, *[{"obs": 5, "actions": 3}] * 2))
    assert (dataset.episode_name(0), dataset.name, dataset.facts["layout"].is_notable) == (
        "a0.npz",
        str(tmp_path),
        True,
    )


def test_a_pattern_is_not_forced_on_a_file_of_another_layout(tmp_path):
    in_files(tmp_path, repeated("run{}/{}", [5, 6]), ALOHA)
    with pytest.raises(RlstatsError, match=r"a1\.npz has the act layout"):
        opened(tmp_path)
    rlstats_here("inspect", tmp_path / "a1.npz", "--layout", "plain", "--save")
    with pytest.raises(RlstatsError, match=r"a1\.npz has the plain layout"):
        opened(tmp_path)


def test_a_question_about_any_file_comes_first_and_then_a_finding(tmp_path):
    whole = filled({"actions": (9, 2), "obs": (9, 3), "dones": ends(9)})
    assert opened(in_files(tmp_path, whole, FLAT)).answer("padding") == "zeros"
    dataset = opened(in_files(tmp_path, whole, FLAT, blank_from(8, whole)))
    assert dataset.answer("padding") is None and dataset.has_episodes and not dataset.has_steps


@pytest.mark.parametrize("large", ["own", "linked"])
def test_a_fingerprint_covers_the_linked_files_too(tmp_path, large):
    own, linked = (
        write_hdf5(tmp_path / n, {"x": np.ones(1 << 17 if n == large else 2)}) for n in ("own", "linked")
    )
    with h5py.File(own, "r+") as file:
        file["y"] = h5py.ExternalLink("linked", "x")
    mark = opened(own, layout="plain", padding="none").sources[0].fingerprint
    assert (mark.size, len(mark.digest), mark.sampled) == (
        own.stat().st_size + linked.stat().st_size,
        32,
        True,
    )


@pytest.mark.parametrize(
    ("groups", "names", "expected"),
    [
        ("lift/g push/g", STEPS, True),
        ("lift/g push/g", "ab", False),
        ("left/g right/g", STEPS, False),
        ("lift/arm push/arm", STEPS, True),
        ("runs/g demos/g", STEPS, True),
        ("runs/arm demos/arm", STEPS, False),
        ("runs/arm_ep demos/arm_ep", STEPS, True),
    ],
)
def test_a_star_stands_for_tasks_only_above_what_could_be_episodes(groups, names, expected):
    own = store({f"{group}0/{name}": (5, 2) for group in groups.split() for name in names})
    pattern = f"*/{groups.rpartition('/')[2]}{{episode}}/{{field}}"
    assert _NumberedNames(pattern, own.arrays(), ()).could_be_episodes() == expected


@pytest.mark.parametrize(
    ("table", "actions", "expected"),
    [([2, 5], 6, True), ([2, 6], 6, False), (np.zeros(0), 1, True), (["a"], 6, False), ([2], (), False)],
)
def test_a_replay_buffer_may_have_rows_after_its_last_episode(table, actions, expected):
    own = store({"meta/episode_ends": table, "action": actions})
    fields = {array.path: array for array in own.arrays()}
    assert listing._has_unlisted_rows(own, fields) == expected
    assert not listing._has_unlisted_rows(own, {"action": fields["action"]})


def test_only_the_episode_after_the_last_flag_is_unfinished_and_a_table_is_never_per_step():
    assert opened(
        {"actions": 6, "dones": np.arange(6) == 2}, episode_ends="dones"
    ).episodes.finished.tolist() == [1, 0]
    assert opened({"actions": 3, "n": [1, 2, 3]}, episode_ends="ends:n").fields["n"].role == "metadata"


@pytest.mark.parametrize(("longer", "final_rows"), [(1, 0), (2, 1)])
def test_a_field_has_final_rows_if_half_its_arrays_do(longer, final_rows):
    shapes = repeated("traj_{}/{}", [5] * 3, STEPS) | {f"traj_{n}/x": 5 + (n < longer) for n in range(3)}
    assert opened(shapes).fields["x"].final_rows == final_rows
    assert opened({"actions": 5, "x": 6}, layout="plain").fields["x"].final_rows == 0


@pytest.mark.parametrize("template", ["run{}/{}", "log/g{}/{}", "{1}_{0}"])
@pytest.mark.parametrize(
    "setting", [{"cam2world": (4, 4)}, {"md5": np.array(3)}, {"cam0/K": (3, 3)}, CAMERAS]
)
def test_a_setting_with_a_digit_in_its_name_is_no_episode(template, setting):
    dataset = opened(repeated(template, range(5, 17), STEPS) | setting)
    assert (dataset.episodes.length.tolist(), set(dataset.fields)) == ([*range(5, 17)], {*STEPS})


@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize(("above", "word"), [("", "run"), ("", "g"), ("data/", "ep_")])
@pytest.mark.parametrize("others", [CAMERAS, {f"lidar{n}/{k}": 3 for n in range(7) for k in "Rt"}])
def test_numbered_groups_of_another_kind_are_no_episodes(caplog, count, above, word, others):
    lengths = [*range(5, 5 + count)]
    others = {above + name: shape for name, shape in others.items()}
    dataset = opened(repeated(above + word + "{}/{}", lengths, STEPS) | others)
    assert (dataset.episodes.length.tolist(), set(dataset.fields)) == (lengths, {*STEPS})
    assert min(others).rpartition("/")[0] in caplog.text


@pytest.mark.parametrize(
    ("more", "pattern"),
    [
        ({"run6/K": (3, 3)}, None),
        ({"run6/rewards": 4}, "run{episode}/{field}"),
        ({"run0/K": (3, 3), "run6/K": (3, 3)}, "run{episode}/{field}"),
        ({f"cam{n}/rgb": (5 + n, 3) for n in range(6)}, "{field}{episode}"),
        ({f"cam{n}/K": (5, 3) for n in range(6)}, "run{episode}/{field}"),
    ],
)
def test_a_group_belongs_to_the_episodes_by_a_role_a_field_or_its_rows_and_its_name_alone_is_a_doubt(
    more, pattern
):
    guess = guess_pattern(store(repeated("run{}/{}", range(5, 11), STEPS) | more), ())
    assert guess.pattern == pattern
    assert pattern or guess.facts["layout"].choices[0] == {"episode_pattern": "run{episode}/{field}"}
