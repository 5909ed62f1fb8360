"""A wrong argument in a Python call gets a clear error, and no TypeError from deep inside."""

import inspect
import logging
import pickle

import pytest

import builders
import rlstats
from rlstats.arguments import IndexKeywords
from rlstats.errors import RlstatsError, UsageError
from rlstats.keywords import options_of
from support import rlstats_here

pytestmark = pytest.mark.usefixtures("cache_home")
WRONG = [object(), 2.5, "wrong", [[None]], {"a": object()}]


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
        for value in () if parameter.kind is parameter.VAR_KEYWORD else WRONG:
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
