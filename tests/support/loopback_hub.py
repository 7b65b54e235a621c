"""As much of the Hugging Face hub as a data set needs, on the loopback interface."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

COMMIT = "c" * 40


class _HubHandler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "X_Repo_Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        url, form = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        name, action, path = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", unquote(url.path)
        ).groups()
        if (files := self.server.data_sets.get(name)) is None:
            return self._send({}, 404, X_Error_Code="RepoNotFound")
        entries = {x: dict(type="directory", oid="0") for file in files if (x := file.rpartition("/")[0])}
        entries |= {
            x: dict(type="file", size=len(y), oid=hashlib.sha1(y).hexdigest()) for x, y in files.items()
        }
        if action == "resolve":
            if path not in files:
                return self._send({}, 404, X_Error_Code="EntryNotFound")
            self.server.downloads += [path] * (self.command == "GET")
            return self._send(files[path], ETag=entries[path]["oid"])
        if action == "paths-info":
            return self._send([{"path": x} | entries[x] for x in parse_qs(form)["paths"] if x in entries])
        if action == "tree":
            is_deep = "recursive=true" in url.query.lower()
            under = (x for x in entries if x.rpartition("/")[0] == path or (is_deep and x.startswith(path)))
            return self._send([{"path": x} | entries[x] for x in under if x != path])
        card = next(yaml.safe_load_all(files.get("README.md", b"{}")))
        self._send(dict(id=name, sha=COMMIT, siblings=[{"rfilename": x} for x in files], cardData=card))

    do_HEAD = do_POST = do_GET


@contextlib.contextmanager
def serving(data_sets):
    """`data_sets` has each one's files by name. The server's `downloads` lists those that were fetched."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _HubHandler) as server:
        server.data_sets, server.downloads = data_sets, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
