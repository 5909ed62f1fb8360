import json

import numpy as np

import builders
import rlstats


def fields(datasets, **options):
    return json.loads(rlstats.fit(datasets, **options).to_json())["fields"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def small_file(path, seed=0):
    return builders.write_hdf5(path, {"x": noise(50_000, 2, seed=seed)})
