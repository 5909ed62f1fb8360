"""Lay arrays with two leading axes end to end, as views, leaving out what pads short episodes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.datasets.facts import Fact, Question
from rlstats.datasets.views import Transposed, Unfolded
from rlstats.describe.evidence_cache import remembered
from rlstats.describe.flat_arrays import is_column
from rlstats.describe.layouts.episode_axis import Folded
from rlstats.describe.padding import BY_VALUES, before_filler, filler, is_blank, named_array, without_tail
from rlstats.describe.roles import hints_in, is_image, speaks_of_episodes
from rlstats.errors import RlstatsError
from rlstats.segments import Segments
from rlstats.storage.base import Array, piece_shape

# Each block of a view by environment reads all environments, so few large blocks are quickest.
_TRANSPOSED_BLOCK_BYTES = 32 << 20


class Spans(NamedTuple):
    """Where the steps of each episode lie along the second axis."""

    lengths: Ints
    firsts: Ints | int = 0


def by_environment(folded: Folded, stated: str | None) -> tuple[dict[str, Array], Ints, Fact | Question]:
    """Return the fields, with views for those that are per step; each environment's steps; the padding."""
    filled, padding = without_tail(folded.store, folded.fields, folded.given, stated)
    views, longest = dict(folded.fields), min(filled[name].spec.shape[0] for name in folded.arrays)
    lengths = np.full(folded.steps, longest)
    if isinstance(padding, Fact) and padding.answer in ("zeros", "none") and stated != "none":
        kept, inner = _before_blanks(folded, longest)
        if (kept < longest).any() and kept.any() and (stated or not inner):
            because = "" if stated else "the last rows of some environments are 0 or NaN, and no others are"
            lengths, padding = kept, Fact("zeros", because, True)
    for name in folded.arrays.keys() - folded.finals:
        path, spec, _ = array = folded.arrays[name]
        rows, row = Segments.of_lengths(lengths), spec.shape[2:]
        height = _TRANSPOSED_BLOCK_BYTES // max(math.prod(row) * spec.dtype.itemsize, 1)
        spec = spec._replace(shape=(rows.rows, *row), chunks=(max(1, min(rows.rows, height)), *row))
        views[name] = Array(path, spec, Transposed(array, rows, filled[name].spec.shape[0] - longest))
    return views, lengths, padding


def _before_blanks(folded: Folded, steps: int) -> tuple[Ints, int]:
    """Return each environment's steps before its last blank rows, and how many of those are blank too."""

    def blank(rows: range) -> Flags:
        return np.asarray(np.all([is_blank(folded.read(name, rows)) for name in names], axis=0))

    if not (names := _witnesses(folded)) or not blank(range(steps - 1, steps)).any():
        return np.full(folded.steps, steps), 0
    blanks = np.concatenate(list(map(blank, folded.blocks(names[-1]))))[:steps].T
    lengths = before_filler(blanks)
    return lengths, int(np.count_nonzero(blanks) - (steps - lengths).sum())


def by_episode(folded: Folded, stated: str | None) -> tuple[dict[str, Array], Ints, Fact | Question]:
    """Return the fields, with views for those that are per step; each episode's steps; and the padding."""
    verdict = Fact(stated) if stated else _guess_padding(folded)
    rule = verdict.answer if isinstance(verdict, Fact) else "none"
    spans = _spans(folded, rule)
    if spans is None or not spans.lengths.any():
        raise RlstatsError(
            f"{folded.store.location}: --padding {rule} does not give each of its {folded.count:,} episodes "
            f"one run of at most {folded.steps:,} steps. Name another rule."
        )
    views, firsts = dict(folded.fields), np.zeros(folded.count, np.int64) + spans.firsts
    for name, array in folded.arrays.items():
        spec, stored = array.spec, array.spec.shape[1]
        rows = Segments.of_lengths(spans.lengths + (stored - folded.steps) * (spans.lengths > 0))
        height = (spec.chunks or piece_shape(spec.shape, spec.dtype.itemsize))[0] * stored
        shape, chunks = (rows.rows, *spec.shape[2:]), (height, *spec.shape[2:])
        views[name] = Array(
            array.path, spec._replace(shape=shape, chunks=chunks), Unfolded(array, rows, firsts)
        )
    return views, spans.lengths, verdict


def _spans(folded: Folded, rule: str) -> Spans | None:
    """Return where a rule of padding puts each episode's steps, or None if it does not fit."""
    kind, _, name = rule.partition(":")
    if kind == "none":
        return Spans(np.full(folded.count, folded.steps))
    if kind in (*BY_VALUES, "leading"):
        lengths = _before_filler(folded, rule)[0]
        return Spans(lengths, (folded.steps - lengths) * (kind == "leading"))
    array = named_array(folded.store, folded.fields, rule)
    if kind == "lengths":
        lengths = folded.store.read_whole(array).ravel().astype(np.int64)
        fits = len(lengths) == folded.count and lengths.min() >= 0 and lengths.max() <= folded.steps
        return Spans(lengths) if fits else None
    if name not in folded.scalars or name in folded.finals:
        return None
    marks = folded.is_set(name)
    if kind == "after":
        return Spans(np.where(marks.any(axis=1), marks.argmax(axis=1) + 1, folded.steps))
    lengths, firsts = marks.sum(axis=1), marks.argmax(axis=1)
    steps = np.arange(folded.steps) - firsts[:, None]
    return Spans(lengths, firsts) if (marks == ((steps >= 0) & (steps < lengths[:, None]))).all() else None


