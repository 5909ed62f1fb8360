import json
import lzma
import shutil

import h5py
import numpy as np
import pytest

import rlstats
from builders import LAYOUTS, flat_arrays, make_episodes, write_d4rl, write_hdf5, write_zarr
from pipelines.apply.copies import assert_same, noise, normalize, read_all, zscored
from rlstats import RlstatsError
from rlstats.tuning import TUNING
from support import ROOT


def applied(tmp_path, arrays, keys=None, **options):
    source = write_hdf5(tmp_path / "in.h5", arrays)
    normalize(source, tmp_path / "out.h5", keys or list(arrays), force=True, **options)
    return read_all(tmp_path / "out.h5")


def test_known_answers(tmp_path):
    found = applied(
        tmp_path, {"bytes": np.uint8([0, 100, 200]), "flat": [5.0, 5.0, 5.0], "two": np.float16([10, 30])}
    )
    due = {"bytes": np.float32([-(1.5**0.5), 0, 1.5**0.5]), "flat": np.zeros(3), "two": np.float16([-1, 1])}
    assert_same(found, due)
    assert applied(tmp_path, {"x": [0, 2e-7]}, eps=1e-8)["x"] == pytest.approx([-10 / 11, 10 / 11])
    assert applied(tmp_path, {"x": [0, 2e-7]}, eps=1e-8, eps_mode="floor")["x"] == pytest.approx([-1, 1])
    found = applied(tmp_path, {"action": [10.0, 30.0], "observations": [1.0, 2.0]}, "action")
    assert_same(found, {"action": np.array([-1.0, 1.0]), "observations": np.array([1.0, 2.0])})


@pytest.mark.parametrize(
    ("dtype", "kernel_from"),
    [(dtype, 0) for dtype in ("float32", "float64", "uint8", "float16", ">f4", "int16", "bool")]
    + [("float32", 1 << 40)],
)
def test_the_copy_has_the_bits_of_the_normalizer(tmp_path, monkeypatch, dtype, kernel_from):
    monkeypatch.setattr(TUNING, "kernel_from_bytes", kernel_from)
    stored = (noise(150, 4, 5).clip(0, 120) * (noise(150, 4, 5, seed=1) > 40)).astype(dtype)
    cases = [
        ("element", {}, None),
        ("channel", {"preset": "minmax", "columns": "1:3"}, (64, 3, 2)),
        ("field", {"clip": "-0.5,1"}, (150, 1, 1)),
        ("element", {"preset": "sb3", "clip": 1, "multiply": -2}, (100, 4, 2)),
    ]
    for per, formula, chunks in cases:
        source = write_hdf5(tmp_path / "in.h5", {"x": stored}, chunks=chunks)
        stats = rlstats.fit(source, keys="x", per=per)
        result = rlstats.apply(source, stats, tmp_path / "out.h5", keys="x", force=True, **formula)
        due, found = stats.normalizer("x", **formula)(stored), read_all(tmp_path / "out.h5")["x"]
        assert found.astype(due.dtype).tobytes() == due.tobytes()
        assert found.dtype.name == due.dtype.name
        free = stats.normalizer("x", **formula | {"clip": None})(stored, "float64")
        assert result.fields["x"].clipped == np.count_nonzero(
            free != stats.normalizer("x", **formula)(stored, "float64")
        )


