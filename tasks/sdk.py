"""What flows and tasks use of Prefect.

They import it from here, so that telemetry is off first, whichever of them a user imports.
"""

import os

from ckptflow.tasks.password import guard_the_ephemeral_server
from ckptflow.telemetry import switch_off_telemetry

switch_off_telemetry()
# Prefect gives its temporary server 20 s to start, which a busy machine does not manage.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "300")

from prefect import flow, get_client, get_run_logger, runtime, task  # noqa: E402
from prefect.artifacts import (  # noqa: E402
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.assets import Asset, AssetProperties, materialize  # noqa: E402
from prefect.cache_policies import NO_CACHE  # noqa: E402
from prefect.events import Event  # noqa: E402
from prefect.exceptions import PrefectException  # noqa: E402
from prefect.settings import get_current_settings  # noqa: E402
from prefect.states import Cancelled  # noqa: E402

guard_the_ephemeral_server()

__all__ = [
    "NO_CACHE",
    "Asset",
    "AssetProperties",
    "Cancelled",
    "Event",
    "PrefectException",
    "create_markdown_artifact",
    "create_progress_artifact",
    "flow",
    "get_client",
    "get_current_settings",
    "get_run_logger",
    "materialize",
    "runtime",
    "task",
    "update_progress_artifact",
]
