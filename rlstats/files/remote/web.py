"""Any web server. HTTP has no listings, so a folder is read from its index page."""

from __future__ import annotations

import base64
import contextlib
import html
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote, urljoin

from rlstats.errors import RlstatsError
from rlstats.files.location import FileState
from rlstats.files.remote.faults import StatusError, status_of
from rlstats.files.remote.site import Address, Download, Site
from rlstats.files.remote.web_client import WebClient, meta_of

# The pages of Apache, nginx, lighttpd, rclone and Python, which are whole. Others may show only a first page.
_WHOLE_INDEX = re.compile(r"<title>\s*(Index of|Directory listing)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)
# Most such pages leave out names that begin with a dot, which Zarr 2 keeps its metadata under.
_HIDDEN_GROUP, _HIDDEN_ARRAY = ".zgroup", ".zarray"


class WebSite(Site):
    access = "Check the URL. A signed one may have expired."

    def __init__(self, address: Address, visit: str = "") -> None:
        super().__init__(address, visit)
        login = "" if address.anonymous else unquote(address.login)
        headers = {"authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}
        self._client = WebClient(address.base, headers)

    def _file_url(self, key: str) -> str:
        """A signature covers the path as it was spelled."""
        is_signed = self.address.signed and key == self.address.root
        return self.address.base + (self.address.signed if is_signed else f"/{quote(key)}")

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
        """None if the key is no folder."""
        if self.address.signed:
            return None
        try:
            with self._client.open(self._folder_url(key)) as response:
                return str(response.read().decode(errors="replace"))
        except StatusError as error:
            if status_of(error) != 404:
                raise
            return None

    def _folder_url(self, key: str) -> str:
        return f"{self.address.base}/{quote(key)}".rstrip("/") + "/"

    def list_folder(self, key: str) -> Iterator[tuple[str, FileState | bool]]:
        above, _, name = key.rpartition("/")
        if (
            key.startswith(self.address.root)
            and key != self.address.root
            and not self.entries(above).get(name)
        ):
            return
        if (page := self._page(key)) is None:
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
        names = [name for name in names if re.fullmatch("[^/]+/?", name)]
        yield from ((prefix + name.rstrip("/"), name.endswith("/")) for name in names)
        if not any(name.startswith(".z") for name in names) and not (set(names) & {"zarr.json"}):
            nodes = [name for name in (_HIDDEN_GROUP, _HIDDEN_ARRAY) if self._is_served(prefix + name)]
            hidden = [*nodes, ".zattrs"] if nodes and self.stat(f"{prefix}.zattrs") else nodes
            yield from ((prefix + name, False) for name in hidden)

    def _is_served(self, key: str) -> bool:
        """Many servers deny every name that begins with a dot, whether it exists or not."""
        try:
            return self.look_up(key) is not None
        except Exception as error:
            if status_of(error) != 403:
                raise
            return False
