"""A mock Hugging Face hub on the loopback interface, for use with the real client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api").split("/")
        files = self.server.files.get("/".join(parts[2:4]))
        name = "/".join(parts[6:])
        if files is None:
            self._send_reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif parts[4] == "tree":
            tree = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
            self._send_reply(200, json.dumps(tree).encode(), {})
        elif name not in files:
            self._send_reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            if self.command == "GET":
                self.server.downloads.append(name)
            self._send_reply(200, files[name], {"ETag": hashlib.sha1(files[name]).hexdigest()})

    do_HEAD = do_GET

    def _send_reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {
            "X-Repo-Commit": COMMIT,
            "Content-Length": len(body),
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve `hub.files["org/name"] = {path: bytes}`, and record downloads in `hub.downloads`."""
    from huggingface_hub import constants

    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.files, server.downloads = {}, []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
