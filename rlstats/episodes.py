"""`rlstats.open`: a dataset as a sequence of episodes, which the other functions take in place of paths."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Json, PathLike
from rlstats.arguments import EpisodeKeywords, MeaningKeywords, OpenKeywords, ReadingKeywords
from rlstats.datasets.cameras import DecodedFrames, is_camera, is_read_by_frame
from rlstats.datasets.dataset import Dataset as OpenDataset
from rlstats.datasets.dataset import Field
from rlstats.datasets.description import Description
from rlstats.datasets.episode_choice import Choice, as_positions, choose, recorded_choice
from rlstats.datasets.episode_lists import EpisodeFinder
from rlstats.datasets.stream import Stream
from rlstats.describe.needs import require_rows
from rlstats.describe.opening import open_dataset
from rlstats.errors import RlstatsError, UsageError, counted, suggest, whole_number
from rlstats.files.location import Location
from rlstats.files.places import Paths, anonymously, locate_datasets
from rlstats.keywords import given, options_of, pick, takes_options
from rlstats.parallel.job import Job
from rlstats.selectors import Numbers
from rlstats.storage.memory import in_memory, is_data

P = ParamSpec("P")
R = TypeVar("R")
InMemory = Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""A dict of arrays, or a list with one such dict for each episode."""


@takes_options(OpenKeywords)
def open(source: Source, **options: Unpack[OpenKeywords]) -> Dataset:
    """Open paths, URLs or data in memory as a `Dataset`.

    Data in memory is a dict of arrays, a data frame, or a list of either with one for each episode. The
    keywords are those of `inspect`, and state what the data does not show.
    """
    said = Description.of(**pick(options, ReadingKeywords), **given(options, MeaningKeywords))
    if isinstance(source, Dataset):
        return Dataset(source._locations, said.over(source._said), source._choice)
    with anonymously(options["anonymous"]):
        return Dataset(*_located(source, said))


def _located(source: Any, said: Description) -> tuple[list[Location], Description]:
    if not is_data(source):
        return locate_datasets(source), said
    if isinstance(source, list | tuple):
        said = said.over(Description({"episode_pattern": "episode_{episode}/{field}"}))
    return [in_memory(source)], said


