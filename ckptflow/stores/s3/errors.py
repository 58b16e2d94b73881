"""What an S3 failure means for the user. No message holds the endpoint or a credential."""

import re
import socket
import ssl
import traceback
from http.client import HTTPException

from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from urllib3 import exceptions as wire

from ckptflow.errors import (
    AccessDeniedError,
    CkptflowError,
    ColdObjectError,
    StoreError,
    TransientStoreError,
)
from ckptflow.stores import damage
from ckptflow.stores.buckets.errors import (
    ConditionError,
    ForbiddenError,
    GarbledError,
    RefusedError,
    ThrottledError,
    caused_by,
    credentials_outage,
)

# Whatever boto3, or the layers below it, raise for a request.
FAILURES = (
    boto.BotoCoreError,
    boto.ClientError,
    ResponseParserError,
    wire.HTTPError,
    HTTPException,
    OSError,
)

_GARBLED = {
    "BadDigest",
    "InvalidDigest",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
}
_PASSING = {
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
}
_FULL = {"QuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull"}
_BAD_CREDENTIALS = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_NO_CREDENTIALS = (
    boto.CredentialRetrievalError,
    boto.NoCredentialsError,
    boto.PartialCredentialsError,
    boto.ProfileNotFound,
    boto.SSOError,
    boto.TokenRetrievalError,
)
_CREDENTIALS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


def from_reply(action: str, uri: str, status: int, code: str, detail: str) -> StoreError:
    failure = f"Cannot {action} {uri}:"
    said = f"{code or status}: {detail}".rstrip(":. ")
    if code == "NoSuchBucket":
        return StoreError(
            f"{failure} the bucket does not exist. Create it, or check its name and "
            "AWS_ENDPOINT_URL."
        )
    if code in ("NoSuchKey", "NoSuchUpload"):
        return damage.missing(uri)
    if status == 416:
        return damage.truncated(uri)
    if code == "InvalidObjectState":
        return ColdObjectError(f"{uri} is in cold storage. Restoring it requests its thaw.")
    if code in _FULL or status == 507:
        return StoreError(f"{failure} the store is full ({code or status}). Free space there.")
    if code in _BAD_CREDENTIALS:
        return AccessDeniedError(
            f"{failure} the credentials are wrong or have expired ({code}). Check {_CREDENTIALS}."
        )
    if code == "RequestTimeTooSkewed":
        return StoreError(f"{failure} this machine's clock is too far off the store's. Set it.")
    if status in (401, 403):
        denial = ForbiddenError if code in ("", "AccessDenied", "403") else AccessDeniedError
        return denial(
            f"{failure} access was denied ({code or status}). "
            "Check the credentials and the bucket's policy; it may call for sse, kms_key_id or "
            "requester_pays under [s3]."
        )
    if code in _GARBLED:
        return GarbledError(f"{failure} the data was damaged on the way ({code}). Run again.")
    # A 404 without a code may be anyone's, and must not pass for a missing object.
    unclear = status == 404 and not code
    if code in _PASSING or status in (408, 429) or (status >= 500 and status != 501) or unclear:
        kind = ThrottledError if status == 429 else TransientStoreError
        return kind(f"{failure} the store keeps failing ({said}). Run again later.")
    remedy = "storage class" if code == "InvalidStorageClass" else "location and AWS_ENDPOINT_URL"
    if re.search(r"(?i)\btag|InvalidTag|encrypt|kms", said):
        remedy = "settings under [s3]"
    refusal = ConditionError if status == 412 else RefusedError
    return refusal(f"{failure} the store refused ({said}). Check the {remedy}.", status, code)


def from_credentials(action: str, uri: str, error: Exception, *, worked: bool) -> StoreError | None:
    """None unless it is about getting credentials. If they `worked` before, that is an outage."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if not isinstance(error, _NO_CREDENTIALS) and not any(
        frame.f_globals.get("__name__") == "botocore.credentials" for frame in frames
    ):
        return None
    if worked or _is_outage(error):
        return credentials_outage(action, uri)
    if isinstance(error, _NO_CREDENTIALS):
        why = f" ({error})" if isinstance(error, boto.ProfileNotFound) else ""
        return AccessDeniedError(
            f"Cannot {action} {uri}: no usable credentials were found{why}. "
            f"Set {_CREDENTIALS}, or log in again."
        )
    if isinstance(error, boto.BotoCoreError | boto.ClientError):
        return None
    # botocore lets a helper's expired keys, bad output or absence through as builtin errors.
    # Not its message, which may quote what the helper printed.
    how = "have expired" if "expired" in str(error) else f"cannot be had ({type(error).__name__})"
    return AccessDeniedError(
        f"Cannot {action} {uri}: the credentials {how}. "
        "Log in again, or check the profile's credential_process."
    )


def _is_outage(error: Exception) -> bool:
    """botocore tells only in words why a container's service gave nothing."""
    is_service = caused_by(error, boto.MetadataRetrievalError)
    return is_service and not re.search(r"response 4(?!08|29)", str(error))


def may_be_for_old_keys(error: Exception) -> bool:
    """The reply to a HEAD has no body to tell."""
    is_unexplained = isinstance(error, RefusedError) and (error.status, error.code) == (400, "")
    return is_unexplained or isinstance(error, AccessDeniedError)


def from_exception(action: str, uri: str, error: Exception) -> CkptflowError:
    failure = f"Cannot {action} {uri}:"
    if isinstance(error, boto.ClientError):
        reply = error.response.get("Error", {})
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return from_reply(action, uri, status, reply.get("Code") or "", reply.get("Message") or "")
    if caused_by(error, ssl.SSLCertVerificationError):
        return StoreError(
            f"{failure} the endpoint's certificate is not trusted. "
            "Check AWS_ENDPOINT_URL, or name its authority's certificate in AWS_CA_BUNDLE."
        )
    if isinstance(error, boto.BotoCoreError) and not isinstance(
        error, boto.ConnectionError | boto.HTTPClientError | boto.IncompleteReadError
    ):
        return StoreError(f"{failure} {type(error).__name__}. Check the AWS configuration.")
    return TransientStoreError(
        f"{failure} {_network_trouble(error)}. "
        "Check the network and AWS_ENDPOINT_URL, then run again."
    )


def _network_trouble(error: Exception) -> str:
    if caused_by(error, socket.gaierror):
        return "the endpoint's name is not known"
    if caused_by(error, TimeoutError):
        return "the endpoint does not answer"
    if isinstance(error, boto.SSLError | wire.SSLError):
        return "no TLS connection could be kept (if AWS_CA_BUNDLE is set, can it be read?)"
    if isinstance(error, boto.ProxyConnectionError | wire.ProxyError):
        return "the proxy cannot be reached"
    if isinstance(error, boto.ConnectionError | wire.NewConnectionError):
        return "the endpoint cannot be reached"
    return "the connection keeps breaking"
