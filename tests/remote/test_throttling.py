"""A server that throttles is waited for, as long as it asks. The clock here jumps instead of running."""

import pytest

import rlstats
from remote.answers import fields, small_file
from rlstats.files.remote import faults
from storage.test_every_store import WRITERS

# Taken before the fixture of this folder shortens them.
REAL_WAITS = faults._THROTTLED_WAITS


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(aim, monkeypatch):
    monkeypatch.delenv("RLSTATS_RETRIES")
    monkeypatch.setattr(faults, "_THROTTLED_WAITS", REAL_WAITS)
    monkeypatch.setattr(faults, "time", clock := Clock())
    return clock


def throttle(proxy, clock, answer, seconds, part=""):
    """Refuse the paths that hold `part` until the clock shows `seconds`. Return the list of refusals."""
    refused = []

    def fault(request):
        if part in request.path and clock.now < seconds:
            refused.append(request)
            return answer
        return None

    proxy.fault = fault
    return refused


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_waited_for(status, web, clock, tmp_path, caplog):
    path = small_file(tmp_path / "d.h5")
    refused = throttle(web, clock, (status, {"Retry-After": 240}), 240)
    assert fields(f"{web.url}/d.h5") == fields(path)
    assert len(refused) == 1 and clock.now == pytest.approx(240, abs=1)
    assert caplog.text.count("Waiting 240 seconds") == 1


@pytest.mark.parametrize("part", ["/revision/", "cursor=5", ".hdf5"])
@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=299'}, {}])
def test_a_window_of_the_hub_is_outlasted(part, headers, hub, clock, tmp_path):
    path = WRITERS["hdf5 files"](tmp_path)
    for number in range(6):
        (path / f"{number}.txt").touch()
    hub.upstream.commit(path)
    refused = throttle(hub, clock, (429, headers), 299.9, part)
    assert fields("hf://datasets/lab/robot") == fields(path)
    assert refused and (not headers or len(refused) == len({request.path for request in refused}))
    assert sum("/tree/" in one.path and "cursor" not in one.path for one in hub.requests) == 1


def test_a_bucket_that_throttles_is_waited_for(upload, proxy, clock, tmp_path, monkeypatch):
    monkeypatch.setenv("RLSTATS_RETRIES", "2")
    url = upload(path := small_file(tmp_path / "d.h5"))
    throttle(proxy, clock, 503, 2.5)
    assert fields(url) == fields(path) and clock.now > 2.5


def test_throttling_without_end_is_named(web, clock):
    web.fault = lambda request: (429, {"Retry-After": 7200})
    with pytest.raises(rlstats.RlstatsError, match="takes no requests for 120 minutes"):
        rlstats.fit(f"{web.url}/d.h5")
    assert len(web.requests) == 1 and clock.now == 0
    web.fault = lambda request: 429
    with pytest.raises(rlstats.RlstatsError, match="kept throttling"):
        rlstats.fit(f"{web.url}/d.h5")
    assert 300 < clock.now < 330


@pytest.mark.parametrize(("code", "cause"), [("SlowDown", "kept throttling"), ("Busy", "kept failing")])
def test_s3s_code_tells_throttling_from_failure(code, cause):
    error = OSError(
        f"Server returned non-2xx status code: 503 Unavailable: <Error><Code>{code}</Code></Error>"
    )
    assert cause in faults.cause_of(error, "")
