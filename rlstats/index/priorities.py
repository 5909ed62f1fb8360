"""The priority of each row under each scheme, and the passes over the data that a scheme needs first."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.dataset import Dataset, Episodes, Field
from rlstats.datasets.steps import StepReader, is_scalar, reward_field
from rlstats.describe.needs import require_rows
from rlstats.describe.summary import warn_about_storage
from rlstats.errors import RlstatsError, log
from rlstats.index.array_files import NumberFile
from rlstats.index.files import REAL, ArrayFile
from rlstats.parallel.job import Job
from rlstats.sampling import schemes
from rlstats.sampling.schemes import Scheme
from rlstats.segments import Segments

R = TypeVar("R")
# The rows of a block. It grows to hold a stored chunk, which several blocks would each decode again.
_LEAST_BLOCK, _MOST_BLOCK = 1 << 18, 1 << 24
Priorities = Callable[[range, Flags], Floats]
"""Returns a new array for a block of rows, given which of them are barred. Those get any valid priority."""


class Scores(NamedTuple):
    """One number for each row of an index."""

    read: Callable[[range], Floats]
    describe: Callable[[int], str]
    """Says where a row's number is stored, for a message."""
    chunk_rows: int = 1


@dataclass(frozen=True)
class IndexBuild:
    """The rows of a new index, and which of them may be drawn."""

    dataset: Dataset
    """Untrimmed, since rows keep their numbers."""
    job: Job
    steps: Ints
    """The steps of each episode."""
    kept: Episodes
    """The episodes as they are trimmed."""
    rows: Segments
    """The rows of each episode, which are its first steps. D4RL's numbering may leave out the last one."""
    selected: Flags
    window: int = 1
    skip_nonfinite: bool = False
    observations: Sequence[Field] = ()
    """The fields from which the scheme aw predicts returns."""
    is_qlearning: bool = False

    @functools.cached_property
    def stops(self) -> Ints:
        """The step of each episode after its last kept row."""
        spare = self.dataset.episodes.length - self.kept.first_step - self.kept.length
        # D4RL's numbering leaves out the last step of an episode that is cut short.
        is_dropped = (self.rows.lengths < self.steps) | (~self.kept.keeps_ending & self.is_qlearning)
        return np.asarray(self.steps - spare - is_dropped)

    @functools.cached_property
    def _first_barred(self) -> Ints:
        """Each episode's row from which on none is selected, or starts a whole window."""
        return np.where(self.selected, self.rows.starts + self.stops - self.window + 1, 0)

    def each_block(self, phase: str, work: Callable[[range, Flags], R], chunk_rows: int = 1) -> list[R]:
        """Call `work` with each block of rows and a mask of its barred rows. All ranks get all results."""
        size = min(max(_LEAST_BLOCK, chunk_rows), _MOST_BLOCK)
        blocks = [range(at, min(at + size, self.rows.rows)) for at in range(0, self.rows.rows, size)]
        firsts = self.rows.starts + self.kept.first_step if self.kept.first_step.any() else None

        def one(number: int) -> R:
            rows = blocks[number]
            numbers = np.arange(rows.start, rows.stop)
            barred = numbers >= self.rows.spread(self._first_barred, rows)
            if firsts is not None:
                barred |= numbers < self.rows.spread(firsts, rows)
            return work(rows, barred)

        costs = np.array([8 * len(block) for block in blocks], np.int64)
        return self.job.map(phase, costs, one, bytes_each=64 * len(blocks[0]))

    def read(
        self, scores: Scores, rows: range, barred: Flags, fill: float = 0, signed: bool = True
    ) -> Floats:
        """Return a block's checked scores, with `fill` in barred rows. Skipped rows are added to `barred`."""
        values = scores.read(rows)
        if self.skip_nonfinite:
            barred |= ~np.isfinite(values)
        values[barred] = 0
        lowest = -np.finfo(np.float64).max if signed else 0.0
        if not (values.min() >= lowest and values.max() < np.inf):
            at = int(np.argmin((values >= lowest) & (values < np.inf)))
            remedy = (
                "but a priority cannot be negative. Take absolute values of TD errors, shift advantages to "
                "start at 0, or use a scheme that takes any sign: rank:KEY, rank:file:PATH.npy or reward:KEY."
                if np.isfinite(values[at])
                else "which gives no priority. Replace it (a score of 0 is never drawn), pass over such rows "
                "with --nonfinite skip, or leave its episode out with --episodes."
            )
            raise RlstatsError(f"{scores.describe(rows.start + at)} is {values[at]:g}, {remedy}")
        values[barred] = fill
        return values

    def check_storage(self, fields: list[Field]) -> None:
        warn_about_storage(self.dataset, fields)
        require_rows(self.dataset, fields, np.flatnonzero(self.selected), self.job, were_named=True)


