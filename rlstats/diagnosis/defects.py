"""The rules by which an episode stands out from its cohort. docs/reference/findings.md lists them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Flags, Floats, Ints
from rlstats.diagnosis.cohorts import (
    PAUSE,
    PEERS,
    Cohort,
    centre_and_spread,
    marked,
    near_top,
    runs_of,
    standardized,
)
from rlstats.diagnosis.comparison import UNITS
from rlstats.diagnosis.report import MAX_LISTED, Sign
from rlstats.errors import counted

_IDLE_SHARE = 0.2
# A frozen or saturated column is so for this share of the steps, and `_LONGER` times as long as is usual.
_LONG_PART, _LONGER = 0.25, 5.0
# One column alone has to be frozen for this many steps.
_LONE_FREEZE = 50


class Flagged(NamedTuple):
    """A sign, and the position in the dataset of the episode that shows it. Steps count in the view."""

    episode: int
    sign: Sign


def unusual(scores: Floats | Ints, least: float, times: float) -> Flags:
    """Mark the scores that are above `least`, and `times` as high as nearly all others."""
    return np.asarray((scores > max(least, times * near_top(scores))) & (len(scores) >= PEERS))


def flag(
    cohort: Cohort,
    episode: int,
    reason: str,
    detail: str,
    columns: Iterable[int] = (),
    steps: Iterable[Ints] = (),
) -> Flagged:
    """Return a sign of the cohort's episode. The columns are the table's, and belong to one field."""
    own = [cohort.table.columns[column] for column in columns]
    spans = tuple((int(start), int(stop)) for start, stop in steps)[:MAX_LISTED]
    sign = Sign(reason, detail, own[0][0].name if own else None, tuple(i for _, i in own), spans)
    return Flagged(int(cohort.positions[episode]), sign)


def other_units(cohort: Cohort) -> Iterator[Flagged]:
    """Yield the fields in which an episode's values are all larger or smaller by one factor."""
    # The peak, the mean square and the steps must all change alike. A spike or a rest changes only some.
    measures = np.maximum(cohort.high, -cohort.low), np.sqrt(cohort.mean**2 + cohort.var), cohort.step
    sizes = np.log(np.maximum(measures, 1e-300))
    ratios, by_squares, by_steps = sizes - np.median(sizes, axis=1, keepdims=True)
    spread = centre_and_spread(ratios)[1]
    is_alike = (abs(by_squares - ratios) < 1) & (abs(by_steps - ratios) < 2)
    is_off = (abs(ratios) > np.maximum(math.log(4), 3 * spread)) & is_alike & cohort.continuous
    is_off &= (ratios > 0) | (cohort.lengths > np.median(cohort.lengths) / 2)[:, None]
    for episode in marked(is_off.any(axis=1) & (cohort.lengths >= PAUSE)):
        for feed, own in zip(cohort.table.feeds, cohort.fields, strict=True):
            if not len(off := np.flatnonzero(own & is_off[episode])):
                continue
            ratio = float(np.median(ratios[episode, off]))
            noise = np.median(spread[off]) / math.sqrt(len(off))
            factor = min(UNITS, key=lambda known: abs(math.log(known) - abs(ratio)))
            is_known = abs(math.log(factor) - abs(ratio)) < 0.25 + min(2 * noise, 0.4)
            is_one_factor = np.median(abs(ratios[episode, off] - ratio)) < 0.5
            is_most = len(off) > max(2, 0.6 * np.sum(own & cohort.continuous))
            is_whole = is_most and is_one_factor and abs(ratio) > max(math.log(8), 6 * noise)
            # Axes that an episode does not use are small by nature. A unit is shared by neighbours, such as
            # x, y and z, or belongs to a column that is much the same size in all other episodes.
            is_steady = len(off) <= 2 < len(cohort.tracking[0]) and noise < 0.15
            is_plausible = ratio > 0 or is_steady or (off[2:] - off[:-2] == 2).any()
            if is_whole or (is_known and is_plausible and noise < 0.35):
                theirs, ours = UNITS[factor][:: -1 if ratio > 0 else 1]
                cause = f"as if in {ours} and not {theirs}" if is_known else "as if in other units"
                where = feed.columns.phrase([cohort.table.columns[i][1] for i in off])
                times = f"{math.exp(abs(ratio)):,.0f} times {'larger' if ratio > 0 else 'smaller'}"
                detail = f"{feed.name} is {times} than usual{where}, {cause}"
                yield flag(cohort, episode, "units", detail, off)


