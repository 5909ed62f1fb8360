"""When a failed request is made again, and how long it waits first."""

from __future__ import annotations

import contextlib
import email.utils
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from rlstats.errors import RlstatsError, log
from rlstats.files.remote.faults import LONGEST_NAMED_WAIT, StatusError, is_passing, status_of
from rlstats.files.remote.transfers import setting
from rlstats.files.stopping import stop_if_asked

T = TypeVar("T")

# The first and the longest wait in seconds; each is twice the last. Ten waits of a throttled request outlast
# the five minutes in which the Hugging Face Hub counts requests.
_THROTTLED_WAITS, _FAULT_WAITS = (1.0, 64.0), (0.05, 2.0)
_NOTICED_SECONDS = 4
# As the Hub sends it: no requests remain, and the window ends in t seconds.
_RATE_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)")


class Retries:
    """The retries of all requests to one server, which pause together when it throttles one of them."""

    def __init__(self, server: str, only_throttling: bool) -> None:
        """`only_throttling` is for a client that retries other faults by itself."""
        self._server, self._only_throttling = server, only_throttling
        self.limit = setting("RLSTATS_RETRIES", 10)
        self._paused_until = 0.0

    def run(self, request: Callable[[], T]) -> T:
        attempt, ready_at = 0, 0.0
        while True:
            while (left := max(ready_at, self._paused_until) - time.monotonic()) > 0:
                stop_if_asked()
                time.sleep(min(left, 0.1))
            try:
                return request()
            except RlstatsError:
                raise
            except Exception as error:
                if attempt >= self.limit or (wait := self._wait_after(error, attempt)) is None:
                    raise
            attempt, ready_at = attempt + 1, time.monotonic() + wait

    def _wait_after(self, error: Exception, attempt: int) -> float | None:
        """Return the seconds until the next try, or None if there is to be none."""
        named = error.wait if isinstance(error, StatusError) else 0
        is_throttled = status_of(error) in (429, 503) or named > 0
        if named > LONGEST_NAMED_WAIT or not (
            is_throttled or (is_passing(error) and not self._only_throttling)
        ):
            return None
        first, longest = _THROTTLED_WAITS if is_throttled else _FAULT_WAITS
        wait, now = max(named, min(first * 2.0 ** min(attempt, 30), longest)), time.monotonic()
        if is_throttled:
            if now + wait - max(now, self._paused_until) >= _NOTICED_SECONDS:
                log.warning("%s takes no requests for now. Waiting %.0f seconds.", self._server, wait)
            self._paused_until = max(self._paused_until, now + wait)
        return wait


def named_wait(headers: Mapping[str, str]) -> float:
    """Return the seconds that a refusal asks for in `Retry-After` or `RateLimit`, or 0."""
    # The window's end is given in whole seconds, and may be rounded down.
    waits = [float(seconds) + 1 for seconds in _RATE_LIMIT.findall(headers.get("RateLimit", ""))]
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", after):
        waits.append(float(after))
    else:
        with contextlib.suppress(ValueError):
            # A date is by the server's clock, which may differ from ours.
            date = email.utils.parsedate_to_datetime
            now = date(headers["Date"]).timestamp() if "Date" in headers else time.time()
            waits.append(date(after).timestamp() - now)
    return max([0.0, *waits])
