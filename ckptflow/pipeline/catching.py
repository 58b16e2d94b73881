"""Catches a save that is replaced faster than it uploads, by working from a local copy."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import MANIFESTS
from ckptflow.errors import CkptflowError, SourceChangedError, collecting
from ckptflow.lineage.times import size_of
from ckptflow.log import log
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.versions import Version
from ckptflow.pipeline.uploads import TRIES, Uploads
from ckptflow.rules.unsafe import unsafe_saves
from ckptflow.runs.loading import load
from ckptflow.runs.resting import Lookout, changed_at
from ckptflow.runs.search import rescan
from ckptflow.runs.state import Run
from ckptflow.scan.result import RunScan
from ckptflow.sources.held import CopiedFiles, reserve_for
from ckptflow.sources.locations import LOCAL
from ckptflow.text import some


class Caught(NamedTuple):
    scan: RunScan  # its source is the copy, if there is one
    saves: Sequence[Checkpoint]
    copy: CopiedFiles | None


def follow_newest(uploads: Uploads) -> None:
    """While the newest saves are replaced before they are stored, it sends the next ones."""
    first, run, lacks_room = uploads.at_first, uploads.state.run, False
    if not (run.folder and run.scan.source is LOCAL):
        return
    rows = uploads.saves.among(unsafe_saves(first.history.versions, first.in_sight))
    with collecting(uploads.errors, run.name):
        for left in reversed(range(TRIES + 1)):
            state, here = uploads.state, uploads.state.here
            rows = [row for row in rows if not state.ledger.has(MANIFESTS, row.id)]
            lost = [row.checkpoint for row in rows if row.id in uploads.lost or row.id not in here]
            if lost and lacks_room:
                raise starved(run.name)
            saves = lost or ([] if uploads.stored else uploads.saves.awaited(rows))
            if uploads.errors or not (saves and left):
                return
            lookout = Lookout(partial(rescan, run.folder), saves, run.settings.timers.quiet)
            with_copy = bool(lost or state.failure)
            # Before the look, so that a newer save which another process stores is noticed.
            ledger = run.open_ledger()
            with catching(run, lookout, with_copy=with_copy) as caught:
                if caught is None:
                    return
                rows, lacks_room = _adopt(uploads, caught, ledger), with_copy and not caught.copy
                uploads.send_now()


def _adopt(uploads: Uploads, caught: Caught, ledger: Ledger) -> list[Version]:
    """Loads the run as it was caught. Returns the rows of those saves."""
    run = replace(uploads.state.run, scanned_at=uploads.state.run.workspace.now())
    # Nothing else can vouch for unknown files than that they were at rest.
    vouched = {save.name for save in caught.saves if save.is_unknown}
    found = (
        s._replace(checkable=True) if s.name in vouched else s for s in caught.scan.checkpoints
    )
    scan = replace(caught.scan, checkpoints=tuple(found))
    state = load(_with_scan(run, scan), ledger, uploads.state.verdicts)
    uploads.state = replace(state, run=_with_scan(state.run, replace(state.run.scan, source=LOCAL)))
    files, here = {save.files for save in caught.saves}, state.here
    rows = [v for v in state.history.versions if v.id in here and v.checkpoint.files in files]
    for row in rows:  # a version that was never stored keeps its id when it is overwritten
        uploads.settled.discard(row.id)
        uploads.lost.pop(row.id, None)
    uploads.saves = uploads.saves.moved_on_to(rows, caught.copy)
    return rows


def _with_scan(run: Run, scan: RunScan) -> Run:
    assert run.folder
    return replace(run, folder=replace(run.folder, scan=scan))


def say_what_was_lost(uploads: Uploads) -> None:
    run = uploads.at_first.run
    # A save in a bucket is not followed by the next, so its loss stays a warning.
    now = rescan(run.folder) if uploads.lost and run.folder and run.scan.source is LOCAL else None
    for row, error in uploads.lost.values():
        say_lost(run.name, row.name, [row.checkpoint], error, now)


@contextmanager
def catching(run: Run, lookout: Lookout, *, with_copy: bool) -> Iterator[Caught | None]:
    """None if no whole save comes, and an error if none stays for long enough.

    `with_copy`, it waits for one that is being written, and copies it if there is room.
    """
    caught = _catch(run, lookout, with_copy)
    try:
        yield caught
    finally:
        if caught and caught.copy:
            caught.copy.close()


def _catch(run: Run, lookout: Lookout, with_copy: bool) -> Caught | None:
    with run.workspace.meter(f"copy {run.name}", sum(map(size_of, lookout.earlier))) as progress:
        for scan, saves in lookout.rests(patient=with_copy):
            files = {scan.locate(file.path): file for save in saves for file in save.files}
            with ExitStack() as stack:
                copy = CopiedFiles(files, reserve_for(scan.checkpoints), patient=True)
                if not (with_copy and stack.enter_context(closing(copy)).fill(scan.root, progress)):
                    return Caught(scan, saves, None)
                if copy.is_true():
                    stack.pop_all()
                    return Caught(replace(scan, source=copy), saves, copy)
    if lookout.is_restless:
        series = some(sorted({save.series for save in lookout.earlier}), 4)
        raise CkptflowError(
            f"{run.name}: {series} is written again and again, and is never whole for long enough "
            "to be archived. Have the trainer save less often, or keep more saves."
        )
    return None


def starved(run: str) -> CkptflowError:
    return CkptflowError(
        f"{run}: its saves are replaced before they are uploaded, and there is no room for a copy. "
        "Free space on its disk or in TMPDIR, keep more saves, or save less often."
    )


def say_lost(
    run: str, name: str, lost: Sequence[Checkpoint], error: SourceChangedError, now: RunScan | None
) -> None:
    """It is no warning if the trainer has begun a newer save since."""
    names, files = {save.name for save in lost}, {file for save in lost for file in save.files}
    if now and any(
        not files.issuperset(save.files)
        if save.name in names
        else changed_at(now, save.files) > changed_at(now, files)
        for save in now.checkpoints
    ):
        log.info(f"{run}: {name} gave way to a newer save during its upload.")
    else:
        log.warning(f"{run}: {name} was not archived: {error}")
