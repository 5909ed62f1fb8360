"""`rlstats.Loader`, which turns a dataset or an index into batches for a training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

from numpy.typing import ArrayLike

from rlstats.aliases import Json, PathLike
from rlstats.arguments import GAMMA, LoaderKeywords, PartKeywords, ReadingKeywords
from rlstats.datasets.description import Description
from rlstats.datasets.episode_choice import narrowed, recorded_choice
from rlstats.datasets.steps import step_counts
from rlstats.describe.opening import open_as_fitted, open_dataset
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import UsageError
from rlstats.files.location import Location
from rlstats.files.places import anonymously, locate_datasets
from rlstats.formats.stats import Stats, as_stats
from rlstats.index.priority_index import PriorityIndex
from rlstats.kernels.batches import IN_ORDER, RANDOM, SHUFFLED
from rlstats.keywords import (
    DICT,
    FUNCTION,
    NONFINITE,
    NUMBER,
    PRESET,
    STATS,
    WHOLE,
    given,
    pick,
    takes_options,
)
from rlstats.loader.columns import Slots
from rlstats.loader.frames import thread_count
from rlstats.loader.maker import BatchMaker, prioritized_batch
from rlstats.loader.request import BatchRequest, Goals, checked_formula, checked_sizes, checked_windows
from rlstats.loader.sequence import BatchSequence, EpochOrder, Pending, group_place, own_place, random_key
from rlstats.loader.workers import Position, calling_iterator
from rlstats.pairing import stats_for
from rlstats.parallel.job import Progress
from rlstats.sampling.tree import check_count
from rlstats.segments import Segments
from rlstats.selectors import Patterns, as_list, matches
from rlstats.storage.registry import is_index

_BATCHES_AHEAD = 2


class Loader(BatchSequence):
    """Batches for a training loop, as dicts of NumPy arrays. A loop over it is one epoch.

    `source` is datasets, as for `fit`, or an index or its path. `keys` and `exclude` choose fields: by
    default observations, actions, rewards and flags. `returns_to_go`, `timesteps` and `episodes` may be named
    too. `resize` is the height and width of all cameras, or maps patterns of cameras to theirs.

    `stats` normalize what `apply` would, by `preset` and its parts; a dict of presets names other fields.
    `n_step` asks for transitions, discounted by `gamma`. `steps` gives fields windows, as offsets from the
    step drawn, and `pad` is edge, zero or drop. `goals` maps names to `Goals`. Each `rank` of `world_size`
    gets its own share of an epoch, if all have the same `seed`. By default they come from torch.distributed
    or the launcher. NaN and infinity are refused, unless `nonfinite` is skip, here or in the fit.

    Numbers are decoded at the start, into a cache on disk. Frames are decoded as batches need them, and join
    that cache. `progress` gets a phase, the bytes done and the bytes in all; by default long work is reported
    on stderr. The other options are those of `fit`.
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
        resize: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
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
            formula = checked_formula(preset, given(options, PartKeywords))
            request = BatchRequest(
                tuple(as_list(keys)),
                tuple(as_list(exclude)),
                stats_for(None if stats is None else as_stats(stats), formula),
                formula,
                0 if n_step is None else check_count("n_step", n_step),
                gamma,
                checked_windows(steps),
                pad,
                dict(goals or {}),
                nonfinite,
                checked_sizes(resize),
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
        self._source, self._order = source, order
        self._index = source.data if isinstance(source.data, PriorityIndex) else None
        self._prioritized = self._index is not None
        with contextlib.ExitStack() as stack:
            self._maker = BatchMaker(source.opened(request, stack), request, self._prioritized, progress)
            if self._maker.cameras:
                stack.pop_all()  # The dataset stays open, for the frames.
                self._ahead = _BATCHES_AHEAD + thread_count() // order.batch_size
        self._places = self._maker.picker.places
        self._maker.share(order.rank, order.ranks)
        self._awaits_group = order.is_automatic

    def __len__(self) -> int:
        return self._settled_order().batches(self._places)

    def __repr__(self) -> str:
        order, maker = self._settled_order(), self._maker
        share = f", rank {order.rank} of {order.ranks}" if order.ranks > 1 else ""
        return f"Loader({self._places:,} steps of {maker.dataset_name}{share}: {', '.join(maker.names)})"

    def update(self, rows: ArrayLike, priorities: ArrayLike) -> None:
        """Give rows new priorities in the index, which must be writable. Its `save` keeps them."""
        if self._index is None:
            raise UsageError("this loader draws uniformly. For priorities, make it from a PriorityIndex.")
        self._index.update(rows, priorities)

    def state_dict(self) -> dict[str, Any]:
        state, (epoch, rows) = super().state_dict(), self._order.resumed_last_step
        return state | ({"least_rows": rows} if state["epoch"] == epoch else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._order.resumed_last_step = -1, 0
        # Before an epoch's last step each rank has kept a row back, if it would otherwise have had none.
        rows = state.get("least_rows", state.get("ranks", 0) if state["batch_size"] > 1 else 0)
        if state["batch"] == len(self) - 1 and check_count("least_rows", rows, 0) > self._ranks():
            self._order.resumed_last_step = state["epoch"], min(rows, self._batch_size * self._ranks())

    def _start_at(self, position: Position) -> None:
        if position != (self._order.resumed_last_step[0], len(self) - 1):
            self._order.resumed_last_step = -1, 0

    def __reduce__(self) -> tuple[Any, ...]:
        order = self._settled_order()
        if calling_iterator():  # A worker is of its parent's rank, whatever its environment says.
            order = dataclasses.replace(order, is_automatic=False)
        return _reopened, (self._source, self._maker.request, order), self.__getstate__()

    def _settled_order(self) -> EpochOrder:
        """Return the order, with the rank looked up again: a program may join its process group late."""
        order = self._order
        if self._awaits_group and (place := group_place()):
            (order.rank, order.ranks), self._awaits_group = place, False
            self._maker.share(*place)
        return order

    def _rows_an_epoch(self) -> int:
        return -(-self._places // self._settled_order().ranks)

    def _ranks(self) -> int:
        return self._settled_order().ranks

    def _prepare_for_workers(self, iterator: dict[str, Any]) -> None:
        if self._index is not None:
            self._index._share_with_workers()
        super()._prepare_for_workers(iterator)

    def _batch(self, epoch: int, number: int) -> Pending:
        if self._index is not None:
            return super()._batch(epoch, number)
        places = self._order.places(self._places, number, epoch)
        mode = SHUFFLED if self._order.shuffle else IN_ORDER
        # Workers share out an epoch batch by batch, so each would waste most of what it made ahead.
        available = 0 if self._worker() else self._places // self._order.ranks - places.start
        key = random_key(self._seed, "epoch", epoch)
        return self._maker.in_turn(len(places), mode, key, places.start, available)

    def _sample(self, n: int, key: int, number: int) -> Pending:
        key = random_key(key, self._settled_order().rank, n)
        if self._index is None:
            return self._maker.in_turn(n, RANDOM, key, number * n, sys.maxsize)
        begin = functools.partial(prioritized_batch, self._maker, self._index._sample_as, n, key, number)
        # Priorities may be updated until the batch is asked for, so it is drawn only then.
        return (lambda: begin()()) if self._index._folder._writer or self._index._folder.shared else begin()

    def _shape(self) -> dict[str, Any]:
        order = {key: getattr(self._settled_order(), key) for key in ("batch_size", "shuffle", "drop_last")}
        return {"rows": self._places, "prioritized": self._prioritized, **order}

    def _identity(self) -> dict[str, str]:
        return self._maker.identity


class _LoaderSource(NamedTuple):
    """What a loader reads, in a form that can be pickled and opened again in a worker."""

    data: list[Location] | PriorityIndex
    said: Description
    choice: Json
    """The options that choose episodes and steps, with their files read."""

    @classmethod
    def checked(
        cls, source: Source | PriorityIndex, options: LoaderKeywords, order: EpochOrder
    ) -> _LoaderSource:
        said = Description.of(**pick(options, ReadingKeywords))
        choice = recorded_choice(options)
        if not isinstance(source, PriorityIndex):
            locations = [location.absolute() for location in locate_datasets(source)]
            folder = locations[0].local if len(locations) == 1 else None
            if not (folder and os.path.isdir(folder) and is_index({*os.listdir(folder)})):
                return cls(locations, said, choice)
            source = PriorityIndex.open(folder)
        if said.answers or choice or not order.shuffle:
            raise UsageError(
                "an index draws at random, from the episodes and the layout that it was built with. Give "
                "such options to build_index, or load the dataset itself."
            )
        return cls(source, said, choice)

    def opened(self, request: BatchRequest, stack: contextlib.ExitStack) -> Slots:
        """Open the data on `stack`, and return the chosen episodes."""
        if isinstance(self.data, PriorityIndex):
            indexed = self.data._indexed()
            return indexed.slots(stack.enter_context(indexed.open()))
        opener = functools.partial(open_dataset, self.data, None, self.said)
        whole = stack.enter_context(open_as_fitted(opener, request.stats))
        dataset, chosen = narrowed(whole, self.choice)
        key = next((name for name in dataset.fields if any(matches(name, one) for one in request.keys)), None)
        numbering = Segments.of_lengths(step_counts(whole, key))
        return Slots.of(dataset, step_counts(dataset, key), chosen, numbering)


def _reopened(source: _LoaderSource, request: BatchRequest, order: EpochOrder) -> Loader:
    rank, ranks = own_place() if order.is_automatic else (order.rank, order.ranks)
    loader = Loader.__new__(Loader)
    loader._open(source, request, dataclasses.replace(order, rank=rank, ranks=ranks), 0)
    return loader
