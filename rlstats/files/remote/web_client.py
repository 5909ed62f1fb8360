"""GET requests to a web server or the Hub. obstore will not do there, since it hides a refusal's headers."""

from __future__ import annotations

import contextlib
import datetime
import email.utils
import logging
import re
import threading
import urllib.request
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from rlstats.errors import import_extra
from rlstats.files.remote.faults import StatusError, UnusableAnswerError
from rlstats.files.remote.retries import named_wait
from rlstats.files.remote.site import STREAM_BYTES, Download, Meta
from rlstats.files.remote.transfers import MOST_REQUESTS

_MOST_REDIRECTS, _SILENCE_SECONDS = 10, 30
# An unread body up to this size is read all the same, since that keeps its connection usable.
_DRAINED_BYTES = 64 << 10
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")

_this_thread = threading.local()
# urllib3 logs whole URLs, and those of ours may be signed.
for _name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(lambda record: not getattr(_this_thread, "is_requesting", False))


class WebClient:
    """It makes one try, and sends `headers` only to the server of `home`. Safe under threads."""

    def __init__(self, home: str, headers: dict[str, str]) -> None:
        self._urllib3 = import_extra("urllib3", "remote", f"reading {home}")
        self._home, self._headers = _server_of(home), headers
        self._pools: dict[tuple[str, str], Any] = {}

    @contextlib.contextmanager
    def open(self, url: str, span: range | None = None) -> Iterator[Any]:
        """Give the successful response after any redirects, with its body unread."""
        wanted = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        for _ in range(_MOST_REDIRECTS):
            response = self._request(url, wanted | (self._headers if _server_of(url) == self._home else {}))
            try:
                if target := response.get_redirect_location():
                    url = urljoin(url, target)
                elif (status := response.status) in (200, 206):
                    yield response
                    return
                else:
                    wait = named_wait(response.headers) if status in (403, 429) or status >= 500 else 0
                    raise StatusError(status, response.headers.get("X-Error-Code", ""), wait)
            finally:
                if response.length_remaining is not None and response.length_remaining <= _DRAINED_BYTES:
                    response.drain_conn()
                response.close()
                response.release_conn()
        raise UnusableAnswerError("its server redirects without end. Check the URL.")

    @contextlib.contextmanager
    def download(self, url: str, span: range | None) -> Iterator[Download]:
        """Give a span of a file, or all of it."""
        with self.open(url, span) as response:
            given = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if span and not (response.status == 206 and given and int(given[1]) == span.start):
                raise UnusableAnswerError(
                    "its server ignores byte ranges. Download it, or use a server that honours them."
                )
            yield Download(meta_of(response), response.stream(STREAM_BYTES, decode_content=False))

    def _request(self, url: str, headers: dict[str, str]) -> Any:
        server = _server_of(url)
        pool = self._pools.get(server) or self._pools.setdefault(server, self._new_pool(*server))
        _this_thread.is_requesting = True
        try:
            return pool.request("GET", url, headers=headers, redirect=False, preload_content=False)
        finally:
            _this_thread.is_requesting = False

    def _new_pool(self, scheme: str, host: str) -> Any:
        options = {"maxsize": MOST_REQUESTS, "timeout": _SILENCE_SECONDS, "retries": False}
        proxies = {} if urllib.request.proxy_bypass(host) else urllib.request.getproxies()
        if not (proxy := proxies.get(scheme) or proxies.get("all")):
            return self._urllib3.PoolManager(**options)
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = unquote(self._urllib3.util.parse_url(proxy).auth or "")
        headers = self._urllib3.make_headers(proxy_basic_auth=login or None)
        return self._urllib3.ProxyManager(proxy, proxy_headers=headers, **options)


def meta_of(response: Any) -> Meta:
    """Describe the whole file that a response holds all or a part of."""
    headers, modified = response.headers, datetime.datetime.fromtimestamp(0, datetime.UTC)
    part = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    size = (part[2] if part else "") if response.status == 206 else headers.get("Content-Length", "")
    if not size.isdecimal():
        raise UnusableAnswerError("its server does not tell its size. Download it.")
    with contextlib.suppress(ValueError):
        modified = email.utils.parsedate_to_datetime(headers.get("Last-Modified", ""))
    return {"size": int(size), "e_tag": headers.get("ETag"), "last_modified": modified}


def _server_of(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower()
