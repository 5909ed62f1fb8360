"""A state that a release saved must go on with the same draws in every later one.

golden/streams.json has states of each release, for the sources below, and what it drew from there. Only the
state of the stored dataset has the key `data`, since the bytes of the others depend on the version of h5py.
"""

import itertools
import json

import numpy as np
import pytest

from index.support import write_d4rl
from released import GOLDEN
from rlstats import Goals, Loader, PriorityIndex, build_index, mix
from rlstats.kernels.batches import scramble

STREAMS = json.loads((GOLDEN / "streams.json").read_text())
GOALS = {"near": Goals(0.2, 0.5, 0.3, geometric=0.7), "far": Goals(future=1)}


def data(*lengths):
    rows = sum(lengths)
    # The last steps weigh most, and have no next observation, so a loader must often draw again.
    score = np.where(np.isin(np.arange(rows) + 1, np.cumsum(lengths)), 2000, 1 + np.arange(rows) % 5)
    return write_d4rl(f"{rows}.h5", lengths, score=score)


def index(datasets, updated=(), **options):
    build_index(datasets, "index", "field:score", alpha=1, **options).close()
    opened = PriorityIndex.open("index", writable=True, seed=1, anneal=0)
    opened.update(updated, 3000)
    return opened


SOURCES = {
    "stored": lambda: Loader(GOLDEN / "index-v1.hdf5", 3, seed=1),
    "five rows": lambda: Loader(data(5), 2),
    "a square of rows": lambda: Loader(data(64), 8),
    "ranks": lambda: Loader(data(700, 1, 399), 8, rank=1, world_size=3, seed=5),
    "goals": lambda: Loader(data(30, 9, 3, 40), 8, n_step=2, goals=GOALS, rank=1, world_size=2),
    "windows": lambda: Loader(data(4, 9, 2, 7), 4, steps={"actions": [-1, 1]}, pad="drop", episodes="1:"),
    "drawn again": lambda: Loader(index(data(20, 30)), 8, n_step=1, goals=GOALS),
    "mixture": lambda: mix([Loader(data(n), seed=n - 20) for n in (20, 30, 40)], [1, 2, 4], 5, 3),
    "index": lambda: index(data(300, 400), updated=range(0, 700, 20)),
    "shares": lambda: index([data(9, 9), data(20)], dataset_weights=[1, 3]),
    "updated shares": lambda: index([data(9, 9), data(20)], updated=range(0, 38, 2), dataset_weights=[1, 3]),
}


def draws_of(source):
    if isinstance(source, PriorityIndex):
        return [source.sample(12).rows.tolist() for _ in range(2)]
    batches = [*itertools.islice(itertools.chain(source, source), 3), source.sample(), source.sample()]
    return [[batch[name].tolist() for name in sorted(batch) if name.endswith("rows")] for batch in batches]


@pytest.mark.parametrize("case", STREAMS)
def test_a_released_state_goes_on_with_the_same_draws(case):
    golden, source = STREAMS[case], SOURCES[case.partition(": ")[2]]()
    source.load_state_dict(golden["state"])
    assert draws_of(source) == golden["draws"]


def test_random_numbers_are_those_of_splitmix64():
    """Its reference implementation gives these for the seed 1234567."""
    outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [scramble(1234567, counter) for counter in (1, 2, 3)] == [output >> 1 for output in outputs]
