"""The one rule for trying a request to a bucket again."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

import tenacity

from ckptflow.errors import TransientStoreError
from ckptflow.stores import stopping

T = TypeVar("T")

ATTEMPTS = 8
CONTACT_SECONDS = 3.0  # to connect to a store that has not answered yet, or has stopped to


class Retries:
    """Called with one attempt, it returns the result of the first that gets through."""

    def __init__(self, timeout: float) -> None:
        # A store that has not answered is more likely misconfigured or down than busy.
        self.is_answering = False
        half = timeout / 300
        self._wait = tenacity.wait_exponential(half, 5) + tenacity.wait_random_exponential(half, 5)

    def __call__(self, attempt: Callable[[], T], attempts: int = ATTEMPTS) -> T:
        deadline = math.inf if self.is_answering else time.monotonic() + CONTACT_SECONDS / 2

        def is_enough(state: tenacity.RetryCallState) -> bool:
            failures = state.attempt_number
            return failures >= attempts or (failures > 1 and time.monotonic() > deadline)

        try:
            result = tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(TransientStoreError),
                stop=is_enough,
                wait=self._wait,
                sleep=stopping.pause,
                reraise=True,
            )(attempt)
        except TransientStoreError:
            self.is_answering &= attempts < ATTEMPTS
            raise
        self.is_answering = True
        return result

    def reading(
        self, read_from: Callable[[int], Generator[bytes]], start: int, end: int
    ) -> Generator[bytes]:
        """A broken download goes on where it stopped, for as long as it gets further."""

        def begin() -> tuple[bytes, Generator[bytes]]:
            chunks = read_from(start)
            return next(chunks), chunks

        while start < end:
            chunk, chunks = self(begin)
            with closing(chunks):
                while chunk:
                    start += len(chunk)
                    yield chunk
                    try:
                        chunk = next(chunks, b"")
                    except TransientStoreError:
                        break
