"""`fit --update`: add the new files to earlier statistics if those still hold, and else count everything."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Flags, Ints
from rlstats.arguments import FitKeywords
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.episode_choice import choose, narrowed
from rlstats.datasets.steps import as_mask
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.files.places import is_url, locate, unpinned
from rlstats.formats.stats import SourceRecord, Stats
from rlstats.keywords import options_of
from rlstats.parallel.job import Job
from rlstats.scan.combining import combine
from rlstats.scan.feeds import TooFewError
from rlstats.scan.identity import begin_alike, change_between, episodes_by_source, first_rows_digest
from rlstats.scan.measure import FitTask, identify, measure, origin_of
from rlstats.scan.options import DEFAULTS, FitOptions, differences
from rlstats.selectors import parse_ranges

# A few new files alone might be taken for another layout than all the files were.
_GUESSED_LAYOUTS = ("plain", "d4rl", "step-files", "episode-axis", "environment-axis")
_NOT_WITH_UPDATE = {
    "episodes": "whose numbers new files would shift. Use merge",
    "exclude_episodes": "whose numbers new files would shift. Use merge",
    "keep_steps": "whose list is of the files that were there. Use merge",
    "hold_out": "since new files would change which episodes are held out. Fit afresh",
    "best": "since new files would change which episodes are the best. Fit afresh",
    "weights": "since a mixture has no true counts. Update each dataset's own fit, then merge those",
}


def inherited_options(earlier: Stats, given: FitOptions) -> FitOptions:
    """Return the earlier fit's options. Any that are given again must agree with them."""
    if not earlier.sources:
        raise RlstatsError(
            f"{earlier.label} does not say which files it counted. Fit the new ones, then merge."
        )
    for option, why in _NOT_WITH_UPDATE.items():
        if getattr(given, option) or earlier.selection.get(option):
            raise UsageError(f"--update does not go with --{option.replace('_', '-')}, {why}.")
    stated = {name: value for name, value in given.to_selection().items() if value != DEFAULTS[name]}
    if conflicts := differences(stated, earlier.selection, {*stated, "transform"}):
        raise RlstatsError(
            f"the options differ from those of {earlier.label}: {'; '.join(conflicts)}. Leave them out, and "
            "the earlier ones apply."
        )
    try:
        for name, keyword in options_of(FitKeywords).items():
            if name in earlier.selection and name != "transform":
                keyword.kind.checked(name, earlier.selection[name])
        return FitOptions(**earlier.selection)
    except (TypeError, UsageError) as error:
        raise RlstatsError(
            f"{earlier.label} has options that this rlstats cannot follow ({error}). Fit afresh."
        ) from None


class _Comparison(NamedTuple):
    """The sources of a dataset as they are now, beside the records of an earlier fit."""

    chosen: Ints | None
    now: list[SourceRecord]
    then: list[list[SourceRecord]]
    """The earlier records of each source: none if it is new, and several after a merge of its parts."""
    absent: list[SourceRecord]
    """The earlier records of sources that the dataset now lacks."""


@contextlib.contextmanager
def opened_with_counted(earlier: Stats, task: FitTask, job: Job) -> Iterator[tuple[Dataset, FitTask]]:
    """Open the named datasets, together with the other counted files that are still where they were."""
    layout = earlier.origin.get("layout")
    with task.open(job) as named:
        found = _compare(earlier, named, task, job)
        # A remote copy has another fingerprint than its local original, which it must not be added to.
        remote = {_name(record) for record in found.now if is_url(record.path)}
        paths = dict.fromkeys(record.path for record in found.absent if _name(record) not in remote)
        others = job.team.on_root(lambda: [locate(path) for path in paths if os.path.exists(path)])
        is_misread = len(others) < len(paths) and layout in _GUESSED_LAYOUTS and layout != named.layout.name
        if not others and not is_misread:
            yield named, task
            return
    task = replace(task, arguments=[*others, *task.arguments])
    try:
        dataset = task.open(job, layout if is_misread else None)
    except RlstatsError as error:
        raise RlstatsError(
            f"the new files cannot be read together with those that {earlier.label} counted. Fit them alone, "
            f"then merge. The cause: {error}"
        ) from None
    with dataset:
        yield dataset, task


