from __future__ import annotations

import secrets
from typing import Any

import click

from rlstats_cli import console, options
from rlstats_cli.completion import complete_scheme
from rlstats_cli.progress import progress_display
from rlstats_cli.sections import SectionedCommand

_index = click.argument("index", type=options.PATH)
_named_dataset = click.option(
    "--dataset",
    multiple=True,
    type=options.PATH,
    metavar="DATASET",
    callback=lambda context, parameter, paths: paths or None,
    help="Refuse unless the index was built from this. Repeats.",
)
_dataset = options.together(_named_dataset, options.anonymous)


def _numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"it takes numbers and commas, as in 3,1, not {text!r}.") from None


@click.group()
def command() -> None:
    """Build and use an index for prioritized sampling.

    \b
    Example:
      rlstats index build hopper.hdf5 -o hopper.index --by return
      rlstats index sample hopper.index -n 256 --seed 0 -o draws.npz
    """


@command.command(cls=SectionedCommand, short_help="Give every step of a dataset a priority.")
@options.datasets
@options.output("The index folder to write.", "INDEX")
@click.option(
    "--by",
    shell_complete=complete_scheme,
    required=True,
    metavar="SCHEME",
    help="field:KEY, file:PATH.npy, rank:KEY, uniform, reward, return, rw, aw or top.",
)
@click.option(
    "--alpha",
    type=float,
    metavar="A",
    help="The power of the priority. [default: 0.6; 1 for return, rw, aw and top]",
)
@click.option(
    "--epsilon",
    type=float,
    metavar="E",
    help="Added to every priority, now and in updates. [default: 0 now (reward: 0.01), 1e-5 in updates]",
)
@click.option(
    "--temperature", type=float, metavar="T", help="Of rw and aw; lower is greedier. [default: 0.1]"
)
@click.option(
    "--top", type=float, metavar="FRACTION", help="The share of episodes that top keeps. [default: 0.1]"
)
@click.option("--window", type=int, metavar="H", help="Draw only rows that start H steps of one episode.")
@click.option(
    "--dataset-weights",
    metavar="W,...",
    callback=_numbers,
    help="Each DATASET's share of the draws, as in 3,1.",
)
@click.option(
    "--numbering",
    type=click.Choice(["file", "d4rl"]),
    default="file",
    help="Number every step, or as D4RL's qlearning_dataset does. [default: file]",
)
@click.option(
    "--nonfinite",
    type=click.Choice(["error", "skip"]),
    default="error",
    help="Stop at a score that is NaN or infinite, or pass over its row. [default: error]",
)
@options.fields
@options.layout
@options.episodes
@options.exclude_episodes
@options.long_running
@options.as_json
def build(as_json: bool, **arguments: Any) -> None:
    """Stream a dataset into an index, in which a row's chance follows (priority + epsilon) ** alpha.

    \b
    Schemes:
      field:KEY      a stored field of scores, none negative
      file:PATH.npy  the same from outside: one score a row
      rank:KEY       1 / rank of a field, or of rank:file:PATH.npy
      uniform        all alike
      reward         the step's reward, scaled to [0, 1]
      return         the episode's return, scaled to [0, 1]
      rw             exp(scaled return / temperature)
      aw             rw, less a linear fit on the first observation (see -k)
      top            the episodes with the best returns

    \b
    Example:
      rlstats index build hopper.hdf5 -o hopper.index --by rw --numbering d4rl
      rlstats index build a/ b/ -o ab.index --by uniform --dataset-weights 1,1
    """
    from rlstats.index.build import build_index

    with progress_display() as progress:
        index = build_index(progress=progress, **arguments)
    with index:
        if console.state.speaks and (as_json or not console.state.quiet):
            _report(index.summary(), as_json, heading=f"Wrote {arguments['output']}")


@command.command(cls=SectionedCommand, short_help="Show how uneven the priorities are.")
@_index
@click.option("--beta", type=float, metavar="B", help="Give the range of weights at this exponent.")
@_dataset
@options.as_json
def show(index: str, as_json: bool, **settings: Any) -> None:
    """Check a whole index, and show its effective sample size, weights and heaviest episodes.

    \b
    Example:
      rlstats index show hopper.index
    """
    from rlstats.index.priority_index import PriorityIndex

    with PriorityIndex.open(index, **settings) as opened:
        _report(opened.summary(), as_json, heading=index)


