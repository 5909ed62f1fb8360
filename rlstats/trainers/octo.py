"""Octo's dataset_statistics.json: one record, with p01 and p99. A mixture keeps one under each name."""

from __future__ import annotations

from rlstats.aliases import Json
from rlstats.trainers.export import Export, json_bytes
from rlstats.trainers.imported import Imported
from rlstats.trainers.octo_record import read_record, write_record

OPTIONS = ("actions", "name")


def write(export: Export) -> bytes:
    record = write_record(export, {"p99": 0.99, "p01": 0.01})
    return json_bytes({export.name: record} if export.name else record)


def read(document: Json, name: str | None) -> Imported:
    return read_record(document, name, "octo")
