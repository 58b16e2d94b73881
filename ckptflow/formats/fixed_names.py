"""Names without a step, under which a trainer keeps its newest save."""

import posixpath
import re

from ckptflow.formats.common.names import word_set, words_of

_NEWEST = word_set("last latest current newest recent")
_PLAIN = word_set("checkpoint ckpt snapshot model state train training resume")


def says_newest(name: str) -> bool:
    """As `last.ckpt`, `checkpoint_last.pt` and `current` do."""
    may_say_so = any(word in name.lower() for word in _NEWEST)  # spares a long run the rest
    return may_say_so and is_fixed_name(name) and bool(_words_in(name) & _NEWEST)


def is_fixed_name(name: str) -> bool:
    """Those too that only may be one, such as `snapshot.pt`."""
    words = _words_in(name)
    is_plain = words & _NEWEST or (words and words <= _PLAIN)
    return bool(is_plain) and "best" not in words and not re.search(r"\d", _stem(name))


def is_named_for(fixed: str, numbered: str) -> bool:
    """`last_critic.pt` is for `critic_200.pt`, and not for `actor_200.pt`."""
    is_beside = posixpath.dirname(fixed) == posixpath.dirname(numbered)
    return is_beside and _words_in(fixed) - _NEWEST - _PLAIN <= _words_in(numbered)


def _stem(name: str) -> str:
    return re.sub(r"-v\d+|rank[-_]?\d+", "", posixpath.basename(name).partition(".")[0])


def _words_in(name: str) -> set[str]:
    return words_of(_stem(name))
