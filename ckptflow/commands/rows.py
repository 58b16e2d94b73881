"""A pass's result as plain rows, for `--json` and for Python."""

from collections.abc import Sequence
from typing import Any

from ckptflow.errors import CkptflowError, collecting
from ckptflow.model.findings import Finding
from ckptflow.model.history import History
from ckptflow.pipeline.results import PassResult, RunResult
from ckptflow.scan.run_files import LeftOut


def pass_rows(
    result: PassResult, errors: list[CkptflowError], *, list_left_out: bool = False
) -> dict[str, list[dict[str, Any]]]:
    """The runs' rows in `checkpoints`, their open ones in `findings`, and what was done."""
    from ckptflow.catalog.tables import checkpoints_table

    checkpoints, findings = [], []
    for each in result.by_name.values():
        with collecting(errors, each.name):
            if each.skipped:
                checkpoints += each.run.tables.checkpoint_rows()
            else:
                history = each.history or History()
                checkpoints += checkpoints_table(each.name, history.versions).to_pylist()
            findings += finding_rows(each.name, each.findings)
    runs = [_summary(run, list_left_out) for run in result.runs]
    return {"checkpoints": checkpoints, "findings": findings, "runs": runs}


def _summary(run: RunResult, list_left_out: bool) -> dict[str, Any]:
    if run.left_out is None:
        return run.summary()
    return run.summary() | {"left_out": left_out_json(run.left_out, list_left_out)}


def finding_rows(run: str, findings: Sequence[Finding]) -> list[dict[str, Any]]:
    if not findings:
        return []
    from ckptflow.catalog.tables import findings_table

    return list(findings_table(run, findings).to_pylist())


def left_out_json(entries: Sequence[LeftOut], listed: bool) -> dict[str, object]:
    totals: dict[str, object] = {
        "files": sum(each.files or 0 for each in entries),
        "bytes": sum(each.size or 0 for each in entries),
    }
    rows = [{"path": e.path, "why": e.why, "files": e.files, "bytes": e.size} for e in entries]
    return totals | {"paths": rows} if listed else totals
