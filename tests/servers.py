"""Servers on 127.0.0.1: a real S3, a web server, a stand-in for the Hub, and a proxy that delays and
fails.
"""

import contextlib
import fcntl
import hashlib
import http.client
import http.server
import json
import os
import random
import re
import shutil
import socket
import struct
import subprocess
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HOST = "127.0.0.1"
KEY, SECRET, TOKEN = "dummy-key-id", "dummy-secret-key", "hf_dummy_token"
WEED = shutil.which("weed", path=f"{Path(__file__).parents[1]}/.seaweedfs/bin:{os.environ['PATH']}")


def sealed_environment(home, endpoint):
    """Dummy keys and one endpoint for every client, so that none looks for credentials. None unsets."""
    foreign = re.compile(r"(AWS|AZURE|GOOGLE|HF|HUGGING_?FACE)_|(HTTPS?|ALL)_PROXY$", re.IGNORECASE)
    return dict.fromkeys(filter(foreign.match, os.environ)) | {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_CONFIG_FILE": f"{home}/config",
        "AWS_SHARED_CREDENTIALS_FILE": f"{home}/credentials",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_BEARER_TOKEN": "dummy-bearer",
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
        "AZURE_STORAGE_ACCOUNT_KEY": "ZHVtbXk=",
        "HF_ENDPOINT": endpoint,
        "HF_TOKEN": TOKEN,
        "HF_HOME": f"{home}/hub",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    }


class S3:
    """SeaweedFS. Anyone may read the bucket `open`; `lab` needs the keys."""

    def __init__(self, port):
        self.port, self.url = port, f"http://{HOST}:{port}"

    def bucket(self, name="lab"):
        from obstore.store import S3Store

        keys = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
        return S3Store(name, aws_endpoint_url_s3=self.url, client_options={"allow_http": True}, **keys)

    def upload(self, path, key, bucket="lab"):
        """A file or a folder. Returns its URL."""
        store = self.bucket(bucket)
        files = {f"{key}/{file.relative_to(path)}": file for file in path.rglob("*") if file.is_file()}
        files = files or {key: path}
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(store.put, files, files.values()))
        return f"s3://{bucket}/{key}"


@contextlib.contextmanager
def s3_server(folder):
    import botocore.session

    assert WEED, "SeaweedFS is absent: `make test-slow` installs it with micromamba"
    identities = [
        {"name": "lab", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]},
        {"name": "anonymous", "actions": ["Read:open", "List:open"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    # One server starts at a time, or two could choose the same free port.
    turn = os.open(WEED, os.O_RDONLY)
    fcntl.flock(turn, fcntl.LOCK_EX)
    master, volume, filer, port = _free_ports(4)
    words = (
        f"server -dir=. -ip={HOST} -ip.bind={HOST} -master.telemetry=false -master.peers=none "
        f"-master.port={master} "
        f"-volume.port={volume} -filer.port={filer} -master.volumeSizeLimitMB=1024 -volume.max=100 "
        f"-volume.minFreeSpace=0 -s3 -s3.port={port} -s3.port.iceberg=0 -s3.config=s3.json"
    )
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            [WEED, *words.split()], cwd=folder, stdout=log, stderr=log, env={"HOME": str(folder)}
        )
    try:
        deadline = time.monotonic() + 600
        while not all(map(_answers, (master, volume, filer, port))):
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        fcntl.flock(turn, fcntl.LOCK_UN)
        server = S3(port)
        client = botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=server.url, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )
        for name in ("lab", "open"):
            client.create_bucket(Bucket=name)
        yield server
    finally:
        os.close(turn)
        process.kill()
        process.wait()
        for number in (master, volume, filer, port):
            for left in Path("/tmp").glob(f"seaweedfs-*-[123]{number % 10000:04}.sock"):
                left.unlink()


