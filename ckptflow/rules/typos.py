"""Which runs a new run's name may be a slip for. The names of a sweep differ on purpose."""

import re
from collections.abc import Collection
from itertools import takewhile

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_WORD = re.compile(r"[^\W\d_]+")


def likely_meant(name: str, known: Collection[str]) -> list[str]:
    if name in known:
        return [name]
    return sorted(each for each in known if each.endswith(f"/{name}") or _is_a_typo(name, each))


def _is_a_typo(one: str, other: str) -> bool:
    """The numbers are the same, and the rest differs only in case, separators or by one slip."""
    if [*map(float, _NUMBER.findall(one))] != [*map(float, _NUMBER.findall(other))]:
        return False
    ours, theirs = _WORD.findall(one.casefold()), _WORD.findall(other.casefold())
    if "".join(ours) == "".join(theirs):
        return True
    if len(ours) != len(theirs):
        return False
    differing = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b]
    return len(differing) == 1 and _is_a_slip(*sorted(differing[0], key=len))


def _is_a_slip(short: str, long: str) -> bool:
    """Variants go by short words, or by a letter at one end: mha, mqa; relu, gelu; adam, adamw."""
    at = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(short, long, strict=False))))
    if len(long) > 2 and short[at:] == long[at : at + 2][::-1] + long[at + 2 :]:
        return True
    is_inside = len(long) > 3 and 0 < at < len(long) - 1
    if len(short) == len(long):
        return is_inside and short[at + 1 :] == long[at + 1 :]
    return (is_inside or len(long) > 6) and short[at:] == long[at + 1 :]
