"""An input is found and guarded by whatever route it is reached."""

import itertools
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats import RlstatsError
from rlstats.files.location import LocalPath
from rlstats_cli.main import run

STEPS = {"observations": np.arange(8.0).reshape(4, 2), "actions": np.ones((4, 1)), "rewards": np.arange(4.0)}
STEPS |= {"terminals": np.arange(4) == 3}


@pytest.fixture(autouse=True)
def _beside_a_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("p/q")
    os.symlink("p/q", "ln")
    write_hdf5(Path("p/z.h5"), STEPS)


def test_an_absolute_path_names_what_the_system_finds(tmp_path):
    for start, *names in itertools.product(["", f"{tmp_path}/", "/../"], *[["ln", "p", "q", "..", "."]] * 4):
        if os.path.exists(text := start + "/".join(names)):
            found = LocalPath(text).absolute().text
            assert os.path.samefile(found, text), text
            assert found == os.path.normpath("/" + found.lstrip("/"))
    assert LocalPath("ln/x").absolute().text == f"{tmp_path}/ln/x"


def test_two_dots_after_a_link_neither_hide_an_input_nor_move_an_output():
    stats = rlstats.fit("ln/../z.h5")
    with pytest.raises(RlstatsError, match="An input is never replaced"):
        stats.save("p/z.h5")
    stats.save("ln/../s.json")
    assert sorted(os.listdir("p")) == ["q", "s.json", "z.h5"]


def test_a_folder_that_a_path_passes_through_is_not_above_its_links():
    os.mkdir("d")
    os.symlink("../p", "d/in")
    assert [entry.name for entry in LocalPath("p/../d").checked_entries(lambda _: False)] == ["in"]


def write_links(path, links):
    with h5py.File(path, "a") as file:
        file.update(links)


@pytest.mark.parametrize("way", ["direct", "soft", "group", "virtual", "back"])
def test_every_file_in_a_chain_of_external_links_is_an_input(way):
    link = h5py.ExternalLink
    write_hdf5(Path("a.h5"), {name: values for name, values in STEPS.items() if name != "rewards"})
    write_links("p/t.h5", {"root": link("z.h5", "/"), "home": link("../a.h5", "/")})
    write_links("s.h5", {"g": link("p/t.h5", "/"), "x": link("p/t.h5", "root/rewards")})
    write_links("s.h5", {"in/soft": h5py.SoftLink("/x")})
    with h5py.File("a.h5", "a") as file:
        if way == "virtual":
            layout = h5py.VirtualLayout((4,), "f8")
            layout[:] = h5py.VirtualSource("s.h5", "x", (4,))
            file.create_virtual_dataset("rewards", layout)
        elif way == "back":
            file["own"], file["rewards"] = STEPS["rewards"], link("s.h5", "g/home/own")
        else:
            file["rewards"] = link(
                "s.h5", {"direct": "x", "soft": "in/soft", "group": "/g/./root/rewards"}[way]
            )
    stats = rlstats.fit("a.h5")
    assert stats["rewards"].mean == 1.5
    for name in ["s.h5", "p/t.h5", *["p/z.h5"] * (way != "back")]:
        assert run(["fit", "a.h5", "-o", name, "--force"]) == 1
        assert h5py.is_hdf5(name)


@pytest.mark.parametrize("name", ["draws", "draws.bin"])
def test_an_npz_file_is_not_written_into_an_input_under_any_name(name, capsys):
    assert run(["index", "build", "p", "-o", "ix", "--by", "field:rewards"]) == 0
    os.mkdir("arrays")
    np.save("arrays/x.npy", STEPS["observations"])
    rlstats.fit("arrays").save("s.json")
    commands = {"p": ["index", "sample", "ix", "-n", "2"], "arrays": ["export", "s.json", "--to", "npz"]}
    for folder, words in commands.items():
        assert run([*words, "-o", f"{folder}/{name}"]) == 1
        assert "would be read as part of it" in " ".join(capsys.readouterr().err.split())
        assert run([*words, "-o", name, "--force"]) == 0
    assert run(["index", "weights", "ix", "-o", f"p/{name}"]) == 0
    assert len(rlstats.fit("p").sources) == 1
