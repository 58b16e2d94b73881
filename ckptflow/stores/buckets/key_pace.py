"""R2 and GCS take one write a second to a key. Once a store has said so, writes wait their turn."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ckptflow.stores import stopping
from ckptflow.stores.buckets.errors import ThrottledError

INTERVAL = 1.0  # seconds


class KeyPace:
    def __init__(self) -> None:
        self._is_enforced = False
        self._written: dict[str, float] = {}  # the oldest first
        self._mutex = threading.Lock()

    def left(self, key: str) -> float:
        """Seconds until the key takes a write."""
        written = self._written.get(key) if self._is_enforced else None
        return 0 if written is None else max(0, written + INTERVAL - time.monotonic())

    @contextmanager
    def writing(self, key: str) -> Iterator[None]:
        if left := self.left(key):
            stopping.pause(left)
        try:
            yield
        except ThrottledError:
            self._is_enforced = True
            if not self.left(key):  # another process has written it
                self._note(key)
            raise
        self._note(key)

    def _note(self, key: str) -> None:
        with self._mutex:
            self._written.pop(key, None)
            self._written[key] = now = time.monotonic()
            while self._written[oldest := next(iter(self._written))] < now - INTERVAL:
                del self._written[oldest]
