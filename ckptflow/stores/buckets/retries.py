"""The one rule for trying a request to a bucket again."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

from ckptflow.errors import DamagedObjectError, TransientStoreError
from ckptflow.stores import stopping
from ckptflow.stores.buckets.key_pace import KeyPace

T = TypeVar("T")

ATTEMPTS = 8
CONTACT_SECONDS = 3.0  # to connect to a store that has not answered yet, or has stopped to


class Retries:
    """Called with one attempt, it returns the result of the first that gets through."""

    def __init__(self, timeout: float) -> None:
        # A store that has not answered is more likely misconfigured or down than busy.
        self.is_answering = False
        self.gave_up_on: TransientStoreError | None = None  # if it has never answered
        self.pace = KeyPace()
        self._has_answered = False
        self._first_pause = min(timeout / 150, 5)

    def __call__(self, attempt: Callable[[], T], attempts: int = ATTEMPTS) -> T:
        deadline = math.inf if self.is_answering else time.monotonic() + CONTACT_SECONDS / 2
        try:
            try:
                result = attempt()
            except TransientStoreError as error:
                if error.is_spent:
                    raise
                result = self._again(attempt, attempts - 1, deadline)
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

    def _again(self, attempt: Callable[[], T], attempts: int, deadline: float) -> T:
        """Only after a failure, since tenacity would add a tenth to each small request."""
        import tenacity

        def is_enough(state: tenacity.RetryCallState) -> bool:
            is_late = not self.is_answering and time.monotonic() > deadline
            return is_late or state.attempt_number >= attempts

        first = self._first_pause
        wait = tenacity.wait_exponential(first, 5) + tenacity.wait_random_exponential(first, 5)
        may_pass = tenacity.retry_if_exception(
            lambda error: isinstance(error, TransientStoreError) and not error.is_spent
        )
        stopping.pause(first)
        return tenacity.Retrying(stopping.pause, is_enough, wait, may_pass, reraise=True)(attempt)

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
