"""HTTP/1.1 requests to one host, over connections that urllib3 opens and that are kept.

urllib3 and `http.client` spend more on a small request than the store does, mostly on its headers.
Failures are raised as botocore raises them.
"""

import re
import select
import socket
import ssl
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException
from urllib.parse import urlsplit

from botocore import exceptions as boto
from botocore.httpsession import create_urllib3_context, get_cert_path
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import ConnectTimeoutError, SSLError

from ckptflow.stores.s3.route import Body

_STATUS = re.compile(rb"HTTP/1\.([01]) (\d{3})\b")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(;.*)?\r?\n")
_LONGEST_LINE = _BUFFER = 1 << 16
_MOST_HEADERS = 200
_PIECE = 1 << 20


class _Connection:
    def __init__(self, opened: socket.socket) -> None:
        self.socket = opened
        self.reader = opened.makefile("rb", _BUFFER)
        self._events = select.poll()
        self._events.register(opened, select.POLLIN)

    def is_quiet(self) -> bool:
        """Between two requests, anything to read means that the other side has hung up."""
        return not self._events.poll(0)

    def line(self) -> bytes:
        line = self.reader.readline(_LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise HTTPException("the reply broke off")
        return line

    def headers(self) -> dict[str, str]:
        """With names in lower case."""
        headers: dict[str, str] = {}
        for _ in range(_MOST_HEADERS):
            if (line := self.line()) in (b"\r\n", b"\n"):
                return headers
            name, _, value = line.decode("latin-1").partition(":")
            name, value = name.lower(), value.strip()
            known = headers.get(name, value)
            headers[name] = value if known == value else f"{known}, {value}"
        raise HTTPException("the reply has too many headers")

    def close(self) -> None:
        self.reader.close()
        self.socket.close()


class Wire:
    def __init__(self, url: str, timeout: float, ca_bundle: str | None) -> None:
        address = urlsplit(url)
        self._host, self._port = address.hostname or "", address.port
        self._authorities = address.scheme == "https" and (ca_bundle or get_cert_path(True))
        self._timeout = timeout
        self._idle: deque[_Connection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def send(self, method: str, target: str, headers: Mapping[str, str], body: Body) -> "Response":
        """One attempt. A body that is not bytes needs a Content-Length."""
        if isinstance(body, bytes) and "Content-Length" not in headers:
            headers = {**headers, "Content-Length": str(len(body))}
        lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items())]
        if not all(map(str.isprintable, lines)):
            raise boto.ParamValidationError(report="a header holds a control character")
        head = "\r\n".join([*lines, "Accept-Encoding: identity", "", ""]).encode()
        connection = self._kept() or self._open()
        try:
            is_sent = _write(connection.socket, head, body)
            return Response(connection, method, self._idle if is_sent else None)
        except BaseException:
            connection.close()
            raise

    def _kept(self) -> _Connection | None:
        with suppress(IndexError):
            while not (connection := self._idle.pop()).is_quiet():
                connection.close()
            return connection
        return None

    def _open(self) -> _Connection:
        opener = HTTPConnection(self._host, self._port, timeout=self._timeout)
        if self._authorities:
            opener = HTTPSConnection(
                self._host,
                self._port,
                timeout=self._timeout,
                ssl_context=create_urllib3_context(),
                cert_reqs="CERT_REQUIRED",
                ca_certs=self._authorities,
            )
        try:
            opener.connect()
            opened, opener.sock = opener.sock, None
            assert isinstance(opened, socket.socket)
            return _Connection(opened)
        except ConnectTimeoutError as error:  # urllib3's class for a refusal too
            raise boto.EndpointConnectionError(endpoint_url=self._host, error=error) from error
        except (SSLError, ssl.SSLError, ValueError) as error:  # the last for another host's name
            raise boto.SSLError(endpoint_url=self._host, error=error) from error
        finally:
            opener.close()


def _write(opened: socket.socket, head: bytes, body: Body) -> bool:
    """False if the store hung up meanwhile, perhaps after a refusal that can still be read."""
    if isinstance(body, bytes) and len(body) <= _BUFFER:
        head, body = head + body, None
    try:
        opened.sendall(head)
        for chunk in [body] if isinstance(body, bytes) else body or ():
            opened.sendall(chunk)
    except (ConnectionError, ssl.SSLEOFError):
        return False
    return True


def _close_all(connections: deque[_Connection]) -> None:
    while connections:
        connections.pop().close()


class Response:
    """Its connection joins the `idle` ones only if the reply was read to its end."""

    def __init__(
        self, connection: _Connection, method: str, idle: deque[_Connection] | None
    ) -> None:
        self._connection = connection
        self.status = 100
        while self.status < 200:
            if not (found := _STATUS.match(connection.line())):
                raise HTTPException("the reply is not HTTP")
            self.status, self.headers = int(found[2]), connection.headers()
            is_last = found[1] == b"0" or "close" in self.headers.get("connection", "").lower()
        self._idle = None if is_last else idle
        self._left_of_chunk: int | None = None  # None unless the body comes in chunks
        self.length_remaining: int | None = None
        if method == "HEAD" or self.status in (204, 304):
            self.length_remaining = 0
        elif "chunked" in self.headers.get("transfer-encoding", "").lower():
            self._left_of_chunk = 0
        elif (length := self.headers.get("content-length")) is not None:
            if not (length.isdecimal() and len(length) < 20):
                raise HTTPException("the reply's length is no number")
            self.length_remaining = int(length)

    def read(self, amt: int | None = None) -> bytes:
        """Less than was asked for only at the end. Raises if that comes early."""
        if amt is None:
            return b"".join(iter(lambda: self.read(_PIECE), b""))
        if self.length_remaining is not None:
            data = self._exactly(min(amt, self.length_remaining))
            self.length_remaining -= len(data)
            return data
        if self._left_of_chunk is None:  # it ends with the connection
            return self._connection.reader.read(amt)
        pieces = []
        while amt and (left := self._left_of_chunk or self._next_chunk()):
            pieces.append(piece := self._exactly(min(amt, left)))
            amt, self._left_of_chunk = amt - len(piece), left - len(piece)
            if not self._left_of_chunk and self._connection.line().strip():
                raise HTTPException("a chunk of the reply is longer than it said")
        return b"".join(pieces)

    def close(self) -> None:
        if self.length_remaining != 0 or self._idle is None:
            self._idle = None
            self._connection.close()

    def release_conn(self) -> None:
        idle, self._idle = self._idle, None
        if idle is not None:
            idle.append(self._connection)

    def _exactly(self, size: int) -> bytes:
        data = self._connection.reader.read(size) if size else b""
        if len(data) < size:
            raise HTTPException("the reply broke off")
        return data

    def _next_chunk(self) -> int:
        if not (found := _CHUNK_SIZE.fullmatch(self._connection.line())):
            raise HTTPException("a chunk of the reply has no size")
        if not (size := int(found[1], 16)):
            self._connection.headers()
            self.length_remaining = 0
        return size
