"""Installed outside the checkout with no extra, as a user would."""

import json
import sys

import h5py
import numpy as np
import pytest

from support import ROOT, SAMPLE_DATA, run


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run([sys.executable, "-m", "venv", folder / "venv"])
    return folder / "venv/bin"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job(environment, tmp_path, origin):
    source = f"git+file://{ROOT}"
    if origin == "wheel":
        run([environment / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], timeout=600)
        (source,) = tmp_path.glob("*.whl")
    run([environment / "pip", "uninstall", "--yes", "rlstats"])
    run([environment / "pip", "install", source], timeout=900)

    def rlstats(*words, **options):
        return run([environment / "rlstats", *words], cwd=tmp_path, **options)

    data = SAMPLE_DATA / "pendulum.hdf5"
    assert json.loads(rlstats("inspect", data, "--json").stdout)["episodes"] == 40
    rlstats("fit", data, "--quantiles", "-o", "stats.json")
    rlstats("apply", data, "--stats", "stats.json", "-o", "copy.hdf5")
    with h5py.File(tmp_path / "copy.hdf5") as file:
        np.testing.assert_allclose(file["observations"][:].astype(float).std(0), 1, rtol=1e-6)
    assert "pip install matplotlib" in rlstats("show", "stats.json", "--plot", "x.png", status=1).stderr
    typed = "import importlib.resources as r; print((r.files('rlstats') / 'py.typed').is_file())"
    assert run([environment / "python", "-c", typed], cwd=tmp_path).stdout == "True\n"
