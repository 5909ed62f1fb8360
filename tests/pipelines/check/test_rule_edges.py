"""The rules for suspects, given a cohort whose measures lie just on each side of their limits."""

import functools

import numpy as np
import pytest

import rlstats
from pipelines.check.test_cohorts import TIME, altered, cohort_of
from pipelines.check.test_rules import circling
from rlstats.diagnosis import cohorts, defects, timing

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@functools.cache
def sound(count=15, width=4, steps=100):
    episodes = circling(count, times=dict.fromkeys(range(count), np.arange(steps)), width=width)
    return cohort_of([one | {"rewards": np.zeros(steps)} for one in episodes])


def but(usual, count=15, **others):
    """A figure for each episode. `e5=1` gives episode 5 another."""
    values = np.array([usual] * count)
    for name, value in others.items():
        values[int(name[1:])] = value
    return values


def told(flagged, part="detail"):
    return {episode: getattr(sign, part) for episode, sign in flagged}


@pytest.mark.parametrize(
    ("factors", "spread", "steps", "columns"),
    [
        ([9, 9, 9, 4.1], 0, 100, (0, 1, 2, 3)),
        ([9, 9, 9, 3.9], 0, 100, (0, 1, 2)),
        ([9, 9, 9, 6.2], 0.6, 100, (0, 1, 2, 3)),
        ([9, 9, 9, 5.9], 0.6, 100, (0, 1, 2)),
        ([11.6, 11.6, 11.6, 1], 0.7, 100, (0, 1, 2)),
        ([11, 11, 11, 1], 0.7, 100, None),
        ([1 / 9] * 4, 0, 51, (0, 1, 2, 3)),
        ([1 / 9] * 4, 0, 50, None),
        ([9] * 4, 0, 7, (0, 1, 2, 3)),
        ([9] * 4, 0, 6, None),
        ([1, 37.3, 1, 1], 0.1, 100, (1,)),
        ([1, 35.8, 1, 1], 0.1, 100, None),
        ([1, 30.5, 1, 1], 0.34, 100, (1,)),
        ([1, 29.3, 1, 1], 0.34, 100, None),
        ([1, 57.3, 1, 1], 0.36, 100, None),
        ([1, 1e-3, 1, 1], 0.14, 100, (1,)),
        ([1, 1e-3, 1, 1], 0.16, 100, None),
        ([1, 1e-3, 1e-3, 1e-3, 1, 1], 0, 100, (1, 2, 3)),
        ([1e-3, 1e-3, 1, 1e-3, 1, 1], 0, 100, None),
    ],
)
def test_units_must_stand_out_from_how_much_the_sizes_of_episodes_vary(factors, spread, steps, columns):
    cohort, width = sound(15, len(factors)), len(factors)
    sizes = np.exp(np.resize([-1, 0, 1], 15) * spread / 1.4826)[:, None] * np.ones(2 * width + 1)
    sizes[1, width:-1] = factors
    measures = {"high": sizes, "low": -sizes, "mean": 0 * sizes, "var": sizes**2, "step": sizes}
    found = defects.other_units(altered(cohort, **measures, lengths=but(100, e1=steps)))
    assert told(found, "columns") == ({1: columns} if columns else {})


@pytest.mark.parametrize(
    ("middle", "size", "own_size", "is_alike", "is_found"),
    [
        (0.65, 1, 1, False, True),
        (0.61, 1, 1, False, False),
        (-0.65, 1, 1, False, True),
        (-0.61, 1, 1, False, False),
        (3, 1, 0.34, False, True),
        (3, 1, 0.32, False, False),
        (1, 0.13, 0.13, False, True),
        (1, 0.12, 0.12, False, False),
        (1, 0.01, 0.01, True, True),
    ],
)
def test_a_negated_column_lies_far_from_its_range_and_moves_enough_to_matter(
    middle, size, own_size, is_alike, is_found
):
    waves = np.sin(TIME * np.pi / 25 + np.arange(20)[:, None] * (not is_alike))
    columns = middle + size * waves
    columns[2] = -middle - own_size * waves[2]
    pairs = zip(circling(20), columns, strict=True)
    cohort = cohort_of([{"observations": np.c_[one["actions"], column]} for one, column in pairs])
    assert told(defects.flipped(cohort), "columns") == ({2: (4,)} if is_found else {})


