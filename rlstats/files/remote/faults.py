"""What went wrong with a request, in our own words. A client's text may repeat a signed URL or a header."""

from __future__ import annotations

import re

from rlstats.errors import RlstatsError

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,40})</Code>")
_LATER = "Try again later."
_NETWORK = "Check the address, the network and any proxy."
_LASTING_CAUSES = {
    "notsupportederror": "its server ignores byte ranges. Download it, or use a server that honours them.",
    "redirect without location": "its bucket lies in another region. Set AWS_REGION.",
    "account must be specified": "no storage account is named. Set AZURE_STORAGE_ACCOUNT_NAME.",
    "certificate": "its server's certificate is not trusted. Check the address, or set SSL_CERT_FILE.",
}
_CAUSES = _LASTING_CAUSES | {
    "incompleteread": f"the answer kept breaking off. {_LATER}",
    "body error": f"the answer kept breaking off. {_LATER}",
    "timed out": f"the server kept timing out. {_NETWORK}",
    "timedout": f"the server kept timing out. {_NETWORK}",
    "refused": f"the connection was refused. {_NETWORK}",
    "dns error": f"its host was not found. {_NETWORK}",
    "failed to resolve": f"its host was not found. {_NETWORK}",
    "reset": f"the connection kept being reset. {_NETWORK}",
    "incompletemessage": f"the connection kept being reset. {_NETWORK}",
    "disconnected": f"the connection kept being reset. {_NETWORK}",
}
_NO_CREDENTIALS = re.compile(r"credential|token request|metadata\.google|169\.254\.", re.IGNORECASE)
LONGEST_NAMED_WAIT = 15 * 60
CHANGED = "changed while it was being read. Run again when its writer is done."


class TransferError(RlstatsError):
    """Bytes did not arrive, which says nothing about the data."""


class StatusError(Exception):
    """A web server refused a request, with the Hub's `code` for the cause and the seconds to `wait`."""

    def __init__(self, status: int, code: str, wait: float) -> None:
        super().__init__(f"status code: {status}")
        self.code, self.wait = code, wait


class UnusableAnswerError(Exception):
    """Asking again would not help. The message is a cause with its remedy."""


def status_of(error: BaseException) -> int | None:
    match = _STATUS.search(str(error))
    return int(match[1]) if match else None


def is_passing(error: BaseException) -> bool:
    """Return whether the same request may well succeed a moment later."""
    if status := status_of(error):
        return status == 408 or status >= 500
    is_lasting = any(sign in str(error).lower() for sign in _LASTING_CAUSES)
    return not is_lasting and not isinstance(error, UnusableAnswerError)


def cause_of(error: BaseException, access: str) -> str:
    """With its remedy. `access` says how to be let in."""
    if isinstance(error, UnusableAnswerError):
        return str(error)
    text, status = f"{type(error).__name__}: {error}", status_of(error)
    if _NO_CREDENTIALS.search(text.partition("status code")[0].partition(" http")[0]) and not status:
        return f"no credentials were found. {access}"
    if status is None:
        known = (cause for sign, cause in _CAUSES.items() if sign in text.lower())
        return next(known, f"the request failed ({_gist(error)}). {_NETWORK}")
    answer = " ".join([f"HTTP {status}", *_CODE.findall(text)[:1]])
    if isinstance(error, StatusError) and error.wait > LONGEST_NAMED_WAIT:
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


def _gist(error: BaseException) -> str:
    """Of obstore's own words, those outside URLs and quotes. Other clients may show a header unquoted."""
    words = str(error).partition("\n")[0] if type(error).__name__ == "GenericError" else type(error).__name__
    return " ".join(re.sub(r"""\S+://\S+|["'`].*""", "", words).split())[:200]
