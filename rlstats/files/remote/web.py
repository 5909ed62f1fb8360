"""Any web server. HTTP has no listings, so a folder is read from its index page."""

from __future__ import annotations

import base64
import functools
import html
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, urljoin

from rlstats.errors import RlstatsError, import_extra
from rlstats.files.location import FileState
from rlstats.files.remote.faults import status_of
from rlstats.files.remote.site import Site
from rlstats.files.remote.transfers import setting

# The pages of Apache, nginx, lighttpd, rclone and Python, which are whole. Others may show only a first page.
_WHOLE_INDEX = re.compile(r"<title>\s*(Index of|Directory listing)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)
# Most such pages leave out names that begin with a dot, which Zarr 2 keeps its metadata under.
_HIDDEN_GROUP, _HIDDEN_ARRAY = ".zgroup", ".zarray"


class WebSite(Site):
    access = "Check the URL. A signed one may have expired."

    @functools.cached_property
    def _headers(self) -> dict[str, str]:
        login = "" if self.address.anonymous else unquote(self.address.login)
        return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}

    @functools.cached_property
    def _client(self) -> Any:
        return self.stores.HTTPStore(self.address.base, **self.options(**self._headers))

    @functools.cached_property
    def _signed_client(self) -> Any:
        """A signature covers the path as it was spelled, and so this client has the whole URL."""
        return self.stores.HTTPStore(self.address.base + self.address.signed, **self.options(**self._headers))

    def client_for(self, key: str) -> tuple[Any, str]:
        return (
            (self._signed_client, "")
            if self.address.signed and key == self.address.root
            else (self._client, key)
        )

    def look_up(self, key: str) -> FileState | None:
        if self.address.signed and key != self.address.root:
            return None
        client, path = self.client_for(key)
        try:
            # A URL that is signed for GET refuses HEAD.
            response = client.get(path, options={"range": (0, 1)} if self.address.signed else {"head": True})
        except FileNotFoundError:
            return None
        except Exception as error:
            if self.address.signed and type(error).__name__ == "NotSupportedError":
                response = client.get(path, options={"head": True})
            elif "Content-Length" in str(error) and self._page(key) is not None:
                return None  # A page that is made on the spot has no length.
            else:
                raise
        is_page = response.attributes.get("Content-Type", "").startswith("text/html")
        return None if is_page and self._page(key) is not None else self.state_of(key, response.meta)

    def _page(self, key: str) -> str | None:
        """None if the key is no folder."""
        if self.address.signed:
            return None
        client = import_extra("huggingface_hub.utils", "remote", f"listing {self.url(key)}")
        retries = setting("RLSTATS_RETRIES", 5)
        response = client.http_backoff(
            "GET", self._folder_url(key), headers=self._headers, timeout=30, max_retries=retries
        )
        if response.status_code == 404:
            return None
        response.raise_for_status()
        return str(response.text)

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
