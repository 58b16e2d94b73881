"""urllib3's connections, fitted to how S3 replies."""

import io
import re
import socket
import ssl
from contextlib import suppress
from http.client import HTTPResponse
from types import SimpleNamespace
from typing import Any

from urllib3.connection import HTTPConnection, HTTPSConnection

_BUFFER = 64 << 10  # a small object then comes with its headers, in one system call
# All that the libraries and this package look at. No other header reaches them.
_READ = (
    b"connection|content-length|date|etag|keep-alive|last-modified|proxy-|transfer-encoding"
    b"|x-amz-(?:archive-status|checksum-crc32|restore|storage-class|version-id)"
)
_UNREAD = re.compile(rb"(?!%s)[\w-]+:|[ \t]+\S" % _READ, re.IGNORECASE)


class _TerseReader(io.BufferedReader):
    def readline(self, size: int | None = -1, /) -> bytes:
        """Parsing the other headers would take a quarter of a small request."""
        while _UNREAD.match(line := super().readline(size)):
            pass
        return line


class _Response(HTTPResponse):
    def __init__(self, sock: socket.socket, debuglevel: int = 0, method: str | None = None) -> None:
        reader = _TerseReader(sock.makefile("rb", 0), _BUFFER)
        terse: Any = SimpleNamespace(makefile=lambda _: reader)
        super().__init__(terse, debuglevel, method)
        self._is_to_a_write = method == "PUT"

    def begin(self) -> None:
        """A store that has refused a write may hang up without saying so, as MinIO does."""
        super().begin()
        self.will_close |= self._is_to_a_write and self.status >= 300


class Connection(HTTPConnection):
    response_class = _Response


class TlsConnection(HTTPSConnection):
    response_class = _Response

    def request(self, *arguments: Any, **options: Any) -> None:
        """If it hangs up during the write, urllib3 reads its reply only without TLS."""
        with suppress(ssl.SSLEOFError):
            super().request(*arguments, **options)
