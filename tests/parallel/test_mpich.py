import os
import shutil
import subprocess
import sys

import pytest

import rlstats
from pacing import wait_until
from parallel.mpi_cases import *  # noqa: F403
from rlstats.parallel.launch import detect
from support import BIN, SAMPLE_DATA, command_line, rlstats_command, run


@pytest.mark.parametrize(
    ("environment", "size"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "1", "SLURM_STEP_NUM_TASKS": "1"}, 4),
        ({"PMI_SIZE": "3", "PMI_RANK": "1"}, 3),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "1"}, 8),
        ({"PMIX_RANK": "1"}, None),
    ],
)
def test_launchers(environment, size):
    assert detect(environment)[1:] == (1, size)


def test_a_batch_script_is_no_launch():
    assert detect({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None


def test_the_child_of_a_rank_is_no_rank():
    assert detect({"PMI_SIZE": "3", "PMI_RANK": "1", "PMI_FD": "999"}) is None


def test_an_interactive_slurm_shell_runs_alone(tmp_path):
    shell = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}
    result = rlstats_command("fit", SAMPLE_DATA / "pendulum.hdf5", "-o", tmp_path / "s.json", env=shell)
    assert "Wrote" in result.stdout and "rank" not in result.stderr


def test_a_rank_that_waits_for_the_others_says_so(tmp_path):
    fit = "from rlstats_cli import main; main.launch._REMINDER_SECONDS = 0.1; main.main()"
    late = '[ $PMI_RANK = 0 ] || until [ -s said ]; do sleep 0.1; done; "$@" 2>> said'
    words = [sys.executable, "-c", fit, "inspect", SAMPLE_DATA / "pendulum.hdf5"]
    run([BIN / "mpiexec", "-n", 2, "sh", "-c", late, "-", *words], cwd=tmp_path)
    assert "still waiting for the other ranks" in (tmp_path / "said").read_text()


def test_a_missing_mpi4py_gives_the_install_line(tmp_path):
    script = "import sys; sys.modules['mpi4py'] = None; from rlstats_cli.main import main; main()"
    words = [BIN / "mpiexec", "-n", 2, sys.executable, "-c", script, "inspect", SAMPLE_DATA / "pendulum.hdf5"]
    assert run(words, status=1).stderr.count("pip install mpi4py") == 1


@pytest.fixture
def two_hosts():
    names = [f"rlstats-{os.getpid()}-{side}" for side in "ab"]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode
    ):
        pytest.skip("network namespaces cannot be made here: that takes root and iproute2")
    try:
        run(["ip", "netns", "add", names[1]])
        run(["ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1]])
        for number, name in enumerate(names, 1):
            run(["ip", "-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "wire"])
            for device in ("wire", "lo"):
                run(["ip", "-n", name, "link", "set", device, "up"])
        wait_until(lambda: all("state UP" in run(["ip", "-n", name, "link"]).stdout for name in names))
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_across_two_hosts(two_hosts, tmp_path):
    # It stands in for ssh: enter the namespace that has the address, and take that for the host's name.
    shell = tmp_path / "enter"
    shell.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nhost=$1; shift\n'
        f'[ "$host" = 192.0.2.1 ] && space={two_hosts[0]} || space={two_hosts[1]}\n'
        'exec ip netns exec "$space" unshare --uts sh -c "hostname $host; $*"\n'
    )
    shell.chmod(0o755)
    launcher = [BIN / "mpiexec", "-launcher", "ssh", "-launcher-exec", shell, "-iface", "wire"]
    launcher += ["-hosts", "192.0.2.1,192.0.2.2", "-n", 2]
    words = command_line("fit", SAMPLE_DATA / "pendulum.hdf5", "--quantiles", "-o", tmp_path / "s.json")
    over_tcp = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "wire"}
    run(["ip", "netns", "exec", two_hosts[0], *launcher, *words], env=over_tcp)
    assert (tmp_path / "s.json").read_text() == rlstats.fit(
        SAMPLE_DATA / "pendulum.hdf5", quantiles=True
    ).to_json()
    sent = run(["ip", "netns", "exec", two_hosts[1], "cat", "/sys/class/net/wire/statistics/tx_bytes"]).stdout
    assert int(sent) > 30_000  # The second rank's share of the values went over the wire.
