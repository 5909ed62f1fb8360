"""Plain arrays for any NumPy: np.clip((x - z["FIELD/shift"]) / z["FIELD/divisor"], *z["FIELD/clip"])."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from rlstats.stats.presets import DEFAULT_PRESET
from rlstats.trainers.export import Export, folded_shift

OPTIONS = ("actions",)


def write(export: Export) -> bytes:
    fields = export.renamed({name: name for name in export.stats})
    arrays: dict[str, Any] = {}
    for name, normalizer in export.normalizers(fields, dict.fromkeys(fields, DEFAULT_PRESET)).items():
        arrays[f"{name}/shift"] = folded_shift(normalizer)
        arrays[f"{name}/divisor"] = normalizer.divisor
        arrays[f"{name}/clip"] = np.array([normalizer.low, normalizer.high])
        if derivation := export.derivation(name):
            arrays[f"{name}/derived"] = np.array(derivation)
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()
