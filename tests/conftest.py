import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

PUBLIC_DATA = Path(os.environ.get("RLSTATS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_configure(config):
    # Or NumPy's BLAS starts a spinning thread for each core, in every process that a test starts.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if not hasattr(config, "workerinput"):  # The workers of xdist inherit it.
        _use_a_temporary_cache(config)


def _use_a_temporary_cache(config):
    """Keep all tests and their processes out of the user's cache. Only the compiled kernels stay in that."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rlstats")
    kept = Path(os.environ.get("RLSTATS_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR") or usual).absolute()
    own = Path(tempfile.mkdtemp(prefix="rlstats-tests-"))
    for kernel in kept.glob("*.kernel"):
        (own / kernel.name).symlink_to(kernel)
    os.environ["RLSTATS_CACHE_DIR"] = str(own)

    def keep_new_kernels():
        with contextlib.suppress(OSError):  # The home folder may be read-only.
            kept.mkdir(parents=True, exist_ok=True)
            for kernel in own.glob("*.kernel"):
                if not kernel.is_symlink():
                    shutil.move(kernel, kept / kernel.name)
        shutil.rmtree(own, ignore_errors=True)

    config.add_cleanup(keep_new_kernels)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Count a skipped test as a failure.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped((yield), collector.config)


def _failed_if_skipped(report, config):
    # Public data is not part of the project, so its absence is no fault in any tier.
    if report.skipped and config.getoption("--no-skips") and "RLSTATS_TEST_DATA" not in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def public_data():
    """Real files from other projects, in `datasets/` and `formats/`."""
    if not PUBLIC_DATA.is_dir():
        pytest.skip("the public datasets are absent: point RLSTATS_TEST_DATA at them")
    return PUBLIC_DATA


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    """Moves the decoded tables and the evidence. RLSTATS_CACHE_DIR would have the kernels compiled again."""
    home = tmp_path / "cache" / "decoded"
    monkeypatch.setattr("rlstats.loader.cache.cache_home", lambda: home)
    monkeypatch.setattr("rlstats.describe.evidence.cache_folder", lambda purpose: home.with_name(purpose))
    return home
