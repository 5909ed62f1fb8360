"""The step reader: a field's rows by episode and step, and which of those steps terminate."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError, some, suggest
from rlstats.segments import Segments


class Rows(Protocol):
    """Reads runs of rows: a `Stream`, or the `DecodedFrames` of a camera."""

    def read(self, start: int, stop: int) -> NDArray[Any]: ...


class StepReader:
    """Finds the rows of steps. Episodes are given by their positions in the dataset. Safe under threads.

    Step T of an episode of T steps is its final observation. A step that is not stored gives the nearest one.
    """

    def __init__(self, stream: Stream, source: Rows | None = None) -> None:
        self.stream, self._source, count = stream, source or stream, len(stream.dataset.episodes)
        self._starts, self.lengths = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._starts[stream.episodes] = stream.bounds[:-1]
        self.lengths[stream.episodes] = np.diff(stream.bounds)

    @classmethod
    def of(cls, dataset: Dataset, field: Field, needed: Flags, steps: Ints | None = None) -> StepReader:
        """Return a reader, after checking that the field has a row for every step of the needed episodes."""
        reader = cls(Stream(dataset, field, None if needed.all() else np.flatnonzero(needed)))
        steps, stored = dataset.episodes.length if steps is None else steps, reader.lengths
        for episode in np.flatnonzero(needed & ((stored < steps) | (stored > steps + field.final_rows)))[:1]:
            path = dataset.sources[dataset.part_sources[dataset.episodes.part[episode]]].location
            raise RlstatsError(
                f"{path}: {field.name}: {dataset.describe_episode(episode, with_file=False)} has "
                f"{stored[episode]:,} rows for {steps[episode]:,} steps. Choose a field with one row a step, "
                "or leave the episode out with --exclude-episodes."
            )
        return reader

    def rows(self, episodes: Ints, steps: Ints | int) -> Ints:
        """Return where these steps lie in the stream."""
        return np.asarray(self._starts[episodes] + np.clip(steps, 0, self.lengths[episodes] - 1))

    def read(self, episodes: Ints, steps: Ints) -> NDArray[Any]:
        """Return steps that are in order and close together, with one read."""
        rows = self.rows(episodes, steps)
        values = self._source.read(int(rows[0]), int(rows[-1]) + 1)
        return values if (np.diff(rows) == 1).all() else values.take(rows - rows[0], axis=0)

    def take(self, episodes: Ints, steps: Ints | int) -> NDArray[Any]:
        """Return scattered steps, in any order."""
        return self.stream.take(self.rows(episodes, steps))


def as_mask(chosen: Ints | None, count: int) -> Flags:
    mask = np.full(count, chosen is None)
    mask[[] if chosen is None else chosen] = True
    return mask


def step_counts(dataset: Dataset, key: str | None) -> Ints:
    """Return each episode's steps. In the plain layout arrays may differ in length, so `key` decides."""
    if dataset.layout.stepped or dataset.has_episodes or key is None:
        return dataset.episodes.length
    field, lengths = dataset.field(key), np.zeros(len(dataset.episodes), np.int64)
    lengths[field.parts] = field.lengths
    return lengths


def is_scalar(field: Field) -> bool:
    return field.kind == "numeric" and math.prod(field.row_shape) == 1


def reward_fields(dataset: Dataset) -> list[Field]:
    """Return the rewards with one number a step. If there are none, return those that cannot be read."""
    rewards = dataset.with_role("reward")
    return list(filter(is_scalar, rewards)) or [field for field in rewards if field.problem]


def reward_field(dataset: Dataset, remedy: str) -> Field:
    """Return the dataset's one field of rewards. One that cannot be read is returned, and says why later."""
    found = reward_fields(dataset)
    if len(found) != 1:
        has = f"could have its rewards in {some(f.name for f in found)}" if found else "has no rewards"
        raise RlstatsError(f"{dataset.name} {has}, and one field of one number a step is needed. {remedy}")
    return found[0]


NONE, ENDS = "none", "ends"
_WAYS = ("zeros", "starts", "last")


def words_of(rule: str, names: Iterable[str]) -> tuple[str, ...]:
    """Split a rule at each `+`, `,` and `|`, except within these names of fields."""
    return _words_of(rule, *[name for name in names if name in rule])


@functools.lru_cache(maxsize=256)  # Each file of a folder is asked about the same few rules.
def _words_of(rule: str, *names: str) -> tuple[str, ...]:
    named = sorted(names, key=len, reverse=True)
    whole = "".join(rf"(?:[a-z]+:)?{re.escape(name)}(?:@[0-9.e-]+)?|" for name in named)
    return tuple(re.findall(rf"(?:^|[+,|])\s*({whole}[^+,|]*?)\s*(?=[+,|]|$)", rule))


