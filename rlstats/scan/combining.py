"""Combine the finished statistics of different data: by their true counts, or as a mixture."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlstats.datasets.names import TASK_FIELD
from rlstats.errors import RlstatsError, log, some
from rlstats.formats.stats import Stats
from rlstats.pairing import in_order
from rlstats.scan.feeds import TooFewError
from rlstats.scan.identity import refuse_overlap
from rlstats.scan.options import CHOICE_OF_DATA, differences
from rlstats.scan.sums import too_large
from rlstats.stats.distribution import RANK_ERROR, merge_distributions
from rlstats.stats.field import STATISTICS, FieldStats
from rlstats.stats.moments import sum_of
from rlstats.stats.naming import Names, matched_names, numbered_alike
from rlstats.stats.weighted import in_succession, mixed, shares_of

_SAME_OPTIONS = "Fit them with the same options."
Section = dict[str, FieldStats]


def combine(parts: Sequence[Stats], weights: Sequence[float] | None = None) -> Stats:
    """Return the statistics of all the parts' data together. No part may be an unmerged shard."""
    first = parts[0]
    if len(parts) == 1 and not weights:
        return first
    for part in parts:
        _check_options(first, part, weights)
    by_dataset = first.selection.get("group_by") == "dataset"
    names = _poolable(parts) if by_dataset else list(first)
    _check_alike(parts, names)
    if not by_dataset:
        _check_same_fields(parts)
    refuse_overlap(parts)
    if len({part.label for part in parts}) < len(parts):  # From here on, labels tell the parts apart.
        parts = [replace(part, label=f"{part.label} (input {i + 1})") for i, part in enumerate(parts)]
    parts = _with_columns_matched(_with_tasks_matched(parts), names)
    selection = _common([part.selection for part in parts])
    if "keep_steps" not in selection and any("keep_steps" in part.selection for part in parts):
        # The result must still show that steps were cut, or `--update` would take it for whole episodes.
        selection["keep_steps"] = {part.label: part.selection.get("keep_steps") for part in parts}
    if weights:
        selection["weights"] = list(map(float, shares_of(weights)))
    sources = tuple(source for part in parts for source in part.sources)
    fields, episodes = _fields(parts, names, weights), _episodes(parts, weights)
    return Stats(fields, episodes, selection, sources, _origin(parts), groups=_groups(parts))


def _column_names(parts: Sequence[Stats], name: str) -> Names:
    datasets = {part.label: part.sources[0].path if part.sources else "DATASET" for part in parts}
    return matched_names(name, {part.label: part[name].names for part in parts if name in part}, datasets)


def _with_columns_matched(parts: Sequence[Stats], names: Sequence[str]) -> list[Stats]:
    """Return the parts with their columns in the order of the first that names them."""
    wanted = {name: _column_names(parts, name) for name in names}
    return [in_order(part, wanted) for part in parts]


def _with_tasks_matched(parts: Sequence[Stats]) -> Sequence[Stats]:
    """Return the parts with their groups named by the tasks' texts, if their numbers do not agree."""
    if str(parts[0].selection.get("group_by")).strip("/") != TASK_FIELD:
        return parts
    tables: list[Any] = [part.origin.get("tasks") for part in parts]
    if all(tables):
        return parts if numbered_alike(tables) else [_named_by_text(part) for part in parts]
    is_one_dataset = len({source.fingerprint for part in parts for source in part.sources}) == 1
    may_have_texts = any(
        table or (table is None and part.origin.get("layout") == "lerobot")
        for part, table in zip(parts, tables, strict=True)
    )
    if may_have_texts and not is_one_dataset:
        lacking = next(part for part, table in zip(parts, tables, strict=True) if not table)
        raise RlstatsError(
            f"{lacking.label} does not record the texts of its tasks, so one number may stand for different "
            "tasks in the others. Fit its data again."
        )
    return parts


def _named_by_text(part: Stats) -> Stats:
    """Return the statistics with each group named by its task's text. Tasks of one text are pooled."""
    holders: dict[str, list[Stats]] = {}
    for name, group in part.groups.items():
        holders.setdefault(part.origin["tasks"].get(name, name), []).append(group)
    groups = {text: _pooled_group(own) for text, own in holders.items()}
    return replace(part, groups=groups, origin={**part.origin, "tasks": {text: text for text in groups}})


def _pooled_group(groups: Sequence[Stats]) -> Stats:
    """Pool each field over the groups that have it. One may be too short for any chunk, or hold only NaN."""
    if len(groups) == 1:
        return groups[0]
    names = list(dict.fromkeys(name for group in groups for name in group))
    _check_alike(groups, names)
    return Stats(_fields(_with_columns_matched(groups, names), names, None), _episodes(groups, None))


def _fields(parts: Sequence[Stats], names: Sequence[str], weights: Sequence[float] | None) -> Section:
    """Pool each field over the parts that have it. Those share the weights of the others."""
    fields = {}
    for name in names:
        shares = weights and [weight for part, weight in zip(parts, weights, strict=True) if name in part]
        pooled = pool([part[name] for part in parts if name in part], shares)
        fields[name] = replace(pooled, names=_column_names(parts, name))
    return fields


