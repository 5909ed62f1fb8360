"""An update gives what a fresh fit gives, or says why it cannot."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import rlstats
from builders import flat_arrays, make_episodes, write_d4rl, write_hdf5
from rlstats import RlstatsError
from rlstats.files.places import locate
from rlstats.parallel.job import Job
from rlstats.scan.measure import FitTask, Scan
from rlstats.scan.options import FitOptions
from rlstats.scan.update import opened_with_counted
from robots import numbers_of, write_robot


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return rlstats.fit(write_hdf5(tmp_path_factory.mktemp("earlier") / "a.h5", {"x": [1.0, 2]}))


@pytest.mark.parametrize(
    ("recorded", "options", "message"),
    [
        ({"sources": ()}, {}, "does not say which files it counted"),
        ({}, {"episodes": "0:1"}, "does not go with --episodes"),
        ({"selection": {"hold_out": 0.5}}, {}, "does not go with --hold-out"),
        ({}, {"shard": "0/2"}, "--shard does not go with --update"),
        ({"selection": {"transform": "dict"}}, {}, "--transform unset against dict"),
        ({}, {"trim_idle": True}, "--trim-idle set against unset"),
        ({"selection": {"newer": 1}}, {}, "cannot follow .*newer"),
        ({"selection": {"per": "row"}}, {}, "cannot follow .*'row'"),
    ],
)
def test_an_update_that_cannot_follow_the_earlier_fit_is_refused(earlier, recorded, options, message):
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(earlier.sources[0].path, update=replace(earlier, **recorded), **options)


def test_an_update_takes_the_same_transform_again(tmp_path):
    a, b = write_hdf5(tmp_path / "a.h5", {"x": [1.0, 2]}), write_hdf5(tmp_path / "b.h5", {"x": [6.0]})
    assert rlstats.fit(b, update=rlstats.fit(a, transform=dict), transform=dict)["x"].mean == 3


def test_new_files_that_do_not_go_with_the_counted_ones_are_refused(earlier, tmp_path):
    with pytest.raises(RlstatsError, match=r"cannot be read together .* The cause: .*layout"):
        rlstats.fit(write_robot(tmp_path / "robot", make_episodes([2])), update=earlier)


def test_a_new_file_with_the_name_of_one_that_is_gone_is_refused(earlier, tmp_path):
    gone = replace(earlier, sources=(earlier.sources[0]._replace(path=str(tmp_path / "gone/a.h5")),))
    with pytest.raises(RlstatsError, match=r"a\.h5 may be a copy of .*gone/a\.h5"):
        rlstats.fit(write_hdf5(tmp_path / "a.h5", {"x": [5.0]}), update=gone)


@pytest.mark.parametrize(
    ("new", "options", "reason"),
    [
        ("a.h5", {"group_by": "episode"}, "change the numbers of the episodes"),
        ("c.h5", {"group_by": "episode"}, None),
        ("a.h5", {}, None),
        ("c.h5", {"keys": ["actions", "scale"]}, "a fitted field is not per step"),
        (None, {"keys": ["actions", "scale"]}, None),
    ],
)
def test_everything_is_counted_again_only_for_a_reason(tmp_path, caplog, new, options, reason):
    def write(name, seed):
        write_hdf5(tmp_path / name, flat_arrays(make_episodes([2, 3], seed)) | {"scale": [seed, 2.0, 3.0]})

    write("b.h5", 0)
    before = rlstats.fit(tmp_path, **options)
    if new:
        write(new, 1)
    found, fresh = rlstats.fit(tmp_path, update=before), rlstats.fit(tmp_path, **options)
    assert reason in caplog.text if reason else "again" not in caplog.text
    assert list(found.groups) == list(fresh.groups)
    for group in (None, *fresh.groups):
        for name, field in fresh.group(group).items():
            np.testing.assert_allclose(found.group(group)[name].mean, field.mean, 1e-12)


def test_a_dataset_that_was_renamed_gives_its_group_the_new_name(tmp_path, caplog):
    before = rlstats.fit(write_hdf5(tmp_path / "a.h5", {"x": [1.0]}), group_by="dataset")
    assert list(rlstats.fit((tmp_path / "a.h5").rename(tmp_path / "b.h5"), update=before).groups) == ["b"]
    assert "the group a is now called b" in caplog.text


def test_a_small_file_that_moved_is_not_counted_again(tmp_path, caplog):
    before = rlstats.fit(write_hdf5(tmp_path / "a.h5", {"x": [1.0]}))
    stats = rlstats.fit((tmp_path / "a.h5").rename(tmp_path / "b.h5"), update=before)
    assert ([source.path for source in stats.sources], caplog.text) == ([str(tmp_path / "b.h5")], "")


@pytest.mark.parametrize("name", ["a.h5", "copy.h5"])
def test_a_file_that_is_gone_is_not_taken_for_its_twin_that_stayed(earlier, tmp_path, name):
    sources = (earlier.sources[0]._replace(path=str(tmp_path / name)), *earlier.sources)
    assert rlstats.fit(sources[1].path, update=replace(earlier, sources=sources)).sources == sources


def test_first_rows_that_are_all_equal_do_not_show_that_a_dataset_grew(tmp_path):
    def resting(name, episodes):
        still = [episode | {"actions": np.zeros_like(episode["actions"])} for episode in episodes]
        return write_robot(tmp_path / name, still)

    before = rlstats.fit(resting("old", make_episodes([4])), keys="action")
    shutil.rmtree(tmp_path / "old")
    assert rlstats.fit(resting("new", make_episodes([3, 2], 1)), update=before)["action"].rows == 4 + 5


def test_files_of_a_folder_stay_in_its_group_or_the_update_stops(tmp_path):
    (folder := tmp_path / "data").mkdir()
    a = write_hdf5(folder / "a.h5", {"x": [1.0]})
    before = rlstats.fit(folder, group_by="dataset")
    stats = rlstats.fit(write_hdf5(tmp_path / "b.h5", {"x": [3.0]}), update=before)
    assert {name: group["x"].mean for name, group in stats.groups.items()} == {"data": 1, "b": 3}
    write_hdf5(a, {"x": [2.0]})
    with pytest.raises(RlstatsError, match=r"must be counted again, .*do not hold .*a\.h5"):
        rlstats.fit(tmp_path / "b.h5", update=before)


@pytest.mark.parametrize(
    ("layout", "is_gone", "read_as"),
    [("plain", True, "plain"), ("plain", False, "d4rl"), ("minari", True, "d4rl")],
)
def test_new_files_take_the_guessed_layout_of_those_that_are_gone(tmp_path, layout, is_gone, read_as):
    old, new = (write_d4rl(tmp_path / f"{seed}.h5", make_episodes([2, 3], seed)) for seed in range(2))
    before = replace(rlstats.fit(old), origin={"layout": layout})
    if is_gone:
        old.unlink()
    with opened_with_counted(before, FitTask([locate(new)], FitOptions()), Job()) as (dataset, _):
        assert (dataset.layout.name, len(dataset.sources)) == (read_as, 2 - is_gone)


def test_constants_of_new_files_are_added_to_those_of_files_that_are_gone(tmp_path, caplog):
    def write(seed):
        arrays = flat_arrays(make_episodes([2, 3], seed)) | {"scale": [seed, 2.0, 3.0]}
        return write_hdf5(tmp_path / f"{seed}.h5", arrays)

    before = rlstats.fit(list(map(write, range(4))), keys=["actions", "scale"])
    for path in tmp_path.iterdir():
        path.unlink()
    assert rlstats.fit(write(4), update=before)["scale"].rows == 15
    assert "2.h5 and 1 more: not among the files" in caplog.text


def test_a_dataset_that_an_older_file_counted_is_not_taken_for_one_that_grew(tmp_path):
    before = rlstats.fit(write_robot(tmp_path / "old", make_episodes([2])), keys="action")
    before = replace(before, sources=(before.sources[0]._replace(extent=None),))
    shutil.rmtree(tmp_path / "old")
    assert (
        rlstats.fit(write_robot(tmp_path / "new", make_episodes([3], 1)), update=before)["action"].rows == 5
    )


GROWN = make_episodes([9, 2, 7])


@pytest.mark.parametrize(
    ("episodes", "stays", "total"),
    [
        (GROWN, False, 3),
        (GROWN, True, None),
        (make_episodes([9, 2, 7], seed=1), False, 5),
        ([GROWN[0], GROWN[1] | {"rewards": -GROWN[1]["rewards"]}], False, None),
    ],
)
def test_only_a_longer_dataset_that_begins_alike_replaces_one_that_is_gone(tmp_path, episodes, stays, total):
    before = rlstats.fit(write_robot(tmp_path / "old", GROWN[:2]), keys="action")
    if not stays:
        shutil.rmtree(tmp_path / "old")
    new = write_robot(tmp_path / "new", episodes)
    if total:
        assert rlstats.fit(new, update=before).episodes["length"].rows == total
    else:
        with pytest.raises(RlstatsError, match="would count twice"):
            rlstats.fit(new, update=before)


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """A dataset, and the output of its first shard of one, which was stopped after its last checkpoint."""
    path, run = write_d4rl(tmp_path / "x.h5", make_episodes([2, 3])), Scan.run

    def stopped(scan, job):
        run(scan, job)
        scan._save("rank-0")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Scan, "run", stopped)
        rlstats.fit(path, output=tmp_path / "s.json", quantiles=[0.5])
    return path, {"output": tmp_path / "s.json", "quantiles": [0.5], "resume": True}


def test_a_resumed_fit_needs_its_options_and_gives_the_same_numbers(interrupted, caplog):
    path, options = interrupted
    for other in ({"gamma": 0.5}, {"shard": "0/2"}):
        with pytest.raises(RlstatsError, match="cannot resume"):
            rlstats.fit(path, **options | other)
    with caplog.at_level("INFO", "rlstats"):
        assert numbers_of(rlstats.fit(path, **options)) == numbers_of(rlstats.fit(path, quantiles=[0.5]))
    assert "resuming: 5 of 5 blocks" in caplog.text and "again" not in caplog.text


@pytest.mark.parametrize(
    ("old", "new"), [('"layout": "d4rl"', '"layout": "plain"'), ('"plan": "', '"plan": "0')]
)
def test_a_checkpoint_of_another_reading_or_plan_is_not_resumed(interrupted, tmp_path, caplog, old, new):
    path, options = interrupted
    (checkpoint,) = tmp_path.rglob("*.checkpoint")
    checkpoint.write_text(checkpoint.read_text().replace(old, new))
    assert rlstats.fit(path, **options)["actions"].rows == 5
    assert "counting everything again" in caplog.text
