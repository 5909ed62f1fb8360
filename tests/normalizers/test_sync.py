import subprocess
import sys
from pathlib import Path

import pytest

MPIEXEC = Path(sys.executable).with_name("mpiexec")


@pytest.mark.skipif(not MPIEXEC.exists(), reason="this environment has no mpiexec")
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_count_every_row_once(ranks):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, Path(__file__).with_name("sync_ranks.py")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert result.stdout.strip() == f"agreed on {ranks} ranks", result.stderr
