"""The commands of `rlstats index`."""

from __future__ import annotations

import functools
import secrets
from typing import Any

import click

import rlstats
from rlstats import arguments
from rlstats_cli import console, mistakes, reports
from rlstats_cli.options import DATASETS, PATH, QUIET, SCHEMES, command, complete, output, path_option
from rlstats_cli.progress import with_progress

_EXISTING_INDEX = (
    click.Argument(["index"], type=PATH),
    path_option(
        "--dataset",
        "DATASET",
        "Stop unless the index was built from this dataset. Can be repeated.",
        multiple=True,
        callback=lambda context, parameter, paths: paths or None,
    ),
    arguments.AnonymousKeyword,
)


@command(
    DATASETS,
    output("INDEX", "The index folder to write."),
    click.Option(
        ["--by"],
        shell_complete=functools.partial(complete, SCHEMES),
        required=True,
        metavar="SCHEME",
        help="One of the schemes above.",
    ),
    QUIET,
    arguments.IndexKeywords,
)
def build(**options: Any) -> None:
    """Give every step of a dataset a priority.

    In the index, a row's chance follows (priority + epsilon) ** alpha.

    \b
    Schemes:
      field:KEY      a stored field of scores, none negative
      file:PATH.npy  scores from a file, one for each step
      rank:KEY       1 / rank of a field, or of rank:file:PATH.npy
      uniform        all alike
      reward         the step's reward, scaled to [0, 1]
      return         the episode's return, scaled to [0, 1]
      rw             exp(scaled return / temperature)
      aw             as rw, by how much a return beats what its start predicts
      top            the episodes with the best returns

    \b
    Example:
      rlstats index build hopper.hdf5 -o hopper.index --by rw --numbering d4rl
      rlstats index build a/ b/ -o ab.index --by uniform --dataset-weights 1,1
    """
    with with_progress(rlstats.build_index, **options) as built:
        if console.state.speaks and (console.state.as_json or not console.state.quiet):
            console.result(
                built.summary(), lambda one: reports.print_index(one, f"Wrote {options['output']}")
            )


@command(
    *_EXISTING_INDEX,
    click.Option(["--beta"], type=float, metavar="B", help="Give the range of weights at this exponent."),
)
def show(index: str, **options: Any) -> None:
    """Show how uneven the priorities are.

    This checks the whole index, and shows its effective sample size, weights and heaviest episodes.

    \b
    Example:
      rlstats index show hopper.index
    """
    with rlstats.PriorityIndex.open(index, **options) as opened:
        console.result(opened.summary(), lambda summary: reports.print_index(summary, index))


@command(
    *_EXISTING_INDEX,
    click.Option(["-n"], type=int, required=True, metavar="N", help="The number of draws."),
    output("DRAWS.npz", "The file to write: rows, episodes, steps and weights."),
    click.Option(
        ["--seed"], type=int, metavar="S", help="Fixes the draws. By default a new one is reported."
    ),
    click.Option(
        ["--beta"],
        type=float,
        metavar="B",
        help="The weights' exponent. By default 0.4, but 0 for return, rw, aw, top and dataset weights.",
    ),
    click.Option(
        ["--correction"],
        type=click.Choice(["global", "batch", "none"]),
        default="global",
        help="Scale weights by the largest of all rows or of these draws, or make them 1. [default: global]",
    ),
    QUIET,
    arguments.ForceKeyword,
)
def sample(index: str, seed: int | None, **options: Any) -> None:
    """Draw rows, with importance weights.

    Rows may repeat. One is drawn from each of N equal slices of the probability, in random order.

    \b
    Example:
      rlstats index sample hopper.index -n 256 --seed 0 -o draws.npz
    """
    from rlstats.index.array_files import write_draws

    seed = secrets.randbits(32) if seed is None else seed
    draws, file = write_draws(index, seed=seed, **options), options["output"]
    count, weights = len(draws.rows), [float(draws.weights.min()), float(draws.weights.max())]
    console.result(
        {"output": file, "draws": count, "seed": seed, "weight_range": weights},
        f"Wrote {file}: {count:,} draws with seed {seed}, weights {reports.span(weights)}",
    )


@command(
    *_EXISTING_INDEX,
    path_option("--rows", "ROWS.npy", "Row numbers.", required=True),
    path_option(
        "--priorities",
        "PRIORITIES.npy",
        "One for each row, such as absolute TD errors. The index's epsilon is added.",
        required=True,
    ),
    QUIET,
)
def update(index: str, **options: Any) -> None:
    """Change the priorities of some rows.

    All of them change or, if anything fails, none. A row that is listed twice gets its last priority.

    \b
    Example:
      rlstats index update hopper.index --rows rows.npy --priorities errors.npy
    """
    from rlstats.index.array_files import update_from_files

    count = update_from_files(index, **options)
    console.result({"index": index, "updates": count}, f"Updated {index}: {count:,} priorities")


@command(
    *_EXISTING_INDEX,
    output("PROBABILITIES.npy", "The file to write: float64, summing to 1."),
    QUIET,
    arguments.ForceKeyword,
)
def weights(index: str, **options: Any) -> None:
    """Write every row's probability as a plain array.

    It is for np.random.choice or a weighted sampler of your own.

    \b
    Example:
      rlstats index weights hopper.index -o probabilities.npy
    """
    from rlstats.index.array_files import write_probabilities

    rows, file = write_probabilities(index, **options), options["output"]
    console.result({"output": file, "rows": rows}, f"Wrote {file}: the probabilities of {rows:,} rows")


@click.group(cls=mistakes.Group, commands=[build, show, sample, update, weights])
def index() -> None:
    """Build and use an index for prioritized sampling.

    \b
    Example:
      rlstats index build hopper.hdf5 -o hopper.index --by return
      rlstats index sample hopper.index -n 256 --seed 0 -o draws.npz
    """
