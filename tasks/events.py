"""The Prefect events of ckptflow, and their delivery to the server."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any
from uuid import UUID

import httpx

from ckptflow.archive.layout import run_token, short_hash
from ckptflow.lifecycle.workspace import Workspace
from ckptflow.tasks.sdk import Event, get_client, runtime
from ckptflow.text import printable

FINDING = "ckptflow.finding"  # followed by the kind
RESOLVED = "ckptflow.resolved"  # likewise
DIGEST = "ckptflow.digest"
ARCHIVE_LABEL = "ckptflow.archive"
NOTIFY_LABEL = "ckptflow.notify"  # "true" on the events that go to the webhook
_PAGE = 50  # the most events that the API returns at once


def archive_tag(archive_uri: str) -> str:
    """Keeps apart the alerts of archives that share a server."""
    return f"archive-{short_hash(archive_uri, size=4)}"


def make_event(
    workspace: Workspace, name: str, event_id: UUID, run: str | None, payload: Mapping[str, Any]
) -> Event:
    tag = archive_tag(workspace.archive.uri())
    flow_run = {
        "prefect.resource.id": f"prefect.flow-run.{workspace.flow_run_id}",
        "prefect.resource.role": "flow-run",
    }
    return Event.model_validate(
        {
            "event": name,
            "id": event_id,
            "resource": {
                "prefect.resource.id": f"ckptflow.run.{run_token(run)}" if run else tag,
                "prefect.resource.name": printable(run or workspace.archive.uri()),
                ARCHIVE_LABEL: tag,
            },
            "related": [flow_run],
            "payload": {
                key: printable(value) if isinstance(value, str) else value
                for key, value in {"run": run, **payload}.items()
            },
        }
    )


def send_once(events: Sequence[Event]) -> None:
    """Returns when the server has them all; `emit_event` only queues, and loses them in a crash.

    The server drops an id that it saw in the last minutes. Older ones are looked up.
    """
    remaining = iter(events)
    with get_client(sync_client=True) as client:
        while page := list(islice(remaining, _PAGE)):
            ids = {"id": {"id": [str(event.id) for event in page]}}
            reply = client.request("POST", "/events/filter", json={"filter": ids, "limit": _PAGE})
            known = {event["id"] for event in reply.json()["events"]}
            new = [event.model_dump(mode="json") for event in page if str(event.id) not in known]
            client.request("POST", "/events", json=new)


def release_state_events() -> None:
    """Let automations see the states of the current flow run at once.

    Prefect's scheduler emits no event for the first state of a run. If the run starts within five
    minutes of its creation, its other events wait 15 minutes for that one. So this supplies it.
    """
    if "auto-scheduled" not in runtime.flow_run.tags:
        return
    run_id = runtime.flow_run.id
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        first = min(client.read_flow_run_states(run_id), key=lambda state: state.timestamp)
        resource = {"prefect.resource.id": f"prefect.flow-run.{run_id}"}
        event = {"event": "ckptflow.scheduled", "id": first.id, "resource": resource}
        send_once([Event.model_validate(event)])
