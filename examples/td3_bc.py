"""Train TD3+BC on the sample data, and run it in Pendulum: python examples/td3_bc.py [UPDATES]

It needs the extras `torch` and `gymnasium`.
"""

import copy
import sys
from pathlib import Path

import gymnasium
import torch
from torch import nn
from torch.nn.functional import mse_loss

import rlstats

DATA = Path(__file__).parents[1] / "sample_data" / "pendulum.hdf5"
PRESETS = {"observations": "td3bc", "actions": "minmax"}


def network(inputs, *last):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1), *last
    )


def values(critics, states, actions):
    return torch.stack([critic(torch.cat([states, actions], 1))[:, 0] for critic in critics])


def train(stats, updates):
    loader = rlstats.Loader(DATA, 256, stats=stats, preset=PRESETS, n_step=3, gamma=0.98)
    actor, critics = network(3, nn.Tanh()), nn.ModuleList([network(4), network(4)])
    live = nn.ModuleList([actor, critics])
    slow_actor, slow_critics = slow = copy.deepcopy(live).requires_grad_(False)
    optimizer = torch.optim.Adam(live.parameters(), 1e-3, fused=True)
    for update in range(updates):
        batch = {name: torch.from_numpy(array) for name, array in loader.sample().items()}
        states, actions, following = batch["observations"], batch["actions"], batch["next_observations"]
        noise = (0.2 * torch.randn_like(actions)).clamp(-0.5, 0.5)
        future = values(slow_critics, following, (slow_actor(following) + noise).clamp(-1, 1)).amin(0)
        target = batch["rewards"] + batch["discounts"] * future
        optimizer.zero_grad()
        mse_loss(values(critics, states, actions), target.expand(2, -1)).backward()
        if update % 2:
            chosen = actor(states)
            value = values(critics[:1], states, chosen)
            loss = mse_loss(chosen, actions) - 2.5 * value.mean() / value.abs().mean().detach()
            loss.backward(inputs=list(actor.parameters()))
            for old, new in zip(slow.parameters(), live.parameters(), strict=True):
                old.lerp_(new.detach(), 0.01)
        optimizer.step()
    return actor


@torch.no_grad()
def mean_return(actor, stats, episodes):
    env = rlstats.gymnasium.NormalizeObservation(gymnasium.make("Pendulum-v1"), stats, preset="td3bc")
    env, total = rlstats.gymnasium.DenormalizeAction(env, stats, preset="minmax"), 0.0
    for seed in range(episodes):
        state, over = env.reset(seed=seed)[0], False
        while not over:
            state, reward, terminated, truncated, _ = env.step(actor(torch.from_numpy(state)).numpy())
            total, over = total + reward, terminated or truncated
    return total / episodes


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    stats = rlstats.fit(DATA)
    actor = train(stats, int(sys.argv[1]) if sys.argv[1:] else 5000)
    print(f"mean return of the data: {stats.episodes['return'].mean.item():.0f}")
    print(f"mean return of the policy: {mean_return(actor, stats, 20):.0f}")
