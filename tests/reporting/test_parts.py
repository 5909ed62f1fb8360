"""The parts of a report, each on data whose answer is plain."""

import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_act, write_d4rl, write_hdf5, write_robomimic
from pipelines.check.test_drift import week
from pipelines.check.test_rules import circling
from pipelines.check.test_thresholds import stated
from reporting.pages import frames_of, report_on, unpack
from rlstats.datasets.stream import Stream
from rlstats.describe.opening import open_dataset
from rlstats.pipelines.report import _meaning
from rlstats.reporting import contents, curves


def test_a_packed_curve_keeps_its_gaps_and_extremes():
    for values in ([3, np.nan, -1, 0.5], [1.7e308, -1.7e308], [2, 2], [np.nan]):
        with np.errstate(invalid="raise"):
            low, high, text = curves.packed(np.array(values, float))
        np.testing.assert_allclose(unpack((low / 4, high / 4, text)), np.divide(values, 4), atol=2e-5)


def test_an_outline_holds_the_extremes_of_each_stretch_in_the_order_of_its_ends():
    values = np.array([[1, 9, 0, 2, 5, 7, 3, 4], [1, 9, 0, 1, 5, 3, 3, 6]], float).T
    assert curves.outline(values, 4).T.tolist() == [[0, 9, 7, 3], [0, 9, 3, 6]]
    assert curves.outline(values, 8).tolist() == values.tolist()


@pytest.mark.parametrize(
    ("values", "span", "shares"),
    [
        ([0, 1, 1, 3, np.nan, 1e146], (-0.5, 3.5), [1, 2, 0, 1]),
        (range(8), (-0.5, 7.5), [1] * 8),
        (range(9), (-0.5, 9.5), [2, 2, 2, 2, 1]),
        (range(-20, -11), (-20.5, -10.5), [2, 2, 2, 2, 1]),
        ([2**50 - 2, 2**50 - 1], (2**50 - 2.5, 2**50 - 0.5), [1, 1]),
        ([2**50 - 1, 2**50], (2**50 - 1, 2**50), [1, 0, 0, 0, 0, 0, 0, 1]),
        ([0, 0.5, 8], (0, 8), [2, 0, 0, 0, 0, 0, 0, 1]),
        (np.arange(25) + 0.5, (0.5, 24.5), np.histogram(np.arange(25), 10)[0].tolist()),
        ([0, 1e145], (0, 1e145), [1, 0, 0, 0, 0, 0, 0, 1]),
        ([4, 4], (None, None), None),
        ([np.inf], (None, None), None),
    ],
)
def test_bins_of_integers_hold_equally_many_of_them(values, span, shares):
    now = curves.distribution(np.array(values, float), None)["now"]
    assert ((now.get("low"), now.get("high")), now.get("shares")) == (span, shares)


def test_statistics_show_what_they_know_of_a_column():
    given = stated(mean=[0, np.nan], max=[0, 9], quantiles={0.01: [0, 2], 0.5: [0, 3], 0.99: [1, 4]})["x"]
    assert curves.distribution(np.ones(1), stated(quantiles=given.quantiles)["x"], 1)["before"]["max"] == 4
    assert curves.distribution(np.ones(1), given, 1)["before"] == {
        "min": 2,
        "max": 9,
        "mean": None,
        "std": None,
    }
    spread = curves.distribution(np.ones(1), rlstats.fit({"x": np.arange(401.0)}, quantiles=True)["x"])[
        "before"
    ]
    assert (spread["low"], spread["high"], spread["shares"]) == (
        0,
        400,
        pytest.approx([1 / 40] * 40, abs=3e-3),
    )
    constant = rlstats.fit({"x": np.ones(9)}, quantiles=True)["x"]
    assert curves.distribution(np.ones(1), constant)["before"] == {"min": 1, "max": 1, "mean": 1, "std": 0}


