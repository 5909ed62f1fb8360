"""Open files or stores as one dataset, with its numbered episodes and all that decides which rows it has."""

from __future__ import annotations

import contextlib
import gc
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Episodes, Field, Layout, Source
from rlstats.datasets.description import (
    SHUFFLED,
    UNMARKED,
    Description,
    Fact,
    Facts,
    Key,
    Question,
    name_of,
    path_of,
)
from rlstats.datasets.steps import fields_in
from rlstats.datasets.views import is_view
from rlstats.describe import layouts
from rlstats.describe.alignment import align
from rlstats.describe.arrangement import arranged
from rlstats.describe.boundaries import parse_rule
from rlstats.describe.conventions import is_image, role_by_name
from rlstats.describe.episode_ends import proposed_resets
from rlstats.describe.fields import build_fields
from rlstats.describe.layouts.episode_axis import FOLDED
from rlstats.describe.listing import ListingOptions, StoreListing, survey
from rlstats.describe.parts import ListedPart, fields_of, joined, names_and_steps, that_may_differ
from rlstats.describe.saved import naming_the_description, refuse_if_outdated
from rlstats.describe.summary import notable_facts
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.files.location import Location
from rlstats.files.places import locate_datasets
from rlstats.formats.stats import Stats
from rlstats.parallel.job import Job
from rlstats.selectors import matching_names

_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)")


def episode_table(parts: Sequence[ListedPart], steps: Ints) -> Episodes:
    cut = {n: (p.ends, p.unfinished) for n, p in enumerate(that_may_differ(parts)) if p.ends is not None}
    counts = np.ones(len(parts), np.int64)
    counts[list(cut)] = [len(ends) for ends, _ in cut.values()]
    part = np.repeat(np.arange(len(parts)), counts)
    stop, finished = steps[part], np.ones(len(part), bool)
    for last, (ends, unfinished) in zip(np.cumsum(counts)[list(cut)].tolist(), cut.values(), strict=True):
        own = slice(last - len(ends), last)
        stop[own], finished[own] = ends, ~np.isin(ends, unfinished) if unfinished else True
    # Zeros take no memory until they are written.
    start, skipped = np.zeros((2, len(part)), np.int64)
    following = np.flatnonzero(part[1:] == part[:-1]) + 1
    start[following] = stop[following - 1]
    return Episodes(part, start, stop - start, finished, np.arange(len(part)), skipped, part >= 0)


def with_numbers(dataset: Dataset, parts: Sequence[ListedPart]) -> Episodes:
    table = dataset.episodes
    numbers = parts[0].numbers if len(parts) == 1 and not parts[0].name else _in_names(dataset)
    if numbers is None or not np.all(np.diff(numbers, prepend=-1) > 0):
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
    if not (first := _LAST_NUMBER.fullmatch(names[0])):
        return None
    fits = re.compile("([0-9]{1,18})".join(map(re.escape, first.group(1, 3)))).fullmatch
    numbers = np.fromiter((int(match[1]) if match else -1 for match in map(fits, names)), np.int64)
    return numbers if numbers.min() >= 0 else None


Opener = Callable[[Description], Dataset]
"""Opens a dataset, given the answers to fall back on."""


def open_dataset(
    datasets: object,
    job: Job | None = None,
    said: Description | None = None,
    fallback: Description | None = None,
    *,
    fingerprints: bool = True,
    renews: bool = False,
) -> Dataset:
    """Open and describe a dataset. Every rank of the job must call this, and each gets the whole of it."""
    said, arguments = said or Description(), locate_datasets(datasets)
    options = ListingOptions(said, fallback or Description(), fingerprints, renews)
    # A wrong option is refused before any file is listed.
    layouts.named(said.layout or "numbered", said.episode_pattern)
    parse_rule(said.episode_ends or "none", ())
    with collector_paused():
        return assemble(arguments, survey(arguments, options, job or Job()), options)


def assemble(
    arguments: Sequence[Location], listings: Sequence[StoreListing], options: ListingOptions
) -> Dataset:
    seen: dict[object, Location] = {}
    for source, parts, _ in listings:
        if not any(part.arrays and (part.steps or source.layout == "plain") for part in parts):
            with naming_the_description(source.said, source.location):
                raise RlstatsError(
                    f"{source.location} holds no episodes (read as the {source.layout} layout). Check the "
                    "file, or name its layout with --layout."
                )
        identity = source.fingerprint.stamp if source.fingerprint else source.location.resolved()
        if identity in seen and seen[identity].is_same(source.location):
            raise RlstatsError(
                f"{source.location} is {seen[identity]} again, and would count twice. Name it once."
            )
        seen[identity] = source.location
    first = listings[0].source
    with naming_the_description(first.said, first.location):
        dataset = _dataset(arguments, arranged(listings), options)
    try:
        with naming_the_description(first.said, first.location):
            _with_stated_fields(dataset)
            align(dataset)
        if not options.renews:
            refuse_if_outdated(dataset)
    except BaseException:
        dataset.close()
        raise
    return dataset


