"""Run LeRobot's own loader and normalizer on DATASET/meta/stats.json and DATASET/batch.npz.

LeRobot imports video, hub and hardware libraries at the top of these modules, and some cannot be installed
beside our torch. Neither the loader nor the normalizer calls them, so absent ones get empty stand-ins. That
is why this runs in a process of its own.
"""

import importlib
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch

UNUSED = {"accelerate", "av", "datasets", "deepdiff", "einops", "huggingface_hub", "pandas", "safetensors"}
UNUSED |= {"serial", "torchvision"}


class StandIns:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in UNUSED else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __version__="0")

    def exec_module(self, module):
        pass


def main(folder):
    importlib.import_module("pyarrow.dataset")  # First, or it would take the stand-in for pandas.
    sys.meta_path.append(StandIns())
    from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
    from lerobot.datasets.compute_stats import aggregate_stats, compute_episode_stats
    from lerobot.datasets.utils import cast_stats_to_numpy, load_stats
    from lerobot.processor import NormalizerProcessorStep, TransitionKey

    stats = load_stats(folder)
    aggregate_stats([stats, stats])  # Its strictest check of shapes.
    batch = {key: torch.from_numpy(values) for key, values in np.load(folder / "batch.npz").items()}
    kinds = dict(zip(batch, (FeatureType.STATE, FeatureType.VISUAL, FeatureType.ACTION), strict=True))
    features = {key: PolicyFeature(kind, tuple(batch[key].shape[1:])) for key, kind in kinds.items()}
    action, results = batch.pop("action"), {}
    for mode in ("MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"):
        modes = dict.fromkeys(kinds.values(), NormalizationMode[mode])
        modes[FeatureType.VISUAL] = NormalizationMode.MEAN_STD
        step = NormalizerProcessorStep(features, modes, stats, dtype=torch.float64)
        result = step({TransitionKey.OBSERVATION: batch, TransitionKey.ACTION: action})
        outputs = result[TransitionKey.OBSERVATION] | {"action": result[TransitionKey.ACTION]}
        results |= {f"{mode} {key}": values.numpy() for key, values in outputs.items()}
    lines = (folder / "meta/episodes_stats.jsonl").read_text().splitlines()
    pooled = aggregate_stats([cast_stats_to_numpy(json.loads(line)["stats"]) for line in lines])
    results |= {f"pooled {key}": values for key, values in pooled["action"].items()}
    grid = compute_episode_stats({"grid": np.load(folder / "grid.npy")}, {"grid": {"dtype": "float64"}})
    results |= {f"grid {key}": values for key, values in grid["grid"].items()}
    np.savez(folder / "results.npz", **results)


main(Path(sys.argv[1]))
