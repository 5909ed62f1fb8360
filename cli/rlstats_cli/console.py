"""Everything that is printed. Results go to stdout; progress, warnings and errors go to stderr."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from rlstats import errors
from rlstats.errors import log
from rlstats.errors import printable as printable

UNKNOWN = "-"
_LEAST_PROSE, _MOST_PAIRS = 16, 40


@dataclass
class State:
    speaks: bool = True
    """False on every rank but the first."""
    launched: bool = False
    """Whether this runs under a launcher, whose terminals may be fake."""
    quiet: bool = False
    as_json: bool = False


state = State()


def is_terminal(stream: TextIO) -> bool:
    return not state.launched and stream.isatty() and os.environ.get("TERM") != "dumb"


def echo(text: str = "", *, stream: TextIO | None = None) -> None:
    """Print text as it is. Pass what comes from a file through `printable` first."""
    if state.speaks:
        _write(text, stream or sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def result(value: Any, plain: str | Callable[[Any], None], *, is_written: bool = True) -> None:
    """Print a command's result as JSON, or else as a sentence or by a function.

    `--quiet` leaves out the plain form of a result that is written to a file.
    """
    from rlstats.formats.jsonfile import dumps

    if state.as_json and hasattr(value, "to_json"):
        echo(value.to_json().rstrip())
    elif state.as_json:
        echo(dumps(value if isinstance(value, dict) else value.to_dict()))
    elif not (state.quiet and is_written):
        if isinstance(plain, str):
            echo(printable(plain))
        else:
            plain(value)


def error(message: str) -> None:
    # The library indents each further line of a message. Any other line break comes from a name.
    lines = errors.without_keywords(message).split("\n  ")
    text = "\n  ".join(printable(line, lines=message.startswith("rank ")) for line in lines)
    echo(f"{styled('error', '1;31', sys.stderr)}: {text}", stream=sys.stderr)


def styled(text: str, code: str, stream: TextIO | None = None) -> str:
    """Return the text in an ANSI style, if the stream is a terminal that wants colour."""
    wanted = is_terminal(stream or sys.stdout) and not os.environ.get("NO_COLOR")
    return f"\x1b[{code}m{text}\x1b[0m" if wanted else text


def width() -> int:
    return shutil.get_terminal_size((100, 24)).columns


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> None:
    """Print plain columns, which survive a pipe and never cut a name. `align` has a < or > for each."""
    lines = [list(header), *([printable(cell) for cell in row] for row in rows)]
    sizes = [max(map(len, column)) for column in zip(*lines, strict=True)]
    # On a terminal, a last column of prose is folded in its place.
    indent = sum(sizes[:-1]) + 2 * len(sizes[:-1])
    folds = sys.stdout.isatty() and width() - indent >= _LEAST_PROSE
    for row, line in enumerate(lines):
        if folds:
            parts = textwrap.wrap(line[-1], width() - indent, break_long_words=False, break_on_hyphens=False)
            line[-1] = ("\n" + " " * indent).join(parts)
        cells = zip(line, align.ljust(len(header), "<"), sizes, strict=True)
        text = "  ".join(f"{cell:{side}{size}}" for cell, side, size in cells).rstrip()
        echo(text if row else styled(text, "1"))


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def number(value: float | None, digits: int = 4) -> str:
    """Write a number in `digits` + 3 characters where the exponent allows, so that tables stay narrow."""
    if value is None or math.isnan(value):
        return UNKNOWN
    if 10**digits - 0.5 <= abs(value) < 10 ** (digits + 2) - 0.5:
        return f"{value:.0f}"
    for kept in range(digits, 1, -1):
        plain = f"{value + 0.0:.{kept}g}"
        if "e" not in plain and len(plain) <= digits + 3:
            return plain
        if len(short := _scientific(value, kept)) <= digits + 3:
            return short
    return short


def _scientific(value: float, digits: int) -> str:
    mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"


def paragraph(text: str, first: str = "", rest: str = "  ") -> list[str]:
    """Return text as printable lines that fit the terminal. Names, paths and flags are never broken."""
    return textwrap.wrap(
        printable(text),
        min(width(), 100),
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def echo_paragraph(text: str, first: str = "", rest: str = "  ", style: str | None = None) -> None:
    for line in paragraph(text, first, rest):
        echo(styled(line, style) if style else line)


def echo_pairs(pairs: Mapping[str, str]) -> None:
    """Print each name with its text beside it, wrapped to the terminal."""
    shown = {printable(name): text for name, text in itertools.islice(pairs.items(), _MOST_PAIRS)}
    indent = min(max(map(len, shown), default=0), 36) + 2
    for name, text in shown.items():
        echo_paragraph(text, f"{name}  ".ljust(indent), " " * indent)
    if len(pairs) > _MOST_PAIRS:
        echo(f"and {len(pairs) - _MOST_PAIRS:,} more")


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno >= logging.ERROR:
            # The last words of a rank that has to abort the job.
            _write(f"error: {message}", sys.stderr)
            sys.stderr.flush()
        elif record.levelno >= logging.WARNING:
            echo(f"{styled('warning', '33', sys.stderr)}: {message}", stream=sys.stderr)
        elif not state.quiet:
            echo(message, stream=sys.stderr)


@contextlib.contextmanager
def attached(*, speaks: bool, launched: bool) -> Iterator[None]:
    """Print the library's notices, in the terms of the command line, while one command runs."""
    state.speaks, state.launched, state.quiet = speaks, launched, False
    handler, level = _Notices(), log.level
    errors.on_command_line = True
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        errors.on_command_line = False
        log.removeHandler(handler)
        log.setLevel(level)
