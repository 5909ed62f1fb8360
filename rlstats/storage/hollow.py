"""Arrays that declare far more than they store. Scanning their fill value could take days."""

from __future__ import annotations

import math
from collections.abc import Callable

from rlstats.storage.base import Spec

_HUGE_BYTES, _HUGE_CHUNKS, _LEAST_STORED_SHARE = 64 << 30, 1 << 24, 1000


def refuse_unwritten(spec: Spec, pieces: int, count_stored: Callable[[int], int]) -> Spec:
    """Return `spec`, with a problem if the array is huge and hardly any of it is stored.

    Scanning its fill value could take days. Stored whole, it would have `pieces` chunks or files.
    `count_stored` may stop counting at the number that it is given.
    """
    is_huge = spec.nbytes > _HUGE_BYTES or (spec.nbytes and math.prod(spec.grid) > _HUGE_CHUNKS)
    if spec.problem or not is_huge:
        return spec
    enough = pieces // _LEAST_STORED_SHARE + 1
    stored = count_stored(enough)
    if stored >= enough:
        return spec
    amount = f"almost nothing is stored ({stored:,} of {pieces:,} chunks)" if stored else "nothing is stored"
    return spec._replace(
        problem=f"its shape is {spec.shape}, but {amount}. Resize it to the rows that were written, or leave "
        "it out with --exclude."
    )
