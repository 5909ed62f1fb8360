"""The guard that every writer passes through. It decides what an output may replace, and where it may go.

An input, or a folder that holds one, is never replaced. Inside an input or any other store, only an earlier
output of the same kind is replaced, and nothing is added that would be read as data.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, UsageError, io_errors
from rlstats.files.location import LocalPath, Location
from rlstats.files.places import MAX_BYTES, cache_folder, is_url, local_path, locate
from rlstats.files.staging import Stage, staged
from rlstats.storage.discovery import candidates, is_sidecar, kind_of
from rlstats.storage.registry import FileProbe, data_suffixes, recognize
from rlstats.storage.shards import files_behind

_ZARR_FILE = re.compile(r"\.z(array|group|attrs|metadata)|zarr\.json|c|(c\.)?[0-9]+(\.[0-9]+)*")


@dataclass(frozen=True)
class GuardedOutput:
    """A local path or a bucket's URL that is to be written, with the inputs that it must not harm."""

    path: PathLike | Location
    inputs: Sequence[PathLike | Location]
    force: bool
    is_earlier: Callable[[Path], bool]
    """Returns whether an existing file or folder is an output of this kind."""
    sealed: Sequence[PathLike | Location] = ()
    """Inputs to which not even a new file may be added."""
    suffix: str = ""
    """The usual suffix of what is written. Data is known by its content, whatever name it is given."""

    @property
    def local(self) -> Path:
        path = local_path(str(self.path) if isinstance(self.path, Location) else self.path)
        return LocalPath(str(path)).absolute().local

    @property
    def place(self) -> Location:
        return locate(self.path if is_url(self.path) else self.local)

    def write(self, content: bytes) -> None:
        """Write a file, whole or not at all."""
        with self.staged() as stage:
            stage.output.write_bytes(content)

    def staged(
        self, *, resume: bool = False, keep_on: tuple[type[BaseException], ...] = ()
    ) -> contextlib.AbstractContextManager[Stage]:
        """Give a `Stage`, whose output is published if the block ends without an error.

        See `staging.staged`.
        """
        if is_url(self.path):
            return self._staged_for_bucket(resume, keep_on)
        return staged(self.local, self.check, force=self.force, resume=resume, keep_on=keep_on)

    def check(self, beside: Path | None = None) -> None:
        """Raise if the output, or a file published `beside` it, may not be written.

        This is cheap, so call it before long work.
        """
        if is_url(self.path):
            self._check_object(self.place)
            return
        path = beside or self.local
        name = self.path if path == self.local else path
        with io_errors(f"write {name}"):
            if cause := self._danger_to_data(path) or self._obstacle(path):
                raise RlstatsError(f"{name} {cause}")

    @property
    def _local_draft(self) -> Path:
        """Where an output for a bucket is staged: in the cache, so that a later run finds its checkpoints."""
        place = self.place
        return cache_folder("outputs") / hashlib.sha256(str(place).encode()).hexdigest()[:24] / place.name

    @contextlib.contextmanager
    def _staged_for_bucket(self, resume: bool, keep_on: tuple[type[BaseException], ...]) -> Iterator[Stage]:
        self.check()
        try:
            with staged(
                self._local_draft, lambda _: None, force=True, resume=resume, keep_on=keep_on
            ) as stage:
                yield stage
                members = sorted(stage.output.parent.iterdir(), key=lambda member: member == stage.output)
                places = [self.place.parent.child(member.name) for member in members]
                for place in places:
                    self._check_object(place)
                for member, place in zip(members, places, strict=True):
                    place.publish(member.read_bytes(), replace=self.force)
                    member.unlink()
        finally:
            with contextlib.suppress(OSError):
                self._local_draft.parent.rmdir()

    def _check_object(self, place: Location) -> None:
        """Raise if an object may not be written to a bucket.

        Listing what lies around it may be denied, so --force replaces only an earlier output.
        """
        if not place.is_bucket:
            raise UsageError(f"{place} can only be read. Write to a local path, s3://, gs:// or az://.")
        inputs = [locate(one) for one in dict.fromkeys(self.inputs) if str(one).startswith(str(place)[:5])]
        home = next((source for source in inputs if place.path_below(source)), None)
        is_data = (
            self._passes_for_data(place.name)
            or place.name.lower().endswith(".npy")
            or _ZARR_FILE.fullmatch(place.name)
        )
        if place in inputs:
            cause = "is an input. An input is never replaced: choose another output."
        elif home and is_data:
            cause = f"lies inside the input {home}, and would be read as part of it. Choose another output."
        elif str(self.path).endswith("/") or place == place.parent or place.is_folder():
            cause = "is a folder. Name a file in it."
        elif (state := place.stat()) is None:
            return
        elif not self.force:
            cause = "already exists. Pass --force to replace it, or choose another output."
        elif state.size > MAX_BYTES or not self._is_earlier_object(place):
            cause = "is no earlier output of this kind, so --force does not replace it. Choose another name."
        else:
            return
        raise RlstatsError(f"{place} {cause}")

    def _is_earlier_object(self, place: Location) -> bool:
        import tempfile

        with io_errors(f"read {place}"), tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, place.name)).write_bytes(place.read_bytes())
            return self.is_earlier(copy)

    def _danger_to_data(self, path: Path) -> str | None:
        """Return how writing here would harm an input or another dataset, or None if it would not."""
        above = {_identity(_status(folder)): folder for folder in _route(path.parent) if folder.exists()}
        sealed = _local_statuses(self.sealed)
        inputs = sealed if self.inputs is self.sealed else _local_statuses(self.inputs)
        if home := _folder_among(sealed, above):
            return f"lies inside the input {home}. Choose an output outside it."
        # Looking for links takes long. An earlier output is no data, but any .npy file passes for one.
        if self.force and path.exists() and (path.suffix == ".npy" or not self._is_earlier_file(path)):
            inputs = inputs | _local_statuses(_links_within(inputs))
        if source := _input_within(path, inputs):
            return f"is, or holds, the input {source}. An input is never replaced: choose another output."
        home = _folder_among(inputs, above)
        replaces, is_zarr_file = os.path.lexists(path) and not path.is_dir(), _ZARR_FILE.fullmatch(path.name)
        if home and path.suffix == ".npy" and _is_read_as_npy(locate(home)):
            return f"lies inside the input {home}, and would be read as part of it. Choose another output."
        stores = {folder: _format_of(folder) for folder in above.values() if home or replaces or is_zarr_file}
        store, kind = next(((folder, kind) for folder, kind in stores.items() if kind), (None, None))
        owner = store or home or (replaces and is_sidecar(path) and "the HDF5 file beside it")
        if owner and replaces and not self._is_earlier_file(path):
            return (
                f"belongs to an input or dataset, {owner}, and is no earlier output of this kind, so it "
                "is never replaced. Choose another output."
            )
        if (home and self._passes_for_data(path.name, kind)) or (kind == "zarr" and is_zarr_file):
            return f"lies inside the input {owner}, and would be read as part of it. Choose another output."
        return None

    def _passes_for_data(self, name: str, kind: str | None = None) -> bool:
        return any(one.endswith(data_suffixes(kind)) for one in (name.lower(), self.suffix))

    def _is_earlier_file(self, path: Path) -> bool:
        return path.is_file() and self.is_earlier(path)

    def _obstacle(self, path: Path) -> str | None:
        """Return why what exists at this path, or above it, is in the way, or None if nothing is."""
        if not os.path.lexists(path):
            nearest = next(folder for folder in path.parents if os.path.lexists(folder))
            return None if nearest.is_dir() else f"cannot be written: {nearest} is no folder. Check the path."
        if not self.force:
            return "already exists. Pass --force to replace it, or choose another output."
        if path.is_dir() and any(path.iterdir()) and not self.is_earlier(path):
            return (
                "is a folder that holds something other than this kind of output, so --force does not delete "
                "it. Remove it yourself, or choose another output."
            )
        if path.exists() and not (path.is_file() or path.is_dir()):
            return "is a device or pipe, not a file. Choose another output."
        return None


