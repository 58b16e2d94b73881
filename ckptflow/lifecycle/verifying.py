"""Checks the archive against its manifests, and marks what is wrong for the next pass to repair."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ckptflow.archive.ledger import STATE_FILES, Ledger, in_parallel
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.snapshots import fetch_state_files
from ckptflow.errors import AccessDeniedError, CkptflowError, DamagedObjectError
from ckptflow.history.findings import archive_findings
from ckptflow.lifecycle.cataloging import catalog_if_possible
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import Workspace, log
from ckptflow.model.history import Finding
from ckptflow.model.saves import Problem
from ckptflow.transfer.confirm import confirm


@dataclass(slots=True)
class Verified:
    versions: int = 0
    objects: int = 0
    size: int = 0
    damaged: dict[str, list[DamagedObjectError]] = field(default_factory=dict)  # by version
    findings: list[Finding] = field(default_factory=list)


def mark_damaged(ledger: Ledger, version_id: str, errors: Iterable[CkptflowError]) -> None:
    problems = [(e.kind, str(e)) for e in errors if isinstance(e, DamagedObjectError)]
    if problems:
        ledger.write("damaged", version_id, {"problems": problems})


def _find_damage(run: RunWork, version_ids: Sequence[str], deep: bool) -> Verified:
    ledger, result = run.ledger, Verified(versions=len(version_ids))
    owners: dict[str, str] = {}
    objects = []
    for version_id, manifest in zip(
        version_ids, in_parallel(ledger.try_manifest, version_ids), strict=True
    ):
        if isinstance(manifest, Manifest):
            objects += [stored for _, stored in manifest.objects]
            owners |= {stored.key: version_id for _, stored in manifest.objects}
        else:
            result.damaged[version_id] = [manifest]
    result.objects, result.size = len(objects), sum(stored.blob.size for stored in objects)
    with run.workspace.meter(f"verify {run.name}", result.size) as progress:
        wrong = confirm(
            ledger.store,
            objects,
            run.workspace.transfer,
            progress,
            level="deep" if deep else "quick",
        )
    for stored, error in wrong:
        if isinstance(error, DamagedObjectError):
            result.damaged.setdefault(owners[stored.key], []).append(error)
        else:
            run.keep_error(error)
    return result


def check_versions(run: RunWork, version_ids: Sequence[str], *, deep: bool) -> Verified:
    """Check some versions and mark the damaged ones. Needs the run's lock."""
    result = _find_damage(run, version_ids, deep)
    for version_id, errors in result.damaged.items():
        mark_damaged(run.ledger, version_id, errors)
    return result


def open_for_verifying(workspace: Workspace, names: Sequence[str] = ()) -> list[RunWork]:
    """The named runs, or all."""
    registry = workspace.require_archive()
    for name in names:
        registry.require(name, workspace.archive.uri())
    return [RunWork(workspace, name) for name in names or sorted(registry.runs)]


def verify_run(run: RunWork, *, deep: bool = False) -> Verified:
    """Reads without the lock, which passes need meanwhile; works with read-only credentials."""
    with run.guarded():
        return _verify(run, deep)
    return Verified()


def _verify(run: RunWork, deep: bool) -> Verified:
    ledger = run.ledger
    stored, suspects = ledger.names("manifests"), ledger.names("damaged")
    result = _find_damage(run, stored, deep)
    # Only reading every byte can clear a mark: a quick check may not see what a deep one saw.
    if not deep and (doubted := [v for v in suspects if v in stored and v not in result.damaged]):
        result.damaged |= _find_damage(run, doubted, deep=True).damaged
    if snapshot := ledger.newest("state"):
        try:
            fetch_state_files(ledger, snapshot)
        except DamagedObjectError as error:
            result.damaged[STATE_FILES] = [error]
    still_there = Ledger(ledger.store, run.name)  # an expiry may have run meanwhile
    for version_id in [v for v in result.damaged if v != STATE_FILES]:
        if not still_there.has("manifests", version_id):
            del result.damaged[version_id]
    try:
        for version_id, errors in result.damaged.items():
            mark_damaged(ledger, version_id, errors)
        if not run.errors:
            ledger.remove("damaged", [name for name in suspects if name not in result.damaged])
        ledger.log(run.workspace.event("verified"))
    except AccessDeniedError as error:
        log.info(f"What was found could not be recorded: {error}")
    else:
        catalog_if_possible(run)
    result.findings = _findings(run, result)
    return result


def _findings(run: RunWork, result: Verified) -> list[Finding]:
    """What the catalog would say, whether or not it could be written."""
    if not run.is_loaded:
        run.load()
    for version_id, errors in result.damaged.items():
        run.facts.damage[version_id] = [Problem(error.kind, str(error)) for error in errors]
    for row in run.history.versions:
        row.damaged = row.id in run.facts.damage
    run.record(archive_findings(run.history, run.facts), lambda finding: False)
    return [finding for finding in run.findings if finding.origin == "archive"]