def flipped(cohort: Cohort) -> Iterator[Flagged]:
    """Yield the columns that are negated or upside down, as a gripper is under another convention."""
    courses, span, floor, ceiling = cohort.courses, cohort.usual_span, cohort.floor, cohort.ceiling
    shapes = standardized(courses, 1)
    fit = np.einsum("epc,pc->ec", shapes, standardized(np.median(courses, axis=0), 0))
    # A column that barely moves counts only if it does much the same in each episode.
    matters = cohort.continuous & ((span > cohort.notable / 2) | (np.median(fit, axis=0) > 0.7))
    moves, slack = (cohort.span > span / 3) & matters, cohort.width / 4
    is_beyond = (cohort.low < floor - 2.5 * slack) | (cohort.high > ceiling + 2.5 * slack)
    negated = moves & is_beyond & (-cohort.high > floor - slack) & (-cohort.low < ceiling + slack)
    negated &= ((floor > -slack) | (ceiling < slack)) & (cohort.span < 1.5 * near_top(cohort.span))

    # Most episodes begin and end with a gripper on one side, and this one has it on the other.
    starts, ends = (
        abs(edge - np.median(edge, axis=0)) / cohort.unit for edge in (courses[:, 1], cohort.last)
    )
    is_opposite = (starts > 0.6) & (near_top(starts) < 0.25) & ((ends > 0.4) | (near_top(ends) > 0.25))
    from_ends = np.minimum(courses - cohort.low[:, None], cohort.high[:, None] - courses)
    is_switch = np.mean(from_ends < cohort.span[:, None] / 10, axis=(0, 1)) > 0.75
    # Among a few episodes, a joint that wanders keeps to one side by chance.
    is_telling = is_switch | (np.median(fit, axis=0) > 0.8) | (len(fit) >= 4 * PEERS)
    negated &= is_telling
    inverted = moves & is_telling & is_opposite & (fit < np.where(is_switch, 0.3, -0.5))

    # A command runs against the state that goes with it in most episodes.
    actions, states = (np.flatnonzero(cohort.smooth & side) for side in (cohort.is_action, cohort.is_state))
    if len(states):
        agreement = shapes[:, :, actions].swapaxes(1, 2) @ shapes[:, :, states]
        agreement *= np.sign(np.median(agreement, axis=0))
        is_usual = -near_top(-agreement) > 0.7
        # Columns that move at the same time agree by chance, so one of the two must have no other ally.
        allies = (agreement > 0) & is_usual
        pairs, partners = np.arange(len(actions)), agreement.mean(axis=0).argmax(axis=1)
        is_alone = ~allies.any(axis=2) | ~allies.any(axis=1)[:, partners]
        against = (agreement[:, pairs, partners] < -0.5) & is_usual[pairs, partners] & is_alone
        states = states[partners]
        against &= moves[:, actions] & moves[:, states]
        for episode, pair in np.argwhere(against):
            both = [actions[pair], states[pair]]
            inverted[episode, both[int(fit[episode, both[1]] < min(0, fit[episode, both[0]]))]] = True
    for episode, column in np.argwhere(negated | inverted):
        how = "negated" if negated[episode, column] else "inverted"
        detail = f"{cohort.table.label(column)} is {how}, as if recorded under another convention"
        yield flag(cohort, episode, "flipped", detail, [column])


def aborted(cohort: Cohort) -> Iterator[Flagged]:
    """Yield the episodes that are far too short, or are short and do not end as the others do."""
    # A recorder may run on after the operator has given up, so the rest at the end does not count.
    steps = np.maximum(cohort.stop - np.minimum(cohort.start, near_top(cohort.start)), 1)
    usual, spread = centre_and_spread(np.log(steps))
    shortfall = usual - np.log(steps)
    pose, leeway = centre_and_spread(cohort.last)
    apart = (((cohort.last - pose) / (leeway + cohort.unit / 10))[:, cohort.smooth] ** 2).mean(axis=1) ** 0.5
    speeds = cohort.glide[cohort.bounds[1:] - 1] / np.median(cohort.speed)
    endings = {
        " and in mid-motion": unusual(speeds, 0.5, 3),
        " and in another pose": unusual(apart, 2, 2),
    }
    is_odd = np.any(list(endings.values()), axis=0) & (shortfall > max(0.25, 1.5 * spread))
    is_short = is_odd | (shortfall > max(0.55, 3 * spread))
    # A file that ends in the middle of an episode has a finding of its own.
    is_short &= cohort.table.dataset.episodes.finished[cohort.positions]
    # Where every step is rewarded, an episode that ends on the usual bonus has succeeded early.
    bonus = cohort.last[:, cohort.is_reward].sum(axis=1)
    if cohort.is_rewarded and np.median(bonus) > 4 * abs(np.median(cohort.mean[:, cohort.is_reward])):
        is_short &= bonus < np.median(bonus) / 2
    for episode in marked(is_short & (cohort.stop > cohort.start)):
        ending = next((words for words, applies in endings.items() if applies[episode]), "")
        moves = f"it ends after {counted(steps[episode], 'step')}, where {math.exp(usual):,.0f} are usual,"
        yield flag(cohort, episode, "aborted", f"{moves}{ending}{',' * bool(ending)} as if it was given up")


