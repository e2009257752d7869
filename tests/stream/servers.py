"""Servers on loopback that stand in for the web, an S3 proxy, the hub and Google's store."""

import hashlib
import http.client
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit


class Server(ThreadingHTTPServer):
    """Replies with `answer(request)`, which gives a status, headers and a body.

    The requests for a file's content are kept in `downloads`, and each takes the next of
    `faults`: a status, `"drop"` to send half of the body, a function to call first, or `None`.
    """

    request_queue_size = 128

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.downloads, self.faults = answer, [], []
        #: The path of every request, and the bytes of all the downloads.
        self.requests, self.sent = [], 0
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault = None
        self.server.requests.append(self.path)
        is_file = re.search(r"\.(csv|parquet|gz)\Z", urlsplit(self.path).path)
        is_download = (
            self.command == "GET" and is_file and not re.search("/tree/|^/storage/", self.path)
        )
        if is_download:
            self.server.downloads.append((unquote(self.path), self.headers["Range"]))
            fault = self.server.faults.pop(0) if self.server.faults else None
        if callable(fault):
            fault()
        status, headers, body = (fault, {}, b"") if type(fault) is int else self.server.answer(self)
        self.server.sent += len(body) if is_download else 0
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers, "Connection": "close"}.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    do_HEAD = do_GET


def proxy_to(port):
    def answer(request):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(request.command, request.path, headers=dict(request.headers))
        with connection.getresponse() as reply:
            return reply.status, dict(reply.headers), reply.read()

    return answer


def website(folder, ranges=True, versions=True):
    def answer(request):
        address = urlsplit(request.path).path
        path = folder / unquote(address).lstrip("/")
        if not path.is_dir():
            return _content(request, path, ranges, versions)
        if not address.endswith("/"):
            return 301, {"Location": f"{address}/"}, b""
        links = [quote(entry.name) + "/" * entry.is_dir() for entry in path.iterdir()]
        page = "".join(f'<a href="{link}">link</a>' for link in ["../", "?C=N;O=D", *links])
        return 200, {"Content-Type": "text/html"}, page.encode()

    return answer


def hub(commits):
    """The data set `org/clips`, with a folder per commit. The last is `main`."""

    def entry(folder, path):
        kind = "directory" if path.is_dir() else "file"
        content = b"" if path.is_dir() else path.read_bytes()
        name = str(path.relative_to(folder))
        large = {"oid": hashlib.sha256(content).hexdigest()} if name.endswith(".parquet") else None
        return {
            "type": kind,
            "path": name,
            "size": len(content),
            "oid": _version(content),
            "lfs": large,
        }

    def answer(request):
        url = urlsplit(request.path)
        route = r"(?:/api)?/datasets/org/clips(?:/(revision|tree|resolve)/(\w+)/?(.*))?"
        if not (found := re.fullmatch(route, unquote(url.path))):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        verb, revision, name = found.groups()
        commit = list(commits)[-1] if revision in (None, "main") else revision
        folder = commits[commit]
        if verb == "resolve":
            return _content(request, folder / name)
        if verb != "tree":
            return _json({"id": "org/clips", "sha": commit})
        if not (folder / name).is_dir():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        paths = (folder / name).glob("**/*" if "recursive=true" in url.query.lower() else "*")
        # Two entries make a page.
        entries, start = (
            [entry(folder, path) for path in sorted(paths)],
            int(parse_qs(url.query).get("cursor", [0])[0]),
        )
        status, headers, body = _json(entries[start : start + 2])
        if start + 2 < len(entries):
            query = f"{url.query.partition('&cursor')[0]}&cursor={start + 2}"
            headers["Link"] = f'<{request.server.url}{url.path}?{query}>; rel="next"'
        return status, headers, body

    return answer


def google_storage(folder):
    """The bucket `clips`."""

    def item(path):
        name, status = str(path.relative_to(folder)), path.stat()
        return {"name": name, "size": status.st_size, "generation": status.st_mtime_ns}

    def answer(request):
        url = urlsplit(request.path)
        name, query = unquote(url.path.partition("/b/clips/o")[2][1:]), parse_qs(url.query)
        if "alt" in query:
            return _content(request, folder / name)
        if name:
            return _json(item(folder / name)) if (folder / name).is_file() else (404, {}, b"")
        (prefix,) = query.get("prefix", [""])
        items = [item(path) for path in sorted(folder.rglob("*")) if path.is_file()]
        items = [one for one in items if one["name"].startswith(prefix)]
        nested = [
            one for one in items if "delimiter" in query and "/" in one["name"][len(prefix) :]
        ]
        prefixes = {one["name"][: one["name"].index("/", len(prefix)) + 1] for one in nested}
        items = [one for one in items if one not in nested]
        return _json({"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)})

    return answer


def _content(request, path, ranges=True, versions=True):
    if not path.is_file():
        return 404, {}, b""
    body = path.read_bytes()
    headers = {"ETag": f'"{_version(body)}"'} if versions else {}
    if not (ranges and request.headers["Range"]):
        return 200, headers, body
    first, last = request.headers["Range"].removeprefix("bytes=").split("-")
    return 206, headers, body[int(first) : int(last or len(body)) + 1]


def _json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


def _version(content):
    return hashlib.sha1(content).hexdigest()
