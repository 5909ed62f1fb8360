"""Arrays that declare far more than they store. Scanning their fill value could take days."""

from __future__ import annotations

import math
from collections.abc import Callable

from rlstats.storage.base import Spec

_MOST_BYTES, _MOST_CHUNKS, _LEAST_SHARE = 64 << 30, 1 << 24, 1000


def refuse_hollow(spec: Spec, pieces: int, count_stored: Callable[[int], int]) -> Spec:
    """It would take `pieces` chunks or files. `count_stored` may stop counting at the number it is given."""
    if (
        spec.problem
        or not spec.nbytes
        or (spec.nbytes <= _MOST_BYTES and math.prod(spec.grid) <= _MOST_CHUNKS)
    ):
        return spec
    enough = pieces // _LEAST_SHARE + 1
    stored = count_stored(enough)
    if stored >= enough:
        return spec
    amount = f"almost nothing is stored ({stored:,} of {pieces:,} chunks)" if stored else "nothing is stored"
    return spec._replace(
        problem=f"its shape is {spec.shape}, but {amount}. Resize it to the rows that were written, or leave "
        "it out with --exclude."
    )
