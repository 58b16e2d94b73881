"""When `exec` stops a job, and from which save it starts it again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckptflow.model.history import History
from ckptflow.model.starts import Start
from ckptflow.model.versions import Version
from ckptflow.rules.findings import says_it_ignored
from ckptflow.runs.state import RunState
from ckptflow.watching.arguments import Parent

_TRIES = 2  # from one save


class Fault(NamedTuple):
    """What a job's saves show to be wrong with it."""

    message: str
    stops: Literal["nan", "resume_ignored"] | None  # None if it only makes the job no success
    start: str | None  # under `exec`
    saved_at: float

    def is_of(self, start: str | None, began: float) -> bool:
        """Where no start covers the save, its time has to tell."""
        return self.start == start if self.start else self.saved_at >= began


def launch_of(history: History, row: Version) -> Start | None:
    """The start under `exec` during which it was saved."""
    starts = {start.id: start for start in history.starts}
    start = starts.get(starts[row.start].within or row.start)
    return start if start and start.lease else None


def faults_in(state: RunState) -> list[Fault]:
    return [*_ignoring_saves(state), *_last_bad_saves(state)]


def _fault(
    history: History, row: Version, message: str, stops: Literal["nan", "resume_ignored"] | None
) -> Fault:
    launch = launch_of(history, row)
    return Fault(message, stops, launch.id if launch else None, row.trusted_time or 0)


def _ignoring_saves(state: RunState) -> Iterator[Fault]:
    """The first of each time that the last job under `exec` began from nothing."""
    history, run = state.history, state.run
    last = next((start for start in reversed(history.starts) if start.lease), None)
    rows = (row for row in history.versions if row.start in history.ignored and row.sound)
    for row in {v.start: v for v in sorted(rows, key=lambda v: -v.turn)}.values():
        ignored = history.ignored[row.start]
        accept = run.settings.commands.line("accept", run.name, checkpoint=row.name)
        message = (
            f"{says_it_ignored(row, ignored)}. Mend how the trainer is told "
            f"where to resume. If it did load the save, and counts its steps anew: {accept}"
        )
        # With no save to ignore, a new folder may as well be the next trial of a sweep.
        if last and launch_of(history, row) == last and (last.parent or row.place == ignored.place):
            yield _fault(history, row, message, "resume_ignored")


def _last_bad_saves(state: RunState) -> Iterator[Fault]:
    """Those in the trainer's sight that no sound save has followed."""
    in_sight = state.in_sight
    rows = [v for v in state.history.versions if v.id in in_sight and v.status == "complete"]
    sound = {row.series: row for row in rows if not row.is_bad}.values()
    for row in {row.series: row for row in rows if row.is_bad}.values():
        if not any(_follows(other, row) for other in sound):
            message = f"{row.name} is bad ({row.diagnosis.reason})."
            yield _fault(state.history, row, message, "nan" if row.diagnosis.is_nonfinite else None)


def _follows(sound: Version, bad: Version) -> bool:
    """A copy of an earlier save, or a model whose values were not read, shows no recovery."""
    if sound.series == bad.series:
        return sound.turn > bad.turn
    is_later = (sound.saved_at or 0) > (bad.saved_at or 0) and sound.turn > bad.turn
    steps = sound.step, bad.step
    return is_later and sound.is_latest and (None in steps or steps[0] != steps[1])


@dataclass(slots=True)
class Fallback:
    """Counts the starts in a row that failed without a good save."""

    before: frozenset[str] = frozenset()  # the save to go behind; empty while there is none
    _given: frozenset[str] = frozenset()
    _failures: int = 0

    def has_failed_twice(self, parent: Parent | None, has_saved: bool) -> bool:
        given = parent.versions if parent and not has_saved else frozenset()
        self._failures = self._failures + 1 if given == self._given else 1
        self._given = given
        self.before = frozenset() if has_saved else self.before
        return bool(given) and self._failures == _TRIES