class Dataset:
    """The episodes of a dataset, or some of them. Get one from `rlstats.open`.

    `dataset[3]` is the fourth of them and `dataset["demo_12"]` is one by name. `fit`, `check`, `apply`,
    `build_index` and the `Loader` take a dataset wherever they take paths.
    """

    def __init__(self, locations: list[Location], said: Description, choice: Json | None = None) -> None:
        self._locations, self._said = locations, said
        self._choice = choice or {}
        """The `EpisodeKeywords` that make these episodes and steps of the whole dataset."""
        self._opened = open_dataset(locations, None, said, fingerprints=False)

    @functools.cached_property
    def _chosen(self) -> Choice:
        self._opened.require_episodes("taking episodes by number")
        return choose(self._opened, self._choice)

    @functools.cached_property
    def _files(self) -> _Files:
        return _Files(self._opened.trimmed(*self._chosen))

    @property
    def _positions(self) -> Ints:
        return self._chosen.episodes

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, episode: int | str) -> Episode:
        if isinstance(episode, str):
            positions = choose(self._opened, {"episodes": episode}, self._positions).episodes
            if len(positions) > 1:
                raise RlstatsError(f"{episode} names {len(positions):,} episodes. Take them with select().")
            return Episode(self._files, int(positions[0]))
        if not -len(self) <= whole_number(episode, "episode") < len(self):
            raise _NoSuchEpisode(f"{self!r} has no episode at position {episode}. Count from 0.")
        return Episode(self._files, int(self._positions[operator.index(episode)]))

    def __iter__(self) -> Iterator[Episode]:
        return (Episode(self._files, position) for position in self._positions.tolist())

    def __repr__(self) -> str:
        opened = self._opened
        return (
            f"Dataset({counted(len(self), 'episode') + ' of ' if opened.has_episodes else ''}{opened.name})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._locations, self._said, self._choice)

    def select(
        self,
        episodes: Numbers = None,
        *,
        exclude_episodes: Numbers = None,
        split: str | None = None,
        hold_out: float | None = None,
        split_seed: int = 0,
        best: float | None = None,
        trim_idle: bool = False,
        keep_steps: PathLike | Mapping[Any, Any] | None = None,
    ) -> Dataset:
        """Return some of these episodes and steps, without copying them. The options are those of `fit`.

        Episodes and steps keep the numbers and names that they have in the whole dataset. `hold_out` and
        `best` are shares of the episodes that this dataset has.
        """
        self._opened.require_episodes("choosing episodes")
        view = Dataset.__new__(Dataset)
        view._locations, view._said, view._opened = self._locations, self._said, self._opened
        view._choice = self._narrower(**pick(locals(), EpisodeKeywords))
        view._chosen = choose(self._opened, view._choice)
        return view

    @takes_options(EpisodeKeywords)
    def _narrower(self, **options: Any) -> Json:
        """Return the `_choice` of what further options leave of this dataset."""
        opened, more = self._opened, recorded_choice(options)
        if not more:
            return self._choice
        is_trimmed = more.pop("trim_idle", None) or self._choice.get("trim_idle")
        episodes, first, stop, _ = choose(opened, more, self._positions)
        earlier = EpisodeFinder(opened).steps(self._choice.get("keep_steps", {}))
        first, stop = np.maximum(first, earlier[0][episodes]), np.minimum(stop, earlier[1][episodes])
        is_cut = (stop - first < opened.episodes.length[episodes]) & (first < stop)
        kept = zip(episodes[is_cut].tolist(), first[is_cut].tolist(), stop[is_cut].tolist(), strict=True)
        episodes = episodes[(first < stop) | (opened.episodes.length[episodes] == 0)]
        return recorded_choice(
            {
                "episodes": as_positions(episodes, len(opened.episodes)),
                "trim_idle": is_trimmed,
                "keep_steps": {f"positions={episode}": ends for episode, *ends in kept},
            }
        )

    def close(self) -> None:
        """Release the files. A later read opens them again."""
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Files:
    """Reads whole episodes of an open dataset."""

    def __init__(self, dataset: OpenDataset) -> None:
        self.dataset = dataset
        self._streams: dict[str, Stream] = {}
        self._complete: set[str] = set()

    def read(self, field: Field, episode: int) -> NDArray[Any]:
        dataset = self.dataset
        dataset.require_steps("the steps of an episode")
        if field.name not in self._complete and not require_rows(
            dataset, [field], np.array([episode]), Job()
        ):
            self._complete.add(field.name)
        stream = self._streams.get(field.name) or self._streams.setdefault(field.name, Stream(dataset, field))
        start, stop = stream.bounds[stream.episodes.searchsorted([episode, episode + 1])].tolist()
        if is_read_by_frame(field) and stop > start and is_camera(dataset, field):
            return DecodedFrames(Stream(dataset, field, np.array([episode]))).read(0, stop - start)
        return stream.read(start, stop)


class Episode(Mapping[str, NDArray[Any]]):
    """One episode's per-step fields, each read when it is asked for. Cameras are decoded.

    Row t of each field belongs to step t. Observations may have one more row, for the final observation.
    """

    def __init__(self, files: _Files, position: int) -> None:
        self._files, self._position, dataset = files, position, files.dataset
        self.number = int(dataset.episodes.numbers[position])
        """What messages and `episodes=` call it."""
        self.name = dataset.episode_name(position)
        """Its file or group. Empty if one flat file holds all episodes."""
        self.steps = int(dataset.episodes.length[position])
        self.first_step = int(dataset.episodes.first_step[position])
        """What its row 0 is called in the whole dataset. It is above 0 if the start is trimmed."""
        part = dataset.episodes.part[position]
        self._fields = {
            n: f for n, f in dataset.fields.items() if f.per_step and not f.optional and part in f.parts
        }

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._fields:
            raise _NoSuchField(f"{self!r} has no per-step field {name!r}. {suggest(name, self._fields)}")
        return self._files.read(self._fields[name], self._position)

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return self._files.dataset.describe_episode(self._position)


class _NoSuchEpisode(RlstatsError, IndexError):
    pass


class _NoSuchField(RlstatsError, KeyError):
    __str__ = RlstatsError.__str__


Source = Paths | Dataset | InMemory
"""What the public functions take for a dataset."""


def takes_datasets(function: Callable[P, R]) -> Callable[P, R]:
    """Let a function's dataset be a `Dataset`, or data in memory, by turning that into its own arguments."""
    signature = inspect.signature(function)
    name = next(name for name in signature.parameters if name != "self")

    @functools.wraps(function)
    def taking(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        arguments, source = bound.arguments, bound.arguments[name]
        if not isinstance(source, Dataset) and not is_data(source):
            return function(*args, **kwargs)
        said = Description.of(description=arguments.get("description"))
        if not isinstance(source, Dataset):
            arguments[name], arguments["description"] = _located(source, said)
            return function(*bound.args, **bound.kwargs)
        if source._choice:
            if "episodes" not in signature.parameters:
                raise UsageError(
                    f"{function.__name__} takes a whole dataset, not a selection of its episodes."
                )
            more = {key: arguments.pop(key) for key in options_of(EpisodeKeywords) if key in arguments}
            arguments.update(source._narrower(**more))
        arguments[name], arguments["description"] = source._locations, said.over(source._said)
        return function(*bound.args, **bound.kwargs)

    return taking
