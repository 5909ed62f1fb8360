"""How each kind of owner stores one episode, and what the rows then mean."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

FLAT, GROUPS, FILES, PADDED, ENVIRONMENTS = "flat", "groups", "files", "padded", "environments"


class Convention(NamedTuple):
    store: Callable
    """From an episode of the model to the arrays that are stored of it."""
    arrangements: tuple
    has_final: bool
    ends: str | None
    """The true rule, where episodes lie end to end."""
    truth: dict
    """The other true answers, as keywords of `rlstats.open`."""
    names: tuple = ("observations", "actions", "rewards")
    endings: str = "any"
    """Or `limited`: all that are cut short have the longest length. Or `goal`: terminations do not end them.
    Or `never`: nothing terminates.
    """
    rewards: tuple = ("dense", "sparse", "last", "zero", "nan")
    may_be_unfinished: bool = False
    always_asks: bool = False


def last(episode):
    return (np.arange(len(episode["actions"])) == len(episode["actions"]) - 1) & episode["finished"]


def timeouts(episode):
    return last(episode) & ~episode["terminals"]


def steps(episode, names=("observations", "actions", "rewards")):
    return dict(
        zip(names, (episode["observations"][:-1], episode["actions"], episode["rewards"]), strict=True)
    )


def transitions(episode):
    return steps(episode) | {"next_observations": episode["observations"][1:]}


def flags(episode):
    return {"terminals": episode["terminals"], "timeouts": timeouts(episode)}


def before(values, blank=0):
    return np.concatenate([np.full_like(values[:1], blank), values])


def after(values, blank=0):
    return np.concatenate([values, np.full_like(values[:1], blank)])


def time_step_flags(episode):
    rows = np.arange(len(episode["observations"]))
    return {"is_first": rows == 0, "is_last": rows == rows[-1], "is_terminal": before(episode["terminals"])}


def with_final_row(episode, actions, rewards):
    return {"observation": episode["observations"], "action": actions, "reward": rewards}


def td3(episode):
    arrays = steps(episode, ("state", "action", "reward")) | {"next_state": episode["observations"][1:]}
    return arrays | {"reward": episode["rewards"][:, None], "not_done": 1.0 - episode["terminals"][:, None]}


def robot_builder(episode):
    arrays = steps(episode, SINGULAR) | {"is_first": np.arange(len(episode["actions"])) == 0}
    return arrays | {"is_last": last(episode), "is_terminal": episode["terminals"]}


def dm_env(episode):
    discount = before(1.0 - episode["terminals"], 1)
    return with_final_row(episode, before(episode["actions"]), before(episode["rewards"])) | {
        "discount": discount
    }


def robohive(episode):
    return {
        "observations": episode["observations"],
        "actions": after(episode["actions"].astype("f4"), np.nan),
        "rewards": before(episode["rewards"], -0.87),
        "done": before(episode["terminals"]),
    }


def ogbench(episode):
    arrays = {"observations": episode["observations"], "qpos": episode["observations"][:, :1]}
    arrays |= {"qvel": episode["observations"][:, 1:], "terminals": before(last(episode))}
    return arrays | {"actions": after(episode["actions"], 1)}


def stated(terminations, time_limit="none", **more):
    return {"terminations": terminations, "time_limit": time_limit, "last_row": "step"} | more


def final(terminations, **offsets):
    return stated(terminations, last_row="final-observation", offsets=offsets)


SINGULAR = ("observation", "action", "reward")
ANYWHERE = (FLAT, GROUPS, FILES, PADDED, ENVIRONMENTS)
CONVENTIONS = {
    "d4rl": Convention(
        lambda e: steps(e) | flags(e),
        ANYWHERE,
        False,
        "terminals+timeouts",
        stated("terminals"),
        may_be_unfinished=True,
    ),
    "d4rl with next observations": Convention(
        lambda e: transitions(e) | flags(e),
        ANYWHERE,
        True,
        "terminals+timeouts",
        stated("terminals"),
        may_be_unfinished=True,
    ),
    "gymnasium": Convention(
        lambda e: (
            steps(e)
            | {"observations": e["observations"], "terminations": e["terminals"], "truncations": timeouts(e)}
        ),
        (FLAT, GROUPS, FILES, PADDED),
        True,
        "terminations+truncations",
        stated("terminations"),
    ),
    "antmaze": Convention(
        lambda e: steps(e) | {"terminals": e["terminals"], "timeouts": last(e)},
        (FLAT,),
        False,
        "timeouts",
        stated("terminals"),
        endings="goal",
    ),
    "masks": Convention(
        lambda e: transitions(e) | {"terminals": last(e) * 1.0, "masks": 1.0 - e["terminals"]},
        (FLAT, GROUPS),
        True,
        "terminals",
        stated("zeros:masks"),
        endings="goal",
    ),
    "jaxrl": Convention(
        lambda e: transitions(e) | {"dones_float": last(e) * 1.0, "masks": 1.0 - e["terminals"]},
        (FLAT,),
        True,
        "dones_float",
        stated("zeros:masks"),
    ),
    "td3": Convention(
        td3,
        (FLAT,),
        True,
        "zeros:not_done+jump",
        stated("zeros:not_done"),
        ("state", "action", "reward"),
        may_be_unfinished=True,
    ),
    "old gym": Convention(
        lambda e: steps(e) | {"dones": last(e), "infos/TimeLimit.truncated": timeouts(e)},
        (FLAT, GROUPS, FILES),
        False,
        "dones",
        stated("dones", "infos/TimeLimit.truncated"),
    ),
    "merged dones": Convention(
        lambda e: steps(e) | {"dones": last(e)}, ANYWHERE, False, "dones", stated("dones"), endings="limited"
    ),
    "done stored as terminals": Convention(
        lambda e: steps(e) | {"terminals": last(e), "timeouts": timeouts(e)},
        (FLAT, GROUPS),
        False,
        "terminals+timeouts",
        stated("terminals"),
        endings="limited",
    ),
    "discounts": Convention(
        lambda e: transitions(e) | {"discount": 1.0 - e["terminals"]},
        (FLAT,),
        True,
        "jump",
        stated("zeros:discount"),
    ),
    "qlearning dump": Convention(
        lambda e: transitions(e) | {"terminals": e["terminals"]},
        (FLAT,),
        True,
        "terminals+jump",
        stated("terminals"),
        may_be_unfinished=True,
    ),
    "ring buffer": Convention(
        lambda e: steps(e) | {"episode_id": np.full(len(e["actions"]), e["id"])},
        (FLAT,),
        False,
        "ids:episode_id",
        stated("none"),
        endings="never",
    ),
    "bare rollouts": Convention(
        steps, (FLAT,), False, "every:LIMIT", stated("none"), endings="never", always_asks=True
    ),
    "rlds": Convention(
        lambda e: with_final_row(e, after(e["actions"]), after(e["rewards"])) | time_step_flags(e),
        (FLAT, GROUPS, FILES),
        True,
        "is_last",
        final("is_terminal", action=0, reward=0),
        SINGULAR,
    ),
    "robot builder": Convention(
        robot_builder,
        (FLAT, GROUPS, FILES),
        False,
        "is_last",
        stated("is_terminal"),
        SINGULAR,
        rewards=("last", "dense", "zero"),
    ),
    "dreamer": Convention(
        lambda e: with_final_row(e, before(e["actions"]), before(e["rewards"])) | time_step_flags(e),
        (FLAT, GROUPS, FILES),
        True,
        "is_last",
        final("is_terminal", action=1, reward=1),
        SINGULAR,
    ),
    "dm_env": Convention(
        dm_env, (GROUPS, FILES), True, None, final("zeros:discount", action=1, reward=1), SINGULAR
    ),
    "td-mpc2": Convention(
        lambda e: with_final_row(e, before(e["actions"].astype("f4"), np.nan), before(e["rewards"], np.nan)),
        (GROUPS, FILES, PADDED),
        True,
        None,
        final("none", action=1, reward=1),
        SINGULAR,
        endings="never",
    ),
    "robohive": Convention(
        robohive,
        (GROUPS, FILES),
        True,
        None,
        final("done", actions=0, rewards=1),
        endings="limited",
        rewards=("dense",),
    ),
    "ogbench": Convention(
        ogbench,
        (FLAT,),
        True,
        "terminals",
        final("none", actions=0),
        ("observations", "actions", None),
        endings="never",
    ),
}
