"""The parser of HDF5 headers accepts what h5py writes, agrees with h5py, and passes on anything else."""

import struct

import h5py
import numpy as np
import pytest
from h5py import h5d, h5o, h5p, h5s, h5t

from rlstats.files.places import locate
from rlstats.kernels import hdf5 as parser
from rlstats.kernels.compiler import c_address
from rlstats.storage.hdf5 import headers
from rlstats.tuning import TUNING

# The shape and the options of each array that the parser must know.
ARRAYS = {
    "scalar": ((), {}),
    "empty": ((0, 3), {}),
    "plain": ((4, 3), {}),
    "six axes": ((2, 1, 3, 1, 2, 5), {}),
    "timed": ((3,), {"track_times": True, "fillvalue": 2}),
    "noted": ((3,), {}),
    "one chunk": ((3,), {"chunks": (3,)}),
    "chunked": ((4, 6), {"chunks": (2, 3), "compression": "gzip", "maxshape": (None, 6)}),
    "cropped": ((5, 3, 7), {"chunks": (2, 2, 3), "maxshape": (9, None, None), "shuffle": True}),
    "six axes of chunks": ((2, 1, 3, 1, 2, 5), {"chunks": (1, 1, 2, 1, 2, 3)}),
    "no chunks": ((0, 3), {"chunks": (2, 3), "maxshape": (None, 3)}),
    "64 chunks": ((64,), {"chunks": (1,)}),
    "8 by 8 chunks": ((8, 8), {"chunks": (1, 1)}),
    "65 chunks": ((65,), {"chunks": (1,)}),
    "5 by 13 chunks": ((5, 13), {"chunks": (1, 1)}),
}
UNKNOWN = ("seven axes", "unwritten", "lacking", "compact", "shared", "type", "ordered", "long type")
GROUPS = {"none": 0, "two": 2, "nine": 9, "deep": 300}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """A file, the address of each object, and the places of each array according to h5py."""
    path = tmp_path_factory.mktemp("headers") / "a.h5"
    with h5py.File(path, "w") as file:
        for name, (shape, options) in ARRAYS.items():
            file.create_dataset(name, data=np.ones(shape, "f4"), **options)
        file["noted"].attrs.update({f"note{n}": np.arange(40) for n in range(9)})
        for name, count in GROUPS.items():
            group = file.create_group(name)
            for number in range(count):
                group[f"m{number:03}"] = file[list(ARRAYS)[number % 5]]
        file["nine"].attrs.update({f"note{n}": n for n in range(9)})
        file["nine/soft"] = h5py.SoftLink("/plain")
        file["seven axes"], file["type"] = np.ones((1,) * 7), np.dtype("f4")
        file["long type"] = np.zeros(1, [(f"member{n}", "f4") for n in range(40)])
        file.create_dataset("unwritten", (3,), "f4")
        file.create_dataset("lacking", (4,), "f4", chunks=(2,))[:2] = 1
        file.create_dataset("shared", data=[1], dtype=file["type"])
        file.create_group("ordered", track_order=True)
        (compact := h5p.create(h5p.DATASET_CREATE)).set_layout(h5d.COMPACT)
        h5d.create(file.id, b"compact", h5t.IEEE_F32LE, h5s.create_simple((2,)), dcpl=compact)
    with h5py.File(path) as file:
        addresses = {name: h5o.get_info(file[name].id).addr for name in ("/", *file)}
        return path, addresses, {name: places_of(file[name]) for name in ARRAYS}


def places_of(array):
    if not array.chunks:
        return [array.id.get_offset(), array.nbytes] if array.size else []
    chunks = sorted(array.id.get_chunk_info(n) for n in range(array.id.get_num_chunks()))
    return [n for chunk in chunks for n in (chunk.byte_offset, chunk.size)] if len(chunks) <= 64 else []


@pytest.fixture(params=[0, 1 << 60], ids=["compiled", "interpreted"])
def either(request, monkeypatch):
    monkeypatch.setattr(TUNING, "kernel_from_objects", request.param)


def test_arrays_have_the_shapes_and_places_that_h5py_tells(sample, either):
    path, addresses, places = sample
    for name, (shape, options) in ARRAYS.items():
        form, found = headers.read_header(locate(path).open(), addresses[name])
        sides, limits = options.get("chunks", ()), options.get("maxshape", ())
        due = [
            len(shape),
            0 if sides else 4 * np.prod(shape),
            *(shape + (0,) * 6)[:6],
            *(sides + (0,) * 6)[:6],
        ]
        due += [sum(1 << axis for axis, n in enumerate(limits) if n is None), 4 * bool(sides)]
        assert (np.frombuffer(form, np.int64)[:16].tolist(), found) == (due, places[name]), name
    unknown = [addresses[name] for name in UNKNOWN] + [-1, 0, 2**63, path.stat().st_size - 8, 2**40]
    assert not any(headers.read_header(locate(path).open(), address) for address in unknown)


