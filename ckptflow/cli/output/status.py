"""What `status` prints: a line per run, or one run's checkpoints and findings."""

import sys
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, repeat

from ckptflow.catalog.rows import Row
from ckptflow.cli.output.checkpoints import print_checkpoints
from ckptflow.cli.output.prose import hanging, print_command, terminal_width, wrapped
from ckptflow.cli.output.tables import Column, print_fitted
from ckptflow.cli.output.terminal import styled
from ckptflow.commands.status import Status
from ckptflow.model.checkpoints import UNKNOWN_FILES
from ckptflow.model.command_lines import CommandLines
from ckptflow.report import standing as words
from ckptflow.text import count, figure, human_size, human_time, printable, said_of

_SHOWN = 20
_REASONS_SHOWN = 3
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


def _why(run: Row) -> str:
    reasons = [reason[0].lower() + reason[1:] for reason in run["why"]]
    reasons += [f"{run['uncataloged']:,} not cataloged yet"] if run["uncataloged"] else []
    rest = [f"and {more:,} more"] if (more := len(reasons[_REASONS_SHOWN:])) else []
    return printable("; ".join([*reasons[:_REASONS_SHOWN], *rest]))


def _on_disk(run: Row) -> str:
    return "absent" if run["absent"] else words.size(run["bytes_on_disk"])


def print_runs(runs: list[Row], commands: CommandLines) -> None:
    states, now = [words.standing(run) for run in runs], time.time()
    raw, stored = (sum(run[name] for run in runs) for name in ("bytes_archived", "bytes_stored"))
    as_stored = Column("STORED", [words.size(run["bytes_stored"]) for run in runs], spare=5)
    print_fitted(
        [
            Column("RUN", [printable(run["run"]) for run in runs], right=False),
            Column("STATE", [s.label for s in states], False, styles=[s.style for s in states]),
            Column("STEP", [words.number(run["latest_step"]) for run in runs]),
            Column("SAVED", [age(run["last_saved_at"], now) for run in runs], spare=1),
            Column("SEEN", [age(run["last_seen_at"], now) for run in runs], spare=1),
            Column("EVERY", [words.duration(run["cadence_seconds"]) for run in runs], spare=6),
            Column("ON DISK", [_on_disk(run) for run in runs], spare=7),
            Column("BEST", [figure((run["best"] or {}).get("value")) for run in runs], spare=8),
            Column("ARCHIVED", [words.size(run["bytes_archived"]) for run in runs], spare=5),
            *[as_stored] * (stored != raw),
            Column("UNSAFE", [words.size(run["bytes_not_safe"]) for run in runs], spare=2),
            Column("REDONE", [words.hours(run["redone_hours"]) for run in runs], spare=4),
            Column("DOWN", [words.hours(run["down_hours"]) for run in runs], spare=3),
            Column("USEFUL", [words.share(run["useful_share"]) for run in runs], spare=3),
        ],
        list(map(_why, runs)),
    )
    if stored != raw:
        print(f"Archived in all: {words.raw_and_stored(raw, stored)}.")
    if sys.stdout.isatty():
        urgent = sum(state.style != "good" for state in states)
        note = f"{count(len(runs), 'run')}, {urgent or 'none'} to look at."
        for line in wrapped(f"{note} SEEN is {words.LAST_SEEN}.", terminal_width()):
            print(styled(line, "info"))
        print_command("For the first in full", commands.line("status", runs[0]["run"]))


def _limit(everything: bool) -> int | None:
    return None if everything or not sys.stdout.isatty() else _SHOWN


def print_run(found: Status, everything: bool) -> None:
    run, limit = found.runs[0], _limit(everything)
    _print_facts(run, found.checkpoints, limit)
    if run["best"] and run["best"]["command"]:
        print_command("To fetch a copy of the best", run["best"]["command"], indent="  ")
    listing = found.commands.line("status", run["run"], all=True)
    if not all(start["inferred"] for start in found.starts):
        print()
        _print_starts(shown := found.starts[-(limit or 0) :])
        if earlier := len(found.starts) - len(shown):
            print_command(f"and {earlier:,} earlier; to list them", listing)
    if found.checkpoints:
        print()
        if earlier := print_checkpoints(run, found.checkpoints, limit):
            print_command(f"and {earlier:,} earlier; to list them", listing)
    _print_findings(found, limit, listing)


