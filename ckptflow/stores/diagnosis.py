"""What `ckptflow doctor` finds, and the judgements that every store shares."""

from typing import Literal, NamedTuple

from ckptflow.text import human_duration

Verdict = Literal["ok", "unknown", "warning", "error"]  # an error keeps a pass from working
_TOLERATED_SKEW = 60.0  # seconds


class Check(NamedTuple):
    name: str
    verdict: Verdict
    message: str  # unless it is ok, with the remedy


def clock_check(ahead: float) -> Check:
    """Given the seconds by which this machine is ahead of the store."""
    if abs(ahead) <= _TOLERATED_SKEW:
        return Check("clock", "ok", "This machine and the store agree to within a minute.")
    return Check(
        "clock",
        "warning",
        f"This machine is {human_duration(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} "
        "the store. That misleads `settle` and stall alerts, and S3 refuses requests that are "
        "15 minutes off. Set the clock, as with NTP.",
    )