@pytest.mark.parametrize(
    ("dtype", "levels", "channels", "shown"),
    [
        ("f4", [0.2, 1], 3, [51, 255]),
        ("f4", [0, 1.5], 3, [0, 1]),
        ("i2", [51, 255], 4, [51, 255]),
        ("i2", [51, 256], 3, [0, 255]),
        ("f4", [-1, 0], 3, [0, 255]),
        ("f4", [np.inf, 0.5], 3, [0, 127]),
        ("f4", [-np.inf, 0.5], 3, [0, 127]),
        ("u2", [51, 102], 1, [0, 255]),
        ("u2", [700, 700], 1, [0, 0]),
        ("u1", [51, 102], 1, [51, 102]),
    ],
)
def test_colours_keep_their_scale_and_other_frames_are_stretched(dtype, levels, channels, shown):
    frame = np.broadcast_to(np.resize(np.array(levels, dtype), 16)[:, None], (2, 16, 16, channels)).copy()
    frame[0] = 0  # Of a stack, the last is shown.
    with np.errstate(invalid="raise"):
        found = contents._as_bytes(frame)
    assert (
        found.shape == (16, 16, 3)[: 2 + (channels > 1)] and np.atleast_3d(found)[0, :2, 0].tolist() == shown
    )


@pytest.mark.parametrize(("channels", "shown"), [(6, [3, 4, 5]), (4, [0, 1, 2]), (2, 1)])
def test_of_stacked_channels_the_last_picture_is_shown_and_alpha_is_not(channels, shown):
    frame = np.broadcast_to(np.arange(channels, dtype="u1")[:, None, None], (channels, 16, 16))
    assert contents._as_bytes(frame)[0, 0].tolist() == shown


def test_a_page_takes_actions_first_then_narrow_fields_and_says_what_it_leaves_out(tmp_path, monkeypatch):
    for name, most in {"_MOST_COLUMNS": 7, "_MOST_FIELDS": 3, "_MOST_CAMERAS": 1}.items():
        monkeypatch.setattr(contents, name, most)
    random = np.random.default_rng(0)
    widths = {"actions": 4, "obs/a": 3, "obs/b": 2, "obs/c": 1, "infos/cost": 1}
    arrays = {name: random.normal(size=(6, width)) for name, width in widths.items()}
    arrays |= {
        f"obs/{n}_image": random.integers(256, size=(6, 16, 16, 3), dtype="u1") for n in ("left", "right")
    }
    path = write_hdf5(tmp_path / "d.h5", arrays | {"terminals": np.arange(6) == 5})
    page = report_on(path, tmp_path)
    assert [signal["name"] for signal in page.data["signals"]] == ["obs/b", "obs/c", "actions"]
    assert [film["name"] for film in page.details[0]["films"]] == ["obs/left_image"]
    assert "obs/a is not plotted" in page.text and "obs/right_image is not plotted" in page.text
    monkeypatch.setattr(contents, "_MOST_FIELDS", 2)
    page = report_on(path, tmp_path, keys=["infos/cost", "obs/b", "obs/c", "obs/right_image"])
    assert [signal["labels"] for signal in page.data["signals"]] == [["obs/c"], ["infos/cost"]]
    assert [film["name"] for film in page.details[0]["films"]] == ["obs/right_image"]
    assert "obs/right_image is not plotted" not in page.text


def test_a_small_page_gives_suspects_their_frames_first_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "DETAIL_BYTES", 180_000)
    monkeypatch.setattr("rlstats.pipelines.check.MAX_SUSPECTS", 1)
    episodes = make_episodes([30] * 4)
    episodes[2]["actions"][:2, 0] = episodes[3]["actions"][0, 0] = np.nan
    page = report_on(write_act(tmp_path / "robot", episodes), tmp_path)
    strides = {row: film["stride"] for row, own in page.details.items() for film in own["films"]}
    assert strides.pop(2) == 2 and list(strides.values()) == [3, 3]
    assert "Of those, 3 have camera frames. The table shows the worst 1 suspects" in page.text


@pytest.mark.parametrize(("room", "shape"), [(10**6, (4, 144, 256)), (30_000, (4, 96, 160)), (0, None)])
def test_thumbnails_are_larger_where_there_is_room(tmp_path, monkeypatch, room, shape):
    monkeypatch.setattr(contents, "DETAIL_BYTES", room + 1000)
    monkeypatch.setattr(contents, "_FRAME_BYTES", 100)
    frames = np.broadcast_to(np.arange(20, 24, dtype="u1")[:, None, None, None], (4, 180, 320, 3))
    films = report_on({"observations": frames, "terminals": np.arange(4) == 3}, tmp_path).details[0]["films"]
    assert [frames_of(film).shape[:3] for film in films] == [shape] * bool(shape)


