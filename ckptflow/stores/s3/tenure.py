"""What a lease or a ticket says of its holder, and when others may pass it over."""

import json
import time
import uuid
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple, Protocol

from ckptflow.stores.s3.client import Reply, S3Client
from ckptflow.stores.s3.conditions import Conditions
from ckptflow.stores.s3.holder import Holder, is_dead, this_process

_ROUNDING_SECONDS = 2  # the store's times are in whole seconds
_UNKNOWN_SECONDS = 60.0


class Objects(Protocol):
    client: S3Client
    lists_late: bool

    def conditions(self) -> Conditions: ...
    def fetch(self, key: str) -> Reply | None: ...
    def write(self, key: str, data: bytes, conditions: Mapping[str, str]) -> Reply: ...


class Tenure(NamedTuple):
    token: str
    holder: Holder | None
    seconds: float

    def body(self) -> bytes:
        # The nonce changes the ETag, by which others see that the holder lives.
        return json.dumps({**self._asdict(), "nonce": uuid.uuid4().hex}).encode()


def tenure_in(reply: Reply) -> Tenure:
    try:
        fields = json.loads(reply.body)
        host, pid, pid_space, started = fields["holder"]
        holder = Holder(host, int(pid), pid_space, started)
        return Tenure(fields["token"], holder, float(fields["seconds"]))
    except (ValueError, KeyError, TypeError):
        return Tenure("", None, _UNKNOWN_SECONDS)


def holder_of(reply: Reply | None) -> object:
    return (reply and tenure_in(reply).holder) or "another process"


class Watch:
    """One waiter's view of the tenures in its way."""

    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}  # by ETag

    def is_over(self, current: Reply, asked_at: float) -> bool:
        """`asked_at` is from before the request: a pause after it shows nothing of the holder."""
        tenure = tenure_in(current)
        watched_for = asked_at - self._first_seen.setdefault(current.etag, time.monotonic())
        # This process's threads queue up before they come here, so its own tenure is a leftover.
        if tenure.holder and tenure.holder.pid_space and tenure.holder == this_process():
            return True
        return (
            not current.body
            or (tenure.holder is not None and is_dead(tenure.holder))
            or max(watched_for, age_of(current) - _ROUNDING_SECONDS) > tenure.seconds
        )


def age_of(reply: Reply) -> float:
    """By the store's clock alone."""
    try:
        now, written = (parsedate_to_datetime(reply.headers[h]) for h in ("date", "last-modified"))
        return (now - written).total_seconds()
    except (KeyError, ValueError, TypeError):
        return 0
