"""Redirects, faults, proxies and TLS on the way to a web server."""

import collections
import shutil
import ssl

import h5py
import numpy as np
import pytest

import rlstats
import servers
from builders import write_hdf5
from remote.answers import fields, small_file
from rlstats.files.fingerprints import fingerprint
from rlstats.files.places import locate
from rlstats.files.remote.faults import UnusableAnswerError
from rlstats.files.remote.web import WebClient
from rlstats.index.priority_index import PriorityIndex
from rlstats_cli import main
from support import run


@pytest.fixture
def path(tmp_path):
    return small_file(tmp_path / "d.h5")


def test_a_redirect_to_a_url_that_is_signed_for_get(web, path):
    web.fault = lambda request: None if request.method == "GET" else 403
    with servers.Proxy(web.upstream) as front:
        front.fault = lambda request: (302, {"Location": f"{web.url}/d.h5?Signature=dummy"})
        assert fields(front.url.replace("//", "//user:word@") + "/latest.h5") == fields(path)
    assert all("authorization" in request.headers for request in front.requests)
    assert not any("authorization" in request.headers for request in web.requests)


def test_redirects_without_end(web):
    web.fault = lambda request: (307, {"Location": "/again"})
    with pytest.raises(rlstats.RlstatsError, match="redirects without end"):
        rlstats.fit(f"{web.url}/d.h5")


def test_a_description_beside_the_file_is_found_and_a_page_of_that_name_is_none(web, path):
    rlstats.inspect(path, episode_ends="every:2", save=True)
    assert len(rlstats.open(f"{web.url}/d.h5")) == len(rlstats.open(path)) > 2
    path.with_name("d.h5.rlstats.json").write_text("<html>Not found</html>")
    assert rlstats.inspect(f"{web.url}/d.h5").episodes < 3


def test_an_empty_file(web, tmp_path):
    (tmp_path / "empty").touch()
    assert locate(f"{web.url}/empty").state().size == 0


@pytest.mark.parametrize(
    ("fault", "cause"), [(502, "kept failing"), ("reset", "kept being reset"), ("short", "kept breaking off")]
)
def test_a_fault_is_retried_and_then_named(fault, cause, web, path):
    tries = collections.Counter()

    def first_time(request):
        tries[last_byte := request.headers.get("Range", "").partition("-")[2]] += 1
        return fault if tries[last_byte] == 1 else None

    web.fault = first_time
    assert fields(f"{web.url}/d.h5") == fields(path)
    web.fault = lambda request: fault
    with pytest.raises(rlstats.RlstatsError, match=cause):
        rlstats.fit(f"{web.url}/d.h5")


def test_a_proxy_is_used_unless_the_host_is_exempt(web, path, monkeypatch):
    url = f"{web.upstream.url}/d.h5"
    monkeypatch.setenv("http_proxy", web.url.replace("//", "//user:word@"))
    monkeypatch.setenv("no_proxy", servers.HOST)
    assert fields(url) == fields(path) and not web.requests
    monkeypatch.setenv("no_proxy", "")
    assert fields(url) == fields(path)
    assert {(one.path, one.headers["proxy-authorization"]) for one in web.requests} == {
        (asked, "Basic dXNlcjp3b3Jk") for asked in (url, f"{url}.rlstats.json")
    }


