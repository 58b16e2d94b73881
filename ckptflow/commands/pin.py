"""Exempts a save from retention, and names it. Both live in the archive, and outlast a catalog."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckptflow.archive.holds import hold
from ckptflow.archive.labels import add_namings
from ckptflow.archive.records import PINS, PinRecord
from ckptflow.errors import UsageError
from ckptflow.log import log
from ckptflow.model.labels import Naming, names_in_force
from ckptflow.model.saves import ranks_of
from ckptflow.model.versions import Version
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.rules.selection import Selection
from ckptflow.runs.loading import after_writing, load, scanned_again
from ckptflow.runs.opening import open_run
from ckptflow.runs.reporting import user_name
from ckptflow.runs.saves import require_a_name, save_in
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.text import some


class Pinned(NamedTuple):
    run: str
    versions: Sequence[Version]  # as they are afterwards
    names: Sequence[str]  # that were given or taken off
    before: Version | None  # the save that had the name


def set_pin(
    workspace: Workspace, given: str, flags: Selection, pinned: bool, name: str | None = None
) -> Pinned:
    """Pin or unpin one save with all its ranks. A name brings a pin that moves with it."""
    if name is not None:
        require_a_name(name)
    registry = workspace.require_archive()
    run_name, selection = save_in(registry, given, flags)
    if not selection.is_given:
        raise UsageError(
            f"Say which checkpoint, as in {given}@latest, or with --step, --checkpoint or --best."
        )
    run = open_run(workspace, registry, run_name)
    with workspace.lock(run_name) as lock:
        state = load(scanned_again(run))
        if error := state.archive.unreadable.get("namings"):
            raise UsageError(error)
        history, group = state.history, state.select(selection)
        in_force = names_in_force(history.namings)
        rows = group if selection.step is not None or selection.name or name else ranks_of(group)
        lock.check()
        if pinned:
            names = [name] if name else []
            _pin(state, rows, name)
        elif selection.name in in_force:
            names = [selection.name]
            _rename(state, names, ())
        else:
            if selection.version is None:  # the pin may be on an older version
                own, step = {row.name for row in rows}, rows[0].step
                pins = [v for v in history.versions if v.pinned and v.name in own]
                is_by_name = selection.checkpoint or selection.name in own
                rows = [v for v in pins if is_by_name or v.step == step] or rows
            ids = {row.id for row in rows}
            names = [each for each, versions in in_force.items() if not ids.isdisjoint(versions)]
            _rename(state, names, ())
            state.ledger.remove(PINS, ids)
        for row in history.versions:
            if row.pinned != state.ledger.has(PINS, row.id):
                state.ledger.log(workspace.event("unpinned" if row.pinned else "pinned", row))
        after = write_catalog(after_writing(state), lock).history
    if pinned and (slimmed := some(row.name for row in rows if row.slimming)):
        log.warning(f"{slimmed} was slimmed already, so training cannot resume from it.")
    if name and rows[0].is_bad:
        log.warning(f"{rows[0].name} is bad: {rows[0].diagnosis.reason}")
    before = history.version(in_force[name][0]) if name in in_force else None
    rows = [after.version(row.id) or row for row in rows]
    return Pinned(run_name, rows, names, before if before and before.id != rows[0].id else None)


def _pin(state: RunState, rows: Sequence[Version], name: str | None) -> None:
    ledger, ids = state.ledger, tuple(row.id for row in rows)
    records = {v.id: PinRecord(v.name, is_plain=not name) for v in rows if not (name and v.pinned)}
    hold(ledger, PINS, records, ids, f"{rows[0].name} was not pinned")
    if name and names_in_force(state.history.namings).get(name) != ids:
        _rename(state, [name], ids)


def _rename(state: RunState, names: Iterable[str], to: tuple[str, ...]) -> None:
    """The saves that are left without a name lose the pin that it had brought."""
    ledger, workspace, before = state.ledger, state.run.workspace, state.history.namings
    new = [Naming(name, to, workspace.now(), user_name(), workspace.host) for name in names]
    add_namings(ledger, new)
    named = {each for own in names_in_force([*before, *new]).values() for each in own}
    # Of all earlier names, since a command may have been killed at this point.
    left = {each for naming in before for each in naming.versions} - named
    pins = {each: ledger.read_or_warn(PINS, each) for each in left if ledger.has(PINS, each)}
    ledger.remove(PINS, [each for each, pin in pins.items() if pin and not pin.is_plain])
