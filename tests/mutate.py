"""Plant a random sample of small faults in the source, one at a time, and report those that no test notices.

The faults go into a copy. One run of all tests first records which of them reach each fault's expression, in
any process. Only those then run for it, the quickest first. This module is also the plugin that picks them.
"""

import argparse
import ast
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("rlstats", "cli")
LONGEST_RUN_SECONDS = 1200
PAIRS = [
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.Eq, ast.NotEq),
    (ast.In, ast.NotIn),
    (ast.Is, ast.IsNot),
    (ast.Add, ast.Sub),
]
OPPOSITES = {one: other for pair in PAIRS for one, other in (pair, pair[::-1])}
OTHER_NAMES = {"min": "max", "max": "min", "any": "all", "all": "any"}
PROBE = """
import os

_seen = set()

def reached(name):
    entry = name, os.environ.get("PYTEST_CURRENT_TEST", "")
    if entry not in _seen:
        _seen.add(entry)
        try:
            with open({log!r}, "a") as file:
                file.write("%s %s\\n" % entry)
        except OSError:
            pass
"""
# Compiled code cannot report, so a call of a kernel counts as reaching all of its module.
KERNEL_PROBE = """
import probe
from rlstats.kernels.compiler import Kernel

def _reporting(method):
    def call(self, *args, **kwargs):
        probe.reached(self.python.__module__)
        return method(self, *args, **kwargs)
    return call

Kernel.__call__, Kernel.bind = _reporting(Kernel.__call__), _reporting(Kernel.bind)
"""


class Mutant(NamedTuple):
    file: Path
    node: ast.expr
    replacement: str

    def __str__(self):
        return f"{self.file}:{self.node.lineno}: `{ast.unparse(self.node)}` -> `{self.replacement}`"


def faults_of(node):
    """Yield the expressions that a slip might have put in the place of this one."""
    match node:
        case ast.Compare(left, [operator, *rest], right):
            yield ast.Compare(left, [OPPOSITES[type(operator)](), *rest], right)
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            yield ast.BinOp(left, OPPOSITES[type(operator)](), right)
        case ast.BoolOp(operator, values):
            yield from (ast.BoolOp(operator, values[:i] + values[i + 1 :]) for i in range(len(values)))
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            yield operand
        case ast.Call(ast.Name(name), arguments, keywords) if name in OTHER_NAMES:
            yield ast.Call(ast.Name(OTHER_NAMES[name]), arguments, keywords)
        case ast.Constant(int(value)):
            yield ast.Constant(not value if isinstance(value, bool) else value + 1)


def all_mutants(patterns):
    for path in sorted({path for pattern in patterns for path in ROOT.glob(pattern)}):
        tree = ast.parse(path.read_text())
        bodies = [one for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) for one in node.body]
        for node in dict.fromkeys(node for statement in bodies for node in ast.walk(statement)):
            yield from (Mutant(path.relative_to(ROOT), node, ast.unparse(one)) for one in faults_of(node))


def span(node):
    return (node.lineno, node.col_offset, node.end_lineno, node.end_col_offset, type(node))


def write_copy(folder, replacements):
    """Copy the source, with other expressions in the places of some mutants."""
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package)
    for file in {mutant.file for mutant in replacements}:
        own = {}
        for mutant, change in replacements.items():
            if mutant.file == file:
                own.setdefault(span(mutant.node), []).append(change)

        class Replacer(ast.NodeTransformer):
            def visit(self, node, own=own):
                changes = own.get(span(node), ()) if isinstance(node, ast.expr) else ()
                node = self.generic_visit(node)
                for change in changes:
                    node = ast.parse(change(ast.unparse(node)), mode="eval").body
                return node

        (folder / file).write_text(ast.unparse(Replacer().visit(ast.parse((ROOT / file).read_text()))))


