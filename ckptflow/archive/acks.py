"""The findings that a person has closed with `ack`. A record's name says all that a pass needs."""

from collections.abc import Iterable
from dataclasses import replace

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import Kind, Record
from ckptflow.model.findings import OF_HEALTH, Finding
from ckptflow.model.history import History
from ckptflow.stores.parallel import in_parallel

# Their message changes when there is more harm: another sick or unsent save, or damaged file.
_GROWING = (*OF_HEALTH, "corrupt", "missing_file", "truncated", "unreadable", "upload_failed")


class AckRecord(Record, frozen=True):
    kind: str
    name: str | None
    message: str


ACKS = Kind("acks", AckRecord)  # named by the occurrence, a dash and the time in microseconds


def occurrence_of(finding: Finding) -> str:
    extent = finding.message if finding.kind in _GROWING else ""
    return f"{short_hash(*finding.key)}-{short_hash(extent, size=4)}"


def write_acks(ledger: Ledger, findings: Iterable[Finding], at: float) -> None:
    def write(finding: Finding) -> None:
        name = f"{occurrence_of(finding)}-{round(at * 1e6)}"
        ledger.write(ACKS, name, AckRecord(finding.kind, finding.name, finding.message))

    in_parallel(write, list(findings))


def with_acks(history: History, ledger: Ledger) -> History:
    names = (name.rpartition("-") for name in ledger.names(ACKS))
    acks = {each: int(at) / 1e6 for each, _, at in names if at.isdecimal() and len(at) < 18}
    if not (acks or any(finding.acknowledged_at for finding in history.findings)):
        return history
    findings = (
        each if each.resolved_at else replace(each, acknowledged_at=acks.get(occurrence_of(each)))
        for each in history.findings
    )
    return replace(history, findings=tuple(findings))


def remove_spent_acks(history: History, ledger: Ledger) -> None:
    """Those of findings that have ended or grown, so that the next occurrence is open."""
    if names := ledger.names(ACKS):
        spent = {
            short_hash(*each.key)
            for each in history.findings
            if each.resolved_at or not each.acknowledged_at
        }
        ledger.remove(ACKS, [name for name in names if name.partition("-")[0] in spent])
