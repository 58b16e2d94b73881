"""Brings versions from the archive into a run folder, and tells the archive so."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ckptflow.archive.records import ROLLBACKS, RollbackRecord
from ckptflow.errors import CkptflowError, StoreError
from ckptflow.formats import rules
from ckptflow.lifecycle.catalog import catalog_if_possible
from ckptflow.log import log
from ckptflow.model.history import Rollback
from ckptflow.model.versions import Place, Version
from ckptflow.runs.state import RunState
from ckptflow.text import some
from ckptflow.transfer.download import download
from ckptflow.workdir.pointers import mark_rollback
from ckptflow.workdir.restoring import Conflict, clear_staging, clear_strays, move_in, survey


@dataclass(frozen=True, slots=True)
class Restored:
    run: str
    path: Path | None  # to resume from; None if the run never saved
    checkpoints: Sequence[Version] = ()  # those that had to be fetched


def fetch(
    state: RunState,
    rows: Sequence[Version],
    root: Path,
    conflict: Conflict,
    *,
    weights_only: bool = False,
) -> list[Version]:
    """Returns those that were not there yet. `root` is a real path, and its folder is locked."""
    workspace = state.run.workspace
    # A name holds one version; the first that asks for it gets it.
    rows = list({row.name: row for row in reversed(rows)}.values())[::-1]
    surveyed = []
    for manifest in (state.ledger.manifest(row.id) for row in rows):
        save = manifest.version.save
        files = rules.weights_only(save) if weights_only else save.files
        surveyed.append(survey(root, manifest, files))
    if conflict == "refuse" and (paths := [path for each in surveyed for path in each.different]):
        raise CkptflowError(
            f"{root} already holds other content as {some(paths, 4)}. Nothing was changed. "
            "Choose another folder, or replace it with --force."
        )
    placements = [placement for placement in surveyed if placement.missing]
    for placement in placements:
        clear_strays(placement)
    batches = [placement.downloads for placement in placements]
    total = sum(job.stored.content.size for batch in batches for job in batch)
    errors, placed = [], []
    with (
        workspace.meter(f"restore {state.run.name}", total) as progress,
        closing(download(workspace.archive, batches, workspace.transfer, progress)) as results,
    ):
        for index, error in results:
            if error:
                errors.append(error)
            else:
                move_in(placements[index], root, conflict)
                placed.append(placements[index].version)
    clear_staging(root, [] if errors else surveyed)
    if errors:
        raise errors[0]
    return placed


def record_restore(
    state: RunState,
    root: Path,
    fetched: Sequence[Version],
    rollback: Rollback | None = None,
    *,
    continues: bool = True,
) -> None:
    """Tell the archive what happened, if the credentials allow it."""
    run, workspace = state.run, state.run.workspace
    here = Place(workspace.host, str(root))
    try:
        if rollback:
            state.ledger.append(ROLLBACKS, "to", RollbackRecord(*rollback))
        if continues and workspace.registry().by_place().get(here) != run.name:
            workspace.update_registry(lambda old: old.with_places({here: run.name}, as_home=False))
        for row in fetched:
            state.ledger.log(workspace.event("restored", row))
    except StoreError as error:
        if rollback:
            mark_rollback(root, rollback)
        log.info(f"The archive was not told of this restore: {error}")
        return
    if fetched or rollback:
        catalog_if_possible(run)
