"""Description files: saving, finding, editing and refusing them."""

import json
import os
import shlex

import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_act, write_hdf5
from rlstats import RlstatsError
from rlstats.datasets import description
from rlstats.datasets.description import Description
from rlstats.describe import saved as files
from rlstats.describe.opening import open_dataset
from rlstats.files.places import locate
from servers import WebServer
from support import rlstats_here

ROWS = np.arange(120)


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, cache_home):
    monkeypatch.chdir(tmp_path)


def recording(path="d.h5", **more):
    return write_hdf5(
        path, {"leader": noise(120, 2), "follower": noise(120, 3), "stop": ROWS % 30 == 29} | more
    )


def save(path="d.h5", rule="every:10"):
    roles = ["--role", "leader=action", "--role", "follower=observation"]
    return rlstats_here("inspect", path, *roles, "--episode-ends", rule, "--save")


def edit(change, file="d.h5.rlstats.json"):
    with open(file) as saved:
        document = json.load(saved)
    change(document)
    with open(file, "w", encoding="utf-8-sig") as saved:
        json.dump(document, saved)


def commands(error):
    return [shlex.split(line, comments=True) for line in str(error.value).splitlines()[1:]]


def test_every_command_finds_it():
    recording()
    save()
    assert len(rlstats.open("d.h5")) == rlstats.check("d.h5").episodes == 12
    stats = rlstats.fit("d.h5")
    assert stats.episodes["length"].max == 10
    assert list(rlstats.apply("d.h5", stats, "copy.h5").fields) == ["follower"]
    assert len(rlstats.Loader("d.h5", 1, n_step=1)) == 108
    with rlstats.build_index("d.h5", "i", "uniform") as index:
        assert index.summary()["episodes"] == 12
    # The copy and the index carry the answers themselves.
    edit(lambda document: [document.pop(key) for key in ("fields", "episode_ends")])
    assert rlstats.inspect("copy.h5").episodes == 12
    with rlstats.PriorityIndex.open("i") as index:
        assert "next_follower" in rlstats.Loader(index, n_step=1).sample()


def test_options_take_precedence_and_saving_again_keeps_the_answers():
    recording()
    save()
    assert rlstats.inspect("d.h5", episode_ends="every:20").episodes == 6
    rlstats_here("inspect", "d.h5", "--fps", "30", "--column-names", "leader=pan,tilt", "--save")
    found = rlstats.inspect("d.h5")
    assert (found.episodes, found.description["fps"]) == (12, 30)
    assert rlstats.fit("d.h5")["leader"].names == ("pan", "tilt")


def test_one_kept_elsewhere():
    recording()
    rlstats_here("inspect", "d.h5", "--episode-ends", "every:40", "-o", "kept.json")
    assert rlstats.fit("d.h5", description="kept.json").episodes["length"].rows == 3
    assert rlstats.inspect("d.h5").episodes == 4
    assert "--force" in rlstats_here("inspect", "d.h5", "-o", "kept.json", status=1).stderr
    rlstats_here("inspect", "d.h5", "-o", "d.h5", "--force", status=1)


def test_each_file_keeps_its_own_within_a_folder_and_in_a_list(tmp_path):
    (tmp_path / "all").mkdir()
    for name, rule in (("a", "every:10"), ("b", "every:60")):
        save(recording(f"all/{name}.h5", score=noise(120) + ord(name)), rule)
    assert rlstats.inspect("all").episodes == rlstats.inspect(["all/b.h5", "all/a.h5"]).episodes == 14


def test_a_file_follows_the_description_of_its_folder(tmp_path):
    (tmp_path / "all").mkdir()
    recording("all/a.h5")
    save("all/")
    assert rlstats.inspect("all/a.h5").episodes == 12


