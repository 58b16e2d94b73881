"""Closes findings that a person has dealt with. No rule on keeping or choosing changes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ckptflow.archive.acks import occurrence_of, write_acks
from ckptflow.errors import Errors, UsageError
from ckptflow.model.findings import SEVERITIES, Finding
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.runs.loading import after_writing, load, scanned_again, undo_command
from ckptflow.runs.opening import archived_runs_meant, for_each_run, open_run
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.text import near_names


@dataclass(frozen=True, slots=True)
class Acknowledged:
    run: str
    closed: Sequence[Finding]
    left_open: Sequence[tuple[Finding, str]]  # each with the reason
    kinds: Collection[str]  # of all its findings


def ack(
    workspace: Workspace, given: str, kinds: Collection[str] = ()
) -> tuple[list[Acknowledged], Errors]:
    registry = workspace.require_archive()
    names = archived_runs_meant(given, registry, workspace.archive.uri())
    done, errors = for_each_run(names, lambda n: _ack(open_run(workspace, registry, n), kinds))
    known = {*SEVERITIES, *(kind for each in done.values() for kind in each.kinds)}
    errors += tuple(
        UsageError(f"--kind {kind!r} is no kind of finding. {near_names(kind, known)}")
        for kind in kinds
        if kind not in known
    )
    return list(done.values()), errors


def _ack(run: Run, kinds: Collection[str]) -> Acknowledged:
    workspace = run.workspace
    with workspace.lock(run.name) as lock:
        shown = set(map(occurrence_of, run.tables.read()[0].open_findings))
        state = load(scanned_again(run))
        state.require_sound()
        findings = [f for f in state.history.unacknowledged if not kinds or f.kind in kinds]
        reasons = [(each, _why_it_stays_open(run, each, shown)) for each in findings]
        lock.check()
        if closed := [each for each, reason in reasons if not reason]:
            write_acks(state.ledger, closed, workspace.now())
            state.ledger.log(workspace.event("acknowledged"))
        write_catalog(after_writing(state), lock)
    left_open = [(each, reason) for each, reason in reasons if reason]
    return Acknowledged(run.name, closed, left_open, {f.kind for f in state.history.findings})


def _why_it_stays_open(run: Run, finding: Finding, shown: Collection[str]) -> str | None:
    """A rule that is in force stays in sight, and nobody has dealt with what nobody was shown."""
    if finding.kind == "two_writers":
        command = run.settings.commands.line("finish", run.name)
        return f"it holds back expiry. Once one job is stopped, this ends it: {command}"
    if finding.kind == "rolled_back":
        return f"it decides where the run resumes. The next save ends it, or: {undo_command(run)}"
    # `status` shows a failed upload from its note, before any pass has cataloged it.
    if occurrence_of(finding) not in shown and finding.kind != "upload_failed":
        command = run.settings.commands.line("ack", run.name, kind=finding.kind)
        return f"it is new ({finding.message.rstrip('.')}). To close it too: {command}"
    return None
