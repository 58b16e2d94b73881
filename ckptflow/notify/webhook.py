"""Posts a message to the user's webhook. Its URL is a secret, so no error names it."""

import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence

from ckptflow.errors import CkptflowError
from ckptflow.log import log
from ckptflow.notify.messages import Message, Owed
from ckptflow.text import printable

RETRY_DELAYS = [1.0, 3.0]  # seconds
_TIMEOUT = 10.0
_LONGEST_PAUSE = 30.0
_MAY_PASS = (408, 425, 429)


class WebhookError(CkptflowError):
    """The message was not taken."""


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
    """As Slack takes it, with no mention or link made of a name from a disk."""
    fields = {k: printable(v) if isinstance(v, str) else v for k, v in finding.items()}
    text = str(fields["text"]).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    post(url, {"text": text, "mrkdwn": False, "finding": fields})


def post(url: str, payload: Mapping[str, object]) -> None:
    import httpx

    logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs each request's URL
    body, headers = json.dumps(payload), {"Content-Type": "application/json"}
    for delay in [*RETRY_DELAYS, None]:
        asked_for = ""
        try:
            reply = httpx.post(url, content=body, headers=headers, timeout=_TIMEOUT)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = f"could not be reached ({type(error).__name__})"
        else:
            if reply.is_success:
                return
            cause, asked_for = f"answered {reply.status_code}", reply.headers.get("Retry-After", "")
            if not (reply.is_server_error or reply.status_code in _MAY_PASS):
                break
        if delay is not None:
            time.sleep(min(int(asked_for), _LONGEST_PAUSE) if asked_for.isdecimal() else delay)
    raise WebhookError(f"The webhook {cause}.")
