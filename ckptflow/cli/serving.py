"""Commands for running unattended: init, serve and deploy."""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

if TYPE_CHECKING:
    from ckptflow.deployments.schedules import Planned
    from ckptflow.settings import Settings

Config = Annotated[str | None, Parameter(help="The config file; else ./ckptflow.toml.")]
Prefix = Annotated[
    str, Parameter(help="Goes before the deployments' names, so that configs can share a server.")
]


def init(
    *,
    archive: Annotated[str | None, Parameter(help="A folder or s3://bucket/prefix.")] = None,
    source: Annotated[str | None, Parameter(help="A folder or a pattern to watch.")] = None,
    config: Config = None,
) -> int:
    """Write a commented config file. An existing one is never overwritten.

    Example: ckptflow init --archive s3://team-checkpoints/llm --source '/scratch/runs/*'
    """
    from ckptflow.cli.output.terminal import complain
    from ckptflow.config.loading import CONFIG_NAME
    from ckptflow.deployments.starter import write_starter

    path = Path(config or os.environ.get("CKPTFLOW_CONFIG") or CONFIG_NAME).expanduser()
    write_starter(path, archive, source)
    complain(f"Wrote {path}. Check its archive and its sources, then run `ckptflow serve`.", "info")
    return 0


def serve(
    *,
    config: Config = None,
    port: Annotated[int, Parameter(help="The local server's port (4200); 0 for any.")] = 4200,
    prefix: Prefix = "",
) -> int:
    """Watch the config's sources on their schedules, verify the archive, restore on demand.

    Uses the configured Prefect server, else starts one on loopback. Ctrl-C stops it.

    Example: ckptflow serve --config /etc/ckptflow.toml
    """
    from ckptflow.deployments.local_server import local_server
    from ckptflow.lifecycle.workspace import Workspace

    path, settings = _load(config)
    Workspace(settings).registry()  # a wrong bucket or key is reported now, not by an alert
    _stop_on_signals()
    from ckptflow.deployments import connection, schedules, serving

    planned = schedules.plan(settings, path, prefix)
    with ExitStack() as stack:
        if (api_url := connection.configured_api()) is None:
            server = stack.enter_context(local_server(port))
            print("Starting a local Prefect server.", file=sys.stderr)
            server.wait_until_up()
            api_url = server.api_url
        stack.enter_context(connection.connected(api_url))

        def say_ready() -> None:
            _print_deployments(planned)
            print(f"Prefect UI: {connection.ui_address()}")
            print(f"To trigger runs: export PREFECT_API_URL={connection.without_password(api_url)}")
            sys.stdout.flush()

        serving.serve(planned, settings, path, prefix, say_ready)
    return 0


def deploy(
    *,
    pool: Annotated[
        str, Parameter(help="The work pool (ckptflow) of sources that name none; made if missing.")
    ] = "ckptflow",
    config: Config = None,
    prefix: Prefix = "",
) -> int:
    """Deploy the config to work pools of the configured Prefect server, for workers to run.

    The workers need ckptflow installed, and the config file at the same path.

    Example: ckptflow deploy --pool login-nodes --config /shared/ckptflow.toml
    """
    import shlex

    from ckptflow.errors import UsageError

    path, settings = _load(config)
    from ckptflow.deployments import applying, connection, schedules

    planned = schedules.plan(settings, path, prefix, pool=pool)
    if (api_url := connection.configured_api()) is None:
        raise UsageError(
            "No Prefect server is configured. Set PREFECT_API_URL, or use `ckptflow serve`."
        )
    with connection.connected(api_url):
        applying.apply(planned, settings, path, prefix)
    _print_deployments(planned)
    print("Start workers where they see the sources:")
    for name, queue in sorted({(each.pool or pool, each.queue or "default") for each in planned}):
        print(
            " ", shlex.join(["prefect", "worker", "start", "--pool", name, "--work-queue", queue])
        )
    return 0


def _load(config: str | None) -> "tuple[Path, Settings]":
    from ckptflow.config.loading import CONFIG_NAME, find_config, load_settings
    from ckptflow.errors import UsageError
    from ckptflow.telemetry import switch_off_telemetry

    switch_off_telemetry()
    if (path := find_config(config)) is None:
        raise UsageError(f"There is no {CONFIG_NAME} here. `ckptflow init` writes one.")
    return path, load_settings(path)


def _stop_on_signals() -> None:
    """Make Ctrl-C a SIGTERM to this process alone, on which Prefect winds down in order.

    The terminal also sends it to the flow runs, which would crash and raise an alert. They inherit
    the mask.
    """

    def relay() -> None:
        while signal.sigwait([signal.SIGINT]):
            os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))  # until Prefect takes over
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    threading.Thread(target=relay, daemon=True).start()


def _print_deployments(planned: "Sequence[Planned]") -> None:
    width = max(len(each.full_name) for each in planned)
    for each in planned:
        print(f"{each.full_name:{width}}  {each.when}")
