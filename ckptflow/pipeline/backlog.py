"""What a run has yet to upload, in which order, and from where it is read."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FileEntry
from ckptflow.model.versions import Version, newest
from ckptflow.pipeline.results import RunResult
from ckptflow.rules.unsafe import unsafe_saves
from ckptflow.runs.resting import unsteady_among
from ckptflow.runs.state import RunState
from ckptflow.sources.base import FileSource
from ckptflow.sources.held import HeldFiles, reserve_for
from ckptflow.sources.locations import LOCAL


def backlog_of(state: RunState) -> list[Version]:
    """The newest resumable save first, then those that the trainer will rotate away soonest."""
    here = () if state.run.in_place else state.here
    rows = [
        row
        for row in state.history.versions
        if row.status == "complete" and not row.restorable and row.id in here
    ]
    last = newest(row for row in rows if row.can_resume)
    return sorted(
        rows,
        key=lambda row: (
            not row.is_latest,
            row is not last,
            row.name == FINAL_MODEL,
            row.sequence,
        ),
    )


def backlog_size(result: RunResult) -> int:
    return sum(row.size or 0 for row in backlog_of(result.state)) if result.state else 0


def urgent_saves(state: RunState) -> set[str]:
    """The newest save, and the newest that training can resume from."""
    here, history = state.in_sight, state.history
    resumable = filter(None, [newest(v for v in history.versions if v.id in here and v.can_resume)])
    return {row.id for row in [*unsafe_saves(history.versions, here), *resumable, *history.latest]}


class Outgoing(NamedTuple):
    row: Version
    source: FileSource
    release: Callable[[], None] = lambda: None  # once it is sent


@dataclass(frozen=True, kw_only=True)
class Backlog:
    """All of it, each save from where it lies unless it was caught in a copy."""

    caught: Mapping[tuple[FileEntry, ...], Outgoing] = field(default_factory=dict)

    def among(self, rows: Iterable[Version]) -> list[Version]:
        return list(rows)

    def open(self, state: RunState, rows: Sequence[Version]) -> dict[str, Outgoing]:
        """By version, without those that turn out to have changed."""

        def outgoing(row: Version) -> Outgoing:
            if (copy := self.caught.get(row.checkpoint.files)) is None:
                return Outgoing(row, state.source_of(row))
            # A copy was inspected itself. A later load may have looked into the next save instead.
            return Outgoing(row._replace(checkpoint=copy.row.checkpoint), copy.source)

        return {row.id: outgoing(row) for row in rows}

    def awaited(self, rows: Sequence[Version]) -> list[Checkpoint]:
        """Those that are worth a wait until they are whole."""
        return []

    def moved_on_to(self, rows: Sequence[Version], copy: FileSource | None) -> Self:
        """Once these have replaced the newest."""
        return replace(self, caught={v.checkpoint.files: Outgoing(v, copy) for v in rows if copy})


@dataclass(frozen=True)
class Lane(Backlog):
    """Some of it. A trainer is running beside them, so each is sent from files that are held."""

    ids: Collection[str]

    def among(self, rows: Iterable[Version]) -> list[Version]:
        return [row for row in rows if row.id in self.ids]

    def open(self, state: RunState, rows: Sequence[Version]) -> dict[str, Outgoing]:
        run, opened = state.run, super().open(state, rows)
        if not (run.folder and run.scan.source is LOCAL):
            return opened
        rows = [row for row in rows if row.checkpoint.files not in self.caught]
        rows = [row for row in rows if row.id not in state.aside]
        # A watcher also comes for saves that were never steady, and may see a part of one.
        unsteady = unsteady_among(run.folder, [row.checkpoint for row in rows], run.scanned_at)
        reserve = reserve_for(run.scan.checkpoints)
        patient = run.workspace.must_give_way is None  # the backlog is the first to let go
        for row in rows:
            if row.checkpoint in unsteady:
                del opened[row.id]
            else:
                files = {run.scan.locate(file.path): file for file in row.checkpoint.files}
                held = HeldFiles(files, reserve, patient=patient)
                opened[row.id] = Outgoing(row, held, held.close)
        return opened

    def awaited(self, rows: Sequence[Version]) -> list[Checkpoint]:
        """One that is written again and again may never be whole when a watcher looks."""
        return [row.checkpoint for row in rows if row.status == "writing"]

    def moved_on_to(self, rows: Sequence[Version], copy: FileSource | None) -> Self:
        return replace(super().moved_on_to(rows, copy), ids={row.id for row in rows})
