"""The short table that follows a fit or a merge."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rlstats_cli import console

if TYPE_CHECKING:
    from rlstats import Stats


def report_stats(stats: Stats, output: str, as_json: bool) -> None:
    if as_json:
        console.echo(stats.to_json().rstrip())
        return
    if console.state.quiet:
        return
    if stats.shard:
        console.echo(f"Wrote shard {stats.shard.index}/{stats.shard.total} to {console.printable(output)}")
        return
    rows = [
        [name, f"{field.rows or 0:,}", console.shape_text(field.shape), _span(field.mean), _span(field.std)]
        for name, field in stats.items()
    ]
    if rows:
        console.table(["field", "rows", "shape", "mean", "std"], rows, "<>")
    if stats.groups:
        from rlstats_cli.groups import list_groups

        list_groups(stats)
    console.echo(f"Wrote {console.printable(output)}")


def _span(values: Any) -> str:
    known = values[values == values]  # Without NaN, the mark of an empty column.
    low, high = f"{known.min():.4g}", f"{known.max():.4g}"
    return low if low == high else f"{low} to {high}"
