"""Which buckets this command's credentials have opened, in any of the processes that it forked.

Each of them asks the credential service anew, and by itself cannot tell an outage from a machine
that has no credentials.
"""

import hashlib
import mmap
import os

_CHOOSING = ("AWS_", "AZURE_", "GOOGLE_")  # the variables that choose credentials
_SLOTS, _WIDTH = 256, 8
_marks = mmap.mmap(-1, _SLOTS * _WIDTH)  # shared with the processes that are forked from here on


def _mark_of(bucket: str) -> tuple[slice, bytes]:
    variables = sorted(each for each in os.environ.items() if each[0].startswith(_CHOOSING))
    mark = hashlib.blake2b(ascii((bucket, variables)).encode(), digest_size=_WIDTH).digest()
    return slice(mark[0] * _WIDTH, (mark[0] + 1) * _WIDTH), mark


def note_opened(bucket: str) -> None:
    slot, mark = _mark_of(bucket)
    _marks[slot] = mark


def was_opened(bucket: str) -> bool:
    slot, mark = _mark_of(bucket)
    return _marks[slot] == mark
