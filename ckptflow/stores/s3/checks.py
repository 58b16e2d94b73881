"""Sending bytes with a checksum, and finding out whether the store does anything with it."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import partial

from ckptflow.errors import AccessDeniedError
from ckptflow.stores.buckets.errors import GarbledError, RefusedError
from ckptflow.stores.buckets.retries import ATTEMPTS
from ckptflow.stores.checksums import CRC32_HEADER, encode_crc32, md5, md5_header
from ckptflow.stores.keys import scratch_key
from ckptflow.stores.parallel import side_by_side
from ckptflow.stores.s3.client import Reply, S3Client
from ckptflow.stores.s3.route import PAYLOAD_HEADER, Body
from ckptflow.stores.s3.scratch import Scratch

_PROBE = b"ckptflow"
_Way = Callable[[bytes], Reply]  # sends the probe with the checksum of these bytes


class Checks(Enum):
    """Where a checksum must be for the store to verify it."""

    ANYWHERE = auto()  # also after the bytes, so they can be hashed as they are sent
    IN_HEADER = auto()
    MD5 = auto()  # it verifies no CRC-32, but a Content-MD5 header
    IGNORED = auto()
    REFUSED = auto()

    @property
    def verified(self) -> bool:
        """Whether CRC-32 is."""
        return self in (Checks.ANYWHERE, Checks.IN_HEADER)


def checksum_header(checks: Checks, data: bytes) -> dict[str, str]:
    if checks.verified:
        return {CRC32_HEADER: encode_crc32(zlib.crc32(data))}
    return md5_header(md5(data).digest())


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
    client.retries(client.route)
    with Scratch(client) as scratch:
        return _probe(client, scratch)


def _probe(client: S3Client, scratch: Scratch) -> Checks:
    def send(headers: Mapping[str, str], body: Body) -> Reply:
        return scratch.put(
            scratch_key(), headers, body
        )  # some stores take one write a second to a key

    def in_header(data: bytes) -> Reply:
        return send(checksum_header(Checks.IN_HEADER, data), _PROBE)

    def as_md5(data: bytes) -> Reply:
        return send(checksum_header(Checks.MD5, data), _PROBE)

    def in_trailer(data: bytes) -> Reply:
        return send(*with_trailer([_PROBE], len(_PROBE), len(_PROBE), lambda: zlib.crc32(data)))

    def refuses_wrong(way: _Way) -> bool:
        try:
            way(b"other bytes")
        except (GarbledError, RefusedError):
            return True
        return False

    def trials(way: _Way, attempts: int = ATTEMPTS) -> list[Callable[[], object]]:
        both = (partial(way, _PROBE), partial(refuses_wrong, way))
        return [partial(client.retries, each, attempts) for each in both]

    # Stores fail at trailers in all sorts of ways, which are not worth waiting out.
    took, checked, took_trailer, checked_trailer, _ = side_by_side(
        *trials(in_header), *trials(in_trailer, 3), scratch.adopt_leftovers
    )
    # A store that does not know a header may well say that the signature is wrong.
    is_refused = isinstance(took, RefusedError | AccessDeniedError)
    if not is_refused and _holds(took, checked):
        in_trailers = isinstance(took_trailer, Reply) and checked_trailer is True
        return Checks.ANYWHERE if in_trailers else Checks.IN_HEADER
    if _holds(*side_by_side(*trials(as_md5))):
        return Checks.MD5
    return Checks.REFUSED if is_refused else Checks.IGNORED


def _holds(took_right: object, refused_wrong: object) -> bool:
    for outcome in (took_right, refused_wrong):
        if isinstance(outcome, BaseException):
            raise outcome
    return refused_wrong is True
