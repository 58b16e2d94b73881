"""A pass as a Prefect flow run: on the configured server, else on a temporary one."""

import gc
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module

from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.parse import Pass, parse
from ckptflow.lifecycle.sources import distinct, search
from ckptflow.lifecycle.workspace import Workspace, scan_options
from ckptflow.telemetry import switch_off_telemetry
from ckptflow.text import printable


def run_with_prefect(workspace: Workspace, sources: Sequence[str], name: str | None = None) -> Pass:
    from ckptflow.deployments.local_server import local_server

    switch_off_telemetry()
    with ExitStack() as stack:
        # The server takes longest, so it starts first, before Prefect can tell if it is needed.
        server = None
        if not os.environ.get("PREFECT_API_URL"):
            server = stack.enter_context(local_server(temporary=True))
        _fail_early(workspace, sources, name)
        with _importing():
            import_module("ckptflow.flows.lifecycle")
            from ckptflow.deployments.connection import configured_api, connected

            api_url = configured_api()
            if server and api_url:
                server.stop()
            elif server:
                server.proceed()
                import_module("ckptflow.expectations.runner")  # this process would only wait
        stack.enter_context(_quiet_prefect())
        is_temporary = api_url is None
        if api_url is None:
            assert server is not None
            server.wait_until_up()
            api_url = server.api_url
        stack.enter_context(connected(api_url))
        return _run_flow(workspace, sources, name, is_temporary)


def _fail_early(workspace: Workspace, sources: Sequence[str], name: str | None) -> None:
    """Raise what the first stage would, without the wait for Prefect."""
    settings = workspace.settings
    if not distinct(search(sources, settings, scan_options(settings), name)):
        parse(workspace, sources, name, purpose="look")  # it knows whether the source was known
    workspace.archive.reach()
    workspace.registry()
    workspace.catalog.reach()


def _run_flow(
    workspace: Workspace, sources: Sequence[str], name: str | None, is_temporary: bool
) -> Pass:
    from ckptflow.flows.job import PREPARED_JOB, Job
    from ckptflow.flows.lifecycle import lifecycle

    settings = workspace.settings
    if settings.webhook and not is_temporary:
        _install_webhook(workspace, settings.webhook)
    job = Job(workspace, on_temporary_server=is_temporary, exact_sources=sources)
    token = PREPARED_JOB.set(job)
    try:
        lifecycle(
            [printable(source) for source in sources],
            archive=printable(settings.archive),
            catalog=settings.catalog and printable(settings.catalog),
            name=name and printable(name),
        )
    except CkptflowError:
        if not (job.work and job.work.errors):
            raise
    finally:
        PREPARED_JOB.reset(token)
        flush_to_server()
    assert job.work is not None
    return job.work


def _install_webhook(workspace: Workspace, webhook: str) -> None:
    """This pass marks its findings as announced, so someone has to be listening."""
    from prefect import get_client

    from ckptflow.deployments.automations import deliver_findings
    from ckptflow.tasks.events import archive_tag

    with get_client(sync_client=True) as client:
        deliver_findings(client, archive_tag(workspace.archive.uri()), webhook)


def flush_to_server() -> None:
    """Task runs and logs travel in the background, and must arrive before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=10)


@contextmanager
def _importing() -> Iterator[None]:
    """Libraries hold no garbage, and searching them for it costs seconds, once more at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _quiet_prefect() -> Iterator[None]:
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
