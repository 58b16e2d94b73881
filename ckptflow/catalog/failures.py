"""The note of a run's failed upload. It needs no lock, since the store may be what failed.

It lies beside the catalog or, if that takes nothing either, on the machine that tried.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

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
        """The notes of several hosts as one."""
        notes = {note.host: note for note in sorted(self.read_all(run), key=lambda note: note.at)}
        if len(notes) < 2:
            return next(iter(notes.values()), None)
        return replace(
            max(notes.values(), key=lambda note: note.at),
            host=", ".join(sorted(notes)),
            saves={key: name for note in notes.values() for key, name in note.saves.items()},
            since=min(note.since for note in notes.values()),
        )

    def read_all(self, run: str) -> list[UploadFailure]:
        notes = [
            note
            for store in self._stores
            for key in _keys(store, run)
            for note in _read(store, key)
        ]
        whole = max((each for each in notes if each.node is None), key=lambda n: n.at, default=None)
        return [note for note in notes if note.node is not None or note is whole]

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
                store.put(
                    _key(failure.run, failure.node),
                    encode(failure),
                    access_of_notes(store, failure.run),
                )
                return

    def remove(self, run: str, node: int | None = None) -> None:
        """Without a `node`, those of all."""
        for store in self._stores:
            with suppress(CkptflowError, OSError):
                if keys := [k for k in _keys(store, run) if node is None or k == _key(run, node)]:
                    store.delete(keys)


def _key(run: str, node: int | None = None) -> str:
    return f"{_FOLDER}{run_token(run)}{'' if node is None else f'.{node}'}.json"


def _keys(store: Store, run: str) -> list[str]:
    with suppress(CkptflowError, OSError):
        return [key for key in store.list(_FOLDER) if key.startswith(_key(run)[: -len("json")])]
    return []


def _read(store: Store, key: str) -> Iterator[UploadFailure]:
    with suppress(CkptflowError, OSError):
        yield from filter(None, [decode_or_none(store.get(key), UploadFailure)])
