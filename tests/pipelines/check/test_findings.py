"""Each kind of finding, planted at a known place."""

import json
import shutil

import h5py
import numpy as np
import pytest
import zarr

import rlstats
from builders import (
    LAYOUTS,
    flat_arrays,
    make_episodes,
    write_act,
    write_hdf5,
    write_minari,
    write_robomimic,
    write_zarr,
)
from rlstats.errors import UsageError
from support import SAMPLE_DATA


def only(report, kind, field=None):
    (finding,) = [f for f in report.findings if f.kind == kind and field in (None, f.field)]
    assert finding.message and finding.remedy
    return finding


def kinds(report):
    return sorted((f.kind, f.field) for f in report.findings)


def spots(finding):
    return [(p.episode, p.step, p.row, p.column, p.value) for p in finding.places]


@pytest.fixture
def flat():
    """Ten episodes of 100 steps."""
    return flat_arrays(make_episodes([100] * 10))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_clean_data_has_no_findings(tmp_path, layout):
    report = rlstats.check(LAYOUTS[layout][0](tmp_path / "data", make_episodes()))
    assert (report.findings, report.episodes, report.steps) == ((), 12, 57)
    assert LAYOUTS[layout][1] in report.checked


@pytest.mark.parametrize("name", ["pendulum.hdf5", "pendulum.zarr"])
def test_sample_data_is_clean_and_needs_no_search_for_outliers(name):
    phases = set()
    assert rlstats.check(SAMPLE_DATA / name, progress=lambda phase, *_: phases.add(phase)).findings == ()
    assert phases == {"check", "episodes"}


@pytest.mark.parametrize("layout", ["d4rl", "minari", "robomimic", "act"])
def test_every_nonfinite_value_is_placed(tmp_path, layout):
    episodes = make_episodes()
    episodes[10]["observations"][4, 2], episodes[10]["observations"][6, 0] = np.nan, -np.inf
    episodes[2]["actions"][7, 1] = np.inf
    write, name, _ = LAYOUTS[layout]
    report = rlstats.check(write(tmp_path / "data", episodes))
    found = only(report, "nonfinite", name)
    assert [(p.episode, p.step, p.column, p.value) for p in found.places] == [
        (10, 4, 2, "NaN"),
        (10, 6, 0, "-inf"),
    ]
    assert (found.severity, found.count, found.columns, found.episodes) == ("fault", 2, (0, 2), (10,))
    (action,) = [f for f in report.findings if f.field.startswith("action")]
    assert [(p.episode, p.step, p.column, p.value) for p in action.places] == [(2, 7, 1, "inf")]
    assert {f.kind for f in report.findings} == {"nonfinite"}


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8"])
def test_places_within_rows_of_several_axes(tmp_path, dtype):
    values = np.random.default_rng(0).normal(size=(50, 2, 5)).astype(dtype)
    values[31, 1, 3] = np.nan
    path = write_hdf5(tmp_path / "d.h5", {"x": values}, chunks=(8, 1, 2))
    assert spots(only(rlstats.check(path), "nonfinite")) == [(None, None, 31, (1, 3), "NaN")]
    assert spots(only(rlstats.check(path, per="channel"), "nonfinite")) == [(None, None, 31, 3, "NaN")]
    assert spots(only(rlstats.check(path, row_axes=2), "nonfinite")) == [(None, None, 31, 3, "NaN")]


def test_values_that_overflow_a_variance(tmp_path):
    values = np.arange(30.0).reshape(10, 3)
    values[4, 1] = np.finfo(float).max
    report = rlstats.check(write_hdf5(tmp_path / "d.h5", {"x": values}), preset="quantile")
    assert kinds(report) == [("overflow", "x")]
    assert spots(report.findings[0]) == [(None, None, 4, 1, np.finfo(float).max)]


