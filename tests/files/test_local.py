"""Local files against Python's own: readers, paths, documents, fingerprints, copies and zip members."""

import errno
import io
import os
import random
import re
import shutil
import struct
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from memory_location import MemoryLocation
from rlstats import RlstatsError
from rlstats.files import buffers, fingerprints, places, writes, zip_members
from rlstats.files.location import BlobReader, FileState, LocalPath, OpenFile, read_exactly

CONTENT = random.Random(0).randbytes(3000)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "bytes").write_bytes(CONTENT)
    return LocalPath(str(tmp_path / "bytes"))


@pytest.mark.parametrize("is_local", [True, False])
def test_a_blob_reads_and_seeks_like_any_file(file, is_local):
    blob = (file if is_local else MemoryLocation("x", {"x": CONTENT})).open()
    chance, ours, theirs = random.Random(1), BlobReader(blob), io.BytesIO(CONTENT)
    assert blob.has(range(9)) and ours.readable() and ours.seekable() and ours.read(2) == theirs.read(2)
    for _ in range(200):
        whence, target = chance.randrange(3), chance.choice([0, 1, 1500, 2999, 3000, 3001])
        offset = target - (0, theirs.tell(), 3000)[whence]
        assert ours.seek(offset, whence) == theirs.seek(offset, whence)
        size = chance.choice([None, -1, 0, 1, 2, 1500, 4000])
        assert ours.read(size) == theirs.read(size)
        own, other = bytearray(7), bytearray(7)
        assert (ours.readinto(own), own, ours.tell()) == (theirs.readinto(other), other, theirs.tell())
    assert ours.seek(5) == 5 and ours.read() == CONTENT[5:]
    with pytest.raises(OSError):
        ours.seek(-1)
    assert list(map(bytes, blob.read_ranges(iter([range(9, 12), range(2)])))) == [CONTENT[9:12], CONTENT[:2]]


def test_a_read_that_the_system_cuts_short_is_carried_on(file, monkeypatch):
    whole, out, opened = os.preadv, np.zeros((100, 2), ">f4"), file.open()

    def at_most_99(descriptor, targets, offset):
        return whole(descriptor, [np.frombuffer(targets[0], np.uint8)[:99]], offset)

    monkeypatch.setattr(os, "preadv", at_most_99)
    read_exactly(opened.descriptor, 7, out)
    assert out.tobytes() == CONTENT[7:807]


def test_a_file_closes_with_its_last_reference(file):
    descriptor = OpenFile(file).descriptor
    with pytest.raises(OSError):
        os.fstat(descriptor)


@pytest.mark.parametrize(
    ("path", "folder", "below"),
    [
        ("a/b/c", "a", "b/c"),
        ("ab/c", "a", None),
        ("a", "a", None),
        ("/", "/", None),
        (".", ".", None),
        ("/a", "/", "a"),
        ("a/b", ".", "a/b"),
    ],
)
def test_a_path_below_a_folder_is_its_child(path, folder, below):
    assert LocalPath(path).path_below(LocalPath(folder)) == below
    assert below is None or LocalPath(folder).child(below) == LocalPath(path)
    assert LocalPath(path).name == Path(path).name


def test_only_what_is_surely_absent_is_absent(file):
    folder = file.parent
    assert [one.stat() for one in (folder, folder.child("absent"), file.child("x"))] == [None] * 3
    assert list(file.entries()) == list(file.checked_entries(bool)) == []
    with pytest.raises(FileNotFoundError, match="absent is missing"):
        folder.child("absent").state()
    os.link(file, folder.child("twin"))
    shutil.copy(file, folder.child("copy"))
    others = [folder.child("twin"), folder.child("copy"), MemoryLocation("bytes", {})]
    assert [file.is_same(other) for other in others] == [True, False, False]
    assert [others[2].is_same(MemoryLocation(key, {})) for key in ("bytes", "other")] == [True, False]
    os.symlink("nowhere", folder.child("link"))
    with pytest.raises(FileNotFoundError, match="dangling"):
        folder.child("link").stat()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "no dataset"),
        ("", "no dataset"),
        (["a", ""], "no dataset"),
        ({"a": 1}, "not dict"),
        (b"a", "bytes"),
        (["a", 3], "not list"),
        (Path("s3://lab/a"), "begins with s3:/"),
    ],
)
def test_what_names_no_dataset_is_refused(given, message):
    with pytest.raises(RlstatsError, match=message):
        places.locate_datasets(given)


