"""From a dataset and the options to the sums of a fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.fields import Field
from rlstats.datasets.roles import is_image
from rlstats.datasets.selection import fit_verdict, matching, select_fields
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError, some
from rlstats.scan import sums
from rlstats.scan.derived_feeds import ActionChunkFeed, Transform, TransformedEpisodes, TransformFeed
from rlstats.scan.feeds import Feed, StoredFeed
from rlstats.scan.options import FitOptions


class Work(NamedTuple):
    fields: list[Field]
    """Those that are read."""
    feeds: list[Feed]
    sums: list[sums.Sum]
    """The first are those of the feeds, in the same order."""
    watchers: dict[str, sums.Watcher]


def plan_work(
    dataset: Dataset, chosen: Ints | None, options: FitOptions, transform: Transform | None, workers: int
) -> Work:
    streams = _streams(dataset, chosen, options)
    if transform:
        episodes = TransformedEpisodes(streams, transform, workers)
        feeds: list[Feed] = [TransformFeed(name, episodes, options) for name in episodes.example]
    else:
        feeds = _feeds(dataset, streams, chosen, options)
    skip, decay = options.nonfinite == "skip", options.decay
    watchers: dict[str, sums.Watcher] = {}
    all_sums = [sums.field_sum(feed, skip, watchers) for feed in feeds]
    all_sums += [sums.ewma_sum(feed, decay) for feed in feeds if decay and isinstance(feed, StoredFeed)]
    all_sums += [sums.rows_sum(feed) for feed in feeds if skip and feed.rows is None]
    if dataset.has_episodes and options.row_axes == 1:
        lengths = dataset.episodes.length
        all_sums.append(sums.length_sum(lengths if chosen is None else lengths[chosen]))
        excluded = [field for pattern in options.exclude or () for field in matching(dataset, pattern)]
        rewards = [
            field for field in dataset.with_role("reward") if _is_scalar(field) and field not in excluded
        ]
        if len(rewards) == 1 and (stream := Stream(dataset, rewards[0], chosen)).rows:
            all_sums.append(sums.returns_sum(stream, options.gamma, skip))
    return Work([stream.field for stream in streams], feeds, all_sums, watchers)


def _is_scalar(field: Field) -> bool:
    return field.kind == "numeric" and not field.problem and math.prod(field.row_shape) == 1


def _seen(field: Field, row_axes: int) -> Field:
    """Keypoints shaped (episode, step, 21, 3) look like pictures until the steps are taken for rows."""
    if field.kind != "image" or row_axes == 1:
        return field
    spec = field.arrays[0].spec._replace(shape=(1, *field.row_shape[row_axes - 1 :]), dtype=field.dtype)
    return field if is_image(field.name, spec) else replace(field, kind="numeric")


def _streams(dataset: Dataset, chosen: Ints | None, options: FitOptions) -> list[Stream]:
    axes = options.row_axes
    fields = select_fields(dataset, options.keys, options.exclude, lambda f: fit_verdict(_seen(f, axes))[0])
    streams = [Stream(dataset, _seen(field, axes), chosen) for field in fields]
    has_rows = {stream.field.name: stream.rows > 0 for stream in streams}
    for pattern in options.keys or ():
        # A glob passes over what is empty, as long as it finds something that is not.
        names = [field.name for field in matching(dataset, pattern) if field.name in has_rows]
        if names and not any(has_rows[name] for name in names):
            raise RlstatsError(
                f"{dataset.name}: {names[0]} has no rows here. Choose other fields or episodes."
            )
    if not any(stream.rows for stream in streams):
        reasons = some(f"{name} ({fit_verdict(field)[1]})" for name, field in dataset.fields.items())
        raise RlstatsError(
            f"{dataset.name}: no field is left to fit. Name some with -k; there are: {reasons}."
        )
    return [stream for stream in streams if stream.rows]


def _feeds(
    dataset: Dataset, streams: Sequence[Stream], chosen: Ints | None, options: FitOptions
) -> list[Feed]:
    if options.horizon is None and options.delta_from is None:
        return [StoredFeed(stream, options) for stream in streams]
    if not dataset.has_episodes:
        raise RlstatsError(
            f"{dataset.name} has no episodes for action chunks to stay in. Pass --episode-ends."
        )
    states = None
    if options.delta_from:
        name = dataset.field(options.delta_from).name
        states = Stream(dataset, select_fields(dataset, name, None, bool)[0], chosen)
    # A field that is fitted alone may be taken relative to itself, as UMI's poses are.
    others = [stream for stream in streams if stream.field.name != options.delta_from] or list(streams)
    actions = [stream for stream in others if stream.field.role == "action"]
    if not actions and options.keys and len(others) == 1:
        actions = others
    if not actions or (states and len(actions) > 1):
        raise RlstatsError(
            f"{dataset.name}: action chunks need one action field, and the fit has {len(actions)}. Choose "
            f"it with -k, from: {some(stream.field.name for stream in others)}."
        )
    return [ActionChunkFeed(s, states, options) if s in actions else StoredFeed(s, options) for s in streams]
