"""Every command reads a URL, and the small outputs can be written to a bucket."""

import json

import numpy as np
import pytest

import builders
import rlstats
from pacing import run_with_a_checkpoint_after_each_item
from remote.answers import fields, small_file
from rlstats.files.places import locate
from rlstats.pipelines.stats_files import export_stats, import_stats
from storage.test_every_store import WRITERS


def files_in(path):
    return {file.relative_to(path): file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}


@pytest.mark.parametrize("kind", ["hdf5 groups", "hdf5 files", "zarr3"])
def test_apply_and_check(kind, upload, tmp_path):
    path = WRITERS[kind](tmp_path)
    url, stats = upload(path, "open"), rlstats.fit(path, output=tmp_path / "s.json")
    here, there = (tmp_path / folder / path.name for folder in ("here", "there"))
    rlstats.apply(path, stats, here)
    rlstats.apply(url, upload(tmp_path / "s.json", "open"), there, anonymous=True)
    assert files_in(here).keys() == files_in(there).keys() and fields(here) == fields(there) != fields(path)
    reports = rlstats.check(path, stats=stats), rlstats.check(url, stats=stats, anonymous=True)
    assert str(reports[0].findings).replace(str(path), url) == str(reports[1].findings)


def test_an_index_and_a_loader_find_their_dataset_again(upload, proxy, tmp_path, monkeypatch):
    path = WRITERS["hdf5"](tmp_path)
    url = upload(path, "open")
    with monkeypatch.context() as patch:
        patch.setattr("rlstats.loader.cache.cache_home", lambda: tmp_path / "cache")
        rlstats.build_index(path, tmp_path / "here", "reward").close()
        rlstats.build_index(url, tmp_path / "there", "reward", anonymous=True).close()
        sources = [(path, url), [rlstats.PriorityIndex.open(tmp_path / name) for name in ("here", "there")]]
        for (one, other), anonymous in zip(sources, (True, False), strict=True):
            batch = rlstats.Loader(other, 8, anonymous=anonymous).sample()
            np.testing.assert_equal(batch, rlstats.Loader(one, 8).sample())
    assert not any("authorization" in request.headers for request in proxy.requests)


def test_copies_and_indices_stay_local(upload, proxy, tmp_path):
    path = WRITERS["hdf5"](tmp_path)
    with pytest.raises(rlstats.RlstatsError, match="a local path is needed"):
        rlstats.apply(path, rlstats.fit(path), "s3://lab/copy.h5")
    with pytest.raises(rlstats.RlstatsError, match="a local path is needed"):
        rlstats.build_index(path, "s3://lab/index", "uniform")
    for url in ("hf://datasets/lab/robot/s.json", f"{proxy.url}/s.json"):
        with pytest.raises(rlstats.RlstatsError, match="can only be read"):
            rlstats.fit(path, output=url)
    assert not proxy.requests


def test_force_replaces_only_an_earlier_output(upload, tmp_path):
    url, other = upload(WRITERS["zarr2"](tmp_path)), upload(small_file(tmp_path / "other.h5"))
    rlstats.fit(other, output=f"{url}.json")
    with pytest.raises(rlstats.RlstatsError, match="already exists"):
        rlstats.fit(url, output=f"{url}.json")
    assert list(rlstats.Stats.load(f"{url}.json")) == ["x"]
    assert (
        rlstats.fit(url, output=f"{url}.json", force=True).to_json()
        == locate(f"{url}.json").read_bytes().decode()
    )
    for output, cause in {
        url: "is an input",
        f"{url}/actions/9.0": "would be read as part of it",
        f"{url}/actions": "is a folder",
        f"{url}-new/": "is a folder",
        other: "is no earlier output",
    }.items():
        with pytest.raises(rlstats.RlstatsError, match=cause):
            rlstats.fit(url, output=output, force=True)


def test_an_output_is_whole_or_absent_and_loses_a_race(upload, proxy, s3, tmp_path):
    path = small_file(tmp_path / "d.h5")
    output = f"{upload(path)}.json"
    proxy.fault = lambda request: 500 if request.method == "PUT" else None
    with pytest.raises(rlstats.RlstatsError, match=r"cannot write .*kept failing"):
        rlstats.fit(path, output=output)
    assert locate(output).stat() is None
    key = output.removeprefix("s3://lab/")
    proxy.fault = lambda request: request.method == "PUT" and s3.bucket().put(key, b"theirs") and None
    with pytest.raises(rlstats.RlstatsError, match="already exists"):
        rlstats.fit(path, output=output)
    assert locate(output).read_bytes() == b"theirs"


def test_resume_fetches_only_what_is_left(upload, proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("RLSTATS_CHECKPOINT_SECONDS", "0")
    monkeypatch.setattr("rlstats.parallel.job.Job.run", run_with_a_checkpoint_after_each_item)
    path = builders.write_zarr(tmp_path / "d.zarr", {"x": np.ones((3 << 18, 4), "f4")}, chunks=(1 << 18, 4))
    url = upload(path)
    proxy.fault = lambda request: 403 if request.path.endswith("x/2.0") else None
    with pytest.raises(rlstats.RlstatsError, match="denied"):
        rlstats.fit(url, output=f"{url}.json", resume=True)
    proxy.fault, proxy.requests = lambda request: None, []
    assert fields(url, output=f"{url}.json", resume=True) == fields(path)
    assert proxy.fetched("x/2.0") and not proxy.fetched("x/1.0")


def test_export_and_import(upload, tmp_path):
    path = WRITERS["lerobot3"](tmp_path)
    image = {name: [[[0.5]]] * 3 for name in ("min", "max", "mean", "std")} | {"count": [1]}
    (path / "meta" / "stats.json").write_text(json.dumps({"observation.images.top": image}))
    url = upload(path)
    export_stats(rlstats.fit(path), tmp_path / "here.json", to="lerobot")
    export_stats(rlstats.fit(url), f"{url}/meta/stats.json", to="lerobot", force=True)
    written = locate(f"{url}/meta/stats.json").read_bytes()
    assert written == (tmp_path / "here.json").read_bytes() and b"images.top" in written
    assert "action" in import_stats(f"{url}/meta/stats.json", trainer="lerobot")
