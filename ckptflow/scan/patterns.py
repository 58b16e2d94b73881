"""The user's own checkpoint names, such as `snap_{step}.bin`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ckptflow.formats.common.names import Name

_FIELDS = ("step", "epoch", "rank")
_MAX_WILDCARDS = 4  # each multiplies the time that a name which nearly matches can take


class Pattern(NamedTuple):
    text: str
    regex: re.Pattern[str]

    def parse(self, name: str) -> Name | None:
        found = self.regex.fullmatch(name)
        if not found:
            return None
        numbers = {field: int(digits) for field, digits in found.groupdict().items()}
        epoch, rank = numbers.get("epoch"), numbers.get("rank")
        return Name(
            series=re.sub(r"\{rank[^}]*\}", str(rank), self.text),
            step=numbers.get("step", epoch),
            step_kind="step" if "step" in numbers else "unknown" if epoch is None else "epoch",
            epoch=None if epoch is None else float(epoch),
            rank=rank,
            family=None if rank is None else self.text,
        )


def first_match(patterns: Iterable[Pattern], name: str) -> Name | None:
    return next(filter(None, (pattern.parse(name) for pattern in patterns)), None)


def compile_pattern(text: str) -> Pattern:
    """A pattern matches the whole name of one file or folder. Raises ValueError for a bad one."""

    def refuse(cause: str) -> ValueError:
        return ValueError(f"pattern {text!r}: {cause}")

    if "/" in text:
        raise refuse("it must match one file's or folder's name, so it cannot hold a slash")
    if not text.strip("*"):
        raise refuse("it needs some text or a field, as in 'snap_{step}.bin'")
    if text.count("*") > _MAX_WILDCARDS:
        raise refuse(f"it may hold at most {_MAX_WILDCARDS} wildcards")
    if "}{" in text:
        raise refuse("two fields need some text between them")
    regex = ""
    for index, part in enumerate(re.split(r"(\{[^{}]*\}|\*)", text)):
        if index % 2 == 0:
            if "{" in part or "}" in part:
                raise refuse("a brace is not closed or not opened")
            regex += re.escape(part)
        elif part == "*":
            regex += ".*?"
        else:
            field = part[1:-1].partition(":")[0]  # `{epoch:04d}` is how the script spells it
            if field not in _FIELDS:
                raise refuse(f"unknown field {part}; use {{step}}, {{epoch}}, {{rank}} or *")
            if f"(?P<{field}>" in regex:
                raise refuse(f"{{{field}}} may appear only once")
            digits = 6 if field == "rank" else 18
            regex += f"(?P<{field}>[0-9]{{1,{digits}}})"
    return Pattern(text, re.compile(regex, re.DOTALL))
