"""Which episodes and steps the options choose. Every command and the `Loader` go by this.

The order is fixed. `--hold-out` divides the whole dataset, so that no other option moves an episode from one
side to the other. `--episodes` and `--exclude-episodes` narrow that side, and `--best` ranks what is left.
Steps are chosen last, so trimming never changes which episodes are the best.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Flags, Floats, Ints, Json
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.episode_lists import EpisodeFinder, episodes_text, steps_by_episode
from rlstats.datasets.idle import find_moves
from rlstats.datasets.provenance import read_origin
from rlstats.datasets.steps import reward_field
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError, UsageError, counted, log, some
from rlstats.parallel.job import Job
from rlstats.sampling.schemes import best_of
from rlstats.segments import Segments
from rlstats.selectors import format_ranges


class Choice(NamedTuple):
    """The chosen episodes. Steps count in the untrimmed dataset."""

    episodes: Ints
    """Their positions, ascending."""
    first: Ints
    """The first step that is kept of each."""
    stop: Ints
    """The step after the last that is kept."""
    keeps_ending: Flags
    """Whether the last kept step inherits the termination and the other flags of the last stored one.

    It does where nothing but rest is gone from the end. Any other episode is cut short.
    """


def recorded_choice(options: Mapping[str, Any]) -> Json:
    """Return those of the `EpisodeKeywords` that choose anything, as JSON holds them, with their files read.

    The result serves as the `options` of `choose` and `narrowed`. It is empty if nothing is asked for.
    """
    record = {
        "episodes": episodes_text(options.get("episodes"), "--episodes"),
        "exclude_episodes": episodes_text(options.get("exclude_episodes"), "--exclude-episodes") or None,
        "split": options.get("split"),
        "best": options.get("best"),
        "trim_idle": options.get("trim_idle") or None,
        "keep_steps": steps_by_episode(options.get("keep_steps")) or None,
    }
    if (share := options.get("hold_out")) is not None:
        split, seed = record["split"] or "train", options.get("split_seed") or 0
        if not 0 < share < 1:
            raise UsageError(f"--hold-out takes a share between 0 and 1, such as 0.1, not {share!r}.")
        if split not in ("train", "val"):
            raise UsageError(f"--hold-out makes the splits train and val, not {split!r}. Name one of those.")
        if seed < 0:
            raise UsageError(f"--split-seed takes a whole number from 0, not {seed}.")
        record |= {"hold_out": share, "split": split, "split_seed": seed}
    elif options.get("split_seed"):
        raise UsageError("--split-seed decides which episodes --hold-out draws. Give that too.")
    return {name: value for name, value in record.items() if value is not None}


def narrowed(
    dataset: Dataset, options: Mapping[str, Any], job: Job | None = None
) -> tuple[Dataset, Ints | None]:
    """Return a view whose episodes have only their kept steps, and the chosen positions, or None for all.

    `options` holds `EpisodeKeywords`. The view is the dataset itself if no episode is trimmed. With a job,
    every rank must call this, and only the first reads the data.
    """
    if not (record := recorded_choice(options)):
        return dataset, None
    choice = (job or Job()).team.on_root(lambda: choose(dataset, record))
    is_all = record.keys() <= {"trim_idle", "keep_steps"} and len(choice.episodes) == len(dataset.episodes)
    return dataset.trimmed(*choice), None if is_all else choice.episodes


def choose(dataset: Dataset, options: Mapping[str, Any], among: Ints | None = None) -> Choice:
    """Return what the `EpisodeKeywords` in `options` choose of the episodes `among`, or of all."""
    dataset, record = dataset.untrimmed, recorded_choice(options)
    episodes = np.arange(len(dataset.episodes)) if among is None else among
    if record:
        dataset.require_episodes("choosing episodes")
    if record.keys() & {"best", "trim_idle", "keep_steps"}:
        dataset.require_steps("choosing steps")
    if "hold_out" in record:
        episodes = _held_out(episodes, record["hold_out"], record["split_seed"], record.pop("split"))
    finder = EpisodeFinder(dataset)
    if "split" in record:
        episodes = episodes[_in_split(dataset, record["split"])[episodes]]
    if "episodes" in record:
        episodes = episodes[finder.listed(record["episodes"], "--episodes")[episodes]]
    if "exclude_episodes" in record:
        episodes = episodes[~finder.listed(record["exclude_episodes"], "--exclude-episodes")[episodes]]
    if "best" in record and len(episodes):
        episodes = np.sort(episodes[best_of(_returns(dataset, episodes), record["best"])])
    first, stop = (ends[episodes] for ends in finder.steps(record.get("keep_steps", {})))
    choice = Choice(episodes, first, stop, stop == dataset.episodes.length[episodes])
    choice = _without_rest(dataset, choice) if "trim_idle" in record and len(episodes) else choice
    if not len(choice.episodes):
        raise RlstatsError(f"no episodes of {dataset.name} are selected. Widen --episodes or --split.")
    return choice


def _held_out(episodes: Ints, share: float, seed: int, split: str) -> Ints:
    """Divide whole episodes at random, and return those of the split `train` or `val`."""
    if len(episodes) < 2:
        raise RlstatsError("--hold-out needs two episodes or more to divide. Add data, or leave it out.")
    held = int(np.clip(round(share * len(episodes)), 1, len(episodes) - 1))
    # NumPy promises the bits of a generator for all its versions, but not its permutations.
    shuffled = episodes[np.argsort(np.random.PCG64(seed).random_raw(len(episodes)), kind="stable")]
    return np.sort(shuffled[:held] if split == "val" else shuffled[held:])


def _returns(dataset: Dataset, episodes: Ints) -> Floats:
    """Return the sum of each episode's rewards."""
    field = reward_field(dataset, "For --best, name it, as in --role score=reward.")
    stream, returns = Stream(dataset, field, episodes), np.full(len(dataset.episodes), np.nan)
    sums, rows = np.zeros(len(stream.episodes)), Segments(stream.bounds[1:])
    for start, stop in itertools.pairwise(stream.cuts.tolist()):
        touched, parts = rows.sums(start, stream.read(start, stop).astype(np.float64).ravel())
        sums[touched] += parts
    returns[stream.episodes] = sums
    if len(odd := episodes[~np.isfinite(returns[episodes])]):
        raise RlstatsError(
            f"{dataset.name}: --best cannot rank {_named(dataset, odd)}, where {field.name} is missing, NaN "
            "or infinite. Repair the data, or leave that out with --exclude-episodes."
        )
    return returns[episodes]


