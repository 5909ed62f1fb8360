"""Where the episodes of flat arrays end. Names are hints; lengths and values are the evidence.

Every array that could mark ends proposes a split, and one that leaves the length of some per-step array
unexplained is dropped. Flags are then held against the observations, where the flags leave room for doubt.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.description import SHUFFLED, UNMARKED, Choice, Fact, Facts, Guess, Question
from rlstats.datasets.steps import words_of
from rlstats.describe import evidence
from rlstats.describe.boundaries import parse_rule, tables_of_ends
from rlstats.describe.conventions import (
    BUFFER_POINTERS,
    GivenRoles,
    hints_in,
    is_named_as_an_episode,
    signal_of,
)
from rlstats.describe.markers import FlatArrays, Split, flag_rule, is_table, proposed_rules
from rlstats.errors import RlstatsError, some
from rlstats.storage.base import Array, Store

# So many equal stretches between timeouts are no accident.
_MANY_PERIODS = 8
# A file of up to so many steps is one episode if its only flag is on its last row, or its name says so.
_LONGEST_USUAL_EPISODE = 1000
Verdict = Fact | Question


def guess_flat(store: Store, fields: Mapping[str, Array], given: GivenRoles, fallback: str) -> Guess:
    """Decide how flat arrays are cut. The layout stays `fallback` unless the evidence adds something."""
    arrays = FlatArrays(store, fields, given)
    verdict = _by_markers(arrays, fallback)
    if isinstance(verdict, Fact) and _is_of_flags(arrays, verdict.answer):
        with contextlib.suppress(RlstatsError):  # Whoever reads the damaged values will say so.
            verdict = _beyond_flags(arrays, verdict)
    facts: Facts = {"episode_ends": verdict}
    if isinstance(verdict, Question):
        return Guess(fallback, None, None, arrays.steps, facts)
    is_d4rl = fallback == "d4rl" and flag_rule(arrays.per_step, given) == flag_rule(fields)
    is_d4rl &= not tables_of_ends(verdict.answer, fields) and all(
        signal_of(name) for _, name in parse_rule(verdict.answer, fields) if name
    )
    return Guess("d4rl" if is_d4rl else "flat", None, verdict.answer, arrays.steps, facts)


def _by_markers(arrays: FlatArrays, fallback: str) -> Verdict:
    by_flags = flag_rule(arrays.per_step, arrays.given)
    proposed = list(dict.fromkeys(proposed_rules(arrays, by_flags)))
    if Split(SHUFFLED, True) in proposed:
        return Fact(SHUFFLED, "the ids of the episodes recur, and change on most rows", True)
    tables = {name for split in proposed for name in tables_of_ends(split.rule, arrays.fields)}
    fitting = [split for split in proposed if tables.issuperset(arrays.unexplained(split.rule))]
    named = [split.rule for split in fitting if split.named]
    unexplained = arrays.unexplained(by_flags)

    if by_flags != "none" and not unexplained:
        # Flags often mark true terminations only, and leave the other ends to a counter or a table.
        if finer := [rule for rule in named if arrays.ends(rule) > arrays.ends(by_flags)]:
            return _finest(arrays, finer)
        if rivals := [rule for rule in named if arrays.ends(rule) != arrays.ends(by_flags)]:
            goal = _goal_flags(arrays, by_flags, rivals[0])
            return goal if isinstance(goal, Fact) else _either([*rivals, by_flags])
        return Fact(by_flags, "these flags have the usual names")
    if named:
        return _finest(arrays, named)
    borne_out = {split.rule: _is_borne_out(arrays, split.rule, tables) for split in fitting}
    if unnamed := [rule for rule, is_so in borne_out.items() if is_so]:
        return _finest(arrays, unnamed)
    if unexplained:
        lengths = some(f"{name} has {arrays.lengths[name]:,} rows" for name in unexplained)
        doubt = f"{lengths}, which no way of cutting its {arrays.steps:,} steps into episodes explains"
        return Question(
            f"{doubt}, so the file may be damaged", [{"layout": "plain"}], None, fallback != "plain"
        )
    has_flags_an_episode = fallback == "d4rl" and flag_rule(arrays.fields) != "none"
    if has_flags_an_episode or arrays.has_final_row:
        why = "it has one flag for all its steps" if has_flags_an_episode else "it has one final observation"
        return Fact("none", f"{why}, so the file is one episode", True)
    if shown := by_next_observations(arrays, "none", "no flag marks an end"):
        return shown
    undecided = [rule for rule, is_so in borne_out.items() if is_so is None]
    if undecided and not _is_named_as_one(arrays):
        doubt = f"{some(undecided)} may end episodes, but neither a name nor the observations say so"
        return _ask(doubt, *undecided, "none")
    unfit = "".join(
        f", and {name} does not fit the {arrays.steps:,} steps"
        for name in arrays.fields
        if "episode" in hints_in(name) and hints_in(name) & {"start", "end", "length"}
        if name not in tables and is_table(arrays, name)
    )
    return _ask(UNMARKED + unfit, "none", *(split.rule for split in fitting))


def _ask(doubt: str, *rules: str) -> Question:
    return Question(doubt, [{"episode_ends": rule} for rule in rules])


def _is_named_as_one(arrays: FlatArrays) -> bool:
    return is_named_as_an_episode(arrays.store.location.name)


def _is_borne_out(arrays: FlatArrays, rule: str, tables: set[str]) -> bool | None:
    """Return whether an unnamed marker explains all lengths, and the state leaps at its ends.

    Return None if the data cannot tell. Phases, turns and key frames look just like markers.
    """
    ends = arrays.ends(rule)
    if not arrays.core and not all(arrays.is_explained(n, len(ends)) for n in arrays.fields.keys() - tables):
        return False
    if arrays.steps + len(ends) in arrays.lengths.values() or (arrays.pairs and arrays.ends("jump") == ends):
        return True
    moved = arrays.motion_at(ends)
    if moved and (moved.glides or moved.within == 0):
        return False
    # A table that comes out at the number of steps is no chance.
    adds_up = parse_rule(rule, arrays.fields)[0].kind in ("lengths", "ends")
    return True if adds_up or (moved and moved.resets) else None


def _finest(arrays: FlatArrays, rules: list[str]) -> Verdict:
    """Take the rule that has the ends of all others."""
    finest = max(rules, key=lambda rule: len(arrays.ends(rule)))
    if not all(arrays.ends(rule) <= arrays.ends(finest) for rule in rules):
        return _either(rules)
    return Fact(finest, "that accounts for the lengths of all per-step arrays", True)


def _either(rules: list[str]) -> Question:
    return _ask(f"{' and '.join(rules)} end its episodes in different places", *rules)


def _is_of_flags(arrays: FlatArrays, rule: str) -> bool:
    return {term.kind for term in parse_rule(rule, arrays.fields)} in ({"flag"}, {"zeros"}, {"flag", "zeros"})


def _beyond_flags(arrays: FlatArrays, fact: Fact) -> Verdict:
    """Correct flags that mark more than ends, as in antmaze, or that leave out time limits."""
    if arrays.has_uneven_lengths:
        return (_staying_flags(arrays, fact.answer) if arrays.has_final_row else None) or fact
    rule, ends, state = fact.answer, arrays.marked(fact.answer), arrays.state
    is_one = ends[0] == arrays.steps if len(ends) else _is_named_as_one(arrays)
    if is_one and arrays.steps <= _LONGEST_USUAL_EPISODE and not arrays.pairs:
        return fact
    is_one_environment = state and len(shape := arrays.fields[state].spec.shape) > 2 and shape[1] == 1
    if is_one_environment and (shifted := shifted_flags(arrays.store, arrays.fields, str(state), rule, ends)):
        return shifted
    signals = {
        word: signal_of(word.removeprefix("zeros:"), arrays.given) for word in words_of(rule, arrays.fields)
    }
    limits = "+".join(word for word, signal in signals.items() if signal in ("timeout", "last")) or "none"
    timed_out = arrays.marked(limits)
    others = limits if len(timed_out) else "jump" if arrays.pairs else "none"
    goal = _goal_flags(arrays, rule, others) if limits != rule else None
    staying = None if isinstance(goal, Fact) else _staying_flags(arrays, rule)
    if isinstance(goal, Question) and isinstance(staying, Question):  # Both offer `rule` last.
        return goal._replace(choices=[*goal.choices[:-1], *staying.choices])
    if corrected := staying if isinstance(staying, Fact) else goal or staying:
        return corrected
    if _keep_a_limit(ends, timed_out):
        return _with_pointer(arrays, fact)
    shown = by_next_observations(arrays, rule, "the flags leave out time limits")
    if len(timed_out):  # The writer marks every end, so any other break is a fault for `check` to find.
        return shown if isinstance(shown, Fact) and shown.answer == SHUFFLED else _with_pointer(arrays, fact)
    if shown:
        return fact if isinstance(shown, Fact) and shown.answer == rule else shown
    if "done" not in signals.values() and (found := resets_in(arrays, rule)) and "every" in found[0]:
        doubt = f"{arrays.state} seems to start afresh where {rule} marks no end, as after a time limit"
        return _ask(doubt, *found, rule)
    return _with_pointer(arrays, fact)


def shifted_flags(
    store: Store, fields: Mapping[str, Array], state: str, rule: str, marked: Ints
) -> Fact | None:
    """Return the rule of a vector environment whose resets lie one row before or after its flags."""
    flags = [term.argument for term in parse_rule(rule, fields) if term.kind == "flag"]
    if not len(marked) or not flags or evidence.motion_at(store, fields[state], marked).resets:
        return None
    for kind, shift, where in (
        ("starts", -1, "on the rows where {} is set, as in CleanRL"),
        ("before", 1, "two rows after {} is set, as when Gymnasium resets on the next step"),
    ):
        if evidence.motion_at(store, fields[state], marked + shift).resets:
            because = f"the observations start afresh {where.format(rule)}"
            return Fact("+".join(f"{kind}:{flag}" for flag in flags), because, True)
    return None


def _keep_a_limit(ends: Ints, timed_out: Ints) -> bool:
    """Return whether all episodes that timed out are equally long, and none is longer."""
    lengths = np.diff(ends, prepend=0)
    limited = lengths[np.isin(ends, timed_out)]
    # Recorders often count the first or the last episode one step differently.
    return len(limited) > 0 and bool(limited.min() >= lengths.max() - 1)


def _goal_flags(arrays: FlatArrays, rule: str, others: str) -> Verdict | None:
    """Judge whether the flags that `rule` has beyond the `others` are set at a goal, and end nothing."""
    ends = arrays.marked(rule)
    in_runs = np.count_nonzero(np.diff(ends) == 1) > max(2, len(ends) / 3)
    if not in_runs and others in ("jump", "none"):
        return None
    others = "none" if others == "jump" and _may_be_noise(arrays, arrays.ends("none")) else others
    outer = arrays.marked(others)
    inner = np.setdiff1d(ends, [*outer.tolist(), arrays.steps])
    is_periodic = len(outer) > 1 and _keep_a_limit(outer, outer) and not _keep_a_limit(ends, outer)
    if not len(inner) or not (in_runs or is_periodic):
        return None
    moved = arrays.motion_at(frozenset(inner.tolist()))
    if moved and moved.resets:
        return None
    flags = "+".join(
        word for word in words_of(rule, arrays.fields) if word not in words_of(others, arrays.fields)
    )
    glides = bool(moved and moved.glides)
    if others != "none" and (glides or (is_periodic and (in_runs or len(outer) >= _MANY_PERIODS))):
        why = "the observations go on smoothly" if glides else "episodes go on to a fixed length"
        return Fact(others, f"{flags} is set where {why}, as at the goals of D4RL's antmaze", True)
    # Over a flag or two, a smooth state may move further than usual by chance, and yet not leap.
    is_undecided = in_runs or bool(moved and moved.is_smooth)
    if not is_undecided or (not glides and others in ("jump", "none")):
        return None
    doubt = f"{flags} may end episodes, or only mark a goal as in D4RL's antmaze"
    return _ask(doubt, *(resets_in(arrays, "none") if others == "none" else ()), others, rule)


def _staying_flags(arrays: FlatArrays, rule: str) -> Verdict | None:
    """Judge whether flags on successive rows are one that stays set, and not episodes of a single step."""
    ends = arrays.marked(rule)
    inner = ends[:-1][np.diff(ends) == 1]
    staying = [word for word in words_of(rule, arrays.fields) if (np.diff(arrays.marked(word)) == 1).any()]
    if not staying or any(":" in word for word in staying):
        return None
    cleared = "+".join("clears:" * (word in staying) + word for word in words_of(rule, arrays.fields))
    fact = Fact(cleared, f"{some(staying)} stays set over the last steps of an episode", True)
    outer = arrays.ends(cleared) - {arrays.steps}
    if arrays.has_final_row or arrays.pairs:
        return fact if outer == (arrays.ends("jump") - {arrays.steps} if arrays.pairs else set()) else None
    if not outer and _is_named_as_one(arrays):
        return fact
    moved = arrays.motion_at(frozenset(inner.tolist()))
    if len(ends) == arrays.steps or (moved and moved.resets):
        return None
    between = arrays.motion_at(outer) if outer else None
    if outer and not (between and between.resets):  # As in maze2d, where the state is never reset.
        return _either([cleared, rule]) if len(inner) > max(2, len(ends) / 3) else None
    # A run of flags may also go on through a reset, if the next episode is done from its first step.
    if moved and moved.glides and moved.largest <= (between.across / 2 if between else 6 * moved.within):
        return fact
    return _either([cleared, rule])


def by_next_observations(
    arrays: FlatArrays, rule: str, cause: str, seams: Iterable[int] = ()
) -> Verdict | None:
    """Judge the ends by the next observations. Return None if those are absent or tell nothing.

    At the `seams`, one environment's run follows another's.
    """
    if not arrays.pairs:
        return None
    flagged = arrays.ends(rule).union(seams)
    breaks, unflagged = len(arrays.ends("jump") - flagged), arrays.steps - len(flagged)
    with_jumps = "jump" if rule == "none" else f"{rule}+jump"
    if not breaks:
        return Fact(rule, "each next observation is the observation of the following row", rule == "none")
    are_few = 2 * breaks <= unflagged
    if not are_few and not evidence.are_transitions(arrays.store, arrays.pairs[0]):
        return None
    count = f"{breaks:,} of {unflagged:,} next observations are not the following row"
    if _may_be_noise(arrays, flagged):
        doubt = f"{count}, but the observations hardly break off there, so that may be only a sensor's noise"
        return _ask(doubt, rule, *resets_in(arrays, rule), with_jumps)
    if are_few:
        return Fact(with_jumps, f"{cause}, and {breaks:,} next observations are not the following row", True)
    # So few rows may all be episodes of one step.
    if 5 * breaks >= 4 * unflagged and breaks >= 16:
        return Fact(SHUFFLED, count, True)
    return _ask(f"{count}, so the rows may be shuffled", SHUFFLED, with_jumps)


def _may_be_noise(arrays: FlatArrays, known: frozenset[int]) -> bool:
    """Return whether the jumps beside the known ends look like those of a sensor that is read twice."""
    breaks = arrays.ends("jump") - known
    rows, are_few = np.array(sorted(breaks), np.int64), 2 * len(breaks) <= arrays.steps
    # A time limit need not reset the state, as in maze2d.
    is_a_limit = are_few and len(rows) > 1 and _keep_a_limit(np.union1d(rows, [*known]), rows)
    if is_a_limit or not breaks or not (moved := arrays.motion_at(breaks)):
        return False
    pair = next((pair for pair in arrays.pairs if pair[1] is arrays.fields[str(arrays.state)]), None)
    if moved.glides or not pair:
        return moved.glides
    # A rough state leaps at every step, but noise leaves far smaller gaps than that. Where resets leave most
    # of the gaps, the least one tells, unless the rows are shuffled and some lie close together by chance.
    usual, least, step = evidence.gaps_at(arrays.store, pair, rows)
    return 3 * usual < step or (are_few and least < min(step, moved.far_apart / 50))


def _with_pointer(arrays: FlatArrays, fact: Fact) -> Fact:
    """Add an end at the pointer of a full ring buffer, where the newest row lies right before the oldest."""
    for name in filter(arrays.settings.__contains__, BUFFER_POINTERS):
        row = arrays.store.read_whole(arrays.settings[name]).item()
        if type(row) is int and 0 < row < arrays.steps and row not in arrays.ends(fact.answer):
            because = f"{name} is where a ring buffer's oldest row lies"
            return Fact(f"{fact.answer}+ends:{name}", because, True)
    return fact


def resets_in(arrays: FlatArrays, rule: str) -> list[str]:
    """Return the rules that add to `rule` the resets which the first observations suggest."""
    if not arrays.state:
        return []
    period, factor = evidence.suggested_resets(arrays.store, arrays.fields[arrays.state], arrays.marked(rule))
    terms = [period and f"every:{period}", factor and f"leaps:{arrays.state}@{factor}"]
    return [f"{rule}+{term}".removeprefix("none+") for term in terms if term]


def proposed_resets(store: Store, fields: Mapping[str, Array], given: GivenRoles) -> list[Choice]:
    with contextlib.suppress(RlstatsError):
        return [{"episode_ends": rule} for rule in resets_in(FlatArrays(store, fields, given), "none")]
    return []
