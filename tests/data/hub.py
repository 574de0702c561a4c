"""A stand-in for the Hugging Face hub on loopback: paged listings, redirects, ranges, faults."""

import hashlib
import json
import re
import threading
from base64 import b64decode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

from huggingface_hub import constants

from lmkiln.data.task_items import REVISIONS

COMMIT = "c0ffee" + "0" * 34
CONVERSION, CONVERTED_COMMIT = "refs/convert/parquet", "c" * 40
PAGE = 2
WRITE_TOKEN = "hf_dummy"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # data sets and models to fetch: name -> {path: bytes}
        self.cards, self.tokens = {}, {}  # by name; a repository with a token is private
        self.fault = lambda path, start, end: None  # or "cut", "ignore", "flip" or a status
        self.refuse = lambda path: None  # or "stall", or a status and headers, for any request
        self.models, self.private, self.large = {}, {}, {}  # uploads by name; large files by hash
        self.revisions = []  # that were asked about
        self.served = []  # (path, start, end) of each body sent
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.shutdown()  # or its thread would spin on the closed socket, and slow every later test
        super().server_close()

    @property
    def moved(self):
        return sum(end - start for _, start, end in self.served)

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", len(body) if length is None else length)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else body)

    def refused(self):
        if (refusal := self.server.refuse(self.path)) == "stall":
            self.rfile.read()  # until the client hangs up
        elif refusal:
            self.reply(refusal[0], **refusal[1])
        return bool(refusal)

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.large[hashlib.sha256(content).hexdigest()] = content
        self.reply(200)

    def do_POST(self):
        """The steps of an upload: make the repository, ask how to send each file, send, commit."""
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.refused():
            return None
        if self.headers["Authorization"] != f"Bearer {WRITE_TOKEN}":
            return self.reply(403)
        asked, *rest = map(json.loads, body.splitlines())
        if self.path == "/api/repos/create":
            name = f"{asked['organization']}/{asked['name']}"
            status, answer = 409 if name in hub.models else 200, {"url": f"{hub.url}/{name}"}
            hub.models.setdefault(name, {})
            hub.private.setdefault(
                name, asked.get("private") or asked.get("visibility") == "private"
            )
            return self.reply(status, json.dumps(answer).encode())
        if "/preupload/" in self.path:
            modes = {x["path"]: "lfs" if x["size"] > 50_000 else "regular" for x in asked["files"]}
            answer = {
                "files": [
                    {"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()
                ]
            }
        elif self.path.endswith("/objects/batch"):
            put = {"actions": {"upload": {"href": f"{hub.url}/cdn"}}}
            answer = {"objects": [item | put for item in asked["objects"]]}
        elif found := re.fullmatch(r"/api/models/(.+)/commit/main", self.path):
            for file in (line["value"] for line in rest):
                content = hub.large[file["oid"]] if "oid" in file else b64decode(file["content"])
                hub.models[found[1]][file["path"]] = content
            answer = {"commitUrl": f"{hub.url}/{found[1]}/commit/{COMMIT}", "commitOid": COMMIT}
        else:  # the check of a card's front matter
            answer = {}
        return self.reply(200, json.dumps(answer).encode())

    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        if self.refused():
            return
        if (model := address.path.removeprefix("/api/models/")) in hub.models:
            self.reply(200, json.dumps({"id": model, "private": hub.private[model]}).encode())
            return
        route = r"(?:/(api/\w+|datasets|cdn))?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+))?"
        area, name, action, revision, path = (
            part and unquote(part) for part in re.fullmatch(route + "/?(.*)", address.path).groups()
        )
        token = hub.tokens.get(name) if area != "cdn" else None
        converted = revision in (CONVERSION, CONVERTED_COMMIT)
        stored = f"{name}@parquet" if converted else name  # as `repositories` has it
        if name not in hub.repositories or (
            token and self.headers["Authorization"] != f"Bearer {token}"
        ):
            self.reply(401, X_Error_Code="RepoNotFound")
        elif revision not in (None, "main", COMMIT, *REVISIONS.values()) and (
            not converted or stored not in hub.repositories
        ):
            self.reply(404, X_Error_Code="RevisionNotFound")
        elif area == "cdn":
            self.send_file(path, hub.repositories[name][path])
        elif area is None:
            self.send_model_file(path, hub.repositories[name].get(path))
        elif action == "resolve":
            self.reply(302, Location=f"{hub.url}/cdn/{stored}/{quote(path)}?signature=secret")
        elif action == "tree":
            self.send_page(stored, path, address)
        else:
            hub.revisions.append(revision)
            commit = CONVERTED_COMMIT if converted else COMMIT
            info = {"id": name, "sha": commit, "cardData": hub.cards.get(name)}
            self.reply(200, json.dumps(info).encode())

    do_HEAD = do_GET

    def send_model_file(self, path, content):
        if content is None:
            self.reply(404, X_Error_Code="EntryNotFound")
        else:
            about = {"X_Repo_Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
            cut = self.command == "GET" and self.server.fault(path, 0, len(content)) == "cut"
            self.close_connection = cut
            self.reply(200, content[:-1] if cut else content, len(content), **about)

    def send_page(self, name, folder, address):
        start, entries = int(parse_qs(address.query).get("cursor", [0])[0]), []
        files = [
            item for item in self.server.repositories[name].items() if item[0].startswith(folder)
        ]
        for path, content in files[start : start + PAGE]:
            git_hash = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
            entries.append({"type": "file", "path": path, "size": len(content), "oid": git_hash})
            if path.endswith((".parquet", ".bin", ".gz")):
                digest = hashlib.sha256(content).hexdigest()
                entries[-1]["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 130}
        link = f'<{self.server.url}{address.path}?cursor={start + PAGE}>; rel="next"'
        more = {"Link": link} if start + PAGE < len(files) else {}
        self.reply(200, json.dumps(entries).encode(), **more)

    def send_file(self, path, content):
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        body, fault = content[first : last + 1], self.server.fault(path, first, last + 1)
        span = {"Content_Range": f"bytes {first}-{last}/{len(content)}"}
        if isinstance(fault, int):
            self.reply(fault, Retry_After="0")
        elif fault == "ignore":
            self.reply(200, content)
        else:
            self.server.served.append((path, first, last + 1))
            middle = len(body) * 6 // 10
            if fault == "flip":
                body = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
            self.close_connection = fault == "cut"
            self.reply(206, body[:middle] if fault == "cut" else body, len(body), **span)


def point_at(url, monkeypatch):
    """What HF_ENDPOINT does when the client is imported."""
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
