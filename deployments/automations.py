"""The Prefect automations that deliver alerts and notice killed flow runs."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.blocks.webhook import Webhook
from prefect.client.orchestration import SyncPrefectClient
from prefect.events import Event
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectNotFound

from ckptflow.notify.messages import DIGEST, FINDING
from ckptflow.tasks.events import ARCHIVE_LABEL, NOTIFY_LABEL

HEARTBEAT = 30  # seconds
SILENCE = timedelta(seconds=5 * HEARTBEAT)
_DEPLOYED = "ckptflow.deployed"


def _slack_text(expression: str) -> str:
    """Jinja for a JSON string in which Slack finds no mention and no link."""
    escapes = 'replace("&", "&amp;") | replace("<", "&lt;") | replace(">", "&gt;")'
    return f"{{{{ ({expression}) | {escapes} | tojson }}}}"


# The templates are constant. Names reach them as values, which Jinja never evaluates.
FINDING_MESSAGE = (
    '{"text": ' + _slack_text("event.payload.text") + ', "mrkdwn": false, '
    '"finding": {{ event.payload | tojson }}}'
)
FAILURE_MESSAGE = (
    '{"text": '
    + _slack_text(
        '"error: the deployment " ~ flow.name ~ "/" ~ deployment.name ~ " " '
        '~ (event.resource["prefect.state-type"] | lower) ~ ": " '
        '~ event.resource["prefect.state-message"]'
    )
    + ', "mrkdwn": false}'
)


def _tagged(tag: str) -> dict[str, Any]:
    return {"match_related": {"prefect.resource.id": f"prefect.tag.{tag}"}}


def _install(
    client: SyncPrefectClient, name: str, trigger: dict[str, Any], action: dict[str, Any]
) -> None:
    """Only what differs: an update makes the server forget the events that it has seen."""
    wanted = AutomationCore.model_validate(
        {"name": name, "trigger": {"type": "event", **trigger}, "actions": [action]}
    )
    present = client.read_automations_by_name(name)
    for twin in present[1:]:  # two first deployments at once
        client.delete_automation(twin.id)
    if not present:
        client.create_automation(wanted)
    elif (present[0].trigger, present[0].actions) != (wanted.trigger, wanted.actions):
        client.update_automation(present[0].id, wanted)


def deliver_alerts(client: SyncPrefectClient, tag: str, webhook: str) -> None:
    """The URL goes into a block, which the server encrypts and does not show."""
    block = Webhook.model_validate(
        {"url": webhook, "headers": {"Content-Type": "application/json"}}
    )
    block_id = block.save(f"ckptflow-{tag}", overwrite=True)
    call = {"type": "call-webhook", "block_document_id": block_id}
    findings = {
        "expect": [f"{FINDING}.*", DIGEST],
        "match": {ARCHIVE_LABEL: tag, NOTIFY_LABEL: "true"},
    }
    # A success arms it for that deployment, and the first failure after it fires.
    failures = _tagged(tag) | {
        "after": ["prefect.flow-run.Completed", _DEPLOYED],
        "expect": ["prefect.flow-run.Failed", "prefect.flow-run.Crashed"],
        "for_each": ["related:deployment:prefect.resource.id"],
        "within": timedelta(days=3650),
    }
    _install(client, f"ckptflow findings ({tag})", findings, call | {"payload": FINDING_MESSAGE})
    _install(client, f"ckptflow failures ({tag})", failures, call | {"payload": FAILURE_MESSAGE})


def arming_events(tag: str, deployments: Sequence[UUID]) -> list[Event]:
    """For the failure of a deployment that has never succeeded."""
    return [
        Event.model_validate(
            {
                "event": _DEPLOYED,
                "resource": {"prefect.resource.id": tag},
                "related": [
                    {"prefect.resource.id": f"prefect.{role}.{name}", "prefect.resource.role": role}
                    for role, name in (("deployment", deployment), ("tag", tag))
                ],
            }
        )
        for deployment in deployments
    ]


def stop_delivering(client: SyncPrefectClient, tag: str) -> None:
    for what in ("findings", "failures"):
        for automation in client.read_automations_by_name(f"ckptflow {what} ({tag})"):
            client.delete_automation(automation.id)
            with suppress(ObjectNotFound, ValueError):
                Webhook.delete(f"ckptflow-{tag}")


def notice_killed_runs(client: SyncPrefectClient, tag: str) -> None:
    """Else a flow run that died with its worker is "running" for ever, and nobody is told."""
    trigger = _tagged(tag) | {
        "posture": "Proactive",
        "match": {"prefect.resource.id": "prefect.flow-run.*"},
        "after": ["prefect.flow-run.heartbeat"],
        "expect": ["prefect.flow-run.*"],
        "for_each": ["prefect.resource.id"],
        "within": SILENCE,
    }
    action = {
        "type": "change-flow-run-state",
        "state": "CRASHED",
        "message": "Its process stopped sending heartbeats. The next pass finishes the work.",
    }
    _install(client, f"ckptflow killed runs ({tag})", trigger, action)
