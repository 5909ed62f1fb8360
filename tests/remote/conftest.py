import uuid

import pytest

import servers


def _set(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def aim(monkeypatch, tmp_path_factory):
    """`aim(server)` gives a proxy, which every client then takes for its endpoint."""
    pytest.importorskip("obstore")
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("RLSTATS_RETRIES", "2")
    monkeypatch.setattr("rlstats.files.remote.faults._THROTTLED_WAITS", (0.01, 0.01))
    with servers.Proxy(None) as proxy:
        _set(monkeypatch, servers.sealed_environment(home, proxy.url))

        def at(server):
            proxy.upstream = server
            return proxy

        yield at


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    pytest.importorskip("obstore")
    if not servers.WEED:
        pytest.skip("SeaweedFS is absent: `make test-slow` installs it with micromamba")
    folder = tmp_path_factory.mktemp("s3")
    with pytest.MonkeyPatch.context() as monkeypatch:
        _set(monkeypatch, servers.sealed_environment(folder, f"http://{servers.HOST}"))
        with servers.s3_server(folder) as server:
            monkeypatch.undo()
            yield server


@pytest.fixture
def proxy(aim, s3):
    return aim(s3)


@pytest.fixture
def upload(s3, proxy):
    """Puts a file or a folder in a place of this test's own, and gives its URL."""
    home = uuid.uuid4().hex
    return lambda path, bucket="lab": s3.upload(path, f"{home}/{path.name}", bucket)


@pytest.fixture
def web(aim, tmp_path):
    """Serves `tmp_path`."""
    with servers.WebServer(tmp_path) as server:
        yield aim(server)


@pytest.fixture
def hub(aim):
    with servers.Hub() as server:
        yield aim(server)
