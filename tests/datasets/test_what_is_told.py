"""What `inspect` and the warnings say agrees with what is done, and metadata is taken only where it fits."""

import json
import logging
import re

import h5py
import numpy as np
import pytest
import zarr

import rlstats
from builders import make_episodes, write_hdf5, write_robomimic
from rlstats.datasets.description import Description
from rlstats.describe import layouts, purposes
from rlstats.describe.clocks import may_be_clock
from rlstats.describe.opening import open_dataset
from rlstats.describe.summary import warn_about
from rlstats.storage.memory import in_memory

pytestmark = pytest.mark.usefixtures("cache_home")
LAST = np.arange(12) % 4 == 3


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


STEPS = {"obs": noise(12, 3), "actions": noise(12, 2), "dones": LAST}


@pytest.mark.parametrize(
    "choice",
    [
        {},
        {"keys": "obs"},
        {"keys": "actions"},
        {"keys": "*o*s"},
        {"keys": ["obs", "actions"], "exclude": "next_obs"},
        {"keys": ["next_obs", "actions"], "exclude": "obs"},
    ],
    ids=str,
)
def test_inspect_names_the_fields_that_fit_and_apply_take(choice, tmp_path):
    arrays = STEPS | {
        "next_obs": np.roll(STEPS["obs"], -1, 0),
        "notes": np.array([b"a"] * 12),
        "dones": LAST * 1.0,
    }
    path = write_hdf5(tmp_path / "x.h5", arrays)
    fields = rlstats.inspect(path, **choice).fields
    assert {name for name, field in fields.items() if field.fit} == {*rlstats.fit(path, **choice)}
    applied = rlstats.apply(
        path, rlstats.fit(path, keys=["obs", "actions", "dones"]), tmp_path / "y.h5", **choice
    )
    assert {name for name, field in fields.items() if field.apply} == {*applied.fields}


@pytest.mark.parametrize(("odd", "more"), [(0, None), (3, ""), (4, ", and 1 more")])
def test_a_warning_names_up_to_three_episodes_whose_field_has_other_rows(odd, more, caplog):
    episodes = [{"actions": noise(5, 2), "obs": noise(5 - (n < odd), 3)} for n in range(9)]
    rlstats.fit(episodes)
    assert caplog.text.count("has 4 rows, not 5") == min(odd, 3)
    assert (f"not 5{more}. " in caplog.text) if odd else not caplog.text


def test_only_a_field_of_steps_is_warned_of_for_its_type(tmp_path, caplog):
    odd = {
        "spectrum": noise(12) * 1j,
        "filter": noise(2) * 1j,
        "notes": np.array(["a"] * 12, h5py.string_dtype()),
    }
    rlstats.fit(write_hdf5(tmp_path / "x.h5", STEPS | odd))
    assert [name for name in odd if f"passed over {name}" in caplog.text] == ["spectrum"]


