"""Episodes that deserve a look, planted among smooth ones."""

import numpy as np
import pytest

import rlstats
from builders import write_act, write_hdf5, write_minari, write_robomimic
from rlstats.tuning import TUNING


def smooth_episodes(count=24, seed=0):
    rng, episodes = np.random.default_rng(seed), []
    for length in rng.integers(90, 120, count):
        time = np.arange(length + 1)[:, None]
        path = (
            rng.uniform(0.7, 1, 4) * np.sin(time * rng.uniform(0.05, 0.1, 4) + rng.uniform(0, 6, 4))
        ).astype("f4")
        seen = path + rng.normal(0, 2e-4, path.shape).astype("f4")
        episodes.append({"observations": seen, "actions": path[1:].copy(), "rewards": np.zeros(length, "f4")})
        episodes[-1]["rewards"][-1] = rng.random()
    return episodes


def write_flat(path, episodes, shift=0):
    arrays = {key: np.concatenate([e[key][: len(e["actions"])] for e in episodes]) for key in episodes[0]}
    ends = np.zeros(len(arrays["actions"]), bool)
    ends[np.cumsum([len(e["actions"]) for e in episodes])[:-1] - 1 + shift] = ends[-1] = True
    return write_hdf5(path, arrays | {"terminals": ends})


def pause(episode, steps):
    for key in ("observations", "actions"):
        episode[key][:steps] = episode[key][steps]


def planted():
    episodes = smooth_episodes()
    pause(episodes[2], 45)
    episodes[5]["observations"][20:85, 1] = episodes[5]["observations"][20, 1] * 0.9
    episodes[8]["observations"][50:, 2] += np.copysign(2, -episodes[8]["observations"][50:, 2].mean())
    episodes[11]["actions"][:, 0] = np.minimum(episodes[11]["actions"][:, 0] + 1, 1.2)
    episodes[14] = episodes[3]
    episodes[17]["observations"][:, 3] += np.linspace(0, 9, len(episodes[17]["observations"]))
    episodes[20]["actions"][7, 1] = np.nan
    return episodes


REASONS = {
    2: "idle",
    5: "frozen",
    8: "jumping",
    11: "saturated",
    14: "duplicated",
    17: "range",
    20: "nonfinite",
}


@pytest.mark.parametrize("write", [write_flat, write_robomimic])
def test_each_reason_is_found_and_nothing_else(tmp_path, write):
    assert rlstats.check(write(tmp_path / "sound", smooth_episodes())).suspects == ()
    suspects = rlstats.check(write(tmp_path / "data", planted())).suspects
    assert {one.episode: one.reasons for one in suspects} == {e: (why,) for e, why in REASONS.items()}
    details = {one.episode: one.details[0] for one in suspects}
    assert suspects[0].episode == 20 and "episode 3" in details[14] and "column 3" in details[17]


def test_windows_and_workers_change_nothing(tmp_path, monkeypatch):
    path = write_minari(tmp_path / "data", planted())
    expected = rlstats.check(path, workers=1)
    monkeypatch.setattr(TUNING, "episode_window_bytes", 700)
    assert rlstats.check(path, workers=3) == expected


def test_the_list_excludes_its_episodes(tmp_path):
    path, listed = write_flat(tmp_path / "d.h5", planted()), tmp_path / "suspects.txt"
    rlstats.check(path, suspects=listed)
    rest = rlstats.check(path, exclude_episodes=f"@{listed}", suspects=tmp_path / "none.txt")
    assert (rest.episodes, rest.faults, rest.suspects) == (24 - len(REASONS), 0, ())
    assert rlstats.check(path, exclude_episodes=f"@{tmp_path / 'none.txt'}").episodes == 24
    for output, force in ((listed, False), (path, True)):
        with pytest.raises(rlstats.RlstatsError, match=r"exists|never replaced"):
            rlstats.check(path, suspects=output, force=force)


@pytest.mark.parametrize("jitter", [0, 2e-4])
def test_the_share_of_idle_steps_is_counted(tmp_path, jitter):
    episodes, rng = smooth_episodes(), np.random.default_rng(0)
    for episode in episodes:
        pause(episode, 22)
        episode["actions"] += rng.uniform(-jitter, jitter, episode["actions"].shape)
    report = rlstats.check(write_flat(tmp_path / "d.h5", episodes))
    (finding,) = report.findings
    assert (finding.kind, finding.count) == ("idle", 23 * 24) and finding.message.startswith("22%")
    assert "--trim-idle" in finding.remedy and report.suspects == ()


@pytest.mark.parametrize(("shift", "side"), [(1, "before"), (-1, "after")])
def test_flags_that_are_a_row_out_of_step(tmp_path, shift, side):
    episodes = smooth_episodes()
    report = rlstats.check(write_flat(tmp_path / "d.h5", episodes, shift))
    (finding,) = report.findings
    assert (finding.severity, finding.kind) == ("fault", "reset-offset") and side in finding.message
    assert finding.places[0].row == len(episodes[0]["actions"])


def test_a_list_inside_a_dataset_replaces_only_an_earlier_list(tmp_path):
    folder = write_act(tmp_path / "robot", smooth_episodes(3))
    (folder / "episode_1.hdf5").unlink()
    (folder / "notes.txt").write_text("# Episodes that I like\n")
    (tmp_path / "other/kept").mkdir(parents=True)
    for _ in range(2):
        rlstats.check(folder, suspects=folder / "list.txt", force=True)
    assert len((folder / "list.txt").read_text().splitlines()) == 1
    for source, output in ((folder, folder / "notes.txt"), (folder / "episode_0.hdf5", tmp_path / "other")):
        with pytest.raises(rlstats.RlstatsError, match=r"never replaced|does not delete"):
            rlstats.check(source, suspects=output, force=True)


@pytest.mark.parametrize(("steps", "found"), [(6, []), (7, [(1, ("idle",)), (3, ("duplicated",))])])
def test_seven_steps_make_a_pause_or_a_duplicate(tmp_path, steps, found):
    episodes = [
        {key: x[:n] for key, x in e.items()} for e, n in zip(smooth_episodes(), (90, 20, steps), strict=False)
    ]
    pause(episodes[1], steps)
    report = rlstats.check(write_flat(tmp_path / "d.h5", [*episodes, episodes[2]]))
    assert sorted((one.episode, one.reasons) for one in report.suspects) == found


def test_a_pause_that_three_episodes_share_is_usual(tmp_path):
    episodes = smooth_episodes()[:3]
    for episode in episodes:
        pause(episode, 30)
    assert rlstats.check(write_flat(tmp_path / "d.h5", episodes)).suspects == ()
