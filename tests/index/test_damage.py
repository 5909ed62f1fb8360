"""A damaged index gives a clear error or the right numbers, and never a crash."""

import json
import os
import shutil
import zlib

import numpy as np
import pytest

from index.support import contents, make_index, normalized, rewrite
from released import GOLDEN
from rlstats.errors import RlstatsError
from rlstats.index.files import is_index
from rlstats.index.folder import IndexFolder
from rlstats.index.priority_index import PriorityIndex

ROWS = 700
PRIORITIES = np.arange(ROWS) % 11
ODD_VALUES = [None, True, -1, 0, 1, 7, 2**70, 1e308, 0.5, "", "../x", [], [{}], {}, {"a": 1}]


@pytest.fixture(params=["folded", "pending"])
def path(request, tmp_path):
    path = make_index(tmp_path, [*PRIORITIES[:-3], 1, 1, 1], [300, 400])
    reader = PriorityIndex.open(path) if request.param == "pending" else None
    with PriorityIndex.open(path, writable=True) as index:
        index.update(np.arange(ROWS - 3, ROWS), PRIORITIES[-3:])
        index.save()
    assert (path / "changes-1.npy").exists() == (reader is not None)
    return path


def refusals(path, *, must_be_right=True):
    """Use the index in every way, each afresh, and count the ways that are refused."""
    expected = normalized(PRIORITIES)

    def sample(index):
        draws = index.sample(300, beta=1)
        return np.allclose(draws.weights * PRIORITIES[draws.rows], 1) and np.allclose(
            draws.probabilities, expected[draws.rows]
        )

    def update(index):
        index.update(np.arange(0, ROWS, 3), PRIORITIES[::3])
        return np.allclose(index.probabilities(), expected)

    try:
        PriorityIndex.open(path).close()
    except RlstatsError as error:
        assert path.name in str(error) or not must_be_right
        return 6
    count = 0
    for use in (
        sample,
        update,
        lambda index: np.allclose(index.probabilities(), expected),
        lambda index: np.allclose(index.probabilities([3, 350]), expected[[3, 350]]),
        lambda index: index.summary()["drawable_rows"] == np.count_nonzero(PRIORITIES),
        lambda index: index.locate([299, 300])[0].tolist() == [0, 1],
    ):
        try:
            with PriorityIndex.open(path, writable=use is update, seed=0) as index:
                assert use(index) or not must_be_right
        except RlstatsError as error:
            assert path.name in str(error) or not must_be_right
            count += 1
    return count


def spoil(content, generator):
    data, at = bytearray(content), int(generator.integers(len(content)))
    match generator.integers(6):
        case 0:
            data[at] ^= 1 << generator.integers(8)
        case 1:
            del data[at:]
        case 2:
            data += generator.bytes(8)
        case 3:
            data[at : at + 200] = bytes(len(data[at : at + 200]))
        case 4:
            data[at : at + 200] = generator.bytes(len(data[at : at + 200]))
        case 5:
            value = generator.choice([np.nan, np.inf, -np.inf, -3, 1e300, 5e-324])
            data[at - at % 8 : at - at % 8 + 8] = value.tobytes()
    return data


def test_random_damage(path):
    """RLSTATS_FUZZ multiplies the number of trials."""
    generator, whole = np.random.default_rng(0), contents(path)
    assert refusals(path) == 0
    trials, refused = 8 * int(os.environ.get("RLSTATS_FUZZ", 1)), 0
    for name in sorted(whole):
        for _ in range(trials):
            (path / name).write_bytes(spoil(whole[name], generator))
            refused += refusals(path) > 0
        (path / name).write_bytes(whole[name])
    assert refused > 0.7 * trials * len(whole)


@pytest.mark.parametrize("path", ["pending"], indirect=True)
def test_odd_values_under_a_valid_checksum(path):
    document = json.loads((path / "index.json").read_text())
    rewrite(path, document)
    assert refusals(path) == 0
    for key in document.keys() - {"crc32", "checksums", "split_episodes"}:
        rewrite(path, {name: value for name, value in document.items() if name != key})
        assert refusals(path) == 6
        for value in ODD_VALUES:
            rewrite(path, document | {key: value})
            refusals(path, must_be_right=key not in ("alpha", "epsilon"))