@pytest.mark.skipif(not shutil.which("openssl"), reason="a certificate takes the openssl command")
def test_a_certificate_must_be_trusted(path, tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    run([*make.split(), "-subj", "/CN=test", "-addext", f"subjectAltName=IP:{servers.HOST}"], cwd=tmp_path)
    context, server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), servers.WebServer(tmp_path)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        url = f"https://{servers.HOST}:{server.port}/d.h5"
        with pytest.raises(rlstats.RlstatsError, match="certificate is not trusted"):
            rlstats.fit(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert fields(url) == fields(path)


@pytest.mark.parametrize(
    "answer", [(200, {"Content-Range": "bytes 5-8/9"}), (206, {}), (206, {"Content-Range": "bytes 4-8/9"})]
)
def test_an_answer_must_be_of_the_range_that_was_asked_for(web, answer):
    web.fault = lambda request: answer
    with (
        pytest.raises(UnusableAnswerError, match="ignores"),
        WebClient(web.url, {}).download(web.url, range(5, 9)),
    ):
        pass


def test_a_file_needs_a_size(web):
    web.fault = lambda request: (206, {"Content-Range": "bytes 0-0/*"})
    with pytest.raises(rlstats.RlstatsError, match="does not tell its size"):
        locate(f"{web.url}/d.h5").stat()


def test_an_index_page_lists_only_what_lies_in_its_folder(web, tmp_path):
    for name in ("d/page.html", "d/.zgroup", "d2/x"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("<html>")
    links = "".join(f'<a href="{link}">' for link in ("../", "%2E%2E/", "%2e", "?C=N", "a/b", "page.html"))
    web.upstream.index_page = lambda folder: f"<title>Index of</title>{links}"
    folder = locate(f"{web.url}/d")
    assert dict(folder.entries()) == {"page.html": False, ".zgroup": False}
    assert folder.child("page.html").read_bytes() == b"<html>" and folder.parent.child("d2").is_folder()
    web.fault = lambda request: 403 if "/." in request.path else None
    assert dict(locate(f"{web.url}/d").entries()) == {"page.html": False}
    for status, part in [(400, "/."), (403, "/d/")]:
        web.fault = lambda request, status=status, part=part: status if part in request.path else None
        with pytest.raises(rlstats.RlstatsError, match=f"HTTP {status}"):
            locate(f"{web.url}/d").is_folder()


def withhold(monkeypatch, *names):
    send = servers._Handler.send_header
    monkeypatch.setattr(
        servers._Handler, "send_header", lambda own, name, value: name in names or send(own, name, value)
    )


@pytest.mark.parametrize("names", [("ETag",), ("Last-Modified",), ("ETag", "Last-Modified")])
def test_a_file_is_proven_unchanged_only_by_a_tag_or_a_time(web, path, monkeypatch, names):
    withhold(monkeypatch, *names)
    first, second = (fingerprint([locate(f"{web.url}/d.h5")]) for _ in range(2))
    assert first.digest == second.digest
    for mark in ("stamp", "dates", "proof"):
        assert (getattr(first, mark) == getattr(second, mark)) == (len(names) == 1)


def test_an_edit_of_the_same_size_is_seen_without_a_tag_or_a_time(web, tmp_path, monkeypatch):
    withhold(monkeypatch, "ETag", "Last-Modified")
    monkeypatch.chdir(tmp_path)
    steps = {"observations": np.ones((4, 2)), "actions": np.ones((4, 1)), "rewards": np.ones(4)}
    write_hdf5(tmp_path / "e.h5", steps | {"terminals": np.arange(4) == 3})
    rlstats.fit(url := f"{web.url}/e.h5").save("s.json")
    with pytest.raises(rlstats.RlstatsError, match="would count twice"):
        rlstats.fit([url, url])
    assert main.run(["index", "build", url, "-o", "ix", "--by", "field:rewards"]) == 0
    with PriorityIndex.open("ix") as index:
        index.reader("rewards")
    assert set(next(iter(rlstats.Loader(url, batch_size=2)))["rewards"].ravel()) == {1}
    with h5py.File("e.h5", "a") as file:
        file["rewards"][:] = 2
    assert set(next(iter(rlstats.Loader(url, batch_size=2)))["rewards"].ravel()) == {2}
    assert main.run(["fit", url, "--update", "s.json", "-o", "t.json"]) == 0
    assert rlstats.Stats.load("t.json")["rewards"].mean == 2
    with pytest.raises(rlstats.RlstatsError, match="rewards have changed"), PriorityIndex.open("ix") as index:
        index.reader("rewards")
