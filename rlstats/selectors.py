"""How users name fields, episodes and columns. Every option of a kind takes the same spellings.

This module loads no NumPy, so that `--help` can load the presets.
"""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rlstats.errors import RlstatsError, UsageError, counted, suggest

Patterns = str | Iterable[str] | None
Numbers = str | int | slice | Iterable[int] | None
"""Text such as `0:100,120,-1`, a number, a slice, numbers, or one boolean for each item."""

_SPAN = re.compile(r"\s*(?:([-+]?[0-9]+)|([-+]?[0-9]+)?\s*:\s*([-+]?[0-9]+)?)\s*")
_MASK = re.compile(r"(.*) of ([0-9]+)")


class OutOfRange(IndexError):
    """A number lies outside the items. The caller, which knows what they are, turns this into a message."""


def as_list(patterns: Patterns) -> list[str]:
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    words: list[Any] = [] if patterns is None else list(patterns) if several else [patterns]
    if not all(isinstance(word, str) for word in words):
        raise UsageError(f"fields are named by text, or by a list of texts, not by {patterns!r}.")
    return words


def matches(name: str, pattern: str) -> bool:
    """Return whether a pattern is the name itself, a group that holds it, or a glob that fits it."""
    wanted = pattern.strip("/")
    return name in (pattern, wanted) or name.startswith(f"{wanted}/") or fnmatch.fnmatchcase(name, wanted)


def matching_names(names: Collection[str], patterns: Patterns, owner: object) -> list[str]:
    """Return the names that the patterns match. An exact name means only itself. No match is an error."""
    found: list[str] = []
    for pattern in as_list(patterns):
        wanted = pattern.strip("/")
        hits = [wanted] if wanted in names else [name for name in names if matches(name, pattern)]
        if not hits:
            raise RlstatsError(f"no field of {owner} matches {pattern!r}. {suggest(wanted, names)}")
        found += hits
    return list(dict.fromkeys(found))


def as_text(choice: Any, option: str, *, sorts: bool = False) -> str | None:
    """Return any `Numbers` as text that JSON can hold. A mask keeps its length, as in `0:3,5 of 10`.

    Numbers keep their order, which matters for the columns of a pose, unless this `sorts` them.
    """
    if choice is None or isinstance(choice, str):
        return choice
    if isinstance(choice, slice) and choice.step in (None, 1):
        return ":".join("" if end is None else str(end) for end in (choice.start, choice.stop))
    plain = choice.tolist() if hasattr(choice, "tolist") else choice
    items = [getattr(n, "item", lambda n=n: n)() for n in (plain if isinstance(plain, Iterable) else [plain])]
    kinds = set(map(type, items))
    if kinds == {bool} and isinstance(plain, Iterable):
        return f"{format_ranges(i for i, chosen in enumerate(items) if chosen) or '0:0'} of {len(items)}"
    if kinds == {int}:
        is_a_set = sorts or isinstance(plain, set | frozenset)
        return _in_runs(sorted(set(items), key=lambda n: (n < 0, n)) if is_a_set else items)
    if kinds == {str}:
        return ",".join(items)
    raise UsageError(
        f"{option} takes one or more whole numbers, a boolean for each, or text such as '0:6,7', not "
        f"{str(choice)[:60]}."
    )


def format_ranges(numbers: Iterable[int]) -> str:
    """Return numbers as ascending ranges, such as `0:3,7`, which `parse_ranges` reads."""
    return _in_runs(sorted(set(map(int, numbers))))


def _in_runs(numbers: Iterable[int]) -> str:
    """Join the numbers that count up by one. A negative one stays alone, since `-2:0` would be empty."""
    by_run = itertools.groupby(enumerate(numbers), lambda pair: (pair[1] - pair[0], min(pair[1], 0)))
    runs = ([n for _, n in run] for _, run in by_run)
    return ",".join(f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else f"{run[0]}" for run in runs)


def parse_ranges(text: str, count: int, option: str = "--episodes") -> list[range]:
    """Read text such as `0:100,120`, or raise `OutOfRange`. Ends are exclusive, and -1 is the last item."""
    if mask := _MASK.fullmatch(text):
        if int(mask[2]) != count:
            raise UsageError(f"{option} has {mask[2]} booleans for {count:,} items. Give one for each.")
        text = mask[1]
    spans = []
    for word in text.split(","):
        match = _SPAN.fullmatch(word)
        if not match:
            raise UsageError(f"{option} takes numbers and ranges such as 0:100,120, not {text!r}.")
        first = int(match[1] or match[2] or 0)
        stop = (first + 1 or count) if match[1] else int(match[3] or count)
        if match[3] and 0 <= stop < first:
            raise UsageError(f"{option} takes ascending ranges such as 0:100,120, not {text!r}.")
        # A slice would shorten itself to fit, and hide the mistake.
        if not -count <= first < count:
            raise OutOfRange(first)
        if not -count <= stop <= count:
            raise OutOfRange(stop - (stop > 0))
        spans.append(range(count)[first:stop])
    return spans


def select_columns(
    choice: Any,
    width: int,
    owner: str,
    option: str = "--columns",
    *,
    names: Sequence[str] | None = None,
    groups: Mapping[str, Sequence[int]] | None = None,
) -> list[int]:
    """Return the columns chosen by number, range, name, glob or group, as ordered. `!` leaves one out."""
    if isinstance(choice, slice) and choice.step not in (None, 1):
        choice = range(width)[choice]
    own, named = names or (), groups or {}
    text, known = as_text(choice, option) or "", [*own, *named]

    def columns_of(word: str) -> list[int]:
        if _SPAN.fullmatch(word) or _MASK.fullmatch(word) or not known:
            return [column for span in parse_ranges(word, width, option) for column in span]
        found = [i for i, name in enumerate(own) if name == word] or list(named.get(word, ()))
        found = found or [i for i, name in enumerate(own) if fnmatch.fnmatchcase(name.lower(), word.lower())]
        if not found:
            raise RlstatsError(f"{option}: no column of {owner!r} is named {word!r}. {suggest(word, known)}")
        return found

    words = [text] if text in known or _MASK.fullmatch(text) else [word.strip() for word in text.split(",")]
    if not known and any(re.search("[A-Za-z*]", word) for word in words) and not _MASK.fullmatch(text):
        raise UsageError(
            f"the columns of {owner!r} have no names, so {option} cannot take {text!r}. Give numbers from 0, "
            "as in 0:6,8, or name the columns with `rlstats inspect --column-names --save`."
        )
    try:
        taken = [columns_of(word) for word in words if word[:1] != "!"] or [list(range(width))]
        left_out = {column for word in words if word[:1] == "!" for column in columns_of(word[1:])}
    except OutOfRange:
        raise RlstatsError(
            f"{option} {text} does not fit {owner!r}, which has {counted(width, 'column')}. Columns "
            f"count from 0."
            + " To select for one field only, write --columns PATTERN=COLUMNS."
            * (option == "--columns")
        ) from None
    columns = [column for column in dict.fromkeys(itertools.chain(*taken)) if column not in left_out]
    if not columns or not all(taken):
        raise UsageError(
            f"{option} {text} selects no column of {owner!r}. Ranges end before their second number."
        )
    return columns


def without_version(path: str) -> str:
    """Cut the version off a path. TFDS keeps a dataset in NAME/1.0.0, but it is known by NAME."""
    return re.sub(r"/\d+\.\d+\.\d+/?$", "", path)
