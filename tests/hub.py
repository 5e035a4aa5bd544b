"""A stand-in for the Hugging Face Hub on loopback, which logs what it is asked."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants


def use_hub(url, offline=False, patch=setattr):
    """What HF_ENDPOINT and HF_HUB_OFFLINE would do, had the library not been imported already."""
    patch(constants, "ENDPOINT", url)
    patch(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    patch(constants, "HF_HUB_OFFLINE", offline)


class Hub(ThreadingHTTPServer):
    """Serves one folder under every name. Names that begin with `gated/` are gated."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (method, file, first byte)
        self.damaged, self.cut_once = set(), set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def shards_sent(self):
        return [name for method, name, _ in self.requests if method == "GET" and name.endswith(".safetensors")]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        first = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        hub.requests.append((self.command, name, first))
        if self.path.startswith("/gated/"):
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if not (hub.folder / name).is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        content = (hub.folder / name).read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "Content-Length": len(content) - first}
        if first:
            headers["Content-Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
        self.reply(206 if first else 200, headers)
        if self.command == "GET":
            content = content[:-1] + bytes([content[-1] ^ 1]) if name in hub.damaged else content
            self.wfile.write(content[first : len(content) // 2 if name in hub.cut_once else None])
            hub.cut_once.discard(name)
        return None

    do_HEAD = do_GET

    def reply(self, status, headers):
        self.send_response(status)
        commit = hashlib.sha1(str(self.server.folder).encode()).hexdigest()
        for name, value in ({"X-Repo-Commit": commit, "Content-Length": 0} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
