"""Reaching a Prefect server, with one clear message if that fails."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect import get_client
from prefect.settings import get_current_settings, temporary_settings

from ckptflow.errors import CkptflowError
from ckptflow.tasks.password import USER
from ckptflow.tasks.refusals import http_cause, refusal

_PATIENCE = 10.0  # seconds


def configured_api() -> str | None:
    return get_current_settings().api.url or None


def without_password(url: str) -> str:
    return re.sub(r"(?<=//)[^/]*@", "", url)


def ui_address() -> str:
    settings = get_current_settings()
    return without_password(settings.ui_url or (settings.api.url or "").removesuffix("/api"))


@contextmanager
def connected(api_url: str) -> Iterator[None]:
    """Use that server, having seen it answer."""
    api = get_current_settings().api
    password = api.auth_string.get_secret_value() if api.auth_string else ""
    # Prefect would send a local server's password in place of Cloud's key.
    password = "" if api.key and password.startswith(f"{USER}:") else password
    with temporary_settings({"api.url": api_url, "api.auth_string": password or None}):
        try:
            with (
                temporary_settings({"client.max_retries": 0}),
                get_client({"timeout": _PATIENCE}, sync_client=True) as client,
            ):
                client.hello()  # Cloud has no /admin/version
            yield
        except CkptflowError:
            raise
        except Exception as error:
            if (cause := http_cause(error)) is None:
                raise
            raise CkptflowError(_explained(without_password(api_url), cause)) from None


def _explained(url: str, error: Exception) -> str:
    is_cloud = get_current_settings().connected_to_cloud
    server = f"Prefect Cloud at {url}" if is_cloud else f"The Prefect server at {url}"
    if not isinstance(error, httpx.HTTPStatusError):
        return (
            f"{server} does not answer ({str(error) or type(error).__name__}). "
            f"{'Check the network' if is_cloud else 'Start it'}, or unset PREFECT_API_URL to use "
            "a local one."
        )
    remedies = {
        401: "Check PREFECT_API_AUTH_STRING or PREFECT_API_KEY.",
        404: "PREFECT_API_URL must end in /api.",
    }
    otherwise = "See its log."
    if is_cloud:
        remedies[404] = "Check the account and the workspace in PREFECT_API_URL."
        otherwise = "Check the limits of the plan and the role of the key."
    remedy = remedies.get(error.response.status_code, otherwise)
    return f"{server} answered {refusal(error)}. {remedy}"
