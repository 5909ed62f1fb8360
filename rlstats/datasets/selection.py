"""Which fields and episodes a command works on."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.fields import CORE_ROLES, Field
from rlstats.errors import RlstatsError, UsageError, some, suggest

Patterns = str | Iterable[str] | None
EpisodeChoice = str | Iterable[int] | None
Verdict = tuple[bool, str]

_UNSUITED = {"encoded": "encoded bytes", "other": "not rows of numbers"}


def fit_verdict(field: Field) -> Verdict:
    """Whether `fit` takes the field when no key is named, and why."""
    if field.problem and field.kind == "other":
        return field.role in CORE_ROLES, "unreadable"
    if field.kind in _UNSUITED:
        return False, _UNSUITED[field.kind]
    if not field.rows:
        return False, "no rows"
    if not field.per_step:
        return False, "not per step"
    if field.twin:
        return False, f"takes the statistics of {field.twin}"
    if field.kind == "image" or field.role == "flag":
        return False, "an image" if field.kind == "image" else "a flag"
    return True, "numeric"


def apply_verdict(field: Field) -> Verdict:
    """Whether `apply` normalizes the field when no key is named, given statistics for it, and why."""
    if field.kind != "numeric":
        return False, _UNSUITED.get(field.kind, "an image")
    if field.role not in ("observation", "next_observation"):
        return False, "not an observation"
    if field.dtype.kind != "f":
        return False, "not floating point"
    return True, f"with the statistics of {field.twin}" if field.twin else "an observation"


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def matching(dataset: Dataset, pattern: str) -> list[Field]:
    """By name, by the name of a group, or by glob. Matching nothing is an error."""
    wanted = pattern.strip("/")
    if wanted in dataset.fields:
        return [dataset.fields[wanted]]
    found = [
        f for n, f in dataset.fields.items() if n.startswith(f"{wanted}/") or fnmatch.fnmatchcase(n, wanted)
    ]
    if not found:
        raise RlstatsError(
            f"no field of {dataset.name} matches {pattern!r}. {suggest(wanted, dataset.fields)}"
        )
    return found


def select_fields(
    dataset: Dataset, keys: Patterns, exclude: Patterns, default: Callable[[Field], bool]
) -> list[Field]:
    """Readable fields of numbers, in the dataset's order. Without `keys`, those that `default` accepts."""
    chosen = set() if as_list(keys) else {name for name, field in dataset.fields.items() if default(field)}
    excluded = {field.name for pattern in as_list(exclude) for field in matching(dataset, pattern)}
    for pattern in as_list(keys):
        found = matching(dataset, pattern)
        # A glob passes over what cannot be normalized, as long as it finds something that can.
        usable = [
            field
            for field in found
            if field.kind not in _UNSUITED or (field.problem and field.kind == "other")
        ]
        if not usable:
            raise RlstatsError(
                f"{dataset.name}: {found[0].name} is {_UNSUITED[found[0].kind]}. Choose another field."
            )
        chosen |= {field.name for field in usable}
    fields = [field for name, field in dataset.fields.items() if name in chosen - excluded]
    for field in fields:
        if field.problem:
            raise RlstatsError(field.problem)
    return fields


def select_episodes(
    dataset: Dataset, episodes: EpisodeChoice = None, split: str | None = None
) -> Ints | None:
    """The ascending numbers of the chosen episodes, or None for all."""
    if episodes is None and split is None:
        return None
    if not dataset.has_episodes:
        raise RlstatsError(
            f"{dataset.name} has no episodes to choose from. Say where they end with --episode-ends."
        )
    count = len(dataset.episodes)
    chosen = np.ones(count, bool) if split is None else _in_split(dataset, split)
    if episodes is not None:
        named = np.zeros(count, bool)
        for span in (
            parse_ranges(episodes, count)
            if isinstance(episodes, str)
            else (range(e, e + 1) for e in episodes)
        ):
            if span.start < 0 or max(span.stop, span.start + 1) > count:
                raise RlstatsError(
                    f"{dataset.name} has {count:,} episodes, numbered from 0, so there is no episode "
                    f"{span.start if span.start < 0 else max(span.stop - 1, span.start)}. Choose within "
                    f"0:{count}."
                )
            named[span.start : span.stop] = True
        chosen &= named
    if not chosen.any():
        raise RlstatsError(f"no episodes of {dataset.name} are selected. Widen --episodes or --split.")
    return np.flatnonzero(chosen)


def parse_ranges(text: str, count: int, option: str = "--episodes") -> list[range]:
    """`0:100,120`, with exclusive ends. An open end is `count`."""
    spans = []
    for word in text.split(","):
        match = re.fullmatch(r"\s*(?:([0-9]+)|([0-9]*)\s*:\s*([0-9]*))\s*", word)
        if not match or (match[2] and match[3] and int(match[2]) > int(match[3])):
            raise UsageError(f"{option} takes numbers and ranges such as 0:100,120, not {text!r}.")
        first = int(match[1] or match[2] or 0)
        spans.append(range(first, first + 1 if match[1] else int(match[3] or count)))
    return spans


def format_ranges(numbers: Ints) -> str:
    """The inverse of `parse_ranges`, for ascending numbers."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return ",".join(f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else f"{run[0]}" for run in runs if len(run))


def _in_split(dataset: Dataset, split: str) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
    numbers = {
        (source, name.rpartition("/")[2]): part
        for part, (source, name) in enumerate(
            zip(dataset.part_sources.tolist(), dataset.part_names, strict=True)
        )
    }
    chosen = np.zeros(len(dataset.part_names), bool)
    for source in range(len(dataset.sources)):
        store = dataset.store(source)
        if split not in store.members("mask"):
            raise RlstatsError(
                f"{store.path} has no split mask/{split}. {suggest(split, store.members('mask'))}"
            )
        listed = [
            name
            for array in store.arrays(f"mask/{split}")
            for name in store.read_whole(array).ravel().tolist()
        ]
        names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in listed]
        if unknown := [name for name in names if (source, name) not in numbers]:
            raise RlstatsError(
                f"{store.path}: mask/{split} lists {some(unknown)}, which the file lacks. Repair the mask."
            )
        chosen[[numbers[source, name] for name in names]] = True
    return chosen[dataset.episodes.part]
