"""How a pass ends on the terminal: a few lines a run, then the exit status."""

from collections.abc import Sequence

from ckptflow.cli.output.terminal import complain, print_json, styled
from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.outcome import catalog_rows, reaches, summary
from ckptflow.lifecycle.parse import Pass
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.model.history import Finding
from ckptflow.settings import WORST_FIRST, FailOn
from ckptflow.text import count, human_size, printable

_FINDINGS_SHOWN = 12
_MESSAGE_SHOWN = 600


def conclude(work: Pass, *, as_json: bool, fail_on: FailOn, archives: bool = True) -> int:
    if as_json:
        print_json(catalog_rows(work) | summary(work))
    else:
        quiet = [run for run in work.runs if _has_no_news(run)] if len(work.runs) > 10 else []
        for run in work.runs:
            if (run.is_loaded or run.skipped) and not (quiet and _has_no_news(run)):
                _print_run(run, archives)
        if quiet:
            print(f"{count(len(quiet), 'run')} unchanged")
    return exit_status(work.errors, [finding for _, finding in work.findings], fail_on)


def exit_status(
    errors: Sequence[CkptflowError], findings: Sequence[Finding] = (), fail_on: FailOn = "never"
) -> int:
    for error in errors:
        complain(error)
    return max((error.exit_status for error in errors), default=int(reaches(findings, fail_on)))


def _has_no_news(run: RunWork) -> bool:
    return run.skipped and not reaches(run.findings, "error")


def _print_run(run: RunWork, archives: bool) -> None:
    totals = run.totals
    statuses = ", ".join(
        f"{number:,} {status}" for status, number in sorted(totals.statuses.items())
    )
    parts = [statuses or "no checkpoint"]
    if totals.latest:
        parts.append(f"latest {totals.latest}")
    if archives and totals.archived:
        news = f"{len(run.uploaded):,} new, {human_size(run.uploaded_bytes)}"
        parts.append(f"{totals.archived:,} archived ({news if run.uploaded else 'nothing new'})")
    parts += [f"{len(names):,} {verb}" for verb, names in _deletions(run) if names]
    print(f"{styled(run.name, 'title')}: {printable('; '.join(parts))}")
    print_findings(run.findings)


def _deletions(run: RunWork) -> list[tuple[str, list[str]]]:
    return [("pruned", run.pruned), ("expired", run.expired)]


def print_findings(findings: Sequence[Finding], limit: int | None = _FINDINGS_SHOWN) -> None:
    ordered = sorted(
        findings, key=lambda f: (WORST_FIRST[f.severity], f.occurred_at or 0, f.step or 0)
    )
    for finding in ordered[:limit]:
        message = finding.message
        if limit and len(message) > _MESSAGE_SHOWN:
            message = f"{message[:_MESSAGE_SHOWN]}..."
        where = f" {finding.name}" if finding.name else ""
        severity = styled(f"{finding.severity:7}", finding.severity)
        print(f"  {severity} {printable(f'{finding.kind}{where}: {message}')}")
    if limit and len(ordered) > limit:
        print(f"  and {len(ordered) - limit:,} more findings; --json lists them all")