@pytest.mark.parametrize(
    ("frames", "size", "stride", "width"),
    [(12, 40_001, 1, 256), (12, 40_000, 1, 160), (2, 16_001, 3, 256), (12, 0, 8, 160)],
)
def test_a_film_gives_up_size_and_then_frames_but_never_the_first(tmp_path, frames, size, stride, width):
    pictures = np.broadcast_to(np.arange(0, 180, 20, dtype="u1")[:, None, None, None], (9, 30, 320, 3))
    path = write_hdf5(tmp_path / "d.h5", {"observations": pictures, "terminals": np.isin(range(9), [3, 8])})
    with open_dataset(path) as dataset:
        film = contents.film(Stream(dataset, dataset.field("observations")), 1, frames, size)
    assert (film["steps"], film["stride"], frames_of(film).shape[2]) == (5, stride, width)
    np.testing.assert_allclose(frames_of(film).mean(axis=(1, 2, 3)), range(80, 180, 20 * stride), atol=3)


@pytest.mark.parametrize(("count", "label"), [(6, "5 sound episodes"), (5, "5 episodes")])
def test_five_sound_episodes_show_what_is_usual_and_a_flagged_field_is_plotted(tmp_path, count, label):
    arrays = week(count) | {name: np.arange(100.0 * count) for name in ("infos/cost", "infos/age")}
    arrays["infos/cost"][103] = np.nan
    page = report_on(arrays, tmp_path)
    assert page.data["peers"] == label and "Every episode is in the table and has plots." in page.text
    assert [signal["name"] for signal in page.data["signals"]] == ["observations", "actions", "infos/cost"]


@pytest.mark.parametrize("is_filmed", [False, True])
def test_curves_are_thinned_until_the_suspects_and_some_others_fit(tmp_path, monkeypatch, is_filmed):
    # An episode's 8 columns take about 6,000 bytes at 250 points, and 11,000 at 500.
    for name, value in {"DETAIL_BYTES": 20_000 << is_filmed, "_LEAST_SAMPLE": 1, "_FRAME_BYTES": 500}.items():
        monkeypatch.setattr(contents, name, value)
    monkeypatch.setattr("rlstats.pipelines.check.MAX_SUSPECTS", 1)
    arrays = week(4, 600, colour=99 * is_filmed)
    arrays["actions"][[1300, 1301, 1900], 0] = np.nan
    page = report_on(arrays, tmp_path)
    assert [len(unpack(page.curves(row, "actions")["columns"][0])) for row in page.details] == [250] * 3
    assert "3 have plots: 1 of the 2 suspects, and a random sample of 2 others." in page.text
    assert ("Of those, 2 have camera frames" in page.text) == is_filmed


def test_a_flagged_column_comes_first_in_its_own_field_alone(tmp_path):
    episodes = circling(7, width=49)
    episodes[3]["observations"][20:90, 17] = episodes[3]["observations"][20, 17]
    page = report_on(episodes, tmp_path)
    assert [page.curves(3, name)["order"][0] == 17 for name in ("observations", "actions")] == [True, False]


