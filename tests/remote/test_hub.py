"""The Hub, as a stand-in that pages its listings and redirects its files."""

import json
import pickle

import pytest

import rlstats
import servers
from remote.answers import fields, small_file
from rlstats.files.places import locate
from rlstats.files.remote import backend
from storage.tables.builders import write_lerobot
from storage.test_every_store import EPISODES, WRITERS
from support import rlstats_command

URL = "hf://datasets/lab/robot"


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_without_its_videos(version, hub, tmp_path):
    path = write_lerobot(tmp_path / "d", EPISODES, version)
    (path / "videos").mkdir(exist_ok=True)
    (path / "videos" / "0.mp4").write_bytes(bytes(1000))
    commit = hub.upstream.commit(path)
    assert fields(URL) == fields(path)
    assert not any("mp4" in request.path for request in hub.requests)
    assert [source.path for source in rlstats.fit(URL).sources] == [f"{URL}@{commit}"]


def test_a_revision_and_a_path(hub, tmp_path):
    path = WRITERS["minari parquet"](tmp_path)
    commit = hub.upstream.commit(tmp_path, "refs/pr/1")
    for revision in ("refs/pr/1", "refs%2Fpr%2F1", commit):
        assert fields(f"{URL}@{revision}/d") == fields(path)
    with pytest.raises(rlstats.RlstatsError, match="no branch, tag or commit 'v9'"):
        rlstats.fit(f"{URL}@v9")
    with pytest.raises(rlstats.RlstatsError, match="No such file"):
        rlstats.fit(f"{URL}@{commit}/absent")


def test_a_branch_that_moves_during_a_run_and_an_update_after_it(hub, tmp_path):
    old, new, edited = (tmp_path / name for name in ("old", "new", "edited"))
    for folder, seeds in ((old, [0]), (new, [0, 1]), (edited, [2])):
        folder.mkdir()
        for number, seed in enumerate(seeds):
            small_file(folder / f"{number}.h5", seed)
    hub.upstream.commit(old)
    hub.fault = lambda request: "/tree/" in request.path and hub.upstream.commit(new) and None
    earlier = rlstats.fit(URL)
    assert earlier["x"].rows == 50_000
    assert fields(URL, update=earlier) == fields(new, update=rlstats.fit(old))
    hub.fault = lambda request: None
    hub.upstream.commit(edited)
    assert fields(URL, update=earlier) == fields(edited)


def test_the_token_opens_a_private_dataset_and_stays_with_the_hub(hub, tmp_path):
    path, hub.upstream.private = small_file(tmp_path / "d.h5"), True
    hub.upstream.commit(tmp_path)
    with servers.Proxy(hub.upstream) as storage:
        hub.upstream.storage = storage.url
        assert fields(f"{URL}/d.h5") == fields(path)
    assert storage.requests and servers.TOKEN not in str(storage.requests)
    with pytest.raises(rlstats.RlstatsError, match=r"access is denied.*hf auth login"):
        rlstats.fit(URL, anonymous=True)


def test_a_failed_page_of_a_listing_is_no_end_of_it(hub, tmp_path):
    hub.upstream.commit(WRITERS["hdf5 files"](tmp_path))
    for number in range(6):
        (tmp_path / "d" / f"{number}.txt").touch()
    hub.fault = lambda request: 403 if "cursor" in request.path else None
    with pytest.raises(rlstats.RlstatsError, match=r"cannot list .* access is denied"):
        rlstats.fit(URL)


def test_a_listing_is_asked_for_and_read_as_by_the_hubs_own_client(hub, tmp_path):
    from huggingface_hub import HfApi

    write_lerobot(tmp_path / "a b/d", EPISODES, "v2.1")
    commit = hub.upstream.commit(tmp_path)
    listed = HfApi(hub.url).list_repo_tree(
        "lab/robot", "a b/d", recursive=True, revision=commit, repo_type="dataset"
    )
    theirs = {item.path: (item.size, item.blob_id) for item in listed if hasattr(item, "size")}
    asked, hub.requests = [request.path.lower() for request in hub.requests], []
    ours = locate(f"{URL}@{commit}").backend.list_tree("a b/d")
    assert {key: (state.size, state.version) for key, state in ours} == theirs
    assert [request.path.lower() for request in hub.requests] == asked and len(asked) > 1


@pytest.mark.parametrize("folder", ["", "/arm"])
def test_lerobot_is_read_at_the_tag_that_it_trains_from(folder, hub, tmp_path):
    expected = {}
    for count, (revision, version) in enumerate([("main", "v3.0"), ("v2.1", "v2.1"), ("v3.0", "v3.0")], 1):
        path = write_lerobot(tmp_path / f"{revision}{folder}", EPISODES[:count], version)
        commit, expected[revision] = hub.upstream.commit(tmp_path / revision, revision), fields(path)
        assert fields(URL + folder) == expected[revision]
        assert str(locate(f"{URL}{folder}/meta/info.json").absolute()).startswith(f"{URL}@{commit}")
    assert fields(f"{URL}@main{folder}") == expected["main"] != expected["v3.0"]


def test_other_data_is_read_at_main_whatever_its_tags(hub, tmp_path):
    for seed, revision in enumerate(["v3.0", "main"]):
        (tmp_path / revision).mkdir()
        path = small_file(tmp_path / revision / "d.h5", seed)
        hub.upstream.commit(path.parent, revision)
    assert fields(URL) == fields(f"{URL}/d.h5") == fields(path)


def test_offline_mode_stops_the_hub_and_no_other_server(web, tmp_path):
    path, offline = WRITERS["hdf5 files"](tmp_path), {"HF_HUB_OFFLINE": "1"}
    assert "HF_HUB_OFFLINE is set" in rlstats_command("inspect", URL, env=offline, status=1).stderr
    assert not web.requests
    rlstats_command("fit", f"{web.url}/{path.name}/", "-o", tmp_path / "s.json", env=offline)
    assert json.loads((tmp_path / "s.json").read_text())["fields"] == fields(path)


def test_another_process_reads_the_commit_that_this_one_did(hub, tmp_path):
    commit = hub.upstream.commit(tmp_path)
    pickled = pickle.dumps(locate(URL))
    hub.upstream.commit(tmp_path / "later")
    backend._OPEN.clear()
    assert str(pickle.loads(pickled).absolute()) == f"{URL}@{commit}"


def test_a_denied_listing_is_no_empty_one(hub, tmp_path):
    hub.upstream.commit(tmp_path)
    hub.fault = lambda request: 403 if "/tree/" in request.path else None
    with pytest.raises(rlstats.RlstatsError, match="access is denied"):
        locate(URL).is_folder()
