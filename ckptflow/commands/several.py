"""A command's work on each run of a tree or a pattern."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ckptflow.errors import CkptflowError, Errors, UsageError, collecting

T = TypeVar("T")


def for_each_run(names: Sequence[str], work: Callable[[str], T]) -> tuple[dict[str, T], Errors]:
    """One run's error does not stop the others. That of an only run is raised."""
    if len(names) == 1:
        return {names[0]: work(names[0])}, ()
    done, errors = {}, list[CkptflowError]()
    for name in names:
        own: list[CkptflowError] = []
        with collecting(own, name):
            done[name] = work(name)
        errors += [naming(name, error) for error in own]
    return done, tuple(errors)


def naming(run: str, error: CkptflowError) -> CkptflowError:
    """The error, with the run that it is about."""
    kind = UsageError if isinstance(error, UsageError) else CkptflowError
    return kind(f"{run}: {str(error).removeprefix(f'{run}: ')}", way_on=error.way_on)
