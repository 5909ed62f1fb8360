"""Work on threads fails as it would on one, and leaves no thread behind."""

import threading

import pytest

from memory_location import MemoryLocation
from rlstats.files.places import locate
from rlstats.files.threads import STOP, run_in_threads, thread_map, threads_for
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


@pytest.mark.parametrize(("items", "threads", "apart"), [(1, 2, False), (2, 1, False), (2, 2, True)])
def test_only_work_that_can_be_shared_goes_to_threads_which_never_hold_up_the_exit(items, threads, apart):
    here = threading.current_thread()
    found = thread_map(lambda item: (item, threading.current_thread()), range(items), threads)
    assert [(item, one is not here and one.daemon) for item, one in found] == [
        (n, apart) for n in range(items)
    ]


def test_only_remote_places_are_opened_on_several_threads():
    assert threads_for(locate("a")) == 1 < threads_for(locate("a"), MemoryLocation("b", {}))
