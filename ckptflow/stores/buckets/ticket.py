"""Keeps processes apart on a store without conditional writes.

Each writes a ticket under a key of its own, then lists the tickets, and goes on only if there is
no other. Of two that overlap, the one that lists last sees the other's. A key serves one attempt,
so a request that lands late can hold others up, but never removes or replaces their tickets.
"""

import random
import time
import uuid
from contextlib import suppress
from functools import partial

from ckptflow.errors import StoreError
from ckptflow.stores.buckets.tenure import Fetched, Objects, Tenure, Watch, holder_of
from ckptflow.stores.keys import LOCKS
from ckptflow.stores.locks import Wait, uptime

_LOOKS = 4  # for which the first in line lets its rivals withdraw


class Ticket:
    def __init__(self, objects: Objects, lock: str, tenure: Tenure) -> None:
        self._objects, self._tenure = objects, tenure
        self._folder = f"{LOCKS}.tickets/{lock.removeprefix(LOCKS)}/"
        self._watch = Watch()
        self._key: str | None = None
        self._written_at = 0.0  # when the last write known to have landed began

    def acquire(self, wait: Wait) -> None:
        rivals: dict[str, Fetched] = {}

        def take() -> bool:
            nonlocal rivals
            if rivals := self._rivals() or self._contend():
                self.release()
            return not rivals

        wait.until(take, lambda: holder_of(rivals[min(rivals)]))

    def holds(self) -> bool:
        """If so, three quarters of its time are left. Once it may seem dead, it is lost."""
        key, seconds, before = self._key, self._tenure.seconds, self._written_at
        current = self._objects.fetch(key) if key else None
        if not (key and current and current[1]):
            return False
        # The store's clock too, since a paused virtual machine may not count the pause.
        age = max(uptime() - before, (current[0].age or 0) - 1)
        if not seconds / 4 <= age <= seconds * 3 / 4:
            return age < seconds / 4
        began = self._write(key)
        if uptime() - before >= seconds:  # the write came too late to count
            return False
        self._written_at = began
        return uptime() - began < seconds / 4 or self.holds()

    def release(self) -> None:
        key, self._key = self._key, None
        if key:
            self._remove(key)

    def _contend(self) -> dict[str, Fetched]:
        """The rivals that won; none if this ticket did."""
        self._key = key = self._folder + uuid.uuid4().hex
        self._written_at = self._write(key)
        for _ in range(_LOOKS):
            # The lowest key stays, so that a tie has a winner.
            if not (rivals := self._rivals()) or min(rivals) < key:
                break
            time.sleep(random.uniform(0.05, 0.1))
        return rivals

    def _rivals(self) -> dict[str, Fetched]:
        keys, rivals = self._objects.list(self._folder).keys(), {}
        if self._key and self._key not in keys:
            self._objects.bucket.traits.lists_late = True
        for key in keys - {self._key}:
            asked_at = time.monotonic()
            if (current := self._objects.fetch(key)) is None:
                continue
            if self._watch.is_over(current, asked_at):
                with suppress(StoreError):
                    self._remove(key)
            else:
                rivals[key] = current
        return rivals

    def _write(self, key: str) -> float:
        began = uptime()
        self._objects.write(key, self._tenure.body())
        return began

    def _remove(self, key: str) -> None:
        bucket = self._objects.bucket
        bucket.retries(partial(bucket.delete, [key]))
