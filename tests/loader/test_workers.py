"""How workers agree on their batches. tests/peers has the same under a real DataLoader."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from index.support import fork, make_index, probabilities, wait, write_d4rl
from loader.naive import rows_of
from rlstats import Loader, PriorityIndex, RlstatsError
from rlstats.loader.workers import Ledger, WorkerPlace

PAIR = [SimpleNamespace(id=number, num_workers=2, seed=number + 1) for number in range(2)]


def test_the_first_worker_of_a_pass_takes_the_upcoming_position_for_its_team():
    ledger = Ledger((3, 2))
    assert ledger.latest() is None and not ledger.knows("a")
    assert wait(fork(lambda: ledger.join("a", 1) != (3, 2))) == 0
    assert (ledger.upcoming(), ledger.join("a", 1), ledger.latest()) == ((4, 0), (3, 2), ("a", (3, 2)))
    assert [ledger.join(*one) for one in (("b", 1), ("a", 2), ("a", 2))] == [(4, 0), (5, 0), (5, 0)]
    stated = [(1, 4), (1, 2), (1, 5), None]
    assert [ledger.join("a", 2, start) for start in stated] == [(1, 4), (1, 4), (1, 5), (1, 5)]
    assert ledger.upcoming() == (2, 0)
    ledger.restart((9, 1))
    assert ledger.join("a", 2, (1, 5)) == (1, 5)
    assert (ledger.upcoming(), ledger.latest(), ledger.knows("b")) == ((9, 1), None, True)
    for team in range(40):
        ledger.join(str(team), 1)
    assert ledger.knows("39") and ledger.knows("20") and not ledger.knows("a")


def test_workers_take_turns_and_resume_from_their_own_states():
    def team(name):
        return [WorkerPlace(ledger, name) for _ in PAIR]

    def passes(places):
        return [list(place.begin(worker, 6)) for place, worker in zip(places, PAIR, strict=True)]

    ledger = Ledger((0, 1))
    places = team("first")
    assert places[0].state() == {"epoch": 0, "batch": 1, "first": 1}
    assert next(places[0].begin(PAIR[0], 6)) == (0, 1) and places[0].state()["batch"] == 3
    loop = places[1].begin(PAIR[1], 6)
    assert (next(loop), next(loop), places[1].state()["batch"]) == ((0, 2), (0, 4), 5)
    states = [place.state() for place in places]
    assert passes(places) == [[(1, 0), (1, 2), (1, 4)], [(1, 1), (1, 3), (1, 5)]]
    for place, state in zip(places := team("resumed"), states, strict=True):
        place.move((state["epoch"], state["batch"]), state["first"])
        place.set_epoch(0)
        assert place.state() == state
    assert passes(places) == [[(0, 3), (0, 5)], []]
    for chosen, epoch in ((None, 1), (7, 7), (7, 7), (None, 8), (9, 9), (None, 10)):
        for place in places if chosen else ():
            place.set_epoch(chosen)
        assert [own[0] for own in passes(places)] == [(epoch, 0), (epoch, 1)]
    # One worker's state may be of the epoch before.
    for place, position in zip(places := team("uneven"), [(2, 2), (1, 6)], strict=True):
        place.move(position, 0)
    assert passes(places) == [[(2, 2), (2, 4)], [(2, 1), (2, 3), (2, 5)]]


def test_the_main_process_knows_how_far_the_loop_over_its_workers_has_come(caplog):
    def start(dataset, iterator=None):
        """Do what a DataLoader's fork does."""
        main._prepare_for_workers(iterator := {"_dataset": dataset, "_num_yielded": 0})
        for copy, worker in zip(copies, PAIR, strict=True):
            vars(copy).update(_ledger=main._ledger, _team=main._team, _place=None, _worker=lambda w=worker: w)
        return iterator

    def place(loader=None):
        return [(loader or main).state_dict()[key] for key in ("epoch", "batch")]

    write_d4rl("data.h5", [10])
    alone, main, *copies = (Loader("data.h5", 2, "actions") for _ in range(4))
    epochs = [rows_of(alone) for _ in range(4)]
    start("a dataset that wraps the loader")
    assert rows_of(copies[0]) == epochs[0][::2] and place() == [1, 0] and "next epoch" in caplog.text
    main.load_state_dict(main.state_dict() | {"epoch": 0, "batch": 1})
    caplog.clear()
    iterator = start(main)
    assert place() == [0, 1] and [rows_of(copy) for copy in copies] == [epochs[0][1::2], epochs[0][2::2]]
    for iterator["_num_yielded"], expected in ((0, [0, 1]), (3, [0, 4]), (4, [1, 0])):
        assert place() == expected
    assert rows_of([copies[0].sample(9)]) != rows_of([copies[1].sample(9)])
    start(main)
    assert place() == [1, 0] and not caplog.text
    copies[0].load_state_dict(copies[0].state_dict() | {"epoch": 2, "batch": 2})
    assert rows_of(copies[0]) == epochs[2][2::2] and place(copies[0]) == [2, 6]
    start("a dataset that wraps the loader")
    copies[1].set_epoch(1)
    assert rows_of(copies[1]) == epochs[1][1::2] and place() == [2, 0] and "next epoch" in caplog.text
    main.set_epoch(3)
    assert wait(fork(lambda: rows_of(main) != epochs[3])) == 0 and rows_of(main) == epochs[3]
    for lost in ("_ledger", "_team"):
        start(main)
        setattr(copies[0], lost, None)
        with pytest.raises(RlstatsError, match="num_workers=0"):
            iter(copies[0])


def test_a_persistent_worker_replays_an_epoch_that_was_resumed_on_fewer_ranks_as_usual():
    write_d4rl("data.h5", [25])
    usual, main, worker = (Loader("data.h5", 6, "actions", rank=0, world_size=2) for _ in range(3))
    for loader in (main, worker):
        loader.load_state_dict(usual.state_dict() | {"batch": 2, "ranks": 6, "batch_size": 2})
    main._prepare_for_workers({"_dataset": main, "_num_yielded": 0})
    only = SimpleNamespace(id=0, num_workers=1)
    vars(worker).update(_ledger=main._ledger, _team=main._team, _worker=lambda: only)
    assert [len(rows) for rows in rows_of(worker)] == [3]
    main.set_epoch(0)
    assert rows_of(worker) == rows_of(usual)


def test_workers_see_each_update_of_an_index_that_is_shared_with_them(tmp_path):
    path = make_index(tmp_path, [1] * 20)
    index, reader, (updated, tell) = (
        PriorityIndex.open(path, writable=True),
        PriorityIndex.open(path),
        os.pipe(),
    )
    index.update([0], [2])
    Loader(index)._prepare_for_workers({"_dataset": None})
    reader._share_with_workers()
    child = fork(lambda: os.read(updated, 1) and set(index.sample(9).rows) != {17})
    try:
        assert index.probabilities([0, 1]).tolist() == [2 / 21, 1 / 21] and not reader._folder.shared
        reader.close(), index.save(), index._share_with_workers()
        index.update(range(20), np.arange(20) == 17)
    finally:
        os.write(tell, b"."), os.close(tell), os.close(updated)
    index.save()
    assert wait(child) == 0 and probabilities(path)[17] == 1
