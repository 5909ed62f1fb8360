"""What a report holds, against NumPy."""

import json

import numpy as np
import pytest

import rlstats
from builders import LAYOUTS, write_act, write_d4rl, write_hdf5
from cameras.footage import video_of, write_filmed
from reporting.pages import Page, demonstrations, frames_of, report_on, unpack
from support import rlstats_here


@pytest.mark.parametrize("layout", ["minari", "replay-buffer"])
def test_curves_are_the_stored_values(layout, tmp_path):
    (write, name, has_final), episodes = LAYOUTS[layout], demonstrations()
    page = report_on(write(tmp_path / "data", episodes), tmp_path)
    assert [row[4] for row in page.data["episodes"]] == [len(one["actions"]) for one in episodes]
    assert "Every episode is in the table and has plots." in page.text
    for row, episode in enumerate(episodes):
        found = np.transpose([unpack(curve) for curve in page.curves(row, name)["columns"]])
        np.testing.assert_allclose(found, episode["observations"][: None if has_final else -1], atol=2e-5)
        if layout != "replay-buffer":
            assert page.data["episodes"][row][5] == pytest.approx(episode["rewards"].sum())


def test_it_returns_what_check_does_and_shows_damage(tmp_path):
    episodes = demonstrations()
    episodes[4]["observations"][9, 1], episodes[5]["rewards"][3] = np.nan, np.inf
    path, output = write_d4rl(tmp_path / "d.hdf5", episodes), tmp_path / "r.html"
    found = rlstats.report(path, output)
    assert found == rlstats.check(path)
    page = Page(output)
    assert np.flatnonzero(np.isnan(unpack(page.curves(4, "observations")["columns"][1]))).tolist() == [9]
    assert page.data["episodes"][5][5] is None
    assert [one["episode"] for one in page.data["suspects"]] == [one.episode for one in found.suspects]
    assert found.faults and all(one.message.replace("`", "") in page.text for one in found.findings)
    assert "faults" in rlstats_here("report", path, "-o", output, "--force").stdout
    printed = rlstats_here("report", path, "-o", output, "--force", "--json").stdout
    assert json.loads(printed)["faults"] == found.faults


def test_the_band_is_that_of_the_sound_episodes(tmp_path):
    episodes = [
        {name: values[: 64 + (name == "observations")] for name, values in one.items()}
        for one in demonstrations(40)
        if len(one["actions"]) >= 64
    ]
    episodes[0]["observations"] *= 1000
    page = report_on(write_d4rl(tmp_path / "d.hdf5", episodes), tmp_path)
    suspects = {one["episode"] for one in page.data["suspects"]}
    sound = np.array([one["observations"][:-1] for i, one in enumerate(episodes) if i not in suspects])
    band = [[unpack(curve) for curve in level] for level in page.data["signals"][0]["band"]]
    assert 0 in suspects
    expected = np.quantile(sound, [0.1, 0.5, 0.9], axis=0, method="nearest")
    np.testing.assert_allclose(np.swapaxes(band, 1, 2), expected, atol=2e-5)


def test_many_long_and_wide_episodes_keep_to_the_budget_and_to_their_spikes(tmp_path, monkeypatch):
    monkeypatch.setattr("rlstats.reporting.contents.DETAIL_BYTES", 300_000)
    values = np.random.default_rng(0).normal(size=(40, 600, 50)).astype("f4")
    values[33, 401, 47] = 500
    arrays = {"observations": values.reshape(-1, 50), "actions": values.reshape(-1, 50)[:, :2]}
    page = report_on(
        write_hdf5(tmp_path / "d.hdf5", arrays | {"terminals": np.arange(24_000) % 600 == 599}), tmp_path
    )
    assert len(page.data["episodes"]) == 40 and 10 < len(page.details) < 40
    assert len(json.dumps(page.details, separators=",:")) < 300_000
    assert f"All 40 episodes are in the table. To keep the page small, {len(page.details)} have" in page.text
    suspects = len(page.data["suspects"])
    assert suspects and f"{suspects} of the {suspects} suspect" in page.text
    assert f"sample of {len(page.details) - suspects} others" in page.text
    own = page.curves(33, "observations")
    assert own["order"][0] == 47
    curves = [unpack(curve) for curve in own["columns"]]
    assert curves[47].argmax() / len(curves[47]) == pytest.approx(401 / 600, abs=0.02)
    np.testing.assert_allclose(
        [[c.min(), c.max()] for c in curves], np.c_[values[33].min(0), values[33].max(0)], atol=1e-4
    )


