"""Running and moving normalizers, and `rlstats.Deployment`, as torch modules.

A batch is reduced on its own device, and only its summary goes to the host, into the same accumulators as
everywhere else. The buffers mirror those. So neither a cast of the model to half precision nor
DistributedDataParallel's broadcast of buffers can spoil the statistics.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from rlstats import deployment
from rlstats.aliases import Floats, PathLike
from rlstats.errors import RlstatsError, UsageError
from rlstats.formats.stats import Stats
from rlstats.online.ewma import DEFAULT_BETA, EwmaStats
from rlstats.online.running import (
    PRESET_CLIP,
    Gather,
    RunningStats,
    ShapeLike,
    Tracker,
    mpi_gather,
    not_finite,
)
from rlstats.stats.moments import Moments
from rlstats.stats.presets import DEFAULT_PRESET, NO_CLIP, check_part

T = TypeVar("T", bound=Tracker)


class _Module(torch.nn.Module, Generic[T]):
    mean: torch.Tensor
    var: torch.Tensor
    shift: torch.Tensor
    divisor: torch.Tensor
    _kind: Any
    _amount: str
    """The name of the buffer that says how much has been seen."""

    def __init__(self, tracker: T) -> None:
        super().__init__()
        self._tracker = tracker
        self._move(torch.empty(0).device)

    @classmethod
    def from_stats(cls, stats: Stats | PathLike, key: str, **options: Any) -> Self:
        """Carry on from a field of a fit. The options are those of RunningStats' or EwmaStats' method."""
        module = cls.__new__(cls)
        _Module.__init__(module, cls._kind.from_stats(stats, key, **options))
        return module

    def extra_repr(self) -> str:
        return f"{self._tracker.shape}, {self._tracker._formula}"

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        """Update, in train mode only, and then normalize."""
        if self.training:
            self.update(values)
        return self.normalize(values)

    def normalize(self, values: torch.Tensor, clip: Any = PRESET_CLIP) -> torch.Tensor:
        """Normalize without updating. Gradients flow to `values` alone."""
        wide = self._checked(values).to(self.shift.dtype)
        # The clone lets a backward pass follow a later update, which rewrites the buffer.
        result = (wide - self.shift) / self.divisor.clone()
        bounds = self._tracker._formula.clip if clip is PRESET_CLIP else check_part("clip", clip)
        return _like(result if bounds == NO_CLIP else result.clamp(*bounds), values)

    def denormalize(self, values: torch.Tensor) -> torch.Tensor:
        wide = self._checked(values).to(self.shift.dtype)
        return _like(wide * self.divisor.clone() + self.shift, values)

    def _checked(self, values: torch.Tensor) -> torch.Tensor:
        if not isinstance(values, torch.Tensor) or values.is_complex():
            raise RlstatsError("a torch normalizer takes a tensor of real numbers. Use torch.as_tensor.")
        self._tracker._check_shape(tuple(values.shape))
        return values

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, values: torch.Tensor) -> None:
        """Count one sample, or samples along any leading axes, whatever the mode."""
        if self._checked(values).numel():
            batch = _moments_of(values.detach().reshape(-1, self.mean.numel()))
            with self._tracker.lock:
                self._tracker._absorb(batch)
                self._update_buffers()

    def sync(self, group: Any = None) -> None:
        """Pool what each process has seen since the last sync. All must call it.

        `group` is a torch.distributed process group, None for the default one, or an mpi4py communicator.
        """
        gather = mpi_gather(group) if hasattr(group, "Allgather") else _group_gather(group, self.mean.device)
        self._tracker._sync(gather)
        self._update_buffers()

    def _buffer_values(self) -> dict[str, Any]:
        tracker = self._tracker
        with tracker.lock:
            shift, divisor = tracker._shift_and_divisor()
            saved = {self._amount: getattr(tracker, self._amount), "mean": tracker.mean, "var": tracker.var}
        return saved | {"shift": shift, "divisor": divisor}

    def _update_buffers(self) -> None:
        for name, value in self._buffer_values().items():
            getattr(self, name).copy_(torch.from_numpy(np.asarray(value)))

    def _move(self, device: torch.device) -> None:
        for name, value in self._buffer_values().items():
            buffer = torch.tensor(value, dtype=_widest_dtype(device), device=device)
            self.register_buffer(name, buffer, persistent=name not in ("shift", "divisor"))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follow the device and ignore the dtype. torch calls this for `to`, `cuda` and `half`."""
        device = fn(torch.empty(0, device=self.mean.device)).device
        if device != self.mean.device:
            self._move(device)
        return self

    def get_extra_state(self) -> torch.Tensor:
        """Return the accumulators as a tensor of bytes, which any checkpoint holds and no cast changes."""
        arrays = self._tracker.state_dict().values()
        return torch.from_numpy(np.concatenate([a.ravel() for a in arrays], dtype="<f8").view(np.uint8))

    def set_extra_state(self, state: torch.Tensor) -> None:
        arrays = self._tracker.state_dict()
        ends = np.cumsum([array.size for array in arrays.values()])
        if state.dtype != torch.uint8 or state.shape != (8 * ends[-1],):
            raise RlstatsError(
                f"this state does not fit {self!r}: it is of another shape or kind, or arithmetic was done "
                "on it. Load a normalizer's state_dict unchanged."
            )
        pieces = np.split(np.frombuffer(state.cpu().numpy().tobytes(), "<f8"), ends[:-1])
        self._tracker.load_state_dict(
            {key: piece.reshape(arrays[key].shape) for key, piece in zip(arrays, pieces, strict=True)}
        )
        self._update_buffers()


