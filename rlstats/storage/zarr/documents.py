"""The metadata files of a Zarr copy, by key: JSON values, or bytes where a file stays as it is."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.storage.base import Store
from rlstats.storage.writing.base import LEFT_OUT, Edits
from rlstats.storage.writing.conversion import Conversion
from rlstats.storage.zarr.encoding import Encoding
from rlstats.storage.zarr.keys import join
from rlstats.storage.zarr.store import ZarrStore

CONSOLIDATED = ".zmetadata"


def copied(
    store: ZarrStore, kept: Mapping[str, bytes], arrays: Mapping[str, Json], edits: Edits
) -> dict[str, Any]:
    """`arrays` has the metadata of the new arrays."""
    documents: dict[str, Any] = {**kept}
    # zarr's migration leaves the metadata of both versions, and older readers go on using theirs.
    is_migrated = store.format == "zarr3" and any(store.document("", name) for name in (".zgroup", ".zarray"))
    for path in sorted({*arrays, *edits}):
        metadata = arrays.get(path) or store.array_metadata(path) or store.document(path, "zarr.json")
        attributes = _edited(store, path, edits) if path in edits else None
        documents |= _node(int(store.format[-1]), path, metadata, attributes)
        if is_migrated:
            if metadata is None or metadata["node_type"] == "group":
                documents |= _node(2, path, None, attributes)
            elif older := (
                Encoding.of(metadata).as_version_2(metadata)
                if path in arrays
                else store.document(path, ".zarray")
            ):
                documents |= _node(2, path, older, attributes)
    _consolidate(store, documents)
    return documents


def converted(
    store: Store,
    contents: Conversion,
    arrays: Mapping[str, Json],
    version: int,
    edits: Edits,
    notes: list[str],
) -> dict[str, Any]:
    documents: dict[str, Any] = {}
    added = {new.path for new in contents.arrays if new.path != new.like.path}
    for path in (*contents.groups, *arrays):
        attributes = {} if path in added else as_json(_edited(store, path, edits), path, notes)
        documents |= _node(version, path, arrays.get(path), attributes or None)
    return documents


def _edited(store: Store, path: str, edits: Edits) -> Json:
    own = edits.get(path, {})
    merged = {**store.attributes(path), **own}
    return {name: value for name, value in merged.items() if value is not None or name not in own}


def _node(version: int, path: str, metadata: Json | None, attributes: Json | None) -> dict[str, Json]:
    """Of an array, or without metadata of a group. Without attributes, those stay as they are."""
    if version == 3:
        document = metadata or {"zarr_format": 3, "node_type": "group"}
        return {
            join(path, "zarr.json"): document | ({} if attributes is None else {"attributes": attributes})
        }
    name = ".zarray" if metadata and "shape" in metadata else ".zgroup"
    documents = {join(path, name): metadata or {"zarr_format": 2}}
    return documents | ({} if attributes is None else {join(path, ".zattrs"): attributes})


def _consolidate(store: ZarrStore, documents: dict[str, Any]) -> None:
    """Readers trust consolidated metadata over the real one, so the input's is replaced, never copied."""

    def parsed(key: str) -> Any:
        if isinstance(documents[key], bytes):
            return store.document(*key.rpartition("/")[::2])
        return documents[key]

    keys = sorted(documents)
    for prefix in (key.removesuffix(".zgroup") for key in keys if key.endswith(".zgroup")):
        if store.keys.size(prefix + CONSOLIDATED) is not None:
            listed = {
                key.removeprefix(prefix): parsed(key)
                for key in keys
                if key.startswith(prefix) and not key.endswith("zarr.json")
            }
            documents[prefix + CONSOLIDATED] = {"zarr_consolidated_format": 1, "metadata": listed}
    nodes = {key.rpartition("/")[0]: parsed(key) for key in sorted(documents) if key.endswith("zarr.json")}
    for path, node in nodes.items():
        if node.get("consolidated_metadata"):
            below = {
                other[len(join(path, "")) :]: {k: v for k, v in entry.items() if k != "consolidated_metadata"}
                for other, entry in nodes.items()
                if other != path and other.startswith(join(path, ""))
            }
            inline = {"kind": "inline", "must_understand": False, "metadata": below}
            documents[join(path, "zarr.json")] = node | {"consolidated_metadata": inline}


def as_json(attributes: dict[str, Any], path: str, notes: list[str]) -> Json:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.longdouble):
            return value.tolist()
        raise TypeError

    kept = {}
    for name, value in attributes.items():
        try:
            kept[name] = json.loads(json.dumps(value, default=plain))
        except (TypeError, ValueError):
            notes.append(f"the attribute {name} of /{path}{LEFT_OUT}JSON has no type for it.")
    return kept
