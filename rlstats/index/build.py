"""`index build`: scores or rewards, in blocks, to priorities, to trees on disk."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlstats.aliases import Floats, PathLike
from rlstats.arguments import checks_arguments
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import ByField, Description, DescriptionSource, as_json
from rlstats.datasets.episode_choice import select_episodes
from rlstats.datasets.selection import select_fields
from rlstats.datasets.steps import as_mask, step_counts
from rlstats.describe.needs import require_rows, require_steps
from rlstats.describe.notices import tell_how_it_is_read
from rlstats.describe.opening import open_dataset
from rlstats.describe.saved import structure_of
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import RlstatsError, UsageError, io_errors, log, suggest
from rlstats.files.location import Location
from rlstats.files.places import anonymously, is_anonymous, local_path, locate_datasets
from rlstats.files.staging import Stage, flush
from rlstats.index.arrays import EPISODES, is_index
from rlstats.index.header import DatasetEntry
from rlstats.index.leaves import DatasetShares, write_leaves
from rlstats.index.locks import as_writer
from rlstats.index.origin import checksums_of, episodes_of_split, sources_of
from rlstats.index.priorities import IndexBuild, column_for, prepare
from rlstats.index.priority_index import PriorityIndex
from rlstats.index.rows import NUMBERINGS, Numbering, qlearning_lengths
from rlstats.index.writer import IndexWriter
from rlstats.parallel.job import Job, Progress, start_job
from rlstats.parallel.output import staged_together
from rlstats.sampling import sampler
from rlstats.sampling.schemes import BY_RETURN, Scheme
from rlstats.sampling.tree import check_count, check_number
from rlstats.selectors import Numbers, Patterns, as_list, format_ranges
from rlstats.storage.guard import GuardedOutput


@takes_datasets
@checks_arguments
def build_index(
    datasets: Source,
    output: PathLike,
    by: str,
    *,
    alpha: float | None = None,
    epsilon: float | None = None,
    temperature: float | None = None,
    top: float | None = None,
    window: int | None = None,
    dataset_weights: Sequence[float] | None = None,
    numbering: str = "file",
    nonfinite: str = "error",
    keys: Patterns = None,
    exclude: Patterns = None,
    episodes: Numbers = None,
    exclude_episodes: Numbers = None,
    split: str | None = None,
    layout: str | None = None,
    episode_ends: str | None = None,
    episode_pattern: str | None = None,
    roles: ByField = None,
    description: DescriptionSource = None,
    force: bool = False,
    anonymous: bool = False,
    workers: int | None = None,
    memory: int | str | None = None,
    comm: Any = None,
    progress: Progress | None = None,
) -> PriorityIndex:
    """Write an index in which a row's chance follows (priority + epsilon) ** alpha, and open it to read.

    `by` is field:KEY, file:PATH.npy, rank:KEY, uniform, reward, return, rw, aw or top. `window` admits only
    rows that start so many steps of one episode. `dataset_weights` are the datasets' shares of the draws.
    `numbering="d4rl"` numbers rows as `qlearning_dataset` does. `keys` and `exclude` choose the observations
    that aw uses. Rows outside `episodes` or `split` keep their numbers and are never drawn, and nor,
    with `nonfinite="skip"`, are those whose score is NaN or infinite. Such a reward adds nothing to a return.
    """
    with start_job(workers, memory, comm, progress) as job, anonymously(anonymous):
        scheme, paths = Scheme.parse(by, alpha, epsilon, temperature, top), locate_datasets(datasets)
        keys, exclude = as_list(keys), as_list(exclude)
        shares = _checked_shares(dataset_weights, len(paths))
        _check_options(scheme, window, numbering, nonfinite, keys + exclude)
        target = GuardedOutput(local_path(output), [*paths, *filter(None, [scheme.file])], force, is_index)
        job.team.on_root(target.check)
        said = Description.of(layout, episode_ends, episode_pattern, roles, description)
        with open_dataset(paths, job, said, wanted=[*keys, *filter(None, [scheme.key])]) as dataset:
            stores = dataset.input_paths()
            target = replace(target, inputs=[*target.inputs, *stores], sealed=stores)
            job.team.on_root(target.check)
            require_rows(dataset, [], None, job, were_named=bool(scheme.key))
            require_steps(dataset, "numbering its steps")
            if (window or 1) > 1:
                dataset.require_episodes("windows")
            if job.team.is_root:
                tell_how_it_is_read(dataset)
            chosen = select_episodes(dataset, episodes, split, exclude_episodes)
            arguments = np.array([source.argument for source in dataset.sources])
            owners = arguments[dataset.part_sources[dataset.episodes.part]]
            selected = as_mask(chosen, len(owners)) & (True if shares is None else shares[owners] > 0)
            steps = step_counts(dataset, scheme.key)
            lengths = qlearning_lengths(dataset, job) if numbering == "d4rl" else steps
            rows = Numbering(np.cumsum(lengths), selected)
            _check_window(dataset, rows, window or 1, job)
            mixture = DatasetShares(paths, rows.groups(owners, len(paths)), shares)
            choices = _given(
                window=window and int(window),
                episodes=None if chosen is None else format_ranges(chosen),
                split=split,
                nonfinite=None if nonfinite == "error" else nonfinite,
                keys=keys or None,
                exclude=exclude or None,
                dataset_weights=None if shares is None else shares.tolist(),
            )
            reading = said.only("episode_ends", "episode_pattern", "role").record() | _given(
                layout=dataset.layout.name,
                stated=json.dumps(as_json(dataset.sources[0].said.answers)),
                shown=json.dumps(structure_of(dataset)),
                numbering=numbering,
                credentials="none" if is_anonymous() and dataset.is_distant else None,
                rows_of=None if dataset.has_episodes or dataset.layout.stepped else scheme.key,
            )
            settings = {
                "epsilon": sampler.EPSILON if epsilon is None else scheme.epsilon,
                # Correction would undo the rebalancing that these are for.
                "beta": 0.0 if scheme.kind in BY_RETURN or shares is not None else sampler.BETA,
                "scheme": scheme.record() | choices,
                "reading": reading,
                "split_episodes": episodes_of_split(dataset, split),
            }
            plan = IndexBuild(dataset, steps, rows, window or 1, job, keys, exclude, nonfinite == "skip")
            if any(source.stamp for source in sources_of(dataset)):
                settings["checksums"] = checksums_of(
                    dataset, _made_from(plan, scheme, numbering), chosen, job
                )
            _write(target, plan, scheme, mixture, settings)
    return PriorityIndex.open(output)


def _made_from(plan: IndexBuild, scheme: Scheme, numbering: str) -> set[str]:
    """Return the fields whose values an index depends on.

    The rewards are always among them, since scores from elsewhere are mostly made from those.
    """
    dataset, roles = plan.dataset, ("reward", "flag") if numbering == "d4rl" else ("reward",)
    fields = [field for field in dataset.fields.values() if field.role in roles or field.name == scheme.key]
    if scheme.kind == "aw":
        fields += select_fields(
            dataset, plan.keys, plan.exclude, lambda f: f.role == "observation" and f.kind == "numeric"
        )
    return {field.name for field in fields if field.kind == "numeric" and not field.problem}


@contextlib.contextmanager
def _staged(target: GuardedOutput, job: Job) -> Iterator[Stage]:
    with io_errors(f"write {target.path}"), contextlib.ExitStack() as held:
        if job.team.is_root and (target.local / EPISODES).is_file():
            # The index that this one replaces must not be in use by a writer.
            held.callback(as_writer(target.local).release)
        yield held.enter_context(staged_together(job, target))


def _write(
    target: GuardedOutput, plan: IndexBuild, scheme: Scheme, mixture: DatasetShares, settings: dict[str, Any]
) -> None:
    team, rows = plan.job.team, plan.numbering
    column = column_for(scheme, plan)
    plan = replace(plan, chunk_rows=column.chunk_rows if column else 1)
    with _staged(target, plan.job) as stage:
        writer = IndexWriter(stage.output, rows.ends)
        if team.is_root:
            stage.require_space(writer.nbytes + (8 * rows.rows if scheme.kind == "rank" else 0))
        team.on_root(writer.create)
        priorities = prepare(scheme, column, plan, stage.scratch)
        scales = write_leaves(writer, plan, priorities, scheme, mixture)
        del priorities  # It may map a scratch file, which NFS could then not remove.
        if team.size > 1:
            flush(stage.output)  # The root's flush does not reach the caches of other machines.
        plan.dataset.verify_unchanged(plan.job)
        if team.is_root:
            parts = map(
                DatasetEntry,
                _recorded(mixture.paths, target.local),
                mixture.rows.ends.tolist(),
                scales.tolist(),
            )
            writer.finish(
                alpha=scheme.alpha, datasets=tuple(parts), sources=sources_of(plan.dataset), **settings
            )


def _check_options(
    scheme: Scheme, window: int | None, numbering: str, nonfinite: str, keys: Patterns
) -> None:
    if nonfinite not in ("error", "skip"):
        raise UsageError(f"--nonfinite is error or skip, not {nonfinite!r}.")
    if window is not None:
        check_count("--window", window)
    if numbering not in NUMBERINGS:
        raise UsageError(f"there is no numbering {numbering!r}. {suggest(numbering, NUMBERINGS)}")
    if as_list(keys) and scheme.kind != "aw":
        raise UsageError(
            "-k and --exclude choose the observations of the scheme aw. The field of any other goes after a "
            "colon, as in field:KEY or return:KEY."
        )


def _checked_shares(weights: Sequence[float] | None, count: int) -> Floats | None:
    if weights is None:
        return None
    shares = np.array([check_number("each of --dataset-weights", w, high=1e300) for w in weights])
    if len(shares) != count or not shares.any():
        raise UsageError(
            f"--dataset-weights needs one number for each of the {count} datasets named (a folder is one), "
            f"not all zero, but got {shares.tolist()}."
        )
    shares /= shares.sum()
    return shares


def _check_window(dataset: Dataset, rows: Numbering, window: int, job: Job) -> None:
    lengths = rows.lengths[rows.selected]
    if not lengths.any():
        raise RlstatsError(f"no rows of {dataset.name} are left to draw. Widen the selection.")
    if lengths.max() < window:
        raise RlstatsError(
            f"no episode of {dataset.name} holds a window of {window:,} steps: the longest selected has "
            f"{lengths.max():,}. Use a shorter --window."
        )
    if window > 1 and job.team.is_root and (short := np.count_nonzero(lengths < window)):
        log.warning("%d of %d episodes are shorter than the window, and are never drawn", short, len(lengths))


def _recorded(datasets: list[Location], output: Path) -> Iterator[str]:
    """Relative where the dataset lies under the index's folder, so that the two can be moved together."""
    home = output.parent.resolve()
    for dataset in (dataset.absolute() for dataset in datasets):
        place = dataset.local and dataset.local.parent.resolve() / dataset.name
        yield str(place.relative_to(home) if place and place.is_relative_to(home) else place or dataset)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
