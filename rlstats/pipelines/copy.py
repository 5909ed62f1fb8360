"""`rlstats.copy`, which writes the chosen episodes and steps of datasets in a layout that trainers read."""

from __future__ import annotations

from typing import Unpack

from rlstats.aliases import PathLike
from rlstats.arguments import CopyKeywords, JobKeywords, ReadingKeywords
from rlstats.datasets.description import Description
from rlstats.datasets.field_choice import read_records
from rlstats.describe.opening import open_dataset
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import log
from rlstats.files.places import anonymously, locate_datasets
from rlstats.keywords import PATH, pick, takes_options
from rlstats.parallel.job import start_job
from rlstats.pipelines.fit import fit
from rlstats.writers.publishing import Copied, guard_for, write_dataset


@takes_datasets
@takes_options(CopyKeywords, output=PATH)
def copy(datasets: Source, output: PathLike, **options: Unpack[CopyKeywords]) -> Copied:
    """Write the chosen episodes and steps as one new dataset, whole or not at all.

    The options are those of `rlstats copy`. `rename` maps old names of fields to new ones.
    """
    with start_job(**pick(options, JobKeywords)) as job, anonymously(options["anonymous"]):
        paths = locate_datasets(datasets)
        job.team.on_root(guard_for(output, paths, options["force"]).check)
        with open_dataset(paths, job, Description.of(**pick(options, ReadingKeywords))) as dataset:
            guard = guard_for(output, [*paths, *dataset.input_paths()], options["force"])
            result, _ = write_dataset(dataset, guard, options, read_records(dataset, job), {}, job, fit)
    for note in result.notes:
        log.warning("%s", note)
    return result