def _free_ports(count):
    """SeaweedFS also opens the port 10,000 above each."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(12000, 22000)
        with contextlib.suppress(OSError), socket.socket() as low, socket.socket() as high:
            low.bind((HOST, port))
            high.bind((HOST, port + 10000))
            ports.add(port)
    return ports


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__((HOST, 0), handler)
        self.port = self.server_address[1]
        self.url = f"http://{HOST}:{self.port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # Clients hang up.


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *words):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, path):
        status = path.stat()
        marks = {"ETag": f'"{status.st_mtime_ns:x}"', "Last_Modified": self.date_time_string(status.st_mtime)}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.answer(200, path.read_bytes(), **marks)
        first, last = int(wanted[1]), min(int(wanted[2]), status.st_size - 1)
        if first > last:
            return self.answer(416, Content_Range=f"bytes */{status.st_size}")
        with path.open("rb") as file:
            content = os.pread(file.fileno(), last + 1 - first, first)
        return self.answer(206, content, Content_Range=f"bytes {first}-{last}/{status.st_size}", **marks)


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    sent: int = 0


class Proxy(_Server):
    """`fault(request)` gives None, a status, one with headers, "reset" or "short". `requests` is the log."""

    def __init__(self, upstream, delay=0.0):
        super().__init__(_Forwarding)
        self.upstream, self.delay = upstream, delay
        self.fault, self.requests = lambda request: None, []
        self.rate, self._busy_until, self._lock = None, 0.0, threading.Lock()

    def wait_for_link(self, size):
        """All answers share a link that carries `rate` bytes a second, if that is set."""
        if self.rate:
            with self._lock:
                arrival = self._busy_until = max(self._busy_until, time.monotonic()) + size / self.rate
            time.sleep(max(0.0, arrival - time.monotonic()))

    def fetched(self, part=""):
        return sum(request.sent for request in self.requests if part in request.path)


class _Forwarding(_Handler):
    def setup(self):
        super().setup()
        self.onward = http.client.HTTPConnection(HOST, self.server.upstream.port)

    def finish(self):
        self.onward.close()
        super().finish()

    def forward(self):
        request = Request(self.command, urllib.parse.unquote(self.path), dict(self.headers))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request)
        time.sleep(self.server.delay)
        fault = self.server.fault(request)
        if type(fault) is int:
            # As S3 does, it repeats what it was sent.
            return self.answer(fault, f"<Error>{self.path} {request.headers}</Error>".encode())
        if type(fault) is tuple:
            return self.answer(fault[0], **fault[1])
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return None
        # A client that takes this for its HTTP proxy sends whole URLs.
        path = re.sub("^http://[^/]+", "", self.path)
        self.onward.request(self.command, path, body or None, request.headers)
        response = self.onward.getresponse()
        headers = dict(response.getheaders())
        pieces = iter(lambda: response.read(256 << 10), b"")
        if headers.pop("Transfer-Encoding", None):
            pieces = [response.read()]
            headers["Content-Length"] = len(pieces[0])
        self.send_response_only(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if fault == "short":
            content = b"".join(pieces)
            pieces, self.close_connection = [content[: len(content) // 2]], True
        for piece in pieces:
            request.sent += len(piece)
            self.server.wait_for_link(len(piece))
            self.wfile.write(piece)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class WebServer(_Server):
    """Python's own, which ignores ranges unless `ranges` adds them. Like nginx, it can hide dotfiles."""

    def __init__(self, folder, ranges=True):
        super().__init__(lambda *arguments: _Files(*arguments, directory=folder))
        self.ranges, self.index_page = ranges, None


class _Files(_Handler):
    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if path.is_file() and self.server.ranges:
            self.send_file(path)
        elif path.is_dir() and self.path.endswith("/") and self.server.index_page:
            self.answer(200, self.server.index_page(path).encode(), Content_Type="text/html")
        elif self.command == "HEAD":
            super().do_HEAD()
        else:
            super().do_GET()

    do_HEAD = do_GET


class Hub(_Server):
    """The Hub's API for the one dataset `lab/robot`. Like the Hub, it redirects to a signed URL elsewhere."""

    def __init__(self):
        super().__init__(_HubApi)
        self.branches, self.commits, self.private, self.storage = {}, {}, False, self.url

    def commit(self, folder, branch="main"):
        name = self.branches[branch] = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[name] = folder
        return name


class _HubApi(_Handler):
    PAGE = 5

    def do_GET(self):
        hub, url = self.server, urllib.parse.urlsplit(self.path)
        route = re.fullmatch(r"(?:/api)?/datasets/lab/robot/(\w+)/([^/]+)/?(.*)", url.path)
        verb, revision, key = map(urllib.parse.unquote, route.groups()) if route else ("", "", "")
        query, commit = dict(urllib.parse.parse_qsl(url.query)), hub.branches.get(revision, revision)
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not route or (hub.private and not is_known and verb != "signed"):
            return self.answer(404 if is_known else 401, X_Error_Code="RepoNotFound")
        if commit not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        top = hub.commits[commit]
        if not ((top / key).is_dir() if verb in ("tree", "revision") else (top / key).is_file()):
            return self.answer(404, X_Error_Code="EntryNotFound")
        if verb == "revision":
            return self.answer(200, json.dumps({"id": "lab/robot", "sha": commit}).encode())
        if verb == "resolve":
            signed = url.path.replace("/resolve/", "/signed/")
            return self.answer(302, Location=f"{hub.storage}{signed}?Signature={SECRET}")
        if verb == "signed":
            return self.send_file(top / key)
        found = sorted((top / key).glob("**/*" if query.get("recursive", "").lower() == "true" else "*"))
        first = int(query.get("cursor", 0))
        page = [_tree_entry(path, top) for path in found[first : first + self.PAGE]]
        onward = urllib.parse.urlencode(query | {"cursor": first + self.PAGE})
        link = {"Link": f'<http://{self.headers["Host"]}{url.path}?{onward}>; rel="next"'}
        return self.answer(200, json.dumps(page).encode(), **(link if found[first + self.PAGE :] else {}))

    do_HEAD = do_GET


def _tree_entry(path, top):
    content = path.read_bytes() if path.is_file() else b""
    kind, name = "file" if path.is_file() else "directory", str(path.relative_to(top))
    return {"type": kind, "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
