"""How a run or a checkpoint stands, in the words that `status` and the report share."""

import math
import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from ckptflow.catalog.rows import Row
from ckptflow.model.advice import ADVICE
from ckptflow.model.findings import WORST_FIRST
from ckptflow.text import abridged, count, figure, human_duration, human_size, printable

UNCHECKED = "the job gets them as they were, unchecked"
UNKNOWN = "unknown"
LEVELS = (None, "info", "warning", "error")
LAST_SEEN = "when a command last recorded a change; a pass that finds none writes nothing"
# The parts of a run's time, by their names in the catalog.
SPENT_ON = {
    "training": "training",
    "redone": "done twice",
    "waiting": "waiting for a machine",
    "resuming": "resuming",
    "paused": "paused",
}
EXTREMES = {"min": "lowest", "max": "highest"}
_ENDINGS = {"nan": "NaN", "resume_ignored": "ignored its save", "vanished": "machine vanished"}
_OK = 4
_SPEAK_FOR_THEMSELVES = ("upload_failed", "stalled", "disk_filling", "bad_values")


class Standing(NamedTuple):
    urgency: int  # 0 comes first
    label: str
    style: str  # error, warning or good
    kind: str  # the label without a count


def standing(run: Row) -> Standing:
    """`run` is a row of the view `runs`."""
    if run["stalled"]:
        return Standing(0, "stalled", "error", "stalled")
    if run["open_errors"]:
        return Standing(1, count(run["open_errors"], "error"), "error", "errors")
    if run["rolled_back"]:
        return Standing(2, "rolled back", "warning", "rolled back")
    if run["not_safe"]:
        return Standing(2, "not safe", "warning", "not safe")
    if run["open_warnings"]:
        return Standing(3, count(run["open_warnings"], "warning"), "warning", "warnings")
    return Standing(_OK, "ok", "good", "ok")


def by_urgency(runs: Iterable[Row]) -> list[Row]:
    """The worst first and, of equally bad ones, that with the most at risk, then the most lost."""

    def place(run: Row) -> tuple[int, int, float, str]:
        urgency = standing(run).urgency
        hours_lost = _hours_lost(run) if urgency < _OK else 0
        return urgency, -run["bytes_not_safe"], -hours_lost, run["run"]

    return sorted(runs, key=place)