def test_a_local_path_is_no_url_but_may_look_like_a_flattened_one(tmp_path, monkeypatch):
    for wrong, message in [(3, "as int"), ("s3://lab/a", "a URL"), (MemoryLocation("a", {}), "a URL")]:
        with pytest.raises(RlstatsError, match=message):
            places.local_path(wrong)
    monkeypatch.chdir(tmp_path)
    os.mkdir("s3:")
    assert places.local_path("s3:/lab") == Path("s3:/lab")


@pytest.mark.parametrize(
    ("own", "shared", "folder"),
    [("/own", "/all", "/own/x"), ("", "/all", "/all/rlstats/x"), ("", "", "/me/.cache/rlstats/x")],
)
def test_the_cache_lies_where_the_environment_says(own, shared, folder, monkeypatch):
    for name, value in {"RLSTATS_CACHE_DIR": own, "XDG_CACHE_HOME": shared, "HOME": "/me"}.items():
        monkeypatch.setenv(name, value)
    assert places.cache_folder("x") == Path(folder)


def test_anonymity_lasts_for_its_block_and_no_inner_one_lifts_it():
    with places.anonymously(False):
        assert not places.is_anonymous()
        with places.anonymously(), places.anonymously(False):
            assert places.is_anonymous()
        assert not places.is_anonymous()


def test_a_document_takes_only_its_own_size_in_memory_and_has_a_limit(file, monkeypatch):
    tracemalloc.start()
    try:
        assert places.read_document(file) == CONTENT and tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(places, "MAX_BYTES", 3000)
    assert places.read_document(file) == CONTENT
    monkeypatch.setattr(places, "MAX_BYTES", 2999)
    with pytest.raises(RlstatsError, match="larger than"):
        places.read_document(file)
    assert places.read_document("/dev/zero") == bytes(2999)


