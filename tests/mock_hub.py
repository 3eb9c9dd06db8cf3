"""The Hugging Face Hub, as a server on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api

COMMIT = "c0ffee" * 6 + "1234"


@contextmanager
def serving(folder, monkeypatch):
    """Serves `folder` under any name, or each of a dict of folders under its own.

    The server records its `requests`. Set its `status` to make it fail.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append((self.command, self.path, self.headers.get("authorization")))
            name = "/".join(self.path.removeprefix("/api/models").split("/")[1:3])
            root = folder[name] if isinstance(folder, dict) else folder
            files = {str(f.relative_to(root)): f.read_bytes() for f in root.rglob("*") if f.is_file()}
            if "/tree/" in self.path:
                body = json.dumps([{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()])
            elif self.path.startswith("/api/"):
                body = json.dumps({"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]})
            else:
                body = files.get(self.path.partition("/resolve/")[2].partition("/")[2].replace("%2F", "/"), b"")
            body = body.encode() if isinstance(body, str) else body
            self.send_response(server.status if body else 404)
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hash(body):x}"', "Content-Length": len(body)}
            headers |= {} if body else {"X-Error-Code": "EntryNotFound"}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        try:
            yield server
        finally:
            server.shutdown()