def _without_rest(dataset: Dataset, choice: Choice) -> Choice:
    """Narrow a choice to the steps that move. An episode that is left with none is dropped."""
    episodes, moves = choice.episodes, find_moves(dataset, choice.episodes)
    first, stop = np.maximum(choice.first, moves.first), np.minimum(choice.stop, moves.stop)
    left, before = first < stop, int((choice.stop - choice.first).sum())
    idle = before - int((stop - first)[left].sum())
    log.info("--trim-idle leaves out %s of %s", f"{idle:,}", counted(before, "step"))
    if idle and moves.is_still.any():
        log.warning(
            "nothing moves in %s, so there is no rest to tell from a move, and all of it stays. To leave it "
            "out, use --exclude-episodes",
            _named(dataset, episodes[moves.is_still]),
        )
    if moves.ends_rewarded.any():
        log.warning(
            "rest stays at the end of %s, since a reward or a flag changes in it. To cut it all the same, "
            "use --keep-steps",
            _named(dataset, episodes[moves.ends_rewarded]),
        )
    return Choice(episodes[left], first[left], stop[left], choice.keeps_ending[left])


def _named(dataset: Dataset, episodes: Ints) -> str:
    more = f" and {counted(len(episodes) - 1, 'other')}" * (len(episodes) > 1)
    return dataset.describe_episode(int(episodes[0])) + more


def as_positions(chosen: Ints, count: int) -> str:
    """Return a choice as text that is refused by a dataset with another number of episodes."""
    return f"{format_ranges(chosen) or '0:0'} of {count}"


def _in_numbered_split(dataset: Dataset, split: str, numbered_by: Field) -> Flags:
    stream, chosen = Stream(dataset, numbered_by), np.zeros(len(dataset.episodes), bool)
    numbers, sources = stream.take(stream.bounds[:-1]).ravel(), dataset.part_sources[dataset.episodes.part]
    for source in range(len(dataset.sources)):
        for span in dataset.layout.split(dataset.store(source), split):
            first, stop = map(int, span.split(":"))
            chosen |= (sources == source) & (numbers >= first) & (numbers < stop)
    return chosen


def _in_split(dataset: Dataset, split: str) -> Flags:
    if dataset.layout.numbered_by:
        return _in_numbered_split(dataset, split, dataset.field(dataset.layout.numbered_by))
    counts = np.bincount(dataset.part_sources[dataset.episodes.part], minlength=len(dataset.sources))
    entries = [read_origin(dataset.store(source), count)[1] for source, count in enumerate(counts.tolist())]
    # A copy in a layout that has no splits keeps them in the record of its origin.
    if (is_recorded := np.array([split in one.get("splits", ()) for own in entries for one in own])).any():
        return is_recorded
    numbers = {
        (source, name.rpartition("/")[2]): part
        for part, (source, name) in enumerate(
            zip(dataset.part_sources.tolist(), dataset.part_names, strict=True)
        )
    }
    chosen = np.zeros(len(dataset.part_names), bool)
    for source in range(len(dataset.sources)):
        store = dataset.store(source)
        names = dataset.layout.split(store, split)
        if unknown := [name for name in names if (source, name) not in numbers]:
            raise RlstatsError(
                f"{store.location}: the split {split} lists {some(unknown)}, which the file lacks. Repair "
                f"the mask."
            )
        chosen[[numbers[source, name] for name in names]] = True
    return chosen[dataset.episodes.part]
