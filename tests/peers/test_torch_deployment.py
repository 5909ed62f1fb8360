"""Tensors give the numbers that NumPy arrays give, in eager mode and through torch.export."""

import copy

import numpy as np
import pytest
import torch

import rlstats
import rlstats.torch
from rlstats.derived.poses import POSE_FORMATS
from rlstats.stats.presets import PRESETS

STATE, ACTION = "observations", "actions"
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def fitted(pose=None, **options):
    random, width = np.random.default_rng(0), POSE_FORMATS[pose].width + 2 if pose else 4
    shapes = {STATE: (20, width), ACTION: (20, width), "rewards": 20}
    episodes = [
        {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()} for _ in range(3)
    ]
    options |= {"relative_pose": f"0:-2={pose}"} if pose else {}
    options |= {"horizon": 3, "per_step": True, "delta_from": STATE, "delta_columns": ":-1"}
    return rlstats.fit(episodes, quantiles=True, **options), episodes


class Policy(torch.nn.Module):
    def __init__(self, stats, preset, **options):
        super().__init__()
        self.run = rlstats.torch.Deployment(stats, preset, **options)

    def forward(self, state, output):
        return self.run({STATE: state})[STATE], self.run.actions(output, {STATE: state})


def inputs(stats, batch, device="cpu", history=()):
    width, generator = stats[STATE].shape[0], torch.Generator().manual_seed(batch)
    shapes = (batch, *history, width), (batch, 3, width)
    return tuple(torch.randn(shape, generator=generator).mul(3).to(device) for shape in shapes)


def assert_as_numpy(found, run, state, output):
    assert {one.device for one in found} == {state.device}
    state, output = state.cpu().numpy(), output.cpu().numpy()
    np.testing.assert_array_equal(found[0].cpu(), run.normalize({STATE: state})[STATE], strict=True)
    np.testing.assert_allclose(found[1].cpu(), run.actions(output, {STATE: state}), 1e-6, 1e-6, strict=True)


@pytest.fixture(scope="module")
def stats():
    return fitted()[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_is_exported(stats, name, device):
    if name == "ewma":  # Moving statistics are of the stored rows.
        stats = rlstats.fit(fitted()[1], ewma=0.9)
    preset, given = {STATE: name, ACTION: name}, inputs(stats, 2, device)
    exported = torch.export.export(Policy(stats, preset).to(device), given).module()
    assert_as_numpy(exported(*given), rlstats.Deployment(stats, preset), *given)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("pose", POSE_FORMATS)
def test_poses_and_histories_are_exported_for_any_batch_size(pose, strict, device, tmp_path):
    stats, options = fitted(pose)[0], {"preset": {ACTION: "groot"}, "steps": {STATE: [-1, 0]}}
    batch, run = {0: torch.export.Dim("batch")}, rlstats.Deployment(stats, **options)
    policy, given = Policy(stats, **options).to(device), inputs(stats, 7, device, [2])
    program = torch.export.export(
        policy, inputs(stats, 4, device, [2]), dynamic_shapes=[batch] * 2, strict=strict
    )
    torch.export.save(program, tmp_path / "policy.pt2")
    assert_as_numpy(torch.export.load(tmp_path / "policy.pt2").module()(*given), run, *given)
    state, output = given
    assert_as_numpy((run.normalize({STATE: state})[STATE], run.actions(output, {STATE: state})), run, *given)


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
@pytest.mark.parametrize("kind", [rlstats.Deployment, rlstats.torch.Deployment])
def test_a_state_from_numpy_joins_an_output_on_any_device(kind, device):
    stats = fitted("xyz-rot6d")[0]
    run, (state, output) = kind(stats, {ACTION: "minmax"}), inputs(stats, 1)
    sent = run.actions(output[0].to(device, torch.bfloat16), {STATE: state[0].numpy()})
    assert (sent.device.type, sent.dtype, sent.shape) == (device, torch.float32, output.shape[1:])
    if device != "meta":
        expected = run.actions(output[0].bfloat16().float().numpy(), {STATE: state[0].to(device)})
        np.testing.assert_allclose(sent.cpu(), expected, 1e-6, 1e-6)
        assert run.outside({STATE: state.to(device)}) == run.outside({STATE: state.numpy()}) != []


def test_gradients_reach_the_output():
    stats = fitted("xyz-rotvec")[0]
    run, (state, output) = rlstats.torch.Deployment(stats, {ACTION: "zscore"}), inputs(stats, 1)
    assert torch.autograd.gradcheck(
        lambda y: run.actions(y, {STATE: state}), output.double().requires_grad_()
    )


def test_a_cast_keeps_the_numbers_and_a_checkpoint_carries_them(stats):
    preset, given = {STATE: "sb3", ACTION: "quantile"}, inputs(stats, 2)
    run, policy = rlstats.Deployment(stats, preset), Policy(stats, preset)
    assert_as_numpy(copy.deepcopy(policy).half()(*given), run, *given)
    assert_as_numpy(copy.deepcopy(policy).to("meta").to_empty(device="cpu")(*given), run, *given)
    other = Policy(fitted(episodes="0")[0], preset)
    other.load_state_dict(policy.state_dict())
    assert_as_numpy(other(*given), run, *given)


@pytest.mark.parametrize("device", DEVICES)
def test_frames_are_resized_and_scaled_on_their_device(stats, device):
    run = rlstats.torch.Deployment(stats, {"camera": "affine"}, multiply={"camera": 1 / 255}, resize=(8, 8))
    frames = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), "u1")
    found = run({"camera": torch.tensor(frames, device=device)})["camera"]
    assert (found.device.type, found.shape) == (device, (2, 8, 8, 3))
    np.testing.assert_array_equal(found.cpu(), run({"camera": frames})["camera"], strict=True)


def test_a_tensor_of_the_wrong_shape_is_refused(stats):
    with pytest.raises(rlstats.RlstatsError, match="does not end in that"):
        rlstats.torch.Deployment(stats)({STATE: torch.zeros(5, 1)})


def test_integer_actions_of_a_tensor_are_a_tensor():
    random = np.random.default_rng(0)
    episodes = [{STATE: random.normal(size=(n, 4)), ACTION: random.integers(0, 100, (n, 3))} for n in (9, 12)]
    stats = rlstats.fit(episodes, horizon=2)
    sent = rlstats.Deployment(stats, {ACTION: "zscore"}).actions(torch.zeros(3, requires_grad=True))
    assert (sent.dtype, sent.tolist()) == (torch.int64, stats[ACTION].mean.round().tolist())