def test_an_edit_by_hand_counts_as_stated():
    late = {"observations": noise(120, 3), "actions": noise(120, 2), "rewards": ROWS % 30 * 1.0}
    write_hdf5("d.h5", late | {"terminals": ROWS % 30 == 29, "timeouts": ROWS < 0})
    rlstats_here("inspect", "d.h5", "--save")
    edit(lambda document: document["fields"]["rewards"].update(offset=1))
    assert rlstats.open("d.h5")[1]["rewards"].tolist() == list(range(1, 30))


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda d: d.update(episode_end="stop"), "episode_end is unknown. Did you mean episode_ends"),
        (lambda d: d.update(last_row="final"), "last_row"),
        (lambda d: d.update(fps="fast"), "fps"),
        (lambda d: d.update(time_limit=-3), "time_limit"),
        (lambda d: d.update(time_limit="stpo"), "time_limit"),
        (lambda d: d.update(padding=True), "padding"),
        (lambda d: d.update(terminations=""), "terminations"),
        (lambda d: d.update(layout="flatt"), "layout"),
        (lambda d: d.update(episode_ends="stpo"), "episode_ends"),
        (lambda d: d.update(episode_ends="every:x"), "episode_ends"),
        (lambda d: d.update(terminations="zeros:stpo"), "terminations"),
        (lambda d: d.update(fields=[]), "fields"),
        (lambda d: d["fields"]["leader"].update(role="acton"), "fields.leader.role"),
        (lambda d: d["fields"]["leader"].update(ofset=1), "fields.leader.ofset"),
        (lambda d: d["fields"]["leader"].update(offset=True), "fields.leader.offset"),
        (lambda d: d["fields"]["leader"].update(columns=["x"]), "fields.leader.columns"),
        (lambda d: d["fields"].update(leeder={"role": "action"}), "fields.leeder.role"),
        (lambda d: d.update(version=2), "version"),
    ],
)
def test_a_mistake_is_named_by_its_key(change, key):
    recording()
    save()
    edit(change)
    with pytest.raises(RlstatsError) as error:
        rlstats.fit("d.h5")
    assert key in str(error.value) and "d.h5.rlstats.json" in str(error.value)
    assert error.value.exit_status == 1


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"observations": noise(120, 4)}, "fields.observations.shape"),
        ({"timeouts": ROWS % 15 == 14}, "episode_ends"),
    ],
)
def test_one_that_no_longer_fits_is_refused_until_it_is_saved_again(change, key):
    arrays = {"observations": noise(120, 3), "rewards": noise(120), "terminals": ROWS % 30 == 29}
    write_hdf5("d.h5", arrays)
    rlstats_here("inspect", "d.h5", "--fps", "10", "--save")
    write_hdf5("d.h5", arrays | change)
    with pytest.raises(RlstatsError, match=key) as error:
        rlstats.fit("d.h5")
    rlstats_here(*commands(error)[0][1:])
    assert rlstats.inspect("d.h5").description["fps"] == 10


def test_it_serves_a_dataset_that_grows(tmp_path):
    episodes = make_episodes()
    write_act("arm", episodes[:3])
    rlstats_here("inspect", "arm", "--save")
    write_act("arm", episodes)
    assert len(rlstats.open("arm")) == len(episodes)


def rollouts(lengths):
    walks = [noise(n, 3).cumsum(0) * 0.02 + 5 * number for number, n in enumerate(lengths)]
    return {"observations": np.concatenate(walks), "actions": noise(sum(lengths), 2)}


@pytest.mark.parametrize("lengths", [[40] * 6, [31, 50, 17, 44, 23]])
def test_the_likeliest_answer_to_unmarked_resets_is_the_true_one(lengths):
    write_hdf5("my data.h5", rollouts(lengths))
    assert rlstats.inspect("my data.h5").episodes == 0 and not rlstats.fit("my data.h5").episodes
    with pytest.raises(RlstatsError) as error:
        rlstats.Loader("my data.h5", n_step=1, roles={"actions": "action"})
    assert commands(error)[0][-1] == "--save" and "actions=action" in commands(error)[0]
    rlstats_here(*commands(error)[0][1:])
    assert [episode.steps for episode in rlstats.open("my data.h5")] == lengths
    rlstats.apply("my data.h5", rlstats.fit("my data.h5"), "copy.h5")
    assert [episode.steps for episode in rlstats.open("copy.h5")] == lengths


def test_a_time_limit_that_terminals_leave_unmarked_is_asked_about():
    lengths = [40, 40, 12, 40, 25, 40, 40]
    ends = np.isin(np.arange(sum(lengths)), [91, 156])
    write_hdf5("d.h5", rollouts(lengths) | {"rewards": noise(sum(lengths)), "terminals": ends})
    with pytest.raises(RlstatsError) as error:
        rlstats.fit("d.h5", horizon=4)
    rlstats_here(*commands(error)[0][1:])
    assert [episode.steps for episode in rlstats.open("d.h5")] == lengths


