"""The Prefect events of ckptflow, and their delivery to the server."""

from collections.abc import Sequence
from dataclasses import asdict
from uuid import NAMESPACE_URL, uuid5

import httpx

from ckptflow.archive.layout import run_token, short_hash
from ckptflow.errors import TransientStoreError
from ckptflow.lifecycle.alerts import Alert
from ckptflow.lifecycle.handover import NewSave
from ckptflow.runs.workspace import Workspace
from ckptflow.tasks.prefect_internals import send_once
from ckptflow.tasks.refusals import refusal
from ckptflow.tasks.sdk import Event
from ckptflow.text import printable

ARCHIVE_LABEL = "ckptflow.archive"
NOTIFY_LABEL = "ckptflow.notify"  # "true" on those that a deployed automation is to post
ARCHIVED = "ckptflow.checkpoint.archived"


def archive_tag(archive_uri: str) -> str:
    """Keeps apart the alerts of archives that share a server."""
    return f"archive-{short_hash(archive_uri, size=4)}"


def send_alerts(workspace: Workspace, alerts: Sequence[Alert]) -> None:
    if workspace.settings.webhook:  # then this process has posted them
        alerts = [alert._replace(notify=False) for alert in alerts]
    _send(workspace, alerts)


def send_archived(workspace: Workspace, saves: Sequence[NewSave]) -> None:
    ids = (uuid5(NAMESPACE_URL, printable(save.uri)) for save in saves)
    pairs = zip(ids, saves, strict=True)
    _send(workspace, [Alert(id_, ARCHIVED, save.run, asdict(save)) for id_, save in pairs])


def _send(workspace: Workspace, alerts: Sequence[Alert]) -> None:
    try:
        send_once([_event(workspace, alert) for alert in alerts])
    except httpx.HTTPError as error:
        raise TransientStoreError(
            f"Prefect did not take the new events ({refusal(error)}). The next pass sends them."
        ) from None


def _event(workspace: Workspace, alert: Alert) -> Event:
    tag, run = archive_tag(workspace.archive.uri()), alert.run
    resource = {
        "prefect.resource.id": f"ckptflow.run.{run_token(run)}" if run else tag,
        "prefect.resource.name": printable(run or workspace.archive.uri()),
        ARCHIVE_LABEL: tag,
    }
    flow_run = {
        "prefect.resource.id": f"prefect.flow-run.{workspace.flow_run_id}",
        "prefect.resource.role": "flow-run",
    }
    return Event.model_validate(
        {
            "event": alert.event,
            "id": alert.id,
            "resource": resource | ({NOTIFY_LABEL: "true"} if alert.notify else {}),
            "related": [flow_run],
            "payload": {
                key: printable(value) if isinstance(value, str) else value
                for key, value in {"run": run, **alert.payload}.items()
            },
        }
    )
