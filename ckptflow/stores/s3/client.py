"""The connection to one bucket: boto3's configuration, retries, and errors that explain."""

import functools
import logging
import math
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import boto3
import botocore.session
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import NoCredentialsError
from botocore.loaders import Loader, create_loader
from urllib3.exceptions import IncompleteRead

from ckptflow.errors import StoreError, TransientStoreError
from ckptflow.settings import S3Options
from ckptflow.stores import proven, stopping
from ckptflow.stores.keys import SCRATCH
from ckptflow.stores.s3 import errors as s3_errors
from ckptflow.stores.s3.key_pace import KeyPace
from ckptflow.stores.s3.plain_route import PlainRoute
from ckptflow.stores.s3.route import MAX_CONNECTIONS, Body, Response, Route
from ckptflow.stores.s3.shared_call import SharedCall

T = TypeVar("T")

ATTEMPTS = 8
_CONTACT_SECONDS = 3.0  # to connect to a store that has not answered yet, or has stopped to
_SLOW_CALLS = ("CopyObject", "UploadPartCopy", "CompleteMultipartUpload")
_PAYER = {"x-amz-request-payer": "requester"}


class Reply(NamedTuple):
    headers: Mapping[str, str]
    body: bytes

    @property
    def etag(self) -> str:
        return self.headers.get("etag", "")

    @property
    def version(self) -> str | None:
        version = self.headers.get("x-amz-version-id")
        return None if version == "null" else version


