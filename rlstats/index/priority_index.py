"""`PriorityIndex`: draw from an index on disk, and change its priorities."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from rlstats.aliases import Floats, Ints, PathLike
from rlstats.errors import RlstatsError, log
from rlstats.index.folder import IndexFolder
from rlstats.loader.workers import SharedFile, calling_iterator
from rlstats.sampling import sampler
from rlstats.sampling.sampler import Correction, Draws, DrawSequence, Seed, Weighting
from rlstats.sampling.tree import Probabilities, RescaledTree, Uniforms, as_priorities, as_rows, leaves_for
from rlstats.segments import Segments

if TYPE_CHECKING:
    from rlstats.formats.stats import Stats
    from rlstats.index.origin import IndexedDataset
    from rlstats.index.reader import RowReader

Datasets = PathLike | Sequence[PathLike]
_UNSHARED = contextlib.nullcontext()


class PriorityIndex:
    """Prioritized sampling of a dataset's rows. Get one from `PriorityIndex.open`; threads may share it.

    It shows the priorities as they were when it was opened, plus its own updates.
    """

    def __init__(self, folder: IndexFolder, stream: DrawSequence, dataset: Datasets | None = None) -> None:
        self._open_folder: IndexFolder | None = folder
        self._stream, self._dataset, self._label = stream, dataset, folder.label
        self._lock = threading.RLock()
        self._datasets = Segments(np.array([part.end for part in folder.header.datasets], np.int64))
        self._scales = np.array([part.scale for part in folder.header.datasets])
        shares = folder.header.scheme.get("dataset_weights")
        self._shares = None if shares is None else np.array(shares, np.float64)

    @classmethod
    def open(
        cls,
        path: PathLike,
        *,
        seed: Seed = None,
        writable: bool = False,
        dataset: Datasets | None = None,
        beta: float | None = None,
        anneal: int | None = None,
        correction: Correction = "global",
    ) -> PriorityIndex:
        """Map an index, which takes no longer for a large one.

        `seed` fixes the draws. `dataset` is refused unless the index was built from it.
        `beta` starts at 0.4, or at 0 (no correction) for the schemes that rebalance on purpose, and reaches 1
        after `anneal` calls of `sample`: by default 100,000, or never from a beta of 0. `anneal=0` holds it.
        `correction` scales weights so that 1 is the largest of all rows ("global") or of the batch ("batch");
        with "none" they are all 1.
        """
        generator = sampler.generator_for(seed)
        folder = IndexFolder(path, writable=writable)
        try:
            weighting = Weighting.checked(folder.header.beta if beta is None else beta, anneal, correction)
            index = cls(folder, DrawSequence(weighting, generator), dataset)
            if dataset is not None:
                index._indexed().open().close()
        except BaseException:
            folder.close()
            raise
        return index

    def __len__(self) -> int:
        return self._folder.header.rows

    def __repr__(self) -> str:
        if self._open_folder is None:
            return "PriorityIndex(closed)"
        return f"PriorityIndex({str(self._folder.name)!r}, {len(self):,} rows)"

    def __enter__(self) -> PriorityIndex:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def beta(self) -> float:
        """The exponent that the next batch will be weighted with."""
        return self._stream.beta

    def sample(self, n: int, beta: float | None = None) -> Draws:
        """Draw one row from each of `n` equal slices of the probability. `beta` overrides the schedule."""
        with self._lock, self._trees_lock():
            return Draws(*self._stream.next(self._probabilities(), n, beta))

    def update(self, rows: ArrayLike, priorities: ArrayLike) -> None:
        """Set each row to its priority + epsilon. An error changes nothing. Of repeats the last counts."""
        header, numbers = self._folder.header, as_rows(rows)
        values = as_priorities(priorities, numbers)
        values += header.epsilon
        leaves = leaves_for(values, header.alpha)
        if self._shares is not None:
            leaves *= self._scales[self._datasets.holding(numbers)]
        with self._lock, self._trees_lock():
            self._folder.assign(numbers, leaves)

    def delete(self, rows: ArrayLike) -> None:
        """Never draw these rows, unless an update gives them a priority again. No row is renumbered."""
        with self._lock, self._trees_lock():
            numbers = self._rows(rows)
            numbers = numbers[~np.signbit(self._folder.tree.leaves[numbers])]
            self._folder.assign(numbers, np.zeros(len(numbers)))

    def save(self) -> None:
        """Put all updates on the disk. A kill at any moment leaves all of them there, or none."""
        with self._lock:
            self._folder.save()

    def close(self) -> None:
        """Release the index, so that another writer can open it. Updates that were not saved are dropped."""
        with self._lock:
            folder, self._open_folder = self._open_folder, None
            if folder is not None:
                if folder.unsaved_updates:
                    log.warning("%s was closed without save(), so its last updates are dropped", self._label)
                folder.close()

    def probabilities(self, rows: ArrayLike | None = None) -> Floats:
        """Return the chance of each row, or of the rows named, in a single draw."""
        with self._lock, self._trees_lock():
            tree, scaled = self._folder.tree, self._probabilities()
            if rows is None:
                tree.verify()
                return sampler.as_probabilities(scaled.leaves_at(range(tree.size)), scaled)
            numbers = self._rows(rows)
            tree.verify_rows(numbers)
            return sampler.as_probabilities(scaled.leaves_at(numbers), scaled)

    def locate(self, rows: ArrayLike) -> tuple[Ints, Ints]:
        """Return the episode of each row, and the step within it, both from 0."""
        return self._folder.episodes().locate(self._rows(rows))

    def rows_at(self, episodes: ArrayLike, steps: ArrayLike) -> Ints:
        """Return the rows of these steps. One episode may go with many steps, or one step with many."""
        table, chosen, offsets = self._folder.episodes(), as_rows(episodes), as_rows(steps)
        if len(chosen) != len(offsets) and 1 not in (len(chosen), len(offsets)):
            raise RlstatsError(f"there are {len(chosen)} episodes but {len(offsets)} steps. Pair them up.")
        chosen, offsets = np.broadcast_arrays(chosen, offsets)
        known = np.clip(chosen, 0, len(table) - 1)
        rows = table.rows_at(known, offsets)
        absent = (known != chosen) | (offsets < 0) | (rows < 0) | (rows >= table.ends[known])
        if absent.any():
            raise RlstatsError(
                f"{self._label} has no step {offsets[absent][0]} in episode {chosen[absent][0]}. Both count "
                f"from 0, and it has {len(table):,} episodes."
            )
        return rows

    def reader(
        self,
        keys: str | Sequence[str] | None = None,
        *,
        stats: Stats | PathLike | None = None,
        normalize: str | Sequence[str] | None = None,
        memory: int | str | None = None,
        nonfinite: str | None = None,
        **formula: Any,
    ) -> RowReader:
        """Fetch rows from the dataset: `reader[draws.rows]` is a dict of arrays, one row a draw.

        `keys` are names or globs. With `stats`, the fields in `normalize` (by default the observations) go
        through the `preset` and parts given, by default zscore. If the index has a window of H, each array
        has a second axis of H steps. Fields that fit in `memory` (512 MiB) are kept there, and the others
        in the loader's cache on disk. NaN and infinity are refused, unless `nonfinite` is skip.
        """
        from rlstats.index.reader import RowReader

        return RowReader(self._indexed(), keys, stats, normalize, formula, memory, nonfinite)

    def summary(self) -> dict[str, Any]:
        """Return what `rlstats index show` prints. It reads, and so checks, the whole index."""
        with self._lock, self._trees_lock():
            folder = self._folder
            header, episodes = folder.header, folder.episodes()
            folder.tree.verify()
            beta = 0.0 if self._stream.weighting.correction == "none" else self.beta
            figures = sampler.summarize(self._probabilities(), episodes, self._datasets, beta)
        sizes, shares = self._datasets.lengths.tolist(), figures.pop("dataset_shares")
        return {
            "rows": header.rows,
            "episodes": header.episodes,
            "scheme": dict(header.scheme),
            "reading": dict(header.reading),
            "alpha": header.alpha,
            "epsilon": header.epsilon,
            "beta": beta,
            **figures,
            "datasets": [
                {"path": str(path), "rows": size, "share": share}
                for path, size, share in zip(folder.dataset_paths(), sizes, shares, strict=True)
            ],
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the stream of draws, as values that suit JSON. `save` keeps the priorities."""
        with self._lock:
            return {"rows": len(self), "total": self._folder.tree.total, **self._stream.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the very draws and weights that would have followed `state`."""
        stream = DrawSequence.from_state(state)
        with self._lock:
            if state.get("rows") != len(self):
                raise RlstatsError(
                    f"this state is of an index of {state.get('rows')} rows, and {self._label} has "
                    f"{len(self)}. Load it into the index that it came from."
                )
            if state.get("total") != self._folder.tree.total:
                log.warning(
                    "the priorities of %s are not those that this state was taken with, so the draws will "
                    "differ; call save() whenever you take a state",
                    self._label,
                )
            self._stream = stream

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets a read-only index at the same place in the stream."""
        if calling_iterator():
            self._share_with_workers()
            if self._folder.shared:
                return _attach, (self._folder.path, self._dataset, self._stream, self._folder.shared)
        if self._folder.unsaved_updates:
            raise RlstatsError(
                f"{self._label} has updates that a copy would not see. Call save() first, or give workers "
                "only index.reader()."
            )
        return _reopen, (self._folder.path, self._dataset, self.state_dict())

    @property
    def _folder(self) -> IndexFolder:
        if self._open_folder is None:
            raise RlstatsError(f"{self._label} is closed. Open it again.")
        return self._open_folder

    def _share_with_workers(self) -> None:
        """Let a DataLoader's workers see the updates of this process."""
        with self._lock:
            if self._open_folder:
                self._open_folder.share()

    def _trees_lock(self) -> contextlib.AbstractContextManager[None]:
        """Keep a worker from drawing in the middle of an update."""
        return self._folder.shared or _UNSHARED

    def _sample_as(self, n: int, random: Uniforms, batches: int) -> Draws:
        """Draw with the caller's random numbers, and with the beta that follows so many `batches`."""
        beta, correction = self._stream.weighting.beta_after(batches), self._stream.weighting.correction
        with self._lock, self._trees_lock():
            return Draws(*sampler.draw(self._probabilities(), n, random, beta, correction))

    def _probabilities(self) -> Probabilities:
        tree = self._folder.tree
        if self._shares is None:
            return tree
        rescaled = RescaledTree(tree, self._datasets, self._shares)
        # Until priorities are updated, the shares hold but for rounding and the plain tree serves.
        return tree if np.abs(rescaled.factors - 1).max() < 1e-9 else rescaled

    def _indexed(self) -> IndexedDataset:
        from rlstats.index.origin import IndexedDataset

        return IndexedDataset.of(self._folder, self._dataset)

    def _rows(self, rows: ArrayLike) -> Ints:
        numbers = as_rows(rows)
        self._folder.tree.check_rows(numbers)
        return numbers


def _attach(
    path: PathLike, dataset: Datasets | None, stream: DrawSequence, trees: SharedFile
) -> PriorityIndex:
    folder = IndexFolder(path)
    folder.attach(trees)
    return PriorityIndex(folder, stream, dataset)


def _reopen(path: PathLike, dataset: Datasets | None, state: Mapping[str, Any]) -> PriorityIndex:
    index = PriorityIndex(IndexFolder(path), DrawSequence.from_state(state), dataset)
    index.load_state_dict(state)
    return index
