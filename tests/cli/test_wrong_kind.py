"""A command that is given the wrong kind of thing names the command that was meant."""

import pytest

from support import SAMPLE_DATA, rlstats_here

ARM = SAMPLE_DATA / "arm"


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (["show", ARM / "episode_0.hdf5"], "rlstats report"),
        (["show", ARM], "rlstats report"),
        (["merge", ARM, SAMPLE_DATA / "pendulum.zarr", "-o", "out"], "rlstats copy"),
        (["export", ARM, "--to", "npz", "-o", "out"], "rlstats fit"),
        (["apply", ARM, "--stats", ARM, "-o", "out"], "rlstats fit"),
        (["apply", ARM, ARM, "--stats", "stats.json", "-o", "out"], "rlstats copy"),
        (["import", "stats.json", "--from", "lerobot", "-o", "out"], "rlstats export"),
        (["import", ARM / "episode_0.hdf5", "--from", "openpi", "-o", "out"], "rlstats fit"),
        (["fit", "stats.json", "-o", "out"], "rlstats show"),
        (["inspect", "stats.json"], "rlstats show"),
        (["copy", "stats.json", "-o", "out"], "rlstats merge"),
    ],
)
def test_the_right_command_is_named(words, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rlstats_here("fit", ARM, "-o", "stats.json")
    assert meant in rlstats_here(*words, status=2 if words[:3] == ["apply", ARM, ARM] else 1).stderr


def test_an_option_of_another_command_names_that_command():
    assert "inspect, copy, apply" in rlstats_here("fit", ARM, "--fps", 30, status=2).stderr
