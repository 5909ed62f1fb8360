"""Fit a policy that maps two observations to the next eight actions: python examples/action_chunks.py

It needs the extra `torch`.
"""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import rlstats

DATA = Path(__file__).parents[1] / "sample_data" / "pendulum.zarr"
HELD_OUT = "0:4"


def batches(stats, **episodes):
    steps, preset = {"state": range(-1, 1), "action": range(8)}, {"action": "minmax"}
    loader = rlstats.Loader(
        DATA, 128, ["state", "action"], stats=stats, preset=preset, steps=steps, **episodes
    )
    return DataLoader(loader, batch_size=None)


def error(policy, batch):
    """The padding after an episode's end does not count."""
    return (policy(batch["state"]) - batch["action"]).abs()[batch["action_mask"]].mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    stats = rlstats.fit(DATA, exclude_episodes=HELD_OUT)
    training, validation = batches(stats, exclude_episodes=HELD_OUT), batches(stats, episodes=HELD_OUT)
    policy = nn.Sequential(
        nn.Flatten(), nn.Linear(6, 128), nn.ReLU(), nn.Linear(128, 8), nn.Unflatten(1, (8, 1))
    )
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    for epoch in range(5):
        for batch in training:
            optimizer.zero_grad()
            error(policy, batch).backward()
            optimizer.step()
        with torch.no_grad():
            held_out = torch.stack([error(policy, batch) for batch in validation]).mean()
        print(f"epoch {epoch}: held-out error {held_out:.3f}")
