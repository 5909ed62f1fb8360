"""The statistics file. docs/reference/formats.md describes it."""

from __future__ import annotations

import contextlib
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rlstats.aliases import Json, PathLike
from rlstats.errors import RlstatsError, some, suggest, without_secrets
from rlstats.files.location import Location
from rlstats.files.places import anonymously, locate, read_json
from rlstats.formats import jsonfile
from rlstats.formats.field_json import field_from_json, field_to_json
from rlstats.formats.shard import Shard
from rlstats.stats.field import FieldStats
from rlstats.storage.guard import GuardedOutput
from rlstats.storage.registry import data_suffixes

if TYPE_CHECKING:
    from rlstats.stats.normalizer import Normalizer

FORMAT, VERSION = "rlstats-stats", 2
# A reader of version 1 would misread what these options make. Files without them stay version 1.
_SINCE_VERSION_2 = {"weights", "per_step", "stride", "relative_pose", "state_columns"}
DAMAGE = (ValueError, KeyError, TypeError, AttributeError, IndexError, OverflowError, RecursionError)


class Extent(NamedTuple):
    """A source's length and first rows, by which `merge` knows it again after it has grown."""

    episodes: int
    witness: str = ""
    opening: str = ""
    """Digests of the first rows of the field `witness`."""
    files: int = 0
    closing: str = ""
    """This and `files` are not used. Older files and pickles hold them."""


class SourceRecord(NamedTuple):
    """A file or store that was counted."""

    path: str
    size: int
    fingerprint: str
    """A digest of the content or of samples of it, which finds the source again after a copy or a move."""
    identity: str = ""
    """With the fingerprint, proof that nothing has changed: it stands for the bytes that were not sampled,
    and for the side files.
    """
    episodes: str = ""
    """The episodes counted, as in `0:100,120`, unless that was all of them."""
    group: str = ""
    """The group that it belongs to, where datasets are groups."""
    extent: Extent | None = None
    depth: int = 0
    """How many folders above it lies the one that was named as the dataset, or 0 if it was named itself."""


