"""What goes wrong on the way is retried, then named, and never taken for data."""

import collections
import itertools
import logging
import os
import sys
import traceback

import pytest

import builders
import rlstats
import servers
from remote.answers import fields, noise, small_file
from rlstats.files.places import locate
from rlstats.pipelines.stats_files import export_stats
from rlstats_cli import main
from storage.test_every_store import WRITERS
from support import AS_FILLED, run

NAMES = {
    503: r"kept failing \(HTTP 503",
    429: "kept throttling",
    "reset": "kept being reset",
    "short": "kept breaking off",
    403: "access is denied",
    404: "changed while it was being read",
}


@pytest.fixture
def chunked(tmp_path):
    return builders.write_zarr(tmp_path / "d.zarr", {"x": noise(4000, 4)}, chunks=(1000, 4))


@pytest.mark.parametrize("fault", [503, 429, "reset", "short"])
def test_a_passing_fault_is_retried(fault, chunked, upload, proxy):
    tries = collections.Counter()

    def first_time(request):
        tries[request.path] += 1
        return fault if tries[request.path] == 1 and "/x/" in request.path else None

    proxy.fault = first_time
    assert fields(upload(chunked)) == fields(chunked)
    assert {count for path, count in tries.items() if "/x/" in path} == {2}


@pytest.mark.parametrize("fault", NAMES)
def test_a_lasting_fault_is_named_and_is_no_absent_chunk(fault, chunked, upload, proxy):
    proxy.fault = lambda request: fault if request.path.endswith("x/2.0") else None
    with pytest.raises(rlstats.RlstatsError, match=rf"d\.zarr/x/2\.0.*{NAMES[fault]}") as caught:
        rlstats.fit(upload(chunked), description=AS_FILLED)
    assert servers.KEY not in "".join(traceback.format_exception(caught.value))
    assert "Restore" not in str(caught.value)


def test_a_chunk_that_is_absent_is_as_on_a_disk(chunked, upload):
    (chunked / "x" / "2.0").unlink()
    with pytest.raises(rlstats.RlstatsError, match="--absent-chunks x=fill -o "):
        rlstats.fit(url := upload(chunked))
    there = rlstats.fit(url, description=AS_FILLED)
    assert (
        there.origin == rlstats.fit(chunked, description=AS_FILLED).origin and there.origin["absent_chunks"]
    )


@pytest.mark.parametrize("kind", ["hdf5 groups", "zarr3", "npz", "lerobot3"])
def test_whichever_request_is_denied_the_answer_is_right_or_says_so(
    kind, upload, proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr("rlstats.files.remote.blob.SMALL_FILE_BYTES", 0)
    path = WRITERS[kind](tmp_path)
    url, expected = upload(path), fields(path)
    assert fields(url) == expected
    total, refusals = len(proxy.requests), 0
    for victim in range(0, total, 1 + total // 6):
        numbers = itertools.count()
        proxy.fault = lambda request, victim=victim, numbers=numbers: 403 if next(numbers) == victim else None
        try:
            assert fields(url) == expected
        except rlstats.RlstatsError as error:
            assert "access is denied" in str(error) and "Restore" not in str(error)
            refusals += 1
    assert refusals


@pytest.mark.parametrize("when", ["between two reads", "after the last read"])
def test_an_object_that_changes_during_a_run(when, upload, proxy, tmp_path):
    path, numbers = small_file(tmp_path / "d.h5"), collections.Counter()
    url = upload(path)

    def replace(request):
        numbers[request.method] += 1
        if numbers[request.method] == 2 and request.method == ("GET" if "between" in when else "HEAD"):
            upload(small_file(path, seed=1))

    proxy.fault = replace
    with pytest.raises(rlstats.RlstatsError, match="changed while it was being read"):
        rlstats.fit(url)


def test_no_signature_or_password_gets_out(web, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    path, home = small_file(tmp_path / "d.h5"), web.url.replace("//", "//user:hush@")
    url, said = f"{home}/d.h5?Signature=hush%2F&Expires=1", []
    stats = rlstats.fit(url, output=tmp_path / "s.json")
    assert stats["x"].mean.tolist() == rlstats.fit(path)["x"].mean.tolist()
    assert all(r.method == "GET" and r.path.endswith("?Signature=hush/&Expires=1") for r in web.requests)
    assert web.requests[0].headers["authorization"] == "Basic dXNlcjpodXNo"
    said += [stats.to_json(), stats.label, rlstats.Stats.load(f"{home}/s.json?Signature=hush").label]
    for fault, call in itertools.product([403, 500, None], [rlstats.fit, rlstats.Stats.load]):
        web.fault = lambda request, fault=fault: fault
        with pytest.raises(rlstats.RlstatsError) as caught:
            call(url if fault else url.replace("d.h5", "absent"))
        said += traceback.format_exception(caught.value)
    assert "hush" not in "".join([*said, caplog.text])


def test_a_forked_process_is_refused_and_harms_nothing(web, tmp_path):
    small_file(tmp_path / "d.h5")
    script = f"""if True:
        import os, rlstats
        rlstats.inspect(url := "{web.url}/d.h5")
        if not os.fork():
            try:
                rlstats.inspect(url)
            except rlstats.RlstatsError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(rlstats.inspect(url).fields.keys())
    """
    said = run([sys.executable, "-W", "ignore", "-c", script]).stdout
    assert "'spawn'" in said and "['x']" in said


def test_no_command_prints_or_stores_a_signature(web, tmp_path, capfd):
    path, out = WRITERS["hdf5"](tmp_path), tmp_path / "out"
    export_stats(rlstats.fit(path, output=tmp_path / "s.json"), tmp_path / "l.json", to="lerobot")
    data, stats, theirs = (f"{web.url}/{name}?Signature=hush" for name in ("d.h5", "s.json", "l.json"))
    for words in (
        ["inspect", data],
        ["fit", data, "-o", out / "fit.json"],
        ["check", data, "--stats", stats],
        ["show", stats],
        ["merge", stats, "-o", out / "merge.json"],
        ["apply", data, "--stats", stats, "-o", out / "d.h5"],
        ["export", stats, "--to", "csv", "-o", out / "s.csv"],
        ["import", theirs, "--from", "lerobot", "-o", out / "import.json"],
        ["index", "build", data, "--by", "uniform", "-o", out / "index"],
    ):
        for extra in ([], ["--json", *["--force"] * ("-o" in words)]):
            assert main.run([*map(str, words), "--anonymous", *extra]) in (0, 3), capfd.readouterr()
    assert "hush" not in "".join(capfd.readouterr())
    assert not [file for file in out.rglob("*") if file.is_file() and b"hush" in file.read_bytes()]


def test_a_read_never_mixes_two_versions_of_equal_size(web, tmp_path):
    (path := tmp_path / "bytes").write_bytes(bytes(100_000))
    blob = locate(f"{web.url}/bytes").open()
    assert blob.read_up_to(0, 2) == bytes(2)
    path.write_bytes(b"1" * 100_000)
    os.utime(path, (1, 1))
    with pytest.raises(rlstats.RlstatsError, match="changed while it was being read"):
        blob.read(50_000, 2)