def test_fingerprints_know_content_names_and_how_much_was_read(tmp_path, file):
    def of(folder, name, content):
        (path := tmp_path / folder / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        return fingerprints.fingerprint([own := LocalPath(str(path))], own.parent)

    first, moved = of("a", "x", b"12"), of("b", "x", b"12")
    assert first.proof == moved.proof and first.stamp != moved.stamp and first.size == 2
    assert len({first.digest, of("b", "y", b"12").digest, of("b", "x", b"13").digest}) == 3
    assert fingerprints.fingerprint([file], file) == fingerprints.fingerprint([file])
    whole, large = of("a", "x", bytes(1 << 20)), of("a", "x", bytes((1 << 20) + 1))
    assert (whole.sampled, large.sampled, large.proof) == (False, True, large.stamp)
    ends = [of("a", "x", content).digest for content in (b"1" + bytes(1 << 20), bytes(1 << 20) + b"1")]
    assert len({large.digest, *ends}) == 3
    assert fingerprints.checksum([file, file]) == f"{zlib.crc32(CONTENT * 2):08x}"


def test_scratch_is_reused_while_it_is_large_enough_and_small_enough(monkeypatch):
    with buffers.borrow() as scratch:
        scratch.bytes("own", 10)
        held = scratch.buffers["own"]
        assert np.shares_memory(scratch.bytes("own", len(held)), held)
        assert len(scratch.bytes("own", len(held) + 1)) == len(held) + 1
        monkeypatch.setattr(buffers, "_KEEP_BYTES", sum(map(len, scratch.buffers.values())))
    with buffers.borrow() as again:
        assert again is scratch
        again.bytes("more of its own", 1)
    with buffers.borrow() as fresh:
        assert fresh is not scratch


def test_a_cache_drops_what_was_used_least_recently_and_forgets_by_owner():
    cache, one, other = buffers.Cache(30_000), object(), object()
    keys = [(one, 0), (one, 1), (other, 2), (other, 3)]
    for key in keys:
        cache.get(keys[0]), cache.put(key, key[1], 8000)
    assert list(map(cache.get, keys)) == [0, None, 2, 3]
    cache.forget(other)
    assert [*map(cache.take, keys), cache.get(keys[0])] == [0, None, None, None, None]
    cache.put(keys[0], "alone", 10**9)
    assert cache.get(keys[0]) == "alone"


@pytest.mark.parametrize("kernel", ["copies", "refuses", "lacks the call", "is remote"])
@pytest.mark.parametrize(("start", "stop"), [(0, 3000), (5, 2005), (5, 2006), (0, 0), (0, 1)])
def test_copies_in_any_order_give_the_bytes(file, tmp_path, monkeypatch, kernel, start, stop):
    def refuse(*arguments):
        raise OSError(errno.EXDEV, "another file system")

    monkeypatch.setattr(writes, "COPY_BYTES", 1000), monkeypatch.setattr(writes, "_BUFFER_BYTES", 300)
    if kernel == "refuses":
        monkeypatch.setattr(os, "copy_file_range", refuse, raising=False)
    elif kernel == "lacks the call":
        monkeypatch.delattr(os, "copy_file_range", raising=False)
    elif kernel == "is remote":
        file = MemoryLocation("x", {"x": CONTENT})
    target, unflushed = tmp_path / "new/copy", writes.Unflushed()
    for copy in reversed(writes.copies_of(file, str(target), start, stop)):
        writes.copy_bytes(copy, unflushed)
    assert target.read_bytes() == bytes(start) + CONTENT[start:stop]
    assert unflushed.flush(tmp_path) == {str(target)} and not unflushed.flush(tmp_path)
    with pytest.raises(RlstatsError, match="changed while"):
        writes.copy_bytes(writes.Copy(file, str(target), 2999, 2), unflushed)


def test_a_flush_reaches_each_file_and_its_folders_up_to_the_top(tmp_path, monkeypatch):
    flushed, unflushed = [], writes.Unflushed()
    monkeypatch.setattr(writes, "flush_path", flushed.append)
    for name, content in [("a/b/x", b"longer"), ("a/b/x", b"short"), ("a/y", np.ones((2, 1), "<u2"))]:
        writes.write_whole(tmp_path / name, content, unflushed)
    unflushed.flush(tmp_path)
    assert sorted(flushed) == [str(tmp_path / name) for name in ("", "a", "a/b", "a/b/x", "a/y")]
    assert [(tmp_path / name).read_bytes() for name in ("a/b/x", "a/y")] == [b"short", b"\1\0\1\0"]


MEMBER = bytes(random.Random(0).choices(b"abc", k=5000))


def archived(folder, method, damage=lambda content, info: None):
    """Return a location, its blob and the entry of a member whose own header has extra bytes."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("first", b"1")
        info = zipfile.ZipInfo("member")
        info.extra = struct.pack("<HH4x", 0x7777, 4)
        archive.writestr(info, MEMBER, method)
    damage(content := bytearray(packed.getvalue()), info)
    (folder / "a.zip").write_bytes(content)
    return (location := LocalPath(str(folder / "a.zip"))), location.open(), info


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_any_range_of_a_zip_member_has_its_bytes(tmp_path, monkeypatch, method, scattered):
    for name, size in {"PIECE_BYTES": 700, "_LEAST_SPACING": 900, "_INPUT_BYTES": 50}.items():
        monkeypatch.setattr(zip_members, name, size)
    read = zip_members.open_member(*archived(tmp_path, method), scattered=scattered)
    for start, stop in [(0, 5000), (0, 1), (1, 900), (900, 901), (901, 3000), (901, 902), (4999, 5000)]:
        read(start, out := np.zeros(stop - start, np.uint8))
        assert out.tobytes() == MEMBER[start:stop]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_start_of_a_member_is_verified_if_it_is_all_of_it(tmp_path, method):
    _, blob, info = archived(tmp_path, method)
    assert zip_members.read_start(blob, zip_members.place_of(blob, info), 5000) == MEMBER
    wanted, offset = zip_members.stored_range(info, range(9999)), zip_members.data_offset(blob, info)
    skipped = zip_members.stored_range(info, range(70, 9999)).start - wanted.start
    assert skipped == (70 if method == zipfile.ZIP_STORED else 0)
    assert wanted.start == info.header_offset and 0 <= wanted.stop - offset - info.compress_size < 64
    info.CRC ^= 1
    place = zip_members.place_of(blob, info)
    assert zip_members.read_start(blob, place, 4999)[:99] == MEMBER[:99]
    with pytest.raises(ValueError, match="CRC-32"):
        zip_members.read_start(blob, place, 5000)
    info.flag_bits |= 1
    assert zip_members.place_of(blob, info) is None
    assert zip_members.place_of(*archived(tmp_path, zipfile.ZIP_BZIP2)[1:]) is None


@pytest.mark.parametrize(
    ("method", "damage", "message"),
    [
        (zipfile.ZIP_STORED, lambda content, info: content.insert(999, 0), "CRC-32"),
        (zipfile.ZIP_STORED, lambda content, info: content.insert(0, 0), "header"),
        (zipfile.ZIP_DEFLATED, lambda content, info: setattr(info, "CRC", 0), "CRC-32"),
        (zipfile.ZIP_DEFLATED, lambda content, info: setattr(info, "file_size", 5001), "ends early"),
        (zipfile.ZIP_DEFLATED, lambda content, info: content.__delitem__(slice(500, None)), "ends early"),
    ],
)
def test_a_damaged_member_is_not_opened(tmp_path, method, damage, message):
    with pytest.raises((ValueError, EOFError), match=message):
        zip_members.open_member(*archived(tmp_path, method, damage), scattered=False)


def test_samples_are_evenly_spaced_over_all_files_and_stop_where_each_does():
    step, window = 20_000, 16 << 10
    size, cut = 63 * step + window, 10 * step + 5
    first = [range(n * step, min(n * step + window, cut)) for n in range(11)]
    second = [range(n * step - cut, n * step - cut + window) for n in range(11, 64)]
    assert fingerprints._samples([0, cut, cut, size]) == {0: first, 2: second}


def test_a_stamp_begins_with_its_first_file_and_has_the_form_that_indices_hold(file):
    (other := file.parent.child("other")).local.touch()
    alone, both = fingerprints.fingerprint([file]), fingerprints.fingerprint([file, other])
    assert re.fullmatch("[0-9a-f]{12}:[0-9a-f]{12} [0-9a-f]{32}", f"{alone.stamp} {alone.digest}")
    assert alone.stamp[:13] == both.stamp[:13] and alone.stamp != both.stamp


def test_a_tag_stands_for_all_the_bytes_of_a_large_file(monkeypatch):
    monkeypatch.setattr(MemoryLocation, "stat", lambda self: FileState(1 << 30, 0, self.key, "tag"))
    assert not fingerprints.fingerprint([MemoryLocation("x", {})]).sampled


def test_written_files_are_plain_and_large_ranges_start_for_the_disk_at_once(tmp_path, monkeypatch):
    started, least = [], 256 << 10
    monkeypatch.setattr(
        writes, "_sync_file_range", lambda _, at, size, how: started.append((at.value, size.value, how))
    )
    for name, size in [("new/small", least - 1), ("large", least)]:
        writes.write_whole(tmp_path / name, bytes(size), writes.Unflushed())
        assert (tmp_path / name).stat().st_mode & 0o111 == 0
    writes.start_flush(0, least, least + 1), writes.start_flush(0, 7, least + 7)
    monkeypatch.setattr(writes, "_sync_file_range", None)
    writes.start_flush(0, 0, least)
    assert started == [(0, least, 2), (7, least, 2)]  # 2 is SYNC_FILE_RANGE_WRITE.


def test_a_folder_that_another_writer_has_just_made_is_no_error(tmp_path, monkeypatch):
    real = os.makedirs
    monkeypatch.setattr(os, "makedirs", lambda path, **options: (real(path), real(path, **options)))
    writes.write_whole(tmp_path / "new/x", b"1", writes.Unflushed())
    assert (tmp_path / "new/x").read_bytes() == b"1"


def test_the_start_of_a_stored_member_is_at_least_what_was_asked_for(tmp_path):
    _, blob, info = archived(tmp_path, zipfile.ZIP_STORED)
    assert zip_members.read_start(blob, zip_members.place_of(blob, info), 600)[:600] == MEMBER[:600]


def test_each_reader_of_a_deflated_member_keeps_one_bookmark_and_the_oldest_go(tmp_path, monkeypatch):
    (
        monkeypatch.setattr(zip_members, "_RECENT_BOOKMARKS", 3),
        monkeypatch.setattr(zip_members, "_INPUT_BYTES", 1),
    )
    read, kept = zip_members.open_member(*archived(tmp_path, zipfile.ZIP_DEFLATED), scattered=False), []
    for start in (0, 10, 100, 200, 300):
        read(start, np.empty(10, np.uint8))
        kept.append([one.position for one in read.__self__._recent])
    assert kept == [[10], [20], [110, 20], [210, 110, 20], [310, 210, 110]]


def test_a_deflated_member_that_ends_early_is_not_read_on_into_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(zip_members, "_INPUT_BYTES", 10)
    location, blob, info = archived(
        tmp_path, zipfile.ZIP_DEFLATED, lambda content, _: content.extend(bytes(999))
    )
    info.file_size, real, offsets = 5001, blob.read_up_to, []
    monkeypatch.setattr(blob, "read_up_to", lambda offset, size: offsets.append(offset) or real(offset, size))
    with pytest.raises(EOFError):
        zip_members.open_member(location, blob, info, scattered=False)
    assert max(offsets) <= zip_members.data_offset(blob, info) + info.compress_size + 10