class MissingFieldError(RlstatsError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True, eq=False, repr=False)
class Stats(Mapping[str, FieldStats]):
    """Statistics by field name: `stats["observations"].mean`."""

    fields: Mapping[str, FieldStats]
    episodes: Mapping[str, FieldStats] = field(default_factory=dict)
    """Scalars: `length` and `return` over episodes, and the running `discounted_return` over steps."""
    selection: Mapping[str, Any] = field(default_factory=dict)
    """The options of the fit that shape its numbers."""
    sources: tuple[SourceRecord, ...] = ()
    origin: Mapping[str, Any] = field(default_factory=dict)
    """Notes that shape no number: the layout, absent chunks, the tool that a file was imported from."""
    shard: Shard | None = None
    """Set, in place of `fields`, on one share of a fit that is yet to be merged."""
    label: str = "the statistics"
    """What messages call this object: its file, if it has one."""
    groups: Mapping[str, Stats] = field(default_factory=dict)
    """The fields and episodes of each group, from `--group-by`. `group` gives one with its provenance."""

    def __setstate__(self, state: Json) -> None:
        vars(self).update({"groups": {}} | state)  # Older pickles have no groups.

    def __getitem__(self, name: str) -> FieldStats:
        if name not in self.complete().fields:
            holders = [group for group, own in self.groups.items() if name in own]
            hint = f"Only its groups have it. Choose one with --group: {some(holders)}." if holders else ""
            raise MissingFieldError(
                f"there is no field {name!r} in {self.label}. {hint or suggest(name, self.fields)}"
            )
        return self.fields[name]

    def __contains__(self, name: object) -> bool:
        return name in self.complete().fields

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {entry.shape}" for name, entry in self.fields.items())
        return f"Stats(shard {self.shard.index}/{self.shard.total})" if self.shard else f"Stats({shapes})"

    def complete(self) -> Stats:
        """Return self, unless it is an unmerged shard."""
        if self.shard:
            raise RlstatsError(
                f"{self.label} is only shard {self.shard.index}/{self.shard.total} of a fit. Combine all "
                f"{self.shard.total} shards with `rlstats merge` first."
            )
        return self

    def group(self, name: str | int | None) -> Stats:
        """One group, as statistics of their own. A task also goes by its text. None gives the whole."""
        if name is None:
            return self
        name = str(name)
        if not self.complete().groups:
            raise RlstatsError(f"{self.label} has no groups. Fit with --group-by, or leave out --group.")
        tasks = self.origin.get("tasks", {})
        found = [name] if name in self.groups else [key for key in self.groups if tasks.get(key) == name]
        if len(found) != 1:
            raise RlstatsError(
                f"there is no group {name!r} in {self.label}. {suggest(name, found or self.groups)}"
            )
        selection = {
            key: value for key, value in self.selection.items() if key not in ("weights", "group_by")
        }
        return replace(
            self.groups[found[0]],
            selection=selection | {"group": name},
            sources=tuple(source for source in self.sources if source.group in ("", name)),
            origin=self.origin,
            label=f"{self.label} (group {name})",
        )

    def normalizer(self, key: str, preset: str = "zscore", **parts: Any) -> Normalizer:
        """The transform of one field. Keywords such as `clip` and `eps` override the preset's parts."""
        from rlstats.stats.coefficients import build_normalizer

        # An imported file may say which columns its trainer leaves alone.
        parts.setdefault("columns", self.origin.get("formulas", {}).get(key, {}).get("columns"))
        return build_normalizer(self[key], preset, episodes=self.episodes, **parts)

    def to_json(self) -> str:
        return "".join(self._json_pieces())

    def _json_pieces(self) -> Iterator[str]:
        document: Json = {"format": FORMAT, "version": self._version()}
        sections, state = _sections_to_json(self)
        document |= sections
        if self.groups:
            pairs = {name: _sections_to_json(group) for name, group in self.groups.items()}
            document["groups"] = {name: pair[0] for name, pair in pairs.items()}
            state["groups"] = {name: pair[1] for name, pair in pairs.items()}
        sources = [_record_to_json(source) for source in self.sources]
        document |= {"selection": self.selection, "origin": self.origin, "sources": sources, "state": state}
        if self.shard:
            document["shard"] = self.shard.to_json()
        try:
            yield from jsonfile.pieces(document)
            yield "\n"
        except ValueError:
            raise RlstatsError(f"a value in {self.label} overflows float64. Run the fit again.") from None

    def _version(self) -> int:
        newer = (
            _SINCE_VERSION_2 & self.selection.keys()
            or any(entry.per_step for entry in self.fields.values())
            or (self.shard and "group_by" in self.selection)
        )
        return VERSION if newer else 1

    @classmethod
    def from_json(cls, text: str | bytes, label: str = "the statistics") -> Stats:
        try:
            document = json.loads(text)
        except DAMAGE as error:
            raise RlstatsError(f"{label} is not valid JSON ({error}).") from None
        return _from_document(document, label)

    def save(self, path: PathLike, *, force: bool = True) -> None:
        """Write the file whole or not at all. It never replaces a dataset that it was fitted on."""
        save_stats(self, path, [], force)

    @classmethod
    def load(cls, path: PathLike, *, anonymous: bool = False) -> Stats:
        with anonymously(anonymous):
            refuse_a_dataset(path)
            return _from_document(read_json(path), without_secrets(str(path)))


def refuse_a_dataset(path: PathLike) -> None:
    location = locate(path)
    if location.name.lower().endswith(data_suffixes()) or (location.local and location.is_folder()):
        name = shlex.quote(str(location))
        raise RlstatsError(
            f"{location} is a dataset or a folder, not a statistics file. To get its statistics, run "
            f"`rlstats fit {name} -o stats.json`. To look at it, use `rlstats inspect` or `rlstats report`. "
            "To join datasets, use `rlstats copy`."
        )


def as_stats(stats: Stats | PathLike) -> Stats:
    """Return complete statistics, from an object or a file."""
    return (stats if isinstance(stats, Stats) else Stats.load(stats)).complete()


