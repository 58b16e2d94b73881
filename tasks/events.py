"""The Prefect events of ckptflow, and their delivery to the server."""

from collections.abc import Sequence

import httpx

from ckptflow.archive.layout import run_token, short_hash
from ckptflow.errors import TransientStoreError
from ckptflow.notify.messages import Message
from ckptflow.runs.workspace import Workspace
from ckptflow.tasks.prefect_internals import send_once
from ckptflow.tasks.refusals import refusal
from ckptflow.tasks.sdk import Event
from ckptflow.text import printable

ARCHIVE_LABEL = "ckptflow.archive"
NOTIFY_LABEL = "ckptflow.notify"  # "true" on those that a deployed automation is to post


def archive_tag(archive_uri: str) -> str:
    """Keeps apart the alerts of archives that share a server."""
    return f"archive-{short_hash(archive_uri, size=4)}"


def send_events(workspace: Workspace, messages: Sequence[Message]) -> None:
    try:
        send_once([_event(workspace, each) for each in messages])
    except httpx.HTTPError as error:
        raise TransientStoreError(
            f"Prefect did not take the new events ({refusal(error)}). The next pass sends them."
        ) from None


def _event(workspace: Workspace, message: Message) -> Event:
    tag, run = archive_tag(workspace.archive.uri()), message.run
    resource = {
        "prefect.resource.id": f"ckptflow.run.{run_token(run)}" if run else tag,
        "prefect.resource.name": printable(run or workspace.archive.uri()),
        ARCHIVE_LABEL: tag,
    }
    if message.notify and not workspace.settings.webhook:  # else this process has posted it
        resource[NOTIFY_LABEL] = "true"
    flow_run = {
        "prefect.resource.id": f"prefect.flow-run.{workspace.flow_run_id}",
        "prefect.resource.role": "flow-run",
    }
    return Event.model_validate(
        {
            "event": message.event,
            "id": message.id,
            "resource": resource,
            "related": [flow_run],
            "payload": {
                key: printable(value) if isinstance(value, str) else value
                for key, value in {"run": run, **message.payload}.items()
            },
        }
    )
