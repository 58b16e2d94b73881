"""When `exec` stops a job, and from which save it starts it again."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ckptflow.archive.layout import short_hash
from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.fetch import Restored
from ckptflow.model.saves import Checkpoint
from ckptflow.model.versions import Version, sizes_and_mtimes
from ckptflow.runs.search import distinct_folders, scan_options, search
from ckptflow.runs.state import RunState
from ckptflow.scan.unknown import possible_saves
from ckptflow.settings import Settings
from ckptflow.sources.base import status_at
from ckptflow.watching.arguments import Parent

_TRIES = 2  # from one save


class BadSave(NamedTuple):
    name: str
    reason: str
    is_nonfinite: bool
    mark: str  # differs each time that it is written

    def __str__(self) -> str:
        return f"{self.name} is bad ({self.reason})"


def _mark_of(origin: str, save: Checkpoint) -> str:
    return short_hash(origin, sizes_and_mtimes(save))


def marks_in(sources: Sequence[str], settings: Settings) -> frozenset[str]:
    """Of the saves that are there now. None of them says anything of the job that starts next."""
    with suppress(CkptflowError):
        scans = [folder.scan for folder in distinct_folders(search(sources, settings))]
        return frozenset(_mark_of(scan.origin, save) for scan in scans for save in scan.saves)
    return frozenset()


def last_bad_saves(state: RunState) -> list[BadSave]:
    """Those in the trainer's sight that no sound save has followed."""
    in_sight = state.in_sight
    rows = [v for v in state.history.versions if v.id in in_sight and v.status == "complete"]
    sound = {row.save.series: row for row in rows if not row.is_bad}.values()
    bad = {row.save.series: row for row in rows if row.is_bad}.values()
    return [
        BadSave(
            row.name,
            row.diagnosis.reason or "",
            row.diagnosis.is_nonfinite,
            _mark_of(state.run.scan.origin, row.save),
        )
        for row in bad
        if not any(_follows(other, row) for other in sound)
    ]


def _follows(sound: Version, bad: Version) -> bool:
    """A copy of an earlier save, or a model whose values were not read, shows no recovery."""
    if sound.save.series == bad.save.series:
        return sound.turn > bad.turn
    is_later = (sound.saved_at or 0) > (bad.saved_at or 0) and sound.turn > bad.turn
    steps = sound.save.step, bad.save.step
    return is_later and sound.is_latest and (None in steps or steps[0] != steps[1])


def has_unknown_saves_since(seconds: float, sources: Sequence[str], settings: Settings) -> bool:
    """A job that saves in a way that ckptflow does not know is no job that hangs."""
    for pause in (0, 0.1, 0.4):  # a file that is being written anew is empty for a moment
        time.sleep(pause)
        if _has_unknown_saves_since(seconds, sources, settings):
            return True
    return False


def _has_unknown_saves_since(seconds: float, sources: Sequence[str], settings: Settings) -> bool:
    for each in search(sources, settings):
        found = possible_saves(each.source, each.path, scan_options(settings))
        for path in (each.path, *(f"{each.path}/{path}" for path, _ in found)):
            status = status_at(each.source, path, follow=True)
            is_recent = status and time.time() - status.mtime_ns / 1e9 < seconds
            if is_recent and (path != each.path or (found and not each.folders)):
                return True
    return False


class Choice(NamedTuple):
    """What `resume` has made ready."""

    parent: Parent | None
    name: str
    versions: frozenset[str]
    is_fallback: bool

    @classmethod
    def of(cls, restored: Restored) -> "Choice":
        rows, path = restored.chosen, restored.path
        parent = Parent(path, rows[0].save.step if rows else None) if path else None
        name = rows[0].name if rows else ""
        return cls(parent, name, frozenset(row.id for row in rows), restored.is_fallback)


@dataclass(slots=True)
class Fallback:
    """Counts the starts in a row that failed without a good save, which `resume` then shows."""

    before: frozenset[str] = frozenset()  # the save to go behind; empty while there is none
    _given: frozenset[str] = frozenset()
    _failures: int = 0

    def note(self, choice: Choice) -> None:
        """What the next start would be given, after the last one failed."""
        given = choice.versions
        if not choice.is_fallback:
            self.before = frozenset()
        self._failures = self._failures + 1 if given == self._given and given else 0
        self._given = given

    def go_behind(self) -> None:
        self.before, self._given = self._given, frozenset()

    @property
    def has_failed(self) -> bool:
        return self._failures == _TRIES
