"""Stop a command unless the rows that it reads are known to be data.

That includes telling lost chunks from those that a writer left out because they held only the fill value.
Zarr leaves out such chunks, as with sparse rewards, but then the fill value occurs in stored chunks too.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.description import Key, Question
from rlstats.datasets.stream import Stream
from rlstats.datasets.views import Stacked, Transposed, Unfolded, is_view, stored
from rlstats.errors import RlstatsError
from rlstats.parallel.job import Job, share_of
from rlstats.storage.base import Box
from rlstats.storage.columns import ArrayColumn, is_whole


class Chunk(NamedTuple):
    number: int
    """Of its array, among the field's."""
    box: Box
    columns: tuple[int, ...]
    """Where in a row it begins."""
    rows: NDArray[Any]
    """Those that are data, as a table."""


def about_lost_chunks(
    dataset: Dataset, field: Field, lacking: dict[int, int], chosen: Ints | None
) -> Question | None:
    """Say where data is missing, if it is. `lacking` has the numbers of the arrays that lack chunks."""
    if field.role == "flag" or field.dtype.kind not in "iuf" or isinstance(field.arrays[0].address, Stacked):
        return None
    if all(source.said.about(field.name, "absent_chunks") == "fill" for source in dataset.sources):
        return None
    wanted = _wanted_rows(dataset, field, chosen if field.per_step else None)
    absent: dict[tuple[int, ...], Chunk] = {}
    bands = {number: _absent_bands(dataset, field, number) for number in sorted(lacking)}
    for number in bands:
        for chunk in _chunks(dataset, field, number, sorted(bands[number])):
            rows, spans = chunk.box[0], wanted.get(number, [])
            is_wanted = any(span.start < rows.stop and rows.start < span.stop for span in spans)
            if is_wanted and _is_uniform(chunk):
                absent.setdefault(chunk.columns, chunk)
    is_stored, has_fill = set(), set()
    for number in range(len(field.arrays)) if absent else ():
        for chunk in _chunks(dataset, field, number, None):
            if not (chunk.box[0].start in bands.get(number, ()) and _is_uniform(chunk)):
                is_stored.add(chunk.columns)
                if chunk.columns in absent and (chunk.rows == absent[chunk.columns].rows[0, 0]).all(1).any():
                    has_fill.add(chunk.columns)
            if has_fill == absent.keys():
                return None
    # Columns of which nothing is stored are constant, unless they are all that a policy would see or do.
    is_vital = not is_stored and field.role in ("observation", "action") and field.dtype.kind == "f"
    for columns, chunk in absent.items():
        if is_vital or columns in is_stored - has_fill:
            source = dataset.sources[dataset.part_sources[field.parts[chunk.number]]]
            doubt = (
                f"{field.arrays[chunk.number].path or field.name} of {source.location} lacks chunks, first "
                f"at row {chunk.box[0].start:,}. They would read as {chunk.rows[0, 0]:g}, which no stored "
                "row holds, so data seems to be lost. Copy the dataset again, or leave the episodes out with "
                "--exclude-episodes, unless those rows really have that value"
            )
            return Question(doubt, [{(field.name, "absent_chunks"): "fill"}])
    return None


def _is_uniform(chunk: Chunk) -> bool:
    """Return whether a chunk holds one number only. NaN does not count, since commands refuse it anyway."""
    return bool(chunk.rows.size and (chunk.rows == chunk.rows[0, 0]).all())


def _wanted_rows(dataset: Dataset, field: Field, chosen: Ints | None) -> dict[int, list[range]]:
    """Return, for each array, the stored rows of the chosen episodes."""
    wanted: dict[int, list[range]] = {}
    stream, numbers = Stream(dataset, field, chosen), {id(array): i for i, array in enumerate(field.arrays)}
    for _, array, start, stop, _ in stream.pieces(0, stream.rows):
        if isinstance(view := array.address, Unfolded):
            touched = view.episodes.touched(range(start, stop))[0]
            start, stop = touched.start, touched.stop
        elif isinstance(view, Transposed):
            start, stop = 0, view.array.spec.shape[0]
        wanted.setdefault(numbers[id(array)], []).append(range(start, stop))
    return wanted


def _absent_bands(dataset: Dataset, field: Field, number: int) -> set[int]:
    ((source, array),) = stored(int(dataset.part_sources[field.parts[number]]), field.arrays[number])
    return set(dataset.store(source).absent_rows(array))