@pytest.mark.parametrize(("short", "is_found"), [(0.095, True), (0.105, False)])
def test_a_switch_keeps_within_a_tenth_of_its_ends_and_is_inverted_whatever_its_timing(short, is_found):
    def gripper(is_closed):
        levels = np.where(is_closed, 1 - short, short)
        levels[[1, 2]] = 0, 1
        return {"actions": 2 + 3 * levels}

    episodes = [gripper((TIME >= 30) & (TIME < 70))] * 9 + [gripper((TIME < 50) | (TIME >= 90))]
    cohort = cohort_of(episodes)
    assert list(told(defects.flipped(altered(cohort, start=0 * cohort.start)))) == [9] * is_found


def test_a_column_runs_against_its_partner_only_if_one_of_them_has_no_other_ally():
    path = np.sin(TIME[:, None] * np.pi / 50 + [-0.5, 0.2])
    signs = {1: ([-1, 1], 1), 2: (1, [-1, 1]), 3: ([-1, 1], [1, -1])}
    pairs = (signs.get(number, (1, 1)) for number in range(20))
    found = defects.flipped(cohort_of([{"actions": path * a, "observations": path * b} for a, b in pairs]))
    assert [(e, sign.field, sign.columns) for e, sign in found] == [
        (1, "actions", (0,)),
        (2, "observations", (0,)),
    ]


def ending(stop, start=0, pose=0.0, speed=0.0, **measures):
    """The episodes that are aborted, given the pose and the share of the usual speed that each ends with."""
    cohort, every = sound(), np.ones(15, int)
    glide, last = np.zeros(1500), np.outer(5 + pose * every, np.arange(9) < 8)
    glide[99::100], last[:, 8] = speed, measures.pop("bonus", 0)
    measures |= {"glide": glide, "last": last, "speed": every, "unit": np.full(9, 2.0)}
    return told(defects.aborted(altered(cohort, start=start * every, stop=stop, **measures)))


def test_the_usual_rest_at_the_start_is_no_part_of_the_length():
    found = ending(but(100, e1=67, e2=66, e3=21), but(20, e4=70))
    assert [(e, detail.split(" are")[0]) for e, detail in found.items()] == [
        (2, "it ends after 46 steps, where 80"),
        (3, "it ends after 1 step, where 80"),
    ]


@pytest.mark.parametrize(
    ("what", "usual", "under", "over"),
    [
        ("pose", [0], 0.39, 0.41),
        ("pose", [-0.1, 0, 0.1, -0.1, 0], 0.68, 0.71),
        ("pose", [0.3, 0, 0, 0, 0], 0.59, 0.61),
        ("speed", [0], 0.49, 0.51),
        ("speed", [0.2], 0.59, 0.61),
    ],
)
def test_an_ending_is_odd_against_how_the_other_endings_differ(what, usual, under, over):
    values = np.r_[np.resize(usual, 13), under, over]
    assert list(ending(but(100, e13=70, e14=70), **{what: values})) == [14]


@pytest.mark.parametrize(("bonus", "found"), [(4.1, [2]), (3.9, [1, 2])])
def test_among_dense_rewards_half_of_a_fourfold_bonus_is_a_success(bonus, found):
    rewards = {"bonus": but(bonus, e1=2.1, e2=2), "mean": np.ones((15, 9)), "is_rewarded": True}
    assert list(ending(but(100, e1=30, e2=30), **rewards)) == found


