"""Turn the fields of a dataset into the columns of its copy: chosen, named, joined and normalized."""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.copying.values import BadValue, Transform
from rlstats.datasets.cameras import is_camera
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.field_choice import matching
from rlstats.datasets.names import names_by_source
from rlstats.describe.purposes import is_a_discount, purposes
from rlstats.errors import RlstatsError, UsageError, some, suggest
from rlstats.files.buffers import Scratch
from rlstats.parallel.job import Job
from rlstats.selectors import Patterns, as_list
from rlstats.stats.naming import matched_names, order_of
from rlstats.storage.decoders import first_rounded
from rlstats.writers.recording import Column, Recording, Target
from rlstats.writers.steps import FieldReader, Read, by_episode

Changes = Mapping[str, Transform]
"""What `apply` does to each field, by its name in the dataset."""


def chosen_fields(dataset: Dataset, keys: Patterns, exclude: Patterns) -> list[Field]:
    """Return all fields, or those that `keys` match. Next observations go where their observations go."""
    wanted = {field.name for field in matching(dataset, keys)} if as_list(keys) else {*dataset.fields}
    wanted |= {field.name for field in dataset.fields.values() if field.next_of in wanted}
    excluded = {field.name for field in matching(dataset, exclude)}
    return [f for f in dataset.fields.values() if f.name in wanted and not {f.name, f.next_of} & excluded]


def add_fields(
    recording: Recording, fields: list[Field], target: Target, rename: Mapping[str, str], changes: Changes
) -> dict[str, str]:
    """Add a column for each of these per-step fields. Return the name that each field has in the copy."""
    fields = [field for field in fields if _is_writable(recording, field, target)]
    known = [field.name for field in fields]
    joins = {
        new: [_meant(part, known) for part in old.split("+")]
        for old, new in rename.items()
        if "+" in old and old not in known
    }
    singles = {old: new for old, new in rename.items() if "+" not in old or old in known}
    names = _names(recording, fields, target, singles, {name for parts in joins.values() for name in parts})
    for name in (*names.values(), *joins):
        if not all(part.strip(".") for part in name.split("/")):
            raise UsageError(f"{name!r} cannot be the name of a field. Give another with --rename.")
    alike = collections.defaultdict(list)
    for field in fields:
        alike[names[field.name]].append(field)
    for name, own in alike.items():
        recording.add(_column(recording, name, own, names, changes))
    for name, parts in joins.items():
        recording.add(_side_by_side(recording, name, parts, target))
    return names


def _meant(word: str, names: Collection[str]) -> str:
    """Return the name that a word stands for: itself, or else the only one that ends in it."""
    ending = [
        name for name in names if name.endswith((f"/{word}", f".{word}")) and not name.startswith("next")
    ]
    return ending[0] if word not in names and len(ending) == 1 else word


def _is_writable(recording: Recording, field: Field, target: Target) -> bool:
    if field.problem and not field.optional:
        raise RlstatsError(field.problem)
    if (
        field.kind in ("video", "encoded")
        and len({(one.spec.content, len(one.spec.shape)) for one in field.arrays}) > 1
    ):
        raise RlstatsError(
            f"{field.name} is stored in one way in some files, such as video, and in another in others, "
            "such as pictures or raw frames. First copy each kind on its own with --to robomimic, which "
            "decodes them all."
        )
    if field.uneven and not (recording.keeps_layout and target.layout in ("robomimic", "act")):
        cause = "its rows differ in shape between episodes"
    elif field.problem and not field.uneven:
        cause = "it is pickled"
    elif field.kind == "other" and field.dtype.kind not in "SU" and field.arrays[0].spec.content != "text":
        cause = "it holds neither numbers nor text"
    else:
        return True
    recording.losses.append(f"{field.name}: {cause}.")
    return False


def _names(
    recording: Recording, fields: list[Field], target: Target, rename: Mapping[str, str], joined: set[str]
) -> dict[str, str]:
    """Name each field by its purpose, unless it is renamed, or the layout stays and has room for any name."""
    dataset, names = recording.kept.dataset, {field.name: field.name for field in fields}
    # Given only the end of a name, as in cam_high=top, only that end changes.
    ends = {word: old for word in rename if (old := _meant(word, names)) != word}
    sources = {
        old: old.removesuffix(word) + rename[word]
        for word, old in ends.items()
        if rename[word].isidentifier()
    }
    rename = {ends.get(word, word): sources.get(ends.get(word, ""), new) for word, new in rename.items()}
    # A field that is renamed to another one's name is that field in another of the datasets.
    merged = {old: new for old, new in rename.items() if old in names and new in names and new not in rename}
    own = [f for f in fields if f.name not in {*merged, *joined} and f.next_of not in names]
    if is_named_anew := not recording.keeps_layout or target.layout == "d4rl":
        found = purposes(own, [field for field in own if is_camera(dataset, field)])
        for old in sources.keys() & found.keys():
            found[old] = found[old]._replace(
                key=re.split("[./]", rename.pop(old))[-1], is_main=False, is_alone=False
            )
        names |= {name: target.name_of(purpose) for name, purpose in found.items()}
    for old in rename.keys() - {*names, *names.values()}:
        raise RlstatsError(f"--rename: no per-step field of the copy is {old!r}. {suggest(old, names)}")
    names = {old: rename.get(old, rename.get(new, new)) for old, new in names.items()}
    names |= {old: names[new] for old, new in merged.items()}
    for field in fields if is_named_anew or rename else ():
        if field.next_of in names and field.name not in rename:
            names[field.name] = f"{target.next_prefix or 'next_'}{names[field.next_of]}"
    return names


def _column(
    recording: Recording, name: str, fields: list[Field], names: Mapping[str, str], changes: Changes
) -> Column:
    """Return the column of fields that have one name in the copy. Each episode must have one of them."""
    kept, dataset = recording.kept, recording.kept.dataset
    has = np.array([np.isin(dataset.episodes.part[kept.episodes], field.parts) for field in fields])
    _require_one_each(recording, name, fields, has.sum(axis=0))
    fields, has = [field for field, own in zip(fields, has, strict=True) if own.any()], has[has.any(axis=1)]
    readers = [
        FieldReader(dataset, field, kept.episodes[own], recording.keeps_layout)
        for field, own in zip(fields, has, strict=True)
    ]
    first, field = readers[0], fields[0]
    for other in readers:
        if (other.kind, other.row_shape) != (first.kind, first.row_shape):
            raise RlstatsError(
                f"{field.name} has {first.kind} shaped {first.row_shape}, and {other.field.name} has "
                f"{other.kind} shaped {other.row_shape}, so they cannot both become {name}. Exclude them."
            )
    stored = {f.name: changes[f.name].change.dtype_of(f.dtype) for f in fields if f.name in changes}
    dtype = np.result_type(*(stored.get(one.field.name, one.dtype) for one in readers))
    if field.role == "reward" and kept.every > 1 and dtype.kind in "biu":
        dtype = np.dtype(np.int64)  # The sum of several steps' rewards may not fit their own type.
    which, by_source = has.argmax(axis=0), [names_by_source(dataset, one) for one in fields]
    pairs, numbers = np.unique(np.stack([which, kept.sources], axis=1), axis=0, return_inverse=True)
    places = [(i, str(dataset.sources[source].location)) for i, source in pairs.tolist()]
    is_named = any(by_source[i].get(place) for i, place in places)
    # Next observations are seldom named, and have to be put in the order of their observations.
    for own, one in zip(by_source, fields, strict=True):
        earlier = names_by_source(dataset, dataset.fields[one.next_of]) if one.next_of else {}
        own.update({place: theirs for place, theirs in earlier.items() if not own.get(place)})
    columns = matched_names(field.name, {place: by_source[i].get(place) for i, place in places})

    @functools.cache
    def reading(i: int, order: tuple[int, ...]) -> Read:
        return _at_kept_steps(recording, readers[i], order, changes.get(fields[i].name), dtype)

    reads = [reading(i, tuple(order_of(by_source[i].get(place), columns) or ())) for i, place in places]
    return Column(
        name,
        field.role,
        first.row_shape,
        first.dtype if dtype.hasobject else dtype,
        by_episode(numbers.ravel(), reads[:1] if len(set(reads)) == 1 else reads),
        first.kind,
        min(one.final_rows for one in fields),
        lambda episode: readers[which[episode]],
        names.get(field.next_of or ""),
        columns if is_named else None,
        changes[field.name].change if field.name in changes else None,
        field.name,
    )


def _require_one_each(recording: Recording, name: str, fields: list[Field], counts: Ints) -> None:
    kept, dataset = recording.kept, recording.kept.dataset
    if counts.max() > 1:
        raise RlstatsError(
            f"{some(field.name for field in fields)} would all be named {name} in the copy. Give them other "
            f"names, as in --rename {fields[-1].name}=NAME."
        )
    if counts.min() == 0:
        lacking = int(kept.episodes[counts.argmin()])
        others = [
            other.name
            for other in dataset.with_role(fields[0].role)
            if dataset.episodes.part[lacking] in other.parts
            and not np.isin(other.parts, fields[0].parts).any()
        ]
        same = (
            f"If {others[0]} is the same thing, pass --rename {others[0]}={fields[0].name}. Or l"
            if others
            else "L"
        )
        raise RlstatsError(
            f"{dataset.describe_episode(lacking)} has no {fields[0].name}, which every episode of a copy "
            f"needs. {same}eave it out with --exclude {fields[0].name}."
        )


