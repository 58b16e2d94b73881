"""Every error that ckptflow raises on purpose. Messages name the file, the cause and the remedy."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from ckptflow.text import printable, some

# What gets a command past an error: a flag, or the same command once more.
WayOn = Literal["--allow-same-disk", "--force", "--fresh", "--wait", "--weights-only", "again"]


class CkptflowError(Exception):
    """The work could not be finished."""

    exit_status = 3

    def __init__(self, *args: object, way_on: WayOn | None = None) -> None:
        super().__init__(*args)
        self.way_on = way_on

    def __reduce__(self) -> tuple[object, ...]:
        """So that it reaches another process, whatever the `__init__` of its class takes."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class UsageError(CkptflowError):
    """Wrong arguments or settings, or a source with nothing usable in it."""

    exit_status = 2


class StoreError(CkptflowError):
    """The archive or the catalog refused a request, and will again until someone acts."""


class TransientStoreError(StoreError):
    """The store did not answer, or kept failing in a way that may pass."""

    is_spent = False  # its retries are used up, so those around them do not begin anew


class AccessDeniedError(StoreError):
    """The credentials or file permissions do not allow the request."""


class LockError(TransientStoreError):
    """A lock could not be had in time, or was lost while it was held."""


class DamagedObjectError(StoreError):
    """A stored object is missing or is not what its manifest says."""

    def __init__(self, message: str, kind: str = "corrupt") -> None:
        super().__init__(message)
        self.kind = kind  # a finding kind: missing_file, truncated or corrupt


class RebuildableError(DamagedObjectError):
    """The list of runs or a file of the catalog, which the manifests can replace."""

    def with_remedy(self, hint: str) -> DamagedObjectError:
        return DamagedObjectError(f"{self} {hint} recreates it.")


class ColdObjectError(StoreError):
    """An object is in cold storage; the message says when the thaw should be done."""


class ForeignRunError(CkptflowError):
    """Saves are too private for the owner of the run that they would join."""


class SourceChangedError(CkptflowError):
    """A source file changed or vanished while it was being read."""


Errors = tuple[CkptflowError, ...]


@contextmanager
def collecting(errors: list[CkptflowError], subject: str) -> Iterator[None]:
    """Add an error to the list instead of raising it, so that it does not stop other work."""
    try:
        yield
    except CkptflowError as error:
        errors.append(error)
    except OSError as error:
        errors.append(CkptflowError(f"{error.filename or subject}: {error.strerror or error}"))


def distinct_errors(errors: Iterable[CkptflowError]) -> Errors:
    """A store that is down fails every object alike, which is one error."""
    return tuple({str(error): error for error in errors}.values())


def one_error(errors: Sequence[CkptflowError | OSError]) -> CkptflowError:
    """For callers that get an exception, with a message that the Prefect API can store too."""
    message, first = printable(some(errors, 5)), errors[0]
    if isinstance(first, CkptflowError) and str(first) == message:
        return first
    is_usage = all(isinstance(error, UsageError) for error in errors)
    return (UsageError if is_usage else CkptflowError)(message)


class TieError(CkptflowError):
    """Two saves may each be the latest, and only a person knows which."""

    later: str | None = None  # the version with the later time, if both are of one run
