"""What a user says of a run or a version. It lives in the archive, so it outlasts the catalog."""

from ckptflow.errors import UsageError
from ckptflow.history.selection import Selection, companions, select
from ckptflow.lifecycle.opening import open_run
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import Workspace
from ckptflow.model.history import Version


def set_pin(workspace: Workspace, name: str, selection: Selection, pinned: bool) -> list[Version]:
    """Pin or unpin one save with all its ranks, and return its versions."""
    run = open_run(workspace, workspace.require_archive(), name)
    with run.locked() as lock:
        group = select(name, run.history, run.facts, selection)
        rows = [*group, *(companions(run.history, group) if selection.step is not None else ())]
        if not pinned and selection.version is None:  # the pin may be on an older version
            names = {row.name for row in rows}
            rows = [v for v in run.history.versions if v.pinned and v.name in names] or rows
        for row in rows:
            if row.pinned == pinned:
                continue
            if pinned:
                run.ledger.write("pins", row.id, {"name": row.name})
            else:
                run.ledger.remove("pins", [row.id])
            run.ledger.log(workspace.event("pinned" if pinned else "unpinned", row))
        run.absorb_archive()
        run.write_catalog(lock)
    return rows


def finish(workspace: Workspace, name: str, *, gone: bool = False) -> None:
    """The run is not stalled until it saves again. With `gone`, its folder no longer exists."""
    registry = workspace.require_archive()
    run = open_run(workspace, registry, name)
    if gone and run.found and any(not save.listed for save in run.scan.saves):
        raise UsageError(f"{run.scan.root} still holds checkpoints of {name}.")
    with run.locked() as lock:
        newest = max((row.saved_at or 0 for row in run.history.versions), default=0)
        mark = {"at": max(workspace.now(), newest), "gone": gone}
        run.ledger.write("finished", run.ledger.next_name("finished", "by-user"), mark)
        run.ledger.log(workspace.event("finished"))
        run.absorb_archive()
        if gone:
            take_off_disk(run)
        run.write_catalog(lock)
    if gone:
        with workspace.editing_registry() as registry:
            registry.runs[name] = []


def take_off_disk(run: RunWork) -> None:
    for row in run.history.versions:
        row.on_disk = False
    run.history.pointers = run.history.linked = ()
    run.found = run.sighting = None
    run.record([], lambda finding: finding.origin == "disk")
    run.absorb_archive()
