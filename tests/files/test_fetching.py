"""The spool, the requests and the retries of remote files, with no network. tests/remote has the servers."""

import contextlib
import email.utils
import errno
import os
import pickle
import random
import threading
import types

import pytest

from pacing import wait_until
from rlstats import RlstatsError
from rlstats.files.remote import blob, faults
from rlstats.files.remote.backend import Address, Backend, Download
from rlstats.files.remote.faults import StatusError, UnusableAnswerError
from rlstats.files.remote.location import RemoteLocation, locate_url
from rlstats.files.threads import READS_ONCE

CONTENT = random.Random(0).randbytes(300_000)


def remote(size=300_000, capacity=None):
    """Return a blob whose requests are made at once, on this thread, and their list."""

    def fetch(span, take):
        asked.append((span.start, span.stop))
        for at in range(0, len(span), 3000):
            take(at, CONTENT[span.start + at : min(span.start + at + 3000, span.stop)])

    asked, spool = [], blob.Spool(1)
    spool.capacity = capacity or spool.capacity
    transfers = types.SimpleNamespace(spool=spool, start=lambda work, is_awaited=False: work())
    return blob.RemoteBlob(f"url {size}", size, fetch, transfers), asked


@pytest.mark.parametrize("reads_once", [False, True])
def test_any_reads_give_the_bytes_however_small_the_spool(monkeypatch, reads_once):
    monkeypatch.setattr(blob, "EXTENT_BYTES", 9000), monkeypatch.setattr(blob, "SMALL_FILE_BYTES", 100)
    (file, _), chance, token = remote(capacity=50_000), random.Random(0), READS_ONCE.set(reads_once)
    try:
        for _ in range(150):
            starts = [chance.randrange(0, 280_000, 500) for _ in range(2)]
            spans = [range(start, start + chance.choice([0, 1, 500, 9000, 20_000])) for start in starts]
            found = (
                file.read_ranges(spans)
                if chance.random() < 0.5
                else (file.read(s.start, len(s)) for s in spans)
            )
            assert list(map(bytes, found)) == [CONTENT[span.start : span.stop] for span in spans]
    finally:
        READS_ONCE.reset(token)
    assert bytes(file.read(299_999, 1)) == CONTENT[-1:]
    for offset in (-1, 299_999):
        with pytest.raises(EOFError):
            file.read(offset, 2)


@pytest.mark.parametrize(
    ("size", "spans", "requests"),
    [
        (65_536, [(9, 10)], [(0, 65_536)]),
        (65_536, [(65_536, 70_000)], []),
        (65_537, [(9, 10)], [(9, 10)]),
        (300_000, [(1124, 1200), (0, 100), (5, 5)], [(0, 1200)]),
        (300_000, [(0, 100), (1125, 1200)], [(0, 100), (1125, 1200)]),
        (300_000, [(0, 50_000), (55_000, 55_001), (10, 20)], [(0, 50_000), (55_000, 55_001)]),
        (300_000, [(0, 50_000), (55_000, 55_001)], [(0, 55_001)]),
        (300_000, [(0, 50_000), (55_001, 999_999)], [(0, 50_000), (55_001, 300_000)]),
    ],
)
def test_small_files_come_whole_and_near_ranges_together(size, spans, requests):
    file, asked = remote(size)
    for _ in range(2):
        file.prefetch(range(*span) for span in spans)
    assert asked == requests


def test_a_short_read_takes_a_page_and_a_prefetch_runs_only_so_far_ahead(monkeypatch):
    file, asked = remote()
    file.read(7, 0), file.read(5000, 1), file.read(4990, 20), file.has(range(100_000, 100_001))
    assert asked == [(5000, 9096), (4990, 5000), (98_304, 106_496)] and file.has(range(99_000, 99_001))
    monkeypatch.setattr(blob, "EXTENT_BYTES", 5000)
    file, asked = remote(capacity=80_000)
    file.prefetch([range(100_000)])
    assert asked == [(0, 5000), (5000, 10_000)]
    file.read(0, 1)
    assert asked[2:] == [(10_000, 15_000)]


@pytest.mark.parametrize(
    ("size", "episodes", "is_whole"),
    [(33_000, 33, True), (33_001, 33, False), (32_000, 32, False), (50_000, 99, True), (50_001, 99, False)],
)
def test_a_file_of_many_small_episodes_is_fetched_whole_if_it_fits(
    size, episodes, is_whole, monkeypatch, caplog
):
    monkeypatch.setattr(blob, "SMALL_EPISODE_BYTES", 1000), monkeypatch.setattr(blob, "EXTENT_BYTES", 9000)
    blob._warn_of_many_requests.cache_clear()
    file, asked = remote(size, 100_000)
    file.expect_episodes(episodes), file.expect_episodes(episodes)
    assert (file.is_whole, sum(stop - start for start, stop in asked)) == (is_whole, size * is_whole)
    assert ("RLSTATS_SPOOL_MB to at least 1." in caplog.text) == (size == 50_001)
    if is_whole:
        descriptor, start, stop = file.on_disk()
        assert os.pread(descriptor, stop - start, start) == CONTENT[:size]
        file._spool.reserve(60_000), file._spool.reserve(30_000)
    assert file.on_disk() is None


def test_room_that_is_given_back_is_used_again_unless_it_is_old():
    spool = blob.Spool(1)
    spool.capacity = 64
    assert [spool.reserve(16), spool.reserve(16)] == [0, 16]
    spool.release(0, 16)
    assert [spool.reserve(16), spool.reserve(1)] == [0, 32]
    spool.release(0, 16)
    assert [spool.reserve(16), spool.reserve(15), spool.holds(0)] == [33, 49, True]
    assert [spool.reserve(30), spool.reserve(30), spool.reserve(5)] == [64, 94, 128]
    assert (spool.holds(68), spool.holds(69)) == (False, True)


def test_a_full_disk_under_the_spool_is_named(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(faults.TransferError, match=r"TMPDIR.*RLSTATS_SPOOL_MB.*No space"):
        blob.Spool(1).write(0, b"1")


def test_requests_in_flight_are_bounded_and_an_awaited_one_goes_first():
    transfers, gates, begun = blob.Transfers(), threading.Semaphore(0), threading.Semaphore(0)
    order = []
    transfers.allow(0)
    for name in [*range(blob.FEWEST_REQUESTS), "later", "awaited"]:
        work = lambda name=name: (order.append(name), begun.release(), gates.acquire())  # noqa: E731
        transfers.start(work, is_awaited=name == "awaited")
        assert isinstance(name, str) or begun.acquire(timeout=60)
    for _ in range(2):
        gates.release()
        assert begun.acquire(timeout=60)
    gates.release(9)
    assert order == [0, 1, 2, 3, "awaited", "later"]


def test_no_request_keeps_a_process_alive_and_an_idle_queue_has_no_threads():
    transfers, threads = blob.Transfers(), []
    transfers.start(lambda: threads.append(threading.current_thread()))
    wait_until(lambda: threads)
    threads[0].join()
    assert threads[0].daemon and transfers._threads == 0


def test_a_reader_puts_its_own_request_before_those_that_are_made_ahead(monkeypatch):
    monkeypatch.setattr(blob, "EXTENT_BYTES", 5000)
    (file, _), awaited = remote(), []
    file._transfers.start = lambda work, is_awaited=False: (awaited.append(is_awaited), work())
    file.read(0, 9000), file.prefetch([range(9000)])
    assert awaited == [True, False]


@pytest.mark.parametrize(
    ("url", "parts", "name"),
    [
        ("S3://lab", ("s3://lab", "", "", ""), "lab"),
        ("gs://lab/./a//b%20c?/", ("gs://lab", "a/b%20c?", "", ""), "b%20c?"),
        ("http://127.0.0.1:1/a/b%20c/#d", ("http://127.0.0.1:1", "a/b c", "", ""), "b c"),
        (
            "https://me:a@b@127.0.0.1/a%2Bb?key=1",
            ("https://127.0.0.1", "a+b", "me:a@b", "/a%2Bb?key=1"),
            "a+b",
        ),
    ],
)
def test_a_url_is_taken_apart_without_a_request_and_shown_without_its_secrets(url, parts, name):
    pytest.importorskip("obstore")
    place = locate_url(url, True, "")
    base, root, _, login, signed, *_ = place.backend.address
    assert ((base, root, login, signed), place.name, str(place)) == (
        parts,
        name,
        f"{base}/{root}".rstrip("/"),
    )


class Shelf(Backend):
    """Objects in a dict. `alter` may change the pieces of each answer."""

    def __init__(self, objects, root="", alter=lambda pieces: pieces):
        super().__init__(Address("shelf://lab", root, False))
        self.objects, self.alter, self.asked = objects, alter, []

    def meta(self, key):
        return {"size": len(self.objects[key]), "e_tag": f'"{hash(self.objects[key])}"'}

    @contextlib.contextmanager
    def download(self, key, span):
        self.asked.append(span)
        content = self.objects[key][slice(span.start, span.stop) if span else slice(None)]
        yield Download(self.meta(key), self.alter([content[:4], content[4:]]))

    def look_up(self, key):
        return self.state_of(key, self.meta(key)) if key in self.objects else None

    def list_folder(self, key):
        return []

    def list_tree(self, key):
        self.asked.append("tree")
        return [(name, self.look_up(name)) for name in self.objects if f"{name}/".startswith(f"{key}/")]

    def at(self, key):
        return RemoteLocation(self.address.base, key, self)


def test_one_listing_gives_all_folders_and_their_markers_are_no_files():
    objects = {"d": b"", "d/a/x": b"1", "d/a": b"", "d/a/b/y": b"22", "d/z": b"", "dd": b"333"}
    shelf = Shelf(objects, "d")
    listed = {key: dict(shelf.at(key).entries()) for key in ("d", "d/a", "d/a/b", "d/z")}
    assert listed == {
        "d": {"a": True, "z": False},
        "d/a": {"x": False, "b": True},
        "d/a/b": {"y": False},
        "d/z": {},
    }
    sizes = [(state := shelf.at(key).stat()) and state.size for key in [*objects, "d/absent"]]
    assert sizes == [None, 1, None, 2, 0, 3, None] and shelf.asked == ["tree"]
    shelf.list_folder = lambda key: [("d", True), ("dd", False)]
    assert dict(shelf.at("").entries()) == {"d": True, "dd": False}
    objects["d/new"] = b"1"
    assert not shelf.at("d/new").stat()
    shelf.at("d").refresh()
    assert shelf.at("d/new").read_bytes() == b"1"
    assert [shelf.at("d/z").is_same(Shelf({}).at(key)) for key in ("d/z", "d")] == [True, False]
    file = Shelf(objects, "dd")
    assert not file.at("dd").is_folder() and not file.asked


def test_an_answer_that_breaks_off_is_carried_on_where_it_stopped(monkeypatch):
    def breaking(pieces):
        yield pieces[0]
        raise ConnectionResetError

    monkeypatch.setattr(faults, "_FAULT_WAITS", (0, 0))
    shelf = Shelf({"x": b"0123456789"}, "x", breaking)
    assert shelf.at("x").read_bytes() == b"0123456789" and shelf.asked == [None, range(4, 10), range(8, 10)]


@pytest.mark.parametrize(("alter", "came"), [(lambda pieces: pieces[:1], 4), (lambda pieces: pieces * 2, 20)])
def test_an_answer_of_another_length_is_never_data(alter, came):
    place = Shelf({"x": b"0123456789"}, "x", alter).at("x")
    for attempt in (place.read_bytes, place.raise_transfer_failure):
        with pytest.raises(faults.TransferError, match=f" {came} bytes came where 10 "):
            attempt()


@pytest.mark.parametrize(
    ("error", "waits", "cause"),
    [
        (StatusError(400, "", 0), [], "refused the request (HTTP 400)"),
        (StatusError(401, "", 0), [], "denied (HTTP 401). Log in."),
        (StatusError(403, "", 7), [7, 7, 7], "denied (HTTP 403)"),
        (StatusError(404, "", 0), [], "not found (HTTP 404)"),
        (StatusError(408, "", 0), [0.05, 0.1, 0.2], "HTTP 408"),
        (StatusError(429, "", 0), [1, 2, 4], "kept throttling"),
        (StatusError(499, "", 0), [], "refused the request"),
        (StatusError(500, "", 0), [0.05, 0.1, 0.2], "kept failing"),
        (StatusError(503, "", 0), [1, 2, 4], "kept failing"),
        (StatusError(504, "", 0), [0.05, 0.1, 0.2], "kept failing"),
        (StatusError(503, "", 900), [900] * 3, "kept failing"),
        (StatusError(503, "", 901), [], "for 15 minutes"),
        (UnusableAnswerError("Its own words."), [], "Its own words."),
        (OSError("Certificate expired"), [], "SSL_CERT_FILE"),
        (OSError("error loading credentials"), [0.05, 0.1, 0.2], "no credentials were found. Log in."),
        (OSError("credentials refused, status code: 403"), [], "denied (HTTP 403)"),
        (OSError("odd at http://host/credentials"), [0.05, 0.1, 0.2], "failed (OSError)"),
    ],
)
def test_each_failure_has_its_waits_and_its_cause(error, waits, cause, monkeypatch):
    def request():
        times.append(clock.now)
        raise error

    clock, times = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now), []
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + max(seconds, 1e-9))
    monkeypatch.setattr(faults, "time", clock), monkeypatch.setenv("RLSTATS_RETRIES", "3")
    for only_throttling in (False, True):
        with pytest.raises(type(error)):
            faults.Retries("server", only_throttling).run(request)
        due = [wait for wait in waits if wait >= 1 or not only_throttling]
        assert [times[i] - times[i - 1] for i in range(1, len(times))] == pytest.approx(due, abs=1e-3)
        times.clear()
    assert cause in faults.cause_of(error, "Log in.")


