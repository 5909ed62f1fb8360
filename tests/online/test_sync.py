import sys
from pathlib import Path

from support import BIN, run


def test_ranks_count_every_row_once():
    result = run([BIN / "mpiexec", "-n", 3, sys.executable, Path(__file__).with_name("sync_ranks.py")])
    assert result.stdout.strip() == "agreed on 3 ranks"
