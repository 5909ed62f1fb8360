"""A URL as a `Location`."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from rlstats.errors import UsageError
from rlstats.files.location import Entry, FileState, Location
from rlstats.files.remote.blob import RemoteBlob
from rlstats.files.remote.buckets import Bucket
from rlstats.files.remote.faults import TransferError
from rlstats.files.remote.hub import HubRepository
from rlstats.files.remote.site import Address, Site
from rlstats.files.remote.web import WebSite
from rlstats.files.waiting import side_by_side

_BUCKET = re.compile(r"(?P<base>(s3|gs|az)://[\w.-]+)(?P<path>/(?!.*\?.*=).*)?", re.DOTALL)
_WEB = re.compile(
    r"(?P<scheme>https?://)((?P<login>[^/?#]*)@)?(?P<host>[^/?#@]+)(?P<path>[^?#]*)(?P<query>\?[^#]+)?[?#]?.*"
)
_HUB = re.compile(
    r"(?P<base>hf://datasets/[\w.-]+/[\w.-]+(@(refs/(convert|pr)/[\w-]+|[^/?]+))?)(?P<path>/(?!.*\?.*=).*)?"
)


def locate_url(url: str, anonymous: bool) -> RemoteLocation:
    """Each call begins a new visit, which sees the place as it is now."""
    scheme, mark, rest = url.partition("://")
    url = scheme.lower() + mark + rest
    site: Site
    if match := _BUCKET.fullmatch(url):
        site = Bucket(Address(match["base"], _key(match["path"] or ""), anonymous))
    elif match := _HUB.fullmatch(url):
        site = HubRepository(Address(match["base"], _key(match["path"] or ""), anonymous))
    elif match := _WEB.fullmatch(url):
        base, signed = match["scheme"] + match["host"], match["query"] and match["path"] + match["query"]
        site = WebSite(
            Address(base, _key(unquote(match["path"])), anonymous, match["login"] or "", signed or "")
        )
    else:
        raise UsageError(
            f"{url} is no URL that rlstats reads. Use s3://BUCKET/KEY, gs://BUCKET/KEY, az://CONTAINER/KEY, "
            "https://HOST/PATH or hf://datasets/OWNER/NAME[@REVISION]/PATH. Only https:// takes a query."
        )
    return RemoteLocation(site.address.base, site.address.root, site)


def _key(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("", "."))


@dataclass(frozen=True, slots=True)
class RemoteLocation(Location):
    base: str
    key: str
    site: Site = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.base}/{self.key}" if self.key else self.base

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.resolved().base.rpartition("/")[2]

    @property
    def parent(self) -> RemoteLocation:
        return RemoteLocation(self.base, self.key.rpartition("/")[0], self.site)

    def child(self, name: str) -> RemoteLocation:
        return RemoteLocation(self.base, f"{self.key}/{name}".strip("/"), self.site)

    def absolute(self) -> RemoteLocation:
        return RemoteLocation(self.site.recorded_base(), self.key, self.site)

    def resolved(self) -> RemoteLocation:
        """Without a revision: a file of the Hub is the same place at every commit."""
        return RemoteLocation(self.base.partition("@")[0], self.key, self.site)

    def is_same(self, other: Location) -> bool:
        return isinstance(other, RemoteLocation) and self.absolute() == other.absolute()

    def is_folder(self) -> bool:
        return bool(self.site.entries(self.key))

    def entries(self) -> Iterator[Entry]:
        return map(Entry._make, self.site.entries(self.key).items())

    def stat(self) -> FileState | None:
        return self.site.stat(self.key)

    def states(self, files: Sequence[Location]) -> list[FileState]:
        unknown = (f for f in files if isinstance(f, RemoteLocation) and not f.site.knows(f.key))
        side_by_side(RemoteLocation.stat, list(unknown))
        return [file.state() for file in files]

    def open(self) -> RemoteBlob:
        if (state := self.stat()) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder")
        return self.site.blobs.setdefault((self.key, state), RemoteBlob(self.site, self.key, state))

    def allow(self, memory: int) -> None:
        self.site.transfers.allow(memory)

    def refresh(self) -> None:
        self.site.forget()

    def raise_failure(self) -> None:
        if failure := self.site.failure:
            raise TransferError(failure) from None

    def publish(self, content: bytes, replace: bool) -> None:
        self.site.put(self.key, content, replace)

    @property
    def is_bucket(self) -> bool:
        return self.site.is_writable
