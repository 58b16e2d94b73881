"""The checksums that S3 reports for an object, worked out from those of its parts."""

import base64
import hashlib
import zlib
from collections.abc import Sequence

CRC32_HEADER = "x-amz-checksum-crc32"


def encode_crc32(crc32: int) -> str:
    return base64.b64encode(crc32.to_bytes(4)).decode()


def md5_header(digest: bytes) -> dict[str, str]:
    return {"Content-MD5": base64.b64encode(digest).decode()}


def object_checksum(crcs: Sequence[int]) -> str:
    if len(crcs) == 1:
        return f"crc32:{encode_crc32(crcs[0])}"
    composite = zlib.crc32(b"".join(crc.to_bytes(4) for crc in crcs))
    return f"crc32:{encode_crc32(composite)}-{len(crcs)}"


def object_etag(md5s: Sequence[bytes]) -> str:
    """Most stores give this ETag, but none has to: only equality proves anything."""
    if len(md5s) == 1:
        return md5s[0].hex()
    return f"{md5(b''.join(md5s)).hexdigest()}-{len(md5s)}"


def md5(data: bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)