def test_a_mean_never_asks_about_terminations_and_inspect_says_what_is_open():
    write_hdf5("d.h5", rollouts([30] * 4) | {"rewards": noise(120), "dones": ROWS % 30 == 29})
    assert rlstats.fit("d.h5").episodes["length"].rows == 4
    assert len(rlstats.Loader("d.h5", 1, steps={"actions": range(3)})) == 120
    assert "rlstats inspect d.h5 --time-limit 30 --save" in rlstats_here("inspect", "d.h5").stdout
    with pytest.raises(RlstatsError) as error:
        rlstats.Loader("d.h5", n_step=1)
    for command, terminals in zip(commands(error), (0, 4), strict=True):
        rlstats_here(*command[1:])
        assert next(iter(rlstats.Loader("d.h5", 200, n_step=1)))["terminals"].sum() == terminals


def test_data_in_memory_is_asked_about_in_keywords():
    arrays = rollouts([40] * 6)
    with pytest.raises(RlstatsError, match=r"rlstats.open\(data, episode_ends='every:40'\)"):
        len(rlstats.open(arrays))
    assert len(rlstats.open(arrays, episode_ends="every:40")) == 6


def test_the_answers_of_a_fit_do_not_cut_other_data():
    write_hdf5("a.h5", rollouts([40] * 3))
    write_hdf5("b.h5", rollouts([60] * 2) | {"timeouts": ROWS % 60 == 59})
    write_hdf5("c.h5", rollouts([40] * 4))
    stats = rlstats.fit("a.h5", episode_ends="every:40")
    assert [rlstats.check(name, stats=stats).episodes for name in ("a.h5", "b.h5", "c.h5")] == [3, 2, 4]


def test_alohas_encoded_frames_are_bgr_unless_it_is_said_otherwise():
    frames = np.tile(np.frombuffer(b"\xff\xd8\xff\xe0".ljust(90, b"\1"), np.uint8), (9, 1))
    write_hdf5(
        "e.h5", {"action": noise(9, 2), "observations/qpos": noise(9, 2), "observations/images/top": frames}
    )
    for said, order in ((None, "bgr"), ({"observations/images": "rgb"}, "rgb")):
        told = " ".join(rlstats.inspect("e.h5", channel_order=said).assumptions)
        assert f"observations/images/top are in the order {order}" in told


def test_a_command_prints_each_answer_on_a_line_that_runs(tmp_path):
    np.savez(tmp_path / "bare.npz", observations=np.arange(60.0), actions=np.arange(60.0) + 1)
    fit = ["fit", tmp_path / "bare.npz", "--horizon", 5, "-o", tmp_path / "stats.json"]
    asked = rlstats_here(*fit, status=1)
    program, *answer = shlex.split(asked.stderr.splitlines()[-1])
    assert (program, answer[-1]) == ("rlstats", "--save")
    assert rlstats_here(*answer).returncode == rlstats_here(*fit).returncode == 0


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ({"time_limit": 0}, "--time-limit takes"),
        ({"fps": 0}, "--fps"),
        ({"last_row": "final"}, "takes step or final-observation, not 'final'"),
        ({"roles": {"leader": "acton"}}, "takes observation, next-observation, .*, info or metadata, not"),
        ({"padding": "value:"}, "--padding takes"),
        ({"offsets": ["leader"]}, "--offset takes FIELD=VALUE, not 'leader'"),
        ({"offsets": ["leader=2"]}, "--offset takes 0 or 1"),
        ({"column_names": {"leader": ["a", "a"]}}, "--column-names takes"),
        ({"column_names": {"leader": ["a", ""]}}, "--column-names takes"),
    ],
)
def test_a_wrong_answer_is_named_by_its_option(said, message):
    with pytest.raises(RlstatsError, match=message):
        rlstats.inspect(recording(), **said)


def test_answers_may_be_empty_or_of_numpys_types():
    said = {
        "layout": "",
        "time_limit": np.int64(1),
        "fps": 0.5,
        "column_names": {"leader": np.array(["a", "b"])},
    }
    found = rlstats.inspect(recording(), episode_ends="every:1", **said).description
    assert (found["time_limit"], found["fps"], found["fields"]["leader"]["columns"]) == (1, 0.5, ["a", "b"])


def test_an_answer_goes_into_the_file_that_was_named():
    write_hdf5("d.h5", {"obs": noise(9, 3), "actions": noise(9, 2)})
    rlstats.inspect("d.h5", output="kept.json", fps=30)
    (question,) = rlstats.inspect("d.h5", description="kept.json").questions
    rlstats_here(*shlex.split(question.commands[0])[1:])
    found = rlstats.inspect("d.h5", description="kept.json")
    assert (found.episodes, found.description["fps"], rlstats.inspect("d.h5").episodes) == (1, 30, 0)


