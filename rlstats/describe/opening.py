"""Open files or stores as one dataset."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Episodes
from rlstats.datasets.field import Field
from rlstats.datasets.normalized import target_of
from rlstats.datasets.reading import Reading
from rlstats.describe import layouts
from rlstats.describe.arrangement import arranged
from rlstats.describe.boundaries import parse_rule
from rlstats.describe.casting import assumptions_about
from rlstats.describe.fields import build_fields
from rlstats.describe.layouts.episode_axis import EPISODE_AXIS
from rlstats.describe.layouts.rlds import BEFORE_LAST
from rlstats.describe.layouts.step_files import STEP_FILES
from rlstats.describe.survey import PartSurvey, Survey, SurveyOptions, survey
from rlstats.errors import RlstatsError, some
from rlstats.files.location import Location
from rlstats.files.places import Paths, locate_datasets
from rlstats.formats.stats import Stats
from rlstats.pairing import mismatch
from rlstats.parallel.job import Job
from rlstats.selectors import matching_names


def open_dataset(
    datasets: Paths,
    job: Job | None = None,
    reading: Reading | None = None,
    *,
    fingerprints: bool = True,
) -> Dataset:
    """Every rank of the job must call this. Each gets the whole dataset."""
    reading = reading or Reading()
    if reading.layout or reading.episode_pattern:
        layouts.named(reading.layout or "numbered", reading.episode_pattern)
    if reading.episode_ends:
        parse_rule(reading.episode_ends)
    with collector_paused():
        return assemble(
            survey(locate_datasets(datasets), SurveyOptions(reading, fingerprints), job or Job()), reading
        )


def assemble(surveys: Sequence[Survey], reading: Reading) -> Dataset:
    seen: dict[object, Location] = {}
    for source, parts, _ in surveys:
        if not any(part.arrays and (part.steps or source.layout == "plain") for part in parts):
            raise RlstatsError(
                f"{source.location} holds no episodes (read as the {source.layout} layout). Check the "
                "file, or name its layout with --layout."
            )
        identity = source.fingerprint.stamp if source.fingerprint else source.location.resolved()
        earlier = seen.setdefault(identity, source.location)
        if earlier is not source.location and earlier.is_same(source.location):
            raise RlstatsError(
                f"{source.location} is {earlier} again, and would count twice. Name it once.",
            )
    surveys = arranged(surveys, reading)
    first = surveys[0].source
    for source, _, _ in surveys:
        if source.layout != first.layout:
            raise RlstatsError(
                f"{source.location} has the {source.layout} layout, but {first.location} has the "
                f"{first.layout} layout. Treat them separately, or read all in one way with --layout."
            )
    return _dataset(surveys, reading)


def _dataset(surveys: Sequence[Survey], reading: Reading) -> Dataset:
    sources, parts = [found.source for found in surveys], [part for found in surveys for part in found.parts]
    layout = layouts.named(sources[0].layout, sources[0].guess.pattern)
    steps = np.array([part.steps for part in parts], np.int64)
    rules = sorted({part.rule for part in parts if part.rule})
    dataset = Dataset(
        sources,
        layout,
        [part.name for part in parts],
        np.repeat(np.arange(len(surveys)), [len(found.parts) for found in surveys]),
        steps,
        _episodes(parts, steps),
        some(rules) or layout.boundary,
        layout.stepped or bool(rules),
        layout in (EPISODE_AXIS, STEP_FILES) or reading.episode_ends == BEFORE_LAST,
    )
    dataset.fields = build_fields(layout, parts, dataset.part_episodes, reading.roles, dataset.store_of_part)
    matching_names(dataset.fields, [pattern for pattern, _ in reading.roles], dataset.name)
    if (
        layout.numbered_by in dataset.fields
        and len(parts) == 1
        and dataset.boundary == f"ids:{layout.numbered_by}"
    ):
        numbers = _owners_numbers(dataset, dataset.fields[str(layout.numbered_by)])
        dataset.episodes = replace(dataset.episodes, numbers=numbers)
    about_files = [one for source in sources for one in source.guess.assumptions]
    dataset.assumptions = list(dict.fromkeys([*about_files, *assumptions_about(dataset.fields.values())]))
    return dataset


def _owners_numbers(dataset: Dataset, field: Field) -> Ints:
    def numbers(rows: Ints) -> list[int]:
        return [int(dataset.store(0).read(field.arrays[0], row, row + 1).item()) for row in rows.tolist()]

    if numbers(dataset.episodes.start[[0, -1]]) == [0, len(dataset.episodes) - 1]:
        return dataset.episodes.numbers
    own = np.array(numbers(dataset.episodes.start))
    return own if np.all(np.diff(own, prepend=-1) > 0) else dataset.episodes.numbers


def _episodes(parts: Sequence[PartSurvey], steps: Ints) -> Episodes:
    counts = np.array([1 if part.ends is None else len(part.ends) for part in parts], np.int64)
    part = np.repeat(np.arange(len(parts)), counts)
    stop, finished = steps[part], np.ones(len(part), bool)
    for last, found in zip(np.cumsum(counts).tolist(), parts, strict=True):
        if found.ends is not None and len(found.ends):
            stop[last - len(found.ends) : last], finished[last - 1] = found.ends, found.finished
    start = np.where(np.diff(part, prepend=-1) > 0, 0, np.roll(stop, 1))
    return Episodes(part, start, stop - start, finished, np.arange(len(part)))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A million new handles would set off one full collection after another, and none is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def open_as_fitted(opener: Callable[[Reading], Dataset], given: Reading, stats: Stats | None) -> Dataset:
    """Read a dataset as the fit read its own, where that suits: statistics also serve data of other
    layouts.
    """
    if stats is None:
        return opener(given)
    fitted, layout = Reading.from_record(stats.selection), stats.origin.get("layout")
    said = given.layout or given.episode_pattern
    inherited = replace(
        given,
        layout=given.layout if said else fitted.layout,
        episode_pattern=given.episode_pattern if said else fitted.episode_pattern,
        episode_ends=given.episode_ends or fitted.episode_ends,
        roles=fitted.roles + given.roles,
        row_axes=stats.selection.get("row_axes", 1),
    )
    # A fit may have taken the arrays as they are stored, as the first release always did.
    as_stored = [replace(inherited, layout=layout)] if layout in ("plain", "d4rl") and not said else []
    opened: list[tuple[int, Dataset]] = []
    failures = {}
    for reading in dict.fromkeys([inherited, given, *as_stored]):
        if opened and (
            opened[-1][0] == len(stats) or (reading in as_stored and not opened[-1][1].layout.inferred)
        ):
            break
        try:
            dataset = opener(reading)
        except RlstatsError as error:
            failures[reading] = error
            continue
        unfit = [mismatch(stats, target_of(field)) for name, field in dataset.fields.items() if name in stats]
        opened.append((sum(not one or one.kind != "shape" for one in unfit), dataset))
    if not opened:
        raise failures[given]
    return max(opened, key=lambda pair: pair[0])[1]