def priorities_of(scheme: Scheme, build: IndexBuild, scratch: Path) -> tuple[Priorities, int]:
    """Return the scheme's priorities, and the rows in a stored chunk of whatever they read."""
    if scheme.kind == "uniform":
        return lambda rows, _: np.ones(len(rows)), 1
    if scheme.kind in schemes.BY_RETURN:
        by_episode = _by_return(scheme, build)
        return lambda rows, _: build.rows.spread(by_episode, rows), 1
    scores = _scores_for(scheme, build)
    if scheme.kind == "reward":
        return _by_reward(scores, build), scores.chunk_rows
    if scheme.kind == "rank":
        return _by_rank(scores, build, scratch), scores.chunk_rows
    return functools.partial(build.read, scores, signed=False), scores.chunk_rows


def _scores_for(scheme: Scheme, build: IndexBuild) -> Scores:
    """Return the file or the field that a scheme names, or else the rewards."""
    if not scheme.file:
        remedy = f"Name the field, as in {scheme.kind}:KEY, or use another scheme."
        field = build.dataset.field(scheme.key) if scheme.key else reward_field(build.dataset, remedy)
        scores = _field_scores(field, build)
        build.check_storage([field])
        return scores
    file = NumberFile(Path(scheme.file).expanduser())
    if file.length != build.rows.rows:
        other = "--numbering file" if file.length == build.steps.sum() else "--numbering d4rl"
        raise RlstatsError(
            f"{file.path} holds {file.length:,} scores, but the index has {build.rows.rows:,} rows. Give one "
            f"for every row, selected or not, or see whether they follow {other}."
        )
    return Scores(lambda rows: file.read(rows).astype(np.float64), lambda row: f"{file.path}: row {row}")


def _field_scores(field: Field, build: IndexBuild) -> Scores:
    """Episodes that are not selected are not read, and their scores are zeros."""
    if not field.problem and not is_scalar(field):
        raise RlstatsError(
            f"{build.dataset.name}: {field.name} has rows of {field.dtype} {field.row_shape}, not one number "
            "a step. Choose another field, or work the scores out yourself and pass file:scores.npy."
        )
    reader = StepReader.of(build.dataset, field, build.selected, build.steps)
    is_stored_alike = np.array_equal(reader.lengths, build.rows.lengths)

    def read(rows: range) -> Floats:
        if is_stored_alike:  # Then no row needs looking up, which would take longer than the rest of a build.
            return reader.stream.read(rows.start, rows.stop).astype(np.float64).ravel()
        values, wanted = np.zeros(len(rows)), np.flatnonzero(build.rows.spread(build.selected, rows))
        if len(wanted):
            values[wanted] = reader.read(*build.rows.locate(wanted + rows.start)).ravel()
        return values

    def describe(row: int) -> str:
        return reader.stream.describe(int(reader.rows(*build.rows.locate(np.array([row])))[0]))

    return Scores(read, describe, max((array.spec.chunks or (1,))[0] for array in field.arrays))


def _by_reward(scores: Scores, build: IndexBuild) -> Priorities:
    def extremes(rows: range, barred: Flags) -> tuple[float, float]:
        values = build.read(scores, rows, barred)[~barred]
        return values.min(initial=np.inf), values.max(initial=-np.inf)

    lows, highs = zip(*build.each_block("Reading rewards", extremes, scores.chunk_rows), strict=True)
    low, high = min(lows), max(highs)
    if low == high and build.job.team.is_root:
        log.warning("every reward is %g, so the index is uniform", low)
    return lambda rows, barred: schemes.unit_range(build.read(scores, rows, barred, low), low, high)


