"""How a file check says that a file is not whole, and the limits past which it refuses one."""

from collections.abc import Iterable, Sequence

from ckptflow.model.checkpoints import Problem
from ckptflow.text import some

MIB = 1 << 20
MAX_STATE_BYTES = 512 * MIB
MAX_FREE_FORM_STATE_BYTES = 32 * MIB  # protobuf's own parser reads only a few MB a second
MAX_LISTING_BYTES = 64 * MIB
MAX_JSON_BYTES = 256 * MIB
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit; also for index blocks and tree nodes
MAX_PICKLE_BYTES = 512 * MIB
MAX_PICKLE_NESTING = 1000
MAX_RANKS = 1_000_000


class DamageError(Exception):
    """A finding kind and a cause that reads on from the file's name."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind
        self.cause = cause


class LimitError(DamageError):
    """The file may be sound, but it is far beyond any real one and was not read."""

    def __init__(self, what: str, limit: int, unit: str = "bytes") -> None:
        super().__init__("unreadable", f"{what} exceeds the limit of {limit:,} {unit}")


def corrupt(cause: str) -> DamageError:
    return DamageError("corrupt", cause)


def truncated(cause: str) -> DamageError:
    return DamageError("truncated", cause)


def require_size(size: int, expected: int, witness: str, *, exact: bool = True) -> None:
    cause = f"has {size:,} bytes where {witness} calls for {expected:,}"
    if size < expected:
        raise truncated(cause)
    if exact and size > expected:
        raise corrupt(cause)


def missing(names: Sequence[str], context: str) -> Problem:
    return Problem("missing_file", f"missing {some(names)}: {context}")


def holes(present: Iterable[int], count: int, first: int = 0) -> list[int]:
    seen = set(present)
    return [number for number in range(first, first + min(count, MAX_RANKS)) if number not in seen]


def missing_numbers(word: str, numbers: Sequence[int], count: int, names: Sequence[str]) -> Problem:
    """Say which shards or ranks are absent, by number and by file name."""
    listed = some(numbers)
    plural = "s" if len(numbers) > 1 else ""
    cause = f"missing {word}{plural} {listed} of {count}: {some(names, 8)}"
    return Problem("missing_file", cause)
