"""What is printed on each side of each limit, from results that are made up here."""

import contextlib
import dataclasses
import errno
import logging
import os
import sys
import types

import numpy as np
import pytest

import rlstats
from rlstats import Stats
from rlstats.diagnosis.report import Change, CheckReport, Comparison, Finding, Place, Sign, Suspect
from rlstats.formats.stats import SourceRecord
from rlstats_cli import console, main, progress, reports, tables
from stats.fitted import fitted, stats_of
from support import rlstats_here


@pytest.fixture(autouse=True)
def printed(capsys, monkeypatch):
    monkeypatch.setattr(console, "state", console.State())
    monkeypatch.setenv("COLUMNS", "100")

    def lines(function, *arguments):
        function(*arguments)
        return [" ".join(line.split()) for line in "".join(capsys.readouterr()).splitlines() if line]

    return lines


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "-"),
        (np.nan, "-"),
        (-0.0, "0"),
        (1234.4, "1234"),
        (9999.5, "10000"),
        (-999999.4, "-999999"),
        (999999.5, "1e6"),
        (0.012345, "0.01235"),
        (-0.012345, "-0.0123"),
        (1.234e-07, "1.23e-7"),
        (np.inf, "inf"),
    ],
)
def test_a_number_takes_seven_characters(value, text):
    assert console.number(value) == text


def test_sizes_have_three_digits():
    sizes = [0, 999.4, 999.5, 12_345_678, 999.4e9, 1234.56e12]
    assert list(map(progress.size_text, sizes)) == ["0 B", "999 B", "1 kB", "12.3 MB", "999 GB", "1,234.6 TB"]


def test_a_log_gets_a_line_after_two_seconds_and_then_every_ten(printed, monkeypatch):
    lines, said = progress._Lines(), []
    for now, done in [
        (50, 0),
        (51, 0),
        (52, 0),
        (61, 100),
        (62, 300),
        (63, 400),
        (70, 1000),
        (80, 0),
        (84, 1000),
    ]:
        monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda now=now: now))
        said += printed(lines, "fit", done, 1000)
    assert said == [
        "fit: 0% of 1 kB, 0 B/s",
        "fit: 30% of 1 kB, 25 B/s, 28 s left",
        "fit: 1 kB in 20.0 s (50 B/s)",
        "fit: 1 kB in 4.0 s (250 B/s)",
    ]


@pytest.mark.parametrize(("count", "last"), [(40, "39 x"), (41, "and 1 more")])
def test_forty_pairs_are_shown(printed, count, last):
    lines = printed(console.echo_pairs, {str(number): "x" for number in range(count)})
    assert (len(lines), lines[-1]) == (count, last)


@pytest.mark.parametrize(
    ("speaks", "quiet", "lines"),
    [
        (True, False, ["20", "warning: 30", "error: 40"]),
        (True, True, ["warning: 30", "error: 40"]),
        (False, False, ["error: 40"]),
    ],
)
def test_notices_depend_on_the_rank_and_on_quiet_but_last_words_do_not(printed, speaks, quiet, lines):
    with console.attached(speaks=speaks, launched=False):
        console.state.quiet = quiet
        log = logging.getLogger("rlstats").log
        assert [line for level in (10, 20, 30, 40) for line in printed(log, level, level)] == lines


def checked(**found):
    return CheckReport(**{"faults": 0, "warnings": 0, "findings": (), "comparisons": {}} | found, **CHECKED)


CHECKED = {"checked": ("x",), "skipped": {}, "episodes": 3, "steps": 9}


def compared(misfit, clipped=None, shift=0.0, ratio=1.0):
    return Comparison("zscore", "mean and std", (None,), (shift,), (ratio,), (clipped,), (misfit,), 0)