def _episodes(parts: Sequence[Stats], weights: Sequence[float] | None) -> Section:
    episodes = {}
    for name in dict.fromkeys(name for part in parts for name in part.episodes):
        held = [name in part.episodes for part in parts]
        shares = weights and list(itertools.compress(weights, held))
        if not all(name in part.episodes or _has_no_rewards(part) for part in parts):
            log.warning("not all inputs record the episodes' %s, so the result does not", name)
        elif not shares or any(shares):
            episodes[name] = pool_episodes(
                [p.episodes[name] for p in itertools.compress(parts, held)], shares
            )
    return episodes


def _has_no_rewards(part: Stats) -> bool:
    """Return whether the part's datasets have episodes but no rewards, and so are due no returns."""
    is_whole = "length" in part.episodes and part.selection.keys().isdisjoint(
        {"keys", "exclude", "transform"}
    )
    roles = {field.role for group in part.groups.values() for field in group.values()}
    return is_whole and part.selection.get("group_by") == "dataset" and "reward" not in roles


def _poolable(parts: Sequence[Stats]) -> list[str]:
    """Return the fields that are alike in all datasets that have them. The others stay in the groups."""
    names = dict.fromkeys(name for part in parts for name in part)
    unlike = {name for part in parts for group in part.groups.values() for name in group if name not in part}
    # With other keys, a dataset may well have a field that its statistics lack.
    same_keys = not any(differences(p.selection, parts[0].selection, ("keys", "exclude")) for p in parts)
    held = {name: [part[name] for part in parts if name in part] for name in names}
    for name, fields in held.items():
        shapes, columns = {(f.shape, f.row_shape) for f in fields}, {f.names for f in fields if f.names}
        if len(shapes) > 1 or len(columns) > 1 or not (same_keys or len(fields) == len(parts)):
            unlike.add(name)
    # Actions are no more alike than the states that they are relative to.
    alike = [name for name in names if not unlike & {name, (held[name][0].derivation or {}).get("state")}]
    if apart := [name for name in names if name not in alike]:
        log.info("%s: not alike in all datasets, and so kept for each group alone", some(apart))
    return alike


def _groups(parts: Sequence[Stats]) -> dict[str, Stats]:
    """Return the groups of all parts. Groups of one name are pooled."""
    holders: dict[str, list[Stats]] = {}
    for part in parts:
        for name, group in part.groups.items():
            holders.setdefault(name, []).append(replace(group, label=f"{part.label} (group {name})"))
    _check_labels(parts)
    shared = {name: groups for name, groups in holders.items() if len(groups) > 1}
    if shared and parts[0].selection.get("group_by") == "episode":
        raise RlstatsError(
            f"{' and '.join(g.label for g in next(iter(shared.values()))[:2])} are different episodes of one "
            "number. Fit the datasets together, which numbers them all."
        )
    if shared and parts[0].selection.get("group_by") == "dataset":
        log.info("datasets of one name are one group: %s", some(shared))
        for groups in shared.values():
            _check_same_fields(groups)
    return {name: _pooled_group(groups) for name, groups in holders.items()}


def _check_labels(parts: Sequence[Stats]) -> None:
    """Refuse to keep apart the groups of one label that is stored in two types, as 1, 1.0 or True."""
    by = parts[0].selection.get("group_by")
    seen: dict[float, tuple[Stats, str]] = {}
    for part, name in [(one, group) for one in parts for group in one.groups if by != "dataset"]:
        try:
            number = float({"False": "0", "True": "1"}.get(name, name))
        except ValueError:
            continue
        first, known = seen.setdefault(number, (part, name))
        # Long integers may be equal as floats, and are not the same label.
        if name not in first.groups and known not in part.groups and not (name + known).isdecimal():
            raise TooFewError(
                f"{first.label} has the group {known} and {part.label} has {name}, since they store {by} in "
                "different types. Fit their datasets together."
            )


def _common_dtype(names: Sequence[str | None]) -> str | None:
    """Return the type that one fit of all the parts' data would record, if each part records its own."""
    try:
        return None if None in names else np.result_type(*set(names)).name
    except (TypeError, ValueError, SyntaxError):  # An edited file may name anything.
        return None


