"""TensorFlow's `checkpoint` file: a CheckpointState message in protobuf's text format."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from ckptflow.formats.common.damage import MAX_FREE_FORM_STATE_BYTES, LimitError, corrupt
from ckptflow.formats.common.decoding import LFS_CAUSE, escape_non_utf8, is_lfs_pointer
from ckptflow.text import decode_text

STATE_FILE = "checkpoint"
_LATEST = "model_checkpoint_path"
_PATHS = "all_model_checkpoint_paths"
_TIMESTAMPS = "all_model_checkpoint_timestamps"
_PRESERVED = "last_preserved_timestamp"
_STRING = r'"([^"\\\n]*+(?:\\(?:[\\"\']|[0-3][0-7]{2})[^"\\\n]*+)*+)"'
_DOUBLE = r"((?:0|[1-9][0-9]{0,17})(?:\.[0-9]{1,20})?)"
_MAX_LINE_CHARS = 1 << 20
_LAST_PLAUSIBLE_TIME = 32_503_680_000  # the year 3000


class State(NamedTuple):
    """The fields as they were written: `timestamps` need not pair up with `paths`."""

    latest: str
    paths: list[str]
    timestamps: list[float]
    last_preserved: float | None

    def timestamp_fault(self) -> str | None:
        """Why the timestamps cannot be used, if so. They pair with the paths by position alone."""
        times = self.timestamps
        if times and len(times) != len(self.paths):
            return f"{len(times):,} timestamps do not pair up with {len(self.paths):,} paths"
        if not all(0 <= time < _LAST_PLAUSIBLE_TIME for time in times):
            return "a timestamp is not a time in seconds since 1970"
        return None


def parse_state(data: bytes) -> State:
    """Raises DamageError, with the line and the cause, if TensorFlow would refuse it too."""
    if is_lfs_pointer(data):
        raise corrupt(f"line 1: {LFS_CAUSE}")
    # A comment in a legacy encoding does no harm; a path in one is caught below.
    text = decode_text(data, "replace")
    state = parse_canonical(text) or parse_free_form(text)
    if "\ufffd" in text and any("\ufffd" in name for name in (state.latest, *state.paths)):
        line = len(re.split(r"(?m)^[^#\n]*\ufffd", text, maxsplit=1)[0].split("\n"))
        raise corrupt(f"line {line}: not valid UTF-8; save the file as UTF-8")
    return state


def parse_canonical(text: str) -> State | None:
    """Read a field a line, as TensorFlow writes it, at the speed of `re`; None for all else."""
    text = f"\n{text}" if text.endswith("\n") else f"\n{text}\n"
    latest, paths, timestamps, preserved = (
        re.findall(rf"\n{field}: {value}(?=\n)", text) if field in text else []
        for field, value in (
            (_LATEST, _STRING),
            (_PATHS, _STRING),
            (_TIMESTAMPS, _DOUBLE),
            (_PRESERVED, _DOUBLE),
        )
    )
    unmatched = text.count("\n") - 1 - sum(map(len, (latest, paths, timestamps, preserved)))
    if unmatched and unmatched != len(re.findall(r"\n *+(?:#[^\n]*+)?(?=\n)", text)):
        return None
    if len(latest) > 1 or len(preserved) > 1:
        return None
    if "\\" in text:
        try:
            latest, paths = ([_unescape(name) for name in names] for names in (latest, paths))
        except UnicodeDecodeError:
            return None
    return State(
        latest[0] if latest else "",
        paths,
        list(map(float, timestamps)),
        (float(preserved[0]) or None) if preserved else None,
    )


def _unescape(text: str) -> str:
    return text.encode().decode("unicode_escape").encode("latin-1").decode()


def parse_free_form(text: str) -> State:
    from google.protobuf import text_format

    if len(text) > MAX_FREE_FORM_STATE_BYTES:
        raise LimitError("not in TensorFlow's own layout, so its size", MAX_FREE_FORM_STATE_BYTES)
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > _MAX_LINE_CHARS:
            raise LimitError(f"line {number}", _MAX_LINE_CHARS, "characters")
    message = _message_class()()
    try:
        # Merge is what TensorFlow calls: a repeated model_checkpoint_path overrides the first.
        text_format.MergeLines(lines, message)
    except text_format.ParseError as error:
        number = error.GetLine() or 1
        line = lines[min(number, len(lines)) - 1]
        raise corrupt(f"line {number}: {_explain(line, str(error))}") from None
    except (ValueError, DeprecationWarning) as error:
        raise corrupt(f"not valid protobuf text ({error})") from None
    return State(
        getattr(message, _LATEST),
        list(getattr(message, _PATHS)),
        list(getattr(message, _TIMESTAMPS)),
        getattr(message, _PRESERVED) or None,
    )


def _explain(line: str, refusal: str) -> str:
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        return "a merge conflict marker; resolve the conflict"
    if unknown := re.search(r'has no field named "(.*)"', refusal):
        fields = ", ".join((_LATEST, _PATHS, _TIMESTAMPS, _PRESERVED))
        return f"unknown field {unknown[1][:80]!r}; the fields are {fields}"
    cause = re.sub(r"(?s)^\d+:\d+ : (?:'.*?': )?", "", refusal)[:200]
    remedy = "; a backslash in a path must be doubled" if "escape" in cause else ""
    return escape_non_utf8(f"{cause.rstrip('.')} in {line.strip()[:120]!r}{remedy}")


@cache
def _message_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="checkpoint_state.proto", syntax="proto3")
    message = file.message_type.add(name="CheckpointState")
    for number, name in enumerate((_LATEST, _PATHS, _TIMESTAMPS, _PRESERVED), 1):
        message.field.add(
            name=name,
            number=number,
            type=field.TYPE_STRING if "path" in name else field.TYPE_DOUBLE,
            label=field.LABEL_REPEATED if name.startswith("all_") else field.LABEL_OPTIONAL,
        )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("CheckpointState"))


def render_state(latest: str, entries: Sequence[tuple[str, float | None]]) -> bytes:
    """A state file for these paths and times. One unknown time leaves out all, as they pair up."""
    lines = [f"{_LATEST}: {_quote(latest)}"]
    lines += [f"{_PATHS}: {_quote(path)}" for path, _ in entries]
    times = [float(time) for _, time in entries if time is not None]
    if times and len(times) == len(entries):
        lines += [f"{_TIMESTAMPS}: {time!r}" for time in times]
        # A CheckpointManager stops tracking the entries that are not newer than this.
        lines.append(f"{_PRESERVED}: {min(times) - 1!r}")
    return "".join(f"{line}\n" for line in lines).encode()


def _quote(path: str) -> str:
    escaped = re.sub(
        rb"[^ !#-\[\]-~]",
        lambda byte: b"\\%03o" % byte[0][0],
        path.encode(errors="surrogateescape"),
    )
    return f'"{escaped.decode()}"'


def looks_like_state(head: str, *, anywhere: bool) -> bool:
    """Whether the first line with content, or with `anywhere` any line, holds one of the fields."""
    field = rf"(?:all_)?model_checkpoint_(?:path|timestamp)s?[ \t]*:|{_PRESERVED}[ \t]*:"
    if anywhere:
        return bool(re.search(rf"(?m)^[ \t]*+(?:{field})", head))
    return bool(re.match(rf"(?:\s++|#[^\n]*+|<<<<<<<[^\n]*+)*+(?:{field})", head))
