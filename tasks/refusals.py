"""Why a request to Prefect failed, in the server's own words where it gave any."""

from contextlib import suppress

import httpx

from ckptflow.text import abridged, printable


def http_cause(error: BaseException | None) -> httpx.HTTPError | httpx.InvalidURL | None:
    """Prefect wraps it in errors of its own."""
    while error is not None and not isinstance(error, httpx.HTTPError | httpx.InvalidURL):
        error = error.__cause__
    return error


def refusal(error: Exception) -> str:
    """Such as "403 Forbidden (Your plan allows 5 deployments)". It never holds the URL."""
    cause = http_cause(error)
    if not isinstance(cause, httpx.HTTPStatusError):
        return type(cause).__name__ if cause else str(error) or type(error).__name__
    response, reason = cause.response, ""
    with suppress(ValueError, AttributeError, TypeError, KeyError):
        body = response.json()
        said = body.get("detail") or body.get("exception_detail") or body.get("message") or ""
        # Of a validation error only the messages: it also quotes the input, which may be secret.
        reason = "; ".join(each["msg"] for each in said) if isinstance(said, list) else str(said)
    status, reason = f"{response.status_code} {response.reason_phrase}", reason.rstrip(". ")
    return status if reason in status else f"{status} ({printable(abridged(reason))})"