def _dataset(
    arguments: Sequence[Location], listings: Sequence[StoreListing], options: ListingOptions
) -> Dataset:
    sources = [found.source for found in listings]
    parts = joined([found.parts for found in listings])
    for source in sources:
        if source.layout != sources[0].layout:
            raise RlstatsError(
                f"{source.location} has the {source.layout} layout, but {sources[0].location} has the "
                f"{sources[0].layout} layout. Treat them separately, or first give them one layout with "
                "`rlstats copy --to`. If one of them is misread, name its layout with --layout."
            )
    layout = layouts.named(sources[0].layout, sources[0].guess.pattern)
    names, steps = names_and_steps(parts)
    rules = sorted({part.rule for part in that_may_differ(parts) if part.rule})
    in_effect = {k: v for k, v in options.fallback.answers.items() if sources[0].said.answers.get(k) == v}
    dataset = Dataset(
        arguments,
        options.said.over(Description(in_effect)),
        sources,
        layout,
        names,
        np.repeat(np.arange(len(listings)), [len(found.parts) for found in listings]),
        steps,
        episode_table(parts, steps),
        some(rules) or layout.boundary,
        any(part.padding for part in that_may_differ(parts))
        or any(is_view(array) for found in listings for part in found.parts[:1] for array in part.arrays),
        _facts(sources, layout, rules),
    )
    roles = tuple(dict.fromkeys(role for source in sources for role in source.said.roles))
    dataset.fields = build_fields(layout, parts, dataset.part_episodes, roles, dataset.store_of_part)
    dataset.episodes = with_numbers(dataset, parts)
    question = dataset.facts["episode_ends"]
    if isinstance(question, Question):
        dataset.boundary = "none known"
        if question.doubt.startswith(UNMARKED):
            dataset.facts["episode_ends"] = question._replace(
                propose=lambda: proposed_resets(dataset.store_of_part(0), fields_of(parts[0]), roles)
            )
    return dataset


def _facts(sources: Sequence[Source], layout: Layout, rules: list[str]) -> Facts:
    """Join what was found in each source. A question about any of them is one about the dataset."""
    said, found = sources[0].said, dict[Key, list[Fact | Question]]()
    for source in sources:
        for key, fact in source.guess.facts.items():
            found.setdefault(key, []).append(fact)
    by_names = (
        "no names or shapes suggest another" if layout.name != "d4rl" else "the names are those of D4RL"
    )
    facts: Facts = {"layout": Fact(layout.name, by_names)}
    if pattern := sources[0].guess.pattern:
        facts["episode_pattern"] = Fact(pattern, "" if said.episode_pattern else "the names fit it")
    if rules or layout.stepped:
        why = (
            f"that is how the {layout.name} layout ends them"
            if rules
            else f"the layout sets them apart: {layout.boundary}"
        )
        facts["episode_ends"] = Fact(rules[0] if rules else "none", "" if said.episode_ends else why)
    else:
        facts["episode_ends"] = Question(UNMARKED, [{"episode_ends": "none"}])
    for key, own in found.items():
        facts[key] = max(own, key=lambda fact: (not isinstance(fact, Fact), fact[-1], fact[0] != "none"))
    if isinstance(facts["layout"], Fact):
        facts["layout"] = facts["layout"]._replace(answer=layout.name)
    if SHUFFLED in rules:
        facts["episode_ends"] = next(
            f for f in (*found.get("episode_ends", ()), Fact(SHUFFLED)) if f[0] == SHUFFLED
        )
    return facts


def _with_stated_fields(dataset: Dataset) -> None:
    """Hold what is stated about fields to the data, and set what describes cameras."""
    for said in {repr(source.said.answers): source.said for source in dataset.sources}.values():
        for key, value in said.answers.items():
            if key in ("terminations", "time_limit") and isinstance(value, str):
                fields_in(dataset, value, name_of(key))
            for name in () if isinstance(key, str) else _matching(dataset, key):
                width = math.prod(dataset.fields[name].row_shape)
                if name_of(key) == "columns" and len(value) != width:
                    raise RlstatsError(
                        f"{dataset.name}: {name} has {width:,} columns, but {path_of(key)} names "
                        f"{len(value):,}. Give one name for each."
                    )
    said = dataset.sources[0].said
    for name, field in dataset.fields.items():
        if order := said.about(name, "channel_order"):
            dataset.facts[name, "channel_order"] = Fact(order)
        elif dataset.layout.name == "act" and field.kind == "encoded":
            because = "ALOHA's recorder encodes its frames with red and blue exchanged"
            dataset.facts[name, "channel_order"] = Fact("bgr", because)
        if order := dataset.answer((name, "channel_order")):
            dataset.fields[name] = replace(field, channel_order=order)


