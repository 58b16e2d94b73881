"""Sending bytes with a checksum, and finding out whether the store does anything with it."""

import base64
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from threading import Thread

from ckptflow.errors import AccessDeniedError
from ckptflow.stores.checksums import CRC32_HEADER, encode_crc32, md5
from ckptflow.stores.keys import LOCKS
from ckptflow.stores.s3.client import Reply, S3Client
from ckptflow.stores.s3.errors import GarbledError, RefusedError
from ckptflow.stores.s3.route import PAYLOAD_HEADER, Body

# Always the same, so that the next probe removes what a killed one left.
_PROBE_KEY = f"{LOCKS}.probe"
_PROBE = b"ckptflow"


class Checks(Enum):
    """Where a checksum must be for the store to verify it."""

    ANYWHERE = auto()  # also after the bytes, so they can be hashed as they are sent
    IN_HEADER = auto()
    IGNORED = auto()
    REFUSED = auto()

    @property
    def verified(self) -> bool:
        return self in (Checks.ANYWHERE, Checks.IN_HEADER)


def checksum_header(checks: Checks, data: bytes) -> dict[str, str]:
    if checks.verified:
        return {CRC32_HEADER: encode_crc32(zlib.crc32(data))}
    return {"Content-MD5": base64.b64encode(md5(data).digest()).decode()}


def with_trailer(
    chunks: Iterable[bytes], size: int, chunk_size: int, crc32: Callable[[], int]
) -> tuple[dict[str, str], Body]:
    """The headers and the aws-chunked body for bytes whose checksum is known only at their end."""

    def trailer(crc: int) -> bytes:
        return f"\r\n0\r\n{CRC32_HEADER}:{encode_crc32(crc)}\r\n\r\n".encode()

    def frames() -> Iterator[bytes]:
        for index, chunk in enumerate(chunks):
            yield b"%s%x\r\n" % (b"\r\n" if index else b"", len(chunk))
            yield chunk
        yield trailer(crc32())

    full, rest = divmod(size, chunk_size)
    framing = full * len(f"{chunk_size:x}\r\n\r\n") + (len(f"{rest:x}\r\n\r\n") if rest else 0)
    headers = {
        PAYLOAD_HEADER: "STREAMING-UNSIGNED-PAYLOAD-TRAILER",
        "Content-Encoding": "aws-chunked",
        "Content-Length": str(size + framing - len("\r\n") + len(trailer(0))),
        "x-amz-decoded-content-length": str(size),
        "x-amz-trailer": CRC32_HEADER,
    }
    return headers, frames()


def probe(client: S3Client) -> Checks:
    """A way of sending counts if the right checksum is taken and a wrong one is refused.

    A store that keeps the framing as data takes the wrong trailer too, so it gets none.
    """
    right = zlib.crc32(_PROBE)

    def send(headers: Mapping[str, str], body: Body) -> Reply:
        return client.request("PUT", _PROBE_KEY, headers, body)

    def in_header(crc: int) -> Reply:
        return send({CRC32_HEADER: encode_crc32(crc)}, _PROBE)

    def in_trailer(crc: int) -> Reply:
        if not streams:
            raise RefusedError("This route sends no trailers.")
        return send(*with_trailer([_PROBE], len(_PROBE), len(_PROBE), lambda: crc))

    def refuses_wrong(way: Callable[[int], Reply]) -> bool:
        try:
            way(right ^ 1)
        except (GarbledError, RefusedError):
            return True
        return False

    streams = client.route().streams
    took_header, checked_header, took_trailer, checked_trailer = _side_by_side(
        partial(client.retrying, partial(in_header, right)),
        partial(client.retrying, partial(refuses_wrong, in_header)),
        # Stores fail at trailers in all sorts of ways, which are not worth waiting out.
        partial(client.retrying, partial(in_trailer, right), 3),
        partial(client.retrying, partial(refuses_wrong, in_trailer), 3),
    )
    if isinstance(took_header, BaseException) and not isinstance(took_header, RefusedError):
        raise took_header
    with suppress(AccessDeniedError, RefusedError):  # an archive may well forbid deleting
        client.retrying(lambda: client.request("DELETE", _PROBE_KEY, {}))
    if isinstance(took_header, RefusedError):
        return Checks.REFUSED
    if isinstance(checked_header, BaseException):
        raise checked_header
    if not checked_header:
        return Checks.IGNORED
    if isinstance(took_trailer, Reply) and checked_trailer is True:
        return Checks.ANYWHERE
    return Checks.IN_HEADER


def _side_by_side(*functions: Callable[[], object]) -> list[object]:
    """Their results or errors, in one round trip's time."""
    outcomes: list[object] = [None] * len(functions)

    def run(index: int) -> None:
        try:
            outcomes[index] = functions[index]()
        except BaseException as error:
            outcomes[index] = error

    threads = [Thread(target=run, args=[index], daemon=True) for index in range(len(functions))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes
