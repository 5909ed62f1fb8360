"""Streaming statistics, normalization and prioritized sampling for offline RL and robot datasets.

The names in `__all__` are the public API. They load on first use, which keeps `import rlstats` instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "FieldStats": "stats.field",
    "Normalizer": "stats.normalizer",
    "RlstatsError": "errors",
    "Stats": "formats.stats",
}

__all__ = [
    "FieldStats",
    "Normalizer",
    "RlstatsError",
    "Stats",
]

if TYPE_CHECKING:
    from rlstats.errors import RlstatsError
    from rlstats.formats.stats import Stats
    from rlstats.stats.field import FieldStats
    from rlstats.stats.normalizer import Normalizer
else:

    def __getattr__(name):
        if name in ("torch", "gymnasium"):
            return import_module(f"rlstats.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rlstats' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"rlstats.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
