"""What a person sees."""

import contextlib
import os
import pty

import click
import pytest

import rlstats
from rlstats_cli import console
from rlstats_cli.main import cli, run
from support import SAMPLE_DATA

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


def on_a_terminal(*words):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen:
        with open(theirs, "w") as terminal, contextlib.redirect_stdout(terminal):
            assert run(words) == 0
            print("the end")
        text = b""
        while b"the end" not in text:
            text += screen.read(1 << 16)
    return text.decode()


def test_prose_is_folded_to_the_terminal(stats, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80"), monkeypatch.setenv("NO_COLOR", "1")
    text = on_a_terminal("apply", DATA, "--stats", "stats.json", "-o", "out.h5")
    assert max(map(len, text.splitlines())) <= 80
    assert "(x - mean) / std; divisor 1 in a constant column" in " ".join(text.split())


@pytest.mark.parametrize(("columns", "lines"), [(22, 3), (21, 2)])
def test_prose_is_not_folded_into_fewer_than_sixteen_columns(columns, lines, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns)), monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    console.table(["name", "text"], [["a", "twelve-chars eight..."]])
    assert len(capsys.readouterr().out.splitlines()) == lines


def test_colour_is_for_terminals_that_want_it_and_quiet_hides_no_answer(stats, monkeypatch):
    for term, no_color, has_colour in [("xterm", "", True), ("xterm", "1", False), ("dumb", "", False)]:
        monkeypatch.setenv("TERM", term), monkeypatch.setenv("NO_COLOR", no_color)
        text = on_a_terminal("show", "stats.json", "-k", "actions", "--quiet")
        assert "actions" in text and ("\x1b[1m" in text) == has_colour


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
