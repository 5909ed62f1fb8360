"""Work for child processes, which have to be able to import it."""

import os
import time
from pathlib import Path


def work_with_a_child(folder, parent, failing, item):
    """The parent finishes nothing before a child has begun, so both take part whatever their speed."""
    if os.getpid() != parent:
        Path(folder, "begun").touch()
    while not Path(folder, "begun").exists():
        time.sleep(0.01)
    if item in failing:
        raise ValueError(item)
    return item, os.getpid()