def _print_facts(run: Row, checkpoints: list[Row], limit: int | None) -> None:
    state, room = words.standing(run), terminal_width()
    print(f"{styled(run['run'], 'title')}: {styled(state.label, state.style)}")
    has_unknown = any(row["name"] == UNKNOWN_FILES for row in checkpoints)
    latest = run["latest_name"] or (
        f"{UNKNOWN_FILES}: {words.UNCHECKED}" if has_unknown else "none"
    )
    saved = words.UNKNOWN
    if run["latest_step"] is not None:
        latest += f" ({words.step_word(run)} {run['latest_step']:,})"
    if any(row["is_latest"] and row["whereabouts"] == "disk absent" for row in checkpoints):
        latest += ", but only if its folder comes back"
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
        if run[number] and not (number == "on_disk" and run["absent"])
    ]
    labels = {"absent": "in a folder that is absent", "expired": "expired", "gone": "gone"}
    held += [f"{run[number]:,} {label}" for number, label in labels.items() if run[number]]
    seen = words.UNKNOWN
    if at := run["last_seen_at"]:
        seen = f"{human_time(at.timestamp())}, {age(at, time.time())} ({words.LAST_SEEN})"
    facts = {
        "Resume from": latest,
        "Last save": saved,
        "Last seen": seen,
        "Uncataloged": run["uncataloged"] and words.not_cataloged(run),
        "Checkpoints": "; ".join(
            [f"{run['checkpoints']:,} in {count(run['attempts'], 'attempt')}", *held]
        ),
        "Archive size": run["bytes_stored"]
        and words.raw_and_stored(run["bytes_archived"], run["bytes_stored"]),
    }
    if words.is_split(run):
        facts["Time spent"] = words.time_spent(run)
    else:
        facts["Time down"] = words.time_down(run)
    if run["discarded_steps"] or run["redone_hours"]:
        facts["Done twice"] = words.done_twice(run)
    if run["useful_share"] is not None:
        facts["Useful time"] = f"{words.share(run['useful_share'])} {words.useful_of(run)}"
    lines = [*facts.items(), *_kin(run, limit)]
    if best := run["best"]:
        lines += [
            ("Best", f"{best['name']} ({words.best_in_words(best)}); {best['whereabouts']}, at")
        ]
    for label, text in lines:
        if text:
            print(hanging(f"  {label:13}", printable(text), room))
    if best:  # never broken, so that it can be pasted
        print(f"{'':15}{printable(str(best['address']))}")


def _kin(run: Row, limit: int | None) -> Iterator[tuple[str, str]]:
    """Its parent, its forks and its names, each with a label or under the one before."""
    if run["parent_run"]:
        save = words.save_of(run, run["parent_name"], run["parent_step"])
        yield "Forked from", f"{save} of {run['parent_run']}"
    forks = [
        f"{f['fork']}, from {words.save_of(run, f['checkpoint'], f['step'])}" for f in run["forks"]
    ]
    names = [
        f"{n['name']} {'was' if n['removed_at'] else 'is'} "
        f"{words.save_of(run, n['checkpoint'], n['step'])} {words.naming(n)}"
        for n in words.names_to_show(run, limit)
    ]
    for label, lines, total in (
        ("Forks", forks[:limit], len(forks)),
        ("Names", names, len(run["names"])),
    ):
        more = [f"and {total - len(lines):,} more, which --all lists"] * (total > len(lines))
        yield from zip(chain([label], repeat("")), lines + more, strict=False)


def _print_starts(starts: list[Row]) -> None:
    def part(title: str, name: str, spare: int) -> Column:
        return Column(title, [words.part_of(start, name) for start in starts], spare=spare)

    now = time.time()
    print_fitted(
        [
            Column(
                "START",
                [printable(f"{s['number']} from {words.parent_of(s)}") for s in starts],
                False,
            ),
            Column("HOST", [printable(start["host"]) for start in starts], False, spare=6),
            Column("BEGAN", [age(start["started_at"], now) for start in starts], spare=3),
            Column("SAVES", [words.number(start["saves"]) for start in starts], spare=4),
            part("WAITED", "waiting", 2),
            part("RESUMING", "resuming", 5),
            part("TRAINING", "training", 1),
            part("REDONE", "redone", 1),
            Column("ENDED", list(map(words.ending, starts)), right=False),
        ],
        (),
    )


def _print_findings(found: Status, limit: int | None, listing: str) -> None:
    room, kinds = terminal_width(), words.by_kind(found.findings)
    if not found.findings:
        print("\nNo open findings.")
    for kind, advised in found.advice.items():
        alike = kinds.get(kind, [])
        severity = alike[0]["severity"] if alike else "warning"
        print(f"\n{styled(severity, severity)} {styled(kind if alike else advised.title, 'title')}")
        for finding in alike[-(limit or 0) :]:
            text = said_of(finding["name"], finding["message"])
            print(hanging("  - ", printable(text), room))
        if limit and len(alike) > limit:
            print_command(f"and {len(alike) - limit:,} earlier; to list them", listing, indent="  ")
        for line in wrapped(advised.remedy, room and max(room - 2, 10)):
            print(f"  {styled(line, 'info')}")
        for purpose, command in advised.actions:
            print_command(purpose, command, indent="  ")
