"""Parquet holds only UTF-8, so another byte of a path is spelled out, as `\\xe9`."""

import re
from typing import Any

from ckptflow.formats.common.decoding import escape_non_utf8

PATH_COLUMNS = frozenset(
    {"name", "series", "family", "best", "written_last", "path", "run_path", "source_path"}
    | {"archive_uri", "parent_name"}
)
_CODE = r"x(5c|[89a-f][0-9a-f])"


def spelled(paths: list[Any]) -> list[Any]:
    """A backslash that would pass for the start of such a byte is spelled out too."""
    joined = "".join(filter(None, paths))
    if joined.isascii() and "\\" not in joined:
        return paths
    return [path and escape_non_utf8(re.sub(rf"\\(?={_CODE})", r"\\x5c", path)) for path in paths]


def exact(paths: list[Any]) -> list[Any]:
    if "\\" not in "".join(filter(None, paths)):
        return paths
    return [path and re.sub(rf"\\{_CODE}", _byte, path) for path in paths]


def _byte(code: re.Match[str]) -> str:
    return bytes.fromhex(code[1]).decode(errors="surrogateescape")
