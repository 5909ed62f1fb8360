"""Say why a request failed, and decide when to make it again.

A client's own error text may repeat a signed URL or a header, so it is never passed on.
"""

from __future__ import annotations

import contextlib
import email.utils
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from rlstats.errors import RlstatsError, UsageError, log
from rlstats.files.threads import stop_if_asked

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,40})</Code>")
IGNORES_RANGES = "its server ignores byte ranges. Download it, or use a server that honours them."
_LATER = "Try again later."
_NETWORK = "Check the address, the network and any proxy."
# Each pattern is looked for in a client's error text. The first table has faults that retrying cannot cure.
_LASTING_CAUSES = {
    "notsupportederror": IGNORES_RANGES,
    "redirect without location": "its bucket lies in another region. Set AWS_REGION.",
    "account must be specified": "no storage account is named. Set AZURE_STORAGE_ACCOUNT_NAME.",
    "certificate": "its server's certificate is not trusted. Check the address, or set SSL_CERT_FILE.",
}
_CAUSES = _LASTING_CAUSES | {
    "incompleteread|body error": f"the answer kept breaking off. {_LATER}",
    "timed ?out": f"the server kept timing out. {_NETWORK}",
    "refused": f"the connection was refused. {_NETWORK}",
    "dns error|failed to resolve": f"its host was not found. {_NETWORK}",
    "reset|incompletemessage|disconnected": f"the connection kept being reset. {_NETWORK}",
}
_NO_CREDENTIALS = re.compile(r"credential|token request|metadata\.google|169\.254\.", re.IGNORECASE)
_LONGEST_NAMED_WAIT = 15 * 60
CHANGED = "changed while it was being read. Run again when its writer is done."


class TransferError(RlstatsError):
    """Bytes did not arrive. Unlike other errors, this does not mean that the data is damaged."""


class StatusError(Exception):
    """A web server refused a request, with the Hub's `code` for the cause and the seconds to `wait`."""

    def __init__(self, status: int, code: str, wait: float) -> None:
        super().__init__(f"status code: {status}")
        self.code, self.wait = code, wait


class UnusableAnswerError(Exception):
    """Asking again would not help. The message is a cause with its remedy."""


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status that an error of obstore or a `StatusError` names, if any."""
    match = _STATUS.search(str(error))
    return int(match[1]) if match else None


def _is_temporary(error: BaseException) -> bool:
    """Return whether the same request may well succeed a moment later."""
    if status := status_of(error):
        return status == 408 or status >= 500
    is_lasting = any(sign in str(error).lower() for sign in _LASTING_CAUSES)
    return not is_lasting and not isinstance(error, UnusableAnswerError)


def cause_of(error: BaseException, access: str) -> str:
    """Return the cause of a failed request and its remedy. `access` is the remedy for a denial."""
    if isinstance(error, UnusableAnswerError):
        return str(error)
    text, status = f"{type(error).__name__}: {error}", status_of(error)
    if _NO_CREDENTIALS.search(text.partition("status code")[0].partition(" http")[0]) and not status:
        return f"no credentials were found. {access}"
    if status is None:
        known = (cause for sign, cause in _CAUSES.items() if re.search(sign, text.lower()))
        return next(known, f"the request failed ({_safe_words(error)}). {_NETWORK}")
    answer = " ".join([f"HTTP {status}", *_CODE.findall(text)[:1]])
    if isinstance(error, StatusError) and error.wait > _LONGEST_NAMED_WAIT:
        return f"the server takes no requests for {error.wait / 60:,.0f} minutes ({answer}). Try again then."
    if status in (401, 403):
        return f"access is denied ({answer}). {access}"
    if status == 404:
        return f"it was not found ({answer}). Check the URL."
    if status == 429 or "SlowDown" in answer:
        return f"the server kept throttling requests ({answer}). {_LATER}"
    if status >= 500:
        return f"the server kept failing ({answer}). {_LATER}"
    return f"the server refused the request ({answer}). Check the URL, the endpoint and the region."


def _safe_words(error: BaseException) -> str:
    """Return obstore's message without URLs and quoted text.

    Of other clients, return the error's type alone.
    """
    words = str(error).partition("\n")[0] if type(error).__name__ == "GenericError" else type(error).__name__
    return " ".join(re.sub(r"""\S+://\S+|["'`].*""", "", words).split())[:200]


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
        """Set `only_throttling` for a client that retries other faults by itself."""
        self._server, self._only_throttling = server, only_throttling
        self.limit = setting("RLSTATS_RETRIES", 10)
        self._paused_until = 0.0

    def run(self, request: Callable[[], T]) -> T:
        """Return the result of `request`, trying again until it succeeds or the retries are spent."""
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
        is_retried = is_throttled or (_is_temporary(error) and not self._only_throttling)
        if named > _LONGEST_NAMED_WAIT or not is_retried:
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


_HOME_PROCESS = os.getpid()


def refuse_forked(place: object) -> None:
    """Raise in a forked process. The client's threads do not survive a fork, so a request would hang."""
    if os.getpid() != _HOME_PROCESS:
        raise RlstatsError(
            f"{place} cannot be read in a process forked from one that has used URLs. Start processes with "
            "'spawn' (for a DataLoader: multiprocessing_context='spawn')."
        )


def setting(name: str, usual: int) -> int:
    """Return the whole number in an environment variable, or `usual` if it is not set."""
    text = os.environ.get(name, "").strip() or str(usual)
    if not text.isdecimal():
        raise UsageError(f"{name} must be a whole number, not {text!r}.")
    return int(text)
