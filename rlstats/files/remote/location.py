"""Parse a URL, choose its backend, and present it as a `Location`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from rlstats.errors import UsageError
from rlstats.files.location import Entry, FileState, Location
from rlstats.files.remote.backend import Address, Backend
from rlstats.files.remote.blob import RemoteBlob
from rlstats.files.remote.buckets import Bucket
from rlstats.files.remote.faults import TransferError
from rlstats.files.remote.hub import HubRepository
from rlstats.files.remote.web import WebServer
from rlstats.files.threads import thread_map

_BUCKET = re.compile(r"(?P<base>(s3|gs|az)://[\w.-]+)(?P<path>/(?!.*\?.*=).*)?", re.DOTALL)
_WEB = re.compile(
    r"(?P<scheme>https?://)((?P<login>[^/?#]*)@)?(?P<host>[^/?#@]+)(?P<path>[^?#]*)(?P<query>\?[^#]+)?[?#]?.*"
)
_HUB = re.compile(
    r"(?P<base>hf://datasets/[\w.-]+/[\w.-]+(@(refs/(convert|pr)/[\w-]+|[^/?]+))?)(?P<path>/(?!.*\?.*=).*)?"
)


def locate_url(url: str, anonymous: bool, run: str) -> RemoteLocation:
    """Return the location of a URL. Each call begins a new visit, which sees the data as it is now."""
    scheme, mark, rest = url.partition("://")
    url = scheme.lower() + mark + rest
    backend: Backend
    if match := _BUCKET.fullmatch(url):
        backend = Bucket(Address(match["base"], _key(match["path"] or ""), anonymous))
    elif match := _HUB.fullmatch(url):
        backend = HubRepository(Address(match["base"], _key(match["path"] or ""), anonymous))
    elif match := _WEB.fullmatch(url):
        base, signed = match["scheme"] + match["host"], match["query"] and match["path"] + match["query"]
        key = _key(unquote(match["path"]))
        backend = WebServer(Address(base, key, anonymous, match["login"] or "", signed or "", run=run))
    else:
        raise UsageError(
            f"{url} is no URL that rlstats reads. Use s3://BUCKET/KEY, gs://BUCKET/KEY, az://CONTAINER/KEY, "
            "https://HOST/PATH or hf://datasets/OWNER/NAME[@REVISION]/PATH. Only https:// takes a query."
        )
    return RemoteLocation(backend.address.base, backend.address.root, backend)


def _key(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("", "."))


@dataclass(frozen=True, slots=True)
class RemoteLocation(Location):
    """A key of a backend. Locations of two visits are equal if their URLs are."""

    base: str
    key: str
    backend: Backend = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.base}/{self.key}" if self.key else self.base

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.resolved().base.rpartition("/")[2]

    @property
    def parent(self) -> RemoteLocation:
        return RemoteLocation(self.base, self.key.rpartition("/")[0], self.backend)

    def child(self, name: str) -> RemoteLocation:
        return RemoteLocation(self.base, f"{self.key}/{name}".strip("/"), self.backend)

    def absolute(self) -> RemoteLocation:
        return RemoteLocation(self.backend.recorded_base(), self.key, self.backend)

    def resolved(self) -> RemoteLocation:
        """Drop the revision, since a file of the Hub is the same place at every commit."""
        return RemoteLocation(self.base.partition("@")[0], self.key, self.backend)

    def is_folder(self) -> bool:
        return bool(self.backend.entries(self.key))

    def entries(self) -> Iterator[Entry]:
        return map(Entry._make, self.backend.entries(self.key).items())

    def stat(self) -> FileState | None:
        return self.backend.stat(self.key)

    def states(self, files: Sequence[Location]) -> list[FileState]:
        unknown = (f for f in files if isinstance(f, RemoteLocation) and f.key not in f.backend.files)
        thread_map(RemoteLocation.stat, list(unknown))
        return [file.state() for file in files]

    def open(self) -> RemoteBlob:
        return self.backend.open(self.key)

    def allow(self, memory: int) -> None:
        self.backend.transfers.allow(memory)

    def refresh(self) -> None:
        self.backend.forget()

    def raise_transfer_failure(self) -> None:
        if failure := self.backend.failure:
            raise TransferError(failure) from None

    def publish(self, content: bytes, replace: bool) -> None:
        self.backend.put(self.key, content, replace)

    @property
    def is_bucket(self) -> bool:
        return self.backend.is_bucket
