"""MPICH over TCP between two hosts, which are network namespaces joined by a virtual wire."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from pacing import stalled_command, wait_until
from pipelines.apply.copies import read_all
from support import BIN, PATIENCE, command_line, run

ADDRESSES = ("192.0.2.1", "192.0.2.2")
OVER_TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "wire"}
# It stands in for ssh: enter the namespace that has the address, and take that for the host's name.
ENTER = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
[ "$host" = {first_address} ] && space={spaces[0]} || space={spaces[1]}
exec ip netns exec "$space" unshare --uts sh -c "hostname $host; $*"
"""


class Hosts:
    def __init__(self, spaces, folder):
        self.spaces, self._shell = spaces, folder / "enter"
        self._shell.write_text(ENTER.format(first_address=ADDRESSES[0], spaces=spaces))
        self._shell.chmod(0o755)

    def launch(self, words):
        """Return the command that runs `words` as one rank on each host."""
        launcher = [BIN / "mpiexec", "-launcher", "ssh", "-launcher-exec", self._shell, "-iface", "wire"]
        launcher += ["-hosts", ",".join(ADDRESSES), "-n", 2]
        return [str(word) for word in ("ip", "netns", "exec", self.spaces[0], *launcher, *words)]

    def set_link(self, state):
        run(["ip", "-n", self.spaces[1], "link", "set", "wire", state])
        for space in self.spaces if state == "up" else ():
            wait_until(lambda space=space: "state UP" in run(["ip", "-n", space, "link"]).stdout)
            run(["ip", "-n", space, "neighbour", "flush", "all"])

    def processes(self):
        listed = (run(["ip", "netns", "pids", space], status=None).stdout for space in self.spaces)
        return [int(pid) for pids in listed for pid in pids.split()]

    def has_ranks(self):
        """Return whether Python runs on either host."""
        for pid in self.processes():
            with contextlib.suppress(OSError):  # It has just ended.
                if os.path.samefile(f"/proc/{pid}/exe", sys.executable):
                    return True
        return False

    def sent_by_second(self):
        counter = "/sys/class/net/wire/statistics/tx_bytes"
        return int(run(["ip", "netns", "exec", self.spaces[1], "cat", counter]).stdout)


@pytest.fixture
def hosts(tmp_path_factory, monkeypatch):
    first, second = spaces = [f"rlstats-{os.getpid()}-{side}" for side in "ab"]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", first], capture_output=True).returncode
    ):
        pytest.skip("network namespaces cannot be made here: that takes root and iproute2")
    for name, value in OVER_TCP.items():
        monkeypatch.setenv(name, value)
    hosts = Hosts(spaces, tmp_path_factory.mktemp("hosts"))
    try:
        run(["ip", "netns", "add", second])
        run(["ip", "-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second])
        for address, space in zip(ADDRESSES, spaces, strict=True):
            run(["ip", "-n", space, "address", "add", f"{address}/24", "dev", "wire"])
            for device in ("wire", "lo"):
                run(["ip", "-n", space, "link", "set", device, "up"])
        hosts.set_link("up")
        yield hosts
    finally:
        # A launcher's helper on a host that was cut off may still wait for the other side.
        for pid in hosts.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for space in spaces:
            subprocess.run(["ip", "netns", "delete", space], capture_output=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds data of several blocks for each rank, and what one process makes of that."""
    folder = tmp_path_factory.mktemp("data")
    values = np.random.default_rng(0).normal(3, 2, (1_500_000, 4))
    write_hdf5(folder / "d.h5", {"observations": values})
    stats = rlstats.fit(folder / "d.h5", quantiles=[0.5], output=folder / "fit")
    rlstats.apply(folder / "d.h5", stats, folder / "apply")
    return folder


def arguments(command, folder, output):
    options = ["-q", 0.5] if command == "fit" else ["--stats", folder / "fit"]
    return [command, folder / "d.h5", *options, "-o", output]


def assert_as_in_one_process(command, folder, output):
    if command == "fit":
        assert output.read_text() == (folder / "fit").read_text()
    else:
        np.testing.assert_equal(read_all(output), read_all(folder / "apply"))
    assert os.listdir(output.parent) == [output.name]


@pytest.mark.parametrize("command", ["fit", "apply"])
def test_two_hosts_give_the_values_of_one(command, hosts, folder, tmp_path):
    run(hosts.launch(command_line(*arguments(command, folder, tmp_path / "out"))))
    assert_as_in_one_process(command, folder, tmp_path / "out")
    assert hosts.sent_by_second() > 2000


@pytest.mark.parametrize(
    ("command", "phase", "saved"), [("fit", "fit", "rank-*.checkpoint"), ("apply", "normalizing", "done-*")]
)
def test_a_cut_link_ends_the_job_on_both_hosts_and_it_resumes(
    command, phase, saved, hosts, folder, tmp_path, tmp_path_factory
):
    words = arguments(command, folder, tmp_path / "out")
    stalled = hosts.launch(["env", "RLSTATS_MPI_TIMEOUT=5", *stalled_command(phase, *words)])
    with open(log := tmp_path_factory.mktemp("log") / "stderr", "w") as file:
        job = subprocess.Popen(stalled, stdout=subprocess.DEVNULL, stderr=file)
    wait_until(lambda: job.poll() is not None or any(map(os.path.getsize, tmp_path.rglob(saved))))
    assert job.poll() is None and hosts.has_ranks(), log.read_text()
    hosts.set_link("down")
    assert job.wait(PATIENCE) != 0 and not (tmp_path / "out").exists()
    assert f"rank 1 on {ADDRESSES[1]} has been silent for 5 seconds" in log.read_text()
    wait_until(lambda: not hosts.has_ranks())
    hosts.set_link("up")
    assert "resuming: " in run(hosts.launch(command_line(*words, "--resume"))).stderr
    assert_as_in_one_process(command, folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("command", "absent", "instead"),
    [("fit", 1, "exec sleep 9999"), ("apply", 0, "exec sleep 9999"), ("fit", 1, "exit")],
)
def test_a_rank_that_never_arrives_ends_the_job(command, absent, instead, hosts, folder, tmp_path):
    words = command_line(*arguments(command, folder, tmp_path / "out"), "--resume")
    script = f'[ "$PMI_RANK" != {absent} ] || {instead}; exec "$@"'
    ended = run(
        hosts.launch(["sh", "-c", script, "-", *words]), env={"RLSTATS_MPI_TIMEOUT": "1"}, status=None
    )
    assert ended.returncode and ended.stderr.count("not all ranks have arrived after 1 seconds") == 1
    assert not os.listdir(tmp_path)
    wait_until(lambda: not hosts.has_ranks())