def test_of_a_clients_words_only_a_code_or_a_first_line_without_urls_is_passed_on():
    error = type("GenericError", (Exception,), {})("Odd at http://127.0.0.1/?key=hush then 'hush'\nhush")
    assert "failed (Odd at then)." in faults.cause_of(error, "")
    error = OSError("status code: 503 <Code>SlowDown</Code> hush <Code>Other</Code>")
    assert "kept throttling requests (HTTP 503 SlowDown)." in faults.cause_of(error, "")


def test_a_date_to_come_back_at_is_by_the_servers_clock():
    now, later = (email.utils.formatdate(seconds, usegmt=True) for seconds in (1000, 1090))
    assert faults.named_wait({"Date": now, "Retry-After": later}) == 90
    for nonsense in ("soon", "-5", "inf", email.utils.formatdate(0, usegmt=True)):
        assert faults.named_wait({"Date": now, "Retry-After": nonsense}) == 0


def test_a_setting_must_be_a_whole_number(monkeypatch):
    monkeypatch.setenv("RLSTATS_RETRIES", "-1")
    with pytest.raises(RlstatsError, match="RLSTATS_RETRIES must be a whole number, not '-1'"):
        faults.Retries("server", False)


@pytest.mark.parametrize(
    ("reads_once", "size", "requests"), [(True, 65_537, 2), (True, 65_536, 1), (False, 70_000, 1)]
)
def test_large_ranges_that_are_read_once_give_their_room_to_the_next(reads_once, size, requests):
    (file, asked), token = remote(), READS_ONCE.set(reads_once)
    try:
        file.prefetch([range(100, 100 + size)])
        file.read(100, size - 1), file.read(100, 0)
        assert len(asked) == 1 and file.has(range(5000, 5001))
        file.read(99 + size, 1)
        assert bytes(file.read(100, size)) == CONTENT[100 : 100 + size]
    finally:
        READS_ONCE.reset(token)
    assert len(asked) == requests and file._spool.reserve(1) < 2 * size


def test_the_spool_finishes_a_write_that_the_system_cuts_short(monkeypatch):
    whole = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, content, at: whole(descriptor, content[:999], at))
    assert bytes(remote()[0].read(0, 9000)) == CONTENT[:9000]


@pytest.mark.parametrize(
    ("status", "cause"), [(404, "changed while"), (416, "changed while"), (403, "denied")]
)
def test_a_failed_request_is_told_to_its_reader_and_made_again_for_the_next(status, cause):
    def refuse(pieces):
        raise StatusError(status, "", 0)

    shelf = Shelf({"x": CONTENT}, "x", refuse)
    (file := shelf.open("x")).expect_episodes(99)
    assert file.on_disk() is None
    with pytest.raises(faults.TransferError, match=cause):
        file.read(0, 9)
    shelf.alter = list
    assert bytes(file.read(0, 9)) == CONTENT[:9]


def test_a_service_without_a_tree_is_listed_by_folder_and_is_the_same_visit_after_pickling():
    shelf = Shelf({"a": b"1"})
    shelf.list_tree = lambda key: None
    shelf.list_folder = lambda key: [("a", shelf.look_up("a")), ("b", True), ("c", False)]
    assert dict(shelf.at("").entries()) == {"a": False, "b": True, "c": False}
    shelf.objects.clear()
    assert pickle.loads(pickle.dumps(shelf.at("a"))).state().size == 1


def test_a_throttled_request_holds_up_the_others_and_a_long_wait_is_announced_once(monkeypatch, caplog):
    monkeypatch.setattr(faults, "time", types.SimpleNamespace(monotonic=lambda: 1000.0))
    retries, said = faults.Retries("server", False), []
    for seconds in (3, 6, 10, 5):
        retries._wait_after(StatusError(429, "", seconds), 0)
        said.append((retries._paused_until, len(caplog.messages)))
    assert said == [(1003, 0), (1006, 0), (1010, 1), (1010, 1)]
    assert faults.named_wait({"RateLimit": '"api";r=0;t=7', "Retry-After": "2.5"}) == 8


def test_the_room_that_a_warning_asks_for_is_over_twice_the_file(caplog):
    blob._warn_of_many_requests.cache_clear()
    blob._warn_of_many_requests("url", 20_000_000)
    assert "RLSTATS_SPOOL_MB to at least 41." in caplog.text