def save_stats(stats: Stats, path: PathLike, made_from: Sequence[PathLike], force: bool) -> None:
    with stats_output(path, [*made_from, *input_paths(stats)], force).staged() as stage:
        write_stats(stats, stage.output)


def write_stats(stats: Stats, staged: Path) -> None:
    """Write the file a piece at a time, since the text of wide statistics is larger than they are."""
    with staged.open("w") as file:
        file.writelines(stats._json_pieces())


def input_paths(stats: Stats) -> list[str]:
    """Return the data that no output made from these statistics may harm, with its named folders."""
    folders = (one.path.rsplit("/", one.depth)[0] or "/" for one in stats.sources if one.depth > 0)
    return [*(source.path for source in stats.sources), *dict.fromkeys(folders)]


def stats_output(path: PathLike, inputs: Sequence[PathLike | Location], force: bool) -> GuardedOutput:
    return GuardedOutput(path, inputs, force, _is_stats_file)


def _is_stats_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{FORMAT}"'.encode() in file.read(256)


def _from_document(document: Any, label: str) -> Stats:
    jsonfile.check_header(document, label, FORMAT, VERSION)

    @contextlib.contextmanager
    def reading(where: str) -> Iterator[None]:
        try:
            yield
        except RlstatsError:
            raise
        except DAMAGE as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            message = f"{label} is damaged ({where}: {cause}). Restore it, or run the fit again."
            raise RlstatsError(message) from None

    def section(key: str, visible: Json, state: Json, where: str = "") -> dict[str, FieldStats]:
        fields = {}
        for name, entry in (visible[key] if key == "fields" else visible.get(key, {})).items():
            with reading(f"{where}{key}: {name!r}"):
                fields[name] = field_from_json(name, entry, state.get(key, {}).get(name, {}))
        return fields

    state, groups = document.get("state", {}), {}
    with reading("fields"):
        fields, episodes = section("fields", document, state), section("episodes", document, state)
    with reading("groups"):
        for name, entry in document.get("groups", {}).items():
            own = entry, state.get("groups", {}).get(name, {}), f"group {name!r}: "
            groups[name] = Stats(section("fields", *own), section("episodes", *own))
    with reading("sources"):
        sources = tuple(map(_source_from_json, document.get("sources", [])))
    with reading("shard"):
        shard = Shard.from_json(document["shard"]) if "shard" in document else None
    with reading("selection or origin"):
        selection, origin = {**document.get("selection", {})}, {**document.get("origin", {})}
        json.dumps([selection, origin], allow_nan=False)
        jsonfile.typed(origin.get("tasks", {}), dict[str, str], "tasks")
    return Stats(fields, episodes, selection, sources, origin, shard, label, groups)


def _sections_to_json(stats: Stats) -> tuple[Json, Json]:
    """Return the fields and episodes as JSON, and the state that goes with them."""
    visible: Json = {}
    state: Json = {}
    for section, entries in (("fields", stats.fields), ("episodes", stats.episodes)):
        pairs = {name: field_to_json(entry) for name, entry in entries.items()}
        visible[section] = {name: pair[0] for name, pair in pairs.items()}
        state[section] = {name: pair[1] for name, pair in pairs.items()}
    return visible, state


def _source_from_json(entry: Json) -> SourceRecord:
    own = jsonfile.members(entry, path=str, size=int, fingerprint=str, identity=str, episodes=str, group=str)
    own |= jsonfile.members(entry, depth=int)
    if "\0" in own["path"]:
        raise ValueError("a path holds a null character")
    if "extent" in entry:
        extent = jsonfile.members(
            entry["extent"], episodes=int, witness=str, opening=str, files=int, closing=str
        )
        own["extent"] = Extent(**extent)
    return SourceRecord(**own)


def _record_to_json(record: SourceRecord | Extent) -> Json:
    """Return a record as JSON, without the members that are at their defaults."""
    return {
        key: _record_to_json(value) if isinstance(value, Extent) else value
        for key, value in record._asdict().items()
        if value != record._field_defaults.get(key)
    }