@pytest.mark.parametrize(
    ("comparison", "line"),
    [
        (compared(0.49), "Close to their statistics: x"),
        (compared(0.49, 0.0), "Close to their statistics: x"),
        (compared(0.49, 0.25), "- +0.00 1.00 25.0%"),
        (compared(0.5, shift=-0.001), "- +0.00 1.00"),
        (compared(1, shift=999.0, ratio=None), "- +999.00 -"),
        (compared(1.01, shift=-1000.0), "- -1000 1.00 !"),
    ],
)
def test_a_single_number_gets_a_table_unless_it_is_close(printed, comparison, line):
    *_, found, total = printed(reports.print_check, checked(comparisons={"x": comparison}))
    assert (found, total) == (line, "0 faults, 0 warnings in 1 field, 3 episodes, 9 steps")


def test_the_twelve_worst_columns_are_shown_in_order(printed):
    misfit, clipped, outside = np.full((3, 14), 0.125).tolist()
    misfit[2], clipped[5], outside[13], outside[7] = 0, 0, 0.5, 0.25
    same = (1.0,) * 14
    found = Comparison("p", "b", tuple(range(14)), same, same, (*clipped,), (*misfit,), 6, (*outside,))
    title, _, *rows, _ = printed(reports.print_check, checked(comparisons={"x": found}))
    assert "12 worst of 20 columns" in title and rows[-1] == "13 +1.00 1.00 12.5% 50.0%"
    assert [int(row.split()[0]) for row in rows] == [0, 1, 3, 4, *range(6, 14)]


@pytest.mark.parametrize("more", [0, 1])
def test_long_lists_of_a_check_are_cut_and_say_so(printed, more):
    signs = (Sign("idle", "still", steps=((0, 2), (5, 7))),)
    report = checked(
        faults=more,
        warnings=2 * more,
        verdict="It drifted.",
        drift=tuple(Change("shift", "x", None, 0, 1, 2, f"change {n}") for n in range(8 + more)),
        suspects=tuple(Suspect(n, (), (), signs=signs) for n in range(20)),
        omitted_suspects=more,
    )
    lines = printed(reports.print_check, report)
    assert lines[8] == "- change 7" and "19 idle: still (steps 0:2, 5:7)" in lines
    cut = ["and 1 more", "3 more findings not shown", "21 episodes deserve a look, the worst 20"]
    assert [line.partition(".")[0] for line in lines[9 : 10 + 2 * more]] == (
        cut if more else ["20 episodes deserve a look"]
    )
    assert lines[-1].endswith(f"; {20 + more} suspects")


@pytest.mark.parametrize(
    ("message", "places", "shown"),
    [
        ("a.h5 is bad", [Place("a.h5")], []),
        ("bad", [Place("a.h5"), Place("a.h5")], ["a.h5", "a.h5"]),
        ("a.h5 is bad", [Place("a.h5", 0, 4, 4, (1, 2), 0.5)], ["a.h5: episode 0, row 4, column 1,2: 0.5"]),
        (
            "bad",
            [Place("a", 1, 0, 7), Place("a", row=8, value="NaN"), Place("b", column=0), Place("c")],
            ["a: episode 1, step 0, row 7", "row 8: NaN", "b: column 0"],
        ),
    ],
)
def test_a_place_names_its_file_once_and_a_remedy_is_given_once(printed, message, places, shown):
    finding = Finding("fault", "kind", "x", message, "Run `rlstats fit a`, and wait.", places=tuple(places))
    lines = printed(reports.print_check, checked(faults=2, findings=(finding, finding)))
    start = ["fault: x: kind", message, *(f"at {place}" for place in shown)]
    assert lines[:-1] == [*start, "-> Run", "rlstats fit a", "and wait.", *start, "-> As above."]


@pytest.mark.parametrize(
    ("presets", "lines"),
    [
        ("aaa", [f"--preset {n}=a" for n in range(3)]),
        ("aaaa", ["--preset a"]),
        ("aaab", ["--preset 0=a", "--preset 1=a", "--preset 2=a", "--preset 3=b"]),
    ],
)
def test_many_imported_fields_with_one_formula_get_one_line(printed, presets, lines):
    formulas = {str(number): {"preset": preset} for number, preset in enumerate(presets)}
    stats = stats_of({"0": [1, 2]}, origin={"imported_from": "octo", "formulas": formulas})
    assert printed(reports.print_imported, stats, "out")[2:-1] == lines


