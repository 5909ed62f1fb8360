import functools
import os

import pytest

from parallel.child_work import work_with_a_child
from rlstats.parallel.job import map_in_processes


def test_results_come_in_order_whoever_made_them(tmp_path):
    work = functools.partial(work_with_a_child, tmp_path, os.getpid(), ())
    items, makers = zip(*map_in_processes(work, range(700), 2, lambda: None), strict=True)
    assert items == tuple(range(700))
    assert set(makers) - {os.getpid()}


def test_the_earliest_error_is_raised_whoever_met_it(tmp_path):
    work = functools.partial(work_with_a_child, tmp_path, os.getpid(), range(1, 9))
    with pytest.raises(ValueError, match=r"^1$"):
        map_in_processes(work, range(9), 2, lambda: None)
