"""Reads which steps terminate, by the rules `terminations` and `time_limit` of a description."""

from __future__ import annotations

import math

import numpy as np

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.steps import StepReader, as_mask
from rlstats.errors import RlstatsError, suggest
from rlstats.segments import Segments

NONE, ENDS = "none", "ends"
_WAYS = ("zeros", "starts", "last")


def _terms(rule: str) -> list[tuple[str, str]]:
    """Return each term's way of reading its field, and the field."""
    pairs = [word.partition(":")[::2] for word in rule.split("+") if word != NONE]
    return [(way, name) if way in _WAYS else ("", way + ":" * bool(name) + name) for way, name in pairs]


def fields_in(dataset: Dataset, rule: str, key: str = "terminations") -> list[Field]:
    names = [name for _, name in _terms(rule) if name != ENDS or ENDS in dataset.fields]
    for name in names:
        if name not in dataset.fields or dataset.fields[name].kind not in ("numeric", "other"):
            raise RlstatsError(
                f"{dataset.name}: {key} names no flag: {name!r}. {suggest(name, dataset.fields)}"
            )
    return [dataset.fields[name] for name in names]


class Terminations:
    """Of some episodes, which are given by their positions in the dataset."""

    def __init__(self, dataset: Dataset, episodes: Ints, rule: str, time_limit: int | str) -> None:
        self._dataset, self.episodes, self.rules = dataset, episodes, (rule, time_limit)
        fields_in(dataset, rule)
        fields_in(dataset, time_limit if isinstance(time_limit, str) else NONE, "time_limit")
        self._readers: dict[str, StepReader | Flags] = {}

    def among(self, chosen: Ints) -> Terminations:
        return Terminations(self._dataset, np.intersect1d(self.episodes, chosen), *self.rules)

    def at_last_steps(self) -> Flags:
        steps = self._dataset.episodes.length[self.episodes] - 1
        return self.read(self.episodes, steps) if len(steps) else np.zeros(0, bool)

    def read(self, episodes: Ints, steps: Ints) -> Flags:
        """Return whether each step terminates. The steps must be in order."""
        (rule, limit), table = self.rules, self._dataset.episodes
        is_last, ended = steps == table.length[episodes] - 1, np.zeros(len(steps), bool)
        for way, name in _terms(rule):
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
        dataset, field = self._dataset, self._dataset.fields[name]
        if name not in self._readers:
            needed = as_mask(self.episodes, len(dataset.episodes))
            self._readers[name] = (
                StepReader.of(dataset, field, needed) if field.per_step else self._by_episode(field)
            )
        reader = self._readers[name]
        if not isinstance(reader, StepReader):
            return np.asarray(reader[episodes] & is_last)
        # A flag with a row for the final observation describes the step that leads there.
        values = reader.read(episodes, steps + field.extra_rows)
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
