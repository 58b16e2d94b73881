"""The note of a run's failed upload. It needs no lock, since the store may be what failed.

It lies beside the catalog or, if that takes nothing either, on the machine that tried.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import run_token, short_hash
from ckptflow.catalog.last_pass import access_of_notes
from ckptflow.errors import CkptflowError
from ckptflow.model.history import UploadFailure
from ckptflow.stores.base import Store
from ckptflow.stores.locations import open_store

_FOLDER = "_passes/failed/"


class FailureNotes:
    """No method raises: a note must not hide the error that it is about."""

    def __init__(self, catalog: Store) -> None:
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._local = open_store(f"{home}/ckptflow/{short_hash(catalog.uri())}")
        self._stores = (catalog, self._local)

    def read(self, run: str) -> UploadFailure | None:
        notes = (note for store in self._stores for note in _read(store, _key(run)))
        return max(notes, key=lambda note: note.at, default=None)

    def runs(self) -> set[str]:
        """Those that have one."""
        found: set[str] = set()
        for store in self._stores:
            with suppress(CkptflowError, OSError):
                found |= {note.run for key in store.list(_FOLDER) for note in _read(store, key)}
        return found

    def write(self, failure: UploadFailure, *, only_here: bool = False) -> None:
        for store in [self._local] if only_here else self._stores:
            with suppress(CkptflowError, OSError):
                store.put(_key(failure.run), encode(failure), access_of_notes(store, failure.run))
                return

    def remove(self, run: str) -> None:
        for store in self._stores:
            with suppress(CkptflowError, OSError):
                if store.head(_key(run)):
                    store.delete([_key(run)])


def _key(run: str) -> str:
    return f"{_FOLDER}{run_token(run)}.json"


def _read(store: Store, key: str) -> Iterator[UploadFailure]:
    with suppress(CkptflowError, OSError):
        yield from filter(None, [decode_or_none(store.get(key), UploadFailure)])
