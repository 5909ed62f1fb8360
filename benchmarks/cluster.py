"""Two MPI ranks against one, and the plan for a synthetic 10 TB in 100,000 files on 1,024 ranks."""

from __future__ import annotations

import json
import math
import pickle
import resource
import sys

import numpy as np

from benchmarks import harness
from benchmarks.datasets import WIDTH, rows_for, write_hdf5
from benchmarks.harness import (
    BIN,
    data_folder,
    in_turn,
    median,
    parse_arguments,
    python,
    ratio,
    report,
    timed,
    warm,
)

RANKS = 1024
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
}


def scan_on_this_rank(path: str) -> None:
    from mpi4py import MPI

    import rlstats.pipelines.fit
    import rlstats.storage.hdf5.store

    MPI.COMM_WORLD.Barrier()
    seconds, stats = timed(lambda: rlstats.fit(path, workers=1, comm=MPI.COMM_WORLD))
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps({"seconds": seconds, "stats": stats.to_json()}))


def two_ranks(scale: float, rounds: int) -> None:
    with data_folder() as folder:
        path = write_hdf5(folder / "x.h5", (rows_for(2e9 * scale), WIDTH), compression="gzip")
        commands = {str(n): [BIN / "mpiexec", "-n", n, *python("cluster", "rank", path)] for n in (1, 2)}
        harness.measure(commands["1"], OPEN_MPI)
        runs = in_turn(commands, rounds, lambda _: warm(path), OPEN_MPI)
    assert runs["1"][0].report["stats"] == runs["2"][0].report["stats"]
    scan = lambda run: run.report["seconds"]  # noqa: E731
    report(
        {
            "case": "two ranks",
            "one_rank_s": median(runs["1"], scan),
            "scan_ratio": ratio(runs["1"], runs["2"], scan),
        }
    )


def synthetic_surveys(files: int) -> list:
    """What opening the files would have found: one episode each, of very unequal lengths, in gzip chunks."""
    from rlstats.datasets.dataset import Source
    from rlstats.describe.listing import ListedPart, StoreListing
    from rlstats.files.fingerprints import Fingerprint
    from rlstats.files.location import LocalPath
    from rlstats.storage.base import Array, Spec

    widths = {"action": 14, "observations/qpos": 376, "observations/qvel": 14}
    sizes = np.random.default_rng(0).lognormal(0, 1.2, files)
    lengths = np.maximum(sizes / sizes.sum() * files * 1e8 / (4 * sum(widths.values())), 1).astype(int)
    listings = []
    for number, steps in enumerate(lengths.tolist()):
        specs = {
            name: Spec((steps, w), np.dtype("f4"), (min(steps, 4096), w), "gzip")
            for name, w in widths.items()
        }
        part = ListedPart("", tuple(widths), tuple(Array(*pair) for pair in specs.items()), steps)
        mark = Fingerprint(steps, f"{number:032x}", True, f"{number:012x}:{number:012x}")
        listings.append(
            StoreListing(
                Source(LocalPath(f"/data/episode_{number}.hdf5"), 0, "hdf5", "hdf5", "act", mark), [part], []
            )
        )
    return listings


def plan_for_a_cluster(scale: float) -> None:
    from rlstats.datasets.description import Description
    from rlstats.describe.listing import ListingOptions
    from rlstats.describe.opening import assemble, collector_paused
    from rlstats.files.location import LocalPath
    from rlstats.parallel.folds import BlockOrder
    from rlstats.parallel.job import Job
    from rlstats.parallel.tree import MergeTree
    from rlstats.scan.options import FitOptions
    from rlstats.scan.plan import plan_work
    from rlstats.stats.moments import Moments

    broadcast = pickle.dumps(synthetic_surveys(max(2, int(100_000 * scale))))

    def make_plan() -> tuple[list, BlockOrder]:
        with collector_paused():
            dataset = assemble([LocalPath("/data")], pickle.loads(broadcast), ListingOptions(Description()))
        return (sums := plan_work(dataset, None, FitOptions(), Job()).sums), BlockOrder.of(
            [one.fold for one in sums]
        )

    seconds, (sums, plan) = timed(make_plan)
    peak, loads, gathered = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, [], 0
    for rank in range(RANKS):
        share = plan.shard(rank, RANKS)
        loads.append(int(share.costs.sum()))
        for owner, one in enumerate(sums):
            tree = MergeTree(len(one.costs), lambda left, right: left)
            for block in share.blocks_of(owner).tolist():
                tree.add(block, None)
            gathered += len(
                pickle.dumps({key: Moments(math.prod(one.recipe["shape"])) for key in tree.roots})
            )
    figures = {
        "terabytes": sum(loads) / 1e12,
        "blocks": len(plan.costs),
        "planning_s": seconds,
        "peak_mb": peak,
    }
    figures |= {"imbalance_percent": 100 * (max(loads) / np.mean(loads) - 1)}
    report({"case": "plan"} | figures | {"listing_mb": len(broadcast) / 1e6, "gathered_mb": gathered / 1e6})


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        scan_on_this_rank(sys.argv[2])
    else:
        arguments = parse_arguments(__doc__)
        plan_for_a_cluster(arguments.scale)
        two_ranks(arguments.scale, arguments.rounds)
