"""Which findings a receiver is owed, and which of them deserve a message to a person."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from ckptflow.archive.claims import read_claims
from ckptflow.archive.layout import short_hash
from ckptflow.archive.records import MANIFESTS
from ckptflow.catalog.last_pass import LastPass
from ckptflow.catalog.told_notes import Receiver, Told, read_note
from ckptflow.model.advice import Adviser
from ckptflow.model.command_lines import CommandLines, as_hint
from ckptflow.model.findings import WORST_FIRST, Finding
from ckptflow.model.versions import Version
from ckptflow.notify.messages import DIGEST, FINDING, RESOLVED, Message, Owed
from ckptflow.runs.advising import adviser_of
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.stores.parallel import in_parallel
from ckptflow.text import abridged, count, some

MESSAGES_AT_ONCE = 10  # the rest reach the webhook as one digest
_RECENT = 3600.0  # seconds
# However old they are.
_STILL_TRUE = ("stalled", "disk_filling", "upload_failed", "source_absent", "bad_values")
_FAMILIES = {
    **dict.fromkeys(("missing_file", "truncated", "corrupt", "unreadable"), "damage"),
    **dict.fromkeys(("bad_values", "suspect_values", "loss_spike", "nonfinite_metric"), "health"),
    **dict.fromkeys(("deleted_unarchived", "saves_missed"), "loss"),
}


def finding_id(finding: Finding) -> str:
    return short_hash(*finding.key)


def findings_owed(workspace: Workspace, receiver: Receiver, names: Sequence[str]) -> Owed:
    """All is read anew: another pass may have cataloged and told more than this one knows."""

    def read(run: Run) -> tuple[Run, LastPass, Told | None]:
        return run, run.last_pass(), read_note(workspace.catalog, receiver, run.name)

    messages, notes = list[Message](), {}
    for run, last, before in in_parallel(read, [Run.of(workspace, name) for name in names]):
        known = before.findings if before else {}
        new = [finding for finding in last.findings if finding_id(finding) not in known]
        versions = run.tables.read()[0].versions if new else ()
        unsure = set(_losses_in_doubt(run, new, versions, last.scanned_at))
        current = {finding_id(f): f for f in last.findings if f not in unsure}
        if last.revision and not (before and known.keys() == current.keys()):
            adviser = adviser_of(run, last.findings if new else (), last.totals, versions)
            messages += _messages(run, receiver, before, current, versions, adviser)
            endings = {key: {"kind": f.kind, "name": f.name} for key, f in current.items()}
            notes[run.name] = Told(endings, revision=before.revision + 1 if before else 1)
    return Owed(_with_digest(messages, workspace.settings.commands), notes)


def _messages(
    run: Run,
    receiver: Receiver,
    before: Told | None,
    current: Mapping[str, Finding],
    versions: Sequence[Version],
    adviser: Adviser,
) -> Iterator[Message]:
    def message(what: str, key: str, payload: Mapping[str, Any]) -> Message:
        name = short_hash(workspace.archive.uri(), run.name, revision, what, key, size=16)
        event = f"{what}.{payload.get('kind')}"
        return Message(uuid5(NAMESPACE_URL, name), event, run.name, payload, frozenset([key]))

    # Prefect's automation and a machine with a webhook of its own do not repeat each other.
    workspace, posted = run.workspace, None
    if receiver == "announced":
        posted = read_note(workspace.catalog, "posted", run.name)
    elif before is None:
        before = read_note(workspace.catalog, "announced", run.name)
    known, revision = (before.findings, before.revision) if before else ({}, 0)
    told = [finding for key, finding in current.items() if key in known]
    new = {key: finding for key, finding in current.items() if key not in known}
    new = {key: f for key, f in new.items() if before or _is_recent(f, workspace.now())}
    urgent = _worth_telling([f for f in new.values() if f.severity != "info"], told, versions)
    for key, finding in new.items():
        notify = finding in urgent and not (posted and key in posted.findings)
        yield message(FINDING, key, payload_of(finding, adviser))._replace(notify=notify)
    for key, ending in known.items():
        if key not in current:
            yield message(RESOLVED, key, ending)


def payload_of(finding: Finding, adviser: Adviser) -> dict[str, object]:
    _, remedy, actions = adviser.on(finding)
    remedy = " ".join([remedy, "; ".join(f"{why}: {as_hint(line)}" for why, line in actions)])
    remedy, message = remedy.rstrip(), abridged(finding.message)
    where = f"{adviser.run}, {finding.name}" if finding.name else adviser.run
    fields = ("kind", "severity", "name", "version", "step", "lost_seconds")
    return {name: getattr(finding, name) for name in fields} | {
        "message": message,
        "remedy": remedy,
        "commands": [action.command for action in actions],
        "text": f"{finding.severity}: {finding.kind} in {where}: {message.rstrip('.')}. {remedy}",
    }


def _losses_in_doubt(
    run: Run, findings: Sequence[Finding], versions: Sequence[Version], scanned_at: float
) -> list[Finding]:
    """A save that left the disk in flight is not lost yet. The pass after its upload will know."""
    if not (losses := [f for f in findings if f.kind in ("deleted_unarchived", "saves_missed")]):
        return []
    ledger = run.open_ledger()
    begun = dict.fromkeys(ledger.names(MANIFESTS), scanned_at)
    for claim in read_claims(ledger):
        begun |= dict.fromkeys(claim.record.uploading if claim.is_live else (), claim.record.at)
    for row in versions:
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


def _worth_telling(
    new: Sequence[Finding], told: Sequence[Finding], versions: Sequence[Version]
) -> set[Finding]:
    """Of each cause the worst new finding, unless one as bad was told already."""
    causes = _causes([*told, *new], versions)
    worst: dict[Hashable, Finding] = {}
    for finding in sorted([*told, *new], key=lambda each: WORST_FIRST[each.severity]):
        worst.setdefault(causes[finding], finding)
    return {finding for finding in new if worst[causes[finding]] is finding}


def _reach(family: str) -> int:
    """How many saves apart two findings of one cause can be."""
    return 3 if family == "loss" else int(family == "health" or family.startswith("expect_"))


def _causes(findings: Sequence[Finding], versions: Sequence[Version]) -> dict[Finding, Hashable]:
    positions = {version.id: index for index, version in enumerate(versions)}
    causes: dict[Finding, Hashable] = {finding: finding.key for finding in findings}
    last: dict[Hashable, tuple[int, Hashable]] = {}
    placed = [(positions[f.version], f) for f in findings if f.version and f.version in positions]
    for position, finding in sorted(placed, key=lambda pair: pair[0]):
        family = _FAMILIES.get(finding.kind, finding.kind)
        line = family, finding.series, finding.origin == "archive"
        if line in last and position - last[line][0] <= _reach(family):
            causes[finding] = last[line][1]
        last[line] = position, causes[finding]
    return causes


def _with_digest(messages: Sequence[Message], commands: CommandLines) -> list[Message]:
    """The most urgent go to the webhook one by one, and the others as a digest."""
    urgent = sorted(
        (each for each in messages if each.notify),
        key=lambda a: (a.payload["kind"] != "stalled", WORST_FIRST[a.payload["severity"]]),
    )
    single, rest = {each.id for each in urgent[:MESSAGES_AT_ONCE]}, urgent[MESSAGES_AT_ONCE:]
    digests = [_digest(rest, commands)] if rest else []
    return [each._replace(notify=each.id in single) for each in messages] + digests


def _digest(messages: Sequence[Message], commands: CommandLines) -> Message:
    kinds = Counter(each.payload["kind"] for each in messages)
    text = (
        f"{count(len(messages), 'more finding')} ({some(f'{n} {k}' for k, n in kinds.items())}) "
        f"in {some(dict.fromkeys(each.run for each in messages))}. "
        f"{commands.hint('status')} lists them."
    )
    severity = min((each.payload["severity"] for each in messages), key=WORST_FIRST.__getitem__)
    digest_id = uuid5(NAMESPACE_URL, "".join(str(each.id) for each in messages))
    payload = {"kind": "digest", "severity": severity, "text": text}
    return Message(digest_id, DIGEST, None, payload, notify=True)
