"""Files that other projects wrote."""

import warnings
from contextlib import closing

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
import zarr

import rlstats
from conftest import PUBLIC_DATA
from rlstats.files.places import locate
from rlstats.storage.discovery import candidates, kind_of
from rlstats.storage.registry import open_store
from support import AS_FILLED

FORMATS = sorted(str(path.relative_to(PUBLIC_DATA)) for path in PUBLIC_DATA.glob("formats/*/*")) or [
    "formats"
]
REFUSALS = {
    "test_byteshuffle_compressed_datasets_latest.hdf5": "marked as open for writing",
    "test_userblock_earliest.hdf5": "holds no episodes",
    "test_userblock_latest.hdf5": "holds no episodes",
    "v2_array_pcodec_C.zarr": "pip install pcodec",
}


def library_arrays(path):
    if path.is_file():
        with h5py.File(path) as file:
            names = []
            file.visit_links(names.append)
            found = {name: file.get(name) for name in names}
            return {
                name: np.asarray(a[()])
                for name, a in found.items()
                if isinstance(a, h5py.Dataset) and a.shape
            }
    if path.name == "nested_legacy.zarr":  # zarr itself reads zeros here.
        path = path.with_name("nested.zarr")
    root = zarr.open(path / "group" if path.name.startswith("sharded") else path, mode="r")
    nodes = {"data": root} if isinstance(root, zarr.Array) else dict(root.members(max_depth=None))
    return {name: node[...] for name, node in nodes.items() if isinstance(node, zarr.Array)}


@pytest.mark.parametrize("name", FORMATS)
def test_every_numeric_array_of_every_format(public_data, name):
    path = public_data / name
    refusal = REFUSALS.get(path.name)
    try:
        with warnings.catch_warnings(action="ignore"):
            arrays = {} if refusal else library_arrays(path)
    except (ValueError, KeyError):
        refusal = "lacks a codec"
    if refusal:
        with pytest.raises(rlstats.RlstatsError, match=refusal):
            rlstats.fit(path)
        return
    report = rlstats.inspect(path)
    assert report.fields
    (found,) = candidates(locate(path))
    with closing(open_store(found, kind_of(found, required=True))) as store:
        for array in store.arrays():
            if array.spec.numeric and array.path in arrays:
                read = (
                    store.read(array, 0, array.spec.shape[0]) if array.spec.shape else store.read_whole(array)
                )
                np.testing.assert_array_equal(read, arrays[array.path])
    # Each fit lists the whole file, and some hold hundreds of arrays that differ in little.
    for key, values in list(arrays.items())[:: len(arrays) // 3 + 1]:
        if values.dtype.kind not in "biuf" or not values.size:
            assert not report.fields[key].fit
        elif not np.isfinite(values).any():
            with pytest.raises(rlstats.RlstatsError, match="is NaN"):
                rlstats.fit(path, keys=key)
        else:
            field = rlstats.fit(path, keys=key, nonfinite="skip", per="field", description=AS_FILLED)[key]
            finite = values[np.isfinite(values)].astype(float)
            assert (field.count, field.min, field.max) == (finite.size, finite.min(), finite.max())
            np.testing.assert_allclose(
                [field.mean, field.std], [finite.mean(), finite.std()], rtol=1e-12, atol=1e-14
            )


@pytest.mark.parametrize(
    ("name", "layout", "episodes", "unfinished", "steps"),
    [
        ("minari-door-human-v2", "minari", 25, 0, 6729),
        ("d3rlpy-cartpole.h5", "d3rlpy-v1", 1582, 0, 99866),
        ("maze2d-umaze.hdf5", "d4rl", 137, 1, 10000),
        ("soccer-expert.hdf5", "d4rl", 20, 0, 10000),
        ("soccer-random.hdf5", "d4rl", 2, 1, 1000),
        ("maniskill", "maniskill", 2, 0, 100),
    ],
)
def test_real_datasets(public_data, name, layout, episodes, unfinished, steps):
    path = public_data / "datasets" / name
    report = rlstats.inspect(path)
    assert (report.layout, report.episodes, report.unfinished_episodes, report.steps) == (
        layout,
        episodes,
        unfinished,
        steps,
    )
    arrays = library_arrays(path if path.is_file() else next(path.rglob("*.h*5")))
    for key, field in rlstats.fit(path, quantiles=True).items():
        values = np.concatenate([a for n, a in arrays.items() if key in (n, n.partition("/")[2])]).astype(
            np.longdouble
        )
        assert field.rows == len(values)
        assert np.all(abs(field.mean - values.mean(0)) <= 1e-12 * (abs(values.mean(0)) + values.std(0)))
        np.testing.assert_allclose(field.std, values.std(0).astype(float), rtol=1e-9, atol=1e-18)
        assert np.array_equal(field.quantiles[0.99], np.quantile(values.astype(float), 0.99, axis=0))


def test_returns_match_the_attributes_that_minari_recorded(public_data):
    path = public_data / "datasets/minari-door-human-v2"
    with h5py.File(path / "data/main_data.hdf5") as file:
        attributes = dict(file["episode_10"].attrs)
    stats = rlstats.fit(path, episodes="10")
    assert stats.episodes["return"].mean == pytest.approx(attributes["rewards_sum"], rel=1e-12)
    assert stats["rewards"].std == pytest.approx(attributes["rewards_std"], rel=1e-12)


def test_unequal_widths_are_refused(public_data):
    paths = sorted(public_data.glob("datasets/soccer-*"))
    with pytest.raises(rlstats.RlstatsError, match=r"soccer-random.hdf5: observations: .*\(12,\).*\(8,\)"):
        rlstats.fit(paths)
    with pytest.raises(rlstats.RlstatsError, match="shape of observations"):
        rlstats.merge([rlstats.fit(path) for path in paths])