def idling(cohort, pauses, **measures):
    idle = np.zeros(len(cohort.rows), bool)
    for episode, spans in pauses.items():
        for start, stop in spans:
            cohort.own(idle, episode)[start:stop] = True
    return dict(defects.idle(altered(cohort, idle=idle, **measures)))


def test_in_long_episodes_a_rest_must_exceed_a_twelfth_of_the_motion():
    rests = {1: [(0, 20)], 2: [(0, 21)]}
    assert list(idling(sound(steps=246), rests, start=but(6, e1=20, e2=21))) == [2]


def test_pauses_take_three_times_the_usual_steps_and_the_longer_ones_are_listed():
    pauses = {episode: [(40, 50)] for episode in range(15)}
    pauses |= {1: [(1, 31)], 2: [(1, 32)], 3: [(2, 22), (30, 40), (50, 59)]}
    found = idling(sound(), pauses)
    assert {e: sign.steps for e, sign in found.items()} == {2: ((1, 32),), 3: ((2, 22), (30, 40))}
    assert "the first 31 steps" in found[2].detail and "a pause of 20 steps, and 39%" in found[3].detail
    assert list(idling(sound(2), {0: [(9, 39)], 1: [(9, 39)]})) == [0, 1]


def in_column(measure, column, values):
    changed = np.array(measure)
    changed[:, column] = values
    return changed


def test_a_column_must_be_three_times_as_odd_as_in_nearly_all():
    cohort = sound()
    high = in_column(cohort.high, 0, 1 + but(0.0, e0=1.5, e1=1.5, e5=4.6, e6=4.4))
    assert list(told(defects.odd_columns(altered(cohort, high=high)))) == [5]


def test_a_column_that_never_changes_is_frozen_even_at_the_end_of_its_range():
    episodes = circling(11)
    episodes[3]["observations"][:, 2] = 1
    assert told(defects.odd_columns(cohort_of(episodes)), "reason") == {3: "frozen"}


@pytest.mark.parametrize(("others", "found"), [(0, [1]), (30, [])])
def test_a_state_stays_behind_its_saturated_target_from_a_quarter_of_the_range(others, found):
    cohort = sound(31)
    limit = in_column(0 * cohort.at_limit, 0, but(0, 31, e1=30, e2=30, e3=others))
    mean = in_column(0 * cohort.mean, 0, but(0.0, 31, e1=0.51, e2=0.49))
    assert list(told(defects.odd_columns(altered(cohort, at_limit=limit, mean=mean)))) == found


def test_the_steps_of_a_jump_are_those_of_over_half_its_size():
    episodes = circling(10)
    episodes[3]["actions"][:, 1] = 3.0 * (TIME >= 1) - 1.6 * (TIME >= 40) - 1.4 * (TIME >= 60)
    found = [one for one in defects.odd_columns(cohort_of(episodes)) if one.sign.reason == "jumping"]
    assert told(found, "steps") == {3: ((1, 2), (40, 41))}


@pytest.mark.parametrize(
    ("paces", "share", "leap", "rows"),
    [
        ([1, 1.78, 1], 1, 9, [50]),
        ([1, 1.72, 1], 1, 9, []),
        ([1, 9, 9], 1, 9, []),
        ([1, 11, 1, 7, 1, 5], 1, 9, [50, 52]),
        ([0.0201, 1, 0.0201], 1, 9, [50]),
        ([0.0199, 1, 0.0199], 1, 9, []),
        ([1, 9, 1], 0.34, 1.45, [50]),
        ([1, 9, 1], 0.32, 1.45, []),
        ([1, 9, 1], 0.34, 1.35, []),
    ],
)
def test_dropped_frames_are_a_lone_leap_of_a_third_of_what_is_moving(paces, share, leap, rows):
    pace, moves = np.ones(1500), np.zeros((1500, 9))
    pace[349 : 349 + len(paces)], moves[:, :2] = paces, [share, 1 - share]
    moves[350, 0] *= leap
    moves[351, 1] *= share < 1 or 9
    cohort = altered(sound(), pace=pace, rows=moves.cumsum(0), notable=np.ones(9))
    assert [start for _, sign in timing.dropped_frames(cohort) for start, _ in sign.steps] == rows


