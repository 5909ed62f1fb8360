"""Work on threads fails as it would on one, and leaves no thread behind."""

import threading

import pytest

from rlstats.files.threads import STOP, run_in_threads
from support import PATIENCE


def test_the_error_of_the_earliest_item_is_raised_and_no_further_item_begins():
    begun, second_has_failed = [], threading.Event()

    def work(item):
        begun.append(item)
        if item == 0:
            second_has_failed.wait(PATIENCE)
        raise ValueError(item)

    with pytest.raises(ValueError, match=r"^0$"):
        run_in_threads(work, 9, 2, lambda: len(begun) == 2 and second_has_failed.set())
    assert sorted(begun) == [0, 1]


def test_an_interrupted_caller_stops_its_workers_and_waits_for_them():
    begun, stopped = [], []

    def work(item):
        begun.append(item)
        stopped.append(STOP.get().wait(PATIENCE))

    def interrupt():
        if len(begun) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_in_threads(work, 9, 2, interrupt)
    assert stopped == [True, True]
