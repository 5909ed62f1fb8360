"""Show progress as a bar on a terminal, and as plain lines in a log."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from rlstats_cli import console

R = TypeVar("R")
# Drawing starts late, so that a short job does not wait for rich to load.
_BAR_AFTER_SECONDS = 0.25
_LINE_EVERY_SECONDS = 10.0


def with_progress(function: Callable[..., R], **options: Any) -> R:
    """Call a function of the library, and show its progress."""
    if console.state.quiet or not console.state.speaks:
        return function(**options)
    if not console.is_terminal(sys.stderr):
        return function(progress=_Lines(), **options)
    with contextlib.closing(_Bar()) as bar:
        return function(progress=bar, **options)


class _Lines:
    def __init__(self) -> None:
        self._began: float | None = None
        self._spoke = 0.0

    def __call__(self, phase: str, done: int, total: int) -> None:
        now = time.monotonic()
        if self._began is None:
            self._began, self._spoke = now, now - _LINE_EVERY_SECONDS + 2
        seconds = max(now - self._began, 1e-6)
        rate = f"{size_text(done / seconds)}/s"
        if done >= total:
            self._began, text = None, f"{size_text(total)} in {seconds:.1f} s ({rate})"
        elif now - self._spoke >= _LINE_EVERY_SECONDS:
            left = f", {(total - done) * seconds / done:,.0f} s left" if done else ""
            self._spoke, text = now, f"{done / total:.0%} of {size_text(total)}, {rate}{left}"
        else:
            return
        console.echo(f"{console.printable(phase)}: {text}", stream=sys.stderr)


class _Bar:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._display: Any = None
        self._task: Any = None

    def __call__(self, phase: str, done: int, total: int) -> None:
        if self._display is None:
            if time.monotonic() - self._began < _BAR_AFTER_SECONDS:
                return
            self._display = _start_display()
        if self._task is None:
            self._task = self._display.add_task(console.printable(phase), total=total, completed=done)
        self._display.update(self._task, completed=done)
        if done >= total:
            self._display.remove_task(self._task)
            self._task = None

    def close(self) -> None:
        if self._display:
            self._display.stop()


def _start_display() -> Any:
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    display.start()
    return display


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
