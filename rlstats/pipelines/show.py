"""The steps of `rlstats show` that print nothing: choosing fields, and writing their picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, UsageError, log, suggest
from rlstats.files.staging import check_target, write_file
from rlstats.formats import picture
from rlstats.formats.stats import Stats, as_stats
from rlstats.stats.presets import matches


def load_fields(path: PathLike, keys: Sequence[str], exclude: Sequence[str]) -> Stats:
    stats = as_stats(path)

    def matched(patterns: Sequence[str]) -> set[str]:
        found = {pattern: {name for name in stats if matches(name, pattern)} for pattern in patterns}
        for pattern, names in found.items():
            if not names:
                raise RlstatsError(
                    f"no field of {stats.label} matches {pattern!r}. {suggest(pattern, stats)}"
                )
        return set().union(*found.values())

    kept = (matched(keys) or set(stats)) - matched(exclude)
    return replace(stats, fields={name: field for name, field in stats.items() if name in kept})


def write_picture(stats: Stats, output: PathLike, *, source: PathLike, force: bool) -> None:
    kind = Path(output).suffix.lower().lstrip(".")
    if kind not in picture.FORMATS:
        raise UsageError(f"--plot writes a .png or .svg file, not {output}.")
    if not stats:
        raise RlstatsError(f"no field of {stats.label} is left to draw. Exclude fewer.")
    inputs = [source, *(record.path for record in stats.sources)]
    check_target(output, force=force, inputs=inputs)
    if len(stats) > picture.MAX_FIELDS:
        log.warning(
            "only the first %d of %d fields are drawn. Choose with -k.", picture.MAX_FIELDS, len(stats)
        )
    write_file(
        output, picture.draw(list(stats.values())[: picture.MAX_FIELDS], kind), force=force, inputs=inputs
    )