def test_a_span_may_be_empty_or_one_number():
    assert list(map(reports.span, [None, [2, 2], [1, 2.5]])) == ["none", "all 2", "1 to 2.5"]


def test_the_heading_and_the_notes_say_how_statistics_were_made(printed):
    selection = {"weights": [0.75, 1 / 3], "trim_idle": True, "keep_steps": {"0": [], "4": []}, "horizon": 1}
    origin, sources = {"layout": "d4rl", "absent_chunks": {"x": 1, "y": 2}}, (SourceRecord("a", 1, "f"),)
    stats = stats_of({"x": [1, 2]}, selection=selection, origin=origin, sources=sources, label="s")
    text = " ".join(printed(tables.print_stats, stats, False))
    assert text.startswith(
        "s: 1 field from 1 source (d4rl), weights 0.75 0.333, trim-idle, keep-steps for 2 "
    )
    assert "episodes, horizon 1 x" in text and "Chunks of x, y were absent" in text
    imported = stats_of({"x": [1, 2]}, origin={"imported_from": "octo"}, label="s")
    assert printed(tables.print_stats, imported, False)[0] == "s: 1 field, imported from octo"


def table_of(printed, values, **details):
    return printed(tables.print_stats, Stats({"x": fitted(values, **details)}), False)[1:]


@pytest.mark.parametrize(
    ("shape", "per_step", "before", "hidden"),
    [
        ((64,), False, 64, 0),
        ((65,), False, 16, 45),
        ((3, 30), False, 16, 70),
        ((3, 30), True, 30, 30),
        ((2, 40), True, 16, 60),
    ],
)
def test_a_wide_field_shows_its_ends_and_a_chunk_its_first_and_last_step(
    printed, shape, per_step, before, hidden
):
    columns = np.arange(np.prod(shape)).reshape(shape)
    _, _, *rows, _ = table_of(printed, [columns - 1, columns + 1], per_step=per_step, levels=())
    if hidden:
        assert (
            rows.pop(before)
            == f"... {hidden} more (see --all), mean {before} to {before + hidden - 1}, std 1 to 1"
        )
    assert [int(row.split()[1]) for row in rows] == [*range(before), *range(before + hidden, columns.size)]


@pytest.mark.parametrize("runs", [24, 25])
def test_the_constant_columns_of_a_wide_field_are_listed(printed, runs):
    varies = np.ones(80)
    varies[: 2 * runs : 2] = 0
    text = " ".join(table_of(printed, [varies, -varies], levels=()))
    listed = ", ".join(map(str, range(0, 48, 2)))
    assert f"{runs} constant columns: {listed} {'...' if runs == 25 else 'Histograms'}" in text


@pytest.mark.parametrize(
    ("width", "shown"),
    [(63, "q01 q10 q50 q90 q99"), (62, "q01 q50 q99"), (52, "q01 q50 q99"), (47, "q01 q99"), (46, "")],
)
def test_quantiles_give_way_to_a_narrow_terminal(printed, monkeypatch, width, shown):
    monkeypatch.setenv("COLUMNS", str(width))
    lines = table_of(printed, np.arange(101), quantile_rank_error=0.0123)
    assert lines[1].split() == ["col", "mean", "std", "min", *shown.split(), "max"]
    assert "within 1.23%" in " ".join(lines) and ("Left out" in " ".join(lines)) == (width < 63)


