"""The one value that every stage takes and returns: a run, with what was found and done so far."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

from ckptflow.catalog.last_pass import LastPass, Totals
from ckptflow.errors import CkptflowError, Errors, collecting, distinct_errors
from ckptflow.model.advice import Adviser
from ckptflow.model.findings import Finding
from ckptflow.model.history import History
from ckptflow.model.versions import Version
from ckptflow.rules.best import Best
from ckptflow.rules.retention import Decision
from ckptflow.runs.advising import adviser_of
from ckptflow.runs.state import Run, RunState
from ckptflow.scan.run_files import LeftOut
from ckptflow.settings import FailOn

Stage = Callable[["RunResult"], "RunResult"]
PolicyName = Literal["prune", "expire", "slim"]  # in the order in which they apply
_LEVELS = ("info", "warning", "error", "never")


def reaches(findings: Iterable[Finding], level: FailOn) -> bool:
    return any(_LEVELS.index(finding.severity) >= _LEVELS.index(level) for finding in findings)


@dataclass(frozen=True, slots=True)
class Plan:
    """What one policy decided for one run, whether or not that was carried out."""

    run: str
    policy: PolicyName
    decisions: Sequence[Decision]
    due: Mapping[str, float] = field(default_factory=dict)  # when each marked version may go
    exactly_freed: int | None = None  # bytes, where compressed versions go
    dropped: Mapping[str, int] = field(default_factory=dict)  # by `slim`: bytes of each version
    frees_space: bool = True  # False where the bucket keeps what is deleted
    best: Best | None = None  # among all the run's saves that are somewhere
    to_archive: str | None = None  # the command, if saves stay on disk for lack of a copy

    def action(self, keep: bool) -> str:
        return "keep" if keep else "slim" if self.policy == "slim" else "delete"

    def size_of(self, row: Version) -> int:
        """What deleting it, or slimming it, takes away, before compression."""
        return self.dropped.get(row.id, row.size or 0)

    @property
    def freed(self) -> int:
        sizes = sum(self.size_of(each.version) for each in self.decisions if not each.keep)
        return (sizes if self.exactly_freed is None else self.exactly_freed) * self.frees_space

    def facts_of(self, row: Version) -> dict[str, Any]:
        """What a person needs to judge a decision."""
        metric = self.best and self.best.metric
        return {
            "attempt": row.attempt,
            "health": row.health,
            "metric": metric,
            "metric_value": row.metrics.get(metric or ""),
            "is_best": bool(self.best and self.best.version == row.id),
        }

    def goes_after(self, version_id: str) -> str | None:
        at = self.due.get(version_id)
        return None if at is None else datetime.fromtimestamp(at, UTC).isoformat()


@dataclass(frozen=True, slots=True)
class RunResult:
    run: Run
    state: RunState | None = None  # None until it is loaded
    unchanged_since: LastPass | None = None  # then there is no need to load it
    errors: Errors = ()
    uploaded: Sequence[Version] = ()
    pruned: Sequence[Version] = ()
    expired: Sequence[Version] = ()
    slimmed: Sequence[Version] = ()
    plans: Sequence[Plan] = ()  # the last that were made
    left_out: Sequence[LeftOut] | None = None  # only `check` counts it
    latest_here: Sequence[Version] | None = None  # what `latest` would print; only `check` tells

    def through(self, *stages: Stage) -> "RunResult":
        """An error that a stage raises stays with this run, and the next stage still comes."""
        result = self
        for stage in stages:
            errors: list[CkptflowError] = []
            with collecting(errors, self.name):
                result = stage(result)
            result = result.with_errors(errors)
        return result

    def with_errors(self, errors: Iterable[CkptflowError]) -> "RunResult":
        return replace(self, errors=(*self.errors, *distinct_errors(errors)))

    @property
    def name(self) -> str:
        return self.run.name

    @property
    def history(self) -> History | None:
        return self.state.history if self.state else None

    @property
    def last_pass(self) -> LastPass | None:
        """None if the run could not be read."""
        return self.state.last_pass if self.state else self.unchanged_since

    @property
    def skipped(self) -> bool:
        return self.state is None and self.unchanged_since is not None

    @property
    def findings(self) -> list[Finding]:
        """The open ones."""
        only = self.run.folder and self.run.scan.only
        return [finding for finding in self._open if not only or finding.name == only]

    @property
    def _open(self) -> Sequence[Finding]:
        known = self.last_pass or LastPass()
        return self.history.unacknowledged if self.history else known.findings

    @property
    def totals(self) -> Totals:
        return Totals.of(self.history) if self.history else (self.last_pass or LastPass()).totals

    @property
    def adviser(self) -> Adviser:
        """On all its warnings and errors, also if the pass looked at only one save."""
        findings = [finding for finding in self._open if finding.severity != "info"]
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

    def through(self, *stages: Stage) -> "PassResult":
        """One run after the other, each through all of the stages."""
        return replace(self, runs=[each.through(*stages) for each in self.runs])

    @property
    def states(self) -> list[RunState]:
        return [each.state for each in self.runs if each.state]

    @property
    def plans(self) -> list[Plan]:
        return [plan for each in self.runs for plan in each.plans]

    @property
    def by_name(self) -> dict[str, RunResult]:
        """Of several folders of one run, the one that knows the most."""

        def recency(each: RunResult) -> tuple[int, bool]:
            return each.last_pass.revision if each.last_pass else -1, each.state is not None

        newest = {each.name: each for each in sorted(self.runs, key=recency)}
        return {each.name: newest[each.name] for each in self.runs}

    @property
    def errors(self) -> list[CkptflowError]:
        of_runs = (error for run in self.runs for error in run.errors)
        return list(distinct_errors([*self.own_errors, *of_runs]))

    @property
    def findings(self) -> list[tuple[str, Finding]]:
        return [(run.name, finding) for run in self.runs for finding in run.findings]
