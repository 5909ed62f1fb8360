"""Decide which fields of a dataset are fitted, and make the sums that measure them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Json
from rlstats.datasets.cameras import Camera, chosen_cameras, is_read_by_frame, with_cameras
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.field_choice import fit_verdict, matching
from rlstats.datasets.names import column_names, names_by_source
from rlstats.datasets.steps import reward_fields
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset, with_kind_for_row_axes
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.files.buffers import PIECE_BYTES
from rlstats.parallel.job import Job
from rlstats.scan import sums
from rlstats.scan.feeds import (
    CameraFeed,
    Feed,
    RowFeed,
    StoredFeed,
    TooFewError,
    Transform,
    TransformedEpisodes,
    TransformFeed,
)
from rlstats.scan.groups import Grouping, arguments_of_episodes
from rlstats.scan.identity import rows_by_source
from rlstats.scan.options import FitOptions
from rlstats.stats.naming import agree, matched_names, order_of
from rlstats.storage.base import Tile


class Measured(NamedTuple):
    """One fitted field, with the functions that are to see its tables during the scan."""

    feed: Feed
    grouping: Grouping | None
    recipe: Json
    watchers: sums.Watchers


class _Scope(NamedTuple):
    """Fields that are fitted together: over all datasets, or only over the dataset named `group`."""

    dataset: Dataset
    chosen: Ints | None
    streams: list[Stream]
    group: str | None = None


class Work(NamedTuple):
    scopes: list[_Scope]
    measured: list[Measured]
    sums: list[sums.Sum]
    """The sums of `measured` come first, in the same order."""
    rewards: list[Field]
    """The field that the returns are summed from, if there is one. It need not be fitted itself."""


def plan_work(
    dataset: Dataset,
    chosen: Ints | None,
    options: FitOptions,
    job: Job,
    grouping: Grouping | None = None,
    transform: Transform | None = None,
) -> Work:
    """Return the sums of a fit: those of the fields, of their moving statistics, and of the episodes."""
    cameras = chosen_cameras(
        dataset, options.keys, options.exclude, bool(options.images or options.image_stride)
    )
    unlike = _unlike_fields(dataset) if options.group_by == "dataset" and not transform else []
    apart = _asked_for(dataset, unlike, options, cameras)
    streams, actions = _streams(dataset, chosen, options, apart, cameras), list[str]()
    if options.chunking:
        from rlstats.derived.chunks import chunked_fields

        fields = [field for field in (*(stream.field for stream in streams), *apart) if field not in cameras]
        chunked = chunked_fields(dataset, fields, options.chunking, bool(options.keys))
        actions = [field.name for field in chunked]
        if any(field.name == options.delta_from for field in unlike):
            apart += [field for field in chunked if field not in apart]
    for stream in streams if options.group_by not in (None, "dataset") else ():
        if not stream.field.per_step:
            name = stream.field.name
            raise RlstatsError(
                f"{dataset.name}: {name} is not per step, so its rows have no groups. Leave it out."
            )
    scopes = [_Scope(dataset, chosen, [stream for stream in streams if stream.field not in apart])]
    if apart and grouping:
        names = [field.name for field in apart]
        log.info("%s: not alike in all datasets, and so fitted for each group alone", some(names))
        scopes += _each_dataset(dataset, chosen, names, options, grouping.names, job)
    skip, decay, work = options.nonfinite == "skip", options.decay, Work(scopes, [], [], [])
    # The fields of RLDS share their records, and views share their arrays.
    is_shared = dataset.has_views or any(source.kind == "rlds" for source in dataset.sources)
    is_one_pass = not (is_shared or options.quantiles or decay or options.chunking or grouping)
    for scope in scopes:
        own = grouping if scope.group is None else None
        for feed, marks in _feeds(scope, actions, options, transform, job):
            feed.is_read_once = is_one_pass and feed.role != "reward"
            one = sums.field_sum(feed, skip, watchers := sums.Watchers(), own)
            one.recipe.update(marks | _names(feed) | ({"group": scope.group} if scope.group else {}))
            work.measured.append(Measured(feed, own, one.recipe, watchers))
            work.sums.append(one)
    feeds = [one.feed for one in work.measured]
    work.sums.extend(sums.ewma_sum(feed, decay) for feed in feeds if decay and isinstance(feed, StoredFeed))
    work.sums.extend(sums.rows_sum(feed) for feed in feeds if skip and feed.rows is None)
    if dataset.has_steps and options.row_axes == 1:
        # An episode whose steps are of several groups has a length and a return in none.
        whole_episodes = None if grouping and grouping.labels else grouping
        work.sums.append(sums.length_sum(dataset.episodes.length, chosen, whole_episodes))
        excluded = matching(dataset, options.exclude)
        rewards = [field for field in reward_fields(dataset) if not field.problem and field not in excluded]
        if len(rewards) == 1 and (stream := Stream(dataset, rewards[0], chosen)).rows:
            work.sums.append(sums.returns_sum(stream, options.gamma, skip, whole_episodes))
            work.rewards.extend(rewards)
    return work


def _unlike_fields(dataset: Dataset) -> list[Field]:
    """Return the fields whose shapes or column names differ between the datasets."""
    fields = dataset.fields.values()
    return [field for field in fields if field.uneven or not agree(names_by_source(dataset, field))]


def _asked_for(
    dataset: Dataset, fields: Sequence[Field], options: FitOptions, cameras: list[Field]
) -> list[Field]:
    """Return those of `fields` that the fit would take if they were alike in all datasets."""
    named, excluded = matching(dataset, options.keys), matching(dataset, options.exclude)

    def is_taken(field: Field) -> bool:
        if named:
            return field in named and field.kind in ("numeric", "image")
        return fit_verdict(replace(field, problem=None, uneven=False))[0]

    return [field for field in fields if field not in excluded and (field in cameras or is_taken(field))]


def _each_dataset(
    dataset: Dataset,
    chosen: Ints | None,
    names: Sequence[str],
    options: FitOptions,
    groups: Sequence[str],
    job: Job,
) -> Iterator[_Scope]:
    """Open each dataset alone, to fit the named fields in it."""
    arguments = arguments_of_episodes(dataset)
    for argument in np.unique(arguments if chosen is None else arguments[chosen]).tolist():
        locations = [source.location for source in dataset.sources if source.argument == argument]
        alone = open_dataset(locations, job, dataset.said, fingerprints=False, renews=True)
        if len(alone.episodes) != np.count_nonzero(arguments == argument):
            raise RlstatsError(f"{alone.name} has other episodes when it is read alone. Name its --layout.")
        kept, inside = dataset.episodes, arguments == argument
        first, stop = kept.first_step[inside], (kept.first_step + kept.length)[inside]
        alone, own = alone.trimmed(np.arange(len(first)), first, stop, kept.keeps_ending[inside]), chosen
        if chosen is not None:
            own = chosen[arguments[chosen] == argument] - arguments.searchsorted(argument)
        streams = [
            stream_by_names(alone, with_kind_for_row_axes(alone.fields[name], options.row_axes), own)
            for name in names
            if name in alone.fields
        ]
        yield _Scope(alone, own, [stream for stream in streams if stream.rows], groups[argument])


def _streams(
    dataset: Dataset, chosen: Ints | None, options: FitOptions, apart: list[Field], cameras: list[Field]
) -> list[Stream]:
    """Return the streams of the fields that are fitted over all datasets."""
    axes = options.row_axes
    exclude = [*(options.exclude or ()), *(field.name for field in apart)]
    fields = with_cameras(
        dataset, options.keys, exclude, lambda f: fit_verdict(with_kind_for_row_axes(f, axes))[0], cameras
    )
    streams = [stream_by_names(dataset, with_kind_for_row_axes(field, axes), chosen) for field in fields]
    if unset := [] if options.keys else [stream for stream in streams if _was_never_set(stream)]:
        log.warning(
            "%s: nothing but NaN, and so not fitted", ", ".join(stream.field.name for stream in unset)
        )
        streams = [stream for stream in streams if stream not in unset]
    has_rows = {stream.field.name: stream.rows > 0 for stream in streams}
    for pattern in options.keys or ():
        # A glob passes over what is empty, as long as it finds something that is not.
        names = [field.name for field in matching(dataset, pattern) if field.name in has_rows]
        if names and not any(has_rows[name] for name in names):
            raise TooFewError(
                f"{dataset.name}: {names[0]} has no rows here. Choose other fields or episodes."
            )
    if not apart and not any(stream.rows for stream in streams):
        reasons = some(f"{name} ({fit_verdict(field)[1]})" for name, field in dataset.fields.items())
        raise TooFewError(
            f"{dataset.name}: no field is left to fit. Name some with -k; there are: {reasons}."
        )
    return [stream for stream in streams if stream.rows]


def _was_never_set(stream: Stream) -> bool:
    """Return whether an info field is all NaN, as RoboHive leaves those that an environment lacks."""
    field = stream.field
    is_info = field.role == "info" and field.dtype.kind == "f"
    if not (is_info and stream.rows and stream.dataset.with_role("action")):
        return False
    spans = itertools.pairwise([0, 1, *stream.cuts[1:].tolist()])
    return all(np.isnan(stream.read(start, stop)).all() for start, stop in spans)


def _feeds(
    scope: _Scope, actions: Sequence[str], options: FitOptions, transform: Transform | None, job: Job
) -> Iterator[tuple[Feed, Json]]:
    """Yield the feeds of a scope, each with further entries for its recipe."""
    stride = options.image_stride or 1
    decoded = [
        stream
        for stream in scope.streams
        if is_read_by_frame(stream.field) or (stride > 1 and stream.field.kind == "image")
    ]
    if decoded and (transform or options.row_axes > 1 or options.decay):
        raise UsageError(
            f"{decoded[0].field.name} is read frame by frame, which does not go with --ewma, --row-axes or a "
            "transform. Fit it separately."
        )
    if transform:
        episodes = TransformedEpisodes(scope.streams, transform, job.workers)
        yield from ((TransformFeed(name, episodes, options.pooling), {}) for name in episodes.example)
        return
    for stream in scope.streams:
        if stream in decoded:
            yield CameraFeed(Camera(stream, stride), options.pooling), {}
        elif stream.field.name not in actions:
            yield StoredFeed(stream, options.pooling), {}
        else:
            from rlstats.scan.chunk_feed import ActionChunkFeed

            feed = ActionChunkFeed.of(stream, scope.chosen, options.chunking, options.pooling)
            marks: Json = {"derivation": feed.chunks.record()}
            dtype = stream.field.dtype
            yield feed, marks if dtype.kind == "f" else marks | {"stored_dtype": dtype.name}
            # GR00T normalizes some columns step by step, and the rest as they are stored.
            if options.per_step:
                yield StoredFeed(stream, options.pooling), {"stored": True}


def _names(feed: Feed) -> Json:
    """Return the entries of a recipe that name the columns, if the statistic has the field's own columns."""
    if not isinstance(feed, RowFeed):
        return {}
    dataset, field = feed.stream.dataset, feed.stream.field
    if math.prod(feed.reduction.shape[feed.per_step :]) != math.prod(field.row_shape):
        return {}
    found = names_by_source(dataset, field)
    groups = column_names(dataset, field).groups if agree(found) else {}
    notes = {
        "names": matched_names(field.name, found),
        "column_groups": {name: list(span) for name, span in groups.items()},
    }
    return {key: note for key, note in notes.items() if note}