def test_datasets_that_are_saved_together_each_keep_their_own_answers():
    save(recording("a.h5"), "every:10")
    save(recording("b.h5", score=noise(120)), "every:60")
    assert rlstats.inspect(["a.h5", "b.h5"], fps=5, save=True).saved == (
        "a.h5.rlstats.json",
        "b.h5.rlstats.json",
    )
    found = [rlstats.inspect(name) for name in ("a.h5", "b.h5")]
    assert [(one.episodes, one.description["fps"]) for one in found] == [(12, 5), (2, 5)]


def test_within_a_dataset_force_replaces_a_description_and_nothing_else(tmp_path):
    (tmp_path / "all").mkdir()
    recording("all/d.h5")
    for rule in ("every:10", "every:20"):
        rlstats.inspect("all", output="all/kept.json", episode_ends=rule, force=True)
    assert rlstats.inspect("all", description="all/kept.json").episodes == 6
    (tmp_path / "all/notes.json").write_text("{}")
    with pytest.raises(RlstatsError, match=r"notes\.json"):
        rlstats.inspect("all", output="all/notes.json", force=True)
    assert (tmp_path / "all/notes.json").read_text() == "{}"
    os.truncate("all/kept.json", 1 << 24)  # No description is so large.
    with pytest.raises(RlstatsError, match=r"kept\.json"):
        rlstats.inspect("all", output="all/kept.json", force=True)
    (tmp_path / "all/kept.json").unlink()
    (tmp_path / "all/kept.json/notes").mkdir(parents=True)
    with pytest.raises(RlstatsError, match=r"kept\.json(?!.*[Ii]s a directory)"):
        rlstats.inspect("all", output="all/kept.json", force=True)


def test_data_in_memory_has_no_place_beside_it_to_save_in():
    with pytest.raises(RlstatsError, match="-o FILE"):
        rlstats.inspect(rollouts([9]), save=True)


def test_on_a_web_server_only_a_real_description_counts(tmp_path):
    write_hdf5("d.h5", {"obs": noise(9, 3), "actions": noise(9, 2)})
    (tmp_path / "d.h5.rlstats.json").write_text("<html>Not found</html>")
    with WebServer(tmp_path) as server:
        (question,) = rlstats.inspect(f"{server.url}/d.h5").questions
        assert question.commands[0].endswith("--description d.h5.rlstats.json to each command.")
        (tmp_path / "d.h5.rlstats.json").unlink()
        rlstats.inspect("d.h5", episode_ends="every:3", save=True)
        content = (tmp_path / "d.h5.rlstats.json").read_bytes()
        for size, episodes in ((1 << 20, 3), ((1 << 20) + 1, 0)):
            write_hdf5(f"{size}.h5", {"obs": noise(9, 3), "actions": noise(9, 2)})
            (tmp_path / f"{size}.h5.rlstats.json").write_bytes(content.ljust(size))
            assert rlstats.inspect(f"{server.url}/{size}.h5").episodes == episodes


def test_one_whose_field_is_gone_is_refused():
    rlstats.inspect(recording(score=noise(120)), save=True)
    with pytest.raises(RlstatsError, match=r"fields\.score\.shape is \[\], but the data has no such field"):
        rlstats.inspect(recording())
    assert "score" not in rlstats.inspect("d.h5", output="new.json").description["fields"]


@pytest.mark.parametrize(("saved", "times"), [(None, 0), ({}, 0), ({"fps": 30}, 1)])
def test_an_error_names_the_description_only_if_that_states_something(saved, times):
    write_hdf5("d.h5", {"obs": noise(9, 3), "dones": np.ones(9)})
    if saved is not None:
        rlstats.inspect("d.h5", save=True, **saved)
    write_hdf5("d.h5", {"obs": noise(9, 3), "dones": np.full(9, np.nan)})
    with pytest.raises(RlstatsError, match="NaN") as error:
        rlstats.inspect("d.h5")
    assert str(error.value).count("is read as") == str(error.value).count("d.h5.rlstats.json") == times


def test_an_error_that_names_the_description_or_has_none_is_left_as_it_is():
    for file in ("", "d.json"):
        with (
            pytest.raises(RlstatsError, match=r"^d\.json is odd$"),
            files.naming_the_description(Description({"fps": 1}, file=file), "d.h5"),
        ):
            raise RlstatsError("d.json is odd")