def _terms(rule: str, names: Iterable[str]) -> list[tuple[str, str]]:
    """Return each term's way of reading its field, and the field."""
    pairs = [word.partition(":")[::2] for word in words_of(rule, names) if word != NONE]
    return [(way, name) if way in _WAYS else ("", way + ":" * bool(name) + name) for way, name in pairs]


def fields_in(dataset: Dataset, rule: str, key: str = "terminations") -> list[Field]:
    names = [name for _, name in _terms(rule, dataset.fields) if name != ENDS or ENDS in dataset.fields]
    for name in names:
        if name not in dataset.fields or dataset.fields[name].kind not in ("numeric", "other"):
            raise RlstatsError(
                f"{dataset.name}: {key} names no flag: {name!r}. {suggest(name, dataset.fields)}"
            )
    return [dataset.fields[name] for name in names]


class Terminations:
    """Says which steps terminate, in some episodes. Those are given by their positions in the dataset."""

    def __init__(self, dataset: Dataset, episodes: Ints, rule: str, time_limit: int | str) -> None:
        self._dataset, self.episodes, self.rules = dataset, episodes, (rule, time_limit)
        fields_in(dataset, rule)
        fields_in(dataset, time_limit if isinstance(time_limit, str) else NONE, "time_limit")
        self._terms = _terms(rule, dataset.fields)
        self._readers: dict[str, StepReader | Flags] = {}

    def among(self, chosen: Ints) -> Terminations:
        return Terminations(self._dataset, np.intersect1d(self.episodes, chosen), *self.rules)

    def at_last_steps(self) -> Flags:
        steps = self._dataset.episodes.length[self.episodes] - 1
        return self.read(self.episodes, steps) if len(steps) else np.zeros(0, bool)

    def read(self, episodes: Ints, steps: Ints) -> Flags:
        """Return whether each step terminates. The steps must be in order."""
        limit, kept, table = self.rules[1], self._dataset.episodes, self._dataset.untrimmed.episodes
        if kept is not table:
            spare = steps - kept.length[episodes]
            is_ending = kept.keeps_ending[episodes] & (spare >= -1)
            steps = np.where(is_ending, table.length[episodes] + spare, kept.first_step[episodes] + steps)
        is_last, ended = steps == table.length[episodes] - 1, np.zeros(len(steps), bool)
        for way, name in self._terms:
            if name not in self._dataset.fields:
                ended |= is_last & table.finished[episodes]
            elif way == "starts":  # The flag is on the first step of the episode that follows.
                goes_on = np.diff(table.part, append=-1)[episodes] == 0
                ended |= is_last & goes_on & table.finished[episodes]
            else:
                ended |= (self._is_set(name, episodes, steps, is_last) != (way == "zeros")) & (
                    is_last | (way != "last")
                )
        if isinstance(limit, int):
            return np.asarray(ended & (steps != limit - 1))
        return ended if limit == NONE else ended & ~self._is_set(limit, episodes, steps, is_last)

    def _is_set(self, name: str, episodes: Ints, steps: Ints, is_last: Flags) -> Flags:
        dataset, field = self._dataset.untrimmed, self._dataset.fields[name]
        if name not in self._readers:
            needed = as_mask(self.episodes, len(dataset.episodes))
            self._readers[name] = (
                StepReader.of(dataset, field, needed) if field.per_step else self._by_episode(field)
            )
        reader = self._readers[name]
        if not isinstance(reader, StepReader):
            return np.asarray(reader[episodes] & is_last)
        # A flag with a row for the final observation describes the step that leads there.
        values = reader.read(episodes, steps + field.final_rows)
        return np.asarray(values.reshape(len(steps), math.prod(field.row_shape)).any(axis=1))

    def _by_episode(self, field: Field) -> Flags:
        """Read one flag for each episode, such as d3rlpy's `terminated`."""
        dataset = self._dataset
        flags, episodes = np.zeros(len(dataset.episodes), bool), Segments.of_lengths(dataset.part_episodes)
        for part, array in zip(field.parts.tolist(), field.arrays, strict=True):
            stored = np.ravel(dataset.store_of_part(part).read_whole(array))
            # What has another length is a setting, such as `timeout = 1000`.
            if len(stored) == episodes.lengths[part] and array.spec.numeric and np.isin(stored, (0, 1)).all():
                flags[episodes.starts[part] : episodes.ends[part]] = stored
        return flags
