"""Finds out that a run is a fork, records it, and keeps its parent for as long as it exists."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptflow.archive.holds import JustExpiredError, hold_for_a_fork, read_forks, release_for_a_fork
from ckptflow.archive.layout import Home, short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import EXPIRED, MANIFESTS, ORIGINS
from ckptflow.errors import AccessDeniedError
from ckptflow.formats.rules import weights_only as weights_of
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.forks import Origin, mark_of_a_copy
from ckptflow.model.history import ArchiveView
from ckptflow.model.versions import Group, Version, known_saves
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.uris import is_uri, lies_in
from ckptflow.workdir.copies import copies_in


def origin_of(
    state: RunState, group: Group, copies: Sequence[Version], weights_only: bool
) -> Origin:
    """For a fork of this save, into whose folder `copies` were restored."""
    saves = [row.checkpoint for row in copies]
    if weights_only:
        saves = [save._replace(files=tuple(weights_of(save))) for save in saves]
    return Origin(
        home=state.ledger.home,
        run=state.run.name,
        name=group[0].name,
        step=group[0].step,
        versions=tuple(row.id for row in group),
        weights_only=weights_only,
        copies=frozenset(map(mark_of_a_copy, saves)),
    )


def unrecorded_origin(run: Run, rows: Sequence[Version]) -> Origin | None:
    """Of a run whose only saves so far, `rows`, are copies at most."""
    if run.folder is None or is_uri(run.scan.root):
        return None
    before = [row.checkpoint for row in known_saves(rows) if row.status == "complete"]
    origin = _of_its_copies(run, before)
    if not before or (origin and all(map(origin.is_copied_as, before))):
        return _of_the_job(run) or origin
    return None


def _of_the_job(run: Run) -> Origin | None:
    """`exec out --from` cannot know that its job will save into `out/weights`."""
    name = run.name
    while name := posixpath.dirname(name):
        top = run.workspace.last_registry().tops.get(name)
        if top and lies_in(run.scan.root, top.place.path):
            with suppress(AccessDeniedError):
                return run.workspace.ledger(name).newest(ORIGINS)
    return None


def _of_its_copies(run: Run, before: Sequence[Checkpoint]) -> Origin | None:
    noted = [each for each in copies_in(Path(run.scan.root)) if each.home != run.home]
    saves = [*before, *run.scan.known] if noted else []
    seen = [each for each in noted if any(map(each.is_copied_as, saves))]
    if not seen:  # the trainer may have rotated it away, or the folder was emptied for another job
        first = min((save.step or 0 for save in saves), default=0)
        seen = [each for each in noted[-1:] if each.step is not None and each.step < first]
    if not seen:
        return None
    origin = max(reversed(seen), key=lambda each: each.step or 0)  # as a trainer would choose
    parent = _ledger_of(run.workspace, origin)
    if not (parent and any(parent.has(kind, origin.versions[0]) for kind in (MANIFESTS, EXPIRED))):
        return None  # it came from another archive
    return replace(origin, copies=frozenset(mark for each in noted for mark in each.copies))


def _ledger_of(workspace: Workspace, origin: Origin) -> Ledger | None:
    name = workspace.run_at(origin.home)
    with suppress(AccessDeniedError):
        return workspace.ledger(name) if name else None
    return None


def with_todays_names(
    workspace: Workspace, archive: ArchiveView, unrecorded: Origin | None
) -> ArchiveView:
    """Records name a run by its home, which a rename does not change."""
    if origin := archive.origin or unrecorded:
        origin = replace(origin, run=workspace.run_at(origin.home) or origin.run)
    forks = {
        version_id: tuple(sorted(workspace.run_at(home) or home for home in homes))
        for version_id, homes in archive.forks.items()
    }
    return replace(archive, origin=origin, forks=forks)


def forks_of(workspace: Workspace, ledger: Ledger) -> list[str]:
    """Those that still exist, also if the list of runs has lost them."""

    def exists(home: str) -> bool:
        with suppress(AccessDeniedError):
            return bool(Ledger(ledger.store, home, Home(home)).names(ORIGINS))
        return True

    homes = {home for own in read_forks(ledger).values() for home in own}
    return sorted(name or h for h in homes if (name := workspace.run_at(h)) or exists(h))


def record_origin(workspace: Workspace, ledger: Ledger, origin: Origin) -> None:
    """In the fork first, so that forgetting it finds the hold. It may be repeated."""
    if (last := ledger.newest(ORIGINS)) is None or replace(last, run=origin.run) != origin:
        ledger.append(ORIGINS, short_hash(origin.versions), origin)
    try:
        if parent := _ledger_of(workspace, origin):
            stored = [each for each in origin.versions if parent.has(MANIFESTS, each)]
            hold_for_a_fork(parent, ledger.home, stored, origin.name)
        if last and last.versions != origin.versions:
            release_parents(workspace, ledger, but=origin)
    except AccessDeniedError:
        pin = workspace.settings.commands.line("pin", origin.run, version=origin.versions[0])
        workspace.warn_once(
            f"You may not write to {origin.run}, so its owner has to keep {origin.name} for the "
            f"fork {ledger.run}: {pin}"
        )


def record_if_forked(state: RunState, *, is_launched: bool = False) -> None:
    """A copy that is only looked at makes no fork."""
    history = state.history
    if history.origin and not state.ledger.names(ORIGINS):
        own = (row for row in known_saves(history.versions) if not row.is_copy)
        if is_launched or any(row.status == "complete" for row in own):
            with suppress(JustExpiredError):  # it is a fork all the same
                record_origin(state.run.workspace, state.ledger, history.origin)


def release_parents(workspace: Workspace, ledger: Ledger, but: Origin | None = None) -> None:
    for origin in _origins(ledger):
        with suppress(AccessDeniedError):  # then it could not be held either
            if parent := _ledger_of(workspace, origin):
                stays = but.versions if but and but.home == origin.home else ()
                release_for_a_fork(parent, ledger.home, stays)


def _origins(ledger: Ledger) -> Iterator[Origin]:
    return filter(None, (ledger.read_or_warn(ORIGINS, name) for name in ledger.names(ORIGINS)))
