"""Conditions in place of clocks, so that a test does the same on an idle machine and on a loaded one."""

import itertools
import os
import subprocess
import sys
import time

from rlstats.files.threads import STOP
from rlstats.parallel.job import Job
from support import MPI_ENVIRONMENT, PATIENCE, ROOT


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_with_a_checkpoint_after_each_item(job, phase, costs, work, tick=None, **options):
    """In place of `Job.run`, whose ticks come by the clock."""
    for item in range(len(costs)):
        work(item)
        if tick:
            tick()


def stall(stalled_phase):
    """Have this process do one item of the phase, and then stay in the next until it is stopped."""
    begun, run = itertools.count(), Job.run

    def stalling_run(job, phase, costs, work, **options):
        def stalling_work(item):
            if phase == stalled_phase and next(begun):
                STOP.get().wait()
            work(item)

        run(job, phase, costs, stalling_work, **options)

    Job.run = stalling_run


def stalled_command(phase, *arguments):
    """The real command, which saves its work at every chance and never ends by itself."""
    script = f"""if True:
        import os, sys
        sys.path.append({str(ROOT / "tests")!r})
        import pacing, rlstats.copying.steps, rlstats_cli.main
        os.environ["RLSTATS_CHECKPOINT_SECONDS"], rlstats.copying.steps.CHECKPOINT_SECONDS = "0", 0
        pacing.stall({phase!r})
        rlstats_cli.main.main()
    """
    return [sys.executable, "-c", script, *map(str, arguments), "--resume", "--workers", "1"]


def signal_after_progress(words, saved, number, victim=lambda process: process.pid):
    """Start a stalled command, signal it once `saved()` has changed, and give its exit status."""
    before, output = saved(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, words)), env=os.environ | MPI_ENVIRONMENT, **output) as process:
        try:
            wait_until(lambda: saved() != before or process.poll() is not None)
            assert process.returncode is None, process.stderr.read()
            os.kill(victim(process), number)
            assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
        finally:
            process.kill()
    return process.returncode
