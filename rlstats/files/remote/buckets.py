"""S3, Google Cloud Storage and Azure. Credentials and endpoints come from each one's variables and files."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

from rlstats.errors import RlstatsError, import_extra
from rlstats.files.location import FileState
from rlstats.files.remote.backend import STREAM_BYTES, Address, Backend, Download, Meta

_CONNECTING = threading.Lock()


class Bucket(Backend):
    is_bucket = True

    def __init__(self, address: Address, visit: str = "") -> None:
        super().__init__(address, visit)
        self._stores = import_extra("obstore.store", "remote", f"reading {address.base}")

    @property
    def client(self) -> Any:
        """The obstore store, which is made once, on first need."""
        with _CONNECTING:
            return self._client

    @functools.cached_property
    def _client(self) -> Any:
        options: dict[str, Any] = {
            # The usual limit of 30 seconds a request would cut a slow link off.
            "client_options": {"allow_http": True, "timeout": "1h", "read_timeout": "30s"},
            "retry_config": {"max_retries": self.retries.limit},
        }
        if self.address.anonymous:
            options["skip_signature"] = True
        if self.address.base.startswith("s3:"):
            options |= _aws_settings(self.address)
        return self._stores.from_url(self.address.base, **options)

    @contextlib.contextmanager
    def download(self, key: str, span: range | None) -> Iterator[Download]:
        response = self.client.get(key, options={"range": (span.start, span.stop)} if span else {})
        yield Download(response.meta, response.stream(STREAM_BYTES))

    def look_up(self, key: str) -> FileState | None:
        try:
            return self.state_of(key, self.client.head(key)) if key else None
        except FileNotFoundError:
            return None

    def state_of(self, key: str, meta: Meta) -> FileState:
        state = super().state_of(key, meta)
        # S3 and GCS tag an object by a hash, which a copy keeps. Azure's tags are times.
        is_hash = meta["e_tag"] and not self.address.base.startswith("az:")
        return state._replace(tag=str(state.version)) if is_hash else state

    def list_folder(self, key: str) -> Iterator[tuple[str, FileState | bool]]:
        found = self.client.list_with_delimiter(key)
        files = (meta for meta in found["objects"] if meta["path"] != key)
        yield from ((meta["path"], self.state_of(meta["path"], meta)) for meta in files)
        yield from ((folder, True) for folder in found["common_prefixes"])

    def list_tree(self, key: str) -> Iterator[tuple[str, FileState]]:
        for page in self.client.list(key, chunk_size=1000):
            yield from ((meta["path"], self.state_of(meta["path"], meta)) for meta in page)

    def put(self, key: str, content: bytes, replace: bool) -> None:
        """Write a whole object. Without `replace`, the service refuses it if the key exists."""

        def request() -> bool:
            from obstore.exceptions import AlreadyExistsError

            client, mode = self.client, "overwrite" if replace else "create"
            try:
                client.put(key, content, mode=mode, use_multipart=False)
            except AlreadyExistsError:
                # A retry finds its own first attempt, if only the answer to that was lost.
                return bool(client.get(key).bytes() == content)
            return True

        if not self.ask("write", key, request):
            raise RlstatsError(
                f"{self.url(key)} already exists. Pass --force to replace it, or choose another output."
            )
        self.forget()


def _aws_settings(address: Address) -> dict[str, Any]:
    """Return the region, endpoint and credentials that come from an AWS profile and not from variables.

    obstore reads the variables itself. Profiles and single sign-on need botocore, which is slow to import.
    """
    given = {name.removeprefix("AWS_") for name, value in os.environ.items() if value and name[:4] == "AWS_"}
    has_region = bool(given & {"REGION", "DEFAULT_REGION"})
    has_endpoint = bool(given & {"ENDPOINT", "ENDPOINT_URL", "ENDPOINT_URL_S3"})
    has_keys = address.anonymous or "ACCESS_KEY_ID" in given
    if has_keys and has_endpoint:
        return {}
    session = import_extra("botocore.session", "remote", f"reading {address.base}").Session()
    if session.profile not in (None, *session.available_profiles):
        raise RlstatsError(f"there is no AWS profile {session.profile!r}. Correct AWS_PROFILE.")
    profile = session.get_scoped_config()
    service = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    settings: dict[str, Any] = {
        "region": not has_region and profile.get("region"),
        "endpoint": not has_endpoint and (service.get("endpoint_url") or profile.get("endpoint_url")),
    }
    if not has_keys:
        if (credentials := session.get_credentials()) is None:
            raise RlstatsError(
                f"there are no AWS credentials for {address.base}. Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or "
                "pass --anonymous if it is public."
            )
        settings["credential_provider"] = functools.partial(_current_keys, credentials)
    return {name: value for name, value in settings.items() if value}


def _current_keys(credentials: Any) -> dict[str, Any]:
    # botocore renews keys ten minutes before they expire, and obstore asks five minutes before this time.
    key, secret, token = credentials.get_frozen_credentials()[:3]
    until = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=10)
    return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": until}