class RunningNormalizer(_Module[RunningStats]):
    """Normalizes by exact running statistics. Its buffers are `count`, `mean` and `var`."""

    count: torch.Tensor
    _kind, _amount = RunningStats, "count"

    def __init__(self, shape: ShapeLike = (), *, preset: str = DEFAULT_PRESET, **parts: Any) -> None:
        super().__init__(RunningStats(shape, preset=preset, **parts))


class EwmaNormalizer(_Module[EwmaStats]):
    """Normalizes by debiased moving statistics. Its buffers are `total_weight`, `mean` and `var`."""

    total_weight: torch.Tensor
    _kind, _amount = EwmaStats, "total_weight"

    def __init__(
        self,
        shape: ShapeLike = (),
        beta: float = DEFAULT_BETA,
        *,
        per_element: bool = False,
        preset: str = "ewma",
        **parts: Any,
    ) -> None:
        super().__init__(EwmaStats(shape, beta, per_element=per_element, preset=preset, **parts))


class Deployment(deployment.Deployment, torch.nn.Module):
    """Takes the arguments of `rlstats.Deployment`, and keeps its numbers in buffers. Calling it normalizes.

    As a part of a model it moves with that model, goes into its checkpoints, and is traced by `torch.export`.
    Casting the model to half precision leaves the numbers as they are.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        torch.nn.Module.__init__(self)
        deployment.Deployment.__init__(self, *arguments, **options)
        self._buffer_names = {}
        for number, (name, normalizer) in enumerate(self._normalizers.items()):
            self._buffer_names[name] = buffer = f"formula_{number}_" + re.sub(r"\W", "_", name)
            self.register_buffer(buffer, torch.from_numpy(normalizer.table()))

    def forward(self, observation: deployment.Observation) -> dict[str, Any]:
        return self.normalize(observation)

    def _numbers(self, name: str, like: Any) -> Any:
        table = getattr(self, self._buffer_names[name])
        return table.to(like.device, like.dtype).unbind() if torch.is_tensor(like) else table.cpu().numpy()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follow the device and ignore the dtype. torch calls this for `to`, `cuda` and `half`."""
        for name, buffer in self._buffer_names.items():
            table = getattr(self, buffer)
            device = fn(table).device
            numbers = torch.from_numpy(self._normalizers[name].table()) if table.is_meta else table
            setattr(self, buffer, numbers.to(device, _widest_dtype(device)))
        return self


def _widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _like(result: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return result.to(values.dtype if values.is_floating_point() else torch.float32)


def _moments_of(table: torch.Tensor) -> Moments:
    table = (table if _widest_dtype(table.device) == torch.float64 else table.cpu()).to(torch.float64)
    var, mean = torch.var_mean(table, dim=0, correction=0)
    mean, var, low, high = torch.stack([mean, var, *torch.aminmax(table, dim=0)]).cpu().numpy()
    rows = np.full_like(mean, len(table))
    state = np.array([rows, mean, np.zeros_like(mean), var * rows, low, high])
    if not np.isfinite(state).all():
        raise not_finite()
    return Moments.from_state(state)


def _group_gather(group: Any, device: torch.device) -> Gather:
    if not (dist.is_available() and dist.is_initialized()):
        raise UsageError(
            "sync needs torch.distributed.init_process_group() to have run, or an mpi4py communicator."
        )
    if dist.get_backend(group) != "nccl":
        device = torch.device("cpu")
    elif device.type != "cuda":
        device = torch.device("cuda", torch.cuda.current_device())

    def gather(message: Floats) -> Floats:
        own = torch.from_numpy(message).to(device)
        everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
        dist.all_gather(everyone, own, group)
        return torch.stack(everyone).cpu().numpy()

    return gather
