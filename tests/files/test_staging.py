"""An output is absent, the whole old one or the whole new one, on any kind of file system."""

import contextlib
import ctypes
import errno
import os
import shutil
import types

import pytest

from rlstats import RlstatsError
from rlstats.files import staging

KINDS = ["file", "folder", "link"]


def staged(target, force=True, **options):
    return staging.staged(target, lambda path: None, force=force, **options)


def make(path, kind, text):
    if kind == "link":
        make(real := path.with_name("real"), "folder", text)
        path.symlink_to(real)
    else:
        (file := path if kind == "file" else path / text).parent.mkdir(exist_ok=True)
        file.write_text(text)


def text_of(path):
    return " ".join(os.listdir(path)) if path.is_dir() else path.read_text()


def system_answers(monkeypatch, code):
    """Let renameat2 and syncfs fail with this code, or be absent as they are on macOS."""

    def fail(*arguments):
        ctypes.set_errno(code)
        return -1

    library = types.SimpleNamespace(**({"renameat2": fail, "syncfs": fail} if code else {}))
    monkeypatch.setattr(staging.ctypes, "CDLL", lambda name, use_errno: library)


@pytest.mark.parametrize("system", ["Linux", None, errno.EINVAL, errno.EPERM])
def test_any_output_replaces_any_other_and_leaves_nothing_behind(tmp_path, monkeypatch, system):
    if system != "Linux":
        system_answers(monkeypatch, system)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for old, new in [(old, new) for old in (None, *KINDS) for new in KINDS[:2]]:
        (folder := tmp_path / f"{old} to {new}").mkdir()
        if old:
            make(folder / "out", old, "old")
        with staged(folder / "out") as stage:
            make(stage.output, new, "new"), make(stage.output.with_name("side"), "file", "side")
        left = {path.name: text_of(path) for path in folder.iterdir()}
        assert left == {"out": "new", "side": "side"} | ({"real": "old"} if old == "link" else {})


def test_a_failed_rename_keeps_the_old_output(tmp_path, monkeypatch):
    make(tmp_path / "out", "folder", "old")
    system_answers(monkeypatch, errno.EIO)
    with pytest.raises(RlstatsError, match=r"cannot write .*Input/output"), staged(tmp_path / "out") as stage:
        make(stage.output, "folder", "new")
    assert os.listdir(tmp_path) == ["out"] and text_of(tmp_path / "out") == "old"


def test_what_appears_meanwhile_is_not_replaced_without_force(tmp_path):
    with pytest.raises(RlstatsError, match="File exists"), staged(tmp_path / "out", force=False) as stage:
        stage.output.write_text("ours"), (tmp_path / "out").write_text("theirs")
    assert text_of(tmp_path / "out") == "theirs"


@pytest.mark.parametrize("name", ["x" * 255, "統" * 85])
def test_the_longest_name_can_be_written(tmp_path, name):
    with staged(tmp_path / name) as stage:
        stage.output.write_text("new")
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    ("error", "has_checkpoint", "resume", "found"),
    [
        (KeyError, True, True, ["done"]),
        (KeyError, True, False, []),
        (KeyError, False, True, None),
        (TypeError, True, True, None),
    ],
)
def test_work_is_kept_only_if_it_can_be_resumed(tmp_path, error, has_checkpoint, resume, found):
    with pytest.raises(error), staged(tmp_path / "out", keep_on=(KeyError,)) as stage:
        if has_checkpoint:
            (stage.scratch / "done").touch()
        raise error
    assert os.listdir(tmp_path) == ([] if found is None else [".out.rlstats-partial"])
    with staged(tmp_path / "out", resume=resume) as stage:
        assert os.listdir(stage.scratch) == (found or [])
        stage.output.touch()


def test_a_second_run_and_a_link_in_the_way_are_refused(tmp_path):
    with staged(tmp_path / "out") as stage:
        stage.output.write_text("first")
        with pytest.raises(RlstatsError, match="another run"), staged(tmp_path / "out"):
            pass
    make(stage.folder, "link", "new")
    with pytest.raises(RlstatsError, match="is a link"), staged(tmp_path / "out"):
        pass
    assert (text_of(tmp_path / "out"), text_of(tmp_path / "real")) == ("first", "new")