@pytest.mark.parametrize("path", ["pending"], indirect=True)
@pytest.mark.parametrize("row", [-1, ROWS, 2**62])
def test_a_pending_change_outside_the_index_never_reaches_a_kernel(path, row):
    changes = np.array([(row, 1.0)], [("row", "<i8"), ("leaf", "<f8")])
    np.save(path / "changes-1.npy", changes)
    pending = [{"revision": 1, "rows": 1, "crc32": zlib.crc32(changes.tobytes())}]
    rewrite(path, json.loads((path / "index.json").read_text()) | {"pending": pending})
    with pytest.raises(RlstatsError, match=f"no row {row}"):
        PriorityIndex.open(path)


@pytest.mark.parametrize("node", [2, 7])
def test_mass_in_the_padding_never_leads_outside_the_arrays(node, tmp_path):
    path = make_index(tmp_path, [1] * 9)
    sums = np.load(path / "sums.npy")
    sums[node], sums[8] = 991, 1000
    np.save(path / "sums.npy", sums)
    rewrite(path, json.loads((path / "index.json").read_text()) | {"total": 1000.0})
    with pytest.raises(RlstatsError, match="damaged"):
        PriorityIndex.open(path).sample(10)


@pytest.mark.parametrize("name", ["leaves.npy", "sums.npy", "minima.npy"])
def test_an_update_does_not_cover_up_damage_beside_its_row(tmp_path, name):
    path = make_index(tmp_path, PRIORITIES)
    nodes = np.load(path / name)
    nodes[1] = 1e-3
    np.save(path / name, nodes)
    with pytest.raises(RlstatsError, match="damaged"):
        PriorityIndex.open(path, writable=True).update([0], [1])


def test_each_missing_file_is_named(path):
    for name, content in contents(path).items():
        (path / name).unlink()
        with pytest.raises(RlstatsError, match=name):
            PriorityIndex.open(path)
        (path / name).write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
        with pytest.raises(RlstatsError, match="git lfs pull"):
            PriorityIndex.open(path)
        (path / name).write_bytes(content)


def test_arrays_of_another_index_are_refused(path, tmp_path_factory):
    shutil.copy(make_index(tmp_path_factory.mktemp("other"), PRIORITIES + 1) / "leaves.npy", path)
    assert refusals(path) >= 5


def test_a_newer_version_is_refused_by_name(path):
    (path / "index.json").write_text('{"format": "rlstats-index", "version": 3}')
    (path / "leaves.npy").unlink()
    with pytest.raises(RlstatsError, match=r"rlstats-index version 3.*Upgrade"):
        PriorityIndex.open(path)


def test_a_byte_order_mark_and_crlf_are_harmless(path):
    (path / "index.json").write_bytes(b"\xef\xbb\xbf" + contents(path)["index.json"].replace(b"\n", b"\r\n"))
    assert refusals(path) == 0


def test_a_header_whose_parts_contradict_each_other_is_refused(tmp_path):
    path = make_index(tmp_path, [1] * 6, [2, 2, 2])
    document = json.loads((path / "index.json").read_text())

    def ending(*ends):
        return {"datasets": [document["datasets"][0] | {"end": end} for end in ends]}

    def scheme(**options):
        return {"scheme": document["scheme"] | options}

    for change, cause in [
        (ending(7, 6), "do not match"),
        (ending(5), "do not match"),
        (scheme(dataset_weights=[0.5, 0.5]), "do not match"),
        (ending(0) | {"rows": 0}, "out of range"),
        ({"episodes": 0}, "out of range"),
        ({"beta": 1.5}, "out of range"),
        ({"pending": [{"revision": 1, "rows": 1, "crc32": 0}]}, "out of range"),
        ({"revision": 1 << 56}, "not a valid int"),
        ({"alpha": -0.5}, "not a valid float"),
        ({"alpha": float("inf")}, r"index\.json"),
        ({"alpha": True}, "not a valid float"),
        (scheme(by="a\0"), "not a valid str"),
        (scheme(window="2"), "not a valid int"),
    ]:
        rewrite(path, document | change)
        with pytest.raises(RlstatsError, match=cause):
            PriorityIndex.open(path)
    for ends in ([-1, 2, 6], [4, 2, 6], [1, 2, 5], [0, 0, 6]):
        np.save(path / "episode_ends.npy", ends)
        rewrite(path, document | {"episodes_crc32": zlib.crc32(np.array(ends).tobytes()), "beta": 1})
        if ends[0]:
            with pytest.raises(RlstatsError, match=r"episode_ends\.npy fails"):
                PriorityIndex.open(path).locate([0])
    assert PriorityIndex.open(path).locate([0])[0].tolist() == [2]