def updated(earlier: Stats, dataset: Dataset, task: FitTask, job: Job) -> Stats:
    """Return the statistics of all that `earlier` counted and all of `dataset`. Every rank must call this."""
    found = _compare(earlier, dataset, task, job)
    job.team.on_root(lambda: _refuse_lookalikes(earlier, found))
    wanted = _wanted_episodes(earlier, dataset, found)
    if not (reason := _reason_to_recount(earlier, dataset, found)):
        try:
            return _with_new_sources(earlier, dataset, found, wanted.copy(), task, job)
        except TooFewError:
            reason = (
                "the new files differ in their fields or labels, or have too few values to be fitted alone"
            )
    _require_all(earlier, found, reason)
    log.warning("counting everything again, since %s", reason)
    return _measured(dataset, wanted, task, job)


def _with_new_sources(
    earlier: Stats, dataset: Dataset, found: _Comparison, wanted: Flags, task: FitTask, job: Job
) -> Stats:
    """Return the earlier statistics with the wanted episodes of the new sources added."""
    if found.absent:
        gone = some(dict.fromkeys(record.path for record in found.absent), 3)
        log.warning("%s: not among the files, and still counted. To drop it, fit without --update", gone)
    sources = list(found.absent)
    for own, now, then in zip(episodes_by_source(dataset), found.now, found.then, strict=True):
        sources += [record._replace(path=now.path) for record in then]
        if then:
            wanted[own.start : own.stop] = False
    log.info("%s of %s files are already counted", f"{sum(map(bool, found.then)):,}", f"{len(found.now):,}")
    earlier = replace(earlier, sources=tuple(sources))
    if not wanted.any():
        return earlier
    # Every rank combines, so that all of them learn if the parts do not fit together.
    part = job.team.broadcast(_measured(dataset, wanted, task, job))
    added = tuple(record for record, then in zip(part.sources, found.then, strict=True) if not then)
    return combine([earlier, replace(part, sources=added)])


def _measured(dataset: Dataset, wanted: Flags, task: FitTask, job: Job) -> Stats:
    """Fit the wanted episodes. Each is trimmed by its own values, so those counted before are not read."""
    chosen = np.flatnonzero(wanted)
    if task.options.trim_idle:
        dataset = dataset.trimmed(*job.team.on_root(lambda: choose(dataset, {"trim_idle": True}, chosen)))
    return measure(dataset, None if wanted.all() else chosen, task, job)


def _compare(earlier: Stats, dataset: Dataset, task: FitTask, job: Job) -> _Comparison:
    chosen = narrowed(dataset, {"split": task.options.split})[1]
    now = identify(dataset, chosen, task, job)
    may_grow = dataset.layout.name == "lerobot"
    return _Comparison(chosen, now, *job.team.on_root(lambda: _find_again(earlier.sources, now, may_grow)))


def _find_again(
    counted: Sequence[SourceRecord], now: Sequence[SourceRecord], may_grow: bool
) -> tuple[list[list[SourceRecord]], list[SourceRecord]]:
    """Return the earlier records of each source, and those left over. None is proven unchanged by this."""
    then: list[list[SourceRecord]] = [[] for _ in now]
    left: dict[str, list[SourceRecord]] = {}
    for record in counted:
        left.setdefault(_place(record), []).append(record)

    def pair(key: Callable[[SourceRecord], object], key_now: Callable[[SourceRecord], object]) -> None:
        """Give each source that has no records yet those left over whose `key` is its `key_now`."""
        places = collections.defaultdict(list)
        for place, records in left.items():
            places[key(records[0])].append(place)
        for number, record in enumerate(now):
            if not then[number] and places[own := key_now(record)]:
                then[number] = left.pop(places[own].pop(0))

    pair(_place, _place)
    pair(lambda old: old.fingerprint, lambda new: new.fingerprint)
    # A file that was edited in a moved folder is known by its name, and by the files that moved with it.
    moves = {_folder(new): _folder(old[0]) for new, old in zip(now, then, strict=True) if old}
    pair(_place, lambda new: os.path.join(moves.get(_folder(new), ""), _name(new)))
    if may_grow:
        pair(_place, lambda new: next((old for old in left if _moved_and_grew(left[old][0], new)), None))
    return then, [record for records in left.values() for record in records]


