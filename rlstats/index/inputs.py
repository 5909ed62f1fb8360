"""A user's .npy file of scores, rows or priorities."""

from __future__ import annotations

import math
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, io_errors
from rlstats.files.documents import refuse_lfs_pointer
from rlstats.files.fingerprints import stamp
from rlstats.files.local import OpenFile, read_exactly
from rlstats.files.places import local_path, locate

_REMEDY = "Save one number a row with np.save."


class NumberFile:
    """One number a row, read in runs. It is not mapped, since a map of a file that is cut short kills."""

    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path)
        with io_errors(f"read {path}"), self.path.open("rb") as file:
            self._stamp = stamp([locate(path)])
            refuse_lfs_pointer(file.read(64), path)
            file.seek(0)
            try:
                formats = np.lib.format
                is_first = formats.read_magic(file) == (1, 0)
                read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
                shape, _, self.dtype = read_header(file)
            except (RecursionError, SyntaxError, TokenError, TypeError, ValueError):
                raise RlstatsError(f"{path} is not a .npy file. {_REMEDY}") from None
            self._offset, self._length, self._file = file.tell(), math.prod(shape), OpenFile(self.path)
            if self.dtype.kind not in "biuf" or math.prod(shape[1:]) != 1 or self._length < 0:
                raise RlstatsError(f"{path} holds {self.dtype} of shape {shape}. {_REMEDY}")
            if self.path.stat().st_size < self._offset + self._length * self.dtype.itemsize:
                raise RlstatsError(f"{path} is truncated. Copy or save it again.")

    def __len__(self) -> int:
        return self._length

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        values = np.empty((self._length if stop is None else stop) - start, self.dtype)
        with io_errors(f"read {self.path}"):
            try:
                offset = self._offset + start * self.dtype.itemsize
                read_exactly(self._file.descriptor, offset, values.view(np.uint8))
                if stamp([locate(self.path)]) == self._stamp:
                    return values
            except EOFError:
                pass
        raise RlstatsError(f"{self.path} changed while it was being read. Run again when its writer is done.")
