"""Know a source again after it has grown, though its fingerprint has changed."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import CORE_ROLES, Field
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.fingerprints import fingerprint
from rlstats.formats.stats import Extent
from rlstats.selectors import format_ranges

# The first so many rows get a digest each, so that sources of any two lengths can be compared.
_RUNGS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
_SAMPLE_BYTES = 256 << 10
# A folder that grows keeps most of its files, and their fingerprints tell. So a few openings are enough.
_OPENINGS_EACH = 4
_CHEAP_CHUNK_BYTES = 4 << 20


def episodes_by_source(dataset: Dataset) -> list[range]:
    sources = dataset.part_sources[dataset.episodes.part]
    bounds = sources.searchsorted(np.arange(len(dataset.sources) + 1)).tolist()
    return [range(first, stop) for first, stop in itertools.pairwise(bounds)]


def episodes_counted(own: range, chosen: Ints | None) -> str:
    """Which of a source's episodes are chosen, as its record says it: nothing, if all are."""
    counted = (
        own if chosen is None else chosen[chosen.searchsorted(own.start) : chosen.searchsorted(own.stop)]
    )
    return "" if len(counted) == len(own) else format_ranges(n - own.start for n in counted) or "0:0"


def extents_of(dataset: Dataset, fitted: Sequence[Field]) -> list[Extent]:
    """One for each source."""
    witness = _witness(fitted)
    stream = witness and Stream(dataset, witness)
    extents, met = [], collections.Counter[int]()
    for number, (source, own) in enumerate(zip(dataset.sources, episodes_by_source(dataset), strict=True)):
        extent = Extent(len(own))
        met[source.argument] += 1
        # The episodes that were fitted may be the only ones that can be read.
        with contextlib.suppress(RlstatsError):
            if stream and met[source.argument] <= _OPENINGS_EACH:
                extent = extent._replace(witness=stream.field.name, opening=_opening(stream, own))
            if dataset.layout.name == "lerobot":
                files = len(dataset.store(number).files())
                extent = extent._replace(files=files, closing=_closing(dataset, number, own, files))
        extents.append(extent)
    return extents


def has_only_grown(dataset: Dataset, source: int, earlier: Extent) -> bool:
    """Whether episodes were added after those of `earlier`, which seem to be as they were."""
    own = episodes_by_source(dataset)[source]
    return (
        bool(earlier.closing)
        and len(own) > earlier.episodes
        and _closing(dataset, source, own[: earlier.episodes], earlier.files) == earlier.closing
    )


def begin_alike(one: Extent | None, other: Extent | None) -> bool | None:
    """Whether one source's first rows are the other's. None if they cannot be compared."""
    if not (one and other and one.opening and other.opening and one.witness == other.witness):
        return None
    return all(a == b for a, b in zip(one.opening.split(), other.opening.split(), strict=False))


def opening_mark(extent: Extent | None) -> str | None:
    """Equal for sources that begin alike, where that is telling: by three rows or more that are not all
    one.
    """
    rungs = extent.opening.split() if extent else []
    return next((rung for rung in rungs[2:] if not rung.startswith("=")), None)


def _witness(fitted: Sequence[Field]) -> Field | None:
    """The field whose first rows best tell datasets apart, of those whose first rows are cheap to read."""

    def cheap(field: Field) -> bool:
        chunk = (field.arrays[0].spec.chunks or (1,))[0] * field.row_bytes
        return field.row_bytes <= _SAMPLE_BYTES and chunk <= max(
            _CHEAP_CHUNK_BYTES, field.rows * field.row_bytes // 16
        )

    return max(
        (field for field in fitted if field.kind == "numeric" and cheap(field)),
        key=lambda field: (field.role == "observation", field.dtype.kind == "f", field.row_bytes),
        default=None,
    )


def _rows_of(stream: Stream, episodes: range) -> range:
    return range(*stream.bounds[stream.episodes.searchsorted([episodes.start, episodes.stop])].tolist())


def _values(stream: Stream, rows: range) -> NDArray[Any]:
    """In float64, so that a copy in another dtype or byte order is still known."""
    return stream.read(rows.start, rows.stop).astype("<f8")


def _opening(stream: Stream, episodes: range) -> str:
    most = min(_RUNGS[-1], _SAMPLE_BYTES // math.prod(stream.field.row_shape))
    values = _values(stream, _rows_of(stream, episodes)[:most])
    return " ".join(
        "=" * bool((values[:rung] == values[0]).all())
        + hashlib.sha256(values[:rung].tobytes()).hexdigest()[:8]
        for rung in _RUNGS
        if rung <= len(values)
    )


def _closing(dataset: Dataset, source: int, episodes: range, files: int) -> str:
    """Of the episodes' lengths, their first and last rows, and all files but the last, which may be added
    to.
    """
    location, digest = dataset.sources[source].location, hashlib.sha256()
    digest.update(dataset.episodes.length[episodes.start : episodes.stop].astype("<i8").tobytes())
    with io_errors(f"read {location}"):
        digest.update(fingerprint(dataset.store(source).files()[: files - 1], location).digest.encode())
    for field in dataset.fields.values():
        if field.role in CORE_ROLES and field.kind == "numeric" and not field.problem:
            stream, most = Stream(dataset, field), max(1, _SAMPLE_BYTES // field.row_bytes)
            rows = _rows_of(stream, episodes)
            for ends in (rows[: _RUNGS[-1]], rows[-most:]):
                digest.update(_values(stream, ends).tobytes())
    return digest.hexdigest()[:32]