def idle(cohort: Cohort) -> Iterator[Flagged]:
    """Yield the episodes that rest at an end, or pause, for much longer than the others."""
    before, after, total = cohort.start, cohort.lengths - cohort.stop, cohort.sums(cohort.idle)
    least = max(1.5 * PAUSE, np.median(cohort.stop - cohort.start) / 12)
    is_long = unusual(before, least, 2.5) | unusual(after, least, 2.5)
    usual = np.median(total) if len(total) > 2 else 0
    for episode in marked(is_long | ((total >= _IDLE_SHARE * cohort.lengths) & (total > 3 * usual))):
        spans, length = runs_of(cohort.own(cohort.idle, episode)), cohort.lengths[episode]
        start, stop = spans[np.diff(spans).argmax()]
        sides = {(True, True): "all", (True, False): "the first", (False, True): "the last"}
        which = sides.get((start <= 1, stop == length), "a pause of")
        share = total[episode] / length
        detail = f"nothing moves for {which} {stop - start:,} steps, and {share:.0%} are idle"
        yield flag(cohort, episode, "idle", detail, steps=spans[np.diff(spans)[:, 0] >= (stop - start) / 2])


def odd_columns(cohort: Cohort) -> Iterator[Flagged]:
    """Yield the worst column of each episode that jumps, leaves the usual range, is frozen or saturates."""
    active = np.maximum(cohort.active_steps, 1)[:, None]
    # Against the largest steps of the others, a jump must be long, or else far longer.
    step = np.maximum(near_top(cohort.jump), 1e-300)
    size = cohort.notable
    jumps = cohort.jump / np.minimum(np.maximum(5 * step, size), np.maximum(12 * step, size / 10))
    beyond = np.maximum(cohort.high - cohort.ceiling, cohort.floor - cohort.low)
    still = np.where(cohort.span == 0, active, cohort.longest_run)
    frozen, saturated = (
        (steps > 2 * PAUSE) * steps / active / np.maximum(_LONGER * _of_most(steps / active), _LONG_PART)
        for steps in (still, cohort.at_limit)
    )
    # For a while, one coordinate alone may stay as it is, as in a straight corridor.
    frozen *= cohort.is_state & ((still >= _LONE_FREEZE) | ((frozen > 1).sum(axis=1, keepdims=True) > 1))
    actions, states, is_delta = cohort.tracking
    if len(actions) and not is_delta:
        # A joint that is sent to a limit only rests there, unless its state stays behind, as in few others.
        gaps, is_behind = cohort.mean[:, actions] - cohort.mean[:, states], np.zeros(saturated.shape, bool)
        is_behind[:, actions] = abs(gaps - np.median(gaps, axis=0)) > cohort.width[actions] / 4
        saturated *= is_behind & ((saturated > 1).sum(axis=0) < 3)
    # Speeds and forces peak whenever something is hit, so rough observations get more room.
    room = np.where(cohort.is_state & ~cohort.smooth, 4, 1)
    scores = {
        "jumping": jumps / room,
        "range": beyond / (1.5 * np.maximum(cohort.width, size)) / room,
        "frozen": frozen,
        "saturated": saturated * cohort.is_action,
    }
    for reason, score in scores.items():
        score = np.where(cohort.continuous, score, 0)
        for episode in marked(unusual(score.max(axis=1), 1, 3)):
            column = int(score[episode].argmax())
            detail, steps = _column_story(cohort, episode, column, reason)
            yield flag(cohort, episode, reason, f"{cohort.table.label(column)} {detail}", [column], steps)


def _of_most(values: Floats) -> Floats:
    """Return what nine in ten episodes stay within."""
    return np.asarray(np.quantile(values, 0.9, axis=0, method="lower"))


def _column_story(cohort: Cohort, episode: int, column: int, reason: str) -> tuple[str, Ints]:
    """Return what a column does in words, and the steps at which it does so."""
    values = cohort.own(cohort.rows, episode)[:, column].astype(float)
    changes = abs(np.diff(values, prepend=values[0]))
    floor, ceiling = cohort.floor[column], cohort.ceiling[column]
    if reason == "jumping":
        detail = f"changes by {changes.max():.3g} in one step, as in a glitch"
        return detail, runs_of(changes > changes.max() / 2)
    if reason == "range":
        beyond = np.maximum(values - ceiling, floor - values)
        usual = f"most episodes keep from {floor:.4g} to {ceiling:.4g}"
        return f"reaches {values[beyond.argmax()]:.4g}, where {usual}", runs_of(beyond > beyond.max() / 2)
    spans = runs_of(changes == 0)
    longest = spans[[np.diff(spans).argmax()]]
    if reason == "frozen":
        return f"does not change for {np.ptp(longest):,} steps, as if its sensor hung", longest
    return f"is at its limit for {cohort.at_limit[episode, column] / len(values):.0%} of the steps", longest