def test_damaged_flags_leave_the_terminations_out_of_a_description(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", STEPS, fletcher32=True)
    with h5py.File(path, "r+") as file:
        file["dones"].id.write_direct_chunk((0,), b"\1" * 16)
    found = rlstats.inspect(path, episode_ends="every:4")
    assert found.episodes == 3 and "terminations" not in found.description


@pytest.mark.parametrize(
    ("stored", "rate"), [(20, 20), (0.5, 0.5), (0, None), (np.inf, None), ("fast", None)]
)
def test_robomimics_rate_counts_if_it_is_a_positive_number(tmp_path, stored, rate):
    path = write_robomimic(tmp_path / "x.h5", make_episodes([3]))
    with h5py.File(path, "r+") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": stored}})
    assert rlstats.inspect(path).description.get("fps") == rate
    with open_dataset(path) as dataset:
        assert purposes.rate_of(dataset, 0) == rate


@pytest.mark.parametrize(
    ("extras", "text"),
    [
        ({"operator": "ann", "task": 3, "prompt": np.array("lift")}, "lift"),
        ({"problem_info": json.dumps({"language_instruction": '"pour"'})}, "pour"),
        ({"ep_meta": "{", "task": np.array(["a", "b"])}, ""),
    ],
)
def test_the_instruction_among_an_episodes_extras(extras, text):
    assert purposes.instruction_in(extras) == text


def test_only_one_text_a_step_is_an_instruction_and_only_numbers_are_a_discount():
    texts = {
        "instruction": np.full((12, 2), "a"),
        "prompt": np.arange(12.5, 0.5, -1),
        "task": np.full(12, "a"),
        "language_instruction": [None] * 12,
    }
    arrays = STEPS | texts | {"discount": np.full(12, "a"), "discounts": np.ones(12), "language_task": ["a"]}
    with open_dataset(in_memory(arrays)) as dataset:
        assert purposes.instruction_field(dataset).name == "task"
        assert [name for name, field in dataset.fields.items() if purposes.is_a_discount(field)] == [
            "discounts"
        ]


@pytest.mark.parametrize(
    ("more", "said", "always", "flags"),
    [
        ({"n": [4, 8]}, {"episode_ends": "lengths:n"}, {"n"}, {"dones"}),
        ({"n": 8}, {"padding": "lengths:n"}, {"n"}, {"dones"}),
        (
            {"x": LAST, "step_type": np.arange(12) % 4},
            {"episode_ends": "x"},
            set(),
            {"dones", "x", "step_type"},
        ),
        ({"episode_lengths": [6, 6]}, {}, set(), {"dones"}),
        ({"index": np.arange(12)}, {}, set(), {"dones"}),
        ({"compress_len": np.ones((1, 12))}, {"layout": "act"}, set(), {"dones", "compress_len"}),
    ],
)
def test_the_fields_that_another_arrangement_would_make_false(more, said, always, flags):
    with open_dataset(in_memory(STEPS | more), said=Description.of(**said)) as dataset:
        assert purposes.structural_fields(dataset, with_flags=False) == always
        assert purposes.structural_fields(dataset, with_flags=True) == always | flags


def test_a_field_without_a_name_of_its_own_is_called_after_its_purpose():
    with open_dataset(in_memory(STEPS)) as dataset:
        obs, actions = dataset.fields["obs"], dataset.fields["actions"]
    for cameras, key in (([], "state"), ([obs], "image")):
        found = purposes.purposes([obs, actions], cameras).values()
        assert [(one.key, one.is_camera) for one in found] == [(key, bool(cameras)), ("action", False)]
    roles = [purposes.expected_role(layouts.named("act"), name) for name in ("base_action", "rewards", "x")]
    assert roles == ["action", "reward", "info"]


def test_lerobots_metadata_gives_the_rate_and_the_names_that_are_not_stated(tmp_path):
    source = rlstats.open(STEPS, column_names={"actions": ["pan", "tilt"]}, time_limit="none")
    rlstats.copy(source, root := tmp_path / "arm", to="lerobot", fps=20, task="Wave")
    found = rlstats.inspect(root).description
    assert (found["fps"], found["fields"]["action"]["columns"]) == (20, ["pan", "tilt"])


def test_inspect_gives_its_reasons_and_says_where_storage_varies(tmp_path):
    for name, options in (("a", {}), ("b", {"compression": "gzip"})):
        write_hdf5(tmp_path / f"{name}.h5", STEPS, **options)
    fields = rlstats.inspect(tmp_path, keys="obs").fields
    assert [fields[name].fit_reason for name in ("obs", "actions")] == ["named", "not named"]
    assert fields["obs"].storage == rlstats.inspect(tmp_path / "a.h5").fields["obs"].storage + " (varies)"


def test_inspect_names_a_late_field_and_up_to_four_that_are_not_fitted():
    arrays = STEPS | {name: noise(2) for name in "abcde"} | {"notes": np.array(["a", "b"])}
    told = rlstats.inspect(arrays, offsets={"actions": 1}).assumptions
    assert "actions is stored one row late, as stated" in told
    assert [text.partition(":")[0] for text in told if "not fitted" in text] == ["a, b, c, d and 1 more"]


def test_a_question_about_one_of_several_datasets_is_shown(tmp_path):
    paths = [
        write_hdf5(tmp_path / f"{n}.h5", STEPS | {"dones": np.isin(np.arange(12), own)})
        for n, own in enumerate(([2, 11], [5, 11]))
    ]
    assert [question.key for question in rlstats.inspect(paths).questions] == ["time_limit"]


def test_a_warning_names_up_to_three_episodes_that_lack_a_field(caplog):
    rlstats.fit(
        [{"actions": noise(5 + n, 2)} | ({"obs": noise(5 + n, 3)} if n > 3 else {}) for n in range(9)]
    )
    (warning,) = caplog.messages
    assert re.fullmatch(r"obs is missing from episode_0 .*episode_2 [^,]* and 1 more", warning)


def test_only_a_file_with_the_same_content_is_warned_of_as_a_copy(tmp_path, caplog):
    for name, shift in (("a", 0), ("b", 1), ("c", 0)):
        write_hdf5(tmp_path / f"{name}.h5", STEPS | {"obs": STEPS["obs"] + shift})
    rlstats.fit(tmp_path)
    assert [re.findall(r"(\w)\.h5", text) for text in caplog.messages] == [["c", "a"]]


def test_an_unreadable_field_is_warned_of_only_if_it_is_passed_over_and_has_steps(caplog):
    episodes = [
        {
            "actions": noise(9, 2),
            "obs": noise(9, n),
            "sim": noise(9, n),
            "gains": noise(2, n),
            "notes": [None] * 9,
        }
        for n in (3, 4)
    ]
    rlstats.fit(episodes, keys="actions")
    assert [name for name in episodes[0] if f"/{name}" in caplog.text] == ["sim", "notes"]


def test_the_main_observation_is_the_only_one_that_is_neither_a_camera_nor_text():
    arrays = {"obs/arm": noise(12, 3), "obs/top": noise(12, 4), "obs/words": np.full(12, "a")}
    with open_dataset(in_memory(arrays)) as dataset:
        found = purposes.purposes([*dataset.fields.values()], [dataset.fields["obs/top"]])
    assert [name for name, purpose in found.items() if purpose.is_main] == ["obs/arm"]


def test_a_clock_is_one_number_a_step_that_is_named_so_and_is_no_action():
    arrays = STEPS | {
        "timestamp": noise(12),
        "stamps": noise(12, 2),
        "actions/step": noise(12),
        "x": noise(12),
    }
    del arrays["actions"]
    with open_dataset(in_memory(arrays)) as dataset:
        assert [name for name, field in dataset.fields.items() if may_be_clock(field)] == ["timestamp"]


def test_a_description_says_why_a_field_has_its_role_and_credits_no_metadata_with_stated_names():
    found = rlstats.inspect(
        {"robot_obs": noise(12, 3), "actions": noise(12, 2)}, column_names={"act*": "a,b"}
    )
    why = "has the role observation by its name"
    assert {key: own[1] for key, own in found.description["evidence"].items() if "fields" in key} == {
        "fields.robot_obs.role": why,
        "fields.actions.role": "by its name and rows",
        "fields.act*.columns": "you said so",
    }
    assert f"robot_obs: {why}" in found.assumptions


@pytest.mark.parametrize(
    ("arrays", "said", "told"),
    [
        (STEPS | {"gains": noise(2)}, {}, []),
        (STEPS, {"last_row": "final-observation"}, []),
        (STEPS | {"t": np.arange(12) % 4, "dones": np.arange(12) == 11}, {}, ["restarts:t"]),
        ({"obs": noise(12, 3)}, {}, []),
        ({"actions": noise(12, 2)}, {}, ["no known episodes"]),
        (STEPS | {"obs": noise(10, 3)}, {"episode_ends": "shuffled"}, []),
    ],
)
def test_commands_tell_only_what_was_found_to_differ_from_a_plain_reading(arrays, said, told, caplog):
    caplog.set_level(logging.INFO, "rlstats")
    with open_dataset(in_memory(arrays), said=Description.of(**said)) as dataset:
        warn_about(dataset, [*dataset.fields.values()])
    assert all(words in text for words, text in zip(told, caplog.messages, strict=True))


@pytest.mark.parametrize(("demos", "rows"), [(1, 300), (3, 4)])
def test_one_lost_chunk_among_many_is_named_by_its_array_and_row(tmp_path, monkeypatch, demos, rows):
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *box: reads.append(box) or read(*box))
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        for n in range(demos):
            array = file.create_dataset(f"data/demo_{n}/actions", (rows, 2), "f4", chunks=(1, 2))
            array[:2], array[2 + (n == demos - 1) :] = 1, 2
    with pytest.raises(rlstats.RlstatsError, match=rf"data/demo_{demos - 1}/actions of .* first at row 2\."):
        rlstats.fit(path)
    assert len(reads) < 20


def test_a_store_that_is_one_array_is_named_by_its_field_where_it_lacks_a_chunk(tmp_path):
    zarr.create_array(path := tmp_path / "x.zarr", shape=(4, 2), chunks=(2, 2), dtype="f4")[:2] = 1
    with pytest.raises(rlstats.RlstatsError, match=r": data of .* lacks chunks, first at row 2\."):
        rlstats.fit(path)
