"""Statistics made with NumPy alone, so that these tests do not depend on the scan."""

import numpy as np

from rlstats import FieldStats, Stats


def fitted(data, name="x", levels=(0.01, 0.1, 0.5, 0.9, 0.99), **details):
    values = np.asarray(data, np.float64)
    shape = values.shape[1:]
    low, high = values.min(0), values.max(0)
    var = np.where(low == high, 0, values.var(0))
    found = {"mean": np.where(low == high, low, values.mean(0)), "var": var, "std": np.sqrt(var)}
    found |= {"count": np.full(shape, len(values)), "min": low, "max": high}
    quantiles = {level: np.asarray(np.quantile(values, level, axis=0)) for level in levels}
    details = {"rows": len(values), "row_shape": shape, "dtype": np.asarray(data).dtype.name} | details
    return FieldStats(
        name, shape, {k: np.asarray(v) for k, v in found.items()}, quantiles=quantiles, **details
    )


def stats_of(fields, roles=None, returns=None, **details):
    """`roles` maps field names to roles; `returns` holds one number per episode."""
    episodes = {} if returns is None else {"return": fitted(returns), "length": fitted(np.ones(len(returns)))}
    entries = {name: fitted(data, name, role=(roles or {}).get(name)) for name, data in fields.items()}
    return Stats(entries, details.pop("episodes", {}) | episodes, **details)
