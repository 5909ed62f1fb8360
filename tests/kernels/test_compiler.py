import sys

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.kernels import compiler, derived, moments
from support import SAMPLE_DATA, command_line, rlstats_command, run

# Prints the sum of 0 to 9, and whether numba had to be imported for it.
SCRIPT = """
import logging, sys
import numpy as np
logging.basicConfig(stream=sys.stdout, format="%(message).9s", level=logging.INFO)
from rlstats.kernels.derived import run_returns
total = np.empty(1)
run_returns(np.append(np.arange(10.0), np.zeros(10**6)), np.array([10]), 0.5, np.zeros(2), total)
print(total[0], "numba" in sys.modules)
"""


def test_numba_s_settings_neither_break_a_run_nor_spoil_later_ones(tmp_path):
    def outcome(**settings):
        return run([sys.executable, "-c", SCRIPT], env=settings | {"RLSTATS_CACHE_DIR": str(tmp_path)}).stdout

    assert outcome(NUMBA_OPT="0") == "compiling\n45.0 True\n"
    assert outcome(NUMBA_DISABLE_JIT="1") == "compiling\n45.0 True\n"
    assert outcome() == "45.0 False\n"


def test_plain_njit_takes_over_when_the_private_options_fail(tmp_path, monkeypatch, caplog):
    expected, state = np.zeros((2, 6, 1))
    updates = [(0, 3.0, 1e9, 1e-9, 2.0), (np.int32(0), np.float32(5), 0.1, 0.0, 7.0)]
    for update in updates:
        moments.absorb(expected, *update)
    monkeypatch.setenv("RLSTATS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_BARE", {"an_option_that_has_gone": True})
    fresh = compiler.Kernel(moments.absorb.python)
    fresh(state, *updates[0])
    fresh.bind(state)(*updates[1])
    assert state[0] == 8 and state.tobytes() == expected.tobytes()
    assert caplog.text.count("cannot be cached") == 1 and not list(tmp_path.iterdir())


def test_what_a_kernel_cannot_take():
    for wrong in (np.zeros((6, 4))[:, ::2], np.zeros((6, 1), ">f8"), np.zeros((6, 1), "f2")):
        with pytest.raises(TypeError, match="kernels"):
            moments.widen(wrong, 0, 0.0, 1.0)


def test_a_small_first_fit_compiles_nothing_and_has_the_same_bits(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).normal(size=(1203, 3))
    arrays = {"single": noise.astype("f4"), "far": noise + 1e12, "bytes": (noise * 99 % 256).astype("u1")}
    path = write_hdf5(tmp_path / "x.h5", arrays | {"rewards": noise[:, 0], "terminals": noise[:, 1] > 2})
    rlstats_command(
        "fit", path, "-o", tmp_path / "s.json", env={"RLSTATS_CACHE_DIR": str(tmp_path / "cache")}
    )
    assert not (tmp_path / "cache").exists()
    for loop in (moments.accumulate, moments.merge_states, derived.run_returns):
        monkeypatch.setattr(loop, "_interpreted_values", 0)
    assert (tmp_path / "s.json").read_text() == rlstats.fit(path).to_json()


@pytest.mark.parametrize("megabytes", [200, 290])
def test_running_out_of_memory_is_called_that(tmp_path, megabytes):
    fit = command_line("fit", SAMPLE_DATA / "pendulum.hdf5", "-o", tmp_path / "s.json")
    result = run(["sh", "-c", f'ulimit -v {megabytes}000; exec "$@"', "-", *fit], status=1)
    assert result.stderr.startswith("error: out of memory") and not list(tmp_path.iterdir())
