"""How a run or a checkpoint stands, in the words that `status` and the report share."""

from collections.abc import Iterable
from typing import NamedTuple

from ckptflow.catalog.rows import Row
from ckptflow.model.findings import WORST_FIRST
from ckptflow.text import count, human_duration, human_size

UNKNOWN = "unknown"


class Standing(NamedTuple):
    urgency: int  # 0 comes first
    label: str
    style: str  # error, warning or good


def standing(run: Row) -> Standing:
    """`run` is a row of the view `runs`."""
    if run["stalled"]:
        return Standing(0, "stalled", "error")
    if run["open_errors"]:
        return Standing(1, count(run["open_errors"], "error"), "error")
    if run["rolled_back"]:
        return Standing(2, "rolled back", "warning")
    if run["not_safe"]:
        return Standing(2, "not safe", "warning")
    if run["open_warnings"]:
        return Standing(3, count(run["open_warnings"], "warning"), "warning")
    return Standing(4, "ok", "good")


def by_urgency(runs: Iterable[Row]) -> list[Row]:
    return sorted(runs, key=lambda run: (standing(run).urgency, run["run"]))


def by_kind(findings: Iterable[Row]) -> dict[str, list[Row]]:
    """The gravest kinds first."""
    kinds: dict[str, list[Row]] = {}
    for finding in sorted(findings, key=lambda each: WORST_FIRST.get(each["severity"], 1)):
        kinds.setdefault(finding["kind"], []).append(finding)
    return kinds


# Where a checkpoint lives, as SQL over `checkpoints`.
WHEREABOUTS = """CASE
    WHEN damaged THEN 'archive damaged'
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
    "writing": ("info", "still being written"),
    "broken": ("error", "not whole, so never archived"),
    "archive damaged": ("error", "in the archive, but failed verification there"),
    "expired": ("info", "no longer in the archive, by a retention rule"),
    "gone": ("info", "neither on the disk nor in the archive"),
    "listed only": ("info", "named by a state file or a listing; its files were never seen"),
}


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


def step_word(run: Row) -> str:
    return "epoch" if run["step_kind"] == "epoch" else "step"


def time_down(run: Row) -> str:
    if run["down_hours"] is None:
        if run["last_saved_at"] is None:
            return "unknown, since the times of its saves are not known"
        return "unknown, since too few saves have a known time"
    if not run["down_hours"]:
        return f"none in {span(run['elapsed_hours'])}"
    return f"{span(run['down_hours'])} {down_causes(run)}"


def down_causes(run: Row) -> str:
    paused, down = run["lost_hours"] or 0, run["down_hours"]
    if not paused:
        return "before restarting" if down else ""
    pauses = f"in {count(run['pauses'], 'pause')}"
    if span(paused) == span(down):
        return pauses
    return f"in all: {span(paused)} {pauses}, {span(down - paused)} before restarting"


def redone_steps(run: Row) -> str:
    if not run["discarded_steps"]:
        return "a save was made again" if run["redone_hours"] else "the step never went back"
    return f"{count(run['discarded_steps'], step_word(run))} thrown away"


def done_twice(run: Row) -> str:
    if not run["redone_hours"]:
        return f"{redone_steps(run)}; the time they had cost is unknown"
    return f"at least {span(run['redone_hours'])}; {redone_steps(run)}"


def useful_of(run: Row) -> str:
    """What `useful_share` is a share of; and the goodput, where it says something else."""
    text = f"of {span(run['elapsed_hours'])}"
    if run["pauses"] and share(run["goodput"]) != share(run["useful_share"]):
        text += f"; goodput {share(run['goodput'])}, which counts pauses only"
    return text