@pytest.mark.parametrize(
    ("added", "removed", "expected"),
    [
        ({".done": "", "_SUCCESS": "", ".DS_Store": "x", "changes-3.npy": "x"}, [], True),
        ({}, ["index.json", "changes-1.npy"], True),
        ({}, ["sums.npy"], True),
        ({}, ["sums.npy", "index.json"], False),
        ({"index.json": '{"format": "other"}'}, ["sums.npy"], False),
        ({"index.json": "[]"}, ["sums.npy"], False),
        ({"notes": ""}, [], False),
        ({".notes": "x"}, [], False),
        ({"sums.npy": None}, ["sums.npy"], False),
    ],
)
def test_only_an_index_with_nothing_else_of_worth_may_be_replaced(added, removed, expected, tmp_path):
    path = shutil.copytree(GOLDEN / "index-v1", tmp_path / "index")
    for name in removed:
        (path / name).unlink()
    for name, text in added.items():
        (path / name).mkdir() if text is None else (path / name).write_text(text)
    assert is_index(path) == expected and not is_index(path / "leaves.npy")
    (path / ".link").symlink_to("nowhere")
    assert not is_index(path)


@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize(("step", "size"), [("_lock_as_reader", 2), ("_load", 2), ("_load", 30)])
def test_an_index_that_is_replaced_while_it_is_opened_is_opened_again(
    step, size, writable, tmp_path, monkeypatch
):
    (tmp_path / "new").mkdir()
    path, new = make_index(tmp_path, [1, 3]), make_index(tmp_path / "new", range(size))
    real = getattr(IndexFolder, step)

    def replace_first(*arguments):
        if new.exists():
            path.rename(tmp_path / "old"), new.rename(path)
        real(*arguments)

    monkeypatch.setattr(IndexFolder, step, replace_first)
    with PriorityIndex.open(path, writable=writable) as index:
        assert np.array_equal(index.probabilities(), normalized(range(size)))
        if writable:
            index.save()


def test_a_save_while_an_index_is_opened_is_no_damage(tmp_path, monkeypatch):
    writer, real = PriorityIndex.open(path := make_index(tmp_path, [1, 1]), writable=True), IndexFolder._load
    reader, news = PriorityIndex.open(path), [3, 2]

    def save_first(*arguments):
        if news:  # This merges the pending file into a new one, and removes it.
            writer.update([0], [news.pop()]), writer.save()
        real(*arguments)

    writer.update([0], [9]), writer.save()
    monkeypatch.setattr(IndexFolder, "_load", save_first)
    assert PriorityIndex.open(path).probabilities().tolist() == [0.75, 0.25]
    assert reader.probabilities().tolist() == [0.5, 0.5]
    news += range(1, 200)
    monkeypatch.setattr("rlstats.index.folder._OPEN_ATTEMPTS", 2)
    with pytest.raises(RlstatsError, match="keeps changing"):
        PriorityIndex.open(path)


def test_a_save_never_writes_through_a_link(tmp_path):
    path = make_index(tmp_path, [1, 1])
    (path / "sums.npy").symlink_to(kept := (path / "sums.npy").rename(tmp_path / "backup.npy"))
    before = kept.read_bytes()
    with PriorityIndex.open(path, writable=True) as index:
        index.update([0], [3]), index.save()
    assert kept.read_bytes() == before and PriorityIndex.open(path).probabilities().tolist() == [0.75, 0.25]
