"""What is known about a dataset: what a user states, what the data shows, and what is still open.

docs/reference/descriptions.md explains each key. Whatever is not stated is left to `rlstats.describe`.
"""

from __future__ import annotations

import functools
import math
import os
import re
import reprlib
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rlstats.aliases import Json, PathLike
from rlstats.errors import RlstatsError, UsageError, suggest
from rlstats.files.location import Location
from rlstats.files.places import read_json
from rlstats.formats.jsonfile import check_header
from rlstats.selectors import as_list, matches

FORMAT, VERSION, SUFFIX = "rlstats-description", 1, ".rlstats.json"
STEP, FINAL_OBSERVATION = "step", "final-observation"
SHUFFLED, BEFORE_LAST = "shuffled", "before-last"
UNMARKED = "nothing marks where episodes end"
ROLES = (
    *("observation", "next-observation", "action", "reward"),
    *("terminal", "timeout", "flag", "info", "metadata"),
)
Key = str | tuple[str, str]
"""The name of a fact about the whole dataset, or a pattern of fields and the name of a fact about them."""
ByField = Mapping[str, Any] | Iterable[str] | None
"""From patterns of fields to values, or texts of the form `PATTERN=VALUE`."""
DescriptionSource = PathLike | Mapping[str, Any] | None
"""A description file, or its content."""


class _Kind(NamedTuple):
    """The values that a fact takes."""

    wanted: str
    holds: Callable[[Any], object]
    from_text: Callable[[str], Any] = str
    keyword: str = ""
    flag: str = ""


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _one_of(*words: str) -> _Kind:
    return _Kind(f"{', '.join(words[:-1])} or {words[-1]}", lambda value: value in words)


def _number(text: str) -> Any:
    return int(text) if re.fullmatch("-?[0-9]{1,18}", text) else text


_PADDING = r"none|zeros|leading|constant|repeats|value:-?[0-9.]+(e[-+]?[0-9]+)?|(lengths|mask|after):.+"
_TEXT = _Kind("text", _is_text)
_OF_THE_DATASET = {
    "layout": _TEXT,
    "episode_pattern": _TEXT,
    "episode_ends": _TEXT,
    "padding": _Kind(
        "none, zeros, leading, constant, repeats, value:NUMBER, lengths:FIELD, mask:FIELD or after:FIELD",
        lambda value: _is_text(value) and re.fullmatch(_PADDING, value),
    ),
    "last_row": _one_of(STEP, FINAL_OBSERVATION),
    "terminations": _TEXT,
    "time_limit": _Kind(
        "a positive number of steps, the name of a flag, or none",
        lambda value: _is_text(value) or (type(value) is int and value > 0),
        _number,
    ),
    "fps": _Kind("a positive number", lambda value: type(value) in (int, float) and 0 < value < math.inf),
}
_OF_A_FIELD = {
    "role": _one_of(*ROLES)._replace(from_text=lambda text: text.replace("_", "-"), keyword="roles"),
    "offset": _Kind("0 or 1", lambda value: type(value) is int and value in (0, 1), _number, "offsets"),
    "columns": _Kind(
        "a list of different names",
        lambda value: isinstance(value, list) and all(map(_is_text, value)) and len({*value}) == len(value),
        lambda text: [name.strip() for name in text.split(",")],
        "column_names",
        "column-names",
    ),
    "channel_order": _one_of("rgb", "bgr")._replace(keyword="channel_order"),
    "absent_chunks": _one_of("lost", "fill")._replace(keyword="absent_chunks"),
}
SHAPE, STATED = "shape", "you said so"
_FLAGS_OF_EVERY_COMMAND = ("layout", "episode_ends", "episode_pattern")


