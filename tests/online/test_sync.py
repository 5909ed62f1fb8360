import sys
from pathlib import Path

import pytest

from support import BIN, run


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_count_every_row_once(ranks):
    result = run([BIN / "mpiexec", "-n", ranks, sys.executable, Path(__file__).with_name("sync_ranks.py")])
    assert result.stdout.strip() == f"agreed on {ranks} ranks"
