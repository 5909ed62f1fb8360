"""What is known about a dataset. A fact is stated, shown by the data, or still an open question."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlstats.datasets.description import SUFFIX, Description, Key, as_flags, as_keywords
from rlstats.errors import RlstatsError
from rlstats.files.location import Location

Choice = Mapping[Any, Any]
"""By their keys, the answers that together settle a question in one way."""


class Fact(NamedTuple):
    answer: Any
    because: str = ""
    """The convention or the evidence, as a clause. Empty if the user stated the answer."""
    is_notable: bool = False
    """Whether commands say so, since it changes what a plain reading of the arrays would give."""


class Question(NamedTuple):
    doubt: str
    """Why the data does not tell, as a sentence without its full stop."""
    choices: Sequence[Choice] = ()
    """The likeliest first."""
    propose: Callable[[], Sequence[Choice]] | None = None
    """Finds likelier choices. That reads values, so it waits until the question is asked."""
    spoils_rows: bool = False
    """Whether even a mean depends on the answer."""

    def all_choices(self) -> list[Choice]:
        return [*(self.propose() if self.propose else ()), *self.choices]


Facts = dict[Key, Fact | Question]


class Guess(NamedTuple):
    """How one file or store is read."""

    layout: str
    pattern: str | None = None
    rule: str | None = None
    steps: int | None = None
    facts: Mapping[Key, Fact | Question] = {}
    lone_pattern: str | None = None
    """The pattern that its names fit as a single episode, which only other files can confirm."""

    def with_facts(self, facts: Mapping[Key, Fact | Question]) -> Guess:
        return self._replace(facts={**self.facts, **facts})


def commands_for(choices: Sequence[Choice], arguments: Sequence[Location], said: Description) -> list[str]:
    """Return one whole command for each choice. Each repeats the options that were `said`, to keep them."""
    given = [Description(choice).over(said).answers for choice in choices]
    if not all(argument.local or "://" in str(argument) for argument in arguments):
        return [f"rlstats.open(data, {as_keywords(answers)})" for answers in given]
    if said.is_named:
        keep = shlex.join(["--description", said.file, "-o", said.file])
    elif all(one.local and os.access(one.local.absolute().parent, os.W_OK) for one in arguments):
        keep = "--save"
    else:
        file = shlex.quote(arguments[0].name + SUFFIX)
        keep = f"-o {file}  # Then pass --description {file} to each command."
    command = shlex.join(["rlstats", "inspect", *map(str, arguments)])
    return [" ".join(filter(None, [command, as_flags(answers), keep])) for answers in given]


class OpenQuestion(RlstatsError):
    """Work has stopped, since it depends on a fact that the data does not settle."""
