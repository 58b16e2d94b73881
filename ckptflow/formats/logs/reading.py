"""Tells a file of metrics by its content, and reads it as a stream."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import BinaryIO

from ckptflow.formats.common.damage import LimitError, corrupt
from ckptflow.formats.logs.events import EventFolder, is_event_file
from ckptflow.formats.logs.records import MAX_DOCUMENT, is_data, read_records
from ckptflow.formats.logs.tables import read_table
from ckptflow.model.logs import Entry, Omissions

_BUFFER = 4096  # bytes. A shorter file was not cut by a buffer that ran full.
_NO_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook or another archive. Save the sheet as CSV",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it",
    (b"PAR1", b"SQLite", b"\x80", b":W&B"): "is neither CSV, JSON nor an event file. Export it",
}


def read_log(
    file: BinaryIO,
    name: str,
    folder: EventFolder,
    omissions: Omissions,
    *,
    needs_key: bool = True,
    may_grow: bool = False,
) -> Iterator[Entry]:
    """Raises a `DamageError`. Without `needs_key`, rows need not say which save they are about."""
    head = file.read(16)
    may_grow = may_grow and file.seek(0, io.SEEK_END) >= _BUFFER
    file.seek(0)
    if is_event_file(head) or "tfevents" in name:
        return folder.read(file, name)
    if cause := next((cause for marks, cause in _NO_TEXT.items() if head.startswith(marks)), None):
        raise corrupt(cause)
    # A spreadsheet's notes may be in any code page, and take nothing from its numbers.
    lines = _lines(io.TextIOWrapper(file, json.detect_encoding(head), "replace"))
    top = list(islice(lines, 10))
    first, lines = next(filter(is_data, top), "").strip(), chain(top, lines)
    if re.match(r"\{|\[\s*(\{|$)", first):
        return read_records(lines, name, omissions, needs_key=needs_key)
    return read_table(lines, name, omissions, needs_key=needs_key, may_grow=may_grow)


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    while line := text.readline(MAX_DOCUMENT):
        if len(line) == MAX_DOCUMENT:
            raise LimitError("a line", MAX_DOCUMENT)
        yield line
