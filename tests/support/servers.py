"""A server on loopback for the folder `served`, which also plays the hub."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from ckptcompat.pipeline.downloads import transfer

from tests.support.zoos import model


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        self.server.requests.append(name)
        self.server.paths.append(self.path)
        mishap = self.server.mishaps.pop(0) if self.server.mishaps else None
        if mishap == "silence":
            return time.sleep(1)
        commit, data = self.from_hub() if self.server.commits else ("c" * 40, self.from_folder(name))
        etag = f'"{hashlib.sha256(data).hexdigest()}"'
        status = 404 if not data else 304 if self.headers["If-None-Match"] == etag else 200
        self.send_response(mishap if isinstance(mishap, int) else status)
        headers = {"ETag": etag, "Content-Length": len(data), "X-Repo-Commit": commit}
        if mishap == "cut without a length":
            del headers["Content-Length"]
        headers |= self.server.extra_headers | ({} if data else {"X-Error-Code": "EntryNotFound"})
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if status == 200 and self.command == "GET":
            self.server.sent.append(name)
            self.wfile.write(data[:100] if str(mishap).startswith("cut") else data)
        return None

    do_HEAD = do_GET

    def from_folder(self, name):
        path = Path("served", name)
        return path.read_bytes() if path.is_file() and self.server.serves(self.path) else b""

    def from_hub(self):
        """Every repository has the server's `commits`, of which the last is the head of every branch."""
        found = re.search(r"/(?:resolve|revision)/([^/]+)/?(.*)", unquote(self.path.partition("?")[0]))
        commit = found[1] if found and found[1] in self.server.commits else list(self.server.commits)[-1]
        files = self.server.commits[commit] if self.server.serves(self.path) else {}
        if files and self.path.startswith("/api/models/"):
            listing = {"id": "o/r", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return commit, json.dumps(listing).encode()
        return commit, files.get(found and found[2], b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    model()
    Path("served").mkdir()
    Path("served/net.pth").write_bytes(Path("net.pth").read_bytes())
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.sent, server.mishaps = [], [], []
        server.paths, server.extra_headers, server.serves = [], {}, lambda path: True
        server.commits = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(Path("hub").absolute()))
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=(asked := []).append))
    return asked
