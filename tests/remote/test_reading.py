"""A URL gives the bits that the same files give on a disk."""

import json
import pickle
import sys

import pytest

import builders
import rlstats
import servers
from remote.answers import fields, noise, small_file
from rlstats.files.places import locate
from storage.test_every_store import EPISODES, FLAT, WRITERS
from support import SAMPLE_DATA, rlstats_command, rlstats_here, run


@pytest.fixture(scope="module", params=WRITERS)
def written(request, tmp_path_factory):
    path = WRITERS[request.param](tmp_path_factory.mktemp("store"))
    return path, fields(path, quantiles=True)


def test_every_format_in_a_bucket(written, upload):
    path, expected = written
    url = upload(path)
    assert fields(url, quantiles=True) == expected
    assert rlstats.inspect(url) == rlstats.inspect(path)


@pytest.mark.parametrize("kind", ["hdf5 files", "zarr2", "zarr3", "lerobot3"])
def test_folders_on_a_web_server(kind, web, tmp_path):
    (folder := tmp_path / "a b%20+é").mkdir()
    path = WRITERS[kind](folder)
    assert fields(f"{web.url}/a%20b%2520+é/{path.name}/") == fields(path)


def test_an_index_page_that_hides_dotfiles(web, tmp_path):
    def page(folder):
        names = [one.name + "/" * one.is_dir() for one in folder.iterdir() if one.name[0] != "."]
        links = "".join(f'<a href="{name}">' for name in ["../", "?C=N;O=D", *names])
        return f"<html><head><title>Index of /</title></head>{links}"

    web.upstream.index_page, path = page, WRITERS["zarr2"](tmp_path)
    assert fields(f"{web.url}/d.zarr") == fields(path)
    web.upstream.index_page = lambda folder: page(folder).replace("Index of", "Page 1 of")
    with pytest.raises(rlstats.RlstatsError, match="not an index of a folder"):
        rlstats.fit(f"{web.url}/d.zarr")


def test_a_server_that_ignores_ranges(web, tmp_path):
    web.upstream.ranges, path = False, WRITERS["zarr3"](tmp_path)
    assert fields(f"{web.url}/d.zarr") == fields(path)
    small_file(tmp_path / "d.h5")
    with pytest.raises(rlstats.RlstatsError, match="ignores byte ranges"):
        rlstats.fit(f"{web.url}/d.h5")


def test_the_google_client_against_the_s3_protocol_that_it_shares(upload, tmp_path):
    path = WRITERS["zarr2"](tmp_path)
    assert fields(upload(path, "open").replace("s3:", "gs:"), anonymous=True) == fields(path)


def test_the_azure_client_reads_a_file(web, tmp_path):
    (tmp_path / "box").mkdir()
    path = small_file(tmp_path / "box" / "d.h5")
    assert fields("az://box/d.h5") == fields(path)
    assert web.requests[0].headers["authorization"].startswith("SharedKey dummy:")


def test_a_listing_of_over_a_thousand_keys_is_whole(upload, proxy, tmp_path):
    (folder := tmp_path / "many").mkdir()
    for number in range(1005):
        (folder / f"{number}.txt").touch()
    (folder / "z #?é%41").write_text("abc")
    place = locate(upload(folder))
    assert {entry.name for entry in place.entries()} == {file.name for file in folder.iterdir()}
    assert place.child("z #?é%41").read_bytes() == b"abc"
    assert sum("list-type" in request.path for request in proxy.requests) == 2


def test_a_folder_is_not_its_namesakes_and_a_missing_place_is_named(upload, tmp_path):
    for name in ("d", "d2"):
        builders.write_act(tmp_path / name, EPISODES)
        url = upload(tmp_path / name)
    assert fields(url[:-1]) == fields(tmp_path / "d")
    with pytest.raises(rlstats.RlstatsError, match=f"{url}x: No such file"):
        rlstats.fit(url + "x")
    with pytest.raises(rlstats.RlstatsError, match="NoSuchBucket"):
        rlstats.fit("s3://absent/d")


