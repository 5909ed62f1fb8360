import json
import os
import pty
import subprocess
import sys

import h5py
import numpy as np
import pytest

import builders
import rlstats
from builders import make_episodes, write_hdf5
from rlstats import RlstatsError
from support import SAMPLE_DATA, rlstats_command, rlstats_here, run

RANDOM = np.random.default_rng(0)


def fit_array(tmp_path, values, storage=None, **options):
    return rlstats.fit(write_hdf5(tmp_path / "x.h5", {"x": values}, **(storage or {})), keys="x", **options)[
        "x"
    ]


@pytest.mark.parametrize("storage", [{}, {"chunks": (2,)}, {"chunks": (3,), "compression": "gzip"}])
def test_no_row_is_skipped(tmp_path, storage):
    field = fit_array(tmp_path, [0, 10, 0, 10], storage)
    assert (field.count, field.mean, field.std) == (4, 5, 5)


def test_accuracy_across_many_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("rlstats.tuning.TUNING.least_block_bytes", 1 << 18)
    rows = 90_000
    values = np.stack([1.7e9 + np.arange(rows) * 1e-6, RANDOM.normal(size=rows), np.full(rows, 0.7)], axis=1)
    values[0, 1] = 1e12
    field, columns = fit_array(tmp_path, values), values.T.astype(np.longdouble, order="C")
    deviations = columns - np.median(values, axis=0)[:, None]
    assert np.all(abs(field.mean - columns.mean(1)) <= 1e-12 * (abs(columns.mean(1)) + deviations.std(1)))
    np.testing.assert_allclose(field.std, deviations.std(1).astype(float), rtol=1e-9, atol=0)


@pytest.mark.parametrize("storage", [{}, {"chunks": (3, 7, 2, 2)}])
@pytest.mark.parametrize(
    ("options", "axes", "shape"),
    [
        ({}, (0,), (70, 4, 5)),
        ({"per": "channel"}, (0, 1, 2), (5,)),
        ({"per": "field"}, (0, 1, 2, 3), ()),
        ({"row_axes": 2}, (0, 1), (4, 5)),
        ({"row_axes": 4}, (0, 1, 2, 3), ()),
    ],
)
def test_axes(tmp_path, storage, options, axes, shape):
    values = RANDOM.normal(size=(6, 70, 4, 5))
    field = fit_array(tmp_path, values, storage, **({"per": "element"} | options))
    assert field.mean.shape == field.count.shape == shape
    assert field.rows == np.prod(values.shape[: options.get("row_axes", 1)])
    np.testing.assert_allclose(field.std, values.std(axes), rtol=1e-12)


@pytest.mark.parametrize(
    ("shape", "axes", "kept"),
    [
        ((40, 32, 48, 3), (0, 1, 2), (3,)),
        ((40, 3, 32, 48), (0, 2, 3), (3, 1, 1)),
        ((40, 32, 48), (0, 1, 2), (1,)),
    ],
)
def test_images_are_per_channel(tmp_path, shape, axes, kept):
    values = RANDOM.integers(0, 256, shape, np.uint8)
    field = fit_array(tmp_path, values)
    assert (field.per, field.shape) == ("channel", kept)
    np.testing.assert_allclose(field.std.ravel(), values.std(axes), rtol=1e-12)


def test_nonfinite_is_located_or_skipped(tmp_path):
    paths = [
        write_hdf5(tmp_path / "a.h5", {"x": [[1.0], [3.0]]}),
        write_hdf5(tmp_path / "b.h5", {"x": [[np.nan], [5.0]]}),
    ]
    with pytest.raises(RlstatsError, match=r"b\.h5: x: row 0, column 0 is NaN.*--nonfinite skip"):
        rlstats.fit(paths)
    field = rlstats.fit(paths, nonfinite="skip")["x"]
    assert (field.count, field.mean, field.min, field.max, field.skipped) == (3, 3, 1, 5, 1)


