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


@pytest.fixture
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
def test_quiet_writers_say_nothing(stats, words, capsys):
    assert run([*words, "-o", "new/folder/out", "--quiet"]) == 0
    assert os.path.exists("new/folder/out") and tuple(capsys.readouterr()) == ("", "")


def test_prose_is_folded_to_the_terminal(stats):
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
    yield words, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from every_command(command.get_command(context, name), (*words, name))


@pytest.mark.parametrize(
    ("words", "command"), list(every_command()), ids=lambda one: getattr(one, "name", "")
)
def test_help_fits_two_screens_and_names_every_flag(words, command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    options = [one for one in command.params if isinstance(one, click.Option)]
    assert run([*words, "--help"]) == 0
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 66 and max(map(len, text.splitlines())) <= 80
    assert [one.opts for one in options if one.opts[-1] not in text] == []
    assert run([*words, "--help-all" if "--help-all" in text else "--help"]) == 0
    text = "".join(capsys.readouterr().out.split())
    assert [one.opts for one in options if "".join(one.help.split()) not in text] == []