def _common(notes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the entries on which all the mappings agree."""
    return {key: value for key, value in notes[0].items() if all(other.get(key) == value for other in notes)}


def _origin(parts: Sequence[Stats]) -> dict[str, Any]:
    absent: collections.Counter[str] = collections.Counter()
    for part in parts:
        absent.update(part.origin.get("absent_chunks", {}))
    tasks = {name: text for part in parts for name, text in part.origin.get("tasks", {}).items()}
    pooled = {"absent_chunks": dict(absent), "tasks": tasks}
    return _common([part.origin for part in parts]) | {key: notes for key, notes in pooled.items() if notes}


def _check_options(first: Stats, other: Stats, weights: Sequence[float] | None) -> None:
    """Refuse statistics whose options do not let them be merged with the first."""
    if "weights" in other.selection and not weights:
        raise RlstatsError(
            f"{other.label} is a mixture, which has no true count to merge by. Give each input its "
            "share with --weights."
        )
    if weights and any(field.ewma for field in other.values()):
        raise RlstatsError(
            f"{other.label} has moving statistics, which a mixture cannot. Fit without --ewma."
        )
    shaping = sorted({*first.selection, *other.selection} - {*CHOICE_OF_DATA, "weights", "group"})
    if conflicts := differences(other.selection, first.selection, shaping):
        raise RlstatsError(
            f"{other.label} and {first.label} were fitted with unequal options: {'; '.join(conflicts)}. "
            f"{_SAME_OPTIONS}"
        )


def _check_alike(parts: Sequence[Stats], names: Sequence[str]) -> None:
    """Refuse statistics whose fields differ from each other, or lack something that a merge needs."""
    for name in names:
        holders = [part for part in parts if name in part]
        for part in holders:
            ours, theirs, both = holders[0][name], part[name], f"{part.label} and {holders[0].label}"
            if (ours.shape, ours.per) != (theirs.shape, theirs.per):
                raise RlstatsError(
                    f"{both} differ in the shape of {name}: {theirs.shape} per {theirs.per} against "
                    f"{ours.shape} per {ours.per}. Fit both with --group-by dataset, or --exclude {name}."
                )
            if lacking := [statistic for statistic in STATISTICS if not theirs.has(statistic)]:
                raise RlstatsError(
                    f"{part.label} has no {some(lacking)} for {name}, which a merge needs. Fit its data."
                )
            if theirs.quantiles and not theirs.distribution:
                raise RlstatsError(
                    f"{part.label} has quantiles of {name} but no distribution to merge. Fit its data."
                )
            if (set(ours.quantiles), ours.ewma is None) != (set(theirs.quantiles), theirs.ewma is None):
                raise RlstatsError(
                    f"{both} differ in the quantiles or moving statistics of {name}. {_SAME_OPTIONS}"
                )


def _check_same_fields(parts: Sequence[Stats]) -> None:
    for one, other in itertools.pairwise(parts):
        if lopsided := sorted({*one} ^ {*other}):
            raise TooFewError(
                f"of {other.label} and {one.label}, only one has {some(lopsided)}. Fit both with the same -k "
                "or --exclude, or fit their datasets together."
            )


def pool_episodes(parts: Sequence[FieldStats], weights: Sequence[float] | None) -> FieldStats:
    """Pool one statistic of episodes. Training draws steps, so only that of each step is weighted."""
    if weights and parts[0].name != "discounted_return":
        return pool(list(itertools.compress(parts, weights)))
    return pool(parts, weights)


def pool(parts: Sequence[FieldStats], weights: Sequence[float] | None = None) -> FieldStats:
    """Return one field's statistics over all parts: by their true counts, or as a mixture with `weights`."""
    if weights:
        if not any(weights):
            name = parts[0].name
            raise RlstatsError(f"{name} is only in datasets of weight 0. Leave it out with --exclude {name}.")
        parts, weights = list(itertools.compress(parts, weights)), [weight for weight in weights if weight]
    first, total = parts[0], sum_of(part.moments() for part in parts)
    if not np.isfinite(total.m2).all():
        raise too_large(first.name)
    described = ("row_shape", "role", "names", "column_groups", "per_step", "derivation")
    details = _common([{key: getattr(part, key) for key in described} for part in parts])
    details |= {key: _common_dtype([getattr(one, key) for one in parts]) for key in ("dtype", "stored_dtype")}
    rows = None if any(part.rows is None for part in parts) else sum(part.rows or 0 for part in parts)
    moving = [(part.ewma, part.rows or 0) for part in parts if part.ewma]
    stored = [part.stored for part in parts if part.stored]
    pooled = replace(
        FieldStats.from_moments(first.name, first.shape, total, rows=rows, per=first.per, **details),
        skipped=sum(part.skipped for part in parts),
        ewma=in_succession(moving) if moving else None,
        stored=pool(stored, weights) if len(stored) == len(parts) else None,
    )
    if weights:
        return mixed(pooled, parts, weights)
    return with_quantiles(pooled, parts) if first.quantiles else pooled


def with_quantiles(field: FieldStats, parts: Sequence[FieldStats]) -> FieldStats:
    """Return the field with the quantiles of all `parts` together. They are exact only for one part."""
    if len(parts) == 1:
        members = ("quantiles", "quantile_rank_error", "distribution")
        return replace(field, **{name: getattr(parts[0], name) for name in members})
    distribution = merge_distributions([part.distribution for part in parts if part.distribution])
    quantiles = {level: distribution.quantile(level).reshape(field.shape) for level in parts[0].quantiles}
    return replace(field, quantiles=quantiles, quantile_rank_error=RANK_ERROR, distribution=distribution)
