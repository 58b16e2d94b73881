"""Turns each new finding in the catalog into one Prefect event."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from uuid import NAMESPACE_URL, uuid5

import httpx

from ckptflow.archive.ledger import in_parallel
from ckptflow.errors import CkptflowError, TransientStoreError
from ckptflow.lifecycle.parse import Pass
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import Workspace
from ckptflow.model.history import Finding
from ckptflow.settings import WORST_FIRST
from ckptflow.tasks.announced import Announced, finding_id, is_recent
from ckptflow.tasks.events import DIGEST, FINDING, NOTIFY_LABEL, RESOLVED, make_event, send_once
from ckptflow.tasks.markup import shortened
from ckptflow.tasks.running import as_task
from ckptflow.tasks.sdk import Event, get_current_settings
from ckptflow.text import count, some

MESSAGES_AT_ONCE = 10  # the rest reach the webhook as one digest
_LOCK_TIMEOUT = 180.0  # seconds; longer than the lease of a killed holder


def announce(work: Pass, runs: Sequence[RunWork], *, temporary: bool = False) -> None:
    """With `temporary`, the server ends with this flow run. Errors are kept in `work`."""
    workspace = work.workspace
    if workspace.settings.webhook and (temporary or not get_current_settings().api.url):
        return  # it could not deliver them, so they stay new for a server that can
    try:
        is_current = in_parallel(lambda run: Announced.read(run).covers(run.note.findings), runs)
        if due := [run for run, current in zip(runs, is_current, strict=True) if not current]:
            subject = due[0].name if len(due) == 1 else count(len(due), "run")
            as_task("announce", subject, workspace, partial(_announce, workspace, due))
    except CkptflowError as error:
        work.own_errors.append(error)


def _announce(workspace: Workspace, runs: Sequence[RunWork]) -> None:
    with workspace.archive.lock("alerts", _LOCK_TIMEOUT) as lock:
        # Read anew: another pass may have cataloged and announced more than this one knows.
        states = in_parallel(lambda run: (run, Announced.read(run), run.files.read_note()), runs)
        due = [
            (run, before, note.findings)
            for run, before, note in states
            if note.revision and not before.covers(note.findings)
        ]
        events = [event for each in due for event in _events(*each)]
        try:
            send_once([*events, *_choose_messages(workspace, events)])
        except httpx.HTTPError as error:
            raise TransientStoreError(
                f"Prefect did not take the new findings ({type(error).__name__}). "
                "The next pass announces them."
            ) from None
        lock.check()
        in_parallel(lambda each: each[1].advance(each[0], each[2]), due)


def _events(run: RunWork, before: Announced, findings: list[Finding]) -> Iterator[Event]:
    workspace, current = run.workspace, {finding_id(finding): finding for finding in findings}
    for key, finding in current.items():
        if key not in before.findings and (before.revision or is_recent(finding, workspace.now())):
            event_id = before.event_id(run, FINDING, key)
            name = f"{FINDING}.{finding.kind}"
            yield make_event(workspace, name, event_id, run.name, _payload(run.name, finding))
    for key, ended in before.findings.items():
        if key not in current:
            event_id = before.event_id(run, RESOLVED, key)
            yield make_event(workspace, f"{RESOLVED}.{ended['kind']}", event_id, run.name, ended)


def _payload(run: str, finding: Finding) -> dict[str, object]:
    message = shortened(finding.message)
    fields = ("kind", "severity", "name", "version", "step", "lost_seconds")
    return {name: getattr(finding, name) for name in fields} | {
        "message": message,
        "text": f"{finding.severity}: {finding.kind} in {run}: {message}",
    }


def _choose_messages(workspace: Workspace, events: Sequence[Event]) -> list[Event]:
    """Label the most urgent for the webhook. Returns the digest of the others, if any are left."""
    urgent = sorted(
        (event for event in events if event.payload.get("severity") in ("warning", "error")),
        key=lambda e: (e.payload["kind"] != "stalled", WORST_FIRST[e.payload["severity"]]),
    )
    single, rest = urgent[:MESSAGES_AT_ONCE], urgent[MESSAGES_AT_ONCE:]
    digests = [_digest(workspace, rest)] if rest else []
    for event in [*single, *digests]:
        event.resource[NOTIFY_LABEL] = "true"
    return digests


def _digest(workspace: Workspace, events: Sequence[Event]) -> Event:
    kinds = Counter(event.payload["kind"] for event in events)
    runs = dict.fromkeys(event.payload["run"] for event in events)
    text = (
        f"{count(len(events), 'more finding')} ({some(f'{n} {k}' for k, n in kinds.items())}) "
        f"in {some(runs)}. `ckptflow status` lists them."
    )
    severity = min((event.payload["severity"] for event in events), key=WORST_FIRST.__getitem__)
    event_id = uuid5(NAMESPACE_URL, "".join(str(event.id) for event in events))
    payload = {"kind": "digest", "severity": severity, "text": text}
    return make_event(workspace, DIGEST, event_id, None, payload)
