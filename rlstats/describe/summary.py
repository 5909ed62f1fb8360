"""Say in plain words what was decided about a dataset, and warn of what is odd in its fields."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.description import FINAL_OBSERVATION, SHUFFLED, Fact, Facts, Key, Question, name_of
from rlstats.datasets.names import column_names
from rlstats.describe.purposes import rate_of
from rlstats.describe.terminations import describe_endings
from rlstats.errors import RlstatsError, log, some
from rlstats.storage.columns import specs_of

_WORDING = {
    "layout": "The layout is {}",
    "episode_pattern": "Paths follow the pattern {}",
    "episode_ends": "Episodes end by the rule {}",
    ("episode_ends", "none"): "No rule cuts the episodes further",
    ("episode_ends", SHUFFLED): "The transitions are shuffled, so there are no episodes",
    "padding": "Padding is left out by the rule {}",
    ("padding", "none"): "There is no padding",
    ("last_row", "step"): "The last row of each episode's actions is a real step",
    ("last_row", FINAL_OBSERVATION): "The last row of each episode is its final observation, and no step",
    "terminations": "A step terminates by the rule {}",
    ("terminations", "none"): "No step terminates",
    "time_limit": "A step that ends at the time limit ({}) does not terminate",
    ("time_limit", "none"): "None of the terminations is a time limit",
    ("offset", "1"): "{field} is stored one row late",
    "channel_order": "The colours of {field} are in the order {}",
    "fps": "There are {} steps a second",
}


def all_facts(dataset: Dataset) -> Facts:
    facts, said = dict(dataset.facts), dataset.sources[0].said
    if not any(isinstance(fact, Question) and fact.spoils_rows for fact in facts.values()):
        facts |= _endings(dataset)
    if fps := said.answers.get("fps"):
        facts["fps"] = Fact(fps)
    elif fps := rate_of(dataset, 0):
        facts["fps"] = Fact(fps, "the dataset's metadata says so")
    for name, field in dataset.fields.items():
        if field.per_step:
            role = field.signal if field.signal in ("terminal", "timeout") else field.role.replace("_", "-")
            because = "" if said.about(name, "role") else field.remark or "by its name and rows"
            facts[name, "role"] = Fact(role, because)
            with contextlib.suppress(RlstatsError):  # Datasets whose names differ have none in common.
                if not said.about(name, "columns") and (names := column_names(dataset, field).names):
                    facts[name, "columns"] = Fact(list(names), "the dataset's metadata names them")
    return facts


def _endings(dataset: Dataset) -> Facts:
    try:
        found = describe_endings(dataset)
    except RlstatsError:
        if any("time_limit" in source.said.answers for source in dataset.sources):
            raise
        return {}  # The flags are damaged, which `check` reports.
    _, terminations, limit = max(found, key=lambda one: Question in map(type, one))
    if isinstance(terminations, Question) or terminations.answer == "none":
        return {"terminations": terminations}
    return {"terminations": terminations, "time_limit": limit}


def in_words(key: Key, fact: Fact) -> str | None:
    """Return a sentence without its full stop, or None for a fact that the table of fields shows."""
    name = name_of(key)
    wording = _WORDING.get((name, str(fact.answer))) or _WORDING.get(name)
    because = f"since {fact.because}" if fact.because else "as stated"
    return f"{wording.format(fact.answer, field=key[0])}, {because}" if wording else None


def warn_about(dataset: Dataset, fields: Sequence[Field]) -> None:
    for field in dataset.fields.values():
        if field.problem and (field.kind == "other" or field.optional) and not field.is_uneven_metadata:
            if field not in fields:  # With `--group-by dataset` it is fitted for each dataset alone.
                log.warning("passed over %s", field.problem)
        elif field.per_step and field.dtype.kind in "cVO" and field.arrays[0].spec.content == "values":
            cause = f"its type, {field.dtype}, is not one of plain numbers"
            log.warning("passed over %s of %s: %s", field.name, dataset.name, cause)
    warn_about_storage(dataset, fields)
    for field in fields:
        if field.per_step and dataset.has_episodes:
            _warn_about_lengths(dataset, field)
    tell_how_it_is_read(dataset)
    seen: dict[object, object] = {}
    for source in dataset.sources:
        content = source.fingerprint.digest if source.fingerprint else source.location
        if (earlier := seen.setdefault(content, source.location)) != source.location:
            log.warning("%s looks like a copy of %s; both are counted", source.location, earlier)


def warn_about_storage(dataset: Dataset, fields: Sequence[Field]) -> None:
    for field in fields:
        for caution in sorted({spec.caution or "" for spec in specs_of(field.arrays)} - {""}):
            log.warning("%s: %s: %s", dataset.name, field.name, caution)


def notable_facts(dataset: Dataset) -> list[str]:
    """Return a sentence for each finding that changes the plain reading of the arrays."""
    facts = [(key, fact) for key, fact in dataset.facts.items() if isinstance(fact, Fact)]
    return [str(in_words(key, fact)) for key, fact in facts if fact.is_notable and fact.because]


def tell_how_it_is_read(dataset: Dataset) -> None:
    remarks = [text for source in dataset.sources for text in source.remarks]
    if isinstance(question := dataset.facts["episode_ends"], Question) and dataset.with_role("action"):
        remarks.append(f"{question.doubt}, so it has no known episodes. See `rlstats inspect`")
    for text in dict.fromkeys([*notable_facts(dataset), *remarks]):
        log.info("%s: %s.", dataset.name, text)


def _warn_about_lengths(dataset: Dataset, field: Field) -> None:
    due = dataset.due_rows(field)
    odd = np.flatnonzero(field.lengths != due)
    if len(odd):
        cases = [
            f"{_name(dataset, field.parts[i])} has {field.lengths[i]:,} rows, not {due[i]:,}" for i in odd[:3]
        ]
        more = f", and {len(odd) - 3:,} more" if len(odd) > 3 else ""
        log.warning("%s: %s%s. Every stored row is counted.", field.name, "; ".join(cases), more)
    if len(field.parts) < len(dataset.part_names):
        lacking = np.setdiff1d(np.arange(len(dataset.part_names)), field.parts)
        log.warning("%s is missing from %s", field.name, some((_name(dataset, part) for part in lacking), 3))


def _name(dataset: Dataset, part: int) -> str:
    path, name = dataset.sources[dataset.part_sources[part]].location, dataset.part_names[part]
    return f"{name} of {path}" if name else str(path)


def remarks_about(fields: Iterable[Field]) -> Iterator[str]:
    remarks: dict[str, list[str]] = {}
    for field in fields:
        if remark := field.remark or _remark_on_rows(field):
            remarks.setdefault(remark, []).append(field.name)
    return (f"{some(names, 4)}: {remark}" for remark, names in remarks.items())


def _remark_on_rows(field: Field) -> str | None:
    if field.per_step:
        return "has one more row in each episode: its final observation" if field.final_rows else None
    return "has no row for each step, so it is not fitted" if field.kind == "numeric" else None