def test_groups_are_compared_in_bands_that_fit(printed, monkeypatch):
    def grouped(count, width=1, **details):
        groups = {
            f"g{n}": Stats({"x": fitted(np.full((6, width), n), names=(f"j{n}",) * width, **details)})
            for n in range(count)
        }
        return Stats({}, groups=groups)

    monkeypatch.setenv("COLUMNS", "24")
    lines = printed(tables.print_stats, grouped(4, derivation={"horizon": 3}), False)
    start = lines.index("x mean (std) by group")
    assert lines[start - 1] == "g3 - 2 x 1"
    assert lines[start + 1 : start + 5] == ["col g0 g1 g2", "0 0 (0) 1 (0) 2 (0)", "col g3", "0 3 (0)"]
    assert "g0 - 6 x 1" in printed(
        tables.print_stats, grouped(1, derivation={"horizon": 3}, per_step=True), False
    )
    many, whole = (printed(tables.print_stats, grouped(13, 33), everything) for everything in (False, True))
    assert {"... 1 more", "... 1 more (see --all)"} <= set(many) and "col g3 g4 g5" not in many
    assert "col g3 g4 g5" in whole and not [line for line in whole if "more" in line]
    unknown = Stats({}, groups={"g": Stats({"x": dataclasses.replace(fitted([1, 2]), rows=None)})})
    assert "g - 0 x scalar" in printed(tables.print_stats, unknown, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit a -o", "requires an argument"),
        ("export s --to csv -o o --field =a", "two names"),
        ("export s --to csv -o o --field a=b --field a=c", "'a' is given twice"),
        ("export s --to csv -o o --preset sb3 --preset dt", "twice for all fields"),
        ("export s --to csv -o o --preset a=sb3 --preset a=dt", "twice for a."),
        ("fit a -o o --workers 0", "--workers takes a whole number of at least 1"),
        ("index build a -o o --by uniform --dataset-weights 1,x", "numbers and commas"),
    ],
)
def test_a_malformed_option_is_one_line_of_error(line, message):
    (said,) = rlstats_here(*line.split(), status=2).stderr.splitlines()
    assert message in said


def test_no_command_shows_the_help():
    assert "Commands:" in rlstats_here(status=2).stdout


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (OSError(errno.EACCES, "Denied", "a.h5"), 1, "error: a.h5: Denied. Check the permissions.\n"),
        (OSError("odd"), 1, "error: I/O failed: odd. Check the disk and try again.\n"),
        (KeyboardInterrupt(), 130, "error: interrupted\n"),
        (main.Terminated(), 143, "error: interrupted\n"),
    ],
)
def test_whatever_ends_a_command_has_its_message_and_status(error, status, said, monkeypatch):
    def fail(**options):
        raise error

    monkeypatch.setattr(rlstats, "inspect", fail)
    assert rlstats_here("inspect", "a.h5", status=status).stderr.lstrip() == said


def test_a_reader_that_has_left_is_no_error_to_report(capsys, monkeypatch, tmp_path):
    stats_of({"x": [1, 2]}).save(tmp_path / "s.json")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main.run(["show", str(tmp_path / "s.json")]) == 1
    assert not capsys.readouterr().err


def test_a_bar_appears_late_and_has_one_task_for_the_phase_under_way(monkeypatch):
    clock = types.SimpleNamespace(now=9.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    with contextlib.closing(progress._Bar()) as bar:
        bar("a", 1, 9)
        assert bar._display is None
        clock.now, shown = 9.25, []
        for words in [("a", 2, 9), ("a", 3, 9), ("a", 9, 9), ("b", 0, 5)]:
            bar(*words)
            shown.append([(task.description, task.completed, task.total) for task in bar._display.tasks])
    assert shown == [[("a", 2, 9)], [("a", 3, 9)], [], [("b", 0, 5)]]


@pytest.mark.parametrize(("counts", "fact"), [([2, 2], ""), ([6, 6], ", count 6"), ([1, 2], "")])
def test_a_count_is_a_fact_if_all_columns_share_it_and_it_is_not_the_rows(printed, counts, fact):
    field = fitted([[1.0, 2], [3, 4]], names=("a", "b"))
    field.values["count"][:] = counts
    assert printed(tables.print_stats, Stats({"x": field}), False)[1] == f"x 2 rows, shape 2, float64{fact}"


def test_groups_share_a_column_of_names_only_if_they_agree(printed):
    for other, row in [("a", "0 a 1.23 (0) 1.23 (0)"), ("b", "0 1.23 (0) 1.23 (0)")]:
        groups = {
            str(n): Stats({"x": fitted([[1.234]], names=(name,))}) for n, name in enumerate(("a", other))
        }
        assert row in printed(tables.print_stats, Stats({}, groups=groups), False)
