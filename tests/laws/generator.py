"""Draws episodes and a convention, and stores them in an arrangement, a format and a chunking.

So the truth about every dataset is known. It leaves out only what no reader could tell from other data, and
the comments say where.
"""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from builders import write_hdf5, write_zarr
from laws.conventions import CONVENTIONS, ENVIRONMENTS, FILES, FLAT, GROUPS, PADDED, Convention
from rlstats.tuning import Tuning

FORMATS = ("hdf5", "chunked hdf5", "gzip hdf5", "npz", "zarr")
# Few conventions allow environments, so chance would leave them out of the default rounds of the laws.
ENVIRONMENT_SEEDS = (8, 21, 43)


@dataclass
class Drawn:
    story: str
    """What was drawn, for the report of a failure."""
    episodes: list
    convention: Convention
    stores: dict
    """The arrays of each file."""
    truth: dict
    """All true answers, as keywords of `rlstats.open`."""
    is_ordinary: bool
    """Whether it is like a real dataset of a known convention, and so must be read without a question."""
    has_nan: bool

    @property
    def fields(self):
        """From the model's names to the stored ones."""
        pairs = zip(("observations", "actions", "rewards"), self.convention.names, strict=True)
        return {own: stored for own, stored in pairs if stored}

    def write(self, folder, form, random):
        paths = [write(Path(folder), name, arrays, form, random) for name, arrays in self.stores.items()]
        return paths[0] if list(self.stores) == ["data"] else Path(folder)


def draw_tuning(random):
    """About half of the block sizes and switches, shrunk so that small data is cut up as large data is."""
    small = {name: int(random.choice([16, 200, 3000])) for name in vars(Tuning())}
    return {name: size for name, size in small.items() if random.random() < 0.5}


def write(folder, name, arrays, form, random):
    folder.mkdir(parents=True, exist_ok=True)
    if form == "npz":
        (np.savez if random.random() < 0.5 else np.savez_compressed)(folder / f"{name}.npz", **arrays)
        return folder / f"{name}.npz"
    if form == "zarr":
        return write_zarr(folder / f"{name}.zarr", arrays, int(random.choice([2, 3])))
    if form == "hdf5":
        return write_hdf5(folder / f"{name}.h5", arrays)
    with h5py.File(folder / f"{name}.h5", "w") as file:
        for key, values in arrays.items():
            chunks = tuple(int(random.integers(1, n + 1)) for n in np.shape(values)) or None
            compression = "gzip" if chunks and form == "gzip hdf5" else None
            file.create_dataset(key, data=values, chunks=chunks, compression=compression)
    return folder / f"{name}.h5"


def draw_rewards(random, steps, kind):
    dense = random.normal(1, 1, steps).astype("f4")
    if kind == "nan" and steps > 2:
        dense[random.integers(1, steps - 1)] = np.nan
    is_set = {"sparse": random.random(steps) < 0.15, "last": np.arange(steps) == steps - 1, "zero": False}
    return np.where(is_set.get(kind, True), dense, 0).astype("f4")


def draw_episode(random, steps, terminates, rewards, is_discrete, endings):
    start = random.normal(0, 3, 3) + 10
    terminals = (np.arange(steps) == steps - 1) & terminates
    if endings == "goal":
        terminals = (np.arange(steps) >= random.integers(steps)) & terminates
    return {
        "observations": (start + random.normal(0, 0.05, (steps + 1, 3)).cumsum(0)).astype("f4"),
        "actions": random.integers(0, 3, steps)
        if is_discrete
        else random.normal(size=(steps, 2)).astype("f4"),
        "rewards": draw_rewards(random, steps, rewards),
        "terminals": terminals,
        "finished": True,
    }


def draw_endings(random, convention, is_ordinary):
    """The length of each episode, whether it terminates, and the time limit."""
    count = int(random.integers(12, 18) if is_ordinary else random.integers(2, 9))
    limit = int(random.integers(24, 40) if is_ordinary else random.integers(9, 16))
    shortest = 4 if is_ordinary or convention.ends == "ids:episode_id" else 1
    terminates = random.random(count) < random.choice([0.4] if is_ordinary else [0, 0.5, 1])
    lengths = random.integers(shortest, limit - 4 * is_ordinary, count)
    if convention.endings == "never":
        terminates[:] = False
    if convention.endings == "limited":
        # A single episode that reaches the limit looks just like one that terminated there.
        terminates[: 8 if is_ordinary else 2 * (not terminates.all())] = False
        terminates[-1] |= is_ordinary
    if convention.endings == "goal" or convention.always_asks:
        lengths[:] = limit
    elif convention.endings == "limited" or is_ordinary or random.random() < 0.5:
        lengths[~terminates] = limit
    order = random.permutation(count)
    return lengths[order], terminates[order], limit


