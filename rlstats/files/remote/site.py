"""One visit to a bucket, a server or a repository. It remembers what it saw, and holds every read to that."""

from __future__ import annotations

import contextlib
import functools
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from rlstats.errors import RlstatsError
from rlstats.files.location import FileState
from rlstats.files.remote.faults import CHANGED, TransferError, cause_of, status_of
from rlstats.files.remote.retries import Retries
from rlstats.files.remote.transfers import Transfers, refuse_forked

if TYPE_CHECKING:
    from rlstats.files.remote.blob import RemoteBlob

T = TypeVar("T")
Meta = Mapping[str, Any]
"""A file's `size`, `e_tag` and `last_modified`, as obstore gives them."""

STREAM_BYTES = 256 << 10
_OPEN: weakref.WeakValueDictionary[str, Site] = weakref.WeakValueDictionary()


class Address(NamedTuple):
    """A URL, taken apart."""

    base: str
    """What keys are appended to. It holds no secret."""
    root: str
    """The key that the user named."""
    anonymous: bool
    login: str = ""
    signed: str = ""
    """The path and the query, as they were spelled, if there is a query."""
    commit: str = ""


class Download(NamedTuple):
    meta: Meta
    pieces: Iterable[bytes]


class Listing(NamedTuple):
    files: dict[str, FileState | None]
    folders: dict[str, dict[str, bool]]
    """The names in each, and which are folders."""


class Site(ABC):
    """Keys have no slash at either end. Safe under threads."""

    access = "Check the credentials, or pass --anonymous if it is public."
    is_writable = False
    has_retrying_client = False

    def __init__(self, address: Address, visit: str = "") -> None:
        refuse_forked(address.base)
        self.retries = Retries(address.base, only_throttling=self.has_retrying_client)
        self.address, self._visit = address, visit or uuid.uuid4().hex
        self.transfers = Transfers.shared()
        self.blobs: weakref.WeakValueDictionary[tuple[str, FileState], RemoteBlob]
        self.blobs = weakref.WeakValueDictionary()
        self.failure: str | None = None
        """The latest that a reader was told of."""
        self._known, self._lock = Listing({}, {}), threading.RLock()
        self._walked = False
        _OPEN[self._visit] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _revisit, (type(self), self.pinned(), self._visit)

    def pinned(self) -> Address:
        """As another process, or a later one, finds the same data."""
        return self.address

    def recorded_base(self) -> str:
        return self.address.base

    def url(self, key: str) -> str:
        return f"{self.address.base}/{key}" if key else self.address.base

    @abstractmethod
    def download(self, key: str, span: range | None) -> contextlib.AbstractContextManager[Download]:
        """Request a span of a file, or all of it."""

    @abstractmethod
    def look_up(self, key: str) -> FileState | None:
        """Return None unless the key is a file."""

    @abstractmethod
    def list_folder(self, key: str) -> Iterable[tuple[str, FileState | bool]]:
        """The keys right below: a file's state if it is known, or else whether it is a folder."""

    def list_tree(self, key: str) -> Iterable[tuple[str, FileState]] | None:
        """All files below, where that is cheaper than asking folder by folder."""
        return None

    def state_of(self, key: str, meta: Meta) -> FileState:
        version = self.version_of(meta)
        return FileState(meta["size"], version, self.url(key), f"{self.url(key)} {version}")

    def version_of(self, meta: Meta) -> str:
        # Some services quote a tag in a header and not in a listing.
        return str(meta["e_tag"] or meta["last_modified"]).removeprefix("W/").strip('"')

    def is_as_listed(self, meta: Meta, state: FileState) -> bool:
        return (meta["size"], self.version_of(meta)) == (state.size, state.version)

    def ask(self, action: str, key: str, request: Callable[[], T]) -> T:
        refuse_forked(self.url(key))
        try:
            return self.retries.run(request)
        except RlstatsError:
            raise
        except Exception as error:  # Each client fails in its own way.
            cause = cause_of(error, self.access)
        # Outside the handler, so that the client's text is not even chained.
        raise TransferError(f"cannot {action} {self.url(key)}: {cause}")

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except TransferError as error:
            self.failure = str(error)
            raise

    def fetch(self, key: str, state: FileState, span: range, take: Callable[[int, bytes], None]) -> None:
        """Hand `take` the pieces of a span, each with its offset in the span."""
        done = 0

        def request() -> None:
            """Ask for the rest, since an earlier try may have broken off."""
            nonlocal done
            rest = span[done:]
            try:
                with self.download(key, rest if len(rest) < state.size else None) as (meta, pieces):
                    # Unlike If-Match, this needs nothing of the server.
                    if not self.is_as_listed(meta, state):
                        raise TransferError(f"{self.url(key)} {CHANGED}")
                    for piece in pieces:
                        if done + len(piece) <= len(span):
                            take(done, piece)
                        done += len(piece)
            except Exception as error:
                if status_of(error) in (404, 416):
                    raise TransferError(f"{self.url(key)} {CHANGED}") from None
                if done < len(span):
                    raise
            if done != len(span):
                raise TransferError(
                    f"cannot read {self.url(key)}: {done:,} bytes came where {len(span):,} were asked for. "
                    "Try again, or download it."
                )

        self.ask("read", key, request)

    def put(self, key: str, content: bytes, replace: bool) -> None:
        raise NotImplementedError

    def stat(self, key: str) -> FileState | None:
        files = self._known.files
        if key not in files:
            if key != self.address.root and self._is_listed(key):
                return self._known.files.get(key)
            with self.noting_failure():
                return files.setdefault(key, self.ask("read", key, functools.partial(self.look_up, key)))
        return files[key]

    def entries(self, key: str) -> dict[str, bool]:
        folders = self._known.folders
        if key not in folders:
            state = self.stat(key) if key == self.address.root else None
            if (state and state.size) or self._is_listed(key):
                return self._known.folders.get(key, {})
            with self.noting_failure():
                found = self.ask("list", key, lambda: list(self.list_folder(key)))
            self._known.files.update({name: item for name, item in found if isinstance(item, FileState)})
            return folders.setdefault(key, {name.rpartition("/")[2]: item is True for name, item in found})
        return folders[key]

    def knows(self, key: str) -> bool:
        return key in self._known.files

    def forget(self) -> None:
        with self._lock:
            self._known, self._walked = Listing({}, {}), False

    def _is_listed(self, key: str) -> bool:
        """Whether one listing of all that the user named covers the key. It is made on first need."""
        root = self.address.root
        if root and not f"{key}/".startswith(f"{root}/"):
            return False
        with self._lock, self.noting_failure():
            if not self._walked:
                self._walked = self.ask("list", root, self._walk)
            return self._walked

    def _walk(self) -> bool:
        root, tree = self.address.root, self.list_tree(self.address.root)
        if tree is None:
            return False
        found = Listing({}, {})
        for key, state in tree:
            found.files[key] = state
            is_folder = False
            while len(key) > len(root):
                key, _, name = key.rpartition("/")
                names = found.folders.setdefault(key, {})
                if names.get(name):
                    break
                names[name], is_folder = is_folder, True
        # Consoles mark a folder by an empty object of its name.
        found.files.update(dict.fromkeys(found.folders.keys() & found.files.keys()))
        self._known.files.update(found.files)
        self._known.folders.update(found.folders)
        return True


def _revisit(kind: type[Site], address: Address, visit: str) -> Site:
    return _OPEN.get(visit) or kind(address, visit)
