"""Which rank runs a command and which speaks, and how the process ends. tests/parallel has real launchers."""

import io
import sys
import types

import pytest

import rlstats
from rlstats import RlstatsError
from rlstats.parallel import launch
from rlstats.parallel.team import Team
from rlstats_cli import console, main, progress
from support import rlstats_here


@pytest.fixture
def launched(monkeypatch):
    """Return a function that makes this process a rank, and gives a record of how `inspect` is run."""
    monkeypatch.setattr(console, "state", console.State())
    team, ran = Team(), []

    def inspect(comm, **options):
        ran.append("together" if comm is team else "alone")
        raise RlstatsError("the end")

    def become(rank, *facts):
        monkeypatch.setattr(launch, "detect", lambda: launch.Launch("PMI_SIZE", rank, 2))
        for fact in ("is_interactive", "has_used_mpi", "has_lost_a_rank"):
            monkeypatch.setattr(launch, fact, lambda fact=fact: fact in facts)
        return ran

    monkeypatch.setattr(rlstats, "inspect", inspect), monkeypatch.setattr(launch, "join", lambda _: team)
    return become


@pytest.mark.parametrize(
    ("rank", "fact", "flags", "runs", "said"),
    [
        (0, "", [], ["together"], "the end"),
        (1, "", [], ["together"], ""),
        (1, "", ["--no-mpi"], ["alone"], "the end"),
        (0, "is_interactive", [], ["alone"], "the end"),
        (1, "is_interactive", [], [], "rank 1 leaves"),
        (0, "has_used_mpi", [], ["alone"], "only once"),
        (1, "has_used_mpi", [], [], "rank 1 leaves"),
        (1, "has_lost_a_rank", [], ["alone"], "runs alone"),
        (1, "", ["--help"], [], "rank 1 leaves"),
    ],
)
def test_ranks_work_together_if_they_all_can_and_one_speaks(launched, rank, fact, flags, runs, said):
    ran = launched(rank, fact)
    text = rlstats_here("inspect", "a.h5", *flags, status=len(runs)).stderr
    assert ran == runs and said in text and bool(text) == bool(said)


@pytest.mark.parametrize(("facts", "is_real"), [([], False), (["is_interactive"], True)])
def test_the_terminal_of_a_launch_is_real_only_in_an_interactive_shell(launched, monkeypatch, facts, is_real):
    launched(0, *facts), monkeypatch.setenv("TERM", "xterm")
    assert "Usage" in rlstats_here("--help").stdout
    assert console.is_terminal(types.SimpleNamespace(isatty=lambda: True)) == is_real


def test_ranks_with_other_arguments_are_stopped(launched, monkeypatch):
    ran = launched(0)
    monkeypatch.setattr(Team, "broadcast", lambda self, value: ["inspect", "b.h5"])
    assert "`inspect a.h5` against `inspect b.h5`" in rlstats_here("inspect", "a.h5", status=2).stderr
    assert not ran


@pytest.mark.parametrize("rank", [0, 1])
def test_if_mpi_cannot_start_the_other_ranks_let_the_first_speak(launched, monkeypatch, rank):
    def fail(started):
        raise RlstatsError("no MPI")

    launched(rank), monkeypatch.setattr(launch, "join", fail)
    monkeypatch.setattr(main, "time", types.SimpleNamespace(sleep=(waits := []).append))
    assert ("no MPI" in rlstats_here("inspect", "a.h5", status=1).stderr, waits) == (rank == 0, [1] * rank)


@pytest.mark.parametrize("has_mpi", [False, True])
def test_the_process_ends_at_once_with_its_status_unless_mpi_has_to_finish(launched, monkeypatch, has_mpi):
    handlers, left = [], []
    stand_ins = {
        "atexit": {"register": lambda *words: handlers.append(words)},
        "gc": {"set_threshold": int, "freeze": int},
        "signal": {"signal": lambda *words: None, "SIGTERM": 15},
        "os": {"environ": {}, "_exit": left.append},
        "sys": vars(sys) | {"argv": ["rlstats", "inspect", "a.h5"], "modules": ["mpi4py.MPI"] * has_mpi},
    }
    for name, members in stand_ins.items():
        monkeypatch.setattr(main, name, types.SimpleNamespace(**members))
    launched(0)
    with pytest.raises(SystemExit, match="1"):
        main.main()
    ((handler, ended),) = handlers
    handler([]), handler(ended)
    assert left == ([] if has_mpi else [1])


@pytest.mark.parametrize(
    ("state", "is_terminal", "kind"),
    [
        ({}, False, progress._Lines),
        ({}, True, progress._Bar),
        ({"speaks": False}, False, type(None)),
        ({"quiet": True}, False, type(None)),
    ],
)
def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(monkeypatch, state, is_terminal, kind):
    monkeypatch.setattr(console, "state", console.State(**state)), monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(isatty=lambda: is_terminal))
    assert progress.with_progress(lambda progress=None: type(progress)) is kind


def test_a_bar_shows_names_as_they_are_on_stderr_alone_and_is_wiped_at_the_end(monkeypatch):
    for name, value in {"TERM": "xterm", "FORCE_COLOR": "1", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    (
        monkeypatch.setattr(sys, "stdout", out := io.StringIO()),
        monkeypatch.setattr(sys, "stderr", err := io.StringIO()),
    )
    display = progress._start_display()
    display.add_task("[red]a.h5", total=9)
    print("result")
    display.stop()
    assert out.getvalue() == "result\n" and "[red]a.h5" in err.getvalue()
    assert err.getvalue().endswith("\x1b[2K")  # This erases a line.


def test_a_command_that_ranks_cannot_share_is_left_to_the_first(launched):
    launched(1)
    assert "rank 1 leaves" in rlstats_here("show", "absent.json").stderr
