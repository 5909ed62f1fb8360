"""Which fields and episodes a command works on."""

from __future__ import annotations

from collections.abc import Callable, Sized

import numpy as np

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.fields import CORE_ROLES, Field
from rlstats.errors import RlstatsError, counted, some, suggest
from rlstats.files.documents import read_document
from rlstats.selectors import (
    Numbers,
    OutOfRange,
    Patterns,
    as_list,
    as_text,
    listed_in,
    matching_names,
    parse_ranges,
)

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


def matching(dataset: Dataset, patterns: Patterns) -> list[Field]:
    return [dataset.fields[name] for name in matching_names(dataset.fields, patterns, dataset.name)]


def select_fields(
    dataset: Dataset, keys: Patterns, exclude: Patterns, default: Callable[[Field], bool]
) -> list[Field]:
    """Readable fields of numbers, in the dataset's order. Without `keys`, those that `default` accepts."""
    chosen = set() if as_list(keys) else {name for name, field in dataset.fields.items() if default(field)}
    excluded = {field.name for field in matching(dataset, exclude)}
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
    dataset: Dataset, episodes: Numbers = None, split: str | None = None, exclude: Numbers = None
) -> Ints | None:
    """The ascending positions of the chosen episodes, or None for all."""
    if episodes is None and split is None and exclude is None:
        return None
    if not dataset.has_episodes:
        raise RlstatsError(
            f"{dataset.name} has no episodes to choose from. Say where they end with --episode-ends."
        )
    chosen = np.ones(len(dataset.episodes), bool) if split is None else _in_split(dataset, split)
    if episodes is not None:
        chosen &= _named(dataset, episodes, "--episodes")
    if exclude is not None and (text := episodes_text(exclude, "--exclude-episodes")):
        chosen &= ~_named(dataset, text, "--exclude-episodes")
    if not chosen.any():
        raise RlstatsError(f"no episodes of {dataset.name} are selected. Widen --episodes or --split.")
    return np.flatnonzero(chosen)


def episodes_text(choice: Numbers, option: str) -> str | None:
    """As it is recorded: `@FILE` gives way to what the file lists."""
    if option == "--exclude-episodes" and isinstance(choice, Sized) and not len(choice):
        return ""
    text = as_text(choice, option)
    if not (text and text.startswith("@")):
        return text
    try:
        return listed_in(read_document(text[1:]).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RlstatsError(f"{text[1:]} is not UTF-8 text. Save the list of episodes as that.") from None


def _named(dataset: Dataset, choice: Numbers, option: str) -> Flags:
    count = len(dataset.episodes)
    named = np.zeros(count, bool)
    try:
        for span in parse_ranges(episodes_text(choice, option) or "", count, option):
            named[span.start : span.stop] = True
    except OutOfRange as error:
        raise RlstatsError(
            f"{dataset.name} has {counted(count, 'episode')}, numbered from 0, so there is no episode "
            f"{error.args[0]}. Choose within 0:{count}."
        ) from None
    return named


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
                f"{store.location} has no split mask/{split}. {suggest(split, store.members('mask'))}"
            )
        listed = [
            name
            for array in store.arrays(f"mask/{split}")
            for name in store.read_whole(array).ravel().tolist()
        ]
        names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in listed]
        if unknown := [name for name in names if (source, name) not in numbers]:
            raise RlstatsError(
                f"{store.location}: mask/{split} lists {some(unknown)}, which the file lacks. Repair "
                f"the mask."
            )
        chosen[[numbers[source, name] for name in names]] = True
    return chosen[dataset.episodes.part]
