"""What a model sees in place of stored values. A fit, a check and a loader all make it in the same way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from rlstats.aliases import Floats, Json


class Derivation(Protocol):
    @property
    def inputs(self) -> Mapping[str, range]:
        """For each stored field that it reads, the offsets from the step that is drawn."""

    def record(self) -> Json:
        """Plain JSON, which statistics carry. Equal records mean equal values."""

    def __call__(self, windows: Mapping[str, NDArray[Any]]) -> dict[str, Floats]:
        """Each window is shaped (batch, offsets, ...). The result names the fields that it replaces."""
