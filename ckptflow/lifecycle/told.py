"""Which runs owe a receiver nothing, in one note for all, so that an idle pass reads only that.

It only saves requests. What was really told is in each run's own note, which decides otherwise.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Literal

from ckptflow.archive.layout import short_hash
from ckptflow.catalog.last_pass import LastPass
from ckptflow.catalog.told_notes import read_told, write_told
from ckptflow.errors import StoreError
from ckptflow.lifecycle.alerts import Announced
from ckptflow.lifecycle.handover import has_handed_over
from ckptflow.stores.base import Store
from ckptflow.stores.parallel import in_parallel

Receiver = Literal["announced", "posted", "hook", "event"]


def _stamp(note: LastPass) -> str:
    """Any later write of the run's catalog changes it."""
    return short_hash(note.revision, note.scanned_at, note.stored)


class Told:
    def __init__(self, catalog: Store) -> None:
        self._catalog, self._stamps = catalog, cache(partial(read_told, catalog))

    def knows(self, receiver: Receiver, run: str, note: LastPass) -> bool:
        return self._stamps(receiver).get(short_hash(run)) == _stamp(note)

    def record(self, receiver: Receiver, notes: Mapping[str, LastPass]) -> None:
        """Those of these runs that owe it nothing."""

        def owes_nothing(run: str) -> bool:
            if receiver == "hook" or receiver == "event":
                return has_handed_over(self._catalog, receiver, run, notes[run].stored)
            return Announced.read(self._catalog, receiver, run).covers(notes[run].findings)

        unknown = [run for run, note in notes.items() if not self.knows(receiver, run, note)]
        with suppress(StoreError):
            pairs = zip(unknown, in_parallel(owes_nothing, unknown), strict=True)
            if new := {short_hash(run): _stamp(notes[run]) for run, is_done in pairs if is_done}:
                write_told(self._catalog, receiver, read_told(self._catalog, receiver) | new)
