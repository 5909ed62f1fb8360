"""Each rule of the guard on outputs, with a case on either side of it."""

import os
from pathlib import Path

import pytest

from memory_location import MemoryLocation
from rlstats import RlstatsError
from rlstats.errors import UsageError
from rlstats.storage.guard import GuardedOutput, has_suffix

HDF5, NPY = b"\x89HDF\r\n\x1a\n", b"\x93NUMPY"
FILES = {
    **dict.fromkeys(["files/a.h5", "lone/t.h5", "lone/u.h5", "lone/v.h5", "minari/main_data.hdf5"], HDF5),
    **dict.fromkeys(["arrays/deep/x.npy", "files/w.npy", "shared/r.npy", "shared/other.npy"], NPY),
    **dict.fromkeys(
        ["z/.zgroup", "z/x/.zarray", "z/x/0", "raw/.zgroup", "raw/x/.zarray", "view/.zgroup"], b""
    ),
    **dict.fromkeys(["files/notes", "z/old.out", "old.out", "folder.out/a", "folder.npy/a", "mine/a"], b""),
    **dict.fromkeys(["minari/metadata.json", "minari/notes.json", "lone/metadata.json", "far/blob"], b"{}"),
    **dict.fromkeys(["lone/t.json", "lone/t.txt", "lone/alone.json"], b'{"episodes": []}'),
    "lone/u.json": b'{"episodes": {}}',
    "lone/v.json": b"[",
    "damaged/a.h5": b"",
    "table/part-0.parquet": b"PAR1",
    "table/other.parquet": b"PAR1",
}
LINKS = {
    "view/x": "../raw/x",
    "view/deep/0": "../../far/blob",
    "view/.hidden": "../mine/a",
    "view/linked.out": "../old.out",
    "arrays/r.npy": "../shared/r.npy",
    "pointers/a.h5": "../files/a.h5",
    "z/dangling.out": "gone",
}
INPUT, PART, OWNED = "is, or holds, the input", "would be read as part", "belongs to an input or dataset"


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("guarded")
    for name, content in (FILES | LINKS).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(content) if name in LINKS else (root / name).write_bytes(content)
    (root / "empty").mkdir()
    os.mkfifo(root / "pipe")
    os.link(root / "lone/u.h5", root / "hard")
    return root


def refusal(guard):
    try:
        guard.check()
    except RlstatsError as error:
        return str(error)
    return ""


def test_what_force_may_replace_and_where_an_output_may_go(tree, monkeypatch):
    monkeypatch.chdir(tree)
    rules = {
        "files": {"files": INPUT, ".": INPUT, "files/b.H5": PART, "files/notes": OWNED},
        "files/": {"files/new": "", "files/new.npy": "", "files/w.npy": "", "files/0": "", "b.h5": ""},
        "arrays": {"arrays/new.npy": PART, "arrays/deep/x.npy": PART, "arrays/new": "", "new.npy": ""},
        "arrays/": {"shared/r.npy": INPUT, "shared/other.npy": ""},
        "z": {"z/x/0": OWNED, "z/x/1": PART, "z/a.zarr": PART, "z/dangling.out": OWNED, "z/new.npy": ""},
        "z/": {"z/old.out": "", "z/a.h5": "", "z/x": "does not delete"},
        "view": {"raw": INPUT, "raw/x": INPUT, "far/blob": INPUT, "mine/a": "", "old.out": ""},
        "pointers/a.h5": {"files": INPUT, "pointers": INPUT, "files/a.h5": INPUT, "files/notes": ""},
        "damaged": {"damaged/new.npy": ""},
        "lone/u.h5": {"lone/u.h5/new": "is no folder", "hard": INPUT, "lone": INPUT, "lone/v.h5": ""},
        "table/part-*.parquet": {"table/part-0.parquet": INPUT, "table": INPUT, "table/other.parquet": ""},
        "mine/moved.h5": {"mine": INPUT, "empty": ""},
        # Other datasets are safe too, though they are no inputs.
        "absent": {"z/x/0": OWNED, "z/x/1": PART, "z/a.zarr": "", "minari/metadata.json": OWNED},
        "absent/": {"lone/t.json": OWNED, "minari/notes.json": "", "mine/0": ""},
        "absent/.": dict.fromkeys(
            [f"lone/{n}" for n in ("u.json", "v.json", "alone.json", "t.txt", "metadata.json")], ""
        ),
        "s3://bucket/d": {"pipe": "device or pipe", "old.out/a/b": "old.out is no folder", "new/a/b": ""},
        "s3://bucket/e": dict.fromkeys(["mine", "folder.out", "folder.npy"], "does not delete"),
    }
    for source, outputs in rules.items():
        for output, due in outputs.items():
            found = refusal(GuardedOutput(output, [source], True, has_suffix(".out", ".npy")))
            assert due in found if due else not found, (source, output, found)


def test_sealed_inputs_existing_outputs_and_earlier_folders(tree):
    def found(output, force=True, **options):
        return refusal(GuardedOutput(tree / output, [tree / "files"], force, Path.is_dir, **options))

    assert found("z/new") == found("mine") == found("new", False) == ""
    assert f"inside the input {tree / 'z'}" in found("z/new", sealed=[tree / "z"])
    assert INPUT in found("files/.", sealed=[tree / "z"])
    assert all("Pass --force" in found(name, False) for name in ("mine", "empty", "old.out"))
    assert INPUT in refusal(GuardedOutput(tree / "far", [tree / "view"], True, Path.is_dir))
    with pytest.raises(RlstatsError, match=f"^{tree / 'old.out'} already exists"):
        GuardedOutput(tree / "new", [], False, Path.is_dir).check(beside=tree / "old.out")
    with pytest.raises(UsageError, match="not given as int"):
        GuardedOutput(3, [], True, Path.is_dir).check()


class Bucket(MemoryLocation):
    is_bucket = True


@pytest.mark.parametrize(
    ("output", "force", "due"),
    [
        ("lone.out", True, "is an input"),
        *((f"d/{name}", True, PART) for name in ("x.npy", "new.npy", "new.H5", "0.0", ".zattrs")),
        ("d", True, "is an input"),
        ("other", True, "is a folder"),
        ("new/", True, "is a folder"),
        ("other/old.out", False, "Pass --force"),
        ("other/notes", True, "no earlier output"),
        *((name, True, "") for name in ("other/old.out", "other/new.h5", "other/0", "d/new.out")),
        ("new", False, ""),
    ],
)
def test_an_object_in_a_bucket(output, force, due):
    files = dict.fromkeys(["lone.out", "d/x.npy", "other/old.out", "other/notes"], b"content")
    inputs = ["local.h5", Bucket("lone.out", files), Bucket("d", files)]
    found = refusal(GuardedOutput(Bucket(output, files), inputs, force, has_suffix(".out", ".npy")))
    assert due in found if due else not found
    assert "can only be read" in refusal(GuardedOutput(MemoryLocation(output, files), [], force, bool))
