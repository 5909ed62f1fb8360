"""Match the columns of different datasets by their names, and their tasks by their texts."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

from rlstats.errors import RlstatsError, some

Names = tuple[str, ...] | None
Tasks = Mapping[str, str]
"""The instruction of each task, by the name of its group."""


def order_of(own: Names, wanted: Names) -> list[int] | None:
    """Return where each wanted column is among `own`, if both have the same names in different orders."""
    if not (own and wanted) or own == wanted or sorted(own) != sorted(wanted) or len(set(own)) < len(own):
        return None
    places = {name: column for column, name in enumerate(own)}
    return [places[name] for name in wanted]


def agree(names: Mapping[str, Names]) -> bool:
    """Return whether all owners that name their columns have the same names in the same order."""
    return len(set(filter(None, names.values()))) < 2


def matched_names(field: str, names: Mapping[str, Names], datasets: Mapping[str, str] | None = None) -> Names:
    """Return the names of the first owner that has any. All others must have the same, in any order.

    The owners are datasets. If they are statistics, `datasets` says what each was fitted on.
    """
    named = [(owner, own) for owner, own in names.items() if own]
    if not named:
        return None
    first, wanted = named[0]
    for owner, own in named:
        if own != wanted and not order_of(own, wanted):
            # Names that both have keep their places, and the others are a guess by position.
            spare = iter([name for name in wanted if name not in own])
            guess = ",".join(name if name in wanted else next(spare, name) for name in own)
            words = ["rlstats", "inspect", (datasets or {}).get(owner, owner), "--column-names"]
            raise RlstatsError(
                f"{field}: the columns are {some(wanted)} in {first}, but {some(own)} in {owner}. If they "
                "mean the same, in the same units, give the latter these names in the order that it stores "
                f"them, as in `{shlex.join([*words, f'{field}={guess}', '--save'])}`"
                f"{', and fit it again' if datasets else ''}. If not, keep the datasets apart: fit each "
                f"alone or with --group-by dataset, or pass --exclude {field}."
            )
    return wanted


def pooled_names(field: str, names: Mapping[str, Names]) -> Names:
    """Return the names of datasets whose rows are taken as they are stored, and so must agree in order."""
    wanted = matched_names(field, names)
    for owner, own in names.items():
        if own and wanted and own != wanted:
            first = next(other for other, theirs in names.items() if theirs)
            column = next(i for i, name in enumerate(wanted) if own[i] != name)
            raise RlstatsError(
                f"{field}: {wanted[column]} is column {column} in {first}, but column "
                f"{own.index(wanted[column])} in {owner}, so their rows cannot be used together here. Take "
                f"the datasets one at a time, or leave {field} out."
            )
    return wanted


def numbered_alike(tables: Sequence[Tasks]) -> bool:
    """Return whether numbers can name the tasks of several datasets. If not, their texts must."""
    texts: dict[str, str] = {}
    for table in tables:
        known = set(texts.values())
        for number, text in table.items():
            if number == text or (texts[number] != text if number in texts else text in known):
                return False
        texts |= table
    return True