def test_the_first_nonfinite_value_is_named_with_its_episode(tmp_path):
    episodes = make_episodes([30_000, 40_000])
    episodes[1]["observations"][[5, 9], [2, 0]] = -np.inf, np.nan
    path = builders.write_d4rl(tmp_path / "x.h5", episodes, compression="gzip")
    with pytest.raises(
        RlstatsError, match=r"observations: episode 1, row 30005 \(step 5\), column 2 is -inf"
    ):
        rlstats.fit(path)


def test_a_column_without_values_is_null_in_the_file(tmp_path):
    stats = rlstats.fit(
        write_hdf5(tmp_path / "x.h5", {"x": [[1, np.nan], [3, np.nan]]}), nonfinite="skip", quantiles=[0.5]
    )
    entry = json.loads(stats.to_json(), parse_constant=pytest.fail)["fields"]["x"]
    assert (entry["count"], entry["mean"], entry["quantiles"]) == ([2, 0], [2, None], {"0.5": [2, None]})
    assert rlstats.Stats.from_json(stats.to_json()).to_json() == stats.to_json()


def test_overflow_is_an_error(tmp_path):
    with pytest.raises(RlstatsError, match="does not fit float64"):
        fit_array(tmp_path, [1e200, -1e200])


def test_files_of_different_dtypes(tmp_path):
    paths = [
        write_hdf5(tmp_path / "a.h5", {"x": np.array([1, 2], "u1")}),
        write_hdf5(tmp_path / "b.h5", {"x": [0.25]}),
    ]
    assert rlstats.fit(paths)["x"].mean == 3.25 / 3


def test_keys(tmp_path):
    path = builders.write_robomimic(tmp_path / "x.h5", make_episodes())
    assert list(rlstats.fit(path, keys="obs", exclude="*image")) == ["obs/eef_pos"]
    assert list(rlstats.fit(path, keys=["*/eef_*", "/dones"])) == ["dones", "next_obs/eef_pos", "obs/eef_pos"]


def test_episode_statistics(tmp_path, monkeypatch):
    monkeypatch.setattr("rlstats.scan.sums._REWARD_ROWS", 64)
    monkeypatch.setattr("rlstats.scan.sums._REWARD_BLOCK_ROWS", 512)
    episodes = make_episodes([3, 700, 1, 1, 200, 5])
    stats = rlstats.fit(builders.write_d4rl(tmp_path / "x.h5", episodes), keys="actions", gamma=0.9)
    returns, running = [], []
    for episode in episodes:
        returns.append(episode["rewards"].astype(float).sum())
        carried = 0.0
        running += [carried := 0.9 * carried + reward for reward in episode["rewards"].tolist()]
    assert (stats.episodes["length"].min, stats.episodes["length"].max) == (1, 700)
    for name, values in (("return", returns), ("discounted_return", running)):
        field = stats.episodes[name]
        np.testing.assert_allclose(
            [field.min, field.max, field.std], [min(values), max(values), np.std(values)], rtol=1e-10
        )