def run_tests(folder, *arguments):
    """Return pytest's status, or None if the tests hang."""
    paths = [str(folder), str(folder / "cli")]
    # The copy has to come before the checkout, in pytest and in each process that a test starts.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
    options = ["-q", "-p", "no:cacheprovider", "-o", f"pythonpath={' '.join(paths)} tests ."]
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "pytest", *options, *arguments]
        tests = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, start_new_session=True)
    try:
        return tests.wait(LONGEST_RUN_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if tests.poll() is None:
            os.killpg(tests.pid, signal.SIGKILL)


def tests_reaching(mutants, folder):
    """Return the tests that evaluate each mutant's expression, the quickest first."""
    names = {
        mutant: f"rlstats.kernels.{mutant.file.stem}" if is_compiled(mutant) else str(number)
        for number, mutant in enumerate(mutants)
    }
    probes = {
        mutant: lambda text, name=name: f"(__import__('probe').reached({name}) or ({text}))"
        for mutant, name in names.items()
        if not is_compiled(mutant)
    }
    write_copy(folder, probes)
    (folder / "probe.py").write_text(PROBE.format(log=str(folder / "reached")))
    (folder / "rlstats/kernels/__init__.py").write_text(KERNEL_PROBE)
    if run_tests(folder, "-n", "auto", "--dist", "worksteal", "--durations=0", "--durations-min=0") != 0:
        sys.exit(f"{(folder / 'log').read_text()[:8000]}\nThe tests fail without a fault. Mend them first.")
    timed = re.findall(r"(?m)^([\d.]+)s call +(.*)", (folder / "log").read_text())
    tests = [test for _, test in sorted(timed, key=lambda entry: float(entry[0]))]
    reaching = {}
    for line in (folder / "reached").read_text().splitlines():
        name, _, entry = line.partition(" ")
        test, _, phase = entry.rpartition(" ")
        # A fixture may serve the later tests of its file too, and what runs outside a test may serve all.
        reaching.setdefault(name, set()).add(test if phase == "(call)" else test.partition("::")[0])
    return {
        mutant: [test for test in tests if reaching.get(name, set()) & {test, test.partition("::")[0], ""}]
        for mutant, name in names.items()
    }


def is_compiled(mutant):
    return mutant.file.parent.name == "kernels" and mutant.file.stem != "compiler"


def pytest_addoption(parser):
    parser.addoption("--in-order", type=Path, help="A file that lists the tests to run.")


def pytest_collection_modifyitems(config, items):
    named = {item.nodeid: item for item in items}
    wanted = config.getoption("--in-order").read_text().splitlines()
    items[:] = [named[test] for test in wanted if test in named]  # A fault may stop a file from loading.


def is_killed(mutant, tests):
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), {test.partition("::")[0] for test in tests}
        write_copy(folder, {mutant: lambda _: mutant.replacement})
        (folder / "order").write_text("\n".join(tests))
        options = ["-x", "-p", "mutate", f"--in-order={folder / 'order'}"]
        status = run_tests(folder, *options, *files) if tests else 0
        if status in (
            pytest.ExitCode.USAGE_ERROR,
            pytest.ExitCode.INTERNAL_ERROR,
            pytest.ExitCode.NO_TESTS_COLLECTED,
        ):
            sys.exit(f"{(folder / 'log').read_text()[-4000:]}\npytest ran none of the tests for {mutant}.")
        killer = re.search(r"(?m)^(?:FAILED|ERROR) (\S+)", (folder / "log").read_text()) if status else None
    outcome = {0: "survived", None: "hung    "}.get(status, "killed  ")
    print(outcome, mutant, f"({killer[1] if killer else f'{len(tests)} tests reach it'})", flush=True)
    return bool(status)  # A run may time out on a slow machine without any test noticing the fault.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=[f"{package}/**/*.py" for package in PACKAGES])
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    candidates = list(all_mutants(options.files))
    mutants = random.Random(options.seed).sample(candidates, min(options.count, len(candidates)))
    print(
        f"{len(mutants)} of {len(candidates):,} possible faults, drawn with --seed {options.seed}", flush=True
    )
    with tempfile.TemporaryDirectory() as folder:
        tests = tests_reaching(mutants, Path(folder))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        killed = sum(pool.map(is_killed, tests, tests.values()))
    print(f"{killed} of {len(mutants)} killed. Give each survivor a law or a test, or delete its condition.")
    return int(killed < len(mutants))


if __name__ == "__main__":
    sys.exit(main())
