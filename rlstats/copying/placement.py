"""Decide where each store and each other file of the input goes, and what an output may replace."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rlstats.datasets.dataset import Dataset, Source
from rlstats.datasets.provenance import ATTRIBUTE
from rlstats.errors import RlstatsError, io_errors, some
from rlstats.files.location import MAX_DEPTH, Location
from rlstats.files.places import LFS_POINTER, locate, read_json_lines, reporting_damage
from rlstats.storage.discovery import MINARI_DATA, is_file, kind_of
from rlstats.storage.registry import FORMATS, Format, open_store, writable
from rlstats.storage.shards import as_table
from rlstats.storage.writer import LEFT_OUT
from rlstats.storage.zarr.keys import is_litter

# A conversion loses nothing with these files. It keeps what they say as attributes, or they only tell how
# the input is stored, or they hold statistics of the values as they were.
_RESTATED = {
    "lerobot": r"meta/((info|rlstats(_origin)?)\.json|tasks\.(jsonl|parquet)|(\w+_)?(stats|pixels)\.jsonl?)",
    "minari": r"[0-9]+/metadata\.json",
    "rlds": r"dataset_info\.json|features\.json|dataset_statistics\w*\.json",
}
# LeRobot's list of episodes is such a file too, unless it has other columns than these.
_EPISODE_LIST = r"meta/episodes(\.jsonl|/.*\.parquet)"
USUAL_COLUMNS = re.compile(r"episode_index|tasks|length|dataset_(from|to)_index|(data|videos|stats|meta)/.*")


class Destination(NamedTuple):
    path: Path
    """Relative to the folder that the output is in."""
    format: str
    zipped: bool


@dataclass
class Placement:
    """Where everything goes. The paths are relative to the folder that `output` is in."""

    output: Path
    stores: list[Destination]
    files: dict[Path, Location] = dataclasses.field(default_factory=dict)
    """The files that are no stores, by their places in the copy."""
    folders: list[Path] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def may_replace(self, path: Path) -> bool:
        """Return whether --force may delete a folder.

        It must be a store that rlstats writes, or hold only earlier copies and files that this copy has too.
        """
        folder = locate(path)
        if _is_writable_store(folder):
            return True
        own = {Path(*path.parts[1:]) for path in (*self.files, *(place.path for place in self.stores))}
        entries = list(_contents(folder, set(), _is_writable_store))
        stores = [entry for entry in entries if _kind(entry)]
        return bool(stores) and all(
            _below(entry, folder) in own or (_is_copy(entry) if entry in stores else entry.is_folder())
            for entry in entries
        )


def place(dataset: Dataset, given: Location, output: Path, asked: str | None) -> Placement:
    """Place a dataset that was opened as `given`. `asked` is the format that the user named, if any."""
    given = as_table(given)
    source, named = dataset.sources[0], named_format(output.name)
    implied = named if named != named_format(given.name) else None
    # A folder around one store, as Minari's is, converts to a store if the output is named like one.
    unwrapped = (
        len(dataset.sources) == 1 and implied and writable(asked or implied) != writable(source.format)
    )
    with io_errors(f"read {given}"):
        if source.location == given or unwrapped:
            placement = _as_one_store(dataset, given, output, asked or implied)
        else:
            placement = _as_folder(dataset, given, output, asked)
        if given.is_folder() and (lost := _lost_files(dataset, given, placement)):
            reason = "a conversion writes only the arrays and attributes of a store."
            placement.notes.append(f"{given}: {some(lost)}{LEFT_OUT}{reason}")
    return placement


def _lost_files(dataset: Dataset, given: Location, placement: Placement) -> list[str]:
    """Return the paths of the files in `given` that have contents which a conversion does not keep."""
    pairs = zip(dataset.sources, placement.stores, strict=True)
    converted = {number for number, (source, new) in enumerate(pairs) if source.format != new.format}
    if not converted:
        return []
    kept = set(placement.files.values())
    for number, source in enumerate(dataset.sources):
        kept.update(dataset.store(number).files() if number in converted else [source.location])
    linked = {file.resolved() for source in dataset.sources for file in source.linked_files}
    folders = {source.location: source.kind for source in dataset.sources if source.kind in _RESTATED}
    return [
        str(_below(file, given))
        for file in _contents(given, kept, _is_hidden)
        if is_file(file) and not _is_hidden(file) and file.resolved() not in linked
        if not any(_is_restated(file, folder, kind) for folder, kind in folders.items())
        if _has_contents(file)
    ]


def _is_restated(file: Location, store: Location, kind: str) -> bool:
    path = file.path_below(store) or ""
    if kind != "lerobot" or not re.fullmatch(_EPISODE_LIST, path):
        return bool(re.fullmatch(_RESTATED[kind], path))
    with reporting_damage(file):
        if path.endswith(".jsonl"):
            return all(USUAL_COLUMNS.fullmatch(key) for row in read_json_lines(file) for key in row)
        import pyarrow.parquet as pq

        return all(map(USUAL_COLUMNS.fullmatch, pq.read_schema(file.as_file()).names))


def _has_contents(file: Location) -> bool:
    """Return False if a file is empty, or is a Git LFS pointer to one that was not downloaded."""
    size = file.state().size
    return size > 1024 or (size > 0 and not file.read_bytes().startswith(LFS_POINTER))


def _as_one_store(dataset: Dataset, given: Location, output: Path, asked: str | None) -> Placement:
    source, name = dataset.sources[0], output.name.lower()
    row, version = _format(source, asked)
    stays_packed = source.format == version and not given.is_folder() and not name.endswith(row.suffixes[0])
    zipped = bool(row.zipped and (name.endswith(row.zipped) or stays_packed))
    placement = Placement(output, [Destination(Path(output.name), version, zipped)])
    if dataset.layout.sidecar and not given.is_folder() and (sidecar := dataset.layout.sidecar(given)).stat():
        target = Path(str(dataset.layout.sidecar(locate(output))))
        is_renamed = target.name != sidecar.name
        if not is_renamed and output.name != given.name:
            placement.notes.append(
                f"{sidecar} is not copied. For a copy that its owner loads, name the folder."
            )
        # An equal one is there already after a run that was killed between its two renames.
        elif not (is_renamed and target.is_file() and target.read_bytes() == sidecar.read_bytes()):
            placement.files[Path(target.name)] = sidecar
    return placement


def _as_folder(dataset: Dataset, given: Location, output: Path, asked: str | None) -> Placement:
    name, sources = Path(output.name), dataset.sources
    stores = [_within(dataset, source, name / _below(source.location, given), asked) for source in sources]
    placement = Placement(output, stores)
    linked = {file.resolved() for source in sources for file in source.linked_files}
    for entry in _contents(given, _data_files(dataset), _is_hidden):
        target = name / _below(entry, given)
        if linked and entry.resolved() in linked:
            placement.notes.append(f"{entry} is not copied: what was linked to in it is now in the copy.")
        elif is_file(entry):
            placement.files[target] = entry
        elif entry.is_folder() and not any(entry.entries()):
            placement.folders.append(target)
        else:
            placement.notes.append(
                f"{entry} is not copied: it is a hidden folder, a broken link or a device."
            )
    for source, store in zip(sources, placement.stores, strict=True):
        if sidecar := _sidecar_inside(dataset, source):
            placement.files[store.path.with_name(sidecar.name)] = sidecar
    taken = collections.Counter([*placement.files, *(store.path for store in placement.stores)])
    if twice := sorted(str(path) for path, count in taken.items() if count > 1):
        raise RlstatsError(f"two files of {given} would both become {some(twice)}. Rename one of them.")
    return placement


def _data_files(dataset: Dataset) -> set[Location]:
    """Return the stores, or their files where other files may lie among those."""
    places: set[Location] = set()
    for number, source in enumerate(dataset.sources):
        is_loose = source.kind in ("npy", "parquet")
        places.update(dataset.store(number).files() if is_loose else [source.location])
    return places


def _sidecar_inside(dataset: Dataset, source: Source) -> Location | None:
    """Minari's tables are a folder with their metadata in it. A copy takes their place in that folder."""
    sidecar = dataset.layout.sidecar and dataset.layout.sidecar(source.location)
    return sidecar if sidecar and sidecar.parent == source.location and sidecar.stat() else None


