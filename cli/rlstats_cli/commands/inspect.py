from __future__ import annotations

from typing import TYPE_CHECKING, Any

import rlstats
from rlstats_cli import console, options
from rlstats_cli.wording import paragraph

if TYPE_CHECKING:
    from rlstats.pipelines.inspect import FieldReport, Inspection


@options.command
@options.datasets
@options.fields
@options.layout
@options.workers
@options.quiet
@options.as_json
def command(datasets: tuple[str, ...], as_json: bool, **rest: Any) -> None:
    """Show the layout, the episodes and the fields, and what fit and apply would touch.

    \b
    Example:
      rlstats inspect hopper.hdf5
    """
    report = rlstats.inspect(datasets, **rest)
    if as_json:
        console.echo_json(report.to_dict())
    else:
        _render(report)


def _render(report: Inspection) -> None:
    console.echo(
        f"Layout    {report.layout} ({report.format}, {report.files:,} file{'s' * (report.files != 1)})"
    )
    if report.episodes:
        unfinished = f" ({report.unfinished_episodes:,} unfinished)" if report.unfinished_episodes else ""
        console.echo(f"Episodes  {report.episodes:,}{unfinished}, {report.steps:,} steps")
    console.echo(f"Boundary  {console.printable(report.boundary)}")
    for assumption in report.assumptions:
        console.echo("\n".join(paragraph(assumption, "Assumed   ", " " * 10)))
    console.echo()
    fields = report.fields.items()
    facts = [
        [
            name,
            _role(f),
            f"{f.rows:,}{' (T+1)' * f.extra_rows}",
            console.shape_text(f.shape),
            f.dtype,
            f.storage,
        ]
        for name, f in fields
    ]
    console.table(["field", "role", "rows", "row", "dtype", "storage"], facts, "<<>")
    console.echo()
    verdicts = [
        [name, _verdict(f.fit, f.fit_reason), _verdict(f.apply, f.apply_reason)] for name, f in fields
    ]
    console.table(["field", "fit", "apply"], verdicts)
    for problem in (field.problem for _, field in fields if field.problem):
        console.echo(f"\nProblem: {console.printable(problem)}")


def _role(field: FieldReport) -> str:
    return field.role.replace("_", " ") + f" ({field.kind})" * (field.kind in ("image", "encoded", "video"))


def _verdict(taken: bool, reason: str) -> str:
    return f"{'yes' if taken else 'no'}: {reason}"
