"""All the facts of a dataset, those too that commands work out only when they need them, in plain words."""

from __future__ import annotations

import contextlib
import json

from rlstats.datasets.column_names import column_names, stored_info
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import FINAL_OBSERVATION, SHUFFLED, Key, name_of
from rlstats.datasets.facts import Fact, Facts, Question
from rlstats.describe.terminations import describe_endings
from rlstats.errors import RlstatsError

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
    ("time_limit", "none"): "All of those are true terminations",
    ("offset", 1): "{field} is stored one row late",
    "channel_order": "The colours of {field} are in the order {}",
    "fps": "There are {} steps a second",
}


def all_facts(dataset: Dataset) -> Facts:
    facts, stated = dict(dataset.facts), dataset.sources[0].said.answers
    if not any(isinstance(fact, Question) and fact.spoils_rows for fact in facts.values()):
        with contextlib.suppress(_Unreadable):
            facts |= _endings(dataset)
    if fps := stated.get("fps"):
        facts["fps"] = Fact(fps)
    elif fps := _stored_rate(dataset):
        facts["fps"] = Fact(fps, "the dataset's metadata says so")
    for name, field in dataset.fields.items():
        if field.per_step:
            role = field.signal if field.signal in ("terminal", "timeout") else field.role.replace("_", "-")
            is_stated = dataset.sources[0].said.about(name, "role")
            facts[name, "role"] = Fact(role, "" if is_stated else field.remark or "by its name and rows")
            with contextlib.suppress(RlstatsError):  # Datasets whose names differ have none in common.
                if (name, "columns") not in stated and (names := column_names(dataset, field).names):
                    facts[name, "columns"] = Fact(list(names), "the dataset's metadata names them")
    return facts


class _Unreadable(Exception):
    """The flags are damaged, which `check` reports."""


def _endings(dataset: Dataset) -> Facts:
    try:
        found = describe_endings(dataset)
    except RlstatsError:
        if any("time_limit" in source.said.answers for source in dataset.sources):
            raise
        raise _Unreadable from None
    _, terminations, limit = max(found, key=lambda one: Question in map(type, one))
    if isinstance(terminations, Question) or terminations.answer == "none":
        return {"terminations": terminations}
    return {"terminations": terminations, "time_limit": limit}


def _stored_rate(dataset: Dataset) -> float | None:
    """LeRobot records it, and robomimic has it among the arguments of its environment."""
    store, rate = dataset.store(0), None
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if dataset.layout.name == "robomimic":
            rate = json.loads(store.attributes("data")["env_args"])["env_kwargs"]["control_freq"]
        elif dataset.layout.name == "lerobot":
            rate = stored_info(store)["fps"]
    return rate if isinstance(rate, int | float) and 0 < rate < float("inf") else None


def in_words(key: Key, fact: Fact) -> str | None:
    """Return a sentence without its full stop, or None for a fact that the table of fields shows."""
    name = name_of(key)
    is_simple = isinstance(fact.answer, str | int)
    wording = (is_simple and _WORDING.get((name, fact.answer))) or _WORDING.get(name)
    because = f"since {fact.because}" if fact.because else "as you said"
    return f"{wording.format(fact.answer, field=key[0])}, {because}" if wording else None
