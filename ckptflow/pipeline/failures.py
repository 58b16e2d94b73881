"""Keeps the note from which `upload_failed` is raised."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from ckptflow.catalog.failures import FailureNotes
from ckptflow.errors import CkptflowError, ForeignRunError, StoreError, TransientStoreError
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.history import UploadFailure
from ckptflow.model.nodes import Node
from ckptflow.pipeline.backlog import backlog_of
from ckptflow.rules.unsafe import sighting_of, sighting_of_a_part, still_unsent
from ckptflow.runs.loading import merged_again
from ckptflow.runs.search import RunFolder
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.text import abridged


def with_outcome(state: RunState, errors: Sequence[CkptflowError]) -> RunState:
    """After the archive stage, with the finding raised or closed."""
    run, before = state.run, state.failure
    if not (errors or before) or run.folder is None or _is_foreign(errors):
        return state
    unsent = {row.id: row.name for row in backlog_of(state)}
    host = run.workspace.place(run.scan.root).host
    if errors and unsent:
        failure = _note(run.workspace, run.name, host, unsent, errors[0], before)
        return merged_again(replace(state, failure=failure))
    is_own = before and before.host == host
    if before and ((is_own and not unsent) or not still_unsent(state.history, before)):
        FailureNotes(run.workspace.catalog).remove(run.name)
        return merged_again(replace(state, failure=None))
    return state


def note_parts(
    run: Run,
    node: Node,
    unsent: Collection[str],
    errors: Sequence[CkptflowError],
    before: UploadFailure | None,
) -> None:
    """For one of several hosts. A part is no version, so its note holds until this host sends."""
    if _is_foreign(errors):
        return
    if errors and (saves := {name: name for name in unsent}):
        _note(run.workspace, run.name, run.workspace.host, saves, errors[0], before, node)
    elif before and set(unsent).isdisjoint(before.saves.values()):
        FailureNotes(run.workspace.catalog).remove(run.name, node.number)


def _is_foreign(errors: Sequence[CkptflowError]) -> bool:
    """Such saves are no part of the run, so its owner hears nothing of them."""
    return any(isinstance(error, ForeignRunError) for error in errors)


def note_outage(workspace: Workspace, folders: Iterable[RunFolder], error: StoreError) -> None:
    """The archive cannot even tell which runs these are, or which saves it has."""
    for folder in (each for each in folders if not each.in_place):
        scan, now = folder.scan, workspace.now()
        failure = UploadFailure(
            run=folder.name or scan.name,
            host=workspace.place(scan.root).host,
            saves={
                sighting_of(s): s.name for s in scan.checkpoints if not (s.listed or s.problems)
            },
            error=_text_of(error),
            since=now,
            at=now,
            only_for=None if folder.name else scan.root,
        )
        FailureNotes(workspace.catalog).write(failure, only_here=_shares_the_archive(workspace))


def note_outage_of_a_host(
    workspace: Workspace, run: str, node: Node, unit: str, save: Checkpoint, error: CkptflowError
) -> None:
    """The archive cannot tell which parts it has, so the newest is taken to be at risk."""
    _note(workspace, run, workspace.host, {sighting_of_a_part(save): unit}, error, None, node)


def _text_of(error: CkptflowError) -> str:
    return abridged(str(error).rstrip("."), 400)


def _shares_the_archive(workspace: Workspace) -> bool:
    return workspace.catalog.uri().startswith(f"{workspace.archive.uri().rstrip('/')}/")


def _note(
    workspace: Workspace,
    run: str,
    host: str,
    saves: Mapping[str, str],
    error: CkptflowError,
    before: UploadFailure | None,
    node: Node | None = None,
) -> UploadFailure:
    now = workspace.now()
    failure = UploadFailure(
        run=run,
        host=f"{host} ({node})" if node else host,  # containers may share a host name
        node=node.number if node else None,
        saves=dict(saves),
        error=_text_of(error),
        since=before.since if before else now,
        at=now,
    )
    # A job that is about to be killed must not wait for the same silent store once more.
    is_silent = isinstance(error, TransientStoreError) and _shares_the_archive(workspace)
    FailureNotes(workspace.catalog).write(failure, only_here=is_silent)
    return failure