def _moved_and_grew(old: SourceRecord, new: SourceRecord) -> bool:
    has_grown = old.extent and new.extent and new.extent.episodes > old.extent.episodes
    begins_alike = first_rows_digest(old.extent) and begin_alike(old.extent, new.extent)
    return bool(has_grown and begins_alike) and not os.path.exists(old.path)


def _place(record: SourceRecord) -> str:
    return unpinned(record.path)


def _folder(record: SourceRecord) -> str:
    return os.path.dirname(_place(record))


def _name(record: SourceRecord) -> str:
    return os.path.basename(_place(record))


def _refuse_lookalikes(earlier: Stats, found: _Comparison) -> None:
    """Stop at a new file with the name of a counted one that is not there to be compared with it."""
    absent = {_name(record): record for record in found.absent}
    for now, then in zip(found.now, found.then, strict=True):
        if not then and (old := absent.get(_name(now))):
            raise RlstatsError(
                f"{now.path} may be a copy of {old.path}, which {earlier.label} counted. If it is, fit "
                "without --update. If it is new data, fit it alone and merge."
            )


def _is_partial(earlier: Stats, records: Sequence[SourceRecord]) -> bool:
    """Return whether only some of a source's episodes were counted, for another reason than a split.

    A merge of fits with different `--episodes` does not record that option, so only the sources show it.
    """
    return bool(records) and all(record.episodes for record in records) and "split" not in earlier.selection


def _wanted_episodes(earlier: Stats, dataset: Dataset, found: _Comparison) -> Flags:
    """Return which episodes of the dataset the result is to describe."""
    wanted, partial = as_mask(found.chosen, len(dataset.episodes)), []
    for own, then in zip(episodes_by_source(dataset), found.then, strict=True):
        if _is_partial(earlier, then):
            partial += [f"{record.episodes} of {record.path}" for record in then]
            episodes = wanted[own.start : own.stop]
            episodes[:] = False
            for span in parse_ranges(",".join(record.episodes for record in then), 2**62):
                episodes[span.start : span.stop] = True
    if partial:
        log.warning(
            "%s counted episodes %s. --update adds no others from there", earlier.label, some(partial, 3)
        )
    return wanted


def _reason_to_recount(earlier: Stats, dataset: Dataset, found: _Comparison) -> str | None:
    """Return why the new sources cannot simply be added, or None if the earlier numbers surely hold."""
    if "description" not in earlier.origin:
        return f"{earlier.label} does not record how its data was read"
    origin = origin_of(dataset)
    if any(earlier.origin.get(key) != origin[key] for key in ("layout", "description")):
        return f"the data is now read in another way than for {earlier.label}"
    counted = {record.fingerprint: record.path for record in earlier.sources}
    for now, then in zip(found.now, found.then, strict=True):
        if not then and now.fingerprint in counted:
            return f"{now.path} looks like a copy of {counted[now.fingerprint]}"
        for record in then:
            expected = record._replace(episodes=now.episodes) if _is_partial(earlier, then) else record
            if change := change_between(expected, now):
                return change
            if record.group != now.group and _place(record) != _place(now):
                return f"the group {record.group} is now called {now.group}"
    is_counted = list(map(bool, found.then))
    if earlier.selection.get("group_by") == "episode" and is_counted != sorted(is_counted, reverse=True):
        return "the new files change the numbers of the episodes"
    has_constants = any(name in earlier and not field.per_step for name, field in dataset.fields.items())
    if has_constants and any(is_counted) and not all(is_counted):
        return "a fitted field is not per step"
    return None


def _require_all(earlier: Stats, found: _Comparison, reason: str) -> None:
    """Stop unless all that was counted can be counted again, in the groups that it had."""
    regrouped = [
        record
        for now, then in zip(found.now, found.then, strict=True)
        for record in then
        if record.group != now.group and _place(record) == _place(now)
    ]
    if lacking := found.absent or regrouped:
        paths = some(dict.fromkeys(record.path for record in lacking), 3)
        raise RlstatsError(
            f"everything must be counted again, since {reason}. But the datasets named do not hold {paths} "
            f"as {earlier.label} counted it. Name all of its datasets too. If some are gone, fit without "
            "--update to describe what is left, or fit the new files alone and merge."
        )
