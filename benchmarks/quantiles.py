"""Five exact quantiles of 1 GB, against loading it and calling np.quantile, as whole commands."""

from __future__ import annotations

import json

import numpy as np

from benchmarks.datasets import WIDTH, rows_for, write_hdf5
from benchmarks.harness import (
    data_folder,
    in_turn,
    median,
    parse_arguments,
    peak_mb,
    python,
    ratio,
    report,
    rlstats,
    warm,
)


def main() -> None:
    arguments = parse_arguments(__doc__)
    with data_folder() as folder:
        path, output = (
            write_hdf5(folder / "x.h5", (rows_for(1e9 * arguments.scale), WIDTH)),
            folder / "stats.json",
        )
        ours = rlstats("fit", path, "--quantiles", "-o", output, "--force")
        in_turn({"compile": ours}, 1)
        runs = in_turn(
            {"rlstats": ours, "numpy": python("peers", "numpy_quantiles", path)},
            arguments.rounds,
            lambda _: warm(path),
        )
        found = json.loads(output.read_text())["fields"]["observations"]["quantiles"]
    np.testing.assert_allclose(
        list(found.values()), runs["numpy"][0].report["quantiles"], rtol=1e-6, atol=1e-6
    )
    figures = {"whole_s": median(runs["rlstats"]), "whole_ratio": ratio(runs["numpy"], runs["rlstats"])}
    report(
        {"case": "quantiles"}
        | figures
        | {"peak_mb": peak_mb(runs["rlstats"]), "peer_peak_mb": peak_mb(runs["numpy"])}
    )


if __name__ == "__main__":
    main()
