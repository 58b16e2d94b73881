"""All that relies on parts of Prefect which are not public. Check it with each new release.

Importing this module does not import Prefect.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefect.events import Event

_PAGE = 50  # the most events that the API returns at once


def use_password(password: str) -> None:
    """As a server and as a client, in every thread, and in the processes that Prefect starts."""
    from prefect import context

    updates: dict[Any, str] = {"api.auth_string": password, "server.api.auth_string": password}
    before = context.GLOBAL_SETTINGS_CONTEXT
    context.GLOBAL_SETTINGS_CONTEXT = context.SettingsContext(
        profile=before.profile, settings=before.settings.copy_with_update(updates)
    )


def send_once(events: Sequence["Event"]) -> None:
    """Returns when the server has them all; `emit_event` only queues, and loses them in a crash.

    The server drops an id that it saw in the last minutes. Older ones are looked up.
    """
    from prefect import get_client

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
    import httpx
    from prefect import get_client, runtime
    from prefect.events import Event

    if "auto-scheduled" not in runtime.flow_run.tags:
        return
    run_id = runtime.flow_run.id
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        first = min(client.read_flow_run_states(run_id), key=lambda state: state.timestamp)
        resource = {"prefect.resource.id": f"prefect.flow-run.{run_id}"}
        event = {"event": "ckptflow.scheduled", "id": first.id, "resource": resource}
        send_once([Event.model_validate(event)])


def flush_to_server() -> None:
    """Task runs and logs travel in the background, and must arrive before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=10)


@contextmanager
def quiet_console() -> Iterator[None]:
    """Its log stays in the flow run; the terminal gets it only if the user has set a level."""
    console = [] if os.environ.get("PREFECT_LOGGING_LEVEL") else logging.getLogger().handlers
    handlers = [*console, *logging.getLogger("prefect._internal").handlers]

    def nothing(record: logging.LogRecord) -> bool:
        return False

    for handler in handlers:
        handler.addFilter(nothing)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(nothing)


def quiet_waiting_runs() -> None:
    """A runner would log each try of a run that waits for the one before it."""
    logging.getLogger("prefect.runner.state_proposer").setLevel(logging.WARNING)


def server_app(*, temporary: bool) -> Any:
    """Prefect's server as an ASGI application. A temporary one has no UI and no scheduler."""
    from prefect.server.api.server import create_app

    return create_app(ephemeral=temporary)
