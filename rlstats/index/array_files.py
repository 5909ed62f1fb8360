"""`index sample`, `weights` and `update`: an index used from the shell, through .npy and .npz files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from rlstats.aliases import PathLike
from rlstats.errors import RlstatsError
from rlstats.files.location import Location
from rlstats.files.places import locate_datasets
from rlstats.files.staging import Stage
from rlstats.index.arrays import REAL, ArrayFile
from rlstats.index.inputs import NumberFile
from rlstats.index.priority_index import Datasets, PriorityIndex
from rlstats.sampling.sampler import Correction, Draws
from rlstats.sampling.summary import probability_blocks
from rlstats.sampling.tree import check_count
from rlstats.storage.guard import GuardedOutput, has_suffix


def write_draws(
    path: PathLike,
    output: PathLike,
    n: int,
    *,
    seed: int,
    beta: float | None = None,
    correction: Correction = "global",
    dataset: Datasets | None = None,
    force: bool = False,
) -> Draws:
    check_count("-n", n)
    with (
        PriorityIndex.open(path, seed=seed, beta=beta, correction=correction, dataset=dataset) as index,
        _beside(index, output, force) as stage,
    ):
        stage.require_space(32 * n)
        draws = index.sample(n)
        episodes, steps = index.locate(draws.rows)
        with stage.output.open("wb") as file:
            np.savez(file, rows=draws.rows, episodes=episodes, steps=steps, weights=draws.weights)
    return draws


def write_probabilities(
    path: PathLike, output: PathLike, *, dataset: Datasets | None = None, force: bool = False
) -> int:
    """Returns the number of rows."""
    with PriorityIndex.open(path, dataset=dataset) as index, _beside(index, output, force) as stage:
        tree, file = index._folder.tree, ArrayFile(stage.output, REAL, len(index))
        tree.require_mass()
        stage.require_space(file.nbytes)
        tree.verify()
        file.create()
        for start, block in probability_blocks(index._chances()):
            file.write(start, block)
        return len(index)


def update_from_files(
    path: PathLike, rows: PathLike, priorities: PathLike, *, dataset: Datasets | None = None
) -> int:
    """Returns the number of updates."""
    numbers, values = NumberFile(rows).read(), NumberFile(priorities).read()
    with PriorityIndex.open(path, writable=True, dataset=dataset) as index:
        try:
            index.update(numbers, values)
        except RlstatsError as error:
            raise RlstatsError(f"{rows} and {priorities} were not applied: {error}") from None
        index.save()
    return len(numbers)


@contextlib.contextmanager
def _beside(index: PriorityIndex, output: PathLike, force: bool) -> Iterator[Stage]:
    """An output that may replace neither the index nor its dataset, nor land inside them."""
    folder, named = index._folder, index._dataset
    inputs: list[PathLike | Location] = [folder.path, *folder.dataset_paths()]
    if named is not None:
        inputs += locate_datasets(named)
    is_earlier = has_suffix(".npz", ".npy")
    with GuardedOutput(output, inputs, force, is_earlier, sealed=[folder.path]).staged() as stage:
        yield stage
