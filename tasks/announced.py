"""Which of a run's findings were announced. It lies beside the catalog, which outlives a server."""

import json
from dataclasses import asdict, dataclass, field
from uuid import NAMESPACE_URL, UUID, uuid5

from ckptflow.archive.layout import encode, run_token, short_hash
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.model.history import Finding

_RECENT = 3600.0  # seconds


def finding_id(finding: Finding) -> str:
    return short_hash(*finding.key)


def is_recent(finding: Finding, now: float) -> bool:
    """Whether a finding is worth announcing when its run is seen for the first time."""
    if finding.kind == "stalled" or finding.origin == "archive":
        return True
    if finding.occurred_at is None:
        return finding.severity == "error"
    return now - finding.occurred_at < _RECENT


def _key(run: RunWork) -> str:
    return f"_passes/announced/{run_token(run.name)}.json"


@dataclass(frozen=True, slots=True)
class Announced:
    # The open findings, by id, each with what the event of its end will need.
    findings: dict[str, dict[str, str | None]] = field(default_factory=dict)
    revision: int = 0  # 0: the run was never seen by a flow

    @classmethod
    def read(cls, run: RunWork) -> "Announced":
        """One that cannot be read counts as none, so that only recent findings are repeated."""
        try:
            record = json.loads(run.workspace.catalog.get(_key(run)) or b"")
            return cls(dict(record["findings"]), int(record["revision"]))
        except (ValueError, KeyError, TypeError):
            return cls()

    def covers(self, findings: list[Finding]) -> bool:
        return self.revision > 0 and self.findings.keys() == set(map(finding_id, findings))

    def event_id(self, run: RunWork, what: str, finding: str) -> UUID:
        """The same until the record advances: a pass that repeats a killed one repeats its ids."""
        parts = (run.workspace.archive.uri(), run.name, self.revision, what, finding)
        return uuid5(NAMESPACE_URL, short_hash(*parts, size=16))

    def advance(self, run: RunWork, findings: list[Finding]) -> None:
        known = {finding_id(f): {"kind": f.kind, "name": f.name} for f in findings}
        run.workspace.catalog.put(_key(run), encode(asdict(Announced(known, self.revision + 1))))
