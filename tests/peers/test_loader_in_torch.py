import itertools
import sys

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import rlstats
from index.support import make_index, write_d4rl
from loader.naive import rows_of
from rlstats.torch import PrioritizedBatchSampler
from support import own_cache, run

FORK = {"num_workers": 2, "multiprocessing_context": "fork"}
pytestmark = pytest.mark.usefixtures("cache_home")


@pytest.fixture
def data(tmp_path):
    return write_d4rl(tmp_path / "data.h5", [40, 30])


@pytest.mark.parametrize(
    "options",
    [
        {},
        FORK,
        FORK | {"persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
def test_workers_change_neither_the_batches_nor_the_state(data, options, tmp_path, monkeypatch):
    alone, loader, resumed = (rlstats.Loader(data, 8, seed=3) for _ in range(3))
    expected = rows_of([*alone, *alone, *alone])
    if "spawn" in options.values():
        monkeypatch.setenv(*own_cache(tmp_path / "spawned").popitem())
    batches = DataLoader(loader, batch_size=None, **options)
    assert len(batches) == 9 and rows_of(batches) == expected[:9]
    assert loader.state_dict()["epoch"] == 1
    assert rows_of(itertools.islice(batches, 5)) == expected[9:14]
    state = loader.state_dict()
    resumed.load_state_dict(state), loader.load_state_dict(state)
    assert rows_of([*resumed, *resumed]) == expected[14:]
    assert rows_of([*batches, *loader]) == expected[14:]


class Augmented(IterableDataset):
    def __init__(self, loader, epochs):
        self.loader, self.epochs = loader, epochs

    def __iter__(self):
        return iter(self.loader if self.epochs else [self.loader.sample()])


def test_a_loader_inside_the_user_s_dataset(data):
    alone, loader = rlstats.Loader(data, 8), rlstats.Loader(data, 8)
    batches = DataLoader(Augmented(loader, True), batch_size=None, **FORK)
    assert rows_of([*batches, *batches]) == rows_of([*alone, *alone])
    samples = DataLoader(Augmented(loader, False), batch_size=None, **FORK)
    assert len(set(map(tuple, rows_of([*samples, *samples])))) == 4


def test_torch_may_be_imported_after_the_loader_is_made(data, tmp_path):
    script = f"""
import rlstats
loader = rlstats.Loader({str(data)!r}, 8)
from torch.utils.data import DataLoader
print(sum(len(batch["rows"]) for batch in DataLoader(loader, batch_size=None, num_workers=2)))
"""
    assert run([sys.executable, "-c", script], env=own_cache(tmp_path / "own")).stdout == "70\n"


def test_tensors_share_a_batch_s_memory(data):
    for values in rlstats.Loader(data, n_step=3, steps={"actions": range(4)}).sample().values():
        assert torch.from_numpy(values).data_ptr() == values.ctypes.data and values.flags.c_contiguous


@pytest.mark.parametrize("seen", [5, 9, 10])
def test_a_plain_loop_over_the_sampler_resumes_after_the_batches_it_saw(seen, tmp_path):
    index = rlstats.PriorityIndex.open(make_index(tmp_path, range(50)))
    whole, sampler, resumed = (PrioritizedBatchSampler(index, 4, batches=10) for _ in range(3))
    expected = [*whole, *whole]
    for _ in itertools.islice(DataLoader(range(50), batch_sampler=sampler, **FORK), seen):
        pass
    resumed.load_state_dict(sampler.state_dict())
    assert [*resumed, *resumed][: 20 - seen] == expected[seen:]
