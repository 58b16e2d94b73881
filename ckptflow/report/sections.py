"""What the page says of one run, as plain values for the template."""

from collections import Counter
from typing import Any, NamedTuple

from ckptflow.catalog.rows import Row
from ckptflow.model.advice import NOT_SAFE, Advised
from ckptflow.model.checkpoints import UNKNOWN_FILES
from ckptflow.report import listing
from ckptflow.report import standing as words
from ckptflow.report.charts import Charts
from ckptflow.report.histories import RunHistory
from ckptflow.report.overview import advice_by_kind
from ckptflow.report.picture import picture_of
from ckptflow.text import abridged, count, human_size, said_of

_LONGEST_MESSAGE = 400
_MOST_KINDS = 40
_LEAST_LISTED = 12  # names, forks and metrics, however many runs there are
_MOST_FINDINGS = 20  # of one kind


class Tile(NamedTuple):
    label: str
    value: str
    note: str
    style: str = ""


def section(history: RunHistory, most_points: int, most_rows: int) -> dict[str, Any]:
    run, charts = history.summary, Charts(history, most_points)
    most_listed = max(most_rows, _LEAST_LISTED)
    small, undrawn = charts.by_step()
    metric = listing.leading_metric(history)
    findings = [finding for finding in history.findings if finding["is_open"]]
    columns = history.checkpoints
    saves = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    kinds, advice = words.by_kind(findings), advice_by_kind(history.commands, run, findings, saves)
    groups = [
        _group(kind, found, advice[kind], min(most_rows // 2, _MOST_FINDINGS))
        for kind, found in kinds.items()
    ]
    return {
        "run": run,
        "commands": history.commands,
        "unsafe": advice.get(NOT_SAFE),
        "tiles": _run_tiles(run, has_unknown=UNKNOWN_FILES in history.checkpoints["name"]),
        "starts": history.starts[-most_rows:],
        "plots": charts.along_the_run(),
        "small_plots": small,
        "undrawn": undrawn,
        "untimed": charts.untimed,
        "groups": groups[:_MOST_KINDS],
        "other_findings": sum(group["count"] for group in groups[_MOST_KINDS:]),
        "resolved": Counter(each["kind"] for each in history.findings if not each["is_open"]),
        "checkpoints": listing.rows(history, metric, most_rows),
        "metric": metric,
        "bests": listing.bests(history, most_listed),
        "other_bests": max(len(history.leaders) - most_listed, 0),
        "names": words.names_to_show(run, most_listed),
        "forks": run["forks"][:most_listed],
        "picture": history.layers and picture_of(history.layers, run, history.commands),
    }


def _run_tiles(run: Row, *, has_unknown: bool) -> list[Tile]:
    unit = words.step_word(run)
    latest = Tile("Resume from", "nothing", "no save can be resumed")
    if has_unknown:
        latest = Tile("Resume from", UNKNOWN_FILES, words.UNCHECKED)
    if run["latest_name"] is not None:
        step = run["latest_step"]
        value = run["latest_name"] if step is None else f"{unit} {step:,}"
        latest = Tile("Resume from", value, run["latest_name"])
    down, redone = run["down_hours"], run["redone_hours"]
    why = "too few timed saves" if down is None else words.down_causes(run)
    useful = "" if run["useful_share"] is None else words.useful_of(run)
    return [
        latest,
        Tile("Time down", words.hours(down), why, "warning" * bool(down)),
        Tile("Done twice", words.hours(redone), words.redone_steps(run), "error" * bool(redone)),
        Tile("Useful time", words.share(run["useful_share"]), useful),
        _safety([run]),
    ]


def _safety(runs: list[Row]) -> Tile:
    def total(column: str) -> int:
        return sum(run[column] for run in runs)

    if exposed := total("not_safe"):
        note = f"{count(exposed, 'checkpoint')} without a sound copy"
        return Tile("Not yet safe", human_size(total("bytes_not_safe")), note, "warning")
    if archived := total("archived"):
        note = f"in {count(archived, 'checkpoint')}"
        if (stored := total("bytes_stored")) < total("bytes_archived"):
            note += f", stored in {human_size(stored)}"
        return Tile("Archived", human_size(total("bytes_archived")), note)
    return Tile("Archived", "none", "nothing is waiting")


def overview_tiles(runs: list[Row]) -> list[Tile]:
    states = Counter(words.standing(run).style for run in runs)
    timed = [run for run in runs if run["useful_share"] is not None]
    down = redone = useful = None
    known, of_all = "no times are known", ""
    if timed:
        down, redone, elapsed = (
            sum(run[column] or 0 for run in timed)
            for column in ("down_hours", "redone_hours", "elapsed_hours")
        )
        useful = max(1 - (down + redone) / elapsed, 0)
        known, of_all = f"in {count(len(timed), 'timed run')}", f"of {words.span(elapsed)}"
    saves = count(sum(run["checkpoints"] for run in runs), "checkpoint")
    return [
        Tile("Runs", f"{len(runs):,}", saves),
        Tile(
            "With errors",
            f"{states['error']:,}",
            f"and {states['warning']:,} with warnings",
            "error" * bool(states["error"]),
        ),
        Tile("Time down", words.hours(down), known, "warning" * bool(down)),
        Tile("Done twice", words.hours(redone), known, "error" * bool(redone)),
        Tile("Useful time", words.share(useful), of_all),
        _safety(runs),
    ]


def filters(runs: list[Row]) -> dict[str, Any]:
    """What the overview can be narrowed to, with how many runs each has."""
    users = Counter(run["user"] or words.UNKNOWN for run in runs)
    states = Counter(words.standing(run).kind for run in runs)
    return {"states": states.items(), "users": sorted(users.items())}


def _group(kind: str, findings: list[Row], advice: Advised, most_rows: int) -> dict[str, Any]:
    """Of too many findings, the costliest pauses or the newest of another kind."""
    ranked = sorted(range(len(findings)), key=lambda i: (findings[i]["lost_seconds"] or 0, i))
    shown = [findings[index] for index in sorted(ranked[-most_rows:])]
    return {
        "kind": kind,
        "severity": findings[0]["severity"],
        "advice": advice,
        "count": len(findings),
        "rows": list(map(_as_told, shown)),
    }


def _as_told(finding: Row) -> Row:
    """Without the name, if the message begins with that."""
    name, message = finding["name"], abridged(finding["message"] or "", _LONGEST_MESSAGE)
    is_said = said_of(name, message) == message
    return finding | {"name": None if is_said else name, "message": message}
