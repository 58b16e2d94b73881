"""Typed records to JSON and back. Every small file that ckptflow stores goes through here."""

import json
from typing import TypeVar

import msgspec

from ckptflow.errors import DamagedObjectError

T = TypeVar("T")


def encode(record: object) -> bytes:
    # Python's own writer, since paths that are not UTF-8 must come back as they were.
    plain = msgspec.to_builtins(record)
    return json.dumps(plain, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def decode(data: bytes, kind: type[T], where: str, what: str = "record") -> T:
    """Nothing stored is trusted. Fields that a later release has added are passed over."""
    try:
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DamagedObjectError(f"{where} is not a valid {what}: {error}") from None


def decode_or_none(data: bytes | None, kind: type[T]) -> T | None:
    """For records that only save work."""
    try:
        return decode(data or b"", kind, "")
    except DamagedObjectError:
        return None
