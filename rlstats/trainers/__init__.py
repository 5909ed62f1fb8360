"""Other tools' statistics files. The command line lists their names here, without importing NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlstats.errors import UsageError, suggest

if TYPE_CHECKING:
    from rlstats.trainers.formats import TrainerFormat

READABLE = ("lerobot", "openpi", "groot", "openvla", "octo", "robomimic", "d3rlpy")
WRITABLE = (*READABLE, "act", "npz", "csv")


def trainer_format(name: str) -> TrainerFormat:
    from rlstats.trainers.formats import FORMATS

    if name not in WRITABLE:
        raise UsageError(f"there is no format {name!r}. {suggest(str(name), WRITABLE)}")
    return FORMATS[name]
