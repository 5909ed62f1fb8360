"""Which fields and episodes a command works on."""

from __future__ import annotations

from collections.abc import Callable, Sized

import numpy as np

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import CORE_ROLES, Field
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError, counted, some
from rlstats.files.documents import read_document
from rlstats.selectors import (
    Numbers,
    OutOfRange,
    Patterns,
    as_list,
    as_text,
    format_ranges,
    listed_in,
    matching_names,
    parse_ranges,
)

Verdict = tuple[bool, str]

_UNSUITED = {"encoded": "encoded bytes", "video": "a video", "other": "not rows of numbers"}


def fit_verdict(field: Field) -> Verdict:
    """Whether `fit` takes the field when no key is named, and why."""
    if field.problem and field.kind == "other":
        return field.role in CORE_ROLES, "unreadable"
    if field.kind in _UNSUITED:
        return False, _UNSUITED[field.kind]
    if field.optional:
        return False, "its rows differ between files"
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
    """Where an owner's numbers have gaps, they and the positions both serve, as long as they cannot be
    confused.
    """
    text, numbers = episodes_text(choice, option) or "", dataset.episodes.numbers
    way, _, rest = text.partition("=") if "=" in text else ("", "", text)
    ways = {"numbers": numbers, "positions": np.arange(len(numbers))}
    found, failure = {}, None
    for name in [way] if way in ways else ways:
        try:
            spans = parse_ranges(
                rest.lstrip(",") if way in ways else text,
                int(ways[name][-1]) + 1 if " of " not in text else len(numbers),
                option,
            )
        except OutOfRange as error:
            failure = failure or error.args[0]
            continue
        known = ways["positions" if " of " in text else name]
        found[name] = np.zeros(len(numbers), bool)
        for span in spans:
            first, last = known.searchsorted([span.start, span.stop])
            found[name][first:last] = True
            if span and (first == last or (known[last - 1] < span[-1] < len(numbers) and not way)):
                failure = span[-1]
                del found[name]
                break
    if not found:
        has = f"numbered from 0, so there is no episode {failure}. Choose within 0:{len(numbers)}"
        if numbers[-1] >= len(numbers):
            has = f"but no episode {failure}. Choose among {format_ranges(numbers)[:200]}"
        raise RlstatsError(f"{dataset.name} has {counted(len(numbers), 'episode')}, {has}.")
    if len(found) > 1 and not np.array_equal(found["numbers"], found["positions"]):
        raise RlstatsError(
            f"{dataset.name} numbers its episodes {format_ranges(numbers)[:200]}, so {option} "
            f"{text[:200]} is "
            f"ambiguous. Write numbers={text[:200]} for those numbers, or positions={text[:200]} to "
            f"count from 0."
        )
    return next(iter(found.values()))


def _in_numbered_split(dataset: Dataset, split: str, numbered_by: Field) -> Flags:
    stream, chosen = Stream(dataset, numbered_by), np.zeros(len(dataset.episodes), bool)
    numbers, sources = stream.take(stream.bounds[:-1]).ravel(), dataset.part_sources[dataset.episodes.part]
    for source in range(len(dataset.sources)):
        for span in dataset.layout.split(dataset.store(source), split):
            first, stop = map(int, span.split(":"))
            chosen |= (sources == source) & (numbers >= first) & (numbers < stop)
    return chosen


def _in_split(dataset: Dataset, split: str) -> Flags:
    if dataset.layout.numbered_by:
        return _in_numbered_split(dataset, split, dataset.field(dataset.layout.numbered_by))
    numbers = {
        (source, name.rpartition("/")[2]): part
        for part, (source, name) in enumerate(
            zip(dataset.part_sources.tolist(), dataset.part_names, strict=True)
        )
    }
    chosen = np.zeros(len(dataset.part_names), bool)
    for source in range(len(dataset.sources)):
        store = dataset.store(source)
        names = dataset.layout.split(store, split)
        if unknown := [name for name in names if (source, name) not in numbers]:
            raise RlstatsError(
                f"{store.location}: the split {split} lists {some(unknown)}, which the file lacks. Repair "
                f"the mask."
            )
        chosen[[numbers[source, name] for name in names]] = True
    return chosen[dataset.episodes.part]