def _chunks(dataset: Dataset, field: Field, number: int, tops: list[int] | None) -> Iterator[Chunk]:
    """Yield the chunks of the bands that begin at these rows, or of all."""
    own = field.arrays[number]
    ((source, array),) = stored(int(dataset.part_sources[field.parts[number]]), own)
    shape, store = array.spec.shape, dataset.store(source)
    height, *sides = array.spec.chunks or store.tile_shape(array)
    # Tiny chunks are read many at a time, even if only one is asked for.
    tall = store.tile_shape(array)[0]
    tile_at = functools.lru_cache(1)(lambda first: store.read(array, first, min(first + tall, shape[0])))
    axes = len(shape) - len(own.spec.shape) + 1 if is_view(own) else 1
    across = [
        [slice(at, min(at + side, n)) for at in range(0, n, side)]
        for n, side in zip(shape[1:], sides, strict=True)
    ]
    for top in range(0, shape[0], height) if tops is None else tops:
        rows = slice(top, min(top + height, shape[0]))
        try:
            band = tile_at(top - top % tall)[top % tall :][:height]
        except RlstatsError:  # Whoever reads these rows will say that they are damaged.
            continue
        for rest in itertools.product(*across):
            values, box = band[(slice(None), *rest)], (rows, *rest)
            is_data = ~dataset.is_no_data(field, number, box).ravel()
            table = values.reshape(-1, math.prod(values.shape[axes:]))[is_data]
            yield Chunk(number, box, tuple(side.start for side in box[axes:]), table)


def require_rows(
    dataset: Dataset, fields: Sequence[Field], chosen: Ints | None, job: Job, *, were_named: bool = False
) -> dict[str, int]:
    """Stop unless the rows of these fields are known to be data. Every rank must call this.

    Return how many chunks of each field its writer left out on purpose. A length that nothing explains
    is no obstacle to fields that `were_named`.
    """
    for key, question in dataset.facts.items():
        if isinstance(question, Question) and question.spoils_rows and _concerns(key, fields, were_named):
            raise dataset.ask(question, "which rows are data")
    _refuse_mixed_units(dataset, fields)
    return require_data(dataset, fields, chosen, job)


def require_data(dataset: Dataset, fields: Sequence[Field], chosen: Ints | None, job: Job) -> dict[str, int]:
    """Stop if one of these fields has lost chunks. Return how many each lacks on purpose."""
    absent = absent_chunks(dataset, fields, job)
    for field in fields:
        ask = functools.partial(about_lost_chunks, dataset, field, absent[field.name], chosen)
        if absent[field.name] and (question := job.team.on_root(ask)):
            raise dataset.ask(question, "every value that is worked out from it")
    return {name: sum(counts.values()) for name, counts in absent.items() if counts}


def _concerns(key: Key, fields: Sequence[Field], were_named: bool) -> bool:
    if isinstance(key, tuple):
        return any(field.name == key[0] for field in fields)
    if key == "last_row":
        return any(field.role in ("action", "reward") for field in fields)
    return not (were_named and key == "episode_ends")


def _refuse_mixed_units(dataset: Dataset, fields: Sequence[Field]) -> None:
    for field in fields if any(source.normalized for source in dataset.sources) else ():
        holders = [dataset.sources[number] for number in np.unique(dataset.part_sources[field.parts])]
        by_state = {field.name in source.normalized: source.location for source in holders}
        if len(by_state) > 1:
            raise RlstatsError(
                f"{field.name} is normalized in {by_state[True]}, but not in {by_state[False]}, so the two "
                "cannot be read as one dataset. Move the copy out of the folder, or name only the files "
                "you mean."
            )


def absent_chunks(dataset: Dataset, fields: Sequence[Field], job: Job) -> dict[str, dict[int, int]]:
    """Count, for each field, the chunks that each of its arrays lacks. Every rank must call this."""
    own: dict[str, dict[int, int]] = {field.name: {} for field in fields}
    for field in fields:
        if isinstance(field.arrays, ArrayColumn) and field.arrays.is_located:
            continue
        parts = field.parts.tolist()
        for i in share_of(field.lengths, job.team.rank, job.team.size):
            if not is_whole(field.arrays[i]) and not field.problem:
                try:
                    own[field.name][i] = dataset.store_of_part(parts[i]).absent_chunks(field.arrays[i])
                except RlstatsError:  # If the index of chunks is damaged, reading says which rows that costs.
                    continue
                job.team.poll()
    shares = job.team.all_gather(own)
    return {name: {i: n for share in shares for i, n in share[name].items() if n} for name in own}
