"""How options become flags, and what each command prints or holds back."""

import json
import types
from typing import Annotated

import click
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats import arguments, keywords
from rlstats.files.places import is_anonymous
from rlstats.keywords import Option
from rlstats.loader import cache
from rlstats_cli import commands, console, options
from support import rlstats_here


class Record:
    force: Annotated[bool, Option("Replace.", kind=keywords.SWITCH, default=False)]
    anonymous: Annotated[bool, Option("Hide.", kind=keywords.SWITCH, default=False)]
    center: Annotated[bool, Option("Keep 0.")]
    rows: Annotated[int, Option("Count.", "N", keywords.COUNT, 3)]
    keys: Annotated[str, Option("Choose.", "KEY", keywords.REPEATED)]
    eps: Annotated[str, Option("Add.", "E", keywords.FOR_FIELDS)]
    comm: Annotated[object, Option("", kind=keywords.COMM)]
    progress: Annotated[object, Option("", kind=keywords.FUNCTION)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(console, "state", console.State())
    monkeypatch.setenv("COLUMNS", "100")


def made(*parts):
    return options.command(*parts)(lambda **given: given | {"anonymous": is_anonymous()})


def test_a_record_becomes_flags_that_give_the_librarys_values():
    command = made(Record, options.output("OUT", "Write."), commands._trainer(["--to"], ("a",)))
    usual = {"force": False, "anonymous": False, "center": None, "rows": 3, "keys": None, "eps": None}
    changed = {"force": True, "anonymous": True, "center": False, "rows": 5, "keys": ("a", "b")}
    for line, due in [
        ("", usual),
        (
            "--no-mpi --force --anonymous --no-center --rows 5 -k a -k b --eps 1 --eps x=2",
            changed | {"eps": {"*": "1", "x": "2"}},
        ),
    ]:
        found = command.main(
            [*line.split(), "-o", "out", "--to", "a"], "x", standalone_mode=False, obj="team"
        )
        assert found == due | {"output": "out", "to": "a", "comm": "team"}
    for words in (["-o", "out"], ["--to", "a"]):
        with pytest.raises(click.MissingParameter):
            command.main(words, "x", standalone_mode=False)


def test_help_has_defaults_and_repeats_and_names_only_the_sections_that_it_leaves_out():
    helps = [(one.opts[-1], one.help) for one in made(Record).params]
    assert helps[:4] == [
        ("--no-center", "Keep 0."),
        ("--rows", "Count. [default: 3]"),
        ("--key", "Choose. Can be repeated."),
        ("--eps", "Add."),
    ]
    assert [flag for flag, _ in helps[4:]] == ["--no-mpi", "--force", "--anonymous", "--json"]
    assert helps[5][1] == "Replace." and all(one.is_flag for one in made(Record).params[4:])
    last = [made(record).params[-1].opts for record in (arguments.FieldKeywords, arguments.ThresholdKeywords)]
    assert last == [["--json"], ["--help-all"]]


@pytest.fixture
def data():
    random = np.random.default_rng(0)
    arrays = {"observations": random.normal(size=(60, 2)), "actions": random.normal(size=(60, 2))}
    return write_hdf5(
        "d.h5", arrays | {"rewards": random.normal(size=60), "terminals": np.arange(60) % 20 == 19}
    )


def test_quiet_hides_no_answer_and_no_json(data):
    assert "Layout" in rlstats_here("inspect", data, "--quiet").stdout
    assert "0 faults, 0 warnings" in rlstats_here("check", data, "--quiet", "--strict").stdout
    built = rlstats_here("index", "build", data, "-o", "index", "--by", "uniform", "--quiet", "--json")
    assert json.loads(built.stdout)["rows"] == 60


def test_a_copy_lists_only_the_fields_that_it_renamed(data):
    lines = rlstats_here("copy", data, "-o", "out.h5", "--rename", "rewards=gain").stdout.splitlines()
    assert [line.split() for line in lines[1:-1]] == [["rewards", "gain"]]


def test_a_description_is_passed_over_only_beside_its_own_dataset(data):
    rlstats.inspect(data, output="d.rlstats.json"), rlstats.inspect(data, save=True)
    assert "--description" in rlstats_here("show", "d.rlstats.json", status=1).stderr
    both = data, f"{data}.rlstats.json"
    assert "Wrote" in rlstats_here("apply", *both, "--preset", "iql-antmaze", "-o", "out.h5").stdout


def test_only_a_wrong_target_is_looked_for_among_the_other_commands():
    assert "Did you mean" not in rlstats_here("fit", "a", "-o", "b", "--per", "zarr", status=2).stderr


@pytest.mark.parametrize("count", [0, 1])
def test_the_cache_has_a_table_if_it_holds_anything(monkeypatch, count):
    entry = types.SimpleNamespace(bytes=2000, last_used=0, datasets="abc", _asdict=dict)
    monkeypatch.setattr(cache, "list_caches", lambda: [entry] * count)
    *table, total = rlstats_here("cache").stdout.splitlines()
    assert total.startswith(f"{count} cache") and len(table) == 2 * count
    assert all(row.startswith("2 kB") and row.endswith("a, b and 1 more") for row in table[1:])
