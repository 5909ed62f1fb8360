import shutil

import h5py
import hdf5plugin
import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_hdf5, write_robomimic
from pipelines.apply.copies import assert_same, checksum, noise, normalize, read_all, zscored
from support import AS_FILLED

FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "compression_opts": 0},
    {"compression": "gzip", "compression_opts": 9, "shuffle": True, "fletcher32": True},
    {"shuffle": True},
    {"compression": "lzf", "shuffle": True},
    {**hdf5plugin.Blosc()},
    {**hdf5plugin.Zstd()},
    {**hdf5plugin.LZ4()},
    {**hdf5plugin.Bitshuffle()},
]
# With this much beside the normalized array a file is cloned; otherwise, if it is compressed, it is rebuilt.
BALLAST = np.zeros(1 << 19, np.uint8)


def storage(dataset):
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(i)[::2] for i in range(properties.get_nfilters())]
    return dataset.dtype, dataset.chunks, dataset.maxshape, filters


@pytest.mark.parametrize("seed", range(2 * len(FILTERS)))
def test_any_chunks_and_filters_survive(tmp_path, seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers([2, 1, 1], [41, 7, 4]).tolist()[: random.integers(1, 4)])
    chunks = tuple(int(random.integers(1, n + 1)) for n in shape)
    dtype, written = random.choice(["f4", ">f8", "f2"]), random.choice([1, *[shape[0]] * 3])
    options = FILTERS[seed // 2] | {"maxshape": (None, *shape[1:]) if random.random() < 0.5 else None}
    with h5py.File(tmp_path / "in.h5", "w", libver=str(random.choice(["earliest", "latest"]))) as file:
        array = file.create_dataset("obs", shape, dtype, chunks=chunks, fillvalue=7, **options)
        array[:written] = noise(*shape)[:written]
        file["ballast"] = BALLAST if seed % 2 else BALLAST[:1]
    stats, _ = normalize(tmp_path / "in.h5", tmp_path / "out.h5", "obs", description=AS_FILLED)
    with h5py.File(tmp_path / "in.h5") as old, h5py.File(tmp_path / "out.h5") as new:
        np.testing.assert_array_equal(new["obs"], zscored(old["obs"][()], stats["obs"]))
        assert storage(new["obs"]) == storage(old["obs"])


def test_rows_wider_than_a_block(tmp_path):
    source = write_hdf5(tmp_path / "in.h5", {"x": (wide := noise(2, 5, 450_000))})
    stats = rlstats.fit(source, per="field")
    for name in ("out.h5", "out.zarr"):
        rlstats.apply(source, stats, tmp_path / name, keys="x")
        assert_same(read_all(tmp_path / name), {"x": zscored(wide, stats["x"])})


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}])
def test_untouched_chunks_keep_their_bytes_even_without_their_filter(tmp_path, options):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["obs"] = noise(4, 3)
        images = file.create_dataset(
            "x", (4, 9), "u1", chunks=(4, 9), compression=399, allow_unknown_filter=True
        )
        images.id.write_direct_chunk((0, 0), b"as it was stored")
    normalize(tmp_path / "in.h5", tmp_path / "out.h5", "obs", **options)
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["x"].id.read_direct_chunk((0, 0))[1] == b"as it was stored"
    with pytest.raises(rlstats.RlstatsError, match="x: it needs the HDF5 filter"):
        normalize(tmp_path / "in.h5", tmp_path / "out.zarr", "obs")


def test_many_compressed_episodes_do_not_bloat(tmp_path):
    episodes = make_episodes([200] * 6, width=17)
    source = write_robomimic(tmp_path / "in.h5", episodes, compression="gzip")
    normalize(source, tmp_path / "out.h5")
    plain = write_hdf5(tmp_path / "plain.h5", read_all(tmp_path / "out.h5"), compression="gzip")
    assert (tmp_path / "out.h5").stat().st_size <= 1.05 * plain.stat().st_size


