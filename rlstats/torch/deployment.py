"""`rlstats.Deployment` as a torch module."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Self

import torch

from rlstats import deployment
from rlstats.torch.normalizers import widest_dtype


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
            setattr(self, buffer, numbers.to(device, widest_dtype(device)))
        return self
