"""What only all the files of a dataset together can tell: that they are steps, or episodes, or disagree."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.assumptions import Assumption
from rlstats.datasets.layout import Layout
from rlstats.datasets.reading import Reading
from rlstats.datasets.views import Cropped, ViewStore, is_view
from rlstats.describe.boundaries import close_episodes, marked_ends
from rlstats.describe.layouts import GENERIC
from rlstats.describe.layouts.episode_axis import EPISODE_AXIS, unfold
from rlstats.describe.layouts.flat import FLAT, PLAIN
from rlstats.describe.layouts.rlds import BEFORE_LAST, FIRST_ROWS, RLDS
from rlstats.describe.layouts.step_files import (
    STEP_FILES,
    File,
    are_steps,
    ends_by_numbering,
    is_one_step,
    stack,
    step_groups,
    steps_of_episodes,
)
from rlstats.describe.markers import flag_rule, rule_within
from rlstats.describe.roles import likely_role
from rlstats.describe.survey import PartSurvey, Survey, fields_of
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
    if reading.layout in (None, STEP_FILES.name) and reading.row_axes == 1:
        if _has_a_group_a_step(surveys[0], reading):
            return [_with_stacked_groups(number, found, reading) for number, found in enumerate(surveys)]
        if kinds <= {*GENERIC, FLAT.name, STEP_FILES.name}:
            surveys = _as_steps_or_episodes(surveys, kinds, reading)
    for source, _, _ in surveys:
        for assumption in source.guess.assumptions:
            if assumption.stops(reading):
                raise RlstatsError(f"{source.location}: {assumption.text}.")
    return list(surveys)


def _as_steps_or_episodes(surveys: Sequence[Survey], kinds: set[str], reading: Reading) -> Sequence[Survey]:
    files = [(number, s.source.location, fields_of(s.parts[0])) for number, s in enumerate(surveys)]
    if reading.layout or are_steps(files, reading.roles):
        return _stacked(surveys, files, reading)
    uncut = not reading.episode_ends and not any(found.parts[0].rule for found in surveys)
    if PLAIN.name in kinds and uncut and (steps := steps_of_episodes(files, reading.roles)):
        said = Assumption("each file is one episode, since its arrays agree in length")
        return [
            _as(found, FLAT, [found.parts[0]._replace(steps=count)], said)
            for found, count in zip(surveys, steps, strict=True)
        ]
    if FLAT.name in kinds:
        return [_as(found, FLAT, found.parts, *found.source.guess.assumptions) for found in surveys]
    if len(files) == 1 and kinds == {PLAIN.name} and _is_a_lone_step(files[0], reading):
        doubt = "its arrays share no axis of time. If the file is a single step, pass --layout step-files"
        return [_as(surveys[0], PLAIN, surveys[0].parts, Assumption(doubt, "doubt"))]
    return surveys


def _is_a_lone_step(file: File, reading: Reading) -> bool:
    roles = {likely_role(name, reading.roles) for name in file[2]}
    return {"observation", "action"} <= roles and is_one_step(file[2], reading.roles)


def _has_a_group_a_step(found: Survey, reading: Reading) -> bool:
    """Unless a key names an array of some step."""
    fields = fields_of(found.parts[0])
    steps = step_groups((0, found.source.location, fields))
    acts = bool(steps) and any(likely_role(name, reading.roles) == "action" for name in steps[0][2])
    return (
        acts and are_steps(steps, reading.roles) and not any(key.strip("/") in fields for key in reading.keys)
    )


def _with_stacked_groups(number: int, found: Survey, reading: Reading) -> Survey:
    source, parts = found.source, []
    with contextlib.closing(open_store(source.location, source.kind)) as store:
        for part in found.parts:
            steps = step_groups((number, source.location, fields_of(part)))
            if not steps:
                raise RlstatsError(
                    f"{source.location}: {part.name or 'it'} has no group for each step, as the first "
                    f"episode "
                    "has. Repair the file, or pass --layout plain."
                )
            views = ViewStore(lambda _: store, number)
            parts.append(_of_steps(views, part.name, steps, np.array([len(steps)]), reading))
    said = (
        "each numbered group is one step, since its arrays share no axis of time. --layout plain "
        "reads them as rows"
    )
    return _as(found, STEP_FILES, parts, Assumption(said))


def _of_steps(store: Store, name: str, steps: Sequence[File], ends: Ints, reading: Reading) -> PartSurvey:
    views = stack(steps)
    part = PartSurvey(name, tuple(views), tuple(views.values()), len(steps), ends=ends)
    flags = flag_rule(views, reading.roles)
    return _cut(store, part, reading.episode_ends or (None if flags == "none" else flags))


def _as(found: Survey, layout: Layout, parts: list[PartSurvey], *assumptions: Assumption) -> Survey:
    guess = found.source.guess._replace(layout=layout.name, assumptions=assumptions)
    return Survey(found.source._replace(layout=layout.name, guess=guess), parts, [])


def _unfolded(number: int, found: Survey, reading: Reading) -> Survey:
    (part,), source = found.parts, found.source
    with contextlib.closing(open_store(source.location, source.kind)) as store:
        arrays, ends, said = unfold(store, number, fields_of(part), reading.roles)
        part = PartSurvey("", part.fields, tuple(arrays), int(ends[-1]), ends=ends)
        views = ViewStore(lambda _: store, number)
        part = (
            _cut(views, part, reading.episode_ends)
            if reading.episode_ends
            else _cut_logs(views, part, reading)
        )
    return _as(found, EPISODE_AXIS, [part], said)


def _cut_logs(store: Store, part: PartSurvey, reading: Reading) -> PartSurvey:
    """The first axis may count environments, each with a run of episodes."""
    have_finals = any(is_view(array) and array.spec.shape[0] > part.steps for array in part.arrays)
    rule = None if have_finals else rule_within(store, fields_of(part), reading.roles)
    cut = _cut(store, part, rule)
    assert cut.ends is not None and part.ends is not None
    return cut if len(cut.ends) > len(part.ends) else part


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
        first = own[0][0]
        parts[first] = [_of_steps(ViewStore(stores, first), "", own, ends_by_numbering(own), reading)]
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
