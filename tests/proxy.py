"""An HTTP proxy on loopback that does to S3 requests what bad networks and stores do.

proxy.inject("503", times=2, method="PUT", match="model.bin")
proxy.inject("read_only", times=None)
proxy.latency = 0.05
proxy.provider = tests.stores.providers.Gcs()
gate = proxy.hold(method="PUT", match="/manifests/")
"""

import re
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.minio import ACCESS_KEY, SECRET_KEY

CHUNK = 1 << 20
TRANSIENT = ("500", "503", "reset", "stall", "lost_reply", "cut_reply", "flip_up", "flip_down")
REFUSALS = {
    "500": (500, "InternalError"),
    "503": (503, "SlowDown"),
    "full": (507, "XMinioStorageFull"),
    "forbidden": (403, "AccessDenied"),
    "read_only": (403, "AccessDenied"),
    "refuse_checksums": (400, "InvalidArgument"),
    "refuse_conditions": (501, "NotImplemented"),
}
DROPPED_HEADERS = {
    "ignore_conditions": ("if-match", "if-none-match"),
    "ignore_checksums": ("x-amz-checksum", "x-amz-sdk-checksum", "content-md5"),
    "store_framing": ("x-amz-trailer", "x-amz-decoded", "x-amz-sdk-checksum", "content-encoding"),
}


class Request(NamedTuple):
    method: str
    target: str  # path and query, unquoted
    headers: dict  # names in lower case
    size: int  # of the body

    def has(self, *prefixes):
        return any(name.startswith(prefixes) for name in self.headers)


@dataclass
class Fault:
    kind: str
    times: int | None
    method: str | None
    match: str
    skip: int
    hits: int = 0

    def strikes(self, request):
        concerned = {
            "flip_up": request.size > 0,
            "flip_down": request.method == "GET",
            "cut_reply": request.method == "GET",
            "lost_reply": request.method not in ("GET", "HEAD"),
            "read_only": request.method not in ("GET", "HEAD"),
            "full": request.method == "PUT",
            "refuse_checksums": request.has("x-amz-checksum", "x-amz-trailer"),
            "refuse_conditions": request.has("if-match", "if-none-match"),
            "store_framing": request.has("x-amz-trailer"),
        }.get(self.kind, True)
        if not concerned or self.hits == self.times or self.method not in (None, request.method):
            return False
        if not re.search(self.match, request.target):
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.hits += 1
        return True


