"""JSON lines, and a JSON document that holds such records. Nested keys are joined with slashes."""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

from ckptflow.formats.common.damage import MIB, LimitError, corrupt
from ckptflow.formats.logs.columns import Columns
from ckptflow.model.logs import Entry, Omissions

MAX_DOCUMENT = 64 * MIB
_NO_RECORD = "the line is no whole JSON object"


def is_data(line: str) -> bool:
    """Rather than empty, a comment, or the fence of a block that was pasted."""
    return not (line.isspace() or line.startswith(("#", "//", "```")))


def read_records(
    lines: Iterator[str], name: str, omissions: Omissions, *, needs_key: bool
) -> Iterator[Entry]:
    @lru_cache(maxsize=256)
    def columns_of(keys: tuple[str, ...]) -> Columns:
        return Columns(keys, name, "json", omissions)

    try:
        for line, value in _values(lines, name, omissions):
            for cells in _records(value, needs_key):
                if entry := columns_of(tuple(cells)).entry([*cells.values()], line):
                    yield entry
    except RecursionError:
        raise corrupt("is nested too deeply") from None


def _values(lines: Iterator[str], name: str, omissions: Omissions) -> Iterator[tuple[int, object]]:
    numbered = ((at, line) for at, line in enumerate(lines, 1) if is_data(line))
    head = [each for _, each in zip(range(2), numbered, strict=False)]
    if len(head) > 1 and not _is_whole(head[0][1]) and _goes_on(head[0][1]):
        yield head[0][0], _document(chain(head, numbered))
        return
    for at, line in chain(head, numbered):
        try:
            yield at, json.loads(line)
        except ValueError:
            omissions.add(_NO_RECORD, row=f"{name}:{at}")


def _is_whole(line: str) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _goes_on(line: str) -> bool:
    return line.rstrip().endswith(("{", "[", ","))


def _document(lines: Iterator[tuple[int, str]]) -> object:
    parts, size = [], 0
    for _, line in lines:
        parts.append(line)
        if (size := size + len(line)) > MAX_DOCUMENT:
            raise LimitError("a JSON document, unlike JSON lines,", MAX_DOCUMENT)
    try:
        return json.loads("".join(parts))
    except ValueError as error:
        raise corrupt(f"is no valid JSON: {error}") from None


def _records(value: object, needs_key: bool) -> Iterator[dict[str, str]]:
    if isinstance(value, list):
        yield from (dict(_flat(each)) for each in value if isinstance(each, dict))
    elif isinstance(value, dict):
        if isinstance(history := value.get("log_history"), list):  # the Trainer's state
            yield from _records(history, needs_key)
        elif needs_key and all(key[-1:].isdigit() and type(v) is dict for key, v in value.items()):
            yield from ({"checkpoint": key, **dict(_flat(each))} for key, each in value.items())
        else:
            yield dict(_flat(value))


def _flat(record: dict[str, object], path: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            # A key that only holds the values is no part of their names.
            is_wrapper = not path and key in ("metrics", "scores", "results", "values")
            yield from _flat(value, "" if is_wrapper else f"{path}{key}/")
        elif value is not None and not isinstance(value, bool):
            yield path + key, "[...]" if isinstance(value, list) else str(value)