def _at_kept_steps(
    recording: Recording,
    reader: FieldReader,
    order: Sequence[int],
    change: Transform | None,
    dtype: np.dtype[Any],
) -> Read:
    """Return what reads one field at the copy's steps, with its columns in this order."""
    kept, field = recording.kept, reader.field

    def read(episodes: Ints, steps: Ints) -> NDArray[Any]:
        values = reader.read(episodes, steps)
        if change:
            values, _ = _changed(change, reader, values, episodes, steps)
        elif (at := first_rounded(values, dtype)) is not None:
            raise RlstatsError(
                f"other episodes make {field.name} {dtype}, which would round its value {values.flat[at]}. "
                f"Copy them apart, or leave it out with --exclude {field.name}."
            )
        if order:
            values = values.reshape(len(values), -1)[:, list(order)].reshape(values.shape)
        return values.astype(dtype, copy=False)

    # A field may mark terminations without having the role of a flag, as jaxrl's masks do.
    is_alive = field.signal == "alive" or f"zeros:{field.name}" in kept.ending_terms
    is_flag = field.role == "flag" or is_alive or field.name in kept.ending_terms
    is_merged = field.role == "reward" or is_flag or is_a_discount(field)
    if reader.kind != "numbers" or field.final_rows or not is_merged:
        return kept.picking(read, last=field.role == "next_observation")
    if field.role == "reward":
        return kept.merging(read, np.add, kept.stop)
    if field.role != "flag" and is_a_discount(field):
        return kept.merging(read, np.multiply, kept.stop)
    flags = kept.merging(read, np.minimum if is_alive else np.maximum, kept.flags_stop)
    if field.signal != "timeout":
        return flags
    return lambda *steps: np.maximum(flags(*steps).T, kept.is_cut_short(*steps)).T


def _changed(
    transform: Transform, reader: FieldReader, values: NDArray[Any], episodes: Ints, steps: Ints
) -> tuple[NDArray[Any], int]:
    try:
        box = tuple(slice(0, n) for n in values.shape)
        return transform(values, box, transform.change.dtype_of(values.dtype), Scratch())
    except BadValue as bad:
        row = int(reader.steps.rows(episodes, steps)[bad.index[0]])
        raise RlstatsError(f"{reader.steps.stream.describe(row)}{bad.cause}") from None


def count_clipped(recording: Recording, transform: Transform, job: Job) -> int:
    """Count the kept values that a clip touches. That takes a pass of its own, since writing rereads rows."""
    kept, field = recording.kept, transform.change.field
    reader = FieldReader(kept.dataset, field, kept.episodes, as_stored=True)
    read = kept.picking(
        lambda *steps: np.array(_changed(transform, reader, reader.read(*steps), *steps)[1]),
        last=field.role == "next_observation",
    )
    column = Column("", field.role, field.row_shape, np.dtype(np.float64), read, final_rows=field.final_rows)
    blocks = recording.blocks(column)
    return sum(job.map("", np.ones(len(blocks), np.int64), lambda i: int(recording.read(column, blocks[i]))))


def _side_by_side(recording: Recording, name: str, names: list[str], target: Target) -> Column:
    """Replace several columns by one that has all their numbers."""
    joined = f"--rename {'+'.join(names)}={name}"
    for one in names:
        if not (own := recording.columns.get(one)) or names.count(one) > 1:
            raise UsageError(f"{joined} needs {one} once among the fields. {suggest(one, recording.columns)}")
        if own.kind != "numbers" or len(own.row_shape) > 1:
            raise UsageError(f"{joined} joins numbers and vectors, and {one} is neither. Leave it out.")
        if own.change or any(one in source.normalized for source in recording.kept.dataset.sources):
            raise UsageError(
                f"{joined} cannot join the normalized {one}. Copy the original first, and normalize that."
            )
    parts = [recording.columns.pop(one) for one in names]
    following = {c.next_of: c.name for c in recording.columns.values() if c.next_of in names}
    if following:
        later = f"{target.next_prefix or 'next_'}{name}"
        column = _side_by_side(recording, later, [following.get(one, f"next_{one}") for one in names], target)
        recording.add(replace(column, next_of=name))
    labels = tuple(label for part in parts for label in part.names or ())
    width, dtype = sum(math.prod(part.row_shape) for part in parts), np.result_type(*(p.dtype for p in parts))

    def read(episodes: Ints, steps: Ints) -> NDArray[Any]:
        blocks = [part.read(episodes, steps) for part in parts]
        for one, values in zip(names, blocks, strict=True):
            if (at := first_rounded(values, dtype)) is not None:
                raise RlstatsError(
                    f"{joined} makes {dtype}, which would round the value {values.flat[at]} of {one}. Leave "
                    f"{one} out of the join, and it keeps its own type."
                )
        return np.column_stack(blocks)

    return Column(
        name,
        parts[0].role,
        (width,),
        dtype,
        read,
        final_rows=min(part.final_rows for part in parts),
        names=labels if len(set(labels)) == width else None,
        made_from="+".join(names),
    )
