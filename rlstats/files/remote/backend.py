"""What buckets, web servers and the Hub have in common: listing, retrying, and noticing a change."""

from __future__ import annotations

import contextlib
import errno
import functools
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import cachetools

from rlstats.errors import RlstatsError
from rlstats.files.location import FileState
from rlstats.files.remote.blob import RemoteBlob, shared_transfers
from rlstats.files.remote.faults import CHANGED, Retries, TransferError, cause_of, refuse_forked, status_of

T = TypeVar("T")
Meta = Mapping[str, Any]
"""A file's `size`, `e_tag` and `last_modified`, as obstore gives them."""

STREAM_BYTES = 256 << 10
_REMEMBERED_FILES = 100_000
_OPEN: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary()


class Address(NamedTuple):
    """A URL, taken apart."""

    base: str
    """The part that keys are appended to. It holds no secret."""
    root: str
    """The key that the user named."""
    anonymous: bool
    login: str = ""
    signed: str = ""
    """The path and the query as they were spelled, if there is a query."""
    commit: str = ""
    run: str = ""
    """A random name, which the URLs that were named together share."""


class Download(NamedTuple):
    """The description of a whole file, and the requested bytes of it as they arrive."""

    meta: Meta
    pieces: Iterable[bytes]


class Backend(ABC):
    """One visit to a service. It remembers the files that it saw, and refuses to read one that has changed.

    A subclass implements `download`, `look_up` and `list_folder`. Keys have no slash at either end. It is
    safe under threads.
    """

    access = "Check the credentials, or pass --anonymous if it is public."
    is_bucket = False
    """A bucket can be written to, and its client retries by itself."""

    def __init__(self, address: Address, visit: str = "") -> None:
        refuse_forked(address.base)
        self.retries = Retries(address.base, only_throttling=self.is_bucket)
        self.address, self._visit = address, visit or uuid.uuid4().hex
        self.transfers = shared_transfers()
        self.failure: str | None = None
        """The message of the latest request that failed for good."""
        self.files: dict[str, FileState | None] = {}
        self._folders: dict[str, dict[str, bool]] = {}
        self._blobs = cachetools.LRUCache[tuple[str, FileState], RemoteBlob](_REMEMBERED_FILES)
        self._lock, self._walked = threading.RLock(), False
        _OPEN[self._visit] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _revisit, (type(self), self.pinned(), self._visit)

    def pinned(self) -> Address:
        """Return the address by which another process, or a later one, finds the same data."""
        return self.address

    def recorded_base(self) -> str:
        """Return the base of the URLs that outputs record."""
        return self.address.base

    def url(self, key: str) -> str:
        return f"{self.address.base}/{key}" if key else self.address.base

    @abstractmethod
    def download(self, key: str, span: range | None) -> contextlib.AbstractContextManager[Download]:
        """Request a span of a file, or all of it."""

    @abstractmethod
    def look_up(self, key: str) -> FileState | None:
        """Ask for a file's state. Return None unless the key is a file."""

    @abstractmethod
    def list_folder(self, key: str) -> Iterable[tuple[str, FileState | bool]]:
        """Ask for the keys right below a folder, each with its state if known, or else whether it is a
        folder.
        """

    def list_tree(self, key: str) -> Iterable[tuple[str, FileState]] | None:
        """Ask for all files below a folder. Return None if the service can only list one folder at a time."""
        return None

    def state_of(self, key: str, meta: Meta) -> FileState:
        version = self.version_of(meta)
        return FileState(meta["size"], version, self.url(key), f"{self.url(key)} {version}")

    def version_of(self, meta: Meta) -> str:
        # Some services quote a tag in a header and not in a listing.
        return str(meta["e_tag"] or meta["last_modified"]).removeprefix("W/").strip('"')

    def is_as_listed(self, meta: Meta, state: FileState) -> bool:
        """Return whether a response comes from the version of the file that was first seen."""
        return (meta["size"], self.version_of(meta)) == (state.size, state.version)

    def ask(self, action: str, key: str, request: Callable[[], T]) -> T:
        """Make a request, with retries. A failure raises `TransferError`, which says `cannot <action>`."""
        refuse_forked(self.url(key))
        try:
            return self.retries.run(request)
        except TransferError as error:
            self.failure = failure = str(error)
        except RlstatsError:
            raise
        except Exception as error:  # Each client fails in its own way.
            self.failure = failure = f"cannot {action} {self.url(key)}: {cause_of(error, self.access)}"
        # This lies outside the handler, so that the client's text is not even chained.
        raise TransferError(failure)

    def open(self, key: str) -> RemoteBlob:
        """Return the file, with whatever has been fetched of it before."""
        if (state := self.stat(key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder")
        blob = RemoteBlob(
            self.url(key), state.size, functools.partial(self._fetch, key, state), self.transfers
        )
        with self._lock:
            return self._blobs.setdefault((key, state), blob)

    def _fetch(self, key: str, state: FileState, span: range, take: Callable[[int, bytes], None]) -> None:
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
        """Write a whole file. Only buckets can."""
        raise NotImplementedError

    def stat(self, key: str) -> FileState | None:
        """Return a file's state as it was first seen, or None if the key is no file."""
        files = self.files
        if key in files:
            return files[key]
        if key != self.address.root and self._is_listed(key):
            return self.files.get(key)
        return files.setdefault(key, self.ask("read", key, functools.partial(self.look_up, key)))

    def entries(self, key: str) -> dict[str, bool]:
        """Return the names in a folder as they were first seen, and whether each is a folder."""
        folders = self._folders
        if key not in folders:
            state = self.stat(key) if key == self.address.root else None
            if (state and state.size) or self._is_listed(key):
                return self._folders.get(key, {})
            found = self.ask("list", key, lambda: list(self.list_folder(key)))
            self.files.update({name: item for name, item in found if isinstance(item, FileState)})
            folders.setdefault(key, {name.rpartition("/")[2]: item is True for name, item in found})
        return folders[key]

    def forget(self) -> None:
        """Drop what has been seen, so that the service is asked again."""
        with self._lock:
            self.files, self._folders, self._walked = {}, {}, False

    def _is_listed(self, key: str) -> bool:
        """Return whether the listing of all that the user named covers the key. It is made on first need."""
        root = self.address.root
        if root and not f"{key}/".startswith(f"{root}/"):
            return False
        with self._lock:
            if not self._walked:
                self._walked = self.ask("list", root, self._walk)
            return self._walked

    def _walk(self) -> bool:
        """List all files below the root, and derive the folders.

        Return False if the service cannot do that.
        """
        root, tree = self.address.root, self.list_tree(self.address.root)
        if tree is None:
            return False
        files, folders = dict[str, FileState](), dict[str, dict[str, bool]]()
        for key, state in tree:
            files[key], is_folder = state, False
            while len(key) > len(root):
                key, _, name = key.rpartition("/")
                names = folders.setdefault(key, {})
                if names.get(name):
                    break
                names[name], is_folder = is_folder, True
        # The services' web consoles mark a folder by an empty object of its name.
        self.files.update(files | dict.fromkeys(folders.keys() & files.keys()))
        self._folders.update(folders)
        return True


def _revisit(kind: type[Backend], address: Address, visit: str) -> Backend:
    """Unpickle a backend: as the same object in its own process, and as a new visit in another."""
    return _OPEN.get(visit) or kind(address, visit)
