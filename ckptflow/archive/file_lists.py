"""Sets aside the files of versions that were read from their manifests."""

import zlib
from collections.abc import Callable
from functools import lru_cache

import msgspec

from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.shelved import Shelved
from ckptflow.model.versions import Version
from ckptflow.stores.spilling import set_aside

_Lists = tuple[tuple[FileEntry, ...], tuple[str, ...]]


@lru_cache(maxsize=8)
def _unpacked(fetch: Callable[[], bytes]) -> _Lists:
    return msgspec.msgpack.decode(zlib.decompress(fetch()), type=_Lists)


def with_files_set_aside(row: Version) -> Version:
    try:
        fetch = set_aside(
            zlib.compress(msgspec.msgpack.encode((row.checkpoint.files, row.digests)), 1)
        )
    except UnicodeEncodeError:  # a name that is not UTF-8
        return row
    files = Shelved(lambda: _unpacked(fetch)[0], len(row.checkpoint.files), row.size)
    digests = Shelved(lambda: _unpacked(fetch)[1], len(row.digests))
    return row._replace(
        checkpoint=row.checkpoint._replace(files=files.as_tuple()), digests=digests.as_tuple()
    )