@pytest.mark.parametrize("shape", [(9, 20, 24, 3), (9, 3, 20, 24)])
def test_images_per_channel_and_back_to_the_same_bytes(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(TUNING, "kernel_from_bytes", 0)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    axes = tuple(axis for axis in range(4) if shape[axis] != 3)
    due = (images - images.mean(axes, keepdims=True)) / images.std(axes, keepdims=True)
    np.testing.assert_allclose(applied(tmp_path, {"image": images})["image"], due, rtol=0, atol=2e-7)
    rlstats.apply(tmp_path / "out.h5", None, tmp_path / "back.h5", inverse=True)
    assert_same(read_all(tmp_path / "back.h5"), {"image": images})


def test_row_axes(tmp_path):
    source = write_hdf5(tmp_path / "in.h5", {"x": noise(6, 5, 3)})
    stats = rlstats.fit(source, row_axes=2)
    rlstats.apply(source, stats, tmp_path / "out.h5", keys="x")
    assert_same(read_all(tmp_path / "out.h5"), {"x": zscored(noise(6, 5, 3), stats["x"])})


@pytest.mark.parametrize(
    ("kernel_from", "bad", "word"),
    [(0, np.nan, "NaN"), (0, -np.inf, "-infinity"), (1 << 40, np.inf, "infinity")],
)
def test_nonfinite_values(tmp_path, monkeypatch, kernel_from, bad, word):
    monkeypatch.setattr(TUNING, "kernel_from_bytes", kernel_from)
    episodes = make_episodes()
    stats = rlstats.fit(write_d4rl(tmp_path / "clean.h5", episodes))
    episodes[2]["observations"][0, 1] = bad
    source = write_d4rl(tmp_path / "in.h5", episodes)
    with pytest.raises(
        RlstatsError, match=f"in.h5: observations: episode 2, row 8, column 1: the value is {word}"
    ):
        rlstats.apply(source, stats, tmp_path / "out.h5", clip=3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean.h5", "in.h5"]
    stats = rlstats.fit(source, nonfinite="skip")
    rlstats.apply(source, stats, tmp_path / "out.h5")
    due = zscored(flat_arrays(episodes)["observations"], stats["observations"])
    np.testing.assert_array_equal(read_all(tmp_path / "out.h5")["observations"], due)


@pytest.mark.parametrize(("dtype", "far"), [("float16", 1e3), ("float32", 1e37)])
def test_overflow_is_an_error(tmp_path, monkeypatch, dtype, far):
    monkeypatch.setattr(TUNING, "kernel_from_bytes", 0)
    stats = rlstats.fit(write_hdf5(tmp_path / "fit.h5", {"obs": [0, 0.001]}))
    source = write_hdf5(tmp_path / "in.h5", {"obs": np.array([0, far], dtype)})
    with pytest.raises(RlstatsError, match=f"row 1: .* too large for {dtype}. Pass a wider --dtype"):
        rlstats.apply(source, stats, tmp_path / "out.h5", nonfinite="skip")
    rlstats.apply(source, stats, tmp_path / "out.h5", dtype="float64")
    assert read_all(tmp_path / "out.h5")["obs"][1] == pytest.approx(far * 2000, rel=1e-5)


@pytest.mark.parametrize(
    ("fit", "options", "message"),
    [
        ({}, {"keys": "observatoins"}, "matches 'observatoins'. Did you mean observations"),
        ({}, {"keys": "terminals"}, "terminals: it has no statistics"),
        ({"keys": "actions"}, {}, "Both have: actions"),
        ({}, {"exclude": "*"}, "Name the fields with -k"),
        ({"horizon": 2}, {"keys": "actions"}, "fitted with --horizon"),
        ({"transform": lambda episode: episode}, {}, "fitted with a transform"),
        ({"shard": "0/2"}, {}, "only shard 0/2"),
        ({}, {"preset": "quantile"}, "--quantiles"),
        ({}, {"preset": {"nothing": "minmax"}}, "matches none"),
        ({}, {"clipp": 1}, "no part 'clipp'"),
        ({}, {"dtype": "int8"}, "dtype"),
        ({}, {"format": "npz"}, "format"),
        ({}, {"compression": "gzip:11"}, "--compression takes"),
        ({}, {"compression": "lzf", "format": "zarr"}, "Zarr has no lzf"),
        ({}, {"returns_to_go": 1.5}, "a discount from 0 to 1"),
    ],
)
def test_refusals_leave_nothing(tmp_path, fit, options, message):
    source = write_d4rl(tmp_path / "in.h5", make_episodes())
    with pytest.raises(RlstatsError, match=message):
        rlstats.apply(source, rlstats.fit(source, **fit), tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("fitted", "stored"), [((3,), (4,)), ((), (4,)), ((1,), (4,)), ((4,), (2, 4)), ((5,), ())]
)
def test_other_shapes_are_refused_even_if_they_broadcast(tmp_path, fitted, stored):
    stats = rlstats.fit(write_hdf5(tmp_path / "fit.h5", {"obs": noise(5, *fitted)}))
    with pytest.raises(RlstatsError, match=r"in\.h5: obs: its rows have shape"):
        rlstats.apply(write_hdf5(tmp_path / "in.h5", {"obs": noise(5, *stored)}), stats, tmp_path / "out.h5")


def test_next_observations_take_the_observations_numbers_and_preset(tmp_path):
    source = write_d4rl(tmp_path / "in.h5", make_episodes((9,)))
    stats = rlstats.fit(source, keys=["observations", "next_observations"])
    rlstats.apply(source, stats, tmp_path / "out.h5", keys="observations", preset={"observations": "minmax"})
    found = read_all(tmp_path / "out.h5")
    np.testing.assert_array_equal(found["observations"][1:], found["next_observations"][:-1])
    assert found["observations"].min() == -1


@pytest.mark.parametrize("format", ["hdf5", "zarr2", "zarr3"])
def test_records_add_up_travel_and_come_off_again(tmp_path, format):
    source = write_d4rl(tmp_path / "in.h5", make_episodes())
    stats, _ = normalize(source, tmp_path / "one")
    rlstats.apply(tmp_path / "one", stats, tmp_path / "two", keys="actions", preset="minmax", format=format)
    for keys in ("observations", "actions"):
        with pytest.raises(RlstatsError, match="normalized already"):
            rlstats.apply(tmp_path / "two", stats, tmp_path / "three", keys=keys)
    other = rlstats.fit(source, episodes="0:3")
    for wrong, options in ((other, {}), (stats, {"preset": "td3bc"})):
        with pytest.raises(RlstatsError, match="other statistics or another formula"):
            rlstats.apply(tmp_path / "two", wrong, tmp_path / "back", inverse=True, **options)
    rlstats.apply(tmp_path / "two", stats, tmp_path / "back", inverse=True, format="hdf5")
    restored = read_all(tmp_path / "back")
    for name, old in read_all(source).items():
        np.testing.assert_allclose(restored[name], old, atol=2e-6)
    with h5py.File(tmp_path / "back") as file:
        assert "rlstats" not in file.attrs
    with pytest.raises(RlstatsError, match="no record"):
        rlstats.apply(tmp_path / "back", None, tmp_path / "again", inverse=True)


def test_inverse_without_a_record_uses_the_statistics(tmp_path, caplog):
    stats = rlstats.fit(write_hdf5(tmp_path / "fit.h5", {"action": [10.0, 30.0]}))
    source = write_hdf5(tmp_path / "in.h5", {"action": [-1.0, 0.5]})
    rlstats.apply(source, stats, tmp_path / "out.h5", keys="action", preset="minmax", inverse=True)
    assert read_all(tmp_path / "out.h5")["action"].tolist() == [10, 25]
    assert "no record" in caplog.text


def test_a_folder_that_is_partly_normalized_is_refused_both_ways(tmp_path):
    (tmp_path / "mixed").mkdir()
    stats, _ = normalize(write_d4rl(tmp_path / "mixed/a.h5", make_episodes()), tmp_path / "mixed/b.h5")
    with pytest.raises(RlstatsError, match=r"mixed: .* is normalized already"):
        rlstats.apply(tmp_path / "mixed", stats, tmp_path / "out")
    with pytest.raises(RlstatsError, match=r"a\.h5: .* is not normalized"):
        rlstats.apply(tmp_path / "mixed", None, tmp_path / "out", inverse=True)


def test_a_wide_record_fits_in_an_old_style_file(tmp_path):
    applied(tmp_path, {"x": noise(3, 20_000)})
    with h5py.File(tmp_path / "out.h5") as file:
        assert len(json.loads(file.attrs["rlstats"])["fields"]["x"]["statistics"]["mean"]) == 20_000


def test_the_golden_record_is_understood_and_damage_is_named(tmp_path):
    golden = ROOT / "tests/golden/normalized-v1.hdf5"
    rlstats.apply(golden, None, tmp_path / "back.h5", inverse=True)
    assert read_all(tmp_path / "back.h5")["observations"].tolist() == [[10, 5], [30, 5]]
    with h5py.File(golden) as file:
        text = file.attrs["rlstats"]
    for old, new, message in [
        ('"version": 1', '"version": 4', "version 4.*Upgrade"),
        ('"fields"', '"fiends"', "damaged"),
        ('"divisor": [10.0, 1.0]', '"divisor": [10.0, 0.0]', "damaged"),
        ('"dtype": "float32"', '"dtype": "O"', "damaged"),
        ("{", "", "damaged"),
    ]:
        assert old in text
        with h5py.File(shutil.copy(golden, tmp_path / "in.h5"), "a") as file:
            file.attrs["rlstats"] = text.replace(old, new)
        with pytest.raises(RlstatsError, match=message):
            rlstats.apply(tmp_path / "in.h5", None, tmp_path / "out.h5", inverse=True)


def test_the_golden_record_with_packed_numbers_is_inspected_and_undone(tmp_path):
    """Release 0.2.0 wrote this copy. Its rows have 262,144 numbers, so its record has version 2."""
    golden = tmp_path / "normalized-v2.hdf5"
    golden.write_bytes(lzma.decompress((ROOT / "tests/golden/normalized-v2.hdf5.xz").read_bytes()))
    with h5py.File(golden) as file:
        assert json.loads(file.attrs["rlstats"])["version"] == 2
    found = rlstats.inspect(golden)
    assert (found.episodes, found.steps, found.fields["observations"].dtype) == (1, 2, "float32")
    assert found.fields["observations"].shape == (1 << 18,)
    original = {
        "observations": (np.arange(1 << 18) % 4 * np.array([[1], [3]]) + 10).astype(np.uint8),
        "actions": np.float32([[1], [2]]),
        "rewards": np.float32([0.5, 1]),
        "terminals": np.array([False, True]),
    }
    rlstats.apply(golden, None, tmp_path / "back.h5", inverse=True)
    assert_same(read_all(tmp_path / "back.h5"), original)


def naive_returns(rewards, gamma):
    total, result = 0.0, []
    for reward in rewards.ravel().tolist()[::-1]:
        total = reward + gamma * total
        result.append(total)
    return np.array(result[::-1]).astype(rewards.dtype).reshape(rewards.shape)


@pytest.mark.parametrize("layout", ["d3rlpy", "minari", "robomimic", "maniskill"])
def test_returns_to_go_lie_beside_the_rewards(tmp_path, layout):
    source = LAYOUTS[layout][0](tmp_path / "in", make_episodes((5, 1, 4)))
    rlstats.apply(source, None, tmp_path / "out", returns_to_go=0.9)
    old = read_all(source)
    added = {
        k.replace("rewards", "returns_to_go"): naive_returns(v, 0.9) for k, v in old.items() if "rewards" in k
    }
    assert_same(read_all(tmp_path / "out"), old | added)
    rlstats.apply(tmp_path / "out", None, tmp_path / "again", returns_to_go=0)
    assert_same(
        read_all(tmp_path / "again"), old | {k: old[k.replace("returns_to_go", "rewards")] for k in added}
    )


def test_the_dataset_s_own_returns_are_never_replaced(tmp_path):
    arrays = {"rewards": noise(4), "returns_to_go": noise(4), "terminals": np.arange(4) == 3}
    with pytest.raises(RlstatsError, match="has returns_to_go already"):
        rlstats.apply(write_hdf5(tmp_path / "in", arrays), None, tmp_path / "out", returns_to_go=1)


@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_returns_follow_every_change_of_their_rewards(tmp_path, write):
    arrays = {"rewards": noise(60) + 5, "terminals": np.arange(60) % 10 == 9}
    path = write(tmp_path / "in", arrays, chunks=(16,))
    for number, (keys, options, follows) in enumerate(
        [
            ("rewards", {"preset": "iql", "returns_to_go": 0.9}, True),
            (None, {"inverse": True}, True),
            ("rewards", {"dtype": "float64"}, True),
            ("returns_to_go", {}, False),
            (None, {"inverse": True, "format": "hdf5"}, True),
        ]
    ):
        stats = keys and rlstats.fit(path, keys=keys)
        path = rlstats.apply(path, stats, tmp_path / str(number), keys=keys, **options).output
        found = read_all(tmp_path / str(number))
        due = np.concatenate([naive_returns(part, 0.9) for part in np.split(found["rewards"], 6)])
        assert np.allclose(found["returns_to_go"], due) == follows
    np.testing.assert_allclose(found["rewards"], arrays["rewards"], rtol=1e-5)


def test_returns_are_not_remade_over_other_episodes(tmp_path):
    source = write_hdf5(tmp_path / "in", {"rewards": noise(60) + 5, "terminals": np.arange(60) % 10 == 9})
    normalize(source, tmp_path / "out", keys="rewards", returns_to_go=1, episode_ends="every:20")
    with pytest.raises(RlstatsError, match="Pass the --episode-ends that it was made with"):
        rlstats.apply(tmp_path / "out", None, tmp_path / "back", inverse=True, episode_ends="terminals")
    rlstats.apply(tmp_path / "out", None, tmp_path / "back", inverse=True)
    found = read_all(tmp_path / "back")
    np.testing.assert_allclose(
        found["returns_to_go"][::20], found["rewards"].reshape(3, 20).sum(1), rtol=1e-6
    )


@pytest.mark.parametrize(("write", "stride"), [(write_hdf5, 3), (write_zarr, 50), (write_hdf5, 1 << 17)])
def test_returns_to_go_of_scaled_rewards_across_chunks(tmp_path, monkeypatch, write, stride):
    monkeypatch.setattr(TUNING, "returns_stride", stride)
    ends, rewards = [1, 2, 16, 17, 150, 160, 300], noise(300, dtype="float64")
    terminals = np.isin(np.arange(1, 301), ends[:-1])
    source = write(tmp_path / "in", {"rewards": rewards, "terminals": terminals}, chunks=(16,))
    normalize(source, tmp_path / "out", keys="rewards", preset="iql", returns_to_go=0.97, workers=3)
    found = read_all(tmp_path / "out")
    spread = np.ptp([part.sum() for part in np.split(rewards, ends[:-1])])
    np.testing.assert_allclose(found["rewards"], 1000 * rewards / spread, rtol=1e-13)
    due = np.concatenate([naive_returns(part, 0.97) for part in np.split(found["rewards"], ends[:-1])])
    np.testing.assert_array_equal(found["returns_to_go"], due)


def test_a_preset_for_rewards_chooses_the_rewards(tmp_path):
    source = write_d4rl(tmp_path / "in.h5", make_episodes())
    normalize(source, tmp_path / "out.h5", preset="iql-antmaze")
    old = read_all(source)
    assert_same(read_all(tmp_path / "out.h5"), old | {"rewards": old["rewards"] - 1})


def test_a_glob_passes_over_what_was_not_fitted_and_says_so(tmp_path, caplog):
    source = LAYOUTS["robomimic"][0](tmp_path / "in.h5", make_episodes())
    result = rlstats.apply(source, rlstats.fit(source), tmp_path / "out.h5", keys="obs/*")
    assert list(result.fields) == ["next_obs/eef_pos", "obs/eef_pos"]
    assert "obs/agentview_image: copied unchanged" in caplog.text
