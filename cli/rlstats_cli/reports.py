"""Print the results of inspect, check, apply, import and the index commands for a person to read."""

from __future__ import annotations

import re
import shlex
from typing import TYPE_CHECKING, Any

from rlstats.errors import counted, some
from rlstats.stats.presets import flag
from rlstats_cli import console
from rlstats_cli.console import UNKNOWN, echo_paragraph, number

if TYPE_CHECKING:
    from rlstats import FieldStats, Stats
    from rlstats.diagnosis.report import CheckReport, Comparison, Finding, Place
    from rlstats.pipelines.apply import Applied
    from rlstats.pipelines.inspect import FieldReport, Inspection

_PLACES, _COLUMNS, _SKIPPED, _SUSPECTS = 3, 12, 4, 20
_CHANGES, _SPANS = 8, 3
# A field of one number that is within this share of the thresholds gets no table.
_CLOSE = 0.5
_STYLES = {"fault": "1;31", "warning": "1;33"}


def print_check(report: CheckReport) -> None:
    single = [
        name
        for name, one in report.comparisons.items()
        if one.columns == (None,) and one.misfit[0] < _CLOSE and not any(one.clipped + one.outside)
    ]
    for name, comparison in report.comparisons.items():
        if name not in single:
            _comparison(name, comparison)
    if single:
        echo_paragraph(f"Close to their statistics: {', '.join(single)}")
        console.echo()
    if report.verdict:
        echo_paragraph(report.verdict, style="1")
        for change in report.drift[:_CHANGES]:
            echo_paragraph(change.message, "  - ", "    ")
        console.echo(f"  and {len(report.drift) - _CHANGES:,} more\n" * (len(report.drift) > _CHANGES))
    advised: set[str] = set()
    for finding in report.findings:
        _finding(finding, finding.remedy not in advised)
        advised.add(finding.remedy)
    if omitted := report.faults + report.warnings - len(report.findings):
        console.echo(f"{counted(omitted, 'more finding')} not shown. Choose fields with -k to see them.\n")
    _suspects(report)
    by_reason: dict[str, list[str]] = {}
    for name, reason in report.skipped.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        echo_paragraph(f"{some(names, _SKIPPED)}: {reason}", "note: ")
    extent = (
        f", {counted(report.episodes, 'episode')}, {counted(report.steps, 'step')}" if report.episodes else ""
    )
    verdict = f"{counted(report.faults, 'fault')}, {counted(report.warnings, 'warning')}"
    suspects = len(report.suspects) + report.omitted_suspects
    extent += f"; {counted(suspects, 'suspect')}" * bool(suspects)
    style = "1;31" if report.faults else "1;33" if report.warnings or suspects else "1;32"
    console.echo(f"{console.styled(verdict, style)} in {counted(len(report.checked), 'field')}{extent}")


def _suspects(report: CheckReport) -> None:
    if not (total := len(report.suspects) + report.omitted_suspects):
        return
    title = f"{counted(total, 'episode')} deserve{'s' * (total == 1)} a look"
    console.echo(console.styled(title + f", the worst {_SUSPECTS}" * (total > _SUSPECTS), "1"))
    for suspect in report.suspects[:_SUSPECTS]:
        lead = f"  {suspect.episode:>5}  "
        if suspect.name:
            console.echo(lead + console.printable(suspect.name))
            lead = " " * 9
        for sign in suspect.signs[:_SPANS]:
            steps = some([f"{start}:{stop}" for start, stop in sign.steps], _SPANS) if sign.steps else ""
            echo_paragraph(
                f"{sign.reason}: {sign.detail}" + f" (steps {steps})" * bool(steps), lead, " " * 11
            )
            lead = " " * 9
    advice = "`rlstats report` shows them. --suspects FILE lists them for --exclude-episodes @FILE."
    echo_paragraph(advice, "  -> ", "     ")
    console.echo()


