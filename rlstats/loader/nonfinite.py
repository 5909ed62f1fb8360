"""Keep NaN and infinity out of batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Batch, Ints
from rlstats.errors import RlstatsError, UsageError
from rlstats.formats.stats import Stats


def allows_nonfinite(nonfinite: str | None, stats: Stats | None) -> bool:
    """As in `apply`, the default is what the statistics were fitted with."""
    if nonfinite not in (None, "error", "skip"):
        raise UsageError(f"nonfinite is 'error' or 'skip', not {nonfinite!r}.")
    return (nonfinite or (stats is not None and stats.selection.get("nonfinite"))) == "skip"


def nonfinite_rows(values: NDArray[Any]) -> Ints:
    """Return the positions along the first axis that hold NaN or infinity."""
    if values.dtype.kind not in "fc" or np.isfinite(values).all():
        return np.zeros(0, np.int64)
    return np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))


def refuse_nonfinite(batch: Batch, names: Iterable[str], describe: Callable[[int], str]) -> None:
    """`describe` says where a row of the batch comes from, given its position."""
    for name in names:
        if len(bad := nonfinite_rows(batch[name])):
            kind = "NaN" if np.isnan(batch[name][bad[0]]).any() else "infinity"
            raise RlstatsError(
                f"{describe(int(bad[0]))}: {name.strip(chr(0))} holds {kind}. Repair the data, leave that "
                "episode or field out, or pass nonfinite='skip' to let such values through."
            )