def resetting(lengths, offset, size=9.0, flag="terminals", at=-1):
    """A walk of equal steps. Its leaps and flags lie `offset` and `at` rows after each episode begins."""
    ends, steps = np.cumsum(lengths), np.ones(sum(lengths))
    steps[ends[:-1] + offset] = size
    return {"observations": steps.cumsum(), flag: np.isin(np.arange(ends[-1]), np.r_[0, ends] + at)}


@pytest.mark.parametrize(
    ("lengths", "size", "found"),
    [((3, 9, 3), 3.1, [2]), ((3, 9, 3), 2.9, []), ((9, 9), 9, []), ((2, 9, 9), 9, [])],
)
def test_a_reset_is_three_times_its_neighbours_at_two_ends_of_three_rows(lengths, size, found):
    cohort = cohort_of(resetting(lengths, -1, size), episode_ends="terminals")
    assert [one.count for one in timing.misplaced_resets(cohort)] == found


@pytest.mark.parametrize(
    ("flag", "rule", "at", "offset", "moved"),
    [
        ("a+b", "a+b", -1, -1, "starts:a+b"),
        ("is done", "is done|other", -1, 1, "before:is done+before:other"),
        ("first", "starts:first", 0, 1, "first"),
        ("first", "starts:first", 0, -1, None),
        ("done", "done+every:9", -1, 1, None),
    ],
)
def test_the_rule_for_misplaced_resets_reads_each_flag_a_row_earlier_or_later(flag, rule, at, offset, moved):
    data = resetting([9] * 4, offset, flag=flag, at=at) | {"other": np.zeros(36, bool)}
    (found,) = timing.misplaced_resets(cohort_of(data, episode_ends=rule))
    assert f"episode_ends={moved!r}" in found.remedy if moved else "`" not in found.remedy


def test_misplaced_resets_are_reported_once_for_all_cohorts(monkeypatch):
    monkeypatch.setattr(cohorts, "_COHORT_EPISODES", 4)
    findings = rlstats.check(resetting([9] * 8, 1), episode_ends="terminals").findings
    assert [(one.kind, one.count) for one in findings] == [("reset-offset", 3)]


def leading(leads, period=50, steps=100, width=4, **measures):
    times = dict.fromkeys(range(len(leads)), np.arange(steps))
    cohort = cohort_of(circling(len(leads), period, times, width, dict(enumerate(leads))))
    tracking = np.arange(width), width + np.arange(width), False
    return timing.late_actions(altered(cohort, tracking=tracking, **measures))


def test_a_lead_is_measured_in_over_21_moving_steps_and_within_a_third_of_them():
    ahead, _ = leading([-6, -5, 5, 6, 2], steps=22, start=but(0, 5, e4=1))
    assert ahead == pytest.approx([-5, 5], abs=0.3)


@pytest.mark.parametrize(
    ("leads", "period", "found"),
    [
        ([2, 2, 2, 2, 4], 50, [4]),
        ([2, 2, 2, 4], 50, []),
        ([-0.6, -0.4, 1, 2, 2, 2, 4, 4, 4], 50, [0]),
        ([-0.9, -0.7, 0.2, 0.2, 0.2, 0.2, 3, 3, 3], 50, [0]),
        ([-1.5, -0.3, -0.3, -0.3, -0.3, -0.3, 3, 3, 3], 50, []),
        ([2, 2, 2, 2, 3], 200, []),
    ],
)
def test_among_uneven_leads_an_episode_lags_if_it_alone_has_its_state_first(leads, period, found):
    assert list(told(leading(leads, period)[1])) == found


