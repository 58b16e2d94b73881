"""The first stage: find the runs, skip those that are unchanged, check and merge the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ckptflow.archive.ledger import Ledger
from ckptflow.catalog.run_files import RunFiles
from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.aside import has_leftovers, put_back
from ckptflow.lifecycle.naming import name_runs
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.sources import Searched, distinct, search, within
from ckptflow.lifecycle.workspace import Workspace, log, scan_options
from ckptflow.model.history import Finding

# pass: everything follows. upload: only the archive is written. look: nothing is written.
Purpose = Literal["pass", "upload", "look"]


@dataclass(slots=True)
class Pass:
    workspace: Workspace
    runs: list[RunWork] = field(default_factory=list)
    own_errors: list[CkptflowError] = field(default_factory=list)  # those of no one run

    @property
    def errors(self) -> list[CkptflowError]:
        errors = [*self.own_errors, *(error for run in self.runs for error in run.errors)]
        return list({str(error): error for error in errors}.values())

    @property
    def findings(self) -> list[tuple[str, Finding]]:
        return [(run.name, finding) for run in self.runs for finding in run.findings]

    @property
    def changed(self) -> list[RunWork]:
        return [run for run in self.runs if run.is_loaded]


def parse(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    *,
    purpose: Purpose = "pass",
    deep: bool = False,
) -> Pass:
    """Raises only if no source can be worked on; other errors are kept in the result."""
    settings, began = workspace.settings, workspace.now()
    results = search(sources, settings, scan_options(settings), name)
    registry = workspace.registry()
    work = Pass(workspace)
    found = distinct(results)
    present = {str(each.scan.origin) for each in found}
    unseen = {
        place.path: run
        for place, run in registry.by_place().items()
        if place.host == workspace.host and place.path not in present
    }
    for searched in results:
        if error := _judge_absences(workspace, searched, unseen):
            work.own_errors.append(error)
    if not found:
        raise max(work.own_errors, key=lambda error: error.exit_status)
    names, registry = name_runs(workspace, registry, found, record=purpose != "look")
    cataloged = workspace.catalog.list("checkpoints/") if purpose == "pass" else {}
    for run_name, each in zip(names, found, strict=True):
        run = RunWork(workspace, run_name, each)
        run.wanted_name, run.deep = registry.wanted.get(run_name), deep
        run.scanned_at = began
        run.watches = purpose == "pass"
        work.runs.append(run)
        with run.guarded():
            if purpose != "look" and has_leftovers(each.scan.root):
                with workspace.lock(run_name):
                    put_back(each.scan.root)
                run.scan_again()
            run.skipped = run.files.key("checkpoints") in cataloged and run.is_unchanged()
            if not run.skipped:
                run.load()
    return work


def _judge_absences(
    workspace: Workspace, searched: Searched, unseen: dict[str, str]
) -> CkptflowError | None:
    """Folders that the archive knows and the scan did not find keep their rows."""
    for path in within(searched.path, unseen):
        run = unseen[path]
        totals = RunFiles(workspace.catalog, run).read_note().totals
        if searched.error and (
            totals.statuses or Ledger(workspace.archive, run).names("manifests")
        ):
            return CkptflowError(
                f"{searched.path} is empty or absent, but the run {run} was there. Is its disk "
                f"mounted? No row was changed. If it is gone for good: ckptflow finish {run} --gone"
            )
        if totals.on_disk:
            log.warning(
                f"{path} is empty or absent, so the rows of {run} stay as they were. "
                f"If it is gone for good: ckptflow finish {run} --gone"
            )
    return searched.error
