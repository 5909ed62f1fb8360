"""Tell whether two fits saw the same data.

A fit records each source, which is one file or store. Equal fingerprints and identities prove that a source
is unchanged: `change_between` is that test. Digests of its first rows find it again after it has grown, so
that `refuse_overlap` can stop a merge that would count the same episodes twice.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.field_choice import fit_verdict, matching
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError, io_errors, log, some
from rlstats.files.fingerprints import Fingerprint, checksum, fingerprint
from rlstats.files.location import Location
from rlstats.files.places import unpinned
from rlstats.formats.stats import Extent, SourceRecord, Stats
from rlstats.scan.options import FitOptions
from rlstats.selectors import format_ranges, parse_ranges
from rlstats.stats.field import FieldStats, reordered
from rlstats.storage.registry import ONE_FILE_KINDS
from rlstats.tuning import TUNING

# The first 1, 2, 3, ... rows get a digest each, so that sources of any two lengths can be compared.
_DIGESTED_ROWS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
_SAMPLE_BYTES = 256 << 10
# A folder that grows keeps most of its files, which their fingerprints show. So the first rows are
# recorded for only a few files of each dataset.
_DIGESTED_FILES = 4
_CHEAP_CHUNK_BYTES = 4 << 20


def episodes_by_source(dataset: Dataset) -> list[range]:
    """Return the positions of each source's episodes in the dataset."""
    sources = dataset.part_sources[dataset.episodes.part]
    bounds = sources.searchsorted(np.arange(len(dataset.sources) + 1)).tolist()
    return [range(first, stop) for first, stop in itertools.pairwise(bounds)]


def rows_by_source(stream: Stream) -> list[range]:
    """Return the rows of the stream that come from each source."""
    firsts = [own.start for own in episodes_by_source(stream.dataset)]
    bounds = [*stream.bounds[stream.episodes.searchsorted(firsts)].tolist(), stream.rows]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def records_of(
    dataset: Dataset, chosen: Ints | None, options: FitOptions, groups: Sequence[str] | None
) -> list[SourceRecord]:
    """Return one record for each source. `groups` names the datasets, if they are groups."""
    records, met = [], collections.Counter[int]()
    witness = _telling_field(dataset, options)
    stream = witness and Stream(dataset.untrimmed, witness)
    for number, (source, own) in enumerate(zip(dataset.sources, episodes_by_source(dataset), strict=True)):
        extent = Extent(len(own))
        met[source.argument] += 1
        if stream and met[source.argument] <= _DIGESTED_FILES:
            # The episodes that are fitted may be the only ones that can be read.
            with contextlib.suppress(RlstatsError):
                extent = Extent(len(own), stream.field.name, _first_rows_digests(stream, own))
        data, *beside = _fingerprints(dataset, number, options)
        proofs = [data.stamp] * data.sampled + [side.proof for side in beside]
        below = source.location.path_below(dataset.arguments[source.argument])
        records.append(
            SourceRecord(
                str(source.location.absolute()),
                data.size,
                data.digest,
                ":".join(proofs),
                _episodes_counted(own, chosen),
                groups[source.argument] if groups else "",
                extent,
                len(below.split("/")) if below else 0,
            )
        )
    return records


def change_between(then: SourceRecord, now: SourceRecord) -> str | None:
    """Return how a source may have changed between two records, or None if it is proven unchanged.

    `--update`, `--resume` and the merge of shards all go by this.
    """
    if then.fingerprint != now.fingerprint:
        return f"{now.path} has changed"
    if then.identity != now.identity:
        return f"{now.path} has been written to, replaced or copied"
    return f"the split now holds other episodes of {now.path}" if then.episodes != now.episodes else None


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


def first_rows_digest(extent: Extent | None) -> str | None:
    """Return a digest of three or more of the source's first rows, or None if they are all equal."""
    digests = extent.opening.split() if extent else []
    return next((one for one in digests[2:] if not one.startswith("=")), None)


def _fingerprints(dataset: Dataset, number: int, options: FitOptions) -> list[Fingerprint]:
    """Return the fingerprint of the source's data, and that of its side files if it has any."""
    source = dataset.sources[number]
    assert source.fingerprint
    if source.kind in ONE_FILE_KINDS:
        return [source.fingerprint]
    with io_errors(f"read {source.location}"):
        files = _side_files(dataset, number, options)
        return [source.fingerprint, fingerprint(files, source.location)] if files else [source.fingerprint]


def _side_files(dataset: Dataset, number: int, options: FitOptions) -> list[Location]:
    """Return the metadata, and the videos too if the fit may decode any."""
    root = dataset.sources[number].location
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


def _telling_field(dataset: Dataset, options: FitOptions) -> Field | None:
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


