"""GET requests, and any web server as a backend.

obstore will not do for web servers or the Hub, since it hides the headers of a refusal.
"""

from __future__ import annotations

import base64
import contextlib
import datetime
import email.utils
import html
import logging
import re
import threading
import urllib.request
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from rlstats.errors import RlstatsError, import_extra
from rlstats.files.location import FileState
from rlstats.files.remote.backend import STREAM_BYTES, Address, Backend, Download, Meta
from rlstats.files.remote.blob import MOST_REQUESTS
from rlstats.files.remote.faults import (
    IGNORES_RANGES,
    StatusError,
    UnusableAnswerError,
    named_wait,
    status_of,
)

_MOST_REDIRECTS, _SILENCE_SECONDS = 10, 30
# An unread body up to this size is read all the same, since that keeps its connection usable.
_DRAINED_BYTES = 64 << 10
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")

_this_thread = threading.local()
# urllib3 logs whole URLs, and those of ours may be signed.
for _name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(lambda record: not getattr(_this_thread, "is_requesting", False))


class WebClient:
    """Makes one try at each request, and sends `headers` only to the server of `home`. Safe under threads."""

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
                raise UnusableAnswerError(IGNORES_RANGES)
            yield Download(meta_of(response), response.stream(STREAM_BYTES, decode_content=False))

    def read(self, url: str) -> bytes | None:
        """Return a whole body, or None if the server answers that there is none."""
        try:
            with self.open(url) as response:
                return bytes(response.read())
        except StatusError as error:
            if status_of(error) != 404:
                raise
            return None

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


# The pages of Apache, nginx, lighttpd, rclone and Python, which are whole. Others may show only a first page.
_WHOLE_INDEX = re.compile(r"<title>\s*(Index of|Directory listing)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)
# Most such pages leave out names that begin with a dot, which Zarr 2 keeps its metadata under.
_HIDDEN_GROUP, _HIDDEN_ARRAY = ".zgroup", ".zarray"


class WebServer(Backend):
    """A web server. HTTP has no listings, so a folder is read from its index page."""

    access = "Check the URL. A signed one may have expired."

    def __init__(self, address: Address, visit: str = "") -> None:
        super().__init__(address, visit)
        login = "" if address.anonymous else unquote(address.login)
        headers = {"authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}
        self._client = WebClient(address.base, headers)

    def state_of(self, key: str, meta: Meta) -> FileState:
        has_version = meta["e_tag"] or meta["last_modified"].timestamp()
        return super().state_of(key, meta)._replace(run="" if has_version else self.address.run)

    def _file_url(self, key: str) -> str:
        """Return a file's URL.

        A signed one is kept as it was spelled, since the signature covers the spelling. It is the only file.
        """
        return self.address.base + (self.address.signed or f"/{quote(key)}")

    def download(self, key: str, span: range | None) -> contextlib.AbstractContextManager[Download]:
        return self._client.download(self._file_url(key), span)

    def look_up(self, key: str, span: range | None = range(1)) -> FileState | None:
        """Ask for the first byte, since a URL that is signed for GET, or leads to one, refuses HEAD."""
        if self.address.signed and key != self.address.root:
            return None
        try:
            with self._client.open(self._file_url(key), span) as response:
                is_page = response.headers.get("Content-Type", "").startswith("text/html")
                if is_page and self._page(key) is not None:
                    return None
                return self.state_of(key, meta_of(response))
        except StatusError as error:
            if status_of(error) == 416 and span:  # An empty file has no first byte.
                return self.look_up(key, None)
            if status_of(error) != 404:
                raise
            return None

    def _page(self, key: str) -> str | None:
        """Return a folder's index page, or None if the key is no folder."""
        page = None if self.address.signed else self._client.read(self._folder_url(key))
        return None if page is None else page.decode(errors="replace")

    def _folder_url(self, key: str) -> str:
        return f"{self.address.base}/{quote(key)}".rstrip("/") + "/"

    def list_folder(self, key: str) -> Iterator[tuple[str, FileState | bool]]:
        above, _, name = key.rpartition("/")
        is_below_root = name and key.startswith(f"{self.address.root}/".lstrip("/"))
        if (is_below_root and not self.entries(above).get(name)) or (page := self._page(key)) is None:
            return
        if not _WHOLE_INDEX.search(page):
            raise RlstatsError(
                f"{self.url(key)} is a web page, and not an index of a folder's files. Name a file, turn on "
                "the server's index pages, or use s3://, gs://, az:// or hf://datasets/OWNER/NAME."
            )
        folder, prefix = self._folder_url(key), f"{key}/".lstrip("/")
        links = [urljoin(folder, html.unescape(link)) for _, link in _LINK.findall(page)]
        targets = [unquote(link) for link in links if not re.search("[?#]", link)]
        names = [t.removeprefix(unquote(folder)) for t in targets if t.startswith(unquote(folder))]
        names = [name for name in names if re.fullmatch(r"(?!\.\.?/?$)[^/]+/?", name)]
        yield from ((prefix + name.rstrip("/"), name.endswith("/")) for name in names)
        if not any(name.startswith(".z") for name in names) and "zarr.json" not in names:
            nodes = [name for name in (_HIDDEN_GROUP, _HIDDEN_ARRAY) if self._is_served(prefix + name)]
            hidden = [*nodes, ".zattrs"] if nodes and self.stat(f"{prefix}.zattrs") else nodes
            yield from ((prefix + name, False) for name in hidden)

    def _is_served(self, key: str) -> bool:
        """Return whether a hidden file exists. Many servers deny all such names, which counts as absent."""
        try:
            return self.look_up(key) is not None
        except Exception as error:
            if status_of(error) != 403:
                raise
            return False
