"""The report of a check, for a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlstats.errors import counted
from rlstats_cli import console
from rlstats_cli.wording import UNKNOWN, column_text, number, paragraph

if TYPE_CHECKING:
    from rlstats.diagnosis.report import CheckReport, Comparison, Finding, Place

_PLACES, _COLUMNS, _SKIPPED, _SUSPECTS = 3, 12, 4, 8
# A field of one number that is within this share of the thresholds gets no table.
_CLOSE = 0.1
_STYLES = {"fault": "1;31", "warning": "1;33"}


def render_report(report: CheckReport) -> None:
    single = [
        name
        for name, one in report.comparisons.items()
        if one.columns == (None,) and one.misfit[0] < _CLOSE and not any(one.clipped + one.outside)
    ]
    for name, comparison in report.comparisons.items():
        if name not in single:
            _comparison(name, comparison)
    if single:
        console.echo("\n".join(paragraph(f"Close to their statistics: {', '.join(single)}")) + "\n")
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
        more = f" and {len(names) - _SKIPPED:,} more" * (len(names) > _SKIPPED)
        console.echo("\n".join(paragraph(f"{', '.join(names[:_SKIPPED])}{more}: {reason}", "note: ")))
    extent = f", {counted(report.episodes, 'episode')}, {counted(report.steps, 'step')}" * bool(
        report.episodes
    )
    verdict = f"{counted(report.faults, 'fault')}, {counted(report.warnings, 'warning')}"
    style = "1;31" if report.faults else "1;33" if report.warnings else "1;32"
    console.echo(f"{console.styled(verdict, style)} in {counted(len(report.checked), 'field')}{extent}")


def _suspects(report: CheckReport) -> None:
    if not (total := len(report.suspects) + report.omitted_suspects):
        return
    title = f"{counted(total, 'episode')} deserve{'s' * (total == 1)} a look"
    console.echo(console.styled(title + f", the worst {_SUSPECTS}" * (total > _SUSPECTS), "1"))
    for suspect in report.suspects[:_SUSPECTS]:
        reasons = "; ".join(map(": ".join, zip(suspect.reasons, suspect.details, strict=True)))
        console.echo(
            "\n".join(
                paragraph(
                    f"({suspect.name}) " * bool(suspect.name) + reasons, f"  {suspect.episode:>5}  ", " " * 9
                )
            )
        )
    console.echo("  -> --suspects FILE lists them, and --exclude-episodes @FILE leaves them out.\n")


def _finding(finding: Finding, with_remedy: bool) -> None:
    title = console.printable(f"{finding.field}: " * (finding.field is not None) + finding.kind)
    console.echo(
        f"{console.styled(finding.severity, _STYLES[finding.severity])}: {console.styled(title, '1')}"
    )
    lines = paragraph(finding.message, "  ")
    shown = finding.places[:_PLACES]
    for earlier, place in zip((None, *shown), shown, strict=False):
        text = _place(place, earlier is None or earlier.file != place.file)
        if text != place.file or place.file not in finding.message:
            lines += paragraph(text, "  at ", "     ")
    lines += paragraph(finding.remedy if with_remedy else "As above.", "  -> ", "     ")
    console.echo("\n".join(lines) + "\n")


def _place(place: Place, with_file: bool) -> str:
    column = None if place.column is None else column_text(place.column)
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
    console.echo("\n".join(console.styled(line, "1") for line in paragraph(title)))
    table = {"column": [column_text(found.columns[i]) or UNKNOWN for i in shown]}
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
