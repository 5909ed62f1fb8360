"""Open what can be opened. A file that will not is a finding, and no reason to leave the others unchecked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Description
from rlstats.describe.opening import assemble, open_as_fitted, open_dataset, with_row_axes
from rlstats.describe.survey import Candidate, Survey, SurveyOptions, list_candidates, survey, without_linked
from rlstats.diagnosis.report import FAULT, Finding, Place
from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.formats.stats import Stats
from rlstats.parallel.job import Job
from rlstats.storage.discovery import kind_of

T = TypeVar("T")
R = TypeVar("R")


class _SurveyError(RlstatsError):
    """Raised on every rank at the same point, so that all can carry on together."""


class _UnanimousJob(Job):
    """An error that only one rank meets would end the whole team. Here errors travel as results."""

    def map(self, phase: str, costs: Ints, work: Callable[[int], R], **options: Any) -> list[R]:
        return _unless_failed(super().map(phase, costs, lambda i: _attempt(work, i), **options))

    def map_in_processes(self, work: Callable[[T], R], items: Sequence[T], least_each: int) -> list[R]:
        return _unless_failed(super().map_in_processes(functools.partial(_attempt, work), items, least_each))


def _attempt(work: Callable[[Any], Any], item: Any) -> Any:
    try:
        return work(item)
    except RlstatsError as error:
        return _SurveyError(str(error))


def _unless_failed(results: list[Any]) -> list[Any]:
    for result in results:
        if isinstance(result, _SurveyError):
            raise result
    return results


class _Outcome(NamedTuple):
    surveys: list[Survey]
    finding: Finding | None = None


def open_despite_damage(
    paths: Sequence[Location],
    job: Job,
    options: SurveyOptions,
    stats: Stats | None,
    row_axes: int,
    whole: bool,
) -> tuple[Dataset, list[Finding]]:
    """`whole` gives up at the first damage, for a caller that needs episodes to keep their numbers."""
    findings: dict[Dataset, list[Finding]] = {}

    def opener(fallback: Description) -> Dataset:
        dataset, findings[dataset] = _open(paths, job, options._replace(fallback=fallback), whole)
        return dataset

    dataset = open_as_fitted(lambda fallback: with_row_axes(opener, fallback, row_axes), stats)
    return dataset, findings[dataset]


def _open(
    paths: Sequence[Location], job: Job, options: SurveyOptions, whole: bool
) -> tuple[Dataset, list[Finding]]:
    try:
        careful = _UnanimousJob(job.team, job.workers, job.memory)
        return open_dataset(paths, careful, options.said, options.fallback, wanted=options.wanted), []
    except _SurveyError as error:
        first = RlstatsError(str(error))
    if whole:
        raise first
    listed = list_candidates(paths, options.said, job)
    outcomes = job.map_in_processes(functools.partial(_survey_alone, options), listed, 200)
    surveys = without_linked([found for outcome in outcomes for found in outcome.surveys], set(paths))
    if not surveys:
        raise first
    return assemble(paths, surveys, options), [outcome.finding for outcome in outcomes if outcome.finding]


def _survey_alone(options: SurveyOptions, candidate: Candidate) -> _Outcome:
    path, argument, was_named, _ = candidate

    def under(said: Description) -> list[Survey]:
        own = options._replace(said=said)
        surveys = survey([path], own, Job()) if kind_of(path, required=was_named) else []
        if surveys:
            assemble([path], surveys, own).close()
        return [one._replace(source=one.source._replace(argument=argument)) for one in surveys]

    try:
        return _Outcome(under(options.said))
    except RlstatsError as error:
        cause, place = str(error), (Place(str(path)),)
    if options.said.episode_ends is None:
        without_ends = _attempt(under, Description({"episode_ends": "none"}).over(options.said))
        if not isinstance(without_ends, _SurveyError):
            remedy = "Until then the file counts as one episode, and next observations are not compared."
            return _Outcome(without_ends, Finding(FAULT, "episode-ends", None, cause, remedy, places=place))
    remedy = "The other files were checked, and their episodes numbered, without it."
    return _Outcome([], Finding(FAULT, "unreadable-file", None, cause, remedy, places=place))
