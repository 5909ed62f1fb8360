"""The functions that work on statistics without a dataset: merge, export, import and show."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from rlstats.aliases import PathLike
from rlstats.arguments import ExportKeywords, FormulaKeywords, ImportKeywords, MergeKeywords
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.files.places import anonymously, locate, read_json
from rlstats.formats import picture
from rlstats.formats.stats import DAMAGE, Stats, as_stats, input_paths, refuse_a_dataset, save_stats
from rlstats.keywords import PATH, STATS, TEXT, given, takes_options
from rlstats.selectors import Patterns, as_list, matching_names
from rlstats.stats.weighted import parse_weights, require_one_each
from rlstats.storage.guard import GuardedOutput, has_suffix
from rlstats.trainers import READABLE, groot, lerobot
from rlstats.trainers.export import Export, is_transparent
from rlstats.trainers.fields import FieldNames, Imported, assembled, pieces, with_the_others
from rlstats.trainers.formats import trainer_format


@takes_options(MergeKeywords, output=PATH)
def merge(
    stats: Iterable[Stats | PathLike], *, output: PathLike | None = None, **options: Unpack[MergeKeywords]
) -> Stats:
    """Combine shards, whole results or both, by true counts, and save the result if `output` is given.

    With `weights`, each whole result has that share of a mixture instead, whatever its size.
    The order matters only to moving statistics. Merged quantiles are approximate, and say so.
    """
    # These load the code that reads datasets, which the other functions here should not wait for.
    from rlstats.scan.combining import combine
    from rlstats.scan.results import with_shards_joined

    is_one = isinstance(stats, Mapping | str) or not isinstance(stats, Iterable)
    items = [STATS.checked("stats", item) for item in ([stats] if is_one else stats)]
    if not items:
        raise UsageError("there is nothing to merge. Name one or more statistics files.")
    shares = parse_weights(options["weights"])
    with anonymously(options["anonymous"]):
        parts = [item if isinstance(item, Stats) else Stats.load(item) for item in items]
        parts = [
            p if p.label != Stats.label else replace(p, label=f"input {i + 1}") for i, p in enumerate(parts)
        ]
        parts = with_shards_joined(parts)
        if shares:
            require_one_each(shares, len(parts), "whole fit")
        merged = combine(parts, shares)
        if output is not None:
            save_stats(
                merged, output, [item for item in items if not isinstance(item, Stats)], options["force"]
            )
    return merged


@takes_options(ExportKeywords, stats=STATS, output=PATH, to=TEXT)
def export_stats(
    stats: Stats | PathLike, output: PathLike, *, to: str, **options: Unpack[ExportKeywords]
) -> dict[str, str]:
    """Write the file that a trainer loads, and return where each of its entries came from.

    `fields` maps the trainer's names to a field, its columns ("state[0:7]") or a list of those to join.
    `preset` and its parts each take one value or a mapping from patterns of fields to values.
    """
    writer, state_keys = trainer_format(to), as_list(options["state_keys"])
    actions, name, base = options["actions"], options["name"], options["base"]
    passed = {"actions": actions, "name": name, "base": base, "state-key": state_keys or None}
    for option, value in passed.items():
        if value is not None and option not in writer.options:
            raise UsageError(f"--{option} means nothing to the format {to}. Leave it out.")
    files, stats = [] if isinstance(stats, Stats) else [stats], as_stats(stats).group(options["group"])
    inputs = [*files, *input_paths(stats)]
    target = GuardedOutput(
        output, inputs, options["force"], functools.partial(_is_export, to), suffix=f".{to}"
    )
    if to == "groot":
        target = replace(target, path=groot.main_file(target.place))
    target.check()
    # GR00T's files hold both kinds of action.
    if actions or to != "groot":
        _check_actions(stats, actions)
    if any(field.quantile_rank_error is not None for field in stats.values()):
        log.warning(
            "the quantiles in %s are approximate. One `rlstats fit` of all the data is exact", stats.label
        )
    apart = sorted(set[str]().union(*stats.groups.values()).difference(stats))
    if apart and (name or to != "openvla"):  # OpenVLA's file has a key for each group.
        log.warning("%s: only in the groups, and so left out. Choose one with --group", some(apart))
    formula, kept = given(options, FormulaKeywords), locate(base) if base else None
    export = Export(
        stats, to, target.place, options["fields"] or {}, formula, actions, name, kept, state_keys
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
    """Return whether a file is an earlier export in this format, which `force` may replace."""
    if lerobot.is_statistics_file(locate(path), to):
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


def _check_actions(stats: Stats, actions: str | None) -> None:
    """Refuse statistics of absolute actions for a trainer that normalizes deltas, and the reverse."""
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


@takes_options(ImportKeywords, file=PATH, output=PATH, trainer=TEXT)
def import_stats(
    file: PathLike, output: PathLike | None = None, *, trainer: str, **options: Unpack[ImportKeywords]
) -> Stats:
    """Read a trainer's JSON file as statistics, and save them if there is an `output`.

    What the file lacks stays absent. `fields` maps your dataset's names to the trainer's, or to their columns
    ("state[0:14]"). `name` chooses one dataset of an OpenVLA or Octo mixture. The trainer's own
    transform is `stats.normalizer(key, **stats.origin["formulas"][key])`.
    """
    reader, name = trainer_format(trainer), options["name"]
    if trainer not in READABLE:
        cause = "is a pickle, which can run code when it is read" if trainer == "act" else "is only written"
        raise UsageError(f"the format {trainer} {cause}. rlstats imports {', '.join(READABLE)}.")
    if name is not None and "name" not in reader.options:
        raise UsageError(f"--name means nothing to the format {trainer}. Leave it out.")
    if not locate(file).is_folder():  # Some trainers keep their files in a dataset.
        refuse_a_dataset(file)
    document = _document(trainer, file)
    if isinstance(document, dict) and document.get("format") == "rlstats-stats":
        raise RlstatsError(
            f"{file} is an rlstats statistics file already. To write it for a trainer, use `rlstats export`."
        )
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
    stats = _renamed(found, options["fields"] or {}, trainer, str(file))
    if output is not None:
        save_stats(stats, output, [file], options["force"])
    return stats


def _renamed(found: Imported, asked: Mapping[str, FieldNames], trainer: str, label: str) -> Stats:
    """Return a trainer's statistics under the user's names, with the formula that each field had."""
    theirs = Stats(found.fields, origin={"formulas": found.formulas}, label=label)
    sources = with_the_others(theirs, asked)
    own, formulas = assembled(theirs, sources), {}
    for name, source in sources.items():
        formula = found.formulas[pieces(theirs, source)[0][0]] | own.origin["formulas"][name]
        formulas[name] = {part: value for part, value in formula.items() if value is not None}
    episodes = {} if found.episodes is None else {"episodes": found.episodes}
    return replace(own, origin={"imported_from": trainer, "formulas": formulas} | episodes)


def load_fields(path: PathLike, keys: Patterns, exclude: Patterns, group: str | None = None) -> Stats:
    stats = as_stats(path).group(group)
    known = dict.fromkeys(name for one in (stats, *stats.groups.values()) for name in one)
    named, excluded = (set(matching_names(known, patterns, stats.label)) for patterns in (keys, exclude))
    kept = (named or set(known)) - excluded

    def narrowed(one: Stats) -> Stats:
        return replace(one, fields={name: field for name, field in one.items() if name in kept})

    return replace(narrowed(stats), groups={name: narrowed(one) for name, one in stats.groups.items()})


def write_picture(stats: Stats, output: PathLike, *, source: PathLike, force: bool) -> None:
    kind = Path(output).suffix.lower().lstrip(".")
    if kind not in picture.FORMATS:
        raise UsageError(f"--plot writes a .png or .svg file, not {output}.")
    if not stats:
        raise RlstatsError(f"no field of {stats.label} is left to draw. Exclude fewer, or pick a --group.")
    target = GuardedOutput(output, [source, *input_paths(stats)], force, picture.is_own)
    target.check()
    if len(stats) > picture.MAX_FIELDS:
        log.warning(
            "only the first %d of %d fields are drawn. Choose with -k.", picture.MAX_FIELDS, len(stats)
        )
    target.write(picture.draw(list(stats.values())[: picture.MAX_FIELDS], kind))
