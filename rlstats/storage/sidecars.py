"""The JSON files that some owners keep beside an HDF5 file, and that belong to its dataset."""

from __future__ import annotations

import contextlib
from pathlib import Path, PurePosixPath

from rlstats.errors import RlstatsError
from rlstats.files.documents import read_json
from rlstats.files.location import Location
from rlstats.storage.registry import FORMATS

MINARI_DATA, MINARI_METADATA = "main_data.hdf5", "metadata.json"


def minari_sidecar(store: Location) -> Location:
    """Return where Minari keeps its metadata, for an HDF5 file or a folder of tables."""
    return (store if store.is_folder() else store.parent).child(MINARI_METADATA)


def maniskill_sidecar(store: Location) -> Location:
    return store.parent.child(PurePosixPath(store.name).with_suffix(".json").name)


def is_sidecar(file: Path) -> bool:
    """Return whether a JSON file belongs to an HDF5 dataset of Minari or ManiSkill beside it."""
    if file.name == MINARI_METADATA and file.with_name(MINARI_DATA).exists():
        return True
    with contextlib.suppress(RlstatsError, LookupError, TypeError):
        beside = file.suffix == ".json" and any(
            file.with_suffix(end).exists() for end in FORMATS["hdf5"].suffixes
        )
        return beside and isinstance(read_json(file)["episodes"], list)
    return False
