"""Durations and sizes as people write them, and text from disks: read, and made safe to print."""

import io
import json
import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


def parse_duration(value: object) -> float:
    """Seconds from a number or from text such as "90s", "10m" or "1h30m"."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    part = rf"{_NUMBER}\s*(ms|min|[smhdw])\s*"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError(f"{value!r} is not a duration; write it like 90s, 10m, 1h30m or 7d")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))


def _bytes(text: str) -> float | None:
    if not (match := re.fullmatch(rf"{_NUMBER}\s*(?:([kKmMgGtTpP])(i?))?B?", text.strip())):
        return None
    power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
    return float(match[1]) * math.pow(1024 if match[3] else 1000, power)


def parse_size(value: object) -> float:
    """Bytes from a number or from text such as "500GB" or "1.5TiB"."""
    if (size := _bytes(str(value))) is None:
        raise ValueError(f"{value!r} is not a size in bytes; write it like 500GB or 1.5TiB")
    return size


def parse_rate(value: object) -> float:
    """Bytes a second from a number or from text such as "200MB/s" or "1GiB"."""
    if not (rate := _bytes(str(value).strip().removesuffix("/s"))):
        raise ValueError(f"{value!r} is not a rate in bytes a second; write it like 200MB/s")
    return rate


def parse_share(value: object) -> float:
    """A fraction of one from text such as "1%"."""
    match = re.fullmatch(rf"{_NUMBER}\s*%", str(value).strip())
    if not match or not 0 < float(match[1]) <= 100:
        raise ValueError(f"{value!r} is not a share above 0% and up to 100%; write it like 1%")
    return float(match[1]) / 100


def human_duration(seconds: float) -> str:
    for limit, size, unit in ((90, 1, "s"), (5400, 60, "min")):
        if abs(seconds) < limit:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds / 3600:.1f} h" if abs(seconds) < 259200 else f"{seconds / 86400:.1f} days"


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} PB"


def human_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def figure(value: float | None) -> str:
    """A metric's value."""
    if value is None:
        return "-"
    if math.isfinite(value):
        return f"{value:.5g}"
    return "NaN" if math.isnan(value) else "-" * bool(value < 0) + "\N{INFINITY}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def some(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def abridged(text: str, limit: int = 600) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark, as lines that end in LF."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or _is_spelling(text, index) else _spelled(char)
        for index, char in enumerate(text)
    )


def _spelled(char: str) -> str:
    """Python holds a name's byte that is not UTF-8 as a surrogate."""
    return f"\\x{ord(char) & 0xFF:02x}" if "\udc80" <= char <= "\udcff" else ascii(char)[1:-1]


def without_controls(text: str) -> str:
    """For data: of all that `printable` spells out, only what steers a terminal."""
    return _CONTROLS.sub(lambda char: _spelled(char[0]), text)


def _is_spelling(text: str, index: int) -> bool:
    """Japanese has a space of its own, and Persian and Indic words need their joiners."""
    if text[index] in "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}":
        beside = text[max(index - 1, 0) : index + 2]
        return any(char.isprintable() and not char.isascii() for char in beside)
    return text[index] == "\N{IDEOGRAPHIC SPACE}"


def is_printable(text: str) -> bool:
    return printable(text) == text


def run_name(name: str) -> str:
    """A run's name is text that can be typed. A folder's byte that is not UTF-8 becomes `\\xe9`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def said_of(name: str | None, message: str) -> str:
    """The message with the name of its subject before it, unless it begins with that."""
    is_said = not name or message.startswith((f"{name} ", f"{name}: "))
    return message if is_said else f"{name}: {message}"


def near_names(name: str, known: Iterable[str], label: str = "Known") -> str:
    """A sentence that helps with a name that was not found."""
    import difflib

    names = sorted(known)
    near = [other for other in names if name.lower() in other.lower()]
    near += [other for other in difflib.get_close_matches(name, names) if other not in near]
    if near:
        return f"Did you mean {some(near, 5)}?"
    return f"{label}: {some(names)}." if names else "There is none yet."
