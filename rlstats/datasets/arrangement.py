"""What only all the files of a dataset together can tell: that they are steps, or episodes, or disagree."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlstats.datasets.assumptions import Assumption
from rlstats.datasets.boundaries import close_episodes, marked_ends
from rlstats.datasets.evidence import flag_rule
from rlstats.datasets.layouts import GENERIC
from rlstats.datasets.layouts.base import Layout
from rlstats.datasets.layouts.episode_axis import EPISODE_AXIS, unfold
from rlstats.datasets.layouts.flat import FLAT, PLAIN
from rlstats.datasets.layouts.rlds import BEFORE_LAST, FIRST_ROWS, RLDS
from rlstats.datasets.layouts.step_files import STEP_FILES, File, are_episodes, are_steps, stack
from rlstats.datasets.reading import Reading
from rlstats.datasets.survey import PartSurvey, Survey, fields_of
from rlstats.datasets.views import Cropped, ViewStore
from rlstats.errors import RlstatsError, UsageError
from rlstats.storage.base import Array, Store
from rlstats.storage.registry import open_store


def arranged(surveys: Sequence[Survey], reading: Reading) -> list[Survey]:
    """With one layout for all, and with views where the steps are not the stored rows."""
    kinds = {found.source.layout for found in surveys}
    if reading.episode_ends == BEFORE_LAST:
        return [_before_last(number, found) for number, found in enumerate(surveys)]
    if kinds == {EPISODE_AXIS.name}:
        return [_unfolded(number, found, reading) for number, found in enumerate(surveys)]
    if (
        kinds <= {*GENERIC, FLAT.name, STEP_FILES.name}
        and reading.layout in (None, STEP_FILES.name)
        and reading.row_axes == 1
    ):
        files = [(number, s.source.location, fields_of(s.parts[0])) for number, s in enumerate(surveys)]
        if reading.layout or are_steps(files, reading.roles):
            return _stacked(surveys, files, reading)
        if kinds == {PLAIN.name} and not reading.episode_ends and are_episodes(files, reading.roles):
            said = Assumption("each file is one episode, since its arrays agree in length")
            lengths = (
                min(a.spec.shape[0] for a in found.parts[0].arrays if a.spec.shape) for found in surveys
            )
            return [
                _as(found, FLAT, [found.parts[0]._replace(steps=steps)], said)
                for found, steps in zip(surveys, lengths, strict=True)
            ]
        if FLAT.name in kinds:
            surveys = [_as(found, FLAT, found.parts, *found.source.guess.assumptions) for found in surveys]
    for source, _, _ in surveys:
        for text, weight in source.guess.assumptions:
            if weight == "ambiguous" or (weight == "unclear" and reading.strict and not reading.keys):
                raise RlstatsError(f"{source.location}: {text}.")
    return list(surveys)


def _as(found: Survey, layout: Layout, parts: list[PartSurvey], *assumptions: Assumption) -> Survey:
    guess = found.source.guess._replace(layout=layout.name, assumptions=assumptions)
    return Survey(replace(found.source, layout=layout.name, guess=guess), parts, [])


def _unfolded(number: int, found: Survey, reading: Reading) -> Survey:
    (part,), source = found.parts, found.source
    with contextlib.closing(open_store(source.location, source.kind)) as store:
        arrays, ends, said = unfold(store, number, fields_of(part), reading.roles)
        part = PartSurvey("", part.fields, tuple(arrays), int(ends[-1]), ends=ends)
        return _as(
            found, EPISODE_AXIS, [_cut(ViewStore(lambda _: store, number), part, reading.episode_ends)], said
        )


def _stacked(surveys: Sequence[Survey], files: Sequence[File], reading: Reading) -> list[Survey]:
    """The steps of a dataset argument are one part, which its first file stands for."""
    said = Assumption(
        "each file is one step, since its arrays share no axis of time. --layout plain reads them as rows"
    )
    stores = functools.lru_cache(maxsize=1)(
        lambda n: open_store(surveys[n].source.location, surveys[n].source.kind)
    )
    parts, folders = {}, len({found.source.argument for found in surveys}) < len(surveys)
    for _, run in itertools.groupby(files, lambda file: surveys[file[0]].source.argument if folders else 0):
        own = list(run)
        views, ends = stack(own)
        part = PartSurvey("", tuple(views), tuple(views.values()), len(own), ends=ends)
        flags = flag_rule(views, reading.roles)
        parts[own[0][0]] = [
            _cut(
                ViewStore(stores, own[0][0]),
                part,
                reading.episode_ends or (None if flags == "none" else flags),
            )
        ]
    return [_as(found, STEP_FILES, parts.get(number, []), said) for number, found in enumerate(surveys)]


def _cut(store: Store, part: PartSurvey, rule: str | None) -> PartSurvey:
    """A rule adds ends to those of the structure."""
    if rule is None or part.ends is None:
        return part
    marked = np.union1d(part.ends, marked_ends(store, fields_of(part), rule, part.steps, range(part.steps)))
    return part._replace(rule=rule, ends=close_episodes(marked, rule, part.steps)[0])


def _before_last(number: int, found: Survey) -> Survey:
    """Each episode's last step becomes what RLDS defines it as: the final observation, and no transition."""
    if found.source.layout != RLDS.name:
        raise UsageError(
            f"--episode-ends {BEFORE_LAST} is for RLDS, which {found.source.location} is not. Leave it out."
        )
    shorter = functools.cache(
        lambda spec: spec._replace(shape=(spec.shape[0] - 1, *spec.shape[1:]), chunks=None)
    )

    def cropped(name: str, array: Array) -> Array:
        first, spec = FIRST_ROWS.get(name.partition("/")[0]), array.spec
        if first is None or spec.problem or not spec.shape[0]:
            return array
        return Array(array.path, shorter(spec), Cropped(number, array, first))

    parts = [
        part._replace(arrays=tuple(map(cropped, part.fields, part.arrays)), steps=max(part.steps - 1, 0))
        for part in found.parts
    ]
    return found._replace(parts=parts)
