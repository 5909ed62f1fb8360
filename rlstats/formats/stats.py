"""The statistics file. docs/formats.md describes it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rlstats.aliases import Json, PathLike
from rlstats.errors import RlstatsError, suggest
from rlstats.files.location import Location
from rlstats.formats import jsonfile
from rlstats.formats.field_json import field_from_json, field_to_json, whole
from rlstats.formats.shard import Shard
from rlstats.stats.field import FieldStats
from rlstats.storage.guard import GuardedOutput

if TYPE_CHECKING:
    from rlstats.stats.normalizer import Normalizer

FORMAT, VERSION = "rlstats-stats", 1
DAMAGE = (ValueError, KeyError, TypeError, AttributeError, IndexError, OverflowError, RecursionError)


class SourceRecord(NamedTuple):
    """A file or store that was counted."""

    path: str
    size: int
    fingerprint: str
    """Follows the content, so it survives a copy or a move."""
    identity: str = ""
    """Inode and modification time, where the fingerprint only samples the content."""
    episodes: str = ""
    """The episodes counted, as in `0:100,120`, unless that was all of them."""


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

    def __getitem__(self, name: str) -> FieldStats:
        if name not in self.complete().fields:
            raise MissingFieldError(
                f"there is no field {name!r} in {self.label}. {suggest(name, self.fields)}"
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

    def normalizer(self, key: str, preset: str = "zscore", **parts: Any) -> Normalizer:
        """The transform of one field. Keywords such as `clip` and `eps` override the preset's parts."""
        from rlstats.stats.presets import build_normalizer

        # An imported file may say which columns its trainer leaves alone.
        parts.setdefault("columns", self.origin.get("formulas", {}).get(key, {}).get("columns"))
        return build_normalizer(self[key], preset, episodes=self.episodes, **parts)

    def to_json(self) -> str:
        document: Json = {"format": FORMAT, "version": VERSION}
        state: Json = {}
        for section, entries in (("fields", self.fields), ("episodes", self.episodes)):
            pairs = {name: field_to_json(entry) for name, entry in entries.items()}
            document[section] = {name: pair[0] for name, pair in pairs.items()}
            state[section] = {name: pair[1] for name, pair in pairs.items()}
        sources = [{k: v for k, v in source._asdict().items() if v != ""} for source in self.sources]
        document |= {"selection": self.selection, "origin": self.origin, "sources": sources, "state": state}
        if self.shard:
            document["shard"] = self.shard.to_json()
        try:
            return jsonfile.dumps(document) + "\n"
        except ValueError:
            raise RlstatsError(f"a value in {self.label} overflows float64. Run the fit again.") from None

    @classmethod
    def from_json(cls, text: str | bytes, label: str = "the statistics") -> Stats:
        try:
            document = json.loads(text)
        except DAMAGE as error:
            raise RlstatsError(f"{label} is not valid JSON ({error}).") from None
        return _from_document(document, label)

    def save(self, path: PathLike, *, force: bool = True) -> None:
        """Write the file whole or not at all. It never replaces a dataset that it was fitted on."""
        stats_output(path, input_paths(self), force).write(self.to_json().encode())

    @classmethod
    def load(cls, path: PathLike) -> Stats:
        return _from_document(jsonfile.read(path), str(path))


def as_stats(stats: Stats | PathLike) -> Stats:
    """Complete statistics, from an object or a file."""
    return (stats if isinstance(stats, Stats) else Stats.load(stats)).complete()


def input_paths(stats: Stats) -> list[str]:
    """The data that no output made from these statistics may harm."""
    return [source.path for source in stats.sources]


def stats_output(path: PathLike, inputs: Sequence[PathLike | Location], force: bool) -> GuardedOutput:
    return GuardedOutput(path, inputs, force, _is_stats_file)


def _is_stats_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{FORMAT}"'.encode() in file.read(256)


def _from_document(document: Any, label: str) -> Stats:
    jsonfile.check_header(document, label, FORMAT, VERSION)
    where = "fields"
    try:
        sections: dict[str, dict[str, FieldStats]] = {"fields": {}, "episodes": {}}
        for section, entries in sections.items():
            for name, entry in (
                document[section] if section == "fields" else document.get(section, {})
            ).items():
                where = f"{section}: {name!r}"
                state = document.get("state", {}).get(section, {}).get(name, {})
                entries[name] = field_from_json(name, entry, state)
        where = "sources"
        sources = tuple(_source_from_json(source) for source in document.get("sources", []))
        where = "shard"
        shard = Shard.from_json(document["shard"]) if "shard" in document else None
        where = "selection"
        selection, origin = {**document.get("selection", {})}, {**document.get("origin", {})}
        json.dumps([selection, origin], allow_nan=False)
    except DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise RlstatsError(
            f"{label} is damaged ({where}: {cause}). Restore it, or run the fit again."
        ) from None
    return Stats(sections["fields"], sections["episodes"], selection, sources, origin, shard, label)


def _source_from_json(entry: Json) -> SourceRecord:
    texts = {key: entry[key] for key in ("path", "fingerprint")}
    texts |= {key: entry.get(key, "") for key in ("identity", "episodes")}
    if not all(isinstance(text, str) and "\0" not in text for text in texts.values()):
        raise ValueError("a path or fingerprint is not text")
    return SourceRecord(size=whole(entry["size"], "size"), **texts)
