"""How a command's steps are carried out. Here they are plain calls; flows make each a task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

from ckptflow.catalog.last_pass import LastPass
from ckptflow.errors import Errors
from ckptflow.lifecycle.parse import ParsedRun


class HasErrors(Protocol):
    @property
    def errors(self) -> Errors: ...


T = TypeVar("T")
R = TypeVar("R", bound=HasErrors)


class Steps:
    def call(self, stage: str, subject: str, action: Callable[[], T]) -> T:
        """A step that raises if it fails."""
        return action()

    def attempts(self, stage: str, run: str, action: Callable[[], R]) -> list[R]:
        """A step whose errors stay with its run. The result of each time that it was tried."""
        return [action()]

    @contextmanager
    def batches(self, runs: Sequence[ParsedRun]) -> Iterator[list[Sequence[ParsedRun]]]:
        """The order in which a pass works on its runs. Each batch is announced as it ends."""
        yield [runs]

    def announce(self, cataloged: Mapping[str, LastPass]) -> Errors:
        return ()


DIRECT = Steps()
