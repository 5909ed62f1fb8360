"""Read datasets with the libraries themselves, and say what a copy should hold."""

import hashlib
import warnings
from pathlib import Path

import h5py
import numpy as np
import zarr

import rlstats


def read_all(path):
    """Every array by its path, following links."""
    path = Path(path)
    if path.is_file() and h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            return dict(_hdf5_arrays(file, "", ()))
    if path.is_file() or any((path / name).exists() for name in (".zgroup", ".zarray", "zarr.json")):
        root = open_zarr(path)
        members = [("", root)] if isinstance(root, zarr.Array) else root.members(max_depth=None)
        return {name: node[...] for name, node in members if isinstance(node, zarr.Array)}
    stores = [entry for entry in sorted(path.iterdir()) if entry.is_dir() or h5py.is_hdf5(entry)]
    return {f"{store.stem}/{name}": values for store in stores for name, values in read_all(store).items()}


def _hdf5_arrays(group, prefix, above):
    for name in group:
        node = group.get(name)
        if isinstance(node, h5py.Dataset):
            yield prefix + name, node[()]
        elif isinstance(node, h5py.Group) and node not in (*above, group):
            yield from _hdf5_arrays(node, f"{prefix}{name}/", (*above, group))


def open_zarr(path):
    with warnings.catch_warnings(action="ignore"):
        return zarr.open(zarr.storage.ZipStore(path, mode="r") if Path(path).is_file() else path, mode="r")


def assert_same(found, due):
    assert sorted(found) == sorted(due)
    for name, values in due.items():
        assert _equal(found[name], values), name


def _equal(found, due):
    if isinstance(due, h5py.Empty | bytes | str):
        return found == due
    found, due = np.asarray(found), np.asarray(due)
    if found.shape != due.shape or found.dtype.newbyteorder("=") != due.dtype.newbyteorder("="):
        return False
    if due.dtype.names:
        return all(_equal(found[member], due[member]) for member in due.dtype.names)
    if due.dtype.kind == "O":
        return all(map(_equal, found.ravel(), due.ravel()))
    return np.array_equal(found, due, equal_nan=due.dtype.kind in "fM")


def zscored(values, stats, dtype=None):
    """The default formula, stated on its own."""
    constant = stats.min == stats.max
    result = (values.astype(np.float64) - np.where(constant, stats.min, stats.mean)) / np.where(
        constant, 1, stats.std
    )
    return result.astype(dtype or (values.dtype if values.dtype.kind == "f" else np.float32))


def normalize(source, output, keys=None, **options):
    """Fit, then apply. Returns the statistics and the result."""
    stats = rlstats.fit(source, keys=keys, description=options.get("description"))
    return stats, rlstats.apply(source, stats, output, keys=keys, **options)


def checksum(path):
    files = [path] if path.is_file() else sorted(entry for entry in path.rglob("*") if entry.is_file())
    return {str(file.relative_to(path)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def noise(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).normal(50, 20, shape).astype(dtype)
