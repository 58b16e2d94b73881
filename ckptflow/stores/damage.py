"""The ways in which a stored object can be wrong, in the same words for every store."""

from ckptflow.errors import DamagedObjectError

REMEDY = "Archive the checkpoint again if it is still on disk, or use another one."


def missing(uri: str) -> DamagedObjectError:
    return DamagedObjectError(f"{uri} is missing. {REMEDY}", "missing_file")


def truncated(uri: str) -> DamagedObjectError:
    return DamagedObjectError(f"{uri} is shorter than what was archived. {REMEDY}", "truncated")


def wrong_size(uri: str, found: int, expected: int) -> DamagedObjectError:
    return DamagedObjectError(
        f"{uri} has {found:,} bytes instead of {expected:,}. {REMEDY}",
        "truncated" if found < expected else "corrupt",
    )


def wrong_bytes(uri: str, start: int, size: int) -> DamagedObjectError:
    return DamagedObjectError(
        f"{uri} differs from what was archived, between bytes {start:,} and {start + size:,}. "
        + REMEDY
    )


def garbled(uri: str) -> DamagedObjectError:
    return DamagedObjectError(
        f"{uri} does not match its checksum, however often it is read. "
        "Check the store and the way to it."
    )
