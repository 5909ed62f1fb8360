"""Where the episodes of flat arrays end. Names are hints; lengths and values are the evidence.

Every array that could mark ends proposes a split, and one that leaves the length of some per-step array
unexplained is dropped.
"""

from __future__ import annotations

from collections.abc import Mapping

from rlstats.datasets.assumptions import Assumption, Guess
from rlstats.describe.boundaries import tables_of_ends
from rlstats.describe.flat_arrays import FlatArrays
from rlstats.describe.markers import Split, flag_rule, is_table, proposed_splits
from rlstats.describe.roles import GivenRoles, hints_in
from rlstats.errors import some
from rlstats.storage.base import Array, Store


def guess_flat(store: Store, fields: Mapping[str, Array], given: GivenRoles, fallback: str) -> Guess:
    """`fallback` is the layout that the names alone suggest. It stays if the evidence adds nothing."""
    arrays = FlatArrays(store, fields, given)
    by_flags, by_names_alone = flag_rule(arrays.per_step, given), flag_rule(fields)
    proposed = list(dict.fromkeys(proposed_splits(arrays, by_flags)))
    tables = {name for split in proposed for name in tables_of_ends(split.rule)}
    fitting = [split for split in proposed if tables.issuperset(arrays.unexplained(split.rule))]
    named = [split.rule for split in fitting if split.named]
    unexplained = arrays.unexplained(by_flags)

    if by_flags != "none" and not unexplained:
        # Flags often mark true terminations only, and leave the other ends to a counter or a table.
        if finer := [rule for rule in named if arrays.ends(rule) > arrays.ends(by_flags)]:
            return _finest(arrays, finer) or _ambiguous(fallback, finer)
        doubts = tuple(_rival(by_flags, rule) for rule in named if arrays.ends(rule) != arrays.ends(by_flags))
        layout = "d4rl" if fallback == "d4rl" and by_flags == by_names_alone else "flat"
        return Guess(layout, None, by_flags, arrays.steps, doubts)
    if named:
        return _finest(arrays, named) or _ambiguous(fallback, named)
    if unnamed := [split.rule for split in fitting if _is_borne_out(arrays, split, tables)]:
        return _finest(arrays, unnamed) or _ambiguous(fallback, unnamed, stops=bool(unexplained))
    if unexplained:
        return Guess(fallback, assumptions=(_unexplained(arrays, unexplained, stops=fallback != "plain"),))

    notes = (*map(_passed_over, fitting), *_about_unfit_tables(arrays, tables))
    flags_are_per_episode = fallback == "d4rl" and by_names_alone != "none"
    if flags_are_per_episode or (fallback == "plain" and arrays.has_final_row):
        said = Assumption("nothing ends episodes within a file, so each file is one")
        return Guess("flat", None, None, arrays.steps, (said, *notes))
    return Guess(fallback, assumptions=notes)


def _is_borne_out(arrays: FlatArrays, split: Split, tables: set[str]) -> bool:
    """Where no name tells which arrays are per step, a split has to explain them all."""
    if not arrays.core:
        episodes = len(arrays.ends(split.rule, arrays.steps))
        if not all(arrays.is_explained(name, episodes) for name in arrays.fields.keys() - tables):
            return False
    return not arrays.contradict(split.rule)


def _finest(arrays: FlatArrays, rules: list[str]) -> Guess | None:
    """By the rule that has the ends of all others."""
    finest = max(rules, key=lambda rule: len(arrays.ends(rule)))
    if not all(arrays.ends(rule) <= arrays.ends(finest) for rule in rules):
        return None
    said = f"episodes end by {finest}, which accounts for the lengths of all per-step arrays"
    return Guess("flat", None, finest, arrays.steps, (Assumption(said),))


def _ambiguous(fallback: str, rules: list[str], *, stops: bool = True) -> Guess:
    options = " or ".join(f"--episode-ends {rule}" for rule in rules)
    text = f"its episodes can be cut in ways that differ. Pass {options}"
    return Guess(fallback, assumptions=(Assumption(text, "ambiguous" if stops else "doubt"),))


def _rival(taken: str, other: str) -> Assumption:
    return Assumption(
        f"{taken} and {other} end the episodes in different places, and the first was taken. For the other, "
        f"pass --episode-ends {other}",
        "doubt",
    )


def _passed_over(split: Split) -> Assumption:
    text = f"the other arrays show no episodes where --episode-ends {split.rule} would end them"
    return Assumption(text, "detail")


def _unexplained(arrays: FlatArrays, names: list[str], *, stops: bool) -> Assumption:
    lengths = some(f"{name} has {arrays.lengths[name]:,} rows" for name in names)
    return Assumption(
        f"{lengths}, which no way of cutting its {arrays.steps:,} steps into episodes explains. Repair the "
        "file, say where episodes end with --episode-ends, or count every stored row with --layout plain",
        "unclear" if stops else "doubt",
    )


def _about_unfit_tables(arrays: FlatArrays, fitting: set[str]) -> list[Assumption]:
    return [
        Assumption(
            f"{name} is named like a table of episodes, but does not fit the {arrays.steps:,} steps", "doubt"
        )
        for name in arrays.fields
        if "episode" in hints_in(name)
        and hints_in(name) & {"start", "end", "length"}
        and name not in fitting
        and is_table(arrays, name)
    ]