def stream_by_names(dataset: Dataset, field: Field, chosen: Ints | None) -> Stream:
    """Return the stream of a field. Datasets that give its columns other names are refused."""
    names = names_by_source(dataset, field)
    wanted = matched_names(field.name, names)
    orders = [order_of(own, wanted) for own in names.values()]
    return _ReorderedStream(dataset, field, chosen, orders) if any(orders) else Stream(dataset, field, chosen)


class _ReorderedStream(Stream):
    """Reads datasets that store the same named columns in other orders, in the first one's order."""

    def __init__(
        self, dataset: Dataset, field: Field, chosen: Ints | None, orders: list[list[int] | None]
    ) -> None:
        super().__init__(dataset, field, chosen)
        self._orders = [(rows, own) for rows, own in zip(rows_by_source(self), orders, strict=True) if own]
        self.bytes_to_read += 2 * int(self.costs.max(initial=0))

    def read(self, start: int, stop: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
        values = super().read(start, stop, out)
        for rows, order in self._orders:
            own = values[max(rows.start - start, 0) : max(rows.stop - start, 0)]
            own[...] = np.take(own.reshape(-1, len(order)), order, axis=1).reshape(own.shape)
        return values

    def tiles(self, start: int, stop: int) -> Iterator[Tile]:
        values, height = self.read(start, stop), max(1, PIECE_BYTES // self.field.row_bytes)
        for at in range(0, len(values), height):
            yield Tile((start + at, *(0,) * len(self.field.row_shape)), values[at : at + height])
