"""A real Slurm of one node, on loopback, with its state in a temporary folder."""

import getpass
import os
import shutil
import socket
import subprocess

import pytest

from pacing import wait_until
from support import PATIENCE

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MessageTimeout=60
KillWait=3
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    daemons = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("slurmctld", "slurmd")]
    if not all(daemons) or not shutil.which("srun") or os.getuid():
        pytest.skip("this takes root, and Debian's slurmctld, slurmd and slurm-client")
    host = socket.gethostname().partition(".")[0]
    # The daemons take orders from anyone, and srun listens on every interface.
    if host != "localhost":
        pytest.skip("run `make test-cluster`, which makes a network that has only loopback")
    folder = tmp_path_factory.mktemp("slurm")
    for name in ("state", "spool"):
        (folder / name).mkdir()
    text = CONFIGURATION.format(host=host, user=getpass.getuser(), folder=folder)
    (folder / "slurm.conf").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        running = [subprocess.Popen([daemon, "-D"], **quiet) for daemon in daemons]
        try:
            wait_until(lambda: b"idle" in subprocess.run(["sinfo", "-ho%T"], capture_output=True).stdout)
            yield
        finally:
            subprocess.run(["scancel", "--signal=KILL", "--full", "--me"], **quiet)
            for daemon in running:
                daemon.terminate()
                daemon.wait(PATIENCE)
