"""What a pass did and found."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptflow.catalog.last_pass import LastPass, Totals
from ckptflow.errors import CkptflowError, Errors, distinct_errors
from ckptflow.lifecycle.parse import ParsedRun
from ckptflow.model.advice import Adviser
from ckptflow.model.findings import Finding
from ckptflow.model.history import History
from ckptflow.model.versions import Version
from ckptflow.runs.advising import adviser_of
from ckptflow.runs.state import Run, RunState
from ckptflow.scan.run_files import LeftOut
from ckptflow.settings import FailOn

_LEVELS = ("info", "warning", "error", "never")


def reaches(findings: Iterable[Finding], level: FailOn) -> bool:
    return any(_LEVELS.index(finding.severity) >= _LEVELS.index(level) for finding in findings)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResult:
    run: Run
    history: History | None = None  # None if the run was skipped, or could not be read
    last_pass: LastPass | None  # None if it could not be read
    here: Collection[str] = ()  # the versions in the folder that was scanned
    in_sight: Collection[str] = ()  # those of them that are not set aside
    errors: Errors = ()
    uploaded: Sequence[Version] = ()
    pruned: Sequence[Version] = ()
    expired: Sequence[Version] = ()
    slimmed: Sequence[Version] = ()
    left_out: Sequence[LeftOut] | None = None  # only `check` counts it
    latest_here: Sequence[Version] | None = None  # what `latest` would print; only `check` tells

    @classmethod
    def of(cls, parsed: ParsedRun, state: RunState | None = None) -> "RunResult":
        """With the run's `state`, if that has moved on since it was parsed."""
        result = cls(run=parsed.run, last_pass=parsed.unchanged_since, errors=parsed.errors)
        if state := state or parsed.state:
            result = replace(result, history=state.history, last_pass=state.last_pass)
            return replace(result, here=state.here, in_sight=state.in_sight)
        return result

    @property
    def name(self) -> str:
        return self.run.name

    @property
    def skipped(self) -> bool:
        return self.history is None and self.last_pass is not None

    @property
    def findings(self) -> list[Finding]:
        """The open ones."""
        known = self.last_pass or LastPass()
        findings = self.history.unacknowledged if self.history else known.findings
        only = self.run.folder and self.run.scan.only
        return [finding for finding in findings if not only or finding.name == only]

    @property
    def totals(self) -> Totals:
        return Totals.of(self.history) if self.history else (self.last_pass or LastPass()).totals

    @property
    def adviser(self) -> Adviser:
        """On its warnings and errors."""
        findings = [finding for finding in self.findings if finding.severity != "info"]
        versions = self.history.versions if self.history else ()
        return adviser_of(self.run, findings, self.totals, versions)

    @property
    def latest(self) -> str | None:
        if self.latest_here is None:
            return self.totals.latest
        return next((row.name for row in self.latest_here), None)

    @property
    def uploaded_bytes(self) -> int:
        return sum(row.size or 0 for row in self.uploaded)

    def summary(self) -> dict[str, Any]:
        totals = self.totals
        return {
            "run": self.name,
            "checkpoints": totals.statuses,
            "gone": totals.gone,
            "latest": self.latest,
            "archived": totals.archived,
            "uploaded": [row.name for row in self.uploaded],
            "uploaded_bytes": self.uploaded_bytes,
            "pruned": [row.name for row in self.pruned],
            "expired": [row.name for row in self.expired],
            "slimmed": [row.name for row in self.slimmed],
        }


@dataclass(frozen=True, slots=True)
class PassResult:
    runs: Sequence[RunResult]
    own_errors: Errors = ()  # those of no one run

    @property
    def errors(self) -> list[CkptflowError]:
        of_runs = (error for run in self.runs for error in run.errors)
        return list(distinct_errors([*self.own_errors, *of_runs]))

    @property
    def findings(self) -> list[tuple[str, Finding]]:
        return [(run.name, finding) for run in self.runs for finding in run.findings]