def test_longer_episodes_are_marked_as_drifted_and_their_equal_returns_are_not(tmp_path):
    old, new = (
        week(6, steps) | {"rewards": np.arange(6 * steps) % steps // (steps - 1)} for steps in (50, 75)
    )
    columns = report_on(new, tmp_path, stats=rlstats.fit(old)).histograms("Episodes")
    assert {one["label"]: one["hasDrifted"] for one in columns} == {"length": True, "return": False}


def test_only_a_camera_with_frames_of_its_own_for_each_step_is_shown(tmp_path):
    path = write_robomimic(tmp_path / "d.h5", make_episodes([4, 3]))
    with h5py.File(path, "a") as file:
        for demo in file["data"].values():
            frames = demo["next_obs/agentview_image"] = demo["obs/agentview_image"][:]
            demo["goal_image"] = frames[:1]
            demo["obs/torn_image"] = frames[:, : len(frames)]
    page = report_on(path, tmp_path)
    assert [film["name"] for film in page.details[0]["films"]] == ["obs/agentview_image"]
    assert "Of those" not in page.text


def test_what_an_episode_lacks_or_has_lost_is_named_in_place_of_its_curves(tmp_path):
    episodes = [one | {"rewards": np.ones(100)} for one in circling(3)]
    arrays = {f"data/demo_{n}/{name}": x for n, one in enumerate(episodes) for name, x in one.items()}
    del arrays["data/demo_1/actions"]
    with h5py.File(path := write_hdf5(tmp_path / "d.h5", arrays, compression=1), "a") as file:
        file["data/demo_2/rewards"].id.write_direct_chunk((0,), b"not deflated")
    page = report_on(path, tmp_path)
    assert "none" in page.curves(1, "actions")["problem"] and "cannot" in page.curves(2, "rewards")["problem"]
    assert page.data["episodes"][2][5] is None and page.curves(2, "actions")["steps"] == 100


@pytest.mark.parametrize(("is_stretched", "steps"), [(True, 70), (False, 80)])
def test_the_band_goes_by_progress_or_by_step_whichever_is_narrower(tmp_path, is_stretched, steps):
    paths = [np.linspace(0, 1, n) if is_stretched else np.arange(n) / 100 for n in range(40, 101, 10)]
    paths = [np.random.default_rng(len(x)).normal(x, 0.01)[:, None] for x in paths]
    episodes = [{"observations": x, "actions": np.arange(len(x)) % 2} for x in paths]
    signal = report_on(episodes, tmp_path).data["signals"][0]
    assert (signal["isByProgress"], signal["bandSteps"]) == (is_stretched, steps)


def test_statistics_are_shown_only_beside_the_values_that_they_describe(tmp_path):
    episodes = circling(3)
    fields = dict(rlstats.fit(episodes).fields)
    for stats, options, shown in (
        (fields, {}, [True, True]),
        (fields, {"horizon": 2}, [True, False]),
        ({"observations": fields["observations"]}, {"horizon": 2}, [True, False]),
        ({"observations": stated("observations", mean=[0], std=[1])["observations"]}, {}, [False, False]),
    ):
        page = report_on(episodes, tmp_path, stats=rlstats.Stats(stats), **options)
        assert [bool(page.histograms(name)[0]["before"]) for name in ("observations", "actions")] == shown


@pytest.mark.parametrize(
    ("output", "named", "source", "where"),
    [
        ("out", "home/d.h5", "~/d.h5", "beside this report"),
        ("home/out", "home/d.h5", "../d.h5", "beside this report"),
        ("out", None, "home/d.h5", "in the folder where the report was made"),
    ],
)
def test_paths_lead_from_the_report_or_from_home(tmp_path, monkeypatch, output, named, source, where):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for folder in ("home", output):
        Path(folder).mkdir()
    path = write_d4rl(Path("home/d.h5"), make_episodes([3]))
    offer = report_on(tmp_path / named if named else path, tmp_path / output).data["cleanUp"]
    assert (shlex.split(offer["command"]["start"])[2], offer["where"]) == (source, where)


def test_a_description_is_named_if_it_is_a_file_and_else_spelled_out_in_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_d4rl(Path("d.h5"), make_episodes([3]))
    Path("said.json").write_text('{"format": "rlstats-description", "version": 1, "fps": 5}')
    as_file, as_value = (
        report_on("d.h5", tmp_path, description=said).data["cleanUp"]["command"]
        for said in ("said.json", {"fps": 5})
    )
    assert as_file["start"] == "rlstats copy d.h5 -o d-clean.h5 --description said.json"
    assert as_value["start"].startswith("rlstats.copy(['d.h5'], 'd-clean.h5', description={")


def test_a_field_is_listed_with_the_shape_of_a_step_if_it_has_one(tmp_path):
    with open_dataset(write_d4rl(tmp_path / "d.h5", make_episodes([9]))) as dataset:
        rows = {one["name"]: one["row"].strip() for one in _meaning(dataset, {})["fields"]}
    assert [rows[name] for name in ("actions", "rewards", "metadata/policy/weight")] == [
        "float32 [2]",
        "float32",
        "float32",
    ]
