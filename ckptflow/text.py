"""Durations and sizes as people write them, and text from disks: read, and made safe to print."""

import io
import json
import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime

# Months and years are long ones, so that a rule rather keeps a day too much.
_SECONDS = {
    r"ms|milliseconds?": 0.001,
    r"s|secs?|seconds?": 1,
    r"m|mins?|minutes?": 60,
    r"h|hrs?|hours?": 3600,
    r"d|days?": 86400,
    r"w|wks?|weeks?": 7 * 86400,
    r"mos?|months?": 31 * 86400,
    r"y|yrs?|years?": 366 * 86400,
}
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_GROUPED = r"(?<![\d.,])[1-9]\d{0,2}(?:[,_'\s]\d{3})+(?!\d)"


def _plain(value: object) -> str:
    """Without the separators of thousands, and with a point for a decimal comma."""
    text = re.sub(_GROUPED, lambda number: re.sub(r"\D", "", number[0]), str(value).strip())
    return re.sub(r"(?<=\d),(?=\d\d?(?!\d))", ".", text)


def _require_clear(value: object, example: str) -> None:
    """What decides on deleting must have one reading."""
    text = _plain(value)
    if re.fullmatch(_NUMBER, text) and float(text):
        raise ValueError(f"{value!r} needs a unit; write it like {example}")
    if point := re.search(r"(?<![\d.])([1-9]\d{0,2})\.(\d{3})(?!\d)", text):
        low, high = f"{float(point[0]):g}", point[1] + point[2]
        raise ValueError(f"{value!r} may mean {low} or {high}; write it like {example}")


def parse_duration(value: object) -> float:
    """Seconds from a number or from text such as "90s", "1h30m" or "2 days"."""
    text = _plain(value).lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    part = rf"{_NUMBER}\s*({'|'.join(_SECONDS)})(?![a-z])[\s,]*"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError(f"{value!r} is not a duration; write it like 90s, 10m, 1h30m or 7d")
    return sum(
        float(number) * seconds
        for number, unit in re.findall(part, text)
        for spellings, seconds in _SECONDS.items()
        if re.fullmatch(spellings, unit)
    )


def parse_period(value: object) -> float:
    """A duration for which something is kept."""
    _require_clear(value, "30d, 12h or 90min")
    # To restic, `1y6m` is a year and a half.
    month_or_minute = r"[^hH]*\d\s*M(?![A-Za-z])|(?i:\d+\s*y[^h]*\dm(?![a-z])|.*\dm[\d\s]+[wdh])"
    if re.match(month_or_minute, str(value)):
        raise ValueError(f"{value!r} may mean months or minutes; write mo or min")
    return parse_duration(value)


def parse_whole(value: object) -> int:
    """A count or a step, also from text such as "10,000", "10k" or "1e4"."""
    text = _plain(value).lower()
    if re.fullmatch(r"[-+]?\d{1,30}", text):
        return int(text)
    if scaled := re.fullmatch(r"(\d{1,18})(?:\.(\d{1,2}))?\s*(?:([km])|e\+?(\d\d?))", text):
        whole, places, prefix, power = scaled.groups("")
        zeros = int(power or {"k": 3, "m": 6}[prefix]) - len(places)
        if zeros >= 0:
            return int(whole + places + "0" * zeros)
    raise ValueError(f"{value!r} is not a whole number; write it like 3, 10000 or 10k")


def _bytes(text: str) -> float | None:
    if not (match := re.fullmatch(rf"(?i){_NUMBER}\s*(?:([kmgtp])(i?))?(?:b|bytes?)?", text)):
        return None
    power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
    return float(match[1]) * math.pow(1024 if match[3] else 1000, power)


def parse_size(value: object) -> float:
    """Bytes from text such as "500GB", "500 gb" or "1.5TiB"."""
    _require_clear(value, "500GB or 1.5TiB")
    if (size := _bytes(_plain(value))) is None:
        raise ValueError(f"{value!r} is not a size in bytes; write it like 500GB or 1.5TiB")
    return size


def parse_rate(value: object) -> float:
    """Bytes a second from a number or from text such as "200MB/s" or "1GiB"."""
    text = _plain(value).removesuffix("/s")
    if text.endswith("b") or not (rate := _bytes(text)):  # of a link, that means bits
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
