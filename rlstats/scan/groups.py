"""Find the group of each row: that of its dataset, of its episode, or of its value in some field."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.names import TASK_FIELD, read_tasks
from rlstats.datasets.steps import StepReader, as_mask
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError, log, some
from rlstats.files.location import Location
from rlstats.files.places import unpinned
from rlstats.parallel.job import Job
from rlstats.scan.identity import rows_by_source
from rlstats.selectors import without_version
from rlstats.stats.naming import Tasks, numbered_alike
from rlstats.stats.tables import Runs
from rlstats.storage.discovery import natural_key

MAX_GROUPS = 1 << 18
_MIXED = -1


@dataclass(frozen=True, eq=False)
class Grouping:
    """Names the groups, and says which rows are in each."""

    names: list[str]
    of_episode: Ints
    """The group of each episode of the dataset, or `_MIXED` if its steps are of several groups."""
    labels: tuple[StepReader, NDArray[Any]] | None = None
    """If some episodes have steps of several groups: the label of each step, and of each group, ascending."""
    tasks: Tasks | None = None
    """The texts of the groups, if they are tasks."""

    def runs(self, stream: Stream, start: int, stop: int) -> Runs:
        """Return the groups of a stream's rows from `start` to `stop`. The runs' ends count from `start`."""
        first, last = stream.bounds.searchsorted([start + 1, stop]).tolist()
        episodes, bounds = stream.episodes[first - 1 : last], stream.bounds[first - 1 : last + 1]
        lengths, groups = np.diff(bounds.clip(start, stop)), self.of_episode[episodes]
        if self.labels is None or _MIXED not in groups:
            return Runs.of(groups, lengths)
        reader, values = self.labels
        if np.any((abs(np.diff(bounds) - reader.lengths[episodes]) > 1) & (groups == _MIXED)):
            name, label = stream.field.name, reader.stream.field.name
            raise RlstatsError(
                f"{stream.dataset.name}: {name} and {label} do not have a row each for every step, so its "
                f"rows have no groups. Leave it out with --exclude {name}."
            )
        steps = np.arange(start, stop) - np.repeat(bounds[:-1], lengths)
        ends, labels = Runs.of(reader.read(np.repeat(episodes, lengths), steps).ravel())
        # Consecutive integers, which are the usual labels, need no search.
        if values.dtype.kind == "i" and int(values[-1]) - int(values[0]) == len(values) - 1:
            return Runs(ends, labels.astype(np.int64, copy=False) - int(values[0]))
        return Runs(ends, values.searchsorted(labels))


def dataset_names(arguments: Sequence[Location]) -> list[str]:
    """Return the stem of each dataset's path.

    Equal stems take on the folders above them, or else their suffixes, until they differ.
    """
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
    """Return, for each episode, which of the datasets that the user named it is in."""
    arguments = np.array([source.argument for source in dataset.sources], np.int64)
    return arguments[dataset.part_sources[dataset.episodes.part]]


def find_groups(
    dataset: Dataset, chosen: Ints | None, by: str, arguments: Sequence[Location], job: Job
) -> Grouping:
    """Group the rows by "dataset", "episode" or a field. A field with one of those names is written /NAME."""
    if by == "dataset":
        names = dataset_names(arguments)
        pairs = zip(names, arguments, strict=True)
        if longer := [name for name, argument in pairs if [name] != dataset_names([argument])]:
            log.info("datasets of one name are told apart as the groups %s", some(longer))
        return Grouping(names, arguments_of_episodes(dataset))
    if by == "episode":
        return _by_episode(dataset, chosen)
    field = dataset.field(by.strip("/"))
    if field.kind != "numeric" or not field.per_step:
        labels: Stream = _HeldLabels(dataset, field, chosen)
    elif field.row_bytes == field.dtype.itemsize:
        labels = Stream(dataset, field, chosen)
    else:
        raise _no_label(dataset, field)
    return (_by_task if field.name == TASK_FIELD else _by_field)(labels, chosen, job)


def _by_task(labels: Stream, chosen: Ints | None, job: Job) -> Grouping:
    """Group by task. Groups are named by number if all datasets agree on the numbers, and else by text."""
    dataset = labels.dataset
    tables = job.team.on_root(lambda: [read_tasks(source.location) for source in dataset.sources])
    if any(tables) and not all(tables):
        raise RlstatsError(
            f"{dataset.sources[tables.index({})].location} does not list its tasks in meta/, so they cannot "
            "be matched with those of the other datasets. Restore that list, or fit it alone."
        )
    if numbered_alike(tables):
        grouping = _by_field(labels, chosen, job)
        texts = {number: text for table in tables for number, text in table.items()}
        return replace(grouping, tasks={name: texts[name] for name in grouping.names if name in texts})
    log.info("the datasets number their tasks differently, so the groups are named by the tasks' texts")
    if not isinstance(labels, _HeldLabels):
        labels = _TaskLabels(dataset, labels.field, chosen, tables)
    grouping = _by_field(labels, chosen, job)
    return replace(grouping, tasks={name: name for name in grouping.names})


class _TaskLabels(Stream):
    """Reads each dataset's numbers of tasks as positions in `texts`, which lists the tasks of them all."""

    def __init__(self, dataset: Dataset, field: Field, chosen: Ints | None, tables: Sequence[Tasks]) -> None:
        super().__init__(dataset, field, chosen)
        self.texts = list(dict.fromkeys(text for table in tables for text in table.values()))
        self._codes = {text: code for code, text in enumerate(self.texts)}
        self._sources = list(zip(dataset.sources, tables, rows_by_source(self), strict=True))

    def read(self, start: int, stop: int, out: NDArray[Any] | None = None) -> Ints:
        labels = super().read(start, stop).ravel().astype(np.int64)
        for source, table, rows in self._sources:
            own = labels[max(rows.start - start, 0) : max(rows.stop - start, 0)]
            numbers, places = np.unique(own, return_inverse=True)
            if unlisted := [number for number in numbers if str(number) not in table]:
                raise RlstatsError(
                    f"{source.location} has steps of the tasks {some(unlisted)}, which meta/ does not list. "
                    "Add them there, or fit it alone."
                )
            own[:] = np.array([self._codes[table[str(number)]] for number in numbers], np.int64)[places]
        return labels


