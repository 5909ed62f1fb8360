"""`rlstats.Loader`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from rlstats.aliases import Batch, PathLike
from rlstats.arguments import checks_arguments
from rlstats.datasets.description import ByField, Description, DescriptionSource
from rlstats.datasets.episode_choice import select_episodes
from rlstats.datasets.episode_lists import episodes_text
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
from rlstats.loader.goals import Goals
from rlstats.loader.maker import BatchMaker
from rlstats.loader.nonfinite import allows_nonfinite
from rlstats.loader.order import EpochOrder, group_place, own_place
from rlstats.loader.prioritized import prioritized_batch
from rlstats.loader.request import BatchRequest, checked_formula, checked_windows
from rlstats.loader.sequence import BatchSequence, random_key
from rlstats.loader.workers import calling_iterator
from rlstats.parallel.job import Progress
from rlstats.sampling.tree import check_count
from rlstats.segments import Segments
from rlstats.selectors import Numbers, Patterns, as_list, matches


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
    @checks_arguments
    def __init__(
        self,
        source: Source | PriorityIndex,
        batch_size: int = 256,
        keys: Patterns = None,
        *,
        stats: Stats | PathLike | None = None,
        preset: str | Mapping[str, str] = "zscore",
        n_step: int | None = None,
        gamma: float = 0.99,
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
        episodes: Numbers = None,
        exclude_episodes: Numbers = None,
        split: str | None = None,
        layout: str | None = None,
        episode_ends: str | None = None,
        episode_pattern: str | None = None,
        roles: ByField = None,
        description: DescriptionSource = None,
        anonymous: bool = False,
        progress: Progress | None = None,
        **parts: Any,
    ) -> None:
        with anonymously(anonymous):
            loaded = None if stats is None else as_stats(stats)
        request = BatchRequest(
            tuple(as_list(keys)),
            tuple(as_list(exclude)),
            loaded,
            checked_formula(stats, preset, parts),
            0 if n_step is None else check_count("n_step", n_step),
            gamma,
            checked_windows(steps),
            pad,
            dict(goals or {}),
            nonfinite,
        )
        order = EpochOrder.of(batch_size, shuffle, drop_last, rank, world_size)
        said = Description.of(layout, episode_ends, episode_pattern, roles, description)
        choice = (
            episodes_text(episodes, "--episodes"),
            split,
            episodes_text(exclude_episodes, "--exclude-episodes"),
        )
        with anonymously(anonymous):
            self._open(_Supply.checked(source, said, choice, order), request, order, seed, progress)

    def _open(
        self,
        supply: _Supply,
        request: BatchRequest,
        order: EpochOrder,
        seed: int,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(order.batch_size, seed)
        self._supply, self._request, self._order = supply, request, order
        self._index = supply.source if isinstance(supply.source, PriorityIndex) else None
        self._prioritized, self._gamma = self._index is not None, request.gamma if request.n_step else None
        self._allows_nonfinite = allows_nonfinite(request.nonfinite, request.stats)
        with supply.opened(request) as (slots, rows, paths):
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
        return _reopened, (self._supply, self._request, order), self.__getstate__()

    def _settled_order(self) -> EpochOrder:
        """A program may make its loader before it joins a process group."""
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


class _Supply(NamedTuple):
    source: list[Location] | PriorityIndex
    said: Description
    choice: tuple[str | None, str | None, str | None]
    """The episodes, the split, and the episodes to leave out."""

    @classmethod
    def checked(
        cls, source: Source | PriorityIndex, said: Description, choice: Any, order: EpochOrder
    ) -> _Supply:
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
        """The chosen episodes, the numbering of all rows, and where the data is."""
        if isinstance(self.source, PriorityIndex):
            indexed = self.source._indexed()
            with indexed.open() as dataset:
                yield indexed.slots(dataset), indexed.rows(dataset), indexed.paths
            return
        paths = self.source
        opener = functools.partial(open_dataset, paths, None, self.said, wanted=request.keys)
        with open_as_fitted(opener, request.stats) as dataset:
            named = [name for name in dataset.fields if any(matches(name, key) for key in request.keys)]
            steps = step_counts(dataset, next(iter(named), None))
            selected = as_mask(select_episodes(dataset, *self.choice), len(steps))
            yield Slots.of(dataset, steps, selected), Segments.of_lengths(steps), paths


def _reopened(supply: _Supply, request: BatchRequest, order: EpochOrder) -> Loader:
    if order.is_automatic:
        rank, ranks = own_place()
        order = dataclasses.replace(order, rank=rank, ranks=ranks)
    loader = Loader.__new__(Loader)
    loader._open(supply, request, order, 0)
    return loader
