"""`ckptflow serve`."""

import os
import shlex
import signal
import sys
import threading
from contextlib import ExitStack
from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import Config, Prefix


def serve(
    *,
    config: Config = None,
    port: Annotated[int, Parameter(help="The local server's port (4200); 0 for any.")] = 4200,
    prefix: Prefix = "",
) -> int:
    """Watch the config's sources on their schedules, verify the archive, restore on demand.

    Uses the configured Prefect server, else starts one on loopback, with a password.
    Ctrl-C stops it.

    Example: ckptflow serve --config /etc/ckptflow.toml
    """
    from ckptflow.cli.deploy import load_for_deploying, print_deployments
    from ckptflow.deployments.local_server import local_server
    from ckptflow.deployments.password import sign_in
    from ckptflow.runs.workspace import Workspace

    path, settings = load_for_deploying(config)
    Workspace(settings).registry()  # a wrong bucket or key is reported now, not by an alert
    _stop_on_signals()
    from ckptflow.deployments import connection, schedules, serving

    planned = schedules.plan(settings, path, prefix)
    with ExitStack() as stack:
        password_file = None
        if (api_url := connection.configured_api()) is None:
            server = stack.enter_context(local_server(port))
            print("Starting a local Prefect server.", file=sys.stderr)
            password_file = sign_in()
            server.wait_until_up()
            api_url = server.api_url
        stack.enter_context(connection.connected(api_url))

        def say_ready() -> None:
            print_deployments(planned)
            print(f"Prefect UI: {connection.ui_address()}")
            variables = f"PREFECT_API_URL={connection.without_password(api_url)}"
            if password_file:
                reading = f"cat {shlex.quote(str(password_file))}"
                print(f"To sign in there, give the password that this prints: {reading}")
                variables += f' PREFECT_API_AUTH_STRING="$({reading})"'
            print(f"To trigger runs: export {variables}")
            sys.stdout.flush()

        serving.serve(planned, settings, path, prefix, say_ready)
    return 0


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
