"""Many small requests at once."""

from collections.abc import Callable, Iterable
from threading import Lock, Thread
from typing import Generic, TypeVar

from ckptflow.errors import StoreError

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For many small requests, whose cost is their latency."""
    items = list(items)
    if len(items) < 4:
        return [function(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


def side_by_side(*functions: Callable[[], object]) -> list[object]:
    """Their results or errors, in one round trip's time."""
    outcomes: list[object] = [None] * len(functions)

    def run(index: int) -> None:
        try:
            outcomes[index] = functions[index]()
        except BaseException as error:
            outcomes[index] = error

    threads = [Thread(target=run, args=[index], daemon=True) for index in range(len(functions))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes


class SharedCall(Generic[T]):
    """One slow call on behalf of all who arrive while it runs. A later caller runs it again.

    With a plain mutex, a dozen threads would each wait out a dead endpoint in turn.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._mutex = Lock()
        self._outcome: tuple[T] | StoreError | None = None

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
