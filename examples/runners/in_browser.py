"""A runner for onnxruntime-web on WebGPU. It serves a page to this machine alone, and opens that in a browser.

npm install onnxruntime-web
onnx-fp16 optimize model.onnx -o out.onnx --target webgpu --runner "python in_browser.py"
"""

import argparse
import json
import secrets
import shlex
import subprocess
import sys
import webbrowser
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np

SCRIPT = Path(__file__).with_name("in_browser.mjs")
PAGE = b'<script type="module">import { run } from "./in_browser.mjs"; await run(location.href)</script>'
TYPES = {"": "text/html", ".mjs": "text/javascript", ".wasm": "application/wasm"}


class Job(HTTPServer):
    timeout = 1

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.arguments, self.status, self.results = arguments, None, {}
        self.secret = secrets.token_urlsafe()  # No other page or user can guess the address.
        self.files = {f"library/{file.name}": file for file in arguments.library.iterdir()} | {SCRIPT.name: SCRIPT}
        folder = arguments.model.parent  # It holds the model's files, and nothing else.
        self.data = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        self.files |= {f"model/{name}": folder / name for name in self.data}

    def get(self, path: str, query: dict[str, str]) -> bytes:
        arguments = self.arguments
        if path == "job":
            library = "ort.all.min.mjs" if arguments.jsep else "ort.webgpu.min.mjs"
            feeds = sorted(file.name for file in arguments.feeds.glob("*.npz"))
            return json.dumps(
                {"library": library, "model": arguments.model.name, "files": self.data, "feeds": feeds}
            ).encode()
        if path == "feed":
            with np.load(arguments.feeds / Path(query["file"]).name) as feed:
                if "name" in query:
                    return feed[query["name"]].tobytes()
                return json.dumps([[name, array.dtype.name, array.shape] for name, array in feed.items()]).encode()
        return self.files[path].read_bytes() if path else PAGE

    def post(self, path: str, query: dict[str, str], body: bytes) -> None:
        if path == "output":
            self.results[query["name"]] = np.frombuffer(body, query["type"]).reshape(json.loads(query["shape"]))
        elif path == "save":
            np.savez(self.arguments.outputs / Path(query["file"]).name, **self.results)
        elif path == "exit":
            print(body.decode(), file=sys.stderr)
            self.status = int(query["status"])


class Handler(BaseHTTPRequestHandler):
    timeout = 10  # Browsers open connections ahead of need, and may never use them.

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        secret, _, path = unquote(url.path[1:]).partition("/")
        if secret != self.server.secret:
            return self.send_error(404)
        query, body = dict(parse_qsl(url.query)), b""
        try:
            if self.command == "POST":
                self.server.post(path, query, self.rfile.read(int(self.headers["Content-Length"])))
            else:
                body = self.server.get(path, query)
        except KeyError:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", TYPES.get(Path(path).suffix, "application/octet-stream"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_: object) -> None:
        pass


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, default=Path("node_modules/onnxruntime-web/dist"))
    parser.add_argument("--jsep", action="store_true", help="Use the JavaScript provider, and not the native one.")
    parser.add_argument("--browser", help="A command that opens the address after it. Without it, your usual browser.")
    for name in ("model", "feeds", "outputs"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    if not arguments.library.is_dir():
        sys.exit(f"{arguments.library} is missing. Run: npm install onnxruntime-web")

    with Job(arguments) as job:
        address, browser = f"http://127.0.0.1:{job.server_port}/{job.secret}/", None
        if arguments.browser:
            browser = subprocess.Popen([*shlex.split(arguments.browser), address], stdout=subprocess.DEVNULL)
        elif not webbrowser.open(address):
            sys.exit("No browser was found. Name one with --browser.")
        while job.status is None:
            job.handle_request()
            if browser and browser.poll() and job.status is None:
                sys.exit(f"The browser ended with status {browser.returncode}.")
        if browser:
            browser.terminate()
            browser.wait()
        return job.status


if __name__ == "__main__":
    sys.exit(main())
