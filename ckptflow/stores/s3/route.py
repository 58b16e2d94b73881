"""Requests for objects and listings: botocore signs them, and urllib3 sends them.

A boto3 call works out the endpoint, the addressing style and the region anew, and takes twice
the processor time. They are taken here from one request of boto3's that the bucket has accepted.
"""

import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote
from urllib.request import getproxies, proxy_bypass

import certifi
import urllib3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from urllib3.connection import HTTPSConnection
from urllib3.util import parse_url

from ckptflow.errors import StoreError
from ckptflow.stores import stopping
from ckptflow.stores.s3.connections import Connection, TlsConnection

Body = bytes | Iterable[bytes] | None

MAX_CONNECTIONS = 256
PAYLOAD_HEADER = "X-Amz-Content-SHA256"
_SENT_AT_ONCE = 1 << 20
_ONCE = urllib3.Retry(False)
_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=.*/\d{8}/([^/]*)/s3/aws4_request")


class _Signer(S3SigV4Auth):
    def payload(self, request: AWSRequest) -> str:
        """The body is left out: its SHA-256 would cost more than all the rest of a transfer."""
        return str(request.context.get(PAYLOAD_HEADER, "UNSIGNED-PAYLOAD"))


class Route:
    def __init__(
        self, accepted: Any, credentials: Credentials, ca_bundle: str | None, timeout: float
    ) -> None:
        """`accepted` is a request on the bucket itself, after boto3 has followed redirects."""
        self._agent = _text(accepted.headers["User-Agent"])
        if not (scope := _SCOPE.match(_text(accepted.headers["Authorization"]))):
            raise StoreError("This kind of bucket is not supported. Use a general purpose bucket.")
        self._region, self._credentials = scope[1], credentials
        address = parse_url(accepted.url)
        self.is_encrypted = address.scheme == "https"
        self._host = (address.netloc or "").removesuffix(":443" if self.is_encrypted else ":80")
        self._origin = f"{address.scheme}://{self._host}"
        self._path = (address.path or "").rstrip("/")
        proxy = None if proxy_bypass(self._host) else getproxies().get(address.scheme or "")
        self._names_origin = bool(proxy) and not self.is_encrypted  # else the proxy is a tunnel
        manager = _manager(
            proxy,
            maxsize=MAX_CONNECTIONS,
            timeout=timeout,
            ca_certs=ca_bundle or certifi.where(),
            socket_options=HTTPSConnection.default_socket_options,  # TCP_NODELAY, with a proxy too
        )
        self._pool = manager.connection_from_url(self._origin)
        self._pool.ConnectionCls = TlsConnection if self._pool.scheme == "https" else Connection
        weakref.finalize(self, self._pool.close)

    def send(
        self, method: str, key: str, query: str, headers: Mapping[str, str], body: Body
    ) -> urllib3.BaseHTTPResponse:
        """One attempt; an empty key is the bucket. A body in chunks needs a Content-Length."""
        below = f"/{quote(key, safe='/~')}" if key or not self._path else ""
        url = self._origin + self._path + below + query
        if not all(map(str.isprintable, headers.values())):
            raise StoreError("The storage class or a setting under [s3] holds a control character.")
        if isinstance(body, bytes) and len(body) > _SENT_AT_ONCE:
            headers, body = {**headers, "Content-Length": str(len(body))}, [body]
        request: Any = AWSRequest(method, url)
        request.headers = {"Host": self._host, **headers}  # its own kind is slow to read
        request.context.update(headers)
        # Frozen anew each time, which is when botocore refreshes them.
        _Signer(self._credentials.get_frozen_credentials(), "s3", self._region).add_auth(request)
        return self._pool.urlopen(
            method,
            url if self._names_origin else url.removeprefix(self._origin),
            body if body is None or isinstance(body, bytes) else _in_slices(body),
            request.headers | {"User-Agent": self._agent},
            retries=_ONCE,
            redirect=False,
            assert_same_host=False,
            preload_content=False,
            decode_content=False,
        )


def _in_slices(chunks: Iterable[bytes]) -> Iterator[Any]:
    """The timeout holds for each of them, so a slow link is not taken for a silent one."""
    for chunk in chunks:
        for start in range(0, len(chunk), _SENT_AT_ONCE):
            stopping.pause()
            yield memoryview(chunk)[start : start + _SENT_AT_ONCE]


def _manager(proxy: str | None, **options: Any) -> urllib3.PoolManager:
    if not proxy:
        return urllib3.PoolManager(**options)
    address = parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
    return urllib3.ProxyManager(address.url, proxy_headers=login, **options)


def _text(header: str | bytes) -> str:
    return header.decode() if isinstance(header, bytes) else header
