from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import rlstats
from rlstats_cli import console, options
from rlstats_cli.wording import paragraph

if TYPE_CHECKING:
    from rlstats.pipelines.inspect import FieldReport, Inspection


def _by_field(flag: str, keyword: str, value: str, text: str) -> Callable[[options.F], options.F]:
    return click.option(flag, keyword, multiple=True, metavar=f"FIELD={value}", help=f"{text} Repeats.")


@options.command
@options.datasets
@click.option(
    "--save", is_flag=True, help="Keep the description beside the dataset, where every command finds it."
)
@click.option(
    "-o", "--output", type=options.PATH, metavar="FILE", help="Keep it in this file, for --description."
)
@options.force
@options.fields
@options.layout
@options.section(
    "Saying what the rows mean",
    click.option(
        "--last-row",
        type=click.Choice(["step", "final-observation"]),
        help="Whether each episode's last row is a real step, or only the observation that it ended on.",
    ),
    _by_field(
        "--offset", "offsets", "0|1", "1 if rewards or actions are stored one row late, as in Dreamer."
    ),
    click.option(
        "--terminations",
        metavar="RULE",
        help="Which steps terminate: FIELD, zeros:FIELD, ends (all last steps) or none.",
    ),
    click.option(
        "--time-limit",
        metavar="STEPS|FIELD|none",
        help="An episode that ends after so many steps, or with this flag, did not terminate.",
    ),
    click.option(
        "--padding",
        metavar="RULE",
        help="Rows that are no data: zeros, repeats, value:NUMBER, lengths:FIELD, mask:FIELD, "
        "after:FIELD or none.",
    ),
    _by_field("--column-names", "column_names", "A,B,...", "What a field's columns are called."),
    _by_field("--channel-order", "channel_order", "rgb|bgr", "The order of a camera's colours."),
    _by_field("--absent-chunks", "absent_chunks", "fill", "Its absent chunks were left out on purpose."),
    click.option("--fps", type=float, metavar="N", help="Steps a second."),
)
@options.workers
@options.quiet
@options.as_json
def command(datasets: tuple[str, ...], as_json: bool, **rest: Any) -> None:
    """Show what a dataset is taken to mean and why, and keep your answers where it does not tell.

    \b
    Examples:
      rlstats inspect hopper.hdf5
      rlstats inspect rollouts.npz --episode-ends every:200 --save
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
    console.echo()
    for sentence in report.assumptions:
        console.echo("\n".join(paragraph(f"{sentence}.", "- ", "  ")))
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
    for question in report.questions:
        text = f"{question.doubt}. Work that depends on this will stop until you answer, the likeliest first:"
        console.echo("\n" + "\n".join(paragraph(text, "Open: ", "  ")))
        for line in question.commands:
            console.echo(f"  {console.printable(line)}")
    for file in report.saved:
        console.echo(f"\nWrote {console.printable(file)}")


def _role(field: FieldReport) -> str:
    return field.role.replace("_", " ") + f" ({field.kind})" * (field.kind in ("image", "encoded", "video"))


def _verdict(taken: bool, reason: str) -> str:
    return f"{'yes' if taken else 'no'}: {reason}"
