"""Saves that were set aside make way for a job's next save, once the archive has them."""

from collections.abc import Sequence
from functools import partial

from ckptflow.log import log
from ckptflow.model.checkpoints import FINAL_MODEL
from ckptflow.model.versions import Version
from ckptflow.pipeline.archive import archive_aside
from ckptflow.pipeline.prune import Pruning
from ckptflow.pipeline.results import RunResult
from ckptflow.pipeline.retain import Policies, retain_run
from ckptflow.runs.disk_space import room_lacking
from ckptflow.runs.state import RunState
from ckptflow.sources.aside import FOLDER
from ckptflow.text import some


def lacks_room(state: RunState, wanted: Sequence[Version] = ()) -> bool:
    return _lacking(state, wanted) > 0


def _lacking(state: RunState, wanted: Sequence[Version]) -> int:
    here = state.here
    rows = [*wanted, *(row for row in state.history.versions if row.id in here)]
    size = max((row.size or 0 for row in rows if row.name != FINAL_MODEL), default=0)
    return room_lacking(state.run.scan, size) + sum(row.size or 0 for row in wanted)


def make_room(state: RunState, wanted: Sequence[Version] = ()) -> None:
    """`wanted` have to fit as well. A failure stops no job."""
    run = state.run
    aside = {each.version for each in run.scan.whole_aside()}
    rows = [row for row in state.history.versions if row.id in aside and row.status == "complete"]
    if not run.scan.aside or run.in_place or (lacking := _lacking(state, wanted)) <= 0:
        return
    # Those that cost no upload go first, then the bad ones, then the oldest.
    rows.sort(key=lambda row: (not row.restorable, not row.is_bad, row.saved_at or 0))
    needed = set()
    for row in (row for row in rows if not row.pinned):
        if lacking > 0:
            needed.add(row.id)
            lacking -= row.size or 0
    done = RunResult(run, state)
    if unsent := needed - {row.id for row in rows if row.restorable}:
        done = done.through(partial(archive_aside, ids=unsent))
    if needed:
        is_allowed = bool(run.settings.prune and run.settings.prune.allow_same_disk)
        policy = Pruning(aside=frozenset(needed), allow_same_disk=is_allowed)
        done = done.through(partial(retain_run, policies=Policies(policy)))
    for error in done.errors:
        log.warning(f"No room was made for the next save: {error}")
    if deleted := [row.name for row in done.pruned]:
        log.info(f"{run.name}: deleted {some(deleted, 4)}, set aside and archived, to make room.")
    elif not done.errors:
        log.warning(
            f"The next save may not fit. What lies in "
            f"{run.scan.locate(FOLDER)} is cut short or pinned, so only you may delete it."
        )