def _witnesses(folded: Folded) -> list[str]:
    """Return the arrays whose rows show padding, the smallest first."""
    numbers = [name for name, array in folded.arrays.items() if array.spec.numeric and array.spec.nbytes]
    plain = [name for name in numbers if not is_image(name, folded.arrays[name].spec)]
    state = folded.named("observation", plain) or folded.named("observation", numbers)
    names = [state or next(iter(folded.vectors), None), folded.named("action", numbers)]
    return sorted(dict.fromkeys(filter(None, names)), key=lambda name: folded.arrays[name].spec.nbytes)


def _before_filler(folded: Folded, rule: str) -> tuple[Ints, int]:
    """Return each episode's steps before its padding, and how many of those steps look like padding too."""
    names, is_filler, direction = _witnesses(folded), filler(rule), -1 if rule == "leading" else 1

    def find() -> Floats:
        lengths, inner = [], 0
        for rows in folded.blocks(names[-1]):
            fills = np.ones((len(rows), folded.steps), bool)
            for name in names:
                # A final observation counts for the step that leads to it.
                fills &= is_filler(folded.read(name, rows)[:, ::direction])[:, -folded.steps :]
                if not fills.any():
                    break
            lengths.append(before_filler(fills))
            inner += np.count_nonzero(fills) - (folded.steps - lengths[-1]).sum()
        return np.append(np.concatenate(lengths), float(inner))

    if not names:
        return np.full(folded.count, folded.steps), 0
    found = remembered(folded.store, [folded.arrays[name] for name in names], rule, find).astype(np.int64)
    return found[:-1], int(found[-1])


def _marked_padding(folded: Folded) -> Iterator[str]:
    """Yield the rules that name a field, the best witness first."""
    for name, array in folded.fields.items():
        is_table = name not in folded.arrays and is_column(array.spec) and array.spec.shape[0] == folded.count
        if is_table and "length" in hints_in(name) and speaks_of_episodes(name):
            yield f"lengths:{name}"
    for name in folded.scalars:
        spans = _spans(folded, f"mask:{name}") if "mask" in hints_in(name) else None
        # A mask that clears last steps only is the opposite of `dones`, unless those are blank.
        if spans and (spans.lengths.min() < folded.steps - 1 or _is_blank_after(folded, spans)):
            yield f"mask:{name}"


def _is_blank_after(folded: Folded, spans: Spans) -> bool:
    return bool((_before_filler(folded, "repeats")[0] <= spans.lengths + spans.firsts).all())


def _guess_padding(folded: Folded) -> Fact | Question:
    def cuts_short(spans: Spans | None) -> bool:
        return spans is not None and bool(spans.lengths.min() < folded.steps and spans.lengths.any())

    for rule in _marked_padding(folded):
        if cuts_short(_spans(folded, rule)):
            return Fact(rule, f"{rule.partition(':')[2]} says how many steps each episode has", True)
    lengths, inner = _before_filler(folded, "repeats")
    actions = folded.named("action", list(folded.arrays))
    for name in folded.end_flags if actions else ():
        spans = _spans(folded, f"after:{name}")
        assert spans and actions
        # Another flag may end other episodes, and then only the values show them all.
        if cuts_short(spans) and (spans.lengths <= lengths).all() and _rests_after(folded, actions, spans):
            return Fact(f"after:{name}", f"only blank actions follow {name}", True)
    if inner and not cuts_short(Spans(lengths)):
        kept, others = _before_filler(folded, "leading")
        # Episodes that all start from rest at the origin have equally many blank rows.
        if not others and kept.max() - kept.min() > 1:
            return Fact("leading", "episodes begin with rows of 0 or NaN, and no other row is so", True)
    if not cuts_short(Spans(lengths)):
        return Fact("none", "every episode has data in its last row")
    rule = _filler_of(folded, lengths)
    lengths, inner = (lengths, inner) if rule == "repeats" else _before_filler(folded, rule)
    wording = {"zeros": "are all 0 or NaN", "repeats": "repeat the row before", "constant": "are constant"}
    what = wording.get(rule, f"are all {rule[6:]}")
    padded, steps = int(np.count_nonzero(lengths < folded.steps)), int(lengths.sum())
    seen = f"the last rows of {padded:,} episodes {what} in {' and '.join(_witnesses(folded))}"
    # A discrete state, such as a goal in a grid, may well stay just as it is.
    is_discrete = all(folded.arrays[name].spec.dtype.kind != "f" for name in _witnesses(folded))
    if not inner and not (is_discrete and rule == "repeats"):
        return Fact(rule, f"{seen}, and no other row is so", True)
    # Steps that look like padding by chance end as many episodes as they take up of the other rows.
    if (folded.steps - lengths).sum() <= 3 * folded.count * inner / max(steps - inner, 1):
        return Fact("none", "no more of the last rows look like padding than of the others")
    doubt = f"{seen}, which may be padding, or real steps in which nothing changes"
    return Question(doubt, [{"padding": rule}, {"padding": "none"}], spoils_rows=True)


def _rests_after(folded: Folded, actions: str, spans: Spans) -> bool:
    return all(
        (before_filler(is_blank(folded.read(actions, rows))) <= spans.lengths[rows.start : rows.stop]).all()
        for rows in folded.blocks(actions)
    )


def _filler_of(folded: Folded, lengths: Ints) -> str:
    """Return the narrowest rule that covers the last row of each episode that `repeats` cuts short."""
    name, short = _witnesses(folded)[-1], np.flatnonzero(lengths < folded.steps)
    last = folded.read(name, range(short[0], short[0] + 1))[0, -1]
    is_a_value = len(last) > 1 and (last == last[0]).all()
    rules = ["zeros" if is_blank(last) else f"value:{last[0]}", "constant"] if is_a_value else ["zeros"]
    return next((rule for rule in rules if (_before_filler(folded, rule)[0] <= lengths).all()), "repeats")
