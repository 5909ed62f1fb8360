"""Where each store and each other file of the input goes, and what an output may replace."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rlstats.aliases import PathLike
from rlstats.copying.minari import METADATA_FILE
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.provenance import ATTRIBUTE
from rlstats.datasets.survey import Source
from rlstats.errors import RlstatsError, UsageError, io_errors, some
from rlstats.files.location import MAX_DEPTH
from rlstats.storage.discovery import kind_of, open_store
from rlstats.storage.zarr.keys import NODE_FILES, is_litter

FORMATS = ("hdf5", "zarr", "zarr2", "zarr3")
_WRITABLE = ("hdf5", "zarr2", "zarr3")
_SUFFIXES = {"hdf5": (".hdf5", ".h5"), "zarr": (".zarr.zip", ".zarr")}


class Destination(NamedTuple):
    path: Path
    """Relative to the folder that the output is in."""
    format: str
    zipped: bool


@dataclass
class Placement:
    stores: list[Destination]
    files: dict[Path, Path] = field(default_factory=dict)
    """For the place of each file that is no store, that file."""
    folders: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def may_replace(self, folder: Path) -> bool:
        """A Zarr store, or a folder that holds nothing but files of the same names and earlier copies."""
        if not folder.is_dir() or _is_zarr(folder):
            return folder.is_dir()
        own = {Path(*path.parts[1:]) for path in (*self.files, *(place.path for place in self.stores))}
        entries = list(_contents(folder, set(), hidden=True))
        stores = [entry for entry in entries if _kind(entry)]
        return bool(stores) and all(
            entry.relative_to(folder) in own or (_is_copy(entry) if entry in stores else entry.is_dir())
            for entry in entries
        )


def check_format(name: str | None) -> None:
    if name not in (None, *FORMATS):
        raise UsageError(f"--format is one of {', '.join(FORMATS)}, not {name!r}.")


def place(dataset: Dataset, given: Path, output: Path, asked: str | None) -> Placement:
    name = Path(output.name)
    source, family = dataset.sources[0], _family(output)
    implied = family if family != _family(given) else None
    # A folder around one store, as Minari's is, converts to a store if the output is named like one.
    unwrapped = len(dataset.sources) == 1 and implied and not source.format.startswith((asked or implied)[:4])
    if source.path == given or unwrapped:
        kind = _format(source, asked or implied)
        ending = output.name.lower()
        zipped = ending.endswith(".zip") or (
            source.format == kind and given.is_file() and not ending.endswith(".zarr")
        )
        placement = Placement([Destination(name, kind, zipped and kind != "hdf5")])
        if source.path == given:
            _add_sidecars(placement, dataset, given, output)
        elif rest := [str(entry) for entry in _contents(given, {source.path}, hidden=False)]:
            placement.notes.append(f"left out, since the output is one store and no folder: {some(rest)}.")
        _note_tables(placement, dataset)
        return placement
    placement = Placement(
        [_within(source, name / source.path.relative_to(given), asked) for source in dataset.sources]
    )
    linked = {os.path.realpath(path) for source in dataset.sources for path in source.linked_files}
    with io_errors(f"read {given}"):
        for entry in _contents(given, {source.path for source in dataset.sources}, hidden=False):
            target = name / entry.relative_to(given)
            if os.path.realpath(entry) in linked:
                placement.notes.append(
                    f"{entry} is left out: what another file linked to in it is now in that file."
                )
            elif entry.is_file():
                placement.files[target] = entry
            elif entry.is_dir() and not any(entry.iterdir()):
                placement.folders.append(target)
            else:
                placement.notes.append(
                    f"{entry} is left out: it is a hidden folder, a dangling link or a device."
                )
    for source, store in zip(dataset.sources, placement.stores, strict=True):
        if source.kind == "minari":
            placement.files[store.path.with_name(METADATA_FILE)] = source.path / METADATA_FILE
    _note_tables(placement, dataset)
    taken = [*placement.files, *(store.path for store in placement.stores)]
    if len(set(taken)) < len(taken):
        twice = sorted({str(path) for path in taken if taken.count(path) > 1})
        raise RlstatsError(f"two files of {given} would both become {some(twice)}. Rename one of them.")
    return placement


def _family(path: Path) -> str | None:
    return next((name for name, ends in _SUFFIXES.items() if path.name.lower().endswith(ends)), None)


def _format(source: Source, asked: str | None) -> str:
    if asked == "zarr":
        # Format 2 is what every version of zarr reads.
        return "zarr3" if source.format == "zarr3" else "zarr2"
    if asked is None and source.format not in _WRITABLE:
        raise RlstatsError(
            f"{source.path} is {source.format}, which rlstats reads but does not write. Pass --format hdf5 "
            "or --format zarr."
        )
    return asked or source.format


def _within(source: Source, path: Path, asked: str | None) -> Destination:
    kind = _format(source, asked)
    if kind[:4] == source.format[:4]:
        return Destination(path, kind, kind != "hdf5" and source.path.is_file())
    if source.kind == "minari":
        path /= "main_data"  # Where Minari looks for HDF5.
    ends = (*_SUFFIXES["hdf5"], *_SUFFIXES["zarr"], ".npz")
    stem = next((path.name[: -len(end)] for end in ends if path.name.lower().endswith(end)), path.name)
    return Destination(path.with_name(stem + _SUFFIXES[kind.rstrip("23")][kind != "hdf5"]), kind, False)


def _add_sidecars(placement: Placement, dataset: Dataset, given: Path, output: Path) -> None:
    if dataset.layout.name == "maniskill" and (sidecar := given.with_suffix(".json")).is_file():
        target = output.with_suffix(".json")
        # An equal one is there already after a run that was killed between its two renames.
        if not (target.is_file() and filecmp.cmp(sidecar, target, shallow=False)):
            placement.files[Path(target.name)] = sidecar
    if dataset.layout.name == "minari" and (sidecar := given.with_name(METADATA_FILE)).is_file():
        if output.name == given.name:
            placement.files[Path(METADATA_FILE)] = sidecar
        else:
            placement.notes.append(
                f"{sidecar} is left out. For a copy that Minari loads, name the dataset's folder."
            )


def _note_tables(placement: Placement, dataset: Dataset) -> None:
    for source in dataset.sources:
        if source.kind == "lerobot":
            placement.notes.append(
                f"{source.path}: only the columns and meta/info.json are converted, not the videos or the "
                "rest of meta/."
            )


def _contents(folder: Path, stores: set[Path], *, hidden: bool, depth: int = 0) -> Iterator[Path]:
    """Files and empty folders. With `hidden` a Zarr store counts as one entry; without, a hidden folder."""
    for name in sorted(os.listdir(folder)):
        entry = folder / name
        if entry in stores or is_litter(name):
            continue
        closed = (
            not entry.is_dir() or depth > MAX_DEPTH or (_is_zarr(entry) if hidden else name.startswith("."))
        )
        if closed or not any(entry.iterdir()):
            yield entry
        else:
            yield from _contents(entry, stores, hidden=hidden, depth=depth + 1)


def _is_zarr(folder: Path) -> bool:
    return any((folder / name).is_file() for name in NODE_FILES)


def _kind(path: Path) -> str | None:
    try:
        return kind_of(path, required=False)
    except RlstatsError:
        return None


def _is_copy(path: PathLike) -> bool:
    try:
        store = open_store(Path(path), _kind(Path(path)) or "")
        try:
            return ATTRIBUTE in store.attributes()
        finally:
            store.close()
    except RlstatsError:
        return False
