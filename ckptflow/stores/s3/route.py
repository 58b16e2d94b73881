"""How a request for a single object reaches the bucket: by the fast route, or the plain one."""

from collections.abc import Iterable, Mapping
from typing import Protocol

Body = bytes | Iterable[bytes] | None

MAX_CONNECTIONS = 256
PAYLOAD_HEADER = "X-Amz-Content-SHA256"


class Response(Protocol):
    """What is used of urllib3's. Ask for headers in lower case."""

    @property
    def status(self) -> int: ...
    @property
    def headers(self) -> Mapping[str, str]: ...
    @property
    def length_remaining(self) -> int | None: ...
    def read(self, amt: int | None = None) -> bytes: ...
    def close(self) -> None: ...
    def release_conn(self) -> None:
        """After `close`."""


class Route(Protocol):
    encrypted: bool
    streams: bool  # whether a body may be anything but bytes; it then needs a Content-Length
    lists: bool  # whether an empty key stands for the bucket

    def send(
        self, method: str, key: str, query: str, headers: Mapping[str, str], body: Body
    ) -> Response:
        """One attempt. A refusal is returned like any other reply."""