@dataclass(frozen=True)
class Description:
    answers: Mapping[Key, Any] = field(default_factory=dict)
    """What is stated. Of several patterns that match a field, the last counts."""
    expected: Mapping[Key, Any] = field(default_factory=dict)
    """What the data showed when the file was saved. Data that now shows otherwise is refused."""
    file: str = ""
    """Where it was read from, for messages."""
    is_named: bool = False
    """Whether the user named that file, so that no other is looked for."""

    @classmethod
    def of(
        cls,
        layout: str | None = None,
        episode_ends: str | None = None,
        episode_pattern: str | None = None,
        roles: ByField = None,
        description: DescriptionSource | Description = None,
        **more: Any,
    ) -> Description:
        """Check the keywords of a public function. They take precedence over the `description`."""
        given: Json = {"layout": layout, "episode_ends": episode_ends, "episode_pattern": episode_pattern}
        given |= {"roles": roles} | more
        of_fields = {kind.keyword: name for name, kind in _OF_A_FIELD.items()}
        answers: dict[Key, Any] = {}
        for keyword, value in given.items():
            if name := of_fields.get(keyword):
                answers |= {(pattern, name): own for pattern, own in _pairs(value, name)}
            elif value is not None and not (isinstance(value, str) and not value):
                answers[keyword] = value
        said = cls(_checked(answers, lambda key, cause: UsageError(f"{flag_of(key)} {cause}")))
        return said if description is None else said.over(_loaded(description))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Description:
        """Take the options of a fit's `selection` or an index's `reading`, and pass over the rest."""
        layout, ends, pattern = map(record.get, _FLAGS_OF_EVERY_COMMAND)
        roles = record.get("roles")
        roles = roles.split("\n") if isinstance(roles, str) else roles
        return cls.of(layout, ends, pattern, roles, record.get("description"))

    def record(self) -> Json:
        """Return the options as `from_record` takes them."""
        flags = {key: self.answers[key] for key in _FLAGS_OF_EVERY_COMMAND if key in self.answers}
        flags |= {"roles": "\n".join(map("=".join, self.roles))} if self.roles else {}
        rest = {k: v for k, v in self.answers.items() if k not in flags and name_of(k) != "role"}
        return flags | ({"description": as_json(rest)} if rest else {})

    def over(self, other: Description) -> Description:
        """Return both as one, in which these answers take precedence."""
        if not (other.answers or other.file):
            return self
        if not (self.answers or self.file):
            return other
        ways_to_arrange = {"layout", "episode_pattern"}
        replaced = {*self.answers, *(ways_to_arrange if ways_to_arrange & self.answers.keys() else ())}
        answers = {key: value for key, value in other.answers.items() if key not in replaced}
        answers |= self.answers
        # Another answer can change what the data shows about the rest.
        expected = next(
            (one.expected for one in (self, other) if one.expected and one.answers == answers), {}
        )
        file, is_named = (self.file, self.is_named) if self.file else (other.file, other.is_named)
        return Description(answers, expected, file, is_named)

    def only(self, *names: str) -> Description:
        return Description({key: value for key, value in self.answers.items() if name_of(key) in names})

    def about(self, field_name: str, name: str) -> Any:
        """Return what is stated about a field, or None."""
        found = (value for pattern, value in reversed(self.by_pattern(name)) if matches(field_name, pattern))
        return next(found, None)

    def by_pattern(self, name: str) -> tuple[tuple[str, Any], ...]:
        return tuple((k[0], v) for k, v in self.answers.items() if isinstance(k, tuple) and k[1] == name)

    @functools.cached_property
    def roles(self) -> tuple[tuple[str, str], ...]:
        return self.by_pattern("role")

    @property
    def layout(self) -> str | None:
        return self.answers.get("layout")

    @property
    def episode_pattern(self) -> str | None:
        return self.answers.get("episode_pattern")

    @property
    def episode_ends(self) -> str | None:
        rule = self.answers.get("episode_ends")
        return None if rule == BEFORE_LAST else rule

    @property
    def last_row(self) -> str | None:
        is_before_last = self.answers.get("episode_ends") == BEFORE_LAST
        return FINAL_OBSERVATION if is_before_last else self.answers.get("last_row")


def name_of(key: Key) -> str:
    return key if isinstance(key, str) else key[1]


def path_of(key: Key) -> str:
    """Return where a key lies in the file, as in `fields.rewards.offset`."""
    return key if isinstance(key, str) else f"fields.{key[0]}.{key[1]}"


def flag_of(key: Key) -> str:
    return "--" + (_kind(key).flag or name_of(key).replace("_", "-"))


def _kind(key: Key) -> _Kind:
    return _OF_THE_DATASET[key] if isinstance(key, str) else _OF_A_FIELD[key[1]]


def as_flags(answers: Mapping[Key, Any]) -> str:
    """Return the options of `rlstats inspect` that state these answers."""
    words = []
    for key, value in answers.items():
        text = ",".join(value) if isinstance(value, list) else str(value)
        words += [flag_of(key), text if isinstance(key, str) else f"{key[0]}={text}"]
    return shlex.join(words)


