"""What must be settled before a command reads a field's rows, whatever it does with them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Key, name_of
from rlstats.datasets.facts import Question
from rlstats.datasets.field import Field
from rlstats.describe.lost_chunks import lost_chunk
from rlstats.errors import RlstatsError
from rlstats.parallel.job import Job, share_of


def require_rows(
    dataset: Dataset, fields: Sequence[Field], chosen: Ints | None, job: Job, *, were_named: bool = False
) -> dict[str, int]:
    """Stop unless the rows of these fields are known to be data. Every rank must call this.

    Return how many chunks of each field its writer left out on purpose. A length that nothing explains
    is no obstacle to fields that `were_named`.
    """
    for key, question in dataset.facts.items():
        if isinstance(question, Question) and question.spoils_rows and _concerns(key, fields, were_named):
            raise dataset.ask(question, "which rows are data")
    _refuse_mixed_units(dataset, fields)
    return require_data(dataset, fields, chosen, job)


def require_data(dataset: Dataset, fields: Sequence[Field], chosen: Ints | None, job: Job) -> dict[str, int]:
    """Stop if one of these fields has lost chunks. Return how many each lacks on purpose."""
    absent = absent_chunks(dataset, fields, job)
    for field in fields:
        ask = functools.partial(about_lost_chunks, dataset, field, absent[field.name], chosen)
        if absent[field.name] and (question := job.team.on_root(ask)):
            raise dataset.ask(question, "every value that is worked out from it")
    return {name: sum(counts.values()) for name, counts in absent.items() if counts}


def require_steps(dataset: Dataset, needed_for: str) -> None:
    """Stop unless it is known which rows belong to which step."""
    for key in dataset.facts:
        if name_of(key) in ("last_row", "offset"):
            dataset.require(key, needed_for)


def _concerns(key: Key, fields: Sequence[Field], were_named: bool) -> bool:
    if isinstance(key, tuple):
        return any(field.name == key[0] for field in fields)
    if key == "last_row":
        return any(field.role in ("action", "reward") for field in fields)
    return not (were_named and key == "episode_ends")


def _refuse_mixed_units(dataset: Dataset, fields: Sequence[Field]) -> None:
    for field in fields if any(source.normalized for source in dataset.sources) else ():
        holders = [dataset.sources[number] for number in np.unique(dataset.part_sources[field.parts])]
        by_state = {field.name in source.normalized: source.location for source in holders}
        if len(by_state) > 1:
            raise RlstatsError(
                f"{field.name} is normalized in {by_state[True]}, but not in {by_state[False]}, so the two "
                "cannot be read as one dataset. Move the copy out of the folder, or name only the files "
                "you mean."
            )


def absent_chunks(dataset: Dataset, fields: Sequence[Field], job: Job) -> dict[str, dict[int, int]]:
    """Count, for each field, the chunks that each of its arrays lacks. Every rank must call this."""
    own: dict[str, dict[int, int]] = {field.name: {} for field in fields}
    for field in fields:
        parts = field.parts.tolist()
        for i in share_of(field.lengths, job.team.rank, job.team.size):
            # An address that is a number is that of unchunked data, all there.
            if type(field.arrays[i].address) is not int and not field.problem and field.kind != "video":
                try:
                    own[field.name][i] = dataset.store_of_part(parts[i]).absent_chunks(field.arrays[i])
                except RlstatsError:  # If the index of chunks is damaged, reading says which rows that costs.
                    continue
                job.team.poll()
    shares = job.team.all_gather(own)
    return {name: {i: n for share in shares for i, n in share[name].items() if n} for name in own}


def about_lost_chunks(
    dataset: Dataset, field: Field, absent: dict[int, int], chosen: Ints | None
) -> Question | None:
    if not absent or all(s.said.about(field.name, "absent_chunks") == "fill" for s in dataset.sources):
        return None
    if cause := lost_chunk(dataset, field, sorted(absent), chosen if field.per_step else None):
        doubt = (
            f"{cause}, so data seems to be lost. Copy the dataset again, or leave the episodes out with "
            "--exclude-episodes, unless those rows really have that value"
        )
        return Question(doubt, [{(field.name, "absent_chunks"): "fill"}])
    return None