def _finding(finding: Finding, with_remedy: bool) -> None:
    title = console.printable(f"{finding.field}: " * (finding.field is not None) + finding.kind)
    severity = console.styled(finding.severity, _STYLES[finding.severity])
    console.echo(f"{severity}: {console.styled(title, '1')}")
    echo_paragraph(finding.message, "  ")
    shown = finding.places[:_PLACES]
    for earlier, place in zip((None, *shown), shown, strict=False):
        text = _place(place, earlier is None or earlier.file != place.file)
        if text != place.file or place.file not in finding.message:
            echo_paragraph(text, "  at ", "     ")
    # A command gets a line of its own, so that it can be copied.
    parts = re.split(r"`(rlstats \w+ [^`]+)`[.,]?", finding.remedy if with_remedy else "As above.")
    for at, part in enumerate(map(str.strip, parts)):
        if at % 2:
            console.echo(f"       {console.printable(part)}")
        elif part:
            echo_paragraph(part, "     " if at else "  -> ", "     ")
    console.echo()


def _place(place: Place, with_file: bool) -> str:
    column = None if place.column is None else _column_text(place.column)
    step = None if place.step == place.row else place.step
    parts = {"episode": place.episode, "step": step, "row": place.row, "column": column}
    where = ", ".join(f"{name} {value}" for name, value in parts.items() if value is not None)
    value = f"{place.value:.7g}" if isinstance(place.value, float) else place.value
    return ": ".join(filter(None, [place.file * (with_file or not where), where, value]))


def _comparison(name: str, found: Comparison) -> None:
    outside = found.outside or (None,) * len(found.columns)
    worst = sorted(
        range(len(found.columns)),
        key=lambda i: -found.misfit[i] - (found.clipped[i] or 0) - (outside[i] or 0),
    )
    shown, total = sorted(worst[:_COLUMNS]), len(found.columns) + found.omitted_columns
    extent = f"; the {_COLUMNS} worst of {total:,} columns" * (total > _COLUMNS)
    title = f"{name} against the statistics ({found.preset}, by {found.basis}{extent})"
    echo_paragraph(title, style="1")
    table = {"column": [_column_text(found.columns[i]) or UNKNOWN for i in shown]}
    if found.names:
        table["name"] = [found.names[i] for i in shown]
    table["mean shift"] = [_fixed(found.shift[i], "+.2f") for i in shown]
    table["spread ratio"] = [_fixed(found.ratio[i], ".2f") for i in shown]
    for heading, shares in {"clipped": found.clipped, "outside": outside}.items():
        if any(share is not None for share in shares):
            table[heading] = [_fixed(shares[i], ".1%") for i in shown]
    table[""] = ["!" * (found.misfit[i] > 1) for i in shown]
    align = "".join("<" if heading == "name" else ">" for heading in table)
    console.table(list(table), zip(*table.values(), strict=True), align)
    console.echo()


def _fixed(value: float | None, form: str) -> str:
    if value is None or abs(value) >= 1000:
        return number(value, 3)
    return format(round(value, 2) + 0.0 if form.endswith("f") else value, form)


def _column_text(column: int | tuple[int, ...] | None) -> str:
    return ",".join(map(str, column)) if isinstance(column, tuple) else "" if column is None else str(column)


def print_inspection(report: Inspection) -> None:
    console.echo(f"Layout    {report.layout} ({report.format}, {counted(report.files, 'file')})")
    if report.episodes:
        unfinished = f" ({report.unfinished_episodes:,} unfinished)" if report.unfinished_episodes else ""
        console.echo(f"Episodes  {report.episodes:,}{unfinished}, {report.steps:,} steps")
    console.echo(f"Boundary  {console.printable(report.boundary)}")
    console.echo()
    for sentence in report.assumptions:
        echo_paragraph(f"{sentence}.", "- ")
    console.echo()
    facts, verdicts = [], []
    for name, field in report.fields.items():
        rows, shape = f"{field.rows:,}{' (T+1)' * field.final_rows}", console.shape_text(field.shape)
        facts.append([name, _role(field), rows, shape, field.dtype, field.storage])
        verdicts.append(
            [name, _verdict(field.fit, field.fit_reason), _verdict(field.apply, field.apply_reason)]
        )
    console.table(["field", "role", "rows", "row", "dtype", "storage"], facts, "<<>")
    console.echo()
    console.table(["field", "fit", "apply"], verdicts)
    for problem in (field.problem for field in report.fields.values() if field.problem):
        console.echo(f"\nProblem: {console.printable(problem)}")
    for question in report.questions:
        text = f"{question.doubt}. Work that depends on this will stop until you answer, the likeliest first:"
        console.echo()
        echo_paragraph(text, "Open: ")
        for line in question.commands:
            console.echo(f"  {console.printable(line)}")
    for file in report.saved:
        console.echo(f"\nWrote {console.printable(file)}")


