"""Description files: where they lie, what goes into them, and whether they still fit their data."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rlstats.aliases import Json
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import (
    FORMAT,
    SHAPE,
    STATED,
    SUFFIX,
    VERSION,
    Description,
    Fact,
    Facts,
    Key,
    Question,
    as_json,
    commands_for,
    name_of,
    path_of,
    read_description,
)
from rlstats.errors import RlstatsError, some
from rlstats.files.location import Location

# These decide which rows there are, so a change in them makes other data of a dataset.
STRUCTURE = ("layout", "episode_pattern", "episode_ends", "padding", "last_row", "offset")
_MOST_WEB_BYTES = 1 << 20


def file_beside(dataset: Location) -> Location:
    named = dataset if dataset.name not in ("", "..") else dataset.absolute()
    return named.parent.child(named.name + SUFFIX)


def descriptions_beside(
    datasets: Sequence[Location], below: Sequence[Sequence[Location]]
) -> dict[Location, Description]:
    """Return the nearest description of each file that has one: its own, or that of a folder above it."""
    load = functools.cache(read_description)

    @functools.cache
    def at_or_above(place: Location) -> Location | None:
        if not place.absolute().name:
            return None
        if _exists(file_beside(place)):
            return file_beside(place)
        return at_or_above(place.absolute().parent) if place.local else None

    found = {}
    for named, files in zip(datasets, below, strict=True):
        outer, inner = at_or_above(named), {file for file in files if file.name.endswith(SUFFIX)}
        for file in files if outer or inner else ():
            own = next((one for one in map(file_beside, _between(file, named)) if one in inner), outer)
            # What was shown about a folder or a file need not hold for another choice of files.
            is_of_this = len(datasets) == 1 and own == file_beside(named)
            if own:
                found[file] = load(own) if is_of_this else replace(load(own), expected={})
    return found


def _between(file: Location, named: Location) -> Iterator[Location]:
    while file.path_below(named):
        yield file
        file = file.parent


def _exists(file: Location) -> bool:
    """Return whether a description file is there. A web server may answer any path, so it has to show one."""
    if file.has_address:
        with contextlib.suppress(PermissionError):
            state = file.stat()
            if state and str(file).startswith("http"):
                return state.size <= _MOST_WEB_BYTES and FORMAT.encode() in file.read_bytes()
            return state is not None
    return False


def refuse_if_outdated(dataset: Dataset) -> None:
    said = dataset.sources[0].said
    for key, expected in said.expected.items():
        if name_of(key) == SHAPE:
            field = dataset.fields.get(key[0])
            found: Any = field and list(field.row_shape)
        else:
            found = dataset.answer(key) if name_of(key) in STRUCTURE else None
        if found != expected and (found is not None or name_of(key) == SHAPE):
            now = f"the data now shows {found}" if found is not None else "the data has no such field now"
            (command,) = commands_for([{}], dataset.arguments, dataset.said)
            raise RlstatsError(
                f"{said.file} no longer fits {dataset.name}: its {path_of(key)} is {expected}, but {now}. If "
                f"the data has changed on purpose, describe it again, which keeps your answers:\n  {command}"
            )


def document(dataset: Dataset, facts: Facts) -> Json:
    """Return the content of a description file: what is stated, what the data showed, and what is open."""
    stated = {key: Fact(answer, STATED) for key, answer in dataset.sources[0].said.answers.items()}
    # What a pattern states about several fields is written once, under that pattern.
    known = {key: fact for key, fact in facts.items() if isinstance(fact, Fact) and fact.because} | stated
    questions = {key: one for key, one in facts.items() if isinstance(one, Question)}
    values: dict[Key, Any] = {key: None for key in facts if key in known or key in questions}
    values |= {key: fact.answer for key, fact in known.items()}
    values |= {(name, SHAPE): list(one.row_shape) for name, one in dataset.fields.items() if one.per_step}
    return {
        "format": FORMAT,
        "version": VERSION,
        **as_json(values),
        "evidence": {path_of(key): [fact.answer, fact.because] for key, fact in known.items()},
        "open": {path_of(key): one.doubt for key, one in questions.items()},
    }


def stated_alone(said: Description) -> Json:
    """Return a description file without evidence, for one of several datasets named together."""
    return {"format": FORMAT, "version": VERSION, **as_json(said.answers)}


def shown_about(dataset: Dataset, source: int) -> Description:
    """Return what a source's values showed about its rows, which a normalized copy may show no more."""
    facts = {**dataset.sources[source].guess.facts}
    facts |= {key: fact for key, fact in dataset.facts.items() if name_of(key) in ("last_row", "offset")}
    shown = {
        key: fact.answer
        for key, fact in facts.items()
        if isinstance(fact, Fact) and fact.because and (fact.is_notable or name_of(key) == "offset")
    }
    if shown.get("layout") not in ("episode-axis", "environment-axis"):  # The others are known by names.
        shown.pop("layout", None)
    return Description(shown)


def structure_of(dataset: Dataset) -> Json:
    """Return the answers that decide which rows there are, as statistics and indices record them."""
    answers = {key: dataset.answer(key) for key in dataset.facts if name_of(key) in STRUCTURE}
    return as_json({key: answer for key, answer in answers.items() if answer is not None})


@contextlib.contextmanager
def naming_the_description(said: Description, location: Location) -> Iterator[None]:
    """Name the description file in any error, since the user may have forgotten that it is in effect."""
    try:
        yield
    except RlstatsError as error:
        if not said.answers or said.file in str(error):  # Without a file, its name is empty.
            raise
        stated = some(map(path_of, said.answers))
        raise RlstatsError(
            f"{error}\n  {location} is read as {said.file} says, which states {stated}. If that no longer "
            "fits, correct or delete the file."
        ) from None
