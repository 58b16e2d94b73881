"""How a pass ends on the terminal: a few lines a run, then the exit status."""

from collections.abc import Sequence

from ckptflow.cli.output.terminal import again, complain, print_json, styled
from ckptflow.commands.rows import pass_rows
from ckptflow.errors import CkptflowError
from ckptflow.model.command_lines import CommandLines
from ckptflow.model.findings import WORST_FIRST, Finding
from ckptflow.pipeline.explaining import resume_command
from ckptflow.pipeline.results import PassResult, RunResult, reaches
from ckptflow.scan.run_files import LeftOut
from ckptflow.settings import FailOn
from ckptflow.text import abridged, count, human_size, printable, said_of

_FINDINGS_SHOWN = 12


def conclude(
    result: PassResult,
    *,
    as_json: bool,
    fail_on: FailOn,
    archives: bool = True,
    list_left_out: bool = False,
) -> int:
    errors, runs = result.errors, result.runs
    if as_json:
        rows = pass_rows(result, errors, list_left_out=list_left_out)
        print_json(rows | {"errors": list(map(str, errors))})
    else:
        quiet = [run for run in runs if _is_quiet(run)] if len(runs) > 10 else []
        for run in runs:
            if run.last_pass and not (quiet and _is_quiet(run)):
                _print_run(run, archives)
                print_left_out(run.left_out or (), list_left_out, indent="  ")
        if quiet:
            print(f"{count(len(quiet), 'run')} unchanged")
    return exit_status(errors, [finding for _, finding in result.findings], fail_on)


def exit_status(
    errors: Sequence[CkptflowError], findings: Sequence[Finding] = (), fail_on: FailOn = "never"
) -> int:
    for error in errors:
        complain(error)
    return max((error.exit_status for error in errors), default=int(reaches(findings, fail_on)))


def _is_quiet(run: RunResult) -> bool:
    return run.skipped and not reaches(run.findings, "error")


def _print_run(run: RunResult, archives: bool) -> None:
    totals = run.totals
    parts = [totals.in_words or "no checkpoint"]
    if totals.latest:
        parts.append(f"latest {run.latest}" if run.latest else "none here can be resumed")
    if archives and totals.archived:
        sent = f"{len(run.uploaded):,} new, {human_size(run.uploaded_bytes)}"
        parts.append(f"{totals.archived:,} archived ({sent if run.uploaded else 'nothing new'})")
    deletions = {"pruned": run.pruned, "expired": run.expired, "slimmed": run.slimmed}
    parts += [f"{len(rows):,} {verb}" for verb, rows in deletions.items() if rows]
    print(f"{styled(run.name, 'title')}: {printable('; '.join(parts))}")
    print_findings(run.findings)
    if totals.latest != run.latest and not run.run.scan.only:
        print(f"  To fetch {printable(totals.latest or '')}: {resume_command(run.run)}")
    if archives:
        print_where_to_look(run.run.settings.commands, run.name, run.findings)


def print_left_out(entries: Sequence[LeftOut], listed: bool, indent: str = "") -> None:
    if not entries:
        if listed:
            print(f"{indent}Nothing is left out.")
        return
    files, size = sum(e.files or 0 for e in entries), sum(e.size or 0 for e in entries)
    ending = ":" if listed else f". To list them: {again('--left-out')}"
    amount = [count(files, "file"), human_size(size)]
    if uncounted := sum(each.files is None for each in entries):
        amount.append(f"and {count(uncounted, 'whole folder')}")
    print(f"{indent}Left out of the archive: {', '.join(amount)}{ending}")
    for path, why, number, size_of_it in entries if listed else ():
        amount = [count(number, "file")] if number and path.endswith("/") else []
        amount += [human_size(size_of_it)] if size_of_it is not None else []
        print(f"{indent}  {printable(path)} ({', '.join([why, *amount])})")


def print_where_to_look(commands: CommandLines, run: str, findings: Sequence[Finding]) -> None:
    if reaches(findings, "warning"):
        print(f"  What to do: {commands.line('status', run)}")


def print_findings(findings: Sequence[Finding], limit: int | None = _FINDINGS_SHOWN) -> None:
    ordered = sorted(
        findings, key=lambda f: (WORST_FIRST[f.severity], f.occurred_at or 0, f.step or 0)
    )
    for finding in ordered[:limit]:
        message = abridged(finding.message) if limit else finding.message
        kind = finding.kind if finding.name else f"{finding.kind}:"
        severity = styled(f"{finding.severity:7}", finding.severity)
        print(f"  {severity} {printable(f'{kind} {said_of(finding.name, message)}')}")
    if limit and len(ordered) > limit:
        print(f"  and {len(ordered) - limit:,} more findings. To list all: {again('--json')}")
