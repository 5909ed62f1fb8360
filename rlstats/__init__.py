"""Streaming statistics, normalization and prioritized sampling for offline RL and robot datasets.

The names in `__all__` are the public API. They load on first use, which keeps `import rlstats` instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

_HOMES = {
    "Dataset": "rlstats.episodes",
    "Deployment": "rlstats.deployment",
    "EwmaStats": "rlstats.online.ewma",
    "FieldStats": "rlstats.stats.field",
    "Goals": "rlstats.loader.request",
    "Loader": "rlstats.pipelines.load",
    "Normalizer": "rlstats.stats.normalizer",
    "ObservationFilter": "rlstats.online.filters",
    "PrioritizedReplayBuffer": "rlstats.sampling.buffer",
    "PriorityIndex": "rlstats.index.priority_index",
    "RlstatsError": "rlstats.errors",
    "RunningStats": "rlstats.online.running",
    "Stats": "rlstats.formats.stats",
    "apply": "rlstats.pipelines.apply",
    "build_index": "rlstats.index.build",
    "check": "rlstats.pipelines.check",
    "copy": "rlstats.pipelines.copy",
    "export_stats": "rlstats.pipelines.stats_files",
    "fit": "rlstats.pipelines.fit",
    "import_stats": "rlstats.pipelines.stats_files",
    "inspect": "rlstats.pipelines.inspect",
    "load_into": "rlstats.online.environments",
    "merge": "rlstats.pipelines.stats_files",
    "mix": "rlstats.loader.mixture",
    "open": "rlstats.episodes",
    "report": "rlstats.pipelines.report",
    "resize_frame": "rlstats.images",
}

__all__ = [
    "Dataset",
    "Deployment",
    "EwmaStats",
    "FieldStats",
    "Goals",
    "Loader",
    "Normalizer",
    "ObservationFilter",
    "PrioritizedReplayBuffer",
    "PriorityIndex",
    "RlstatsError",
    "RunningStats",
    "Stats",
    "apply",
    "build_index",
    "check",
    "copy",
    "export_stats",
    "fit",
    "import_stats",
    "inspect",
    "load_into",
    "merge",
    "mix",
    "open",
    "report",
    "resize_frame",
]

if TYPE_CHECKING:
    from rlstats.deployment import Deployment
    from rlstats.episodes import Dataset, open
    from rlstats.errors import RlstatsError
    from rlstats.formats.stats import Stats
    from rlstats.images import resize_frame
    from rlstats.index.build import build_index
    from rlstats.index.priority_index import PriorityIndex
    from rlstats.loader.mixture import mix
    from rlstats.loader.request import Goals
    from rlstats.online.environments import load_into
    from rlstats.online.ewma import EwmaStats
    from rlstats.online.filters import ObservationFilter
    from rlstats.online.running import RunningStats
    from rlstats.pipelines.apply import apply
    from rlstats.pipelines.check import check
    from rlstats.pipelines.copy import copy
    from rlstats.pipelines.fit import fit
    from rlstats.pipelines.inspect import inspect
    from rlstats.pipelines.load import Loader
    from rlstats.pipelines.report import report
    from rlstats.pipelines.stats_files import export_stats, import_stats, merge
    from rlstats.sampling.buffer import PrioritizedReplayBuffer
    from rlstats.stats.field import FieldStats
    from rlstats.stats.normalizer import Normalizer
else:

    def __getattr__(name):
        if name in ("torch", "gymnasium"):
            return import_module(f"rlstats.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rlstats' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
