"""Which stores are found under a path, and of which format each is."""

import io
import zipfile

import pytest

from rlstats import RlstatsError
from rlstats.files.places import locate
from rlstats.storage.discovery import candidates, kind_of
from rlstats.storage.registry import writable
from rlstats.storage.shards import Shards, refuse_loose_shards, shards_due, table_of

HDF5, NPY, PARQUET = b"\x89HDF\r\n\x1a\n", b"\x93NUMPY", b"PAR1"
POINTER, INFO = b"version https://git-lfs.github.com/spec/v1", b'{"codebase_version": 3, "path": "a.parquet"}'


def zipped(*names, content=b""):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


def stores_among(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to("gone") if content is None else (root / name).write_bytes(content)
    kinds = {str(one)[len(str(root)) + 1 :]: kind_of(one, required=False) for one in candidates(locate(root))}
    return [f"{name}:{kind}" for name, kind in kinds.items() if kind]


@pytest.mark.parametrize(
    ("files", "due"),
    [
        (dict.fromkeys(["e10", "E9", "e2/a", ".e", "__MACOSX/e"], HDF5), "e2/a:hdf5 E9:hdf5 e10:hdf5"),
        ({"a": bytes(512) + HDF5, "b": bytes(256) + HDF5, "c": bytes(4096) + HDF5}, "a:hdf5 c:hdf5"),
        ({"a": HDF5, "dangling": None, "v.mp4": POINTER, "notes": b"", "s.json": b"{}"}, "a:hdf5"),
        ({"a": zipped("x.npy", "g/", "g/y.npy"), "b": zipped("x.npy", "notes"), "c": zipped("a")}, "a:npz"),
        ({"a.NPZ": zipped("notes", "x.npy"), "b.zip": zipped("d/.zgroup")}, "a.NPZ:npz b.zip:zarr"),
        ({"a/x.npy": NPY, "a/b/y.npy": NPY, "c/d/x.npy": NPY, "notes": b"x"}, "a:npy c/d:npy"),
        ({"x.npy": NPY, "i/sums.npy": NPY, "i/index.json": b"", "i/a": HDF5}, ":npy"),
        ({"a/sums.npy": NPY}, "a:npy"),
        # The member begins at byte 512, as an HDF5 file does after a user block.
        ({"a.npz": zipped("notes", "x.npy"), "b": zipped("n" * 482, content=HDF5)}, "a.npz:npz"),
        (dict.fromkeys(["e1_10_1", "e1_9_2"], HDF5), "e1_9_2:hdf5 e1_10_1:hdf5"),
        ({"a.npz": zipped("x.npy")[:40], "b.zip": zipped("0", "part-0.arrow")}, "a.npz:npz"),
        (
            {"x.npy": NPY, "a.parquet": PARQUET, "part-1.parquet": b""},
            "a.parquet:parquet part-*.parquet:parquet",
        ),
        ({"a.parquet/meta/info.json": INFO, "b": HDF5}, "a.parquet:lerobot b:hdf5"),
        ({"meta/a": b"", "data/chunk-000/a.parquet": b""}, ":lerobot"),
        ({"a/meta/info.json": b'"codebase_version"', "b/meta/info.json": b".parquet", "c/meta/a": b""}, ""),
        ({"a/0/part-0.arrow": b"", "b/3/part-0.parquet": b"", "c/x/part-0.arrow": b""}, "a:minari b:minari"),
        ({"a/features.json": b"", "a/dataset_info.json": b"", "b/features.json": b""}, "a:rlds"),
        ({"a/features.json": b"", "a/x.tfrecord-0": b"", "b/x.tfrecord-0": b""}, "a:rlds"),
        (
            {"a/1.0.0/features.json": b"", "a/2.0.0/features.json": b"", "b/1.0.0/features.json": b""},
            "a:rlds",
        ),
        ({"d/" * 64 + "a": HDF5}, "d/" * 64 + "a:hdf5"),
    ],
)
def test_stores_are_known_by_their_content(tmp_path, files, due):
    assert stores_among(tmp_path, files) == due.split()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.h5": b""}, "a.h5 is empty"),
        ({"a.npz": zipped("notes")}, "a.npz is not HDF5, Zarr, .npz, LeRobot, Minari, RLDS, parquet or .npy"),
        ({"a.h5": b"junk", "x.npy": NPY}, "a.h5 is not HDF5"),
        ({"a": POINTER}, "git lfs pull"),
        ({"d/" * 65 + "a": HDF5}, "nests too deep"),
    ],
)
def test_what_is_named_like_data_must_be_data(tmp_path, files, cause):
    with pytest.raises(RlstatsError, match=cause):
        stores_among(tmp_path, files)


@pytest.mark.parametrize(("name", "remedy"), [("s.json", "rlstats show"), ("t", "save the table as parquet")])
def test_a_named_file_of_another_use_gets_its_own_remedy(tmp_path, name, remedy):
    (tmp_path / name).write_bytes(b"ARROW1")
    with pytest.raises(RlstatsError, match=remedy):
        kind_of(locate(tmp_path / name), required=True)


def test_an_index_is_no_folder_of_arrays_even_if_it_is_named(tmp_path):
    for name in ("index.json", "sums.npy"):
        (tmp_path / name).write_bytes(NPY)
    assert kind_of(locate(tmp_path), required=True) is None


def test_a_link_to_a_folder_above_is_named_where_it_is(tmp_path):
    (tmp_path / "up").symlink_to(tmp_path)
    with pytest.raises(RlstatsError, match=f"^{tmp_path}/up links back"):
        candidates(locate(tmp_path))


def test_only_formats_with_a_writer_are_writable():
    assert [row and row.name for row in map(writable, ("hdf5", "zarr3", "npz"))] == ["hdf5", "zarr", None]


def test_shards_are_known_by_their_names(tmp_path):
    names = {"train-00001-of-00003": ("train-*", 3), "0-of-2-ab": ("*", 2), "a_part.7": ("a_part.*", None)}
    names["part-00000-ab0-c000.snappy"] = ("part-*", None)
    for name, (table, total) in names.items():
        assert (table_of(f"{name}.parquet"), shards_due(f"{name}.parquet")) == (f"{table}.parquet", total)
    assert table_of("depart-1.parquet") is shards_due("episode_1.parquet") is None
    files = [
        locate(name) for name in ("a/part-0.parquet", "b/part-1.parquet", "x.h5", "y.h5", "a/part-1.parquet")
    ]
    refuse_loose_shards(files[:4])
    with pytest.raises(RlstatsError, match=r"'a/part-\*\.parquet' in quotes"):
        refuse_loose_shards(files)
    (tmp_path / "link").symlink_to(tmp_path)
    table, linked = (Shards(locate(folder), "part-*.parquet") for folder in (tmp_path, tmp_path / "link"))
    assert table.is_same(linked) and not table.is_same(Shards(locate(tmp_path), "shard-*.parquet"))
