"""Checks the archive against its manifests, and marks what is wrong for the next pass to repair.

It reads without the lock, which passes need meanwhile, and works with read-only credentials.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ckptflow.archive.ledger import STATE_FILES, Ledger
from ckptflow.archive.records import DAMAGED, MANIFESTS, SNAPSHOTS
from ckptflow.archive.run_files import check_run_files
from ckptflow.archive.snapshots import fetch_state_files
from ckptflow.catalog.last_pass import LastPass
from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.errors import (
    AccessDeniedError,
    CkptflowError,
    ColdObjectError,
    DamagedObjectError,
    Errors,
    StoreError,
    UsageError,
    collecting,
)
from ckptflow.log import log
from ckptflow.model.advice import fetch_a_copy
from ckptflow.model.checkpoints import Problem
from ckptflow.model.findings import Finding
from ckptflow.pipeline.catalog import catalog_if_possible
from ckptflow.pipeline.results import RunResult
from ckptflow.pipeline.values import with_values_of
from ckptflow.pipeline.verify import (
    READING,
    READING_NAME,
    Checked,
    ReadingRecord,
    find_damage,
    reading_so_far,
    with_sample,
)
from ckptflow.rules.findings import archive_findings, reconcile
from ckptflow.runs.loading import load
from ckptflow.runs.opening import archived_runs_meant
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.text import some
from ckptflow.transfer import sampling


@dataclass(frozen=True, slots=True)
class VerifiedRun:
    run: str
    versions: int = 0
    objects: int = 0
    size: int = 0
    findings: Sequence[Finding] = ()
    errors: Errors = ()
    last_pass: LastPass | None = None
    sampled: int | None = None  # bytes

    @property
    def verdict(self) -> str:
        return "damaged" if self.findings else "not finished" if self.errors else "sound"

    def summary(self) -> dict[str, object]:
        counts = {"versions": self.versions, "objects": self.objects, "bytes": self.size}
        sampled = {} if self.sampled is None else {"sampled_bytes": self.sampled}
        return {"run": self.run, **counts, **sampled}


@dataclass(frozen=True, slots=True)
class Verified:
    runs: Sequence[VerifiedRun]
    errors: Errors

    @property
    def findings(self) -> list[tuple[str, Finding]]:
        return [(each.run, finding) for each in self.runs for finding in each.findings]


def verify(
    workspace: Workspace,
    names: Sequence[str] = (),
    *,
    deep: bool = False,
    sample: float | None = None,
    steps: Steps = DIRECT,
) -> Verified:
    """The named runs, or all. `sample` is the fraction of each that is read."""
    if deep and sample:
        raise UsageError("A deep check reads every byte, so it takes no sample. Give one of them.")
    registry = workspace.require_archive()
    if not registry.runs.keys() >= set(names) or not names:  # the list may have lost some
        registry = workspace.with_unlisted_runs(registry)
    where = workspace.archive.uri()
    meant = (run for each in names for run in archived_runs_meant(each, registry, where))
    names = list(dict.fromkeys(meant))
    runs = [
        steps.attempts("verify", name, partial(_verify_run, workspace, name, deep, sample))[-1]
        for name in names or sorted(registry.readable)
    ]
    outbox = steps.outbox(workspace)
    outbox.announce(
        [RunResult(run=Run.of(workspace, r.run), unchanged_since=r.last_pass) for r in runs]
    )
    return Verified(runs, (*outbox.errors, *(error for each in runs for error in each.errors)))


def _verify_run(workspace: Workspace, name: str, deep: bool, sample: float | None) -> VerifiedRun:
    run = Run.of(workspace, name)
    errors: list[CkptflowError] = []
    with collecting(errors, run.name):
        ledger = run.open_ledger()
        stored = ledger.names(MANIFESTS)
        found, sampled = _find_all_damage(run, ledger, deep, sample)
        if deep:
            _read_unread_values(run, ledger, found)
        state = _record(run, ledger, found) or load(run)
        for row in state.history.unacknowledged_stretches if deep else ():
            log.warning(f"{run.name}: {row.diagnosis.kind}: {row.diagnosis.finding}.")
        return VerifiedRun(
            run.name,
            len(stored),
            len(found.objects),
            sum(stored.size for stored in found.objects),
            _findings(state, found),
            _with_thaws(state, found) + state.record_errors,
            state.last_pass,
            sampled,
        )
    return VerifiedRun(run.name, errors=tuple(errors))


def _with_thaws(state: RunState, found: Checked) -> Errors:
    """The errors, with one for all cold data. Only a restore asks for it back."""
    run, others = state.run, tuple(e for e in found.errors if not isinstance(e, ColdObjectError))
    if not (cold := [row for row in state.history.versions if row.id in found.cold]):
        return found.errors
    thaw = fetch_a_copy(run.settings.commands, run.name, cold[-1].name, cold[-1].id)
    message = (
        f"{run.name}: data of {some(row.name for row in cold)} is in cold storage, and was not "
        f"read. A restore requests a save's thaw, and says how long it takes: {thaw}"
    )
    return (*others, ColdObjectError(message))


def _find_all_damage(
    run: Run, ledger: Ledger, deep: bool, sample: float | None
) -> tuple[Checked, int | None]:
    stored, before = ledger.names(MANIFESTS), reading_so_far(ledger)
    etags, next_sample, sampled = dict(before.etags), before.next_sample, None
    found = find_damage(run, ledger, stored, deep=deep, read_as=etags)
    if sample:
        start = _sample_start(run, ledger, before, sample)
        blocks, next_sample = sampling.sample(found.objects, sample, start)
        found, sampled = with_sample(run, ledger, found, blocks)
    now = ReadingRecord({k: v for k, v in etags.items() if k in found.users}, next_sample)
    if now != before:
        _note(ledger, now)
    damaged, errors = dict(found.damaged), found.errors
    # Only reading every byte can clear a mark: a quick check may not see what a deep one saw.
    doubted = [name for name in ledger.names(DAMAGED) if name in stored and name not in damaged]
    if doubted and not deep:
        again = find_damage(run, ledger, doubted, deep=True)
        damaged, errors = damaged | dict(again.damaged), errors + again.errors
        found = replace(found, cold=again.cold)
    still_there = run.open_ledger()  # an expiry or a slimming may have run meanwhile
    damaged = {
        name: each
        for name, each in damaged.items()
        if still_there.has(MANIFESTS, name) and still_there.kind_of(name) is ledger.kind_of(name)
    }
    try:
        if snapshot := ledger.newest(SNAPSHOTS):
            fetch_state_files(ledger, snapshot)
        check_run_files(ledger)
    except DamagedObjectError as error:
        damaged[STATE_FILES] = [error]
    return replace(found, damaged=damaged, errors=errors), sampled


def _sample_start(run: Run, ledger: Ledger, before: ReadingRecord, share: float) -> int:
    """Where the last one ended. A reader who cannot note that moves on by the day."""
    if before.next_sample is not None and _note(ledger, before):
        return before.next_sample
    return int(run.workspace.now() // 86400) * int(share * sampling.RING) % sampling.RING


def _note(ledger: Ledger, record: ReadingRecord) -> bool:
    try:
        ledger.write(READING, READING_NAME, record)
    except StoreError:  # what was found matters more
        return False
    return True


def _read_unread_values(run: Run, ledger: Ledger, found: Checked) -> None:
    state = load(run, ledger)
    rows = [row for row in state.history.versions if row.restorable and row.is_unread]
    with_values_of(state, [row for row in rows if row.id not in found.damaged], record=True)


def _record(run: Run, ledger: Ledger, found: Checked) -> RunState | None:
    try:
        for version_id, errors in found.damaged.items():
            ledger.mark_damaged(version_id, errors)
        if not found.errors:
            ledger.remove(DAMAGED, [n for n in ledger.names(DAMAGED) if n not in found.damaged])
        ledger.log(run.workspace.event("verified"))
    except AccessDeniedError as error:
        log.info(f"What was found could not be recorded: {error}")
        return None
    return catalog_if_possible(run)


def _findings(state: RunState, found: Checked) -> list[Finding]:
    """What the catalog would say, whether or not it could be written."""
    damage = dict(state.archive.damage)
    damage |= {v: [Problem(e.kind, str(e)) for e in each] for v, each in found.damaged.items()}
    rows = tuple(row._replace(damaged=row.id in damage) for row in state.history.versions)
    history = replace(state.history, versions=rows)
    raised = archive_findings(history, replace(state.archive, damage=damage))
    run = state.run
    history = reconcile(history, raised, lambda _: False, run.settings, run.workspace.now())
    return [finding for finding in history.open_findings if finding.origin == "archive"]
