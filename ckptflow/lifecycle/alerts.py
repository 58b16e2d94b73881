"""Which findings are announced, once each, and which of them deserve a message."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from uuid import NAMESPACE_URL, UUID, uuid5

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import run_token, short_hash
from ckptflow.catalog.last_pass import LastPass, read_last_pass
from ckptflow.model.findings import WORST_FIRST, Finding
from ckptflow.runs.workspace import Workspace
from ckptflow.stores.base import Store
from ckptflow.stores.parallel import in_parallel
from ckptflow.text import abridged, count, some

FINDING = "ckptflow.finding"  # followed by the kind
RESOLVED = "ckptflow.resolved"  # likewise
DIGEST = "ckptflow.digest"
MESSAGES_AT_ONCE = 10  # the rest reach the webhook as one digest
_RECENT = 3600.0  # seconds
_LOCK_TIMEOUT = 180.0  # seconds; longer than the lease of a killed holder


class Alert(NamedTuple):
    id: UUID  # a pass that repeats a killed one repeats its ids
    event: str
    run: str | None
    payload: Mapping[str, Any]
    notify: bool = False  # it goes to the webhook


def _finding_id(finding: Finding) -> str:
    return short_hash(*finding.key)


def _key(run: str) -> str:
    return f"_passes/announced/{run_token(run)}.json"


@dataclass(frozen=True, slots=True)
class Announced:
    """What was said of a run. It lies beside the catalog, which outlives a Prefect server."""

    # The open findings, by id, each with what the alert of its end will need.
    findings: dict[str, dict[str, str | None]] = field(default_factory=dict)
    revision: int = 0  # 0: nothing was ever announced

    @classmethod
    def read(cls, catalog: Store, run: str) -> "Announced":
        """One that cannot be read counts as none, so that only recent findings are repeated."""
        return decode_or_none(catalog.get(_key(run)), cls) or cls()

    def covers(self, findings: Sequence[Finding]) -> bool:
        return self.revision > 0 and self.findings.keys() == set(map(_finding_id, findings))

    def advance(self, catalog: Store, run: str, findings: Sequence[Finding]) -> None:
        known = {_finding_id(f): {"kind": f.kind, "name": f.name} for f in findings}
        catalog.put(_key(run), encode(Announced(known, self.revision + 1)))


def runs_to_announce(workspace: Workspace, cataloged: Mapping[str, LastPass]) -> list[str]:
    said = in_parallel(partial(Announced.read, workspace.catalog), cataloged)
    pairs = zip(cataloged.items(), said, strict=True)
    return [run for (run, note), before in pairs if not before.covers(note.findings)]


def announce(
    workspace: Workspace, runs: Sequence[str], send: Callable[[Sequence[Alert]], None]
) -> None:
    """`send` returns once the alerts are delivered. If it raises, they stay new."""
    catalog = workspace.catalog

    def read(run: str) -> tuple[str, Announced, LastPass]:
        return run, Announced.read(catalog, run), read_last_pass(catalog, run)

    with workspace.archive.lock("alerts", _LOCK_TIMEOUT) as lock:
        # Read anew: another pass may have cataloged and announced more than this one knows.
        due = [
            (run, before, note.findings)
            for run, before, note in in_parallel(read, runs)
            if note.revision and not before.covers(note.findings)
        ]
        send(_with_messages([alert for each in due for alert in _alerts(workspace, *each)]))
        lock.check()
        in_parallel(lambda each: each[1].advance(catalog, each[0], each[2]), due)


def _is_recent(finding: Finding, now: float) -> bool:
    """Whether a finding is worth announcing when its run is seen for the first time."""
    if finding.kind == "stalled" or finding.origin == "archive":
        return True
    if finding.occurred_at is None:
        return finding.severity == "error"
    return now - finding.occurred_at < _RECENT


def _alerts(
    workspace: Workspace, run: str, before: Announced, findings: Sequence[Finding]
) -> Iterator[Alert]:
    def alert(what: str, key: str, payload: Mapping[str, Any]) -> Alert:
        name = short_hash(workspace.archive.uri(), run, before.revision, what, key, size=16)
        return Alert(uuid5(NAMESPACE_URL, name), f"{what}.{payload.get('kind')}", run, payload)

    current, now = {_finding_id(finding): finding for finding in findings}, workspace.now()
    for key, finding in current.items():
        if key not in before.findings and (before.revision or _is_recent(finding, now)):
            yield alert(FINDING, key, _payload(run, finding))
    for key, ended in before.findings.items():
        if key not in current:
            yield alert(RESOLVED, key, ended)


def _payload(run: str, finding: Finding) -> dict[str, object]:
    message = abridged(finding.message)
    fields = ("kind", "severity", "name", "version", "step", "lost_seconds")
    return {name: getattr(finding, name) for name in fields} | {
        "message": message,
        "text": f"{finding.severity}: {finding.kind} in {run}: {message}",
    }


def _with_messages(alerts: Sequence[Alert]) -> list[Alert]:
    """The most urgent go to the webhook one by one, and the others as a digest."""
    urgent = sorted(
        (alert for alert in alerts if alert.payload.get("severity") in ("warning", "error")),
        key=lambda a: (a.payload["kind"] != "stalled", WORST_FIRST[a.payload["severity"]]),
    )
    single, rest = {alert.id for alert in urgent[:MESSAGES_AT_ONCE]}, urgent[MESSAGES_AT_ONCE:]
    digests = [_digest(rest)] if rest else []
    return [alert._replace(notify=alert.id in single) for alert in alerts] + digests


def _digest(alerts: Sequence[Alert]) -> Alert:
    kinds = Counter(alert.payload["kind"] for alert in alerts)
    text = (
        f"{count(len(alerts), 'more finding')} ({some(f'{n} {k}' for k, n in kinds.items())}) "
        f"in {some(dict.fromkeys(alert.run for alert in alerts))}. `ckptflow status` lists them."
    )
    severity = min((alert.payload["severity"] for alert in alerts), key=WORST_FIRST.__getitem__)
    alert_id = uuid5(NAMESPACE_URL, "".join(str(alert.id) for alert in alerts))
    payload = {"kind": "digest", "severity": severity, "text": text}
    return Alert(alert_id, DIGEST, None, payload, notify=True)
