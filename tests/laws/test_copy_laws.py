"""Reading a copy gives what the model gives for the chosen steps, whatever the source and the target."""

import os

import numpy as np
import pytest

import rlstats
from laws import model
from laws.conventions import CONVENTIONS
from laws.test_laws import GAMMA, SEEDS, case  # noqa: F401
from rlstats.arguments import WRITTEN_LAYOUTS

NAMES = {
    "d4rl": ("observations", "actions", "rewards"),
    "robomimic": ("obs/", "actions", "rewards"),
    "replay-buffer": ("state", "action", "reward"),
    "act": ("observations/qpos", "action", "reward"),
    "minari": ("observations", "actions", "rewards"),
    "lerobot": ("observation.state", "action", "next.reward"),
    "lerobot-v2": ("observation.state", "action", "next.reward"),
}


def cut(episode, first, stop, every):
    """Each kept step stands for those up to the next: their rewards add up, and any of them may terminate."""
    starts = list(range(first, stop, every))
    spans = [slice(start, min(start + every, stop)) for start in starts]
    return {
        "observations": episode["observations"][[*starts, stop]],
        "actions": episode["actions"][starts],
        "rewards": np.array([episode["rewards"][span].sum() for span in spans]),
        "terminals": np.array([episode["terminals"][span].any() for span in spans]),
    }


# Writing is slow, so by default each convention is copied once.
@pytest.mark.parametrize(
    "case", SEEDS if "RLSTATS_LAW_SEEDS" in os.environ else SEEDS[-len(CONVENTIONS) :], indirect=True
)
def test_reading_a_copy_equals_the_view(case, request):  # noqa: F811
    seed, random, every = request.node.callspec.params["case"], case.random, 1
    # The conventions go round by the seed too, and this brings each of them to other targets.
    to = WRITTEN_LAYOUTS[(seed + seed // len(WRITTEN_LAYOUTS) // 3) % len(WRITTEN_LAYOUTS)]
    chosen = case.some_episodes()
    ranges = {n: (0, model.steps(case.episodes[n])) for n in chosen}
    options = {"to": to, "episodes": chosen, "fps": 60, "task": "Walk" if "lerobot" in to else None}
    if random.random() < 0.5:
        ranges |= {n: tuple(sorted(random.choice(ranges[n][1] + 1, 2, False).tolist())) for n in chosen[::2]}
        options |= {"keep_steps": dict(ranges), "every": (every := int(random.integers(1, 4)))}
    has_final, has_rewards = case.has_final, "rewards" in case.fields
    if to == "minari" and not has_final:
        ranges = {
            n: (first, first + (stop - first - 1) // every * every) for n, (first, stop) in ranges.items()
        }
        has_final = True
    episodes = [cut(case.episodes[n], *span, every) for n, span in ranges.items() if span[0] < span[1]]
    is_lossy = to == "minari" and not (case.has_final and has_rewards)
    if not episodes:
        pytest.skip("no episode has a second step")
    copy = case.folder / ("copy.zarr" if to == "d4rl" and seed % 2 else "copy")
    result = case.answered(lambda source: rlstats.copy(source, copy, allow_loss=is_lossy, **options))

    assert (result.episodes, result.steps) == (len(episodes), sum(map(model.steps, episodes)))
    names = {
        own: next(n for n in result.fields if n.startswith(name))
        for own, name in zip(case.fields, NAMES[to], strict=False)
    }
    written = rlstats.open(copy)
    for found, episode in zip(written, episodes, strict=True):
        for own, name in names.items():
            expected = episode[own][: len(found[name])]
            np.testing.assert_allclose(
                found[name].reshape(expected.shape), expected, 1e-6, 1e-6, err_msg=name
            )
    if expected := model.epoch(episodes, has_final, None, 1, GAMMA):
        keys = [names["observations"], names["actions"]]
        (batch,) = rlstats.Loader(copy, 10_000, keys, shuffle=False, n_step=1, gamma=GAMMA)
        np.testing.assert_array_equal(batch["terminals"], expected["terminals"])
        np.testing.assert_array_equal(batch[f"next_{keys[0]}"], expected["next_observations"])
