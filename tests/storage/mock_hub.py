"""A Hugging Face hub on the loopback interface, with the few routes that downloading needs."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

GATED = "owner/gated"


def commit_of(revision):
    return revision if re.fullmatch("[0-9a-f]{40}", revision) else hashlib.sha1(revision.encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.downloaded = []

    def publish(self, repository, folder, revision="main"):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.repositories.setdefault(repository, {})[commit_of(revision)] = files


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        found = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?", urlparse(self.path).path
        )
        if not found:
            return self.answer(404)
        repository, route, commit, name = found[1], found[2], commit_of(unquote(found[3] or "main")), found[4]
        if repository == GATED:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if repository not in self.server.repositories:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        files = self.server.repositories[repository].get(commit)
        if files is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route == "resolve":
            return self.send_file(files, unquote(name), commit)
        tree = [{"type": "file", "path": path, "size": len(data), "oid": _tag(data)} for path, data in files.items()]
        about = {"id": repository, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return self.answer(200, body=json.dumps(tree if route == "tree" else about).encode())

    do_HEAD = do_GET

    def send_file(self, files, name, commit):
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloaded.append(name)
        return self.answer(200, {"ETag": f'"{_tag(files[name])}"', "X-Repo-Commit": commit}, files[name])

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _tag(data):
    return hashlib.sha1(data).hexdigest()
