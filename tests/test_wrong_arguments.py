"""A wrong argument in a Python call gets a clear error, and no TypeError from deep inside."""

import inspect
import logging
import pickle
import textwrap
from typing import Annotated

import numpy as np
import pytest

import builders
import rlstats
from rlstats import arguments, errors, keywords
from rlstats.arguments import IndexKeywords
from rlstats.errors import RlstatsError, UsageError
from rlstats.keywords import options_of
from support import rlstats_here

pytestmark = pytest.mark.usefixtures("cache_home")
WRONG = [object(), 2.5, "wrong", [[None]], {"a": object()}]
# Every function hands these on as they are, so one of them stands for all.
SHARED = inspect.signature(rlstats.inspect).parameters.keys() - {"datasets", "output", "keys"}


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arguments")
    data = builders.write_d4rl(folder / "d.h5", builders.make_episodes([4, 6]))
    stats, written = rlstats.fit(data), {"output": "out", "force": True}
    rlstats.export_stats(stats, folder / "theirs.json", to="d3rlpy")
    return {
        "inspect": {"datasets": data},
        "fit": {"datasets": data},
        "check": {"datasets": data},
        "apply": {"dataset": data, "stats": stats, **written},
        "merge": {"stats": [stats], **written},
        "export_stats": {"stats": stats, "to": "openpi", "actions": "absolute", **written},
        "import_stats": {"file": folder / "theirs.json", "trainer": "d3rlpy", **written},
        "build_index": {"datasets": data, "by": "rw", **written},
        "Loader": {"source": data, "batch_size": 2},
    }


@pytest.mark.parametrize(
    "name",
    ["inspect", "fit", "check", "apply", "merge", "export_stats", "import_stats", "build_index", "Loader"],
)
def test_every_argument(calls, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function, unclear = getattr(rlstats, name), {}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD or (parameter.name in SHARED and name != "inspect"):
            continue
        # A switch takes anything, and then the whole call runs.
        for value in [] if isinstance(parameter.default, bool) else WRONG:
            try:
                function(**calls[name] | {parameter.name: value})
            except rlstats.RlstatsError:
                pass
            except Exception as error:
                unclear.setdefault(parameter.name, f"{value!r}: {error!r}"[:70])
    assert not unclear, "\n".join(f"{key}={text}" for key, text in unclear.items())


@pytest.mark.parametrize("name", ["inspect", "fit", "check", "merge", "import_stats", "Loader"])
def test_a_misspelt_keyword_is_named(calls, name):
    wrong, right = ("anonymus", "anonymous") if name != "import_stats" else ("feilds", "fields")
    with pytest.raises(UsageError, match=f"{wrong}.*{right}"):
        getattr(rlstats, name)(**calls[name], **{wrong: True})


def test_none_means_the_default_except_that_it_switches_a_clip_off(calls, tmp_path):
    data, stats = calls["apply"]["dataset"], calls["apply"]["stats"]
    assert rlstats.fit(data, gamma=None, tail=None, row_axes=None).to_json() == stats.to_json()
    for number, (parts, clips) in enumerate([({}, True), ({"eps": None}, True), ({"clip": None}, False)]):
        result = rlstats.apply(data, stats, tmp_path / f"{number}.h5", preset="sb3", **parts)
        assert ("clip" in result.fields["observations"].formula) == clips


def test_the_text_of_a_number_serves_as_the_number(calls):
    assert rlstats.fit(**calls["fit"], gamma="5e-1").selection["gamma"] == 0.5


def test_build_index_has_the_keywords_and_defaults_of_its_record():
    parameters = inspect.signature(rlstats.build_index).parameters.values()
    own = {one.name: one.default for one in parameters if one.kind is one.KEYWORD_ONLY}
    assert own == {name: option.default for name, option in options_of(IndexKeywords).items()}


@pytest.mark.parametrize(
    ("message", "added"),
    [
        ("Pass --layout plain.", " In Python, --layout is the keyword layout=."),
        (
            "Use -k, or --episode-ends.",
            " In Python, -k is the keyword keys=, --episode-ends is episode_ends=.",
        ),
        ("--no-center keeps 0", "\nIn Python, --no-center is the keyword center=False."),
        ("One:\nPass --force.", "\nIn Python, --force is the keyword force=."),
        ("Run `rlstats fit --quantiles`.", ""),
        ("Answer with one of:\n  rlstats inspect a.h5 --padding none --save", ""),
        ("Cannot read hub/datasets--lerobot--pusht or --odd.h5, which --json lists.", ""),
    ],
)
def test_python_users_are_told_the_keywords_of_flags(message, added, caplog):
    error = RlstatsError(message)
    assert str(error) == message + added
    assert str(pickle.loads(pickle.dumps(error))) == message + added
    assert str(RlstatsError(f"a.h5: {error}")) == f"a.h5: {message}{added}"
    logging.getLogger("rlstats").warning("%s", message)
    assert caplog.messages == [message + added]


def test_each_kind_of_user_hears_the_name_that_they_wrote(calls, tmp_path):
    data = calls["fit"]["datasets"]
    with pytest.raises(UsageError, match="`row_axes` takes"):
        rlstats.fit(data, row_axes=0)
    for words in (["--row-axes", "0"], ["--stride", "2"]):
        said = rlstats_here("fit", data, "-o", tmp_path / "s.json", *words, status=2).stderr
        assert words[0] in said and "Python" not in said


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        (keywords.NONFINITE, ["skip"], ["Skip", np.array(["skip"])]),
        (keywords.NUMBER, [0, -1.5, "0", np.float32(2), np.array(2)], [True, "x", np.ones(1), [1]]),
        (keywords.WHOLE, [0, np.int8(-1)], [True, 1.0, "1"]),
        (keywords.COUNT, [1, 2**62 - 1], [0, 1.0, 2**62]),
        (keywords.DISCOUNT, [0, 1], [-0.01, 1.01, True, np.nan]),
        (keywords.SHARE, [1e-9, 1], [0, 1.01, True]),
        (keywords.POSITIVE, [1e-9, 1e300], [0, np.inf, True]),
        (keywords.NUMBERS, [[1, "2"], np.ones(2)], [1, [1, None]]),
        (
            keywords.LEVELS,
            [True, 0.5, "0.5", np.array(0.5), np.ones(2), [0.5]],
            [[True], "x", np.ones((1, 1))],
        ),
        (keywords.RENAMES, [{"a": "b", "c": ["d"]}], [{"a": ["b", 1]}, {1: "a"}, {"a": {"b"}}, "a"]),
        (keywords.NEW_NAMES, [{"a": "b"}], [{"a": "b", "c": 1}, {1: "a"}]),
        (keywords.FLOAT_TYPE, ["f2", float], ["i4", "x"]),
    ],
)
def test_each_kind_of_option_takes_its_own_values(kind, right, wrong):
    for value in right:
        kind.checked("x", value)
    for value in wrong:
        with pytest.raises(UsageError, match="`x` takes"):
            kind.checked("x", value)


