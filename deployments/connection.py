"""Reaching a Prefect server, with one clear message if that fails."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect import get_client
from prefect.settings import get_current_settings, temporary_settings

from ckptflow.errors import CkptflowError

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
    with temporary_settings({"api.url": api_url}):
        try:
            with (
                temporary_settings({"client.max_retries": 0}),
                get_client({"timeout": _PATIENCE}, sync_client=True) as client,
            ):
                client.api_version()
            yield
        except (httpx.HTTPError, httpx.InvalidURL, RuntimeError) as error:
            # Prefect's version check wraps the cause in a RuntimeError.
            cause = error.__cause__ if isinstance(error, RuntimeError) else error
            if not isinstance(cause, httpx.HTTPError | httpx.InvalidURL):
                raise
            raise CkptflowError(_explained(without_password(api_url), cause)) from None


def _explained(url: str, error: Exception) -> str:
    if not isinstance(error, httpx.HTTPStatusError):
        return (
            f"The Prefect server at {url} does not answer ({str(error) or type(error).__name__}). "
            "Start it, or unset PREFECT_API_URL to use a local one."
        )
    status = error.response.status_code
    remedy = {
        401: "Check PREFECT_API_AUTH_STRING or PREFECT_API_KEY.",
        404: "PREFECT_API_URL must end in /api.",
    }.get(status, "See its log.")
    return f"The Prefect server at {url} answered {status} {error.response.reason_phrase}. {remedy}"