@dataclass
class Gate(Fault):
    """Keeps requests back until it is opened. They then land, even if their sender has gone."""

    reached: threading.Event = field(default_factory=threading.Event)
    opened: threading.Event = field(default_factory=threading.Event)


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream_port, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.latency = latency  # seconds added to every request
        self.domain = None  # if set, the bucket is taken from the host name, as AWS does
        self.provider = None  # if set, the store acts like it
        self.requests = []
        self.closing = threading.Event()
        self._faults = []
        self._gates = []
        self._mutex = threading.Lock()

    def inject(self, kind, times=1, *, method=None, match="", skip=0):
        """Strike `times` requests (None: all) whose path and query match, after `skip` of them."""
        assert kind in (*TRANSIENT, *REFUSALS, *DROPPED_HEADERS), kind
        fault = Fault(kind, times, method, match, skip)
        self._faults.append(fault)
        return fault

    def hold(self, times=1, *, method=None, match="", skip=0):
        self._gates.append(gate := Gate("hold", times, method, match, skip))
        return gate

    def pass_gates(self, request):
        with self._mutex:
            gates = [gate for gate in self._gates if gate.strikes(request)]
        for gate in gates:
            gate.reached.set()
            gate.opened.wait()

    def heal(self):
        self._faults = []

    def seen(self, method, match=""):
        return [r for r in self.requests if r.method == method and re.search(match, r.target)]

    def faults_for(self, request):
        with self._mutex:
            self.requests.append(request)
            return {fault.kind for fault in self._faults if fault.strikes(request)}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        for gate in self._gates:
            gate.opened.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = HTTPConnection("127.0.0.1", self.server.upstream_port, timeout=120)
        with suppress(OSError, HTTPException):  # either side may hang up
            super().handle()
        self.upstream.close()

    def log_message(self, *_):
        pass

    def relay(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        size = int(headers.get("content-length", 0))
        request = Request(self.command, unquote(self.path), headers, size)
        faults = self.server.faults_for(request)
        self.server.pass_gates(request)
        time.sleep(self.server.latency)
        if "stall" in faults:
            self.server.closing.wait()
        if faults & {"stall", "reset"} or self.server.closing.is_set():
            self.reset()
        body = _chunks(self.rfile, size, flip="flip_up" in faults)
        for kind in faults & REFUSALS.keys():
            for _ in body:
                pass
            self.refuse(*REFUSALS[kind])
            return
        provider = self.server.provider
        if provider and (answer := provider.answer(request)):
            for _ in body:
                pass
            self.refuse(*answer)
            return
        # A client that takes this for its HTTP_PROXY sends a whole URL.
        target = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
        if self.server.domain:
            target = f"/{headers['host'].partition(f'.{self.server.domain}')[0]}{target}"
            headers = _signed_without((), self.command, target, headers)
        for kind in faults & DROPPED_HEADERS.keys():
            headers = _signed_without(DROPPED_HEADERS[kind], self.command, target, headers)
        if provider and provider.opaque_etags:
            if "if-match" in headers:
                headers = headers | {"if-match": provider.turned(headers["if-match"])}
            if self.command == "POST" and "uploadId=" in target:
                body = [provider.turned_in(b"".join(body))]
        if provider and not target.endswith("?delete"):  # MinIO insists on its checksum
            headers = _signed_without(provider.dropped, self.command, target, headers)
        self.upstream.request(self.command, target, body if size else None, headers)
        reply = self.upstream.getresponse()
        if "lost_reply" in faults:
            reply.read()
            self.reset()
        self.pass_on(reply, faults, request)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def pass_on(self, reply, faults, request):
        provider = self.server.provider
        headers = {name.lower(): value for name, value in reply.getheaders()}
        is_xml = "xml" in headers.get("content-type", "") and self.command != "HEAD"
        whole = reply.read() if reply.length is None or (provider and is_xml) else None
        if provider:
            headers, whole = provider.replied(request, reply.status, headers, whole)
        if whole is None:
            body = _chunks(reply, reply.length, flip="flip_down" in faults)
        else:
            body, headers["content-length"] = [whole], len(whole)
        self.send_response_only(reply.status)
        for name, value in headers.items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        for chunk in body:
            if "cut_reply" in faults:
                self.wfile.write(chunk[: len(chunk) // 2])
                raise ConnectionAbortedError
            self.wfile.write(chunk)
        reply.read()

    def refuse(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>".encode()
        body = code if isinstance(code, bytes) else body
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raise ConnectionResetError


def _chunks(stream, size, *, flip):
    while size:
        chunk = stream.read(min(size, CHUNK))
        if not chunk:
            raise ConnectionAbortedError
        size -= len(chunk)
        if flip:
            chunk, flip = _flipped(chunk), False
        yield chunk


def _flipped(data):
    """Change one bit, where it is hardest to notice: in a listed size or in framed content."""
    target = re.search(rb"<Size>\d|^[0-9a-f]+\r\n.", data[:4096], re.DOTALL)
    changed = bytearray(data)
    changed[target.end() - 1 if target else len(data) // 2] ^= 1
    return bytes(changed)


def _signed_without(prefixes, method, target, headers):
    """The signature covers the headers, so dropping some takes a new one."""
    kept = {n: v for n, v in headers.items() if not n.startswith((*prefixes, "authorization"))}
    request = AWSRequest(method, f"http://{headers['host']}{target}", kept)
    signer = S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1")
    payload = headers.get("x-amz-content-sha256", "")
    is_framed = payload.startswith("STREAMING") and "x-amz-trailer" in kept
    signer.payload = lambda _: payload if is_framed else "UNSIGNED-PAYLOAD"
    signer.add_auth(request)
    return {name.lower(): value for name, value in request.headers.items()}