def _by_episode(dataset: Dataset, chosen: Ints | None) -> Grouping:
    dataset.require_episodes("grouping by episode")
    chosen = np.arange(len(dataset.episodes)) if chosen is None else chosen
    _refuse_too_many(len(chosen), "episode")
    groups = np.zeros(len(dataset.episodes), np.int64)
    groups[chosen] = np.arange(len(chosen))
    return Grouping(list(map(str, dataset.episodes.numbers[chosen].tolist())), groups)


def _by_field(labels: Stream, chosen: Ints | None, job: Job) -> Grouping:
    """Read the labels once, to learn their values and which episodes have only one."""
    dataset, field, texts = labels.dataset, labels.field, getattr(labels, "texts", None)
    reader = StepReader(labels)
    has_steps = as_mask(chosen, len(dataset.episodes)) & (dataset.episodes.length > 0)
    unlabelled = np.flatnonzero(has_steps & (reader.lengths == 0))
    if len(unlabelled) or not labels.bounds[-1]:
        raise RlstatsError(
            f"{dataset.name}: episodes {some(unlabelled)} have no {field.name}, and so no group. Leave "
            "them out with --exclude-episodes."
        )
    costs = np.diff(labels.cuts) * field.dtype.itemsize
    looks = job.map(
        "groups", costs, lambda block: _labels_of_block(labels, block), bytes_each=4 * int(costs.max())
    )
    values = np.unique(np.concatenate([look[0] for look in looks]))
    _refuse_too_many(len(values), field.name)
    if np.isnan(values).any():
        raise RlstatsError(f"{dataset.name}: {field.name} holds NaN, which names no group. Repair the data.")
    groups, seen = np.zeros(len(dataset.episodes), np.int64), np.zeros(len(dataset.episodes), bool)
    for _, episodes, firsts, varied in looks:
        found = np.where(varied, _MIXED, values.searchsorted(firsts))
        groups[episodes] = np.where(seen[episodes] & (groups[episodes] != found), _MIXED, found)
        seen[episodes] = True
    names = [str(value) if texts is None else texts[value] for value in values]
    return Grouping(names, groups, (reader, values) if _MIXED in groups else None)


def _labels_of_block(labels: Stream, block: int) -> tuple[NDArray[Any], Ints, NDArray[Any], Flags]:
    """Return what a block shows of the labels.

    That is its distinct labels, its episodes, the first label of each, and whether other labels follow it.
    """
    start, stop = labels.cuts[block : block + 2].tolist()
    ends, values = Runs.of(labels.read(start, stop).ravel())
    distinct = np.unique(values)
    _refuse_too_many(len(distinct), labels.field.name)
    first, last = labels.bounds.searchsorted([start + 1, stop]).tolist()
    bounds = labels.bounds[first - 1 : last + 1].clip(start, stop) - start
    present = np.flatnonzero(np.diff(bounds))
    runs = ends.searchsorted(bounds[present], "right")
    return distinct, labels.episodes[first - 1 + present], values[runs], ends[runs] < bounds[present + 1]


class _HeldLabels(Stream):
    """Holds labels that are text, or stored once for a file or an episode, as positions in `texts`."""

    def __init__(self, dataset: Dataset, field: Field, chosen: Ints | None) -> None:
        if field.problem:
            raise RlstatsError(field.problem)
        table, numbers = dataset.episodes, dict[str, int]()
        wanted = as_mask(chosen, len(table))
        episodes, pieces = [], []
        for part, array in zip(field.parts.tolist(), field.arrays, strict=True):
            own = range(*table.part.searchsorted([part, part + 1]).tolist())
            if not wanted[own].any():
                continue
            stored = np.asarray(dataset.store_of_part(part).read_whole(array))
            if stored.size != len(np.atleast_1d(stored)) or stored.dtype.kind == "V":
                raise _no_label(dataset, field)
            texts = (
                v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in stored.flat
            )
            codes = np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int32)
            if len(codes) in (1, len(own)):
                split = list(np.broadcast_to(codes, len(own))[:, None])
            elif len(codes) - dataset.part_steps[part] in (0, 1):
                split = [codes[table.start[episode] :][: table.length[episode]] for episode in own]
            else:
                raise _no_label(dataset, field)
            episodes += [episode for episode in own if wanted[episode]]
            pieces += [piece for episode, piece in zip(own, split, strict=True) if wanted[episode]]
        self.texts = sorted(numbers, key=natural_key)
        ranks = np.argsort([numbers[text] for text in self.texts])
        self._held = ranks[np.concatenate(pieces)] if pieces else ranks
        self.dataset, self.field, self.episodes = dataset, field, np.array(episodes, np.int64)
        self.bounds = np.cumsum([0, *map(len, pieces)])
        self.cuts = self.bounds[[0, -1]]

    def read(self, start: int, stop: int, out: NDArray[Any] | None = None) -> Ints:
        return self._held[start:stop]


def _no_label(dataset: Dataset, field: Field) -> RlstatsError:
    return RlstatsError(
        f"{dataset.name}: {field.name} does not hold one number or text for each step or episode, so it "
        "names no groups. Give --group-by such a field, or dataset, or episode."
    )


def _refuse_too_many(count: int, what: str) -> None:
    if count > MAX_GROUPS:
        raise RlstatsError(
            f"--group-by {what} would make more than {MAX_GROUPS:,} groups, which is the limit. Choose "
            "a field with fewer values, or fewer episodes."
        )
