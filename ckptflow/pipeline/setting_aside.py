"""Makes a folder look as it did when the chosen save had just been written."""

import errno
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ckptflow.errors import CkptflowError
from ckptflow.lineage.times import last_activity
from ckptflow.log import log
from ckptflow.model.checkpoints import PointerFile
from ckptflow.model.versions import Group, Version
from ckptflow.pipeline.pointers import is_misled, links_to_turn, malformed_pointers, point_at
from ckptflow.rules.in_the_way import coming_back, fixed_names, in_the_way
from ckptflow.rules.selection import trainers_best
from ckptflow.runs.aside import kind_for
from ckptflow.runs.search import rescan
from ckptflow.runs.state import RunState
from ckptflow.sources.aside import FOLDER
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.text import some
from ckptflow.workdir import in_place
from ckptflow.workdir.locking import FolderLock
from ckptflow.workdir.moving import units
from ckptflow.workdir.occupancy import enclosing_job, other_job
from ckptflow.workdir.pointers import keep_recognisable, redirect_link, write_pointer_file
from ckptflow.workdir.pruning import can_delete_in
from ckptflow.workdir.restoring import copy_save, remove_copy
from ckptflow.workdir.writers import await_quiet


class Moves(NamedTuple):
    out: Sequence[Version]
    back: Sequence[Version]


def plan_moves(state: RunState, chosen: Group, wanted: Sequence[Version] = ()) -> Moves:
    """`wanted` will be fetched, which also mends a flawed copy under the same name."""
    history, in_sight = state.history, state.in_sight
    fetched, saves = {row.name for row in wanted}, {row.save_key for row in wanted}
    out = in_the_way(history, chosen, in_sight)
    out = [
        row for row in out if row.name not in fetched or (row.sound and row.save_key not in saves)
    ]
    if not (chosen and state.aside):
        return Moves(out, [])
    needed = [*chosen, *trainers_best(history, chosen)]
    staying = {v.name: v for v in history.versions if v.id in in_sight and v not in out}
    back = coming_back(history, needed, state.aside)
    back = [row for row in back if row.name not in fetched]
    back = [row for row in back if row in needed or row.name not in staying]
    return Moves([*out, *(staying[row.name] for row in back if row.name in staying)], back)


def has_changed(state: RunState, moves: Moves, wanted: Sequence[Version], top: Path) -> bool:
    """Whether a trainer has saved while it was watched. Raises if a job is at work there."""
    run, root = state.run, Path(state.run.scan.root)
    paths = list({unit: None for row in [*wanted, *moves.out] for unit in units(row.checkpoint)})
    if await_quiet(root, paths, run.settings.timers.writer):
        return True
    if not (moves.out or moves.back):
        return False
    assert run.folder
    if (((again := rescan(run.folder)) and again.checkpoints) or ()) != run.scan.checkpoints:
        return True
    saved_at = max((last_activity(row.checkpoint) for row in moves.out), default=0)
    # Hosts may share the folder. The leases have shown that no other job is there.
    if not (run.node and enclosing_job()) and (job := other_job({root, top}, saved_at)):
        names = some(row.name for row in moves.out or moves.back)
        raise CkptflowError(
            f"{names} would have to be moved before a job starts in {root}, but {job}. "
            "Nothing was changed. Stop that job, or let it finish, and run again."
        )
    return False


def carry_out(state: RunState, moves: Moves, chosen: Group, lock: FolderLock) -> None:
    scan, root = state.run.scan, lock.root
    try:
        in_sight = state.in_sight
        parts = {row.name for row in chosen if row.id in in_sight}
        for name, original in scan.copies.items():
            if original not in parts:
                remove_copy(root, name)
        # Links and pointer files first: one that leads to nothing no longer shows what it is.
        leaving = {row.name for row in moves.out}
        for link, heir in (heirs := links_to_turn(state, chosen, leaving)).items():
            redirect_link(root, link, heir)
        if chosen and (moves.back or (moves.out and is_misled(state, chosen))):
            point_at(state, chosen, root, redirect=True, leaving=leaving)
        for row in (*chosen, *moves.out) if moves.out else ():
            keep_recognisable(root, row.checkpoint)
        for row in reversed(moves.out):
            links = [k for k, to in scan.links.items() if to == row.name and k not in heirs]
            links += [path for path, to in scan.pointers if to == row.name and not chosen]
            lock.check()
            in_place.set_aside(root, row.id, [*units(row.checkpoint), *links], kind_for(scan, row))
        for path in () if chosen else {*dict(scan.pointers), *malformed_pointers(scan)}:
            write_pointer_file(root, PointerFile(path, None))
    except OSError as error:
        if error.errno != errno.EROFS and (error.errno != errno.EACCES or can_delete_in(str(root))):
            raise
        log.warning(f"{root} cannot be written, so the saves that were passed over stay there.")
        return
    if moves.out:
        names = some((row.name for row in moves.out), 5)
        log.info(f"Set aside {names}, in {root / FOLDER}.")
    places = {each.version: each for each in scan.aside}
    for row in moves.back:
        lock.check()
        in_place.bring_back(root, places[row.id], units(row.checkpoint))
    if moves.back:
        log.info(f"Brought back {some((row.name for row in moves.back), 5)}.")


def fill_fixed_names(state: RunState, chosen: Group, moves: Moves, root: Path) -> None:
    """A script that asks for `last.ckpt` and finds none starts from scratch."""
    moved = {*state.aside, *(row.id for row in moves.out)}
    for name, part in fixed_names(state.history, chosen, moved).items():
        if kind_at(LOCAL, str(root / name)):
            continue
        try:
            copy_save(root, part.name, name)
        except OSError as error:
            log.warning(f"{name} could not be made a copy of {part.name}: {error.strerror}.")
        else:
            log.info(f"{name} is now a copy of {part.name}.")