def test_lengths_and_missing_fields(tmp_path):
    episodes = make_episodes()
    episodes[2]["observations"] = episodes[2]["observations"][:-1]
    del episodes[5]["rewards"], episodes[11]["rewards"]
    path = write_minari(tmp_path / "m", episodes)
    report = rlstats.check(path)
    assert kinds(report) == [("length", "observations"), ("missing-field", "rewards")]
    assert only(report, "length").episodes == (2,)
    assert "8 rows for 8 steps and a final observation" in only(report, "length").message
    assert [(p.episode, p.path) for p in only(report, "missing-field").places] == [
        (5, "episode_5"),
        (11, "episode_11"),
    ]
    assert rlstats.check(path, episodes="0:2,3:5").findings == ()
    assert kinds(rlstats.check(path, exclude="rewards")) == [("length", "observations")]


def test_an_extra_row_is_for_observations_not_actions(tmp_path):
    episodes = make_episodes()
    for episode in episodes:
        episode["infos/contact"] = np.arange(len(episode["observations"])) > 0
    path = write_minari(tmp_path / "m", episodes)
    assert rlstats.check(path).findings == ()
    with h5py.File(path / "data" / "main_data.hdf5", "a") as file:
        for group in file.values():
            group["actions"].resize(len(group["actions"]) + 1, axis=0)
    assert only(rlstats.check(path), "length", "actions").count == 12


def test_a_short_array_in_a_flat_file(tmp_path, flat):
    flat |= {"infos/qpos": np.ones((995, 2)), "episode_returns": np.arange(10.0)}
    report = rlstats.check(write_hdf5(tmp_path / "d.h5", flat))
    assert kinds(report) == [("length", "infos/qpos")]
    assert report.findings[0].places[0].row == 995
    for rows, found in ((900, [("length", "infos/qpos")]), (899, [])):
        assert kinds(rlstats.check(flat | {"infos/qpos": np.ones((rows, 2))})) == found


@pytest.mark.parametrize("flags", [np.zeros(999), np.r_[np.nan, np.zeros(999)]])
def test_flags_that_cannot_end_episodes_hide_nothing_else(tmp_path, flat, flags):
    flat["actions"][3, 1] = np.nan
    report = rlstats.check(write_hdf5(tmp_path / "d.h5", flat | {"timeouts": flags}))
    assert "timeouts" in only(report, "episode-ends").message
    assert only(report, "nonfinite", "actions").places[0].row == 3
    assert "not compared" in report.skipped["next_observations"]


def test_a_truncated_file_hides_nothing_else(tmp_path):
    episodes = make_episodes()
    episodes[0]["actions"][1, 0] = np.nan
    folder = write_act(tmp_path / "act", episodes)
    victim = folder / "episode_4.hdf5"
    victim.write_bytes(victim.read_bytes()[:2500])
    (folder / "notes.txt").write_text("not data")
    report = rlstats.check(folder)
    assert [f.kind for f in report.findings] == ["unreadable-file", "nonfinite"]
    assert (report.findings[0].places[0].file, report.episodes) == (str(victim), 11)
    for arguments in ({"datasets": victim}, {"datasets": folder, "episodes": "0:2"}):
        with pytest.raises(rlstats.RlstatsError, match=r"episode_4\.hdf5"):
            rlstats.check(**arguments)


@pytest.mark.parametrize("preset", ["zscore", "quantile"])
def test_unreadable_chunks_cost_their_own_rows_only(tmp_path, flat, preset):
    flat["observations"][901, 0] = np.nan
    path = write_hdf5(tmp_path / "d.h5", flat, chunks=True)
    with h5py.File(path, "a") as file:
        del file["observations"]
        array = file.create_dataset("observations", data=flat["observations"], chunks=(150, 3), compression=1)
        offsets = [array.id.get_chunk_info(i).byte_offset for i in (1, 4)]
    with path.open("r+b") as file:
        for offset in offsets:
            file.seek(offset + 20)
            file.write(bytes(50))
    report = rlstats.check(path, preset=preset)
    lost = only(report, "unreadable-chunks")
    assert (lost.count, lost.episodes, [p.row for p in lost.places]) == (300, (1, 2, 6, 7), [150, 600])
    assert spots(only(report, "nonfinite")) == [(9, 1, 901, 0, "NaN")]


