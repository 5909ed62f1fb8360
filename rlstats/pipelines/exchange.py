"""export and import: between the statistics file and the files of trainers."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlstats.aliases import PathLike
from rlstats.arguments import checks_arguments
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.files.documents import read_json
from rlstats.files.places import locate
from rlstats.formats.stats import DAMAGE, Stats, as_stats, input_paths, save_stats
from rlstats.selectors import Patterns, as_list
from rlstats.storage.guard import GuardedOutput, has_suffix
from rlstats.trainers import READABLE, lerobot, trainer_format
from rlstats.trainers.export import Export, is_transparent
from rlstats.trainers.fields import FieldNames, assemble, pieces, remembered_columns
from rlstats.trainers.imported import Imported
from rlstats.trainers.meta_folder import is_statistics_file


@checks_arguments
def export_stats(
    stats: Stats | PathLike,
    output: PathLike,
    *,
    to: str,
    fields: Mapping[str, FieldNames] | None = None,
    actions: str | None = None,
    name: str | None = None,
    base: PathLike | None = None,
    group: str | int | None = None,
    state_keys: Patterns = None,
    force: bool = False,
    **formula: Any,
) -> dict[str, str]:
    """Write the file that a trainer loads, and return where each of its entries came from.

    `fields` maps the trainer's names to a field, its columns ("state[0:7]") or a list of those to join.
    `actions` is "absolute" or "delta": what the model sees. `name` is the dataset's key for OpenVLA and Octo,
    or GR00T's embodiment tag. `state_keys` are the action groups whose GR00T config sets `state_key`.
    `base` is a LeRobot stats.json whose other entries are kept. `formula` is `preset` and its parts, each one
    value or a mapping from field patterns to values.
    """
    writer = trainer_format(to)
    for option, value in {
        "actions": actions,
        "name": name,
        "base": base,
        "state-key": state_keys or None,
    }.items():
        if value is not None and option not in writer.OPTIONS:
            raise UsageError(f"--{option} means nothing to the format {to}. Leave it out.")
    files, stats = [] if isinstance(stats, Stats) else [stats], as_stats(stats).group(group)
    inputs = [*files, *input_paths(stats)]
    target = GuardedOutput(output, inputs, force, functools.partial(_is_export, to))
    if to == "groot":
        target = replace(target, path=writer.main_file(target.place))
    target.check()
    # GR00T's files hold both kinds of action.
    if "actions" in writer.OPTIONS and (actions or to != "groot"):
        _check_actions(stats, actions)
    if any(field.quantile_rank_error is not None for field in stats.values()):
        log.warning(
            "the quantiles in %s are approximate. One `rlstats fit` of all the data is exact", stats.label
        )
    apart = sorted(set[str]().union(*stats.groups.values()).difference(stats))
    if apart and (name or to != "openvla"):  # OpenVLA's file has a key for each group.
        log.warning("%s: only in the groups, and so left out. Choose one with --group", some(apart))
    given = {part: value for part, value in formula.items() if value is not None or part == "clip"}
    kept = locate(base) if base else None
    export = Export(
        stats, to, target.place, _renames(fields), given, actions, name, kept, as_list(state_keys)
    )
    outputs = [(target, writer.write(export))]
    outputs += [
        (replace(target, path=target.place.parent.child(name)), text) for name, text in export.beside.items()
    ]
    for file, _ in outputs:
        file.check()
    for file, content in outputs:
        file.write(content)
    return export.written


def _is_export(to: str, path: Path) -> bool:
    if is_statistics_file(locate(path), to):
        return True
    if to not in READABLE:
        return has_suffix(".pkl" if to == "act" else f".{to}")(path)
    try:
        return bool(trainer_format(to).read(_document(to, path), None).fields)
    except UsageError:  # It holds several datasets.
        return True
    except DAMAGE:
        return False


def _document(trainer: str, file: PathLike) -> Any:
    return lerobot.load(locate(file)) if trainer == "lerobot" else read_json(file)


def _renames(fields: Any) -> Mapping[str, FieldNames]:
    if not isinstance(fields, Mapping | None):
        raise UsageError(f'`fields` is a mapping such as {{"state": "obs/pos+obs/grip"}}, not {fields!r}.')
    for name, source in (fields or {}).items():
        as_list([name, *as_list(source)])
    return fields or {}


def _check_actions(stats: Stats, actions: str | None) -> None:
    if actions not in (None, "absolute", "delta"):
        raise UsageError(f"--actions must be absolute or delta, not {actions!r}.")
    reference = stats.selection.get("delta_from")
    if reference and actions != "delta":
        raise RlstatsError(
            f"the actions in {stats.label} are deltas from {reference!r}. If the trainer normalizes those "
            "deltas, pass --actions delta. If not, run `rlstats fit` again without --delta-from."
        )
    if actions == "delta" and not reference and is_transparent(stats):
        raise RlstatsError(
            f"the actions in {stats.label} are as stored, not deltas. Run `rlstats fit` again with --horizon "
            "H --delta-from STATE --delta-columns COLUMNS. If the dataset itself stores deltas, and the "
            "trainer subtracts nothing, pass --actions absolute."
        )


@checks_arguments
def import_stats(
    file: PathLike,
    output: PathLike | None = None,
    *,
    trainer: str,
    fields: Mapping[str, FieldNames] | None = None,
    name: str | None = None,
    force: bool = False,
) -> Stats:
    """Read a trainer's JSON file as statistics, and save them if there is an `output`.

    What the file lacks stays absent. `fields` maps your dataset's names to the trainer's, or to their columns
    ("state[0:14]"). `name` chooses one dataset of an OpenVLA or Octo mixture. The trainer's own
    transform is `stats.normalizer(key, **stats.origin["formulas"][key])`.
    """
    reader = trainer_format(trainer)
    if trainer not in READABLE:
        cause = "is a pickle, which can run code when it is read" if trainer == "act" else "is only written"
        raise UsageError(f"the format {trainer} {cause}. rlstats imports {', '.join(READABLE)}.")
    if name is not None and "name" not in reader.OPTIONS:
        raise UsageError(f"--name means nothing to the format {trainer}. Leave it out.")
    document = _document(trainer, file)
    try:
        found: Imported = reader.read(document, name)
        if not found.fields:
            raise ValueError("it holds none")
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    except DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise RlstatsError(
            f"cannot read {file} as {trainer} statistics ({cause}). Check the path and --from."
        ) from None
    stats = _renamed(found, _renames(fields), trainer, str(file))
    if output is not None:
        save_stats(stats, output, [file], force)
    return stats


def _renamed(found: Imported, asked: Mapping[str, FieldNames], trainer: str, label: str) -> Stats:
    theirs = Stats(
        {field.name: field for field in found.fields}, origin={"formulas": found.formulas}, label=label
    )
    placed = {field for source in asked.values() for field, _ in pieces(theirs, source)}
    sources = {name: name for name in theirs if name not in placed} | dict(asked)
    fields = {name: assemble(theirs, name, source) for name, source in sources.items()}
    formulas = {}
    for name, source in sources.items():
        formula = found.formulas[pieces(theirs, source)[0][0]] | {
            "columns": remembered_columns(theirs, source)
        }
        formulas[name] = {part: value for part, value in formula.items() if value is not None}
    episodes = {} if found.episodes is None else {"episodes": found.episodes}
    return Stats(fields, origin={"imported_from": trainer, "formulas": formulas} | episodes, label=label)
