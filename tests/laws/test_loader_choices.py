"""Laws for a Loader that is given a choice of episodes and steps."""

import numpy as np
import pytest

import rlstats
from laws import model
from laws.test_laws import GAMMA, SEEDS, assert_served, case  # noqa: F401

# The seeds go through the conventions in turn, so a third of the usual ones has each convention.
A_THIRD = -(-len(SEEDS) // 3)


def cut(episode, first, stop):
    """The episode as if only these steps had been recorded."""
    kept = {name: episode[name][first:stop] for name in ("actions", "rewards", "terminals")}
    return episode | kept | {"observations": episode["observations"][first : stop + 1]}


@pytest.mark.parametrize("case", SEEDS[:A_THIRD], indirect=True)
def test_kept_steps_are_served_as_if_no_others_were_recorded(case):  # noqa: F811
    dataset, chosen = case.told(), case.some_episodes()
    numbers, lengths = [episode.number for episode in dataset], list(map(model.steps, case.episodes))
    kept = [sorted(case.random.choice(length + 1, 2, replace=False).tolist()) for length in lengths]
    episodes = [cut(episode, *ends) for episode, ends in zip(case.episodes, kept, strict=True)]
    keys = ["observations", "actions"] + ["rewards", "returns_to_go"] * (not case.drawn.has_nan)
    case.fields = case.fields | {"timesteps": "timesteps", "episodes": "episodes"}
    # For each kept step: its episode's position, and its place among the kept and among the stored steps.
    owners, timesteps, steps = np.transpose(
        [(owner, step - ends[0], step) for owner, ends in enumerate(kept) for step in range(*ends)]
    )
    choice = {"keep_steps": dict(zip(numbers, kept, strict=True)), "episodes": [numbers[n] for n in chosen]}
    for n_step, offsets in ((int(case.random.integers(1, 4)), None), (None, [-1, 0, 2])):
        if expected := model.epoch(episodes, case.has_final, chosen, n_step, GAMMA, offsets):
            at = expected["rows"]
            expected["rows"] = (np.cumsum([0, *lengths])[owners] + steps)[at]
            expected |= {"timesteps": timesteps[at], "episodes": np.array(numbers)[owners[at]]}
            options = {"n_step": n_step, "steps": offsets and {case.fields["actions"]: offsets}}
            asked = [*keys, "timesteps", "episodes"]
            case.served(dataset, asked, steps=options["steps"])  # Its tables must not serve the view.
            assert_served(case.served(dataset, asked, **choice, **options), expected)


@pytest.mark.parametrize("case", SEEDS[-A_THIRD:], indirect=True)
def test_a_loader_serves_what_select_gives(case):  # noqa: F811
    dataset, action = case.told(), case.fields["actions"]
    choices = [{"trim_idle": True}]
    if len(dataset) > 1:
        choices += [{"hold_out": 0.4, "split_seed": 3, "split": split} for split in ("train", "val")]
    if "rewards" in case.fields and not case.drawn.has_nan:
        choices.append({"best": 0.5})
    for choice in choices:
        episodes = list(dataset.select(**choice))
        (batch,) = rlstats.Loader(dataset, 10**6, [action, "episodes"], shuffle=False, **choice)
        np.testing.assert_array_equal(batch[action], np.concatenate([one[action] for one in episodes]))
        assert batch["episodes"].tolist() == [one.number for one in episodes for _ in range(one.steps)]