def test_the_lead_of_deltas_is_measured_in_whatever_units():
    path = np.sin(np.arange(104)[:, None] * [0.2, 0.3, 0.4]) + np.arange(104)[:, None] * [0.3, 0, 0]
    cohort = cohort_of(
        [{"observations": path[:100], "actions": np.diff(path, axis=0)[2:102] * [1e3, 1e-3, 1]}]
    )
    assert timing.late_actions(cohort)[0] == pytest.approx([3], abs=0.05)


@pytest.mark.parametrize(("noise", "found"), [(0, [4]), (0.25, [])])
def test_in_a_plane_a_shift_must_explain_three_quarters_of_the_misfit(noise, found):
    episodes, random = circling(5, 50, width=2, leads={4: 6}), np.random.default_rng(0)
    episodes[4]["observations"] += random.normal(0, noise, (100, 2))
    cohort = altered(cohort_of(episodes), tracking=(np.arange(2), np.arange(2, 4), False))
    assert list(told(timing.late_actions(cohort)[1])) == found


@pytest.mark.parametrize(("width", "under", "over"), [(3, 0.029, 0.031), (2, 0.0029, 0.0031)])
def test_a_near_copy_is_within_three_percent_or_a_tenth_of_that_in_a_plane(width, under, over):
    sizes = np.random.default_rng(0).uniform(0.2, 1.8, (12, width))
    paths = sizes[:, None] * np.sin(TIME[:, None] * np.pi / np.arange(5, 17)[:, None, None])
    paths[10:] = paths[:2]
    episodes = [{"actions": path, "observations": np.ones((100, 2))} for path in paths]
    cohort = cohort_of(episodes)
    rows = cohort.rows + np.outer(but(0.0, 12, e10=under, e11=over).repeat(100), np.full(width + 2, 2))
    assert list(told(timing.near_copies(altered(cohort, rows=rows, notable=np.full(width + 2, 2.0))))) == [10]


@pytest.mark.parametrize(("moving", "found"), [(15, [4]), (14, [])])
def test_near_copies_take_five_episodes_that_move_for_over_14_steps(moving, found):
    episodes = circling(5, 25, least=0.3)
    cohort = altered(cohort_of([*episodes[:4], episodes[0]]), start=but(0, 5, e2=100 - moving))
    assert list(told(timing.near_copies(cohort))) == found


def test_near_copies_are_found_among_many_episodes_far_from_zero():
    episodes = [{"actions": one["actions"][:30] + 50} for one in circling(90, 25, least=0.3)]
    episodes += [{"actions": one["actions"] + 0.01} for one in episodes[::30]]
    assert sorted(told(timing.near_copies(cohort_of(episodes)))) == [90, 91, 92]


def test_among_sparse_rewards_a_short_episode_is_aborted_whatever_its_bonus():
    assert list(ending(but(100, e1=30), bonus=1.0, mean=np.zeros((15, 9)), is_rewarded=False)) == [1]


def test_a_delta_saturates_wherever_its_state_is():
    cohort = sound(31)
    limit, tracking = in_column(0 * cohort.at_limit, 0, but(0, 31, e1=30)), (*cohort.tracking[:2], True)
    found = defects.odd_columns(altered(cohort, at_limit=limit, mean=0 * cohort.mean, tracking=tracking))
    assert told(found, "reason") == {1: "saturated"}


def test_actions_that_hardly_go_with_the_state_have_no_lead():
    episodes = circling(2, 50)
    episodes[1]["observations"] += np.random.default_rng(0).normal(0, 1, (100, 4))
    cohort = altered(cohort_of(episodes), tracking=(np.arange(4), np.arange(4, 8), False))
    assert timing.late_actions(cohort)[0] == pytest.approx([2], abs=0.1)


def test_resets_are_not_judged_at_the_ends_of_trimmed_episodes():
    options = {"episode_ends": "terminals", "keep_steps": {0: (1, 9)}}
    assert rlstats.check(resetting([9] * 4, 1), **options).findings == ()
