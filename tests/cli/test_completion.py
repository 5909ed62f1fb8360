"""Shell completion, through a real bash, and the examples in every --help."""

import os
import shlex

import click
import pytest
from click.shell_completion import ShellComplete

from rlstats.keywords import Option
from rlstats.stats.presets import PRESETS
from rlstats_cli import options
from rlstats_cli.main import COMMANDS, cli
from support import BIN, run

SCHEMES = {"field:", "file:", "rank:", "uniform", "reward", "return", "rw", "aw", "top"}


def complete(line):
    """What bash offers for Tab at the end of the line, after the set-up that the docs give."""
    words = shlex.join(line.split(" "))
    script = f"""
        eval "$(_RLSTATS_COMPLETE=bash_source rlstats)"
        COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        $(complete -p rlstats | grep -o '_rlstats[a-z_]*') rlstats
        echo "${{COMPREPLY[@]}}"
    """
    return set(run(["bash", "-c", script], env={"PATH": f"{BIN}:{os.environ['PATH']}"}).stdout.split())


def test_bash_completes():
    assert complete("rlstats apply data.h5 --preset oct") == {"octo", "octo-bounds"}


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("", set(COMMANDS)),
        ("index s", {"show", "sample"}),
        ("check data.h5 --preset ", set(PRESETS)),
        ("check data.h5 --help-all --preset a=oct", {"a=octo", "a=octo-bounds"}),
        ("fit data.h5 --layout d4", {"d4rl"}),
        ("index build data.h5 --by ", SCHEMES),
        ("show --p", {"--plot"}),
    ],
)
def test_commands_flags_and_values_are_offered(line, offered):
    *words, typed = line.split(" ")
    assert {
        item.value for item in ShellComplete(cli, {}, "rlstats", "").get_completions(words, typed)
    } == offered


def every_command(command=cli, words=("rlstats",)):
    yield words, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from every_command(command.get_command(context, name), (*words, name))


def test_every_help_has_an_example_that_parses():
    commands = dict(every_command())
    assert len(commands) > len(COMMANDS) + 1
    for words, command in commands.items():
        text = command.get_help(click.Context(command, info_name=words[-1]))
        section = text.partition("Example")[2].partition("\nOptions:")[0].replace("\\\n", " ")
        examples = [shlex.split(line, comments=True) for line in section.splitlines() if "rlstats " in line]
        examples = [example[example.index("rlstats") :] for example in examples if "rlstats" in example]
        assert any(tuple(example[: len(words)]) == words for example in examples), words
        for example in examples:
            own = max((path for path in commands if tuple(example[: len(path)]) == path), key=len)
            commands[own].make_context(own[-1], example[len(own) :])


def test_a_mistyped_command_is_no_error_while_completing():
    assert ShellComplete(cli, {}, "rlstats", "").get_completions(["fitt"], "zz") == []


@pytest.mark.parametrize(
    ("name", "default", "is_flag", "shown"),
    [
        ("center", True, True, ""),
        ("force", False, True, ""),
        ("seed", 3, False, " [default: 3]"),
        ("seed", None, False, ""),
    ],
)
def test_a_switch_takes_no_value_and_only_a_value_shows_its_default(name, default, is_flag, shown):
    flag = options._flag(name, Option("Help.", default=default))
    assert (flag.is_flag, flag.help, flag.multiple) == (is_flag, f"Help.{shown}", False)
