"""What a lease or a ticket says of its holder, and when others may pass it over."""

import json
import time
import uuid
from typing import NamedTuple, Protocol

from ckptflow.stores.buckets.base import Bucket, Object
from ckptflow.stores.holder import Holder, is_dead, this_process

Fetched = tuple[Object, bytes]

_ROUNDING_SECONDS = 2  # the store's times are in whole seconds
_UNKNOWN_SECONDS = 60.0


class Objects(Protocol):
    """What a lock needs of its store."""

    bucket: Bucket

    def uri(self, key: str) -> str: ...
    def list(self, prefix: str) -> dict[str, int]: ...
    def fetch(self, key: str) -> Fetched | None: ...
    def write(self, key: str, data: bytes, etag: str | None = None) -> None: ...


class Tenure(NamedTuple):
    token: str
    holder: Holder | None
    seconds: float

    def body(self) -> bytes:
        # The nonce changes the ETag, by which others see that the holder lives.
        return json.dumps({**self._asdict(), "nonce": uuid.uuid4().hex}).encode()


def tenure_in(fetched: Fetched) -> Tenure:
    try:
        fields = json.loads(fetched[1])
        host, pid, pid_space, started = fields["holder"]
        holder = Holder(host, int(pid), pid_space, started)
        return Tenure(fields["token"], holder, float(fields["seconds"]))
    except (ValueError, KeyError, TypeError):
        return Tenure("", None, _UNKNOWN_SECONDS)


def holder_of(fetched: Fetched | None) -> object:
    return (fetched and tenure_in(fetched).holder) or "another process"


class Watch:
    """One waiter's view of the tenures in its way."""

    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}  # by ETag

    def is_over(self, current: Fetched, asked_at: float) -> bool:
        """`asked_at` is from before the request: a pause after it shows nothing of the holder."""
        (found, body), tenure = current, tenure_in(current)
        watched_for = asked_at - self._first_seen.setdefault(found.etag, time.monotonic())
        # This process's threads queue up before they come here, so its own tenure is a leftover.
        if tenure.holder and tenure.holder.pid_space and tenure.holder == this_process():
            return True
        return (
            not body
            or (tenure.holder is not None and is_dead(tenure.holder))
            or max(watched_for, (found.age or 0) - _ROUNDING_SECONDS) > tenure.seconds
        )
