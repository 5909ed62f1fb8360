"""The rules that line steps up in time: clocks, dropped frames, resets, late actions and near copies."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlstats.aliases import Floats
from rlstats.datasets.dataset import Dataset
from rlstats.describe.boundaries import parse_rule
from rlstats.diagnosis.cohorts import PAUSE, PEERS, Cohort, centre_and_spread, marked, near_top, runs_of
from rlstats.diagnosis.defects import Flagged, flag, unusual
from rlstats.diagnosis.reading import place_of
from rlstats.diagnosis.report import MAX_LISTED, Finding, Sign, finding
from rlstats.diagnosis.structure import sole_rule, stating
from rlstats.errors import counted
from rlstats.kernels.diagnosis import line_up

_MOST_LAG = 30
# A seam is where two episodes meet in one array. A reset is a step that is `_RESET_RATIO` times as long as
# the others within `_SEAM_ROWS` of a seam, at `_RESET_SHARE` of the seams.
_SEAM_ROWS, _RESET_RATIO, _RESET_SHARE = 3, 3.0, 0.6
# Pairs of episodes that are compared step by step: the most alike, and others that show what is usual.
_CLOSEST_PAIRS, _USUAL_PAIRS = 64, 16


def clock_faults(cohort: Cohort) -> Iterator[Flagged]:
    """Yield the episodes in which a clock leaps, stands or runs backwards. A clock mostly ticks evenly."""
    is_inside, reported = np.ones(len(cohort.rows), bool), set[int]()
    is_inside[cohort.bounds[:-1]] = False
    for feed in cohort.table.clocks:
        times = cohort.table.read(feed, cohort.positions).ravel()
        ticks = np.diff(times.astype(np.int64 if times.dtype.kind in "iub" else float), prepend=0)
        period, jitter = centre_and_spread(ticks[is_inside])
        if not jitter < period / 2 or np.mean(ticks[is_inside] > 0) < 0.9:
            continue
        ticks = np.where(is_inside, ticks / period, 1)
        worst = np.maximum.reduceat(ticks, cohort.bounds[:-1]) - 1
        # A wall clock is late now and then in every episode.
        least = max(0.6, 8 * jitter / period, 2 * near_top(worst) if jitter > period / 1000 else 0)
        is_wrong = (ticks <= max(0, 0.3 - 3 * jitter / period)) | (ticks > 1 + least)
        for episode in sorted({*marked(cohort.sums(is_wrong) > 0)} - reported):
            own, wrong = cohort.own(ticks, episode), cohort.own(is_wrong, episode)
            tick = own.min() if own[wrong].min() < 1 else own.max()
            how = (
                f"leaps by {tick * period:.3g} where {period:.3g} is usual, so about "
                f"{counted(round(tick - 1), 'frame')} went missing"
                if tick > 1
                else f"goes back by {-tick * period:.3g}, as if rows were out of order or the clock was set"
                if tick < -0.3
                else "stands still, as if a row was stored twice"
            )
            steps = tuple(map(tuple, runs_of(wrong)[:MAX_LISTED].tolist()))
            reported.add(episode)
            sign = Sign("time", f"{feed.name} {how}", feed.name, (), steps)
            yield Flagged(int(cohort.positions[episode]), sign)


def dropped_frames(cohort: Cohort) -> Iterator[Flagged]:
    """Yield the episodes in which the moving robot goes much further in one step than in those around it."""
    pace = cohort.pace
    around = np.maximum(np.roll(pace, 1), np.roll(pace, -1))
    usual = np.median(cohort.sums(pace) / cohort.lengths)
    leaps = np.nan_to_num((pace - around) / (around + usual / 2))
    # A robot often snaps to its first command, and a tap on a key moves it for one step from rest.
    leaps[(cohort.bounds[:, None] + np.arange(-1, 3)) % len(pace)] = 0
    leaps[around < usual / 50] = 0
    worst = np.maximum.reduceat(leaps, cohort.bounds[:-1])
    # These are the fields that hold positions. Speeds and forces need not leap with them.
    joints = cohort.gliding & np.any([own & cohort.paced[own].any() for own in cohort.fields], axis=0)
    for episode in marked(unusual(worst, 0.5, 2.5)):
        own = cohort.own(leaps, episode)
        # Lost frames skip a part of every motion that is under way. A hand that jerks on its own does not.
        rows = cohort.own(cohort.rows, episode)[own.argmax() - 2 : own.argmax() + 2, joints]
        before, leap, after = abs(np.diff(rows, axis=0)) / cohort.notable[joints]
        if np.sum((before + after)[leap > 0.7 * (before + after)]) > np.sum(before + after) / 3:
            detail = "the whole robot leaps ahead in one step, as if frames were dropped"
            yield flag(cohort, episode, "dropped", detail, steps=runs_of(own > own.max() / 2))


def misplaced_resets(cohort: Cohort) -> Iterator[Finding]:
    """Report observations that start afresh one row before or after the episodes do."""
    table, dataset, own = cohort.table, cohort.table.dataset, cohort.positions
    seen = cohort.is_state & [not feed.stream.field.final_rows for feed, _ in table.columns]
    is_whole = (cohort.lengths >= _SEAM_ROWS) & (cohort.lengths == dataset.episodes.length[own])
    is_joined = (np.diff(own) == 1) & (np.diff(dataset.episodes.part[own]) == 0)
    seams = np.flatnonzero(is_joined & is_whole[1:] & is_whole[:-1]) + 1
    if dataset is not dataset.untrimmed:
        return
    rows = cohort.rows[cohort.bounds[seams, None] + np.arange(-_SEAM_ROWS, _SEAM_ROWS)].astype(float)
    moves = np.diff(rows, axis=1) ** 2 / (cohort.var.mean(axis=0) + cohort.mean.var(axis=0))
    squares, feed = np.nansum(moves[..., seen], axis=2), table.columns[seen.argmax()][0]
    for offset, side in ((-1, "before"), (1, "after")):
        at = _SEAM_ROWS - 1 + offset
        is_reset = squares[:, at] > _RESET_RATIO**2 * np.delete(squares, at, axis=1).max(axis=1)
        starts = table.readers[feed].rows(own[seams[is_reset]], 0)
        if len(starts) >= max(2, _RESET_SHARE * len(seams)):
            message = (
                f"The observations start afresh one row {side} the episodes do, under the rule "
                f"`{dataset.boundary}`, at {len(starts):,} of the {len(seams):,} ends that were examined."
            )
            places = (place_of(feed.stream, row + offset) for row in starts.tolist())
            found = finding("reset-offset", feed.name, message, len(starts), episodes=(), places=places)
            yield replace(found, remedy=found.remedy + _moved_ends(dataset, offset))


def _moved_ends(dataset: Dataset, offset: int) -> str:
    """Return a sentence with the command that reads the flags a row earlier or later, if a rule does that."""
    moved = {"before": "", "flag": "starts:"} if offset < 0 else {"starts": "", "flag": "before:"}
    terms = parse_rule(sole_rule(dataset) or "none", dataset.fields)
    if not terms or any(kind not in moved for kind, _ in terms):
        return ""
    rule = "+".join(moved[kind] + name for kind, name in terms)
    return f" Or read them so with {stating(dataset, [{'episode_ends': rule}])}."


def late_actions(cohort: Cohort) -> tuple[Floats, list[Flagged]]:
    """Return by how many steps the actions run ahead of the state, and the episodes in which that is unusual.

    Episodes in which the two do not clearly go together are left out.
    """
    actions, states, is_delta = cohort.tracking
    # A delta may be in other units than its state, so each side is scaled by its own usual pace.
    pace, fits = np.median(cohort.step, axis=0), []
    size = np.median(np.sqrt(cohort.var + cohort.mean**2), axis=0)
    scales = (size if is_delta else pace)[actions], pace[states]
    for episode in marked((cohort.stop - cohort.start > 3 * PAUSE) & bool(len(actions))):
        sides = zip(cohort.velocities(episode, actions, states, is_delta), scales, strict=True)
        # A single leap must not outweigh all other steps.
        commands, reached = (np.ascontiguousarray((side / scale).T).clip(-12, 12) for side, scale in sides)
        most = min(_MOST_LAG, commands.shape[1] // 3)
        line_up(commands, reached, sums := np.zeros((3, 2 * most + 1)))
        shifts, fit = np.arange(-most, most + 1), sums[0]
        if 0 < (peak := int(fit.argmax())) < 2 * most and fit[peak] > 0.6:
            before, top, after = fit[peak - 1 : peak + 2]
            lead = shifts[peak] + (after - before) / (2 * top - before - after) / 2
            fits.append((episode, shifts, fit, lead))
    ahead, flagged = np.array([lead for *_, lead in fits]), []
    if len(ahead) < PEERS:
        return ahead, []
    usual, name = np.median(ahead), cohort.table.columns[actions[0]][0].name
    # Two columns may line up at another shift by chance.
    least, gain = (0.8, 1.15) if len(actions) > 2 else (1.8, 4)
    is_odd = unusual(abs(ahead - usual), least, 3.5)
    is_odd |= (ahead < min(-0.5, usual - 1)) & (usual > -0.25)
    for episode, shifts, fit, lead in itertools.compress(fits, is_odd):
        # The shift must explain a fair part of what the usual one leaves unexplained.
        if 1 - np.interp(usual, shifts, fit) > gain * (1 - fit.max()) + 0.002:
            when = f"{counted(round(abs(usual - lead)), 'step')} {'later' if lead < usual else 'earlier'}"
            detail = f"{name} comes {when} than usual against the state, as if they were recorded out of step"
            flagged.append(Flagged(int(cohort.positions[episode]), Sign("lag", detail, name)))
    return ahead, flagged


def near_copies(cohort: Cohort) -> Iterator[Flagged]:
    """Yield one of each two episodes that are far more alike, at some shift, than others are."""
    own = np.flatnonzero(cohort.stop - cohort.start > 2 * PAUSE)
    if len(own) < PEERS:
        return
    # A copy keeps most of its extremes even if it is cut, so they say which pairs to compare.
    smooth = cohort.smooth
    marks = np.hstack(
        [x[own][:, smooth] / cohort.notable[smooth] for x in (cohort.low, cohort.high, cohort.mean)]
    )
    marks = (marks - np.median(marks, axis=0)).clip(-3, 3)
    squares = (marks**2).sum(axis=1)
    apart = squares[:, None] + squares - 2 * marks @ marks.T + np.diag(np.full(len(own), np.inf))
    nearest = np.argpartition(apart, 2, axis=1)[:, :2]
    pairs = np.unique(np.sort([np.arange(nearest.size) // 2, nearest.ravel()], axis=0), axis=1).T
    pairs = pairs[np.argsort(distances := apart[tuple(pairs.T)], kind="stable")]
    closest = pairs[: max(_CLOSEST_PAIRS, np.sum(distances < np.quantile(distances, 0.75) / 16))]
    ordinary = pairs[np.linspace(len(pairs) // 2, len(pairs) - 1, _USUAL_PAIRS).astype(int)]
    usual = np.quantile([_distance(cohort, *own[pair]) for pair in ordinary], 0.25, method="lower")
    # In a plane, many paths are alike by chance.
    most = min(usual / 6, 0.03 if np.sum(cohort.is_action) != 2 else 0.003)
    # A script moves alike whenever its goals are alike, but a copy also has the same objects in its scene.
    is_fixed = cohort.is_state & (cohort.usual_span == 0) & (cohort.width > 0)
    scenes = cohort.mean[:, is_fixed] / cohort.width[is_fixed]
    for first, again in own[closest]:
        is_same_scene = np.all(abs(scenes[first] - scenes[again]) < 0.03)
        if is_same_scene and (distance := _distance(cohort, first, again)) < most:
            # The copy is the one that was cut or given noise, and else the later.
            rough = [
                np.median(abs(np.diff(cohort.moving(e)[:, smooth], 2, axis=0) / cohort.unit[smooth]))
                for e in (first, again)
            ]
            if cohort.lengths[first] < cohort.lengths[again] or rough[0] > 1.1 * rough[1]:
                first, again = again, first
            number = cohort.table.dataset.episodes.numbers[cohort.positions[first]]
            detail = f"nearly the same steps as episode {number}, to {distance:.2%} of the usual range"
            yield flag(cohort, again, "duplicated", detail)


def _distance(cohort: Cohort, first: int, second: int) -> float:
    """Return the least root mean square difference of two episodes, over all shifts in time."""
    centre, smooth = cohort.first[first, cohort.smooth], cohort.smooth
    one, other = ((cohort.moving(e)[:, smooth] - centre) / cohort.notable[smooth] for e in (first, second))
    one, other = ((x[:-3] + x[1:-2] + x[2:-1] + x[3:]) / 4 for x in (one, other))  # This halves added noise.
    shared = int(max(0.7 * min(len(one), len(other)), 0.45 * max(len(one), len(other))))
    if shared > min(len(one), len(other)):
        return np.inf
    shifts = np.arange(shared - len(one), len(other) - shared + 1)
    size = 1 << int(max(len(one), len(other)) + abs(shifts).max()).bit_length()
    spectra = np.fft.rfft(one.T, size).conj() * np.fft.rfft(other.T, size)
    start, stop = np.maximum(-shifts, 0), np.minimum(len(one), len(other) - shifts)
    own, theirs = (np.append(0, np.cumsum(np.einsum("tc,tc->t", x, x))) for x in (one, other))
    squares = own[stop] - own[start] + theirs[stop + shifts] - theirs[start + shifts]
    squares -= 2 * np.fft.irfft(spectra.sum(axis=0), size)[shifts]
    return float(np.sqrt(max(0, np.min(squares / (stop - start))) / smooth.sum()))
