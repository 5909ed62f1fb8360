"""Staging for a job of several ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from rlstats.errors import io_errors
from rlstats.files.staging import Stage
from rlstats.parallel.job import Job
from rlstats.storage.guard import GuardedOutput


@contextlib.contextmanager
def staged_together(job: Job, target: GuardedOutput, **options: Any) -> Iterator[Stage]:
    """Stage an output on the root and give the stage to all ranks.

    Publish it when all have left the block.
    """
    with contextlib.ExitStack() as stack:
        stage = job.team.on_root(lambda: stack.enter_context(target.staged(**options)))
        with job.team.guard(), io_errors(f"write {target.path}"):
            yield stage
