"""What the page says of one run, as plain values for the template."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from ckptflow.catalog.rows import Row
from ckptflow.model.advice import advice_for
from ckptflow.report import standing as words
from ckptflow.report.charts import Charts
from ckptflow.report.histories import RunHistory, where
from ckptflow.text import count, human_size

_LONGEST_MESSAGE = 400
_MOST_KINDS = 40
_MOST_FINDINGS = 20  # of one kind


class Tile(NamedTuple):
    label: str
    value: str
    note: str
    style: str = ""


def moment(time: datetime | float | None) -> str:
    if isinstance(time, float):
        time = datetime.fromtimestamp(time, UTC) if np.isfinite(time) else None
    return words.UNKNOWN if time is None else f"{time:%Y-%m-%d %H:%M}"


def section(history: RunHistory, most_points: int, most_rows: int) -> dict[str, Any]:
    run, charts = history.summary, Charts(history, most_points)
    small, undrawn = charts.by_step()
    kinds = words.by_kind(finding for finding in history.findings if finding["is_open"])
    groups = [
        _group(kind, found, min(most_rows // 2, _MOST_FINDINGS)) for kind, found in kinds.items()
    ]
    return {
        "run": run,
        "tiles": _run_tiles(run),
        "plots": charts.along_the_run(),
        "small_plots": small,
        "undrawn": undrawn,
        "untimed": charts.untimed,
        "groups": groups[:_MOST_KINDS],
        "other_findings": sum(group["count"] for group in groups[_MOST_KINDS:]),
        "resolved": Counter(each["kind"] for each in history.findings if not each["is_open"]),
        "checkpoints": _newest(history, most_rows),
    }


def _run_tiles(run: Row) -> list[Tile]:
    unit = words.step_word(run)
    latest = Tile("Resume from", "nothing", "no save can be resumed")
    if run["latest_name"] is not None:
        step = run["latest_step"]
        value = run["latest_name"] if step is None else f"{unit} {step:,}"
        latest = Tile("Resume from", value, run["latest_name"])
    lost = Tile("Lost in pauses", words.UNKNOWN, "too few timed saves")
    if run["lost_hours"] is not None:
        note = f"of {words.span(run['elapsed_hours'])}"
        note += f", in {count(run['pauses'], 'pause')}" if run["pauses"] else ""
        lost = Tile(
            "Lost in pauses", words.hours(run["lost_hours"]), note, "warning" * bool(run["pauses"])
        )
    thrown = Tile("Thrown away", "none", "the step never went back")
    if steps := run["discarded_steps"]:
        cost = run["discarded_hours"]
        note = f"at least {words.span(cost)} of work" if cost else "in an unknown time"
        thrown = Tile("Thrown away", count(steps, unit), note, "error")
    return [latest, lost, _goodput(run["goodput"]), thrown, _safety([run])]


def _goodput(share: float | None) -> Tile:
    note = "" if share is None else "of the time not paused"
    return Tile("Goodput", words.share(share), note)


def _safety(runs: list[Row]) -> Tile:
    def total(column: str) -> int:
        return sum(run[column] for run in runs)

    if exposed := total("not_safe"):
        note = f"{count(exposed, 'checkpoint')} without a sound copy"
        return Tile("Not yet safe", human_size(total("bytes_not_safe")), note, "warning")
    if archived := total("archived"):
        note = f"in {count(archived, 'checkpoint')}"
        return Tile("Archived", human_size(total("bytes_archived")), note)
    return Tile("Archived", "none", "nothing is waiting")


def overview_tiles(runs: list[Row]) -> list[Tile]:
    states = Counter(words.standing(run).style for run in runs)
    timed = [run for run in runs if run["goodput"] is not None]
    lost = sum(run["lost_hours"] for run in timed) if timed else None
    goodput = None if lost is None else max(1 - lost / sum(r["elapsed_hours"] for r in timed), 0)
    known = f"in {count(len(timed), 'timed run')}" if timed else "no times are known"
    saves = count(sum(run["checkpoints"] for run in runs), "checkpoint")
    return [
        Tile("Runs", f"{len(runs):,}", saves),
        Tile(
            "With errors",
            f"{states['error']:,}",
            f"and {states['warning']:,} with warnings",
            "error" * bool(states["error"]),
        ),
        Tile("Lost in pauses", words.hours(lost), known, "warning" * bool(lost)),
        _goodput(goodput),
        _safety(runs),
    ]


def _group(kind: str, findings: list[Row], most_rows: int) -> dict[str, Any]:
    """Of too many findings, the costliest pauses or the newest of another kind."""
    ranked = sorted(range(len(findings)), key=lambda i: (findings[i]["lost_seconds"] or 0, i))
    shown = [findings[index] for index in sorted(ranked[-most_rows:])]
    return {
        "kind": kind,
        "severity": findings[0]["severity"],
        "advice": advice_for(kind),
        "count": len(findings),
        "rows": [each | {"message": _cut(each["message"] or "")} for each in shown],
    }


def _cut(message: str) -> str:
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}..."


def _newest(history: RunHistory, most_rows: int) -> list[Row]:
    rows = history.checkpoints
    keys = (rows["step"], rows["attempt"], np.nan_to_num(rows["time"]), rows["is_latest"])
    newest = where(rows, np.lexsort(keys)[::-1][:most_rows])
    listed = [dict(zip(newest, row, strict=True)) for row in zip(*newest.values(), strict=True)]
    for row in listed:
        for name in ("step", "size"):
            row[name] = int(row[name]) if np.isfinite(row[name]) else None
    return listed
