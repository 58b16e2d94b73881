"""How a request for a single object reaches the bucket: by the fast route, or the plain one."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from urllib3 import HTTPResponse

Body = bytes | Iterable[bytes] | None

MAX_CONNECTIONS = 256
PAYLOAD_HEADER = "X-Amz-Content-SHA256"


class Route(Protocol):
    encrypted: bool
    streams: bool  # whether a body may be anything but bytes; it then needs a Content-Length

    def send(
        self, method: str, key: str, query: str, headers: Mapping[str, str], body: Body
    ) -> HTTPResponse:
        """One attempt. A refusal is returned like any other reply."""
