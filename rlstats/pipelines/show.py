"""The steps of `rlstats show` that print nothing: choosing fields, and writing their picture."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, UsageError, log
from rlstats.formats import picture
from rlstats.formats.stats import Stats, as_stats, input_paths
from rlstats.selectors import Patterns, matching_names
from rlstats.storage.guard import GuardedOutput


def load_fields(path: PathLike, keys: Patterns, exclude: Patterns, group: str | None = None) -> Stats:
    stats = as_stats(path).group(group)
    known = dict.fromkeys(name for one in (stats, *stats.groups.values()) for name in one)
    named, excluded = (set(matching_names(known, patterns, stats.label)) for patterns in (keys, exclude))
    kept = (named or set(known)) - excluded

    def narrowed(one: Stats) -> Stats:
        return replace(one, fields={name: field for name, field in one.items() if name in kept})

    return replace(narrowed(stats), groups={name: narrowed(one) for name, one in stats.groups.items()})


def write_picture(stats: Stats, output: PathLike, *, source: PathLike, force: bool) -> None:
    kind = Path(output).suffix.lower().lstrip(".")
    if kind not in picture.FORMATS:
        raise UsageError(f"--plot writes a .png or .svg file, not {output}.")
    if not stats:
        raise RlstatsError(f"no field of {stats.label} is left to draw. Exclude fewer, or pick a --group.")
    target = GuardedOutput(output, [source, *input_paths(stats)], force, picture.is_own)
    target.check()
    if len(stats) > picture.MAX_FIELDS:
        log.warning(
            "only the first %d of %d fields are drawn. Choose with -k.", picture.MAX_FIELDS, len(stats)
        )
    target.write(picture.draw(list(stats.values())[: picture.MAX_FIELDS], kind))