def test_groups_have_the_members_that_h5py_tells(sample, either):
    path, addresses, _ = sample
    assert headers.root_address(locate(path).open()) == addresses["/"]
    for name, count in GROUPS.items():
        members, attributes = headers.read_header(locate(path).open(), addresses[name])
        due = {f"m{n:03}": addresses[list(ARRAYS)[n % 5]] for n in range(count)}
        assert members == due | ({"soft": -1} if name == "nine" else {})
        assert all(b"note%d" % n in attributes for n in range(9)) if name == "nine" else not attributes


def test_many_headers_at_once_are_those_of_each_alone(sample, either):
    path, addresses, _ = sample
    blob, names = (
        locate(path).open(),
        ["plain", "lacking", "nine", "noted", "type", "chunked", "plain", "two"],
    )
    forms, kinds, bounds, found = headers.read_headers(blob, np.array([addresses[n] for n in names]), 1)
    for number, name in enumerate(names):
        alone, form = headers.read_header(blob, addresses[name]), forms[kinds[number]]
        own = found[bounds[number] : bounds[number + 1]].tolist()
        if name in GROUPS:
            assert dict(zip(headers.names_of(form), own, strict=True)) == alone.members
        else:
            assert (form, own) == (alone or (b"", []))


def landmarks(content, address):
    """Find an object's structures as the format's specification lays them out. Messages go by number."""

    def word(at):
        return struct.unpack_from("<Q", content, at)[0]

    found, at = {"header": address}, address + 16
    while at < address + 16 + word(address + 8):
        kind, size = struct.unpack_from("<HH", content, at)
        found[kind], at = at, at + 8 + size
    if 17 in found:
        found |= {"tree": word(found[17] + 8), "heap": word(found[17] + 16)}
        found["child"] = word(found["tree"] + 32)
    elif content[found[8] + 9] == 2:
        found["tree"] = word(found[8] + 11)
    return found


PADDING, SPACE, TYPE, FILL, LAYOUT, TABLE = 0, 1, 3, 5, 8, 17
# The object, a structure in it, a byte of that, and what is added to the byte.
DAMAGE = [
    *(("plain", "header", at, by) for at, by in [(0, 1), (2, 1), (2, -1), (8, 4), (8, -8), (10, 99)]),
    *(("plain", SPACE, at, by) for at, by in [(8, 1), (9, 1), (10, 1), (16, 1), (23, 128), (24, 1)]),
    *(("plain", kind, 0, -kind) for kind in (SPACE, TYPE, LAYOUT)),
    *(("plain", PADDING, 0, kind) for kind in (SPACE, 2, TYPE, 7, 15, TABLE, 19, 31, 32, 64)),
    *(("plain", PADDING, 2, by) for by in (-4, 8)),
    *(("plain", FILL, 0, kind - FILL) for kind in (16, TABLE)),
    ("plain", TYPE, 4, 2),
    *(("plain", LAYOUT, at, by) for at, by in [(8, 1), (9, -1), (9, 1), (17, 1)]),
    *(("chunked", LAYOUT, at, by) for at, by in [(8, 1), (10, 1), (11, 8), (18, 1), (19, -2), (23, -3)]),
    *(("chunked", "tree", at, 1) for at in (0, 4, 5, 6, 28, 32, 40, 80, 148, 152, 160)),
    ("chunked", "tree", 63, 128),
    *(("two", "header", 2, by) for by in (1, -1)),
    *(("two", "heap", at, by) for at, by in [(0, 1), (8, 4), (15, 128), (30, 1)]),
    *(("two", "tree", at, 1) for at in (0, 4, 5, 7, 38)),
    *(("two", "child", at, by) for at, by in [(0, 1), (4, 1), (6, -2), (7, 1), (8, -8), (8, 8)]),
    *(("two", "child", 48, by) for by in (1, 72)),
    *(("deep", "child", at, by) for at, by in [(0, 1), (5, 1)]),
]


def test_a_damaged_structure_is_left_to_the_library(sample, either, tmp_path):
    path, addresses, _ = sample
    content, copy = path.read_bytes(), tmp_path / "a.h5"
    copy.write_bytes(content)

    def parsed(name, structure, at, by):
        at += landmarks(content, addresses[name])[structure]
        with copy.open("r+b", buffering=0) as file:
            file.seek(at), file.write(bytes([(content[at] + by) % 256]))
            header = headers.read_header(locate(copy).open(), addresses[name])
            file.seek(at), file.write(content[at : at + 1])
        return header

    assert [row for row in DAMAGE if parsed(*row) is not None] == []
    count = content[landmarks(content, addresses["deep"])["child"] + 6]
    assert parsed("deep", "child", 6, -count) is None
    sound = parsed("plain", PADDING, 0, 0)
    assert sound and all(parsed("plain", PADDING, 0, kind) == sound for kind in (12, 13, 14, 18))
    for kind, last in ((TYPE, 27), (FILL, 15)):  # Each of their bytes tells one form from another.
        assert parsed("plain", kind, last, 1).form != sound.form != parsed("plain", kind, 8, 1).form
    assert parsed("plain", FILL, 0, -1).form != sound.form  # The older kind of fill value.


