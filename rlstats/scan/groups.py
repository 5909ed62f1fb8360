"""Which group each row belongs to: that of its dataset, its episode, or the value of a field."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.stream import Stream
from rlstats.datasets.tasks import TASK_FIELD, read_tasks
from rlstats.errors import RlstatsError, log, some
from rlstats.files.location import Location
from rlstats.files.places import unpinned
from rlstats.parallel.job import Job
from rlstats.scan.sources import rows_by_source
from rlstats.selectors import without_version
from rlstats.stats.naming import Tasks, numbered_alike
from rlstats.stats.runs import Runs
from rlstats.storage.discovery import natural_key

MAX_GROUPS = 1 << 18
_MIXED = -1


class StepLabels(NamedTuple):
    """A label for each step, laid out as in a `Stream`. An episode's last label holds for any later row."""

    name: str
    episodes: Ints
    bounds: Ints
    cuts: Ints
    read: Callable[[int, int], NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Grouping:
    names: list[str]
    of_episode: Ints
    """The group of each episode of the dataset, unless its steps are of several."""
    labels: StepLabels | None = None
    """Where some episodes' steps are of several groups."""
    values: NDArray[Any] | None = None
    """With `labels`: the label of each group, ascending."""
    tasks: Tasks | None = None
    """Where the groups are tasks: their texts, if the datasets have any."""

    def runs(self, stream: Stream, start: int, stop: int) -> Runs:
        """Of rows `start` to `stop`, with ends that count from `start`."""
        first, last = stream.bounds.searchsorted([start + 1, stop]).tolist()
        episodes, bounds = stream.episodes[first - 1 : last], stream.bounds[first - 1 : last + 1]
        lengths, groups = np.diff(bounds.clip(start, stop)), self.of_episode[episodes]
        if self.labels is None or self.values is None or groups.min() != _MIXED:
            return Runs.of(groups, lengths)
        own = self.labels.episodes.searchsorted(episodes)
        begins, ends = self.labels.bounds[own], self.labels.bounds[own + 1]
        if np.any((abs(np.diff(bounds) - (ends - begins)) > 1) & (groups == _MIXED)):
            raise RlstatsError(
                f"{stream.dataset.name}: {stream.field.name} and {self.labels.name} do not have a row "
                f"each for "
                f"every step, so its rows have no groups. Leave it out with --exclude {stream.field.name}."
            )
        if np.array_equal(begins, bounds[:-1]) and np.array_equal(ends, bounds[1:]):
            labels = self.labels.read(start, stop)
        else:
            rows = np.arange(start, stop) + np.repeat(begins - bounds[:-1], lengths)
            rows = np.minimum(rows, np.repeat(ends - 1, lengths))
            labels = self.labels.read(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]
        ends, labels = Runs.of(labels)
        return Runs(ends, _places(self.values, labels))


def _places(values: NDArray[Any], labels: NDArray[Any]) -> Ints:
    """Of labels among the ascending `values`. Consecutive integers, the usual case, need no search."""
    if values.dtype.kind == "i" and int(values[-1]) - int(values[0]) == len(values) - 1:
        return labels.astype(np.int64, copy=False) - int(values[0])
    return values.searchsorted(labels)


def dataset_names(arguments: Sequence[Location]) -> list[str]:
    """Their stems. Equal stems take on the folders above them, or else their suffixes, until they differ."""
    texts = [str(argument.absolute()) for argument in arguments]
    for shorten in (unpinned, without_version):
        if len(set(shorter := list(map(shorten, texts)))) == len(texts):
            texts = shorter
    paths = list(map(PurePosixPath, texts))

    def ways(path: PurePosixPath) -> Iterator[str]:
        stem = PurePosixPath(
            path.name.removesuffix(".zip") if path.name.endswith(".zarr.zip") else path.name
        ).stem
        for depth in range(1, len(path.parts)):
            yield from ("/".join([*path.parts[-depth:-1], name]) for name in (stem, path.name))

    choices = [list(ways(path)) for path in paths]
    owners = collections.Counter(name for own in choices for name in set(own))
    return [next((name for name in own if owners[name] == 1), own[-1]) for own in choices]


def arguments_of_episodes(dataset: Dataset) -> Ints:
    """For each episode, which of the named datasets it is in."""
    arguments = np.array([source.argument for source in dataset.sources], np.int64)
    return arguments[dataset.part_sources[dataset.episodes.part]]


def find_groups(
    dataset: Dataset, chosen: Ints | None, by: str, arguments: Sequence[Location], job: Job
) -> Grouping:
    """`by` is dataset, episode, or a field. A field of one of those two names is written /NAME."""
    if by == "dataset":
        names = dataset_names(arguments)
        pairs = zip(names, arguments, strict=True)
        if longer := [name for name, argument in pairs if [name] != dataset_names([argument])]:
            log.info("datasets of one name are told apart as the groups %s", some(longer))
        return Grouping(names, arguments_of_episodes(dataset))
    if by == "episode":
        return _by_episode(dataset, chosen)
    field = dataset.field(by.strip("/"))
    if field.name == TASK_FIELD:
        return _by_task(dataset, field, chosen, job)
    return _by_field(dataset, field, chosen, job)


def _by_task(dataset: Dataset, field: Field, chosen: Ints | None, job: Job) -> Grouping:
    """The groups are named by the tasks' numbers if all datasets agree on those, and else by their texts."""
    tables = job.team.on_root(lambda: [read_tasks(source.location) for source in dataset.sources])
    if any(tables) and not all(tables):
        raise RlstatsError(
            f"{dataset.sources[tables.index({})].location} does not list its tasks in meta/, so they cannot "
            "be matched with those of the other datasets. Restore that list, or fit it alone."
        )
    if numbered_alike(tables):
        grouping = _by_field(dataset, field, chosen, job)
        texts = {number: text for table in tables for number, text in table.items()}
        return replace(grouping, tasks={name: texts[name] for name in grouping.names if name in texts})
    log.info("the datasets number their tasks differently, so the groups are named by the tasks' texts")
    grouping = _by_field(dataset, field, chosen, job, tables)
    return replace(grouping, tasks={name: name for name in grouping.names})


def _task_labels(stream: Stream, tables: Sequence[Tasks]) -> tuple[StepLabels, list[str]]:
    """Return labels that number the texts of all datasets, and those texts."""
    texts = list(dict.fromkeys(text for table in tables for text in table.values()))
    codes, spans = {text: code for code, text in enumerate(texts)}, rows_by_source(stream)

    def read(start: int, stop: int) -> Ints:
        labels = stream.read(start, stop).ravel().astype(np.int64)
        for source, table, rows in zip(stream.dataset.sources, tables, spans, strict=True):
            own = labels[max(rows.start - start, 0) : max(rows.stop - start, 0)]
            numbers, places = np.unique(own, return_inverse=True)
            if unlisted := [number for number in numbers if str(number) not in table]:
                raise RlstatsError(
                    f"{source.location} has steps of the tasks {some(unlisted)}, which meta/ does not list. "
                    "Add them there, or fit it alone."
                )
            own[:] = np.array([codes[table[str(number)]] for number in numbers], np.int64)[places]
        return labels

    return StepLabels(stream.field.name, stream.episodes, stream.bounds, stream.cuts, read), texts


def _by_episode(dataset: Dataset, chosen: Ints | None) -> Grouping:
    dataset.require_episodes("grouping by episode")
    chosen = np.arange(len(dataset.episodes)) if chosen is None else chosen
    _refuse_too_many(len(chosen), "episode")
    groups = np.zeros(len(dataset.episodes), np.int64)
    groups[chosen] = np.arange(len(chosen))
    return Grouping(list(map(str, dataset.episodes.numbers[chosen].tolist())), groups)


def _by_field(
    dataset: Dataset, field: Field, chosen: Ints | None, job: Job, tasks: Sequence[Tasks] = ()
) -> Grouping:
    """It reads the field once, to learn its values. Every rank must call this.

    With the `tasks` of each source, the values are numbers in those lists.
    """
    texts = None
    if field.kind == "numeric" and field.per_step:
        if field.row_bytes != field.dtype.itemsize:
            raise _no_label(dataset, field)
        stream = Stream(dataset, field, chosen)
        labels = StepLabels(
            field.name, stream.episodes, stream.bounds, stream.cuts, lambda a, b: stream.read(a, b).ravel()
        )
        if tasks:
            labels, texts = _task_labels(stream, tasks)
    else:
        labels, texts = _held_labels(dataset, field, chosen)
    wanted = np.arange(len(dataset.episodes)) if chosen is None else chosen
    unlabelled = np.setdiff1d(
        wanted[dataset.episodes.length[wanted] > 0], labels.episodes[np.diff(labels.bounds) > 0]
    )
    if len(unlabelled) or not labels.bounds[-1]:
        raise RlstatsError(
            f"{dataset.name}: episodes {some(unlabelled)} have no {field.name}, and so no group. Leave "
            f"them out "
            "with --exclude-episodes."
        )
    costs = np.diff(labels.cuts) * field.dtype.itemsize
    looks = job.map("groups", costs, lambda block: _look_at(labels, block), bytes_each=4 * int(costs.max()))
    values = np.unique(np.concatenate([look[0] for look in looks]))
    _refuse_too_many(len(values), field.name)
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise RlstatsError(f"{dataset.name}: {field.name} holds NaN, which names no group. Repair the data.")
    groups, seen = np.zeros(len(dataset.episodes), np.int64), np.zeros(len(dataset.episodes), bool)
    for _, episodes, firsts, varied in looks:
        found = np.where(varied, _MIXED, values.searchsorted(firsts))
        groups[episodes] = np.where(seen[episodes] & (groups[episodes] != found), _MIXED, found)
        seen[episodes] = True
    names = [str(value) if texts is None else texts[value] for value in values]
    return Grouping(names, groups, labels, values) if groups.min() == _MIXED else Grouping(names, groups)


def _look_at(labels: StepLabels, block: int) -> tuple[NDArray[Any], Ints, NDArray[Any], Flags]:
    """A block's distinct labels; then its episodes, with the first label of each and whether others
    follow.
    """
    start, stop = labels.cuts[block : block + 2].tolist()
    ends, values = Runs.of(labels.read(start, stop))
    distinct = np.unique(values)
    _refuse_too_many(len(distinct), labels.name)
    first, last = labels.bounds.searchsorted([start + 1, stop]).tolist()
    bounds = labels.bounds[first - 1 : last + 1].clip(start, stop) - start
    present = np.flatnonzero(np.diff(bounds))
    runs = ends.searchsorted(bounds[present], "right")
    return distinct, labels.episodes[first - 1 + present], values[runs], ends[runs] < bounds[present + 1]


def _held_labels(dataset: Dataset, field: Field, chosen: Ints | None) -> tuple[StepLabels, list[str]]:
    """Text, and what is stored once for a part or an episode. The labels are numbers of the texts."""
    if field.problem:
        raise RlstatsError(field.problem)
    table, numbers = dataset.episodes, dict[str, int]()
    wanted = np.isin(np.arange(len(table)), np.arange(len(table)) if chosen is None else chosen)
    episodes, pieces = [], []
    for part, array in zip(field.parts.tolist(), field.arrays, strict=True):
        own = range(*table.part.searchsorted([part, part + 1]).tolist())
        if not wanted[own].any():
            continue
        stored = np.asarray(dataset.store_of_part(part).read_whole(array))
        if stored.size != len(np.atleast_1d(stored)) or stored.dtype.kind == "V":
            raise _no_label(dataset, field)
        texts = (v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in stored.flat)
        codes = np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int32)
        if len(codes) in (1, len(own)):
            split = list(np.broadcast_to(codes, len(own))[:, None])
        elif len(codes) - dataset.part_steps[part] in (0, 1):
            split = np.split(codes, np.cumsum(table.length[own])[:-1])
        else:
            raise _no_label(dataset, field)
        episodes += [episode for episode in own if wanted[episode]]
        pieces += [piece for episode, piece in zip(own, split, strict=True) if wanted[episode]]
    names = sorted(numbers, key=natural_key)
    ranks = np.argsort([numbers[name] for name in names])
    held = ranks[np.concatenate(pieces)] if pieces else ranks
    bounds = np.cumsum([0, *map(len, pieces)])
    return StepLabels(
        field.name, np.array(episodes, np.int64), bounds, bounds[[0, -1]], lambda a, b: held[a:b]
    ), names


def _no_label(dataset: Dataset, field: Field) -> RlstatsError:
    return RlstatsError(
        f"{dataset.name}: {field.name} does not hold one number or text for each step or episode, so it "
        f"names "
        "no groups. Give --group-by such a field, or dataset, or episode."
    )


def _refuse_too_many(count: int, what: str) -> None:
    if count > MAX_GROUPS:
        raise RlstatsError(
            f"--group-by {what} would make more than {MAX_GROUPS:,} groups, which is the limit. Choose "
            f"a field "
            "with fewer values, or fewer episodes."
        )
