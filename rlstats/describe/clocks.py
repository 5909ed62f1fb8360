"""Which fields are named like a clock. Only their values can show that they are one."""

from __future__ import annotations

import math

from rlstats.datasets.dataset import Field
from rlstats.describe.conventions import hints_in


def may_be_clock(field: Field) -> bool:
    """Return whether a field has one number a step, under a name such as `timestamp` or `frame_index`."""
    is_scalar = math.prod(field.row_shape) == 1 and field.role in ("info", "observation")
    return is_scalar and bool(hints_in(field.name) & {"bookkeeping", "clock"})