def _matching(dataset: Dataset, key: tuple[str, str]) -> list[str]:
    try:
        return matching_names(dataset.fields, key[0], dataset.name)
    except RlstatsError as error:
        raise RlstatsError(f"{path_of(key)}: {error}") from None


def with_row_axes(opener: Opener, fallback: Description, row_axes: int) -> Dataset:
    """Open a dataset for `--row-axes`. That counts the stored axes, so they are not laid end to end."""
    dataset = opener(fallback)
    is_folded = dataset.layout.name in FOLDED or isinstance(dataset.facts["layout"], Question)
    if row_axes == 1 or not is_folded or dataset.sources[0].said.layout:
        return dataset
    dataset.close()
    if dataset.answer("padding") not in (None, "none"):
        raise UsageError(
            f"--row-axes would count the padding of {dataset.name}. Leave it out: the steps of all episodes "
            "are pooled already."
        )
    return opener(Description({"layout": "plain"}).over(fallback))


def open_as_fitted(opener: Opener, stats: Stats | None) -> Dataset:
    """Open a dataset with the answers that its fit was given, for whatever it does not state itself.

    Statistics also serve other data. That takes their roles and pattern if those fit it, and the rest only if
    its own episodes are unknown.
    """
    if stats is None:
        return opener(Description())
    stated = Description.from_record({"description": stats.origin.get("stated")})
    fitted = Description.from_record(stats.selection).over(stated)
    if not fitted.answers:
        return _as_an_earlier_release_fitted(opener(fitted), opener, stats)
    counted, own = {source.fingerprint for source in stats.sources}, None
    try:
        dataset = opener(fitted)
    except RlstatsError:
        return opener(Description())
    if any(source.fingerprint and source.fingerprint.digest in counted for source in dataset.sources):
        return dataset
    names = fitted.only("role", "episode_pattern", "layout")
    with contextlib.suppress(RlstatsError):
        own = opener(names) if names != fitted else None
    if own and own.has_episodes:
        dataset, own = own, dataset
    if own:
        own.close()
    return dataset


def role_in(stats: Stats, name: str) -> str | None:
    """Return the role that a field was fitted with. For imported statistics its name has to tell."""
    return stats[name].role or role_by_name(name)


def _as_an_earlier_release_fitted(dataset: Dataset, opener: Opener, stats: Stats) -> Dataset:
    """Say if the statistics predate a corrected reading. Those of stored arrays still get them."""
    if "description" in stats.origin or "layout" not in stats.origin:
        return dataset
    both = [(stats[name], field) for name, field in dataset.fields.items() if name in stats]
    fits = bool(both) and all(own.row_shape in (None, field.row_shape) for own, field in both)
    is_open = isinstance(dataset.facts["layout"], Question)
    is_as_stored = stats.origin["layout"] == "plain" and (is_open or (dataset.layout.inferred and not fits))
    is_whole = not any(source.episodes for source in stats.sources) and not stats.selection.get("horizon")
    marks = [source.fingerprint and source.fingerprint.digest for source in dataset.sources]
    lengths = stats.episodes.get("length")
    differs = any(own.rows != field.rows for own, field in both) or (
        lengths and lengths.rows != len(dataset.episodes)
    )
    is_outdated = is_as_stored or (
        differs and is_whole and marks == [one.fingerprint for one in stats.sources]
    )
    if is_outdated and (corrected := notable_facts(dataset)):
        log.warning(
            "%s was fitted by an earlier release, which read %s otherwise. %s. Fit it again.",
            stats.label,
            dataset.name,
            "; ".join(corrected),
        )
    if not is_as_stored:
        return dataset
    dataset.close()
    return opener(Description({"layout": "plain"}))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which a million new handles would set off again and again for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # This makes them old, or the next collection would visit them all.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def with_kind_for_row_axes(field: Field, row_axes: int) -> Field:
    """Return the field as a numeric one if it only looks like images before `row_axes` is applied.

    Keypoints shaped (episode, step, 21, 3) are an example.
    """
    if field.kind != "image" or row_axes == 1:
        return field
    spec = field.arrays[0].spec._replace(shape=(1, *field.row_shape[row_axes - 1 :]), dtype=field.dtype)
    return field if is_image(field.name, spec) else replace(field, kind="numeric")