def has_suffix(*suffixes: str) -> Callable[[Path], bool]:
    """Return an `is_earlier` for files of a type that no store holds."""
    return lambda path: path.is_file() and path.suffix.lower() in suffixes


def _local_statuses(places: Iterable[PathLike | Location]) -> dict[str, os.stat_result | None]:
    """Return the status of each local file, by its path as text. A `Path` would cost more than the `stat`."""
    named = (locate(place) for place in places if not is_url(place))
    return {(path := str(file)): _status(path) for place in named for file in files_behind(place)}


def _links_within(places: Iterable[str]) -> Iterator[str]:
    """Yield the links below those places that are folders. What they lead to is part of the input."""
    for place in places:
        with contextlib.suppress(OSError), os.scandir(place) as listing:
            entries = [entry for entry in listing if not entry.name.startswith(".")]
            yield from (entry.path for entry in entries if entry.is_symlink())
            yield from _links_within(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))


def _folder_among(inputs: Mapping[str, os.stat_result | None], identities: Container[object]) -> str | None:
    """Return the first input that has the identity of one of these folders."""
    return next((path for path, status in inputs.items() if _identity(status) in identities), None)


def _input_within(path: Path, inputs: Mapping[str, os.stat_result | None]) -> str | None:
    """Return the first input that is at `path`, or below it."""
    own, is_folder = _identity(_status(path)), path.is_dir()
    is_on_route = functools.cache(lambda place: own in map(_identity, map(_status, _route(Path(place)))))
    for source, status in inputs.items() if own else ():
        if own == _identity(status):
            return source
        if is_folder:
            # Files in one folder share their route, except for those that are links.
            is_plain = status and stat.S_ISREG(status.st_mode) and not os.path.islink(source)
            if is_on_route(os.path.dirname(source) if is_plain else source):
                return source
    return None


def _route(path: Path) -> list[Path]:
    """Return a path and the folders above it, both with its links followed and as it is named."""
    real, named = Path(os.path.realpath(path)), LocalPath(str(path)).absolute().local
    return [real, *real.parents, named, *named.parents]


def _status(path: PathLike) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _identity(status: os.stat_result | None) -> tuple[int, int] | None:
    return (status.st_dev, status.st_ino) if status else None


def _is_read_as_npy(folder: Location) -> bool:
    return any(one.is_folder() and kind_of(one, required=False) == "npy" for one in candidates(folder))


def _format_of(folder: Path) -> str | None:
    try:
        return recognize(FileProbe(locate(folder), set(os.listdir(folder))))
    except OSError:  # It is yet to be made, or may be passed through but not listed.
        return None