def test_values_at_the_address_0_and_a_message_without_a_body_are_left_to_the_library(
    sample, either, tmp_path
):
    path, addresses, _ = sample
    content = path.read_bytes()
    marks = landmarks(content, addresses["plain"])
    count, size = (struct.unpack_from("<H", content, marks[part] + 2)[0] for part in ("header", PADDING))
    split = {kind: struct.pack("<HH4xHH4x", kind, 0, PADDING, size - 8) for kind in (PADDING, 4)}
    more = {marks["header"] + 2: struct.pack("<H", count + 1)}
    for changes, is_parsed in [
        (more | {marks[PADDING]: split[PADDING]}, True),
        (more | {marks[PADDING]: split[4]}, False),
        ({marks[LAYOUT] + 10: bytes(8)}, False),
    ]:
        changed = bytearray(content)
        for at, new in changes.items():
            changed[at : at + len(new)] = new
        (tmp_path / "a.h5").write_bytes(changed)
        assert bool(headers.read_header(locate(tmp_path / "a.h5").open(), addresses["plain"])) == is_parsed


@pytest.mark.parametrize(
    ("at", "by"), [(0, 1), (8, 1), (13, -4), (14, -4), (24, 1), (40, 1), (48, 1), (70, 1)]
)
def test_only_a_whole_file_of_the_classic_kind_has_a_root(sample, tmp_path, at, by):
    content = bytearray(sample[0].read_bytes())
    content[at] = (content[at] + by) % 256
    (tmp_path / "a.h5").write_bytes(content)
    (tmp_path / "b.h5").write_bytes(content[:at])
    assert [headers.root_address(locate(file).open()) for file in tmp_path.iterdir()] == [None, None]


def parse_within(blob, addresses, begin=0, end=1 << 62, **sizes):
    """Return the forms and addresses, or None for a lack of room. No array may be overrun."""
    sizes = {"header": 1024, "stack": 128, "node": 1024, "forms": 2000, "found": 700} | sizes
    memory = [np.full(size + 8, -7) for size in sizes.values()]
    arrays, edges = [array[:-8] for array in memory], np.full(2 * len(addresses) + 2, -7)
    file = np.array([blob.descriptor, begin, end, c_address("pread")])
    fits = parser.read_objects(np.array(addresses), *arrays, edges, np.full(2, -7), file, len(addresses), 1)
    assert all((array[-8:] == -7).all() for array in memory)
    return (arrays[3][: edges[-2]].tolist(), arrays[4][: edges[-1]].tolist()) if fits else None


def test_a_lack_of_room_is_told_and_nothing_is_overrun(sample):
    path, addresses, _ = sample
    blob = locate(path).open()
    for names in (["plain", "deep"], ["deep", "64 chunks"]):
        own = [addresses[name] for name in names]
        forms, found = whole = parse_within(blob, own)
        assert len(found) == 300 + (2 if "plain" in names else 128)
        assert parse_within(blob, own, found=len(found)) == whole
        assert parse_within(blob, own, found=len(found) - 1) is None
        assert parse_within(blob, own, forms=len(forms) - 1) is None
    deep = [addresses["deep"]]
    forms, _ = whole = parse_within(blob, deep)
    assert parse_within(blob, deep, forms=len(forms)) == whole
    assert parse_within(blob, deep, forms=len(forms) - 301) is None
    for name, small in (("deep", {"stack": 9}), ("64 chunks", {"node": 258}), ("noted", {"header": 70})):
        assert parse_within(blob, [addresses[name]], **small) == ([], [])
    assert parse_within(blob, [addresses["64 chunks"]], node=259)[1]


def test_a_file_may_lie_within_another(sample, tmp_path):
    path, addresses, _ = sample
    content, own = path.read_bytes(), [addresses[name] for name in ("plain", "two", "chunked")]
    (tmp_path / "cache").write_bytes(b"x" * 1000 + content)
    blob = locate(tmp_path / "cache").open()
    assert parse_within(blob, own, 1000, 1000 + len(content)) == parse_within(locate(path).open(), own)
    end = 1000 + own[0] + 16 + struct.unpack_from("<I", content, own[0] + 8)[0]
    assert parse_within(blob, own[:1], 1000, end)[1]
    assert parse_within(blob, own, 1000, end - 1) == parse_within(blob, [-1000], 1000) == ([], [])