def as_keywords(answers: Mapping[Key, Any]) -> str:
    """Return the keywords of `rlstats.open` that state these answers."""
    keywords: dict[str, Any] = {}
    for key, value in answers.items():
        if isinstance(key, str):
            keywords[key] = value
        else:
            keywords.setdefault(_kind(key).keyword, {})[key[0]] = value
    return ", ".join(f"{keyword}={value!r}" for keyword, value in keywords.items())


def as_json(answers: Mapping[Key, Any]) -> Json:
    document: Json = {key: value for key, value in answers.items() if isinstance(key, str)}
    for key, value in answers.items():
        if isinstance(key, tuple):
            document.setdefault("fields", {}).setdefault(key[0], {})[key[1]] = value
    return document


def _pairs(value: ByField, name: str) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(str(pattern), own) for pattern, own in value.items()]
    pairs = [word.rpartition("=")[::2] for word in as_list(value)]
    for pattern, own in pairs:
        if not pattern:
            raise UsageError(f"{flag_of(('', name))} takes FIELD=VALUE, not {own!r}.")
    return pairs


def _checked(answers: Mapping[Key, Any], error: Callable[[Key, str], RlstatsError]) -> dict[Key, Any]:
    checked = {}
    for key, given in answers.items():
        kind, plain = _kind(key), given.tolist() if hasattr(given, "tolist") else given
        value = list(plain) if isinstance(plain, tuple) else plain
        checked[key] = value = kind.from_text(value) if isinstance(value, str) else value
        if not kind.holds(value):
            hint = f" {suggest(str(value), ROLES)}" if name_of(key) == "role" else ""
            raise error(key, f"takes {kind.wanted}, not {reprlib.repr(given)}.{hint}")
    return checked


def _loaded(source: PathLike | Mapping[str, Any] | Description) -> Description:
    if isinstance(source, Description):
        return source
    if isinstance(source, Mapping):
        return from_json(source, "the description")
    return replace(read_description(source), is_named=True)


def read_description(path: PathLike | Location) -> Description:
    document = read_json(path)
    check_header(document, str(path), FORMAT, VERSION)
    return replace(from_json(document, str(path)), file=str(path))


def from_json(document: Mapping[str, Any], label: str) -> Description:
    """Read a description. A value counts as stated unless `evidence` has it from the data, or it is null."""

    def mistake(path: str, cause: str) -> RlstatsError:
        return RlstatsError(
            f"{label}: the key {path} {cause} Correct it, or delete it to let rlstats decide."
        )

    def section(path: str, content: Any, known: Iterable[str] = ()) -> Json:
        if not isinstance(content, Mapping):
            raise mistake(path, f"takes keys and values in braces, not {reprlib.repr(content)}.")
        for name in content.keys() - {*known} if known else ():
            raise mistake(f"{path}.{name}".lstrip("."), f"is unknown. {suggest(name, known)}")
        return {name: value for name, value in content.items() if value is not None}

    top = section("", document, [*_OF_THE_DATASET, "fields", "evidence", "open", "format", "version"])
    values: dict[Key, Any] = {key: top[key] for key in _OF_THE_DATASET if key in top}
    shapes: dict[Key, Any] = {}
    for pattern, entry in section("fields", top.get("fields", {})).items():
        for name, value in section(f"fields.{pattern}", entry, [*_OF_A_FIELD, SHAPE]).items():
            (shapes if name == SHAPE else values)[pattern, name] = value
    values = _checked(values, lambda key, cause: mistake(path_of(key), cause))
    evidence = section("evidence", top.get("evidence", {}))
    saved = {key: evidence.get(path_of(key)) for key in values}
    unedited = {
        key: entry[1]
        for key, entry in saved.items()
        if isinstance(entry, list) and entry[:-1] == [values[key]]
    }
    shown = {key: values[key] for key, because in unedited.items() if because != STATED}
    answers = {key: value for key, value in values.items() if key not in shown}
    # An edit can change what the data shows about the rest.
    return Description(answers, (shown if len(unedited) == len(values) else {}) | shapes)


Choice = Mapping[Any, Any]
"""One way to settle a question: a mapping from the keys of facts to their answers."""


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
    if not all(argument.has_address for argument in arguments):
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
