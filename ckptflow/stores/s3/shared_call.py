"""One slow call on behalf of all the threads that need it."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from ckptflow.errors import StoreError

T = TypeVar("T")


class SharedCall(Generic[T]):
    """Those who arrive while it runs get that run's outcome. A later caller runs it again.

    With a plain mutex, a dozen threads would each wait out a dead endpoint in turn.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._mutex = threading.Lock()
        self._outcome: tuple[T] | StoreError | None = None

    @property
    def failure(self) -> StoreError | None:
        """That of the last run."""
        return self._outcome if isinstance(self._outcome, StoreError) else None

    def __call__(self) -> T:
        before = self._outcome
        with self._mutex:
            if self._outcome is None or self._outcome is before:
                try:
                    self._outcome = (self._function(),)
                except StoreError as error:
                    self._outcome = error
            if isinstance(self._outcome, StoreError):
                raise self._outcome
            return self._outcome[0]
