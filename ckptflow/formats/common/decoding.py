"""Text as people and tools save it: JSON and Git LFS pointers."""

import json
import re
from typing import Any

from ckptflow.formats.common.damage import DamageError, LimitError, corrupt, truncated
from ckptflow.text import decode_text

LFS_CAUSE = "a Git LFS pointer stands in for the data; run `git lfs pull`"
# Each becomes an object of up to 100 bytes, so the limit on a file's size does not bound memory.
MAX_JSON_VALUES = 16_000_000


def is_lfs_pointer(head: bytes) -> bool:
    return decode_text(head[:200], "replace").startswith(
        ("version https://git-lfs.github.com/spec/", "version https://hawser.github.com/spec/")
    )


def parse_json(data: bytes) -> Any:
    """Parse JSON, with the bare NaN and Infinity that Python writes."""
    if len(data) > MAX_JSON_VALUES and sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise LimitError("the JSON", MAX_JSON_VALUES, "values")
    # A stray byte in a string does not change the structure, which is what is being judged.
    text = decode_text(data, "replace")
    del data  # it may be a good part of the memory that there is
    if not text or text.isspace():
        raise truncated("the file is empty, where JSON should be")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        rest = text[error.pos :].rstrip()
        is_at_end = "\n" not in rest and not rest.endswith(("}", "]")) and error.pos > 0
        if error.msg.startswith("Unterminated") or (is_at_end and error.msg != "Extra data"):
            raise truncated(f"the JSON breaks off at line {error.lineno}") from None
        raise corrupt(f"not valid JSON at line {error.lineno}: {error.msg}") from None
    except RecursionError:
        raise DamageError("unreadable", "the JSON exceeds the limit on nesting") from None
    except ValueError:
        raise corrupt("the JSON holds a number with thousands of digits") from None


def base_name(path: str) -> str:
    """The last part of a path that was written on any system."""
    return path.rstrip("/\\").rpartition("/")[2].rpartition("\\")[2]


def as_name(value: object) -> str | None:
    """The last part of a path from untrusted content, if a file could have that name."""
    if not isinstance(value, str) or re.search("[\ud800-\udc7f\udd00-\udfff]", value):
        return None
    return base_name(value) or None


def escape_non_utf8(text: str) -> str:
    """Spell out undecodable bytes and lone surrogates, which no catalog can store."""
    if text.isascii():
        return text
    text = re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", text)
    return text.encode("utf-8", "backslashreplace").decode()


def as_count(value: object) -> int | None:
    """A step or a size from untrusted content, if it is one and fits the catalog's columns."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 1 << 63 else None


def as_number(value: object) -> float | None:
    if type(value) is float:
        return value
    return float(value) if type(value) is int and abs(value) < 1 << 63 else None


def as_dict(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
