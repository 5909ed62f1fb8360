"""The record of each file or store that a fit counts, from which later runs tell whether it has changed."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.selection import fit_verdict, matching
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.fingerprints import Fingerprint, checksum, fingerprint
from rlstats.files.location import Location
from rlstats.formats.stats import Extent, SourceRecord
from rlstats.scan.options import FitOptions
from rlstats.selectors import format_ranges
from rlstats.tuning import TUNING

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


def rows_by_source(stream: Stream) -> list[range]:
    firsts = [own.start for own in episodes_by_source(stream.dataset)]
    bounds = [*stream.bounds[stream.episodes.searchsorted(firsts)].tolist(), stream.rows]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def records_of(
    dataset: Dataset, chosen: Ints | None, options: FitOptions, groups: Sequence[str] | None
) -> list[SourceRecord]:
    """Return one record for each source. `groups` names the datasets, if they are groups."""
    records, met = [], collections.Counter[int]()
    witness = _witness(dataset, options)
    stream = witness and Stream(dataset, witness)
    for number, (source, own) in enumerate(zip(dataset.sources, episodes_by_source(dataset), strict=True)):
        extent = Extent(len(own))
        met[source.argument] += 1
        # The episodes that are fitted may be the only ones that can be read.
        with contextlib.suppress(RlstatsError):
            if stream and met[source.argument] <= _OPENINGS_EACH:
                extent = Extent(len(own), stream.field.name, _opening(stream, own))
        data, *beside = _fingerprints(dataset, number, options)
        proofs = [data.stamp] * data.sampled + [side.proof for side in beside]
        records.append(
            SourceRecord(
                str(source.location.absolute()),
                data.size,
                data.digest,
                ":".join(proofs),
                _episodes_counted(own, chosen),
                groups[source.argument] if groups else "",
                extent,
            )
        )
    return records


def content_of(dataset: Dataset, options: FitOptions) -> str:
    """Return a digest on which shards agree if they were fitted on copies of one dataset.

    It covers every byte up to `TUNING.checksum_up_to_bytes`. Beyond that it covers the times of
    modification, which a careful copy keeps and an edit does not, and then it begins with "dates".
    """
    marks = [_fingerprints(dataset, number, options) for number in range(len(dataset.sources))]
    sampled = [mark for own in marks for mark in own if mark.sampled]
    digest = hashlib.sha256(repr([mark.digest for own in marks for mark in own]).encode())
    if sum(mark.size for mark in sampled) > TUNING.checksum_up_to_bytes:
        digest.update(repr([mark.dates for mark in sampled]).encode())
        return f"dates {digest.hexdigest()[:32]}"
    for number, source in enumerate(dataset.sources):
        if any(mark.sampled for mark in marks[number]):
            files = [*dataset.store(number).files(), *source.linked_files]
            with io_errors(f"read {source.location}"):
                digest.update(checksum(files + _side_files(dataset, number, options)).encode())
    return f"bytes {digest.hexdigest()[:32]}"


def begin_alike(one: Extent | None, other: Extent | None) -> bool | None:
    """Return whether one source's first rows are the other's, or None if they cannot be compared."""
    if not (one and other and one.opening and other.opening and one.witness == other.witness):
        return None
    return all(a == b for a, b in zip(one.opening.split(), other.opening.split(), strict=False))


def opening_mark(extent: Extent | None) -> str | None:
    """Return a digest of three or more of the source's first rows, or None if they are all equal."""
    rungs = extent.opening.split() if extent else []
    return next((rung for rung in rungs[2:] if not rung.startswith("=")), None)


def _fingerprints(dataset: Dataset, number: int, options: FitOptions) -> list[Fingerprint]:
    """Return that of the source's data, and that of its side files if it has any."""
    source = dataset.sources[number]
    assert source.fingerprint
    with io_errors(f"read {source.location}"):
        files = _side_files(dataset, number, options)
        return [source.fingerprint, fingerprint(files, source.location)] if files else [source.fingerprint]


def _side_files(dataset: Dataset, number: int, options: FitOptions) -> list[Location]:
    """Return the metadata, and the videos too if the fit may decode any."""
    root = dataset.sources[number].location
    # Opening each of many small files again would slow the fit, and only a folder has side files.
    if not (root.is_folder() and (files := dataset.store(number).side_files())):
        return []
    takes_cameras = options.images or options.image_stride
    asked = dataset.fields.values() if takes_cameras else matching(dataset, options.keys)
    if any(field.kind == "video" for field in asked):
        return files
    return [file for file in files if str(file.path_below(root)).startswith("meta/")]


def _episodes_counted(own: range, chosen: Ints | None) -> str:
    """Return which of a source's episodes are chosen, as its record says it: nothing, if all are."""
    counted = (
        own if chosen is None else chosen[chosen.searchsorted(own.start) : chosen.searchsorted(own.stop)]
    )
    return "" if len(counted) == len(own) else format_ranges(n - own.start for n in counted) or "0:0"


def _witness(dataset: Dataset, options: FitOptions) -> Field | None:
    """Return the fitted field whose first rows best tell datasets apart, of those that are cheap to read."""

    def cheap(field: Field) -> bool:
        chunk = (field.arrays[0].spec.chunks or (1,))[0] * field.row_bytes
        return field.row_bytes <= _SAMPLE_BYTES and chunk <= max(
            _CHEAP_CHUNK_BYTES, field.rows * field.row_bytes // 16
        )

    excluded = matching(dataset, options.exclude)
    fitted = matching(dataset, options.keys) or [f for f in dataset.fields.values() if fit_verdict(f)[0]]
    usable = (f for f in fitted if f.kind == "numeric" and f.rows and not f.problem and f not in excluded)
    return max(
        filter(cheap, usable),
        key=lambda field: (field.role == "observation", field.dtype.kind == "f", field.row_bytes),
        default=None,
    )


def _opening(stream: Stream, episodes: range) -> str:
    start, stop = stream.bounds[stream.episodes.searchsorted([episodes.start, episodes.stop])].tolist()
    most = min(_RUNGS[-1], _SAMPLE_BYTES // math.prod(stream.field.row_shape))
    # In float64, a copy in another dtype or byte order is still known.
    values = stream.read(start, min(stop, start + most)).astype("<f8")
    return " ".join(
        "=" * bool((values[:rung] == values[0]).all())
        + hashlib.sha256(values[:rung].tobytes()).hexdigest()[:8]
        for rung in _RUNGS
        if rung <= len(values)
    )
