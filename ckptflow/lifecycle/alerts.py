"""Which findings are announced, once each, and which of them deserve a message."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple
from uuid import NAMESPACE_URL, UUID, uuid5

from ckptflow.archive.claims import read_claims
from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import run_token, short_hash
from ckptflow.archive.records import MANIFESTS
from ckptflow.catalog.last_pass import LastPass, access_of_notes, note_at, read_last_pass
from ckptflow.catalog.run_tables import RunTables
from ckptflow.history.cases import case_of
from ckptflow.history.causes import worth_telling
from ckptflow.lifecycle.webhook import WebhookError, post_finding
from ckptflow.log import log
from ckptflow.model.advice import Case, actions_for, remedy_in_full
from ckptflow.model.command_lines import CommandLines
from ckptflow.model.findings import WORST_FIRST, Finding
from ckptflow.runs.homes import site_of
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.stores.base import Store
from ckptflow.stores.parallel import in_parallel
from ckptflow.text import abridged, count, some

FINDING = "ckptflow.finding"  # followed by the kind
RESOLVED = "ckptflow.resolved"  # likewise
DIGEST = "ckptflow.digest"
MESSAGES_AT_ONCE = 10  # the rest reach the webhook as one digest
_RECENT = 3600.0  # seconds
# However old they are.
_STILL_TRUE = ("stalled", "disk_filling", "upload_failed", "source_absent", "bad_values")
_LOCK_TIMEOUT = 180.0  # seconds; longer than the lease of a killed holder

# announced: as Prefect events. posted: to the webhook. A pass without Prefect does only that.
Channel = Literal["announced", "posted"]


class Alert(NamedTuple):
    id: UUID  # a pass that repeats a killed one repeats its ids
    event: str
    run: str | None
    payload: Mapping[str, Any]
    notify: bool = False  # it goes to the webhook
    finding: Finding | None = None


def _finding_id(finding: Finding) -> str:
    return short_hash(*finding.key)


def _key(channel: Channel, run: str) -> str:
    return f"_passes/{channel}/{run_token(run)}.json"


@dataclass(frozen=True, slots=True)
class Announced:
    """What was said of a run. It lies beside the catalog, which outlives a Prefect server."""

    # The open findings, by id, each with what the alert of its end will need.
    findings: dict[str, dict[str, str | None]] = field(default_factory=dict)
    revision: int = 0  # 0: nothing was ever announced

    @classmethod
    def read(cls, catalog: Store, channel: Channel, run: str) -> "Announced":
        """One that cannot be read counts as none, so that only recent findings are repeated."""
        return decode_or_none(note_at(catalog, _key(channel, run)), cls) or cls()

    def covers(self, findings: Sequence[Finding]) -> bool:
        return self.revision > 0 and self.findings.keys() == set(map(_finding_id, findings))

    def lacks(self, findings: Sequence[Finding]) -> bool:
        return any(_finding_id(finding) not in self.findings for finding in findings)

    def advance(
        self, catalog: Store, channel: Channel, run: str, findings: Sequence[Finding]
    ) -> None:
        known = {_finding_id(f): {"kind": f.kind, "name": f.name} for f in findings}
        said = encode(Announced(known, self.revision + 1))
        catalog.put(_key(channel, run), said, access_of_notes(catalog, run))


def runs_to_announce(
    workspace: Workspace, channel: Channel, cataloged: Mapping[str, LastPass]
) -> list[str]:
    said = in_parallel(partial(Announced.read, workspace.catalog, channel), cataloged)
    pairs = zip(cataloged.items(), said, strict=True)
    return [run for (run, note), before in pairs if not before.covers(note.findings)]


def post_alerts(
    workspace: Workspace, cataloged: Mapping[str, LastPass], *, but: str | None = None
) -> None:
    """What the webhook does not take stays new. Findings of the kind `but` count as posted."""
    url = workspace.settings.webhook

    def send(alerts: Sequence[Alert]) -> list[Alert]:
        messages = [each for each in alerts if each.notify and each.payload["kind"] != but]
        for index, alert in enumerate(messages):
            try:
                post_finding(url or "", {"run": alert.run, **alert.payload})
            except WebhookError as error:
                log.warning(f"{error} The next pass sends the new findings again.")
                return [each for each in alerts if each not in messages[:index]]
        return []

    if url and (due := runs_to_announce(workspace, "posted", cataloged)):
        announce(workspace, "posted", due, send)


def announce(
    workspace: Workspace,
    channel: Channel,
    runs: Sequence[str],
    send: Callable[[Sequence[Alert]], Sequence[Alert] | None],
) -> None:
    """`send` returns the alerts that it did not deliver. They stay new, as do all if it raises."""
    catalog = workspace.catalog

    def read(run: str) -> tuple[str, Announced, LastPass]:
        before, note = Announced.read(catalog, channel, run), read_last_pass(catalog, run)
        new = [finding for finding in note.findings if _finding_id(finding) not in before.findings]
        unsure = _losses_in_doubt(workspace, run, new, note.scanned_at or 0)
        return (
            run,
            before,
            replace(note, findings=tuple(f for f in note.findings if f not in unsure)),
        )

    def alerts_of(run: str, before: Announced, findings: Sequence[Finding]) -> Iterator[Alert]:
        if channel == "posted" and not before.revision:  # an automation may have posted them
            before = Announced.read(catalog, "announced", run)
        # Nor is an automation to post what a machine with a webhook of its own has.
        posted = Announced.read(catalog, "posted", run).findings if channel == "announced" else {}
        for alert in _alerts(workspace, run, before, findings):
            is_posted = alert.finding and _finding_id(alert.finding) in posted
            yield alert._replace(notify=False) if is_posted else alert

    def advance(each: tuple[str, Announced, Sequence[Finding]]) -> None:
        run, before, findings = each
        before.advance(catalog, channel, run, [f for f in findings if (run, f) not in unsent])

    with workspace.archive.lock("alerts", _LOCK_TIMEOUT) as lock:
        # Read anew: another pass may have cataloged and announced more than this one knows.
        due = [
            (run, before, note.findings)
            for run, before, note in in_parallel(read, runs)
            if note.revision and not before.covers(note.findings)
        ]
        left = send(
            _with_digest([a for each in due for a in alerts_of(*each)], workspace.settings.commands)
        )
        unsent = {(alert.run, alert.finding) for alert in left or ()}
        lock.check()
        in_parallel(advance, due)


def _losses_in_doubt(
    workspace: Workspace, run: str, findings: Sequence[Finding], scanned_at: float
) -> list[Finding]:
    """A save that left the disk in flight is not lost yet. The pass after its upload will know."""
    if not (losses := [f for f in findings if f.kind in ("deleted_unarchived", "saves_missed")]):
        return []
    ledger = workspace.ledger(run)
    begun = dict.fromkeys(ledger.names(MANIFESTS), scanned_at)
    for claim in read_claims(ledger):
        begun |= dict.fromkeys(claim.record.uploading if claim.is_live else (), claim.record.at)
    for row in RunTables(workspace.catalog, run).read()[0].versions:
        if row.on_disk or row.has_manifest:
            begun.pop(row.id, None)
    since = min(begun.values(), default=math.inf)
    return [
        f
        for f in losses
        if (f.version in begun if f.kind == "deleted_unarchived" else (f.first_seen or 0) >= since)
    ]


def _is_recent(finding: Finding, now: float) -> bool:
    """Whether a finding is worth announcing when its run is seen for the first time."""
    if finding.kind in _STILL_TRUE or finding.origin == "archive":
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
    told = [finding for key, finding in current.items() if key in before.findings]
    new = [finding for key, finding in current.items() if key not in before.findings]
    new = [finding for finding in new if before.revision or _is_recent(finding, now)]
    urgent = [finding for finding in new if finding.severity != "info"]
    versions = RunTables(workspace.catalog, run).read()[0].versions if new else ()
    if urgent and len(findings) > 1:
        urgent = worth_telling(urgent, told, versions)
    notified, (folder, node) = set(urgent), site_of(Run.of(workspace, run), versions)
    for finding in new:
        case = case_of(workspace.settings.commands, run, folder, finding, versions, node)
        plain = alert(FINDING, _finding_id(finding), payload_of(finding, case))
        yield plain._replace(notify=finding in notified, finding=finding)
    for key, ended in before.findings.items():
        if key not in current:
            yield alert(RESOLVED, key, ended)


def payload_of(finding: Finding, case: Case) -> dict[str, object]:
    run, message, remedy = case.run, abridged(finding.message), remedy_in_full(case)
    where = f"{run}, {finding.name}" if finding.name else run
    fields = ("kind", "severity", "name", "version", "step", "lost_seconds")
    return {name: getattr(finding, name) for name in fields} | {
        "message": message,
        "remedy": remedy,
        "commands": [action.command for action in actions_for(case)],
        "text": f"{finding.severity}: {finding.kind} in {where}: {message.rstrip('.')}. {remedy}",
    }


def _with_digest(alerts: Sequence[Alert], commands: CommandLines) -> list[Alert]:
    """The most urgent go to the webhook one by one, and the others as a digest."""
    urgent = sorted(
        (alert for alert in alerts if alert.notify),
        key=lambda a: (a.payload["kind"] != "stalled", WORST_FIRST[a.payload["severity"]]),
    )
    single, rest = {alert.id for alert in urgent[:MESSAGES_AT_ONCE]}, urgent[MESSAGES_AT_ONCE:]
    digests = [_digest(rest, commands)] if rest else []
    return [alert._replace(notify=alert.id in single) for alert in alerts] + digests


def _digest(alerts: Sequence[Alert], commands: CommandLines) -> Alert:
    kinds = Counter(alert.payload["kind"] for alert in alerts)
    text = (
        f"{count(len(alerts), 'more finding')} ({some(f'{n} {k}' for k, n in kinds.items())}) "
        f"in {some(dict.fromkeys(alert.run for alert in alerts))}. "
        f"{commands.hint('status')} lists them."
    )
    severity = min((alert.payload["severity"] for alert in alerts), key=WORST_FIRST.__getitem__)
    alert_id = uuid5(NAMESPACE_URL, "".join(str(alert.id) for alert in alerts))
    payload = {"kind": "digest", "severity": severity, "text": text}
    return Alert(alert_id, DIGEST, None, payload, notify=True)