def test_zarr_chunks_that_are_absent_or_cut(tmp_path):
    path = write_zarr(
        tmp_path / "d.zarr", {"x": np.random.default_rng(0).normal(size=(40, 2))}, chunks=(10, 2)
    )
    (path / "x" / "1.0").unlink()
    (path / "x" / "3.0").write_bytes(b"")
    report = rlstats.check(path)
    assert (only(report, "absent-chunks").count, only(report, "absent-chunks").severity) == (1, "fault")
    assert [only(report, f"{kind}-chunks").places[0].row for kind in ("absent", "unreadable")] == [10, 30]


@pytest.mark.parametrize("kind", ["hdf5", "zarr", "sharded"])
def test_absent_chunks_are_placed(tmp_path, flat, kind):
    values, path = flat.pop("actions"), tmp_path / "data"
    layout = {"shape": values.shape, "dtype": "f4", "chunks": (50, 1)}
    if kind == "hdf5":
        with h5py.File(write_hdf5(path, flat), "a") as file:
            array = file.create_dataset("actions", **layout)
            array[:250], array[300:], array[250:300, 0] = values[:250], values[300:], values[250:300, 0]
    else:
        values[250:300, 1] = 0
        root = zarr.open_group(write_zarr(path, flat, zarr_format=3))
        root.create_array("actions", **layout, shards=(500, 2) if kind == "sharded" else None)[:] = values
    found = only(rlstats.check(path), "absent-chunks", "actions")
    assert (found.count, spots(found)) == (1, [(2, 50, 250, None, None)])


def test_what_the_storage_layer_knows(tmp_path, flat):
    path = write_hdf5(tmp_path / "d.h5", flat)
    with h5py.File(path, "a") as file:
        file["infos/gone"] = h5py.ExternalLink("gone.h5", "/x")
    found = only(rlstats.check(path), "unreadable-field", "infos/gone")
    assert found.severity == "fault" and "dangling link" in found.message
    store = write_zarr(tmp_path / "d.zarr", {"x": np.arange(9.0)})
    zarr.consolidate_metadata(store)
    zarr.open_array(store / "x").resize((8,))
    found = only(rlstats.check(store), "storage", "x")
    assert "stale" in found.message and [place.path for place in found.places] == ["x"]


def test_a_file_that_changes_during_the_scan(tmp_path, flat):
    path = write_hdf5(tmp_path / "d.h5", flat)

    def append(*_):
        with path.open("ab") as file:
            file.write(b"\0")

    assert only(rlstats.check(path, progress=append), "changed").severity == "fault"


def test_copies_and_unfinished_episodes(tmp_path, flat):
    path = write_hdf5(tmp_path / "a.h5", {name: values[:950] for name, values in flat.items()})
    assert spots(only(rlstats.check(path), "unfinished-episode")) == [(9, 0, 900, None, None)]
    assert rlstats.check(path, episodes="0:9").findings == ()
    shutil.copy(path, tmp_path / "b.h5")
    report = rlstats.check(tmp_path)
    assert only(report, "unfinished-episode").episodes == (9, 19)
    assert only(report, "copy").places[0].file.endswith("b.h5")


def test_constant_columns(tmp_path, flat):
    noise = np.random.default_rng(0).normal(size=1000)
    flat["actions"] = np.stack([noise, noise * 0 + 0.7, 5 + noise * 1e-7, noise * 1e-4], axis=1)
    report = rlstats.check(write_hdf5(tmp_path / "d.h5", flat | {"infos/goal": np.ones(1000)}))
    assert [(f.kind, f.columns) for f in report.findings] == [("constant", (1,)), ("nearly-constant", (2,))]
    assert (report.faults, report.warnings) == (0, 2)
    assert kinds(rlstats.check(tmp_path / "d.h5", keys="infos")) == [("constant", "infos/goal")]


