"""What a pass did, as plain values."""

from collections.abc import Iterable
from typing import Any

from ckptflow.lifecycle.parse import Pass
from ckptflow.model.history import Finding
from ckptflow.settings import FailOn

_LEVELS = ("info", "warning", "error", "never")


def reaches(findings: Iterable[Finding], level: FailOn) -> bool:
    return any(_LEVELS.index(finding.severity) >= _LEVELS.index(level) for finding in findings)


def finding_rows(run: str, findings: list[Finding]) -> list[dict[str, Any]]:
    if not findings:
        return []
    from ckptflow.catalog.tables import findings_table

    return list(findings_table(run, findings).to_pylist())


def catalog_rows(work: Pass) -> dict[str, list[dict[str, Any]]]:
    """The rows of the pass's runs in `checkpoints`, and their open ones in `findings`."""
    from ckptflow.catalog.tables import checkpoints_table

    checkpoints, findings = [], []
    for run in {run.name: run for run in work.runs}.values():  # two folders can be one run
        with run.guarded():
            history = run.files.read(run.note) if run.skipped else run.history
            checkpoints += checkpoints_table(run.name, history.versions).to_pylist()
            findings += finding_rows(run.name, run.findings)
    return {"checkpoints": checkpoints, "findings": findings}


def summary(work: Pass) -> dict[str, Any]:
    return {
        "runs": [
            {
                "run": run.name,
                "checkpoints": (totals := run.totals).statuses,
                "latest": totals.latest,
                "archived": totals.archived,
                "uploaded": run.uploaded,
                "uploaded_bytes": run.uploaded_bytes,
                "pruned": run.pruned,
                "expired": run.expired,
            }
            for run in work.runs
        ],
        "errors": [str(error) for error in work.errors],
    }