def draw(seed, name=None):
    random = np.random.default_rng(seed)
    name = name or list(CONVENTIONS)[seed % len(CONVENTIONS)]
    convention, is_ordinary = CONVENTIONS[name], random.random() < 0.5
    arrangement, rewards = random.choice(convention.arrangements), random.choice(convention.rewards)
    arrangement = ENVIRONMENTS if seed in ENVIRONMENT_SEEDS else arrangement
    is_discrete = random.random() < 0.25
    lengths, terminates, limit = draw_endings(random, convention, is_ordinary)
    if arrangement == ENVIRONMENTS:  # The second environment has the first one's lengths in another order.
        order = np.append(np.arange(len(lengths)), random.permutation(len(lengths)))
        lengths, terminates = lengths[order], terminates[order]
    episodes = [
        draw_episode(random, int(steps), ends, rewards, is_discrete, convention.endings)
        for steps, ends in zip(lengths, terminates, strict=True)
    ]
    for number, episode in enumerate(episodes):  # The newest episode of a ring buffer lies at both ends.
        episode["id"] = 7 + number % max(len(episodes) - 1, 2)
    if convention.may_be_unfinished and arrangement == FLAT and random.random() < 0.4:
        episodes[-1] |= {"finished": False, "terminals": np.zeros(lengths[-1], bool)}
    truth = dict(convention.truth)
    if convention.endings == "limited" and not terminates.all():
        truth["time_limit"] = limit
    ends = convention.ends and convention.ends.replace("LIMIT", str(limit))
    stores, answers = ARRANGE[arrangement]([convention.store(e) for e in episodes], ends, random)
    story = f"seed {seed}: {name}, {answers}, {rewards} rewards, discrete {is_discrete}, steps {lengths}"
    is_ordinary &= not convention.always_asks and not is_discrete
    # Environments that always end together look just like agents.
    is_ordinary &= arrangement != ENVIRONMENTS or not np.array_equal(*np.split(lengths, 2))
    return Drawn(story, episodes, convention, stores, truth | answers, is_ordinary, rewards == "nan")


def joined(stored):
    return {name: np.concatenate([arrays[name] for arrays in stored]) for name in stored[0]}


def end_to_end(stored, ends, random):
    arrays, answers = joined(stored), {"layout": "flat", "episode_ends": ends, "padding": "none"}
    rows = {len(values) for values in arrays.values()}
    if random.random() < 0.3 and len(rows) == 1:  # A buffer that was saved before it was full.
        spare = int(random.integers(2, 50))
        arrays = {name: np.insert(v, [len(v)] * spare, 0, axis=0) for name, v in arrays.items()}
        arrays |= {"size": rows.pop()} if random.random() < 0.5 else {}
        answers["padding"] = "zeros"
    return {"data": arrays}, answers


def in_groups(stored, ends, random):
    word = random.choice(["Trial", "run_", "rollouts/ep"])
    arrays = {f"{word}{n}/{name}": v for n, own in enumerate(stored) for name, v in own.items()}
    return {"data": arrays}, {"episode_pattern": word + "{episode}/{field}", "episode_ends": "none"}


def in_files(stored, ends, random):
    return {f"take{n}": arrays for n, arrays in enumerate(stored)}, {"layout": "flat", "episode_ends": "none"}


def padded(stored, ends, random):
    lengths = np.array([min(map(len, arrays.values())) for arrays in stored])
    longest = lengths.max() + random.choice([0, 0, 3])
    how = random.choice(["zeros", "repeats", "lengths", "mask"])
    # Where every episode has one row, repeating it looks just like standing still.
    how = "zeros" if how == "repeats" and lengths.max() < 3 else how

    def filled(values, spare):
        filler = values[-1] if how == "repeats" else 0
        return np.insert(values, [len(values)] * spare, filler, axis=0)

    arrays = {
        name: np.stack([filled(own[name], longest - n) for own, n in zip(stored, lengths, strict=True)])
        for name in stored[0]
    }
    marks = {"lengths": lengths, "mask": np.arange(longest) < lengths[:, None]}
    arrays |= {how: marks[how]} if how in marks else {}
    rule = f"{how}:{how}" if how in marks else str(how)
    return {"data": arrays}, {"layout": "episode-axis", "episode_ends": "none", "padding": rule}


def as_environments(stored, ends, random):
    """Two environments, which each run the same number of steps and are reset as their episodes end."""
    arrays = {name: np.stack(np.split(values, 2), axis=1) for name, values in joined(stored).items()}
    return {"data": arrays}, {"layout": "environment-axis", "episode_ends": ends, "padding": "none"}


ARRANGE = {
    FLAT: end_to_end,
    GROUPS: in_groups,
    FILES: in_files,
    PADDED: padded,
    ENVIRONMENTS: as_environments,
}
