"""What a file's first bytes say, whatever its name."""

from ckptflow.formats.common.decoding import is_lfs_pointer

HEAD_BYTES = 512
_MIN_TEXT_BYTES = 4  # anything shorter may as well be the stump of a model
_TEXT_BYTES = bytes([9, 10, 12, 13, 27, *range(32, 127), *range(128, 256)])


def is_text(head: bytes) -> bool:
    """A Git LFS pointer is none: it stands for a model."""
    if len(head) < _MIN_TEXT_BYTES or head.translate(None, _TEXT_BYTES) or is_lfs_pointer(head):
        return False
    return "\ufffd" not in head.decode(errors="replace")[:-1]  # the last letter may be cut


def is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")
