"""The connection to one bucket: boto3's credentials and settings, and errors that explain."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import boto3
import botocore.session
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import NoCredentialsError
from botocore.loaders import create_loader
from urllib3 import BaseHTTPResponse

from ckptflow.errors import StoreError
from ckptflow.settings import S3Options
from ckptflow.stores import proven
from ckptflow.stores.buckets import retries
from ckptflow.stores.buckets.errors import credentials_outage
from ckptflow.stores.keys import SCRATCH, SHORT_LIVED
from ckptflow.stores.parallel import SharedCall
from ckptflow.stores.s3 import errors as s3_errors
from ckptflow.stores.s3.route import MAX_CONNECTIONS, Body, Route

_SLOW_CALLS = ("CopyObject", "UploadPartCopy", "CompleteMultipartUpload")
_PAYER = {"x-amz-request-payer": "requester"}
_ENCRYPTION = ("x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id")
_loader = functools.cache(create_loader)  # S3's large description is then parsed once


class Login(NamedTuple):
    """A source's own, where it differs from the archive's."""

    endpoint: str | None = None
    profile: str | None = None


class Reply(NamedTuple):
    headers: Mapping[str, str]
    body: bytes

    @property
    def etag(self) -> str:
        return bare(self.headers.get("etag", ""))


def bare(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


class S3Client:
    """Its methods take keys below the prefix."""

    def __init__(self, bucket: str, prefix: str, options: S3Options, login: Login) -> None:
        self.bucket, self.prefix, self.options, self._login = bucket, prefix, options, login
        self.tagging = urlencode(options.tags, quote_via=quote)  # for checkpoint data
        self.retries = retries.Retries(options.timeout)
        self.is_minio = self.saw_versions = False
        self.versions: dict[str, set[str]] = {}  # of short-lived keys, to be deleted with them
        self._boto: Any = None
        self._credentials: Any = None
        self._ca_bundle: str | None = None
        self._contact_request: Any
        self._contact_prefix = SCRATCH
        self._contact = SharedCall(self._make_contact)
        self._route: Route | None = None

    def uri(self, key: str = "") -> str:
        return f"s3://{self.bucket}/{self.prefix}{key}".removesuffix("" if key else "/")

    def encryption(self) -> dict[str, str]:
        """As parameters of the boto3 calls that make an object."""
        sse, key = self.options.sse, self.options.kms_key_id
        given = {"ServerSideEncryption": sse or (key and "aws:kms"), "SSEKMSKeyId": key}
        return {name: value for name, value in given.items() if value}

    def route(self, listing: str = SCRATCH) -> Route:
        """A policy may allow nothing but the listing that is about to be made."""
        self._contact_prefix = listing
        return self._route or self._contact()

    def call(self, operation: str, action: str, key: str, **parameters: Any) -> dict[str, Any]:
        """A boto3 call on the bucket. `action` and `key` are for the error message."""
        return self.retries(lambda: self.call_once(operation, action, key, **parameters))

    def call_once(self, operation: str, action: str, key: str, **parameters: Any) -> dict[str, Any]:
        self.route()
        with self.explained(action, key):
            return dict(getattr(self._boto, operation)(Bucket=self.bucket, **parameters))

    def request(
        self, method: str, key: str, headers: Mapping[str, str], body: Body = None, query: str = ""
    ) -> Reply:
        """One attempt at a request whose reply is small."""
        with self.open(method, key, headers, body, query) as response:
            return Reply(response.headers, response.read())

    @contextmanager
    def open(
        self, method: str, key: str, headers: Mapping[str, str], body: Body = None, query: str = ""
    ) -> Iterator[BaseHTTPResponse]:
        action = {"PUT": "write", "DELETE": "delete"}.get(method, "read")
        if method == "PUT" and not query:  # a part takes the encryption of its upload
            headers = {
                **headers,
                **dict(zip(_ENCRYPTION, self.encryption().values(), strict=False)),
            }
        route, at = self.route(), self.prefix + key
        with self._sent(action, key, route, method, at, query, headers, body) as response:
            if (version := response.headers.get("x-amz-version-id", "null")) != "null":
                self.saw_versions = True
                if key.startswith(SHORT_LIVED) and method != "DELETE":
                    self.versions.setdefault(key, set()).add(version)
            yield response

    def list(self, prefix: str, query: Mapping[str, str]) -> Reply:
        """One attempt at a page."""
        route, asked = (
            self.route(prefix),
            {"list-type": "2", "prefix": self.prefix + prefix, **query},
        )
        with self.explained("list", prefix):
            text = urlencode(asked | {"encoding-type": "url"}, quote_via=quote)
        with self._sent("list", prefix, route, "GET", "", f"?{text}", {}, None) as response:
            return Reply(response.headers, response.read())

    @contextmanager
    def _sent(
        self,
        action: str,
        key: str,
        route: Route,
        method: str,
        at: str,
        query: str,
        headers: Mapping[str, str],
        body: Body,
    ) -> Iterator[BaseHTTPResponse]:
        headers = {**headers, **_PAYER} if self.options.requester_pays else headers
        with self.explained(action, key):
            response = route.send(method, at, query, headers, body)
            try:
                if response.status >= 300:
                    code, detail = _error_in(response.read())
                    if method == "HEAD" and response.status == 404:
                        code = "NoSuchKey"  # or no such bucket: there is no body to tell
                    raise s3_errors.from_reply(action, self.uri(key), response.status, code, detail)
                yield response
            finally:
                response.close()  # a reply that was read to its end has given its connection back
                response.release_conn()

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
                failure = credentials_outage(action, uri)
            if any(self._login) and isinstance(failure, StoreError):
                own = "the source's `endpoint` or `profile`"
                failure.args = (str(failure).replace("AWS_ENDPOINT_URL", own),)
            if failure is error:
                raise
            raise failure from None  # the libraries' messages hold the endpoint

    def _is_overdue(self) -> bool:
        """While it cannot renew credentials, botocore goes on signing with the old ones."""
        found = self._credentials
        return isinstance(found, RefreshableCredentials) and found.refresh_needed(0)

    def _make_contact(self) -> Route:
        """The one call that fails in the same clear way for every fault of the set-up."""
        if self._route is None:
            with self.explained("reach", self._contact_prefix.removesuffix(SCRATCH)):
                self._boto = self._boto or self._connect()
                reply = self._boto.list_objects_v2(
                    Bucket=self.bucket, Prefix=self.prefix + self._contact_prefix, MaxKeys=1
                )
            proven.note_opened(self.bucket)
            self.retries.note_answer()
            self.is_minio = "MinIO" in reply["ResponseMetadata"]["HTTPHeaders"].get("server", "")
            self._route = Route(
                self._contact_request, self._credentials, self._ca_bundle, self.options.timeout
            )
        return self._route

    def _connect(self) -> Any:
        core = botocore.session.Session(profile=self._login.profile)
        core.register_component("data_loader", _loader())
        session = boto3.Session(botocore_session=core)
        # The variables are the archive's, so a source's own profile outranks them.
        profile = core.get_scoped_config() if self._login.profile else {}
        # Here, so that its errors are not taken for the URL's, and the next attempt asks again.
        self._credentials = session.get_credentials()
        if self._credentials is None:
            raise NoCredentialsError
        self._ca_bundle = core.get_config_variable("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE")
        config = Config(
            signature_version="s3v4",
            connect_timeout=min(self.options.timeout, retries.CONTACT_SECONDS),
            read_timeout=self.options.timeout,
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=MAX_CONNECTIONS,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            user_agent_extra="ckptflow",
        )
        endpoint = self._login.endpoint or profile.get("endpoint_url")
        try:
            client = session.client(
                "s3", profile.get("region"), endpoint_url=endpoint, config=config
            )
        except ValueError:
            raise StoreError(
                f"Cannot reach {self.uri()}: the endpoint is not a valid URL. "
                "Set AWS_ENDPOINT_URL to the form https://host:port."
            ) from None
        if self.options.requester_pays:
            client.meta.events.register("before-call.s3", _pay)
        client.meta.events.register("before-send.s3", self._before_send)
        return client

    def _before_send(self, request: Any, event_name: str, **_: object) -> None:
        context = getattr(request, "context", None) or {}  # older botocore has one timeout only
        if event_name.endswith(_SLOW_CALLS):
            context["read_timeout"] = 30 * self.options.timeout  # some stores work in silence
        elif event_name.endswith("ListObjectsV2"):
            self._contact_request = request


def _pay(params: dict[str, Any], **_: object) -> None:
    params["headers"].update(_PAYER)


def _error_in(body: bytes) -> tuple[str, str]:
    text = body[:4096].decode(errors="replace")
    code, detail = (re.search(f"<{tag}>([^<]*)</{tag}>", text) for tag in ("Code", "Message"))
    return code[1] if code else "", detail[1] if detail else ""
