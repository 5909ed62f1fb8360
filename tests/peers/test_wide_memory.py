"""Here because it is slow."""

import numpy as np

from benchmarks.harness import measure, rlstats
from builders import write_hdf5

COLUMNS = 400_000


def test_very_wide_rows_take_the_memory_that_the_docs_state(tmp_path):
    path = write_hdf5(
        tmp_path / "x.h5", {"observations": np.random.default_rng(0).standard_normal((64, COLUMNS), "f4")}
    )
    small = ["--memory", "64MiB", "--force", "-o"]
    commands = {
        200: rlstats("fit", path, *small, tmp_path / "s.json"),
        350: rlstats("apply", path, "--stats", tmp_path / "s.json", *small, tmp_path / "copy.h5"),
    }
    for bytes_a_column, command in commands.items():
        limit = 100 + 67 + bytes_a_column * COLUMNS / 1e6
        # The first run may have to compile, which takes more.
        assert measure(command).peak_mb < limit or measure(command).peak_mb < limit
