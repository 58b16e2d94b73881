"""The requests to a source's bucket. Each names the ETag that it expects."""

import errno
import functools
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple, TypeVar

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError
from botocore.loaders import create_loader
from urllib3.exceptions import IncompleteRead

from ckptflow.errors import StoreError, TransientStoreError
from ckptflow.sources.objects import Access, Object, ReplacedError
from ckptflow.sources.uris import uri_of
from ckptflow.stores import proven, stopping
from ckptflow.stores.s3 import errors as s3_errors
from ckptflow.stores.s3.route import MAX_CONNECTIONS

T = TypeVar("T")

_ATTEMPTS = 8
_FIRST_ATTEMPTS = 2  # a store that has never answered is more likely misconfigured than busy
_loader = functools.cache(create_loader)


@functools.lru_cache(maxsize=16)
def _client(access: Access, process: int, variables: frozenset[tuple[str, str]]) -> Any:
    """A forked process must not share its parent's connections."""
    session = botocore.session.Session(profile=access.profile)
    session.register_component("data_loader", _loader())
    # The variables are the archive's, so a source's own profile outranks them.
    profile = session.get_scoped_config() if access.profile else {}
    if session.get_credentials() is None:  # raised, so that the next call asks again
        raise NoCredentialsError
    config = Config(
        signature_version="s3v4",
        connect_timeout=min(access.timeout, 5),
        read_timeout=access.timeout,
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=MAX_CONNECTIONS,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        user_agent_extra="ckptflow",
    )
    endpoint = access.endpoint or profile.get("endpoint_url")
    try:
        return session.create_client(
            "s3", profile.get("region"), endpoint_url=endpoint, config=config
        )
    except ValueError:
        raise StoreError(
            "The endpoint is not a valid URL. Set AWS_ENDPOINT_URL to the form https://host:port."
        ) from None


class Listed(NamedTuple):
    objects: list[Object]
    folders: list[str]  # of a listing of one level; each ends in a slash


