"""No edit, however it is saved and wherever it falls, leaves a result that describes the data as it was."""

import json
import os
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

import rlstats
from builders import joined, make_episodes, write_hdf5
from cameras.footage import TOP, read_video, scene, video_of, write_filmed, write_video
from rlstats import PriorityIndex, RlstatsError
from rlstats.files.fingerprints import fingerprint
from rlstats.files.places import locate
from rlstats.index.files import read_header
from rlstats.scan.measure import Scan
from rlstats.tuning import TUNING
from robots import assert_describes, write_robot

ROWS, UNSAMPLED = 44_000, 2000


def write_large(path, seed=0):
    """Too large to be fingerprinted whole."""
    values = np.random.default_rng(seed).normal(size=(3, ROWS))
    arrays = dict(zip(("observations", "actions", "rewards"), values, strict=True))
    path.parent.mkdir(exist_ok=True)
    return write_hdf5(path, arrays | {"terminals": np.arange(ROWS) % 1000 == 999})


def in_place(path, key="rewards"):
    """Change one value that no sample of the fingerprint covers."""
    digest = fingerprint([locate(path)]).digest
    for row in range(UNSAMPLED, ROWS, 1000):
        with h5py.File(path, "r+") as file:
            old, file[key][row] = file[key][row], 5000
        if fingerprint([locate(path)]).digest == digest:
            return
        with h5py.File(path, "r+") as file:
            file[key][row] = old
    raise AssertionError("every row is sampled")


def by_rename(path, key="rewards"):
    draft = shutil.copy(path, path.with_name(".draft"))
    in_place(draft, key)
    os.replace(draft, path)


def with_its_time_set_back(path, key="rewards"):
    before = path.stat()
    in_place(path, key)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


each_edit = pytest.mark.parametrize("edit", [in_place, by_rename, with_its_time_set_back])


def mean_reward(*paths):
    values = []
    for path in paths:
        with h5py.File(path) as file:
            values.append(file["rewards"][:])
    return pytest.approx(np.mean(values), rel=1e-9)


def set_split(root, episodes):
    info = json.loads((root / "meta/info.json").read_text())
    (root / "meta/info.json").write_text(json.dumps(info | {"splits": {"train": episodes}}))


@pytest.mark.parametrize(
    ("edit", "named"), [(in_place, "copy"), (by_rename, "new file"), (with_its_time_set_back, "folder")]
)
def test_update_counts_an_edited_file_again(tmp_path, edit, named):
    folder = write_large(tmp_path / "data/a.h5").parent
    earlier = rlstats.fit(folder)
    folder = shutil.copytree(folder, tmp_path / "copy") if named == "copy" else folder
    edit(folder / "a.h5")
    new = write_large(folder / "b.h5", 1)
    stats = rlstats.fit(new if named == "new file" else folder, update=earlier)
    assert stats["rewards"].mean == mean_reward(folder / "a.h5", new)
    assert len(stats.sources) == 2


def test_update_knows_a_small_edited_file_in_a_moved_folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, values in {"a.h5": [1.0, 2], "b.h5": [3.0, 4]}.items():
        write_hdf5(folder / name, {"x": values})
    earlier, copy = rlstats.fit(folder), shutil.copytree(folder, tmp_path / "copy")
    write_hdf5(copy / "a.h5", {"x": [6.0, 7]})
    assert rlstats.fit(copy, update=earlier)["x"].mean == 5


def test_update_keeps_files_that_are_gone_until_it_must_count_again(tmp_path, caplog):
    a, b = write_large(tmp_path / "a.h5"), write_large(tmp_path / "b.h5", 1)
    earlier = rlstats.fit(tmp_path)
    expected = mean_reward(a, b, write_large(tmp_path / "c.h5", 2))
    a.unlink()
    assert rlstats.fit(tmp_path, update=earlier)["rewards"].mean == expected
    assert "a.h5: not among the files, and still counted" in caplog.text and "again" not in caplog.text
    in_place(b)
    with pytest.raises(RlstatsError, match=r"b\.h5 has been written to.*do not hold .*a\.h5"):
        rlstats.fit(tmp_path, update=earlier)


@pytest.mark.parametrize("origin", [{}, {"description": {"padding": "other"}}])
def test_update_counts_again_what_was_read_in_another_way(tmp_path, caplog, origin):
    right = rlstats.fit(write_hdf5(tmp_path / "a.h5", {"x": [1.0, 2]}))
    wrong = rlstats.fit(write_hdf5(tmp_path / ".other.h5", {"x": [50.0]}))
    earlier = replace(right, fields=wrong.fields, origin={"layout": "plain"} | origin)
    assert rlstats.fit(tmp_path / "a.h5", update=earlier)["x"].mean == 1.5
    assert rlstats.fit(write_hdf5(tmp_path / "b.h5", {"x": [6.0]}), update=earlier)["x"].mean == 3
    assert "counting everything again, since" in caplog.text


