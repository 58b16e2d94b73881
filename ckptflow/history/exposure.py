"""The findings that say why saves are at risk: an upload failed, or a folder is gone."""

from collections.abc import Iterator
from dataclasses import replace

from ckptflow.model.findings import Finding, about_run
from ckptflow.model.health import stamp_of
from ckptflow.model.history import History, UploadFailure
from ckptflow.model.nodes import WRITER
from ckptflow.model.saves import Checkpoint
from ckptflow.model.versions import Place
from ckptflow.text import count, some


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
    rows = {key: row for row in history.versions for key in (row.id, sighting_of(row.save))}
    rows |= {sighting_of_a_part(row.save): row for row in history.versions if row.writer == WRITER}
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
