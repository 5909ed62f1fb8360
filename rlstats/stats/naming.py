"""Whether columns that several datasets name may be pooled."""

from __future__ import annotations

from collections.abc import Mapping

from rlstats.errors import RlstatsError, log

Names = tuple[str, ...] | None


def misordered(field: str, names: Mapping[str, Names]) -> str | None:
    """`names` is by owner. A whole message, if one name stands for different columns."""
    places: dict[str, tuple[int, str]] = {}
    for owner, own in names.items():
        for column, name in enumerate(own or ()):
            if (
                own
                and own.count(name) == 1
                and (first := places.setdefault(name, (column, owner)))[0] != column
            ):
                return (
                    f"{field}: {name} is column {first[0]} in {first[1]}, but column {column} in {owner}, so "
                    f"pooling would mix unlike columns. Fit with --group-by dataset, or with --exclude "
                    f"{field}."
                )
    return None


def pooled_names(field: str, names: Mapping[str, Names], *, warn: bool = True) -> Names:
    """The names that all owners who give any agree on."""
    distinct = {own: owner for owner, own in reversed(list(names.items())) if own}
    if len(distinct) < 2:
        return next(iter(distinct), None)
    if problem := misordered(field, {owner: own for own, owner in reversed(distinct.items())}):
        raise RlstatsError(problem)
    if warn:
        (one, first), (other, second) = list(distinct.items())[:2]
        a, b = next((pair for pair in zip(one, other, strict=False) if pair[0] != pair[1]), (one, other))
        log.warning(
            "%s: columns are pooled by position, though %s calls one %s and %s calls it %s. --group-by "
            "dataset "
            "keeps them apart.",
            field,
            first,
            a,
            second,
            b,
        )
    return None
