"""A dataset on the Hugging Face Hub, pinned to one commit.

The Hub's own client finds the commit and lists. Its reads check neither status nor size, so obstore reads.
"""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from rlstats.errors import RlstatsError, import_extra
from rlstats.files.location import FileState
from rlstats.files.remote.site import Address, Site
from rlstats.files.remote.transfers import setting

_COMMIT = re.compile("[0-9a-f]{40}")


class HubRepository(Site):
    access = "Check the name. If it is private or gated, run `hf auth login`, or set HF_TOKEN."

    def __init__(self, address: Address, visit: str = "") -> None:
        super().__init__(address, visit)
        self._hub = import_extra("huggingface_hub", "remote", f"reading {address.base}")
        self._name, _, revision = address.base.removeprefix("hf://datasets/").partition("@")
        self._revision, self._pinning = unquote(address.commit or revision or "main"), threading.Lock()
        token = False if address.anonymous else None
        self._api = self._hub.HfApi(os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token)
        self._headers = self._hub.utils.build_hf_headers(token=token)

    @property
    def commit(self) -> str:
        with self._pinning, self.noting_failure():
            if not _COMMIT.fullmatch(self._revision):
                self._revision = self.ask("find", "", self._find_commit)
            return self._revision

    def _find_commit(self) -> str:
        # `dataset_info` does not retry.
        response = self._hub.utils.http_backoff(
            "GET",
            f"{self._api.endpoint}/api/datasets/{self._name}/revision/{quote(self._revision, safe='')}",
            params={"expand": "sha"},
            headers=self._headers,
            timeout=30,
            max_retries=setting("RLSTATS_RETRIES", 5),
        )
        if response.headers.get("X-Error-Code") == "RevisionNotFound":
            raise RlstatsError(
                f"hf://datasets/{self._name} has no branch, tag or commit {self._revision!r}. Check the URL."
            )
        self._hub.utils.hf_raise_for_status(response)
        return str(response.json()["sha"])

    def pinned(self) -> Address:
        return self.address._replace(commit=self.commit)

    def recorded_base(self) -> str:
        return f"hf://datasets/{self._name}@{self.commit}"

    @functools.cached_property
    def _client(self) -> Any:
        url = f"{self._api.endpoint}/datasets/{self._name}/resolve/{self.commit}"
        return self.stores.HTTPStore(url, **self.options(**self._headers))

    def client_for(self, key: str) -> tuple[Any, str]:
        return self._client, key

    def is_as_listed(self, meta: Any, state: FileState) -> bool:
        """A commit cannot change, and each store behind the Hub has tags of its own."""
        return bool(meta["size"] == state.size)

    def forget(self) -> None:
        pass

    def look_up(self, key: str) -> FileState | None:
        folder, _, name = key.rpartition("/")
        listed = dict(self.list_folder(folder)).get(key) if name else None
        return listed if isinstance(listed, FileState) else None

    def list_folder(self, key: str) -> Iterator[tuple[str, FileState | bool]]:
        return ((item.path, self._state(item) or True) for item in self._tree(key, recursive=False))

    def list_tree(self, key: str) -> Iterator[tuple[str, FileState]]:
        return (
            (item.path, state) for item in self._tree(key, recursive=True) if (state := self._state(item))
        )

    def _tree(self, key: str, recursive: bool) -> Iterator[Any]:
        items = self._api.list_repo_tree(
            self._name, key or None, recursive=recursive, revision=self.commit, repo_type="dataset"
        )
        try:
            first = next(items)
        except StopIteration:
            return
        except self._hub.errors.EntryNotFoundError:  # Only on the first page does it mean an absent folder.
            return
        yield first
        yield from items

    def _state(self, item: Any) -> FileState | None:
        if not isinstance(item, self._hub.hf_api.RepoFile):
            return None
        return FileState(item.size, item.blob_id, f"hf://datasets/{self._name}/{item.path}", item.blob_id)
