"""What a run records for the next one, and what it finds out before and after it writes."""

import shutil

import pytest

import rlstats
from builders import write_hdf5
from pipelines.apply.copies import noise
from pipelines.apply.test_rules import HALVED, STEPS
from rlstats import RlstatsError
from rlstats.copying import steps
from rlstats.datasets.description import Description
from rlstats.describe.opening import open_dataset
from rlstats.files.staging import Stage
from rlstats.parallel.job import Job
from rlstats.tuning import TUNING
from rlstats.writers.publishing import guard_for


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "CHECKPOINT_SECONDS", 1e9)
    stage = Stage(tmp_path / "out", tmp_path / "stage")
    for folder in (stage.scratch, stage.output.parent):
        folder.mkdir(parents=True)
    return stage


def squares(journal, step):
    """Return the items that had to be done."""
    done = []

    def work(item):
        journal._tick()
        done.append(item)
        return item**2

    assert journal.run(step, "", [1] * 3, work) == [0, 1, 4]
    return done


def test_a_run_repeats_only_the_work_whose_entry_is_not_whole(stage):
    first = steps.Journal(stage, {}, Job())
    assert (first.is_resumed, squares(first, "a"), squares(first, "b")) == (False, [0, 1, 2], [0, 1, 2])
    (file,) = stage.scratch.glob("done-*")
    assert file.read_text().count("\n") == 2
    file.write_bytes(file.read_bytes()[:-3])
    second = steps.Journal(stage, {}, Job())
    assert (second.is_resumed, squares(second, "a"), squares(second, "b")) == (True, [], [0, 1, 2])


def test_work_whose_flush_failed_once_is_never_recorded(stage):
    journal = steps.Journal(stage, {}, Job())

    def work(item):
        if item:
            journal.unflushed.add(stage.folder / "lost")
            journal._checkpoint()

    with pytest.raises(FileNotFoundError):
        journal.run("a", "", [1, 1], work)
    assert not steps.Journal(stage, {}, Job()).is_resumed


def test_a_changed_input_is_named_in_place_of_the_fault_that_it_causes(tmp_path):
    source, job = write_hdf5(tmp_path / "in.h5", STEPS), Job()
    with (
        open_dataset(source, job, Description()) as dataset,
        pytest.raises(RlstatsError, match=r"in\.h5"),
        steps.journaled(dataset, guard_for(tmp_path / "out", [source], False), job, False, 0, list),
    ):
        source.write_bytes(source.read_bytes() + b"more")
        raise RlstatsError("a consequence")


def test_a_full_disk_is_refused_with_the_size_of_the_stores_and_the_other_files(tmp_path, monkeypatch):
    (source := tmp_path / "in").mkdir()
    write_hdf5(source / "a.h5", STEPS | {"states": noise(6, 12_500)})
    (source / "notes.txt").write_text("x" * 200_000)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=250_000))
    with pytest.raises(RlstatsError, match=r"about 0\.5 MB"):
        rlstats.apply(source, None, tmp_path / "out", **HALVED)
    with pytest.raises(RlstatsError, match=r"about 0\.3 MB"):
        rlstats.copy(source, tmp_path / "out")


def test_a_store_at_the_limit_of_the_small_ones_is_written_once(tmp_path, monkeypatch):
    run = steps.Steps.run

    def at_the_limit(self, others):
        monkeypatch.setattr(TUNING, "least_write_bytes", self._weights[0])
        run(self, others)

    monkeypatch.setattr(steps.Steps, "run", at_the_limit)
    result = rlstats.apply(write_hdf5(tmp_path / "in.h5", STEPS), None, tmp_path / "out.h5", clip=2, **HALVED)
    assert result.fields["rewards"].clipped == 2
