"""Where words and numbers stand on the screen, with the spaces between them."""

import dataclasses
import io
import os
import types

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats import FieldStats, Stats
from rlstats.diagnosis.report import CheckReport, Comparison, Finding, Sign, Suspect
from rlstats_cli import console, reports, tables
from rlstats_cli.progress import with_progress
from stats.fitted import fitted, stats_of
from support import rlstats_here


@pytest.fixture(autouse=True)
def printed(capsys, monkeypatch):
    monkeypatch.setattr(console, "state", console.State())
    monkeypatch.setenv("COLUMNS", "100")

    def lines(function, *arguments):
        function(*arguments)
        return [line for line in capsys.readouterr().out.splitlines() if line]

    return lines


def test_a_pipe_is_a_hundred_columns_wide_and_so_is_prose_at_most(monkeypatch):
    (
        monkeypatch.delenv("COLUMNS"),
        monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((0, 0))),
    )
    assert console.width() == 100
    monkeypatch.setenv("COLUMNS", "200")
    assert [len(console.paragraph("a " + "b" * length)) for length in (98, 99)] == [1, 2]


def test_names_and_flags_are_never_broken(printed, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20"), monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    text = "use one these-two-flags " + "x" * 30
    for lines in (console.paragraph(text), printed(console.table, ["a", ""], [["", text]])[1:]):
        assert " ".join(lines).split() == text.split() and len(lines) == 3


def test_pairs_line_up_unless_a_name_is_very_long(printed):
    assert printed(console.echo_pairs, {"a": "1", "long": "2"}) == ["a     1", "long  2"]
    assert [line.index("1") for line in printed(console.echo_pairs, {"a": "1", "b" * 40: "1"})] == [38, 42]
    assert printed(console.echo_pairs, {}) == []


def checked(**found):
    return CheckReport(0, 0, (), **{"comparisons": {}} | found, checked=(), skipped={}, episodes=1, steps=1)


def test_the_signs_of_a_suspect_stand_under_its_name(printed, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    signs = (Sign("idle", "still for very long"), Sign("jump", "far"))
    assert printed(reports.print_check, checked(suspects=(Suspect(7, (), (), "a.h5", signs=signs),)))[:5] == [
        "1 episode deserves a look",
        "      7  a.h5",
        "         idle: still for very",
        "           long",
        "         jump: far",
    ]


def test_a_comparison_has_names_to_the_left_and_numbers_to_the_right(printed):
    found = Comparison(
        "p", "b", (0, 1), (0.5, 1234.4), (1.0, 12345678.0), (None,) * 2, (0, 0), 10, (), ("a", "elbow")
    )
    assert printed(reports.print_check, checked(comparisons={"x": found}))[:4] == [
        "x against the statistics (p, by b)",
        "column  name   mean shift  spread ratio",
        "     0  a           +0.50          1.00",
        "     1  elbow        1234        1.23e7",
    ]


def test_a_column_of_unknown_shares_is_no_worse_for_that(printed):
    same = (1.0,) * 13
    found = Comparison(
        "p", "b", tuple(range(13)), same, same, (None,) + (0.1,) * 12, same, 0, (None,) + (0.1,) * 12
    )
    assert printed(reports.print_check, checked(comparisons={"x": found}))[2].split()[0] == "1"


def test_a_camera_is_marked_and_an_imported_field_says_what_it_has():
    roles = [
        reports._role(types.SimpleNamespace(role="observation", kind=kind)) for kind in ("video", "numeric")
    ]
    assert roles == ["observation (video)", "observation"]
    assert reports._description(fitted([[1, 2]])) == "2: mean std count min max quantiles"


def test_the_summary_of_a_fit_has_spans_and_no_rows_where_they_are_unknown(printed):
    stats = Stats({"x": fitted([[0, 2], [2, 4]], rows=None)})
    assert printed(tables.print_summary, stats, "out")[1].split() == ["x", "0", "2", "1", "to", "3", "1"]
    assert printed(tables.print_summary, stats_of({"x": [1, 2, 3]}), "out")[1].split()[:2] == ["x", "3"]


def test_a_table_has_four_digits_and_names_to_the_left(printed):
    field = fitted([[1.23456, 0], [1.23456, 2]], levels=(0.5,), names=("a", "elbow"))
    stats = Stats({"x": field}, {"length": fitted([1.23456])})
    for everything in (False, True):
        lines = printed(tables.print_stats, stats, everything)
        assert lines[2:5] == [
            "col  name    mean  std    min    q50    max",
            "  0  a      1.235    0  1.235  1.235  1.235  constant",
            "  1  elbow      1    1      0      1      2",
        ]
        assert lines[6].split() == ["length", "1", "1.235", "0", "1.235", "1.235"]


@pytest.mark.parametrize(("width", "cell"), [(15, "1.23"), (66, "1.235"), (200, "1.235")])
def test_a_narrow_terminal_gets_three_digits(printed, monkeypatch, width, cell):
    monkeypatch.setenv("COLUMNS", str(width))
    lines = printed(tables.print_stats, Stats({"x": fitted([1.23456])}), False)
    assert next(line for line in lines if "constant" in line).split()[0] == cell


def test_what_a_wide_field_hides_is_summed_up_and_its_constant_columns_are_told_apart(printed):
    mean = np.full((13, 5), 1.23456)
    lines = printed(tables.print_stats, Stats({"x": FieldStats("x", mean.shape, {"mean": mean})}), False)
    assert [line for line in lines if "more" in line] == ["... 45 more (see --all), mean 1.23 to 1.23"]
    assert tables._runs(fitted([mean]), np.array([0, 1, 7])) == "0,0-0,1; 1,2"


def test_a_histogram_takes_the_room_that_is_left_up_to_24_bins(monkeypatch, tmp_path):
    data = write_hdf5(tmp_path / "d.h5", {"x": np.linspace(0, 1, 2401)})
    rlstats.fit(data, quantiles=[0.5], output=tmp_path / "s.json")
    rows = []
    for width in (48, 200):
        monkeypatch.setenv("COLUMNS", str(width))
        rows += [
            line for line in rlstats_here("show", tmp_path / "s.json").stdout.splitlines() if "█" in line
        ]
    assert (len(rows[0]), len(rows[1].split()[-1])) == (48, 24)


@pytest.mark.parametrize(("horizon", "steps"), [(None, 6), (0, 6), (1, 6), ("mixed", 6), (2, 3)])
def test_a_group_counts_its_steps_and_not_the_rows_of_their_chunks(printed, horizon, steps):
    field = fitted([1.0, 2] * 2 + [1.21] * 2, derivation=None if horizon is None else {"horizon": horizon})
    stats = Stats({"x": field}, groups={"g": Stats({"x": field}), "empty": Stats({})})
    lines = printed(tables.print_stats, stats, False)
    start = [line.split()[0] for line in lines].index("group")
    assert [line.split() for line in lines[start : start + 3]] == [
        ["group", "episodes", "rows"],
        ["g", "-", str(steps)],
        ["empty", "-", "0"],
    ]
    assert lines[-3].split() == ["1.4", "(0.431)"] and lines[-2].startswith("Pass --group")


def test_a_field_that_only_a_group_has_is_named_and_only_quantiles_are_approximate(printed):
    stats = dataclasses.replace(stats_of({}), groups={"g": stats_of({"x": [1]})})
    assert printed(tables.print_summary, stats, "out")[0].endswith("fields of its own")
    lines = printed(tables.print_stats, Stats({"x": fitted([1], levels=(), quantile_rank_error=0.1)}), False)
    assert "approximate" not in " ".join(lines)


def test_each_command_of_a_remedy_stands_out_on_a_line_of_its_own(printed):
    finding = Finding("fault", "kind", "x", "bad", "Run `rlstats fit a`, then `rlstats show b`.")
    assert printed(reports._finding, finding, True)[2:] == [
        "  -> Run",
        "       rlstats fit a",
        "     then",
        "       rlstats show b",
    ]


def test_the_share_outside_the_range_counts_towards_the_worst_columns(printed):
    same = (1.0,) * 13
    found = Comparison("p", "b", tuple(range(13)), same, same, (0.0,) * 13, same, 0, (0.0,) + (0.1,) * 12)
    assert printed(reports.print_check, checked(comparisons={"x": found}))[2].split()[0] == "1"


@pytest.mark.parametrize(
    ("found", "colour"), [({}, 32), ({"warnings": 1}, 33), ({"omitted_suspects": 1}, 33), ({"faults": 1}, 31)]
)
def test_the_verdict_is_green_only_without_faults_warnings_and_suspects(printed, found, colour, monkeypatch):
    monkeypatch.setattr(console, "is_terminal", lambda _: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert printed(reports.print_check, dataclasses.replace(checked(), **found))[-1].startswith(
        f"\x1b[1;{colour}m"
    )


def test_colour_and_encoding_are_those_of_the_stream_that_is_written_to(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(console, "is_terminal", lambda one: one is stream)
    monkeypatch.delenv("NO_COLOR", raising=False)
    console.echo(console.styled("é", "1", stream) + console.styled("a", "1"), stream=stream)
    assert stream.buffer.getvalue() == b"\x1b[1m\\xe9\x1b[0ma\n"


def test_a_table_in_a_pipe_is_never_folded(printed):
    rows = [[console.shape_text(shape), "word " * 30] for shape in ((), (2, 3))]
    assert [line.split()[0] for line in printed(console.table, ["a", "b"], rows)] == ["a", "scalar", "2x3"]


def test_a_group_that_is_wider_than_the_screen_still_has_one_band(printed, monkeypatch):
    monkeypatch.setattr(console, "width", lambda: 5)
    heading, line = printed(tables._compare, {"kitchen": fitted([[7.0]])}, False, False)
    assert "kitchen" in heading and "7" in line


@pytest.mark.parametrize(("speaks", "quiet"), [(True, False), (True, True), (False, False)])
def test_progress_is_shown_only_by_the_first_rank_and_not_when_quiet(speaks, quiet):
    console.state.speaks, console.state.quiet = speaks, quiet
    assert ("progress" in with_progress(dict)) == (speaks and not quiet)


def test_a_histogram_is_drawn_in_ascii_where_the_screen_has_no_blocks(monkeypatch, tmp_path):
    field = rlstats.fit(write_hdf5(tmp_path / "x.h5", {"x": np.arange(9.0)}), quantiles=True)["x"]
    for encoding in ("ascii", "utf-8"):
        monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), encoding))
        assert tables._sparkline(field, 0, 3).isascii() == (encoding == "ascii")
