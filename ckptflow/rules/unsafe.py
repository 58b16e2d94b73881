"""The saves that the archive lacks: what `archive` says of them, and the findings that say why."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.findings import Finding, about_run
from ckptflow.model.health import stamp_of
from ckptflow.model.history import History, UploadFailure
from ckptflow.model.nodes import WRITER
from ckptflow.model.versions import Place, Version, known_saves, newest
from ckptflow.rules.unfinished import Sight, how_unfinished, is_abandoned
from ckptflow.text import count, some

WAITING_HELPS = " If a job is writing it, --wait DURATION waits for it."


class Outcome(NamedTuple):
    alarm: str | None = None  # why the newest save is not stored
    may_finish: bool = False  # waiting could end the alarm
    warnings: tuple[str, ...] = ()  # of sick saves


def outcome_of(history: History, sight: Sight) -> Outcome:
    unsafe = unsafe_saves(history.versions, sight.here)
    sick = (row.diagnosis for row in history.unacknowledged_stretches)
    return Outcome(
        _not_stored(unsafe[0], history, sight) if unsafe else None,
        any(row.status != "broken" for row in unsafe),
        tuple(f"{each.kind}: {each.finding}." for each in sick),
    )


def unsafe_saves(versions: Sequence[Version], here: Container[str]) -> list[Version]:
    """The newest save, if it is not stored on every rank, and any that may yet become whole."""
    on_disk = [row for row in versions if row.id in here]
    on_disk = known_saves(on_disk) or on_disk
    if not on_disk:
        return []
    last = {row.series: row for row in on_disk}.values()
    ranks = [row for row in last if row.rank is not None]
    writing = [row for row in last if row.status == "writing"]
    ends = filter(None, [newest(on_disk), newest(v for v in on_disk if v.step is not None)])
    rows = {row.id: row for row in [*ends, *ranks, *writing] if not row.restorable}
    top = max(ranks, key=lambda row: (row.attempt, row.step or 0), default=None)
    lagging = [row for row in ranks if top and row.step != top.step]
    return list(rows.values()) or lagging[:1]


def _not_stored(row: Version, history: History, sight: Sight) -> str:
    if row.restorable:
        return f"rank {row.rank} has not made the newest save."
    why = "; ".join(message for _, message in row.checkpoint.problems)
    if row.status == "broken":
        return f"{row.name} is broken and was not archived: {why}."
    remedy = "" if is_abandoned(row, history, sight) else WAITING_HELPS
    return f"{row.name} was not archived: it {how_unfinished(row, history, sight, why)}.{remedy}"


def sighting_of(save: Checkpoint) -> str:
    """Stands for a version where the archive cannot be asked for its id."""
    return f"{save.name}@{stamp_of(save)}"


def sighting_of_a_part(save: Checkpoint) -> str:
    """One host sees too little of a save to tell its versions apart."""
    return f"{save.name}@{WRITER}"


def still_unsent(history: History, failure: UploadFailure) -> list[str]:
    """The names of the saves that the failure still keeps out of the archive."""
    if failure.only_for and all(row.place.path != failure.only_for for row in history.versions):
        return []
    rows = {key: row for row in history.versions for key in (row.id, sighting_of(row.checkpoint))}
    rows |= {
        sighting_of_a_part(row.checkpoint): row for row in history.versions if row.writer == WRITER
    }
    # Of a save that no pass has cataloged, only a later upload or `finish` can tell.
    since = [history.finished_at or 0, *(row.archived_at or 0 for row in history.versions)]
    is_overtaken = max(since) > failure.at
    return [
        name
        for version, name in failure.saves.items()
        if (row.on_disk and not row.restorable if (row := rows.get(version)) else not is_overtaken)
    ]


def failure_findings(history: History, failure: UploadFailure | None) -> Iterator[Finding]:
    if failure and (names := still_unsent(history, failure)):
        message = f"{some(names, 4)} could not be archived from {failure.host}: {failure.error}"
        finding = about_run(None, "upload_failed", message, "history")
        yield replace(finding, occurred_at=failure.since)


def absence_findings(history: History, folder: Place | None) -> Iterator[Finding]:
    """The rows of its saves stay as they were, since its disk may only be unmounted."""
    rows = [row for row in history.versions if row.on_disk and row.place == folder]
    if folder and rows:
        unsafe = [row.name for row in rows if row.status == "complete" and not row.restorable]
        message = f"it is empty or absent on {folder.host}, and held {count(len(rows), 'save')}"
        message += f"; the archive lacks {some(unsafe, 4)}" if unsafe else ""
        yield about_run(folder.path, "source_absent", message, "disk")


def is_back(history: History, finding: Finding) -> bool:
    """Without a look at the disk: the run has been saved since, or has no saves there any more."""
    if any((row.archived_at or 0) > (finding.first_seen or 0) for row in history.versions):
        return True
    return not any(row.on_disk and row.place.path == finding.name for row in history.versions)
