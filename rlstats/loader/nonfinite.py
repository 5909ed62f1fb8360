"""Keep NaN and infinity out of batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.errors import RlstatsError, UsageError
from rlstats.formats.stats import Stats


def allows_nonfinite(nonfinite: str | None, stats: Stats | None) -> bool:
    """Return whether batches may hold NaN. As in `apply`, the default is the option of the fit."""
    if nonfinite not in (None, "error", "skip"):
        raise UsageError(f"nonfinite is 'error' or 'skip', not {nonfinite!r}.")
    return (nonfinite or (stats is not None and stats.selection.get("nonfinite"))) == "skip"


def nonfinite_rows(values: NDArray[Any]) -> Ints:
    """Return the positions along the first axis that hold NaN or infinity."""
    if values.dtype.kind not in "fc" or np.isfinite(values).all():
        return np.zeros(0, np.int64)
    return np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))


def refuse_nonfinite(name: str, values: NDArray[Any], describe: Callable[[int], str]) -> None:
    """Raise if an array of a batch holds NaN or infinity. `describe` says where one of its rows is from."""
    if len(bad := nonfinite_rows(values)):
        kind = "NaN" if np.isnan(values[bad[0]]).any() else "infinity"
        raise RlstatsError(
            f"{describe(int(bad[0]))}: {name.strip(chr(0))} holds {kind}. Repair the data, leave that "
            "episode or field out, or pass nonfinite='skip' to let such values through."
        )
