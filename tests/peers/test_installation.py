"""Installed outside the checkout, as a user would."""

import importlib.metadata
import json
import re
import sys
import tomllib

import h5py
import numpy as np
import pytest

from builders import make_episodes
from documented import run_page
from storage.tables.builders import write_lerobot
from support import ROOT, SAMPLE_DATA, own_cache, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = re.findall(r"\w+", PROJECT["optional-dependencies"]["all"][0])[1:]
UV, NEWEST_PYTHON = ROOT / ".venv/bin/uv", ROOT / ".python-newest/bin/python"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run([UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT])
    return next(folder.glob("*.whl"))


def install(folder, *requirements, python=sys.executable):
    run([UV, "venv", "--python", python, folder / "venv"])
    run([UV, "pip", "install", "--python", folder / "venv", *requirements])
    return lambda program, *words, **options: run(
        [folder / "venv/bin" / program, *words], cwd=folder, **options
    )


def do_the_main_job(installed, folder):
    for name in ("pendulum.zarr", "pendulum.hdf5"):
        data = SAMPLE_DATA / name
        assert json.loads(installed("rlstats", "inspect", data, "--json").stdout)["episodes"] > 1
        installed("rlstats", "fit", data, "--quantiles", "-o", "stats.json", "--force")
        installed("rlstats", "apply", data, "--stats", "stats.json", "-o", name)
    with h5py.File(folder / "pendulum.hdf5") as file:
        np.testing.assert_allclose(file["observations"][:].astype(float).std(0), 1, rtol=1e-6)
    load = (
        "import rlstats; print(rlstats.Loader('pendulum.hdf5', n_step=1).sample()['next_observations'].shape)"
    )
    assert installed("python", "-c", load, env=own_cache(folder / "cache")).stdout == "(256, 3)\n"


def test_the_core_from_a_git_url(tmp_path):
    installed = install(tmp_path, f"git+file://{ROOT}")
    do_the_main_job(installed, tmp_path)
    assert (
        "pip install matplotlib"
        in installed("rlstats", "show", "stats.json", "--plot", "x.png", status=1).stderr
    )
    typed = "import importlib.resources as r; print((r.files('rlstats') / 'py.typed').is_file())"
    assert installed("python", "-c", typed).stdout == "True\n"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_both_tutorials(source, request, tmp_path):
    package = request.getfixturevalue("wheel").as_uri() if source == "wheel" else f"git+file://{ROOT}"
    install(tmp_path, f"rlstats[parquet,report,gymnasium] @ {package}")
    # torch comes through pip, whose settings may point at a build without CUDA.
    torch = f"torch=={importlib.metadata.version('torch').partition('+')[0]}"
    pip = [ROOT / ".venv/bin/python", "-m", "pip", "--python", tmp_path / "venv"]
    run([*pip, "install", "--quiet", "--no-compile", "--no-deps", torch])
    run([UV, "pip", "install", "--python", tmp_path / "venv", torch])
    for page in ("robot", "offline-rl"):
        (tmp_path / page).mkdir()
        run_page(
            f"docs/tutorials/{page}.md", tmp_path / page, with_peers=True, programs=tmp_path / "venv/bin"
        )


def test_the_core_from_a_wheel_on_the_newest_python(wheel, tmp_path):
    """`make test-newest` has it with all the extras."""
    do_the_main_job(install(tmp_path, wheel, python=NEWEST_PYTHON), tmp_path)


def test_all_extras_from_a_wheel_at_the_lowest_versions(wheel, tmp_path):
    declared = [
        *PROJECT["dependencies"],
        *(one for extra in EXTRAS for one in PROJECT["optional-dependencies"][extra]),
    ]
    installed = install(tmp_path, f"{wheel}[all]", *{one.replace(">=", "==") for one in declared})
    do_the_main_job(installed, tmp_path)
    installed("rlstats", "show", "stats.json", "--plot", "x.png")
    robot = write_lerobot(tmp_path / "robot", make_episodes(), "v3.0")
    assert (
        json.loads(installed("rlstats", "fit", robot, "-o", "robot.json", "--json").stdout)["fields"][
            "action"
        ]["rows"]
        == 57
    )


def test_all_is_every_extra_but_torch():
    assert {*EXTRAS, "torch", "all"} == set(PROJECT["optional-dependencies"])
