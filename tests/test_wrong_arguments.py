"""A wrong argument in a Python call gets a clear error, and no TypeError from deep inside."""

import inspect

import pytest

import builders
import rlstats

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
