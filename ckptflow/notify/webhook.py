"""Posts a message to the user's webhook. Its URL is a secret, so no error names it."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ckptflow.errors import CkptflowError
from ckptflow.log import log
from ckptflow.notify import services
from ckptflow.notify.messages import Message, Owed
from ckptflow.text import printable

if TYPE_CHECKING:
    from tenacity import RetryCallState

RETRY_DELAYS = [1.0, 3.0]  # seconds
_TIMEOUT = 10.0
_LONGEST_PAUSE = 30.0
_MAY_PASS = (408, 425, 429)
# An old connector of Teams says this with the status 200.
_HIDDEN_STATUS = re.compile(r"Microsoft Teams endpoint returned HTTP error (\d{3})")


class WebhookError(CkptflowError):
    """The message was not taken."""


class _PassingError(WebhookError):
    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        is_seconds = re.fullmatch(r"\d+(\.\d+)?", retry_after)
        self.pause = min(float(retry_after), _LONGEST_PAUSE) if is_seconds else None


def post_each(url: str, but: str | None, owed: Owed) -> Iterator[Sequence[Message]]:
    """Those that need no call count as taken only after the calls that speak for them."""
    for each in owed.messages:
        if each.notify and each.payload["kind"] != but:
            try:
                post_finding(url, {"run": each.run, **each.payload})
            except WebhookError as error:
                log.warning(f"{error} The next pass sends the new findings again.")
                return
            yield [each]
    yield owed.messages


def post_finding(url: str, finding: Mapping[str, object]) -> None:
    fields = {k: printable(v) if isinstance(v, str) else v for k, v in finding.items()}
    post(url, str(fields["text"]), fields)


def post(url: str, text: str, finding: Mapping[str, object] | None = None) -> None:
    import tenacity

    tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_PassingError),
        stop=tenacity.stop_after_attempt(len(RETRY_DELAYS) + 1),
        wait=_pause,
        reraise=True,
    )(_post_once, services.address_of(url), body_of(services.service_at(url), text, finding))


def body_of(service: services.Service, text: str, finding: Mapping[str, object] | None) -> str:
    """deployments/automations.py does the same in Jinja."""
    shown = _escaped(text, service.escapes)
    if len(shown) > service.longest:  # half a command could do harm
        shown = shown[: service.longest].rsplit(services.BEFORE_A_COMMAND, 1)[0]
        shown += services.CUT_SHORT
    own = service.fields(shown)
    whole = json.dumps(services.plain_fields(_escaped(text, services.PLAIN_ESCAPES), finding) | own)
    return whole if len(whole) <= service.room else json.dumps(own)


def _escaped(text: str, escapes: services.Escapes) -> str:
    for old, new in escapes:
        text = text.replace(old, new)
    return text


def _pause(state: "RetryCallState") -> float:
    asked_for = state.outcome and getattr(state.outcome.exception(), "pause", None)
    return asked_for or RETRY_DELAYS[min(state.attempt_number, len(RETRY_DELAYS)) - 1]


def _post_once(url: str, body: str) -> None:
    import httpx

    logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs each request's URL
    headers = {"Content-Type": "application/json"}
    try:
        reply = httpx.post(url, content=body, headers=headers, timeout=_TIMEOUT)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise _PassingError(f"The webhook could not be reached ({type(error).__name__}).") from None
    hidden = _HIDDEN_STATUS.search(reply.text[:200])
    status = int(hidden[1]) if hidden else reply.status_code
    message = f"The webhook answered {status}."
    if status >= 500 or status in _MAY_PASS:
        raise _PassingError(message, reply.headers.get("Retry-After", ""))
    if status >= 300:
        raise WebhookError(message)
