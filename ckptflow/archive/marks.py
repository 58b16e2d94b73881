"""The mark on a version that no rule keeps, from which its grace is counted."""

from ckptflow.archive.records import Kind, Record, Time


class MarkRecord(Record, frozen=True):
    at: Time
    life: str  # changes when the version is archived anew, pinned or restored, which voids the mark


MARKS = Kind("marks", MarkRecord)  # named by version
