"""What flows and tasks use of Prefect.

They import it from here, so that telemetry is off first, whichever of them a user imports.
"""

# ruff: noqa: E402, F401

import os

from ckptflow.tasks.password import guard_the_ephemeral_server
from ckptflow.telemetry import switch_off_telemetry

switch_off_telemetry()
# Prefect gives its temporary server 20 s to start, which a busy machine does not manage.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "300")

from prefect import flow, get_client, get_run_logger, runtime, task
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.assets import Asset, AssetProperties, materialize
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.events import Event
from prefect.exceptions import PrefectException
from prefect.settings import get_current_settings
from prefect.states import AwaitingConcurrencySlot, Cancelled, Completed

guard_the_ephemeral_server()