def named_format(name: str) -> str | None:
    """Return the writable format that a file name's suffix stands for."""
    rows = (row for row in FORMATS.values() if row.writer and name.lower().endswith(row.suffixes))
    return next((row.name for row in rows), None)


def _format(source: Source, asked: str | None) -> tuple[Format, str]:
    """Return the format of a source's copy, and the name of its version."""
    row = writable(asked or source.format)
    if row is None:
        choices = " or ".join(f"--format {row.name}" for row in FORMATS.values() if row.writer)
        raise RlstatsError(
            f"{source.location} is {source.format}, which rlstats reads but does not write. Pass {choices}."
        )
    versions = (name for name in (asked, source.format, *row.versions) if name in row.versions)
    return row, next(versions, row.name)


def _within(dataset: Dataset, source: Source, path: Path, asked: str | None) -> Destination:
    """Place a store within a folder. A converted one gets the suffix of its new format."""
    row, version = _format(source, asked)
    if row.name == source.kind:
        return Destination(path, version, bool(row.zipped) and not source.location.is_folder())
    name = path.name
    if _sidecar_inside(dataset, source):
        path, name = path / MINARI_DATA, MINARI_DATA
    suffixes = (end for one in FORMATS.values() for end in one.suffixes if name.lower().endswith(end))
    stem = next((name[: -len(end)] for end in suffixes), name)
    stem = stem.removesuffix("*").rstrip("-_.") or "data" if stem.endswith("*") else stem
    return Destination(path.with_name(stem + row.suffixes[0]), version, False)


def _contents(
    folder: Location, stores: set[Location], is_closed: Callable[[Location], bool], depth: int = 0
) -> Iterator[Location]:
    """Yield all that is below a folder but the `stores`: files, and folders that are empty or `is_closed`."""
    for name, is_folder in sorted(folder.entries()):
        entry = folder.child(name)
        if entry in stores or is_litter(name):
            continue
        if not is_folder or depth > MAX_DEPTH or is_closed(entry) or not any(entry.entries()):
            yield entry
        else:
            yield from _contents(entry, stores, is_closed, depth + 1)


def _below(entry: Location, folder: Location) -> Path:
    return Path(entry.path_below(folder) or "")


def _is_hidden(folder: Location) -> bool:
    return folder.name.startswith(".")


def _is_writable_store(folder: Location) -> bool:
    return bool(writable(_kind(folder) or ""))


def _kind(entry: Location) -> str | None:
    try:
        kind = kind_of(entry, required=False)
    except RlstatsError:
        return None
    return None if kind and FORMATS[kind].loose else kind


def _is_copy(entry: Location) -> bool:
    try:
        with contextlib.closing(open_store(entry, _kind(entry) or "")) as store:
            return ATTRIBUTE in store.attributes()
    except RlstatsError:
        return False
