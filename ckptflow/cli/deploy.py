"""`ckptflow deploy`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ckptflow.cli.options import Config, Prefix
from ckptflow.model.command_lines import WITHOUT_AN_ARCHIVE

if TYPE_CHECKING:
    from ckptflow.deployments.schedules import Planned
    from ckptflow.settings import Settings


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


def load_for_deploying(config: str | None) -> "tuple[Path, Settings]":
    from ckptflow.config.loading import CONFIG_NAME, find_config, load_settings
    from ckptflow.errors import UsageError
    from ckptflow.telemetry import switch_off_telemetry

    switch_off_telemetry()
    if (path := find_config(config)) is None:
        init = WITHOUT_AN_ARCHIVE.hint("init")
        raise UsageError(f"There is no {CONFIG_NAME} here. {init} writes one.")
    return path, load_settings(path)


def print_deployments(planned: "Sequence[Planned]") -> None:
    width = max(len(each.full_name) for each in planned)
    for each in planned:
        print(f"{each.full_name:{width}}  {each.when}")