@pytest.mark.parametrize(
    ("reward", "lengths", "warned"), [(0, [3, 9], True), (1, [5, 5], True), (1, [3, 9], False)]
)
def test_a_constant_reward_matters_if_returns_are_equal(tmp_path, reward, lengths, warned):
    arrays = flat_arrays(make_episodes(lengths))
    arrays["rewards"][:] = reward
    assert kinds(rlstats.check(write_hdf5(tmp_path / "d.h5", arrays))) == [("constant", "rewards")] * warned


def test_next_observations(tmp_path, flat):
    flat["timeouts"][399] = False
    flat["next_observations"][42, 1] += 0.01
    flat["observations"] = flat["observations"].astype(np.float64) * (1 + 1e-8)
    path = write_hdf5(tmp_path / "d.h5", flat)
    found = only(rlstats.check(path), "next-observation", "next_observations")
    assert (found.count, found.episodes) == (2, (0, 3))
    assert [(p.row, p.column) for p in found.places] == [(42, 1), (399, 0), (399, 1), (399, 2)]
    assert rlstats.check(path, episode_ends="jump+every:100").findings == ()


def test_a_glitch_in_a_final_observation_is_seen(tmp_path, flat):
    flat["next_observations"][199, 2] = 1e4
    report = rlstats.check(write_hdf5(tmp_path / "d.h5", flat))
    assert kinds(report) == [("huge", "next_observations")]
    assert spots(report.findings[0]) == [(1, 99, 199, 2, 1e4)]


def test_images_are_read_only_when_named(tmp_path):
    path = write_robomimic(tmp_path / "d.h5", make_episodes())
    with h5py.File(path, "a") as file:
        for demo in file["data"].values():
            demo["obs/agentview_image"][..., 1] = 0
    assert "-k" in rlstats.check(path).skipped["obs/agentview_image"]
    assert only(rlstats.check(path, keys="obs"), "constant", "obs/agentview_image").columns == (1,)


def test_the_report_stays_small_however_bad_the_data(tmp_path):
    arrays = {f"infos/{number}": np.full((22, 21), np.nan, np.float32) for number in range(104)}
    arrays |= {"observations": np.ones((22, 2)), "terminals": np.ones(22, bool)}
    report = rlstats.check(write_hdf5(tmp_path / "d.h5", arrays))
    assert (report.faults, report.warnings, len(report.findings)) == (104, 1, 100)
    assert report.findings[-1].kind == "constant"
    first = report.findings[0]
    assert (first.count, len(first.places), len(first.columns), len(first.episodes)) == (462, 20, 20, 20)
    assert len(json.dumps(report.to_dict(), allow_nan=False)) < 600_000


@pytest.mark.parametrize(
    "options",
    [
        {"max_ratio": 1},
        {"max_value": np.nan},
        {"max_clipped": 2},
        {"preset": "ewma"},
        {"per": "x"},
        {"klip": 1},
    ],
)
def test_wrong_usage(options):
    with pytest.raises(UsageError):
        rlstats.check(SAMPLE_DATA / "pendulum.hdf5", **options)


PUBLIC = {
    "d3rlpy-cartpole.h5": [],
    "gail-pendulum.npz": [],
    "minari-door-human-v2": [],
    "maniskill": [("constant", "actions"), ("constant", "obs"), ("nearly-constant", "obs")],
    "maze2d-umaze.hdf5": [("constant", "rewards"), ("unfinished-episode", None)],
    "soccer-expert.hdf5": [("huge", "observations")],
    "soccer-random.hdf5": [("constant", "rewards"), ("unfinished-episode", None)],
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_datasets(public_data, name):
    path = public_data / "datasets" / name
    report = rlstats.check(path, stats=rlstats.fit(path))
    assert (report.faults, kinds(report)) == (0, PUBLIC[name])
    assert report.suspects == ()


def test_statistics_of_a_subset_fit_public_data(public_data):
    for name in ("minari-door-human-v2", "d3rlpy-cartpole.h5", "gail-pendulum.npz"):
        path = public_data / "datasets" / name
        count = rlstats.inspect(path).episodes
        stats = rlstats.fit(path, episodes=[number for number in range(count) if number % 5])
        assert rlstats.check(path, episodes=range(0, count, 5), stats=stats).faults == 0
