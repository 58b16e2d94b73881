"""Brings versions from the archive into a run folder."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckptflow.archive.manifest import Manifest, as_written
from ckptflow.errors import CkptflowError, DamagedObjectError
from ckptflow.formats import rules
from ckptflow.log import log
from ckptflow.model.access import OPEN, PRIVATE, Access
from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.nodes import Node
from ckptflow.model.starts import Start
from ckptflow.model.versions import Group, Version
from ckptflow.rules.uses import Use
from ckptflow.runs.state import RunState
from ckptflow.sources.base import kind_at, status_at
from ckptflow.sources.locations import LOCAL
from ckptflow.text import some
from ckptflow.transfer.download import download
from ckptflow.transfer.objects import StoredObject, in_store
from ckptflow.workdir.locking import FolderLock
from ckptflow.workdir.moving import prepare_folder
from ckptflow.workdir.restoring import (
    Conflict,
    Placement,
    clear_staging,
    clear_strays,
    move_in,
    survey,
)


@dataclass(frozen=True, slots=True)
class Restored:
    run: str
    path: Path | str | None  # to resume from, a URI as a string; None if the run never saved
    checkpoints: Sequence[Version] = ()  # those that had to be fetched
    rollback: str | None = None  # in words, if the run is rolled back to it
    chosen: Sequence[Version] = ()  # the save at `path`, if it is known
    is_fallback: bool = False  # it is not the latest, but the one before
    in_the_way: Sequence[str] = ()  # whole saves that were passed over, and could not be moved
    start: Start | None = None  # None if the archive could not be told
    use: Use | None = None  # only `restore` may fetch a save that no job goes on from


def fetch(
    state: RunState,
    rows: Sequence[Version],
    root: Path,
    lock: FolderLock,
    conflict: Conflict,
    *,
    weights_only: bool = False,
    host: Node | None = None,
) -> list[Version]:
    """Returns those that were not there yet, each with the files that were wanted.

    `root` is a real path. One host of several gets its share. A `host` that only makes a copy
    gets all files, with its own where they differ.
    """
    workspace = state.run.workspace
    # A name holds one version; the first that asks for it gets it.
    rows = list({row.name: row for row in reversed(rows)}.values())[::-1]
    surveyed = []
    for manifest in (_part_of(state, row, root, host) for row in rows):
        save = manifest.version.checkpoint
        files = rules.weights_only(save) if weights_only else save.files
        surveyed.append(survey(root, _for_a_copy(state, manifest), files))
    if conflict == "refuse" and (paths := [path for each in surveyed for path in each.different]):
        raise CkptflowError(
            f"{root} already holds other content as {some(paths, 4)}. Nothing was changed. "
            "Choose another folder, or replace it with --force.",
            way_on="--force",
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
                lock.check()
                move_in(placements[index], root, conflict)
                workspace.fetched.update(_as_left(placements[index], root))
                placed.append(
                    placements[index].version._replace(checkpoint=placements[index].checkpoint)
                )
    clear_staging(root, [] if errors else surveyed)
    if errors:
        raise errors[0]
    return placed


def _as_left(placement: Placement, root: Path) -> Iterator[tuple[FileEntry, str]]:
    """Spares the next look at the folder a second reading of all that was just checked.

    Size and mtime are the manifest's, so a file that was written to since does not pass for it.
    """
    for file, stored in placement.missing:
        if status := status_at(LOCAL, f"{root}/{file.path}"):
            yield file._replace(token=status.token), stored.content.digest


def prepare_for(state: RunState, group: Group, folder: Path) -> Path:
    """The folder to restore into. A new one is no more open than the run's own was."""
    is_new = not kind_at(LOCAL, str(folder), follow=True)
    access = access_of_folder(state, group) if is_new else OPEN
    return prepare_folder(folder, state.run.settings.archive, access)


def access_of_folder(state: RunState, group: Group) -> Access:
    """Of the one in which this save was written."""
    with suppress(DamagedObjectError):  # fetching it will say so
        stored = state.ledger.manifest(group[0].id).objects[0]
        access = stored.access or state.ledger.access_for_a_copy(in_store([stored])[0].key, None)
        return access.of_run_folder if access != PRIVATE else PRIVATE
    return PRIVATE


def _for_a_copy(state: RunState, manifest: Manifest) -> Manifest:
    def limited(stored: StoredObject) -> StoredObject:
        key = in_store([stored])[0].key
        return replace(stored, access=state.ledger.access_for_a_copy(key, stored.access))

    return replace(manifest, objects=tuple(map(limited, manifest.objects)))


def _part_of(state: RunState, row: Version, root: Path, host: Node | None) -> Manifest:
    """A job of another size may need any file."""
    run, manifest = state.run, state.ledger.manifest(row.id)
    shards = [file for file in manifest.variants if file.role in ("weights", "optimizer")]
    if (node := run.node or host) and node.total == manifest.nodes:
        if node.is_renumbered and shards:
            raise node.refusal(f"Each host of {row.name} has its own {as_written(shards[0].path)}")
        paths = dict.fromkeys(as_written(file.path) for file, _ in manifest.files)
        is_all = node.is_renumbered or node is host
        return (
            manifest.as_held_by(node.number, paths) if is_all else manifest.as_seen_by(node.number)
        )
    if shards:
        first = run.settings.commands.hint(
            "resume", root, name=run.name, node=f"0/{manifest.nodes}"
        )
        log.warning(
            f"The hosts of {manifest.version.name} wrote different tensors under one name "
            f"({shards[0].path.rpartition('/')[2]}), and only one host's are restored. "
            f"{first} gives the first host its own; each other host gives its own number."
        )
    return manifest.as_seen_by(None)
