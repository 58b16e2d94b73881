"""What `status` prints: a line per run, or one run's checkpoints and findings."""

import sys
import time
from datetime import datetime

from ckptflow.catalog.rows import Row
from ckptflow.cli.output import columns
from ckptflow.cli.output.columns import Column
from ckptflow.cli.output.terminal import styled
from ckptflow.commands.status import Status
from ckptflow.model.advice import advice_for
from ckptflow.report import standing as words
from ckptflow.text import count, human_size, human_time, printable

_SHOWN = 20
_NAME_ROOM = 30  # other columns give way until a name has this much
_AGES = (("y", 31557600, 2), ("mo", 2629800, 3), ("d", 86400, 2), ("h", 3600, 2), ("min", 60, 1))


def age(moment: datetime | None, now: float) -> str:
    if moment is None:
        return words.UNKNOWN
    seconds = now - moment.timestamp()
    for unit, length, least in _AGES:
        if abs(seconds) >= least * length:
            amount = f"{abs(seconds) // length:.0f} {unit}"
            return f"{amount} ago" if seconds > 0 else f"in {amount}"
    return "just now"


def _print_columns(table: list[Column]) -> None:
    """The first column holds names. They are cut only for a terminal, never for a pipe."""
    room = columns.terminal_width()
    while True:
        name, *rest = columns.natural_widths(table)
        spare = max(table, key=lambda column: column.spare)
        if not spare.spare or columns.total_width([min(name, _NAME_ROOM), *rest]) <= (room or 80):
            break
        table = [column for column in table if column is not spare]
    if room:
        name = min(name, max(room - columns.total_width([0, *rest]), 10))
    table = [table[0]._replace(cells=columns.all_shortened(table[0].cells, name)), *table[1:]]
    columns.print_table(table, [name, *rest])


def print_runs(runs: list[Row]) -> None:
    states, now = [words.standing(run) for run in runs], time.time()
    _print_columns(
        [
            Column("RUN", [printable(run["run"]) for run in runs], right=False),
            Column("STATE", [s.label for s in states], False, styles=[s.style for s in states]),
            Column("STEP", [words.number(run["latest_step"]) for run in runs]),
            Column("SAVED", [age(run["last_saved_at"], now) for run in runs], spare=1),
            Column("EVERY", [words.duration(run["cadence_seconds"]) for run in runs], spare=6),
            Column("ON DISK", [words.size(run["bytes_on_disk"]) for run in runs], spare=7),
            Column("ARCHIVED", [words.size(run["bytes_archived"]) for run in runs], spare=5),
            Column("UNSAFE", [words.size(run["bytes_not_safe"]) for run in runs], spare=2),
            Column("REDONE", [words.hours(run["redone_hours"]) for run in runs], spare=4),
            Column("DOWN", [words.hours(run["down_hours"]) for run in runs], spare=3),
            Column("USEFUL", [words.share(run["useful_share"]) for run in runs], spare=3),
        ]
    )
    if sys.stdout.isatty():
        urgent = sum(state.style != "good" for state in states)
        note = f"{count(len(runs), 'run')}, {urgent or 'none'} to look at."
        print(styled(f"{note} `ckptflow status RUN` has the details.", "info"))


def print_run(found: Status, everything: bool) -> None:
    limit = None if everything or not sys.stdout.isatty() else _SHOWN
    _print_facts(found.runs[0])
    _print_checkpoints(found.checkpoints, limit)
    _print_findings(found.findings, limit)


def _print_facts(run: Row) -> None:
    state, room = words.standing(run), columns.terminal_width()
    print(f"{styled(run['run'], 'title')}: {styled(state.label, state.style)}")
    latest, saved = run["latest_name"] or "none", words.UNKNOWN
    if run["latest_step"] is not None:
        latest += f" ({words.step_word(run)} {run['latest_step']:,})"
    if last := run["last_saved_at"]:
        saved = f"{human_time(last.timestamp())}, {age(last, time.time())}"
    if run["cadence_seconds"]:
        saved += f"; saves every {words.duration(run['cadence_seconds'])}"
    held = [
        f"{run[number]:,} {label} ({human_size(run[f'bytes_{number}'])})"
        for number, label in (
            ("on_disk", "on disk"),
            ("archived", "archived"),
            ("not_safe", "not safe"),
        )
        if run[number]
    ]
    facts = {
        "Resume from": latest,
        "Last save": saved,
        "Checkpoints": "; ".join(
            [f"{run['checkpoints']:,} in {count(run['attempts'], 'attempt')}", *held]
        ),
        "Time down": words.time_down(run),
    }
    if run["discarded_steps"] or run["redone_hours"]:
        facts["Done twice"] = words.done_twice(run)
    if run["useful_share"] is not None:
        facts["Useful time"] = f"{words.share(run['useful_share'])} {words.useful_of(run)}"
    for label, text in facts.items():
        print(columns.hanging(f"  {label:13}", printable(text), room))


def _print_checkpoints(rows: list[Row], limit: int | None) -> None:
    if not rows:
        return
    first = len(rows) - (limit or len(rows))
    shown = [
        row
        for index, row in enumerate(rows)
        if index >= first or row["is_latest"] or words.PLACES[row["whereabouts"]][0] == "error"
    ]
    places = [row["whereabouts"] for row in shown]
    times = [
        f"{row['saved_at']:%Y-%m-%d %H:%M}"
        if row["saved_at"] and row["time_source"] != "copied"
        else words.UNKNOWN
        for row in shown
    ]
    table = [
        Column("CHECKPOINT", [printable(row["name"]) for row in shown], right=False),
        Column("VERSION", [printable(row["version"]) for row in shown], right=False, spare=4),
        Column("ATTEMPT", [words.number(row["attempt"]) for row in shown], spare=3),
        Column("STEP", [words.number(row["step"]) for row in shown]),
        Column("SAVED (UTC)", times, right=False, spare=1),
        Column("SIZE", [words.size(row["size_bytes"]) for row in shown], spare=2),
        Column("WHERE", places, right=False, styles=[words.PLACES[each][0] for each in places]),
        Column("", [_note(row) for row in shown], right=False),
    ]
    print()
    _print_columns(table)
    if len(shown) < len(rows):
        print(styled(f"and {len(rows) - len(shown):,} earlier; --all lists them", "info"))


def _note(row: Row) -> str:
    notes = [note for note, flag in (("latest", "is_latest"), ("pinned", "pinned")) if row[flag]]
    health = row.get("health")  # a catalog of an earlier release has none
    return ", ".join([*notes, health] if health in ("bad", "suspect") else notes)


def _print_findings(findings: list[Row], limit: int | None) -> None:
    room = columns.terminal_width()
    if not findings:
        print("\nNo open findings.")
    for kind, alike in words.by_kind(findings).items():
        severity = alike[0]["severity"]
        print(f"\n{styled(severity, severity)} {styled(kind, 'title')}")
        for finding in alike[-(limit or 0) :]:
            text = ": ".join(filter(None, (finding["name"], finding["message"])))
            print(columns.hanging("  - ", printable(text), room))
        if limit and len(alike) > limit:
            print(f"  and {len(alike) - limit:,} earlier; --all lists them")
        for line in columns.wrapped(advice_for(kind).remedy, (room or 80) - 2):
            print(f"  {styled(line, 'info')}")