@command.command(cls=SectionedCommand, short_help="Draw rows, with importance weights.")
@_index
@click.option("-n", type=int, required=True, metavar="N", help="The number of draws.")
@click.option(
    "--seed", type=int, metavar="S", help="Fixes the draws. [default: a new one, which is reported]"
)
@click.option(
    "--beta",
    type=float,
    metavar="B",
    help="The exponent of the weights. [default: 0.4; 0 for return, rw, aw, top and dataset weights]",
)
@click.option(
    "--correction",
    type=click.Choice(["global", "batch", "none"]),
    default="global",
    help="Scale weights by the largest of all rows or of these draws, or make them 1. [default: global]",
)
@options.output("The file to write: rows, episodes, steps and weights.", "DRAWS.npz")
@_dataset
@options.quiet
@options.as_json
def sample(index: str, seed: int | None, as_json: bool, **arguments: Any) -> None:
    """Draw N rows with replacement: one from each of N equal slices of the probability, in random order.

    \b
    Example:
      rlstats index sample hopper.index -n 256 --seed 0 -o draws.npz
    """
    from rlstats.index.array_files import write_draws

    seed = secrets.randbits(32) if seed is None else seed
    draws = write_draws(index, seed=seed, **arguments)
    count, weights = len(draws.rows), [float(draws.weights.min()), float(draws.weights.max())]
    _say(
        f"Wrote {arguments['output']}: {count:,} draws with seed {seed}, weights {_span(weights)}",
        {"output": arguments["output"], "draws": count, "seed": seed, "weight_range": weights},
        as_json,
    )


@command.command(cls=SectionedCommand, short_help="Change the priorities of some rows.")
@_index
@click.option("--rows", required=True, type=options.PATH, metavar="ROWS.npy", help="Row numbers.")
@click.option(
    "--priorities",
    required=True,
    type=options.PATH,
    metavar="PRIORITIES.npy",
    help="One for each row, such as absolute TD errors. The index's epsilon is added.",
)
@_dataset
@options.quiet
@options.as_json
def update(index: str, as_json: bool, **arguments: Any) -> None:
    """Change priorities: all of them or, if anything fails, none. Of a repeated row the last counts.

    \b
    Example:
      rlstats index update hopper.index --rows rows.npy --priorities errors.npy
    """
    from rlstats.index.array_files import update_from_files

    count = update_from_files(index, **arguments)
    _say(f"Updated {index}: {count:,} priorities", {"index": index, "updates": count}, as_json)


@command.command(cls=SectionedCommand, short_help="Write every row's probability as a plain array.")
@_index
@options.output("The file to write: float64, summing to 1.", "PROBABILITIES.npy")
@_dataset
@options.quiet
@options.as_json
def weights(index: str, as_json: bool, **arguments: Any) -> None:
    """Write the chance of each row, for np.random.choice or a weighted sampler of your own.

    \b
    Example:
      rlstats index weights hopper.index -o probabilities.npy
    """
    from rlstats.index.array_files import write_probabilities

    rows, output = write_probabilities(index, **arguments), arguments["output"]
    _say(f"Wrote {output}: the probabilities of {rows:,} rows", {"output": output, "rows": rows}, as_json)


def _say(sentence: str, result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        console.echo_json(result)
    elif not console.state.quiet:
        console.echo(console.printable(sentence))


def _span(extremes: list[float] | None) -> str:
    if extremes is None:
        return "none"
    low, high = extremes
    return f"all {low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"


def _report(summary: dict[str, Any], as_json: bool, heading: str) -> None:
    if as_json:
        console.echo_json(summary)
        return
    rows, effective, scheme = summary["rows"], summary["effective_sample_size"], dict(summary["scheme"])
    settings = [scheme.pop("by"), f"alpha {summary['alpha']:g}"]
    settings += [f"{name.replace('_', ' ')} {value}" for name, value in scheme.items() if value]
    correction = f"at beta {summary['beta']:g}" if summary["beta"] else "(correction is off)"
    facts = {
        "scheme": ", ".join(settings),
        "numbering": summary["reading"].get("numbering"),
        "effective sample size": f"{effective:,.1f} ({effective / rows:.1%} of the rows)",
        "never drawn": f"{rows - summary['drawable_rows']:,} rows ({summary['undrawable_share']:.1%})",
        "probabilities": _span(summary["probability_range"]),
        "importance weights": f"{_span(summary['weight_range'])} {correction}",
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