@pytest.mark.parametrize(
    ("how", "before"),
    [("none", None), ("none", "gzip"), ("gzip:1", None), ("lzf", "gzip"), ("lz4", None), ("zstd:5", "gzip")],
)
def test_compression_is_for_the_new_arrays_alone(tmp_path, how, before):
    source = write_hdf5(
        tmp_path / "in.h5", {"obs": noise(900, 3).round(-1), "x": noise(9)}, compression=before
    )
    stats, _ = normalize(source, tmp_path / "out.h5", "obs", compression=how)
    with h5py.File(source) as old, h5py.File(tmp_path / "out.h5") as new:
        np.testing.assert_array_equal(new["obs"], zscored(old["obs"][()], stats["obs"]))
        assert (new["obs"].id.get_storage_size() < new["obs"].nbytes) == (how != "none")
        assert storage(new["x"]) == storage(old["x"])


@pytest.mark.parametrize("lossy", [{"scaleoffset": 0}, {**hdf5plugin.Zfp(accuracy=0.5)}])
def test_a_lossy_filter_is_replaced(tmp_path, lossy):
    source = write_hdf5(tmp_path / "in.h5", {"obs": noise(64, 4)}, **lossy)
    stats, result = normalize(source, tmp_path / "out.h5")
    assert_same(read_all(tmp_path / "out.h5"), {"obs": zscored(read_all(source)["obs"], stats["obs"])})
    assert "could round" in result.notes[0]


def write_ornate(path, libver):
    with h5py.File(
        path, "w", track_order=True, userblock_size=512 * (libver == "latest"), libver=libver
    ) as file:
        file["zebra"] = np.arange(6)
        obs = file.create_dataset("obs", data=noise(6, 2), track_order=True)
        group = file.create_group("middle", track_order=True)
        file["kind"] = np.dtype([("a", "i2"), ("b", "f4")])
        group.create_dataset("typed", (2,), file["kind"])
        file["zebra"].make_scale("time")
        obs.dims[0].attach_scale(file["zebra"])
        obs.dims[1].label = "joint"
        group["soft"], group["dangling"] = h5py.SoftLink("/zebra"), h5py.SoftLink("/nowhere")
        group["hard"], group["loop"] = file["zebra"], file["/"]
        group["lost"] = h5py.ExternalLink("nowhere.h5", "/x")
        group["text"] = ["é", "b"]
        group.create_dataset("references", data=[obs.ref, file.ref, h5py.Reference()], dtype=h5py.ref_dtype)
        for owner in (file, obs, group, file["zebra"]):
            owner.attrs.create("z ascii", b"plain", dtype=h5py.string_dtype("ascii"))
            owner.attrs.create("y enum", 1, dtype=h5py.enum_dtype({"A": 0, "B": 1}, "i2"))
            owner.attrs.update(
                {"x": np.bytes_("fixed"), "w": np.float16([1, 2]), "v": h5py.Empty("f4"), "u": True}
            )
            owner.attrs.update({"é": ["ü", ""], "target": group.ref, "region": obs.regionref[1:3]})
        obs.attrs["large"] = np.ones(20_000)
    with open(path, "r+b") as file:
        file.write(b"MATLAB" * (libver == "latest"))
    return path


def outline(node):
    """Each attribute in order, with its type and value. A reference stands for the name of its target."""

    def plain(value):
        if isinstance(value, h5py.Reference):
            return node.file[value].name, isinstance(value, h5py.RegionReference) and node.file[value][
                value
            ].shape
        if isinstance(value, np.ndarray | np.void):
            value = value.tolist()
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    kinds = {name: node.attrs.get_id(name).get_type().encode() for name in node.attrs if name != "rlstats"}
    return [(name, kind, plain(node.attrs[name])) for name, kind in kinds.items()]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}], ids=["cloned", "rebuilt"])
