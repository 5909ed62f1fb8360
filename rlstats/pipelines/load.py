"""`rlstats.Loader`, which turns a dataset or an index into batches for a training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Unpack

from numpy.typing import ArrayLike

from rlstats.aliases import Batch, PathLike
from rlstats.arguments import (
    DICT,
    FUNCTION,
    GAMMA,
    NONFINITE,
    NUMBER,
    PRESET,
    STATS,
    WHOLE,
    LoaderKeywords,
    PartKeywords,
    ReadingKeywords,
    given,
    pick,
    takes_options,
)
from rlstats.datasets.description import Description
from rlstats.datasets.episode_choice import episodes_text, select_episodes
from rlstats.datasets.steps import as_mask, step_counts
from rlstats.describe.opening import open_as_fitted, open_dataset
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import UsageError
from rlstats.files.location import Location
from rlstats.files.places import Paths, anonymously, locate_datasets
from rlstats.formats.stats import Stats, as_stats
from rlstats.index.priority_index import PriorityIndex
from rlstats.kernels.batches import IN_ORDER, RANDOM, SHUFFLED
from rlstats.loader.columns import Slots
from rlstats.loader.maker import BatchMaker, prioritized_batch
from rlstats.loader.request import BatchRequest, Goals, checked_formula, checked_windows
from rlstats.loader.sequence import BatchSequence, EpochOrder, group_place, own_place, random_key
from rlstats.loader.tables import allows_nonfinite
from rlstats.loader.workers import calling_iterator
from rlstats.parallel.job import Progress
from rlstats.sampling.tree import check_count
from rlstats.segments import Segments
from rlstats.selectors import Patterns, as_list, matches


class Loader(BatchSequence):
    """Batches for a training loop, as dicts of NumPy arrays. A loop over it is one epoch.

    `source` is datasets, as for `fit`, or a `PriorityIndex`. `keys` and `exclude` choose fields: by default
    observations, actions, rewards and flags. `stats` normalize what `apply` would, by `preset` and its parts;
    a dict of presets names other fields. `n_step` asks for transitions, discounted by `gamma`. `steps` gives
    fields windows, as offsets from the step drawn, and `pad` is edge, zero or drop. `goals` maps names to
    `Goals`. Each `rank` of `world_size` gets its own share of an epoch, if all have the same `seed`. By
    default they come from torch.distributed or the launcher. NaN and infinity are refused, unless
    `nonfinite` is skip, or the statistics were fitted so.

    The data is decoded once, into a cache on disk. `progress` gets a phase, the bytes done and the bytes in
    all; by default long work is reported on stderr. The other options are those of `fit`.
    """

    @takes_datasets
    @takes_options(
        LoaderKeywords,
        batch_size=WHOLE,
        stats=STATS,
        preset=PRESET,
        n_step=WHOLE,
        gamma=NUMBER,
        steps=DICT,
        goals=DICT,
        nonfinite=NONFINITE,
        progress=FUNCTION,
    )
    def __init__(
        self,
        source: Source | PriorityIndex,
        batch_size: int = 256,
        keys: Patterns = None,
        *,
        stats: Stats | PathLike | None = None,
        preset: str | Mapping[str, str] = "zscore",
        n_step: int | None = None,
        gamma: float = GAMMA,
        steps: Mapping[str, Iterable[int]] | None = None,
        pad: str = "edge",
        goals: Mapping[str, Goals] | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        nonfinite: str | None = None,
        exclude: Patterns = None,
        progress: Progress | None = None,
        **options: Unpack[LoaderKeywords],
    ) -> None:
        with anonymously(options["anonymous"]):
            request = BatchRequest(
                tuple(as_list(keys)),
                tuple(as_list(exclude)),
                None if stats is None else as_stats(stats),
                checked_formula(stats, preset, given(options, PartKeywords)),
                0 if n_step is None else check_count("n_step", n_step),
                gamma,
                checked_windows(steps),
                pad,
                dict(goals or {}),
                nonfinite,
            )
            order = EpochOrder.of(batch_size, shuffle, drop_last, rank, world_size)
            self._open(_LoaderSource.checked(source, options, order), request, order, seed, progress)

    def _open(
        self,
        source: _LoaderSource,
        request: BatchRequest,
        order: EpochOrder,
        seed: int,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(order.batch_size, seed)
        self._source, self._request, self._order = source, request, order
        self._index = source.data if isinstance(source.data, PriorityIndex) else None
        self._prioritized, self._gamma = self._index is not None, request.gamma if request.n_step else None
        self._allows_nonfinite = allows_nonfinite(request.nonfinite, request.stats)
        with source.opened(request) as (slots, rows, paths):
            self._name = slots.dataset.name
            self._maker = BatchMaker(slots, rows, paths, request, self._prioritized, progress)
        self._places, self._recipe = self._maker.picker.places, self._maker.recipe
        self._maker.share(order.rank, order.ranks)
        self._awaits_group = order.is_automatic

    def __len__(self) -> int:
        return self._settled_order().batches(self._places)

    def __repr__(self) -> str:
        order = self._settled_order()
        share = f", rank {order.rank} of {order.ranks}" if order.ranks > 1 else ""
        return f"Loader({self._places:,} steps of {self._name}{share}: {', '.join(self._maker.names)})"

    def update(self, rows: ArrayLike, priorities: ArrayLike) -> None:
        """Give rows new priorities in the index, which must be writable. Its `save` keeps them."""
        if self._index is None:
            raise UsageError("this loader draws uniformly. For priorities, make it from a PriorityIndex.")
        self._index.update(rows, priorities)

    def __reduce__(self) -> tuple[Any, ...]:
        order = self._settled_order()
        if calling_iterator():  # A worker is of its parent's rank, whatever its environment says.
            order = dataclasses.replace(order, is_automatic=False)
        return _reopened, (self._source, self._request, order), self.__getstate__()

    def _settled_order(self) -> EpochOrder:
        """Return the order, with the rank looked up again: a program may join its process group late."""
        order = self._order
        if self._awaits_group and (place := group_place()):
            (order.rank, order.ranks), self._awaits_group = place, False
            self._maker.share(*place)
        return order

    def _rows_an_epoch(self) -> int:
        return -(-self._places // self._settled_order().ranks)

    def _prepare_for_workers(self, iterator: dict[str, Any]) -> None:
        if self._index is not None:
            self._index._share_with_workers()
        super()._prepare_for_workers(iterator)

    def _batch(self, epoch: int, number: int) -> Batch:
        if self._index is not None:
            return self._sample(
                self._batch_size, random_key(self._seed, "epochs"), epoch * len(self) + number
            )
        places = self._order.places(self._places, number)
        mode = SHUFFLED if self._order.shuffle else IN_ORDER
        # Workers share out an epoch batch by batch, so each would waste most of what it made ahead.
        available = 0 if self._worker() else self._places // self._order.ranks - places.start
        return self._maker.in_turn(
            len(places), mode, random_key(self._seed, "epoch", epoch), places.start, available
        )

    def _sample(self, n: int, key: int, number: int) -> Batch:
        key = random_key(key, self._settled_order().rank, n)
        if self._index is None:
            return self._maker.in_turn(n, RANDOM, key, number * n, sys.maxsize)
        return prioritized_batch(self._maker, self._index._sample_as, n, key, number)

    def _shape(self) -> dict[str, Any]:
        order = {key: getattr(self._settled_order(), key) for key in ("batch_size", "shuffle", "drop_last")}
        return {"rows": self._places, "prioritized": self._prioritized, **order, "ranks": self._order.ranks}

    def _identity(self) -> dict[str, str]:
        return self._maker.identity


class _LoaderSource(NamedTuple):
    """What a loader reads, in a form that can be pickled and opened again in a worker."""

    data: list[Location] | PriorityIndex
    said: Description
    choice: tuple[str | None, str | None, str | None]
    """The episodes, the split, and the episodes to leave out."""

    @classmethod
    def checked(
        cls, source: Source | PriorityIndex, options: LoaderKeywords, order: EpochOrder
    ) -> _LoaderSource:
        said = Description.of(**pick(options, ReadingKeywords))
        episodes = episodes_text(options["episodes"], "--episodes")
        choice = (
            episodes,
            options["split"],
            episodes_text(options["exclude_episodes"], "--exclude-episodes"),
        )
        if not isinstance(source, PriorityIndex):
            return cls([location.absolute() for location in locate_datasets(source)], said, choice)
        if said.answers or any(part is not None for part in choice) or not order.shuffle:
            raise UsageError(
                "an index draws at random, from the episodes and the layout that it was built with. Give "
                "such options to build_index, or load the dataset itself."
            )
        return cls(source, said, choice)

    @contextlib.contextmanager
    def opened(self, request: BatchRequest) -> Iterator[tuple[Slots, Segments, Paths]]:
        """Open the data, and give the chosen episodes, the numbering of all rows, and the paths."""
        if isinstance(self.data, PriorityIndex):
            indexed = self.data._indexed()
            with indexed.open() as dataset:
                yield indexed.slots(dataset), indexed.rows(dataset), indexed.paths
            return
        paths = self.data
        opener = functools.partial(open_dataset, paths, None, self.said, wanted=request.keys)
        with open_as_fitted(opener, request.stats) as dataset:
            named = [name for name in dataset.fields if any(matches(name, key) for key in request.keys)]
            steps = step_counts(dataset, next(iter(named), None))
            selected = as_mask(select_episodes(dataset, *self.choice), len(steps))
            yield Slots.of(dataset, steps, selected), Segments.of_lengths(steps), paths


def _reopened(source: _LoaderSource, request: BatchRequest, order: EpochOrder) -> Loader:
    if order.is_automatic:
        rank, ranks = own_place()
        order = dataclasses.replace(order, rank=rank, ranks=ranks)
    loader = Loader.__new__(Loader)
    loader._open(source, request, order, 0)
    return loader
