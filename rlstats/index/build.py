"""`build_index`: check the options, choose the rows, and write the priorities and their trees to disk."""

from __future__ import annotations

import contextlib
import itertools
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

import rlstats.index.files as files
from rlstats.aliases import Flags, Floats, Ints, Json, PathLike
from rlstats.arguments import IndexKeywords, JobKeywords, ReadingKeywords
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.description import Description, as_json
from rlstats.datasets.episode_choice import narrowed, recorded_choice
from rlstats.datasets.field_choice import select_fields
from rlstats.datasets.steps import as_mask, step_counts
from rlstats.describe.needs import require_rows
from rlstats.describe.opening import open_dataset
from rlstats.describe.saved import structure_of
from rlstats.describe.summary import tell_how_it_is_read
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import RlstatsError, UsageError, io_errors, log
from rlstats.files.location import Location
from rlstats.files.places import anonymously, is_anonymous, local_path, locate_datasets
from rlstats.files.staging import Stage, flush
from rlstats.index.files import ArrayFile, DatasetEntry, Header, is_index
from rlstats.index.folder import lock_as_writer
from rlstats.index.origin import checksums_of, episodes_of_split, kept_steps_of, sources_of
from rlstats.index.priorities import IndexBuild, Priorities, priorities_of, qlearning_lengths
from rlstats.index.priority_index import PriorityIndex
from rlstats.kernels.trees import FAN
from rlstats.keywords import PATH, TEXT, pick, takes_options
from rlstats.parallel.job import staged_together, start_job
from rlstats.sampling import sampler, tree
from rlstats.sampling.schemes import BY_RETURN, Scheme
from rlstats.sampling.tree import check_number
from rlstats.segments import Segments
from rlstats.selectors import as_list, format_ranges
from rlstats.storage.guard import GuardedOutput

# The nodes of a tree that are summed at a time.
_NODES_BLOCK = FAN**6


@takes_datasets
@takes_options(IndexKeywords, output=PATH, by=TEXT)
def build_index(
    datasets: Source, output: PathLike, by: str, **options: Unpack[IndexKeywords]
) -> PriorityIndex:
    """Write an index in which a row's chance follows (priority + epsilon) ** alpha, and open it to read.

    `by` is field:KEY, file:PATH.npy, rank:KEY, uniform, reward, return, rw, aw or top. `keys` and `exclude`
    choose the observations that aw uses. Rows of episodes and steps that are not chosen keep their numbers,
    and are never drawn. With `nonfinite="skip"` nor are those whose score is NaN or infinite, and such a
    reward adds nothing to a return.
    """
    with start_job(**pick(options, JobKeywords)) as job, anonymously(options["anonymous"]):
        scheme = Scheme.parse(by, options)
        paths = locate_datasets(datasets)
        keys, exclude = as_list(options["keys"]), as_list(options["exclude"])
        shares = _checked_shares(options["dataset_weights"], len(paths))
        window = options["window"] or 1
        if (keys or exclude) and scheme.kind != "aw":
            raise UsageError(
                "-k and --exclude choose the observations of the scheme aw. The field of any other goes "
                "after a colon, as in field:KEY or return:KEY."
            )
        inputs: list[Location | str] = [*paths, *filter(None, [scheme.file])]
        target = GuardedOutput(local_path(output), inputs, options["force"], is_index)
        job.team.on_root(target.check)
        said = Description.of(**pick(options, ReadingKeywords))
        with open_dataset(paths, job, said) as dataset:
            target = replace(target, inputs=[*inputs, *dataset.input_paths()], sealed=dataset.input_paths())
            job.team.on_root(target.check)
            require_rows(dataset, [], None, job, were_named=bool(scheme.key))
            dataset.require_steps("numbering its steps")
            if job.team.is_root:
                tell_how_it_is_read(dataset)
            choice = recorded_choice(options)
            view, chosen = narrowed(dataset, choice, job)
            arguments = np.array([source.argument for source in dataset.sources])
            owners = arguments[dataset.part_sources[dataset.episodes.part]]
            selected = as_mask(chosen, len(owners)) & (True if shares is None else shares[owners] > 0)
            steps = step_counts(dataset, scheme.key)
            is_qlearning = options["numbering"] == "d4rl"
            rows = Segments.of_lengths(qlearning_lengths(dataset, job) if is_qlearning else steps)
            observations = _observations(dataset, keys, exclude) if scheme.kind == "aw" else []
            skip = options["nonfinite"] == "skip"
            build = IndexBuild(
                dataset, job, steps, view.episodes, rows, selected, window, skip, observations, is_qlearning
            )
            _check_window(build)
            header = _header(build, scheme, options, choice, said, chosen, shares)
            ends = np.append(0, rows.ends)[owners.searchsorted(np.arange(len(paths)), "right")]
            with _staged(target, build, scheme) as stage:
                leaves = files.tree_files(stage.output, rows.rows)[0]
                priorities = priorities_of(scheme, build, stage.scratch)
                totals = _write_leaves(leaves, build, scheme, Segments(ends), *priorities)
                del priorities  # They may map a scratch file, which NFS could then not remove.
                scales = _scales(totals, shares, paths, scheme)
                if shares is not None:
                    _rescale(leaves, build, Segments(ends), scales)
                if job.team.size > 1:
                    flush(stage.output)  # The root's flush does not reach the caches of other machines.
                dataset.verify_unchanged(job)
                entries = map(DatasetEntry, _recorded(paths, target.local), ends.tolist(), scales.tolist())
                job.team.on_root(lambda: _write_trees(stage.output, replace(header, datasets=tuple(entries))))
    return PriorityIndex.open(output)