def test_everything_ornate_survives(tmp_path, libver, options):
    source = write_ornate(tmp_path / "in.h5", libver)
    stats, result = normalize(source, tmp_path / "out.h5", "obs", **options)
    assert result.notes == []
    assert (tmp_path / "out.h5").read_bytes()[:6] == source.read_bytes()[:6]
    with h5py.File(source) as old, h5py.File(tmp_path / "out.h5") as new:
        np.testing.assert_array_equal(new["obs"], zscored(old["obs"][()], stats["obs"], options.get("dtype")))
        for name in ("/", "obs", "middle", "zebra"):
            assert outline(new[name]) == outline(old[name])
        assert (list(new), list(new["middle"])) == (list(old), list(old["middle"]))
        assert (new["obs"].dims[0]["time"], new["obs"].dims[1].label) == (new["zebra"], "joint")
        assert (new["middle/hard"], new["middle/loop"]) == (new["zebra"], new["/"])
        for name in ("soft", "dangling", "lost"):
            assert repr(new["middle"].get(name, getlink=True)) == repr(old["middle"].get(name, getlink=True))
        assert [new[ref] if ref else None for ref in new["middle/references"]] == [new["obs"], new["/"], None]
        assert new["middle/typed"].dtype == new["kind"].dtype == old["kind"].dtype
        assert new["middle/text"].asstr()[0] == "é"


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_a_conversion_loses_only_what_it_is_allowed_to(tmp_path, format):
    source = write_ornate(tmp_path / "in.h5", "earliest")
    with pytest.raises(rlstats.RlstatsError, match="--allow-loss") as refusal:
        normalize(source, tmp_path / "out", "obs", format=format)
    assert all(name in str(refusal.value) for name in ("middle/references", "attribute target of /obs"))
    assert list(tmp_path.iterdir()) == [source]
    _, result = normalize(source, tmp_path / "out", "obs", format=format, allow_loss=True)
    for lost in (
        "middle/references",
        "middle/loop",
        "was a link to",
        "middle/dangling",
        "middle/lost",
        "attribute target of /obs",
    ):
        assert any(lost in note for note in result.notes), lost
    rlstats.apply(tmp_path / "out", None, tmp_path / "back.h5", inverse=True, format="hdf5")
    with h5py.File(tmp_path / "back.h5") as file:
        assert (file.attrs["z ascii"], file.attrs["u"], list(file["obs"].attrs["é"])) == (
            "plain",
            True,
            ["ü", ""],
        )
        assert file["middle/text"].asstr()[()].tolist() == ["é", "b"]


@pytest.mark.parametrize("holder", ["array", "record", "attribute"])
def test_zarr_loses_the_names_of_an_enum_only_if_it_is_allowed_to(tmp_path, holder):
    source = write_hdf5(tmp_path / "in.h5", {"obs": noise(3), "flags": [True, False, True]})
    assert not normalize(source, tmp_path / "plain.zarr", "obs")[1].notes
    kind = h5py.enum_dtype({"reach": 0, "grasp": 1}, "u1")
    with h5py.File(source, "a") as file:
        if holder == "attribute":
            file["obs"].attrs.create("phase", 1, dtype=kind)
        else:
            file["phase"] = np.ones(3, kind if holder == "array" else [("now", kind)])
    with pytest.raises(rlstats.RlstatsError, match=r"(?s)--allow-loss.*enum of .*phase"):
        normalize(source, tmp_path / "out.zarr", "obs")
    (note,) = normalize(source, tmp_path / "out.zarr", "obs", allow_loss=True)[1].notes
    assert "phase is left out" in note.replace(" of /obs", "")
    assert read_all(tmp_path / "out.zarr").keys() == read_all(source).keys()


@pytest.mark.parametrize(("soft", "chunks"), [(False, None), (True, None), (False, (1, 1))])
def test_a_second_name_changes_only_if_it_is_chosen(tmp_path, soft, chunks):
    source = write_hdf5(tmp_path / "in.h5", {"group/obs": noise(40, 2)}, chunks=chunks)
    with h5py.File(source, "a") as file:
        for name, target in (("alias", "/group/obs"), ("twin", "/group")):
            file[name] = h5py.SoftLink(target) if soft else file[target]
    raw, names = noise(40, 2), ["alias", "group/obs", "twin/obs"]
    for chosen in (names[:1], names[1:2], names[1:], names):
        stats, result = normalize(source, tmp_path / "out.h5", chosen, force=True)
        due = {name: zscored(raw, stats[name]) if name in chosen else raw for name in names}
        assert_same(read_all(tmp_path / "out.h5"), due)
        assert bool(result.notes) == (chosen != names)
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["alias"] == file["twin/obs"] == file["group/obs"]


