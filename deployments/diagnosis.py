"""Tries the Prefect API for `ckptflow doctor`. It only reads."""

import os
from collections.abc import Iterator
from contextlib import suppress

from ckptflow.deployments.server_home import prefect_home, substitute_home
from ckptflow.installed import has_libraries
from ckptflow.stores.diagnosis import Check
from ckptflow.telemetry import switch_off_telemetry


def diagnose() -> Iterator[Check]:
    if not has_libraries("flows"):
        yield Check("api", "ok", "Prefect is not installed. Only flows and deployments need it.")
        return
    home = prefect_home()
    was_there = os.path.lexists(home)
    switch_off_telemetry()
    try:
        from ckptflow.deployments.connection import configured_api, connected, without_password
    finally:
        if not was_there:  # importing Prefect makes it
            with suppress(OSError):
                home.rmdir()
    if url := configured_api():
        from prefect import get_client

        with connected(url), get_client(sync_client=True) as client:
            client.read_flows(limit=1)  # a greeting may need no key
        yield Check("api", "ok", f"{without_password(url)} answers, and takes the credentials.")
        return
    folder = substitute_home() or home
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        remedy = "Set PREFECT_HOME or PREFECT_API_URL, or give --direct to each pass."
        yield Check(
            "api", "error", f"A local server cannot keep its database in {folder}. {remedy}"
        )
        return
    why = "" if folder == home else f", since {home} is on a network file system"
    yield Check(
        "api", "ok", f"None is configured. A local server keeps its database in {folder}{why}."
    )