class S3Objects:
    """An `OSError` concerns one object. A store that fails as a whole raises `StoreError`."""

    def __init__(self, bucket: str, access: Access) -> None:
        self._bucket, self._access = bucket, access
        self._boto: Any = None
        self._attempts = _FIRST_ATTEMPTS
        self._deletes_conditionally = True

    def list(self, prefix: str, *, one_level: bool = False, skip: Sequence[str] = ()) -> Listed:
        """Keys that start with one of `skip` are left out, and not paged through."""
        listed, skipped = Listed([], []), tuple(skip)
        query = {"Prefix": prefix} | ({"Delimiter": "/"} if one_level else {})
        position: dict[str, str] = {}

        def read_page() -> dict[str, str]:
            page = self._call("list_objects_v2", **query, **position)
            try:
                objects = list(map(_described, page.get("Contents", ())))
                folders = [each["Prefix"] for each in page.get("CommonPrefixes", ())]
                token = page["NextContinuationToken"] if page["IsTruncated"] else None
            except (KeyError, ValueError):
                raise TransientStoreError(
                    f"Cannot list {uri_of(self._bucket, prefix)}: the replies make no sense. "
                    "Check the network and AWS_ENDPOINT_URL."
                ) from None
            listed.objects.extend(each for each in objects if not each.key.startswith(skipped))
            listed.folders.extend(each for each in folders if not each.startswith(skipped))
            last = objects[-1].key if objects and not one_level else ""
            inside = min((each for each in skipped if last.startswith(each)), default=None)
            if token and inside and last < (past := f"{inside}\U0010ffff"):
                return {"StartAfter": past}
            return {"ContinuationToken": token} if token else {}

        while position := self._retrying("list", prefix, read_page):
            pass
        return listed

    def find(self, key: str) -> Object | None:
        """By a listing, since a HEAD tells the time less exactly."""
        return next((o for o in self.list(key, one_level=True).objects if o.key == key), None)

    def get(self, seen: Object) -> bytes:
        return b"".join(self.read(seen, 0, seen.size, seen.size))

    def read(self, seen: Object, start: int, end: int, chunk_size: int) -> Iterator[bytes]:
        """Full chunks and then the rest, all of the object as it was seen."""
        failures = 0
        while start < end:
            try:
                with self._explained("read", seen.key):
                    for chunk in self._read_once(seen, start, end, chunk_size):
                        start, failures = start + len(chunk), 0
                        yield chunk
            except TransientStoreError as error:
                failures += 1
                self._back_off(failures, error)

    def put(self, key: str, data: bytes) -> None:
        self._retrying("write", key, lambda: self._call("put_object", Key=key, Body=data))

    def delete(self, seen: Object) -> None:
        """Unless it was replaced. One that is absent counts as deleted."""

        def attempt() -> None:
            # Many stores ignore the condition, and none has one on the time.
            now = self._call("head_object", Key=seen.key)
            is_later = now["LastModified"].timestamp() >= seen.mtime_ns / 1e9 + 1
            if is_later or _bare(now.get("ETag", "")) != seen.etag:
                raise ReplacedError(errno.ESTALE, "it was replaced")
            if self._deletes_conditionally:
                try:
                    self._call("delete_object", Key=seen.key, IfMatch=f'"{seen.etag}"')
                    return
                except ClientError as error:
                    if _status_of(error) not in (400, 501):
                        raise
                    self._deletes_conditionally = False
            self._call("delete_object", Key=seen.key)

        with suppress(FileNotFoundError):
            self._retrying("delete", seen.key, attempt)

    def _read_once(self, seen: Object, start: int, end: int, chunk_size: int) -> Iterator[bytes]:
        wanted = {"Range": f"bytes={start}-{end - 1}", "IfMatch": f'"{seen.etag}"'}
        reply = self._call("get_object", Key=seen.key, **wanted)
        with closing(reply["Body"]) as body:
            if _bare(reply.get("ETag", "")) != seen.etag:  # the store ignored the condition
                raise ReplacedError(errno.ESTALE, "it was replaced")
            if start and not reply.get("ContentRange", "").startswith(f"bytes {start}-"):
                uri = uri_of(self._bucket, seen.key)
                raise StoreError(f"Cannot read {uri}: the store ignores byte ranges.")
            for offset in range(start, end, chunk_size):
                size, chunk = min(chunk_size, end - offset), b""
                while len(chunk) < size:
                    if not (more := body.read(size - len(chunk))):
                        raise IncompleteRead(len(chunk), size - len(chunk))
                    chunk += more
                yield chunk

    def _call(self, operation: str, **parameters: Any) -> Any:
        if is_first := self._boto is None:
            variables = frozenset(each for each in os.environ.items() if each[0][:4] == "AWS_")
            self._boto = _client(self._access, os.getpid(), variables)
        payer = {"RequestPayer": "requester"} if self._access.requester_pays else {}
        reply = getattr(self._boto, operation)(Bucket=self._bucket, **parameters, **payer)
        self._attempts = _ATTEMPTS
        if is_first:
            proven.note_opened(self._bucket)
        return reply

    def _retrying(self, action: str, key: str, attempt: Callable[[], T]) -> T:
        for failures in count(1):
            try:
                with self._explained(action, key):
                    return attempt()
            except TransientStoreError as error:
                self._back_off(failures, error)
        raise AssertionError

    def _back_off(self, failures: int, error: TransientStoreError) -> None:
        if failures >= self._attempts:
            raise error
        longest = self._access.timeout / 300 * 2**failures
        stopping.pause(min(longest, 10) * random.uniform(0.5, 1))

    @contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        """An outage is no `OSError`, or sound saves would pass for unreadable ones."""
        uri = uri_of(self._bucket, key)
        try:
            yield
        except ReplacedError as error:
            raise ReplacedError(error.errno, error.strerror, uri) from None
        except UnicodeEncodeError:
            raise FileNotFoundError(errno.ENOENT, "S3 only has names in UTF-8", uri) from None
        except Exception as error:
            if isinstance(error, ClientError):
                self._attempts = _ATTEMPTS
                if own := _of_one_object(error, action, uri):
                    raise own from None
            # Not chained: botocore's messages hold the endpoint.
            worked = proven.was_opened(self._bucket)
            failure: Exception | None
            failure = s3_errors.from_credentials(action, uri, error, worked=worked)
            if failure is None and isinstance(error, s3_errors.FAILURES):
                failure = s3_errors.from_exception(action, uri, error)
            if failure is None:
                raise
            if self._access.endpoint or self._access.profile:
                own_keys = "the source's `endpoint` or `profile`"
                failure.args = (str(failure).replace("AWS_ENDPOINT_URL", own_keys),)
            raise failure from None


def _of_one_object(error: ClientError, action: str, uri: str) -> OSError | None:
    code = error.response.get("Error", {}).get("Code")
    if code in ("AccessDenied", "403"):
        return PermissionError(errno.EACCES, f"access to {action} it was denied", uri)
    if action == "list":
        return None
    if code == "NoSuchKey" or (code == "404" and action == "delete"):  # a HEAD has no body
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri)
    if code == "InvalidObjectState":
        return OSError(errno.EIO, "it is in cold storage", uri)
    if _status_of(error) in (412, 416):
        return ReplacedError(errno.ESTALE, "it was replaced", uri)
    return None


def _status_of(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _described(item: dict[str, Any]) -> Object:
    mtime_ns = round(item["LastModified"].timestamp() * 1e3) * 10**6
    return Object(item["Key"], item["Size"], mtime_ns, _bare(item.get("ETag", "")))


def _bare(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')
