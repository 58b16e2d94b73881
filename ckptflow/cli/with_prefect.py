"""A pass as a Prefect flow run: on the configured server, else on a temporary one."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module

from ckptflow.deployments.local_server import local_server
from ckptflow.deployments.password import sign_in
from ckptflow.errors import CkptflowError, StoreError
from ckptflow.pipeline.failures import note_outage
from ckptflow.pipeline.parse import Scan
from ckptflow.pipeline.results import PassResult
from ckptflow.runs.search import distinct_folders, may_hold_runs, require_usable, search
from ckptflow.runs.workspace import Workspace
from ckptflow.tasks.prefect_internals import flush_to_server, quiet_console
from ckptflow.telemetry import switch_off_telemetry


def run_with_prefect(
    workspace: Workspace, sources: Sequence[str], name: str | None = None
) -> PassResult:
    switch_off_telemetry()
    with ExitStack() as stack:
        # The server takes longest, so it starts first, before Prefect can tell if it is needed.
        server = None
        if not os.environ.get("PREFECT_API_URL"):
            server = stack.enter_context(local_server(temporary=True))
        _fail_early(workspace, sources, name)
        with _importing():
            from ckptflow.deployments.connection import configured_api, connected
            from ckptflow.flows.lifecycle import run_as_flow

            api_url = configured_api()
            if server and api_url:
                server.stop()
            elif server:
                server.proceed()
                import_module("ckptflow.expectations.runner")  # this process would only wait
        stack.enter_context(quiet_console())
        is_temporary = api_url is None
        if api_url is None:
            assert server is not None
            sign_in()
            server.wait_until_up()
            api_url = server.api_url
        stack.enter_context(connected(api_url))
        stack.callback(flush_to_server)
        return run_as_flow(workspace, sources, name, on_temporary_server=is_temporary)


def _fail_early(workspace: Workspace, sources: Sequence[str], name: str | None) -> None:
    """Raise the plainest mistakes without the wait for Prefect, and without a scan of the runs."""
    require_usable(name)
    if not may_hold_runs(sources, workspace.settings):
        Scan(workspace, sources, name).for_a_pass()  # it knows whether the source was known
    try:
        workspace.archive.reach()
        workspace.registry()
    except StoreError as outage:
        with suppress(CkptflowError):
            folders = distinct_folders(search(sources, workspace.settings, name))
            note_outage(workspace, folders, outage)
        raise
    workspace.catalog.reach()


@contextmanager
def _importing() -> Iterator[None]:
    """Libraries hold no garbage, and searching them for it costs seconds, once more at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