def test_rows_without_episodes_are_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("rlstats.reporting.curves._VALUES_AT_ONCE", 1000)
    values = np.arange(20_000.0)
    page = report_on(write_hdf5(tmp_path / "d.hdf5", {"x": values, "wide": np.ones((3, 2000))}), tmp_path)
    curve = unpack(page.curves(0, "x")["columns"][0])
    np.testing.assert_allclose(curve, np.linspace(0, 19_999, len(curve)), atol=40)
    assert "No episodes are known" in page.text and "wide is not plotted" in page.text


def test_distributions_old_beside_new(tmp_path):
    old, new = demonstrations(), demonstrations()
    for episode in new:
        episode["observations"][:, 2] += 9
    stats = rlstats.fit(write_d4rl(tmp_path / "old.hdf5", old), quantiles=True)
    path = write_d4rl(tmp_path / "new.hdf5", new)
    page = report_on(path, tmp_path, stats=stats)
    columns, values = page.histograms("observations"), np.concatenate([e["observations"][:-1] for e in new])
    assert [column["hasDrifted"] for column in columns] == [False, False, True]
    now, before = columns[2]["now"], columns[2]["before"]
    assert (now["mean"], before["mean"] + 9) == pytest.approx([values[:, 2].mean()] * 2)
    assert now["shares"] == np.histogram(values[:, 2].astype(float), 40)[0].tolist()
    assert before["high"] == pytest.approx(values[:, 2].max() - 9, abs=1e-5)
    deltas = rlstats.fit(path, horizon=3, delta_from="observations[0:2]")
    assert report_on(path, tmp_path, stats=deltas).histograms("actions")[0]["before"] is None


def test_frames_belong_to_their_steps_and_a_lost_video_is_named(tmp_path):
    films = [
        np.broadcast_to(np.arange(130, dtype="u1")[:, None, None, None] + 40 * i, (130, 32, 48, 3))
        for i in range(3)
    ]
    root = write_filmed(tmp_path / "robot", [film.copy() for film in films])
    video_of(root, 1).unlink()
    page = report_on(root, tmp_path)
    (film,), (lost,) = page.details[2]["films"], page.details[1]["films"]
    assert (film["stride"], film["steps"], film["aspect"]) == (3, 130, 1.5)
    np.testing.assert_allclose(frames_of(film).mean(axis=(1, 2, 3)), 80 + np.arange(0, 130, 3), atol=3)
    assert "1.mp4 is missing" in lost["problem"] and str(tmp_path) not in page.html
    assert not report_on(root, tmp_path, exclude="observation.images.*").details[0]["films"]


def test_any_kind_of_frame_shows_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("rlstats.reporting.contents.DETAIL_BYTES", 600_000)
    red = np.zeros((40, 3, 32, 32), "f4")
    red[:, 0] = 1
    cameras = {
        "noise": np.random.default_rng(0).integers(0, 256, (40, 120, 160, 3), "u1"),
        "red": red,
        "depth": np.tile(np.arange(900, 932, dtype="u2")[:, None], (40, 32, 1, 1)),
    }
    (tmp_path / "robot").mkdir()
    for number, episode in enumerate(demonstrations(2)):
        arrays = {f"observations/images/{name}": frames for name, frames in cameras.items()}
        arrays |= {"observations/qpos": episode["observations"][:40], "action": episode["actions"][:40]}
        write_hdf5(tmp_path / f"robot/episode_{number}.hdf5", arrays)
    page = report_on(tmp_path / "robot", tmp_path)
    films = {film["name"].rpartition("/")[2]: film for film in page.details[0]["films"]}
    assert len(films["noise"]["strip"]) <= 100_000 and films["noise"]["stride"] > films["red"]["stride"]
    assert all(film["frames"] == len(range(0, 40, film["stride"])) for film in films.values())
    np.testing.assert_allclose(frames_of(films["red"]).mean(axis=(0, 1, 2)), [255, 0, 0], atol=4)
    np.testing.assert_allclose(frames_of(films["depth"])[0, 9, :, 0], np.linspace(0, 255, 32), atol=8)


def test_trimmed_episodes_keep_their_original_steps(tmp_path):
    episodes = demonstrations(6)
    page = report_on(
        write_act(tmp_path / "robot", episodes), tmp_path, episodes="2:5", keep_steps={3: (10, 30)}
    )
    assert page.data["episodes"][1][:5] == [3, "episode_3.hdf5", "episode_3.hdf5", 10, 20]
    np.testing.assert_allclose(
        unpack(page.curves(1, "action")["columns"][0]), episodes[3]["actions"][10:30, 0], atol=2e-5
    )
    assert page.data["cleanUp"]["ranges"] == {"1": [10, 30]}
