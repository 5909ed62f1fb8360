"""What a copy says about itself: its record, and the layout's metadata that the changes would make false."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rlstats.aliases import Json
from rlstats.copying import minari
from rlstats.copying.changes import Change
from rlstats.copying.placement import Placement
from rlstats.copying.returns import ReturnsToGo
from rlstats.copying.values import Producer
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Description
from rlstats.datasets.provenance import ATTRIBUTE, Record
from rlstats.describe.layouts.grouped import MINARI
from rlstats.describe.saved import shown_about
from rlstats.errors import RlstatsError, log
from rlstats.files.documents import read_json
from rlstats.files.scratch import Scratch
from rlstats.storage.sidecars import minari_sidecar
from rlstats.storage.writing.base import Edits, JsonValue


class Metadata:
    def __init__(
        self,
        dataset: Dataset,
        records: Sequence[Record],
        changes: Sequence[Change],
        returns: ReturnsToGo | None,
        producer: Callable[[int, Scratch], Producer],
    ) -> None:
        self._dataset, self._records, self._changes, self.producer = dataset, records, changes, producer
        self._is_minari = dataset.layout is MINARI
        self._latest: tuple[object, Edits] | None = None
        self.entries = {change.field.name: change.to_json() for change in changes if not change.inverse}
        self.added = {returns.name: returns.to_json()} if returns else {}

    def edits(self, source: int) -> Edits:
        """The attributes to set in the copy of a source."""
        old, said = self._records[source], self._dataset.sources[source].said
        stated = {key: value for key, value in said.answers.items() if old.shown.answers.get(key) != value}
        old = replace(
            old, stated=Description(stated), shown=old.shown.over(shown_about(self._dataset, source))
        )
        if not self._is_minari:
            latest = self._latest
            if latest is None or latest[0] != old:
                latest = self._latest = old, {"": {ATTRIBUTE: self._record(old, self.entries)}}
            return latest[1]
        root = self._dataset.store(source).attributes()  # Before version 0.5 the metadata was here.
        edits = {"": minari.updated_metadata(root, self._changes, old.fields)}
        described = root | self._sidecar(source)
        formers = {change.field.name: minari.former_metadata(described, change) for change in self._changes}
        entries = {name: entry | {"minari": formers[name]} for name, entry in self.entries.items()}
        edits |= self._reward_attributes(source)
        edits[""][ATTRIBUTE] = self._record(old, entries)
        return edits

    def _record(self, old: Record, entries: Mapping[str, Json]) -> JsonValue | None:
        undone = {change.field.name for change in self._changes if change.inverse}
        kept = {name: entry for name, entry in old.fields.items() if name not in undone}
        document = replace(old, fields={**kept, **entries}, added={**old.added, **self.added}).to_json()
        return JsonValue(document) if document else None

    def _reward_attributes(self, source: int) -> dict[str, Json]:
        store, produce = self._dataset.store(source), self.producer(source, Scratch())
        edits: dict[str, Json] = {}
        for field in (change.field for change in self._changes if change.field.role == "reward"):
            for array, owner in zip(
                field.arrays, self._dataset.part_sources[field.parts].tolist(), strict=True
            ):
                if owner == source:
                    rewards = functools.partial(produce.rewards, field.name, array, 0, array.spec.shape[0])
                    edits |= minari.reward_attributes(store, array, rewards)
        return edits

    def _sidecar(self, source: int) -> Json:
        file = minari_sidecar(self._dataset.sources[source].location)
        document = read_json(file) if file.stat() else {}
        if not isinstance(document, dict):
            raise RlstatsError(f"{file} is not Minari's metadata. Restore it from a good copy.")
        return document

    def rewritten_files(self, placement: Placement) -> dict[Path, bytes]:
        """By their place, the new contents of those other files that cannot be copied as they are."""
        places, contents = {file: place for place, file in placement.files.items()}, {}
        for number, source in enumerate(self._dataset.sources) if self._is_minari else ():
            if (file := minari_sidecar(source.location)) not in places:
                continue
            document = self._sidecar(number)
            edits = minari.updated_metadata(document, self._changes, self._records[number].fields)
            for key in (key for key, value in edits.items() if value is None):
                log.warning("%s: %s is left out: it does not hold for shifted or clipped rewards", file, key)
            edits |= minari.new_identity(
                document, file, placement.output.parent / places[file], placement.stores[number].path
            )
            if edits:
                kept = {k: v for k, v in (document | edits).items() if edits.get(k, True) is not None}
                contents[places[file]] = json.dumps(kept).encode()
        return contents
