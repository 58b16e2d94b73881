"""File checks and upload only, for a job that is about to lose its machine."""

import time
from collections.abc import Sequence

from ckptflow.errors import CkptflowError
from ckptflow.history.latest import newest_group
from ckptflow.lifecycle.archiving import archive_run
from ckptflow.lifecycle.parse import Pass, parse
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import Workspace
from ckptflow.model.history import Version

_POLL = 1.0  # seconds


def archive_now(
    workspace: Workspace, sources: Sequence[str], name: str | None = None, wait: float = 0
) -> Pass:
    """Upload what is whole; an error in the result says if a run's newest save is not stored."""
    deadline = time.monotonic() + wait
    sent: dict[str, tuple[list[str], int]] = {}
    while True:
        work = parse(workspace, sources, name, purpose="upload")
        for run in work.runs:
            run.uploaded, run.uploaded_bytes = sent.get(run.name, ([], 0))
            archive_run(run)
            sent[run.name] = run.uploaded, run.uploaded_bytes
        unsafe = [(run, row) for run in work.changed for row in _unsafe_newest(run)]
        may_finish = any(row.status != "broken" for _, row in unsafe) and not work.errors
        if not may_finish or (left := deadline - time.monotonic()) <= 0:
            break
        time.sleep(min(_POLL, left))
    for run, row in unsafe:
        if not run.errors:
            run.errors.append(_not_stored(run, row))
    for run in work.changed:
        if not any(row.on_disk for row in run.history.versions) and len(work.runs) == 1:
            run.errors.append(CkptflowError(f"{run.scan.origin} holds no checkpoint's data."))
    return work


def _unsafe_newest(run: RunWork) -> list[Version]:
    """The newest save, if it is not stored on every rank, and any that is still being written."""
    here = run.here
    on_disk = [row for row in run.history.versions if row.id in here]
    if not (newest := newest_group([row] for row in on_disk)):
        return []
    last = {row.save.series: row for row in on_disk}.values()
    ranks = [row for row in last if row.save.rank is not None]
    writing = [row for row in last if row.status == "writing"]
    numbered = newest_group([row] for row in on_disk if row.save.step is not None)
    rows = {row.id: row for row in [*newest, *numbered, *ranks, *writing] if not row.restorable}
    top = max(ranks, key=lambda row: (row.attempt, row.save.step or 0), default=None)
    lagging = [row for row in ranks if top and row.save.step != top.save.step]
    return list(rows.values()) or lagging[:1]


def _not_stored(run: RunWork, row: Version) -> CkptflowError:
    if row.restorable:
        return CkptflowError(f"{run.name}: rank {row.save.rank} has not made the newest save.")
    why = "; ".join(message for _, message in row.save.problems) or "it changed too recently"
    remedy = " --wait DURATION waits for it." if row.status != "broken" else ""
    state = "is broken" if row.status == "broken" else "is still being written"
    return CkptflowError(f"{run.name}: {row.name} {state} and was not archived: {why}.{remedy}")
