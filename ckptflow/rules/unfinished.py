"""What is known of a save whose status is `writing`. Its trainer may well be dead."""

from collections.abc import Container
from typing import NamedTuple

from ckptflow.lineage.times import last_activity, quiet_for
from ckptflow.model.history import History
from ckptflow.model.versions import Version
from ckptflow.text import human_duration


class Sight(NamedTuple):
    """What a command knows of a folder."""

    now: float
    here: Container[str]
    abandoned: Container[str] = ()  # it has made sure that nobody writes these


def is_abandoned(row: Version, history: History, sight: Sight) -> bool:
    """A job whose lease has only run out may still be at work."""
    end = next((start.end for start in history.starts if start.id == row.start), None)
    has_ended = end and end.by != "vanished" and last_activity(row.checkpoint) <= end.at
    return row.id in sight.abandoned or bool(has_ended and row.id in sight.here)


def how_unfinished(row: Version, history: History, sight: Sight, cause: str) -> str:
    """The words that follow its name. Without a `cause`, it is one that cannot be checked."""
    if is_abandoned(row, history, sight):
        return f"was cut short ({cause})" if cause else "cannot be checked, and may be cut short"
    if row.id not in sight.here:
        state = f"was not whole ({cause})" if cause else "had just changed"
        return f"{state} when it was last seen, on {row.place.host}"
    quiet = human_duration(quiet_for(row.checkpoint, sight.now, row.first_seen or sight.now))
    state = f"is not whole ({cause})" if cause else "cannot be checked"
    return f"{state}, and last changed {quiet} ago"
