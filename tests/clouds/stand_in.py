"""A server on loopback whose subclass answers each request from memory."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit


class Request(NamedTuple):
    method: str
    path: str  # still quoted
    query: dict
    headers: object
    body: bytes


class Refusal(Exception):
    """With the status, the headers and the body of the reply."""


class StandIn(ThreadingHTTPServer):
    request_queue_size = 256
    page_size = 1000
    token = None  # if set, requests must bear it

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_port
        self.mutex = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def page(self, names, prefix, delimiter, start):
        """The names and the folders from `start` on, and where the next page starts."""
        found = {}
        for name in sorted(names):
            if name.startswith(prefix) and name >= start:
                top, cut, _ = name[len(prefix) :].partition(delimiter or "\0")
                found[prefix + top + cut] = bool(cut)
        entries = [*found]
        shown, rest = entries[: self.page_size], entries[self.page_size :]
        following = rest[0].encode().hex() if rest else None
        return [n for n in shown if not found[n]], [n for n in shown if found[n]], following


def ranged(data, wanted, refusal):
    if not wanted:
        return 200, {}, data
    first, _, last = wanted.removeprefix("bytes=").partition("-")
    if not (piece := data[int(first) : int(last or len(data)) + 1]):
        raise refusal
    return 206, {"Content-Range": f"bytes {first}-{int(first) + len(piece) - 1}/{len(data)}"}, piece


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def serve(self):
        size, url = int(self.headers.get("content-length", 0)), urlsplit(self.path)
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionAbortedError
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body)
        try:
            with self.server.mutex:
                status, headers, body = self.server.answer(request)
        except Refusal as refusal:
            status, headers, body = refusal.args
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve
