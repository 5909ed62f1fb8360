"""Everything that is printed. Results go to stdout; progress, warnings and errors go to stderr."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from rlstats.errors import log
from rlstats.errors import printable as printable

_LEAST_PROSE = 16


@dataclass
class State:
    speaks: bool = True
    """False on every rank but the first."""
    launched: bool = False
    """Under a launcher, whose terminals may be fake."""
    quiet: bool = False


state = State()


def is_terminal(stream: TextIO) -> bool:
    return not state.launched and stream.isatty() and os.environ.get("TERM") != "dumb"


def echo(text: str = "", *, stream: TextIO | None = None) -> None:
    """Print as it is. Pass what comes from a file through `printable` first."""
    if state.speaks:
        _write(text, stream or sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def echo_json(value: Any) -> None:
    from rlstats.formats.jsonfile import dumps

    echo(dumps(value))


def error(message: str) -> None:
    echo(
        f"{styled('error', '1;31', sys.stderr)}: {printable(message, lines=message.startswith('rank '))}",
        stream=sys.stderr,
    )


def styled(text: str, code: str, stream: TextIO | None = None) -> str:
    """With an ANSI style, on a terminal that wants colour."""
    wanted = is_terminal(stream or sys.stdout) and not os.environ.get("NO_COLOR")
    return f"\x1b[{code}m{text}\x1b[0m" if wanted else text


def width() -> int:
    return shutil.get_terminal_size((100, 24)).columns


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> None:
    """Plain columns, which survive a pipe and never cut a name. `align` has < or > for each column."""
    lines = [list(header), *([printable(cell) for cell in row] for row in rows)]
    sizes = [max(map(len, column)) for column in zip(*lines, strict=True)]
    # On a terminal, a last column of prose is folded in its place.
    indent = sum(sizes[:-1]) + 2 * len(sizes[:-1])
    folds = sys.stdout.isatty() and width() - indent >= _LEAST_PROSE
    for number, line in enumerate(lines):
        if folds and " " in line[-1]:
            parts = textwrap.wrap(line[-1], width() - indent, break_long_words=False, break_on_hyphens=False)
            line[-1] = ("\n" + " " * indent).join(parts)
        cells = zip(line, align.ljust(len(header), "<"), sizes, strict=True)
        text = "  ".join(f"{cell:{side}{size}}" for cell, side, size in cells).rstrip()
        echo(text if number else styled(text, "1"))


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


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
    state.speaks, state.launched, state.quiet = speaks, launched, False
    handler, level = _Notices(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