def test_a_replaced_video_matters_if_it_was_fitted(tmp_path, caplog):
    root = write_filmed(tmp_path / "data", [scene(4)])
    numbers, frames = rlstats.fit(root), rlstats.fit(root, images=True)
    assert rlstats.fit(root, image_stride=2).sources == frames.sources != numbers.sources
    write_video(video_of(root, 0), scene(4) // 4)
    rlstats.fit(root, update=numbers)
    assert "again" not in caplog.text
    due = np.mean(read_video(video_of(root, 0)), (0, 1, 2))
    np.testing.assert_allclose(rlstats.fit(root, update=frames)[TOP].mean, due)


def test_a_changed_split_is_seen_by_update_merge_and_an_index(tmp_path):
    episodes = make_episodes([5] * 6)
    root = write_robot(tmp_path / "data", episodes, splits={"train": "0:3"})
    earlier, first = rlstats.fit(root, split="train"), rlstats.fit(root, split="train", shard="0/2")
    rlstats.build_index(root, tmp_path / "index", "uniform", split="train").close()
    set_split(root, "3:6")
    assert_describes(rlstats.fit(root, update=earlier)["action"], joined(episodes[3:], "actions"))
    with pytest.raises(RlstatsError, match="different episodes for the split"):
        rlstats.merge([first, rlstats.fit(root, split="train", shard="1/2")])
    with pytest.raises(RlstatsError, match="its split train now holds other episodes"):
        PriorityIndex.open(tmp_path / "index", dataset=root)


@each_edit
def test_resume_starts_afresh_after_an_edit(tmp_path, monkeypatch, caplog, edit):
    path, output, run = write_large(tmp_path / "a.h5"), tmp_path / "s.json", Scan.run

    def interrupted(scan, job):
        run(scan, job)
        scan._save("rank-0")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Scan, "run", interrupted)
        rlstats.fit(path, output=output)
    edit(path)
    assert rlstats.fit(path, output=output, resume=True)["rewards"].mean == mean_reward(path)
    assert "counting everything again" in caplog.text


@pytest.mark.parametrize(
    ("edit", "checksum_bytes"),
    [(by_rename, 0), (with_its_time_set_back, 0), (with_its_time_set_back, 1 << 30)],
)
def test_shards_of_copies_merge_and_shards_across_an_edit_do_not(tmp_path, monkeypatch, edit, checksum_bytes):
    monkeypatch.setattr(TUNING, "checksum_up_to_bytes", checksum_bytes)
    path = write_large(tmp_path / "a.h5")
    copy = (shutil.copy if checksum_bytes else shutil.copy2)(path, tmp_path / "b.h5")
    shards = [rlstats.fit(path, shard="0/2"), rlstats.fit(copy, shard="1/2")]
    copy.unlink()
    assert rlstats.merge(shards)["rewards"].mean == mean_reward(path)
    edit(path)
    with pytest.raises(RlstatsError, match="saw different versions"):
        rlstats.merge([shards[0], rlstats.fit(path, shard="1/2")])


@pytest.mark.parametrize(
    ("edit", "by", "key"),
    [
        (with_its_time_set_back, "return", "rewards"),
        (by_rename, "rank:actions", "actions"),
        (in_place, "aw", "observations"),
    ],
)
def test_an_index_follows_a_copy_and_refuses_an_edit(tmp_path, edit, by, key):
    path, index = write_large(tmp_path / "a.h5"), tmp_path / "index"
    rlstats.build_index(path, index, by).close()
    copy = shutil.copy(path, tmp_path / "b.h5")
    with PriorityIndex.open(index, dataset=copy) as opened:
        assert len(opened) == ROWS
    for edited in (path, copy):
        edit(edited, key)
        with pytest.raises(RlstatsError, match=f"the values of {key} have changed"):
            PriorityIndex.open(index, dataset=edited)


def test_an_older_index_says_that_it_cannot_vouch(tmp_path, caplog):
    path, index = write_large(tmp_path / "a.h5"), tmp_path / "index"
    rlstats.build_index(path, index, "return").close()
    header = read_header(index)
    older = replace(header, sources=(header.sources[0]._replace(stamp=""),), checksums={})
    (index / "index.json").write_bytes(older.to_bytes())
    PriorityIndex.open(index, dataset=path).close()
    assert "is an older index" in caplog.text