def _hours_lost(run: Row) -> float:
    """A run that is stalled has been losing time since its last save."""
    idle = (
        time.time() - run["last_saved_at"].timestamp()
        if run["stalled"] and run["last_saved_at"]
        else 0
    )
    return float((lost_time(run) or 0) + idle // 60 / 60)


def lost_time(run: Row) -> float | None:
    """The hours down and done twice."""
    down, redone = run["down_hours"], run["redone_hours"]
    return None if down is None and not redone else float((down or 0) + (redone or 0))


def level_of(run: Row) -> str | None:
    """The gravest severity among its open findings. Saves that are not safe count as a warning."""
    found = [each["severity"] for each in run["open_kinds"]] + ["warning"] * bool(run["not_safe"])
    return max(found, key=LEVELS.index, default=None)


def reasons(run: Row, kinds: Iterable[Row]) -> list[str]:
    """Why it needs attention, the worst and costliest first. `kinds` count its open findings."""
    found = []
    for each in (each for each in kinds if each["severity"] != "info"):
        cost, detail = _cost(run, kind := each["kind"])
        title = ADVICE[kind].title if kind in ADVICE else f"The expectation {kind} failed"
        detail = detail or (f"{each['count']:,} times" if each["count"] > 1 else "")
        detail = each["message"] if kind in _SPEAK_FOR_THEMSELVES else detail
        text = f"{title} ({abridged(detail, 300)})" if detail else title
        found.append((WORST_FIRST.get(each["severity"], 1), kind != "stalled", -cost, text))
    if run["not_safe"]:
        amount = f"{count(run['not_safe'], 'save')}, {human_size(run['bytes_not_safe'])}"
        found.append((WORST_FIRST["warning"], False, 0, f"No sound copy in the archive ({amount})"))
    return [each[-1] for each in sorted(found)]


def _cost(run: Row, kind: str) -> tuple[float, str]:
    """In hours, and in words."""
    if kind == "timestamp_gap" and run["lost_hours"]:
        return run["lost_hours"], f"{span(run['lost_hours'])} lost"
    if kind == "step_reset" and run["discarded_steps"]:
        down = max((run["down_hours"] or 0) - (run["lost_hours"] or 0), 0)
        spent = down + (run["redone_hours"] or 0)
        return spent, f"{span(spent)} lost" if spent else redone_steps(run)
    return 0, ""


def by_kind(findings: Iterable[Row]) -> dict[str, list[Row]]:
    """The gravest kinds first."""
    kinds: dict[str, list[Row]] = {}
    for finding in sorted(findings, key=lambda each: WORST_FIRST.get(each["severity"], 1)):
        kinds.setdefault(finding["kind"], []).append(finding)
    return kinds


# Where a checkpoint lives, as SQL over `checkpoints` beside `findings`.
WHEREABOUTS = """CASE
    WHEN damaged THEN 'archive damaged'
    WHEN on_disk AND list_contains((
        SELECT list([f.run, f.name])
        FROM findings f  -- an acknowledged folder is still absent
        WHERE f.kind = 'source_absent' AND f.resolved_at IS NOT DISTINCT FROM f.acknowledged_at
    ), [run, run_path]) THEN if(archive_uri IS NULL, 'disk absent', 'archive only')
    WHEN status IN ('broken', 'writing') AND on_disk THEN status
    WHEN archive_uri IS NOT NULL THEN if(on_disk, 'disk + archive', 'archive only')
    WHEN on_disk THEN 'disk only'
    WHEN expired_at IS NOT NULL THEN 'expired'
    WHEN status = 'listed' OR listed THEN if(status = 'broken', status, 'listed only')
    ELSE 'gone'
END"""
# Each with its style and its meaning, in the order in which they are shown.
PLACES = {
    "disk + archive": ("good", "on the training disk, with a confirmed copy in the archive"),
    "archive only": ("good", "no longer on the disk; it can be restored"),
    "disk only": ("warning", "whole, but with no copy in the archive"),
    "disk absent": ("error", "not in the archive, and in a folder that is no longer found"),
    "writing": ("info", "changed lately and not whole: being written, or cut short"),
    "broken": ("error", "not whole, so never archived"),
    "archive damaged": ("error", "in the archive, but failed verification there"),
    "expired": ("info", "no longer in the archive, by a retention rule"),
    "gone": ("info", "neither on the disk nor in the archive"),
    "listed only": ("info", "named by a state file or a listing; its files were never seen"),
}


def marks_of(row: Row, run: Row) -> list[str]:
    """Why people look for this row of `checkpoints`."""

    def is_(save: Row | None) -> bool:
        return save is not None and save["version"] == row["version"]

    marks = {
        "latest": row["is_latest"],
        "best": is_(run["best"]),
        "last good": is_(run["last_good"]) and not row["is_latest"],
        "pinned": row["pinned"],
        "the parent's": row["from_parent"],
    }
    marks |= {
        printable(f"@{n['name']}"): True for n in run["names"] if is_(n) and not n["removed_at"]
    }
    if rival := run["best"] and run["best"]["by_metric"]:
        marks[printable(rival["mark"])] = is_(rival)
    return [mark for mark, applies in marks.items() if applies]


def moment(at: datetime | float | None) -> str:
    if isinstance(at, float):
        at = datetime.fromtimestamp(at, UTC) if math.isfinite(at) else None
    return UNKNOWN if at is None else f"{at:%Y-%m-%d %H:%M}"


def hours(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value == 0:
        return "none"
    if value < 1.5:
        return human_duration(value * 3600)
    return f"{value:.1f} h" if value < 1000 else f"{value:,.0f} h"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    return f"{seconds:.1f} s" if abs(seconds) < 9.5 else human_duration(seconds)


def span(value: float | None) -> str:
    """Hours that may be a few seconds."""
    return hours(value) if value is None or value >= 1.5 else duration(value * 3600)


def share(value: float | None) -> str:
    # A run that lost time does not round up to 100%.
    return UNKNOWN if value is None else f"{min(value, 0.99) if value < 1 else 1:.0%}"


def size(value: int | None) -> str:
    return human_size(value) if value else "-"


def number(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def best_in_words(best: Row) -> str:
    value = f"{best['metric']} {figure(best['value'])}" if best["value"] is not None else ""
    return ", ".join(filter(None, (value, "the trainer's choice" * best["named_by_trainer"])))


def not_cataloged(run: Row) -> str:
    return f"{count(run['uncataloged'], 'archived save')}, counted here; no pass has validated them"


def step_word(run: Row) -> str:
    return "epoch" if run["step_kind"] == "epoch" else "step"


def is_split(run: Row) -> bool:
    """Whether recorded starts tell what its time went into."""
    return run["training_hours"] is not None


def time_spent(run: Row) -> str:
    parts = (name for name in SPENT_ON if name != "paused" or run["paused_hours"])
    return f"{span(run['elapsed_hours'] or 0)} in all: {_spent_on(run, parts)}"


def _spent_on(run: Row, parts: Iterable[str]) -> str:
    return ", ".join(f"{span(run[f'{name}_hours'])} {SPENT_ON[name]}" for name in parts)


def ending(start: Row) -> str:
    """`start` is a row of the table `starts`."""
    by, status = str(start["ended_by"] or ""), start["exit_status"]
    if not by:
        return "not yet" if start["made_by"] == "exec" else UNKNOWN
    if by == "signal" and status:
        with suppress(ValueError):  # a job may catch it, and exit with another status
            return f"signal {signal.Signals(status - 128).name}"
    return f"exit status {status}" if by == "exit_status" else _ENDINGS.get(by, by)


def part_of(start: Row, name: str) -> str:
    return duration(seconds) if (seconds := start[f"{name}_seconds"]) else "-"


def parent_of(start: Row) -> str:
    parent = start["parent_name"] or (UNKNOWN if start["inferred"] else "scratch")
    return parent + " (inferred)" * (start["inferred"] and bool(start["parent_name"]))


def save_of(run: Row, name: str | None, step: int | None) -> str:
    """With its step, unless the name has that. `run` tells only what the steps count."""
    is_said = step is None or re.search(rf"(?<!\d)0*{step}(?!\d)", name or "")
    return (name or UNKNOWN) + ("" if is_said else f" ({step_word(run)} {step:,})")


def names_to_show(run: Row, most: int | None) -> list[Row]:
    """By name, the newest first. Of too many, those in force and then the last that were."""
    rows = sorted(run["names"], key=lambda n: (not n["removed_at"], n["named_at"]), reverse=True)
    return sorted(rows[:most], key=lambda row: row["name"])


def naming(row: Row) -> str:
    """When a save had its name, and who gave it. `row` is one of the table `names`."""
    since, until = moment(row["named_at"]), row["removed_at"] and moment(row["removed_at"])
    when = f"from {since} to {until}" if until else f"since {since}"
    return f"{when} UTC" + (f", by {row['user']}" if row["user"] else "")


def time_down(run: Row) -> str:
    if run["down_hours"] is None:
        if run["last_saved_at"] is None:
            return "unknown, since the times of its saves are not known"
        return "unknown, since too few saves have a known time"
    if not run["down_hours"]:
        return f"none in {span(run['elapsed_hours'])}"
    return f"{span(run['down_hours'])} {down_causes(run)}"


def down_causes(run: Row) -> str:
    if is_split(run):
        return _spent_on(run, (n for n in ("waiting", "resuming", "paused") if run[f"{n}_hours"]))
    paused, down = run["lost_hours"] or 0, run["down_hours"]
    if not paused:
        return "before restarting" if down else ""
    pauses = f"in {count(run['pauses'], 'pause')}"
    if span(paused) == span(down):
        return pauses
    return f"in all: {span(paused)} {pauses}, {span(down - paused)} before restarting"


def redone_steps(run: Row) -> str:
    if not run["discarded_steps"]:
        if run["redone_hours"] and is_split(run):
            return "work that was never saved"
        return "a save was made again" if run["redone_hours"] else "the step never went back"
    return f"{count(run['discarded_steps'], step_word(run))} thrown away"


def done_twice(run: Row) -> str:
    if not run["redone_hours"]:
        return f"{redone_steps(run)}; the time they had cost is unknown"
    bound = "" if is_split(run) else "at least "
    return f"{bound}{span(run['redone_hours'])}; {redone_steps(run)}"


def useful_of(run: Row) -> str:
    """What `useful_share` is a share of; and the goodput, where it says something else."""
    text = f"of {span(run['elapsed_hours'])}"
    if run["pauses"] and share(run["goodput"]) != share(run["useful_share"]):
        text += f"; goodput {share(run['goodput'])}, which counts pauses only"
    return text


def raw_and_stored(raw: int, stored: int) -> str:
    share = f" ({stored / raw:.0%})" if stored < raw else ""
    return f"{human_size(raw)} raw, {human_size(stored)} stored{share}"
