"""The Prefect automations that deliver alerts and notice killed flow runs."""

import json
import re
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

from ckptflow.notify import services
from ckptflow.notify.messages import DIGEST, FINDING
from ckptflow.tasks.events import ARCHIVE_LABEL, NOTIFY_LABEL

HEARTBEAT = 30  # seconds
SILENCE = timedelta(seconds=5 * HEARTBEAT)
_DEPLOYED = "ckptflow.deployed"
# Names reach a template as values, which Jinja never evaluates.
_FAILURE = (
    '"error: the deployment " ~ flow.name ~ "/" ~ deployment.name ~ " " '
    '~ (event.resource["prefect.state-type"] | lower) ~ ": " '
    '~ event.resource["prefect.state-message"]'
)


def template_of(service: services.Service, text: str, finding: str | None = None) -> str:
    """Jinja for the body that `body_of` in notify/webhook.py makes, from Jinja expressions."""

    def escaped(escapes: services.Escapes) -> str:
        calls = (f" | replace({json.dumps(old)}, {json.dumps(new)})" for old, new in escapes)
        return f"({text}){''.join(calls)}"

    def body(fields: services.Json) -> str:
        """What stands between two NULs is a variable. Its JSON string loses its quotes."""
        return re.sub(r"\\u0000(\w+)\\u0000", r"{{ (\1 | tojson)[1:-1] }}", json.dumps(fields))

    own = service.fields("\0shown\0")
    whole = body(services.plain_fields("\0plain\0", finding and "FINDING") | own)
    whole = whole.replace('"FINDING"', f"{{{{ {finding} | tojson }}}}")
    mark, ending = json.dumps(services.BEFORE_A_COMMAND), json.dumps(services.CUT_SHORT)
    cut = f"full[:{service.longest}].rsplit({mark}, 1)[0] ~ {ending}"
    return (
        f"{{% set plain = {escaped(services.PLAIN_ESCAPES)} %}}"
        f"{{% set full = {escaped(service.escapes)} %}}"
        f"{{% set shown = {cut} if full | length > {service.longest} else full %}}"
        f"{{% set whole %}}{whole}{{% endset %}}"
        f"{{% if whole | length <= {service.room} %}}{{{{ whole }}}}"
        f"{{% else %}}{body(own)}{{% endif %}}"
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
        {"url": services.address_of(webhook), "headers": {"Content-Type": "application/json"}}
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
    service = services.service_at(webhook)
    for what, trigger, payload in (
        ("findings", findings, template_of(service, "event.payload.text", "event.payload")),
        ("failures", failures, template_of(service, _FAILURE)),
    ):
        _install(client, f"ckptflow {what} ({tag})", trigger, call | {"payload": payload})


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
