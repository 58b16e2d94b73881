"""The paths that a .gitattributes file puts under Git LFS, also when pasted as Markdown."""

import re

from ckptflow.text import decode_text

LISTING_FILE = ".gitattributes"
_MAX_PATH_CHARS = 4096
_QUOTED = r'"((?:[^"\\]|\\.)*+)"'
_ESCAPES = {b"n": b"\n", b"t": b"\t", b"r": b"\r"}


def parse_listing(data: bytes) -> list[str]:
    """The literal paths, in their order. Globs name no file, so they are left out."""
    paths: dict[str, None] = {}
    for line in decode_text(data, "replace").split("\n"):
        if "filter" not in line or len(line) > 2 * _MAX_PATH_CHARS:
            continue
        pattern, attributes = _split(_unwrap(line))
        path = _literal(pattern)
        filters = [word for word in attributes if re.fullmatch(r"[-!]filter|filter=.*", word)]
        if path and filters:
            if filters[-1] == "filter=lfs":
                paths[path] = None
            else:
                paths.pop(path, None)  # as in git, a later line overrides
    return list(paths)


def looks_like_listing(head: str, *, anywhere: bool) -> bool:
    """Whether any line, or unless `anywhere` most lines, put something under LFS."""
    lines = [line for line in head.split("\n") if re.match(r"[\s|:`-]*+[^#]", line)]
    tracked = sum("filter=lfs" in line for line in lines)
    return tracked > 0 if anywhere else 2 * tracked > len(lines)


def _unwrap(line: str) -> str:
    """The line without the table around it, be that Markdown's or a spreadsheet's."""
    line = line.replace("\xa0", " ").strip()
    if cell := re.search(r'(?:^|[|,;\t])"([^"]*\sfilter=[^"]*)"', line):
        return cell[1].strip()
    if line.startswith("|") or line.endswith("|"):
        cells = [cell.strip().strip("`") for cell in line.split("|")]
        # A table may have a column of line numbers, and the attributes in a cell of their own.
        line = " ".join(cell for cell in cells if cell and not cell.isdecimal())
        return line.replace("\\_", "_")
    return line.strip("`,; \t")


def _split(line: str) -> tuple[str, list[str]]:
    if quoted := re.match(_QUOTED, line):
        raw = re.sub(rb"\\([0-3][0-7]{2}|.)", _unescape, quoted[1].encode())
        return raw.decode(errors="surrogateescape"), line[quoted.end() :].split()
    pattern, *attributes = re.split(r"(?<!\\)[ \t]+", line)
    if pattern.startswith(("#", "!", "[attr]", "filter=")):
        return "", []
    return pattern, attributes


def _unescape(escape: re.Match[bytes]) -> bytes:
    code = escape[1]
    return bytes([int(code, 8)]) if len(code) == 3 else _ESCAPES.get(code, code)


def _literal(pattern: str) -> str | None:
    pattern = pattern.replace("[[:space:]]", " ")
    if re.search(r"[*?\[]", re.sub(r"\\.", "", pattern)) or pattern.endswith("/"):
        return None
    # Before a letter or a digit a backslash escapes nothing: it was typed on Windows.
    path = re.sub(
        r"\\(.)", lambda m: f"/{m[1]}" if m[1].isalnum() or m[1] in "_." else m[1], pattern
    )
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in path or len(path) > _MAX_PATH_CHARS:
        return None
    return "/".join(parts)