def test_shared_locks_keep_out_only_a_writer_and_know_when_their_file_is_gone(tmp_path):
    (path := tmp_path / "lock").touch()
    readers = [staging.Lock(path, exclusive=False, inherited=False) for _ in range(2)]
    for reader in readers:
        with pytest.raises(BlockingIOError):
            staging.Lock(path, exclusive=True, inherited=False)
        reader.release()
    lock = staging.Lock(path, exclusive=True, inherited=False)
    states = [lock.enforced, lock.is_current(), path.unlink() or lock.is_current()]
    assert [*states, path.touch() or lock.is_current()] == [True, True, False, False]


def test_an_output_may_take_all_the_free_space(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=2_500_000))
    (stage := staging.Stage(tmp_path / "out", tmp_path)).require_space(2_500_000)
    with pytest.raises(RlstatsError, match=r"about 2\.6 MB.* 2\.5 MB"):
        stage.require_space(2_600_000)


def test_every_file_is_flushed_alone_unless_the_file_system_can_be_at_once(tmp_path, monkeypatch):
    flushed = []
    make(tmp_path / "a", "link", "x")
    monkeypatch.setattr(staging, "flush_path", flushed.append)
    monkeypatch.setattr(staging, "_MOST_SINGLE_FLUSHES", 2)
    assert not staging.flushed_at_once(tmp_path, 2)
    system_answers(monkeypatch, errno.ENOSYS)
    staging.flush(tmp_path)
    assert flushed == [f"{tmp_path}/{name}" for name in ("real/x", "real/", "")]
    system_answers(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"):
        staging.flush(tmp_path)


@pytest.mark.parametrize("inherited", [False, True])
def test_a_lock_outlasts_its_release_in_a_forked_process_only_if_it_is_inherited(tmp_path, inherited):
    (path := tmp_path / "lock").touch()
    lock = staging.Lock(path, exclusive=True, inherited=inherited)
    with open(os.dup(lock._descriptor)):  # It shares the lock, as the descriptor of a forked process does.
        lock.release()
        with pytest.raises(BlockingIOError) if inherited else contextlib.nullcontext():
            staging.Lock(path, exclusive=True, inherited=False)


@pytest.mark.parametrize("was_published", [False, True])
def test_an_old_output_that_a_killed_run_had_moved_away_is_put_back(tmp_path, was_published):
    (tmp_path / ".out.rlstats-partial").mkdir()
    make(tmp_path / ".out.rlstats-partial/old", "folder", "old")
    if was_published:
        make(tmp_path / "out", "folder", "new")
    with pytest.raises(KeyError), staged(tmp_path / "out"):
        raise KeyError
    assert {path.name: text_of(path) for path in tmp_path.iterdir()} == {"out": ["old", "new"][was_published]}


def test_an_output_appears_after_its_sidecars_and_in_folders_that_are_made_for_it(tmp_path, monkeypatch):
    real, published = staging._publish, []
    monkeypatch.setattr(staging, "_publish", lambda *words: (published.append(words[1].name), real(*words)))
    with staged(tmp_path / "a/b/out") as stage:
        stage.output.write_text("new"), stage.output.with_name("side").touch()
    assert published == ["side", "out"] and text_of(tmp_path / "a/b/out") == "new"


def test_a_process_that_was_forked_during_a_run_does_not_keep_its_lock(tmp_path):
    lock = staging._lock(stage := staging.Stage(tmp_path / "out", tmp_path / "hidden"))
    with open(os.dup(lock._descriptor)):
        lock.release()
        assert staging._lock(stage).is_current()


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
def test_a_failed_flush_is_an_error_unless_the_file_system_has_none(tmp_path, monkeypatch, code):
    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    refused = (
        pytest.raises(RlstatsError, match="Input/output") if code == errno.EIO else contextlib.nullcontext()
    )
    with refused, staged(tmp_path / "out") as stage:
        stage.output.touch()
    assert os.listdir(tmp_path) == ["out"] * (code == errno.EINVAL)
