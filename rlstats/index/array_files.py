"""The user's .npy and .npz files: scores for a build, and those of `index sample`, `weights` and `update`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError, UsageError, io_errors
from rlstats.files.fingerprints import stamp
from rlstats.files.location import Location, OpenFile, read_exactly
from rlstats.files.places import local_path, locate, locate_datasets, refuse_lfs_pointer
from rlstats.files.staging import Stage
from rlstats.index.files import REAL, ArrayFile
from rlstats.index.priority_index import PriorityIndex
from rlstats.sampling.sampler import Draws, probability_blocks
from rlstats.sampling.tree import check_count
from rlstats.storage.guard import GuardedOutput, has_suffix


class NumberFile:
    """A .npy file with one number a row. It is not read by a map, which kills if the file is cut short."""

    def __init__(self, path: PathLike) -> None:
        self.path, remedy = local_path(path), "Save one number a row with np.save."
        with io_errors(f"read {path}"), self.path.open("rb") as file:
            self._stamp, self._file = stamp([locate(path)]), OpenFile(self.path)
            refuse_lfs_pointer(file.read(64), path)
            try:
                array = np.lib.format.open_memmap(self.path, "r")
            except (OverflowError, RecursionError, SyntaxError, TokenError, TypeError, ValueError):
                raise RlstatsError(
                    f"{path} is not a .npy file of numbers, or is truncated. {remedy}"
                ) from None
        if array.dtype.kind not in "biuf" or any(size != 1 for size in array.shape[1:]):
            raise RlstatsError(f"{path} holds {array.dtype} of shape {array.shape}. {remedy}")
        self.length, self._dtype, self._offset = array.size, array.dtype, array.offset

    def read(self, rows: range | None = None) -> NDArray[Any]:
        rows = range(self.length) if rows is None else rows
        values, offset = np.empty(len(rows), self._dtype), self._offset + rows.start * self._dtype.itemsize
        with io_errors(f"read {self.path}"), contextlib.suppress(EOFError):
            read_exactly(self._file.descriptor, offset, values.view(np.uint8))
            if stamp([locate(self.path)]) == self._stamp:
                return values
        raise RlstatsError(f"{self.path} changed while it was being read. Run again when its writer is done.")


def write_draws(path: PathLike, output: PathLike, n: int, *, force: bool = False, **options: Any) -> Draws:
    """Draw `n` rows, and write them with their episodes, steps and weights. `options` open the index."""
    check_count("-n", n)
    with PriorityIndex.open(path, **options) as index, _staged_output(index, output, force, ".npz") as stage:
        stage.require_space(32 * n)
        draws = index.sample(n)
        episodes, steps = index.locate(draws.rows)
        with stage.output.open("wb") as file:
            np.savez(file, rows=draws.rows, episodes=episodes, steps=steps, weights=draws.weights)
    return draws


def write_probabilities(path: PathLike, output: PathLike, *, force: bool = False, **options: Any) -> int:
    """Write each row's probability, and return the number of rows."""
    with PriorityIndex.open(path, **options) as index, _staged_output(index, output, force, ".npy") as stage:
        tree, file = index._folder.tree, ArrayFile(stage.output, REAL, len(index))
        tree.require_mass()
        stage.require_space(file.nbytes)
        tree.verify()
        file.create()
        for start, block in probability_blocks(index._probabilities()):
            file.write(start, block)
        return len(index)


def update_from_files(path: PathLike, rows: PathLike, priorities: PathLike, **options: Any) -> int:
    """Give the rows in one file the priorities in another, save them, and return their number."""
    numbers, values = NumberFile(rows).read(), NumberFile(priorities).read()
    with PriorityIndex.open(path, writable=True, **options) as index:
        try:
            index.update(numbers, values)
        except RlstatsError as error:
            raise RlstatsError(f"{rows} and {priorities} were not applied: {error}") from None
        index.save()
    return len(numbers)


@contextlib.contextmanager
def _staged_output(index: PriorityIndex, output: PathLike, force: bool, suffix: str) -> Iterator[Stage]:
    """Stage an output, which may replace neither the index nor its dataset, nor land inside them."""
    folder, named = index._folder, index._dataset
    inputs: list[PathLike | Location] = [folder.path, *folder.dataset_paths()]
    if named is not None:
        inputs += locate_datasets(named)
    target = GuardedOutput(
        output, inputs, force, has_suffix(".npz", ".npy"), sealed=[folder.path], suffix=suffix
    )
    target.check()
    if Path(output).suffix in {".npy", ".npz", ".csv", ".txt", ".json"} - {suffix}:
        raise UsageError(f"this writes a NumPy {suffix} file, so end the name {output} in {suffix}.")
    with target.staged() as stage:
        yield stage
