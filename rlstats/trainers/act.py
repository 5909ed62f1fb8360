"""ACT's dataset_stats.pkl: a pickled dict of float32 means and floored stds. It is written, never read."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from rlstats.aliases import Floats
from rlstats.stats.normalizer import narrowed
from rlstats.trainers.export import Export, vector

OPTIONS = ("actions",)


class _PortableArray:
    """Unpickles as `numpy.array(list)`. NumPy 2's own pickles name modules that ACT's NumPy 1 lacks."""

    def __init__(self, values: Floats, name: str) -> None:
        self.values = narrowed(values, np.dtype(np.float32), name).tolist()

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self.values, "float32")


def write(export: Export) -> bytes:
    fields = export.slots({"action": "action", "qpos": "observation"})
    document = {}
    for name, normalizer in export.normalizers(fields, dict.fromkeys(fields, "act")).items():
        vector(fields[name], "mean")
        for key, values in zip(
            ("mean", "std"), export.shift_and_scale(normalizer, fields[name]), strict=True
        ):
            document[f"{name}_{key}"] = _PortableArray(values, name)
    return pickle.dumps(document, protocol=4)
