"""The Markdown artifact that every flow run leaves."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptflow.commands.verify import VerifiedRun
from ckptflow.history.cases import case_of
from ckptflow.lifecycle.fetch import Restored
from ckptflow.lifecycle.results import RunResult
from ckptflow.model.advice import actions_for, advice_for
from ckptflow.model.command_lines import CommandLines
from ckptflow.model.findings import WORST_FIRST, Finding
from ckptflow.runs.homes import site_of
from ckptflow.tasks.markup import as_markdown, bullets, steps_to_take, table
from ckptflow.tasks.sdk import create_markdown_artifact, runtime
from ckptflow.text import figure, human_size


def publish(sections: Sequence[str], errors: Sequence[BaseException]) -> None:
    """Under one key for each deployment, so that the UI lists its reports as versions."""
    flow, deployment = runtime.flow_run.flow_name, runtime.deployment.name
    key = re.sub(r"[^a-z0-9]+", "-", f"ckptflow {flow} {deployment or ''}".lower()).strip("-")
    failures = bullets("Not finished", [("error", error) for error in errors])
    create_markdown_artifact("".join([failures, *sections]) or "Nothing to do.", key=key)


def findings_section(findings: Sequence[tuple[str, Finding]]) -> str:
    ordered = sorted(findings, key=lambda f: (WORST_FIRST[f[1].severity], -(f[1].occurred_at or 0)))
    items = [
        (f"{f.severity}, {f.kind}", f"{run}{f', {f.name}' if f.name else ''}: {f.message}")
        for run, f in ordered
    ]
    return bullets("Findings", items) or "### Findings\n\nNone.\n\n"


def advice_section(commands: CommandLines, runs: Sequence[RunResult | VerifiedRun]) -> str:
    """Once for each run and kind, the gravest first."""
    cases = {}
    for run in runs:
        name, history = (run.name, run.history) if isinstance(run, RunResult) else (run.run, None)
        folder, versions = (
            run.last_pass.totals.folder if run.last_pass else None,
            history and history.versions,
        )
        node = None
        if isinstance(run, RunResult) and run.findings and versions and not folder:
            folder, node = site_of(run.run, versions)
        for finding in sorted(run.findings, key=lambda each: each.occurred_at or 0):
            if finding.severity != "info":
                key = WORST_FIRST[finding.severity], name, finding.kind
                cases[key] = case_of(commands, name, folder, finding, versions or (), node)
    items = [
        (f"{case.run}, {case.kind}", advice_for(case.kind).remedy, actions_for(case))
        for _, case in sorted(cases.items())
    ]
    return steps_to_take("What to do", items)


def runs_section(runs: Sequence[RunResult]) -> str:
    rows = [
        [
            run.name,
            run.totals.in_words,
            run.totals.latest,
            run.totals.archived,
            _changes(run),
        ]
        for run in sorted(runs, key=lambda run: run.skipped)
    ]
    return table("Runs", ["Run", "Checkpoints", "Latest", "Archived", "This pass"], rows)


def _changes(run: RunResult) -> str:
    changes = {
        f"uploaded ({human_size(run.uploaded_bytes)})": run.uploaded,
        "pruned": run.pruned,
        "expired": run.expired,
        "slimmed": run.slimmed,
    }
    return ", ".join(f"{len(names):,} {verb}" for verb, names in changes.items() if names)


def verified_section(runs: Sequence[VerifiedRun]) -> str:
    rows = [[r.run, r.versions, r.objects, human_size(r.size), r.verdict] for r in runs]
    return table("Runs", ["Run", "Versions", "Objects", "Size", "Verdict"], rows)


def restored_section(restored: Restored) -> str:
    rows = [[row.name, row.id, human_size(row.size or 0)] for row in restored.checkpoints]
    fetched = table("Restored", ["Checkpoint", "Version", "Size"], rows)
    notice = bullets("Rolled back", [("warning", restored.rollback)] if restored.rollback else [])
    return f"{notice}{fetched}Resume from {as_markdown(restored.path)}\n"


def _stands_out(row: Mapping[str, Any]) -> bool:
    return row["is_best"] or any(word in row["reason"] for word in ("pinned", "last good"))


def plan_section(plan: Sequence[Mapping[str, Any]], *, applied: bool) -> str:
    columns = [
        "run",
        "name",
        "version",
        "attempt",
        "health",
        "metric",
        "policy",
        "action",
        "reason",
    ]
    # A long table is cut, but not before the saves that people look for.
    ordered = [
        {**row, "metric": row["metric"] and f"{row['metric']} {figure(row['metric_value'])}"}
        for row in sorted(plan, key=lambda row: (not _stands_out(row), row["action"] == "keep"))
    ]
    return table(
        "Done" if applied else "Plan (nothing was deleted)",
        [column.capitalize() for column in columns],
        [[row[column] for column in columns] for row in ordered],
    )
