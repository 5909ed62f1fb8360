"""`index.json`, whose replacement is the one step that commits a change. docs/reference/sampling.md describes
it.
"""

from __future__ import annotations

import json
import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rlstats.errors import RlstatsError, io_errors
from rlstats.files.documents import read_json
from rlstats.formats import jsonfile

FORMAT, VERSION, NAME = "rlstats-index", 1, "index.json"


class DatasetEntry(NamedTuple):
    """One DATASET argument of the build."""

    path: str
    """Absolute, or relative to the folder that holds the index."""
    end: int
    """One past its last row."""
    scale: float = 1.0
    """The factor on its leaves that gave it its share of the draws."""


class FileEntry(NamedTuple):
    """One file or store."""

    name: str
    size: int
    fingerprint: str
    stamp: str = ""
    """If the fingerprint only samples the content: what proves that nothing has changed."""


class Changes(NamedTuple):
    """A file of leaves that are committed, but not yet certain to be in the trees' files."""

    revision: int
    rows: int
    crc32: int

    @property
    def name(self) -> str:
        return f"changes-{self.revision}.npy"


@dataclass(frozen=True)
class Header:
    rows: int
    episodes: int
    episodes_crc32: int
    alpha: float
    epsilon: float
    """Added to each priority by an update."""
    beta: float
    """Where importance correction starts. Zero turns it off."""
    scheme: dict[str, Any]
    """The options that gave the first priorities."""
    reading: dict[str, str]
    """The options that decided which row is which."""
    datasets: tuple[DatasetEntry, ...]
    sources: tuple[FileEntry, ...]
    total: float
    smallest: float
    """The smallest positive leaf; infinite if there is none."""
    revision: int = 0
    pending: tuple[Changes, ...] = ()
    checksums: dict[str, str] = field(default_factory=dict)
    """Of the values of the fields that the index was made from, where a source has a stamp."""
    split_episodes: str = ""
    """The positions of the episodes that its split held."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"checksums": {}, "split_episodes": ""} | state)  # Older pickles lack them.

    def to_bytes(self) -> bytes:
        document = {"format": FORMAT, "version": VERSION, **vars(self)}
        for key in ("datasets", "sources", "pending"):
            document[key] = [entry._asdict() for entry in getattr(self, key)]
        document["smallest"] = self.smallest if self.smallest < math.inf else None
        return (jsonfile.dumps(document | {"crc32": _checksum(document)}) + "\n").encode()


def read_header(folder: Path) -> Header:
    with io_errors(f"read the index {folder}"):
        folder.stat()
        if not (folder / NAME).is_file():
            raise RlstatsError(
                f"{folder} is not an index: an index is a folder that holds {NAME}. Check the path, or make "
                "one with `rlstats index build`."
            )
    document = read_json(folder / NAME)
    jsonfile.check_header(document, folder / NAME, FORMAT, VERSION)
    try:
        if document.pop("crc32") != _checksum(document):
            raise ValueError("its checksum fails, so it was edited or corrupted")
        return _parse(document)
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise damage(folder, f"{NAME}: {cause}") from None


def damage(folder: Path, cause: str) -> RlstatsError:
    return RlstatsError(f"the index {folder} is damaged ({cause}). Restore it, or build it again.")


def _checksum(document: dict[str, Any]) -> int:
    """Of the values and not of their layout, so that a change of line endings does no harm."""
    return zlib.crc32(json.dumps(document, sort_keys=True, separators=(",", ":"), allow_nan=False).encode())


def _parse(document: dict[str, Any]) -> Header:
    header = Header(
        rows=_whole(document, "rows", 1),
        episodes=_whole(document, "episodes", 1),
        episodes_crc32=_whole(document, "episodes_crc32"),
        alpha=_real(document, "alpha"),
        epsilon=_real(document, "epsilon"),
        beta=_real(document, "beta", 1),
        scheme={**document["scheme"], "by": _text(document["scheme"], "by")},
        reading={key: _text(document["reading"], key) for key in document["reading"]},
        datasets=tuple(
            DatasetEntry(_text(d, "path"), _whole(d, "end"), _real(d, "scale")) for d in document["datasets"]
        ),
        sources=tuple(
            FileEntry(_text(s, "name"), _whole(s, "size"), _text(s, "fingerprint"), _text(s, "stamp", ""))
            for s in document["sources"]
        ),
        total=_real(document, "total"),
        smallest=math.inf if document["smallest"] is None else _real(document, "smallest"),
        revision=_whole(document, "revision"),
        pending=tuple(Changes(*(_whole(c, key) for key in Changes._fields)) for c in document["pending"]),
        checksums={key: _text(document["checksums"], key) for key in document.get("checksums", {})},
        split_episodes=_text(document, "split_episodes", ""),
    )
    for key, check in (("window", _whole), ("episodes", _text)):
        if key in header.scheme:
            check(header.scheme, key)
    ends = [part.end for part in header.datasets]
    if ends != sorted(ends) or ends[-1:] != [header.rows]:
        raise ValueError("its datasets do not add up to its rows")
    shares = dict(enumerate(header.scheme.get("dataset_weights", [1] * len(ends))))
    if len([_real(shares, number) for number in shares]) != len(ends):
        raise ValueError("its dataset weights are not one for each dataset")
    if any(changes.revision > header.revision for changes in header.pending):
        raise ValueError("it lists changes from a later revision")
    return header


def _whole(entry: dict[str, Any], key: str, least: int = 0) -> int:
    value = entry[key]
    if type(value) is not int or not least <= value < 1 << 56:
        raise ValueError(f"{key} is {value!r}")
    return value


def _real(entry: dict[Any, Any], key: object, most: float = math.inf) -> float:
    value = entry[key]
    if type(value) not in (int, float) or not 0 <= value <= most:
        raise ValueError(f"{key} is {value!r}")
    return float(value)


def _text(entry: dict[str, Any], key: str, default: str | None = None) -> str:
    value = entry[key] if default is None else entry.get(key, default)
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"{key} is {value!r}")
    return value