class S3Client:
    """Its methods take keys below the prefix."""

    def __init__(self, bucket: str, prefix: str, timeout: float, options: S3Options) -> None:
        self.options = options
        self.tagging = urlencode(options.tags, quote_via=quote)  # for checkpoint data
        self.bucket = bucket
        self.prefix = f"{prefix}/" if prefix else ""
        self.is_minio = False
        self.first_listing: dict[str, Any] = {}  # of the scratch objects
        self.saw_versions = False
        self.pace = KeyPace()
        self._timeout = timeout
        self._session: botocore.session.Session
        self._boto_session: boto3.Session
        self._boto: Any = None
        self._credentials: object = None
        self._contact_request: Any
        self._contact = SharedCall(self._make_contact)
        self._route: Route | None = None
        self._answering = False

    def uri(self, key: str = "") -> str:
        return f"s3://{self.bucket}/{self.prefix}{key}".removesuffix("" if key else "/")

    def encryption(self) -> dict[str, str]:
        """As parameters of the boto3 calls that make an object."""
        sse, key = self.options.sse, self.options.kms_key_id
        given = {"ServerSideEncryption": sse or (key and "aws:kms"), "SSEKMSKeyId": key}
        return {name: value for name, value in given.items() if value}

    def route(self) -> Route:
        return self._route or self._contact()

    def reach(self) -> None:
        if self._route is None and (failure := self._contact.failure):
            raise failure  # every request so far was this same attempt
        self._contact()

    def call(self, operation: str, action: str, key: str, **parameters: Any) -> dict[str, Any]:
        """A boto3 call on the bucket. `action` and `key` are for the error message."""
        return self.retrying(lambda: self.call_once(operation, action, key, **parameters))

    def call_once(self, operation: str, action: str, key: str, **parameters: Any) -> dict[str, Any]:
        self.route()
        with self.explained(action, key):
            return dict(getattr(self._boto, operation)(Bucket=self.bucket, **parameters))

    def request(
        self, method: str, key: str, headers: Mapping[str, str], body: Body = None, query: str = ""
    ) -> Reply:
        """One attempt at a request whose reply is small."""
        with self.open(method, key, headers, body, query) as response:
            data = response.read()
            if response.length_remaining:
                raise IncompleteRead(len(data), response.length_remaining)
            return Reply(response.headers, data)

    @contextmanager
    def open(
        self, method: str, key: str, headers: Mapping[str, str], body: Body = None, query: str = ""
    ) -> Iterator[Response]:
        route = self.route()
        action = {"PUT": "write", "DELETE": "delete"}.get(method, "read")
        headers = {**headers, **(_PAYER if self.options.requester_pays else {})}
        is_whole = method == "PUT" and not query  # a part takes the encryption of its upload
        if is_whole:
            names = ("x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id")
            headers |= dict(zip(names, self.encryption().values(), strict=False))
        with self.explained(action, key), self.pace.writing(key) if is_whole else nullcontext():
            response = route.send(method, self.prefix + key, query, headers, body)
            try:
                if response.status >= 300:
                    code, detail = _error_in(response.read())
                    if method == "HEAD" and response.status == 404:
                        code = "NoSuchKey"  # or no such bucket: there is no body to tell
                    raise s3_errors.from_reply(action, self.uri(key), response.status, code, detail)
                self.saw_versions |= Reply(response.headers, b"").version is not None
                yield response
            finally:
                response.close()  # keeps the connection only if the reply was read to its end
                response.release_conn()

    def list_as_xml(self, prefix: str, query: str) -> bytes:
        """One attempt at a page of a listing, by a route that `lists`."""
        route, headers = self.route(), _PAYER if self.options.requester_pays else {}
        with self.explained("list", prefix):
            response = route.send("GET", "", query, headers, None)
            try:
                body = response.read()
            finally:
                response.close()
                response.release_conn()
        if response.status >= 300:
            raise s3_errors.from_reply("list", self.uri(prefix), response.status, *_error_in(body))
        return body

    def retrying(self, attempt: Callable[[], T], attempts: int = ATTEMPTS) -> T:
        self.route()
        return self._retrying(attempt, attempts)

    def back_off(self, failures: int) -> None:
        longest = self._timeout / 300 * 2**failures
        stopping.pause(min(longest, 10) * random.uniform(0.5, 1))

    @contextmanager
    def explained(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except UnicodeEncodeError:
            raise StoreError(
                f"Cannot {action} {self.uri(key)!a}: S3 only takes names in UTF-8. Rename the file."
            ) from None
        except Exception as error:
            uri, worked = self.uri(key), proven.was_opened(self.bucket)
            failure = s3_errors.from_credentials(action, uri, error, worked=worked) or (
                s3_errors.from_exception(action, uri, error)
                if isinstance(error, s3_errors.FAILURES)
                else error
            )
            if worked and s3_errors.may_be_for_old_keys(failure) and self._is_overdue():
                failure = s3_errors.credentials_outage(action, uri)
            if failure is error:
                raise
            raise failure from None  # botocore's messages hold the endpoint

    def _is_overdue(self) -> bool:
        """While it cannot renew credentials, botocore goes on signing with the old ones."""
        found = self._credentials
        return isinstance(found, RefreshableCredentials) and found.refresh_needed(0)

    def _retrying(self, attempt: Callable[[], T], attempts: int) -> T:
        deadline = math.inf if self._answering else time.monotonic() + _CONTACT_SECONDS / 2
        failures = 0
        while True:
            try:
                result = attempt()
            except TransientStoreError:
                failures += 1
                if failures >= attempts or (failures > 1 and time.monotonic() > deadline):
                    if attempts == ATTEMPTS:
                        self._answering = False
                    raise
                self.back_off(failures)
            else:
                self._answering = True
                return result

    def _make_contact(self) -> Route:
        """The one call that fails in the same clear way for every fault of the set-up."""
        with self.explained("reach", ""):
            self._answering = False

            def attempt() -> Any:
                with self.explained("reach", ""):
                    if self._boto is None:
                        self._connect()
                    return self._boto.list_objects_v2(
                        Bucket=self.bucket, Prefix=self.prefix + SCRATCH, MaxKeys=100
                    )

            reply = self._retrying(attempt, ATTEMPTS)
            proven.note_opened(self.bucket)
            self.first_listing = reply
            self.is_minio = "MinIO" in reply["ResponseMetadata"]["HTTPHeaders"].get("server", "")
            self._route = self._route or self._choose_route()
            return self._route

    def _choose_route(self) -> Route:
        try:
            from ckptflow.stores.s3.fast_route import FastRoute

            return FastRoute(self._session, self._contact_request, self._timeout)
        except Exception as error:  # what is private in botocore can break in any way
            logging.getLogger(__name__).info(
                "Using plain boto3 calls for %s, which are slower: %s.", self.uri(), error
            )
            # A client of its own, since a short time to connect would also limit each send.
            return PlainRoute(self._new_client(self._timeout), self.bucket)

    def _connect(self) -> None:
        self._session = botocore.session.get_session()
        self._session.register_component("data_loader", _loader())
        # No time is taken from a listing, and parsing them would be most of its cost.
        parsers = self._session.get_component("response_parser_factory")
        parsers.set_parser_defaults(timestamp_parser=str)
        self._boto_session = boto3.Session(botocore_session=self._session)
        # Here, so that its errors are not taken for the URL's, and the next attempt asks again.
        self._credentials = self._session.get_credentials()
        if self._credentials is None:
            raise NoCredentialsError
        client = self._new_client(min(self._timeout, _CONTACT_SECONDS))
        if self.options.requester_pays:
            client.meta.events.register("before-call.s3", _pay)
        client.meta.events.register("before-send.s3", self._before_send)
        self._boto = client

    def _new_client(self, connect_timeout: float) -> Any:
        config = Config(
            signature_version="s3v4",
            connect_timeout=connect_timeout,
            read_timeout=self._timeout,
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=MAX_CONNECTIONS,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            user_agent_extra="ckptflow",
        )
        try:
            return self._boto_session.client("s3", config=config)
        except ValueError:
            raise StoreError(
                f"Cannot reach {self.uri()}: the endpoint is not a valid URL. "
                "Set AWS_ENDPOINT_URL to the form https://host:port."
            ) from None

    def _before_send(self, request: Any, event_name: str, **_: object) -> None:
        context = getattr(request, "context", None) or {}  # older botocore has one timeout only
        if event_name.endswith(_SLOW_CALLS):
            context["read_timeout"] = 30 * self._timeout  # some stores work on these in silence
        elif event_name.endswith("ListObjectsV2") and "max-keys=" in request.url:
            self._contact_request = request


def _pay(params: dict[str, Any], **_: object) -> None:
    params["headers"].update(_PAYER)


@functools.cache
def _loader() -> Loader:
    """Shared, so that S3's large description is parsed once for the archive and the catalog."""
    return create_loader()


def _error_in(body: bytes) -> tuple[str, str]:
    text = body[:4096].decode(errors="replace")
    code, detail = (re.search(f"<{tag}>([^<]*)</{tag}>", text) for tag in ("Code", "Message"))
    return code[1] if code else "", detail[1] if detail else ""