def _role(field: FieldReport) -> str:
    return field.role.replace("_", " ") + f" ({field.kind})" * (field.kind in ("image", "encoded", "video"))


def _verdict(taken: bool, reason: str) -> str:
    return f"{'yes' if taken else 'no'}: {reason}"


def print_applied(result: Applied, file: str) -> None:
    undone = "inverse of " * result.inverse
    rows = [
        [name, field.dtype, field.preset, f"{field.clipped:,}", undone + field.formula]
        for name, field in result.fields.items()
    ]
    for name, how in result.added.items():
        rows.append([name, "", "", "", f"added, with discount {how['gamma']:g}"])
    console.table(["field", "dtype", "preset", "clipped", "formula"], rows, "<<<>")
    console.echo(f"Wrote {console.printable(file)}")


def print_imported(stats: Stats, file: str) -> None:
    console.echo_pairs({name: _description(field) for name, field in stats.items()})
    console.echo("\nThe trainer's default formula:")
    formulas = stats.origin["formulas"]
    if len(formulas) > 3 and len(set(map(repr, formulas.values()))) == 1:
        formulas = {"": next(iter(formulas.values()))}
    for name, formula in formulas.items():
        console.echo(f"  {console.printable(_flags(name, formula))}")
    if stats.origin["imported_from"] == "openpi":
        console.echo("That is pi0's. For openpi's other models, use the preset openpi-quantile.")
    console.echo(f"Wrote {console.printable(file)}")


def _description(field: FieldStats) -> str:
    held = [*(key for key in field.values if key != "var"), *["quantiles"] * bool(field.quantiles)]
    return f"{console.shape_text(field.shape)}: {' '.join(held)}"


def _flags(field: str, formula: dict[str, Any]) -> str:
    pairs = [(flag(part), f"{field}={value}".removeprefix("=")) for part, value in formula.items()]
    return shlex.join(word for pair in pairs for word in pair)


def span(extremes: list[float] | None) -> str:
    if extremes is None:
        return "none"
    low, high = extremes
    return f"all {low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"


def print_index(summary: dict[str, Any], heading: str) -> None:
    rows, effective, scheme = summary["rows"], summary["effective_sample_size"], dict(summary["scheme"])
    settings = [scheme.pop("by"), f"alpha {summary['alpha']:g}"]
    settings += [f"{name.replace('_', ' ')} {value}" for name, value in scheme.items() if value]
    correction = f"at beta {summary['beta']:g}" if summary["beta"] else "(correction is off)"
    facts = {
        "scheme": ", ".join(settings),
        "numbering": summary["reading"].get("numbering"),
        "effective sample size": f"{effective:,.1f} ({effective / rows:.1%} of the rows)",
        "never drawn": f"{rows - summary['drawable_rows']:,} rows ({summary['undrawable_share']:.1%})",
        "probabilities": span(summary["probability_range"]),
        "importance weights": f"{span(summary['weight_range'])} {correction}",
    }
    console.echo(console.printable(f"{heading}: {rows:,} rows in {summary['episodes']:,} episodes"))
    for name, fact in facts.items():
        console.echo(console.printable(f"  {name:<23}{fact}"))
    for title, key, entries in (
        ("dataset", "path", summary["datasets"]),
        ("heaviest episode", "episode", summary["heaviest_episodes"]),
    ):
        console.echo()
        lines = [(entry[key], f"{entry['rows']:,}", f"{entry['share']:.2%}") for entry in entries]
        console.table([title, "rows", "share of draws"], lines, "<>>")