def test_answers_are_spelled_as_a_record_and_as_options():
    said = Description.of("flat", roles={"a": "action", "b": "info"}, fps=30, offsets={"a": 1})
    rest = {"fps": 30, "fields": {"a": {"offset": 1}}}
    assert said.record() == {"layout": "flat", "roles": "a=action\nb=info", "description": rest}
    assert Description.from_record(said.record()) == said
    assert (
        description.as_flags(said.answers)
        == "--layout flat --role a=action --role b=info --fps 30 --offset a=1"
    )


def test_what_was_shown_is_expected_only_under_the_same_answers():
    saved = Description({"fps": 30}, {"layout": "flat"}, "d.json")
    assert [Description({"fps": fps}).over(saved).expected for fps in (30, 10)] == [{"layout": "flat"}, {}]
    unanswered = Description({}, {"layout": "flat"}, "d.json").over(Description({"fps": 30}))
    assert unanswered == Description({"fps": 30}, {}, "d.json")


def test_an_answer_is_saved_elsewhere_if_the_folder_cannot_be_written():
    (command,) = description.commands_for([{"fps": 30}], [locate("absent/d.h5")], Description())
    assert command.startswith("rlstats inspect absent/d.h5 --fps 30 -o d.h5.rlstats.json  #")


def test_an_open_fact_is_written_as_null_and_decides_no_rows():
    path = write_hdf5("d.h5", {"obs": noise(9, 3), "actions": noise(9, 2)})
    written = rlstats.inspect(path).description
    assert written["episode_ends"] is None and [*written["open"]] == ["episode_ends"]
    assert [*written][:3] == ["format", "version", "layout"] and written["terminations"] == "none"
    assert "role" not in rlstats.inspect(path, roles={"act*": "action"}).description["fields"]["actions"]
    with open_dataset(path) as dataset:
        assert files.structure_of(dataset) == {"layout": written["layout"], "padding": "none"}


@pytest.mark.parametrize(
    ("arrays", "said", "shown"),
    [
        ({"dones": ROWS % 30 == 29}, {}, {}),
        ({"episode": ROWS // 30}, {}, {"episode_ends": "ids:episode"}),
        ({"dones": ROWS % 30 == 29}, {"offsets": {"actions": 1}}, {}),
        (
            {"dones": ROWS % 30 == 29, "actions": np.where(ROWS % 30, 1, np.nan)},
            {},
            {"last_row": "final-observation", ("actions", "offset"): 1},
        ),
        (
            {"obs": noise(4, 30, 3).cumsum(1), "actions": noise(4, 30, 2), "rewards": noise(4, 30)},
            {},
            {"layout": "episode-axis"},
        ),
    ],
)
def test_a_copy_carries_what_the_values_showed_and_not_what_names_show(arrays, said, shown):
    path = write_hdf5("d.h5", {"obs": noise(120, 3), "actions": noise(120, 2)} | arrays)
    with open_dataset(path, said=Description.of(**said)) as dataset:
        assert files.shown_about(dataset, 0).answers == shown


@pytest.mark.parametrize(("folder", "name"), [("all", "."), ("all", "./"), ("all/below", "..")])
def test_one_that_is_saved_for_the_working_folder_is_found_again(tmp_path, monkeypatch, folder, name):
    (tmp_path / "all/below").mkdir(parents=True)
    recording("all/d.h5")
    monkeypatch.chdir(folder)
    for rule, episodes in (("every:10", 12), ("every:20", 6)):
        rlstats.inspect(name, episode_ends=rule, save=True)
        assert rlstats.inspect(name).episodes == episodes


def test_what_was_shown_is_expected_only_of_the_very_dataset_that_it_was_saved_for(tmp_path):
    (tmp_path / "all").mkdir()
    file, other, folder = locate(recording("all/d.h5")), locate(recording("e.h5")), locate("all")
    rlstats.inspect("all", save=True)
    choices = [folder], [file], [folder, other]
    found = [files.descriptions_beside(named, [[file], [other]][: len(named)]) for named in choices]
    assert [bool(own[file].expected) for own in found] == [True, False, False]


def test_a_local_file_in_its_place_that_is_no_description_is_refused(tmp_path):
    (tmp_path / "d.h5.rlstats.json").write_text("{}")
    with pytest.raises(RlstatsError, match=r"d\.h5\.rlstats\.json"):
        rlstats.inspect(recording())
