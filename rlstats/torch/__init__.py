"""PyTorch modules and samplers (the `torch` extra)."""

from rlstats.errors import import_extra

import_extra("torch", "torch", "rlstats.torch")

from rlstats.torch.normalizers import Deployment, EwmaNormalizer, RunningNormalizer  # noqa: E402
from rlstats.torch.sampler import PrioritizedBatchSampler  # noqa: E402

__all__ = ["Deployment", "EwmaNormalizer", "PrioritizedBatchSampler", "RunningNormalizer"]