def _observations(dataset: Dataset, keys: list[str], exclude: list[str]) -> list[Field]:
    """Return the fields from which the scheme aw predicts returns."""
    fields = select_fields(dataset, keys, exclude, lambda f: f.role == "observation" and f.kind == "numeric")
    if not fields:
        raise RlstatsError(f"{dataset.name} has no observations for aw. Name them with -k, or use rw.")
    return fields


def _header(
    build: IndexBuild,
    scheme: Scheme,
    options: IndexKeywords,
    choice: Json,
    said: Description,
    chosen: Ints | None,
    shares: Floats | None,
) -> Header:
    """Return the header, but for the datasets and the roots of the trees, which need the leaves."""
    dataset, sources = build.dataset, sources_of(build.dataset)
    choices = {
        "window": options["window"],
        "episodes": chosen is not None and format_ranges(chosen),
        **{name: choice.get(name) for name in ("split", "hold_out", "split_seed", "best", "trim_idle")},
        "nonfinite": build.skip_nonfinite and "skip",
        "keys": as_list(options["keys"]),
        "exclude": as_list(options["exclude"]),
        "dataset_weights": shares is not None and shares.tolist(),
    }
    reading = said.only("episode_ends", "episode_pattern", "role").record() | {
        "layout": dataset.layout.name,
        "stated": json.dumps(as_json(dataset.sources[0].said.answers)),
        "shown": json.dumps(structure_of(dataset)),
        "numbering": options["numbering"],
    }
    if is_anonymous() and dataset.is_remote:
        reading["credentials"] = "none"
    if scheme.key and not (dataset.has_episodes or dataset.layout.stepped):
        reading["rows_of"] = scheme.key
    # The index always depends on the rewards, since scores from elsewhere are mostly made from those.
    roles = ("reward", "flag") if options["numbering"] == "d4rl" else ("reward",)
    fields = [f for f in dataset.fields.values() if f.role in roles or f.name == scheme.key]
    names = {f.name for f in (*fields, *build.observations) if f.kind == "numeric" and not f.problem}
    return Header(
        rows=build.rows.rows,
        episodes=len(build.rows),
        episodes_crc32=zlib.crc32(build.rows.ends.astype(files.WHOLE).data),
        alpha=scheme.alpha,
        epsilon=sampler.EPSILON if options["epsilon"] is None else scheme.epsilon,
        # Importance correction would undo the rebalancing that these options are for.
        beta=0.0 if scheme.kind in BY_RETURN or shares is not None else sampler.BETA,
        scheme=scheme.record() | {name: value for name, value in choices.items() if value},
        reading=reading,
        datasets=(),
        sources=sources,
        total=0,
        smallest=0,
        revision=0,
        pending=(),
        checksums=checksums_of(dataset, names, chosen, build.job) if any(s.stamp for s in sources) else {},
        split_episodes=episodes_of_split(dataset, None if "hold_out" in choice else options["split"]),
        kept_steps=kept_steps_of(dataset, build.kept),
    )


@contextlib.contextmanager
def _staged(target: GuardedOutput, build: IndexBuild, scheme: Scheme) -> Iterator[Stage]:
    """Give a staged folder with the arrays of an index in it, and publish it if all goes well."""
    team, rows = build.job.team, build.rows
    with io_errors(f"write {target.path}"), contextlib.ExitStack() as held:
        if team.is_root and (target.local / files.EPISODES).is_file():
            # The index that this one replaces must not be in use by a writer.
            held.callback(lock_as_writer(target.local).release)
        stage = held.enter_context(staged_together(build.job, target))
        if team.is_root:
            ends = ArrayFile(stage.output / files.EPISODES, files.WHOLE, len(rows))
            arrays = [*files.tree_files(stage.output, rows.rows), ends]
            stage.require_space(sum(one.nbytes for one in arrays) + 8 * rows.rows * (scheme.kind == "rank"))
            stage.output.mkdir()
            for array in arrays:
                array.create()
            ends.write(0, rows.ends)
            arrays[0].write(rows.rows, np.full(-rows.rows % FAN, tree.BARRED))
        team.barrier()
        yield stage