def test_the_copy_needs_no_other_file_and_writes_to_none(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    raw, far = noise(6, 2), write_hdf5(folder / "far.h5", {"group/x": noise(6, 2), "text": "words"})
    raw.tofile(folder / "raw.bin")
    with h5py.File(folder / "near.h5", "w") as file:
        for prefix in ("data/demo_0/obs", "data/demo_0/kept", "beside"):
            layout = h5py.VirtualLayout((6, 2), "f4")
            layout[:] = h5py.VirtualSource(str(far), "group/x", (6, 2))
            file.create_virtual_dataset(f"{prefix}/virtual", layout)
            file.create_dataset(f"{prefix}/raw", (6, 2), "f4", external=[(str(folder / "raw.bin"), 0, 48)])
            file[f"{prefix}/array"] = h5py.ExternalLink(str(far), "/group/x")
            file[f"{prefix}/group"] = h5py.ExternalLink(str(far), "/group")
        file["text"] = h5py.ExternalLink(str(far), "/text")
    old, before = read_all(folder / "near.h5"), checksum(folder)
    stats, _ = normalize(folder / "near.h5", tmp_path / "out.h5")
    normalize(folder, tmp_path / "folder")
    assert checksum(folder) == before
    shutil.rmtree(folder)
    due = {
        name: zscored(raw, stats["obs/raw"]) if "/obs/" in name else values for name, values in old.items()
    }
    assert_same(read_all(tmp_path / "out.h5"), due)
    assert list(checksum(tmp_path / "folder")) == ["near.h5"]


@pytest.mark.parametrize("name", ["..", ".zattrs"])
def test_a_name_never_steers_a_write(tmp_path, name):
    source = write_hdf5(tmp_path / "in.h5", {"obs": noise(3), f"{name}/{name}/{name}/x": noise(3)})
    with pytest.raises(rlstats.RlstatsError, match="cannot be a name in Zarr"):
        normalize(source, tmp_path / "out.zarr", "obs")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("compression", ["lzf", "gzip"])
def test_chunks_that_start_or_stop_being_compressible(tmp_path, compression):
    """lzf stores a chunk that it cannot shrink as it is, and marks it so."""
    raw = np.concatenate([noise(64), np.full(64, 50, "f4"), noise(64) + 1e4])
    source = write_hdf5(tmp_path / "in.h5", {"obs": raw}, chunks=(64,), compression=compression)
    with h5py.File(source, "a") as file:
        file["ballast"] = BALLAST
    stats, _ = normalize(source, tmp_path / "out.h5", "obs", clip=1)
    np.testing.assert_array_equal(
        read_all(tmp_path / "out.h5")["obs"], zscored(raw, stats["obs"]).clip(-1, 1)
    )


@pytest.mark.parametrize(("decimals", "shuffle"), [(-1, True), (1, False), (6, False), (6, True)])
def test_gzip_is_about_as_small_as_the_library_s(tmp_path, decimals, shuffle):
    storage = {"compression": "gzip", "shuffle": shuffle, "chunks": (30_000,)}
    source = write_hdf5(tmp_path / "in.h5", {"obs": noise(60_000).round(decimals)}, **storage)
    stats, _ = normalize(source, tmp_path / "out.h5")
    plain = write_hdf5(
        tmp_path / "plain.h5", {"obs": zscored(read_all(source)["obs"], stats["obs"])}, **storage
    )
    assert_same(read_all(tmp_path / "out.h5"), read_all(plain))
    with h5py.File(tmp_path / "out.h5") as ours, h5py.File(plain) as theirs:
        assert ours["obs"].id.get_storage_size() <= 1.05 * theirs["obs"].id.get_storage_size()
