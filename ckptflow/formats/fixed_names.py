"""Names without a step, under which a trainer keeps its newest save."""

import posixpath
import re

from ckptflow.formats.common.names import word_set, words_of

_NEWEST = word_set("last latest current newest recent")
_PLAIN = word_set("checkpoint ckpt snapshot model state train training resume")
_DIGIT, _NO_STEP = re.compile(r"\d"), re.compile(r"-v\d+|rank[-_]?\d+")


def says_newest(name: str) -> bool:
    """As `last.ckpt`, `checkpoint_last.pt` and `current` do."""
    return is_fixed_name(name) and bool(_words_in(name) & _NEWEST)


def is_fixed_name(name: str) -> bool:
    """Those too that only may be one, such as `snapshot.pt`."""
    if _DIGIT.search(_stem(name)):
        return False
    words = _words_in(name)
    return bool(words & _NEWEST or (words and words <= _PLAIN)) and "best" not in words


def is_named_for(fixed: str, numbered: str) -> bool:
    """`last_critic.pt` is for `critic_200.pt`, and not for `actor_200.pt`."""
    is_beside = posixpath.dirname(fixed) == posixpath.dirname(numbered)
    return is_beside and _words_in(fixed) - _NEWEST - _PLAIN <= _words_in(numbered)


def _stem(name: str) -> str:
    return _NO_STEP.sub("", name.rpartition("/")[2].partition(".")[0])


def _words_in(name: str) -> set[str]:
    return words_of(_stem(name))
