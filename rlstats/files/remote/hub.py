"""A dataset on the Hugging Face Hub, pinned to one commit.

`huggingface_hub` only finds the token. It makes no request, since its reads check neither status nor size.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import re
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from rlstats.errors import RlstatsError, import_extra, log
from rlstats.files.location import FileState
from rlstats.files.remote.backend import Address, Backend, Download, Meta
from rlstats.files.remote.faults import StatusError
from rlstats.files.remote.web import WebClient

_COMMIT = re.compile("[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r"""<([^>]+)>\s*;\s*rel="?next""")
# LeRobot trains from the tag of the newest format that it reads, and not from main.
_LEROBOT_TAGS, _LEROBOT_FOLDERS = ("v3.0", "v2.1", "v2.0"), ("data", "meta", "videos")


class HubRepository(Backend):
    access = "Check the name. If it is private or gated, run `hf auth login`, or set HF_TOKEN."

    def __init__(self, address: Address, visit: str = "") -> None:
        super().__init__(address, visit)
        constants, utils = (
            import_extra(f"huggingface_hub.{name}", "remote", f"reading {address.base}")
            for name in ("constants", "utils")
        )
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES:
            raise RlstatsError(
                f"cannot read {address.base}: HF_HUB_OFFLINE is set. Unset it, or name a downloaded copy."
            )
        self._name, _, revision = address.base.removeprefix("hf://datasets/").partition("@")
        self._revision, self._pinning = unquote(address.commit or revision), threading.Lock()
        self._endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or constants.ENDPOINT
        headers = utils.build_hf_headers(token=False if address.anonymous else None)
        self._client = WebClient(self._endpoint, headers)

    @property
    def commit(self) -> str:
        """The commit that all requests name. It is looked up once."""
        with self._pinning:
            if not _COMMIT.fullmatch(self._revision):
                self._revision = self.ask("find", "", self._find_commit)
            return self._revision

    def _find_commit(self) -> str:
        revision = self._revision or "main"
        if (commit := self._commit_of(revision)) is None:
            raise RlstatsError(
                f"hf://datasets/{self._name} has no branch, tag or commit {revision!r}. Check the URL."
            )
        for tag in _LEROBOT_TAGS if not self._revision and self._is_lerobot(commit) else ():
            if (tagged := self._commit_of(tag)) and (tagged == commit or self._is_lerobot(tagged)):
                if tagged != commit:
                    note = "reading the tag %s, as LeRobot does. For the newest commit, name %s@main."
                    log.info(note, tag, self.address.base)
                return tagged
        return commit

    def _commit_of(self, revision: str) -> str | None:
        try:
            return str(self._get_json(self._api(f"revision/{quote(revision, safe='')}?expand=sha"))[0]["sha"])
        except StatusError as error:
            if error.code != "RevisionNotFound":
                raise
            return None

    def _is_lerobot(self, commit: str) -> bool:
        """Return whether the URL names a LeRobot dataset, or a part of one."""
        names = filter(None, self.address.root.split("/"))
        folder = itertools.takewhile(lambda name: name not in _LEROBOT_FOLDERS, names)
        info = self._client.read(self._file_url(commit, "/".join([*folder, "meta/info.json"])))
        return b'"codebase_version"' in (info or b"")

    def _api(self, path: str) -> str:
        return f"{self._endpoint}/api/datasets/{self._name}/{path}"

    def _file_url(self, commit: str, key: str) -> str:
        return f"{self._endpoint}/datasets/{self._name}/resolve/{commit}/{quote(key)}"

    def _get_json(self, url: str) -> tuple[Any, str | None]:
        """Return an answer of the API, and the URL of its next page."""
        with self._client.open(url) as response:
            link = _NEXT_PAGE.search(response.headers.get("Link", ""))
            return json.loads(response.read()), link[1] if link else None

    def pinned(self) -> Address:
        return self.address._replace(commit=self.commit)

    def recorded_base(self) -> str:
        return f"hf://datasets/{self._name}@{self.commit}"

    def download(self, key: str, span: range | None) -> contextlib.AbstractContextManager[Download]:
        return self._client.download(self._file_url(self.commit, key), span)

    def is_as_listed(self, meta: Meta, state: FileState) -> bool:
        """Compare the size alone.

        A commit cannot change, and each store behind the Hub has ETags of its own.
        """
        return bool(meta["size"] == state.size)

    def forget(self) -> None:
        """Keep what has been seen, since a commit cannot change."""

    def look_up(self, key: str) -> FileState | None:
        listed = dict(self.list_folder(key.rpartition("/")[0])).get(key) if key else None
        return listed if isinstance(listed, FileState) else None

    def list_folder(self, key: str) -> Iterator[tuple[str, FileState | bool]]:
        return ((item["path"], self._state(item) or True) for item in self._tree(key, recursive=False))

    def list_tree(self, key: str) -> Iterator[tuple[str, FileState]]:
        items = self._tree(key, recursive=True)
        return ((item["path"], state) for item in items if (state := self._state(item)))

    def _tree(self, key: str, recursive: bool) -> Iterator[Any]:
        path = f"tree/{self.commit}/{quote(key, safe='')}".rstrip("/")
        try:
            items, url = self._get_json(self._api(f"{path}?recursive={str(recursive).lower()}&expand=false"))
        except StatusError as error:
            if error.code != "EntryNotFound":  # Only on the first page does it mean an absent folder.
                raise
            return
        yield from items
        while url:
            # Each page is retried alone, since a long listing may take more than one window of requests.
            items, url = self.ask("list", key, functools.partial(self._get_json, url))
            yield from items

    def _state(self, item: Any) -> FileState | None:
        if item["type"] != "file":
            return None
        return FileState(item["size"], item["oid"], f"hf://datasets/{self._name}/{item['path']}", item["oid"])
