"""Types that every layer speaks of."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]
Shape = tuple[int, ...]
Batch = dict[str, NDArray[Any]]
Json = dict[str, Any]
PathLike = str | os.PathLike[str]