def _first_rows_digests(stream: Stream, episodes: range) -> str:
    """Return digests of a source's first rows. One begins with "=" if its rows are all equal."""
    start, stop = stream.bounds[stream.episodes.searchsorted([episodes.start, episodes.stop])].tolist()
    most = min(_DIGESTED_ROWS[-1], _SAMPLE_BYTES // math.prod(stream.field.row_shape))
    # In float64, a copy in another dtype or byte order is still known.
    values = stream.read(start, min(stop, start + most)).astype("<f8")
    return " ".join(
        "=" * bool((values[:count] == values[0]).all())
        + hashlib.sha256(values[:count].tobytes()).hexdigest()[:8]
        for count in _DIGESTED_ROWS
        if count <= len(values)
    )


_ENDLESS = 2**62


class _Counted(NamedTuple):
    """A source, with the statistics that counted it."""

    part: Stats
    source: SourceRecord

    @property
    def place(self) -> str:
        """The source's path, without the revision that a hub's address is pinned to."""
        return unpinned(self.source.path)

    @property
    def total(self) -> int:
        """How many episodes the source had at the time."""
        if self.source.extent:
            return self.source.extent.episodes
        lengths = self.part.episodes.get("length")
        return (lengths.rows or _ENDLESS) if lengths and self.is_all else _ENDLESS

    @property
    def is_all(self) -> bool:
        """Whether the part is of this source alone, and of all of it."""
        return len(self.part.sources) == 1 and not self.source.episodes and "group" not in self.part.selection


def refuse_overlap(parts: Sequence[Stats]) -> None:
    """Raise if two of the statistics have counted the same episodes of one source."""
    for number, part in enumerate(parts):
        if not part.sources and any(
            part.label == other.label or part.fields is other.fields for other in parts[:number]
        ):
            raise RlstatsError(f"{part.label} would count twice. Name it once.")
    pairs = list(_similar_sources(parts))
    # A path may be used again for other data, as in a scratch folder. Then equal paths prove nothing.
    reused = {
        (id(one.part), id(other.part)): one.source.path
        for one, other in pairs
        if one.place == other.place and _is_one_source(one, other) is False
    }
    for one, other in pairs:
        grew = _is_one_source(one, other)
        if grew is None:
            grew = one.place == other.place and (id(one.part), id(other.part)) not in reused
        if grew and _share_episodes(one, other):
            raise _counted_twice(one, other)
    if reused:
        log.warning(
            "%s held other data at each fit, and all are counted. If it was only edited, merge the "
            "latest alone.",
            some(dict.fromkeys(reused.values()), 3),
        )


def _similar_sources(parts: Sequence[Stats]) -> Iterator[tuple[_Counted, _Counted]]:
    """Yield the pairs of sources, from different parts, that have the same content, path or first rows."""
    earlier: dict[str, list[_Counted]] = {}
    for part in parts:
        marked = [
            (mark, _Counted(part, source))
            for source in part.sources
            for mark in (source.fingerprint, unpinned(source.path), first_rows_digest(source.extent))
            if mark
        ]
        yield from ((one, other) for mark, one in marked for other in earlier.get(mark, ()))
        for mark, one in marked:
            earlier.setdefault(mark, []).append(one)


def _is_one_source(one: _Counted, other: _Counted) -> bool | None:
    """Return whether two records are of one source, perhaps at two times, or None if nothing tells."""
    if one.source.fingerprint == other.source.fingerprint:
        return True
    alike = begin_alike(one.source.extent, other.source.extent)
    if alike and one.is_all and other.is_all and one.place != other.place:
        # Runs from one seed begin alike too, but only a dataset that grew covers all of its former range.
        return _covers(one.part, other.part) or _covers(other.part, one.part)
    # An edit may have changed the first rows of one field, and left the other fields as they were.
    return True if one.place == other.place and _share_a_field(one.part, other.part) else alike


def _namesakes(one: Stats, other: Stats) -> list[tuple[FieldStats, FieldStats]]:
    """Return the pairs of fields of one name, with their columns in one order."""
    return [(field, reordered(other[name], field.names)) for name, field in one.items() if name in other]


def _share_a_field(one: Stats, other: Stats) -> bool:
    """Return whether some observation or action that varies has the very same mean and variance in both."""
    return any(
        a.role in ("observation", "action")
        and "float" in str(a.dtype)
        and a.var.any()
        and np.array_equal([a.mean, a.var], [b.mean, b.var])
        for a, b in _namesakes(one, other)
    )


def _covers(larger: Stats, smaller: Stats) -> bool:
    """Return whether the range of every column in `larger` includes that in `smaller`."""
    return not any(
        wide.shape != narrow.shape or np.any(wide.min > narrow.min) or np.any(wide.max < narrow.max)
        for wide, narrow in _namesakes(larger, smaller)
    )


def _share_episodes(one: _Counted, other: _Counted) -> bool:
    # Episodes that were cut by different rules may share rows, whatever their numbers.
    rules = [
        (side.part.origin.get("layout"), *map(side.part.selection.get, ("episode_ends", "episode_pattern")))
        for side in (one, other)
    ]
    spans = [parse_ranges(side.source.episodes or f":{side.total}", _ENDLESS) for side in (one, other)]
    return rules[0] != rules[1] or any(
        max(a.start, b.start) < min(a.stop, b.stop) for a, b in itertools.product(*spans)
    )


def _counted_twice(one: _Counted, other: _Counted) -> RlstatsError:
    path, earlier = one.source.path, other.source.path
    where = f"it is in {one.part.label} and in {other.part.label}" + f" (as {earlier})" * (earlier != path)
    if one.source.fingerprint == other.source.fingerprint:
        remedy = "Leave one out, or add only new files with `rlstats fit --update`."
    else:
        where += ", and has grown or been rewritten in between, so they overlap"
        remedy = "Keep the later one alone, or fit only the new episodes with --episodes."
    return RlstatsError(f"{path} would count twice: {where}. {remedy}")
