"""What episodes are called: the numbers in the names of their groups or files, or else their positions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Episodes
from rlstats.describe.survey import PartSurvey

_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)")


def episode_table(parts: Sequence[PartSurvey], steps: Ints) -> Episodes:
    counts = np.array([1 if part.ends is None else len(part.ends) for part in parts], np.int64)
    part = np.repeat(np.arange(len(parts)), counts)
    stop, finished = steps[part], np.ones(len(part), bool)
    for last, found in zip(np.cumsum(counts).tolist(), parts, strict=True):
        if found.ends is not None and len(found.ends):
            own = slice(last - len(found.ends), last)
            stop[own], finished[own] = (
                found.ends,
                ~np.isin(found.ends, found.unfinished) if found.unfinished else True,
            )
    start = np.where(np.diff(part, prepend=-1) > 0, 0, np.roll(stop, 1))
    return Episodes(part, start, stop - start, finished, np.arange(len(part)))


def with_numbers(dataset: Dataset, parts: Sequence[PartSurvey]) -> Episodes:
    table = dataset.episodes
    numbers = parts[0].numbers if len(parts) == 1 and not parts[0].name else _in_names(dataset)
    if numbers is None or len(numbers) != len(table) or not np.all(np.diff(numbers, prepend=-1) > 0):
        return table
    if dataset.layout.owner:
        return replace(table, numbers=numbers)
    # People count from 1, or name their files by the time. Only a gap in a plain count shows a deletion.
    has_gaps = 0 < numbers[-1] - numbers[0] + 1 - len(numbers) <= 3 * len(numbers)
    return replace(table, numbers=numbers) if has_gaps else replace(table, numbers_in_names=numbers)


def _in_names(dataset: Dataset) -> Ints | None:
    """Return None unless each part is an episode, and their names differ by one number alone."""
    if len(dataset.episodes) != len(dataset.part_names):
        return None
    if len(dataset.sources) == 1:
        names = dataset.part_names
    elif len(dataset.sources) == len(dataset.part_names):
        names = [re.sub(r"\.\w+$", "", str(source.location)) for source in dataset.sources]
    else:
        return None
    found = [match for name in names if (match := _LAST_NUMBER.fullmatch(name))]
    if len(found) < len(names) or len({match.group(1, 3) for match in found}) > 1:
        return None
    return np.array([int(match[2]) for match in found], np.int64)
