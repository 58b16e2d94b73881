"""The one rule for trying a request to a bucket again."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

import tenacity

from ckptflow.errors import DamagedObjectError, TransientStoreError
from ckptflow.stores import stopping
from ckptflow.stores.buckets.key_pace import KeyPace

T = TypeVar("T")

ATTEMPTS = 8
CONTACT_SECONDS = 3.0  # to connect to a store that has not answered yet, or has stopped to
_MAY_PASS = tenacity.retry_if_exception(
    lambda error: isinstance(error, TransientStoreError) and not error.is_spent
)


class Retries:
    """Called with one attempt, it returns the result of the first that gets through."""

    def __init__(self, timeout: float) -> None:
        # A store that has not answered is more likely misconfigured or down than busy.
        self.is_answering = False
        self.gave_up_on: TransientStoreError | None = None  # if it has never answered
        self.pace = KeyPace()
        self._has_answered = False
        half = timeout / 300
        self._wait = tenacity.wait_exponential(half, 5) + tenacity.wait_random_exponential(half, 5)

    def __call__(self, attempt: Callable[[], T], attempts: int = ATTEMPTS) -> T:
        was_answering, deadline = self.is_answering, time.monotonic() + CONTACT_SECONDS / 2

        def is_enough(state: tenacity.RetryCallState) -> bool:
            is_late = not (was_answering or self.is_answering) and time.monotonic() > deadline
            return state.attempt_number >= (2 if is_late else attempts)

        retrying = tenacity.Retrying(stopping.pause, is_enough, self._wait, _MAY_PASS, reraise=True)
        try:
            result = retrying(attempt)
        except TransientStoreError as error:
            error.is_spent = True
            self.is_answering &= attempts < ATTEMPTS
            self.gave_up_on = None if self._has_answered else error
            raise
        except DamagedObjectError:
            self.note_answer()
            raise
        self.note_answer()
        return result

    def note_answer(self) -> None:
        self.is_answering, self._has_answered, self.gave_up_on = True, True, None

    def writing(self, key: str, attempt: Callable[[], T]) -> T:
        """For a key that is written again and again."""
        return self(self.pace.writing(key)(attempt))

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
