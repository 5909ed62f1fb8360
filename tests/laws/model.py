"""What every command should give, as plain loops over episodes. It imports nothing from rlstats.

An episode of T steps is a dict: `observations` has T+1 rows, and `actions`, `rewards` and `terminals` have T.
`has_final` says whether the last of those observations was stored at all.
"""

import numpy as np


def steps(episode):
    return len(episode["actions"])


def rows(episodes, name, has_final):
    """The rows that a statistic of this field is taken over."""
    keeps_final = name == "observations" and has_final
    return np.concatenate([episode[name][: steps(episode) + keeps_final] for episode in episodes])


def statistics(values):
    values = np.asarray(values, np.float64)
    return {
        "count": np.isfinite(values).sum(axis=0),
        "mean": np.nanmean(values, axis=0),
        "std": np.nanstd(values, axis=0),
        "min": np.nanmin(values, axis=0),
        "max": np.nanmax(values, axis=0),
    }


def returns(episodes):
    """A reward that is NaN adds nothing."""
    return np.array([np.nansum(episode["rewards"], dtype=np.float64) for episode in episodes])


def running_returns(episodes, gamma):
    """The discounted sum of the rewards so far, at every step."""
    sums = []
    for episode in episodes:
        total = 0.0
        for reward in np.nan_to_num(episode["rewards"]).tolist():
            total = gamma * total + reward
            sums.append(total)
    return np.array(sums)


def returns_to_go(episode, gamma):
    rewards = episode["rewards"].tolist()
    return np.array([sum(gamma**i * r for i, r in enumerate(rewards[t:])) for t in range(len(rewards))])


def action_chunks(episodes, horizon):
    """The actions of each step's chunk, end to end. Past the episode's end its last action repeats."""
    return np.array(
        [
            episode["actions"][min(t + ahead, steps(episode) - 1)]
            for episode in episodes
            for t in range(steps(episode))
            for ahead in range(horizon)
        ]
    )


def zscore(values, fitted):
    """`fitted` are the rows that the statistics were taken over."""
    fitted = np.asarray(fitted, np.float64)
    return (values - fitted.mean(axis=0)) / fitted.std(axis=0)


def chances_by_reward(episodes):
    """Of each step being drawn, where its priority is its reward scaled from the least to the greatest."""
    rewards = rows(episodes, "rewards", False).astype(np.float64)
    priorities = (rewards - rewards.min()) / (rewards.max() - rewards.min())
    return priorities / priorities.sum()


def window(values, at, offsets):
    """The rows around one, with the nearest in place of those that do not exist, and which do."""
    exists = [0 <= at + offset < len(values) for offset in offsets]
    return np.array([values[min(max(at + offset, 0), len(values) - 1)] for offset in offsets]), exists


def transition(episode, t, n_step, gamma, has_final):
    """What follows step t, or None if the observation that it leads to is needed and was not stored."""
    last = steps(episode) if has_final or episode["terminals"][-1] else steps(episode) - 1
    if t >= last:
        return None
    taken, reward, terminal = 0, 0.0, False
    while taken < n_step and t + taken < last and not terminal:
        reward += gamma**taken * float(episode["rewards"][t + taken])
        terminal = bool(episode["terminals"][t + taken])
        taken += 1
    arrival = min(t + taken, steps(episode) - (not has_final))
    return {
        "rewards": reward,
        "terminals": terminal,
        "discounts": 0.0 if terminal else gamma**taken,
        "next_observations": episode["observations"][arrival],
    }


def epoch(episodes, has_final, chosen=None, n_step=None, gamma=0.99, offsets=None):
    """All that a Loader serves, in order. `offsets` are a window of actions."""
    served, row = [], -1
    for number, episode in enumerate(episodes):
        to_go = returns_to_go(episode, gamma)
        for t in range(steps(episode)):
            row += 1
            example = {name: episode[name][t] for name in ("observations", "actions", "rewards")}
            example |= {"rows": row, "returns_to_go": to_go[t]}
            if offsets:
                example["actions"], example["actions_mask"] = window(episode["actions"], t, offsets)
            following = transition(episode, t, n_step, gamma, has_final) if n_step else {}
            if following is not None and (chosen is None or number in chosen):
                served.append(example | following)
    return {name: np.array([example[name] for example in served]) for name in served[0]} if served else {}
