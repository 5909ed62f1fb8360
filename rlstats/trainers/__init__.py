"""Other tools' statistics files: one module each, with `write(export)` and, for JSON, `read(document)`."""

from importlib import import_module
from types import ModuleType

from rlstats.errors import UsageError, suggest

READABLE = ("lerobot", "openpi", "groot", "openvla", "octo", "robomimic", "d3rlpy")
WRITABLE = (*READABLE, "act", "npz", "csv")


def trainer_format(name: str) -> ModuleType:
    if name not in WRITABLE:
        raise UsageError(f"there is no format {name!r}. {suggest(str(name), WRITABLE)}")
    return import_module(f"{__name__}.{name}")
