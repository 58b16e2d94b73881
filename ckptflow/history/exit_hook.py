"""What `archive` has to say of a folder once it has uploaded what it can."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ckptflow.model.history import History
from ckptflow.model.versions import Version, newest


class Outcome(NamedTuple):
    alarm: str | None = None  # why the newest save is not stored
    may_finish: bool = False  # waiting could end the alarm
    warnings: tuple[str, ...] = ()  # of sick saves


def outcome_of(history: History, here: Collection[str]) -> Outcome:
    unsafe = unsafe_saves(history.versions, here)
    sick = (row.diagnosis for row in history.unacknowledged_stretches)
    return Outcome(
        _not_stored(unsafe[0]) if unsafe else None,
        any(row.status != "broken" for row in unsafe),
        tuple(f"{each.kind}: {each.finding}." for each in sick),
    )


def unsafe_saves(versions: Sequence[Version], here: Collection[str]) -> list[Version]:
    """The newest save, if it is not stored on every rank, and any that is still being written."""
    on_disk = [row for row in versions if row.id in here]
    if not on_disk:
        return []
    last = {row.save.series: row for row in on_disk}.values()
    ranks = [row for row in last if row.save.rank is not None]
    writing = [row for row in last if row.status == "writing"]
    ends = filter(None, [newest(on_disk), newest(v for v in on_disk if v.save.step is not None)])
    rows = {row.id: row for row in [*ends, *ranks, *writing] if not row.restorable}
    top = max(ranks, key=lambda row: (row.attempt, row.save.step or 0), default=None)
    lagging = [row for row in ranks if top and row.save.step != top.save.step]
    return list(rows.values()) or lagging[:1]


def _not_stored(row: Version) -> str:
    if row.restorable:
        return f"rank {row.save.rank} has not made the newest save."
    why = "; ".join(message for _, message in row.save.problems) or "it changed too recently"
    remedy = " --wait DURATION waits for it." if row.status != "broken" else ""
    state = "is broken" if row.status == "broken" else "is still being written"
    return f"{row.name} {state} and was not archived: {why}.{remedy}"
