"""The Markdown artifact that every flow run leaves."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from ckptflow.commands.verify import VerifiedRun
from ckptflow.model.advice import Adviser
from ckptflow.model.findings import WORST_FIRST, Finding
from ckptflow.pipeline.fetch import Restored
from ckptflow.pipeline.results import RunResult
from ckptflow.tasks.markup import as_markdown, bullets, steps_to_take, table
from ckptflow.tasks.sdk import create_markdown_artifact, runtime
from ckptflow.tasks.wording import wording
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


def advice_section(advisers: Iterable[Adviser]) -> str:
    """Once for each run and kind, the gravest first."""
    items = {}
    for run in advisers:
        gravity = {finding.kind: WORST_FIRST[finding.severity] for finding in run.findings}
        for kind, advised in run.by_kind().items():
            items[gravity[kind], run.run, kind] = f"{run.run}, {kind}", advised
    return steps_to_take("What to do", [items[key] for key in sorted(items)])


def runs_section(runs: Sequence[RunResult]) -> str:
    rows = [
        [run.name, run.totals.in_words, run.totals.latest, run.totals.archived, _changes(run)]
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
    assert restored.use
    advice, warnings, doubts = restored.use
    rollback = [("warning", wording()(restored.rollback))] if restored.rollback else []
    notices = bullets("The save", [("warning", each) for each in (*warnings, *doubts)])
    notices += bullets("Rolled back", rollback)
    return f"{notices}{fetched}{advice} {as_markdown(restored.path)}\n"


def plan_section(
    plan: Sequence[Mapping[str, Any]], pinned: Container[str], *, applied: bool
) -> str:
    """`plan` has each run's versions oldest first."""
    kept = (row for row in plan if row["action"] == "keep" and row["health"] in ("good", None))
    last_good = set({row["run"]: row["version"] for row in kept}.values())

    def place(row: Mapping[str, Any]) -> tuple[bool, bool]:
        """A long table is cut, but not before the saves that people look for."""
        stands_out = row["is_best"] or row["version"] in pinned or row["version"] in last_good
        return not stands_out, row["action"] == "keep"

    columns = ["run", "name", "version", "attempt", "health", "metric", "policy"]
    columns += ["action", "reason"]
    ordered = (
        {**row, "metric": row["metric"] and f"{row['metric']} {figure(row['metric_value'])}"}
        for row in sorted(plan, key=place)
    )
    return table(
        "Done" if applied else "Plan (nothing was deleted)",
        [column.capitalize() for column in columns],
        [[row[column] for column in columns] for row in ordered],
    )
