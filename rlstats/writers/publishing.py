"""Write a planned copy into a stage, read it back as any dataset is read, and publish it if it is right."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import PathLike
from rlstats.copying.steps import journaled
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Description
from rlstats.datasets.provenance import ORIGIN, Record
from rlstats.describe.opening import open_dataset
from rlstats.describe.summary import tell_how_it_is_read
from rlstats.errors import RlstatsError
from rlstats.files.fingerprints import stamp
from rlstats.files.location import Location
from rlstats.formats.stats import Stats
from rlstats.parallel.job import Job
from rlstats.storage.guard import GuardedOutput
from rlstats.storage.writer import Compression, to_json
from rlstats.tuning import TUNING
from rlstats.writers.columns import Changes
from rlstats.writers.encoding import channels_last
from rlstats.writers.extras import records
from rlstats.writers.lerobot_cameras import is_picture
from rlstats.writers.planning import plan_copy
from rlstats.writers.recording import Column, Options, Recording, Target, Work
from rlstats.writers.steps import FieldReader
from rlstats.writers.targets import TARGETS, format_of, own_target

# A description that lies beside a folder above the output is not about the copy.
_UNDESCRIBED = Description(file="the copy's own record", is_named=True)
_WRITTEN_FILES = re.compile(
    r"episode_[0-9]+\.hdf5|data/(main_data\.hdf5|metadata\.json)|(data|videos|meta/episodes)/.*\.(parquet|mp4)"
    r"|meta/(info|stats|modality|tasks|episodes|episodes_stats|rlstats(_origin|_pixels)?)\.(jsonl?|parquet)"
)


@dataclass(frozen=True)
class Copied:
    output: str
    layout: str
    format: str
    episodes: int
    steps: int
    fps: float | None
    fields: dict[str, str | None]
    """For each field of the copy, the field that it comes from, or None if it was made for the copy."""
    notes: Sequence[str]
    """What the copy could not keep as it was."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def guard_for(output: PathLike, inputs: Sequence[PathLike | Location], force: bool) -> GuardedOutput:
    return GuardedOutput(output, inputs, force, _is_a_copy, sealed=inputs)


def _is_a_copy(path: Path) -> bool:
    """Return whether --force may delete a folder: one that a copy wrote, and that holds nothing else."""
    with (
        contextlib.suppress(RlstatsError),
        open_dataset(path, None, _UNDESCRIBED, fingerprints=False) as found,
    ):
        stores = map(found.store, range(len(found.sources)))
        files = (file.relative_to(path).as_posix() for file in path.rglob("*") if not file.is_dir())
        is_only = found.sources[0].kind == "zarr" or all(map(_WRITTEN_FILES.fullmatch, files))
        return is_only and all(ORIGIN in store.attributes() for store in stores)
    return False


def write_dataset(
    dataset: Dataset,
    guard: GuardedOutput,
    options: Options,
    earlier: Sequence[Record],
    changes: Changes,
    job: Job,
    fit: Callable[..., Stats],
) -> tuple[Copied, Recording]:
    """Write the copy that the options ask for, whole or not at all. Every rank must call this."""
    layout = options["to"] or own_target(dataset)
    target, lossless, images = TARGETS[layout], options["lossless"], bool(options.get("images"))
    stored_as = format_of(dataset, target, guard.local, options["format"])
    compression = Compression.parse(options["compression"])
    recording = plan_copy(dataset, target, options, earlier, changes, job)
    tell_how_it_is_read(dataset)
    columns = [(c.name, c.row_shape, c.dtype.str, c.made_from) for c in recording.columns.values()]
    plan = records(recording, range(len(recording.kept))), columns, recording.tasks, recording.kept.flags_stop
    settings = layout, stored_as, compression, lossless, images, options["rename"], TUNING.copy_block_bytes

    tables = [number for number, source in enumerate(dataset.sources) if source.kind == "lerobot"]

    def side_files() -> list[str]:
        return [stamp(dataset.store(number).side_files()) for number in tables]

    with journaled(dataset, guard, job, options["resume"], (to_json(plan), settings), side_files) as journal:
        how = {"description": _UNDESCRIBED, "workers": job.workers, "memory": job.memory, "comm": job.team}
        measure = functools.partial(fit, journal.stage.output, **how)
        work = Work(journal.stage, journal, job, stored_as, compression, lossless, images, measure)
        target.write(recording, work)
        _verify(recording, target, work)
    notes = [*(f"with --allow-loss: {loss}" for loss in dict.fromkeys(recording.losses)), *recording.notes]
    fields = {name: column.made_from for name, column in recording.columns.items()}
    lengths = recording.kept.lengths
    return Copied(
        str(guard.local), layout, stored_as, len(lengths), int(lengths.sum()), recording.fps, fields, notes
    ), recording


def _verify(recording: Recording, target: Target, work: Work) -> None:
    """Compare the copy with its source. Videos are compared as they are written, packet by packet."""
    job, episodes = work.job, np.arange(len(recording.kept))
    job.team.barrier()

    def refuse(what: str) -> RlstatsError:
        return RlstatsError(
            f"{what} of the copy did not read back as written, so nothing was published. The disk may be "
            "failing, or the input changing. Run again without --resume."
        )

    with open_dataset(work.stage.output, job, _UNDESCRIBED, fingerprints=False) as written:
        if not np.array_equal(written.episodes.length, recording.kept.lengths):
            raise refuse("the episodes")
        if missing := [name for name in recording.columns if name not in written.fields]:
            raise refuse(missing[0])
        columns = [c for c in recording.columns.values() if written.fields[c.name].kind != "video"]
        readers = {
            c.name: FieldReader(written, written.fields[c.name], episodes, not _is_encoded_anew(c, target))
            for c in columns
        }
        blocks = [(c, rows) for c in columns for rows in recording.blocks(c)]

        def compare(number: int) -> None:
            column, rows = blocks[number]
            steps = recording.rows(column).locate(np.arange(rows.start, rows.stop))
            due = column.read(*steps)
            if _is_encoded_anew(column, target):
                due = np.array([channels_last(frame) for frame in due])
            if not _are_equal(due, readers[column.name].read(*steps)):
                raise refuse(column.name)

        costs = np.array([len(rows) * column.row_bytes for column, rows in blocks], np.int64)
        job.run("verifying", costs, compare, bytes_each=4 * TUNING.copy_block_bytes)


def _is_encoded_anew(column: Column, target: Target) -> bool:
    return target.layout == "lerobot" and column.kind == "frames" and is_picture(column)


def _are_equal(due: NDArray[Any], found: NDArray[Any]) -> bool:
    if due.dtype.hasobject:
        return bool(due.ravel().tolist() == found.ravel().tolist())
    return due.dtype == found.dtype and due.tobytes() == found.tobytes()