def test_numbers_from_an_iterator_are_not_used_up_by_the_check():
    assert list(keywords.NUMBERS.checked("x", iter([1, 2]))) == [1, 2]


@pytest.mark.parametrize(
    ("name", "known", "advice"),
    [
        ("acton", ["action", "reward"], "Did you mean action?"),
        ("*POS*", ["observations/qpos", "reward"], "Did you mean observations/qpos?"),
        ("*", ["action", "reward"], "Choose from: action, reward."),
        ("x", [], "There are none to choose from."),
        ("armx", [f"arm{n}" for n in range(6)], "Did you mean arm5, arm4, arm3, arm2, arm1?"),
        ("x", "a" * 25, f"Choose from: {', '.join('a' * 24)} and 1 more."),
    ],
)
def test_a_wrong_name_is_answered_with_the_nearest(name, known, advice):
    assert errors.suggest(name, known) == advice


def test_lists_in_messages_are_cut_after_eight():
    assert [errors.some(range(count))[-10:] for count in (8, 9)] == ["4, 5, 6, 7", "and 1 more"]


def test_a_missing_package_is_named_as_pip_knows_it():
    with pytest.raises(RlstatsError, match=r"pip install absent-pip .*\[extra\]"):
        errors.import_extra("absent.module", "extra", "this", "absent-pip")


def test_the_package_lists_its_names_and_has_no_others():
    assert {"fit", "__version__"} < set(dir(rlstats)) and not hasattr(rlstats, "fitt")
    assert rlstats.__getattr__("gymnasium").__name__ == "rlstats.gymnasium"


def test_a_message_holds_no_login_and_no_signature():
    assert str(RlstatsError("https://me:pw@lab/a.h5?sig=1 is absent.")) == "https://lab/a.h5 is absent."


@pytest.mark.parametrize(
    ("cause", "lacks"),
    [
        (MemoryError(), True),
        (RuntimeError("Can't start new thread"), True),
        (OSError("full"), False),
        (None, False),
    ],
)
@pytest.mark.parametrize("link", ["__cause__", "__context__"])
def test_a_lack_of_memory_is_found_among_the_causes_even_if_they_run_in_a_circle(cause, lacks, link):
    error = ValueError()
    setattr(error, link, cause or error)
    assert errors.lacks_memory(error) == lacks


def test_a_function_shows_and_checks_the_options_of_its_record():
    class Record:
        side: Annotated[str, keywords.Option("", kind=keywords.one_of("a", "b", "c"), default="a")]
        clip: Annotated[float, keywords.Option("", default=5)]
        quick: Annotated[bool, arguments._switch("")]

    @keywords.takes_options(Record)
    def function(path, *, quick, **options):
        return options | {"quick": quick}

    documented = keywords.takes_options(Record)(textwrap.dedent)

    assert str(inspect.signature(function)) == "(path, *, quick, side='a', clip=5, **options)"
    assert function("x", side=None, clip=None) == {"side": "a", "clip": None, "quick": False}
    assert function("x", side="c")["side"] == "c"
    with pytest.raises(UsageError, match="takes a, b or c, not 'd'"):
        function("x", side="d")
    with pytest.raises(UsageError, match="takes a, b or c"):
        function("x", side=np.array(["a"]))
    assert function.__doc__.split() == ["side:", "clip:", "quick:"]
    assert documented.__doc__.startswith(inspect.getdoc(textwrap.dedent))


@pytest.mark.parametrize(
    ("text", "gap"),
    [("Pass --force.", " "), ("Pass --force", "\n"), ("No.\nPass --force.", "\n"), ("No.", None)],
)
def test_keywords_follow_a_message_that_names_flags_except_on_the_command_line(text, gap, monkeypatch):
    monkeypatch.setattr(errors, "on_command_line", False)
    assert errors.with_keywords(text) == text + (
        f"{gap}In Python, --force is the keyword force=." if gap else ""
    )
    monkeypatch.setattr(errors, "on_command_line", True)
    assert errors.with_keywords(text) == text


def test_an_error_of_the_system_without_a_number_keeps_its_words():
    assert errors.explain_os_error(OSError("the stream broke")).startswith("the stream broke. Check the disk")