def _by_rank(scores: Scores, build: IndexBuild, scratch: Path) -> Priorities:
    """Sort the scores in a mapped file, so that memory does not limit their number."""
    file, team = ArrayFile(scratch / "sorted.npy", REAL, build.rows.rows), build.job.team
    # Barred rows come last, so they take no rank from the others.
    read = functools.partial(build.read, scores, fill=-np.inf)

    def copy(rows: range, barred: Flags) -> None:
        file.write(rows.start, read(rows, barred))

    def sort() -> None:
        pages, values = file.map(mmap.ACCESS_WRITE)
        values.sort()
        if team.size > 1:
            pages.flush()

    team.on_root(file.create)
    build.each_block("Reading scores", copy, scores.chunk_rows)
    team.on_root(sort)
    ascending = file.map(mmap.ACCESS_READ)[1]
    return lambda rows, barred: schemes.of_ranks(read(rows, barred), ascending)


def _by_return(scheme: Scheme, build: IndexBuild) -> Floats:
    """Return each episode's priority. Returns count all kept steps, whatever the numbering and the window."""
    dataset, counted = build.dataset, build.selected & (build.steps > 0)
    dataset.require_episodes("returns")
    whole = replace(build, rows=Segments.of_lengths(build.steps), window=1, is_qlearning=False)
    rewards, returns, priorities = _scores_for(scheme, whole), np.zeros(len(counted)), np.zeros(len(counted))

    def add_up(rows: range, barred: Flags) -> tuple[slice, Floats]:
        return whole.rows.sums(rows.start, whole.read(rewards, rows, barred))

    for episodes, sums in whole.each_block("Reading rewards", add_up, rewards.chunk_rows):
        returns[episodes] += sums
    if not np.abs(returns).max() < 1e300:
        episode = dataset.describe_episode(int(np.argmin(np.abs(returns) < 1e300)))
        raise RlstatsError(f"{dataset.name}: the return of {episode} overflows. Check its rewards.")
    firsts = None
    if observations := list(build.observations):
        build.check_storage(observations)
        firsts = np.concatenate([_first_rows(field, build, counted) for field in observations], axis=1)
    priorities[counted] = build.job.team.on_root(lambda: schemes.of_returns(scheme, returns[counted], firsts))
    return priorities


def _first_rows(field: Field, build: IndexBuild, counted: Flags) -> Floats:
    """Return the field's first row in each counted episode, with the shape (episodes, columns)."""
    reader, episodes = StepReader.of(build.dataset, field, counted, build.steps), np.flatnonzero(counted)
    batches = np.array_split(episodes, -(-len(episodes) // 256))
    parts = build.job.map(
        "Reading first observations",
        np.array([len(batch) * field.row_bytes for batch in batches], np.int64),
        lambda number: reader.take(batches[number], build.kept.first_step[batches[number]]),
        bytes_each=reader.stream.bytes_to_read,
    )
    table = np.concatenate(parts, dtype=np.float64).reshape(len(episodes), -1)
    if len(bad := episodes[~np.isfinite(table).all(axis=1)]):
        place = reader.stream.describe(int(reader.rows(bad, build.kept.first_step[bad])[0]))
        raise RlstatsError(
            f"{place} is not finite, so aw cannot predict a return from it. Leave the episode out with "
            "--episodes, or the field with -k."
        )
    return table


def qlearning_lengths(dataset: Dataset, job: Job) -> Ints:
    """Return each episode's rows in `qlearning_dataset`, which drops timeouts and a file's last row."""
    fields = [field for field in dataset.fields.values() if field.signal == "timeout" and field.per_step]
    if dataset.layout.name != "d4rl" or len(fields) != 1:
        raise RlstatsError(
            f"{dataset.name}: --numbering d4rl needs the d4rl layout and one field of timeouts, since "
            "without that D4RL goes by a step limit that is not in the file. Add the field."
        )
    table = dataset.episodes
    whole = IndexBuild(
        dataset, job, table.length, table, Segments.of_lengths(table.length), np.ones(len(table), bool)
    )
    flags = _field_scores(fields[0], whole)
    found = whole.each_block("", lambda rows, _: flags.read(rows).nonzero()[0] + rows.start, flags.chunk_rows)
    episodes, steps = whole.rows.locate(timeouts := np.concatenate(found))
    if len(inside := timeouts[steps != table.length[episodes] - 1]):
        raise RlstatsError(
            f"{flags.describe(int(inside[0]))} is a timeout inside an episode, which --numbering d4rl would "
            f"leave a gap in. Add {fields[0].name} to --episode-ends."
        )
    dropped = np.diff(table.part, append=-1) != 0
    dropped[episodes] = True
    return np.asarray(np.maximum(table.length - dropped, 0))
