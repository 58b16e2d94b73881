"""How a request to a bucket can fail, besides the kinds in `ckptflow.errors`."""

from ckptflow.errors import AccessDeniedError, StoreError, TransientStoreError


class RefusedError(StoreError):
    """A refusal that the caller may know how to take."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class ConditionError(RefusedError):
    """The object has not the ETag that was expected."""


class ForbiddenError(AccessDeniedError):
    """The credentials are good, but may not do this to this key."""


class GarbledError(TransientStoreError):
    """The bytes that arrived, here or there, do not match their checksum."""


class ThrottledError(TransientStoreError):
    """Too many requests, as to one key within a second."""


def credentials_outage(action: str, uri: str) -> TransientStoreError:
    """For credentials that cannot be had now, though `proven.was_opened` says that they could."""
    return TransientStoreError(
        f"Cannot {action} {uri}: the credential service gives no valid credentials at present. "
        "Run again later, or log in again."
    )


def caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    while error is not None and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None