def test_bad_rewards_do_not_stop_a_fit_of_other_fields(tmp_path, caplog):
    episodes = make_episodes()
    episodes[3]["rewards"][0] = np.nan
    assert list(rlstats.fit(builders.write_d4rl(tmp_path / "x.h5", episodes), keys="actions").episodes) == [
        "length"
    ]
    assert "returns are not recorded" in caplog.text


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("inputs")
    builders.write_d4rl(tmp_path / "good.h5", make_episodes())
    builders.write_d4rl(tmp_path / "wide.h5", make_episodes(width=4))
    builders.write_robomimic(tmp_path / "demos.h5", make_episodes())
    write_hdf5(tmp_path / "nan.h5", {"x": [1.0, np.nan]})
    write_hdf5(tmp_path / "no-steps.h5", {"observations": np.ones((0, 3)), "terminals": np.ones(0)})
    with h5py.File(tmp_path / "no-demos.h5", "w") as file:
        file.create_group("data")
    (tmp_path / "cut.h5").write_bytes((tmp_path / "good.h5").read_bytes()[:-50])
    (tmp_path / "empty.h5").touch()
    (tmp_path / "folder").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("missing.h5", 1, "cannot read missing.h5: No such file"),
        ("cut.h5", 1, "cut.h5 is truncated"),
        ("empty.h5", 1, "empty.h5 is empty"),
        ("folder", 1, "folder holds no"),
        ("no-demos.h5", 1, "no-demos.h5 holds no episodes"),
        ("no-steps.h5", 1, "no-steps.h5 holds no episodes"),
        ("good.h5 wide.h5", 1, "wide.h5: observations: its rows are float32 (4,), but"),
        ("good.h5 demos.h5", 1, "has the robomimic layout"),
        ("good.h5 ./good.h5", 1, "would count twice"),
        ("nan.h5", 1, "nan.h5: x: row 1 is NaN"),
        ("good.h5 -k observation", 1, "Did you mean observations"),
        ("good.h5 --exclude nothing*", 1, "matches 'nothing*'"),
        ("good.h5 --episodes 3:13", 1, "no episode 12"),
        ("good.h5 --episodes 3-5", 2, "such as 0:100,120"),
        ("good.h5 --row-axes 2", 1, "too few for --row-axes"),
        ("good.h5 --layout nope", 2, "no layout 'nope'"),
        ("good.h5 --memory lots", 2, "such as 512MiB"),
        ("good.h5 -q 99", 2, "between 0 and 1"),
        ("good.h5 --shard 2/2", 2, "from 0 to N-1"),
        ("good.h5 --frobnicate", 2, "No such option"),
        ("good.h5 -o wide.h5", 1, "already exists. Pass --force"),
        ("good.h5 -o good.h5 --force", 1, "An input is never replaced"),
        ("good.h5 -o good.h5/s.json", 1, "is no folder"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(inputs, monkeypatch, words, status, message):
    monkeypatch.chdir(inputs)
    before = {path: path.is_file() and path.read_bytes() for path in inputs.iterdir()}
    result = rlstats_here("fit", "-o", "s.json", "--quiet", *words.split(), status=status)
    assert message in result.stderr and result.stderr.count("\n") == 1 and not result.stdout
    assert {path: path.is_file() and path.read_bytes() for path in inputs.iterdir()} == before


def test_output_streams(tmp_path):
    result = rlstats_command("fit", SAMPLE_DATA / "pendulum.zarr", "-o", tmp_path / "s.json", "--json")
    assert result.stdout == (tmp_path / "s.json").read_text()
    assert "fit: 192 kB in" in result.stderr and "\x1b" not in result.stderr


# It lasts until it is worth a bar.
SLOWED = """
import threading
from rlstats.scan.feeds import StoredFeed
from rlstats_cli import main, progress
drawn, tables, start = threading.Event(), StoredFeed.tables, progress._start_display
progress._start_display = lambda: drawn.set() or start()
StoredFeed.tables = lambda feed, block: drawn.wait(600) and tables(feed, block)
main.main()
"""


def test_a_terminal_gets_a_bar_with_throughput_and_time_left(tmp_path):
    terminal, child_end = pty.openpty()
    words = [sys.executable, "-c", SLOWED, "fit", SAMPLE_DATA / "pendulum.hdf5", "-o", tmp_path / "s.json"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(words, stderr=child_end, stdout=subprocess.DEVNULL, env=environment) as child:
        os.close(child_end)
        shown = b""
        try:
            while piece := os.read(terminal, 4096):
                shown += piece
        except OSError:
            os.close(terminal)
    assert child.returncode == 0
    assert all(part.encode() in shown for part in ("━", "kB", ":--"))


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["--help"], "numpy rich"),
        (["fit", "--help"], "numpy rich"),
        (
            ["fit", "-o", "s.json", "--force", str(SAMPLE_DATA / "pendulum.zarr")],
            "numba zarr h5py mpi4py numpy.random",
        ),
    ],
)
def test_heavy_packages_are_not_imported(tmp_path, words, unwanted):
    script = f"import sys; from rlstats_cli.main import run; assert not run({words}); print(*sys.modules)"
    # The first run may have to compile a kernel.
    runs = (run([sys.executable, "-c", script], cwd=tmp_path).stdout.split() for _ in range(2))
    assert any(set(unwanted.split()).isdisjoint(loaded) for loaded in runs)


