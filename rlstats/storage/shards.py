"""Parquet files that are the shards of one table, recognized by their names. This needs no pyarrow."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlstats.errors import RlstatsError
from rlstats.files.location import Blob, Entry, FileState, Location

# As Hugging Face, Arrow, Spark and Dask name them: train-00000-of-00003, part-0, part-00000-UUID, part.0.
_SHARD = re.compile(
    r"(.*?)[0-9]+-of-(?P<total>[0-9]+).*\.parquet|((?:.*[-_.])?(?:part|shard)[-_.]?)[0-9].*\.parquet"
)
WILDCARD = "*.parquet"


def table_of(name: str) -> str | None:
    """Return the name of the table that a file is a shard of, such as `train-*.parquet`."""
    match = _SHARD.fullmatch(name)
    return match and f"{match[1] or match[3] or ''}{WILDCARD}"


def shards_due(name: str) -> int | None:
    """Return how many shards the table has, if the name of this one says so."""
    match = _SHARD.fullmatch(name)
    return int(match["total"]) if match and match["total"] else None


def as_table(named: Location) -> Location:
    """Return the shards that a name such as `train-*.parquet` stands for, and any other place as it is."""
    return Shards(named.parent, named.name) if named.name.endswith(WILDCARD) else named


def refuse_loose_shards(named: Sequence[Location]) -> None:
    """Refuse several shards that are named one by one. Reading each alone would cut episodes in two."""
    tables = collections.Counter(one.parent.child(table) for one in named if (table := table_of(one.name)))
    for whole in (whole for whole, count in tables.items() if count > 1):
        raise RlstatsError(
            f"these files are shards of one table. Name their folder, or '{whole}' in quotes, so that "
            "episodes which span two shards stay whole."
        )


def files_behind(named: Location) -> list[Location]:
    """Return the files of a table of shards, and any other place by itself."""
    table = as_table(named)
    return [named] if table is named else [table.child(entry.name) for entry in table.entries()]


@dataclass(frozen=True)
class Shards(Location):
    """A folder, seen as if it held nothing but the shards of one table."""

    folder: Location
    table: str

    def __str__(self) -> str:
        return str(self.folder.child(self.table))

    @property
    def local(self) -> Path | None:
        return self.folder.local

    @property
    def name(self) -> str:
        return self.table

    @property
    def parent(self) -> Location:
        return self.folder

    def child(self, name: str) -> Location:
        return self.folder.child(name)

    def is_folder(self) -> bool:
        return True

    def entries(self) -> Iterator[Entry]:
        return (entry for entry in self.folder.entries() if table_of(entry.name) == self.table)

    def stat(self) -> FileState | None:
        return None

    def open(self) -> Blob:
        raise IsADirectoryError(f"{self} is several files")

    def path_below(self, folder: Location) -> str | None:
        return self.folder.child(self.table).path_below(folder)

    def absolute(self) -> Location:
        return Shards(self.folder.absolute(), self.table)

    def resolved(self) -> Location:
        return Shards(self.folder.resolved(), self.table)

    def is_same(self, other: Location) -> bool:
        return self.resolved() == other.resolved()

    def refresh(self) -> None:
        self.folder.refresh()

    def raise_transfer_failure(self) -> None:
        self.folder.raise_transfer_failure()