def test_shards_through_a_bucket_and_ranks(upload, tmp_path):
    path = builders.write_zarr(tmp_path / "d.zarr", {"x": noise(600_000, 4)}, chunks=(100_000, 4))
    url = upload(path)
    shards = [f"{url}-{number}.json" for number in range(2)]
    for number, output in enumerate(shards):
        rlstats.fit(url, shard=(number, 2), output=output)
    rlstats_command("fit", url, "-o", f"{url}.json", ranks=2)
    for stats in (rlstats.merge(shards), rlstats.Stats.load(f"{url}.json")):
        assert json.loads(stats.to_json())["fields"] == fields(path)


def test_update(upload, proxy, tmp_path):
    (folder := tmp_path / "d").mkdir()
    small_file(folder / "1.h5")
    earlier, local = rlstats.fit(upload(folder)), rlstats.fit(folder)
    small_file(folder / "2.h5", seed=1)
    url = upload(folder)
    assert fields(url, update=earlier) == fields(folder, update=local)
    assert proxy.fetched("1.h5") < 1.1 * (folder / "1.h5").stat().st_size + 5000
    for place, counted in ((url, local), (folder, earlier)):
        with pytest.raises(rlstats.RlstatsError, match="may be a copy of"):
            rlstats.fit(place, update=counted)
    with pytest.raises(rlstats.RlstatsError, match="count twice"):
        rlstats.merge([earlier, local])
    small_file(folder / "1.h5", seed=2)
    assert fields(upload(folder), update=earlier) == fields(folder)


def test_anonymous_sends_no_credentials(upload, proxy, tmp_path):
    path = small_file(tmp_path / "d.h5")
    rlstats_here("fit", upload(path, "open"), "--anonymous", "-o", tmp_path / "s.json")
    assert json.loads((tmp_path / "s.json").read_text())["fields"] == fields(path)
    assert not any("authorization" in request.headers for request in proxy.requests)
    with pytest.raises(rlstats.RlstatsError, match=r"access is denied \(HTTP 403"):
        rlstats.inspect(upload(path), anonymous=True)


def test_a_profile_gives_keys_and_endpoint(upload, proxy, monkeypatch, tmp_path):
    path = small_file(tmp_path / "d.h5")
    (tmp_path / "config").write_text(
        f"[profile lab]\nendpoint_url = {proxy.url}\nregion = eu-west-1\n"
        f"aws_access_key_id = {servers.KEY}\naws_secret_access_key = {servers.SECRET}\n"
    )
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert fields(upload(path)) == fields(path)
    assert "/eu-west-1/" in proxy.requests[0].headers["authorization"]
    # Settings alone: were they wrong, a request would go to the real service.
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert locate("s3://lab").backend.client.config["endpoint"] == proxy.url


def test_a_location_pickles_without_what_it_has_seen(upload, tmp_path):
    place = locate(upload(builders.write_zarr(tmp_path / "d.zarr", FLAT)))
    names, packed = set(place.entries()), pickle.dumps(place)
    assert len(packed) < 1000 and servers.SECRET.encode() not in packed
    assert set(pickle.loads(packed).entries()) == names


@pytest.mark.parametrize("url", ["ftp://host/d.h5", "s3://", "hf://owner/name", "az://box/d?sig=secret"])
def test_an_unknown_url_is_refused(url):
    with pytest.raises(rlstats.RlstatsError, match="is no URL that rlstats reads") as caught:
        rlstats.fit(url)
    assert "secret" not in str(caught.value)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(rlstats.RlstatsError, match=r"pip install '.\[remote\]'"):
        rlstats.fit("s3://lab/d.h5")


def test_local_work_imports_no_client():
    script = (
        f"import sys, rlstats; rlstats.inspect({str(SAMPLE_DATA / 'pendulum.hdf5')!r}); print(*sys.modules)"
    )
    loaded = run([sys.executable, "-c", script]).stdout.split()
    assert not [
        name for name in loaded if name.startswith(("obstore", "hugging", "boto", "rlstats.files.remote"))
    ]


@pytest.mark.parametrize("name", ["minari-door-human-v2", "maniskill", "d3rlpy-cartpole.h5"])
def test_public_files(name, public_data, hub):
    hub.upstream.commit(public_data / "datasets")
    assert fields(f"hf://datasets/lab/robot/{name}") == fields(public_data / "datasets" / name)