def test_numpy_scalars_serve_as_arguments(tmp_path):
    path = builders.write_d4rl(tmp_path / "x.h5", make_episodes())
    for options in (
        {"horizon": 3, "row_axes": 1, "quantiles": True, "workers": 2},
        {"ewma": 0.5, "ewma_batch": 4, "ewma_per_element": True},
    ):
        scalars = {name: np.array(value)[()] for name, value in options.items()}
        assert rlstats.fit(path, **scalars).to_json() == rlstats.fit(path, **options).to_json()
    assert list(rlstats.fit(path, quantiles=np.float32([0.01, 0.99]))["actions"].quantiles) == [0.01, 0.99]
    assert rlstats.fit(path, episodes=np.int64(2))["actions"].rows == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 2.5}, "whole number"),
        ({"workers": 1.5}, "whole number"),
        ({"horizon": 10**30}, "limited to"),
        ({"ewma": 0.9, "ewma_batch": 10**30}, "below"),
        ({"episode_ends": f"every:{10**30}"}, "number of steps"),
        ({"episodes": [0.5]}, "0:6,7"),
        ({"shard": 3}, "I/N"),
    ],
)
def test_impossible_arguments(options, message):
    with pytest.raises(RlstatsError, match=message) as caught:
        rlstats.fit(SAMPLE_DATA / "pendulum.hdf5", **options)
    assert caught.value.exit_status == 2


def test_row_axes_decide_what_is_an_image(tmp_path):
    keypoints, pixels = RANDOM.normal(size=(2, 30, 21, 3)), np.zeros((2, 30, 16, 16, 3), np.uint8)
    stats = rlstats.fit(write_hdf5(tmp_path / "x.h5", {"hand": keypoints, "view": pixels}), row_axes=2)
    assert list(stats) == ["hand"]
    np.testing.assert_allclose(stats["hand"].std, keypoints.std((0, 1)))


def test_a_glob_passes_over_empty_fields(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"full": [1.0, 3.0], "empty": np.zeros(0)})
    assert {name: field.mean for name, field in rlstats.fit(path, keys="*").items()} == {"full": 2}
    with pytest.raises(RlstatsError, match="empty has no rows"):
        rlstats.fit(path, keys=["full", "empty"])


@pytest.mark.parametrize("datasets", [None, np.ones((2, 2))])
def test_what_is_no_dataset(datasets):
    with pytest.raises(RlstatsError, match="a dataset is a path"):
        rlstats.fit(datasets)


def test_a_transform_sees_each_episode_in_any_number_of_blocks(monkeypatch):
    monkeypatch.setattr("rlstats.tuning.TUNING.transform_block_bytes", 100)
    random = np.random.default_rng(0)
    episodes = [{"actions": random.normal(size=(steps, 2))} for steps in (9, 4, 3, 12, 7)]
    stats = rlstats.fit(episodes, transform=lambda episode: {"sums": episode["actions"].cumsum(0)})
    expected = np.concatenate([episode["actions"].cumsum(0) for episode in episodes])
    np.testing.assert_allclose([stats["sums"].mean, stats["sums"].std], [expected.mean(0), expected.std(0)])


def test_returns_are_not_summed_from_lost_rewards_that_are_not_fitted(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "d.h5"
    with h5py.File(path, "w") as file:
        file["observations"], file["actions"] = random.random((2, 40, 3))
        file["terminals"] = np.arange(40) % 10 == 9
        file.create_dataset("rewards", (40,), "f4", chunks=(10,))[10:] = 1 + random.random(30)
    with pytest.raises(RlstatsError, match="--absent-chunks rewards=fill"):
        rlstats.fit(path, keys="observations")
    assert "return" not in rlstats.fit(path, keys="observations", exclude="rewards").episodes
