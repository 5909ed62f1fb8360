import copy
import itertools
import socket
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import rlstats
import servers
from cameras.footage import TOP, in_aloha, read_video, scene, still, video_of, write_filmed
from index.support import make_index, write_d4rl
from loader.naive import rows_of
from rlstats.torch import PrioritizedBatchSampler
from support import BIN, ROOT, own_cache, run

FORK = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = FORK | {"persistent_workers": True}
pytestmark = pytest.mark.usefixtures("cache_home")


@pytest.fixture
def data(tmp_path):
    return write_d4rl(tmp_path / "data.h5", [40, 30])


@pytest.mark.parametrize(
    "options",
    [
        {},
        FORK,
        PERSISTENT,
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


def test_ranks_of_torchrun_share_each_epoch(tmp_path):
    data = write_d4rl(tmp_path / "data.h5", [40, 31])
    rlstats.build_index(data, tmp_path / "index", "uniform").close()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    env = own_cache(tmp_path / "own") | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = run([*torchrun, ROOT / "tests/peers/loader_ranks.py", data, tmp_path / "index"], env=env)
    assert result.stdout.count("agreed") == 2


class Delegating(IterableDataset):
    def __init__(self, loader):
        self.loader, self.state_dict, self.load_state_dict = loader, loader.state_dict, loader.load_state_dict

    def __iter__(self):
        return (batch | {"augmented": True} for batch in self.loader)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *itertools.product(["loader", "sampler"], [{}, FORK, PERSISTENT]),
        ("mixture", FORK),
        ("wrapped", PERSISTENT),
    ],
)
def test_a_stateful_dataloader_resumes_wherever_it_stopped(data, kind, options, tmp_path):
    index = rlstats.build_index(data, tmp_path / "index", "uniform")

    def source():
        if kind == "sampler":
            return PrioritizedBatchSampler(index, 24)
        loader = rlstats.Loader(data, 24)
        return rlstats.mix([loader], batch_size=24) if kind == "mixture" else loader

    def make():
        if kind == "sampler":
            return StatefulDataLoader(range(70), batch_sampler=source(), **options)
        dataset = Delegating(source()) if kind == "wrapped" else source()
        return StatefulDataLoader(dataset, batch_size=None, **options)

    def rows(batches):
        return [np.asarray(b["rows"] if isinstance(b, dict) else b).tolist() for b in batches]

    alone, running = source(), make()
    first, second, third, fourth = (rows(alone) for _ in range(4))
    assert rows(running) == first and first != second
    batches = iter(running)
    states = [copy.deepcopy(running.state_dict())]
    for expected, batch in zip(second, batches, strict=True):
        assert rows([batch]) == [expected]
        states.append(copy.deepcopy(running.state_dict()))
    states.append(running.state_dict())
    for seen, state in enumerate(states):
        resumed = make()
        resumed.load_state_dict(state)
        wanted = [second[seen:], third] if seen <= len(second) else [third, fourth]
        assert [rows(resumed), rows(resumed)] == wanted, seen


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_draw_by_the_latest_priorities(context, tmp_path, monkeypatch):
    monkeypatch.setenv(*own_cache(tmp_path / "spawned").popitem())
    path = make_index(tmp_path, np.ones(200))
    with rlstats.PriorityIndex.open(path, writable=True) as index:
        loader = rlstats.Loader(index, 10)
        loader.update(np.arange(200), np.arange(200) == 3)
        batches = DataLoader(loader, batch_size=None, **PERSISTENT | {"multiprocessing_context": context})
        for before, favourite in ((3, 7), (7, 150)):
            seen = []
            for batch in batches:
                seen.append(set(batch["rows"].tolist()))
                loader.update(np.arange(200), np.arange(200) == favourite)
            # Two workers are each two batches ahead. None ever sees half an update.
            assert seen[0] == {before} and seen[5:] == [{favourite}] * 15
            assert all(rows in ({before}, {favourite}) for rows in seen)
        assert rlstats.PriorityIndex.open(path).probabilities([150]) == [1 / 200]
        index.save()
    assert rlstats.PriorityIndex.open(path).probabilities([150]) == [1]


def test_iterators_that_overlap_or_are_dropped_each_have_a_whole_epoch(data):
    batches = DataLoader(rlstats.Loader(data, 8), batch_size=None, **FORK)
    next(iter(batches))
    epochs = [list(itertools.chain(*rows_of(one))) for one in [iter(batches), iter(batches)]]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(70))


@pytest.mark.parametrize(
    "options", [FORK, PERSISTENT, {"num_workers": 1, "multiprocessing_context": "spawn"}]
)
def test_workers_decode_the_same_frames(options, tmp_path, monkeypatch):
    root = write_filmed(tmp_path / "data", [scene(9, seed) for seed in range(3)], "v3.0", "av1")
    frames = np.concatenate([read_video(video_of(root, number)) for number in range(2)])
    monkeypatch.setenv("RLSTATS_CACHE_LIMIT", "0")
    loader = rlstats.Loader(root, 4, TOP)
    loader.sample()  # The workers start while this process decodes ahead.
    if "spawn" in options.values():
        monkeypatch.setenv(*own_cache(tmp_path / "spawned").popitem())
    batches = list(DataLoader(loader, batch_size=None, **options))
    assert rows_of(batches) == rows_of(rlstats.Loader(root, 4, "action"))
    assert all(np.array_equal(batch[TOP], frames[batch["rows"]]) for batch in batches)


@pytest.mark.parametrize("options", [FORK, PERSISTENT])
@pytest.mark.parametrize("kind", ["raw", "png"])
def test_forked_workers_fill_the_cache_from_hdf5_and_resume(kind, options, tmp_path):
    films, root = [scene(9, seed) for seed in range(4)], tmp_path / "data"
    if kind == "raw":
        name, frames = in_aloha(root, films, np.asarray), np.concatenate(films)
    else:
        name = in_aloha(root, [[still(frame, "png") for frame in film] for film in films])
        frames = np.concatenate(films)[..., ::-1]
    loader, resumed = (rlstats.Loader(root, 4, resize=(24, 20)) for _ in range(2))
    batches = list(itertools.islice(DataLoader(loader, batch_size=None, **options), 3))
    resumed.load_state_dict(loader.state_dict())
    workers = DataLoader(resumed, batch_size=None, **options)
    batches += [*workers, *workers]
    plain = rlstats.Loader(root, 4, "action")
    assert rows_of(batches) == rows_of([*plain, *plain])
    for batch in (*batches, resumed.sample()):
        assert np.array_equal(batch[name], rlstats.resize_frame(frames[batch["rows"]], (24, 20)))


def test_forked_workers_get_the_frames_of_a_url(tmp_path, monkeypatch):
    frames = scene(12)
    write_d4rl(tmp_path / "data.h5", [5, 7], observations=frames)
    with servers.WebServer(tmp_path) as server:
        for name, value in servers.sealed_environment(tmp_path, server.url).items():
            monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
        loader = rlstats.Loader(f"{server.url}/data.h5", 4, shuffle=False)
        batches = DataLoader(loader, batch_size=None, **FORK)
        assert np.array_equal(torch.cat([batch["observations"] for batch in batches]), frames)
