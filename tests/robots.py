"""Small robot datasets with named joints, and comparisons with NumPy."""

import json

import numpy as np

from builders import make_episodes
from storage.tables.builders import write_lerobot


def write_robot(root, episodes, version="v2.1", *, state=None, action=None, modality=None, **info):
    """`state` and `action` name the columns. `info` goes into meta/info.json."""
    write_lerobot(root, episodes, version, pictures=False)
    path = root / "meta/info.json"
    document = json.loads(path.read_text()) | info
    document["features"]["observation.state"]["names"], document["features"]["action"]["names"] = (
        state,
        action,
    )
    path.write_text(json.dumps(document))
    if modality:
        spans = {
            side: {name: {"start": start, "end": end} for name, (start, end) in groups.items()}
            for side, groups in modality.items()
        }
        (root / "meta/modality.json").write_text(json.dumps(spans))
    return root


def arm_episodes(state=3, action=2, lengths=(9, 4, 12, 1, 7), seed=0):
    random, episodes = np.random.default_rng(seed), make_episodes(lengths, seed, state)
    return [e | {"actions": random.normal(size=(len(e["actions"]), action)).astype("f4")} for e in episodes]


def assert_describes(field, values):
    values = np.asarray(values, np.float64)
    assert (field.rows, field.shape) == (len(values), values.shape[1:])
    assert np.array_equal(field.count, np.isfinite(values).sum(0))
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(field.values[name], getattr(np, f"nan{name}")(values, 0), 1e-11, 1e-12)
    for level, found in field.quantiles.items():
        np.testing.assert_allclose(found, np.nanquantile(values, level, axis=0), 1e-11, 1e-12)


def numbers_of(stats):
    document = json.loads(stats.to_json())
    return [document.get(key) for key in ("fields", "episodes", "groups")]
