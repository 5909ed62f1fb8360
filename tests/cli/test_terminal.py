"""What a person sees."""

import os
import pty
import subprocess

import click
import pytest

import rlstats
from rlstats_cli.main import cli, run
from support import PATIENCE, SAMPLE_DATA, command_line

DATA = str(SAMPLE_DATA / "pendulum.hdf5")


@pytest.fixture(autouse=True)
def stats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rlstats.fit(DATA, output="stats.json")


@pytest.mark.parametrize(
    "words",
    [
        ["fit", DATA],
        ["merge", "stats.json"],
        ["apply", DATA, "--stats", "stats.json"],
        ["export", "stats.json", "--to", "npz"],
        ["index", "build", DATA, "--by", "rw"],
    ],
    ids=lambda words: words[0],
)
def test_quiet_writers_say_nothing(words, capsys):
    assert run([*words, "-o", "new/folder/out", "--quiet"]) == 0
    assert os.path.exists("new/folder/out") and tuple(capsys.readouterr()) == ("", "")


def test_prose_is_folded_to_the_terminal():
    ours, theirs = pty.openpty()
    words = command_line("apply", DATA, "--stats", "stats.json", "-o", "out.h5")
    subprocess.run(
        words, stdout=theirs, env=os.environ | {"COLUMNS": "80", "NO_COLOR": "1"}, timeout=PATIENCE
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        text = terminal.read(1 << 16).decode()
    assert max(map(len, text.splitlines())) <= 80
    assert "(x - mean) / std; divisor 1 in a constant column" in " ".join(text.split())


def every_command(command=cli, words=()):
    yield words
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from every_command(command.get_command(context, name), (*words, name))


@pytest.mark.parametrize("words", list(every_command()), ids=" ".join)
def test_help_fits_80_columns(words, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run([*words, "--help"]) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if len(line) > 80] == []
