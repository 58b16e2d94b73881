"""Text from users' disks as HTML: escaped, and kept from reordering the words around it.

Only elements isolate it. Unicode's isolating characters would be copied along with a name.
"""

import re
from unicodedata import bidirectional

from markupsafe import Markup, escape

from ckptflow.text import printable

_SHELL_WORD = re.compile(r"""((?:'[^']*'|"[^"]*"|\S)+)""")


def _runs_leftward(text: str) -> bool:
    return not text.isascii() and any(bidirectional(char) in ("R", "AL", "AN") for char in text)


def name(text: str) -> Markup:
    """A whole name or path."""
    return Markup("<bdi>{}</bdi>").format(printable(text))


def sentence(text: str) -> Markup:
    """Words that may hold names. Right-to-left words with only spaces between are one name."""
    text = printable(text)
    if not _runs_leftward(text):
        return escape(text)
    pieces: list[str] = []
    is_open = False
    for word in re.split(r"( +)", text):
        core = word.lstrip("(").rstrip(".,:;)")
        if _runs_leftward(core):
            before, _, after = word.partition(core)
            if is_open and not before:
                core = pieces.pop(-2) + pieces.pop() + core
            pieces += filter(None, (before, core, after))
            is_open = not after
        elif word:
            pieces.append(word)
            is_open = is_open and word.isspace()
    return Markup().join(name(each) if _runs_leftward(each) else each for each in pieces)


def command(text: str) -> Markup:
    """Each argument stays in its place, and one click selects them all."""
    words = _SHELL_WORD.split(printable(text))
    inner = Markup().join(map(_argument, words))
    return Markup('<code class="command">{}</code>').format(inner)


def _argument(word: str) -> Markup:
    if _runs_leftward(word):
        return name(word)
    # A line that ended within a flag would read as two.
    return Markup("<span>{}</span>").format(word) if word.startswith("--") else escape(word)


def with_code(advice: str) -> Markup:
    """What stands between backticks is a command."""
    parts = re.split("`(.+?)`", advice)
    return Markup().join((command if i % 2 else sentence)(part) for i, part in enumerate(parts))


def shown(value: object) -> object:
    """What the templates do with every value."""
    is_plain_text = isinstance(value, str) and not isinstance(value, Markup)
    return sentence(str(value)) if is_plain_text else value
