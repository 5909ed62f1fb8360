import copy
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rlstats import RlstatsError
from rlstats.online.ewma import EwmaStats
from rlstats.online.running import RunningStats
from rlstats.torch import EwmaNormalizer, RunningNormalizer
from stats.fitted import stats_of
from support import BIN, MPI_ENVIRONMENT, PATIENCE

DATA = np.random.default_rng(0).normal([0, 10_000, 0.7], [1, 1, 0], (6, 4, 5, 3)).astype(np.float32)
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
KINDS = [
    (lambda: RunningNormalizer(3, preset="sb3"), lambda: RunningStats(3, preset="sb3")),
    (lambda: RunningNormalizer(3), lambda: RunningStats(3)),
    (lambda: EwmaNormalizer(3, 0.9, per_element=True), lambda: EwmaStats(3, 0.9, per_element=True)),
]
MODULES = [module for module, _ in KINDS]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("make", "make_plain"), KINDS)
def test_a_module_follows_its_numpy_twin_and_learns_only_in_train_mode(make, make_plain, device):
    module, plain = make().to(device), make_plain()
    for batch in DATA:
        plain.update(batch)
        result = module.train()(torch.tensor(batch, device=device))
        module(torch.empty(0, 3, device=device))
        module.eval()(torch.tensor(batch + 5, device=device))
        assert (result.dtype, result.device.type) == (torch.float32, device)
        np.testing.assert_allclose(result.cpu(), plain.normalize(batch), rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(module.denormalize(result).cpu(), batch, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose([module.mean.cpu(), module.var.cpu()], [plain.mean, plain.var], rtol=1e-10)


@pytest.mark.parametrize("make", MODULES)
def test_gradients_treat_the_statistics_as_constants(make):
    module, x = make(), torch.tensor(DATA[0], requires_grad=True)
    y = module(x)
    slope = 1 / module.divisor
    module(torch.tensor(DATA[1] * 2))
    y.sum().backward()
    torch.testing.assert_close(x.grad, slope.float().expand_as(x))
    assert not list(module.parameters()) and not any(buffer.requires_grad for buffer in module.buffers())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", MODULES)
def test_a_checkpoint_resumes_and_half_precision_spoils_nothing(make, device):
    model, fresh = (torch.nn.Sequential(make(), torch.nn.Identity()).to(device) for _ in range(2))
    first, second = torch.tensor(DATA[:2], device=device)
    with torch.inference_mode():
        model(first)
    file = io.BytesIO()
    torch.save(model.half().state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    np.testing.assert_allclose(state["0.mean"].cpu(), DATA[0].mean((0, 1), np.float64), rtol=1e-14)
    fresh.load_state_dict(state)
    twin, expected = copy.deepcopy(model), model(second)
    torch.testing.assert_close([fresh(second), twin(second)], [expected, expected])


def test_a_compiled_model_still_learns():
    module = RunningNormalizer(3)
    compiled, plain = torch.compile(module, backend="eager"), RunningNormalizer(3)
    for batch in torch.tensor(DATA[:3]):
        torch.testing.assert_close(compiled(batch), plain(batch))
    assert module.count == 60


def test_bytes_clips_and_a_start_from_a_fit():
    pixels = torch.tensor([0, 200] * 500, dtype=torch.uint8)
    module = RunningNormalizer.from_stats(stats_of({"x": pixels[:100].numpy()}), "x", clip=0.75)
    assert module(pixels[100:]).unique().tolist() == [-0.75, 0.75]
    assert module.normalize(pixels[:2], clip=None).tolist() == [-1, 1] and module.count == 1000


@pytest.mark.parametrize("make", MODULES)
def test_bad_input_is_refused_and_changes_nothing(make):
    module = make()
    module(torch.tensor(DATA))
    before = copy.deepcopy(module.state_dict())
    for bad in (torch.ones(3, 2), torch.ones(6, 1), torch.tensor([[1, torch.nan, 1]]), DATA):
        with pytest.raises(RlstatsError):
            module(bad)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(RlstatsError, match="init_process_group"):
        module.sync()
    with pytest.raises(RlstatsError, match="does not fit"):
        module.load_state_dict(RunningNormalizer(4).state_dict())


@pytest.mark.parametrize("transport", ["gloo", "mpi"])
def test_two_processes_sync(transport, tmp_path):
    script = [sys.executable, Path(__file__).with_name("torch_ranks.py"), transport, tmp_path / "meet"]
    if transport == "mpi":
        commands = [[BIN / "mpiexec", "-n", "2", *script]]
    else:
        commands = [[*script, rank] for rank in "01"]
    env = os.environ | MPI_ENVIRONMENT
    processes = [subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=env) for words in commands]
    try:
        assert "".join(process.communicate(timeout=PATIENCE)[0] for process in processes).count("agreed") == 2
    finally:
        for process in processes:
            process.kill()