def _write_leaves(
    file: ArrayFile, build: IndexBuild, scheme: Scheme, datasets: Segments, read: Priorities, chunk_rows: int
) -> Floats:
    """Write (priority + epsilon) ** alpha for each row, and return the sum of that in each dataset."""

    def write(rows: range, barred: Flags) -> tuple[slice, Floats]:
        priorities = read(rows, barred)
        priorities += scheme.epsilon  # Even adding zero turns a score of -0.0, which means BARRED, into 0.0.
        leaves = tree.leaves_for(priorities, scheme.alpha)
        leaves[barred] = tree.BARRED
        if not leaves[at := int(leaves.argmax())] <= tree.LARGEST_LEAF:
            raise RlstatsError(
                f"the priority of row {rows.start + at} under {scheme.by}, {priorities[at]:g}, is too large "
                "to be summed. Scale the scores down, or lower --alpha."
            )
        file.write(rows.start, leaves)
        return datasets.sums(rows.start, leaves)

    totals = np.zeros(len(datasets))
    for touched, sums in build.each_block("Writing priorities", write, chunk_rows):
        totals[touched] += sums
    return totals


def _scales(totals: Floats, shares: Floats | None, paths: list[Location], scheme: Scheme) -> Floats:
    """Return the factor on each dataset's leaves that gives it its share of the draws."""
    scales = np.ones(len(totals))
    if shares is not None:
        with np.errstate(all="ignore"):
            np.divide(shares * totals.sum(), totals, out=scales, where=shares > 0)
    if not totals.any() or not np.isfinite(scales).all():
        raise RlstatsError(
            f"no row of {paths[np.argmin(np.isfinite(scales))]} could be drawn: all that are admitted have "
            f"priority 0 under {scheme.by}. Add --epsilon, or change the scheme or the selection."
        )
    return scales


def _rescale(file: ArrayFile, build: IndexBuild, datasets: Segments, scales: Floats) -> None:
    def rescale(rows: range, _: Flags) -> None:
        file.write(rows.start, file.read(rows.start, rows.stop) * datasets.spread(scales, rows))

    build.each_block("Weighting datasets", rescale)


def _write_trees(folder: Path, header: Header) -> None:
    """Write each level of the trees from the one below it, in little memory, and then index.json."""
    leaves, *uppers = files.tree_files(folder, header.rows)
    below, low, high = [leaves], 0, leaves.length
    for start, end in itertools.pairwise(tree.level_starts(header.rows).tolist()):
        for at in range(low, high, _NODES_BLOCK):
            children = [file.read(at, min(at + _NODES_BLOCK, high)) for file in below]
            nodes = tree.parents_of(children[0], children[-1])
            for file, values in zip(uppers, nodes, strict=True):
                file.write(start + (at - low) // FAN, values)
        below, low, high = uppers, start, end
    header = replace(header, total=float(nodes[0][0]), smallest=float(nodes[1][0]))
    (folder / files.HEADER).write_bytes(header.to_bytes())


def _checked_shares(weights: Sequence[float] | None, count: int) -> Floats | None:
    if weights is None:
        return None
    shares = np.array([check_number("each of --dataset-weights", w, high=1e300) for w in weights])
    if len(shares) != count or not shares.any():
        raise UsageError(
            f"--dataset-weights needs one number for each of the {count} datasets named (a folder is one), "
            f"not all zero, but got {shares.tolist()}."
        )
    return np.asarray(shares / shares.sum())


def _check_window(build: IndexBuild) -> None:
    dataset, window = build.dataset, build.window
    lengths = (build.stops - build.kept.first_step)[build.selected]
    if window > 1:
        dataset.require_episodes("windows")
    if not (lengths > 0).any():
        raise RlstatsError(f"no rows of {dataset.name} are left to draw. Widen the selection.")
    if lengths.max() < window:
        raise RlstatsError(
            f"no episode of {dataset.name} holds a window of {window:,} steps: the longest selected has "
            f"{lengths.max():,}. Use a shorter --window."
        )
    if window > 1 and build.job.team.is_root and (short := np.count_nonzero(lengths < window)):
        log.warning("%d of %d episodes are shorter than the window, and are never drawn", short, len(lengths))


def _recorded(datasets: list[Location], output: Path) -> Iterator[str]:
    """Yield the paths to record. One under the index's parent is relative, so the two can move together."""
    home = output.parent.resolve()
    for dataset in (dataset.absolute() for dataset in datasets):
        place = dataset.local and dataset.local.parent.resolve() / dataset.name
        yield str(place.relative_to(home) if place and place.is_relative_to(home) else place or dataset)
