"""What a file's first bytes say, whatever its name."""

import re

from ckptflow.formats.common.decoding import is_lfs_pointer
from ckptflow.text import decode_text

HEAD_BYTES = 512
TEXT_MODELS = (b'{"learner"', b"tree\nversion=")  # XGBoost's and LightGBM's
_MIN_TEXT_BYTES = 4  # anything shorter may as well be the stump of a model
_TEXT_BYTES = bytes([9, 10, 12, 13, 27, *range(32, 127), *range(128, 256)])
# Protocols 0 and 1 have no header. They begin with a container or a class, and number it.
_PICKLE = re.compile(rb"\x80[\2-\5]|\(*(?:\([dl]|[}\]]|c[\w.]+\n[\w.]+\n)(?:p[01]\n|q[\0\1])")


def is_text(head: bytes) -> bool:
    """A Git LFS pointer is none: it stands for a model."""
    if len(head) < _MIN_TEXT_BYTES or head.translate(None, _TEXT_BYTES) or is_lfs_pointer(head):
        return False
    if is_pickle(head):
        return False
    return "\ufffd" not in head.decode(errors="replace")[:-1]  # the last letter may be cut


def is_any_text(head: bytes) -> bool:
    """In any encoding. An array can pass for UTF-16, but hardly for one that is mostly ASCII."""
    text = decode_text(head, "replace")
    is_likely = b"\0" not in head or 2 * len(text.encode("ascii", "ignore")) > len(text)
    return is_likely and not re.search(r"[\x00-\x06\x10-\x1a\x1c-\x1f]", text)


def is_pickle(head: bytes) -> bool:
    return bool(_PICKLE.match(head))
