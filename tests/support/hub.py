"""A folder served as a Hugging Face repository, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


@contextlib.contextmanager
def serving(folder):
    """Yields its address, and a list of each request's path and whether a file went whole."""
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
    entries = [
        {"type": "file", "path": name, "size": len(content), "oid": digests[name]}
        for name, content in files.items()
    ]
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path, status, headers = unquote(urlsplit(self.path).path), 200, {}
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            name = re.sub(r".*/resolve/\w+/", "", path)
            if name in files:
                body, headers = files[name], {"ETag": digests[name], "X-Repo-Commit": COMMIT}
                if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    body, status = body[int(span[1]) : int(span[2]) + 1], 206
            elif "/tree/" in path or "/paths-info/" in path:
                body = json.dumps(entries).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
            requests.append((path, name in files and (self.command, status) == ("GET", 200)))
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
