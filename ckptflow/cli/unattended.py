"""The commands that set ckptflow up to run unattended."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ckptflow.cli.options import Common, Config, Prefix, Runs, Sources
from ckptflow.cli.output.terminal import complain, styled
from ckptflow.config.loading import CONFIG_NAME, find_config, load_settings, named_config
from ckptflow.errors import UsageError
from ckptflow.model.command_lines import WITHOUT_AN_ARCHIVE
from ckptflow.settings import Settings
from ckptflow.sources.uris import local_path
from ckptflow.telemetry import switch_off_telemetry
from ckptflow.text import count, printable

if TYPE_CHECKING:
    from ckptflow.deployments.schedules import Planned


def init(
    *,
    archive: Annotated[str | None, Parameter(help="A folder or a bucket's URI.")] = None,
    source: Annotated[str | None, Parameter(help="A folder or a pattern to watch.")] = None,
    config: Config = None,
) -> int:
    """Write a commented config file. An existing one is never overwritten.

    Example: ckptflow init --archive s3://team-checkpoints/llm --source '/scratch/runs/*'
    """
    from ckptflow.deployments.starter import write_starter
    from ckptflow.stores.mounts import require_mounted

    path = local_path(named_config(config) or CONFIG_NAME, "config", is_target=True)
    require_mounted(path)
    write_starter(path, archive, source)
    serve = WITHOUT_AN_ARCHIVE.hint("serve", config=path)
    complain(f"Wrote {path}. Check its archive and its sources, then run {serve}.", "info")
    return 0


_STYLES = {"ok": "good", "unknown": "info", "warning": "warning", "error": "error"}


def doctor(
    *sources: Sources,
    test_webhook: Annotated[bool, Parameter(help="Post a test message to the webhook.")] = False,
    common: Common = Common(),
) -> int:
    """Try the archive, the sources, Prefect and the webhook; say what is missing, and the remedy.

    It leaves nothing behind, and exits 3 if a pass could not work.

    Example: ckptflow doctor /scratch/runs --archive s3://team-checkpoints/llm
    """
    from ckptflow.commands.doctor import examine
    from ckptflow.deployments.diagnosis import diagnose

    rows = []
    workspace = common.workspace()
    for subject, location, checks in examine(workspace, sources, diagnose, post=test_webhook):
        rows += [
            {"subject": subject, "location": location, "check": name}
            | {"status": verdict, "message": message}
            for name, verdict, message in checks
        ]
        if not common.json:
            print(styled(f"{subject} {location or ''}".rstrip(), "title"))
            for name, verdict, message in checks:
                status = styled(f"{verdict:7}", _STYLES[verdict])
                print(f"  {status} {name:11}  {printable(message)}", flush=True)
    errors = [row["message"] for row in rows if row["status"] == "error"]
    warnings = count(sum(row["status"] == "warning" for row in rows), "warning")
    common.answer(
        {"ok": not errors, "checks": rows, "errors": errors},
        f"A pass {'cannot' if errors else 'can'} work: {count(len(errors), 'error')}, {warnings}.",
    )
    return 3 if errors else 0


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

    path, settings = load_for_deploying(config)
    from ckptflow.deployments import applying, connection, schedules

    planned = schedules.plan(settings, path, prefix, pool=pool)
    if (api_url := connection.configured_api()) is None:
        serve = WITHOUT_AN_ARCHIVE.hint("serve", config=path, prefix=prefix or None)
        raise UsageError(f"No Prefect server is configured. Set PREFECT_API_URL, or use {serve}.")
    with connection.connected(api_url):
        applying.apply(planned, settings, path, prefix)
    print_deployments(planned)
    print("Start workers where they see the sources:")
    for name, queue in sorted({(each.pool or pool, each.queue or "default") for each in planned}):
        print(
            " ", shlex.join(["prefect", "worker", "start", "--pool", name, "--work-queue", queue])
        )
    return 0


def load_for_deploying(config: str | None) -> tuple[Path, Settings]:
    switch_off_telemetry()
    if (path := find_config(config)) is None:
        init = WITHOUT_AN_ARCHIVE.hint("init")
        raise UsageError(f"There is no {CONFIG_NAME} here. {init} writes one.")
    return path, load_settings(path)


def print_deployments(planned: "Sequence[Planned]") -> None:
    width = max(len(each.full_name) for each in planned)
    for each in planned:
        print(f"{each.full_name:{width}}  {each.when}")


def finish(
    run: Runs,
    /,
    *,
    gone: Annotated[
        bool, Parameter(help="Its folder was deleted too: nothing is on disk.")
    ] = False,
    common: Common = Common(),
) -> int:
    """Mark a run as finished, so that it does not count as stalled until it saves again.

    Example: ckptflow finish exp1
    """
    from ckptflow.cli.output.summary import exit_status
    from ckptflow.commands import finish as command

    names, errors = command.finish_runs(common.workspace(), run, gone=gone)
    done = {"run": run, "finished": not errors, "gone": gone, "runs": names}
    lines = (f"{name} is marked as finished." for name in names)
    common.answer(done | {"errors": list(map(str, errors))}, *lines)
    return exit_status(errors)
